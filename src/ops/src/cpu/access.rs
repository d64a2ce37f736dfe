//! Borrows a CPU tensor's values as slices, so that the kernels work on candle's storage without a copy.

use std::borrow::Cow;

use candle_core::{CpuStorage, Device, Layout, Result, Shape, Storage, StorageRef, Tensor, bail};

use super::{
    instructions::NibbleTable,
    matmul::Right,
    stored::{PackedSlices, Scales, StoredWeights, Table},
};
use crate::{Matrix, PackedWeight, Quantization};

/// A tensor's storage, locked for reading, from the tensor's first element on.
pub struct ReadGuard<'a> {
    storage: StorageRef<'a>,
    layout: &'a Layout,
}

impl<'a> ReadGuard<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self { storage, layout }
    }

    /// The values in whichever float type they have.
    pub fn stored(&self) -> Result<StoredWeights<'_>> {
        let start = self.layout.start_offset();
        match &*self.storage {
            Storage::Cpu(CpuStorage::F32(values)) => Ok(StoredWeights::F32(&values[start..])),
            Storage::Cpu(CpuStorage::BF16(values)) => Ok(StoredWeights::Bf16(&values[start..])),
            Storage::Cpu(CpuStorage::F16(values)) => Ok(StoredWeights::F16(&values[start..])),
            _ => bail!("the CPU kernels take f32, bf16 or f16 weights on the CPU"),
        }
    }

    /// The values, if they are bytes.
    fn bytes(&self) -> Option<&[u8]> {
        let Storage::Cpu(CpuStorage::U8(bytes)) = &*self.storage else { return None };
        Some(&bytes[self.layout.start_offset()..])
    }

    /// A matrix that is stored by rows or by columns, as the right operand of a matmul.
    pub fn right(&self) -> Result<Right<'_>> {
        let values = self.stored()?;
        match *self.layout.stride() {
            [stride, 1] => Ok(Right { values, first: 0, stride, transposed: false }),
            [1, stride] => Ok(Right { values, first: 0, stride, transposed: true }),
            _ => bail!("the CPU kernels take a weight that is stored by rows or by columns"),
        }
    }

    /// The values, which must be f32.
    pub fn floats(&self) -> Result<&[f32]> {
        match self.stored() {
            Ok(StoredWeights::F32(values)) => Ok(values),
            _ => bail!("the CPU kernels take f32 tensors on the CPU"),
        }
    }
}

/// A weight in any stored format, locked for reading.
/// `Blocks` is in one of candle's quantised formats. `Packed` is as its checkpoint has quantised it: each value is a
/// code that is looked up in a table, times its block's scale.
pub enum WeightGuard<'a> {
    Dense(ReadGuard<'a>),
    Blocks { format: Quantization, bytes: Cow<'a, [u8]>, columns: usize, transposed: bool },
    Packed { parts: Box<PackedGuard<'a>>, transposed: bool },
}

pub struct PackedGuard<'a> {
    weight: &'a PackedWeight,
    codes: ReadGuard<'a>,
    table: ReadGuard<'a>,
    scales: ReadGuard<'a>,
    /// The table again, if it has sixteen values.
    nibbles: Option<NibbleTable>,
}

impl<'a> WeightGuard<'a> {
    pub fn new(matrix: &'a Matrix) -> Result<Self> {
        match *matrix {
            Matrix::Dense(ref tensor) => Ok(Self::Dense(ReadGuard::new(tensor))),
            Matrix::Blocks { ref blocks, format, transposed } => {
                let bytes = blocks.data()?;
                let (_, columns) = blocks.shape().dims2()?;
                Ok(Self::Blocks { format, bytes, columns, transposed })
            }
            Matrix::Packed { ref weight, transposed } => {
                let parts = Box::new(PackedGuard::new(weight)?);
                Ok(Self::Packed { parts, transposed })
            }
        }
    }

    /// The weight as the right operand of a matmul.
    pub fn right(&self) -> Result<Right<'_>> {
        match *self {
            Self::Dense(ref guard) => guard.right(),
            Self::Blocks { format, ref bytes, columns, transposed } => {
                let values = StoredWeights::Blocks(format, bytes);
                Ok(Right { values, first: 0, stride: columns, transposed })
            }
            Self::Packed { ref parts, transposed } => {
                let values = StoredWeights::Packed(parts.slices()?);
                let (_, columns) = parts.weight.shape;
                Ok(Right { values, first: 0, stride: columns, transposed })
            }
        }
    }
}

