//! Finds a base model's parameters among the tensors of its checkpoint, and reads them onto the CPU.
//!
//! Every name and shape is checked against the graph before any tensor is read.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use candle_core::{DType, Tensor};

use super::{checkpoint::Checkpoint, quantized};
use crate::{
    adapter::{BaseModule, BaseModules, spellings},
    error::{Result, bail, input_error},
    files::Entry,
    graph::Parameter,
    model::Base,
    ops::Matrix,
    report::Reporter,
    text::{display_path, plural, quote},
};

/// Tensors that older files hold and that nothing needs: masks, frequencies, and a copy of a tied head.
const IGNORED_TENSORS: [&str; 4] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq", HEAD];
const HEAD: &str = "lm_head.weight";

/// A base model's checkpoint, and where each parameter is in it.
pub struct Weights {
    checkpoint: Checkpoint,
    /// By the parameter's name.
    sources: HashMap<String, Source>,
    /// The tensors of the parts that are not loaded, such as a vision tower.
    unloaded: Vec<String>,
}

/// The tensors that hold one parameter.
pub struct Source {
    /// Their names. There is one, unless each expert is stored separately. Their rows are concatenated in this order.
    pub tensors: Vec<String>,
    /// Whether the last two dimensions are swapped.
    pub is_transposed: bool,
    /// Whether it is an embedding or a head that is stored with another number of tokens than the parameter has.
    pub is_resized: bool,
}

/// The modules that can take adapters.
pub(super) fn modules_of(base: &Base) -> BaseModules {
    BaseModules::of(&base.graph, &base.graph.last().and_then(|(_, head)| head.describe().path).unwrap_or_default())
}

/// The *inner* modules, by their weights' identities: the linear layers and experts, except the head and the routers. Only
/// these are quantised or stored transposed.
pub(super) fn inner_weights(modules: &BaseModules) -> HashMap<usize, &BaseModule> {
    let inner =
        modules.modules.iter().filter(|module| module.weight.shape().len() > 1 && !module.is_head && !module.is_router);
    inner.map(|module| (module.weight.identity(), module)).collect()
}

/// The ways in which a checkpoint may store a parameter, each as the names of its tensors in the order of their rows.
fn candidates(base: &Base, parameter: &Parameter) -> Vec<Vec<String>> {
    let name = parameter.name();
    let renamed =
        base.layout.renames.iter().filter_map(|(ours, theirs)| Some(format!("{}{theirs}", name.strip_suffix(ours)?)));
    let mut all: Vec<_> = std::iter::once(name.to_owned())
        .chain(renamed)
        .flat_map(|name| spellings(&name))
        .map(|name| vec![name])
        .collect();
    // A model that was saved without its head lacks the first part of each name.
    all.extend(name.split_once('.').map(|(_, short)| vec![short.into()]));
    for name in spellings(name) {
        let Some((module, leaf)) = name.rsplit_once('.').filter(|(module, _)| module.ends_with(".experts")) else {
            break;
        };
        let (leaf, ending) = leaf.strip_suffix("_bias").map_or((leaf, "weight"), |leaf| (leaf, "bias"));
        let (experts, parts) =
            (0..parameter.shape()[0], if leaf == "gate_up_proj" { &["gate_proj", "up_proj"][..] } else { &[leaf] });
        let of_expert = |expert| parts.iter().map(move |part| format!("{module}.{expert}.{part}.{ending}"));
        all.push(experts.clone().flat_map(of_expert).collect());
        // Unsloth's gpt-oss has a list for each projection.
        all.push(experts.map(|expert| format!("{module}.{leaf}s.{expert}.{ending}")).collect());
    }
    all
}

