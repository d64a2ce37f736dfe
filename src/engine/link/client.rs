//! A viewer's connection to a worker. It starts the worker if there is none, and explains why one has gone.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::Shutdown,
    os::unix::{net::UnixStream, process::ExitStatusExt},
    process::{Child, ExitStatus},
    sync::mpsc::{self, Receiver, Sender},
    time::Duration,
};

use super::{child_process::detached_command, socket::Socket};
use crate::{
    engine::protocol::{self, Command, Event, Hello, VERSION},
    error::{Error, Result},
};

/// How long a worker that has been started is given to open its socket, as tries and the time between two.
const START_ATTEMPTS: usize = 2000;
const START_INTERVAL: Duration = Duration::from_millis(5);
/// A worker that has lost a race for the socket ends at once, so this many tries are made even after it has ended.
const ATTEMPTS_AFTER_RACE: usize = 100;
/// How long a worker whose connection has ended is given to exit.
const TIME_TO_EXIT: Duration = Duration::from_millis(100);
const STDERR_LINES_SHOWN: usize = 6;

/// What a connection reports to its viewer.
pub enum Incoming {
    /// The connection is open, and these events are the worker's current state.
    Arrived(Vec<Event>),
    Event(Event),
    /// The worker has gone or could not be reached, for this reason. Nothing follows it.
    Lost(Error),
}

/// What to do if no worker is listening.
#[derive(Clone, Copy, PartialEq)]
pub enum IfAbsent {
    Start,
    Fail,
}

/// A connection to a worker. Background threads do the reading and writing, so sending never blocks.
pub struct Connection {
    commands: Sender<Command>,
    /// Disconnects once the writing thread has written the last command.
    written: Receiver<()>,
}

/// The writing thread's ends of a connection's channels.
struct Outbox {
    commands: Receiver<Command>,
    /// Nothing is sent on it. Dropping it tells [`Connection::close`] that the writing has ended.
    _writing: Sender<()>,
}

impl Connection {
    /// Connects to the worker at `socket` in the background. `on_incoming` is called on the reading thread.
    pub fn open(socket: Socket, if_absent: IfAbsent, on_incoming: impl Fn(Incoming) + Send + 'static) -> Self {
        let (commands, waiting) = mpsc::channel();
        let (writing, written) = mpsc::channel();
        let outbox = Outbox { commands: waiting, _writing: writing };

        std::thread::spawn(move || {
            let mut worker = WorkerProcess { socket, child: None };
            let reason = match worker.converse(if_absent, outbox, &on_incoming) {
                Ok(()) => Error::failure(worker.exit_reason()),
                Err(error) => error,
            };
            on_incoming(Incoming::Lost(reason));
        });
        Self { commands, written }
    }

    /// Closes the connection, waiting up to half a second for the queued commands to be written.
    pub fn close(self) {
        drop(self.commands);
        let _ = self.written.recv_timeout(Duration::from_millis(500));
    }

    /// Queues a command for the worker.
    pub fn send(&self, command: Command) {
        // If the worker is gone, `on_incoming` is told so.
        let _ = self.commands.send(command);
    }
}

/// The worker at the other end.
struct WorkerProcess {
    socket: Socket,
    /// Its process, if this one has started it.
    child: Option<Child>,
}

impl WorkerProcess {
    /// Connects, and passes on commands and events until the connection ends.
    fn converse(&mut self, if_absent: IfAbsent, outbox: Outbox, on_incoming: &dyn Fn(Incoming)) -> Result<()> {
        let stream = match UnixStream::connect(self.socket.path()) {
            Ok(stream) => stream,
            Err(_) if if_absent == IfAbsent::Start => self.start()?,
            Err(error) => return Err(Error::failure(format!("its worker cannot be reached: {error}"))),
        };

        let writer = stream.try_clone().map_err(Error::failure)?;
        std::thread::spawn(move || send_commands(writer, outbox));
        receive_events(stream, on_incoming)
    }

    /// Starts a worker, and connects to it once it listens.
    fn start(&mut self) -> Result<UnixStream> {
        let socket = &self.socket;
        // The log is a worker's stderr, and an earlier one's must not be shown as the reason why this one has gone.
        let _ = std::fs::remove_file(socket.log());
        let started = detached_command(["worker".as_ref(), socket.path().as_os_str()], &socket.log())?.spawn();
        let child = started.map_err(|error| Error::failure(format!("cannot start a worker: {error}")))?;
        let child = self.child.insert(child);

        for attempt in 0..START_ATTEMPTS {
            if let Ok(stream) = UnixStream::connect(socket.path()) {
                return Ok(stream);
            }
            if attempt > ATTEMPTS_AFTER_RACE && matches!(child.try_wait(), Ok(Some(_))) {
                break;
            }
            std::thread::sleep(START_INTERVAL);
        }
        Err(Error::failure(self.exit_reason()).within("the worker did not start"))
    }

    /// How the worker has ended, if it is our child and ends within [`TIME_TO_EXIT`].
    fn exit_status(&mut self) -> Option<ExitStatus> {
        let child = self.child.as_mut()?;
        std::thread::sleep(TIME_TO_EXIT);
        child.try_wait().ok()?
    }

    /// Explains why the worker has gone, from its exit status if it is our child and from the first lines of its stderr.
    fn exit_reason(&mut self) -> String {
        let status = self.exit_status();
        let signal = status.and_then(|status| status.signal());
        let stderr = std::fs::read_to_string(self.socket.log()).unwrap_or_default();

        let mut reason = if signal == Some(libc::SIGKILL) {
            "it was killed (signal 9), by someone or by the kernel when memory ran out".into()
        } else if let Some(signal) = signal {
            format!("it was ended by signal {signal}")
        } else if let Some(code) = status.and_then(|status| status.code()) {
            format!("it exited with status {code}")
        } else if stderr.is_empty() {
            "it ended with no error message, as when it is killed or memory runs out".into()
        } else {
            "it ended".to_owned()
        };

        for line in stderr.lines().take(STDERR_LINES_SHOWN) {
            reason += &format!("\n{line}");
        }
        reason
    }
}

/// Writes each command as a line of JSON until the channel closes or a write fails, and then ends the stream.
fn send_commands(mut stream: UnixStream, outbox: Outbox) {
    for command in &outbox.commands {
        if write_line(&mut stream, &command).is_err() {
            break;
        }
    }
    let _ = stream.shutdown(Shutdown::Write);
}

fn write_line(stream: &mut UnixStream, command: &Command) -> io::Result<()> {
    let line = serde_json::to_string(command)? + "\n";
    stream.write_all(line.as_bytes())
}

/// Checks the worker's version, and then passes on its events until the connection ends.
fn receive_events(stream: UnixStream, on_incoming: &dyn Fn(Incoming)) -> Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(io::Result::ok);
    let Some(hello) = lines.next() else {
        return Ok(());
    };
    let version = protocol::parse::<Hello>(&hello).map_or("unknown".into(), |hello| hello.version);
    if version != VERSION {
        return Err(Error::failure(format!("its worker is loradeck {version}, and this is {VERSION}")));
    }

    // The worker's current state comes first, and ends with an empty line.
    // A line that does not parse holds a number that is not finite, which JSON cannot carry. A newer one will come.
    let mut current_state = Vec::new();
    for line in lines.by_ref().take_while(|line| !line.is_empty()) {
        if let Ok(event) = protocol::parse(&line) {
            current_state.push(event);
        }
    }
    on_incoming(Incoming::Arrived(current_state));

    for line in lines {
        if let Ok(event) = protocol::parse(&line) {
            on_incoming(Incoming::Event(event));
        }
    }
    Ok(())
}
