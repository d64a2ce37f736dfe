//! Reads a base model's parameters from its checkpoint onto the CPU.
//!
//! Every name and shape is checked against the graph before any tensor is read.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use candle_core::{DType, Tensor};

use super::{
    checkpoint::Checkpoint,
    quantized,
    roles::{InnerModules, Role, modules_of},
    sources::{Source, take_source},
};
use crate::{
    error::{Result, bail, input_error},
    files::Entry,
    graph::Parameter,
    model::Base,
    ops::{Matrix, PackedWeight},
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

impl Weights {
    /// Fetches the files, and checks every name and shape against the graph.
    pub fn open(base: &Base, reporter: &dyn Reporter) -> Result<Self> {
        let modules = modules_of(base);
        let inner = InnerModules::among(&modules);
        let checkpoint = Checkpoint::open(&base.repo, &base.name, base.scheme.clone(), reporter)?;

        let mut unused: BTreeSet<_> = checkpoint.names().cloned().collect();
        let mut sources = HashMap::new();
        for parameter in base.graph.parameters() {
            let source = take_source(base, &checkpoint, &parameter, inner.owner(&parameter), &mut unused)?;
            sources.insert(parameter.name().to_owned(), source);
        }

        if let Some(copy) = unused.iter().find(|name| name.ends_with(HEAD)) {
            ensure_copy_of_head(base, &checkpoint, &sources, copy)?;
        }

        let mut unloaded = Vec::new();
        let mut strays = Vec::new();
        for name in unused {
            if modules.is_not_loaded(&name) {
                unloaded.push(name);
            } else if !IGNORED_TENSORS.iter().any(|ignored| name.ends_with(ignored)) {
                strays.push(name);
            }
        }
        if let Some(first) = strays.first() {
            bail!(
                "the weights of {} hold {} that its config does not call for, such as {}",
                display_path(base.name.as_ref()),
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

    /// A tensor's name and shape, and the dtype to write it in. A quantised one takes the embedding's dtype, which
    /// stands for that of the plain weights, or f32 if there is no plain embedding.
    pub fn entry(&self, tensor: &str) -> Result<Entry> {
        let mut entry = self.checkpoint.entry(tensor)?;
        if self.checkpoint.is_quantized(tensor)
            && let Some(embedding) = self.plain_embedding()
        {
            entry.dtype = self.checkpoint.entry(embedding)?.dtype;
        }
        Ok(entry)
    }

    /// The name of the embedding's tensor, unless that is quantised.
    fn plain_embedding(&self) -> Option<&String> {
        self.checkpoint
            .names()
            .find(|name| name.ends_with("embed_tokens.weight") && !self.checkpoint.is_quantized(name))
    }

    /// One of the checkpoint's tensors on the CPU. A quantised one is in f32.
    pub fn read_tensor(&self, tensor: &str) -> Result<Tensor> {
        self.checkpoint.read(tensor)
    }

    /// A parameter's values on the CPU, in its shape, and in the stored dtype unless they are quantised.
    pub fn read(&self, parameter: &Parameter) -> Result<Tensor> {
        let source = self.source(parameter.name())?;
        let stored = source.tensors.iter().map(|tensor| self.checkpoint.read(tensor)).collect::<Result<Vec<_>>>()?;

        // The tensors of separate experts may differ in dtype, and can be joined only in one.
        let dtype = stored[0].dtype();
        let parts = stored.iter().map(|part| part.to_dtype(dtype)).collect::<Result<Vec<_>, _>>()?;

        let mut whole =
            if source.is_resized { resize_rows(&parts[0], parameter.shape()[0])? } else { Tensor::cat(&parts, 0)? };
        if source.is_transposed {
            whole = whole.t()?.contiguous()?;
        }
        Ok(whole.reshape(parameter.shape())?)
    }

    /// One row of a plain matrix that is not stored transposed, in f32.
    pub fn read_row(&self, parameter: &str, row: usize) -> Result<Vec<f32>> {
        let name = &self.source(parameter)?.tensors[0];
        self.checkpoint.file(name)?.read_row(name, row)
    }

    /// A parameter as the CPU backend takes it. A matrix has all but its last dimension as rows, and an inner weight keeps
    /// its quantised form. Inner weights are those of the linear layers and experts, except the head and the routers.
    pub(super) fn read_stored(&self, parameter: &Parameter, role: Role) -> Result<Matrix> {
        if role == Role::Inner
            && let Some(weight) = self.read_packed(parameter)?
        {
            return Ok(Matrix::Packed { weight: Arc::new(weight), transposed: false });
        }
        dense(&self.read(parameter)?, role)
    }

    /// A parameter in its quantised form, if it has one that the kernels can use as it is.
    fn read_packed(&self, parameter: &Parameter) -> Result<Option<PackedWeight>> {
        let source = self.source(parameter.name())?;
        // Codes cannot be transposed. They are in the parameter's order only if both transpositions happen, or neither.
        let is_in_parameter_order = self.checkpoint.is_packed_transposed(&source.tensors[0]) == source.is_transposed;
        if !is_in_parameter_order {
            return Ok(None);
        }

        let mut parts = Vec::new();
        for tensor in &source.tensors {
            let Some(part) = self.checkpoint.read_packed(tensor)? else { return Ok(None) };
            parts.push(part);
        }

        let stacked = quantized::stack(parts)?;
        Ok(stacked.filter(PackedWeight::suits_kernels))
    }
}

/// Checks that `copy`, a stored head that the graph does not use, is the same as the weight that its head is tied to.
fn ensure_copy_of_head(
    base: &Base,
    checkpoint: &Checkpoint,
    sources: &HashMap<String, Source>,
    copy: &str,
) -> Result<()> {
    let Some((_, head)) = base.graph.last() else { return Ok(()) };
    let Some(tied) = head.parameters().first().and_then(|weight| sources.get(weight.name())) else { return Ok(()) };

    let checksum = |name: &str| checkpoint.file(name)?.checksum(name);
    if checksum(copy)? != checksum(&tied.tensors[0])? {
        bail!(
            "the config of {} ties `{HEAD}` to the embedding, and its weights have another: \
             set `tie_word_embeddings` to false",
            display_path(base.name.as_ref())
        );
    }
    Ok(())
}

/// A parameter's plain values as the CPU backend takes them.
pub(super) fn dense(values: &Tensor, role: Role) -> Result<Matrix> {
    // The CPU matmul upcasts as it goes, so a matrix can stay in its stored dtype.
    let values = if role.is_matrix() { values.flatten_to(values.rank() - 2)? } else { values.to_dtype(DType::F32)? };
    Ok(Matrix::Dense(values))
}

/// Resizes an embedding, a head or a head's bias to this many `rows`. New rows are the mean of the stored ones.
fn resize_rows(stored: &Tensor, rows: usize) -> Result<Tensor> {
    const ROWS_PER_CHUNK: usize = 4096;
    let stored_rows = stored.dim(0)?;
    if rows <= stored_rows {
        return Ok(stored.narrow(0, 0, rows)?.force_contiguous()?);
    }

    // The sum is made in chunks, so that the whole matrix is never held in f32.
    let mut sums = Vec::new();
    for start in (0..stored_rows).step_by(ROWS_PER_CHUNK) {
        let chunk = stored.narrow(0, start, ROWS_PER_CHUNK.min(stored_rows - start))?;
        sums.push(chunk.to_dtype(DType::F32)?.sum_keepdim(0)?);
    }
    let total = Tensor::cat(&sums, 0)?.sum_keepdim(0)?;
    let mean = (total / stored_rows as f64)?.to_dtype(stored.dtype())?;

    let mut new_rows_shape = stored.dims().to_vec();
    new_rows_shape[0] = rows - stored_rows;
    let new_rows = mean.broadcast_as(new_rows_shape)?.contiguous()?;
    Ok(Tensor::cat(&[stored, &new_rows], 0)?)
}
