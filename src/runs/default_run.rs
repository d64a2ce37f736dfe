//! Chooses the run that is meant where the user names none: the newest, with each sweep standing for its winner.
//!
//! A *grid* is a set of runs that try several values of some settings. A *sweep* is the folder that has the runs of
//! every grid over one config.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use serde_json::json;

use super::{
    find::adapter_run_at,
    listing::{ListedRun, readable_runs},
    sweep::{LatestGrid, Standings, has_adapter, is_sweep},
};
use crate::{
    adapter::file::CONFIG as ADAPTER_CONFIG,
    config::{Experiment, Mix, Setting, find_here},
    error::{Result, bail},
    files::file_name,
    report::{Reporter, Silent},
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

/// If an adapter's path is the folder of an experiment or of a sweep, replaces it by that of the run which is meant.
pub fn replace_by_run(path: &mut String, reporter: &dyn Reporter) -> Result<()> {
    let folder = Path::new(path);
    // A path that is not absolute is an id on the hub.
    if !folder.is_absolute() || folder.join(ADAPTER_CONFIG).exists() {
        return Ok(());
    }
    if find_here(folder).is_some() {
        *path = adapter_run_at(folder, reporter)?.to_string_lossy().into();
        return Ok(());
    }
    if !is_sweep(folder) {
        return Ok(());
    }

    let Some(winner) = default_run(&readable_runs(folder))? else {
        bail!("the sweep {} has no run with an adapter yet", display_path(folder));
    };
    *path = winner.run.folder.to_string_lossy().into();
    Ok(())
}

/// The mix, with each sweep replaced by its winner, and each experiment by its default run.
pub fn with_winners(mut mix: Mix) -> Result<Mix> {
    for entry in mix.adapters.values_mut() {
        replace_by_run(&mut entry.path, &Silent)?;
    }
    Ok(mix)
}

/// The experiment's saved mix, if it has one, with each sweep's folder replaced by that of its winner.
pub fn saved_mix(experiment: &Experiment) -> Result<Option<Mix>> {
    experiment.saved_mix()?.map(with_winners).transpose()
}

/// The experiment, with a run in place of each sweep or experiment that is its `init_adapter` or a teacher's adapter. A new
/// run records those, since they may stand for other runs later.
pub fn with_runs_named(experiment: &Experiment) -> Result<Experiment> {
    let given = &experiment.train;
    let mut named = given.clone();
    if let Some(source) = &mut named.init_adapter {
        replace_by_run(source, &Silent).map_err(|error| error.at_key("init_adapter"))?;
    }
    for teacher in named.teachers_mut() {
        for entry in teacher.adapters.values_mut() {
            replace_by_run(&mut entry.path, &Silent).map_err(|error| error.within("a teacher"))?;
        }
    }

    let mut settings = Vec::new();
    if named.init_adapter != given.init_adapter {
        settings.push(Setting::new("init_adapter", json!(named.init_adapter)));
    }
    if named.teacher != given.teacher {
        settings.push(Setting::new("teacher", json!(named.teacher)));
    }
    if named.data_dir != given.data_dir {
        settings.push(Setting::new("data_dir", json!(named.data_dir)));
    }
    if settings.is_empty() { Ok(experiment.clone()) } else { experiment.overridden(settings) }
}
