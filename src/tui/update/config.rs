//! Edits of the config: opening the editor, and giving a training run the values that it can take live.
//!
//! An edit that would end the run or delete checkpoints is not sent until the user confirms it.

use super::context::Update;
use crate::{
    config::{Change, Experiment, Setting, Timing},
    engine::protocol::{Command, RunView},
    runs::total_steps,
    text::plural,
    tui::{
        dialog::{Choice, Dialog, DialogAction},
        message::{Effect, FileLocation, LiveEdit},
        rows,
        state::State,
    },
};

impl Update<'_> {
    /// Gives the run the live edits by which the config files differ from the config that it is using.
    pub(super) fn apply_pending_edits(&mut self) {
        let settings = live_settings(self.state.pending_changes());
        if settings.is_empty() {
            self.state.show_toast("there is no edit that the run can take while it trains");
            return;
        }
        self.effects.push(Effect::ResolveLiveEdit(LiveEdit { settings, is_from_reload: false }));
    }

    /// Sends a live edit to the worker. `edited` is the run's config with the edit, or `None` if that is not valid, in
    /// which case no setting is sent.
    pub(super) fn live_edit_resolved(&mut self, edit: LiveEdit, edited: Option<&Experiment>) {
        let safe_settings = match edited {
            Some(edited) => self.confirm_if_destructive(edit.settings, edited),
            None => Vec::new(),
        };

        if edit.is_from_reload {
            self.configure(safe_settings);
        } else {
            self.send(Command::Edit(safe_settings));
        }
    }

    /// Returns the settings if they are safe to send. If they would end the run or remove checkpoints, it asks the user
    /// in a dialog and returns none. `edited` is the run's config with the settings applied.
    fn confirm_if_destructive(&mut self, settings: Vec<Setting>, edited: &Experiment) -> Vec<Setting> {
        let Some(run) = self.state.active_run() else { return Vec::new() };
        let Some(running) = &self.state.worker.run_config else { return Vec::new() };
        let Some(warning) = edit_warning(run, running, edited, self.state.worker.steps_per_epoch) else {
            return settings;
        };

        let text = format!("{warning}\nIf not, the edit stays pending.");
        let apply = Choice::new('y', "apply", DialogAction::Send(Command::Edit(settings)));
        self.show_dialog(Dialog::message("Apply this edit?", text, vec![apply]));
        Vec::new()
    }

    /// Opens the user's editor at the present error, or else at the key that is selected in the Config view.
    pub(super) fn open_editor(&mut self) {
        let problem = problem_location(self.state);
        let selected = match selected_key_location(self.state) {
            Some(location) => location,
            None => FileLocation { file: self.state.experiment.mix_file(), line: None },
        };
        self.effects.push(Effect::OpenEditor { problem, selected });
    }
}

/// The settings of those changes that a run can take while it trains.
pub(super) fn live_settings(changes: impl IntoIterator<Item = Change>) -> Vec<Setting> {
    let live = changes.into_iter().filter(|change| change.timing() == Timing::Live);
    live.map(|change| change.setting()).collect()
}

/// What to tell the user if going from the config `running` to `edited` would end the run or remove checkpoints.
fn edit_warning(run: &RunView, running: &Experiment, edited: &Experiment, steps_per_epoch: usize) -> Option<String> {
    let new_total = total_steps(&edited.train, steps_per_epoch);
    let is_shortened = new_total < run.total;
    let step_in_progress = run.step + 1;
    if is_shortened && new_total <= step_in_progress {
        let steps = plural(new_total, "step");
        return Some(format!("The run would have {steps}, and has done {}: it would end now.", run.step));
    }

    let limit = checkpoint_limit(edited);
    let is_limit_lowered = limit < checkpoint_limit(running);
    let count_after_next_save = run.checkpoints.len() + 1;
    if is_limit_lowered && limit < count_after_next_save {
        let checkpoints = plural(run.checkpoints.len(), "checkpoint");
        return Some(format!("The run has {checkpoints}, and would keep only {limit} from its next save on."));
    }
    None
}

fn checkpoint_limit(experiment: &Experiment) -> usize {
    experiment.train.save_total_limit.map_or(usize::MAX, usize::from)
}

fn problem_location(state: &State) -> Option<FileLocation> {
    let location = state.problem()?.location()?;
    Some(FileLocation { file: location.path.to_owned(), line: location.line })
}

fn selected_key_location(state: &State) -> Option<FileLocation> {
    let settings = rows::config::rows(state);
    let (key, _) = settings.get_index(state.list().cursor)?;
    Some(FileLocation { file: state.experiment.file_of(key)?, line: state.experiment.line_of(key) })
}
