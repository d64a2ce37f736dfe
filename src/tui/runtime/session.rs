//! What effects act on: the state, the terminal and the connection to the worker.

use std::path::PathBuf;

use tokio::sync::mpsc::UnboundedSender;

use super::terminal::Screen;
use crate::{
    engine::{Connection, IfAbsent, Incoming, Socket, protocol::Command},
    runs::{self, Record, Status},
    tui::{
        message::Message,
        options::MakeOfflineExample,
        state::{FollowedRun, State},
        worker_state::ConnectionState,
    },
};

/// What a background thread or task sends to wake the event loop.
pub enum Wakeup {
    Message(Message),
    /// Something from the connection with this number. It is dropped if that connection has since been replaced.
    Worker(u64, Incoming),
    FilesChanged(Vec<PathBuf>),
    Signal(i32),
}

/// The state, with the terminal and the connection to the worker that effects act on.
pub struct Session {
    pub state: State,
    pub screen: Screen,
    /// Wakes the event loop. Every background thread holds a clone.
    pub wakeups: UnboundedSender<Wakeup>,
    pub connection: Option<Connection>,
    /// How many connections there have been, which is also the number of the present one.
    pub connection_count: u64,
    /// Writes the example that needs no download. It is `None` once used, or if the example is not on offer.
    pub offline: Option<MakeOfflineExample>,
}

impl Session {
    /// Chooses the run to show, connects to a worker and sends it the config.
    ///
    /// The run is `run`, or else the experiment's running or newest one. If a process on this host is training it, that
    /// is the worker. With `overrides_shared_mix`, our mix replaces the worker's.
    pub fn open_experiment(&mut self, run: Option<PathBuf>, overrides_shared_mix: bool) {
        let state = &mut self.state;
        let shown = match run {
            Some(run) => Record::read(&run).ok().map(|record| (run, record)),
            None => runs::run_to_show(&state.experiment),
        };
        let shown = shown.as_ref();
        let running =
            shown.filter(|(_, record)| record.status == Status::Running).and_then(|(_, record)| record.worker.as_ref());
        let socket = shown.and_then(|(_, record)| local_worker_socket(record));
        // While another process trains the run, no weights are loaded here until something needs them.
        state.followed = shown.map(|(run, _)| FollowedRun { run: run.clone(), record: None });
        state.preload_weights = running.is_none();
        state.has_offline_example = self.offline.is_some();
        state.connection = ConnectionState::Connecting { is_own: socket.is_none(), overrides_shared_mix };
        state.history.saved = state.experiment.saved_mix().ok().flatten();
        let configure = Command::Configure {
            experiment: state.experiment.clone().into(),
            live: Vec::new(),
            load: state.preload_weights,
        };
        self.connect(socket);
        self.send(configure);
    }

    /// Replaces the connection with one to `socket`, or with `None` to the experiment's own worker.
    pub fn connect(&mut self, socket: Option<PathBuf>) {
        self.connection_count += 1;
        let number = self.connection_count;
        let wakeups = self.wakeups.clone();
        let if_absent = if socket.is_none() { IfAbsent::Start } else { IfAbsent::Fail };
        let on_event = move |incoming| drop(wakeups.send(Wakeup::Worker(number, incoming)));
        let socket = socket.map_or_else(|| Socket::of(&self.state.experiment), |path| Ok(Socket(path)));
        self.connection = match socket {
            Ok(socket) => Some(Connection::open(socket, if_absent, on_event)),
            Err(error) => {
                on_event(Incoming::Lost(error));
                None
            }
        };
    }

    pub fn send(&self, command: Command) {
        if let Some(connection) = &self.connection {
            connection.send(command);
        }
    }
}

/// The socket of the worker that is training this run, if that worker is on this host.
pub fn local_worker_socket(record: &Record) -> Option<PathBuf> {
    record.worker.as_ref().filter(|worker| record.status == Status::Running && worker.is_here())?.socket.clone()
}
