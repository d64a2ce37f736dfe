//! The arguments of a kernel launch. The `repr(C)` types here and in `fused/` mirror structs in kernels/.

use std::{fmt, marker::PhantomData};

use candle_core::{DType, Result, Tensor, bail, quantized::QTensor};

/// A value that a kernel can take as a parameter.
///
/// # Safety
/// It must have the layout that the C++ type has.
pub unsafe trait Argument {}

/// Declares `repr(C)` types, or plain numbers, as arguments.
macro_rules! arguments {
    ($($type:ty),*) => {$(
        // SAFETY: the type is a number, or a `repr(C)` copy of a struct in kernels/ that the kernels' check exercises.
        unsafe impl $crate::cuda::launch::Argument for $type {}
    )*};
}
pub(super) use arguments;

arguments!(i32, u64, f32, Span<'_>);

/// The elements that a thread takes at once: `VECTOR` in common.cuh.
pub const VECTOR: usize = 8;

/// A size as a kernel's `int`.
pub fn int(size: usize) -> Result<i32> {
    Ok(size.try_into()?)
}

/// A tensor's elements on the card. It borrows the tensor, so the memory cannot be freed before the launch.
/// The default is an absent argument.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Span<'a> {
    address: u64,
    size: u64,
    tensor: PhantomData<&'a Tensor>,
}

impl<'a> Span<'a> {
    /// Refuses a tensor that is not `size` contiguous elements of `dtype`. Kernels rely on that to stay in bounds.
    pub fn new(tensor: &'a Tensor, dtype: DType, size: usize) -> Result<Self> {
        if !tensor.is_contiguous() {
            bail!("a kernel needs a contiguous tensor, and got the strides {:?}", tensor.stride());
        }
        Self::checked(tensor, dtype, size)
    }

    /// As [`Self::new`] for a tensor that is there, and otherwise an absent argument.
    pub fn optional(tensor: Option<&'a Tensor>, dtype: DType, size: usize) -> Result<Self> {
        match tensor {
            Some(tensor) => Self::new(tensor, dtype, size),
            None => Ok(Self::default()),
        }
    }

    /// The elements of a matrix that is stored by rows or by columns, with no gaps.
    pub fn matrix(tensor: &'a Tensor, dtype: DType) -> Result<Self> {
        if !is_dense(tensor) {
            bail!("a kernel needs a matrix without gaps, and got the strides {:?}", tensor.stride());
        }
        Self::checked(tensor, dtype, tensor.elem_count())
    }

    /// The elements from a matrix's first to its last, which may have gaps between its rows or its columns.
    pub fn with_gaps(matrix: &'a Tensor, dtype: DType) -> Result<Self> {
        let sizes_and_strides = matrix.dims().iter().zip(matrix.stride());
        let last_offset: usize = sizes_and_strides.map(|(size, stride)| size.saturating_sub(1) * stride).sum();
        Ok(Self { size: last_offset as u64 + 1, ..Self::checked(matrix, dtype, matrix.elem_count())? })
    }

    /// All of a contiguous tensor of `dtype`.
    pub fn whole(tensor: &'a Tensor, dtype: DType) -> Result<Self> {
        Self::new(tensor, dtype, tensor.elem_count())
    }

    /// As [`Self::whole`] for a tensor that is there, and otherwise an absent argument.
    pub fn whole_or_absent(tensor: Option<&'a Tensor>, dtype: DType) -> Result<Self> {
        match tensor {
            Some(tensor) => Self::whole(tensor, dtype),
            None => Ok(Self::default()),
        }
    }

    /// A quantised weight's blocks, as 16-bit words.
    pub fn blocks(weight: &'a QTensor) -> Result<Self> {
        let blocks = weight.shape().elem_count() / weight.dtype().block_size();
        // `type_size` is the bytes of one block.
        let size = blocks * weight.dtype().type_size() / 2;
        Ok(Self { address: weight.device_ptr()? as u64, size: size as u64, tensor: PhantomData })
    }

    /// Refuses a tensor of another type or number of elements. The caller answers for its layout.
    fn checked(tensor: &'a Tensor, dtype: DType, size: usize) -> Result<Self> {
        if tensor.dtype() != dtype || tensor.elem_count() != size {
            bail!("a kernel needs {size} elements of {dtype:?}, and got {:?} of {:?}", tensor.shape(), tensor.dtype());
        }
        Ok(Self { address: device_address(tensor)?, size: size as u64, tensor: PhantomData })
    }

    pub fn address(self) -> u64 {
        self.address
    }
}

/// Where a tensor's first element is in the card's memory.
#[cfg(feature = "cuda")]
fn device_address(tensor: &Tensor) -> Result<u64> {
    use candle_core::{
        Storage,
        cuda::{CudaStorageSlice, cudarc::driver::DevicePtr},
    };
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("a kernel was given a tensor that is not on the GPU") };

    let start = match &storage.slice {
        CudaStorageSlice::BF16(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F16(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F32(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::U8(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::U32(slice) => slice.device_ptr(slice.stream()).0,
        _ => bail!("no kernel takes {:?}", tensor.dtype()),
    };
    Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

#[cfg(not(feature = "cuda"))]
fn device_address(_: &Tensor) -> Result<u64> {
    Err(candle_core::Error::NotCompiledWithCudaSupport)
}

/// Whether a tensor is a matrix that is stored by rows or by columns, with no gaps.
pub fn is_dense(matrix: &Tensor) -> bool {
    matrix.rank() == 2 && (matrix.is_contiguous() || matrix.is_fortran_contiguous())
}

/// A matrix as cuBLAS takes it.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct Operand<'a> {
    pub values: Span<'a>,
    pub is_by_columns: bool,
    /// How far apart its rows lie, or its columns if it is stored by those.
    pub stride: i32,
}

impl<'a> Operand<'a> {
    /// A matrix that is stored by rows or by columns, or some of the rows and columns of one.
    pub fn of(matrix: &'a Tensor, dtype: DType) -> Result<Self> {
        let (rows, columns) = matrix.dims2()?;
        let strides = matrix.stride();
        let is_by_columns = columns > 1 && strides[1] != 1;
        // The stride of a single row or column may be anything, and cuBLAS wants at least its length.
        let stride = if is_by_columns { strides[1].max(rows) } else { strides[0].max(columns) };
        Ok(Self { values: Span::with_gaps(matrix, dtype)?, is_by_columns, stride: int(stride)? })
    }
}

/// `c = scale·a·b + keep·c` for `a: [m, k]`, `b: [k, n]` and `c: [m, n]`, all of one type. `c` is stored by rows.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct Gemm<'a> {
    pub dtype: DType,
    pub m: i32,
    pub k: i32,
    pub n: i32,
    pub a: Operand<'a>,
    pub b: Operand<'a>,
    pub c: Operand<'a>,
    pub scale: f32,
    pub keep: f32,
}

/// A kernel needs more shared memory than this card gives a block.
#[derive(Debug)]
pub struct TooLittleSharedMemory;

impl fmt::Display for TooLittleSharedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("this GPU has too little shared memory for the kernel")
    }
}

impl std::error::Error for TooLittleSharedMemory {}
