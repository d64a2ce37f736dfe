//! A run in the queue, and the rules for what becomes of it when its process ends.

use serde::{Deserialize, Serialize};

use super::{devices::Slot, point::Point};
use crate::runs::{Record, Status};

/// In the background, a run fails when it has been killed this many times in a row without saving a new step.
const MAX_KILLS: usize = 3;

/// A run in the queue. It leaves when it has finished, or has been stopped, dropped or cancelled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub point: Point,
    pub state: EntryState,
    /// How many of its processes have ended since it last saved a new step, counting the one that saved it.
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

/// What the end of its process means for an entry.
pub struct RecordedExit {
    pub stays_queued: bool,
    pub event: QueueEvent,
}

impl RecordedExit {
    fn leaving(status: Status) -> Self {
        Self { stays_queued: false, event: QueueEvent::Ended(status) }
    }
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

    /// Why the run has failed, if it has.
    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Failed(error) => Some(error),
            _ => None,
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

    /// Updates the entry after the end of its process, which began at `from_step`.
    pub(super) fn record_exit(&mut self, from_step: usize, exit: Exit, mode: SchedulerMode) -> RecordedExit {
        let record = Record::read(&self.point.run).ok();
        let status = record.as_ref().map_or(Status::Stopped, |record| record.status);
        let step = record.as_ref().map_or(0, |record| record.step);
        let has_saved_new_step = step > from_step;
        // Every exit is counted as a kill here, and one that follows a save is the first of a new series. The count is
        // looked at only if this exit turns out to be a kill.
        self.kills = if has_saved_new_step { 1 } else { self.kills + 1 };

        if status == Status::Finished {
            return RecordedExit::leaving(status);
        }
        if mode == SchedulerMode::Stopping {
            self.kills = 0;
            return self.stay(EntryState::Waiting, QueueEvent::Ended(status));
        }
        if let Exit::Error(error) = exit {
            return self.fail(error);
        }
        if status == Status::Stopped
            && let Some(record) = &record
            && let Some(halving) = self.point.next_halving()
            && step >= halving.at.step(record.total_steps)
        {
            return self.stay(EntryState::AtHalving(halving.index), QueueEvent::AtHalving(step));
        }
        if matches!(exit, Exit::Success) {
            // It has ended cleanly before its last step and any halving, so somebody has asked it to stop.
            return RecordedExit::leaving(status);
        }

        // The process has not said why it ended, so only the run's record can. Without a new step, `Stopped` proves
        // nothing: it may be left from an earlier process, or stand for a record that cannot be read.
        let is_background = mode == SchedulerMode::Background;
        if status == Status::Stopped && is_background && has_saved_new_step {
            // This process has itself saved and stopped, so somebody has stopped it on purpose.
            return RecordedExit::leaving(status);
        }
        if status == Status::Failed {
            let error = record.and_then(|record| record.error).unwrap_or_default();
            return self.fail(error);
        }
        if is_background && self.kills < MAX_KILLS {
            return self.stay(EntryState::Waiting, QueueEvent::Ended(Status::Interrupted));
        }
        self.fail("it was killed, perhaps because memory ran out".into())
    }

    fn stay(&mut self, state: EntryState, event: QueueEvent) -> RecordedExit {
        self.state = state;
        RecordedExit { stays_queued: true, event }
    }

    fn fail(&mut self, error: String) -> RecordedExit {
        self.stay(EntryState::Failed(error.clone()), QueueEvent::Failed(error))
    }
}
