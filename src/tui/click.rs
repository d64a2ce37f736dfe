//! What a mouse click means. Drawing records these areas, and `update` looks up the next click in those of the last
//! frame.

use ratatui::layout::Rect;

use super::action::Action;
use crate::config::Selector;

/// The clickable areas of a frame. They may overlap, as a slider's track does with its row.
pub type ClickTargets = Vec<ClickArea>;

/// A part of the screen that can be clicked.
pub struct ClickArea {
    pub area: Rect,
    pub target: ClickTarget,
}

/// What a clickable area stands for.
#[derive(Clone, Debug, PartialEq)]
pub enum ClickTarget {
    /// A tab, or a key hint in the footer.
    Action(Action),
    /// The row with this index in the view's list.
    Row(usize),
    /// The track of this slider, which can be dragged.
    SliderTrack(Selector),
}
