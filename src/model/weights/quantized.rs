//! The forms in which checkpoints are published quantised: FP8, MXFP4, and the 4 bits of bitsandbytes.
//!
//! Each becomes a [`PackedWeight`], which keeps the codes as they are. The numbers are those of the dequantised weights,
//! since activations are never quantised. Its `block` is how many values share a scale, and its blocks begin anew after
//! each `run` of values.

use std::num::NonZeroUsize;

use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    adapter::BaseModule,
    error::{Error, Result, bail, input_error},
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

/// The size of a part of an FP8 matrix that has one scale.
#[derive(Clone, Copy)]
struct Block {
    rows: usize,
    columns: usize,
}

/// What a `quantization_config` says.
#[derive(Clone)]
pub struct Scheme {
    method: Method,
    /// The rows and columns of an FP8 weight that share a scale. Without it, a weight has one scale.
    block: Option<Block>,
    /// Patterns for the paths of modules that are not quantised.
    skipped: Vec<glob::Pattern>,
}

#[derive(Deserialize)]
struct Keys {
    quant_method: Option<String>,
    load_in_4bit: Option<bool>,
    weight_block_size: Option<(NonZeroUsize, NonZeroUsize)>,
    #[serde(alias = "llm_int8_skip_modules")]
    modules_to_not_convert: Option<Vec<String>>,
}

impl Scheme {
    /// Reads the value of `quantization_config`, which may be null.
    /// `has_4_bit_experts` looks at the checkpoint's tensor names, and gives `None` if that would take a download.
    pub fn parse(config: &Value, has_4_bit_experts: impl FnOnce() -> Option<bool>) -> Result<Option<Self>> {
        if config.is_null() {
            return Ok(None);
        }

        let keys: Keys = read_keys(config).map_err(|error| error.within("`quantization_config`"))?;
        let method = match keys.quant_method.as_deref() {
            Some("fp8") => Method::Fp8,
            Some("mxfp4") => Method::Mxfp4,
            Some("bitsandbytes") | None if keys.load_in_4bit == Some(true) => {
                Method::BitsAndBytes { has_experts: has_4_bit_experts() == Some(true) }
            }
            other => return Err(unknown_method(other)),
        };
        let block = keys.weight_block_size.map(|(rows, columns)| Block { rows: rows.get(), columns: columns.get() });

        let skipped_names = keys.modules_to_not_convert.unwrap_or_default();
        let skipped = skipped_names.iter().filter_map(|name| glob::Pattern::new(&format!("*{name}.*")).ok()).collect();

        Ok(Some(Self { method, block, skipped }))
    }

    /// The bytes in memory for each value of a module's weight, if the scheme is expected to have quantised it.
    pub fn bytes_per_value(&self, module: &BaseModule) -> Option<f64> {
        if !self.quantizes(module) {
            return None;
        }

        // Each is the bytes of a code, plus those of a scale divided among the values that share it: an f32 for a
        // block's columns in FP8, one byte for 32 values in MXFP4, and an f32 for the usual 64 in bitsandbytes.
        Some(match self.method {
            Method::Fp8 => 1.0 + self.block.map_or(0.0, |block| 4.0 / block.columns as f64),
            Method::Mxfp4 => 0.5 + 1.0 / 32.0,
            Method::BitsAndBytes { .. } => 0.5 + 4.0 / 64.0,
        })
    }

    fn quantizes(&self, module: &BaseModule) -> bool {
        // The patterns have a dot after a module's name, so that `layers.1` does not match `layers.10`.
        let name = format!("{}.", module.path);
        if self.skipped.iter().any(|pattern| pattern.matches(&name)) {
            return false;
        }

        let is_experts = module.experts().is_some();
        match self.method {
            Method::Fp8 => true,
            Method::Mxfp4 => is_experts,
            Method::BitsAndBytes { has_experts } => has_experts || !is_experts,
        }
    }
}

fn unknown_method(method: Option<&str>) -> Error {
    let method = match method {
        Some("bitsandbytes") => "`bitsandbytes` in 8 bits".into(),
        Some(method) => quote(method),
        None => "null".into(),
    };
    input_error!(
        "its `quantization_config` has the method {method}, which is not implemented; \
         the choices are fp8, mxfp4, and bitsandbytes in 4 bits"
    )
}

fn flat<T: candle_core::WithDType>(values: Vec<T>) -> Result<Tensor> {
    let count = values.len();
    Ok(Tensor::from_vec(values, count, &Device::Cpu)?)
}

/// A shape as rows and columns, where the rows are all but its last dimension.
fn as_matrix(shape: &[usize]) -> Result<(usize, usize)> {
    let elements = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
    if let Some(elements) = elements
        && elements > 0
        && shape.len() >= 2
    {
        let columns = shape[shape.len() - 1];
        return Ok((elements / columns, columns));
    }
    bail!("it is quantised, and has the shape {shape:?}")
}

