//! Creates run folders, controls who may write to one, and writes all in it but the checkpoints. A run has a single
//! writer, and is never trained over.
//!
//! `create` makes a folder and `lock` guards it. A new run stores its `inputs`, its `rows` and its `record`, which
//! has its `input_digests`. As it trains, the `journal` writes its metrics, its `tensorboard` events and its live
//! edits, and `run_log` its log. The `model_card` goes with its adapter.
//!
//! The folder's layout and everything that only reads it are in [`crate::runs`].

mod append_file;
mod create;
mod input_digests;
mod inputs;
mod journal;
mod lock;
pub(super) mod model_card;
mod record;
mod rows;
mod run_log;
mod tensorboard;

pub use create::{claim, claim_beside, ensure_unused, reserve};
pub use input_digests::input_digests;
pub(super) use inputs::write_inputs;
pub(super) use journal::{Journal, JournalPosition, LiveEdit};
pub use lock::{RunLock, ensure_no_writer, remove_if_never_begun, request_stop, stop_is_requested};
pub(super) use record::{new_record, write_record};
pub(super) use rows::write_rows;
pub use run_log::RunLog;
