//! Handles the mouse: clicks, the wheel, and dragging a slider.

use crossterm::event::{MouseButton, MouseEvent, MouseEventKind};
use ratatui::layout::Position;

use super::context::Update;
use crate::tui::{
    action::{Action, ChatAction, View},
    click::{ClickArea, ClickTarget, ClickTargets},
    state::DraggedSlider,
    widget::slider::value_at,
};

/// How far one notch of the wheel scrolls the conversation.
const CHAT_LINES_PER_NOTCH: isize = 3;

impl Update<'_> {
    pub(super) fn handle_mouse(&mut self, mouse: MouseEvent, click_targets: &ClickTargets) {
        match mouse.kind {
            MouseEventKind::ScrollDown => self.turn_wheel(1),
            MouseEventKind::ScrollUp => self.turn_wheel(-1),
            MouseEventKind::Down(MouseButton::Left) => {
                self.click(Position::new(mouse.column, mouse.row), click_targets);
                self.drag_to(mouse.column);
            }
            MouseEventKind::Down(_) | MouseEventKind::Drag(_) => self.drag_to(mouse.column),
            MouseEventKind::Up(_) => self.state.dragging = None,
            _ => {}
        }
    }

    fn turn_wheel(&mut self, notches_down: isize) {
        if self.state.view == View::Chat {
            self.handle_chat_action(ChatAction::Scroll(-notches_down * CHAT_LINES_PER_NOTCH));
        } else {
            self.handle_action(Action::Move(notches_down));
        }
    }

    /// Acts on everything that is under the pointer. A click on the selected row folds it, unless it is on its slider.
    fn click(&mut self, pointer: Position, click_targets: &ClickTargets) {
        let clicked: Vec<_> = click_targets.iter().filter(|clickable| clickable.area.contains(pointer)).collect();
        let is_on_track = clicked.iter().any(|clickable| matches!(clickable.target, ClickTarget::SliderTrack(_)));

        for ClickArea { area, target } in clicked {
            match target {
                ClickTarget::Action(action) => self.handle_action(*action),
                ClickTarget::Row(index) if *index == self.state.list().cursor && !is_on_track => self.toggle_row(),
                ClickTarget::Row(index) => self.state.list_mut().cursor = *index,
                ClickTarget::SliderTrack(slider) => {
                    self.state.dragging = Some(DraggedSlider { slider: slider.clone(), track: *area });
                }
            }
        }
    }

    /// Moves the slider that is being dragged, if there is one, to this column of the screen.
    fn drag_to(&mut self, column: u16) {
        let Some(DraggedSlider { slider, track }) = self.state.dragging.clone() else { return };
        let value = value_at(column.saturating_sub(track.x), track.width);
        self.set_slider(&slider, value);
    }
}
