//! Chooses the run that is meant where the user names none: the newest, with each sweep standing for its winner.
//!
//! A *grid* is a set of runs that try several values of some settings. A *sweep* is the folder that has the runs of
//! every grid over one config.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
};

use jiff::Timestamp;

use super::{
    listing::{ListedRun, readable_runs},
    sweep::{LatestGrid, Standings, has_adapter, is_sweep},
};
use crate::{
    config::{Experiment, Mix, Setting},
    error::{Result, bail},
    files::file_name,
    text::display_path,
};

/// The run that is meant among several.
pub struct DefaultRun {
    pub run: ListedRun,
    pub merit: Merit,
    /// When it began, or when its sweep was last asked for or began a run.
    pub since: Timestamp,
}

/// Why a run is the one that is meant.
#[derive(Clone, Copy, PartialEq)]
pub enum Merit {
    Newest,
    /// It is the best of a sweep that has ended.
    Winner,
    /// It is the best of a sweep that has runs to come.
    Leader,
}

/// The runs of a sweep that compete for its adapter.
struct Contest {
    sweep: PathBuf,
    runs: Vec<ListedRun>,
    /// How many runs there will be.
    size: usize,
    since: Timestamp,
}

impl Contest {
    /// The runs of the latest grid, or all of them until that has an adapter. It is `None` if no run has one.
    fn of(sweep: PathBuf, mut runs: Vec<ListedRun>) -> Option<Self> {
        if !runs.iter().any(has_adapter) {
            return None;
        }
        let mut since = runs.iter().map(|run| run.record.started).max()?;
        let mut size = runs.len();

        if let Some(grid) = LatestGrid::read(&sweep) {
            let names: HashSet<_> = grid.runs.iter().collect();
            let is_in_grid = |run: &ListedRun| names.contains(&file_name(&run.folder));
            if runs.iter().any(|run| is_in_grid(run) && has_adapter(run)) {
                runs.retain(is_in_grid);
                since = since.max(grid.asked);
                size = names.len();
            }
        }
        Some(Self { sweep, runs, size, since })
    }

    fn decide(self) -> Result<DefaultRun> {
        let have_all_begun = self.runs.len() == self.size;
        let standings = Standings::of(&self.sweep, self.runs);
        let run = standings.winner(&self.sweep)?.clone();

        let merit = if have_all_begun && standings.have_ended() { Merit::Winner } else { Merit::Leader };
        Ok(DefaultRun { run, merit, since: self.since })
    }
}

/// The run whose adapter is meant among these, if any has one. It fails if the newest is a sweep that has no winner.
pub fn default_run(runs: &[ListedRun]) -> Result<Option<DefaultRun>> {
    let mut by_parent: BTreeMap<&Path, Vec<ListedRun>> = BTreeMap::new();
    for run in runs {
        // Only the root has no parent.
        let parent = run.folder.parent().unwrap_or(&run.folder);
        by_parent.entry(parent).or_default().push(run.clone());
    }

    let mut single_runs = Vec::new();
    let mut contests = Vec::new();
    for (parent, runs) in by_parent {
        if is_sweep(parent) {
            contests.extend(Contest::of(parent.into(), runs));
        } else {
            single_runs.extend(runs.into_iter().filter(has_adapter));
        }
    }

    let newest = single_runs.into_iter().max_by_key(|run| run.record.started);
    if let Some(contest) = contests.into_iter().max_by_key(|contest| contest.since)
        && newest.as_ref().is_none_or(|run| run.record.started < contest.since)
    {
        return contest.decide().map(Some);
    }
    Ok(newest.map(|run| DefaultRun { since: run.record.started, merit: Merit::Newest, run }))
}

/// Moves the run that would be meant to the front, for a list from which the user picks one.
pub fn put_default_first(runs: &mut [ListedRun]) {
    if let Ok(Some(default)) = default_run(runs) {
        // `false` sorts first, and the other runs keep their order.
        runs.sort_by_key(|run| run.folder != default.run.folder);
    }
}

/// If an adapter's path is a sweep's folder, replaces it by the folder of that sweep's winner.
pub fn replace_sweep(path: &mut String) -> Result<()> {
    let sweep = Path::new(path);
    // A path that is not absolute is an id on the hub.
    if !sweep.is_absolute() || !is_sweep(sweep) {
        return Ok(());
    }

    let Some(winner) = default_run(&readable_runs(sweep))? else {
        bail!("the sweep {} has no run with an adapter yet", display_path(sweep));
    };
    *path = winner.run.folder.to_string_lossy().into();
    Ok(())
}

/// The mix, with each sweep's folder replaced by that of its winner.
pub fn with_winners(mut mix: Mix) -> Result<Mix> {
    for entry in mix.adapters.values_mut() {
        replace_sweep(&mut entry.path)?;
    }
    Ok(mix)
}

/// The experiment's saved mix, if it has one, with each sweep's folder replaced by that of its winner.
pub fn saved_mix(experiment: &Experiment) -> Result<Option<Mix>> {
    experiment.saved_mix()?.map(with_winners).transpose()
}

/// The experiment, with its winner in place of a sweep that is its `init_adapter`. A new run records that one, since the
/// sweep may have another winner later.
pub fn starting_from_winner(experiment: &Experiment) -> Result<Experiment> {
    let Some(given) = &experiment.train.init_adapter else { return Ok(experiment.clone()) };

    let mut source = given.clone();
    replace_sweep(&mut source).map_err(|error| error.at_key("init_adapter"))?;
    if source == *given {
        return Ok(experiment.clone());
    }
    experiment.overridden([Setting::new("init_adapter", source)])
}
