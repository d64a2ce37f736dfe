//! Handles the keys that add runs to the queue, reorder them and cancel them.

use super::{context::Update, training::NO_TRAIN_FILE};
use crate::{
    error::{Result, input_error},
    queue::{Entry, EntryState, split_axes},
    text::plural,
    tui::{
        action::{QueueAction, View},
        dialog::{Dialog, DialogAction, InputPurpose},
        message::Effect,
        state::WatchedFile,
    },
};

/// The word of a typed grid that says where to halve it.
const HALVE_AT: &str = "halve_at=";

impl Update<'_> {
    pub(super) fn handle_queue_action(&mut self, action: QueueAction) {
        let state = &mut *self.state;
        match (action, state.selected_entry().cloned()) {
            (QueueAction::Add, _) if state.experiment.file().is_none() => state.show_toast(NO_TRAIN_FILE),
            (QueueAction::Add, _) => match state.file_errors.get(&WatchedFile::Config).cloned() {
                Some(problem) => self.show_dialog(Dialog::error("The config is broken", problem, Vec::new())),
                None => self.show_dialog(Dialog::input(InputPurpose::Queue, "")),
            },
            (_, None) => state.show_toast("select a run in the queue first, or press Q to queue one"),
            (QueueAction::Move(by), Some(entry)) => self.effects.push(Effect::MoveQueued(entry.point.run, by)),
            (QueueAction::Cancel, Some(Entry { point, state: EntryState::Started(_), .. })) => {
                let text = format!("{} is training. It is saved first, and can be resumed.", point.label);
                self.show_dialog(Dialog::message(
                    "Stop the run?",
                    text,
                    vec![('y', "stop", DialogAction::CancelQueued(point.run))],
                ));
            }
            (QueueAction::Cancel, Some(entry)) => self.effects.push(Effect::CancelQueued(entry.point.run)),
        }
    }

    /// Queues the grid that was typed, or with no text the config as it is.
    pub(super) fn enqueue(&mut self, text: &str) -> Result<()> {
        let (halving, axes): (Vec<_>, Vec<_>) =
            split_axes(text).into_iter().partition(|word| word.starts_with(HALVE_AT));
        let places = halving.iter().flat_map(|word| word[HALVE_AT.len()..].split(','));
        let halve_at = places.map(|place| place.parse().map_err(|why| input_error!("{why}"))).collect::<Result<_>>()?;
        self.effects.push(Effect::Enqueue { axes, halve_at });
        Ok(())
    }

    pub(super) fn enqueued(&mut self, added: Result<usize>) {
        match added {
            Ok(0) => self.state.show_toast("those runs are queued or done already"),
            Ok(count) => self.state.show_toast(format!("queued {}; press 6 to see the queue", plural(count, "run"))),
            Err(error) => self.show_dialog(Dialog::error("Nothing was queued", error, Vec::new())),
        }
    }

    /// Takes the queue as it is now. The selection stays on its entry.
    pub(super) fn queue_read(&mut self, entries: Vec<Entry>, host: Option<String>) {
        let state = &mut *self.state;
        let selected = state.selected_entry().map(|entry| &entry.point.run);
        if let Some(index) = entries.iter().position(|entry| Some(&entry.point.run) == selected) {
            state.lists[View::Runs as usize].cursor = state.runs.as_ref().map_or(0, Vec::len) + index;
        }
        let has_just_failed = |entry: &&Entry| {
            !entry.is_open() && state.queue.iter().any(|before| before.is_open() && before.point.run == entry.point.run)
        };
        if let Some(failed) = entries.iter().find(has_just_failed) {
            state.show_toast(format!("the queued run {} has failed; press 6 to see why", failed.point.label));
        }
        (state.queue, state.queue_host) = (entries, host);
    }
}
