//! Reads a base model's safetensors files, and loads their tensors into the parameters of its graph.
//!
//! Every name and shape is checked against the graph before any tensor is loaded. Tensors are then loaded one at a
//! time, and quantised as they are loaded.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use candle_core::{CpuStorage, DType, Storage, Tensor};
use serde::Deserialize;

use super::base::Base;
use crate::{
    adapter::BaseModules,
    config::Quantize,
    error::{Result, bail, input_error},
    files::{Entry, Progress, ProgressReport, TensorFile, read_json},
    graph::Parameter,
    ops::{BackendKind, Compute, Matrix, Quantization},
    text::{display_path, plural, quote},
};

/// Tensors that older files hold and that nothing needs: masks, frequencies, and a copy of a tied head.
const IGNORED_TENSORS: [&str; 4] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq", HEAD];
const HEAD: &str = "lm_head.weight";

/// A base model's open weight files.
pub struct Weights {
    files: Vec<TensorFile>,
    /// For each parameter's name: the index of its file, its name there, and whether it is stored as `[in, out]`.
    locations: HashMap<String, (usize, String, bool)>,
}

/// model.safetensors.index.json, which maps each tensor to its shard.
#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The identities of the linear layers' weights, except the head's. Only these are quantised or stored transposed.
fn inner_linears(base: &Base) -> HashSet<usize> {
    let head = base.graph.last().and_then(|(_, head)| head.describe().path).unwrap_or_default();
    BaseModules::of(&base.graph, &head)
        .linears()
        .filter(|module| !module.is_head)
        .map(|module| module.weight.identity())
        .collect()
}

impl Weights {
    /// Fetches the files, and checks every name and shape against the graph.
    pub fn open(base: &Base, progress: Progress) -> Result<Self> {
        let repo = &base.repo;
        let model = display_path(base.name.as_ref());
        let paths = match repo.find("model.safetensors", progress)? {
            Some(whole) => vec![whole],
            None => {
                let Some(index) = repo.find("model.safetensors.index.json", progress)? else {
                    let missing = repo
                        .get("model.safetensors", progress)
                        .err()
                        .unwrap_or_else(|| input_error!("{model} has no weights"));
                    return Err(missing
                        .note("Pickles (pytorch_model.bin) are not read: save the model again with transformers."));
                };
                let shards: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
                shards.iter().map(|shard| repo.get(shard, progress)).collect::<Result<_>>()?
            }
        };
        let files = paths.iter().map(|path| TensorFile::open(path)).collect::<Result<Vec<_>>>()?;
        let stored =
            files.iter().enumerate().flat_map(|(index, file)| file.names().into_iter().map(move |name| (name, index)));
        let mut stored: BTreeMap<_, _> = stored.collect();
        let mut locations = HashMap::new();
        let linears = inner_linears(base);
        for parameter in base.graph.parameters() {
            // A model that was saved without its head lacks the first part of each name.
            let name = parameter.name();
            let short = parameter.name().split_once('.').unwrap_or_default().1;
            let Some((found, file)) = stored.remove_entry(name).or_else(|| stored.remove_entry(short)) else {
                bail!("the weights of {model} lack {}, which its config calls for", quote(name));
            };
            let transposed = base.fan_in_fan_out && linears.contains(&parameter.identity());
            let mut shape = files[file].entry(&found)?.shape;
            if transposed {
                shape.reverse();
            }
            if shape != parameter.shape() {
                bail!(
                    "in the weights of {model}, {} is {shape:?}, and its config says {:?}",
                    quote(name),
                    parameter.shape()
                );
            }
            locations.insert(name.to_owned(), (file, found, transposed));
        }
        let tied = base.graph.last().and_then(|(_, head)| locations.get(head.parameters().first()?.name()));
        if let (Some(&copy), Some((file, name, _))) = (stored.get(HEAD), tied)
            && files[copy].checksum(HEAD)? != files[*file].checksum(name)?
        {
            bail!(
                "the config of {model} ties `{HEAD}` to the embedding, and its weights have another: \
                 set `tie_word_embeddings` to false"
            );
        }
        stored.retain(|name, _| !IGNORED_TENSORS.iter().any(|ignored| name.ends_with(ignored)));
        if let Some(first) = stored.keys().next() {
            bail!(
                "the weights of {model} hold {} that its config does not call for, such as {}",
                plural(stored.len(), "tensor"),
                quote(first)
            );
        }
        Ok(Self { files, locations })
    }

    fn location(&self, name: &str) -> Result<&(usize, String, bool)> {
        self.locations.get(name).ok_or_else(|| input_error!("the base model has no {}", quote(name)))
    }

    /// A parameter's stored dtype and shape, and whether it is stored transposed.
    pub fn entry(&self, parameter: &str) -> Result<(Entry, bool)> {
        let (file, name, transposed) = self.location(parameter)?;
        Ok((self.files[*file].entry(name)?, *transposed))
    }

