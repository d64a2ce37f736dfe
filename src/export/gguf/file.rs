//! The GGUF container: a header with metadata and a list of tensors, and then each tensor's blocks.
//!
//! candle's writer needs every tensor in memory at once, so the file is written here. It is read back with candle.

use std::{
    fs::File,
    io::{BufReader, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use candle_core::{
    Device, Tensor,
    quantized::{
        GgmlDType,
        gguf_file::{Content, TensorInfo},
    },
};
use sha2::{Digest, Sha256};

use super::checksum;
use crate::{
    adapter::file::gguf::CHECKSUM,
    error::{FileResult, Result, bail},
    files::{DiskWriter, hex},
    text::quote,
};

/// The header and each tensor end on a multiple of this many bytes.
const ALIGNMENT: usize = 32;

/// The version that a file declares. For a little-endian file, the two have the same layout.
#[derive(Clone, Copy)]
pub enum Version {
    V2 = 2,
    V3 = 3,
}

/// A type that a metadata value can have.
pub trait Field {
    /// GGUF's number for the type.
    const TYPE: u32;

    fn append_to(&self, bytes: &mut Vec<u8>);
}

impl Field for u32 {
    const TYPE: u32 = 4;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_le_bytes());
    }
}

impl Field for usize {
    const TYPE: u32 = u32::TYPE;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        (*self as u32).append_to(bytes);
    }
}

impl Field for i32 {
    const TYPE: u32 = 5;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_le_bytes());
    }
}

impl Field for f32 {
    const TYPE: u32 = 6;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_le_bytes());
    }
}

impl Field for bool {
    const TYPE: u32 = 7;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl Field for &str {
    const TYPE: u32 = 8;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        append_size(self.len(), bytes);
        bytes.extend(self.as_bytes());
    }
}

impl<T: Field> Field for Vec<T> {
    const TYPE: u32 = 9;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        T::TYPE.append_to(bytes);
        append_size(self.len(), bytes);
        for item in self {
            item.append_to(bytes);
        }
    }
}

/// Appends a length, a count or an offset, all of which have 64 bits.
fn append_size(size: usize, bytes: &mut Vec<u8>) {
    bytes.extend((size as u64).to_le_bytes());
}

/// A file's keys and values, as they are stored.
pub struct Metadata {
    count: usize,
    bytes: Vec<u8>,
}

impl Metadata {
    /// Begins with a blank checksum, which [`Writer::finish`] fills in.
    pub fn new() -> Self {
        let mut metadata = Self { count: 0, bytes: Vec::new() };
        metadata.set(CHECKSUM, checksum::BLANK);
        metadata
    }

    /// Adds a key that it does not have yet.
    pub fn set<T: Field>(&mut self, key: &str, value: T) {
        self.count += 1;
        key.append_to(&mut self.bytes);
        T::TYPE.append_to(&mut self.bytes);
        value.append_to(&mut self.bytes);
    }
}

/// A tensor as the header lists it.
#[derive(Clone)]
pub struct TensorEntry {
    pub name: String,
    /// In candle's order. The file has the dimensions in reverse.
    pub shape: Vec<usize>,
    pub dtype: GgmlDType,
}

/// The stored size of so many elements, which must be whole blocks.
fn bytes_of(dtype: GgmlDType, elements: usize) -> usize {
    elements / dtype.block_size() * dtype.type_size()
}

/// GGUF's number for a type of tensor.
fn type_id(dtype: GgmlDType) -> u32 {
    match dtype {
        GgmlDType::F32 => 0,
        GgmlDType::F16 => 1,
        GgmlDType::Q4_0 => 2,
        GgmlDType::Q4_1 => 3,
        GgmlDType::Q5_0 => 6,
        GgmlDType::Q5_1 => 7,
        GgmlDType::Q8_0 => 8,
        GgmlDType::Q8_1 => 9,
        GgmlDType::Q2K => 10,
        GgmlDType::Q3K => 11,
        GgmlDType::Q4K => 12,
        GgmlDType::Q5K => 13,
        GgmlDType::Q6K => 14,
        GgmlDType::Q8K => 15,
        GgmlDType::BF16 => 30,
    }
}

/// All that comes before the padding and the first tensor's bytes.
fn header(version: Version, metadata: &Metadata, tensors: &[&TensorEntry]) -> Vec<u8> {
    let mut header = b"GGUF".to_vec();
    (version as u32).append_to(&mut header);
    append_size(tensors.len(), &mut header);
    append_size(metadata.count, &mut header);
    header.extend(&metadata.bytes);

    let mut offset = 0;
    for TensorEntry { name, shape, dtype } in tensors {
        name.as_str().append_to(&mut header);
        // Unlike the other sizes, the number of dimensions has 32 bits.
        shape.len().append_to(&mut header);
        for &size in shape.iter().rev() {
            append_size(size, &mut header);
        }
        type_id(*dtype).append_to(&mut header);
        append_size(offset, &mut header);
        offset += bytes_of(*dtype, shape.iter().product()).next_multiple_of(ALIGNMENT);
    }
    header
}

/// A file whose header has been written. It takes the tensors' bytes in the order in which the header lists them.
pub struct Writer {
    path: PathBuf,
    file: File,
    /// The number of bytes in the file.
    written: usize,
    /// The hash of those bytes.
    hash: Sha256,
}

impl Writer {
    pub fn create(path: &Path, version: Version, metadata: &Metadata, tensors: &[&TensorEntry]) -> Result<Self> {
        let file = File::create(path).writing(path)?;
        let mut writer = Self { path: path.into(), file, written: 0, hash: Sha256::new() };
        writer.write(&header(version, metadata, tensors))?;
        writer.pad()?;
        Ok(writer)
    }

    /// Writes a tensor's bytes, or the next of them.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len();
        self.hash.update(bytes);
        DiskWriter(&self.file).write_all(bytes).writing(&self.path)
    }

    /// Ends a tensor.
    pub fn pad(&mut self) -> Result<()> {
        let padding = self.written.next_multiple_of(ALIGNMENT) - self.written;
        self.write(&[0; ALIGNMENT][..padding])
    }

    /// Ends the file, by giving it its checksum.
    pub fn finish(&mut self) -> Result<()> {
        let checksum = hex(&self.hash.clone().finalize());
        self.file.seek(SeekFrom::Start(checksum::OFFSET as u64)).writing(&self.path)?;
        DiskWriter(&self.file).write_all(checksum.as_bytes()).writing(&self.path)
    }
}

/// A file whose header has been read.
pub struct Reader {
    path: PathBuf,
    content: Content,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).reading(path)?;
        let mut content = Content::read(&mut BufReader::new(file))?;
        // Only the tensors are read, and the metadata holds the whole vocabulary.
        content.metadata.clear();
        Ok(Self { path: path.into(), content })
    }

    /// `count` elements of a tensor from `start` on, in f32. Both must be whole blocks.
    pub fn read(&self, name: &str, start: usize, count: usize) -> Result<Tensor> {
        let Some(whole) = self.content.tensor_infos.get(name) else {
            bail!("the file lacks {}", quote(name));
        };
        let offset = whole.offset + bytes_of(whole.ggml_dtype, start) as u64;
        let piece = TensorInfo { ggml_dtype: whole.ggml_dtype, shape: count.into(), offset };

        let mut file = File::open(&self.path).reading(&self.path)?;
        let blocks = piece.read(&mut file, self.content.tensor_data_offset, &Device::Cpu)?;
        Ok(blocks.dequantize(&Device::Cpu)?)
    }
}
