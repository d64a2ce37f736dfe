//! Reads and parses the bodies of requests, and compiles their constraints, so that a large, slow or abandoned one holds
//! up no ordinary one.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::api_error::ApiError;
use crate::error::Error;

const MAX_BODY_BYTES: usize = 4 << 20;
/// A body of up to this size, as most are, is parsed in a moment.
const SMALL_BODY_BYTES: usize = 4 << 10;
/// A body of up to this size takes little memory, so the limit on connections is enough of a limit on those.
const MEDIUM_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// The most large bodies that may be arriving or waiting to be parsed.
const MAX_LARGE_BODIES: usize = 256;
/// Even a small constraint can be slow to compile, so others of its size must be able to pass it.
const COMPILERS_PER_LANE: usize = 2;

type Result<T> = std::result::Result<T, ApiError>;

/// What requests compete for on their way in.
pub struct Intake {
    large_bodies: Arc<Semaphore>,
    parsers: Lanes,
    /// They are apart from the parsers, so that a request with no constraint never waits for one that has.
    pub compilers: Lanes,
}

/// Threads for work that would hold up the replies that the HTTP thread streams. Work waits only for that of its own size.
pub struct Lanes {
    small: Arc<Semaphore>,
    medium: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

/// A whole body.
#[derive(Default)]
pub struct Received {
    bytes: Vec<u8>,
    /// `None` unless the body is large.
    place_among_large: Option<OwnedSemaphorePermit>,
}

impl Default for Intake {
    fn default() -> Self {
        Self {
            large_bodies: Arc::new(Semaphore::new(MAX_LARGE_BODIES)),
            parsers: Lanes::new(1),
            compilers: Lanes::new(COMPILERS_PER_LANE),
        }
    }
}

impl Intake {
    pub async fn receive(&self, body: Body) -> Result<Received> {
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(body_too_large());
        }

        let Ok(received) = tokio::time::timeout(BODY_TIMEOUT, self.read_to_end(body)).await else {
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body did not arrive in time"));
        };
        received
    }

    async fn read_to_end(&self, body: Body) -> Result<Received> {
        let mut received = Received::default();
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let Ok(chunk) = chunk else {
                return Err(ApiError::bad_request("invalid_body", "the body is cut off, or is not valid HTTP"));
            };

            let size = received.bytes.len() + chunk.len();
            if size > MAX_BODY_BYTES {
                return Err(body_too_large());
            }
            if size > MEDIUM_BODY_BYTES && received.place_among_large.is_none() {
                received.place_among_large = Some(self.take_place_among_large()?);
            }
            received.bytes.extend_from_slice(&chunk);
        }
        Ok(received)
    }

    fn take_place_among_large(&self) -> Result<OwnedSemaphorePermit> {
        let Ok(place) = self.large_bodies.clone().try_acquire_owned() else {
            let message = format!("{MAX_LARGE_BODIES} large requests are being read; try again later");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        };
        Ok(place)
    }

    /// Calls `parse` on another thread. The body keeps its place among the large ones until then.
    pub async fn parse<T: Send + 'static>(
        &self,
        body: Received,
        parse: impl FnOnce(&[u8]) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Received { bytes, place_among_large: _place } = body;
        self.parsers.run(bytes.len(), move || parse(&bytes)).await
    }
}

impl Lanes {
    fn new(threads_per_lane: usize) -> Self {
        let lane = || Arc::new(Semaphore::new(threads_per_lane));
        Self { small: lane(), medium: lane(), large: lane() }
    }

    /// Does the `work` for an input of this many `bytes` on another thread.
    ///
    /// It waits for its turn here, and not in that thread's queue. So it is never begun if its client leaves.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lane = match bytes {
            size if size <= SMALL_BODY_BYTES => &self.small,
            size if size <= MEDIUM_BODY_BYTES => &self.medium,
            _ => &self.large,
        };
        let turn = lane.clone().acquire_owned().await.map_err(Error::failure)?;

        let working = tokio::task::spawn_blocking(move || {
            let outcome = work();
            drop(turn);
            outcome
        });
        // This error is that of a panic.
        working.await.map_err(Error::failure)?
    }
}

fn body_too_large() -> ApiError {
    let message = format!("the body is larger than the limit of {} MiB", MAX_BODY_BYTES >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    async fn body_of(intake: &Intake, size: usize) -> Received {
        intake.receive(vec![0; size].into()).await.ok().unwrap()
    }

    #[tokio::test]
    async fn a_small_body_passes_the_larger_ones_and_an_abandoned_one_is_never_parsed() {
        check_small_body_behind(SMALL_BODY_BYTES + 1).await;
        check_small_body_behind(MEDIUM_BODY_BYTES + 1).await;
    }

    #[tokio::test]
    async fn a_slow_constraint_holds_up_neither_a_body_nor_another_constraint() {
        let intake = Intake::default();
        let (_release, released) = mpsc::channel::<()>();
        assert!(intake.compilers.run(5, move || Ok(released.recv().is_ok())).now_or_never().is_none());

        assert!(intake.parse(body_of(&intake, 5).await, |_| Ok(())).await.is_ok());
        assert!(intake.compilers.run(5, || Ok(())).await.is_ok());
    }

    async fn check_small_body_behind(large: usize) {
        let intake = Intake::default();
        let (release, released) = mpsc::channel::<()>();
        let (note, parsed) = mpsc::channel();
        let noting = || {
            let note = note.clone();
            move |bytes: &[u8]| Ok(note.send(bytes.len()).is_ok())
        };

        // Each of these two is polled once and then dropped, as it is when its client leaves.
        let slow = intake.parse(body_of(&intake, large).await, move |_| Ok(released.recv().is_ok()));
        assert!(slow.now_or_never().is_none());
        assert!(intake.parse(body_of(&intake, large + 1).await, noting()).now_or_never().is_none());

        assert!(intake.parse(body_of(&intake, 5).await, noting()).await.is_ok());
        drop(release);
        assert!(intake.parse(body_of(&intake, large + 2).await, noting()).await.is_ok());
        assert_eq!(parsed.try_iter().collect::<Vec<_>>(), [5, large + 2]);
    }
}
