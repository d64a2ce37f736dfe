//! Starts, pauses, stops and resumes runs. It asks first where that would end a run or use an outdated config.

use std::path::PathBuf;

use super::context::Update;
use crate::{
    engine::protocol::{Command, Launch, Phase, RunView},
    error::ErrorKind,
    files::file_name,
    runs::Status,
    tui::{
        action::Action,
        dialog::{Choice, Dialog, DialogAction},
    },
};

pub(super) const NO_TRAIN_FILE: &str = "there is no train.yaml to train with; `loradeck init` writes one";
pub(super) const ANOTHER_RUN: &str = "another run is training: press x to stop it first";

impl Update<'_> {
    /// Handles `Train`, `TrainAnyway` and `Restart`: launches a new run, or says why it cannot.
    pub(super) fn train(&mut self, action: Action) {
        if self.state.experiment.train_file().is_none() {
            self.state.show_toast(NO_TRAIN_FILE);
            return;
        }
        let is_training = self.state.active_run().is_some();
        if is_training && action != Action::Restart {
            self.state.show_toast("a run is training: press N to replace it, or Q to queue another");
            return;
        }

        let launch = Command::Launch(Launch::New { from: None, ignore_memory: action == Action::TrainAnyway });
        if let Some(problem) = self.state.config_problem().cloned() {
            let has_good_config = self.state.worker.accepted.is_some();
            if !has_good_config {
                // The worker is asked to try again, since the cause may have gone.
                self.configure(Vec::new());
                self.show_error("It cannot train yet", problem);
                return;
            }
            // The worker still has an earlier config, but the user may have meant to train with the broken edit. A
            // restart asks its own question below.
            if !is_training && problem.kind() == ErrorKind::Input {
                let train = Choice::new('y', "train with the last good one", DialogAction::Send(launch));
                self.show_dialog(Dialog::error("The config is broken", problem, vec![train]));
                return;
            }
        }

        if let Some(run) = self.state.active_run() {
            let text = format!("The present run stops at step {}. {}", run.step, self.state.stop_explanation());
            let start = Choice::new('y', "start", DialogAction::Send(launch));
            self.show_dialog(Dialog::message("Start a new run?", text, vec![start]));
        } else if self.state.worker.launching.is_none() {
            self.send(launch);
        }
    }

    pub(super) fn toggle_pause(&mut self) {
        if let Some(run) = self.state.active_run()
            && self.state.followed.is_none()
        {
            let command = if run.phase == Phase::Paused { Command::Unpause } else { Command::Pause };
            self.send(command);
        } else {
            self.state.show_toast("this workbench is not training the run that is shown");
        }
    }

    /// Asks whether to stop the run that is shown, or else the worker's. A run that has not begun is cancelled at once.
    pub(super) fn stop(&mut self) {
        // A followed run is trained by another process, which can be reached only through its folder.
        if self.state.followed.is_some()
            && let Some(run) = self.state.shown_run()
            && run.is_active()
        {
            self.ask_before_stopping(&run, DialogAction::StopViaFile(run.folder.clone()));
        } else if let Some(run) = self.state.active_run().cloned() {
            self.ask_before_stopping(&run, DialogAction::Send(Command::Stop));
        } else if self.state.worker.launching.is_some() {
            self.state.worker.launching = None;
            self.send(Command::Stop);
        } else {
            self.state.show_toast("no run is training");
        }
    }

    fn ask_before_stopping(&mut self, run: &RunView, stop: DialogAction) {
        let name = file_name(&run.folder);
        let text = format!("{name} is at step {} of {}.\n{}", run.step, run.total, self.state.stop_explanation());
        self.show_dialog(Dialog::message("Stop the run?", text, vec![Choice::new('y', "stop", stop)]));
    }

    pub(super) fn resume_shown_run(&mut self) {
        let Some(run) = self.state.shown_run() else {
            self.state.show_toast("there is no run to resume");
            return;
        };
        let status = match run.phase {
            Phase::Ended(status) => status,
            _ => Status::Running,
        };
        self.resume(run.folder, status);
    }

    /// Resumes the run in this folder, unless it is running or finished, or another run is training.
    pub(super) fn resume(&mut self, run: PathBuf, status: Status) {
        if matches!(status, Status::Running | Status::Finished) {
            self.state.show_toast(format_args!("that run is {}", status.name()));
        } else if self.state.active_run().is_some() {
            self.state.show_toast(ANOTHER_RUN);
        } else {
            self.send(Command::Launch(Launch::Resume(run)));
        }
    }
}
