//! The graph as a folding tree.

use super::Twig;
use crate::{
    graph,
    tui::{
        action::View,
        state::{List, State},
    },
};

pub struct Row<'a> {
    pub twig: Twig,
    /// The lines that join it to its parents.
    pub guides: String,
    pub node: graph::Row<'a>,
    pub repeats: usize,
}

pub fn rows(state: &State) -> Vec<Row<'_>> {
    let list = &state.lists[View::Graph as usize];
    let Some(model) = &state.known.model else { return Vec::new() };
    let mut tree = Tree { list, is_edited: model.is_edited, rows: Vec::new() };
    tree.add(graph::Row::root(&model.tree), (0, 1), ["", ""], &list.filter.to_lowercase());
    tree.rows
}

struct Tree<'a> {
    list: &'a List,
    is_edited: bool,
    rows: Vec<Row<'a>>,
}

impl<'a> Tree<'a> {
    fn add(&mut self, node: graph::Row<'a>, (depth, repeats): (usize, usize), [lead, indent]: [&str; 2], filter: &str) {
        let mut children = node.children();
        children.retain(|child| filter.is_empty() || holds(child.node, filter));
        // In an edited graph, the pretrained parts would push the edits off the screen.
        let begins_open = !(self.is_edited && node.node.path.is_some() && node.node.trained == 0);
        let twig = if children.is_empty() {
            Twig::leaf(depth)
        } else {
            Twig::branch(depth, node.keys[0].0.to_string(), begins_open, self.list)
        };
        let is_open = twig.is_open();
        let filter = if is_match(node.node, filter) { "" } else { filter };
        let counts: Vec<_> = children.iter().map(|child| child.repeats(&node)).collect();
        self.rows.push(Row { twig, guides: lead.into(), node, repeats });
        for (index, child) in children.into_iter().enumerate().filter(|_| is_open) {
            let (branch, trunk) = if index + 1 == counts.len() { ("└", " ") } else { ("├", "│") };
            let guides = [format!("{indent}{branch}─"), format!("{indent}{trunk} ")];
            self.add(child, (depth + 1, counts[index]), [&guides[0], &guides[1]], filter);
        }
    }
}

fn is_match(node: &graph::Node, filter: &str) -> bool {
    let mut texts = node.path.iter().chain(&node.label).chain([&node.kind]).chain(&node.tags).chain(&node.using);
    !filter.is_empty() && texts.any(|text| text.to_lowercase().contains(filter))
}

fn holds(node: &graph::Node, filter: &str) -> bool {
    is_match(node, filter) || node.children.iter().any(|child| holds(child, filter))
}
