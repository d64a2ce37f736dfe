//! Handles the worker's events, and the start and the end of the connection to it.
//!
//! An event is the newest value of one part of the worker's state, so most are simply stored.

use super::context::Update;
use crate::{
    engine::{
        Incoming,
        protocol::{Command, Event, MixerState, Notice, Phase, RunView, Severity},
    },
    error::{Error, ErrorKind},
    runs::Status,
    tui::{
        dialog::{Dialog, DialogAction},
        message::Effect,
        state::FollowedRun,
        worker_state::{ConnectionState, WorkerState},
    },
};

impl Update<'_> {
    /// Handles one event, the loss of the connection, or the worker's whole state, which arrives on connecting.
    pub(super) fn handle_worker(&mut self, incoming: Incoming) {
        match incoming {
            Incoming::Event(event) => self.handle_event(event),
            Incoming::Lost(cause) => self.handle_lost(cause),
            Incoming::Arrived(events) => {
                let (is_own, overrides_shared_mix) =
                    if let ConnectionState::Connecting { is_own, overrides_shared_mix } = self.state.connection {
                        (is_own, overrides_shared_mix)
                    } else {
                        (true, false)
                    };
                self.state.connection = ConnectionState::Connected { is_own };
                for event in events {
                    match event {
                        Event::MixerState(mixer_state)
                            if overrides_shared_mix || mixer_state.mix.adapters.is_empty() => {}
                        // Notices from before this connection go into the list of messages, and are not shown again.
                        Event::Notices(notices) => {
                            self.state.messages.extend(notices.iter().map(|notice| notice.text.clone()));
                            self.state.worker.last_notice = notices.last().cloned();
                        }
                        event => self.handle_event(event),
                    }
                }
                self.sent = MixerState::default();
                self.state.results.sent = None;
                // A new worker has not heard of the conversation.
                if let Some(request) = self.state.chat.request() {
                    self.send(Command::Chat(Some(request)));
                }
            }
        }
    }

    fn handle_event(&mut self, event: Event) {
        let worker = &mut self.state.worker;
        match event {
            Event::Accepted(experiment) => worker.accepted = Some(*experiment),
            Event::Problem(problem) => self.handle_problem(problem),
            Event::Model(model) => worker.model = Some(*model),
            Event::Planned(planned) => worker.planned = Some(planned),
            Event::Data(data) => {
                self.state.split = self.state.split.min(data.splits.len().saturating_sub(1));
                worker.data = Some(*data);
            }
            Event::Planning(transfer) => worker.planning = transfer,
            Event::Loading(transfer) => worker.loading = transfer,
            Event::TaskProgress(transfer) => worker.working = transfer,
            Event::Ready(ready) => worker.ready = ready,
            Event::MixerState(mixer_state)
                if mixer_state.author == self.state.mixer_state.author && !worker.saw_other_viewer => {}
            // The view and the selected slider are each viewer's own, so they are not taken from the worker.
            Event::MixerState(mixer_state) => {
                let MixerState { mix, probe, typed, row, .. } = *mixer_state;
                worker.saw_other_viewer = true;
                self.state.mixer_state = MixerState { mix, probe, typed, row, ..self.state.mixer_state.clone() };
                self.sent.clone_from(&self.state.mixer_state);
            }
            Event::Adapters(adapters) => worker.adapters = adapters,
            Event::Reports(reports) => worker.reports = reports,
            Event::DeltaNorms(sizes) => worker.sizes = sizes,
            Event::Preview(preview) => worker.preview = Some(preview),
            Event::Curve(curve) => worker.curve = curve,
            Event::SetLosses(sets) => worker.set_losses = sets,
            Event::Results(page) => self.handle_results_page(*page),
            Event::Run(run) => self.handle_run(*run),
            Event::RunConfig(experiment, steps_per_epoch) => {
                worker.run_config = Some(*experiment);
                worker.steps_per_epoch = steps_per_epoch;
            }
            Event::StepDiagnostics(diagnostics) => worker.diagnostics = diagnostics,
            Event::Sample(sample) => worker.sample = Some(sample),
            Event::Group(group) => worker.group = group,
            Event::Chat(replies) => self.handle_chat_replies(replies),
            Event::Serving(url) => {
                let text = url.as_ref().map_or("the server has stopped".into(), |url| format!("serving at {url}"));
                worker.serving = url;
                self.state.show_toast(text);
            }
            Event::Notices(notices) => {
                let seen = worker.last_notice.as_ref().map_or(0, |notice| notice.serial);
                for notice in notices.into_iter().filter(|notice| notice.serial > seen) {
                    self.handle_notice(notice);
                }
            }
        }
    }

    /// Stores why the worker cannot use the config. If the hub is unreachable, it offers the offline example.
    fn handle_problem(&mut self, problem: Option<Error>) {
        if let Some(error) =
            problem.as_ref().filter(|error| error.kind() == ErrorKind::Network && self.state.has_offline_example)
        {
            let text = format!(
                "{}\n\nThere is an example that needs no download: a small model that learns English letter by letter.",
                error.headline()
            );
            self.show_dialog(Dialog::error(
                "The model hub cannot be reached",
                text,
                vec![('o', "open that example", DialogAction::OpenOfflineExample)],
            ));
        }
        self.state.toast.take_if(|_| problem.is_some());
        self.state.worker.problem = problem;
    }

    /// Shows a notice as a toast or in a dialog, according to its severity.
    fn handle_notice(&mut self, notice: Notice) {
        match notice.severity {
            Severity::Info => self.state.show_toast(&notice.text),
            Severity::Result => {
                self.show_dialog(Dialog::message(notice.title.as_deref().unwrap_or("Done"), &notice.text, Vec::new()))
            }
            // An error that is already waiting in the last dialog is not shown again.
            Severity::Error if matches!(self.state.dialogs.back(), Some(Dialog::Message(open)) if open.text == notice.text) =>
                {}
            Severity::Error => {
                self.state.worker.launching = None;
                self.show_dialog(Dialog::error("That did not work", &notice.text, Vec::new()));
            }
        }
        if notice.severity != Severity::Info {
            self.state.messages.push(notice.text.clone());
        }
        self.state.worker.last_notice = Some(notice);
    }

    /// Stores the run's progress. A run that has just started replaces any followed run, and one that ends is
    /// announced.
    fn handle_run(&mut self, run: RunView) {
        let state = &mut *self.state;
        let before = state.worker.run.as_ref().filter(|before| before.folder == run.folder).map(RunView::is_active);
        if before != Some(true) && (run.is_active() || state.worker.launching.is_some()) {
            state.followed = None;
            state.worker.launching = None;
            state.worker.sample.take_if(|_| before.is_none() && state.worker.run.is_some());
        }
        state.followed.take_if(|followed| followed.run == run.folder);
        match (before, run.phase, &run.error) {
            (.., Phase::Ended(_), _) if state.quitting => return self.quit(),
            (Some(true), Phase::Ended(_), Some(error)) => {
                state.dialogs.push_back(Dialog::error("The run has failed", error, Vec::new()))
            }
            (Some(true), Phase::Ended(Status::Finished), _) => {
                state.show_toast(run.remarks.first().map_or("the run has finished", String::as_str))
            }
            _ => {}
        }
        state.worker.run = Some(run);
    }

    /// Forgets the lost worker, and follows its run from the files. An expected loss reconnects at once, and any other
    /// is reported first.
    fn handle_lost(&mut self, cause: Error) {
        let connection = std::mem::replace(&mut self.state.connection, ConnectionState::Lost);
        let worker = std::mem::take(&mut self.state.worker);
        let run = worker.run.as_ref().map(|run| run.folder.clone());
        // The graph, the adapters and the data stay on screen until the next worker has sent its own.
        self.state.worker = WorkerState {
            model: worker.model,
            planned: worker.planned,
            data: worker.data,
            adapters: worker.adapters,
            ..WorkerState::default()
        };
        self.state.followed = self.state.followed.take().or(run.clone().map(|run| FollowedRun { run, record: None }));
        match connection {
            _ if self.state.quitting => self.quit(),
            ConnectionState::Connecting { is_own: false, .. } => {
                self.state.show_toast(format_args!("following the run's files only: {}", cause.headline()));
                self.reconnect_if_lost();
            }
            // A process that trains one run exits with it, so the user need not be told.
            ConnectionState::Connected { is_own: false } if worker.run.is_some_and(|run| !run.is_active()) => {
                self.reconnect_if_lost();
                if let Some(launch) = worker.launching {
                    self.send(Command::Launch(launch));
                }
            }
            // Such a process may also exit before its last event is sent, so the run's record decides. Reconnecting
            // waits for that, because the socket of a killed worker lingers.
            _ => {
                let exit_expected = connection == ConnectionState::Connected { is_own: false };
                self.effects.push(Effect::ReportWorkerLost { run, cause: cause.to_string(), exit_expected });
            }
        }
    }
}
