//! Applies a message to the state, and returns the effects that the runtime is to carry out.
//!
//! Nothing in this folder touches a file, a socket or the terminal. Each file adds the methods for one subject to
//! `Update`, and this one sends each message to its method.

mod actions;
mod chat;
mod config;
mod connection;
mod context;
mod dialog_keys;
mod export;
mod files;
mod grid;
mod input;
mod lists;
mod mixer;
mod mouse;
mod named_mixes;
mod palette;
mod paths;
mod queue;
mod quit;
mod results;
mod runs;
mod sets;
mod training;
mod worker;

use super::{
    click::ClickTargets,
    message::{Effect, Message},
    state::State,
};
use context::Update;

/// Applies one message. `click_targets` are those of the frame on screen, and give a mouse event its meaning.
pub fn update(state: &mut State, message: Message, click_targets: &ClickTargets) -> Vec<Effect> {
    let mut update = Update { sent: state.mixer_state.clone(), state, effects: Vec::new() };

    match message {
        Message::Input(event) => update.handle_input(event, click_targets),
        Message::Worker(incoming) => update.handle_worker(incoming),
        Message::Runs(event) => update.handle_run_update(event),
        Message::ConfigLoaded(loaded) => update.config_loaded(*loaded),
        Message::MixLoaded(loaded) => update.mix_loaded(loaded),
        Message::ThemeLoaded(loaded) => update.theme_loaded(loaded),
        Message::MixSaved(saved) => update.mix_saved(saved),
        Message::NamedMixSaved(name, backup) => update.named_mix_saved(&name, backup),
        Message::NamedMixLoaded(mix) => update.named_mix_loaded(*mix),
        Message::RowAppended(file, row) => update.row_appended(file, row),
        Message::ShowDialog(dialog) => update.show_dialog(dialog),
        Message::PathResolved(path_use, path) => update.use_path(path_use, path),
        Message::MixChosen(side, scored) => update.score(side, scored),
        Message::PathsCompleted(paths) => update.show_completions(paths),
        Message::Enqueued(added) => update.enqueued(added),
        Message::ExportPathResolved(format, out) => update.export(format, out),
        Message::LiveEditResolved(edit, edited) => update.live_edit_resolved(edit, edited.as_deref()),
        Message::LocalWorkerFound(socket) => update.attach_to_worker(socket),
        Message::Reconnect => update.reconnect_if_lost(),
        Message::Tick => {}
    }

    update.finish();
    update.effects
}
