//! What passes between a run and whoever watches it.

use std::time::Duration;

use super::{Insight, Plan, metrics::Row};
use crate::config::{Experiment, Setting};

/// Whoever watches a run. The unit type watches nothing.
pub trait Supervisor {
    /// Called between layers. It may do other work, and says whether the run is to stop.
    fn pause(&mut self) -> bool {
        false
    }

    /// Called between steps.
    fn direct(&mut self) -> Directive {
        Directive::default()
    }

    fn hear(&mut self, _: News) {}
}

impl Supervisor for () {}

#[derive(Default)]
pub struct Directive {
    pub stop: bool,
    /// Live keys, from the next step on.
    pub edits: Vec<Setting>,
    pub wants_insight: bool,
}

#[derive(Clone)]
pub enum News {
    /// A step is done, with its tokens of every kind and the time that it took.
    Step {
        step: usize,
        loss: Option<f64>,
        tokens: usize,
        time: Duration,
        insight: Option<Insight>,
    },
    /// The config in force, at the start and after each edit.
    Config(Box<Experiment>, Plan),
    Evaluating,
    Row(Row),
    Saved,
    Notice(String),
}
