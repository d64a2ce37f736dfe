//! A model's safetensors files, as tensors by name. The several stored tensors of a quantised weight count as one.
//!
//! The tensors themselves decide what is quantised, since a checkpoint may leave any layer as it was.

use std::collections::{BTreeMap, BTreeSet};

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
    let names = match repo.is_on_disk(WHOLE) {
        true => TensorFile::open(&repo.find(WHOLE, &Silent).ok()??).ok()?.names(),
        false => read_json::<Index>(&repo.find(INDEX, &Silent).ok()??).ok()?.weight_map.into_keys().collect(),
    };
    Some(names.iter().any(|name| is_wanted(name)))
}

impl Checkpoint {
    /// Fetches the files of the model that is called `name`, and reads their headers.
    pub fn open(repo: &Repo, name: &str, scheme: Option<Scheme>, reporter: &dyn Reporter) -> Result<Self> {
        let paths = match repo.find(WHOLE, reporter)? {
            Some(whole) => vec![whole],
            None => {
                let Some(index) = repo.find(INDEX, reporter)? else {
                    let missing = repo.get(WHOLE, reporter).err();
                    let missing =
                        missing.unwrap_or_else(|| input_error!("{} has no weights", display_path(name.as_ref())));
                    return Err(missing
                        .note("Pickles (pytorch_model.bin) are not read: save the model again with transformers."));
                };
                let shards: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
                shards.iter().map(|shard| repo.get(shard, reporter)).collect::<Result<_>>()?
            }
        };
        let files = paths.iter().map(|path| TensorFile::open(path)).collect::<Result<Vec<_>>>()?;
        let places =
            files.iter().enumerate().flat_map(|(index, file)| file.names().into_iter().map(move |name| (name, index)));
        let mut checkpoint = Self { places: places.collect(), files, encodings: BTreeMap::new(), scheme };
        checkpoint.encodings = checkpoint.find_encodings()?;
        Ok(checkpoint)
    }

    /// Groups the stored tensors into weights, and finds how each is encoded.
    fn find_encodings(&self) -> Result<BTreeMap<String, Encoding>> {
        let mut encodings: BTreeMap<_, _> = self.places.keys().map(|name| (name.clone(), Encoding::Plain)).collect();
        let mut group = |name: &str, encoding: Encoding, parts: &[String]| {
            parts.iter().for_each(|part| drop(encodings.remove(part)));
            encodings.insert(name.into(), encoding);
        };
        for stored in self.places.keys() {
            if let Some((name, _)) = stored.split_once(".quant_state.bitsandbytes__") {
                let state = serde_json::from_slice(&self.file(stored)?.read_bytes(stored)?)
                    .map_err(|error| input_error!("{} is damaged: {error}", quote(stored)))?;
                let parts =
                    ["absmax", "quant_map", "nested_absmax", "nested_quant_map"].map(|part| format!("{name}.{part}"));
                group(name, Encoding::Nf4(state), &[&parts[..], std::slice::from_ref(stored)].concat());
            } else if let Some(name) = stored.strip_suffix("_blocks").filter(|_| self.scheme.is_some()) {
                group(name, Encoding::Mxfp4, &[stored.clone(), format!("{name}_scales")]);
            } else if self.layout(stored)?.0 == Dtype::F8_E4M3 {
                let scales = ["_scale_inv", "_scale"].map(|ending| format!("{stored}{ending}"));
                let Some(scales) = scales.into_iter().find(|scales| self.places.contains_key(scales)) else {
                    bail!("{} is stored as F8_E4M3, and has no scales", quote(stored));
                };
                // The scales of activations are not needed, since those are not quantised here.
                let module = stored.strip_suffix("weight").map_or_else(|| format!("{stored}_"), Into::into);
                group(
                    stored,
                    Encoding::Fp8(scales.clone()),
                    &[scales, format!("{module}activation_scale"), format!("{module}input_scale")],
                );
            }
        }
        Ok(encodings)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.encodings.keys()
    }

    /// The file that holds a stored tensor.
    pub fn file(&self, name: &str) -> Result<&TensorFile> {
        self.places
            .get(name)
            .map(|&index| &self.files[index])
            .ok_or_else(|| input_error!("the weights lack {}", quote(name)))
    }

    fn layout(&self, name: &str) -> Result<(Dtype, &[usize])> {
        self.file(name)?.layout(name)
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
            Encoding::Fp8(_) => self.layout(name)?.1.into(),
            Encoding::Nf4(state) => state.shape.clone(),
            Encoding::Mxfp4 => match *self.layout(&format!("{name}_blocks"))?.1 {
                [experts, rows, blocks, 16] => vec![experts, 32 * blocks, rows],
                ref shape => bail!("the blocks of {} have the shape {shape:?}, which is not MXFP4's", quote(name)),
            },
        };
        Ok(Entry { name: name.into(), dtype: DType::F32, shape })
    }

    /// Reads a quantised tensor as it is, with all but its last dimension as rows. A plain one gives `None`.
    pub fn read_packed(&self, name: &str) -> Result<Option<PackedWeight>> {
        let bytes = |name: &str| self.file(name)?.read_bytes(name);
        let floats = |name: &str| -> Result<Vec<f32>> {
            // A scale of one byte is an exponent.
            if [Dtype::U8, Dtype::F8_E8M0].contains(&self.layout(name)?.0) {
                return Ok(bytes(name)?.into_iter().map(|exponent| (f32::from(exponent) - 127.0).exp2()).collect());
            }
            Ok(self.file(name)?.read(name)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
        };
        let (shape, part) = (self.entry(name)?.shape, |part: &str| format!("{name}{part}"));
        let packed = match self.encoding(name)? {
            Encoding::Plain => return Ok(None),
            Encoding::Fp8(scales) => quantized::fp8(&shape, bytes(name)?, &floats(scales)?, self.scheme.as_ref()),
            Encoding::Mxfp4 => {
                quantized::mxfp4((shape[0] * shape[2], shape[1]), bytes(&part("_blocks"))?, bytes(&part("_scales"))?)
            }
            Encoding::Nf4(state) => {
                let scales = match state.is_nested() {
                    true => state.unnest(
                        &bytes(&part(".absmax"))?,
                        &floats(&part(".nested_quant_map"))?,
                        &floats(&part(".nested_absmax"))?,
                    ),
                    false => floats(&part(".absmax"))?,
                };
                quantized::nf4(state, bytes(name)?, floats(&part(".quant_map"))?, scales)
            }
        };
        let checked = packed.and_then(|packed| {
            packed.validate().map(|()| packed).map_err(|error| input_error!("{}", Error::from(error)))
        });
        checked.map(Some).map_err(|error| error.within(quote(name)))
    }

    /// Reads a tensor onto the CPU, in the dtype and shape of its entry.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let Some(packed) = self.read_packed(name)? else { return self.file(name)?.read(name) };
        let (values, shape) = (packed.dequantize()?, self.entry(name)?.shape);
        Ok(match self.is_packed_transposed(name) {
            true => values.reshape((shape[0], shape[2], shape[1]))?.t()?.contiguous()?,
            false => values.reshape(shape)?,
        })
    }
}
