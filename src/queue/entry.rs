//! A run in the queue, and the rules for what becomes of it when its process ends.

use serde::{Deserialize, Serialize};

use super::{devices::Slot, point::Point};
use crate::{
    runs::{Record, Status, Worker},
    train::StopAt,
};

/// In the background, a run fails when it has been killed this many times in a row without saving a new step.
const MAX_KILLS: usize = 3;

/// A run in the queue. It leaves when it has finished, or has been stopped, dropped or cancelled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub point: Point,
    pub state: EntryState,
    /// How many times in a row it has been killed without saving a new step.
    kills: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryState {
    Waiting,
    /// Its process was started when the run had saved this many steps.
    Started(usize),
    /// It has stopped at the halving with this index, and waits to be compared with the other runs of its grid.
    AtHalving(usize),
    /// It stays in the queue with this error until it is cancelled.
    Failed(String),
}

/// Something that has happened to a point.
pub enum QueueEvent {
    Started(Slot),
    Ended(Status),
    /// It has stopped at this step, to be compared with the others.
    AtHalving(usize),
    Dropped,
    Failed(String),
}

/// How the process of a run has ended.
pub enum Exit {
    Success,
    Error(String),
    /// It was ended by a signal, or it was another scheduler's child.
    Unexplained,
}

/// What the scheduler is doing when a run's process ends, which decides whether the run is tried again.
#[derive(Clone, Copy, PartialEq)]
pub enum SchedulerMode {
    /// It runs a sweep for a user who is watching, so a killed run is reported at once.
    Foreground,
    /// Nobody is watching, so a killed run is resumed.
    Background,
    /// It has been told to stop and has stopped its runs, which stay queued.
    Stopping,
}

impl EntryState {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Started(_) => "training",
            Self::AtHalving(_) => "at halving",
            Self::Failed(_) => "failed",
        }
    }
}

impl std::fmt::Display for QueueEvent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Started(None) => f.write_str("training"),
            Self::Started(Some(gpu)) => write!(f, "training on GPU {gpu}"),
            Self::Ended(status) => f.write_str(status.name()),
            Self::AtHalving(step) => write!(f, "waits at step {step} to be compared with the other runs"),
            Self::Dropped => f.write_str("dropped, as one of the worse half"),
            Self::Failed(error) => f.write_str(error),
        }
    }
}

impl Entry {
    pub(super) fn waiting(point: Point) -> Self {
        Self { point, state: EntryState::Waiting, kills: 0 }
    }

    /// Whether the scheduler has anything left to do for it.
    pub fn is_open(&self) -> bool {
        !matches!(self.state, EntryState::Failed(_))
    }

    /// Whether any process is loading or training its run.
    pub(super) fn has_trainer(&self) -> bool {
        let run = &self.point.run;
        Worker::starting(run).is_some() || Record::read(run).is_ok_and(|record| record.status == Status::Running)
    }

    /// Updates the entry after the end of its process, which began at `from_step`. Returns whether it stays in the
    /// queue, and what has happened.
    pub(super) fn record_exit(&mut self, from_step: usize, exit: Exit, mode: SchedulerMode) -> (bool, QueueEvent) {
        let record = Record::read(&self.point.run).ok();
        let (status, step) = record.as_ref().map_or((Status::Stopped, 0), |record| (record.status, record.step));
        let has_reached = |(_, at): &(usize, StopAt)| record.iter().any(|record| step >= at.step(record.total_steps));
        let reached = self.point.next_halving().filter(has_reached);
        let is_background = mode == SchedulerMode::Background;
        let failure = |error: String| (Some(EntryState::Failed(error.clone())), QueueEvent::Failed(error));
        self.kills = if step > from_step { 1 } else { self.kills + 1 };
        let (state, event) = match (exit, status, reached) {
            (_, Status::Finished, _) => (None, QueueEvent::Ended(status)),
            _ if mode == SchedulerMode::Stopping => {
                self.kills = 0;
                (Some(EntryState::Waiting), QueueEvent::Ended(status))
            }
            (Exit::Error(error), ..) => failure(error),
            (_, Status::Stopped, Some((index, _))) => (Some(EntryState::AtHalving(index)), QueueEvent::AtHalving(step)),
            (Exit::Success, ..) => (None, QueueEvent::Ended(status)),
            (_, Status::Stopped, _) if is_background && step > from_step => (None, QueueEvent::Ended(status)),
            (_, Status::Failed, _) => failure(record.and_then(|record| record.error).unwrap_or_default()),
            _ if is_background && self.kills < MAX_KILLS => {
                (Some(EntryState::Waiting), QueueEvent::Ended(Status::Interrupted))
            }
            _ => failure("it was killed, perhaps because memory ran out".into()),
        };
        let Some(state) = state else { return (false, event) };
        self.state = state;
        (true, event)
    }
}
