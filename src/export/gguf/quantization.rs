//! Chooses the type in which each matrix is stored. `q4_k_m` is llama.cpp's mixture of that name.

use candle_core::quantized::GgmlDType;

use crate::export::request::Quant;

/// The value of `general.file_type`.
pub fn file_type(quant: Quant) -> u32 {
    match quant {
        Quant::F32 => 0,
        Quant::F16 => 1,
        Quant::Q8_0 => 7,
        Quant::Q4KM => 15,
        Quant::Bf16 => 32,
    }
}

/// How much rounding a matrix's weights costs the model.
#[derive(Clone, Copy)]
pub enum Sensitivity {
    Usual,
    /// A fused projection for q, k and v.
    Raised,
    /// The v projection or the MLP's down projection, in the layer of this index among so many `layers`.
    ByLayer {
        layer: usize,
        layers: usize,
    },
    /// The output head, or an embedding that it is tied to.
    High,
}

/// More bits go to the first and the last eighth of the layers, and to every third layer between.
fn gets_more_bits(layer: usize, layers: usize) -> bool {
    let middle = layers / 8..7 * layers / 8;
    if !middle.contains(&layer) {
        return true;
    }
    (layer - middle.start) % 3 == 2
}

/// The type for a matrix whose rows have `width` elements. If those are not whole blocks, it is a finer type that
/// fits, and lastly f16.
pub fn matrix_type(quant: Quant, sensitivity: Sensitivity, width: usize) -> GgmlDType {
    use GgmlDType::*;

    let choices: &[_] = match (quant, sensitivity) {
        (Quant::F32, _) => &[F32],
        (Quant::F16, _) => &[F16],
        (Quant::Bf16, _) => &[BF16],
        (Quant::Q8_0, _) => &[Q8_0],
        (Quant::Q4KM, Sensitivity::High) => &[Q6K, Q8_0],
        (Quant::Q4KM, Sensitivity::ByLayer { layer, layers }) if gets_more_bits(layer, layers) => &[Q6K, Q8_0],
        (Quant::Q4KM, Sensitivity::Raised) => &[Q5K, Q5_1],
        (Quant::Q4KM, _) => &[Q4K, Q5_0],
    };
    choices.iter().copied().find(|dtype| width.is_multiple_of(dtype.block_size())).unwrap_or(F16)
}
