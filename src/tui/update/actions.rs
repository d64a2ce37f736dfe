//! Dispatches actions and the choices made in dialogs. The simple ones are done here, and the rest in the file for
//! their subject.

use super::{
    context::{Update, step_around},
    palette::palette_items,
};
use crate::{
    engine::protocol::Command,
    serve::DEFAULT_PORT,
    tui::{
        action::{Action, View},
        dialog::{Dialog, DialogAction, InputPurpose, PickerItem},
        message::Effect,
        theme::BUILT_IN_THEMES,
    },
};

impl Update<'_> {
    /// Does what a key, a click or an entry of the command palette asks for.
    pub(super) fn handle_action(&mut self, action: Action) {
        match action {
            Action::ShowView(view) => self.state.view = view,
            Action::CycleView(by) => self.cycle_view(by),
            Action::Train | Action::TrainAnyway | Action::Restart => self.train(action),
            Action::Pause => self.toggle_pause(),
            Action::Stop => self.stop(),
            Action::ResumeShown => self.resume_shown_run(),
            Action::Help => self.show_dialog(Dialog::Help { scroll: 0 }),
            Action::Palette => self.show_dialog(Dialog::picker("Commands", palette_items(), None)),
            Action::Messages => self.show_messages(),
            Action::Themes => self.pick_theme(),
            Action::Quit => self.request_quit(),
            Action::Suspend => self.effects.push(Effect::Suspend),
            Action::Redraw => self.effects.push(Effect::Redraw),
            Action::Cancel => self.cancel(),
            Action::Move(by) if self.is_showing_metrics() => self.scroll_metrics(by),
            Action::Move(by) => self.move_cursor(by),
            Action::ToggleExpanded => self.toggle_row(),
            Action::Expand => self.expand_row(),
            Action::Collapse => self.collapse_row(),
            Action::Filter => self.ask_for_filter(),
            Action::ToggleReasoning => self.state.shows_reasoning = !self.state.shows_reasoning,
            Action::Slider(action) => self.handle_slider_action(action),
            Action::Mix(action) => self.handle_mix_action(action),
            Action::Chat(action) => self.handle_chat_action(action),
            Action::Serve => self.toggle_server(),
            Action::Split(by) => self.cycle_split(by),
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
                if let Some(view) = view {
                    self.state.view = view;
                }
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
            DialogAction::SaveMix => self.save_mix(),
            DialogAction::LoadNamedMix(name) => self.effects.push(Effect::ReadNamedMix(name, None)),
            DialogAction::ScoreNamedMix(side, name) => self.effects.push(Effect::ReadNamedMix(name, Some(side))),
            DialogAction::DropCorrection(action) => self.do_chat_action(action),
            DialogAction::CancelCorrection => self.close_chat_editor(),
            DialogAction::DropConversationAndQuit => {
                self.clear_conversation();
                self.request_quit();
            }
            DialogAction::LoadTheme(name) => self.effects.push(Effect::LoadTheme(name)),
            DialogAction::StopViaFile(run) => self.effects.push(Effect::StopViaFile(run)),
            DialogAction::Detach => self.detach(),
            DialogAction::StopAndQuit => self.stop_and_quit(),
            DialogAction::OpenOfflineExample => self.effects.push(Effect::OpenOfflineExample),
        }
    }

    fn cycle_view(&mut self, by: isize) {
        let index = step_around(self.state.view as usize, by, View::ALL.len());
        self.state.view = View::ALL[index];
    }

    fn cycle_split(&mut self, by: isize) {
        let split_count = self.state.worker.data.as_ref().map_or(0, |data| data.splits.len());
        self.state.split = step_around(self.state.split, by, split_count.max(1));
    }

    fn show_messages(&mut self) {
        let newest_first: Vec<_> = self.state.messages.iter().rev().map(String::as_str).collect();
        let text = if newest_first.is_empty() { "None yet.".into() } else { newest_first.join("\n") };
        self.show_dialog(Dialog::message("Messages, newest first", text, Vec::new()));
    }

    fn pick_theme(&mut self) {
        let mut items = Vec::new();
        for (name, _) in BUILT_IN_THEMES {
            items.push(PickerItem::new(name, "", DialogAction::LoadTheme(name.into())));
        }
        self.show_dialog(Dialog::picker("Theme", items, None));
    }

    fn toggle_server(&mut self) {
        if self.state.worker.serving.is_some() {
            self.send(Command::Serve(None));
        } else {
            self.show_dialog(Dialog::input(InputPurpose::Port, DEFAULT_PORT.to_string()));
        }
    }

    /// Cancels a task or a reply, or closes the metrics. If there is none of those, it clears the search and the prompt.
    fn cancel(&mut self) {
        if self.state.worker.working.is_some() {
            self.send(Command::CancelTask);
            return;
        }
        if self.state.view == View::Chat && self.state.chat.is_replying() {
            self.stop_reply();
            return;
        }
        if self.is_showing_metrics() {
            self.state.results.shows_metrics = false;
            return;
        }

        self.state.list_mut().filter.clear();
        self.state.toast = None;
        if self.state.view == View::Mixer {
            let mixer_state = &mut self.state.mixer_state;
            // The grid closes only if it has no typed prompt to clear.
            if mixer_state.typed.is_none() {
                mixer_state.grid = None;
            }
            mixer_state.row = None;
            mixer_state.typed = None;
        }
    }
}
