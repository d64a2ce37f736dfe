//! The dialogs that are made from what is on the disk.

use std::path::{Path, PathBuf};

use super::dialog::{Deed, Dialog, Item};
use crate::{
    adapter::file::checkpoints,
    config::Experiment,
    engine::protocol::{Command, Launch},
    files::file_name,
    text::{display_path, figure},
    train::folder::{self, Record, Status},
};

/// Says why the worker is gone, and offers to resume the run that went with it.
pub fn autopsy(run: Option<PathBuf>, cause: &str, may_end: bool) -> Option<Dialog> {
    const TITLE: &str = "The worker is gone";
    let is_cut_off = |record: &Record| matches!(record.status, Status::Running | Status::Interrupted);
    let unfinished = run
        .and_then(|run| Some((Record::read(&run).ok()?, run)))
        .filter(|(record, _)| is_cut_off(record) || !may_end && record.status != Status::Finished);
    let Some((Record { step, total_steps, .. }, run)) = unfinished else {
        return (!may_end)
            .then(|| Dialog::error(TITLE, format_args!("{cause}\n\nClosing this starts another."), Vec::new()));
    };
    let text = format!(
        "{cause}\n\n{} is safe up to step {step} of {total_steps}, and resumes exactly from there.",
        display_path(&run)
    );
    Some(Dialog::error(TITLE, text, vec![('r', "resume", Deed::Send(Command::Launch(Launch::Resume(run))))]))
}

/// A picker of one run's checkpoints, or of every run's.
pub fn offer(experiment: &Experiment, only: Option<&Path>, branch: bool) -> Dialog {
    let runs =
        only.map_or_else(|| folder::list(&experiment.train.output_dir), |run| vec![(run.into(), Record::read(run))]);
    let mut items = Vec::new();
    for (run, record) in runs.into_iter().filter_map(|(run, record)| Some((run, record.ok()?))) {
        let item = |label: String, detail: String, path: PathBuf| {
            let deed = if branch {
                Deed::Send(Command::Launch(Launch::New { from: Some(path), ignore_memory: false }))
            } else {
                Deed::Add(path.to_string_lossy().into())
            };
            Item { label, detail, deed }
        };
        let saved = checkpoints(&run).unwrap_or_default();
        let best = record.best.map(|best| format!("best: {} {}", best.metric.name(), figure(best.value)));
        if !saved.is_empty() {
            items.push(item(file_name(&run), best.unwrap_or("newest".into()), run.clone()));
        }
        items.extend(
            saved
                .into_iter()
                .rev()
                .map(|(step, path)| item(format!("{} · step {step}", file_name(&run)), String::new(), path)),
        );
    }
    Dialog::pick(if branch { "Start a new run from" } else { "Add an adapter" }, items, !branch)
}
