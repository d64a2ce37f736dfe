//! Opens the server's socket, and runs its HTTP thread.

use std::{
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener, ToSocketAddrs},
};

use axum::Router;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{
    connections::{Limits, accept_all},
    guard::Guard,
};
use crate::{
    error::{Error, Result, bail, input_error},
    text::quote,
};

pub const LOOPBACK: &str = "127.0.0.1";
pub const DEFAULT_PORT: u16 = 8000;
pub const API_KEY_VARIABLE: &str = "LORADECK_API_KEY";

/// Where to listen, and the key that clients must send.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub host: String,
    pub port: u16,
    pub api_key: Option<String>,
}

/// A socket that is not served yet.
pub struct Bound {
    pub(super) listener: TcpListener,
    pub(super) address: SocketAddr,
    pub(super) guard: Guard,
}

impl Options {
    pub fn bind(&self) -> Result<Bound> {
        if let Some(key) = &self.api_key
            && !is_valid_key(key)
        {
            bail!("the API key must be one or more ASCII letters, digits or punctuation marks");
        }

        let addresses = self.addresses().map_err(|error| self.cannot_listen(error))?;
        let is_loopback = addresses.iter().all(|address| address.ip().is_loopback());
        if !is_loopback && self.api_key.is_none() {
            bail!("other machines can reach {}, so it needs `--api-key` or {API_KEY_VARIABLE}", quote(&self.host));
        }

        let listener = TcpListener::bind(&addresses[..]).map_err(|error| self.cannot_listen(error))?;
        listener.set_nonblocking(true).map_err(|error| self.cannot_listen(error))?;
        let address = listener.local_addr().map_err(|error| self.cannot_listen(error))?;

        let guard = Guard { is_loopback, api_key: self.api_key.clone() };
        Ok(Bound { listener, address, guard })
    }

    fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let host = self.host.trim_matches(['[', ']']);
        Ok((host, self.port).to_socket_addrs()?.collect())
    }

    fn cannot_listen(&self, cause: io::Error) -> Error {
        let error = input_error!("cannot listen on {} at port {}: {cause}", quote(&self.host), self.port);
        if cause.kind() == ErrorKind::AddrInUse {
            return error.note("Choose another port. With 0, a free one is taken.");
        }
        error
    }
}

fn is_valid_key(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Serves `router` on a new thread, until the returned sender is dropped. That closes every connection.
pub fn spawn(listener: TcpListener, router: Router) -> Result<oneshot::Sender<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;

    // A tokio listener can be made only inside its runtime.
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) }).map_err(Error::failure)?;

    let (stop, stopped) = oneshot::channel();
    runtime.spawn(accept_all(listener, router, Limits::of_this_process()));
    // The server runs while the thread waits here, and is dropped with the runtime when the wait ends.
    std::thread::spawn(move || runtime.block_on(stopped));
    Ok(stop)
}
