//! Limits how many replies are running or waiting, in such a way that a flood of them shuts nobody out.
//!
//! Clients cannot be told apart, since over SSH all have the loopback address. So it is requests that are compared. Once
//! the regular places are taken, a new request gets a spare one, from which the longest gives way. It is computed there
//! like any other, but nothing is sent until it has ended or has a regular place. Until then it can still be refused.
//!
//! A request for several replies needs a regular place for each. A spare place has room for a few.

use std::{
    cmp::Reverse,
    sync::{Arc, Mutex, PoisonError},
};

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::api_error::ApiError;
use crate::error::Error;

const REGULAR_PLACES: usize = 256;
const SPARE_PLACES: usize = 16;
const REPLIES_IN_SPARE_PLACE: usize = 8;

pub struct Places {
    regular: Arc<Semaphore>,
    /// Oldest first.
    spare: Mutex<Vec<SpareRequest>>,
}

/// A request that has a spare place.
struct SpareRequest {
    tokens: usize,
    /// Nothing is sent on it. Dropping it displaces the request, and it is closed once the request has left the place.
    hold: oneshot::Sender<()>,
}

/// A request's place, which is free again when this is dropped.
pub enum Place {
    Regular { _permit: OwnedSemaphorePermit },
    Spare { regular: Arc<Semaphore>, replies: u32, displaced: oneshot::Receiver<()> },
}

impl Default for Places {
    fn default() -> Self {
        Self { regular: Arc::new(Semaphore::new(REGULAR_PLACES)), spare: Mutex::default() }
    }
}

impl Places {
    /// A place for a request for this many `replies`, which have at most this many `tokens` with their prompts.
    pub fn take(&self, replies: usize, tokens: usize) -> Result<Place, ApiError> {
        if let Ok(permit) = self.regular.clone().try_acquire_many_owned(replies as u32) {
            return Ok(Place::Regular { _permit: permit });
        }
        if replies > REPLIES_IN_SPARE_PLACE {
            return Err(queue_full());
        }

        let mut spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner);
        spare.retain(|request| !request.hold.is_closed());
        if spare.len() >= SPARE_PLACES
            && let Some(longest) = (0..spare.len()).min_by_key(|&index| Reverse(spare[index].tokens))
        {
            spare.remove(longest);
        }

        let (hold, displaced) = oneshot::channel();
        spare.push(SpareRequest { tokens, hold });
        Ok(Place::Spare { regular: self.regular.clone(), replies: replies as u32, displaced })
    }
}

impl Place {
    /// Waits until this is a regular place. It fails if the request is displaced first.
    pub async fn become_regular(&mut self) -> Result<(), ApiError> {
        let Self::Spare { regular, replies, displaced } = self else {
            return Ok(());
        };

        let permit = tokio::select! {
            permit = regular.clone().acquire_many_owned(*replies) => permit.map_err(Error::failure)?,
            _ = displaced => return Err(queue_full()),
        };
        *self = Self::Regular { _permit: permit };
        Ok(())
    }
}

fn queue_full() -> ApiError {
    let message = format!("at most {REGULAR_PLACES} replies may be running or waiting; try again later");
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// Whether a request has got a regular place or has been refused, or `None` while it is on a spare one.
    fn is_accepted(place: &mut Place) -> Option<bool> {
        place.become_regular().now_or_never().map(|outcome| outcome.is_ok())
    }

    #[test]
    fn each_reply_of_a_request_takes_a_regular_place() {
        let places = Places::default();
        let most = places.take(REGULAR_PLACES - 2, 500).unwrap();
        assert!(places.take(REPLIES_IN_SPARE_PLACE + 1, 20).is_err());

        let mut few = places.take(3, 20).unwrap();
        assert_eq!(is_accepted(&mut few), None);
        drop(most);
        assert_eq!(is_accepted(&mut few), Some(true));
        assert_eq!(places.regular.available_permits(), REGULAR_PLACES - 3);
    }

    #[test]
    fn a_short_request_outlasts_any_flood_and_then_gets_a_regular_place() {
        let places = Places::default();
        let mut regular: Vec<_> = (0..REGULAR_PLACES).map(|_| places.take(1, 500).unwrap()).collect();
        let mut short = places.take(1, 20).unwrap();
        let mut flood: Vec<_> = (0..100).map(|_| places.take(1, 500).unwrap()).collect();

        assert!(regular.iter_mut().all(|place| is_accepted(place) == Some(true)));
        assert_eq!(is_accepted(&mut short), None);
        let (refused, newest) = flood.split_at_mut(100 - (SPARE_PLACES - 1));
        assert!(refused.iter_mut().all(|place| is_accepted(place) == Some(false)));

        // The spare place that the short request leaves is taken without displacing another.
        regular.pop();
        assert_eq!(is_accepted(&mut short), Some(true));
        let _next = places.take(1, 500).unwrap();
        assert!(newest.iter_mut().all(|place| is_accepted(place).is_none()));
    }
}
