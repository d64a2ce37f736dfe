//! Reads safetensors files one tensor at a time, so that a whole file is never in memory.
//!
//! They are read rather than mapped: mapped pages count as the process's memory beside the copies made of them, and a
//! file cut short under a mapping kills the process.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use crate::{
    error::{FileResult, Result, bail, input_error},
    text::{display_path, quote},
};

/// A file begins with the length of its header, in this many bytes.
const LENGTH_BYTES: u64 = 8;

/// The header is read whole, so this limits the memory that a damaged length can ask for.
const MAX_HEADER_BYTES: u64 = 100 << 20;

/// An open safetensors file, of which only the header has been read.
pub struct TensorFile {
    path: PathBuf,
    file: File,
    header: Metadata,
    /// The offset in the file at which the tensors' bytes begin.
    data_start: u64,
}

/// The name, dtype and shape of a tensor in a file, without its values.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Entry {
    /// The size of the tensor's values in bytes.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size_in_bytes()
    }
}

/// The length that a file of `size` bytes gives for its header, unless it cannot have a header of that length.
fn header_length(file: &File, size: u64) -> Option<u64> {
    let mut bytes = [0; LENGTH_BYTES as usize];
    file.read_exact_at(&mut bytes, 0).ok()?;

    let length = u64::from_le_bytes(bytes);
    let longest = MAX_HEADER_BYTES.min(size.saturating_sub(LENGTH_BYTES));
    (length <= longest).then_some(length)
}

impl TensorFile {
    /// Reads the header, and checks that the file is long enough for the tensors that it lists.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).reading(path)?;
        let size = file.metadata().reading(path)?.len();
        let Some(length) = header_length(&file, size) else {
            bail!("{} is truncated, or is not a safetensors file: it ends inside its header", display_path(path));
        };

        let mut json = vec![0; length as usize];
        file.read_exact_at(&mut json, LENGTH_BYTES).reading(path)?;
        let header: Metadata = serde_json::from_slice(&json)
            .map_err(|error| input_error!("{} has a damaged header: {error}", display_path(path)))?;

        let data_start = LENGTH_BYTES + length;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed {
            bail!("{} is truncated: it has {size} bytes, and its tensors need {needed}", display_path(path));
        }
        Ok(Self { path: path.into(), file, header, data_start })
    }

    /// The names of the tensors, in the order in which they are stored.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| input_error!("{} has no tensor {}", display_path(&self.path), quote(name)))
    }

    /// Fills `bytes` from this `offset` among the tensors' bytes.
    fn read_at(&self, bytes: &mut [u8], offset: usize) -> Result<()> {
        self.file.read_exact_at(bytes, self.data_start + offset as u64).reading(&self.path)
    }

    /// A tensor's dtype as the file names it.
    pub fn stored_dtype(&self, name: &str) -> Result<Dtype> {
        Ok(self.info(name)?.dtype)
    }

    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.info(name)?.shape)
    }

    /// Reads a tensor's bytes, whatever its dtype.
    pub fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (start, end) = self.info(name)?.data_offsets;
        let mut bytes = vec![0; end - start];
        self.read_at(&mut bytes, start)?;
        Ok(bytes)
    }

    /// A tensor's dtype and shape. It is an error if the dtype is not F32, BF16 or F16.
    pub fn entry(&self, name: &str) -> Result<Entry> {
        let info = self.info(name)?;
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            other => {
                let error = input_error!("{} is stored as {other}; only F32, BF16 and F16 can be read", quote(name));
                return Err(error.in_file(&self.path, None));
            }
        };
        Ok(Entry { name: name.into(), dtype, shape: info.shape.clone() })
    }

    /// Reads a tensor onto the CPU, in its stored dtype.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let info = self.info(name)?;
        match self.entry(name)?.dtype {
            DType::BF16 => self.read_as::<bf16>(info),
            DType::F16 => self.read_as::<f16>(info),
            _ => self.read_as::<f32>(info),
        }
    }

    /// Reads one row of a matrix, in f32.
    pub fn read_row(&self, name: &str, row: usize) -> Result<Vec<f32>> {
        let Entry { dtype, shape, .. } = self.entry(name)?;
        let width = shape.last().copied().unwrap_or(0);
        let row_bytes = width * dtype.size_in_bytes();
        let (start, _) = self.info(name)?.data_offsets;

        let mut bytes = vec![0; row_bytes];
        self.read_at(&mut bytes, start + row * row_bytes)?;

        let values = Tensor::from_raw_buffer(&bytes, dtype, &[width], &Device::Cpu)?;
        Ok(values.to_dtype(DType::F32)?.to_vec1()?)
    }

    /// The CRC-32C of a tensor's bytes, which are read in chunks.
    pub fn checksum(&self, name: &str) -> Result<u32> {
        let (start, end) = self.info(name)?.data_offsets;
        let mut buffer = vec![0; 1 << 20];
        let mut sum = 0;
        for offset in (start..end).step_by(buffer.len()) {
            let count = buffer.len().min(end - offset);
            let chunk = &mut buffer[..count];
            self.read_at(chunk, offset)?;
            sum = crc32c::crc32c_append(sum, chunk);
        }
        Ok(sum)
    }

    fn read_as<T: WithDType + bytemuck::Pod>(&self, info: &TensorInfo) -> Result<Tensor> {
        let mut values: Vec<T> = bytemuck::zeroed_vec(info.shape.iter().product());
        let (start, _) = info.data_offsets;
        self.read_at(bytemuck::cast_slice_mut(&mut values), start)?;
        Ok(Tensor::from_vec(values, info.shape.as_slice(), &Device::Cpu)?)
    }
}
