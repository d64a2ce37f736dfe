//! Handles the keys of the Runs view, and what the follower thread reads from the run folders.

use std::path::PathBuf;

use super::{context::Update, training::ANOTHER_RUN};
use crate::{
    eval::Side,
    tui::{
        action::{RunAction, View},
        dialog::PathUse,
        message::{Effect, RunUpdate},
        state::FollowedRun,
        worker_state::{ConnectionState, WorkerState},
    },
};

impl Update<'_> {
    /// Acts on the selected run. It does nothing if the list is empty.
    pub(super) fn handle_run_action(&mut self, action: RunAction) {
        let state = &mut *self.state;
        let Some((run, record)) = state.sorted_runs().get(state.list().cursor).map(|found| (*found).clone()) else {
            return;
        };
        match action {
            RunAction::Sort => state.run_order = state.run_order.next(),
            RunAction::Mark if state.marked.contains(&run) => state.marked.retain(|marked| *marked != run),
            RunAction::Mark => state.marked.push(run),
            RunAction::Resume => self.resume(run, record.status),
            RunAction::Branch if state.active_run().is_some() => state.show_toast(ANOTHER_RUN),
            RunAction::Branch => self.pick_checkpoint_of(run, PathUse::NewRun),
            RunAction::Load => self.pick_checkpoint_of(run, PathUse::Adapter),
            RunAction::Results => self.pick_checkpoint_of(run, PathUse::Results(Side::Judged)),
            RunAction::Attach => {
                state.view = View::Train;
                let is_own = state.worker.run.as_ref().is_some_and(|own| own.folder == run);
                let kept = state.followed.take().filter(|followed| followed.run == run);
                state.followed = kept.or(Some(FollowedRun { run, record: None })).filter(|_| !is_own);
                if state.followed.is_some() {
                    self.effects.push(Effect::FindLocalWorker(record.into()));
                }
            }
        }
    }

    fn pick_checkpoint_of(&mut self, run: PathBuf, path_use: PathUse) {
        self.effects.push(Effect::PickCheckpoint { run: Some(run), path_use, first: Vec::new() });
    }

    /// Leaves the present worker for the one at `socket`, which is training the run that the user chose.
    pub(super) fn attach_to_worker(&mut self, socket: PathBuf) {
        self.state.connection = ConnectionState::Connecting { is_own: false, overrides_shared_mix: false };
        self.state.worker = WorkerState::default();
        self.effects.push(Effect::Connect(Some(socket)));
        self.configure(Vec::new());
    }

    /// Stores what the follower thread has read.
    pub(super) fn handle_run_update(&mut self, event: RunUpdate) {
        let state = &mut *self.state;
        match event {
            RunUpdate::Curves(run, curves) => drop(state.curves.insert(run, *curves)),
            RunUpdate::Record(run, record, checkpoints) => {
                if let Some(followed) = state.followed.as_mut().filter(|followed| followed.run == run) {
                    followed.record = Some((*record.clone(), checkpoints.clone()));
                }
            }
            RunUpdate::List(runs) => {
                // The selection stays on its run when others come or go.
                let view = View::Runs as usize;
                let selected = state.sorted_runs().get(state.lists[view].cursor).map(|(run, _)| run.clone());
                let before = state.runs.as_ref().map(Vec::len);
                let place_in_queue = before
                    .and_then(|count| state.lists[view].cursor.checked_sub(count))
                    .filter(|_| !state.queue.is_empty());
                let queued = place_in_queue.map(|place| runs.len() + place);
                state.runs = Some(runs);
                let own = state.sorted_runs().iter().position(|(run, _)| Some(run) == selected.as_ref());
                state.lists[view].cursor = own.or(queued).unwrap_or(0);
            }
            RunUpdate::Queue(entries, host) => self.queue_read(entries, host),
        }
    }
}
