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
    let mut rows = Vec::new();
    let filter = list.filter.to_lowercase();
    if let Some(model) = &state.known.model {
        add(graph::Row::root(&model.tree), (0, 1), ["", ""], (list, &filter), &mut rows);
    }
    rows
}

fn add<'a>(
    node: graph::Row<'a>,
    (depth, repeats): (usize, usize),
    [lead, indent]: [&str; 2],
    (list, filter): (&List, &str),
    rows: &mut Vec<Row<'a>>,
) {
    let mut children = node.children();
    children.retain(|child| filter.is_empty() || holds(child.node, filter));
    let twig = if children.is_empty() {
        Twig::leaf(depth)
    } else {
        Twig::branch(depth, node.keys[0].0.to_string(), true, list)
    };
    let is_open = twig.is_open();
    let filter = if is_match(node.node, filter) { "" } else { filter };
    let counts: Vec<_> = children.iter().map(|child| child.repeats(&node)).collect();
    rows.push(Row { twig, guides: lead.into(), node, repeats });
    for (index, child) in children.into_iter().enumerate().filter(|_| is_open) {
        let (branch, trunk) = if index + 1 == counts.len() { ("└", " ") } else { ("├", "│") };
        add(
            child,
            (depth + 1, counts[index]),
            [&format!("{indent}{branch}─"), &format!("{indent}{trunk} ")],
            (list, filter),
            rows,
        );
    }
}

fn is_match(node: &graph::Node, filter: &str) -> bool {
    let mut texts = node.path.iter().chain(&node.label).chain([&node.kind]).chain(&node.tags).chain(&node.using);
    !filter.is_empty() && texts.any(|text| text.to_lowercase().contains(filter))
}

fn holds(node: &graph::Node, filter: &str) -> bool {
    is_match(node, filter) || node.children.iter().any(|child| holds(child, filter))
}