/// Finds a parameter among the `unused` tensors, checks their shapes, and takes them out. `module` is the inner module
/// whose weight it is, if any.
fn find_source(
    base: &Base,
    checkpoint: &Checkpoint,
    parameter: &Parameter,
    module: Option<&BaseModule>,
    unused: &mut BTreeSet<String>,
) -> Result<Source> {
    let model = display_path(base.name.as_ref());
    let Some(tensors) = candidates(base, parameter).into_iter().find(|names| unused.contains(&names[0])) else {
        bail!("the weights of {model} lack {}, which its config calls for", quote(parameter.name()));
    };
    let mut wanted = parameter.shape().to_vec();
    let has_experts = module.is_some_and(|module| module.experts().is_some());
    let is_per_expert = tensors.len() > 1 || has_experts && checkpoint.entry(&tensors[0])?.shape.len() == 2;
    let is_transposed = match has_experts {
        true => base.layout.transposes_experts && !is_per_expert,
        false => base.layout.fan_in_fan_out && module.is_some(),
    };
    if is_per_expert {
        let experts = wanted.remove(0);
        wanted[0] = experts * wanted[0] / tensors.len();
    } else if let (true, [.., rows, columns]) = (is_transposed, &mut wanted[..]) {
        std::mem::swap(rows, columns);
    }
    let mut is_resized = false;
    for tensor in &tensors {
        let shape = checkpoint.entry(tensor).map_err(|error| error.within(&model))?.shape;
        if let Some(rows) = base.stored_vocabulary
            && module.is_none()
            && wanted[0] == base.vocabulary()
            && shape.first() == Some(&rows)
        {
            (wanted[0], is_resized) = (rows, true);
        }
        if shape != wanted {
            bail!("in the weights of {model}, {} is {shape:?}, and its config says {wanted:?}", quote(tensor));
        }
        unused.remove(tensor);
    }
    Ok(Source { tensors, is_transposed, is_resized })
}

impl Weights {
    /// Fetches the files, and checks every name and shape against the graph.
    pub fn open(base: &Base, reporter: &dyn Reporter) -> Result<Self> {
        let (model, modules) = (display_path(base.name.as_ref()), modules_of(base));
        let checkpoint = Checkpoint::open(&base.repo, &base.name, base.scheme.clone(), reporter)?;
        let mut unused: BTreeSet<_> = checkpoint.names().cloned().collect();
        let (mut sources, inner) = (HashMap::new(), inner_weights(&modules));
        for parameter in base.graph.parameters() {
            let module = inner.get(&parameter.identity()).copied();
            sources
                .insert(parameter.name().to_owned(), find_source(base, &checkpoint, &parameter, module, &mut unused)?);
        }
        let tied = base.graph.last().and_then(|(_, head)| sources.get(head.parameters().first()?.name()));
        let checksum = |name: &str| checkpoint.file(name)?.checksum(name);
        if let (Some(copy), Some(tied)) = (unused.iter().find(|name| name.ends_with(HEAD)), tied)
            && checksum(copy)? != checksum(&tied.tensors[0])?
        {
            bail!(
                "the config of {model} ties `{HEAD}` to the embedding, and its weights have another: \
                 set `tie_word_embeddings` to false"
            );
        }
        let (unloaded, mut strays): (Vec<_>, Vec<_>) = unused.into_iter().partition(|name| modules.is_not_loaded(name));
        strays.retain(|name| !IGNORED_TENSORS.iter().any(|ignored| name.ends_with(ignored)));
        if let Some(first) = strays.first() {
            bail!(
                "the weights of {model} hold {} that its config does not call for, such as {}",
                plural(strays.len(), "tensor"),
                quote(first)
            );
        }
        Ok(Self { checkpoint, sources, unloaded })
    }

    pub fn source(&self, parameter: &str) -> Result<&Source> {
        self.sources.get(parameter).ok_or_else(|| input_error!("the base model has no {}", quote(parameter)))
    }

    /// The names of the tensors that are not loaded, and that a merged model must have all the same.
    pub fn unloaded(&self) -> &[String] {
        &self.unloaded
    }

