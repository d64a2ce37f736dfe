//! Carries out the effects that `update` returns. Each is done at once, on the event loop's thread, except for
//! queueing a grid, which hashes the data.

use std::path::{Path, PathBuf};

use rustix::process::{Signal, getpid, kill_process};

use super::{
    dialogs,
    editor::edit,
    paths,
    session::{Session, Wakeup, local_worker_socket},
    watcher::settings_files,
};
use crate::{
    data::{data_extension, own_files},
    engine::{protocol::Command, request_stop},
    error::{Error, Result, input_error},
    files::{absolute, append_line},
    queue::Queue,
    runs::{self, Record},
    serve,
    text::display_path,
    tui::{
        dialog::Dialog,
        message::{Effect, LiveEdit, Message, RunUpdate},
        state::State,
        theme::Theme,
    },
};

/// Carries out an effect, and returns the message that answers it, if any. It fails only if the terminal is gone.
pub(super) fn execute(session: &mut Session, effect: Effect) -> std::io::Result<Option<Message>> {
    let experiment = &session.state.experiment;
    Ok(match effect {
        Effect::Send(command) => {
            session.send(command);
            None
        }
        Effect::Connect(socket) => {
            session.connect(socket);
            None
        }
        Effect::FindLocalWorker(record) => local_worker_socket(&record).map(Message::LocalWorkerFound),
        Effect::ReportWorkerLost { run, cause, exit_expected } => {
            Some(dialogs::worker_lost(run, &cause, exit_expected).map_or(Message::Reconnect, Message::ShowDialog))
        }
        Effect::SaveMix(mix) => {
            Some(Message::MixSaved(mix.save(&experiment.mix_file(), &experiment.root).map(|()| *mix)))
        }
        Effect::AppendRow(file, row) => {
            Some(Message::RowAppended(file, append_line(&experiment.root.join(file), &row.to_string()).map(|()| row)))
        }
        Effect::Serve(port) => {
            let api_key = std::env::var(serve::API_KEY_VARIABLE).ok();
            session.send(Command::Serve(Some(serve::Options { host: serve::LOOPBACK.into(), port, api_key })));
            None
        }
        Effect::PickCheckpoint { run, path_use, first } => {
            let only = |run: PathBuf| vec![(run.clone(), Record::read(&run))];
            let runs = run.map_or_else(|| runs::list(&experiment.train.output_dir), only);
            Some(Message::ShowDialog(paths::checkpoint_picker(runs, path_use, first)))
        }
        Effect::ResolvePath(path_use, typed) => Some(paths::resolve(path_use, &typed)),
        Effect::CompletePath(typed) => Some(Message::PathsCompleted(paths::completions(&typed))),
        Effect::Enqueue { axes, halve_at } => {
            let (experiment, wakeups) = (experiment.clone(), session.wakeups.clone());
            let submit = move || Message::Enqueued(Queue::submit(&experiment, &axes, &halve_at));
            std::thread::spawn(move || drop(wakeups.send(Wakeup::Message(submit()))));
            None
        }
        Effect::MoveQueued(run, by) => Some(edit_queue(&session.state, |queue| queue.move_by(&run, by))),
        Effect::CancelQueued(run) => Some(edit_queue(&session.state, |queue| queue.cancel(&run))),
        Effect::EditRow(file, _) if !is_plain_text(&file) => {
            error_dialog("The editor did not run", Err(input_error!("{} is not a text file", display_path(&file))))
        }
        Effect::EditRow(file, line) => {
            error_dialog("The editor did not run", session.screen.with_normal_terminal(|| edit(&file, Some(line)))?)
        }
        Effect::AskExportPath(format) => Some(Message::ShowDialog(dialogs::export_path(experiment, format))),
        Effect::ResolveExportPath(format, path) => Some(Message::ExportPathResolved(format, absolute(path))),
        Effect::ResolveLiveEdit(edit) => Some(resolve_live_edit(&session.state, edit)),
        Effect::StopViaFile(run) => error_dialog("The run was not stopped", request_stop(&run)),
        Effect::OpenEditor { problem, selected } => {
            let editable = [settings_files(&session.state), own_files(experiment)].concat();
            let (file, line) = problem.filter(|(file, _)| editable.contains(file)).unwrap_or(selected);
            error_dialog("The editor did not run", session.screen.with_normal_terminal(|| edit(&file, line))?)
        }
        Effect::LoadTheme(name) => Some(Message::ThemeLoaded(Theme::load(&name))),
        Effect::OpenOfflineExample => error_dialog("The example did not open", open_offline_example(session)),
        Effect::Suspend => {
            session.screen.with_normal_terminal(|| _ = kill_process(getpid(), Signal::STOP))?;
            None
        }
        Effect::Redraw => {
            session.screen.invalidate();
            None
        }
        // The event loop returns on this effect, and does not pass it here.
        Effect::Quit(_) => None,
    })
}

/// Whether an editor can show a data file, as it cannot one that is compressed or in Parquet.
fn is_plain_text(file: &Path) -> bool {
    let ending = file.extension().map(|ending| ending.to_string_lossy().to_lowercase());
    data_extension(file).is_some_and(|kind| kind != "parquet" && ending.as_deref() == Some(kind))
}

/// Changes the experiment's queue, and answers with its entries.
fn edit_queue(state: &State, edit: impl FnOnce(&Queue) -> Result<()>) -> Message {
    let queue = Queue::of(&state.experiment.train.output_dir);
    match edit(&queue).and_then(|()| queue.entries()) {
        Ok(entries) => Message::Runs(RunUpdate::Queue(entries, queue.other_host())),
        Err(error) => Message::ShowDialog(Dialog::error("The queue was not changed", error, Vec::new())),
    }
}

/// Applies a live edit to a copy of the config of the run that is training.
pub fn resolve_live_edit(state: &State, edit: LiveEdit) -> Message {
    let running = state.worker.run_config.as_ref().filter(|_| state.active_run().is_some());
    let edited = running.and_then(|running| running.overridden(edit.settings.clone()).ok());
    Message::LiveEditResolved(edit, edited.map(Box::new))
}

/// Writes the example that needs no download, and replaces the state with a new one for it.
fn open_offline_example(session: &mut Session) -> Result<()> {
    let Some(make_example) = session.offline.take() else { return Ok(()) };
    let (experiment, mix) = make_example()?;
    session.state = State::new(experiment, mix, session.state.theme.clone(), session.state.mixer_state.author);
    session.open_experiment(None, false);
    Ok(())
}

/// The message that shows a failure under this title. A success needs no message.
fn error_dialog(title: &str, result: Result<(), Error>) -> Option<Message> {
    result.err().map(|error| Message::ShowDialog(Dialog::error(title, error, Vec::new())))
}
