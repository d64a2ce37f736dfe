//! Handles the keys of the Runs view, and what the follower thread reads from the run folders.

use std::path::PathBuf;

use super::{context::Update, training::ANOTHER_RUN};
use crate::{
    eval::Side,
    runs::{ListedRun, Record},
    tui::{
        action::{RunAction, View},
        dialog::PathUse,
        message::{Effect, RunUpdate},
        state::FollowedRun,
    },
};

impl Update<'_> {
    /// Acts on the selected run. It does nothing if the list is empty.
    pub(super) fn handle_run_action(&mut self, action: RunAction) {
        let Some(ListedRun { folder, record }) = self.state.selected_run().cloned() else { return };
        match action {
            RunAction::Sort => self.state.run_order = self.state.run_order.next(),
            RunAction::Mark => self.toggle_mark(folder),
            RunAction::Resume => self.resume(folder, record.status),
            RunAction::Branch if self.state.active_run().is_some() => self.state.show_toast(ANOTHER_RUN),
            RunAction::Branch => self.pick_checkpoint_of(folder, PathUse::NewRun),
            RunAction::Load => self.pick_checkpoint_of(folder, PathUse::Adapter),
            RunAction::Results => self.pick_checkpoint_of(folder, PathUse::Results(Side::Judged)),
            RunAction::Attach => self.open_run(folder, record),
        }
    }

    fn toggle_mark(&mut self, run: PathBuf) {
        if self.state.marked.contains(&run) {
            self.state.marked.retain(|marked| *marked != run);
        } else {
            self.state.marked.push(run);
        }
    }

    fn pick_checkpoint_of(&mut self, run: PathBuf, path_use: PathUse) {
        self.effects.push(Effect::PickCheckpoint { run: Some(run), path_use, first: Vec::new() });
    }

    /// Shows a run in the Train view. Unless it is the worker's, it is followed from its files, and the worker that
    /// trains it is looked for.
    fn open_run(&mut self, folder: PathBuf, record: Record) {
        let state = &mut *self.state;
        state.view = View::Train;

        let is_workers_run = state.worker.run.as_ref().is_some_and(|run| run.folder == folder);
        if is_workers_run {
            state.followed = None;
            return;
        }

        let is_followed = state.followed.as_ref().is_some_and(|followed| followed.folder == folder);
        if !is_followed {
            state.followed = Some(FollowedRun::new(folder));
        }
        self.effects.push(Effect::FindLocalWorker(Box::new(record)));
    }

    /// Stores what the follower thread has read.
    pub(super) fn handle_run_update(&mut self, update: RunUpdate) {
        match update {
            RunUpdate::Curves(folder, curves) => {
                self.state.curves.insert(folder, *curves);
            }
            RunUpdate::Files(folder, files) => {
                if let Some(followed) = &mut self.state.followed
                    && followed.folder == folder
                {
                    followed.files = Some(*files);
                }
            }
            RunUpdate::List(runs) => self.runs_listed(runs),
            RunUpdate::Queue { entries, host } => self.queue_read(entries, host),
        }
    }

    /// Takes the list of runs as it is now. The selection stays on its run, or at its place in the queue.
    fn runs_listed(&mut self, runs: Vec<ListedRun>) {
        let state = &mut *self.state;
        let selected_folder = state.selected_run().map(|run| run.folder.clone());
        // The cursor counts the runs and then the queue's entries, so a cursor past the runs is in the queue.
        let mut place_in_queue = None;
        if let Some(old_runs) = &state.runs
            && !state.queue.is_empty()
        {
            place_in_queue = state.list_of(View::Runs).cursor.checked_sub(old_runs.len());
        }

        state.runs = Some(runs);

        let cursor = match selected_folder {
            Some(folder) => state.sorted_runs().iter().position(|run| run.folder == folder),
            None => place_in_queue.map(|place| state.listed_run_count() + place),
        };
        state.list_of_mut(View::Runs).cursor = cursor.unwrap_or(0);
    }
}
