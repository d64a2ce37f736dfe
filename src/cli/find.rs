//! Which runs a user means.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
};

use super::Output;
use crate::{
    config::{Experiment, find_here, root_of},
    error::{Result, bail, input_error},
    files::{absolute, entries, file_name},
    text::{display_path, quote},
    train::folder::{self, Record},
};

/// The runs of an experiment or in a folder of runs, newest first, and where they were looked for. In a folder that is
/// neither, those of the experiments directly inside it.
pub fn known_runs(place: Option<&Path>) -> Result<(String, Vec<(PathBuf, Record)>)> {
    let here = absolute(place.unwrap_or(".".as_ref()));
    if here.join(folder::RECORD).exists() {
        return Ok((display_path(&here), vec![(here.clone(), Record::read(&here)?)]));
    }
    let warn = |what: &dyn Display| Output::new(false).note(format_args!("warning: {what}"));
    // A broken config must not hide the runs that it has made.
    let output_of = |file: PathBuf| {
        Experiment::load(&file).map(|experiment| experiment.train.output_dir).unwrap_or_else(|error| {
            warn(&error.headline());
            root_of(&file).join("runs")
        })
    };
    let folders: Vec<_> = match find_here(&here) {
        _ if !here.exists() => bail!("there is no {}", display_path(&here)),
        _ if !here.is_dir() => vec![output_of(here.clone())],
        Some(file) => vec![here.clone(), output_of(file)],
        None if here.join("runs").is_dir() => vec![here.clone(), here.join("runs")],
        None => {
            entries(&here)?.iter().filter_map(|inner| find_here(inner)).map(output_of).chain([here.clone()]).collect()
        }
    };
    let found: BTreeMap<_, _> = folders.iter().flat_map(|folder| folder::list(folder)).collect();
    let mut runs = Vec::new();
    for (run, record) in found {
        match record {
            Ok(record) => runs.push((run, record)),
            Err(error) => warn(&error),
        }
    }
    if here.is_file() {
        runs.retain(|(_, record)| record.is_of(Some(&here)));
    }
    runs.sort_by_key(|(_, record)| Reverse(record.started));
    Ok((if place.is_some() { display_path(&here) } else { "this folder".into() }, runs))
}

/// The run that a folder or a part of a name means. With neither, the only one that `fits`.
pub fn find_run(given: Option<&Path>, fits: impl Fn(&Record) -> bool) -> Result<PathBuf> {
    if let Some(run) = given.filter(|path| path.join(folder::RECORD).exists()) {
        return Ok(absolute(run));
    }
    let (place, part) = given.map_or((None, None), |path| {
        if path.exists() { (Some(path), None) } else { (None, Some(path.to_string_lossy())) }
    });
    let (folder, mut runs) = known_runs(place)?;
    runs.retain(|(run, _)| part.as_ref().is_none_or(|part| file_name(run).contains(&**part)));
    prefer(&mut runs, |(run, _)| part.as_ref().is_some_and(|part| file_name(run) == *part));
    prefer(&mut runs, |(_, record)| fits(record));
    match (&runs[..], part) {
        ([(only, _)], _) => Ok(only.clone()),
        ([], Some(part)) => {
            bail!("{} is no run's folder, and no run in {folder} has it in its name", quote(&part))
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

/// Keeps those that are wanted, unless none is.
fn prefer<T>(all: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool) {
    if all.iter().any(&is_wanted) {
        all.retain(is_wanted);
    }
}