    /// A tensor's name and shape, and the dtype to write it in. For a quantised one, that is the plain weights' usual one.
    pub fn entry(&self, tensor: &str) -> Result<Entry> {
        let entry = self.checkpoint.entry(tensor)?;
        let is_embedding =
            |name: &&String| name.ends_with("embed_tokens.weight") && !self.checkpoint.is_quantized(name);
        match self.checkpoint.is_quantized(tensor).then(|| self.checkpoint.names().find(is_embedding)).flatten() {
            Some(embedding) => Ok(Entry { dtype: self.checkpoint.entry(embedding)?.dtype, ..entry }),
            None => Ok(entry),
        }
    }

    /// One of the checkpoint's tensors on the CPU. A quantised one is in f32.
    pub fn read_tensor(&self, tensor: &str) -> Result<Tensor> {
        self.checkpoint.read(tensor)
    }

    /// A parameter's values on the CPU, in its shape, and in the stored dtype unless they are quantised.
    pub fn read(&self, parameter: &Parameter) -> Result<Tensor> {
        let Source { tensors, is_transposed, is_resized } = self.source(parameter.name())?;
        let parts = tensors.iter().map(|tensor| self.checkpoint.read(tensor)).collect::<Result<Vec<_>>>()?;
        let parts = parts.iter().map(|part| part.to_dtype(parts[0].dtype())).collect::<Result<Vec<_>, _>>()?;
        let whole = if *is_resized { resize_rows(&parts[0], parameter.shape()[0])? } else { Tensor::cat(&parts, 0)? };
        Ok(if *is_transposed { whole.t()?.contiguous()? } else { whole }.reshape(parameter.shape())?)
    }

    /// One row of a plain matrix that is not stored transposed, in f32.
    pub fn read_row(&self, parameter: &str, row: usize) -> Result<Vec<f32>> {
        let name = &self.source(parameter)?.tensors[0];
        self.checkpoint.file(name)?.read_row(name, row)
    }

    /// A parameter as the CPU backend takes it. A matrix has all but its last dimension as rows, and with `may_stay_packed`
    /// keeps its quantised form.
    pub(super) fn read_stored(&self, parameter: &Parameter, is_matrix: bool, may_stay_packed: bool) -> Result<Matrix> {
        let Source { tensors, is_transposed, .. } = self.source(parameter.name())?;
        if may_stay_packed && self.checkpoint.is_packed_transposed(&tensors[0]) == *is_transposed {
            let parts =
                tensors.iter().map(|tensor| self.checkpoint.read_packed(tensor)).collect::<Result<Option<Vec<_>>>>()?;
            if let Some(weight) =
                parts.map(quantized::stack).transpose()?.flatten().filter(|weight| weight.suits_kernels())
            {
                return Ok(Matrix::Packed { weight: Arc::new(weight), transposed: false });
            }
        }
        dense(&self.read(parameter)?, is_matrix)
    }
}

/// A parameter's plain values as the CPU backend takes them.
pub(super) fn dense(values: &Tensor, is_matrix: bool) -> Result<Matrix> {
    // The CPU matmul upcasts as it goes, so a matrix can stay in its stored dtype.
    Ok(Matrix::Dense(if is_matrix { values.flatten_to(values.rank() - 2)? } else { values.to_dtype(DType::F32)? }))
}

/// Resizes an embedding, a head or a head's bias to this many `rows`. New rows are the mean of the stored ones.
fn resize_rows(stored: &Tensor, rows: usize) -> Result<Tensor> {
    const ROWS_PER_CHUNK: usize = 4096;
    let count = stored.dim(0)?;
    if rows <= count {
        return Ok(stored.narrow(0, 0, rows)?.force_contiguous()?);
    }
    let sum_from =
        |start| stored.narrow(0, start, ROWS_PER_CHUNK.min(count - start))?.to_dtype(DType::F32)?.sum_keepdim(0);
    let sums = (0..count).step_by(ROWS_PER_CHUNK).map(sum_from).collect::<Result<Vec<_>, _>>()?;
    let mean = (Tensor::cat(&sums, 0)?.sum_keepdim(0)? / count as f64)?.to_dtype(stored.dtype())?;
    let shape = [&[rows - count], &stored.dims()[1..]].concat();
    Ok(Tensor::cat(&[stored, &mean.broadcast_as(shape)?.contiguous()?], 0)?)
}
