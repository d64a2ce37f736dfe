//! The worker, and what its viewers say to it.
//!
//! A worker is a process with three threads. The *server* owns the socket and the signals, and never waits for the
//! others. The *scout* turns configs into plans, which needs no weights. The *bench* owns the device: it trains, and
//! serves previews between the layers of a step, since candle's CUDA device is for one thread. They meet on a *board*.

mod bench;
mod board;
mod client;
mod preview;
pub mod protocol;
mod scout;
mod server;
mod socket;
mod stage;
mod supervise;
pub mod views;

pub use bench::Worker;
pub use board::Remote;
pub use client::{Connection, Incoming, spawn_detached};
pub use socket::Socket;
