//! Handles the start and the end of the connection to a worker.

use std::{mem, path::PathBuf};

use super::context::Update;
use crate::{
    engine::protocol::{Command, Event, MixerState, Notice},
    error::Error,
    tui::{
        message::Effect,
        state::{ConnectionState, FollowedRun, MixOnConnect, WorkerState},
    },
};

impl Update<'_> {
    /// Connects to the experiment's own worker if there is no connection.
    pub(super) fn reconnect_if_lost(&mut self) {
        if self.state.connection == ConnectionState::Lost {
            self.state.connection = ConnectionState::Connecting { is_own: true, mix: MixOnConnect::TakeShared };
            self.effects.push(Effect::Connect(None));
            self.configure(Vec::new());
        }
    }

    /// Leaves the present worker for the one at `socket`, which is training the run that the user chose.
    pub(super) fn attach_to_worker(&mut self, socket: PathBuf) {
        self.state.connection = ConnectionState::Connecting { is_own: false, mix: MixOnConnect::TakeShared };
        self.state.worker = WorkerState::default();
        self.effects.push(Effect::Connect(Some(socket)));
        self.configure(Vec::new());
    }

    /// Takes the worker's whole state, which arrives on connecting.
    pub(super) fn handle_connected(&mut self, events: Vec<Event>) {
        let before = self.state.connection;
        let is_other_process = matches!(before, ConnectionState::Connecting { is_own: false, .. });
        let keeps_our_mix = matches!(before, ConnectionState::Connecting { mix: MixOnConnect::KeepOurs, .. });
        self.state.connection = ConnectionState::Connected { is_own: !is_other_process };

        for event in events {
            match event {
                // Our mix stays if it came from flags, or if the worker's is empty.
                Event::MixerState(shared) if keeps_our_mix || shared.mix.adapters.is_empty() => {}
                Event::Notices(notices) => self.keep_earlier_notices(&notices),
                event => self.handle_event(event),
            }
        }

        // A new worker has not heard of our mixer state, our request for results, or the conversation. Forgetting that
        // the first two were sent makes `finish` send them.
        self.sent = MixerState::default();
        self.state.results.sent = None;
        if let Some(request) = self.state.chat.request() {
            self.send(Command::Chat(Some(request)));
        }
    }

    /// Puts the notices from before this connection into the list of messages. They are not shown again.
    fn keep_earlier_notices(&mut self, notices: &[Notice]) {
        for notice in notices {
            self.state.messages.push(notice.text.clone());
        }
        self.state.worker.last_notice = notices.last().cloned();
    }

    /// Forgets the lost worker, and follows its run from the files. An expected loss reconnects at once, and any other
    /// is reported first.
    pub(super) fn handle_lost(&mut self, cause: Error) {
        let connection = mem::replace(&mut self.state.connection, ConnectionState::Lost);
        let lost_worker = mem::take(&mut self.state.worker);

        // The graph, the adapters and the data stay on screen until the next worker has sent its own.
        self.state.worker = WorkerState {
            model: lost_worker.model,
            planned: lost_worker.planned,
            data: lost_worker.data,
            adapters: lost_worker.adapters,
            ..WorkerState::default()
        };
        let run = lost_worker.run.as_ref().map(|run| run.folder.clone());
        if self.state.followed.is_none() {
            self.state.followed = run.clone().map(FollowedRun::new);
        }

        if self.state.quitting {
            self.quit();
            return;
        }
        let has_failed_to_join = matches!(connection, ConnectionState::Connecting { is_own: false, .. });
        if has_failed_to_join {
            self.state.show_toast(format_args!("following the run's files only: {}", cause.headline()));
            self.reconnect_if_lost();
            return;
        }

        // A process that trains one run exits with it, so the user need not be told.
        let exit_expected = connection == ConnectionState::Connected { is_own: false };
        let has_run_ended = lost_worker.run.is_some_and(|run| !run.is_active());
        if exit_expected && has_run_ended {
            self.reconnect_if_lost();
            // A run that was asked of the exiting process is asked of the new worker.
            if let Some(launch) = lost_worker.launching {
                self.send(Command::Launch(launch));
            }
            return;
        }

        // Such a process may also exit before its last event is sent, so the run's record decides. Reconnecting waits
        // for that, because the socket of a killed worker lingers.
        self.effects.push(Effect::ReportWorkerLost { run, cause: cause.to_string(), exit_expected });
    }
}
