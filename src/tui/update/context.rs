//! `Update`, which the handlers in this folder are methods of, and the steps that they all share.

use std::time::Duration;

use crate::{
    config::Setting,
    engine::protocol::{Command, Focus},
    tui::{action::View, dialog::Dialog, message::Effect, rows, state::State, worker_state::ConnectionState},
};

const TOAST_DURATION: Duration = Duration::from_secs(6);

/// One call of `update`: the state, and the effects asked for so far.
pub(super) struct Update<'a> {
    pub state: &'a mut State,
    pub effects: Vec<Effect>,
    /// The mixer state as the worker has it. If the state's differs at the end, the worker is sent the new one.
    pub sent: crate::engine::protocol::MixerState,
}

impl Update<'_> {
    /// Sends a command to the worker, after starting a new worker if the last was lost.
    pub(super) fn send(&mut self, command: Command) {
        if let Command::Launch(launch) = &command {
            self.state.worker.launching = Some(launch.clone());
            self.state.view = if self.state.view == View::Runs { View::Train } else { self.state.view };
            // The worker reads the data again first, since a data file may have been added or saved just now.
            self.configure(Vec::new());
        }
        self.reconnect_if_lost();
        self.effects.push(Effect::Send(command));
    }

    /// Sends the worker the present config. `live` has the settings that a training run is to take at once.
    pub(super) fn configure(&mut self, live: Vec<Setting>) {
        let load = self.state.preload_weights;
        self.send(Command::Configure { experiment: self.state.experiment.clone().into(), live, load });
    }

    /// Connects to the experiment's own worker if there is no connection.
    pub(super) fn reconnect_if_lost(&mut self) {
        if self.state.connection == ConnectionState::Lost {
            self.state.connection = ConnectionState::Connecting { is_own: true, overrides_shared_mix: false };
            self.effects.push(Effect::Connect(None));
            self.configure(Vec::new());
        }
    }

    /// Queues a dialog behind any that are open.
    pub(super) fn show_dialog(&mut self, dialog: Dialog) {
        self.state.dialogs.push_back(dialog);
    }

    /// Runs after every message. It expires the toast, keeps the cursor inside its list, drops curves that are no
    /// longer shown, and sends the worker the mixer state and the request for results if they have changed.
    pub(super) fn finish(&mut self) {
        let state = &mut *self.state;
        state.toast.take_if(|(_, since)| state.now.duration_since(*since) >= TOAST_DURATION);
        state.list_mut().cursor = state.list().cursor.min(rows::count(state).saturating_sub(1));
        let wanted = state.run_query().curves;
        state.curves.retain(|run, _| wanted.contains(run));
        state.mixer_state.focus = match state.view {
            View::Mixer => Focus::Mixer,
            View::Targets => Focus::Targets,
            View::Chat => Focus::Chat,
            View::Results => Focus::Results,
            _ => Focus::Elsewhere,
        };
        let selected = (state.view == View::Mixer).then(|| rows::selected(state)).flatten();
        state.mixer_state.slider = selected
            .and_then(|tree_row| tree_row.slider.or(Some(crate::config::Selector::adapter(&tree_row.adapter?))));
        if state.mixer_state != self.sent && matches!(state.connection, ConnectionState::Connected { .. }) {
            state.worker.saw_other_viewer = false;
            self.effects.insert(0, Effect::Send(Command::MixerState(state.mixer_state.clone().into())));
        }
        self.request_results();
    }
}
