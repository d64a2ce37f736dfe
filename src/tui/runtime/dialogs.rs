//! Builds the dialogs whose content must be read from the disk, which `update` may not do.

use std::path::{Path, PathBuf};

use crate::{
    adapter::file::checkpoints,
    config::Experiment,
    engine::protocol::{Command, Launch},
    export::Format,
    files::file_name,
    runs::{self, Record, Status},
    text::{display_path, figure},
    tui::dialog::{Dialog, DialogAction, InputPurpose, PickerItem},
};

/// Says why the worker is gone, and offers to resume the run if that was left unfinished. It is `None` if the worker's
/// exit was expected and the run was not cut off.
pub fn worker_lost(run: Option<PathBuf>, cause: &str, exit_expected: bool) -> Option<Dialog> {
    const TITLE: &str = "The worker is gone";
    let is_cut_off = |record: &Record| matches!(record.status, Status::Running | Status::Interrupted);
    let unfinished = run
        .and_then(|run| Some((Record::read(&run).ok()?, run)))
        .filter(|(record, _)| is_cut_off(record) || !exit_expected && record.status != Status::Finished);
    let Some((Record { step, total_steps, .. }, run)) = unfinished else {
        return (!exit_expected)
            .then(|| Dialog::error(TITLE, format_args!("{cause}\n\nClosing this starts another."), Vec::new()));
    };
    let text = format!(
        "{cause}\n\n{} is safe up to step {step} of {total_steps}, and resumes exactly from there.",
        display_path(&run)
    );
    Some(Dialog::error(TITLE, text, vec![('r', "resume", DialogAction::Send(Command::Launch(Launch::Resume(run))))]))
}

/// A picker of the checkpoints of the run `only`, or of every run. The choice starts a new run if `for_new_run` is set,
/// and is otherwise added to the mix.
pub fn checkpoint_picker(experiment: &Experiment, only: Option<&Path>, for_new_run: bool) -> Dialog {
    let runs =
        only.map_or_else(|| runs::list(&experiment.train.output_dir), |run| vec![(run.into(), Record::read(run))]);
    let mut items = Vec::new();
    for (run, record) in runs.into_iter().filter_map(|(run, record)| Some((run, record.ok()?))) {
        let item = |label: String, detail: String, path: PathBuf| {
            let action = if for_new_run {
                DialogAction::Send(Command::Launch(Launch::New { from: Some(path), ignore_memory: false }))
            } else {
                DialogAction::AddAdapter(path.to_string_lossy().into())
            };
            PickerItem { label, detail, action }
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
    Dialog::picker(if for_new_run { "Start a new run from" } else { "Add an adapter" }, items, !for_new_run)
}

/// Asks where to export. It suggests the first path in the experiment's `exports` folder that does not exist yet.
pub fn export_path(experiment: &Experiment, format: Format) -> Dialog {
    let suffix = match format {
        Format::Peft => "-lora",
        Format::GgufAdapter => ".gguf",
        Format::Gguf => "-q8_0.gguf",
        Format::Merged => "-merged",
    };
    let numbers = std::iter::once(String::new()).chain((2..).map(|number| format!("-{number}")));
    let mut paths = numbers.map(|number| experiment.root.join("exports").join(experiment.name() + &number + suffix));
    let unused = paths.find(|path| !path.exists()).unwrap_or_default();
    Dialog::input(InputPurpose::Export(format), display_path(&unused))
}
