//! Handles quitting: whether a training run is stopped or left running, and what is printed afterwards.

use super::context::Update;
use crate::{
    config::{Experiment, Mix},
    engine::protocol::{Command, Phase},
    text::{display_path, shell_word},
    tui::{
        dialog::{Choice, Dialog, DialogAction},
        message::Effect,
        options::ExitInfo,
    },
};

impl Update<'_> {
    /// Handles the quit key. If a run is training, this asks whether to detach from it or to stop it.
    pub(super) fn request_quit(&mut self) {
        let is_training = self.state.active_run().is_some() || self.state.worker.launching.is_some();
        if self.state.quitting {
            // The run is being stopped already, and a second press does not wait for that.
            self.quit();
        } else if self.state.chat.has_unsaved_correction() {
            let drop_it = Choice::new('y', "drop it and quit", DialogAction::DropConversationAndQuit);
            self.ask_before_dropping("Quit?", drop_it);
        } else if is_training {
            self.ask_about_run();
        } else {
            self.quit();
        }
    }

    fn ask_about_run(&mut self) {
        let text = format!(
            "If you detach, it goes on training, and the same command brings it back.\nYou can also stop it. {}",
            self.state.stop_explanation()
        );
        let choices = vec![
            Choice::new('d', "detach", DialogAction::Detach),
            Choice::new('x', "stop and quit", DialogAction::StopAndQuit),
        ];
        self.show_dialog(Dialog::message("A run is training", text, choices));
    }

    /// Exits and leaves the run training. The command that attaches to it again is printed.
    pub(super) fn detach(&mut self) {
        let run = self.state.active_run();
        let is_paused = run.is_some_and(|run| run.phase == Phase::Paused);
        let how = if is_paused { "stays paused" } else { "goes on" };
        let folder = run.map_or(&self.state.experiment.root, |run| &run.folder);

        let message = format!("The run {how}. To come back: loradeck attach {}", shell_word(&display_path(folder)));
        self.effects.push(Effect::Quit(ExitInfo { message: Some(message), signal: None }));
    }

    /// Stops the run, and exits once the worker says that it has ended. A run that has not begun is not waited for.
    pub(super) fn stop_and_quit(&mut self) {
        self.send(Command::Stop);
        if self.state.active_run().is_some() {
            self.state.quitting = true;
        } else {
            self.quit();
        }
    }

    /// Exits now. An edited mix that was not saved is lost with the worker, so the command that recreates it is
    /// printed.
    pub(super) fn quit(&mut self) {
        let mix = &self.state.mixer_state.mix;
        let is_edited = !self.state.history.undo.is_empty();
        let is_saved = self.state.is_mix_saved() || self.state.history.named.as_ref() == Some(mix);

        let mut message = None;
        if is_edited && !mix.adapters.is_empty() && !is_saved {
            let arguments = arguments_to_reopen(&self.state.experiment, mix);
            message = Some(format!("The mix was not saved. To have it back:\n  loradeck {arguments}"));
        }
        self.effects.push(Effect::Quit(ExitInfo { message, signal: None }));
    }
}

/// The arguments that open the workbench with this experiment and this mix, quoted for a shell.
fn arguments_to_reopen(experiment: &Experiment, mix: &Mix) -> String {
    let mut arguments = Vec::new();
    if let Some(file) = experiment.train_file() {
        arguments.push(display_path(file));
    } else if let Some(model) = &experiment.train.base_model {
        arguments.push("--model".into());
        arguments.push(display_path(model.as_ref()));
    }
    for (name, entry) in &mix.adapters {
        arguments.push(format!("--adapter={name}={}", display_path(entry.path.as_ref())));
    }
    for scale in mix.settings() {
        arguments.push(format!("--scale={scale}"));
    }

    let quoted: Vec<_> = arguments.iter().map(|argument| shell_word(argument)).collect();
    quoted.join(" ")
}
