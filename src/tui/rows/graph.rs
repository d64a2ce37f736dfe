//! The rows of the Graph view: the model's graph as a collapsible tree that can be filtered.

use super::tree::{Fold, TreeRow};
use crate::{
    graph::{Node, TreeLine},
    random::Key,
    tui::{
        action::View,
        state::{ListState, State},
    },
};

/// One visible node of the graph.
pub struct GraphRow<'a> {
    pub tree_row: TreeRow,
    /// The lines that join it to its parents.
    pub guides: String,
    pub line: TreeLine<'a>,
    /// How many identical nodes this row stands for, such as the layers of a decoder.
    pub repeats: usize,
}

/// The visible rows, from top to bottom.
pub fn rows(state: &State) -> Vec<GraphRow<'_>> {
    let Some(model) = &state.worker.model else { return Vec::new() };
    let list = state.list_of(View::Graph);

    let mut tree = Tree { list, is_edited: model.is_edited, rows: Vec::new() };
    let root = Place { depth: 0, repeats: 1, guides: String::new(), indent: String::new() };
    tree.add(TreeLine::root(&model.tree), root, &list.filter.to_lowercase());
    tree.rows
}

/// Collects the rows during a depth-first walk of the graph.
struct Tree<'a> {
    list: &'a ListState,
    /// graph.yaml has changed the pretrained graph.
    is_edited: bool,
    rows: Vec<GraphRow<'a>>,
}

/// Where a row is in the tree.
struct Place {
    depth: usize,
    /// How many identical nodes the row stands for.
    repeats: usize,
    /// The guide lines of the row itself.
    guides: String,
    /// What the guide lines of its children begin with.
    indent: String,
}

impl<'a> Tree<'a> {
    /// Adds a node's row, and if that is expanded its children's. Everything under a node that matches `filter` is kept.
    fn add(&mut self, line: TreeLine<'a>, place: Place, filter: &str) {
        let Place { depth, repeats, guides, indent } = place;
        let node = line.node;
        let mut children = line.children();
        if !filter.is_empty() {
            children.retain(|child| subtree_matches(child.node, filter));
        }
        // These are counted now, because `line` is moved into its row.
        let child_repeats: Vec<_> = children.iter().map(|child| child.repeats(&line)).collect();

        let tree_row = if children.is_empty() {
            TreeRow::leaf(depth)
        } else {
            // A line has a key for each node that it stands for, and the first identifies it.
            let Key(id) = line.keys[0];
            TreeRow::branch(depth, id.to_string(), self.default_fold(node), self.list)
        };
        let is_open = tree_row.is_open();
        self.rows.push(GraphRow { tree_row, guides, line, repeats });
        if !is_open {
            return;
        }

        let child_filter = if is_match(node, filter) { "" } else { filter };
        let count = children.len();
        for (index, child) in children.into_iter().enumerate() {
            let is_last = index + 1 == count;
            let branch = if is_last { "└" } else { "├" };
            let trunk = if is_last { " " } else { "│" };
            let place = Place {
                depth: depth + 1,
                repeats: child_repeats[index],
                guides: format!("{indent}{branch}─"),
                indent: format!("{indent}{trunk} "),
            };
            self.add(child, place, child_filter);
        }
    }

    /// In an edited graph the pretrained parts are closed, because they would push the edits off the screen.
    fn default_fold(&self, node: &Node) -> Fold {
        let is_pretrained = node.path.is_some() && node.trained == 0;
        if self.is_edited && is_pretrained { Fold::Closed } else { Fold::Open }
    }
}

/// Whether the node's own path, label or kind, or a tag that it gives or uses, contains the lower-case filter.
fn is_match(node: &Node, filter: &str) -> bool {
    if filter.is_empty() {
        return false;
    }
    let has_filter = |text: &String| text.to_lowercase().contains(filter);
    node.path.as_ref().is_some_and(has_filter)
        || node.label.as_ref().is_some_and(has_filter)
        || has_filter(&node.kind)
        || node.tags.iter().any(has_filter)
        || node.using.iter().any(has_filter)
}

fn subtree_matches(node: &Node, filter: &str) -> bool {
    is_match(node, filter) || node.children.iter().any(|child| subtree_matches(child, filter))
}
