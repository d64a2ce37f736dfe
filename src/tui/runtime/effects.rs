//! Carries out the effects that `update` returns. Each is done at once, on the event loop's thread, except for
//! queueing a grid and fusing, which read all the data.

use std::{io, path::PathBuf};

use rustix::process::{Signal, getpid, kill_process};
use serde_json::Value;

use super::{
    dialogs, editor, fusion, named_mixes, paths,
    terminal::Screen,
    watcher::settings_files,
    workbench::{Wakeup, Workbench, local_worker_socket},
};
use crate::{
    config::{Experiment, Mix},
    data::{is_plain_text, own_files},
    engine::{protocol::Command, request_stop},
    error::{Error, Result, input_error},
    files::{absolute, append_json_row},
    queue::{GridUse, Queue, StopAt},
    report::Silent,
    runs::{self, ListedRun, Record},
    serve,
    text::display_path,
    tui::{
        dialog::{Dialog, PathUse, PickerItem},
        message::{Effect, FileLocation, LiveEdit, Message, RunUpdate},
        state::{MixOnConnect, State, UNSAVED_FILE},
        theme::Theme,
    },
};

const EDITOR_FAILED: &str = "The editor did not run";

/// Carries out an effect, and returns the message that answers it, if any. It fails only if the terminal is gone.
pub(super) fn execute(workbench: &mut Workbench, effect: Effect) -> io::Result<Option<Message>> {
    let state = &workbench.state;
    let experiment = &state.experiment;
    let answer = match effect {
        Effect::Send(command) => {
            workbench.send(command);
            None
        }
        Effect::Connect(socket) => {
            workbench.connect(socket);
            None
        }
        Effect::FindLocalWorker(record) => local_worker_socket(&record).map(Message::LocalWorkerFound),
        Effect::ReportWorkerLost { run, cause, exit_expected } => {
            match dialogs::worker_lost(run, &cause, exit_expected) {
                Some(dialog) => Some(Message::ShowDialog(dialog)),
                // The worker ended as expected and cut no run off, so another starts without a word to the user.
                None => Some(Message::Reconnect),
            }
        }
        Effect::SaveMix(mix) => Some(Message::MixSaved(save_mix(experiment, *mix))),
        Effect::SaveNamedMix(name, mix) => Some(named_mixes::save(experiment, name, &mix)),
        Effect::PickNamedMix => Some(Message::ShowDialog(named_mixes::picker(experiment))),
        Effect::ReadNamedMix(name, side) => Some(named_mixes::read(experiment, &name, side)),
        Effect::Fuse(mix) => {
            fuse_in_background(workbench, *mix);
            None
        }
        Effect::AppendRow(file, row) => Some(Message::RowAppended(file, append_row(experiment, file, row))),
        Effect::Serve(port) => {
            start_server(workbench, port);
            None
        }
        Effect::PickCheckpoint { run, path_use, first: leading_items } => {
            Some(pick_checkpoint(experiment, run, path_use, leading_items))
        }
        Effect::ResolvePath(path_use, typed) => Some(paths::resolve(path_use, &typed)),
        Effect::CompletePath(typed) => Some(Message::PathsCompleted(paths::completions(&typed))),
        Effect::Enqueue { axes, halve_at } => {
            enqueue_in_background(workbench, axes, halve_at);
            None
        }
        Effect::MoveQueued(run, by) => Some(edit_queue(experiment, |queue| queue.move_by(&run, by))),
        Effect::CancelQueued(run) => Some(edit_queue(experiment, |queue| queue.cancel(&run))),
        Effect::EditRow(file, line) => edit_row(&mut workbench.screen, file, line)?,
        Effect::AskExportPath(format) => Some(Message::ShowDialog(dialogs::export_path(experiment, format))),
        Effect::ResolveExportPath(format, path) => Some(Message::ExportPathResolved(format, absolute(path))),
        Effect::ResolveLiveEdit(edit) => Some(resolve_live_edit(state, edit)),
        Effect::StopViaFile(run) => report_if_failed("The run was not stopped", request_stop(&run)),
        Effect::OpenEditor { problem, selected } => edit_settings(workbench, problem, selected)?,
        Effect::LoadTheme(name) => Some(Message::ThemeLoaded(Theme::load(&name))),
        Effect::OpenOfflineExample => report_if_failed("The example did not open", open_offline_example(workbench)),
        Effect::Suspend => {
            suspend(&mut workbench.screen)?;
            None
        }
        Effect::Redraw => {
            workbench.screen.invalidate();
            None
        }
        // The event loop returns on this effect, and does not pass it here.
        Effect::Quit(_) => None,
    };
    Ok(answer)
}

/// Writes mix.yaml, and returns the mix that was written.
fn save_mix(experiment: &Experiment, mix: Mix) -> Result<Mix> {
    mix.save(&experiment.mix_file(), &experiment.root)?;
    Ok(mix)
}

/// Appends a row to a file in the experiment's folder, and returns the row.
fn append_row(experiment: &Experiment, file: &str, row: Value) -> Result<Value> {
    append_json_row(&experiment.root.join(file), &row)?;
    Ok(row)
}

/// Appends Chat's unsaved corrections to a file of their own, when there is no asking the user about them. Returns what
/// to tell the user, if there were any.
pub(super) fn rescue_corrections(state: &State) -> Option<String> {
    let pairs = state.chat.unsaved_pairs();
    if pairs.is_empty() {
        return None;
    }

    let file = state.experiment.root.join(UNSAVED_FILE);
    for pair in &pairs {
        if let Err(error) = append_json_row(&file, pair) {
            let rows: Vec<_> = pairs.iter().map(Value::to_string).collect();
            return Some(format!("{error}\nThese are the corrections that were not saved:\n{}", rows.join("\n")));
        }
    }
    Some(format!("Chat's unsaved corrections are in {}, as preference pairs.", display_path(&file)))
}

