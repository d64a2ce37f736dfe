//! The server thread, which accepts viewers on the worker's socket and handles signals. It only moves messages to and
//! from the shared state, so it stays responsive while the device is busy. Only the worker's own user may connect.

use std::{
    fs::{self, File},
    io,
    os::unix::net,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        UnixListener, UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
    signal::unix::{Signal, SignalKind, signal},
};
use tracing::{info, warn};

use super::socket::Socket;
use crate::{
    engine::{
        protocol::{self, Hello, VERSION},
        shared::{Inbox, SharedState},
    },
    error::{Error, FileResult, Result},
    files::remove_temporaries,
    train::STOP_SIGNALS,
};

/// The longest line that is read as a command.
const MAX_COMMAND_BYTES: u64 = 64 << 20;
/// How long a worker with no run and no viewer waits for a connection before it exits.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// What ends a worker's process, besides a signal.
#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// It ends with the run that it was started for.
    OneRun,
    /// It ends once it has no run, no task and no viewer.
    UntilIdle,
}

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

/// Ends the process at once, leaving nothing of an unfinished export or of a run that has not begun. The caller holds
/// the inbox's lock, so that run cannot begin meanwhile.
pub fn exit(socket: &Socket, inbox: &Inbox, status: i32) -> ! {
    remove_temporaries();
    if let Some(lock) = &inbox.starting {
        lock.release();
    }
    remove_files(socket);
    std::process::exit(status)
}

/// Binds the socket, replacing a file that a dead worker has left behind.
fn bind(socket: &Socket) -> io::Result<UnixListener> {
    // Two workers that start at once take turns, so neither mistakes the other's new socket for a dead one.
    let folder_lock = File::open(socket.path().with_file_name(""))?;
    folder_lock.lock()?;
    if net::UnixStream::connect(socket.path()).is_err() {
        let _ = fs::remove_file(socket.path());
    }

    let listener = net::UnixListener::bind(socket.path())?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

impl Server {
    /// Starts the server thread. Each of the [`STOP_SIGNALS`] makes an active run save and stop. With no run, or on a
    /// second SIGINT, it ends the process.
    pub fn start(socket: Socket, shared: Arc<SharedState>, lifetime: Lifetime) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;
        let inside_runtime = runtime.enter();
        let listener = bind(&socket).writing(socket.path())?;

        for number in STOP_SIGNALS {
            runtime.spawn(stop_on_signal(catch(number)?, number, socket.clone(), shared.clone()));
        }
        // Neither a closed terminal nor a file that is too large may end the process. A signal stays caught even once
        // its stream is dropped.
        let _ = catch(libc::SIGHUP)?;
        let _ = catch(libc::SIGXFSZ)?;
        drop(inside_runtime);

        let served_socket = socket.clone();
        std::thread::spawn(move || runtime.block_on(accept_viewers(listener, served_socket, shared, lifetime)));
        Ok(Self(socket))
    }
}

fn catch(number: i32) -> Result<Signal> {
    signal(SignalKind::from_raw(number)).map_err(Error::failure)
}

async fn stop_on_signal(mut arrivals: Signal, number: i32, socket: Socket, shared: Arc<SharedState>) {
    while arrivals.recv().await.is_some() {
        info!("received signal {number}");
        let previous = shared.signal.swap(number, SeqCst);
        let is_second_interrupt = previous == libc::SIGINT && number == libc::SIGINT;

        shared.change(|inbox| {
            if is_second_interrupt || !inbox.running {
                // This is the status that a shell gives a process which a signal has ended.
                exit(&socket, inbox, 128 + number);
            }
            inbox.stop = true;
            // A run that was to start after this one is called off too.
            inbox.launch = None;
        });
    }
}

/// Accepts connections for ever, and serves each in a task of its own.
async fn accept_viewers(listener: UnixListener, socket: Socket, shared: Arc<SharedState>, lifetime: Lifetime) {
    loop {
        let Ok(accepted) = tokio::time::timeout(IDLE_TIMEOUT, listener.accept()).await else {
            if lifetime == Lifetime::UntilIdle {
                exit_if_idle(&socket, &shared);
            }
            continue;
        };

        match accepted {
            Ok((stream, _)) if is_from_this_user(&stream) => {
                let viewers = shared.viewers.fetch_add(1, SeqCst) + 1;
                info!(viewers, "a viewer connected");
                shared.mark_changed();
                tokio::spawn(serve_viewer(stream, shared.clone()));
            }
            // Another user's connection is dropped. The wait keeps a lasting error from making the loop spin.
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

fn is_from_this_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

fn exit_if_idle(socket: &Socket, shared: &SharedState) {
    let inbox = shared.inbox();
    let has_run = inbox.running || inbox.launch.is_some();
    let has_task = inbox.task.is_some() || inbox.running_task.is_some();
    if !has_run && !has_task && !shared.has_viewers() {
        exit(socket, &inbox, 0);
    }
}

/// Sends events to one viewer and receives its commands, until it disconnects. A viewer that stops reading blocks only
/// its own task, and gets the latest event of each kind when it reads again.
async fn serve_viewer(stream: UnixStream, shared: Arc<SharedState>) {
    let (reader, writer) = stream.into_split();
    // A failed write must not end the connection, because a viewer that has left may have sent commands before that.
    let sending = tokio::spawn(send_events(writer, shared.clone()));
    let _ = receive_commands(reader, &shared).await;
    sending.abort();

    let viewers = shared.viewers.fetch_sub(1, SeqCst) - 1;
    info!(viewers, "a viewer disconnected");
    shared.mark_changed();
}

async fn send_events(mut writer: OwnedWriteHalf, shared: Arc<SharedState>) -> io::Result<()> {
    let hello = serde_json::to_string(&Hello { version: VERSION.into() })? + "\n";
    writer.write_all(hello.as_bytes()).await?;

    // An empty line follows the events that were already there when the viewer connected.
    let mut latest = shared.latest_event.subscribe();
    let mut seen = send_events_after(0, &mut writer, &shared).await?;
    writer.write_all(b"\n").await?;

    while latest.wait_for(|&latest| latest > seen).await.is_ok() {
        seen = send_events_after(seen, &mut writer, &shared).await?;
    }
    Ok(())
}

/// Sends the events that are newer than `seen`, and returns the number of the newest.
async fn send_events_after(mut seen: u64, writer: &mut OwnedWriteHalf, shared: &SharedState) -> io::Result<u64> {
    for event in shared.events_after(seen) {
        writer.write_all(event.line.as_bytes()).await?;
        seen = event.number;
    }
    Ok(seen)
}

async fn receive_commands(reader: OwnedReadHalf, shared: &SharedState) -> io::Result<()> {
    let mut reader = BufReader::new(reader);
    let mut line = String::new();
    while (&mut reader).take(MAX_COMMAND_BYTES).read_line(&mut line).await? > 0 {
        let command = protocol::parse(&line).inspect_err(|error| warn!("cannot parse a viewer's command: {error}"))?;
        shared.receive(command);
        line.clear();
    }
    Ok(())
}
