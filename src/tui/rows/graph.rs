//! The rows of the Graph view: the model's graph as a collapsible tree that can be filtered.

use super::tree::TreeRow;
use crate::{
    graph,
    tui::{
        action::View,
        state::{ListState, State},
    },
};

/// One visible node of the graph.
pub struct Row<'a> {
    pub tree_row: TreeRow,
    /// The lines that join it to its parents.
    pub guides: String,
    pub node: graph::TreeLine<'a>,
    /// How many identical nodes this row stands for, such as the layers of a decoder.
    pub repeats: usize,
}

/// The visible rows, from top to bottom.
pub fn rows(state: &State) -> Vec<Row<'_>> {
    let list = &state.lists[View::Graph as usize];
    let Some(model) = &state.worker.model else { return Vec::new() };
    let mut tree = Tree { list, is_edited: model.is_edited, rows: Vec::new() };
    tree.add(graph::TreeLine::root(&model.tree), (0, 1), ["", ""], &list.filter.to_lowercase());
    tree.rows
}

/// Collects the rows during a depth-first walk of the graph.
struct Tree<'a> {
    list: &'a ListState,
    /// graph.yaml has changed the pretrained graph.
    is_edited: bool,
    rows: Vec<Row<'a>>,
}

impl<'a> Tree<'a> {
    /// Adds a node's row, and if that is expanded its children's. `lead` is the guide lines of this row, and `indent`
    /// begins those of its children. Everything under a node that matches `filter` is kept.
    fn add(
        &mut self,
        node: graph::TreeLine<'a>,
        (depth, repeats): (usize, usize),
        [lead, indent]: [&str; 2],
        filter: &str,
    ) {
        let mut children = node.children();
        children.retain(|child| filter.is_empty() || subtree_matches(child.node, filter));
        // In an edited graph, the pretrained parts would push the edits off the screen.
        let open_by_default = !(self.is_edited && node.node.path.is_some() && node.node.trained == 0);
        let tree_row = if children.is_empty() {
            TreeRow::leaf(depth)
        } else {
            TreeRow::branch(depth, node.keys[0].0.to_string(), open_by_default, self.list)
        };
        let is_open = tree_row.is_open();
        let filter = if is_match(node.node, filter) { "" } else { filter };
        let counts: Vec<_> = children.iter().map(|child| child.repeats(&node)).collect();
        self.rows.push(Row { tree_row, guides: lead.into(), node, repeats });
        for (index, child) in children.into_iter().enumerate().filter(|_| is_open) {
            let (branch, trunk) = if index + 1 == counts.len() { ("└", " ") } else { ("├", "│") };
            let guides = [format!("{indent}{branch}─"), format!("{indent}{trunk} ")];
            self.add(child, (depth + 1, counts[index]), [&guides[0], &guides[1]], filter);
        }
    }
}

/// Whether the node's own path, label, kind or tags contain the lower-case filter.
fn is_match(node: &graph::Node, filter: &str) -> bool {
    let mut texts = node.path.iter().chain(&node.label).chain([&node.kind]).chain(&node.tags).chain(&node.using);
    !filter.is_empty() && texts.any(|text| text.to_lowercase().contains(filter))
}

fn subtree_matches(node: &graph::Node, filter: &str) -> bool {
    is_match(node, filter) || node.children.iter().any(|child| subtree_matches(child, filter))
}
