//! Live edits: changes to config keys that a run takes on between two steps.

use super::{Supervisor, TrainEvent, Trainer, save::Keep};
use crate::{
    config::{Setting, Timing, changes},
    error::Result,
    runs::metrics::MetricsRow,
    train::folder::LiveEdit,
};

impl Trainer {
    /// Applies a viewer's live edits. An edit can ruin the weights, so the steps before it are saved first.
    pub(super) fn take_edits(&mut self, settings: Vec<Setting>, supervisor: &mut dyn Supervisor) -> Result<()> {
        match self.queue_edit(settings) {
            Ok(false) => return Ok(()),
            Ok(true) => self.flush_journal(supervisor),
            Err(error) => self.warn(format!("the edit is not applied: {error}"), supervisor),
        }
        if self.position.step > self.saved_step {
            self.save(Keep::UntilNext, supervisor)?;
        }
        self.apply_due_edits(supervisor)
    }

    /// Queues, as one edit, those of `settings` that are live keys and differ from the current config. Returns whether
    /// there were any.
    pub(super) fn queue_edit(&mut self, settings: Vec<Setting>) -> Result<bool> {
        if settings.is_empty() {
            return Ok(false);
        }
        let wanted = changes(&self.experiment, &self.experiment.overridden(settings)?).into_iter();
        let live = wanted.filter(|change| change.timing() == Timing::Live);
        let changed: serde_json::Map<_, _> = live.map(|change| (change.key, change.to)).collect();
        let has_changes = !changed.is_empty();
        if has_changes {
            self.journal.queue_edit(LiveEdit { step: self.position.step, changed });
        }
        Ok(has_changes)
    }

    /// Applies the queued edits that are due at this step, and logs each as a row of metrics.
    pub(super) fn apply_due_edits(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        while let Some(edit) = self.journal.next_edit(self.position.step) {
            self.experiment = self.experiment.overridden(edit.settings())?;
            if self.experiment.train.init_adapter.is_some() && edit.changed.contains_key("lora.dropout") {
                self.notice("`lora.dropout` has no effect here: `init_adapter` keeps its own".into(), supervisor);
            }
            self.write_row(
                MetricsRow { step: self.position.step, changed: Some(edit.changed), ..MetricsRow::default() },
                supervisor,
            );
            supervisor.on_event(TrainEvent::Config(self.experiment.clone().into(), self.schedule()));
        }
        Ok(())
    }
}
