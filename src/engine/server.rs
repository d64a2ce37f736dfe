//! The worker's socket and signals.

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

use super::{
    Socket,
    board::Board,
    protocol::{self, Hello, VERSION},
};
use crate::error::{Error, FileResult, Result};

const LONGEST_COMMAND: u64 = 64 << 20;
/// How long a worker with no run and no viewer waits for one.
const LINGER: Duration = Duration::from_secs(3);

/// Listens until it is dropped.
pub struct Server(Socket);

impl Drop for Server {
    fn drop(&mut self) {
        remove(&self.0);
    }
}

fn remove(socket: &Socket) {
    let _ = fs::remove_file(socket.path());
    if fs::metadata(socket.log()).is_ok_and(|log| log.len() == 0) {
        let _ = fs::remove_file(socket.log());
    }
}

fn bind(socket: &Socket) -> std::io::Result<net::UnixListener> {
    // Two workers that start at once take turns, so neither mistakes the other's new socket for a dead one.
    let turn = File::open(socket.path().with_file_name(""))?;
    turn.lock()?;
    if net::UnixStream::connect(socket.path()).is_err() {
        let _ = fs::remove_file(socket.path());
    }
    net::UnixListener::bind(socket.path()).and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
}

impl Server {
    /// With `exits_when_idle`, the process ends once it has neither a run nor a viewer.
    pub fn start(socket: Socket, board: Arc<Board>, exits_when_idle: bool) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;
        let inside = runtime.enter();
        let listener = bind(&socket).and_then(UnixListener::from_std).writing(socket.path())?;
        for kind in
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::user_defined1(), SignalKind::hangup()]
        {
            let mut arrivals = signal(kind).map_err(Error::failure)?;
            let board = board.clone();
            let socket = socket.clone();
            runtime.spawn(async move {
                // Having a handler at all is what makes a hang-up harmless.
                while arrivals.recv().await.is_some() && kind != SignalKind::hangup() {
                    let repeated = board.signal.swap(kind.as_raw_value(), SeqCst) == libc::SIGINT
                        && kind == SignalKind::interrupt();
                    if repeated || !board.inbox().running {
                        remove(&socket);
                        std::process::exit(128 + kind.as_raw_value());
                    }
                    board.change(|inbox| (inbox.stop, inbox.launch) = (true, None));
                }
            });
        }
        drop(inside);
        let own = socket.clone();
        std::thread::spawn(move || runtime.block_on(accept(listener, own, board, exits_when_idle)));
        Ok(Self(socket))
    }
}

async fn accept(listener: UnixListener, socket: Socket, board: Arc<Board>, exits_when_idle: bool) {
    loop {
        match tokio::time::timeout(LINGER, listener.accept()).await {
            Ok(Ok((stream, _)))
                if stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) =>
            {
                let board = board.clone();
                board.viewers.fetch_add(1, SeqCst);
                board.change(|_| {});
                tokio::spawn(async move {
                    let _ = attend(stream, &board).await;
                    board.viewers.fetch_sub(1, SeqCst);
                });
            }
            Ok(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            Err(_) => {
                let inbox = board.inbox();
                if exits_when_idle
                    && board.viewers.load(SeqCst) == 0
                    && !inbox.running
                    && inbox.launch.is_none()
                    && !inbox.working
                {
                    remove(&socket);
                    std::process::exit(0);
                }
            }
        }
    }
}

/// A viewer that stops reading holds up only its own task, and then gets the newest of everything.
async fn attend(stream: UnixStream, board: &Board) -> std::io::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let tell = async {
        writer.write_all((serde_json::to_string(&Hello { version: VERSION.into() })? + "\n").as_bytes()).await?;
        let mut newest = board.newest.subscribe();
        let mut seen = 0;
        // An empty line ends the state as it was on arrival.
        let mut end_of_past = "\n";
        while newest.wait_for(|&newest| newest > seen || !end_of_past.is_empty()).await.is_ok() {
            for (number, line) in board.since(seen) {
                writer.write_all(line.as_bytes()).await?;
                seen = number;
            }
            writer.write_all(std::mem::take(&mut end_of_past).as_bytes()).await?;
        }
        std::io::Result::Ok(())
    };
    let listen = async {
        let mut reader = BufReader::new(reader);
        let mut line = String::new();
        while (&mut reader).take(LONGEST_COMMAND).read_line(&mut line).await? > 0 {
            board.obey(protocol::parse(&std::mem::take(&mut line))?);
        }
        Ok(())
    };
    // A viewer's last commands count even if it has gone before they are read.
    let tell = async {
        let _ = tell.await;
        std::future::pending().await
    };
    tokio::select! {
        ended = tell => ended,
        ended = listen => ended,
    }
}
