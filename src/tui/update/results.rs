//! Handles the keys of the Results view, and the pages of rows that the worker sends for it.

use std::path::PathBuf;

use super::context::Update;
use crate::{
    config::Mix,
    data::Split,
    engine::protocol::{Command, Phase, ResultsPage, RowProbe, Scored},
    eval::{Order, RowFilter, Side},
    queue::Entry,
    runs::Status,
    tui::{
        action::{ResultsAction, View},
        dialog::{Dialog, DialogAction, PathUse, PickerItem},
        message::Effect,
        state::State,
        worker_state::ConnectionState,
    },
};

impl Update<'_> {
    pub(super) fn handle_results_action(&mut self, action: ResultsAction) {
        let state = &mut *self.state;
        let row = state.result_row(state.list().cursor).cloned();
        let results = &mut state.results;
        match (action, row) {
            (ResultsAction::Sort, _) => {
                results.order = match results.order {
                    Order::File => Order::Loss,
                    Order::Loss => Order::Change,
                    Order::Change => Order::File,
                };
                state.list_mut().cursor = 0;
            }
            (ResultsAction::Filter, _) => {
                results.filter = match results.filter {
                    RowFilter::All => RowFilter::Wrong,
                    RowFilter::Wrong => RowFilter::Worse,
                    RowFilter::Worse => RowFilter::All,
                };
                state.list_mut().cursor = 0;
            }
            (ResultsAction::Set(by), _) => {
                let Some(sets) = state.worker.results.as_ref().map(|page| &page.sets).filter(|sets| !sets.is_empty())
                else {
                    return;
                };
                let index = sets.iter().position(|name| Some(name) == results.comparison.set.as_ref()).unwrap_or(0);
                results.comparison.set =
                    Some(sets[(index as isize + by).rem_euclid(sets.len() as isize) as usize].clone());
            }
            (ResultsAction::ToggleMetrics, _) => {
                (results.shows_metrics, results.metrics_scroll) = (!results.shows_metrics, 0)
            }
            (ResultsAction::Choose(side), _) => {
                let first = mix_choices(state, side);
                self.effects.push(Effect::PickCheckpoint { run: None, path_use: PathUse::Results(side), first });
            }
            (ResultsAction::Probe | ResultsAction::Edit, None) => state.show_toast("no row is selected"),
            (ResultsAction::Probe, Some(row)) => {
                let set = state.results_page().map(|page| page.set.clone()).unwrap_or_default();
                state.mixer_state.row =
                    Some(RowProbe { set, sequence: row.sequence, input: row.input, reference: row.reference });
                (state.mixer_state.typed, state.view) = (None, View::Mixer);
            }
            (ResultsAction::Edit, Some(row)) => self.edit_row(row.file, row.line),
        }
    }

    /// Opens a row in the editor. It asks first if that would keep a run from being resumed or started.
    fn edit_row(&mut self, file: PathBuf, line: usize) {
        let state = &*self.state;
        let is_split = |page: &ResultsPage| [Split::Train.name(), Split::Val.name()].contains(&&*page.set);
        let is_unfinished = state.shown_run().is_some_and(|run| run.phase != Phase::Ended(Status::Finished));
        let edit = DialogAction::EditRow(file, line);
        if !state.results_page().is_some_and(is_split) || !is_unfinished && !state.queue.iter().any(Entry::is_open) {
            return self.handle_dialog_action(edit);
        }
        let text = "A run that is not finished uses these rows. Once they have changed, it cannot be resumed, and a \
                    queued grid cannot go on.";
        self.show_dialog(Dialog::message("Edit the run's data?", text, vec![('y', "edit", edit)]));
    }

    /// Shows the Results view, with this as the model on one side.
    pub(super) fn score(&mut self, side: Side, scored: Scored) {
        self.state.results.comparison.models[side] = scored;
        self.state.view = View::Results;
    }

    /// Stores a page, unless it answers another viewer or an earlier request for other rows.
    pub(super) fn handle_results_page(&mut self, page: ResultsPage) {
        let wanted = self.state.results_request();
        if page.request.comparison == wanted.comparison && page.request.listing == wanted.listing {
            self.state.worker.results = Some(page);
        }
    }

    /// Tells the worker which page the Results view needs, if that has changed.
    pub(super) fn request_results(&mut self) {
        let state = &mut *self.state;
        let is_shown = state.view == View::Results && matches!(state.connection, ConnectionState::Connected { .. });
        let request = is_shown.then(|| state.results_request());
        if std::mem::replace(&mut state.results.sent, request.clone()) != request {
            // It goes before a change of view, so that the worker never begins on the request from last time.
            self.effects.splice(0..0, request.map(|request| Effect::Send(Command::Results(request.into()))));
        }
    }
}

/// The choices of a model other than checkpoints.
fn mix_choices(state: &State, side: Side) -> Vec<PickerItem> {
    let history = &state.history;
    let other = |name: &str, mix: &Mix| Scored::Other(name.into(), mix.clone().into());
    let choices = [
        Some((Scored::Mix, "what the Mixer has")),
        Some((Scored::Base, "the model with no adapter")),
        history.saved.as_ref().map(|mix| (other("saved mix", mix), "what mix.yaml has")),
        history
            .other
            .as_ref()
            .map(|mix| (other(if history.on_b { "mix A" } else { "mix B" }, mix), "the Mixer's other mix")),
    ];
    let item = |(scored, detail): (Scored, &str)| PickerItem {
        label: scored.name().into(),
        detail: detail.into(),
        action: DialogAction::Score(side, scored),
    };
    choices.into_iter().flatten().map(item).collect()
}
