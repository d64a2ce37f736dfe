//! [`Export`], which takes an export through its stages a step at a time: choose the dtype, write to a temporary path,
//! verify, and publish.
//!
//! A step can be cancelled only before it has changed anything, so a cancelled step can simply be repeated.

use std::sync::Arc;

use candle_core::Tensor;

use super::{
    Exported,
    destination::Destination,
    draft::{Draft, Written},
    gguf::GgufModelWriter,
    merged::MergedModelWriter,
    request::{Format, Request},
    rounding::RoundingMeasurement,
    verify::{max_logit_difference, sample_logits},
};
use crate::{
    data::Encoder,
    error::{Error, ErrorKind, Result, bail},
    files::Staged,
    graph::Pause,
    infer::AdaptedModel,
    report::{ProgressReport, Reporter},
    runs::ensure_no_repeated_start,
};

/// An export of a mix at its scales. The output appears complete and verified, or not at all: if this is dropped before
/// it has finished, nothing is left behind.
pub struct Export {
    encoder: Arc<Encoder>,
    /// It comes before `staged`, so that its files are closed before they are removed.
    stage: Stage,
    draft: Draft,
    /// The temporary place, until the export has ended.
    staged: Option<Staged>,
}

/// What the next step does.
enum Stage {
    /// Chooses the modules on which rounding is measured.
    Sampling,
    /// Measures one module. After the last, it chooses the dtype.
    Measuring { measurement: RoundingMeasurement },
    /// Writes a whole adapter, or the header of a model's weights.
    Beginning,
    /// Writes one tensor. After the last, it writes the folder's other files.
    WritingMerged { writer: MergedModelWriter },
    /// Writes what llama.cpp makes of one parameter.
    WritingGguf { writer: GgufModelWriter },
    /// Computes the live mix's logits.
    RunningMix { written: Written },
    /// Computes the export's logits, and compares the two.
    RunningExport { written: Written, mix_logits: Tensor },
    /// Moves the export into place.
    Publishing { written: Written, max_logit_difference: f32 },
    /// The export has been published, or has failed.
    Ended,
}

impl Export {
    /// Checks the request and its destination. The weights of `adapted` must not change until the export has ended, so
    /// during a run it should be a snapshot.
    pub fn new(adapted: AdaptedModel, encoder: Arc<Encoder>, request: Request) -> Result<Self> {
        if request.quant.is_some() && request.format != Format::Gguf {
            bail!("`--quant` is for `--format gguf`; the other formats take `--dtype`");
        }
        ensure_no_repeated_start(&adapted.mix)?;
        let destination = Destination::check(&adapted, &request)?;
        if request.format != Format::Merged && adapted.model.graph_source.is_some() {
            bail!("a model with an edited graph exports only as a whole model: use `--format merged`");
        }

        let staged = destination.stage()?;
        let draft = Draft::new(adapted, &encoder, request, destination, staged.path());
        let stage = if draft.may_round_the_mix_away() { Stage::Sampling } else { Stage::Beginning };
        Ok(Self { encoder, stage, draft, staged: Some(staged) })
    }

    /// Does the next small piece of the work. Returns the report once, when the export has been verified and published.
    /// `pause` is called between the layers of a forward pass.
    ///
    /// If `pause` or `reporter` cancels the step, nothing has changed, and the next call repeats it. Any other error
    /// ends the export.
    pub fn step(&mut self, pause: Pause, reporter: &dyn Reporter) -> Result<Option<Exported>> {
        let outcome = self.advance(pause, reporter);

        let has_ended = match &outcome {
            Ok(exported) => exported.is_some(),
            Err(error) => error.kind() != ErrorKind::Cancelled,
        };
        if has_ended {
            self.stage = Stage::Ended;
            // Dropping it removes whatever is still in the temporary place.
            self.staged = None;
        }
        outcome
    }

    fn advance(&mut self, pause: Pause, reporter: &dyn Reporter) -> Result<Option<Exported>> {
        reporter.progress(self.stage.progress()?)?;

        let encoder = &*self.encoder;
        let draft = &mut self.draft;
        let AdaptedModel { model, scales, .. } = &draft.adapted;
        self.stage = match &mut self.stage {
            Stage::Sampling => {
                let dtype = draft.request.float_dtype();
                Stage::Measuring { measurement: RoundingMeasurement::new(model, scales, dtype, reporter)? }
            }
            Stage::Measuring { measurement } if !measurement.is_complete() => {
                measurement.measure_next(scales)?;
                return Ok(None);
            }
            Stage::Measuring { measurement } => {
                draft.choose_dtype(measurement.retained_fraction());
                Stage::Beginning
            }
            Stage::Beginning => begin_writing(draft, encoder, reporter)?,
            Stage::WritingMerged { writer } if !writer.is_complete() => {
                writer.write_next(scales)?;
                return Ok(None);
            }
            Stage::WritingMerged { writer } => Stage::RunningMix { written: draft.finish_merged(encoder, writer)? },
            Stage::WritingGguf { writer } if !writer.is_complete() => {
                writer.write_next(model, scales)?;
                return Ok(None);
            }
            Stage::WritingGguf { writer } => Stage::RunningMix { written: draft.finish_gguf(encoder, writer)? },
            Stage::RunningMix { written } => {
                let mix_logits = sample_logits(&draft.adapted, encoder, pause)?;
                Stage::RunningExport { written: written.clone(), mix_logits }
            }
            Stage::RunningExport { written, mix_logits } => {
                let export_logits = sample_logits(&written.reloaded, encoder, pause)?;
                let max_logit_difference = max_logit_difference(&draft.adapted, mix_logits, &export_logits)?;
                Stage::Publishing { written: written.clone(), max_logit_difference }
            }
            Stage::Publishing { written, max_logit_difference } => {
                let staged = self.staged.take().ok_or_else(already_ended)?;
                let exported = draft.publish(staged, written, *max_logit_difference)?;
                return Ok(Some(exported));
            }
            Stage::Ended => return Err(already_ended()),
        };
        Ok(None)
    }
}

impl Stage {
    fn progress(&self) -> Result<ProgressReport> {
        Ok(match self {
            Self::Sampling | Self::Beginning => ProgressReport::open_ended("preparing the export"),
            Self::Measuring { measurement } => measurement.progress(),
            Self::WritingMerged { writer } => writer.progress(),
            Self::WritingGguf { writer } => writer.progress(),
            Self::RunningMix { .. } | Self::RunningExport { .. } => ProgressReport::open_ended("checking the export"),
            Self::Publishing { .. } => ProgressReport::open_ended("saving the export"),
            Self::Ended => return Err(already_ended()),
        })
    }
}

/// Writes an adapter, which is small, or begins to write a model. Returns the stage that follows.
fn begin_writing(draft: &Draft, encoder: &Encoder, reporter: &dyn Reporter) -> Result<Stage> {
    // Only `Format::Gguf` has a `quant`, and it always has one.
    if let Some(quant) = draft.request.quant() {
        return Ok(Stage::WritingGguf { writer: draft.begin_gguf(encoder, quant, reporter)? });
    }
    Ok(match draft.request.format {
        Format::Peft => Stage::RunningMix { written: draft.write_peft(encoder)? },
        Format::GgufAdapter => Stage::RunningMix { written: draft.write_gguf_adapter(encoder)? },
        // `Format::Gguf` has returned above, which leaves `Format::Merged`.
        _ => Stage::WritingMerged { writer: draft.begin_merged(reporter)? },
    })
}

fn already_ended() -> Error {
    Error::failure("the export has already ended")
}
