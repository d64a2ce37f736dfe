//! Looks at the disk for the pickers: lists checkpoints with their scores, completes a path, and tells what one is.

use std::path::{Path, PathBuf};

use crate::{
    config::{Mix, find_here},
    engine::protocol::Scored,
    error::Result,
    eval::Side,
    files::{Repo, absolute, entries, file_name},
    report::Silent,
    runs::{self, Record, scored_checkpoints},
    text::{clip, display_path},
    tui::{
        dialog::{Dialog, DialogAction, PathUse, PickerItem},
        message::Message,
    },
};

const MAX_COMPLETIONS: usize = 200;

/// A picker of the items `first`, and then of the checkpoints of these runs.
pub fn checkpoint_picker(runs: Vec<(PathBuf, Result<Record>)>, path_use: PathUse, first: Vec<PickerItem>) -> Dialog {
    let item = |label: String, detail: String, path: &Path| PickerItem {
        label,
        detail,
        action: DialogAction::UsePath(path_use, path.to_string_lossy().into()),
    };
    let mut items = first;
    for (run, record) in runs.into_iter().filter_map(|(run, record)| Some((run, record.ok()?))) {
        let (saved, name) = (scored_checkpoints(&run, &record), file_name(&run));
        if let Some(shown) = saved.iter().find(|checkpoint| checkpoint.is_best).or(saved.last()) {
            let which = if shown.is_best { "best" } else { "newest" };
            items.push(item(format!("{name} · {which}"), shown.summary(&record), &run));
        }
        let steps = saved.iter().rev();
        items.extend(steps.map(|own| item(format!("{name} · step {}", own.step), own.summary(&record), &own.path)));
    }
    let title = match path_use {
        PathUse::NewRun => "Start a new run from",
        PathUse::Results(Side::Judged) => "Show the results of",
        PathUse::Results(Side::Baseline) => "Compare with",
        PathUse::Adapter | PathUse::Set => "Add an adapter",
    };
    Dialog::picker(title, items, Some(path_use))
}

/// The paths that begin with `typed`, written as it is. Hidden files are listed only once their dot has been typed.
pub fn completions(typed: &str) -> Vec<String> {
    let (folder, start) = typed.split_at(typed.rfind('/').map_or(0, |slash| slash + 1));
    let is_wanted = |name: &str| name.starts_with(start) && (!start.is_empty() || !name.starts_with('.'));
    let mut found = entries(&absolute(Path::new(folder).join("."))).unwrap_or_default();
    found.retain(|path| is_wanted(&file_name(path)));
    found.sort();
    let spell = |path: &PathBuf| format!("{folder}{}{}", file_name(path), if path.is_dir() { "/" } else { "" });
    found.iter().take(MAX_COMPLETIONS).map(spell).collect()
}

/// The answer to a chosen path. Where an adapter is wanted, an experiment or a folder of runs gives a picker of its own.
pub fn resolve(path_use: PathUse, typed: &str) -> Message {
    let path = absolute(typed);
    let refuse = |error: String| Message::ShowDialog(Dialog::error("That did not work", error, Vec::new()));
    let is_yaml = path.extension().is_some_and(|ending| ending == "yaml" || ending == "yml");
    let runs = match path_use {
        PathUse::Set if !path.exists() => return refuse(format!("there is no {}", display_path(&path))),
        PathUse::Set => return Message::PathResolved(path_use, path.to_string_lossy().into()),
        PathUse::Results(side) if is_yaml && !path.ends_with("train.yaml") => {
            let name = clip(&path.file_stem().unwrap_or_default().to_string_lossy(), 11).into_owned();
            let chosen = |mix: Mix| Message::MixChosen(side, Scored::Other(name, mix.into()));
            return Mix::load(&path).map_or_else(|error| refuse(error.to_string()), chosen);
        }
        _ if is_yaml || find_here(&path).is_some() || !runs::folders(&path).is_empty() => {
            match runs::runs_with_adapters_at(&path, &Silent) {
                Ok(runs) => runs.into_iter().map(|(run, record)| (run, Ok(record))).collect::<Vec<_>>(),
                Err(error) => return refuse(error.to_string()),
            }
        }
        _ => return Message::PathResolved(path_use, Repo::resolve(".".as_ref(), typed)),
    };
    if runs.is_empty() {
        return refuse(format!("{} has no run yet", display_path(&path)));
    }
    Message::ShowDialog(checkpoint_picker(runs, path_use, Vec::new()))
}
