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
    /// The node that the host is timing.
    running: Option<Running<Instant>>,
    /// The switches that the card has noted, and that are not in `times` yet.
    switches: Vec<Switch>,
    times: Times,
}

/// A node that is being timed, and the moment at which it began.
struct Running<Moment> {
    node: Key,
    since: Moment,
}

/// An event on the card, and the node that begins there.
struct Switch {
    node: Option<Key>,
    event: candle_core::Result<Event>,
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
            state.switches.push(Switch { node, event: Event::record(card) });
            return;
        }

        let now = Instant::now();
        if let Some(ended) = &state.running {
            *state.times.entry(ended.node).or_default() += now - ended.since;
        }
        state.running = node.map(|node| Running { node, since: now });
    }

    /// The times up to the latest switch. On a GPU this waits for the card.
    pub fn times(&self) -> Result<Times> {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);

        let mut running: Option<Running<Event>> = None;
        for switch in state.switches.drain(..) {
            let event = switch.event?;
            if let Some(ended) = running {
                *state.times.entry(ended.node).or_default() += ended.since.until(&event)?;
            }
            running = switch.node.map(|node| Running { node, since: event });
        }
        Ok(state.times.clone())
    }
}
