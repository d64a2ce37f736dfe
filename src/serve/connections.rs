//! Accepts connections, and closes those whose clients only take up room: by sending no request, or by reading no
//! response.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use axum::{Extension, Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustix::process::{Resource, getrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::{Sleep, sleep},
};

const MAX_CONNECTIONS: u64 = 1024;
/// How often a new connection looks for room while all the others are being answered.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub struct Limits {
    /// How long a client may take to send a request's headers, from when it connects or has its last response.
    head_timeout: Duration,
    /// How long a response may wait for its client to read on.
    write_timeout: Duration,
    /// Beyond this many, each new connection replaces one that has no request being answered, or waits until there is one.
    connections: usize,
}

impl Limits {
    pub fn of_this_process() -> Self {
        // Half of the file descriptors are left to the rest of the process, which may be writing a run's checkpoints.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            head_timeout: Duration::from_secs(10),
            write_timeout: Duration::from_secs(30),
            connections: MAX_CONNECTIONS.min(descriptors / 2) as usize,
        }
    }
}

/// Whether a connection has a request that is being answered. Each request carries that of its connection.
#[derive(Clone, Default)]
pub struct Activity(Arc<AtomicBool>);

/// While this lives, a connection is not closed to make room for another.
pub struct Answering(Activity);

impl Activity {
    pub fn begin_answer(self) -> Answering {
        self.0.store(true, Relaxed);
        Answering(self)
    }

    fn is_idle(&self) -> bool {
        !self.0.load(Relaxed)
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        let Self(Activity(is_answering)) = self;
        is_answering.store(false, Relaxed);
    }
}

struct Connection {
    task: JoinHandle<()>,
    activity: Activity,
}

/// Serves `router` on each connection that arrives. It never returns.
pub async fn accept_all(mut listener: TcpListener, router: Router, limits: Limits) {
    let mut open: Vec<Connection> = Vec::new();
    loop {
        // axum's `accept` tries again after an error.
        let (stream, _) = Listener::accept(&mut listener).await;

        while !make_room(&mut open, limits.connections) {
            sleep(ROOM_POLL_INTERVAL).await;
        }

        let activity = Activity::default();
        let router = router.clone().layer(Extension(activity.clone()));
        open.push(Connection { task: tokio::spawn(serve(stream, router, limits)), activity });
        // In a burst of connections, each gets to read its request before it could be taken for an idle one.
        tokio::task::yield_now().await;
    }
}

/// Whether another connection fits in the `limit`, if need be by closing the oldest of those that are idle.
fn make_room(open: &mut Vec<Connection>, limit: usize) -> bool {
    open.retain(|connection| !connection.task.is_finished());
    if open.len() < limit {
        return true;
    }

    let Some(oldest_idle) = open.iter().position(|connection| connection.activity.is_idle()) else {
        return false;
    };
    open.remove(oldest_idle).task.abort();
    true
}

async fn serve(stream: TcpStream, router: Router, limits: Limits) {
    // Each token is sent at once.
    let _ = stream.set_nodelay(true);
    let stream = ImpatientStream { stream, timeout: limits.write_timeout, deadline: None };

    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits.head_timeout);
    // An error has ended this connection only, and there is nobody left to tell of it.
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await;
}

/// A socket on which a write fails once it has been blocked for `timeout`.
struct ImpatientStream {
    stream: TcpStream,
    timeout: Duration,
    /// It is set while a write is blocked.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for ImpatientStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for ImpatientStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        if written.is_ready() {
            self.deadline = None;
            return written;
        }

        let timeout = self.timeout;
        let deadline = self.deadline.get_or_insert_with(|| Box::pin(sleep(timeout)));
        deadline.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, net::SocketAddr};

    use axum::{body::Body, routing::get};
    use futures_util::stream;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        sync::mpsc::{UnboundedReceiver, unbounded_channel},
    };

    use super::*;

    const SOON: Duration = Duration::from_millis(20);
    const NEVER: Duration = Duration::from_secs(3600);
    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\n\r\n";

    /// Starts a server whose responses never end. For each, the receiver gets a channel that closes when it is dropped.
    async fn start(limits: Limits) -> (SocketAddr, UnboundedReceiver<UnboundedReceiver<()>>) {
        let (begun, responses) = unbounded_channel();
        let endless = move |Extension(activity): Extension<Activity>| async move {
            let (alive, dropped) = unbounded_channel();
            begun.send(dropped).unwrap();
            let held = (alive, activity.begin_answer());
            Body::from_stream(stream::unfold(held, |held| async {
                Some((Ok::<_, Infallible>(vec![0; 1 << 16]), held))
            }))
        };

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept_all(listener, Router::new().route("/", get(endless)), limits));
        (address, responses)
    }

    async fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
        let mut client = TcpStream::connect(address).await.unwrap();
        client.write_all(bytes).await.unwrap();
        client
    }

    #[tokio::test]
    async fn a_client_that_sends_no_whole_request_or_reads_no_response_is_dropped() {
        let (address, _) = start(Limits { head_timeout: SOON, write_timeout: NEVER, connections: 9 }).await;
        for sent in [&b""[..], b"GET / HT"] {
            assert_eq!(send(address, sent).await.read(&mut [0]).await.unwrap(), 0);
        }

        let (address, mut responses) = start(Limits { head_timeout: NEVER, write_timeout: SOON, connections: 9 }).await;
        let _client = send(address, REQUEST).await;
        assert_eq!(responses.recv().await.unwrap().recv().await, None);
    }

    #[tokio::test]
    async fn a_new_connection_replaces_a_silent_one_and_not_one_that_is_being_answered() {
        let (address, mut responses) =
            start(Limits { head_timeout: NEVER, write_timeout: NEVER, connections: 2 }).await;
        let _answered = send(address, REQUEST).await;
        let response = responses.recv().await.unwrap();
        let mut silent = send(address, b"").await;

        let _new = send(address, REQUEST).await;
        assert_eq!(silent.read(&mut [0]).await.unwrap(), 0);
        assert!(responses.recv().await.is_some());
        assert!(!response.is_closed());
    }

    #[tokio::test]
    async fn a_new_connection_waits_while_all_the_others_are_being_answered() {
        let (address, mut responses) = start(Limits { head_timeout: NEVER, write_timeout: SOON, connections: 1 }).await;
        let _first = send(address, REQUEST).await;
        let response = responses.recv().await.unwrap();

        // The first client reads nothing, and so is dropped soon.
        let _second = send(address, REQUEST).await;
        assert!(responses.recv().await.is_some());
        assert!(response.is_closed());
    }
}
