//! The end of a run, however it came: the last checkpoint, the final status, and the advice that follows an error.

use std::path::Path;

use super::{
    DIVERGENCE_HINT, MAX_NON_FINITE_STEPS, Outcome, Supervisor, Trainer,
    evaluate::Verdict,
    save::{Keep, SnapshotResult, with_retries},
};
use crate::{
    adapter::Scales,
    config::{Quantize, TrainConfig},
    error::{Error, ErrorKind, Result},
    files::Staged,
    report::Silent,
    runs::{ADAPTER, Status},
    text::{display_path, shell_word},
    train::{
        checkpoint::{self, CheckpointWriter},
        distributed::dismiss,
        folder,
    },
};

/// What has become of the last step's weights.
enum LastStep {
    Saved,
    /// They have diverged, and so are not saved. The text says how that shows.
    Diverged(String),
}

impl Trainer {
    /// Saves the steps that have been trained, whatever the loop's `outcome`, and records how the run has ended.
    pub(super) fn finish(mut self, outcome: Result<Outcome>, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        if let Ok(compute) = self.train_state.plan.model.compute() {
            // The memory that was kept between steps goes back to the system. That fails too if the GPU has failed, and
            // then the run's own error is the one to report.
            let _ = compute.keep_memory(false);
        }
        // The streak is shortened so that a resumed run does not fail at its first step that is not finite. One
        // entry stays, to record that the last step was not finite.
        if self.position.not_finite.len() >= MAX_NON_FINITE_STEPS {
            self.position.not_finite.truncate(1);
        }

        let mut outcome = self.save_and_conclude(outcome, supervisor);
        if let Err(error) = with_retries(|| self.journal.repair()) {
            self.warn(format!("{error}, so its last rows are missing"), supervisor);
        }
        // After a success the other MPI ranks are told to end. After a failure they are aborted instead.
        if outcome.is_ok()
            && let Err(error) = dismiss()
        {
            outcome = Err(error);
        }

        // The end is recorded in any case, and the run's own error comes before one in recording it.
        let recorded = self.record_end(&outcome);
        let outcome = outcome?;
        recorded?;
        Ok(outcome)
    }

    /// Saves the last step, and then does what is left for a run with this `outcome`.
    fn save_and_conclude(&mut self, outcome: Result<Outcome>, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        let saved = self.save_last_step(supervisor);
        let outcome = match outcome {
            Ok(outcome) => outcome,
            Err(error) => return Err(self.add_resume_hint(add_note_on_saving(error, saved))),
        };

        let last_step = saved.map_err(|error| self.add_resume_hint(error))?;
        match outcome {
            Outcome::Finished => self.conclude(last_step, supervisor)?,
            Outcome::Stopped => {
                self.conclude_stop(last_step, supervisor)?;
                // The objective's `finish` fails if a reward program has. A job scheduler's signal ends that program
                // too, so after a stop that was not planned, a failed evaluation does not make the run a failure.
                if self.is_stop_planned || !self.position.evaluation_failed {
                    self.train_state.objective.finish().map_err(|error| self.add_resume_hint(error))?;
                }
            }
        }
        Ok(outcome)
    }

    /// Writes how the run has ended to its log and to run.json.
    fn record_end(&mut self, outcome: &Result<Outcome>) -> Result<()> {
        self.record.status = match outcome {
            Ok(Outcome::Finished) => Status::Finished,
            Ok(Outcome::Stopped) => Status::Stopped,
            Err(_) => Status::Failed,
        };
        self.record.error = outcome.as_ref().err().map(Error::to_string);
        if self.record.status != Status::Finished {
            self.record.stopped_early = false;
        }

        let error = self.record.error.as_deref().unwrap_or_default();
        self.journal.log(&format!("{} at step {}. {error}", self.record.status.name(), self.position.step));
        for remark in self.record.remarks() {
            self.journal.log(&remark);
        }

        self.record.worker = None;
        with_retries(|| folder::write_record(self.folder(), &self.record))
    }

