//! Finds runs on disk from what the user typed: a run's folder, a part of its name, an experiment, or nothing.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    path::{Path, PathBuf},
};

use super::output::Output;
use crate::{
    config::{Experiment, find_here, root_of},
    error::{Result, bail, input_error},
    files::{absolute, entries, file_name},
    runs::{self, Record, Worker, adapter_path},
    text::{display_path, quote},
};

fn warn(what: &dyn Display) {
    Output::new(false).note(format_args!("warning: {what}"));
}

/// The folders that may hold the runs of `path`, which is a train file or a folder. `warn` is told of a broken config.
fn output_folders(path: &Path, warn: &dyn Fn(&dyn Display)) -> Result<Vec<PathBuf>> {
    // A broken config must not hide the runs that it has made.
    let output_dir_of = |file: PathBuf| {
        Experiment::load(&file).map(|experiment| experiment.train.output_dir).unwrap_or_else(|error| {
            warn(&error.headline());
            root_of(&file).join("runs")
        })
    };
    Ok(match find_here(path) {
        _ if !path.exists() => bail!("there is no {}", display_path(path)),
        _ if !path.is_dir() => vec![output_dir_of(path.into())],
        Some(file) => vec![path.into(), output_dir_of(file)],
        None if path.join("runs").is_dir() => vec![path.into(), path.join("runs")],
        None => {
            entries(path)?.iter().filter_map(|inner| find_here(inner)).map(output_dir_of).chain([path.into()]).collect()
        }
    })
}

/// The new runs that `given` may mean, as in [`find_run`], that are still loading and so have no record yet.
pub fn starting_runs(given: Option<&Path>) -> Result<Vec<PathBuf>> {
    let location = absolute(given.filter(|path| path.exists()).unwrap_or(".".as_ref()));
    if location.join(runs::LOCK).exists() {
        let is_starting = !location.join(runs::RECORD).exists() && Worker::starting(&location).is_some();
        return Ok(is_starting.then_some(location).into_iter().collect());
    }
    let found: BTreeSet<_> =
        output_folders(&location, &|_| {})?.iter().flat_map(|folder| runs::starting(folder)).collect();
    let name_part = given.filter(|path| !path.exists()).map(Path::to_string_lossy).unwrap_or_default();
    Ok(found.into_iter().filter(|run| file_name(run).contains(&*name_part)).collect())
}

/// Lists the runs at `location`, newest first, after a description of that location for use in messages.
///
/// The location may be a run, a train file, an experiment's folder or a folder of runs, and defaults to the current
/// folder. In any other folder, this lists the runs of the experiments directly inside it.
pub fn list_runs(location: Option<&Path>) -> Result<(String, Vec<(PathBuf, Record)>)> {
    let path = absolute(location.unwrap_or(".".as_ref()));
    if path.join(runs::RECORD).exists() {
        return Ok((display_path(&path), vec![(path.clone(), Record::read(&path)?)]));
    }
    let folders = output_folders(&path, &warn)?;
    let found: BTreeMap<_, _> = folders.iter().flat_map(|folder| runs::list(folder)).collect();
    let mut runs = Vec::new();
    for (run, record) in found {
        match record {
            Ok(record) => runs.push((run, record)),
            Err(error) => warn(&error),
        }
    }
    if path.is_file() {
        runs.retain(|(run, record)| record.is_of(run, Some(&path)));
    } else if let Some(file) = find_here(&path) {
        runs.retain(|(run, record)| !record.is_from_outside(run, root_of(&file)));
    }
    runs.sort_by_key(|(_, record)| Reverse(record.started));
    Ok((if location.is_some() { display_path(&path) } else { "this folder".into() }, runs))
}

/// The newest run at `location`, as [`list_runs`] takes it, that has saved an adapter.
pub fn newest_run_with_adapter(location: &Path) -> Result<PathBuf> {
    let (folder, runs) = list_runs(Some(location))?;
    let found = runs.into_iter().map(|(run, _)| run).find(|run| adapter_path(&run.to_string_lossy()).is_ok());
    found.ok_or_else(|| input_error!("there is no run with an adapter in {folder}"))
}

/// Returns the folder of the one run that `given` means, which is a path or a part of a run's name.
///
/// Among several matches, an exact name wins, and then a run that `is_preferred`. If several are still left, the error
/// lists them.
pub fn find_run(given: Option<&Path>, is_preferred: impl Fn(&Record) -> bool) -> Result<PathBuf> {
    if let Some(run) = given.filter(|path| path.join(runs::RECORD).exists()) {
        return Ok(absolute(run));
    }
    let (location, name_part) = given.map_or((None, None), |path| {
        if path.exists() { (Some(path), None) } else { (None, Some(path.to_string_lossy())) }
    });
    let (folder, mut runs) = list_runs(location)?;
    runs.retain(|(run, _)| name_part.as_ref().is_none_or(|name_part| file_name(run).contains(&**name_part)));
    retain_if_any(&mut runs, |(run, _)| name_part.as_ref().is_some_and(|name_part| file_name(run) == *name_part));
    retain_if_any(&mut runs, |(_, record)| is_preferred(record));
    match (&runs[..], name_part) {
        ([(only, _)], _) => Ok(only.clone()),
        ([], Some(name_part)) => {
            bail!("{} is not a run's folder, and no run in {folder} has it in its name", quote(&name_part))
        }
        ([], None) => bail!("there is no run in {folder}"),
        _ => Err(runs.iter().take(20).fold(
            input_error!("several runs could be meant; name one:"),
            |error, (run, record)| {
                error.note(format_args!(
                    "  {}  {}, step {} of {}",
                    display_path(run),
                    record.status.name(),
                    record.step,
                    record.total_steps
                ))
            },
        )),
    }
}

/// Keeps only the wanted items, or all of the items if none is wanted.
fn retain_if_any<T>(all: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool) {
    if all.iter().any(&is_wanted) {
        all.retain(is_wanted);
    }
}
