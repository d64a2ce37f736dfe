//! Finds runs from what the user has typed: a run's folder, a part of its name, an experiment, or nothing. Every command
//! and the workbench choose runs here.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use jiff::Timestamp;

use super::{
    LOCK, ListedRun, RECORD, Record, Status, Worker,
    default_run::{default_run, put_default_first},
    listing::{FoundRun, list, starting, without_record},
    runs_of,
    sweep::has_adapter,
};
use crate::{
    config::{Experiment, find_here, root_of},
    error::{Result, bail, input_error},
    files::{absolute, entries, file_name},
    report::{Reporter, Silent},
    text::{self, display_path, quote},
};

/// The most runs that an error lists.
const MAX_LISTED: usize = 20;

/// Which run is meant if several match.
#[derive(Clone, Copy)]
pub enum Prefer {
    Any,
    Running,
    /// One that could be resumed.
    Unfinished,
}

impl Prefer {
    fn includes(self, record: &Record) -> bool {
        match self {
            Self::Any => true,
            Self::Running => record.status == Status::Running,
            Self::Unfinished => !matches!(record.status, Status::Finished | Status::Running),
        }
    }
}

/// What the user has typed for a run: a place that exists, or else a part of a name to look for in the current folder.
struct Query<'a> {
    location: Option<&'a Path>,
    name_part: String,
}

impl<'a> Query<'a> {
    fn new(given: Option<&'a Path>) -> Self {
        match given {
            Some(path) if !path.exists() => Self { location: None, name_part: path.to_string_lossy().into() },
            location => Self { location, name_part: String::new() },
        }
    }
}

/// A location as a message names it. `None` is the current folder.
pub fn describe_location(location: Option<&Path>) -> String {
    match location {
        Some(path) => display_path(&absolute(path)),
        None => "this folder".into(),
    }
}

/// The `output_dir` of a train file. A broken config must not hide the runs that it has made.
fn output_dir_of(file: &Path, reporter: &dyn Reporter) -> PathBuf {
    match Experiment::load(file) {
        Ok(experiment) => experiment.train.output_dir,
        Err(error) => {
            reporter.warn(&error.headline());
            root_of(file).join("runs")
        }
    }
}

/// The folders that may hold the runs of `path`, which is a train file or a folder.
fn output_folders(path: &Path, reporter: &dyn Reporter) -> Result<Vec<PathBuf>> {
    if !path.exists() {
        bail!("there is no {}", display_path(path));
    }
    if !path.is_dir() {
        return Ok(vec![output_dir_of(path, reporter)]);
    }

    let mut folders = vec![path.to_owned()];
    if let Some(file) = find_here(path) {
        folders.push(output_dir_of(&file, reporter));
    } else if path.join("runs").is_dir() {
        folders.push(path.join("runs"));
    } else {
        for file in entries(path)?.iter().filter_map(|inner| find_here(inner)) {
            folders.push(output_dir_of(&file, reporter));
        }
    }
    Ok(folders)
}

/// Lists the runs at `location`, newest first.
///
/// The location may be a run, a train file, an experiment's folder or a folder of runs, and defaults to the current
/// folder. In any other folder, this lists the runs of the experiments directly inside it.
pub fn runs_at(location: Option<&Path>, reporter: &dyn Reporter) -> Result<Vec<ListedRun>> {
    let path = absolute(location.unwrap_or(".".as_ref()));
    if path.join(RECORD).exists() {
        let record = Record::read(&path)?;
        return Ok(vec![ListedRun { folder: path, record }]);
    }

    // The output folders may overlap, and the map has each run once.
    let mut found = BTreeMap::new();
    for folder in output_folders(&path, reporter)? {
        for run in list(&folder) {
            found.insert(run.folder, run.record);
        }
    }

    let mut runs = Vec::new();
    for (folder, record) in found {
        match record {
            Ok(record) => runs.push(ListedRun { folder, record }),
            Err(error) => reporter.warn(&error.to_string()),
        }
    }

    // Experiments may share an output folder, so the runs of other train files are left out.
    if path.is_file() {
        runs.retain(|run| run.record.is_of(&run.folder, Some(&path)));
    } else if let Some(file) = find_here(&path) {
        runs.retain(|run| !run.record.is_from_outside(&run.folder, root_of(&file)));
    }
    runs.sort_by_key(|run| Reverse(run.record.started));
    Ok(runs)
}

/// The runs among which an adapter is chosen when the user names `location`. For an experiment, they are those that it
/// would take itself.
fn candidates_at(location: &Path, reporter: &dyn Reporter) -> Result<Vec<ListedRun>> {
    if !location.join(RECORD).exists()
        && let Ok(experiment) = Experiment::load(location)
    {
        ensure_newest_is_readable(&experiment)?;
        return Ok(runs_of(&experiment));
    }
    runs_at(Some(location), reporter)
}

/// The runs at `location` that have an adapter: the one that would be meant, and then the others, newest first.
pub fn runs_with_adapters_at(location: &Path, reporter: &dyn Reporter) -> Result<Vec<ListedRun>> {
    let mut runs = candidates_at(location, reporter)?;
    put_default_first(&mut runs);
    runs.retain(has_adapter);
    Ok(runs)
}

/// The run whose adapter is meant when the user names `location`.
pub fn adapter_run_at(location: &Path, reporter: &dyn Reporter) -> Result<PathBuf> {
    let mut runs = candidates_at(location, reporter)?;
    // A run that is named is meant, even one that its sweep has dropped.
    if location.join(RECORD).exists()
        && let Some(named) = runs.pop_if(|run| has_adapter(run))
    {
        return Ok(named.folder);
    }

    match default_run(&runs)? {
        Some(default) => Ok(default.run.folder),
        None => bail!("there is no run with an adapter in {}", describe_location(Some(location))),
    }
}

