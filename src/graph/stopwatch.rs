//! Measures the time that passes spend in each node of a graph.
//!
//! A GPU works long after the host has asked it to, so there the host's clock would measure the launches and not the work.
//! The card then notes the time itself, at an event between each node and the next.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use candle_core::Device;

use crate::{error::Result, ops::cuda::Event, random::Key};

/// The time spent in each node itself, without its children.
pub type Times = HashMap<Key, Duration>;

/// A stopwatch that the contexts of one or more passes share.
#[derive(Default)]
pub struct Stopwatch(Mutex<State>);

#[derive(Default)]
struct State {
    /// The card that keeps the time, if the host does not.
    card: Option<Device>,
    /// The node that the host is timing, and since when.
    running: Option<(Key, Instant)>,
    /// The card's events that are not in `times` yet, each with the node that begins there.
    events: Vec<(Option<Key>, candle_core::Result<Event>)>,
    times: Times,
}

impl Stopwatch {
    /// One that uses the device's own clock. The default uses the host's, which costs less.
    pub fn on(device: &Device) -> Self {
        let card = if device.is_cuda() { Some(device.clone()) } else { None };
        Self(Mutex::new(State { card, ..State::default() }))
    }

    /// Counts the time from now on for this node, or for none.
    pub fn switch_to(&self, node: Option<Key>) {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(card) = &state.card {
            state.events.push((node, Event::record(card)));
            return;
        }
        let now = Instant::now();
        if let Some((ended, since)) = state.running {
            *state.times.entry(ended).or_default() += now - since;
        }
        state.running = node.map(|node| (node, now));
    }

    /// The times up to the latest switch. On a GPU this waits for the card.
    pub fn times(&self) -> Result<Times> {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut running: Option<(Key, Event)> = None;
        for (node, event) in state.events.drain(..) {
            let event = event?;
            if let Some((ended, since)) = running {
                *state.times.entry(ended).or_default() += since.until(&event)?;
            }
            running = node.map(|node| (node, event));
        }
        Ok(state.times.clone())
    }
}
