//! The running workbench, which effects act on: the state, the terminal and the connection to the worker.

use std::path::PathBuf;

use tokio::sync::mpsc::UnboundedSender;

use super::terminal::Screen;
use crate::{
    engine::{Connection, IfAbsent, Incoming, Socket, protocol::Command},
    runs::{self, ListedRun, Record, Status},
    tui::{
        message::Message,
        options::MakeOfflineExample,
        state::{ConnectionState, FollowedRun, MixOnConnect, State},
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
pub struct Workbench {
    pub state: State,
    pub screen: Screen,
    /// Wakes the event loop. Every background thread holds a clone, and sending fails only once the loop has ended.
    pub wakeups: UnboundedSender<Wakeup>,
    pub connection: Option<Connection>,
    /// How many connections there have been, which is also the number of the present one.
    pub connection_count: u64,
    /// Writes the example that needs no download. It is `None` once used, or if the example is not on offer.
    pub make_offline_example: Option<MakeOfflineExample>,
}

impl Workbench {
    /// Chooses the run to show, connects to a worker and sends it the config.
    ///
    /// The run is `run`, or else the experiment's running or default one. If a process on this host is training it, that
    /// is the worker.
    pub fn open_experiment(&mut self, run: Option<PathBuf>, mix: MixOnConnect) {
        let state = &mut self.state;
        let shown = match run {
            Some(folder) => Record::read(&folder).ok().map(|record| ListedRun { folder, record }),
            None => runs::run_to_show(&state.experiment),
        };

        let mut socket = None;
        let mut has_training_process = false;
        if let Some(ListedRun { record, .. }) = &shown {
            socket = local_worker_socket(record);
            has_training_process = record.status == Status::Running && record.worker.is_some();
        }

        state.followed = shown.map(|run| FollowedRun::new(run.folder));
        // While another process trains the run, no weights are loaded here until something needs them.
        state.preload_weights = !has_training_process;
        state.has_offline_example = self.make_offline_example.is_some();
        state.connection = ConnectionState::Connecting { is_own: socket.is_none(), mix };
        state.history.saved = runs::saved_mix(&state.experiment).unwrap_or(None);

        self.connect(socket);
        let experiment = Box::new(self.state.experiment.clone());
        self.send(Command::Configure { experiment, live: Vec::new(), load: self.state.preload_weights });
    }

    /// Replaces the connection with one to `socket`, or with `None` to the experiment's own worker.
    pub fn connect(&mut self, socket: Option<PathBuf>) {
        self.connection_count += 1;
        let on_event = self.on_worker_event();

        let if_absent = if socket.is_none() { IfAbsent::Start } else { IfAbsent::Fail };
        let resolved = match socket {
            Some(path) => Ok(Socket(path)),
            None => Socket::of(&self.state.experiment),
        };
        match resolved {
            Ok(socket) => self.connection = Some(Connection::open(socket, if_absent, on_event)),
            Err(error) => {
                on_event(Incoming::Lost(error));
                self.connection = None;
            }
        }
    }

    /// A callback for the present connection that wakes the event loop.
    fn on_worker_event(&self) -> impl Fn(Incoming) + Send + Sync + use<> {
        let number = self.connection_count;
        let wakeups = self.wakeups.clone();
        move |incoming| {
            let _ = wakeups.send(Wakeup::Worker(number, incoming));
        }
    }

    pub fn send(&self, command: Command) {
        if let Some(connection) = &self.connection {
            connection.send(command);
        }
    }
}

/// The socket of the worker that is training this run, if that worker is on this host.
pub fn local_worker_socket(record: &Record) -> Option<PathBuf> {
    let worker = record.worker.as_ref()?;
    if record.status == Status::Running && worker.is_here() { worker.socket.clone() } else { None }
}