fn start_server(workbench: &Workbench, port: u16) {
    let api_key = std::env::var(serve::API_KEY_VARIABLE).ok();
    let options = serve::Options { host: serve::LOOPBACK.into(), port, api_key };
    workbench.send(Command::Serve(Some(options)));
}

/// Answers with a picker of the `leading_items`, and then of the checkpoints of one run, or with `None` of all runs.
fn pick_checkpoint(
    experiment: &Experiment,
    run: Option<PathBuf>,
    path_use: PathUse,
    mut leading_items: Vec<PickerItem>,
) -> Message {
    if let PathUse::Results(side) = path_use
        && run.is_none()
    {
        leading_items.extend(named_mixes::items(experiment, Some(side)));
    }

    let mut runs = match run {
        Some(folder) => match Record::read(&folder) {
            Ok(record) => vec![ListedRun { folder, record }],
            // An unreadable run is left out, as it is among all runs. The picker still takes a typed path.
            Err(_) => Vec::new(),
        },
        None => runs::readable_runs(&experiment.train.output_dir),
    };
    runs::put_default_first(&mut runs);
    Message::ShowDialog(paths::checkpoint_picker(runs, path_use, leading_items))
}

fn enqueue_in_background(workbench: &Workbench, axes: Vec<String>, halve_at: Vec<StopAt>) {
    let experiment = workbench.state.experiment.clone();
    let wakeups = workbench.wakeups.clone();
    std::thread::spawn(move || {
        let added = Queue::submit(&experiment, &axes, GridUse::Ranked { halve_at: &halve_at }, &Silent);
        let _ = wakeups.send(Wakeup::Message(Message::Enqueued(added)));
    });
}

fn fuse_in_background(workbench: &Workbench, mix: Mix) {
    let experiment = workbench.state.experiment.clone();
    let wakeups = workbench.wakeups.clone();
    std::thread::spawn(move || {
        let dialog = fusion::write(&experiment, &mix);
        let _ = wakeups.send(Wakeup::Message(Message::ShowDialog(dialog)));
    });
}

/// Changes the experiment's queue, and answers with its entries.
fn edit_queue(experiment: &Experiment, edit: impl FnOnce(&Queue) -> Result<()>) -> Message {
    let queue = Queue::of(&experiment.train.output_dir);
    match edit(&queue).and_then(|()| queue.entries()) {
        Ok(entries) => Message::Runs(RunUpdate::Queue { entries, host: queue.other_host() }),
        Err(error) => error_message("The queue was not changed", error),
    }
}

fn edit_row(screen: &mut Screen, file: PathBuf, line: usize) -> io::Result<Option<Message>> {
    if !is_plain_text(&file) {
        let error = input_error!("{} is not a text file", display_path(&file));
        return Ok(Some(error_message(EDITOR_FAILED, error)));
    }
    run_editor(screen, &FileLocation { file, line: Some(line) })
}

/// Opens the editor at `problem` if that is in one of the experiment's own files, or else at `selected`.
fn edit_settings(
    workbench: &mut Workbench,
    problem: Option<FileLocation>,
    selected: FileLocation,
) -> io::Result<Option<Message>> {
    let mut editable = settings_files(&workbench.state);
    editable.extend(own_files(&workbench.state.experiment));

    let location = match problem {
        Some(problem) if editable.contains(&problem.file) => problem,
        _ => selected,
    };
    run_editor(&mut workbench.screen, &location)
}

fn run_editor(screen: &mut Screen, location: &FileLocation) -> io::Result<Option<Message>> {
    let edited = screen.with_normal_terminal(|| editor::edit(&location.file, location.line))?;
    Ok(report_if_failed(EDITOR_FAILED, edited))
}

/// Gives the terminal to the shell, and stops the process until the shell continues it.
pub(super) fn suspend(screen: &mut Screen) -> io::Result<()> {
    screen.with_normal_terminal(|| {
        let _ = kill_process(getpid(), Signal::STOP);
    })
}

/// Applies a live edit to a copy of the config of the run that is training, so that `update` can see whether it would
/// end the run or remove checkpoints.
pub fn resolve_live_edit(state: &State, edit: LiveEdit) -> Message {
    // `update` needs only to know that there is no valid result, and then sends none of the settings.
    let edited = state.active_run_config().and_then(|running| running.overridden(edit.settings.clone()).ok());
    Message::LiveEditResolved(edit, edited.map(Box::new))
}

/// Writes the example that needs no download, and replaces the state with a new one for it.
fn open_offline_example(workbench: &mut Workbench) -> Result<()> {
    // The example is offered only once. Taking its maker also withdraws the offer from the new state.
    let Some(make_example) = workbench.make_offline_example.take() else { return Ok(()) };
    let (experiment, mix) = make_example()?;

    let rescued = rescue_corrections(&workbench.state);
    let theme = workbench.state.theme.clone();
    // This id tells this viewer's changes of the mix from other viewers'.
    let viewer_id = workbench.state.mixer_state.author;
    workbench.state = State::new(experiment, mix, theme, viewer_id);
    workbench.state.messages.extend(rescued);
    workbench.open_experiment(None, MixOnConnect::TakeShared);
    Ok(())
}

/// The message that shows a failure under this title. A success needs no message.
fn report_if_failed(title: &str, result: Result<()>) -> Option<Message> {
    result.err().map(|error| error_message(title, error))
}

fn error_message(title: &str, error: Error) -> Message {
    Message::ShowDialog(Dialog::error(title, error, Vec::new()))
}
