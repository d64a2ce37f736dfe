//! Plans the tensors of a GGUF model: llama.cpp's name, layout and type for each of the model's parameters.

use candle_core::quantized::GgmlDType;

use super::{
    architecture::{Architecture, Constant},
    conversion::{Change, Conversion, Part, Source, UNCHANGED, View, in_order},
    file::TensorEntry,
    quantization::{Sensitivity, matrix_type},
};
use crate::{
    adapter::{
        BaseModule,
        file::gguf_names::{GgufTensor, tensors_of, value_head_order},
    },
    error::{Result, bail},
    export::request::Quant,
    graph::Parameter,
    model::Model,
    nn::Widths,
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

/// What a parameter is to its module.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Weight,
    Bias,
}

impl Role {
    /// The end of a tensor's name.
    fn suffix(self) -> &'static str {
        match self {
            Self::Weight => ".weight",
            Self::Bias => ".bias",
        }
    }
}

/// The parts of a parameter's name.
struct ParameterName<'a> {
    /// The name without the suffix that gives its role.
    path: &'a str,
    role: Role,
    /// The index of its layer, which is the first number in `path`.
    layer: Option<&'a str>,
    /// What follows that index, or else the last part of `path`. [`NAMES`] lists these.
    short: String,
}

impl<'a> ParameterName<'a> {
    fn parse(name: &'a str) -> Self {
        if let Some(path) = name.strip_suffix(".weight") {
            return Self::new(path, Role::Weight);
        }
        if let Some(path) = name.strip_suffix(".bias") {
            return Self::new(path, Role::Bias);
        }
        // The experts' bias is named like their weight, with `_bias` added.
        if name.contains(".experts.")
            && let Some(path) = name.strip_suffix("_bias")
        {
            return Self::new(path, Role::Bias);
        }
        Self::new(name, Role::Weight)
    }

    fn new(path: &'a str, role: Role) -> Self {
        let parts: Vec<_> = path.split('.').collect();
        match parts.iter().position(|part| part.parse::<usize>().is_ok()) {
            Some(at) => Self { path, role, layer: Some(parts[at]), short: parts[at + 1..].join(".") },
            None => Self { path, role, layer: None, short: parts[parts.len() - 1].into() },
        }
    }

    /// The name of its tensor, given what llama.cpp calls it.
    fn in_file(&self, stem: &str) -> String {
        // Some stems are already llama.cpp's whole name, and take no suffix.
        let suffix = match stem {
            "ssm_a" | "ssm_d" | "ssm_dt.bias" | "ffn_gate_inp.scale" | "ffn_down_exps.scale" => "",
            _ => self.role.suffix(),
        };
        match self.layer {
            Some(layer) => format!("blk.{layer}.{stem}{suffix}"),
            None => format!("{stem}{suffix}"),
        }
    }
}

/// What the conversions of all parameters depend on.
struct Planner<'a> {
    model: &'a Model,
    architecture: &'a Architecture,
    quant: Quant,
    /// Whether the file has an output head apart from the embedding.
    has_separate_head: bool,
}

/// The conversions of all of a model's parameters. With `unties_head`, a tied head gets a tensor of its own.
pub fn plan(model: &Model, architecture: &Architecture, unties_head: bool, quant: Quant) -> Result<Vec<Conversion>> {
    let tied_head = model.base_modules.modules.iter().find(|module| module.is_tied_head());
    let has_separate_head = tied_head.is_none() || unties_head || architecture.needs_own_head();
    let planner = Planner { model, architecture, quant, has_separate_head };

    let mut conversions: Vec<_> = architecture.constants.iter().map(of_constant).collect();
    for parameter in model.graph().parameters() {
        conversions.push(planner.conversion(&parameter, parameter.name())?);
    }
    // A tied head's weight is the embedding's, so the loop has met it only under that name. Here it is written again.
    if let Some(head) = tied_head
        && has_separate_head
    {
        conversions.push(planner.conversion(&head.weight, &format!("{}.weight", head.path))?);
    }
    Ok(conversions)
}

/// One tensor in f32 with all the values as they are.
fn of_constant(constant: &Constant) -> Conversion {
    let count = constant.values.len();
    let entry = TensorEntry { name: format!("{}.weight", constant.stem), shape: vec![count], dtype: GgmlDType::F32 };
    Conversion {
        source: Source::Constant(constant.values.clone()),
        view: View { experts: 1, rows: count, columns: 1 },
        columns: in_order(1),
        change: UNCHANGED,
        parts: vec![Part { entry, rows: in_order(count) }],
    }
}

