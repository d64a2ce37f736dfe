//! `Update`, which the handlers in this folder are methods of, and the steps that they all share.

use std::time::Duration;

use crate::{
    config::{Selector, Setting},
    engine::protocol::{Command, Focus, Launch, MixerState},
    tui::{action::View, dialog::Dialog, message::Effect, rows, state::State},
};

const TOAST_DURATION: Duration = Duration::from_secs(6);

/// One call of `update`: the state, and the effects asked for so far.
pub(super) struct Update<'a> {
    pub state: &'a mut State,
    pub effects: Vec<Effect>,
    /// The mixer state as the worker has it. If the state's differs at the end, the worker is sent the new one.
    pub sent: MixerState,
}

impl Update<'_> {
    /// Sends a command to the worker, after starting a new worker if the last was lost. A launch is also noted as under
    /// way, and switches from the Runs view to the Train view.
    pub(super) fn send(&mut self, command: Command) {
        if let Command::Launch(launch) = &command {
            self.state.worker.launching = Some(launch.clone());
            if self.state.view == View::Runs {
                self.state.view = View::Train;
            }
            // The worker reads the data again first, since a data file may have been added or saved just now.
            // A run of another train file needs no config, and one would replace the model that the mix is used on.
            if matches!(launch, Launch::New { .. } | Launch::Resume(_)) {
                self.configure(Vec::new());
            }
        }

        self.reconnect_if_lost();
        self.effects.push(Effect::Send(command));
    }

    /// Sends the worker the present config. `live` has the settings that a training run is to take at once.
    pub(super) fn configure(&mut self, live: Vec<Setting>) {
        let experiment = Box::new(self.state.experiment.clone());
        self.send(Command::Configure { experiment, live, load: self.state.preload_weights });
    }

    /// Queues a dialog behind any that are open.
    pub(super) fn show_dialog(&mut self, dialog: Dialog) {
        self.state.dialogs.push_back(dialog);
    }

    /// Queues a dialog that shows an error, and offers no choice.
    pub(super) fn show_error(&mut self, title: &str, error: impl ToString) {
        self.show_dialog(Dialog::error(title, error, Vec::new()));
    }

    /// Runs after every message. It tidies the state, and tells the worker what has changed.
    pub(super) fn finish(&mut self) {
        self.expire_toast();
        self.keep_cursor_in_list();
        self.drop_hidden_curves();

        self.state.mixer_state.focus = focus_of(self.state.view);
        self.state.mixer_state.slider = selected_mixer_slider(self.state);
        self.send_mixer_state_if_changed();
        self.request_results();
    }

    fn expire_toast(&mut self) {
        if let Some(toast) = &self.state.toast
            && self.state.now.duration_since(toast.shown_at) >= TOAST_DURATION
        {
            self.state.toast = None;
        }
    }

    fn drop_hidden_curves(&mut self) {
        let shown = self.state.run_query().curves;
        self.state.curves.retain(|run, _| shown.contains(run));
    }

    fn send_mixer_state_if_changed(&mut self) {
        if self.state.mixer_state == self.sent || !self.state.is_connected() {
            return;
        }
        self.state.worker.saw_other_viewer = false;
        let command = Command::MixerState(Box::new(self.state.mixer_state.clone()));
        // It goes first, so that this update's other commands, such as an export, act on the new mix.
        self.effects.insert(0, Effect::Send(command));
    }
}

fn focus_of(view: View) -> Focus {
    match view {
        View::Mixer => Focus::Mixer,
        View::Targets => Focus::Targets,
        View::Chat => Focus::Chat,
        View::Results => Focus::Results,
        _ => Focus::Elsewhere,
    }
}

/// While the Mixer is showing, the slider of its selected row. A row that has none stands for its adapter's.
fn selected_mixer_slider(state: &State) -> Option<Selector> {
    if state.view != View::Mixer {
        return None;
    }
    let row = rows::selected(state)?;
    if row.slider.is_some() {
        return row.slider;
    }
    Some(Selector::adapter(&row.adapter?))
}

/// The index that is `by` places after `index` in a ring of `count` things.
pub(super) fn step_around(index: usize, by: isize, count: usize) -> usize {
    (index as isize + by).rem_euclid(count as isize) as usize
}
