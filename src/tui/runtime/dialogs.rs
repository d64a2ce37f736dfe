//! Builds the dialogs whose content must be read from the disk, which `update` may not do.

use std::path::PathBuf;

use crate::{
    config::Experiment,
    engine::protocol::{Command, Launch},
    export::Format,
    runs::{Record, Status},
    text::display_path,
    tui::dialog::{Dialog, DialogAction, InputPurpose},
};

/// Says why the worker is gone, and offers to resume the run if that was left unfinished. It is `None` if the worker's
/// exit was expected and the run was not cut off.
pub fn worker_lost(run: Option<PathBuf>, cause: &str, exit_expected: bool) -> Option<Dialog> {
    const TITLE: &str = "The background process has ended";
    let is_cut_off = |record: &Record| matches!(record.status, Status::Running | Status::Interrupted);
    let unfinished = run
        .and_then(|run| Some((Record::read(&run).ok()?, run)))
        .filter(|(record, _)| is_cut_off(record) || !exit_expected && record.status != Status::Finished);
    let Some((Record { step, total_steps, .. }, run)) = unfinished else {
        return (!exit_expected)
            .then(|| Dialog::error(TITLE, format_args!("{cause}\n\nClosing this starts another."), Vec::new()));
    };
    let text = format!(
        "{cause}\n\n{} is saved up to step {step} of {total_steps}, and resumes exactly from there.",
        display_path(&run)
    );
    Some(Dialog::error(TITLE, text, vec![('r', "resume", DialogAction::Send(Command::Launch(Launch::Resume(run))))]))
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