    /// Saves the current step unless its weights have diverged, and waits until every save is on disk.
    fn save_last_step(&mut self, supervisor: &mut dyn Supervisor) -> Result<LastStep> {
        let snapshot = match self.take_snapshot(supervisor) {
            Ok(SnapshotResult::Finite(snapshot)) => snapshot,
            Ok(SnapshotResult::Diverged(why)) => {
                self.wait_until_saved(supervisor)?;
                return Ok(LastStep::Diverged(why));
            }
            Err(error) => {
                self.wait_until_saved(supervisor)?;
                return Err(error);
            }
        };

        self.submit(snapshot.clone(), Keep::ByLimit, supervisor);
        let mut saved = self.wait_until_saved(supervisor);
        // If the folder is gone, the step is saved once more, in a new one.
        if self.folder().is_deleted() {
            self.move_to_new_folder(supervisor)?;
            self.submit(snapshot, Keep::ByLimit, supervisor);
            saved = self.wait_until_saved(supervisor);
        }

        saved?;
        Ok(LastStep::Saved)
    }

    /// Goes on in a new folder beside the one that has been deleted, with all that is still in memory.
    fn move_to_new_folder(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.lock = folder::claim_beside(&self.folder().location(), "-recovered")?.into();
        self.lock.mark_started();
        self.writer = CheckpointWriter::new(self.lock.folder.clone());
        self.journal.move_to(&self.lock.folder);
        // The best checkpoint has been deleted with the old folder.
        self.position.best = None;

        // Some inputs may have existed only in the old folder. The adapter is worth saving without them.
        let rows = folder::write_rows(&self.train_state.plan, self.folder());
        let inputs = folder::write_inputs(&self.train_state.plan, self.folder());
        if let Err(error) = inputs.and(rows) {
            let warning = format!("the run's config and data could not all be copied, so it may not resume: {error}");
            self.warn(warning, supervisor);
        }

        self.warn(format!("the run is saved in {} instead", display_path(self.folder())), supervisor);
        Ok(())
    }

    /// Ends a run that has done all its steps. It fails if its last figures are not finite and it has no best
    /// checkpoint to end with.
    fn conclude(&mut self, last_step: LastStep, supervisor: &mut dyn Supervisor) -> Result<()> {
        // With a best checkpoint in `adapter/`, the run has a usable result whatever its last step did.
        let has_best = self.position.best.is_some() && self.experiment.train.load_best_model_at_end;
        match last_step {
            LastStep::Saved => {
                if !has_best && self.has_non_finite_last_figures() {
                    return Err(Error::failure("the run's last loss is not finite").note(DIVERGENCE_HINT));
                }
            }
            LastStep::Diverged(why) => {
                if !has_best {
                    let error = Error::failure(format!("the run's last loss is not finite: {why}"));
                    return Err(error.note(DIVERGENCE_HINT));
                }
                self.warn(format!("{why}; adapter/ has the best checkpoint"), supervisor);
                // Saving a step brings the record up to date, and this step was not saved.
                self.record = self.current_record();
            }
        }
        with_retries(|| self.write_model())
    }

    /// For a run with no best checkpoint: whether its last step was not finite, or the evaluation of that step.
    fn has_non_finite_last_figures(&self) -> bool {
        let position = &self.position;
        let is_evaluated = position.evaluated_at == Some(position.step) && !position.evaluation_failed;
        // An evaluation that has not failed is marked as skipped only if one of its figures was not finite.
        let has_bad_evaluation = is_evaluated && position.evaluation.as_ref().is_none_or(|row| row.skipped.is_some());
        let has_bad_step = !position.not_finite.is_empty();
        has_bad_evaluation || has_bad_step
    }

