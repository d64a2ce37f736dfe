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
        match self.live_edit_of(settings) {
            Ok(None) => return Ok(()),
            Ok(Some(edit)) => {
                self.journal.queue_edit(edit);
                self.flush_journal(supervisor);
            }
            Err(error) => self.warn(format!("the edit is not applied: {error}"), supervisor),
        }

        if self.position.step > self.saved_step {
            self.save(Keep::UntilNext, supervisor)?;
        }
        self.apply_due_edits(supervisor)
    }

    /// One edit with those of `settings` that are live keys and differ from the current config, if there are any.
    pub(super) fn live_edit_of(&self, settings: Vec<Setting>) -> Result<Option<LiveEdit>> {
        if settings.is_empty() {
            return Ok(None);
        }

        let wanted = self.experiment.overridden(settings)?;
        let mut changed = serde_json::Map::new();
        for change in changes(&self.experiment, &wanted) {
            if change.timing() == Timing::Live {
                changed.insert(change.key, change.to);
            }
        }

        if changed.is_empty() {
            return Ok(None);
        }
        Ok(Some(LiveEdit { step: self.position.step, changed }))
    }

    /// Applies the queued edits that are due at this step, and logs each as a row of metrics.
    pub(super) fn apply_due_edits(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        while let Some(edit) = self.journal.next_edit(self.position.step) {
            self.experiment = self.experiment.overridden(edit.settings())?;
            if self.experiment.train.init_adapter.is_some() && edit.changed.contains_key("lora.dropout") {
                self.notice("`lora.dropout` has no effect here: `init_adapter` keeps its own".into(), supervisor);
            }

            let row = MetricsRow { step: self.position.step, changed: Some(edit.changed), ..MetricsRow::default() };
            self.write_row(row, supervisor);
            supervisor.on_event(TrainEvent::Config(self.experiment.clone().into(), self.schedule()));
        }
        Ok(())
    }
}
