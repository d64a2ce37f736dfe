//! Plans the tensors of a GGUF model: llama.cpp's name, layout and type for each of the model's parameters.

use candle_core::quantized::GgmlDType;

use super::{
    architecture::Architecture,
    conversion::{Change, Conversion, Part, Source, UNCHANGED, in_order},
    file::TensorEntry,
    quantization::{Sensitivity, matrix_type},
};
use crate::{
    adapter::{
        BaseModule,
        file::gguf_names::{tensors_of, value_head_order},
    },
    error::{Result, input_error},
    export::request::Quant,
    graph::Parameter,
    model::Model,
    text::quote,
};

/// llama.cpp's name for each parameter that is not a projection's or an expert's, by its name without the path of its
/// layer or tower. A `.weight` or `.bias` at the end is kept, and any other parameter is a weight.
const NAMES: [(&str, &str); 38] = [
    ("embed_tokens", "token_embd"),
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("norm", "output_norm"),
    ("ln_f", "output_norm"),
    ("embedding_norm", "token_embd_norm"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("input_layernorm", "attn_norm"),
    ("operator_norm", "attn_norm"),
    ("ln_1", "attn_norm"),
    ("ln_2", "ffn_norm"),
    ("ffn_norm", "ffn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("self_attn.sinks", "attn_sinks"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("conv.conv", "shortconv.conv"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("mamba.conv1d", "ssm_conv1d"),
    ("mamba.A_log", "ssm_a"),
    ("mamba.D", "ssm_d"),
    ("mamba.dt_bias", "ssm_dt.bias"),
    ("mamba.norm", "ssm_norm"),
];

/// What the conversions of all parameters depend on.
struct Planner<'a> {
    model: &'a Model,
    architecture: &'a Architecture,
    quant: Quant,
    /// Whether the file has an output head apart from the embedding.
    has_head: bool,
}

/// The conversions of all of a model's parameters. With `is_untied`, a tied head gets a tensor of its own.
pub fn plan(model: &Model, architecture: &Architecture, is_untied: bool, quant: Quant) -> Result<Vec<Conversion>> {
    let tied = model.base_modules.modules.iter().find(|module| module.is_tied_head());
    let copied = tied.filter(|_| is_untied || architecture.needs_own_head());
    let planner = Planner { model, architecture, quant, has_head: tied.is_none() || copied.is_some() };
    let constants = architecture.constants.iter().map(|(name, values)| {
        let source = Source::Constant(values.clone());
        Ok(Conversion::plain(source, format!("{name}.weight"), [1, values.len(), 1], vec![values.len()]))
    });
    let own = model.graph().parameters().into_iter().map(|parameter| (parameter.name().to_owned(), parameter));
    let all = own.chain(copied.map(|head| (format!("{}.weight", head.path), head.weight.clone())));
    constants.chain(all.map(|(name, parameter)| planner.conversion(&parameter, &name))).collect()
}

impl Planner<'_> {
    fn conversion(&self, parameter: &Parameter, name: &str) -> Result<Conversion> {
        let source = Source::Parameter { parameter: parameter.clone(), name: name.into() };
        let suffixes = [".weight", ".bias"].into_iter().chain(name.contains(".experts.").then_some("_bias"));
        let (path, is_bias) = suffixes
            .into_iter()
            .find_map(|suffix| Some((name.strip_suffix(suffix)?, suffix != ".weight")))
            .unwrap_or((name, false));
        let module = self.model.base_modules.get(path).filter(|module| module.weight.shape().len() > 1);
        let conversion = match module {
            Some(module) => self.of_projection(source, module, is_bias),
            None => self.of_other(source, parameter.shape(), path, is_bias),
        };
        let is_taken = |part: &Part| !is_bias || self.architecture.takes_bias(&part.entry.name);
        conversion
            .filter(|conversion| !conversion.parts.is_empty() && conversion.parts.iter().all(is_taken))
            .ok_or_else(|| {
                input_error!(
                    "llama.cpp's `{}` has no tensor for {}: use `--format merged`",
                    self.architecture.name,
                    quote(name)
                )
            })
    }

    /// The weight or bias of a linear layer, or of a layer of experts.
    fn of_projection(&self, source: Source, module: &BaseModule, is_bias: bool) -> Option<Conversion> {
        let (input, output) = module.widths();
        let (stems, columns) = match module.experts() {
            Some(_) => (self.experts_tensors(module)?, in_order(input)),
            None => {
                let tensors = tensors_of(module, &self.model.base_modules);
                let columns = tensors.first()?.columns.clone();
                (tensors.into_iter().map(|tensor| (tensor.stem, tensor.rows)).collect(), columns)
            }
        };
        let part = |(stem, rows): (String, Vec<u32>)| {
            let sensitivity = match stem.rsplit('.').next().unwrap_or_default() {
                "output" => Sensitivity::High,
                "attn_qkv" => Sensitivity::Raised,
                "attn_v" | "ffn_down" | "ffn_down_exps" | "ffn_down_shexp" => {
                    Sensitivity::ByLayer(module.layer().unwrap_or(0), self.architecture.layers)
                }
                _ => Sensitivity::Usual,
            };
            // Rounding a router would send tokens to other experts.
            let is_exact = is_bias || module.is_router || output == 1;
            let dtype = if is_exact { GgmlDType::F32 } else { matrix_type(self.quant, sensitivity, input) };
            let shape = module.experts().into_iter().chain([rows.len()]).chain((!is_bias).then_some(input)).collect();
            let name = format!("{stem}.{}", if is_bias { "bias" } else { "weight" });
            Part { entry: TensorEntry { name, shape, dtype }, rows }
        };
        let columns = if is_bias { in_order(1) } else { columns };
        let view = [module.experts().unwrap_or(1), output, columns.len()];
        Some(Conversion { source, view, columns, change: UNCHANGED, parts: stems.into_iter().map(part).collect() })
    }

    /// The stem and the rows of each tensor of a layer of experts.
    fn experts_tensors(&self, module: &BaseModule) -> Option<Vec<(String, Vec<u32>)>> {
        let rows = in_order(module.widths().1);
        let (gate, up) = match self.architecture.name {
            "gpt-oss" => rows.iter().partition(|row| *row % 2 == 0),
            _ => rows.iter().partition(|&&row| (row as usize) < rows.len() / 2),
        };
        let tensors = match (module.leaf(), self.architecture.name) {
            ("down_proj", _) => vec![("down", rows)],
            (_, "gemma4") => vec![("gate_up", rows)],
            _ => vec![("gate", gate), ("up", up)],
        };
        let layer = module.layer()?;
        Some(tensors.into_iter().map(|(name, rows)| (format!("blk.{layer}.ffn_{name}_exps"), rows)).collect())
    }

    /// An embedding, a norm, or one of the small parameters of a recurrent layer.
    fn of_other(&self, source: Source, shape: &[usize], path: &str, is_bias: bool) -> Option<Conversion> {
        let (architecture, parts) = (self.architecture, path.split('.').collect::<Vec<_>>());
        let number = parts.iter().position(|part| part.parse::<usize>().is_ok());
        let short = parts[number.map_or(parts.len() - 1, |at| at + 1)..].join(".");
        let stem = match short.as_str() {
            "post_attention_layernorm" if architecture.names_post_attention_norm() => "post_attention_norm",
            _ => NAMES.iter().find(|(ours, _)| *ours == short)?.1,
        };
        let suffix = match stem {
            "ssm_a" | "ssm_d" | "ssm_dt.bias" | "ffn_gate_inp.scale" | "ffn_down_exps.scale" => "",
            _ if is_bias => ".bias",
            _ => ".weight",
        };
        let name = format!("{}{stem}{suffix}", number.map(|at| format!("blk.{}.", parts[at])).unwrap_or_default());
        let (rows, columns) = (shape[0], shape[1..].iter().product());
        let heads = self.model.base_modules.scan_heads;
        let stored_shape = match (short.as_str(), heads) {
            ("mamba.A_log" | "mamba.D", _) => vec![rows, 1],
            ("mamba.norm", Some(heads)) => vec![heads.key, rows / heads.key],
            _ if shape.len() == 1 => vec![rows],
            _ => vec![rows, columns],
        };
        let mut conversion = Conversion::plain(source, name, [1, rows, columns], stored_shape);
        let Part { entry, rows } = &mut conversion.parts[0];
        match (short.as_str(), heads) {
            ("linear_attn.conv1d", Some(heads)) => {
                value_head_order(&mut rows[2 * heads.key * heads.key_size..], heads, heads.value_size)
            }
            ("linear_attn.A_log" | "linear_attn.dt_bias", Some(heads)) => value_head_order(rows, heads, 1),
            _ => {}
        }
        if stem.ends_with("token_embd") {
            let is_head = stem == "token_embd" && !self.has_head;
            entry.dtype =
                matrix_type(self.quant, if is_head { Sensitivity::High } else { Sensitivity::Usual }, columns);
        }
        let shift = f64::from(architecture.norms_add_one() && stem.ends_with("_norm") && stem != "ssm_norm");
        conversion.change = match stem {
            "ssm_a" => Change::NegatedExp,
            "attn_q_norm" => Change::Affine(shift, architecture.query_factor),
            _ => Change::Affine(shift, 1.0),
        };
        Some(conversion)
    }
}
