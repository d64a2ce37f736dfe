//! The worker process, which trains and computes previews, and the protocol by which viewers talk to it. A viewer is a
//! terminal workbench that is connected to the worker's socket.
//!
//! A worker has three threads, which communicate only through the state in `shared.rs`:
//!
//! - The server thread (`server.rs`) owns the socket and the signals, and never waits for the others' work.
//! - The planner thread (`planner.rs`) validates each new config and tokenizes its data, which needs no weights.
//! - The device thread (`worker.rs`, `device_thread.rs`) owns the tensors. It trains, and computes previews between the
//!   layers of a step, because candle's CUDA device may be used by only one thread.

mod chat;
mod child_process;
mod client;
mod delta_norms;
mod device_thread;
mod generation;
mod gpu_lock;
mod loaded_model;
mod log;
mod planner;
mod preview;
mod preview_context;
pub mod protocol;
mod reporter;
mod results;
mod results_page;
mod server;
mod set_losses;
mod sets;
mod setup;
mod shared;
mod socket;
mod supervisor;
mod tuning;
pub mod views;
mod worker;

pub use child_process::{ChildError, detached_command};
pub use client::{Connection, Incoming};
pub use gpu_lock::GpuLock;
pub use shared::WorkerHandle;
pub use socket::Socket;
pub use worker::Worker;

// A viewer that cannot connect to a run's worker stops the run with this, and does not depend on `train`.
pub use crate::train::folder::request_stop;
