//! Carries out the effects that `update` returns. Each is done at once, on the event loop's thread.

use rustix::process::{Signal, getpid, kill_process};

use super::{
    dialogs,
    editor::edit,
    session::{Session, local_worker_socket},
    watcher::settings_files,
};
use crate::{
    data::own_files,
    engine::{protocol::Command, request_stop},
    error::{Error, Result},
    files::{Repo, absolute, append_line},
    serve,
    tui::{
        dialog::Dialog,
        message::{Effect, LiveEdit, Message},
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
            Some(Message::MixSaved(mix.save(&experiment.mix_file(), &experiment.root).map(|()| mix)))
        }
        Effect::AppendRow(file, row) => {
            Some(Message::RowAppended(file, append_line(&experiment.root.join(file), &row.to_string()).map(|()| row)))
        }
        Effect::Serve(port) => {
            let api_key = std::env::var(serve::API_KEY_VARIABLE).ok();
            session.send(Command::Serve(Some(serve::Options { host: serve::LOOPBACK.into(), port, api_key })));
            None
        }
        Effect::PickCheckpoint { run, for_new_run } => {
            Some(Message::ShowDialog(dialogs::checkpoint_picker(experiment, run.as_deref(), for_new_run)))
        }
        Effect::ResolveAdapter(name) => Some(Message::AdapterResolved(Repo::resolve(".".as_ref(), &name))),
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
