//! Dispatches actions and the choices made in dialogs. The simple ones are done here, and the rest in the file for
//! their subject.

use super::{context::Update, palette::palette_items};
use crate::{
    config::Mix,
    engine::protocol::{Command, Phase, SetLoss},
    runs::Status,
    tui::{
        action::{Action, View},
        dialog::{Dialog, DialogAction, InputPurpose, PickerItem},
        message::Effect,
        rows,
        theme::BUILT_IN_THEMES,
    },
};

impl Update<'_> {
    /// Does what a key, a click or an entry of the command palette asks for.
    pub(super) fn handle_action(&mut self, action: Action) {
        let state = &mut *self.state;
        match action {
            Action::ShowView(view) => state.view = view,
            Action::CycleView(by) => {
                state.view = View::ALL[(state.view as isize + by).rem_euclid(View::ALL.len() as isize) as usize]
            }
            Action::Train | Action::TrainAnyway | Action::Restart => self.train(action),
            Action::Pause => match state.active_run().filter(|_| state.followed.is_none()).map(|run| run.phase) {
                Some(phase) => self.send(Command::Pause(phase != Phase::Paused)),
                None => state.show_toast("this workbench is not training the run that is shown"),
            },
            Action::Stop => self.stop(),
            Action::ResumeShown => match state.shown_run() {
                Some(run) => {
                    self.resume(run.folder, if let Phase::Ended(status) = run.phase { status } else { Status::Running })
                }
                None => state.show_toast("there is no run to resume"),
            },
            Action::Help => self.show_dialog(Dialog::Help { scroll: 0 }),
            Action::Palette => self.show_dialog(Dialog::picker("Commands", palette_items(), None)),
            Action::Messages => {
                let recent: Vec<_> = state.messages.iter().rev().cloned().collect();
                self.show_dialog(Dialog::message(
                    "Messages, newest first",
                    if recent.is_empty() { "None yet.".into() } else { recent.join("\n") },
                    Vec::new(),
                ));
            }
            Action::Themes => {
                let item = |(name, _): (&str, _)| PickerItem {
                    label: name.into(),
                    detail: String::new(),
                    action: DialogAction::LoadTheme(name.into()),
                };
                self.show_dialog(Dialog::picker("Theme", BUILT_IN_THEMES.map(item).into(), None));
            }
            Action::Quit => self.request_quit(),
            Action::Suspend => self.effects.push(Effect::Suspend),
            Action::Redraw => self.effects.push(Effect::Redraw),
            Action::Cancel if state.worker.working.is_some() => self.send(Command::CancelTask),
            Action::Cancel if state.view == View::Chat && state.chat.is_replying() => self.stop_reply(),
            Action::Cancel if state.view == View::Results && state.results.shows_metrics => {
                state.results.shows_metrics = false
            }
            Action::Cancel => {
                state.mixer_state.row.take_if(|_| state.view == View::Mixer);
                state.list_mut().filter.clear();
                state.toast = None;
                state.mixer_state.typed = state.mixer_state.typed.take().filter(|_| state.view != View::Mixer);
            }
            Action::Move(by) if state.view == View::Results && state.results.shows_metrics => {
                let summary = state.results_page().map(|page| &page.summary);
                let lines = summary.map_or(0, |own| {
                    own.figures.len()
                        + own.confusion.as_ref().map_or(0, |table| table.labels.len() + table.other_replies.len())
                });
                state.results.metrics_scroll = state.results.metrics_scroll.saturating_add_signed(by).min(lines);
            }
            Action::Move(by) => state.list_mut().cursor = state.list().cursor.saturating_add_signed(by),
            Action::ToggleExpanded => self.fold(None),
            Action::SetExpanded(open) => self.fold(Some(open)),
            Action::Filter => {
                let start = state.list().filter.clone();
                self.show_dialog(Dialog::input(InputPurpose::Filter, start));
            }
            Action::Slider(action) => self.handle_slider_action(action),
            Action::Mix(action) => self.handle_mix_action(action),
            Action::Chat(action) => self.handle_chat_action(action),
            Action::Serve if state.worker.serving.is_some() => self.send(Command::Serve(None)),
            Action::Serve => {
                self.show_dialog(Dialog::input(InputPurpose::Port, crate::serve::DEFAULT_PORT.to_string()))
            }
            Action::Split(by) => {
                let count = state.worker.data.as_ref().map_or(1, |data| data.splits.len().max(1));
                state.split = (state.split as isize + by).rem_euclid(count as isize) as usize
            }
            Action::Runs(action) => self.handle_run_action(action),
            Action::Results(action) => self.handle_results_action(action),
            Action::Queue(action) => self.handle_queue_action(action),
            Action::Edit => self.open_editor(),
            Action::Apply => self.apply_pending_edits(),
        }
    }

    /// Does what was chosen in a dialog, which has already been closed.
    pub(super) fn handle_dialog_action(&mut self, action: DialogAction) {
        match action {
            DialogAction::Run(view, action) => {
                self.state.view = view.unwrap_or(self.state.view);
                self.handle_action(action);
            }
            DialogAction::Send(command) => self.send(command),
            DialogAction::UsePath(path_use, path) => self.effects.push(Effect::ResolvePath(path_use, path)),
            DialogAction::Score(side, scored) => self.score(side, scored),
            DialogAction::AskWeight(set) => self.show_dialog(Dialog::input(InputPurpose::Weight(set), "")),
            DialogAction::RemoveSet(set) => self.remove_set(&set),
            DialogAction::CancelQueued(run) => self.effects.push(Effect::CancelQueued(run)),
            DialogAction::Export(format) => self.effects.push(Effect::AskExportPath(format)),
            DialogAction::EditRow(file, line) => self.effects.push(Effect::EditRow(file, line)),
            DialogAction::SaveMix => {
                let known = |set: &SetLoss| Some((set.name.clone(), self.state.mix_loss(set)?));
                let losses = self.state.worker.set_losses.iter().filter_map(known).collect();
                self.effects.push(Effect::SaveMix(Mix { losses, ..self.state.mixer_state.mix.clone() }.into()))
            }
            DialogAction::ClearConversation => self.clear_conversation(),
            DialogAction::DropConversationAndQuit => {
                self.clear_conversation();
                self.request_quit()
            }
            DialogAction::LoadTheme(name) => self.effects.push(Effect::LoadTheme(name)),
            DialogAction::StopViaFile(run) => self.effects.push(Effect::StopViaFile(run)),
            DialogAction::Detach => self.detach(),
            DialogAction::StopAndQuit => self.stop_and_quit(),
            DialogAction::OpenOfflineExample => self.effects.push(Effect::OpenOfflineExample),
        }
    }

    /// Expands or collapses the selected row, or with `None` toggles it. Collapsing a row that is not expanded selects
    /// its parent.
    pub(super) fn fold(&mut self, open: Option<bool>) {
        let tree_rows = rows::tree_rows(self.state);
        let list = self.state.list_mut();
        let Some(tree_row) = tree_rows.get(list.cursor) else { return };
        if tree_row.open.is_some() && tree_row.open != open {
            if !list.toggled.remove(&tree_row.id) {
                list.toggled.insert(tree_row.id.clone());
            }
        } else if open == Some(false) {
            list.cursor =
                tree_rows[..list.cursor].iter().rposition(|above| above.depth < tree_row.depth).unwrap_or(list.cursor);
        }
    }
}