    /// Evaluates a stopped run, unless the stop has interrupted an evaluation. The result is not part of the
    /// checkpoint, so a resume drops that row and matches an unbroken run. A run whose weights have diverged fails.
    fn conclude_stop(&mut self, last_step: LastStep, supervisor: &mut dyn Supervisor) -> Result<()> {
        if let LastStep::Diverged(why) = last_step {
            return Err(Error::failure(why).note(DIVERGENCE_HINT));
        }
        let step = self.position.step;
        let has_interrupted_evaluation = self.position.evaluation_is_due;
        if step == 0 || !self.is_unevaluated() || has_interrupted_evaluation {
            return Ok(());
        }

        if self.evaluate_after_stop(supervisor) == Verdict::Best {
            self.record = self.current_record();
            with_retries(|| checkpoint::publish_adapter(self.folder(), step, &self.record))?;
        }
        Ok(())
    }

    /// For a model trained from scratch, writes a `model/` folder that can be used as a `base_model`.
    fn write_model(&self) -> Result<()> {
        let plan = &self.train_state.plan;
        if plan.model.base.is_some() {
            return Ok(());
        }

        // The values are taken from `adapter/`, which has the best checkpoint, and that may not be the last.
        let modules = plan.model.read_modules(&self.folder().join(ADAPTER))?;
        plan.model.set_modules(modules.as_deref())?;

        let staged = Staged::folder(&self.folder().join("model"))?;
        let no_adapters = Scales::default();
        // `None` asks for no dtype, which leaves trained parameters in f32.
        crate::export::write_model(&plan.model, &no_adapters, &plan.corpus.encoder, None, &staged.path(), &Silent)?;
        // Only the weights differ from what an earlier end of this run has written.
        let may_replace = |path: &Path| path.ends_with("model.safetensors");
        staged.merge(may_replace)
    }

    /// Adds the command that resumes the run to an error, with settings that need less memory if that ran out.
    fn add_resume_hint(&self, error: Error) -> Error {
        let resume = format!("loradeck resume {}", shell_word(&display_path(self.folder())));
        let advice = match self.record.step {
            0 => format!("No step was saved. To start again: {resume}"),
            step => format!("The run is saved up to step {step}. To go on from there: {resume}"),
        };

        if error.kind() == ErrorKind::OutOfMemory
            && let Some(flags) = flags_for_less_memory(&self.experiment.train)
        {
            return error.note(format_args!("{advice} {flags}"));
        }
        error.note(advice)
    }
}

/// Adds to the `error` that has ended a run why its last step is not `saved`, if it is not.
fn add_note_on_saving(error: Error, saved: Result<LastStep>) -> Error {
    match saved {
        Ok(LastStep::Saved) => error,
        Ok(LastStep::Diverged(why)) => error.note(format_args!("Also, {why}.")),
        Err(unsaved) => error.note(format_args!("Saving failed too: {unsaved}.")),
    }
}

/// The flags of the next change that saves memory and that a resume accepts, if any is left.
fn flags_for_less_memory(config: &TrainConfig) -> Option<String> {
    if !config.gradient_checkpointing {
        return Some("--set gradient_checkpointing=true".into());
    }

    match config.quantize {
        Quantize::None => Some("--set quantize=q8".into()),
        Quantize::Q8 => Some("--set quantize=q4".into()),
        Quantize::Q4 if config.train_batch_size.get() > 1 => {
            Some(format!("--set train_batch_size=1 --set gradient_accumulation_steps={}", config.rows_in_a_step()))
        }
        Quantize::Q4 => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_after_running_out_of_memory_always_changes_a_setting() {
        fn flags(settings: &[&str]) -> Option<String> {
            let config = crate::testing::experiment("llama", settings).train;
            flags_for_less_memory(&TrainConfig { gradient_checkpointing: true, quantize: Quantize::Q4, ..config })
        }

        assert_eq!(
            flags(&["train_batch_size=4", "gradient_accumulation_steps=2"]).unwrap(),
            "--set train_batch_size=1 --set gradient_accumulation_steps=8"
        );
        assert_eq!(flags(&["train_batch_size=1"]), None);
    }
}
