//! Handles the keys of the Results view, and the pages of rows that the worker sends for it.

use std::path::PathBuf;

use super::context::{Update, step_around};
use crate::{
    data::Split,
    engine::protocol::{Command, ResultsPage, RowProbe, Scored},
    eval::{Order, ResultRow, RowFilter, Side},
    queue::Entry,
    runs::needs_data_files,
    tui::{
        action::{ResultsAction, View},
        dialog::{Choice, Dialog, DialogAction, PathUse, PickerItem},
        message::Effect,
        state::{MixHistory, State},
    },
};

impl Update<'_> {
    pub(super) fn handle_results_action(&mut self, action: ResultsAction) {
        let selected = self.state.result_row(self.state.list().cursor).cloned();
        match (action, selected) {
            (ResultsAction::Sort, _) => self.cycle_row_order(),
            (ResultsAction::Filter, _) => self.cycle_row_filter(),
            (ResultsAction::Set(by), _) => self.cycle_results_set(by),
            (ResultsAction::ToggleMetrics, _) => self.toggle_metrics(),
            (ResultsAction::Choose(side), _) => self.pick_model(side),
            (ResultsAction::Probe, Some(row)) => self.show_row_in_mixer(row),
            (ResultsAction::Edit, Some(row)) => self.edit_row(row.file, row.line),
            (ResultsAction::Probe | ResultsAction::Edit, None) => self.state.show_toast("no row is selected"),
        }
    }

    fn cycle_row_order(&mut self) {
        self.state.results.order = match self.state.results.order {
            Order::File => Order::Loss,
            Order::Loss => Order::Change,
            Order::Change => Order::File,
        };
        self.state.list_mut().cursor = 0;
    }

    fn cycle_row_filter(&mut self) {
        self.state.results.filter = match self.state.results.filter {
            RowFilter::All => RowFilter::Wrong,
            RowFilter::Wrong => RowFilter::Worse,
            RowFilter::Worse => RowFilter::All,
        };
        self.state.list_mut().cursor = 0;
    }

    fn cycle_results_set(&mut self, by: isize) {
        let Some(ResultsPage { sets, .. }) = &self.state.worker.results else { return };
        if sets.is_empty() {
            return;
        }

        let comparison = &mut self.state.results.comparison;
        let index = sets.iter().position(|name| Some(name) == comparison.set.as_ref()).unwrap_or(0);
        let next = step_around(index, by, sets.len());
        comparison.set = Some(sets[next].clone());
    }

    pub(super) fn is_showing_metrics(&self) -> bool {
        self.state.view == View::Results && self.state.results.shows_metrics
    }

    fn toggle_metrics(&mut self) {
        let results = &mut self.state.results;
        results.shows_metrics = !results.shows_metrics;
        results.metrics_scroll = 0;
    }

    pub(super) fn scroll_metrics(&mut self, by: isize) {
        // Only drawing knows how many lines are hidden, so this limit is a rough one.
        let mut line_count = 0;
        if let Some(page) = self.state.results_page() {
            line_count += page.summary.figures.len();
            if let Some(table) = &page.summary.confusion {
                line_count += table.labels.len() + table.other_replies.len();
            }
        }

        let results = &mut self.state.results;
        results.metrics_scroll = results.metrics_scroll.saturating_add_signed(by).min(line_count);
    }

    fn pick_model(&mut self, side: Side) {
        // The picker lists these first, and then the checkpoints of all runs, since it is given no one run.
        let first = mix_choices(&self.state.history, side);
        self.effects.push(Effect::PickCheckpoint { run: None, path_use: PathUse::Results(side), first });
    }

    fn show_row_in_mixer(&mut self, row: ResultRow) {
        let set = self.state.results_page().map(|page| page.set.clone()).unwrap_or_default();
        let probe = RowProbe {
            set,
            sequence: row.sequence,
            later_replies: row.turn_count.saturating_sub(row.turn + 1),
            input: row.input,
            reference: row.reference.content,
        };

        self.state.mixer_state.row = Some(probe);
        // A prompt that the user has typed would be previewed in place of the row.
        self.state.mixer_state.typed = None;
        self.state.view = View::Mixer;
    }

    /// Opens a row in the editor. It asks first if that would keep a run from being resumed or started.
    fn edit_row(&mut self, file: PathBuf, line: usize) {
        if !are_shown_rows_in_use(self.state) {
            self.effects.push(Effect::EditRow(file, line));
            return;
        }

        let text = "A queued run, or an unfinished one of an earlier release, has yet to read these rows. Once they have \
                    changed, it may not be able to go on.";
        let edit = Choice::new('y', "edit", DialogAction::EditRow(file, line));
        self.show_dialog(Dialog::message("Edit the run's data?", text, vec![edit]));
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
        if self.state.view != View::Results || !self.state.is_connected() {
            self.state.results.sent = None;
            return;
        }

        let request = self.state.results_request();
        if self.state.results.sent.as_ref() == Some(&request) {
            return;
        }
        self.state.results.sent = Some(request.clone());
        // It goes before the mixer state, which tells the worker that this view is showing. Otherwise the worker would
        // begin on the request from the last time that it was.
        self.effects.insert(0, Effect::Send(Command::Results(request.into())));
    }
}

/// Whether the Results view shows a split that a run has yet to read from its files.
fn are_shown_rows_in_use(state: &State) -> bool {
    let Some(page) = state.results_page() else { return false };
    if page.set != Split::Train.name() && page.set != Split::Val.name() {
        return false;
    }

    let followed_files = state.followed.as_ref().and_then(|run| run.files.as_ref());
    let followed_run_needs_them = followed_files.is_some_and(|files| needs_data_files(&files.record));
    let listed_run_needs_them = state.runs.iter().flatten().any(|run| needs_data_files(&run.record));
    let has_queued_run = state.queue.iter().any(Entry::is_open);
    followed_run_needs_them || listed_run_needs_them || has_queued_run
}

/// The choices of a model other than checkpoints.
fn mix_choices(history: &MixHistory, side: Side) -> Vec<PickerItem> {
    let mut items = vec![
        model_item(side, Scored::Mix, "what the Mixer has"),
        model_item(side, Scored::Base, "the model with no adapter"),
    ];
    if let Some(mix) = &history.saved {
        let saved = Scored::Other("saved mix".into(), mix.clone().into());
        items.push(model_item(side, saved, "what mix.yaml has"));
    }
    if let Some(mix) = &history.other {
        let name = if history.is_on_second { "mix 1" } else { "mix 2" };
        let other = Scored::Other(name.into(), mix.clone().into());
        items.push(model_item(side, other, "the Mixer's other mix"));
    }
    items
}

fn model_item(side: Side, model: Scored, detail: &str) -> PickerItem {
    let label = model.name().to_owned();
    PickerItem::new(label, detail, DialogAction::Score(side, model))
}
