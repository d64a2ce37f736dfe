//! Handles quitting: whether a training run is stopped or left running, and what is printed afterwards.

use super::context::Update;
use crate::{
    engine::protocol::{Command, Phase},
    text::{display_path, shell_word},
    tui::{
        action::{Action, ChatAction, View},
        dialog::{Dialog, DialogAction},
        message::Effect,
        options::ExitInfo,
        state::State,
    },
};

impl Update<'_> {
    /// Handles the quit key. If a run is training, this asks whether to detach from it or to stop it.
    pub(super) fn request_quit(&mut self) {
        if self.state.chat.has_unsaved_correction() && !self.state.quitting {
            let keep = ('a', "append it first", DialogAction::Run(Some(View::Chat), Action::Chat(ChatAction::Append)));
            let choices = vec![keep, ('y', "drop it and quit", DialogAction::DropConversationAndQuit)];
            return self.show_dialog(Dialog::message(
                "Quit?",
                "The Chat view has a correction that has not been saved.",
                choices,
            ));
        }
        let state = &*self.state;
        let is_training = state.active_run().is_some() || state.worker.launching.is_some();
        if !is_training || state.quitting {
            return self.quit();
        }
        let choices = vec![('d', "detach", DialogAction::Detach), ('x', "stop and quit", DialogAction::StopAndQuit)];
        let text = format!(
            "If you detach, it goes on training, and the same command brings it back.\nYou can also stop it. {}",
            state.stop_explanation()
        );
        self.show_dialog(Dialog::message("A run is training", text, choices));
    }

    /// Exits and leaves the run training. The command that attaches to it again is printed.
    pub(super) fn detach(&mut self) {
        let run = self.state.active_run();
        let how = if run.is_some_and(|run| run.phase == Phase::Paused) { "stays paused" } else { "goes on" };
        let place = run.map_or(&self.state.experiment.root, |run| &run.folder);
        let message =
            Some(format!("The run {how}. To come back: loradeck attach {}", shell_word(&display_path(place))));
        self.effects.push(Effect::Quit(ExitInfo { message, signal: None }));
    }

    /// Stops the run, and exits once the worker says that it has ended. A run that has not begun is not waited for.
    pub(super) fn stop_and_quit(&mut self) {
        self.send(Command::Stop);
        if self.state.active_run().is_some() { self.state.quitting = true } else { self.quit() }
    }

    /// Exits now. An edited mix that was not saved is lost with the worker, so the command that recreates it is
    /// printed.
    pub(super) fn quit(&mut self) {
        let State { mixer_state, history, experiment, .. } = &*self.state;
        let subject = match experiment.file() {
            Some(file) => vec![display_path(file)],
            None => experiment
                .train
                .base_model
                .iter()
                .flat_map(|model| ["--model".into(), display_path(model.as_ref())])
                .collect(),
        };
        let adapters = mixer_state
            .mix
            .adapters
            .iter()
            .map(|(name, own)| format!("--adapter={name}={}", display_path(own.path.as_ref())));
        let scales = mixer_state.mix.settings().into_iter().map(|scale| format!("--scale={scale}"));
        let command: Vec<_> = subject.into_iter().chain(adapters).chain(scales).map(|word| shell_word(&word)).collect();
        let message = (!history.undo.is_empty() && !mixer_state.mix.adapters.is_empty() && !self.state.is_mix_saved())
            .then(|| format!("The mix was not saved. To have it back:\n  loradeck {}", command.join(" ")));
        self.effects.push(Effect::Quit(ExitInfo { message, signal: None }));
    }
}
