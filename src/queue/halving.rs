//! Successive halving: a grid's runs all stop at set steps, and only the better half goes on from each.
//!
//! A stopped run resumes exactly, and keeps its whole schedule, so a run that goes on is the same as one trained alone.
//! The decisions are kept in the sweep's folder, so running the sweep again repeats none of them.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    files::{file_name, read_json, write_json},
    runs::{Decisions, Ranking, Record},
    train::StopAt,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halving {
    /// Where the runs stop, in order.
    pub at: Vec<StopAt>,
    /// The file of the decisions, which is beside the runs.
    pub file: PathBuf,
}

/// One of the stops of a [`Halving`].
pub struct HalvingStop {
    /// Its place among the stops.
    pub index: usize,
    pub at: StopAt,
}

/// A run that is compared with the others at a halving.
struct Candidate {
    /// The name of its folder.
    name: String,
    record: Record,
}

impl Candidate {
    fn read(run: &Path) -> Option<Self> {
        let record = Record::read(run).ok()?;
        Some(Self { name: file_name(run), record })
    }
}

impl Halving {
    /// Notes which runs are in the grid, so that those which have left the queue are still known.
    pub fn begin(&self, runs: Vec<String>) -> Result<()> {
        if self.file.exists() {
            return Ok(());
        }
        write_json(&self.file, &Decisions { runs, dropped: Vec::new() })
    }

    /// What the file holds, which has one list of `dropped` runs for each stop that has been decided. A file that
    /// cannot be read has none.
    fn decisions(&self) -> Decisions {
        read_json(&self.file).unwrap_or_default()
    }

    /// The folder names of the runs that have been dropped so far. Each call reads the file.
    pub fn dropped_runs(&self) -> HashSet<String> {
        self.decisions().dropped.into_iter().flatten().collect()
    }

    /// The first stop that has not been decided.
    pub fn next_stop(&self) -> Option<HalvingStop> {
        let index = self.decisions().dropped.len();
        let at = *self.at.get(index)?;
        Some(HalvingStop { index, at })
    }

    /// Drops the worse half of the `stopped` runs, which have reached the halving with this index, unless that has been
    /// done. Runs that early stopping has finished are ranked with them. With an odd number, the middle one goes on.
    pub fn decide(&self, index: usize, stopped: &[&Path]) -> Result<()> {
        let mut decisions = self.decisions();
        if decisions.dropped.len() > index {
            return Ok(());
        }

        let mut ranked: Vec<_> = stopped.iter().filter_map(|run| Candidate::read(run)).collect();
        ranked.extend(self.stopped_early(&decisions));

        // The grid was found to have a ranking, but its data on the hub may have changed since. Then all go on.
        let mut worse = Vec::new();
        if let Ok(ranking) = Ranking::of_runs(ranked.iter().map(|candidate| &candidate.record)) {
            ranked.sort_by(|a, b| ranking.compare(&a.record, &b.record).then(a.name.cmp(&b.name)));
            worse = ranked.split_off(ranked.len().div_ceil(2));
        }
        decisions.dropped.push(worse.into_iter().map(|candidate| candidate.name).collect());
        // A single run has nothing to be compared with, so it skips the later halvings.
        if ranked.len() <= 1 {
            decisions.dropped.resize(self.at.len(), Vec::new());
        }
        write_json(&self.file, &decisions)
    }

    /// The runs that early stopping has finished, and that no halving has dropped.
    fn stopped_early(&self, decisions: &Decisions) -> Vec<Candidate> {
        let dropped: HashSet<_> = decisions.dropped.iter().flatten().collect();

        let mut candidates = Vec::new();
        for name in &decisions.runs {
            if !dropped.contains(name)
                && let Some(candidate) = Candidate::read(&self.file.with_file_name(name))
                && candidate.record.stopped_early
            {
                candidates.push(candidate);
            }
        }
        candidates
    }
}
