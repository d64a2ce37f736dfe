//! Writes safetensors files one tensor at a time, so that a whole file is never in memory. The writes are not atomic.

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use candle_core::{DType, Tensor};
use half::{bf16, f16};
use safetensors::tensor::{Metadata, TensorInfo};

use super::{DiskWriter, tensors::Entry};
use crate::error::{Error, FileResult, Result};

/// How many elements are converted and written at once.
const CHUNK_ELEMENTS: usize = 1 << 20;

/// A safetensors file whose header has been written. It takes the tensors in the order in which the header lists them.
pub struct TensorWriter {
    path: PathBuf,
    file: File,
    entries: Vec<Entry>,
    /// The number of tensors that have been written.
    written: usize,
}

impl TensorWriter {
    /// Creates the file, with a header that lists `entries`.
    pub fn create(path: &Path, entries: Vec<Entry>) -> Result<Self> {
        let mut json = serde_json::to_vec(&header_of(&entries)?).writing(path)?;
        // The padding aligns the tensors' bytes to 8.
        json.resize(json.len().next_multiple_of(8), b' ');
        let mut header = (json.len() as u64).to_le_bytes().to_vec();
        header.extend(json);

        let file = File::create(path).writing(path)?;
        let writer = Self { path: path.into(), file, entries, written: 0 };
        writer.write_bytes(&header)?;
        Ok(writer)
    }

    /// The number of tensors that have been written.
    pub fn written(&self) -> usize {
        self.written
    }

    /// Writes the next tensor, converted to the shape and dtype of its entry.
    pub fn write(&mut self, tensor: &Tensor) -> Result<()> {
        let entry = &self.entries[self.written];
        // The `reshape` fails if the tensor has another number of elements than its entry.
        let values = tensor.detach().reshape(entry.shape.as_slice())?.flatten_all()?;

        for start in (0..values.elem_count()).step_by(CHUNK_ELEMENTS) {
            let count = CHUNK_ELEMENTS.min(values.elem_count() - start);
            let chunk = values.narrow(0, start, count)?.to_dtype(entry.dtype)?;
            match entry.dtype {
                DType::BF16 => self.write_bytes(bytemuck::cast_slice(&chunk.to_vec1::<bf16>()?))?,
                DType::F16 => self.write_bytes(bytemuck::cast_slice(&chunk.to_vec1::<f16>()?))?,
                _ => self.write_bytes(bytemuck::cast_slice(&chunk.to_vec1::<f32>()?))?,
            }
        }
        self.written += 1;
        Ok(())
    }

    fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        DiskWriter(&self.file).write_all(bytes).writing(&self.path)
    }
}

/// The header of a file in which these tensors follow one another.
fn header_of(entries: &[Entry]) -> Result<Metadata> {
    let mut infos = Vec::new();
    let mut start = 0;
    for entry in entries {
        let end = start + entry.bytes();
        let info = TensorInfo { dtype: entry.dtype.into(), shape: entry.shape.clone(), data_offsets: (start, end) };
        infos.push((entry.name.clone(), info));
        start = end;
    }

    // transformers refuses a file without this metadata.
    let metadata = HashMap::from([("format".into(), "pt".into())]);
    Metadata::new(Some(metadata), infos).map_err(Error::failure)
}

/// Writes named tensors to a safetensors file, each in its own dtype.
pub fn write_tensors(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let mut entries = Vec::new();
    for (name, tensor) in tensors {
        entries.push(Entry { name: name.clone(), dtype: tensor.dtype(), shape: tensor.dims().into() });
    }

    let mut writer = TensorWriter::create(path, entries)?;
    for (_, tensor) in tensors {
        writer.write(tensor)?;
    }
    Ok(())
}
