//! The worker process, which trains and computes what viewers show, and the protocol by which they talk to it. A viewer
//! is a terminal workbench that is connected to the worker's socket.
//!
//! A worker has three threads, which communicate only through the state in `shared.rs`:
//!
//! - The server thread (`link/`) owns the socket and the signals, and never waits for the others' work.
//! - The planner thread (`planner.rs`) validates each new config and tokenizes its data, which needs no weights.
//! - The device thread (`worker.rs`, `device_thread.rs`) owns the tensors, because candle's CUDA device may be used by
//!   only one thread. It trains, and between the layers of a step its `scheduler` runs the `jobs`.

mod accepted;
mod device_thread;
mod gpu_lock;
mod jobs;
mod link;
mod loaded_model;
mod log;
mod planner;
pub mod protocol;
mod reporter;
mod results_page;
mod scheduler;
mod served_mixes;
mod shared;
mod supervisor;
#[cfg(test)]
mod tests;
mod worker;

pub use gpu_lock::GpuLock;
pub use link::{ChildError, Connection, IfAbsent, Incoming, Socket, detached_command};
pub use protocol::views;
pub use shared::WorkerHandle;
pub use worker::Worker;

// A viewer that cannot connect to a run's worker stops the run with this, and does not depend on `train`.
pub use crate::train::folder::request_stop;
