//! Edits of the config: opening the editor, and giving a training run the values that it can take live.
//!
//! An edit that would end the run or delete checkpoints is not sent until the user confirms it.

use super::context::Update;
use crate::{
    config::{Experiment, Setting, Timing},
    engine::protocol::Command,
    runs::total_steps,
    text::plural,
    tui::{
        dialog::{Dialog, DialogAction},
        message::{Effect, LiveEdit},
        rows,
    },
};

impl Update<'_> {
    /// Gives the run the live edits by which the config files differ from the config that it is using.
    pub(super) fn apply_pending_edits(&mut self) {
        let live = self.state.pending_changes().into_iter().filter(|change| change.timing() == Timing::Live);
        let settings: Vec<_> = live.map(|change| change.setting()).collect();
        if settings.is_empty() {
            return self.state.show_toast("there is no edit that the run can take while it trains");
        }
        self.effects.push(Effect::ResolveLiveEdit(LiveEdit { settings, is_from_reload: false }));
    }

    /// Sends a live edit to the worker. `edited` is the run's config with the edit, or `None` if that is not valid, in
    /// which case no setting is sent.
    pub(super) fn live_edit_resolved(&mut self, edit: LiveEdit, edited: Option<&Experiment>) {
        let safe = edited.map(|edited| self.confirm_if_destructive(edit.settings, edited)).unwrap_or_default();
        if edit.is_from_reload { self.configure(safe) } else { self.send(Command::Edit(safe)) }
    }

    /// Returns the settings if they are safe to send. If they would end the run or remove checkpoints, it asks the user
    /// in a dialog and returns none. `edited` is the run's config with the settings applied.
    fn confirm_if_destructive(&mut self, settings: Vec<Setting>, edited: &Experiment) -> Vec<Setting> {
        let state = &*self.state;
        let (Some(run), Some(running)) = (state.active_run(), &state.worker.run_config) else { return Vec::new() };
        let total = total_steps(&edited.train, state.worker.steps_per_epoch);
        let limit = |experiment: &Experiment| experiment.train.save_total_limit.map_or(usize::MAX, usize::from);
        let text = if total <= run.step + 1 && total < run.total {
            format!("The run would have {}, and has done {}: it would end now.", plural(total, "step"), run.step)
        } else if limit(edited) < limit(running) && limit(edited) <= run.checkpoints.len() {
            format!(
                "The run has {}, and would keep only {} from its next save on.",
                plural(run.checkpoints.len(), "checkpoint"),
                limit(edited)
            )
        } else {
            return settings;
        };
        let choices = vec![('y', "apply", DialogAction::Send(Command::Edit(settings)))];
        self.show_dialog(Dialog::message("Apply this edit?", text + "\nIf not, the edit stays pending.", choices));
        Vec::new()
    }

    /// Opens the user's editor at the present error, or else at the key that is selected in the Config view.
    pub(super) fn open_editor(&mut self) {
        let state = &*self.state;
        let experiment = &state.experiment;
        let problem = state.problem().and_then(crate::Error::location).map(|(file, line)| (file.to_owned(), line));
        let selected = rows::config::rows(state)
            .get_index(state.list().cursor)
            .and_then(|(key, _)| Some((experiment.file_of(key)?, experiment.line_of(key))))
            .unwrap_or((experiment.mix_file(), None));
        self.effects.push(Effect::OpenEditor { problem, selected });
    }
}
