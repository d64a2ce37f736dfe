//! The forms in which checkpoints are published quantised: FP8, MXFP4, and the 4 bits of bitsandbytes.
//!
//! Each becomes a [`PackedWeight`], which keeps the codes as they are. The numbers are those of the dequantised weights,
//! since activations are never quantised.

use candle_core::{Device, Tensor};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    adapter::BaseModule,
    error::{Result, bail},
    model::family::read_keys,
    ops::{FP8_VALUES, PackedWeight},
    text::quote,
};

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Fp8,
    Mxfp4,
    /// bitsandbytes does not quantise experts, unless each is a linear layer of its own.
    BitsAndBytes {
        has_experts: bool,
    },
}

/// What a `quantization_config` says.
#[derive(Clone)]
pub struct Scheme {
    method: Method,
    /// The rows and columns of an FP8 weight that share a scale. Without it, a weight has one scale.
    block: Option<(usize, usize)>,
    /// Patterns for the paths of modules that are not quantised.
    skipped: Vec<glob::Pattern>,
}

#[derive(Deserialize)]
struct Keys {
    quant_method: Option<String>,
    load_in_4bit: Option<bool>,
    weight_block_size: Option<(std::num::NonZeroUsize, std::num::NonZeroUsize)>,
    #[serde(alias = "llm_int8_skip_modules")]
    modules_to_not_convert: Option<Vec<String>>,
}

impl Scheme {
    /// Reads the value of `quantization_config`, which may be null.
    pub fn parse(config: &Value, has_4_bit_experts: impl FnOnce() -> Option<bool>) -> Result<Option<Self>> {
        if config.is_null() {
            return Ok(None);
        }
        let keys: Keys = read_keys(config).map_err(|error| error.within("`quantization_config`"))?;
        let method = match (keys.quant_method.as_deref(), keys.load_in_4bit) {
            (Some("fp8"), _) => Method::Fp8,
            (Some("mxfp4"), _) => Method::Mxfp4,
            (Some("bitsandbytes") | None, Some(true)) => {
                Method::BitsAndBytes { has_experts: has_4_bit_experts() == Some(true) }
            }
            (method, _) => bail!(
                "its `quantization_config` has the method {}, which is not implemented; the choices are fp8, mxfp4, and bitsandbytes in 4 bits",
                match method {
                    Some("bitsandbytes") => "`bitsandbytes` in 8 bits".into(),
                    Some(method) => quote(method),
                    None => "null".into(),
                }
            ),
        };
        let pattern = |name: &String| glob::Pattern::new(&format!("*{name}.*")).ok();
        Ok(Some(Self {
            method,
            block: keys.weight_block_size.map(|(rows, columns)| (rows.get(), columns.get())),
            skipped: keys.modules_to_not_convert.iter().flatten().filter_map(pattern).collect(),
        }))
    }

    /// The bytes in memory for each value of a module's weight, if the scheme is expected to have quantised it.
    pub fn bytes_per_value(&self, module: &BaseModule) -> Option<f64> {
        let bytes = match (self.method, module.experts()) {
            (Method::Fp8, _) => 1.0 + self.block.map_or(0.0, |(_, columns)| 4.0 / columns as f64),
            (Method::Mxfp4, Some(_)) => 0.5 + 1.0 / 32.0,
            (Method::Mxfp4, None) | (Method::BitsAndBytes { has_experts: false }, Some(_)) => return None,
            (Method::BitsAndBytes { .. }, _) => 0.5 + 4.0 / 64.0,
        };
        let name = format!("{}.", module.path);
        (!self.skipped.iter().any(|pattern| pattern.matches(&name))).then_some(bytes)
    }
}

fn flat<T: candle_core::WithDType>(values: Vec<T>) -> Result<Tensor> {
    let count = values.len();
    Ok(Tensor::from_vec(values, count, &Device::Cpu)?)
}

/// A shape as rows and columns, where the rows are all but its last dimension.
fn as_matrix(shape: &[usize]) -> Result<(usize, usize)> {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    match (count, shape) {
        (Some(count @ 1..), [.., _, columns]) => Ok((count / columns, *columns)),
        _ => bail!("it is quantised, and has the shape {shape:?}"),
    }
}

