//! Handles the keys that add runs to the queue, reorder them and cancel them.

use super::{context::Update, training::NO_TRAIN_FILE};
use crate::{
    error::{Result, input_error},
    queue::{Entry, EntryState, split_axes},
    text::plural,
    tui::{
        action::{QueueAction, View},
        dialog::{Choice, Dialog, DialogAction, InputPurpose},
        message::Effect,
        state::WatchedFile,
    },
};

/// The word of a typed grid that says where to halve it.
const HALVE_AT: &str = "halve_at=";

impl Update<'_> {
    pub(super) fn handle_queue_action(&mut self, action: QueueAction) {
        let selected = self.state.selected_entry().cloned();
        match (action, selected) {
            (QueueAction::Add, _) => self.ask_for_grid(),
            (QueueAction::Move(by), Some(entry)) => self.effects.push(Effect::MoveQueued(entry.point.run, by)),
            (QueueAction::Cancel, Some(entry)) => self.cancel_queued(entry),
            (_, None) => self.state.show_toast("select a run in the queue first, or press Q to queue one"),
        }
    }

    fn ask_for_grid(&mut self) {
        if self.state.experiment.train_file().is_none() {
            self.state.show_toast(NO_TRAIN_FILE);
        } else if let Some(problem) = self.state.file_errors.get(&WatchedFile::Config).cloned() {
            self.show_error("The config is broken", problem);
        } else {
            self.show_dialog(Dialog::input(InputPurpose::Queue, ""));
        }
    }

    /// Takes an entry out of the queue. It asks first if its run has started.
    fn cancel_queued(&mut self, entry: Entry) {
        if !matches!(entry.state, EntryState::Started(_)) {
            self.effects.push(Effect::CancelQueued(entry.point.run));
            return;
        }

        let text = format!("{} is training. It is saved first, and can be resumed.", entry.point.label);
        let stop = Choice::new('y', "stop", DialogAction::CancelQueued(entry.point.run));
        self.show_dialog(Dialog::message("Stop the run?", text, vec![stop]));
    }

    /// Queues the grid that was typed, or with no text the config as it is.
    pub(super) fn enqueue(&mut self, text: &str) -> Result<()> {
        let mut axes = Vec::new();
        let mut halve_at = Vec::new();
        for word in split_axes(text) {
            if let Some(places) = word.strip_prefix(HALVE_AT) {
                for place in places.split(',') {
                    let stop = place.parse().map_err(|why| input_error!("{why}"))?;
                    halve_at.push(stop);
                }
            } else {
                axes.push(word);
            }
        }

        self.effects.push(Effect::Enqueue { axes, halve_at });
        Ok(())
    }

    pub(super) fn enqueued(&mut self, added: Result<usize>) {
        match added {
            Ok(0) => self.state.show_toast("those runs are queued or done already"),
            Ok(count) => self.state.show_toast(format!("queued {}; press 6 to see the queue", plural(count, "run"))),
            Err(error) => self.show_error("Nothing was queued", error),
        }
    }

    /// Takes the queue as it is now. The selection stays on its entry.
    pub(super) fn queue_read(&mut self, entries: Vec<Entry>, host: Option<String>) {
        let state = &mut *self.state;
        if let Some(selected) = state.selected_entry()
            && let Some(place) = entries.iter().position(|entry| entry.point.run == selected.point.run)
        {
            state.list_of_mut(View::Runs).cursor = state.listed_run_count() + place;
        }

        if let Some(failed) = entries.iter().find(|entry| has_just_failed(entry, &state.queue)) {
            state.show_toast(format!("the queued run {} has failed; press 6 to see why", failed.point.label));
        }

        state.queue = entries;
        state.queue_host = host;
    }
}

/// Whether an entry has failed since the queue was last read. An entry is open until it fails.
fn has_just_failed(entry: &Entry, queue_before: &[Entry]) -> bool {
    let is_this_run_and_open = |before: &Entry| before.is_open() && before.point.run == entry.point.run;
    !entry.is_open() && queue_before.iter().any(is_this_run_and_open)
}
