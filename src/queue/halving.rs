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
    runs::Record,
    train::StopAt,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halving {
    /// Where the runs stop, in order.
    pub at: Vec<StopAt>,
    /// The file of the decisions, which is beside the runs.
    pub file: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
struct Decisions {
    /// The names of the grid's runs.
    runs: Vec<String>,
    /// For each halving that has been decided, the names of the runs dropped there.
    dropped: Vec<Vec<String>>,
}

impl Halving {
    /// Notes which runs are in the grid, so that those which have left the queue are still known.
    pub fn begin(&self, runs: Vec<String>) -> Result<()> {
        if self.file.exists() { Ok(()) } else { write_json(&self.file, &Decisions { runs, dropped: Vec::new() }) }
    }

    fn decisions(&self) -> Decisions {
        read_json(&self.file).unwrap_or_default()
    }

    /// The folder names of the runs that have been dropped so far. Each call reads the file.
    pub fn dropped_runs(&self) -> HashSet<String> {
        self.decisions().dropped.into_iter().flatten().collect()
    }

    /// The index of the next halving, and where the runs stop for it.
    pub fn next_stop(&self) -> Option<(usize, StopAt)> {
        self.at.iter().copied().enumerate().nth(self.decisions().dropped.len())
    }

    /// Drops the worse half of the `stopped` runs, which have reached the halving with this index, unless that has been
    /// done. Runs that early stopping has finished are ranked with them. With an odd number, the middle one goes on.
    pub fn decide(&self, index: usize, stopped: &[&Path]) -> Result<()> {
        let mut decisions = self.decisions();
        if decisions.dropped.len() > index {
            return Ok(());
        }
        let read = |run: &Path| Some((file_name(run), Record::read(run).ok()?));
        let dropped: HashSet<_> = decisions.dropped.iter().flatten().collect();
        let kept = decisions.runs.iter().filter(|name| !dropped.contains(name));
        let ended =
            kept.filter_map(|name| read(&self.file.with_file_name(name))).filter(|(_, record)| record.stopped_early);
        let mut ranked: Vec<_> = stopped.iter().filter_map(|run| read(run)).chain(ended).collect();
        ranked.sort_by(|(a_name, a), (b_name, b)| a.compare(b).then(a_name.cmp(b_name)));
        let worse = ranked.split_off(ranked.len().div_ceil(2));
        decisions.dropped.push(worse.into_iter().map(|(name, _)| name).collect());
        // A single run has nothing to be compared with, so it skips the later halvings.
        if ranked.len() <= 1 {
            decisions.dropped.resize(self.at.len(), Vec::new());
        }
        write_json(&self.file, &decisions)
    }
}