/// FP8, with a scale for each block of rows and columns, or for each matrix. Each row gets its own copy of its scales, so
/// that weights of any height can be stacked.
pub fn fp8(shape: &[usize], codes: Vec<u8>, scales: &[f32], scheme: Option<&Scheme>) -> Result<PackedWeight> {
    let (rows, columns) = as_matrix(shape)?;
    let matrix_rows = shape[shape.len() - 2];
    let matrices = rows / matrix_rows;

    let configured = scheme.and_then(|scheme| scheme.block);
    let Some(block) = fitting_block(configured, [matrices, matrix_rows, columns], scales.len()) else {
        bail!("its {} scales do not fit its shape {shape:?} and `weight_block_size`", scales.len());
    };

    // The stored scales are `[matrices, blocks_down, blocks_across]`.
    let blocks_down = matrix_rows.div_ceil(block.rows);
    let blocks_across = columns.div_ceil(block.columns);
    let mut row_scales = Vec::with_capacity(rows * blocks_across);
    for row in 0..rows {
        let matrix = row / matrix_rows;
        let block_row = row % matrix_rows / block.rows;
        let start = (matrix * blocks_down + block_row) * blocks_across;
        row_scales.extend_from_slice(&scales[start..start + blocks_across]);
    }

    Ok(PackedWeight {
        shape: (rows, columns),
        codes: flat(codes)?,
        table: flat(FP8_VALUES.to_vec())?,
        scales: flat(row_scales)?,
        block: block.columns.min(columns),
        run: columns,
    })
}

/// The block with which a weight of this `shape` has so many scales: the configured one, a whole matrix, or a row.
fn fitting_block(configured: Option<Block>, shape: [usize; 3], scale_count: usize) -> Option<Block> {
    let [matrices, rows, columns] = shape;
    let fits = |block: &Block| matrices * rows.div_ceil(block.rows) * columns.div_ceil(block.columns) == scale_count;

    if configured.as_ref().is_some_and(fits) {
        return configured;
    }
    [Block { rows, columns }, Block { rows: 1, columns }].into_iter().find(fits)
}

/// MXFP4, whose codes have a sign, two bits of exponent and one of mantissa, with a power of two for each 32 of them.
pub fn mxfp4(rows: usize, columns: usize, codes: Vec<u8>, exponents: Vec<u8>) -> Result<PackedWeight> {
    let positive = [0f32, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let negative = positive.map(|value| -value);

    Ok(PackedWeight {
        shape: (rows, columns),
        codes: flat(codes)?,
        table: flat([positive, negative].concat())?,
        scales: flat(exponents)?,
        block: 32,
        run: columns,
    })
}

/// The JSON that bitsandbytes stores beside a weight.
#[derive(Deserialize)]
pub struct Nf4State {
    pub shape: Vec<usize>,
    blocksize: usize,
    nested_blocksize: Option<NonZeroUsize>,
    #[serde(default)]
    nested_offset: f32,
}

impl Nf4State {
    /// Whether its scales are quantised too.
    pub fn is_nested(&self) -> bool {
        self.nested_blocksize.is_some()
    }

    /// Dequantises double-quantised scales. The result is cut short if a code or a block is out of range, and the
    /// weight then fails its validation.
    pub fn unnest(&self, codes: &[u8], table: &[f32], scales: &[f32]) -> Vec<f32> {
        let block = self.nested_blocksize.map_or(1, usize::from);

        let mut values = Vec::with_capacity(codes.len());
        for (index, &code) in codes.iter().enumerate() {
            let Some(value) = table.get(usize::from(code)) else { break };
            let Some(scale) = scales.get(index / block) else { break };
            values.push(value * scale + self.nested_offset);
        }
        values
    }
}

/// The 4 bits of bitsandbytes, whose blocks run through the whole weight, and whose bytes have the first code in the high nibble.
pub fn nf4(state: &Nf4State, mut codes: Vec<u8>, table: Vec<f32>, scales: Vec<f32>) -> Result<PackedWeight> {
    // A `PackedWeight` has the first code in the low nibble, so the two are swapped.
    for byte in &mut codes {
        *byte = byte.rotate_left(4);
    }

    let (rows, columns) = as_matrix(&state.shape)?;
    Ok(PackedWeight {
        shape: (rows, columns),
        codes: flat(codes)?,
        table: flat(table)?,
        scales: flat(scales)?,
        block: state.blocksize,
        run: rows * columns,
    })
}

/// What weights must have in common for their rows to be stacked.
#[derive(PartialEq)]
struct Form {
    columns: usize,
    block: usize,
    run: usize,
    scales: DType,
    /// The table is compared by its bits, since FP8's holds NaN.
    table_bits: Option<Vec<u32>>,
}

impl Form {
    fn of(weight: &PackedWeight) -> Self {
        let (_, columns) = weight.shape;
        let table = weight.table.to_vec1::<f32>().ok();
        Self {
            columns,
            block: weight.block,
            run: weight.run,
            scales: weight.scales.dtype(),
            table_bits: table.map(|table| table.into_iter().map(f32::to_bits).collect()),
        }
    }
}

/// Stacks the rows of several weights, if they are quantised alike.
pub fn stack(mut parts: Vec<PackedWeight>) -> Result<Option<PackedWeight>> {
    if parts.len() < 2 {
        return Ok(parts.pop());
    }

    let first = &parts[0];
    let form = Form::of(first);
    if parts.iter().any(|part| Form::of(part) != form || !part.suits_kernels()) {
        return Ok(None);
    }

    let mut rows = 0;
    let mut codes = Vec::new();
    let mut scales = Vec::new();
    for part in &parts {
        let (part_rows, _) = part.shape;
        rows += part_rows;
        codes.push(&part.codes);
        scales.push(&part.scales);
    }

    Ok(Some(PackedWeight {
        shape: (rows, form.columns),
        codes: Tensor::cat(&codes, 0)?,
        scales: Tensor::cat(&scales, 0)?,
        table: first.table.clone(),
        ..*first
    }))
}