    /// A parameter's values on the CPU, in the stored dtype and the parameter's shape.
    pub fn read(&self, parameter: &str) -> Result<Tensor> {
        let (file, name, transposed) = self.location(parameter)?;
        let tensor = self.files[*file].read(name)?;
        Ok(if *transposed { tensor.t()?.contiguous()? } else { tensor })
    }

    /// One row of a matrix that is not stored transposed, in f32.
    pub fn read_row(&self, parameter: &str, row: usize) -> Result<Vec<f32>> {
        let (file, name, _) = self.location(parameter)?;
        self.files[*file].read_row(name, row)
    }

    /// Loads every parameter that has no values yet onto the device, quantised or cast as needed.
    pub fn bind(&self, base: &Base, compute: &Compute, quantize: Quantize, progress: Progress) -> Result<()> {
        let parameters = base.graph.parameters();
        let linears = inner_linears(base);
        let mut done = 0;
        let total = parameters.iter().map(|parameter| 2 * parameter.count() as u64).sum();
        let mut checksums = BTreeMap::new();
        for parameter in &parameters {
            let tensor = self.read(parameter.name())?;
            checksums.insert(parameter.name(), checksum(&tensor)?);
            // An earlier attempt that was cancelled has loaded some.
            if parameter.is_bound() {
                continue;
            }
            let format = block_format(quantize).filter(|_| linears.contains(&parameter.identity()));
            parameter.bind(match (format, tensor.dims()) {
                (Some(_), [_, width]) if !width.is_multiple_of(Quantization::BLOCK) => {
                    let error = input_error!(
                        "`quantize` needs widths in multiples of 32, and {} has {width}",
                        quote(parameter.name())
                    );
                    return Err(error.at_key("quantize"));
                }
                (Some(format), _) => Matrix::quantize(&tensor, format, &compute.device)?,
                // The CPU matmul upcasts as it goes, so a matrix can stay in its stored dtype.
                (None, [_, _]) if compute.kind == BackendKind::Cpu => Matrix::Dense(tensor),
                (None, [_, _]) => Matrix::Dense(tensor.to_device(&compute.device)?.to_dtype(compute.dtype)?),
                // Norms' weights and biases are in f32 whatever the activations are.
                (None, _) => Matrix::Dense(tensor.to_dtype(DType::F32)?.to_device(&compute.device)?),
            })?;
            done += 2 * parameter.count() as u64;
            progress(ProgressReport { what: "loading the weights".into(), done, total, in_bytes: false })?;
        }
        base.checksum
            .get_or_init(|| checksums.values().fold(0, |sum, own| crc32c::crc32c_append(sum, &own.to_le_bytes())));
        Ok(())
    }

    /// Leaves the weights in their files, to be read each time that the CPU backend uses one.
    pub fn bind_on_demand(self, base: &Base) {
        let weights = std::sync::Arc::new(self);
        base.compute.get_or_init(Compute::cpu);
        for parameter in base.graph.parameters() {
            let weights = weights.clone();
            let name = parameter.name().to_owned();
            parameter.bind_on_demand(move || {
                let tensor = weights.read(&name)?;
                Ok(Matrix::Dense(if tensor.rank() == 2 { tensor } else { tensor.to_dtype(DType::F32)? }))
            });
        }
    }

    /// The bytes that [`Self::bind`] will allocate. This needs only the graph, not the files.
    pub fn footprint(base: &Base, backend: BackendKind, dtype: DType, quantize: Quantize) -> u64 {
        let linears = inner_linears(base);
        let dense = if backend == BackendKind::Cpu { base.stored } else { dtype };
        let bytes =
            |parameter: &Parameter| match block_format(quantize).filter(|_| linears.contains(&parameter.identity())) {
                Some(format) => parameter.count() / Quantization::BLOCK * format.block_bytes(),
                None if parameter.shape().len() == 2 => parameter.count() * dense.size_in_bytes(),
                None => parameter.count() * DType::F32.size_in_bytes(),
            };
        base.graph.parameters().iter().map(|parameter| bytes(parameter) as u64).sum()
    }
}

fn block_format(quantize: Quantize) -> Option<Quantization> {
    match quantize {
        Quantize::None => None,
        Quantize::Q8 => Some(Quantization::Q8),
        Quantize::Q4 => Some(Quantization::Q4),
    }
}

/// The CRC-32C of the bytes of a tensor that has just been read from a file.
fn checksum(tensor: &Tensor) -> Result<u32> {
    let (storage, _) = tensor.storage_and_layout();
    Ok(crc32c::crc32c(match &*storage {
        Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::BF16(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(values),
        _ => bail!("a weight has a type that cannot be read"),
    }))
}
