//! The link between a worker and its viewers: the socket, its two ends, and the starting of a worker's process.

mod child_process;
mod client;
pub(super) mod server;
mod socket;

pub use child_process::{ChildError, detached_command};
pub use client::{Connection, IfAbsent, Incoming};
pub use socket::Socket;
