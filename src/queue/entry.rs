//! A run in the queue, and the rules for what becomes of it when its process ends.

use serde::{Deserialize, Serialize};

use super::{devices::Slot, point::Point};
use crate::{
    error::Error,
    runs::{Record, Status},
};

/// In the background, a run fails when it has been killed this many times in a row without saving a new step.
const MAX_KILLS: usize = 3;

/// A run in the queue. It leaves when it has finished, or has been stopped, dropped or cancelled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub point: Point,
    pub state: EntryState,
    /// How many of its processes have been killed in a row. One that has saved a new step begins a new count.
    kills: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryState {
    Waiting,
    /// Its process was started when the run had saved this many steps.
    Started(usize),
    /// It has stopped at the halving with this index, and waits to be compared with the other runs of its grid.
    /// A halving is a step at which all the runs of a grid stop, and only the better half goes on.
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
    /// It cannot go on for as long as a write fails with this error.
    WaitsForDisk(String),
    Failed(String),
}

/// How the process of a run has ended.
pub enum Exit {
    /// It has finished, or has stopped because it was asked to.
    Clean,
    Error(Error),
    /// It was killed, or it was another scheduler's child.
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
            Self::WaitsForDisk(error) => write!(f, "{error}. This is tried again until it works."),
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
        // Any end but a kill breaks the series of kills.
        let earlier_kills = std::mem::take(&mut self.kills);

        if status == Status::Finished {
            return RecordedExit::leaving(status);
        }
        if mode == SchedulerMode::Stopping {
            return self.stay(EntryState::Waiting, QueueEvent::Ended(status));
        }
        if let Exit::Error(error) = exit {
            return self.record_error(&error);
        }
        if status == Status::Stopped
            && let Some(record) = &record
            && let Some(halving) = self.point.next_halving()
            && step >= halving.at.step(record.total_steps)
        {
            return self.stay(EntryState::AtHalving(halving.index), QueueEvent::AtHalving(step));
        }
        if matches!(exit, Exit::Clean) {
            // It has ended cleanly before its last step and any halving, so somebody has asked it to stop.
            return RecordedExit::leaving(status);
        }

        // The process has not said why it ended, so only the run's record can. Without a new step, `Stopped` proves
        // nothing: it may be left from an earlier process, or stand for a record that cannot be read.
        if status == Status::Stopped && has_saved_new_step {
            // This process has itself saved and stopped, so somebody has stopped it on purpose.
            return RecordedExit::leaving(status);
        }
        if status == Status::Failed {
            let error = record.and_then(|record| record.error).unwrap_or_default();
            return self.fail(error);
        }

        self.kills = if has_saved_new_step { 1 } else { earlier_kills + 1 };
        if mode == SchedulerMode::Background && self.kills < MAX_KILLS {
            return self.stay(EntryState::Waiting, QueueEvent::Ended(Status::Interrupted));
        }
        self.fail("it was killed, perhaps because memory ran out".into())
    }

    /// Updates the entry after its process has reported an error, or could not be started. A full disk is no fault of
    /// this run, and would fail all the others in turn.
    pub(super) fn record_error(&mut self, error: &Error) -> RecordedExit {
        if error.is_disk_full() {
            return self.stay(EntryState::Waiting, QueueEvent::WaitsForDisk(error.headline()));
        }
        self.fail(error.headline())
    }

    fn stay(&mut self, state: EntryState, event: QueueEvent) -> RecordedExit {
        self.state = state;
        RecordedExit { stays_queued: true, event }
    }

    fn fail(&mut self, error: String) -> RecordedExit {
        self.stay(EntryState::Failed(error.clone()), QueueEvent::Failed(error))
    }
}

#[cfg(test)]
mod tests {
    use std::{io, path::Path};

    use super::*;
    use crate::{
        error::FileResult,
        files::write_json,
        queue::{StopAt, halving::Halving},
        runs::RECORD,
        testing::{case, experiment},
    };

    /// The entry of a run in `folder` that has been stopped at step 2, which is where its grid halves.
    fn entry_at_halving(folder: &Path) -> Entry {
        let stored = Record::stored(case("../../format-1/runs/first").as_ref()).unwrap();
        let record = Record { format: 2, status: Status::Stopped, step: 2, total_steps: 9, ..stored };
        write_json(&folder.join(RECORD), &record).unwrap();

        let mut point = Point::new("run".into(), &experiment("llama", &[]), folder.into());
        point.halving = Some(Halving { at: vec![StopAt::Step(2)], file: folder.join("decisions.json") });
        Entry::waiting(point)
    }

    #[test]
    fn a_run_fails_at_its_third_kill_after_a_halving() {
        let folder = tempfile::tempdir().unwrap();
        let mut entry = entry_at_halving(folder.path());
        entry.record_exit(0, Exit::Clean, SchedulerMode::Background);
        assert_eq!(entry.state, EntryState::AtHalving(0));

        entry.point.halving = None;
        for expected in ["waiting", "waiting", "failed"] {
            entry.record_exit(2, Exit::Unexplained, SchedulerMode::Background);
            assert_eq!(entry.state.name(), expected);
        }
    }

    #[test]
    fn a_full_disk_makes_a_run_wait_and_any_other_error_fails_it() {
        let folder = tempfile::tempdir().unwrap();
        for (kind, expected) in [
            (io::ErrorKind::StorageFull, "waiting"),
            (io::ErrorKind::QuotaExceeded, "waiting"),
            (io::ErrorKind::PermissionDenied, "failed"),
        ] {
            let error = Err::<(), _>(kind).writing(folder.path()).unwrap_err();
            let from_child = serde_json::from_value(serde_json::json!(error)).unwrap();

            let mut entry = entry_at_halving(folder.path());
            entry.record_exit(2, Exit::Error(from_child), SchedulerMode::Foreground);
            assert_eq!(entry.state.name(), expected);
        }
    }
}
