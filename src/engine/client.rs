//! A viewer's connection to a worker. It starts the worker if there is none, and explains why one has gone.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::Shutdown,
    os::unix::{net::UnixStream, process::ExitStatusExt},
    process::Child,
    sync::mpsc::{self, Receiver, Sender},
    time::Duration,
};

use super::{
    child_process::detached_command,
    protocol::{self, Command, Event, Hello, VERSION},
    socket::Socket,
};
use crate::error::{Error, Result};

/// What a connection reports to its viewer.
pub enum Incoming {
    /// The connection is open, and these events are the worker's current state.
    Arrived(Vec<Event>),
    Event(Event),
    /// The worker has gone or could not be reached, for this reason. Nothing follows it.
    Lost(Error),
}

/// A connection to a worker. Background threads do the reading and writing, so sending never blocks.
pub struct Connection {
    commands: Sender<Command>,
    /// Disconnects once the writing thread has written the last command.
    written: Receiver<()>,
}

impl Connection {
    /// Connects to the worker at `socket` in the background. With `may_start`, it starts a worker if there is none.
    /// `on_incoming` is called on the reading thread.
    pub fn open(socket: Socket, may_start: bool, on_incoming: impl Fn(Incoming) + Send + 'static) -> Self {
        let (commands, waiting) = mpsc::channel::<Command>();
        let (writing, written) = mpsc::channel();
        std::thread::spawn(move || {
            let mut child = None;
            let ended = connect_or_spawn(&socket, may_start, &mut child).and_then(|stream| {
                let writer = stream.try_clone().map_err(Error::failure)?;
                std::thread::spawn(move || {
                    send_commands(writer, waiting);
                    drop(writing);
                });
                receive_events(stream, &on_incoming)
            });
            on_incoming(Incoming::Lost(ended.err().unwrap_or_else(|| Error::failure(exit_reason(&socket, child)))));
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

/// Connects to `socket`. If that fails and `may_start`, it starts a worker, stores it in `child`, and retries for about
/// ten seconds.
fn connect_or_spawn(socket: &Socket, may_start: bool, child: &mut Option<Child>) -> Result<UnixStream> {
    for attempt in 0..2000 {
        match UnixStream::connect(socket.path()) {
            Ok(stream) => return Ok(stream),
            Err(error) if !may_start => return Err(Error::failure(format!("its worker cannot be reached: {error}"))),
            Err(_) if attempt == 0 => {
                let _ = std::fs::remove_file(socket.log());
                let started = detached_command(["worker".as_ref(), socket.path().as_os_str()], &socket.log())?.spawn();
                *child = Some(started.map_err(|error| Error::failure(format!("cannot start a worker: {error}")))?);
            }
            Err(_)
                if attempt > 100
                    && child.as_mut().is_some_and(|child| child.try_wait().is_ok_and(|ended| ended.is_some())) =>
            {
                break;
            }
            Err(_) => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    Err(Error::failure(exit_reason(socket, child.take())).within("the worker did not start"))
}

/// Writes each command as a line of JSON until the channel closes or a write fails, and then ends the stream.
fn send_commands(mut stream: UnixStream, commands: Receiver<Command>) {
    let send = |command| stream.write_all((serde_json::to_string(&command)? + "\n").as_bytes());
    let _: io::Result<()> = commands.into_iter().try_for_each(send);
    let _ = stream.shutdown(Shutdown::Write);
}

/// Checks the worker's version, and then passes on its events until the connection ends.
fn receive_events(stream: UnixStream, on_incoming: &dyn Fn(Incoming)) -> Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(io::Result::ok);
    let Some(hello) = lines.next() else { return Ok(()) };
    let version = protocol::parse::<Hello>(&hello).map_or("unknown".into(), |hello| hello.version);
    if version != VERSION {
        return Err(Error::failure(format!("its worker is loradeck {version}, and this is {VERSION}")));
    }
    // A line that does not parse holds a number that is not finite, which JSON cannot carry. A newer one will come.
    on_incoming(Incoming::Arrived(
        lines.by_ref().take_while(|line| !line.is_empty()).filter_map(|line| protocol::parse(&line).ok()).collect(),
    ));
    for event in lines.filter_map(|line| protocol::parse(&line).ok()) {
        on_incoming(Incoming::Event(event));
    }
    Ok(())
}

/// Explains why a worker has gone, from its exit status if it is our child and from the first lines of its stderr.
fn exit_reason(socket: &Socket, child: Option<Child>) -> String {
    let status = child.and_then(|mut child| {
        std::thread::sleep(Duration::from_millis(100));
        child.try_wait().ok().flatten()
    });
    let log = std::fs::read_to_string(socket.log()).unwrap_or_default();
    let stderr_lines: String = log.lines().take(6).map(|line| format!("\n{line}")).collect();
    let how = match status.map(|status| (status.signal(), status.code())) {
        Some((Some(libc::SIGKILL), _)) => {
            "it was killed (signal 9), by someone or by the kernel when memory ran out".into()
        }
        Some((Some(signal), _)) => format!("it was ended by signal {signal}"),
        Some((_, Some(code))) => format!("it exited with status {code}"),
        _ if stderr_lines.is_empty() => {
            "it ended with no error message, as when it is killed or memory runs out".into()
        }
        _ => "it ended".to_owned(),
    };
    how + &stderr_lines
}