/// FP8, with a scale for each block of rows and columns, or for each matrix. Each row gets its own copy of its scales, so
/// that weights of any height can be stacked.
pub fn fp8(shape: &[usize], codes: Vec<u8>, scales: &[f32], scheme: Option<&Scheme>) -> Result<PackedWeight> {
    let (rows, columns) = as_matrix(shape)?;
    let height = shape[shape.len() - 2];
    let count = |(tall, wide): (usize, usize)| rows / height * height.div_ceil(tall) * columns.div_ceil(wide);
    let blocks = scheme.and_then(|scheme| scheme.block).into_iter().chain([(height, columns), (1, columns)]);
    let Some((tall, wide)) = blocks.into_iter().find(|&block| count(block) == scales.len()) else {
        bail!("its {} scales do not fit its shape {shape:?} and `weight_block_size`", scales.len());
    };
    let across = columns.div_ceil(wide);
    let of_row =
        |row: usize| &scales[(row / height * height.div_ceil(tall) + row % height / tall) * across..][..across];
    let table = flat(FP8_VALUES.to_vec())?;
    let scales = flat((0..rows).flat_map(of_row).copied().collect())?;
    Ok(PackedWeight {
        shape: (rows, columns),
        codes: flat(codes)?,
        table,
        scales,
        block: wide.min(columns),
        run: columns,
    })
}

/// MXFP4, whose codes have a sign, two bits of exponent and one of mantissa, with a power of two for each 32 of them.
pub fn mxfp4(shape: (usize, usize), codes: Vec<u8>, exponents: Vec<u8>) -> Result<PackedWeight> {
    let sizes = [0f32, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let table = flat([sizes, sizes.map(|size| -size)].concat())?;
    Ok(PackedWeight { shape, codes: flat(codes)?, table, scales: flat(exponents)?, block: 32, run: shape.1 })
}

/// The JSON that bitsandbytes stores beside a weight.
#[derive(Deserialize)]
pub struct Nf4State {
    pub shape: Vec<usize>,
    blocksize: usize,
    nested_blocksize: Option<std::num::NonZeroUsize>,
    #[serde(default)]
    nested_offset: f32,
}

impl Nf4State {
    /// Whether its scales are quantised too.
    pub fn is_nested(&self) -> bool {
        self.nested_blocksize.is_some()
    }

    /// Dequantises double-quantised scales. The result is cut short if a code or a block is out of range.
    pub fn unnest(&self, codes: &[u8], table: &[f32], scales: &[f32]) -> Vec<f32> {
        let block = self.nested_blocksize.map_or(1, usize::from);
        let scale = |(index, &code): (usize, &u8)| {
            Some(table.get(usize::from(code))? * scales.get(index / block)? + self.nested_offset)
        };
        codes.iter().enumerate().map_while(scale).collect()
    }
}

/// The 4 bits of bitsandbytes, whose blocks run through the whole weight, and whose bytes have the first code in the high nibble.
pub fn nf4(state: &Nf4State, mut codes: Vec<u8>, table: Vec<f32>, scales: Vec<f32>) -> Result<PackedWeight> {
    codes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
    let shape = as_matrix(&state.shape)?;
    Ok(PackedWeight {
        shape,
        codes: flat(codes)?,
        table: flat(table)?,
        scales: flat(scales)?,
        block: state.blocksize,
        run: shape.0 * shape.1,
    })
}

/// Stacks the rows of several weights, if they are quantised alike.
pub fn stack(mut parts: Vec<PackedWeight>) -> Result<Option<PackedWeight>> {
    let [first, _, ..] = &parts[..] else { return Ok(parts.pop()) };
    let table = |part: &PackedWeight| {
        part.table.to_vec1::<f32>().ok().map(|table| bytemuck::cast_slice::<_, u32>(&table).to_vec())
    };
    let form = |part: &PackedWeight| (part.shape.1, part.block, part.run, part.scales.dtype(), table(part));
    if parts.iter().any(|part| form(part) != form(first) || !part.suits_kernels()) {
        return Ok(None);
    }
    let join = |part: fn(&PackedWeight) -> &Tensor| Tensor::cat(&parts.iter().map(part).collect::<Vec<_>>(), 0);
    let shape = (parts.iter().map(|part| part.shape.0).sum(), first.shape.1);
    Ok(Some(PackedWeight {
        shape,
        codes: join(|part| &part.codes)?,
        scales: join(|part| &part.scales)?,
        table: first.table.clone(),
        ..*first
    }))
}
