//! Looks at the disk for the pickers: lists checkpoints with their scores, completes a path, and tells what one is.

use std::path::Path;

use crate::{
    config::{Mix, find_here},
    engine::protocol::Scored,
    eval::Side,
    files::{Repo, absolute, entries, file_name},
    report::Silent,
    runs::{self, ListedRun, Record, scored_checkpoints},
    text::{clip, display_path},
    tui::{
        dialog::{Dialog, DialogAction, PathUse, PickerItem},
        message::Message,
        state::MAX_MODEL_NAME_CHARS,
    },
};

const MAX_COMPLETIONS: usize = 200;

/// A picker of the items `first`, and then of the checkpoints of these runs.
pub fn checkpoint_picker(runs: Vec<ListedRun>, path_use: PathUse, first: Vec<PickerItem>) -> Dialog {
    let mut items = first;
    for run in runs {
        items.extend(checkpoint_items(&run.folder, &run.record, path_use));
    }

    let title = match path_use {
        PathUse::NewRun => "Start a new run from",
        PathUse::Results(Side::Judged) => "Show the results of",
        PathUse::Results(Side::Baseline) => "Compare with",
        PathUse::Adapter | PathUse::Set => "Add an adapter",
    };
    Dialog::picker(title, items, Some(path_use))
}

/// An item for the run itself, which stands for its best or newest checkpoint, and one for each checkpoint.
fn checkpoint_items(run: &Path, record: &Record, path_use: PathUse) -> Vec<PickerItem> {
    let checkpoints = scored_checkpoints(run, record);
    let name = file_name(run);
    let choose = |path: &Path| DialogAction::UsePath(path_use, path.to_string_lossy().into());

    let mut items = Vec::new();
    if record.keeps_best()
        && let Some(best) = checkpoints.iter().find(|checkpoint| checkpoint.is_best)
    {
        items.push(PickerItem::new(format!("{name} · best"), best.summary(record), choose(run)));
    } else if let Some(newest) = checkpoints.last() {
        items.push(PickerItem::new(format!("{name} · newest"), newest.summary(record), choose(run)));
    }
    for checkpoint in checkpoints.iter().rev() {
        let label = format!("{name} · step {}", checkpoint.step);
        items.push(PickerItem::new(label, checkpoint.summary(record), choose(&checkpoint.path)));
    }
    items
}

/// The paths that begin with `typed`, written as it is. Hidden files are listed only once their dot has been typed.
pub fn completions(typed: &str) -> Vec<String> {
    let name_start = typed.rfind('/').map_or(0, |slash| slash + 1);
    let folder = &typed[..name_start];
    let typed_name = &typed[name_start..];

    // Joining `.` makes an empty folder stand for the working directory.
    let mut found = entries(&absolute(Path::new(folder).join("."))).unwrap_or_default();
    found.retain(|path| is_completion(&file_name(path), typed_name));
    found.sort();
    found.truncate(MAX_COMPLETIONS);

    let mut completions = Vec::new();
    for path in found {
        let slash = if path.is_dir() { "/" } else { "" };
        completions.push(format!("{folder}{}{slash}", file_name(&path)));
    }
    completions
}

fn is_completion(name: &str, typed_name: &str) -> bool {
    if typed_name.is_empty() { !name.starts_with('.') } else { name.starts_with(typed_name) }
}

/// The answer to a chosen path. Where an adapter is wanted, an experiment or a folder of runs gives a picker of its own.
pub fn resolve(path_use: PathUse, typed: &str) -> Message {
    let path = absolute(typed);
    if path_use == PathUse::Set {
        return resolve_set(&path);
    }

    let is_yaml = path.extension().is_some_and(|ending| ending == "yaml" || ending == "yml");
    let is_mix_file = is_yaml && !path.ends_with("train.yaml");
    if let PathUse::Results(side) = path_use
        && is_mix_file
    {
        return resolve_mix_file(side, &path);
    }

    let is_experiment = is_yaml || find_here(&path).is_some();
    // A folder of runs is treated as an experiment is.
    if is_experiment || !runs::folders(&path).is_empty() {
        return pick_among_runs_at(&path, path_use);
    }
    Message::PathResolved(path_use, Repo::resolve(Path::new("."), typed))
}

fn resolve_set(path: &Path) -> Message {
    if !path.exists() {
        return refusal(format!("there is no {}", display_path(path)));
    }
    Message::PathResolved(PathUse::Set, path.to_string_lossy().into())
}

fn resolve_mix_file(side: Side, path: &Path) -> Message {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let name = clip(&stem, MAX_MODEL_NAME_CHARS).into_owned();
    match Mix::load(path).and_then(runs::with_winners) {
        Ok(mix) => Message::MixChosen(side, Scored::Other(name, mix.into())),
        Err(error) => refusal(error),
    }
}

fn pick_among_runs_at(location: &Path, path_use: PathUse) -> Message {
    let found = match runs::runs_with_adapters_at(location, &Silent) {
        Ok(found) => found,
        Err(error) => return refusal(error),
    };
    if found.is_empty() {
        return refusal(format!("{} has no run yet", display_path(location)));
    }

    Message::ShowDialog(checkpoint_picker(found, path_use, Vec::new()))
}

fn refusal(reason: impl ToString) -> Message {
    Message::ShowDialog(Dialog::error("That did not work", reason, Vec::new()))
}
