//! Successive halving: a grid's runs all stop at set points, and only the better half goes on from each.
//!
//! A stopped run resumes exactly, and keeps its whole schedule, so a run that goes on is the same as one trained alone.
//! The decisions are kept in the sweep's folder, so running the sweep again repeats none of them.

use std::path::{Path, PathBuf};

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
    /// The file that lists, for each of those places that has been passed, the names of the runs dropped there.
    pub file: PathBuf,
}

impl Halving {
    fn decisions(&self) -> Vec<Vec<String>> {
        read_json(&self.file).unwrap_or_default()
    }

    pub fn has_dropped(&self, run: &Path) -> bool {
        self.decisions().concat().contains(&file_name(run))
    }

    /// The next place to stop at, with its index.
    pub fn next_stop(&self) -> Option<(usize, StopAt)> {
        self.at.iter().copied().enumerate().nth(self.decisions().len())
    }

    /// Drops the worse half of the `runs` that have stopped at the place with this index, unless that has been done. With
    /// an odd number, the middle one goes on.
    pub fn decide(&self, index: usize, runs: &[&Path]) -> Result<()> {
        let mut decisions = self.decisions();
        if decisions.len() > index {
            return Ok(());
        }
        let mut ranked: Vec<_> =
            runs.iter().filter_map(|run| Some((file_name(run), Record::read(run).ok()?))).collect();
        ranked.sort_by(|(a_name, a), (b_name, b)| a.compare(b).then(a_name.cmp(b_name)));
        let dropped = ranked.split_off(ranked.len().div_ceil(2));
        decisions.push(dropped.into_iter().map(|(name, _)| name).collect());
        // The last run has no rival to stop for.
        if ranked.len() <= 1 {
            decisions.resize(self.at.len(), Vec::new());
        }
        write_json(&self.file, &decisions)
    }
}
