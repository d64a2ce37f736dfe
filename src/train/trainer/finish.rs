//! The end of a run, however it came: the last checkpoint, the final status, and the advice that follows an error.

use super::{
    DIVERGENCE_HINT, MAX_NON_FINITE_STEPS, Outcome, Supervisor, Trainer,
    save::{Keep, SnapshotResult, with_retries},
};
use crate::{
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

impl Trainer {
    /// Saves the steps that have been trained, whatever the loop's `outcome`, and records how the run has ended.
    pub(super) fn finish(mut self, outcome: Result<Outcome>, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        // This fails too if the GPU has failed, and then the run's own error is the one to report.
        let _ = self.train_state.plan.model.compute().map(|compute| compute.keep_memory(false));
        let failed_in_a_row = self.position.not_finite.len() >= MAX_NON_FINITE_STEPS;
        // The streak is shortened so that a resumed run does not fail at its first step that is not finite.
        self.position.not_finite.truncate(if failed_in_a_row { 1 } else { usize::MAX });
        let outcome = match (outcome, self.save_last_step(supervisor)) {
            (Ok(Outcome::Finished), Ok(diverged)) => self.conclude(diverged, supervisor).map(|()| Outcome::Finished),
            (Ok(Outcome::Stopped), Ok(None)) => self.conclude_stop(supervisor).map(|()| Outcome::Stopped),
            (Ok(Outcome::Stopped), Ok(Some(why))) => Err(Error::failure(why).note(DIVERGENCE_HINT)),
            (Ok(_), Err(error)) | (Err(error), Ok(None)) => Err(self.add_resume_hint(error)),
            (Err(error), Ok(Some(why))) => Err(self.add_resume_hint(error.note(format_args!("Also, {why}.")))),
            (Err(error), Err(unsaved)) => {
                Err(self.add_resume_hint(error.note(format_args!("Saving failed too: {unsaved}."))))
            }
        };
        if let Err(error) = with_retries(|| self.journal.repair()) {
            self.warn(format!("{error}, so its last rows are missing"), supervisor);
        }
        let outcome = outcome.and_then(|outcome| dismiss().map(|()| outcome));
        (self.record.status, self.record.error) = match &outcome {
            Ok(Outcome::Finished) => (Status::Finished, None),
            Ok(Outcome::Stopped) => (Status::Stopped, None),
            Err(error) => (Status::Failed, Some(error.to_string())),
        };
        let error = self.record.error.as_deref().unwrap_or_default();
        self.journal.log(&format!("{} at step {}. {error}", self.record.status.name(), self.position.step));
        self.record.stopped_early &= self.record.status == Status::Finished;
        self.record.remarks().iter().for_each(|remark| self.journal.log(remark));
        self.record.worker = None;
        let recorded = with_retries(|| folder::write_record(self.folder(), &self.record));
        outcome.and_then(|outcome| recorded.map(|()| outcome))
    }

    /// Saves the current step, and waits until it is on disk. If its weights have diverged, it returns why instead.
    fn save_last_step(&mut self, supervisor: &mut dyn Supervisor) -> Result<Option<String>> {
        let snapshot = match self.take_snapshot(supervisor) {
            Ok(SnapshotResult::Finite(snapshot)) => snapshot,
            Ok(SnapshotResult::Diverged(why)) => return self.wait_until_saved(supervisor).map(|()| Some(why)),
            Err(error) => return self.wait_until_saved(supervisor).and(Err(error)),
        };
        self.submit(snapshot.clone(), Keep::ByLimit, supervisor);
        let saved = self.wait_until_saved(supervisor);
        if !self.folder().is_deleted() {
            return saved.map(|()| None);
        }
        self.move_to_new_folder(supervisor)?;
        self.submit(snapshot, Keep::ByLimit, supervisor);
        self.wait_until_saved(supervisor).map(|()| None)
    }

    /// Goes on in a new folder beside the one that has been deleted, with all that is still in memory.
    fn move_to_new_folder(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.lock = folder::claim_beside(&self.folder().location(), "-recovered")?.into();
        self.lock.mark_started();
        self.writer = CheckpointWriter::new(self.lock.folder.clone());
        self.journal.move_to(&self.lock.folder);
        self.position.best = None;
        // Some inputs may have existed only in the old folder. The adapter is worth saving without them.
        let rows = folder::write_rows(&self.train_state.plan, self.folder());
        if let Err(error) = folder::write_inputs(&self.train_state.plan, self.folder()).and(rows) {
            self.warn(
                format!("the run's config and data could not all be copied, so it may not resume: {error}"),
                supervisor,
            );
        }
        self.warn(format!("the run is saved in {} instead", display_path(self.folder())), supervisor);
        Ok(())
    }

    /// Ends a run that has done all its steps. It fails if its last figures are not finite and it has no best
    /// checkpoint.
    fn conclude(&mut self, diverged: Option<String>, supervisor: &mut dyn Supervisor) -> Result<()> {
        let position = &self.position;
        let has_bad_evaluation = position.evaluated_at == Some(position.step)
            && !position.evaluation_failed
            && position.evaluation.as_ref().is_none_or(|row| row.skipped.is_some());
        if position.best.is_none() && (diverged.is_some() || has_bad_evaluation || !position.not_finite.is_empty()) {
            let why = diverged.map(|why| format!(": {why}")).unwrap_or_default();
            return Err(Error::failure(format!("the run's last loss is not finite{why}")).note(DIVERGENCE_HINT));
        }
        if let Some(why) = diverged {
            self.warn(format!("{why}; adapter/ has the best checkpoint"), supervisor);
            self.record = self.current_record();
        }
        with_retries(|| self.write_model())
    }

    /// Evaluates a stopped run, unless the stop has interrupted an evaluation. The result is not part of the
    /// checkpoint, so a resume drops that row and matches an unbroken run.
    fn conclude_stop(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        let step = self.position.step;
        if step > 0 && self.is_unevaluated() && !self.position.evaluation_is_due && self.evaluate_after_stop(supervisor)
        {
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
        plan.model.set_modules(plan.model.read_modules(&self.folder().join(ADAPTER))?.as_deref())?;
        let staged = Staged::folder(&self.folder().join("model"))?;
        let (scales, encoder) = (&Default::default(), &plan.corpus.encoder);
        crate::export::write_model(&plan.model, scales, encoder, None, &staged.path(), &Silent)?;
        // Only the weights differ from what an earlier end of this run has written.
        staged.merge(|path| path.ends_with("model.safetensors"))
    }

    /// Adds the command that resumes the run to an error, with settings that need less memory if that ran out.
    fn add_resume_hint(&self, error: Error) -> Error {
        let resume = format!("loradeck resume {}", shell_word(&display_path(self.folder())));
        let next = match self.record.step {
            0 => format!("No step was saved. To start again: {resume}"),
            step => format!("The run is saved up to step {step}. To go on from there: {resume}"),
        };
        match flags_for_less_memory(&self.experiment.train).filter(|_| error.kind() == ErrorKind::OutOfMemory) {
            Some(flags) => error.note(format_args!("{next} {flags}")),
            None => error.note(next),
        }
    }
}

/// The flags of the next change that saves memory and that a resume accepts, if any is left.
fn flags_for_less_memory(config: &TrainConfig) -> Option<String> {
    match (config.gradient_checkpointing, config.quantize) {
        (false, _) => Some("--set gradient_checkpointing=true".into()),
        (_, Quantize::None) => Some("--set quantize=q8".into()),
        (_, Quantize::Q8) => Some("--set quantize=q4".into()),
        (_, Quantize::Q4) => (config.train_batch_size.get() > 1)
            .then(|| format!("--set train_batch_size=1 --set gradient_accumulation_steps={}", config.rows_in_a_step())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_after_running_out_of_memory_always_changes_a_setting() {
        let flags = |settings: &[&str]| {
            let config = crate::testing::experiment("llama", settings).train;
            flags_for_less_memory(&TrainConfig { gradient_checkpointing: true, quantize: Quantize::Q4, ..config })
        };
        assert_eq!(
            flags(&["train_batch_size=4", "gradient_accumulation_steps=2"]).unwrap(),
            "--set train_batch_size=1 --set gradient_accumulation_steps=8"
        );
        assert_eq!(flags(&["train_batch_size=1"]), None);
    }
}
