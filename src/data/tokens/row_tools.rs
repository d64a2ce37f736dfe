//! [`RowTools`], which remembers the tools that each of a dataset's rows offers, since a reply is read by them.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::data::{reply::Tool, row::Content};

/// The tools of each row. Runs store this, so a new field needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RowTools {
    /// Each list of tools once. A row that offers none has null.
    lists: IndexSet<Value>,
    /// For each row whose list is not that of the row before it, the index in `lists`.
    changes: BTreeMap<usize, usize>,
}

impl RowTools {
    /// Adds the row with this index, which comes after all the others.
    pub fn push(&mut self, row: usize, content: &Content) {
        let tools = content.tools();
        let index = match self.lists.get_index_of(tools) {
            Some(index) => index,
            None => self.lists.insert_full(tools.clone()).0,
        };
        if self.changes.values().next_back() != Some(&index) {
            self.changes.insert(row, index);
        }
    }

    /// The tools of a row. They are not known if a run has stored its rows without them.
    pub fn of(&self, row: usize) -> Option<Vec<Tool>> {
        let (_, &index) = self.changes.range(..=row).next_back()?;
        self.lists.get_index(index).map(Tool::all_in)
    }
}
