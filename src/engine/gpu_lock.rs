//! Marks a GPU as training, so that a queue starts no second run on it.
//!
//! The mark is a shared lock on a file that is named for the card, so it ends with its process. It is only advice to
//! the queue: a run that is started by hand may still use that card.

use std::fs::{File, TryLockError};

use super::link::Socket;
use crate::{model::gpu, ops::cuda};

/// The mark lasts until this is dropped.
pub struct GpuLock {
    _file: File,
}

fn lock_file(ordinal: usize) -> Option<File> {
    let cards = cuda::cards().ok()?;
    let card = cards.iter().find(|card| card.ordinal == ordinal)?;
    let path = Socket::folder().ok()?.join(gpu::uuid(card));
    File::options().create(true).append(true).read(true).open(path).ok()
}

impl GpuLock {
    /// Marks the visible GPU that has this ordinal, if that is possible.
    pub fn take(ordinal: usize) -> Option<Self> {
        let file = lock_file(ordinal)?;
        file.lock_shared().ok()?;
        Some(Self { _file: file })
    }

    /// Whether any of this user's processes has marked the GPU.
    pub fn is_taken(ordinal: usize) -> bool {
        let Some(file) = lock_file(ordinal) else {
            return false;
        };
        matches!(file.try_lock(), Err(TryLockError::WouldBlock))
    }
}
