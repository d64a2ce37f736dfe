//! The GGUF container, version 3: a header with metadata and a list of tensors, and then each tensor's blocks.
//!
//! candle's writer needs every tensor in memory at once, so the file is written here. It is read back with candle.

use std::{
    fs::File,
    io::{BufReader, Write},
    path::{Path, PathBuf},
};

use candle_core::{
    Device, Tensor,
    quantized::{
        GgmlDType,
        gguf_file::{Content, TensorInfo},
    },
};

use crate::{
    error::{FileResult, Result, input_error},
    files::DiskWriter,
    text::quote,
};

/// The header and each tensor end on a multiple of this many bytes.
const ALIGNMENT: usize = 32;

/// A type that a metadata value can have.
pub trait Field {
    /// GGUF's number for the type.
    const TYPE: u32;
    fn append_to(&self, bytes: &mut Vec<u8>);
}

macro_rules! number_field {
    ($($type:ty as $stored:ty = $id:literal),*) => {$(
        impl Field for $type {
            const TYPE: u32 = $id;
            fn append_to(&self, bytes: &mut Vec<u8>) {
                bytes.extend((*self as $stored).to_le_bytes());
            }
        }
    )*};
}
number_field!(usize as u32 = 4, u32 as u32 = 4, i32 as i32 = 5, f32 as f32 = 6, bool as u8 = 7);

impl Field for &str {
    const TYPE: u32 = 8;
    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend((self.len() as u64).to_le_bytes());
        bytes.extend(self.as_bytes());
    }
}

impl<T: Field> Field for Vec<T> {
    const TYPE: u32 = 9;
    fn append_to(&self, bytes: &mut Vec<u8>) {
        T::TYPE.append_to(bytes);
        bytes.extend((self.len() as u64).to_le_bytes());
        self.iter().for_each(|item| item.append_to(bytes));
    }
}

/// A file's keys and values, as they are stored.
#[derive(Default)]
pub struct Metadata {
    count: u64,
    bytes: Vec<u8>,
}

impl Metadata {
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

/// A file whose header has been written. It takes the tensors' bytes in the order in which the header lists them.
pub struct Writer {
    path: PathBuf,
    file: File,
    written: usize,
}

impl Writer {
    pub fn create<'a>(
        path: &Path,
        metadata: &Metadata,
        tensors: impl Iterator<Item = &'a TensorEntry> + Clone,
    ) -> Result<Self> {
        let mut header = b"GGUF".to_vec();
        header.extend(3u32.to_le_bytes());
        header.extend([tensors.clone().count() as u64, metadata.count].map(u64::to_le_bytes).as_flattened());
        header.extend(&metadata.bytes);
        let mut offset = 0;
        for TensorEntry { name, shape, dtype } in tensors {
            name.as_str().append_to(&mut header);
            shape.len().append_to(&mut header);
            header.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
            type_id(*dtype).append_to(&mut header);
            header.extend((offset as u64).to_le_bytes());
            offset += bytes_of(*dtype, shape.iter().product()).next_multiple_of(ALIGNMENT);
        }
        let mut writer = Self { path: path.into(), file: File::create(path).writing(path)?, written: 0 };
        writer.write(&header)?;
        writer.pad()?;
        Ok(writer)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len();
        DiskWriter(&self.file).write_all(bytes).writing(&self.path)
    }

    /// Ends a tensor.
    pub fn pad(&mut self) -> Result<()> {
        self.write(&[0; ALIGNMENT][..self.written.next_multiple_of(ALIGNMENT) - self.written])
    }
}

/// A file whose header has been read.
pub struct Reader {
    path: PathBuf,
    content: Content,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let mut content = Content::read(&mut BufReader::new(File::open(path).reading(path)?))?;
        content.metadata.clear();
        Ok(Self { path: path.into(), content })
    }

    /// `count` elements of a tensor from `start` on, in f32. Both must be whole blocks.
    pub fn read(&self, name: &str, start: usize, count: usize) -> Result<Tensor> {
        let whole =
            self.content.tensor_infos.get(name).ok_or_else(|| input_error!("the file lacks {}", quote(name)))?;
        let offset = whole.offset + bytes_of(whole.ggml_dtype, start) as u64;
        let piece = TensorInfo { ggml_dtype: whole.ggml_dtype, shape: count.into(), offset };
        let mut file = File::open(&self.path).reading(&self.path)?;
        Ok(piece.read(&mut file, self.content.tensor_data_offset, &Device::Cpu)?.dequantize(&Device::Cpu)?)
    }
}