impl<'a> PackedGuard<'a> {
    fn new(weight: &'a PackedWeight) -> Result<Self> {
        let codes = ReadGuard::new(&weight.codes);
        let table = ReadGuard::new(&weight.table);
        let scales = ReadGuard::new(&weight.scales);

        let values = &table.floats()?[..weight.table.elem_count()];
        let nibbles = <[f32; 16]>::try_from(values).ok().map(NibbleTable::new);
        Ok(Self { weight, codes, table, scales, nibbles })
    }

    fn slices(&self) -> Result<PackedSlices<'_>> {
        let table = match &self.nibbles {
            Some(nibbles) => Table::Nibbles(nibbles),
            None => Table::of_bytes(&self.table.floats()?[..self.weight.table.elem_count()]),
        };
        // Scales that are stored as bytes are the exponents of powers of two.
        let scales = match self.scales.bytes() {
            Some(exponents) => Scales::Exponents(exponents),
            None => Scales::Floats(self.scales.floats()?),
        };
        let PackedWeight { block, run, .. } = *self.weight;
        Ok(PackedSlices { codes: self.codes.bytes().unwrap_or_default(), table, scales, block, run })
    }
}

/// Calls `consume` with each f32 tensor's values in row-major order. A strided tensor is copied first.
pub fn read<const N: usize, T>(tensors: [&Tensor; N], consume: impl FnOnce([&[f32]; N]) -> T) -> Result<T> {
    read_all(&tensors, |slices| consume(std::array::from_fn(|i| slices[i])))
}

/// As [`read`], for any number of tensors.
pub fn read_all<T>(tensors: &[&Tensor], consume: impl FnOnce(&[&[f32]]) -> T) -> Result<T> {
    let ordered = tensors.iter().map(|tensor| tensor.contiguous()).collect::<Result<Vec<_>>>()?;
    let locks: Vec<_> = ordered.iter().map(ReadGuard::new).collect();

    let mut slices = Vec::with_capacity(tensors.len());
    for (lock, tensor) in locks.iter().zip(tensors) {
        slices.push(&lock.floats()?[..tensor.elem_count()]);
    }
    Ok(consume(&slices))
}

/// A copy of a small tensor's values, or an empty list if there is no tensor.
pub fn floats_or_empty(x: Option<&Tensor>) -> Result<Vec<f32>> {
    let Some(x) = x else { return Ok(Vec::new()) };
    read([x], |[values]| values.to_vec())
}

/// Calls `change` with a contiguous tensor's values, to be changed in place.
pub fn write<T>(tensor: &Tensor, change: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
    // candle hands out only a guard for reading. It leads to the lock, and must be gone before that is taken to write.
    let (reading, layout) = tensor.storage_and_layout();
    let lock = StorageRef::rwlock(&reading);
    drop(reading);

    let mut storage = lock.write();
    if let Storage::Cpu(CpuStorage::F32(values)) = &mut *storage
        && let Some((start, end)) = layout.contiguous_offsets()
    {
        return Ok(change(&mut values[start..end]));
    }
    bail!("the CPU kernels write contiguous f32 tensors on the CPU")
}

/// Wraps `values` as a CPU tensor.
pub fn tensor(values: Vec<f32>, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::from_vec(values, shape.into(), &Device::Cpu)
}
