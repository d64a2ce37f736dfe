//! Lets rank 0 go on without the other ranks once it has got SIGTERM, so that it can save the run.
//!
//! That signal is all that rank 0 hears when another rank has been killed or has aborted. `mpirun` sends SIGKILL a
//! second later, so there is no time to find out whether the others still answer. From then on, every collective is
//! cancelled, even one that is under way. That leaves the weights of the last finished step, since no collective comes
//! between the start of an update and its end.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use crate::error::{Error, Result};

static HAS_BEGUN: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Starts to listen for SIGTERM. It is for rank 0 of several, once that has a run to save.
pub fn watch() -> Result<()> {
    signal_hook::flag::register(libc::SIGTERM, Arc::clone(&HAS_BEGUN)).map_err(Error::failure)?;
    Ok(())
}

/// Whether this rank has given up on the others.
pub fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

/// Cancels the caller's work if this rank has given up on the others.
pub fn cancel_if_begun() -> Result<()> {
    if has_begun() { Err(Error::cancelled()) } else { Ok(()) }
}
