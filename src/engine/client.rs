//! A viewer's end of the socket, and starting a worker that outlives its terminal.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::unix::{
        net::UnixStream,
        process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{self, Child, Stdio},
    sync::mpsc::{self, Sender},
    time::Duration,
};

use super::{
    Socket,
    protocol::{self, Command, Event, Hello, VERSION},
};
use crate::error::{Error, FileResult, Result};

pub enum Incoming {
    /// The worker's state on arrival.
    Arrived(Vec<Event>),
    Event(Event),
    /// The worker is gone, or could not be had, and why.
    Lost(Error),
}

/// Sending never waits: threads of its own do the reading and the writing.
pub struct Connection {
    commands: Sender<Command>,
    /// Hangs up once the last command has been written.
    written: mpsc::Receiver<()>,
}

/// Starts this program again in a session of its own, with its messages going to `log`.
pub fn spawn_detached(arguments: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>, log: &Path) -> Result<Child> {
    let errors = File::options().create(true).append(true).open(log).writing(log)?;
    let mut command = process::Command::new(std::env::current_exe().map_err(Error::failure)?);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
    // SAFETY: `setsid` is a bare system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| rustix::process::setsid().map(drop).map_err(Into::into)) };
    command.spawn().map_err(|error| Error::failure(format!("cannot start a worker: {error}")))
}

impl Connection {
    /// Joins the worker at `socket`. With `may_start`, starts one if there is none.
    pub fn open(socket: Socket, may_start: bool, hear: impl Fn(Incoming) + Send + 'static) -> Self {
        let (commands, waiting) = mpsc::channel::<Command>();
        let (writing, written) = mpsc::channel();
        std::thread::spawn(move || {
            let mut child = None;
            let ended = reach(&socket, may_start, &mut child).and_then(|stream| {
                let mut writer = stream.try_clone().map_err(Error::failure)?;
                let send = move |command| writer.write_all((serde_json::to_string(&command)? + "\n").as_bytes());
                let closer = stream.try_clone().map_err(Error::failure)?;
                std::thread::spawn(move || {
                    drop((
                        waiting.into_iter().try_for_each::<_, io::Result<()>>(send),
                        closer.shutdown(std::net::Shutdown::Write),
                        writing,
                    ))
                });
                listen(stream, &hear)
            });
            hear(Incoming::Lost(ended.err().unwrap_or_else(|| Error::failure(cause(&socket, child)))));
        });
        Self { commands, written }
    }

    /// Gives the last commands a moment to leave before the process ends.
    pub fn close(self) {
        drop(self.commands);
        let _ = self.written.recv_timeout(Duration::from_millis(500));
    }

    pub fn send(&self, command: Command) {
        // If the worker is gone, `hear` is told.
        let _ = self.commands.send(command);
    }
}

fn reach(socket: &Socket, may_start: bool, child: &mut Option<Child>) -> Result<UnixStream> {
    for attempt in 0..2000 {
        match UnixStream::connect(socket.path()) {
            Ok(stream) => return Ok(stream),
            Err(error) if !may_start => return Err(Error::failure(format!("its worker cannot be reached: {error}"))),
            Err(_) if attempt == 0 => {
                let _ = std::fs::remove_file(socket.log());
                *child = Some(spawn_detached(["worker".as_ref(), socket.path().as_os_str()], &socket.log())?);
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
    Err(Error::failure(cause(socket, child.take())).within("the worker did not start"))
}

fn listen(stream: UnixStream, hear: &dyn Fn(Incoming)) -> Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(io::Result::ok);
    let Some(hello) = lines.next() else { return Ok(()) };
    let version = protocol::parse::<Hello>(&hello).map_or("unknown".into(), |hello| hello.version);
    if version != VERSION {
        return Err(Error::failure(format!("its worker is loradeck {version}, and this is {VERSION}")));
    }
    // A line that does not parse holds a number that is not finite, which JSON cannot carry. A newer one will come.
    hear(Incoming::Arrived(
        lines.by_ref().take_while(|line| !line.is_empty()).filter_map(|line| protocol::parse(&line).ok()).collect(),
    ));
    for event in lines.filter_map(|line| protocol::parse(&line).ok()) {
        hear(Incoming::Event(event));
    }
    Ok(())
}

/// Why a worker has gone, as far as can be known.
fn cause(socket: &Socket, child: Option<Child>) -> String {
    let status = child.and_then(|mut child| {
        std::thread::sleep(Duration::from_millis(100));
        child.try_wait().ok().flatten()
    });
    let log = std::fs::read_to_string(socket.log()).unwrap_or_default();
    let last_words: String = log.lines().take(6).map(|line| format!("\n{line}")).collect();
    let how = match status.map(|status| (status.signal(), status.code())) {
        Some((Some(libc::SIGKILL), _)) => {
            "it was killed (signal 9), by someone or by the kernel for want of memory".into()
        }
        Some((Some(signal), _)) => format!("it was ended by signal {signal}"),
        Some((_, Some(code))) => format!("it exited with status {code}"),
        _ if last_words.is_empty() => "it ended without a word, as when it is killed or memory runs out".into(),
        _ => "it ended".to_owned(),
    };
    how + &last_words
}
