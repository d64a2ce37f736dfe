//! What a run reports as it goes: rows of metrics, notices and warnings. Each goes to its files and to the supervisor.

use super::{Supervisor, TrainEvent, Trainer};
use crate::runs::{ObjectiveFigures, metrics::MetricsRow};

impl Trainer {
    /// Writes a row of metrics for the steps since the last such row, if there were any.
    pub(super) fn log_window(&mut self, supervisor: &mut dyn Supervisor) {
        let window = std::mem::take(&mut self.position.window);
        let Some(loss) = window.mean_loss() else { return };
        self.position.last_loss = Some(loss);

        let mut mean_figures = ObjectiveFigures::default();
        mean_figures.add(window.figure_sums, 1.0 / window.steps as f64);
        let step = self.position.step;
        let row = MetricsRow {
            step,
            epoch: Some(step as f64 / self.schedule().steps_per_epoch as f64),
            loss: Some(loss),
            grad_norm: Some(window.grad_norm),
            learning_rate: Some(window.learning_rate),
            tokens: Some(window.tokens),
            figures: mean_figures,
            ..MetricsRow::default()
        };
        self.write_row(row, supervisor);
    }

    pub(super) fn write_row(&mut self, row: MetricsRow, supervisor: &mut dyn Supervisor) {
        self.journal.add(&row);
        self.flush_journal(supervisor);
        supervisor.on_event(TrainEvent::Row(row.into()));
    }

    /// Writes what the journal holds. Of several failures in a row, only the first gives a warning.
    pub(super) fn flush_journal(&mut self, supervisor: &mut dyn Supervisor) {
        let flushed = self.journal.flush();
        if let Err(error) = &flushed
            && !self.journal_is_failing
        {
            self.warn(format!("{error}. Training goes on, and this will be written as soon as it can be."), supervisor);
        }
        self.journal_is_failing = flushed.is_err();
    }

    pub(super) fn notice(&self, notice: String, supervisor: &mut dyn Supervisor) {
        self.journal.log(&notice);
        supervisor.on_event(TrainEvent::Notice(notice));
    }

    pub(super) fn warn(&self, warning: String, supervisor: &mut dyn Supervisor) {
        self.journal.log(&format!("warning: {warning}"));
        supervisor.on_event(TrainEvent::Warning(warning));
    }
}
