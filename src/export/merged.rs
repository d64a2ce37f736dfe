//! Writes a whole Hugging Face model folder with a mix merged into its weights.
//!
//! Tensors are written one at a time, so the model never has to fit in memory.
//!
//! A *standard* model is a pretrained architecture whose graph is unchanged, so that transformers can load it.

use std::path::{Path, PathBuf};

use candle_core::{DType, Tensor};

use super::{
    merge::{changed_module, merge, open_weights, read_original, untied_head},
    model_files::write_config_files,
};
use crate::{
    adapter::{BaseModule, Scales},
    data::Encoder,
    error::{Error, Result, bail},
    files::{Entry, TensorWriter},
    graph::Parameter,
    model::{Model, Weights},
    report::{ProgressReport, Reporter},
};

/// One tensor of the exported model.safetensors.
struct Output {
    entry: Entry,
    origin: Origin,
}

/// Where the values of an [`Output`] come from.
enum Origin {
    /// The checkpoint's tensor of this name, which no adapter changes.
    Copied(String),
    Computed(Piece),
}

/// A parameter, or one of several equal slices of its rows. Each expert may be its own tensor.
struct Piece {
    parameter: Parameter,
    /// The module whose adapters change the parameter, if any do.
    module: Option<BaseModule>,
    index: usize,
    /// The number of slices.
    count: usize,
    /// Whether the file stores it with its last two dimensions swapped, as GPT-2's checkpoints do.
    is_transposed: bool,
}

/// A model folder whose weights are being written.
pub struct MergedModelWriter {
    folder: PathBuf,
    dtype: Option<DType>,
    /// Whether a tied output head has been given a weight of its own.
    unties_head: bool,
    weights: Option<Weights>,
    file: TensorWriter,
    /// For each of the file's tensors, where it comes from.
    origins: Vec<Origin>,
    /// The values of a parameter of which only some pieces have been written.
    partly_written: Option<Tensor>,
}

impl MergedModelWriter {
    /// Begins model.safetensors in `folder`. With no `dtype`, each base weight keeps its stored dtype and trained
    /// parameters are f32. Quantised weights are written dequantised.
    pub fn create(
        model: &Model,
        scales: &Scales,
        dtype: Option<DType>,
        folder: &Path,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let weights = open_weights(model, reporter)?;

        let mut entries = Vec::new();
        let mut origins = Vec::new();
        for Output { entry, origin } in all_outputs(model, scales, weights.as_ref())? {
            entries.push(Entry { dtype: dtype.unwrap_or(entry.dtype), ..entry });
            origins.push(origin);
        }

        let file = TensorWriter::create(&folder.join("model.safetensors"), entries)?;
        let unties_head = untied_head(model, scales).is_some();
        Ok(Self { folder: folder.into(), dtype, unties_head, weights, file, origins, partly_written: None })
    }

    /// Whether every tensor has been written.
    pub fn is_complete(&self) -> bool {
        self.file.written() == self.origins.len()
    }

    pub fn progress(&self) -> ProgressReport {
        ProgressReport::count("writing the model", self.file.written(), self.origins.len())
    }

    /// Writes one more tensor. `scales` are those that it was created with.
    pub fn write_next(&mut self, scales: &Scales) -> Result<()> {
        let weights = self.weights.as_ref();
        let tensor = match &self.origins[self.file.written()] {
            Origin::Copied(name) => {
                let weights = weights.ok_or_else(|| Error::failure("the model has no base to copy a tensor from"))?;
                weights.read_tensor(name)?
            }
            Origin::Computed(piece) => {
                let whole = match self.partly_written.take() {
                    Some(whole) => whole,
                    None => piece.whole_parameter(scales, weights)?,
                };
                let has_more_pieces = piece.index + 1 < piece.count;
                if has_more_pieces {
                    self.partly_written = Some(whole.clone());
                }
                piece.cut_from(whole)?
            }
        };
        self.file.write(&tensor)
    }

    /// Writes everything in the folder except the weights.
    pub fn write_other_files(&self, model: &Model, encoder: &Encoder) -> Result<()> {
        write_config_files(model, encoder, self.dtype, self.unties_head, &self.folder)
    }
}

impl Piece {
    /// The values of all of its parameter, with the adapters merged.
    fn whole_parameter(&self, scales: &Scales, weights: Option<&Weights>) -> Result<Tensor> {
        match &self.module {
            Some(module) => merge(scales, module, &self.parameter, weights),
            None => read_original(&self.parameter, weights),
        }
    }

