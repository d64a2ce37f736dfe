//! The right-hand side of a matrix product: a weight as it is stored, read either way round.

use std::sync::Arc;

use candle_core::{
    DType, Device, Result, Tensor,
    quantized::{GgmlDType, QTensor},
};

/// A block format for frozen weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// 32 signed bytes and a scale (`Q8_0`).
    Q8,
    /// 32 nibbles, a scale and a minimum (`Q4_1`).
    Q4,
}

impl Quantization {
    /// Values in a block. A row must be whole blocks.
    pub const BLOCK: usize = 32;

    fn format(self) -> GgmlDType {
        match self {
            Self::Q8 => GgmlDType::Q8_0,
            Self::Q4 => GgmlDType::Q4_1,
        }
    }

    pub fn block_bytes(self) -> usize {
        self.format().type_size()
    }
}

#[derive(Clone)]
pub enum Matrix {
    Dense(Tensor),
    Blocks { blocks: Arc<QTensor>, format: Quantization, transposed: bool },
}

impl Matrix {
    /// Quantises a matrix that is on the CPU, onto `device`.
    pub fn quantize(weight: &Tensor, format: Quantization, device: &Device) -> Result<Self> {
        let blocks = Arc::new(QTensor::quantize_onto(weight, format.format(), device)?);
        Ok(Self::Blocks { blocks, format, transposed: false })
    }

    pub fn t(&self) -> Result<Self> {
        Ok(match self {
            Self::Dense(tensor) => Self::Dense(tensor.detach().t()?),
            Self::Blocks { blocks, format, transposed } => {
                Self::Blocks { blocks: blocks.clone(), format: *format, transposed: !transposed }
            }
        })
    }

    /// The values in `dtype`: a view where they are stored so, else a copy.
    pub fn to_dtype(&self, dtype: DType) -> Result<Tensor> {
        match self {
            // Casting the stored order, and turning it afterwards, keeps the copy contiguous.
            Self::Dense(tensor) if tensor.rank() == 2 && !tensor.is_contiguous() => {
                tensor.detach().t()?.to_dtype(dtype)?.t()
            }
            Self::Dense(tensor) => tensor.detach().to_dtype(dtype),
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
