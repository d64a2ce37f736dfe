//! The thread that calls MPI, so that the one which trains can stop waiting for it.
//!
//! MPI cannot call a collective off. Nor would it do to poll one: Open MPI blocks even then, while it reports a lost
//! connection to a launcher that is busy killing the job.

use std::{
    sync::{
        LazyLock,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use super::termination;
use crate::error::{Error, Result};

/// How often a caller that waits looks whether it should give up.
const PAUSE: Duration = Duration::from_millis(10);

type Call = Box<dyn FnOnce() + Send>;

static CALLS: LazyLock<Sender<Call>> = LazyLock::new(|| {
    let (sender, calls) = mpsc::channel::<Call>();
    thread::spawn(move || {
        for call in calls {
            call();
        }
    });
    sender
});

/// Runs `work` on MPI's thread and waits for it. If the job is terminated meanwhile, the thread is left behind.
pub fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    termination::cancel_if_begun()?;

    let (sender, receiver) = mpsc::channel();
    // If the thread has panicked, this drops the call with its sender, which shows below.
    let _ = CALLS.send(Box::new(move || {
        let _ = sender.send(work());
    }));

    loop {
        match receiver.recv_timeout(PAUSE) {
            Ok(output) => return Ok(output),
            Err(RecvTimeoutError::Timeout) => termination::cancel_if_begun()?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::failure("a call to MPI has panicked")),
        }
    }
}