    /// Its values in the order in which they are stored, given those of the `whole` parameter.
    fn cut_from(&self, whole: Tensor) -> Result<Tensor> {
        // A transposed parameter is always stored as a single piece.
        if self.is_transposed {
            return Ok(whole.t()?);
        }
        // This leaves the piece flat, and the file's writer gives it the shape of its entry.
        Ok(whole.reshape((self.count, ()))?.get(self.index)?)
    }
}

/// The tensors of model.safetensors, in their order.
fn all_outputs(model: &Model, scales: &Scales, weights: Option<&Weights>) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for parameter in model.graph().parameters() {
        outputs.extend(outputs_of(model, scales, weights, &parameter, parameter.name())?);
    }

    if let Some(head) = untied_head(model, scales) {
        if !model.is_standard() {
            bail!("an adapter on a tied output head cannot be merged into a model with an edited graph");
        }
        let name = format!("{}.weight", head.path);
        outputs.extend(outputs_of(model, scales, weights, &head.weight, &name)?);
    }

    // transformers also needs the tensors that are not loaded here, such as those of a vision tower.
    if let Some(weights) = weights
        && model.is_standard()
    {
        for name in weights.unloaded() {
            outputs.push(Output { entry: weights.entry(name)?, origin: Origin::Copied(name.clone()) });
        }
    }
    Ok(outputs)
}

/// The tensors that hold the `parameter` of this `name`. A standard model has them as its base's checkpoint does.
fn outputs_of(
    model: &Model,
    scales: &Scales,
    weights: Option<&Weights>,
    parameter: &Parameter,
    name: &str,
) -> Result<Vec<Output>> {
    let module = changed_module(model, scales, name);
    let weights = match weights {
        Some(weights) if !parameter.is_trained() => weights,
        // Its values do not come from a checkpoint, so it has no stored layout or dtype.
        _ => return Ok(vec![whole_output(parameter, name, module, DType::F32)]),
    };

    let source = weights.source(parameter.name())?;
    // Only a tied head is written under another name than its parameter's, which is the embedding's.
    let is_untied_head = name != parameter.name();
    let keeps_stored_layout = model.is_standard() && !is_untied_head && !source.is_resized;
    if !keeps_stored_layout {
        let dtype = weights.entry(&source.tensors[0])?.dtype;
        return Ok(vec![whole_output(parameter, name, module, dtype)]);
    }

    let mut outputs = Vec::new();
    for (index, stored_name) in source.tensors.iter().enumerate() {
        let mut entry = weights.entry(stored_name)?;
        // A checkpoint that was saved without its head lacks the `model.` prefix, which the export restores.
        let lacks_prefix = name.ends_with(&format!(".{stored_name}"));
        entry.name = if lacks_prefix { name.into() } else { stored_name.clone() };

        let origin = match module {
            Some(module) => Origin::Computed(Piece {
                parameter: parameter.clone(),
                module: Some(module.clone()),
                index,
                count: source.tensors.len(),
                is_transposed: source.is_transposed,
            }),
            None => Origin::Copied(stored_name.clone()),
        };
        outputs.push(Output { entry, origin });
    }
    Ok(outputs)
}

/// One tensor that holds all of a parameter, in the parameter's shape.
fn whole_output(parameter: &Parameter, name: &str, module: Option<&BaseModule>, dtype: DType) -> Output {
    let entry = Entry { name: name.into(), dtype, shape: parameter.shape().into() };
    let piece =
        Piece { parameter: parameter.clone(), module: module.cloned(), index: 0, count: 1, is_transposed: false };
    Output { entry, origin: Origin::Computed(piece) }
}

/// Writes the whole model, with the adapters merged at `scales`, into `folder`, as [`MergedModelWriter`] does.
pub fn write_model(
    model: &Model,
    scales: &Scales,
    encoder: &Encoder,
    dtype: Option<DType>,
    folder: &Path,
    reporter: &dyn Reporter,
) -> Result<()> {
    let mut writer = MergedModelWriter::create(model, scales, dtype, folder, reporter)?;
    while !writer.is_complete() {
        reporter.progress(writer.progress())?;
        writer.write_next(scales)?;
    }
    writer.write_other_files(model, encoder)
}
