//! Starts, stops and resumes runs. It asks first where that would end a run or use an outdated config.

use std::path::PathBuf;

use super::context::Update;
use crate::{
    engine::protocol::{Command, Launch},
    runs::Status,
    tui::{
        action::Action,
        dialog::{Dialog, DialogAction},
        state::WatchedFile,
    },
};

pub(super) const NO_TRAIN_FILE: &str = "there is no train.yaml to train with; `loradeck init` writes one";
pub(super) const ANOTHER_RUN: &str = "another run is training: press x to stop it first";

impl Update<'_> {
    /// Handles `Train`, `TrainAnyway` and `Restart`: launches a new run, or says why it cannot.
    pub(super) fn train(&mut self, action: Action) {
        let state = &mut *self.state;
        let launch = Command::Launch(Launch::New { from: None, ignore_memory: action == Action::TrainAnyway });
        let problem = state.file_errors.get(&WatchedFile::Config).or(state.worker.problem.as_ref()).cloned();
        match (state.active_run().map(|run| run.step), problem) {
            _ if state.experiment.file().is_none() => state.show_toast(NO_TRAIN_FILE),
            (Some(_), _) if action != Action::Restart => {
                state.show_toast("a run is training: press N to replace it, or Q to queue another")
            }
            (_, Some(problem)) if state.worker.accepted.is_none() => {
                self.configure(Vec::new());
                self.show_dialog(Dialog::error("It cannot train yet", problem, Vec::new()));
            }
            (None, Some(problem)) if problem.kind() == crate::ErrorKind::Input => {
                self.show_dialog(Dialog::error(
                    "The config is broken",
                    problem,
                    vec![('y', "train with the last good one", DialogAction::Send(launch))],
                ));
            }
            (Some(step), _) => {
                let text = format!("The present run stops at step {step}. {}", state.stop_explanation());
                self.show_dialog(Dialog::message(
                    "Start a new run?",
                    text,
                    vec![('y', "start", DialogAction::Send(launch))],
                ));
            }
            (None, _) if state.worker.launching.is_some() => {}
            (None, _) => self.send(launch),
        }
    }

    /// Asks whether to stop the run that is shown, or else the worker's. A run that has not begun is cancelled at once.
    pub(super) fn stop(&mut self) {
        let (run, action) = match (
            self.state.shown_run().filter(|run| run.is_active() && self.state.followed.is_some()),
            self.state.active_run().cloned(),
        ) {
            (Some(run), _) => (run.clone(), DialogAction::StopViaFile(run.folder)),
            (_, Some(run)) => (run, DialogAction::Send(Command::Stop)),
            _ if self.state.worker.launching.take().is_some() => return self.send(Command::Stop),
            _ => return self.state.show_toast("no run is training"),
        };
        let text = format!(
            "{} is at step {} of {}.\n{}",
            crate::files::file_name(&run.folder),
            run.step,
            run.total,
            self.state.stop_explanation()
        );
        self.show_dialog(Dialog::message("Stop the run?", text, vec![('y', "stop", action)]));
    }

    /// Resumes the run in this folder, unless it is running or finished, or another run is training.
    pub(super) fn resume(&mut self, run: PathBuf, status: Status) {
        match status {
            Status::Running | Status::Finished => self.state.show_toast(format_args!("that run is {}", status.name())),
            _ if self.state.active_run().is_some() => self.state.show_toast(ANOTHER_RUN),
            _ => self.send(Command::Launch(Launch::Resume(run))),
        }
    }
}
