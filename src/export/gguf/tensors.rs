//! Turns each of a model's parameters into llama.cpp's tensors, and those back into the parameter.
//!
//! A parameter is seen as `[experts, rows, columns]`, where the first and the last may be 1. Each of its tensors is a
//! choice of its rows, with its columns in some order, and with one function applied to every value.

use candle_core::{
    DType, Device, Tensor,
    quantized::{GgmlDType, QTensor},
};
use rayon::prelude::*;

use super::{
    architecture::Architecture,
    file::{Reader, TensorEntry, Writer},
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

/// About how many elements are converted at once by one thread.
const CHUNK_ELEMENTS: usize = 1 << 18;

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

/// The function from a parameter's values to a tensor's.
#[derive(Clone, Copy)]
enum Change {
    /// (x + first) · second.
    Affine(f64, f64),
    /// −exp(x).
    NegatedExp,
}

const UNCHANGED: Change = Change::Affine(0.0, 1.0);

#[derive(Clone)]
pub enum Source {
    /// `name` is the parameter's own, except for an output head that is given a copy of the embedding.
    Parameter {
        parameter: Parameter,
        name: String,
    },
    Constant(Vec<f32>),
}

/// One of llama.cpp's tensors.
#[derive(Clone)]
pub struct Part {
    pub entry: TensorEntry,
    /// For each of its rows within an expert, the parameter's.
    rows: Vec<u32>,
}

/// The tensors that are made of one parameter. Together they have each of its rows once.
#[derive(Clone)]
pub struct Conversion {
    pub source: Source,
    /// The parameter as `[experts, rows, columns]`.
    view: [usize; 3],
    /// For each column of the tensors, the parameter's.
    columns: Vec<u32>,
    change: Change,
    pub parts: Vec<Part>,
}

fn in_order(count: usize) -> Vec<u32> {
    (0..count as u32).collect()
}

/// The slices of `values` along `axis` at these indices. Where they follow one another, nothing is copied.
fn select(values: &Tensor, indices: &[u32], axis: usize) -> candle_core::Result<Tensor> {
    match indices.windows(2).all(|pair| pair[0] + 1 == pair[1]) {
        true => values.narrow(axis, indices.first().map_or(0, |&first| first as usize), indices.len()),
        false => values.contiguous()?.index_select(&Tensor::new(indices, &Device::Cpu)?, axis),
    }
}

/// The permutation that undoes `order`.
fn inverse(order: &[u32]) -> Vec<u32> {
    let mut places = vec![0; order.len()];
    (0..).zip(order).for_each(|(place, &index)| places[index as usize] = place);
    places
}

impl Conversion {
    /// One tensor in f32 with all the values as they are.
    fn plain(source: Source, name: String, view: [usize; 3], shape: Vec<usize>) -> Self {
        let part = Part { entry: TensorEntry { name, shape, dtype: GgmlDType::F32 }, rows: in_order(view[1]) };
        Self { source, view, columns: in_order(view[2]), change: UNCHANGED, parts: vec![part] }
    }

    fn rows_in_a_chunk(&self) -> usize {
        CHUNK_ELEMENTS.div_ceil(self.view[2])
    }

    /// Writes its tensors, given the parameter's values. `report` is called every so often, and may cancel the work.
    pub fn write(&self, values: &Tensor, writer: &mut Writer, report: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let values = values.reshape(&self.view)?;
        for Part { entry, rows } in &self.parts {
            let convert = |&(expert, rows): &(usize, &[u32])| {
                let chunk = select(&select(&values.get(expert)?, rows, 0)?, &self.columns, 1)?.to_dtype(DType::F32)?;
                let changed = match self.change {
                    Change::Affine(shift, factor) => chunk.affine(factor, shift * factor)?,
                    Change::NegatedExp => chunk.exp()?.neg()?,
                };
                Ok(QTensor::quantize(&changed, entry.dtype)?.data()?.into_owned())
            };
            let of_expert = |expert| rows.chunks(self.rows_in_a_chunk()).map(move |rows| (expert, rows));
            let chunks: Vec<_> = (0..self.view[0]).flat_map(of_expert).collect();
            for group in chunks.chunks(4 * rayon::current_num_threads()) {
                report()?;
                let converted = group.par_iter().map(convert).collect::<Result<Vec<_>>>()?;
                converted.iter().try_for_each(|bytes| writer.write(bytes))?;
            }
            writer.pad()?;
        }
        Ok(())
    }

    /// The parameter's values as the file holds them, in the shape of its view. Quantised ones are in f16.
    pub fn read(&self, reader: &Reader) -> Result<Tensor> {
        let [experts, _, columns] = self.view;
        let has = |dtype| self.parts.iter().any(|part| part.entry.dtype == dtype);
        let dtype = [(GgmlDType::F32, DType::F32), (GgmlDType::BF16, DType::BF16)]
            .into_iter()
            .find_map(|(stored, dtype)| has(stored).then_some(dtype))
            .unwrap_or(DType::F16);
        let (whole, column_places) = (Tensor::zeros(&self.view, dtype, &Device::Cpu)?, inverse(&self.columns));
        for expert in 0..experts {
            let mut filled = 0;
            for Part { entry, rows } in &self.parts {
                for start in (0..rows.len()).step_by(self.rows_in_a_chunk()) {
                    let count = self.rows_in_a_chunk().min(rows.len() - start);
                    let stored = reader.read(&entry.name, (expert * rows.len() + start) * columns, count * columns)?;
                    let restored = match self.change {
                        Change::Affine(shift, factor) => stored.affine(factor.recip(), -shift)?,
                        Change::NegatedExp => stored.neg()?.log()?,
                    };
                    let chunk = select(&restored.reshape((count, columns))?, &column_places, 1)?.to_dtype(dtype)?;
                    whole.get(expert)?.slice_set(&chunk, 0, filled)?;
                    filled += count;
                }
            }
        }
        let order: Vec<_> = self.parts.iter().flat_map(|part| part.rows.iter().copied()).collect();
        Ok(select(&whole, &inverse(&order), 1)?)
    }
}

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
            .ok_or_else(|| input_error!("llama.cpp's `{}` has no place for {}", self.architecture.name, quote(name)))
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
