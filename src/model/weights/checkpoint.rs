//! A model's safetensors files, as tensors by name. The several stored tensors of a quantised weight count as one.
//!
//! The tensors themselves decide what is quantised, since a checkpoint may leave any layer as it was.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use candle_core::{DType, Tensor};
use safetensors::Dtype;
use serde::Deserialize;

use super::quantized::{self, Nf4State, Scheme};
use crate::{
    error::{Error, Result, bail, input_error},
    files::{Entry, Repo, TensorFile, read_json},
    ops::PackedWeight,
    report::{Reporter, Silent},
    text::{display_path, quote},
};

pub const WHOLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// model.safetensors.index.json, which maps each tensor to its shard.
#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// How a tensor is stored.
enum Encoding {
    Plain,
    /// FP8, with the name of the tensor that holds its scales.
    Fp8(String),
    /// As `NAME_blocks` and `NAME_scales`, with its last two dimensions swapped.
    Mxfp4,
    Nf4(Nf4State),
}

/// A quantised weight, which is stored as several tensors.
struct QuantizedWeight<'a> {
    name: &'a str,
    encoding: Encoding,
    /// The stored tensors that belong to it, and so are not weights themselves. Not all of them need exist.
    parts: Vec<String>,
}

/// A model's open weight files.
pub struct Checkpoint {
    files: Vec<TensorFile>,
    /// The index of the file that holds each stored tensor.
    places: BTreeMap<String, usize>,
    encodings: BTreeMap<String, Encoding>,
    scheme: Option<Scheme>,
}

/// Whether the weights have a tensor whose name `is_wanted`, if that can be told without downloading them.
pub fn has_tensor(repo: &Repo, is_wanted: impl Fn(&str) -> bool) -> Option<bool> {
    let names = if repo.is_on_disk(WHOLE) {
        let path = repo.find(WHOLE, &Silent).ok()??;
        TensorFile::open(&path).ok()?.names()
    } else {
        let path = repo.find(INDEX, &Silent).ok()??;
        let index: Index = read_json(&path).ok()?;
        index.weight_map.into_keys().collect()
    };
    Some(names.iter().any(|name| is_wanted(name)))
}

/// Fetches the one weight file, or else the shards, of the model that is called `name`.
fn fetch_files(repo: &Repo, name: &str, reporter: &dyn Reporter) -> Result<Vec<PathBuf>> {
    if let Some(whole) = repo.find(WHOLE, reporter)? {
        return Ok(vec![whole]);
    }

    let Some(index) = repo.find(INDEX, reporter)? else {
        // Asking for the missing file gives the repository's own account of why it is not there.
        let missing = match repo.get(WHOLE, reporter) {
            Err(error) => error,
            Ok(_) => input_error!("{} has no weights", display_path(name.as_ref())),
        };
        return Err(missing.note("Pickles (pytorch_model.bin) are not read: save the model again with transformers."));
    };

    let index: Index = read_json(&index)?;
    let shards: BTreeSet<_> = index.weight_map.into_values().collect();
    shards.iter().map(|shard| repo.get(shard, reporter)).collect()
}

impl Checkpoint {
    /// Fetches the files of the model that is called `name`, and reads their headers.
    pub fn open(repo: &Repo, name: &str, scheme: Option<Scheme>, reporter: &dyn Reporter) -> Result<Self> {
        let paths = fetch_files(repo, name, reporter)?;
        let files = paths.iter().map(|path| TensorFile::open(path)).collect::<Result<Vec<_>>>()?;

        let mut places = BTreeMap::new();
        for (index, file) in files.iter().enumerate() {
            for tensor in file.names() {
                places.insert(tensor, index);
            }
        }

        let mut checkpoint = Self { files, places, encodings: BTreeMap::new(), scheme };
        checkpoint.encodings = checkpoint.find_encodings()?;
        Ok(checkpoint)
    }