impl Planner<'_> {
    fn conversion(&self, parameter: &Parameter, name: &str) -> Result<Conversion> {
        let source = Source::Parameter { parameter: parameter.clone(), name: name.into() };
        let parsed = ParameterName::parse(name);
        let conversion = match self.model.base_modules.get(parsed.path) {
            // The base modules include norms with a bias, whose weight is a vector. Only the others are projections.
            Some(module) if module.weight.shape().len() > 1 => self.of_projection(source, module, parsed.role),
            _ => self.of_other(source, parameter.shape(), &parsed),
        };

        // llama.cpp uses every weight that it has a name for, but only some biases.
        let is_used = |part: &Part| parsed.role == Role::Weight || self.architecture.takes_bias(&part.entry.name);
        if let Some(conversion) = conversion
            && conversion.parts.iter().all(is_used)
        {
            return Ok(conversion);
        }
        bail!("llama.cpp's `{}` has no tensor for {}: use `--format merged`", self.architecture.name, quote(name))
    }

    /// The weight or bias of a linear layer, or of a layer of experts.
    fn of_projection(&self, source: Source, module: &BaseModule, role: Role) -> Option<Conversion> {
        let tensors = match module.experts() {
            Some(_) => self.experts_tensors(module)?,
            None => tensors_of(module, &self.model.base_modules),
        };
        // All of a module's tensors have the same columns.
        let first = tensors.first()?;
        let columns = match role {
            Role::Weight => first.columns.clone(),
            Role::Bias => in_order(1),
        };

        let output = module.widths().output;
        let view = View { experts: module.experts().unwrap_or(1), rows: output, columns: columns.len() };
        let parts = tensors.into_iter().map(|tensor| self.projection_part(module, tensor, role)).collect();
        Some(Conversion { source, view, columns, change: UNCHANGED, parts })
    }

    fn projection_part(&self, module: &BaseModule, tensor: GgufTensor, role: Role) -> Part {
        let Widths { input, output } = module.widths();

        let mut shape = Vec::new();
        if let Some(experts) = module.experts() {
            shape.push(experts);
        }
        shape.push(tensor.rows.len());
        if role == Role::Weight {
            shape.push(input);
        }

        // Rounding a router would send tokens to other experts. A bias or a single row is too small to be worth it.
        let stays_f32 = role == Role::Bias || module.is_router || output == 1;
        let dtype =
            if stays_f32 { GgmlDType::F32 } else { matrix_type(self.quant, self.sensitivity(module, &tensor), input) };

        let name = format!("{}{}", tensor.stem, role.suffix());
        Part { entry: TensorEntry { name, shape, dtype }, rows: tensor.rows }
    }

    /// How much rounding this tensor costs the model, which decides whether it gets more bits than the others.
    fn sensitivity(&self, module: &BaseModule, tensor: &GgufTensor) -> Sensitivity {
        match tensor.stem.rsplit('.').next().unwrap_or_default() {
            "output" => Sensitivity::High,
            "attn_qkv" => Sensitivity::Raised,
            "attn_v" | "ffn_down" | "ffn_down_exps" | "ffn_down_shexp" => {
                Sensitivity::ByLayer { layer: module.layer().unwrap_or(0), layers: self.architecture.layers }
            }
            _ => Sensitivity::Usual,
        }
    }

    /// The tensors that llama.cpp makes of a layer of experts.
    fn experts_tensors(&self, module: &BaseModule) -> Option<Vec<GgufTensor>> {
        let layer = module.layer()?;
        let Widths { input, output } = module.widths();
        let rows = in_order(output);
        if module.leaf() == "down_proj" {
            return Some(vec![experts_tensor(layer, "down", rows, input)]);
        }
        // llama.cpp takes Gemma 4's gate and up as one tensor, as the model has them, and the other families' as two.
        if self.architecture.name == "gemma4" {
            return Some(vec![experts_tensor(layer, "gate_up", rows, input)]);
        }

        // gpt-oss alternates the rows of gate and up. In the other families, gate's are the first half.
        let (gate_rows, up_rows) = match self.architecture.name {
            "gpt-oss" => rows.iter().partition(|&&row| row % 2 == 0),
            _ => rows.iter().partition(|&&row| (row as usize) < output / 2),
        };
        Some(vec![experts_tensor(layer, "gate", gate_rows, input), experts_tensor(layer, "up", up_rows, input)])
    }

    /// An embedding, a norm, or one of the small parameters of a recurrent layer.
    fn of_other(&self, source: Source, shape: &[usize], name: &ParameterName) -> Option<Conversion> {
        let stem = self.stem_of(&name.short)?;
        let view = View { experts: 1, rows: shape[0], columns: shape[1..].iter().product() };

        let entry = TensorEntry {
            name: name.in_file(stem),
            shape: self.stored_shape(&name.short, shape),
            dtype: self.dtype_of_other(stem, view.columns),
        };
        let part = Part { entry, rows: self.row_order(&name.short, view.rows) };
        Some(Conversion { source, view, columns: in_order(view.columns), change: self.change(stem), parts: vec![part] })
    }

    /// What llama.cpp calls the parameter with this `short` name.
    fn stem_of(&self, short: &str) -> Option<&'static str> {
        if short == "post_attention_layernorm" && self.architecture.names_post_attention_norm() {
            return Some("post_attention_norm");
        }
        let (_, stem) = NAMES.iter().find(|(ours, _)| *ours == short)?;
        Some(stem)
    }

    /// The shape that llama.cpp expects of the parameter with this `short` name. It has at most two dimensions.
    fn stored_shape(&self, short: &str, shape: &[usize]) -> Vec<usize> {
        let rows = shape[0];
        if short == "mamba.A_log" || short == "mamba.D" {
            return vec![rows, 1];
        }
        // Mamba2 normalises each group of channels by itself, and llama.cpp wants a row for each. A group is a key
        // head.
        if short == "mamba.norm"
            && let Some(heads) = self.model.base_modules.scan_heads
        {
            return vec![heads.key, rows / heads.key];
        }
        if shape.len() == 1 {
            return vec![rows];
        }
        vec![rows, shape[1..].iter().product()]
    }

    /// Only the embeddings are rounded.
    fn dtype_of_other(&self, stem: &str, columns: usize) -> GgmlDType {
        if !stem.ends_with("token_embd") {
            return GgmlDType::F32;
        }
        let is_head = stem == "token_embd" && !self.has_separate_head;
        let sensitivity = if is_head { Sensitivity::High } else { Sensitivity::Usual };
        matrix_type(self.quant, sensitivity, columns)
    }

    /// For each of a tensor's `count` rows, the index of the parameter's row. Only a gated delta net's rows move: its
    /// value heads that share a key head are adjacent in the model, and interleaved in llama.cpp.
    fn row_order(&self, short: &str, count: usize) -> Vec<u32> {
        let mut rows = in_order(count);
        let Some(heads) = self.model.base_modules.scan_heads else {
            return rows;
        };

        match short {
            "linear_attn.conv1d" => {
                // The rows of the queries and the keys come first, and keep their order.
                let first_value_row = 2 * heads.key * heads.key_size;
                value_head_order(&mut rows[first_value_row..], heads, heads.value_size);
            }
            "linear_attn.A_log" | "linear_attn.dt_bias" => {
                let rows_per_head = 1;
                value_head_order(&mut rows, heads, rows_per_head);
            }
            _ => {}
        }
        rows
    }

    /// What is done to the values of the tensor that llama.cpp calls `stem`.
    fn change(&self, stem: &str) -> Change {
        // The model stores A_log, and llama.cpp wants A = −exp(A_log) itself.
        if stem == "ssm_a" {
            return Change::NegatedExp;
        }
        // Where the model's norms multiply by 1 + w, llama.cpp's need the 1 in the weight. A recurrent layer's norm
        // multiplies by w even in those models.
        let adds_one = self.architecture.norms_add_one() && stem.ends_with("_norm") && stem != "ssm_norm";
        let shift = if adds_one { 1.0 } else { 0.0 };
        // llama.cpp cannot be told every attention scale. Scaling q's norm scales the scores, and makes up for that.
        let factor = if stem == "attn_q_norm" { self.architecture.query_factor } else { 1.0 };
        Change::Affine { shift, factor }
    }
}

/// The tensor that has these `rows` of each of a layer's experts, with all their `columns` in order.
fn experts_tensor(layer: usize, projection: &str, rows: Vec<u32>, columns: usize) -> GgufTensor {
    GgufTensor { stem: format!("blk.{layer}.ffn_{projection}_exps"), rows, columns: in_order(columns) }
}
