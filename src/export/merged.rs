//! Writes a whole Hugging Face model folder with a mix merged into its weights.
//!
//! Tensors are written one at a time, so the model never has to fit in memory.

use std::path::Path;

use candle_core::DType;

use super::{
    merge::{changed_module, merge, read_original, untied_head},
    model_files::write_config_files,
};
use crate::{
    adapter::{BaseModule, Scales},
    data::Encoder,
    error::{Result, bail},
    files::{Entry, write_tensors_by},
    graph::Parameter,
    model::{Model, Weights},
    report::{ProgressReport, Reporter},
};

/// Where the values of one tensor of the exported model.safetensors come from.
enum Origin<'a> {
    /// The checkpoint's tensor of this name, which no adapter changes.
    Copied(&'a Weights, &'a str),
    Computed {
        parameter: Parameter,
        /// The module whose adapters change it, if any do.
        module: Option<&'a BaseModule>,
        /// The index of this slice of the parameter's rows, and the number of slices. Each expert may be its own tensor.
        piece: (usize, usize),
        /// Whether the file stores it with its last two dimensions swapped, as GPT-2's checkpoints do.
        is_transposed: bool,
    },
}

/// The tensors that hold the `parameter` of this `name`. A standard model has them as its base's checkpoint does.
fn outputs_of<'a>(
    model: &'a Model,
    scales: &Scales,
    weights: Option<&'a Weights>,
    parameter: &Parameter,
    name: &str,
) -> Result<Vec<(Entry, Origin<'a>)>> {
    let module = changed_module(model, scales, name);
    let computed =
        |piece, is_transposed| Origin::Computed { parameter: parameter.clone(), module, piece, is_transposed };
    let whole =
        |dtype| vec![(Entry { name: name.into(), dtype, shape: parameter.shape().into() }, computed((0, 1), false))];
    let Some(weights) = weights.filter(|_| !parameter.is_trained()) else { return Ok(whole(DType::F32)) };
    let source = weights.source(parameter.name())?;
    if !model.is_standard() || name != parameter.name() || source.is_resized {
        return Ok(whole(weights.entry(&source.tensors[0])?.dtype));
    }
    let output = |(index, tensor): (usize, &'a String)| {
        let origin = module
            .map_or(Origin::Copied(weights, tensor), |_| computed((index, source.tensors.len()), source.is_transposed));
        // A checkpoint that was saved without its head lacks the `model.` prefix, which the export restores.
        let name = if name.ends_with(&format!(".{tensor}")) { name } else { tensor };
        Ok((Entry { name: name.into(), ..weights.entry(tensor)? }, origin))
    };
    source.tensors.iter().enumerate().map(output).collect()
}

/// Writes the model, with the adapters merged at `scales`, into `folder`. With no `dtype`, each base weight keeps its
/// stored dtype and trained parameters are f32. Quantised weights are written dequantised.
pub fn write_model(
    model: &Model,
    scales: &Scales,
    encoder: &Encoder,
    dtype: Option<DType>,
    folder: &Path,
    reporter: &dyn Reporter,
) -> Result<()> {
    let weights = model.base.as_ref().map(|base| Weights::open(base, reporter)).transpose()?;
    let (weights, mut outputs) = (weights.as_ref(), Vec::new());
    for parameter in model.graph().parameters() {
        outputs.extend(outputs_of(model, scales, weights, &parameter, parameter.name())?);
    }
    let untied = untied_head(model, scales);
    if let Some(head) = untied {
        if !model.is_standard() {
            bail!("an adapter on a tied output head cannot be merged into a model with an edited graph");
        }
        outputs.extend(outputs_of(model, scales, weights, &head.weight, &format!("{}.weight", head.path))?);
    }
    if let Some(weights) = weights.filter(|_| model.is_standard()) {
        for name in weights.unloaded() {
            outputs.push((weights.entry(name)?, Origin::Copied(weights, name)));
        }
    }
    let (mut entries, origins): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
    entries.iter_mut().for_each(|entry| entry.dtype = dtype.unwrap_or(entry.dtype));
    // The parameter whose pieces are being written.
    let mut current = None;
    write_tensors_by(&folder.join("model.safetensors"), &entries, |index| {
        let (done, total) = (index as u64, entries.len() as u64);
        reporter.progress(ProgressReport { what: "writing the model".into(), done, total, in_bytes: false })?;
        let (parameter, module, (piece, pieces), is_transposed) = match &origins[index] {
            Origin::Copied(weights, name) => return weights.read_tensor(name),
            Origin::Computed { parameter, module, piece, is_transposed } => (parameter, module, *piece, is_transposed),
        };
        let values = match (current.take(), module) {
            (Some(values), _) => values,
            (None, Some(module)) => merge(scales, module, parameter, weights)?,
            (None, None) => read_original(parameter, weights)?,
        };
        current = (piece + 1 < pieces).then(|| values.clone());
        Ok(if *is_transposed { values.t()? } else { values.reshape((pieces, ()))?.get(piece)? })
    })?;
    write_config_files(model, encoder, dtype, untied.is_some(), folder)
}
