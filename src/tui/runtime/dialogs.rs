//! Builds the dialogs whose content must be read from the disk, which `update` may not do.

use std::path::PathBuf;

use crate::{
    config::Experiment,
    engine::protocol::{Command, Launch},
    export::Format,
    runs::{Record, Status},
    text::display_path,
    tui::dialog::{Choice, Dialog, DialogAction, InputPurpose},
};

/// Says why the worker is gone, and offers to resume the run if that was left unfinished. It is `None` if the worker's
/// exit was expected and the run was not cut off.
pub fn worker_lost(run: Option<PathBuf>, cause: &str, exit_expected: bool) -> Option<Dialog> {
    const TITLE: &str = "The background process has ended";

    if let Some(run) = run
        && let Ok(Record { status, step, total_steps, .. }) = Record::read(&run)
    {
        let is_cut_off = matches!(status, Status::Running | Status::Interrupted);
        let is_unexpectedly_unfinished = !exit_expected && status != Status::Finished;
        if is_cut_off || is_unexpectedly_unfinished {
            let folder = display_path(&run);
            let text = format!(
                "{cause}\n\n{folder} is saved up to step {step} of {total_steps}, and resumes exactly from there."
            );
            let resume = DialogAction::Send(Command::Launch(Launch::Resume(run)));
            return Some(Dialog::error(TITLE, text, vec![Choice::new('r', "resume", resume)]));
        }
    }

    if exit_expected {
        return None;
    }
    Some(Dialog::error(TITLE, format_args!("{cause}\n\nClosing this starts another."), Vec::new()))
}

/// Asks where to export. It suggests the first path in the experiment's `exports` folder that does not exist yet.
pub fn export_path(experiment: &Experiment, format: Format) -> Dialog {
    let suffix = match format {
        Format::Peft => "-lora",
        Format::GgufAdapter => ".gguf",
        Format::Gguf => "-q8_0.gguf",
        Format::Merged => "-merged",
    };
    let exports = experiment.root.join("exports");
    let name = experiment.name();

    let mut path = exports.join(format!("{name}{suffix}"));
    let mut number = 1;
    while path.exists() {
        number += 1;
        path = exports.join(format!("{name}-{number}{suffix}"));
    }
    Dialog::input(InputPurpose::Export(format), display_path(&path))
}
