//! The right operand of a matmul: a weight as it is stored, dense or quantised, and possibly transposed.

use std::sync::Arc;

use candle_core::{
    DType, Device, Result, Tensor,
    quantized::{GgmlDType, QTensor},
};

use crate::PackedWeight;

/// A block format for frozen weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// 32 signed bytes and a scale (`Q8_0`).
    Q8,
    /// 32 nibbles, a scale and a minimum (`Q4_1`).
    Q4,
}

impl Quantization {
    /// The number of values in a block. A row must be a whole number of blocks.
    pub const BLOCK: usize = 32;

    fn ggml_dtype(self) -> GgmlDType {
        match self {
            Self::Q8 => GgmlDType::Q8_0,
            Self::Q4 => GgmlDType::Q4_1,
        }
    }

    /// The size of one block in bytes.
    pub fn block_bytes(self) -> usize {
        self.ggml_dtype().type_size()
    }
}

/// A weight in its stored form. Clones share the storage.
#[derive(Clone)]
pub enum Matrix {
    Dense(Tensor),
    /// A quantised weight. Its blocks cannot be rearranged, so transposing only flips the flag.
    Blocks {
        blocks: Arc<QTensor>,
        format: Quantization,
        transposed: bool,
    },
    /// A weight that its checkpoint has quantised.
    Packed {
        weight: Arc<PackedWeight>,
        transposed: bool,
    },
}

impl Matrix {
    /// Quantises a matrix that is on the CPU, onto `device`.
    pub fn quantize(weight: &Tensor, format: Quantization, device: &Device) -> Result<Self> {
        let blocks = Arc::new(QTensor::quantize_onto(weight, format.ggml_dtype(), device)?);
        Ok(Self::Blocks { blocks, format, transposed: false })
    }

    /// The rows and columns, after any transposing.
    pub fn dims2(&self) -> Result<(usize, usize)> {
        let (rows, columns) = match self {
            Self::Dense(tensor) => return tensor.dims2(),
            Self::Blocks { blocks, .. } => blocks.shape().dims2()?,
            Self::Packed { weight, .. } => weight.shape,
        };
        if self.is_transposed() { Ok((columns, rows)) } else { Ok((rows, columns)) }
    }

    /// Whether it is the transpose of what is stored.
    pub(crate) fn is_transposed(&self) -> bool {
        match self {
            Self::Dense(tensor) => tensor.stride().last() != Some(&1),
            Self::Blocks { transposed, .. } | Self::Packed { transposed, .. } => *transposed,
        }
    }

    /// The transpose, as a view with no gradient.
    pub fn t(&self) -> Result<Self> {
        Ok(match self {
            Self::Dense(tensor) => Self::Dense(tensor.detach().t()?),
            Self::Packed { weight, transposed } => Self::Packed { weight: weight.clone(), transposed: !transposed },
            Self::Blocks { blocks, format, transposed } => {
                Self::Blocks { blocks: blocks.clone(), format: *format, transposed: !transposed }
            }
        })
    }

    /// The values as a dense tensor with no gradient: a view if they are stored in `dtype`, and otherwise a copy.
    pub fn to_dtype(&self, dtype: DType) -> Result<Tensor> {
        match self {
            // Casting the stored order, and transposing afterwards, keeps the copy contiguous.
            Self::Dense(tensor) if tensor.rank() == 2 && !tensor.is_contiguous() => {
                tensor.detach().t()?.to_dtype(dtype)?.t()
            }
            Self::Dense(tensor) => tensor.detach().to_dtype(dtype),
            Self::Packed { weight, transposed } => {
                let stored = weight.dequantize()?.to_dtype(dtype)?;
                if *transposed { stored.t() } else { Ok(stored) }
            }
            Self::Blocks { blocks, transposed, .. } => {
                let stored = blocks.dequantize(&blocks.device())?.to_dtype(dtype)?;
                if *transposed { stored.t() } else { Ok(stored) }
            }
        }
    }

    /// The tensor, if gradients are wanted for it.
    pub fn trained(&self) -> Option<&Tensor> {
        match self {
            Self::Dense(tensor) if tensor.track_op() => Some(tensor),
            _ => None,
        }
    }
}

impl From<&Tensor> for Matrix {
    fn from(tensor: &Tensor) -> Self {
        Self::Dense(tensor.detach())
    }
}
