//! Handles what the views' lists have in common: moving the cursor, folding rows, and asking for a filter.

use super::context::Update;
use crate::tui::{
    dialog::{Dialog, InputPurpose},
    rows,
    state::ListState,
};

impl Update<'_> {
    /// Moves the cursor down by this many rows. It may go past the end, until [`Self::keep_cursor_in_list`] runs.
    pub(super) fn move_cursor(&mut self, by: isize) {
        let list = self.state.list_mut();
        list.cursor = list.cursor.saturating_add_signed(by);
    }

    pub(super) fn keep_cursor_in_list(&mut self) {
        let last = rows::count(self.state).saturating_sub(1);
        let list = self.state.list_mut();
        list.cursor = list.cursor.min(last);
    }

    /// Expands or collapses the selected row, if it has children.
    pub(super) fn toggle_row(&mut self) {
        if let Some(row) = rows::selected(self.state)
            && row.open.is_some()
        {
            toggle(self.state.list_mut(), &row.id);
        }
    }

    pub(super) fn expand_row(&mut self) {
        if let Some(row) = rows::selected(self.state)
            && row.open == Some(false)
        {
            toggle(self.state.list_mut(), &row.id);
        }
    }

    /// Collapses the selected row. If that is not expanded, its parent is selected.
    pub(super) fn collapse_row(&mut self) {
        let tree_rows = rows::tree_rows(self.state);
        let list = self.state.list_mut();
        let Some(row) = tree_rows.get(list.cursor) else { return };

        if row.open == Some(true) {
            toggle(list, &row.id);
        } else if let Some(parent) = tree_rows[..list.cursor].iter().rposition(|above| above.depth < row.depth) {
            list.cursor = parent;
        }
    }

    pub(super) fn ask_for_filter(&mut self) {
        let filter = self.state.list().filter.clone();
        self.show_dialog(Dialog::input(InputPurpose::Filter, filter));
    }
}

fn toggle(list: &mut ListState, row_id: &str) {
    let was_toggled = list.toggled.remove(row_id);
    if !was_toggled {
        list.toggled.insert(row_id.into());
    }
}