    /// Groups the stored tensors into weights, and finds how each is encoded.
    fn find_encodings(&self) -> Result<BTreeMap<String, Encoding>> {
        let mut encodings: BTreeMap<_, _> = self.places.keys().map(|name| (name.clone(), Encoding::Plain)).collect();
        for stored in self.places.keys() {
            let Some(weight) = self.weight_marked_by(stored)? else { continue };
            for part in &weight.parts {
                encodings.remove(part);
            }
            encodings.insert(weight.name.into(), weight.encoding);
        }
        Ok(encodings)
    }

    /// The quantised weight that a stored tensor's name or dtype reveals. One tensor of each such weight does so.
    fn weight_marked_by<'a>(&self, stored: &'a str) -> Result<Option<QuantizedWeight<'a>>> {
        if let Some((name, _)) = stored.split_once(".quant_state.bitsandbytes__") {
            let state = serde_json::from_slice(&self.read_bytes(stored)?)
                .map_err(|error| input_error!("{} is damaged: {error}", quote(stored)))?;
            let parts = vec![
                format!("{name}.absmax"),
                format!("{name}.quant_map"),
                format!("{name}.nested_absmax"),
                format!("{name}.nested_quant_map"),
                stored.to_owned(),
            ];
            return Ok(Some(QuantizedWeight { name, encoding: Encoding::Nf4(state), parts }));
        }

        // An ordinary tensor could end in `_blocks` too, so that means MXFP4 only if there is a `quantization_config`.
        if self.scheme.is_some()
            && let Some(name) = stored.strip_suffix("_blocks")
        {
            let parts = vec![stored.to_owned(), format!("{name}_scales")];
            return Ok(Some(QuantizedWeight { name, encoding: Encoding::Mxfp4, parts }));
        }

        if self.stored_dtype(stored)? == Dtype::F8_E4M3 {
            return self.fp8_weight(stored).map(Some);
        }
        Ok(None)
    }

    fn fp8_weight<'a>(&self, name: &'a str) -> Result<QuantizedWeight<'a>> {
        let spellings = [format!("{name}_scale_inv"), format!("{name}_scale")];
        let Some(scales) = spellings.into_iter().find(|scales| self.places.contains_key(scales)) else {
            bail!("{} is stored as F8_E4M3, and has no scales", quote(name));
        };

        // Activations are not quantised here. Their scales are listed only so that they do not count as weights.
        let prefix = match name.strip_suffix("weight") {
            Some(prefix) => prefix.to_owned(),
            None => format!("{name}_"),
        };
        let parts = vec![scales.clone(), format!("{prefix}activation_scale"), format!("{prefix}input_scale")];
        Ok(QuantizedWeight { name, encoding: Encoding::Fp8(scales), parts })
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.encodings.keys()
    }

    /// The file that holds a stored tensor.
    pub fn file(&self, name: &str) -> Result<&TensorFile> {
        let Some(&index) = self.places.get(name) else { bail!("the weights lack {}", quote(name)) };
        Ok(&self.files[index])
    }

    fn stored_dtype(&self, name: &str) -> Result<Dtype> {
        self.file(name)?.stored_dtype(name)
    }

    fn stored_shape(&self, name: &str) -> Result<&[usize]> {
        self.file(name)?.shape(name)
    }

    fn encoding(&self, name: &str) -> Result<&Encoding> {
        self.encodings.get(name).ok_or_else(|| input_error!("the weights lack {}", quote(name)))
    }

    pub fn is_quantized(&self, name: &str) -> bool {
        !matches!(self.encodings.get(name), Some(Encoding::Plain))
    }

    /// Whether [`Self::read_packed`] gives the tensor with its last two dimensions swapped.
    pub fn is_packed_transposed(&self, name: &str) -> bool {
        matches!(self.encodings.get(name), Some(Encoding::Mxfp4))
    }

    /// A tensor's dtype and shape. A quantised one counts as f32.
    pub fn entry(&self, name: &str) -> Result<Entry> {
        let shape = match self.encoding(name)? {
            Encoding::Plain => return self.file(name)?.entry(name),
            Encoding::Fp8(_) => self.stored_shape(name)?.to_vec(),
            Encoding::Nf4(state) => state.shape.clone(),
            Encoding::Mxfp4 => match *self.stored_shape(&format!("{name}_blocks"))? {
                // A block is 16 bytes, which hold 32 codes.
                [experts, rows, blocks, 16] => vec![experts, 32 * blocks, rows],
                ref shape => bail!("the blocks of {} have the shape {shape:?}, which is not MXFP4's", quote(name)),
            },
        };
        Ok(Entry { name: name.into(), dtype: DType::F32, shape })
    }

    /// Reads a quantised tensor as it is, with all but its last dimension as rows. A plain one gives `None`.
    pub fn read_packed(&self, name: &str) -> Result<Option<PackedWeight>> {
        let shape = self.entry(name)?.shape;
        let packed = match self.encoding(name)? {
            Encoding::Plain => return Ok(None),
            Encoding::Fp8(scales) => {
                let codes = self.read_bytes(name)?;
                let scales = self.read_floats(scales)?;
                quantized::fp8(&shape, codes, &scales, self.scheme.as_ref())
            }
            Encoding::Mxfp4 => {
                let codes = self.read_bytes(&format!("{name}_blocks"))?;
                let exponents = self.read_bytes(&format!("{name}_scales"))?;
                // The entry is `[experts, in, out]`, and the codes are `[experts * out, in]`.
                quantized::mxfp4(shape[0] * shape[2], shape[1], codes, exponents)
            }
            Encoding::Nf4(state) => {
                let scales = self.read_nf4_scales(name, state)?;
                let codes = self.read_bytes(name)?;
                let table = self.read_floats(&format!("{name}.quant_map"))?;
                quantized::nf4(state, codes, table, scales)
            }
        };

        let packed = packed.map_err(|error| error.within(quote(name)))?;
        if let Err(error) = packed.validate() {
            return Err(input_error!("{}", Error::from(error)).within(quote(name)));
        }
        Ok(Some(packed))
    }

    fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.file(name)?.read_bytes(name)
    }

    /// Reads a quantised weight's scales or table.
    fn read_floats(&self, name: &str) -> Result<Vec<f32>> {
        // A scale of one byte, e, stands for 2^(e − 127).
        if matches!(self.stored_dtype(name)?, Dtype::U8 | Dtype::F8_E8M0) {
            let exponents = self.read_bytes(name)?;
            return Ok(exponents.into_iter().map(|exponent| (f32::from(exponent) - 127.0).exp2()).collect());
        }

        let values = self.file(name)?.read(name)?;
        Ok(values.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
    }

    /// Each block's scale, which bitsandbytes calls `absmax`. If they are nested, they are themselves codes of one
    /// byte.
    fn read_nf4_scales(&self, name: &str, state: &Nf4State) -> Result<Vec<f32>> {
        if !state.is_nested() {
            return self.read_floats(&format!("{name}.absmax"));
        }

        let codes = self.read_bytes(&format!("{name}.absmax"))?;
        let table = self.read_floats(&format!("{name}.nested_quant_map"))?;
        let scales = self.read_floats(&format!("{name}.nested_absmax"))?;
        Ok(state.unnest(&codes, &table, &scales))
    }

    /// Reads a tensor onto the CPU, in the dtype and shape of its entry.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let Some(packed) = self.read_packed(name)? else { return self.file(name)?.read(name) };

        let values = packed.dequantize()?;
        let shape = self.entry(name)?.shape;
        if self.is_packed_transposed(name) {
            // The entry is `[experts, in, out]`, and the codes are in the order `[experts, out, in]`.
            let swapped = values.reshape((shape[0], shape[2], shape[1]))?;
            return Ok(swapped.t()?.contiguous()?);
        }
        Ok(values.reshape(shape)?)
    }
}
