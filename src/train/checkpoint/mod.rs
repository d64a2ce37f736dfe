//! Saves and restores checkpoints. Each is a PEFT adapter folder, plus all that an exact resume needs.
//!
//! Training waits only while the tensors are copied. Another thread writes them, retrying after a failure, and
//! removes older checkpoints only once the new one is completely on disk. Every file is hashed, so a resume can skip a
//! damaged checkpoint, and so that a user's own files are never taken for ours.

mod publish;
mod restore;
mod snapshot;
mod state;
mod writer;

pub use publish::{publish_adapter, rotate};
pub use restore::{damage, restore};
pub use snapshot::Snapshot;
pub use state::{LoopState, RunProgress};
pub use writer::{CheckpointWriter, Save, Written};
