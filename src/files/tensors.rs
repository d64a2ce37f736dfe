//! Reads and writes safetensors files one tensor at a time, so that a whole file is never in memory.
//!
//! They are read rather than mapped: mapped pages count as the process's memory beside the copies made of them, and a
//! file cut short under a mapping kills the process.

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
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
    error::{Error, FileResult, Result, bail, input_error},
    text::{display_path, quote},
};

const MAX_HEADER_BYTES: u64 = 100 << 20;

/// An open safetensors file, of which only the header has been read.
pub struct TensorFile {
    path: PathBuf,
    file: File,
    header: Metadata,
    /// The offset in the file at which the tensors' bytes begin.
    start: u64,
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

impl TensorFile {
    /// Reads the header, and checks that the file is long enough for the tensors that it lists.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).reading(path)?;
        let size = file.metadata().reading(path)?.len();
        let mut length = [0; 8];
        let length = file.read_exact_at(&mut length, 0).map_or(u64::MAX, |()| u64::from_le_bytes(length));
        if length > MAX_HEADER_BYTES.min(size.saturating_sub(8)) {
            bail!("{} is truncated, or is not a safetensors file: it ends inside its header", display_path(path));
        }
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8).reading(path)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| input_error!("{} has a damaged header: {error}", display_path(path)))?;
        let start = 8 + length;
        let needed = (8 + length).saturating_add(header.data_len() as u64);
        if size < needed {
            bail!("{} is truncated: it has {size} bytes, and its tensors need {needed}", display_path(path));
        }
        Ok(Self { path: path.into(), file, header, start })
    }

    /// The names of the tensors, in the order in which they are stored.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| input_error!("{} has no tensor {}", display_path(&self.path), quote(name)))
    }

    /// A tensor's dtype as the file names it, and its shape.
    pub fn layout(&self, name: &str) -> Result<(Dtype, &[usize])> {
        self.info(name).map(|info| (info.dtype, &info.shape[..]))
    }

    /// Reads a tensor's bytes, whatever its dtype.
    pub fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (start, end) = self.info(name)?.data_offsets;
        let mut bytes = vec![0; end - start];
        self.file.read_exact_at(&mut bytes, self.start + start as u64).reading(&self.path)?;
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
        match self.entry(name)?.dtype {
            DType::BF16 => self.read_as::<bf16>(self.info(name)?),
            DType::F16 => self.read_as::<f16>(self.info(name)?),
            _ => self.read_as::<f32>(self.info(name)?),
        }
    }

    /// Reads one row of a matrix, in f32.
    pub fn read_row(&self, name: &str, row: usize) -> Result<Vec<f32>> {
        let Entry { dtype, shape, .. } = self.entry(name)?;
        let width = shape.last().copied().unwrap_or(0);
        let mut bytes = vec![0; width * dtype.size_in_bytes()];
        let offset = self.start + (self.info(name)?.data_offsets.0 + row * bytes.len()) as u64;
        self.file.read_exact_at(&mut bytes, offset).reading(&self.path)?;
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &[width], &Device::Cpu)?.to_dtype(DType::F32)?.to_vec1()?)
    }

    /// The CRC-32C of a tensor's bytes, which are read in chunks.
    pub fn checksum(&self, name: &str) -> Result<u32> {
        let (start, end) = self.info(name)?.data_offsets;
        let (mut sum, mut buffer) = (0, vec![0; 1 << 20]);
        for at in (start..end).step_by(buffer.len()) {
            let count = buffer.len().min(end - at);
            self.file.read_exact_at(&mut buffer[..count], self.start + at as u64).reading(&self.path)?;
            sum = crc32c::crc32c_append(sum, &buffer[..count]);
        }
        Ok(sum)
    }

    fn read_as<T: WithDType + bytemuck::Pod>(&self, info: &TensorInfo) -> Result<Tensor> {
        let mut values: Vec<T> = bytemuck::zeroed_vec(info.shape.iter().product());
        let offset = self.start + info.data_offsets.0 as u64;
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut values), offset).reading(&self.path)?;
        Ok(Tensor::from_vec(values, info.shape.as_slice(), &Device::Cpu)?)
    }
}

/// Writes named tensors to a safetensors file, each in its own dtype. The write is not atomic.
pub fn write_tensors(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let entry = |(name, tensor): &(String, Tensor)| Entry {
        name: name.clone(),
        dtype: tensor.dtype(),
        shape: tensor.dims().into(),
    };
    write_tensors_by(path, &tensors.iter().map(entry).collect::<Vec<_>>(), |index| Ok(tensors[index].1.clone()))
}

/// Writes a safetensors file of `entries`. `tensor_at(index)` is called for each entry only when it is about to be
/// written, and its result is converted to that entry's shape and dtype.
pub fn write_tensors_by(
    path: &Path,
    entries: &[Entry],
    mut tensor_at: impl FnMut(usize) -> Result<Tensor>,
) -> Result<()> {
    let mut end = 0;
    let infos = entries.iter().map(|entry| {
        let start = end;
        end += entry.bytes();
        (
            entry.name.clone(),
            TensorInfo { dtype: entry.dtype.into(), shape: entry.shape.clone(), data_offsets: (start, end) },
        )
    });
    // transformers refuses a file without this metadata.
    let metadata = HashMap::from([("format".into(), "pt".into())]);
    let mut header =
        serde_json::to_vec(&Metadata::new(Some(metadata), infos.collect()).map_err(Error::failure)?).writing(path)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let file = File::create(path).writing(path)?;
    let mut file = super::disk::Writer(&file);
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat()).writing(path)?;
    for (index, entry) in entries.iter().enumerate() {
        let values = tensor_at(index)?.detach().reshape(entry.shape.as_slice())?.flatten_all()?;
        const CHUNK_ELEMENTS: usize = 1 << 20;
        for start in (0..values.elem_count()).step_by(CHUNK_ELEMENTS) {
            let chunk =
                values.narrow(0, start, CHUNK_ELEMENTS.min(values.elem_count() - start))?.to_dtype(entry.dtype)?;
            match entry.dtype {
                DType::BF16 => file.write_all(bytemuck::cast_slice(&chunk.to_vec1::<bf16>()?)),
                DType::F16 => file.write_all(bytemuck::cast_slice(&chunk.to_vec1::<f16>()?)),
                _ => file.write_all(bytemuck::cast_slice(&chunk.to_vec1::<f32>()?)),
            }
            .writing(path)?;
        }
    }
    Ok(())
}