/// The run that the workbench shows for an experiment: one that is running, or else the newest or its sweep's winner.
pub fn run_to_show(experiment: &Experiment) -> Option<ListedRun> {
    // An experiment without a train file shows no run.
    experiment.train_file()?;
    let runs = runs_of(experiment);
    if let Some(running) = runs.iter().find(|run| run.record.status == Status::Running) {
        return Some(running.clone());
    }

    // A run that is newer than the default one has no adapter, and the user will want to see why.
    let newest = runs.first()?;
    // `since` is when the default run began, or when its sweep was last asked for or began a run.
    match default_run(&runs) {
        Ok(Some(default)) if default.since >= newest.record.started => Some(default.run),
        _ => Some(newest.clone()),
    }
}

/// Fails if a run in `output_dir` cannot be read, and may be the experiment's newest.
pub fn ensure_newest_is_readable(experiment: &Experiment) -> Result<()> {
    let output = &experiment.train.output_dir;
    let mut all = list(output);
    for run in without_record(output) {
        // This gives the error that the record is missing.
        let record = Record::stored(&run);
        all.push(FoundRun { folder: run, record });
    }

    let mut newest_start = None;
    for FoundRun { folder, record } in &all {
        if let Ok(record) = record
            && record.is_of(folder, experiment.train_file())
        {
            newest_start = newest_start.max(Some(record.started));
        }
    }

    for FoundRun { folder, record } in all {
        let Err(error) = record else { continue };
        let written = folder.join(RECORD).metadata().and_then(|file| file.modified());
        // With no readable run `newest_start` is `None`, and no time is less than that.
        let is_older = written.is_ok_and(|time| Timestamp::try_from(time).ok() < newest_start);
        if !is_older {
            return Err(error.note(format_args!(
                "{} may be the newest run. Repair or move it, or name an adapter with `--adapter`.",
                display_path(&folder)
            )));
        }
    }
    Ok(())
}

/// The folder of the one run that `given` means, which is a path or a part of a run's name.
///
/// Among several matches, an exact name wins, and then a preferred run. If several are still left, the error lists them.
pub fn find_run(given: Option<&Path>, prefer: Prefer, reporter: &dyn Reporter) -> Result<PathBuf> {
    if let Some(run) = given
        && run.join(RECORD).exists()
    {
        return Ok(absolute(run));
    }

    let Query { location, name_part } = Query::new(given);
    let mut runs = runs_at(location, reporter)?;
    runs.retain(|run| file_name(&run.folder).contains(&name_part));
    retain_if_any(&mut runs, |run| file_name(&run.folder) == name_part);
    retain_if_any(&mut runs, |run| prefer.includes(&run.record));

    let folder = describe_location(location);
    match &runs[..] {
        [only] => Ok(only.folder.clone()),
        [] if name_part.is_empty() => bail!("there is no run in {folder}"),
        [] => bail!("{} is not a run's folder, and no run in {folder} has it in its name", quote(&name_part)),
        several => {
            let mut error = input_error!("several runs could be meant; name one:");
            for run in several.iter().take(MAX_LISTED) {
                let Record { status, step, total_steps, .. } = &run.record;
                error = error.note(format_args!(
                    "  {}  {}, step {step} of {total_steps}",
                    display_path(&run.folder),
                    status.name()
                ));
            }
            Err(error)
        }
    }
}

/// The new runs that `given` may mean, as in [`find_run`], that are still loading and so have no record yet.
pub fn starting_runs(given: Option<&Path>) -> Result<Vec<PathBuf>> {
    let Query { location, name_part } = Query::new(given);
    let location = absolute(location.unwrap_or(".".as_ref()));
    // A folder with a lock file is itself a run.
    if location.join(LOCK).exists() {
        let is_starting = !location.join(RECORD).exists() && Worker::starting(&location).is_some();
        return Ok(if is_starting { vec![location] } else { Vec::new() });
    }

    let mut found = BTreeSet::new();
    for folder in output_folders(&location, &Silent)? {
        found.extend(starting(&folder));
    }
    Ok(found.into_iter().filter(|run| file_name(run).contains(&name_part)).collect())
}

/// The one run that is to be stopped, which may be a new one that is still loading.
pub fn find_run_to_stop(given: Option<&Path>, reporter: &dyn Reporter) -> Result<PathBuf> {
    let mut candidates = starting_runs(given)?;
    if candidates.is_empty() {
        if given.is_none() && !runs_at(None, &Silent)?.iter().any(|run| Prefer::Running.includes(&run.record)) {
            bail!("no run is running here");
        }
        return find_run(given, Prefer::Running, reporter);
    }

    // Besides the runs that are loading, one that has a record may be meant.
    let is_named = |run: &Path| given.is_some_and(|given| run.ends_with(given));
    if let Ok(recorded) = find_run(given, Prefer::Running, reporter) {
        let is_running = Record::read(&recorded).is_ok_and(|record| Prefer::Running.includes(&record));
        if (is_running || is_named(&recorded)) && !candidates.contains(&recorded) {
            candidates.push(recorded);
        }
    }

    // An exact name wins over runs that only have it in theirs.
    if let Some(named) = candidates.iter().find(|run| is_named(run)) {
        return Ok(named.clone());
    }
    if let [only] = &candidates[..] {
        return Ok(only.clone());
    }
    bail!("several runs could be meant; name one: {}", text::list(candidates.iter().map(|run| display_path(run))))
}

/// Keeps only the wanted items, or all of the items if none is wanted.
fn retain_if_any<T>(all: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool) {
    if all.iter().any(&is_wanted) {
        all.retain(is_wanted);
    }
}
