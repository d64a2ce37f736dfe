//! Borrows a CPU tensor's values as slices, so that the kernels work on candle's storage without a copy.

use candle_core::{CpuStorage, Device, Result, Shape, Storage, StorageRef, Tensor, bail};

use super::stored::{PackedSlices, StoredWeights};
use crate::Matrix;

/// A tensor's storage, locked for reading, from the tensor's first element on.
pub struct ReadGuard<'a> {
    storage: StorageRef<'a>,
    start: usize,
}

impl<'a> ReadGuard<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self { storage, start: layout.start_offset() }
    }

    /// The values in whichever float type they have.
    pub fn stored(&self) -> Result<StoredWeights<'_>> {
        match &*self.storage {
            Storage::Cpu(CpuStorage::F32(values)) => Ok(StoredWeights::F32(&values[self.start..])),
            Storage::Cpu(CpuStorage::BF16(values)) => Ok(StoredWeights::Bf16(&values[self.start..])),
            Storage::Cpu(CpuStorage::F16(values)) => Ok(StoredWeights::F16(&values[self.start..])),
            _ => bail!("the CPU kernels take f32, bf16 or f16 weights on the CPU"),
        }
    }

    /// The values, if they are bytes.
    fn bytes(&self) -> Option<&[u8]> {
        if let Storage::Cpu(CpuStorage::U8(bytes)) = &*self.storage { Some(&bytes[self.start..]) } else { None }
    }

    /// The values, which must be f32.
    pub fn floats(&self) -> Result<&[f32]> {
        match self.stored() {
            Ok(StoredWeights::F32(values)) => Ok(values),
            _ => bail!("the CPU kernels take f32 tensors on the CPU"),
        }
    }
}

/// Calls `consume` with a weight's values as they are stored, whether or not it is transposed.
pub fn read_stored<T>(matrix: &Matrix, consume: impl FnOnce(StoredWeights) -> Result<T>) -> Result<T> {
    match matrix {
        Matrix::Dense(tensor) => consume(ReadGuard::new(tensor).stored()?),
        Matrix::Blocks { blocks, format, .. } => consume(StoredWeights::Blocks(*format, &blocks.data()?)),
        Matrix::Packed { weight, .. } => {
            let [codes, table, scales] = [&weight.codes, &weight.table, &weight.scales].map(ReadGuard::new);
            let slices = PackedSlices {
                codes: codes.bytes().unwrap_or_default(),
                table: &table.floats()?[..weight.table.elem_count()],
                scales: scales
                    .bytes()
                    .map_or_else(|| scales.floats().map(|floats| (floats, &[][..])), |bytes| Ok((&[], bytes)))?,
                block: weight.block,
                run: weight.run,
            };
            consume(StoredWeights::Packed(&slices, 0))
        }
    }
}

/// Calls `consume` with each f32 tensor's values in row-major order. A strided tensor is copied first.
pub fn read<const N: usize, T>(tensors: [&Tensor; N], consume: impl FnOnce([&[f32]; N]) -> T) -> Result<T> {
    let ordered = tensors.iter().map(|tensor| tensor.contiguous()).collect::<Result<Vec<_>>>()?;
    let locks: Vec<_> = ordered.iter().map(ReadGuard::new).collect();
    let mut slices: [&[f32]; N] = [&[]; N];
    for ((slice, lock), tensor) in slices.iter_mut().zip(&locks).zip(tensors) {
        *slice = &lock.floats()?[..tensor.elem_count()];
    }
    Ok(consume(slices))
}

/// Calls `change` with a contiguous tensor's values, to be changed in place.
pub fn write<T>(tensor: &Tensor, change: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
    let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
    match (&mut *lock.write(), tensor.layout().contiguous_offsets()) {
        (Storage::Cpu(CpuStorage::F32(values)), Some((start, end))) => Ok(change(&mut values[start..end])),
        _ => bail!("the CPU kernels write contiguous f32 tensors on the CPU"),
    }
}

/// Wraps `values` as a CPU tensor.
pub fn tensor(values: Vec<f32>, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::from_vec(values, shape.into(), &Device::Cpu)
}
