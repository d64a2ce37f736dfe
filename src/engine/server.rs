//! The server thread, which accepts viewers on the worker's socket and handles signals. It only moves messages to and
//! from the shared state, so it stays responsive while the device is busy. Only the worker's own user may connect.

use std::{
    fs::{self, File},
    os::unix::net,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
};
use tracing::{info, warn};

use super::{
    protocol::{self, Hello, VERSION},
    shared::{Inbox, SharedState},
    socket::Socket,
};
use crate::{
    error::{Error, FileResult, Result},
    train::STOP_SIGNALS,
};

/// The longest line that is read as a command.
const MAX_COMMAND_BYTES: u64 = 64 << 20;
/// How long a worker with no run and no viewer waits for a connection before it exits.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// A guard for the server thread's socket, whose file it removes when dropped.
pub struct Server(Socket);

impl Drop for Server {
    fn drop(&mut self) {
        remove_files(&self.0);
    }
}

/// Removes the socket's file, and the file for the worker's stderr if that is empty.
fn remove_files(socket: &Socket) {
    let _ = fs::remove_file(socket.path());
    if fs::metadata(socket.log()).is_ok_and(|log| log.len() == 0) {
        let _ = fs::remove_file(socket.log());
    }
}

/// Ends the process at once, leaving nothing of a run that has not begun. The caller holds the inbox's lock, so that
/// run cannot begin meanwhile.
pub fn exit(socket: &Socket, inbox: &Inbox, status: i32) -> ! {
    inbox.starting.iter().for_each(|lock| lock.release());
    remove_files(socket);
    std::process::exit(status)
}

/// Binds the socket, replacing a file that a dead worker has left behind.
fn bind(socket: &Socket) -> std::io::Result<net::UnixListener> {
    // Two workers that start at once take turns, so neither mistakes the other's new socket for a dead one.
    let folder_lock = File::open(socket.path().with_file_name(""))?;
    folder_lock.lock()?;
    if net::UnixStream::connect(socket.path()).is_err() {
        let _ = fs::remove_file(socket.path());
    }
    net::UnixListener::bind(socket.path()).and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
}

impl Server {
    /// Starts the server thread. Each of the [`STOP_SIGNALS`] makes an active run save and stop; with no run, or on a
    /// second SIGINT, it ends the process. With `exits_when_idle`, it also ends once it has neither a run nor a viewer.
    pub fn start(socket: Socket, shared: Arc<SharedState>, exits_when_idle: bool) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;
        let inside = runtime.enter();
        let listener = bind(&socket).and_then(UnixListener::from_std).writing(socket.path())?;
        // SIGHUP and SIGXFSZ are caught only so that they do not end the process.
        for number in STOP_SIGNALS.into_iter().chain([libc::SIGHUP, libc::SIGXFSZ]) {
            let mut arrivals = signal(SignalKind::from_raw(number)).map_err(Error::failure)?;
            let shared = shared.clone();
            let socket = socket.clone();
            runtime.spawn(async move {
                while arrivals.recv().await.is_some() && STOP_SIGNALS.contains(&number) {
                    info!("received signal {number}");
                    let is_repeated = shared.signal.swap(number, SeqCst) == libc::SIGINT && number == libc::SIGINT;
                    shared.change(|inbox| {
                        if is_repeated || !inbox.running {
                            exit(&socket, inbox, 128 + number);
                        }
                        (inbox.stop, inbox.launch) = (true, None);
                    });
                }
            });
        }
        drop(inside);
        let served_socket = socket.clone();
        std::thread::spawn(move || runtime.block_on(accept_viewers(listener, served_socket, shared, exits_when_idle)));
        Ok(Self(socket))
    }
}

/// Accepts connections for ever, and serves each in a task of its own.
async fn accept_viewers(listener: UnixListener, socket: Socket, shared: Arc<SharedState>, exits_when_idle: bool) {
    loop {
        match tokio::time::timeout(IDLE_TIMEOUT, listener.accept()).await {
            Ok(Ok((stream, _)))
                if stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) =>
            {
                let shared = shared.clone();
                let viewers = shared.viewers.fetch_add(1, SeqCst) + 1;
                info!(viewers, "a viewer connected");
                // This wakes the device thread, which computes previews only while there is a viewer.
                shared.change(|_| {});
                tokio::spawn(async move {
                    let _ = serve_viewer(stream, &shared).await;
                    let viewers = shared.viewers.fetch_sub(1, SeqCst) - 1;
                    info!(viewers, "a viewer disconnected");
                });
            }
            Ok(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            Err(_) => {
                let inbox = shared.inbox();
                if exits_when_idle
                    && shared.viewers.load(SeqCst) == 0
                    && !inbox.running
                    && inbox.launch.is_none()
                    && !inbox.task_is_running
                {
                    exit(&socket, &inbox, 0);
                }
            }
        }
    }
}

/// Sends events to one viewer and receives its commands, until it disconnects. A viewer that stops reading blocks only
/// this task, and gets the latest event of each kind when it reads again.
async fn serve_viewer(stream: UnixStream, shared: &SharedState) -> std::io::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let send_events = async {
        writer.write_all((serde_json::to_string(&Hello { version: VERSION.into() })? + "\n").as_bytes()).await?;
        let mut latest = shared.latest_event.subscribe();
        let mut seen = 0;
        // An empty line follows the events that were already there when the viewer connected.
        let mut end_of_snapshot = "\n";
        while latest.wait_for(|&latest| latest > seen || !end_of_snapshot.is_empty()).await.is_ok() {
            for (number, line) in shared.events_after(seen) {
                writer.write_all(line.as_bytes()).await?;
                seen = number;
            }
            writer.write_all(std::mem::take(&mut end_of_snapshot).as_bytes()).await?;
        }
        std::io::Result::Ok(())
    };
    let receive_commands = async {
        let mut reader = BufReader::new(reader);
        let mut line = String::new();
        while (&mut reader).take(MAX_COMMAND_BYTES).read_line(&mut line).await? > 0 {
            let command = protocol::parse(&std::mem::take(&mut line));
            shared.receive(command.inspect_err(|error| warn!("cannot parse a viewer's command: {error}"))?);
        }
        Ok(())
    };
    // A failed write must not end the connection, because a viewer that has left may have sent commands before that.
    let send_events = async {
        let _ = send_events.await;
        std::future::pending().await
    };
    tokio::select! {
        ended = send_events => ended,
        ended = receive_commands => ended,
    }
}
