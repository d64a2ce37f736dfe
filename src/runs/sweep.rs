//! Reads a sweep's folder: which runs its latest grid has, which of them halving has dropped, and which has won.
//!
//! The winner is never stored. It follows from the runs' records, so it is right whichever process has trained them.

use std::{collections::HashSet, path::Path};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    RECORD, adapter_path,
    listing::ListedRun,
    ranking::{NoRanking, Ranking},
    record::{Record, Status},
};
use crate::{
    error::{Result, input_error},
    files::{entries, file_name, read_json},
    text::display_path,
};

/// The name of a sweep's folder begins with this.
pub const SWEEP_PREFIX: &str = "sweep-";
/// The name of each file of [`Decisions`] begins with this.
pub const HALVING_PREFIX: &str = ".halving-";
/// The file of the [`LatestGrid`].
pub const LATEST_GRID: &str = ".grid.json";

/// The grid that the user has last asked for. Every grid over one config has its runs in the same folder.
#[derive(Serialize, Deserialize)]
pub struct LatestGrid {
    pub asked: Timestamp,
    /// The names of its runs.
    pub runs: Vec<String>,
}

impl LatestGrid {
    /// It is `None` if the file cannot be read. Some stored sweeps have no such file.
    pub fn read(sweep: &Path) -> Option<Self> {
        read_json(&sweep.join(LATEST_GRID)).ok()
    }
}

/// What the successive halving of one grid has decided.
#[derive(Default, Serialize, Deserialize)]
pub struct Decisions {
    /// The names of the grid's runs.
    pub runs: Vec<String>,
    /// For each halving that has been decided, the names of the runs dropped there.
    pub dropped: Vec<Vec<String>>,
}

/// Whether a folder is a sweep's, even one that has been renamed.
pub fn is_sweep(folder: &Path) -> bool {
    if folder.join(LATEST_GRID).exists() {
        return true;
    }
    if !file_name(folder).starts_with(SWEEP_PREFIX) || folder.join(RECORD).exists() {
        return false;
    }

    // A user's own folder of runs may have such a name too. Only a sweep names its runs `KEY=VALUE`.
    let inside = entries(folder).unwrap_or_default();
    inside.iter().any(|inner| file_name(inner).contains('=') && inner.join(RECORD).exists())
}

/// The names of the runs that any halving in the sweep's folder has dropped.
fn dropped_in(sweep: &Path) -> HashSet<String> {
    let mut dropped = HashSet::new();
    for file in entries(sweep).unwrap_or_default() {
        if file_name(&file).starts_with(HALVING_PREFIX)
            && let Ok(decisions) = read_json::<Decisions>(&file)
        {
            dropped.extend(decisions.dropped.into_iter().flatten());
        }
    }
    dropped
}

/// Whether any run of the sweep's latest grid has yet to begin or to end. `usual_runs` stand for a grid that is not stored.
pub fn has_runs_to_come(sweep: &Path, usual_runs: Vec<String>) -> bool {
    let names = LatestGrid::read(sweep).map_or(usual_runs, |grid| grid.runs);
    let dropped = dropped_in(sweep);
    names.iter().any(|name| !dropped.contains(name) && !has_finished_or_failed(&sweep.join(name)))
}

/// A run that has not begun has no record, and so has done neither.
fn has_finished_or_failed(run: &Path) -> bool {
    Record::stored(run).is_ok_and(|record| matches!(record.status, Status::Finished | Status::Failed))
}

pub(super) fn has_adapter(run: &ListedRun) -> bool {
    adapter_path(&run.folder.to_string_lossy()).is_ok()
}

/// How far a sweep's run has come. A run is ranked below all those of an earlier stage here, whatever its figure.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Finished,
    Unfinished,
    Dropped,
    Failed,
}

/// Some runs of one sweep, in the order of their merit.
pub struct Standings {
    /// From best to worst, or by their stages alone if they have no ranking.
    pub runs: Vec<ListedRun>,
    pub ranking: Result<Ranking, NoRanking>,
    dropped: HashSet<String>,
}

impl Standings {
    pub fn of(sweep: &Path, mut runs: Vec<ListedRun>) -> Self {
        let dropped = dropped_in(sweep);
        let records = runs.iter().map(|run| &run.record);
        let ranking = Ranking::of_runs(records.filter(|record| record.status != Status::Failed));

        // Each sort keeps the order of the one before among equal runs.
        runs.sort_by(|a, b| a.folder.cmp(&b.folder));
        if let Ok(ranking) = &ranking {
            runs.sort_by(|a, b| ranking.compare(&a.record, &b.record));
        }
        runs.sort_by_cached_key(|run| stage_of(run, &dropped));
        Self { runs, ranking, dropped }
    }

    /// Whether none of these runs has steps to come.
    pub(super) fn have_ended(&self) -> bool {
        self.runs.iter().all(|run| stage_of(run, &self.dropped) != Stage::Unfinished)
    }

    /// The best finished run, or while there is none, the best of those that go on.
    pub fn winner(&self, sweep: &Path) -> Result<&ListedRun> {
        let cause = match &self.ranking {
            Ok(_) => {
                let mut in_the_race = self.runs.iter().filter(|run| stage_of(run, &self.dropped) < Stage::Dropped);
                if let Some(best) = in_the_race.find(|run| has_adapter(run)) {
                    return Ok(best);
                }
                "each of its runs has failed, has been dropped or has saved nothing".into()
            }
            Err(NoRanking { cause, .. }) => format!("its runs cannot be compared, since {cause}"),
        };

        let error = input_error!("{} has no winner: {cause}", display_path(sweep));
        Err(error.note("Name one of its runs instead, as with `--adapter`. `loradeck runs` lists them."))
    }
}

fn stage_of(run: &ListedRun, dropped: &HashSet<String>) -> Stage {
    match run.record.status {
        Status::Finished => Stage::Finished,
        Status::Failed => Stage::Failed,
        _ if dropped.contains(&file_name(&run.folder)) => Stage::Dropped,
        _ => Stage::Unfinished,
    }
}
