//! Turns a tree of [`Node`]s into rows for people to read, both for the printed tree and for the TUI's graph view.
//!
//! Identical neighbouring layers are folded into one row, and an unnamed graph that is the whole body of a step is
//! replaced by its own steps.

use std::fmt;

use super::{Node, NodeKind};
use crate::{random::Key, text};

/// One line of the displayed tree. It stands for one node, or for several with an identical structure.
#[derive(Clone, Debug)]
pub struct TreeLine<'a> {
    /// The first of the nodes that this row stands for.
    pub node: &'a Node,
    /// The keys of all the nodes that this row stands for, by which their times and observed values are found.
    pub keys: Vec<Key>,
    /// The last of the nodes that this row stands for.
    pub last: &'a Node,
    /// What it is to its parent: `router`, `halt`, or a branch's number.
    pub role: Option<String>,
    /// Its index among its parent's children.
    index: u64,
    /// The path of the nearest named node around it.
    parent_path: &'a str,
}

impl<'a> TreeLine<'a> {
    pub fn root(node: &'a Node) -> Self {
        Self { node, keys: vec![Key::default()], last: node, role: None, index: 0, parent_path: "" }
    }

    /// How many identical neighbours the row stands for.
    pub fn repeats(&self, parent: &TreeLine) -> usize {
        // It has a key for each of its neighbours in each of the nodes that its parent stands for.
        self.keys.len() / parent.keys.len()
    }

    /// The rows one level below this one.
    pub fn children(&self) -> Vec<TreeLine<'a>> {
        let node = self.node;
        let parent_path = node.path.as_deref().unwrap_or(self.parent_path);

        let mut rows: Vec<TreeLine> = Vec::new();
        let mut previous_structure = None;
        for (index, child) in node.children.iter().enumerate() {
            // A node's key is its parent's, combined with its index.
            let keys: Vec<_> = self.keys.iter().map(|key| key.with(index as u64)).collect();
            // Only a graph's steps are folded, and of those only the ones that have children, such as layers.
            let can_fold = node.is_flow() && !child.children.is_empty();
            let structure = if can_fold { Some(child.hash_without_paths()) } else { None };

            if can_fold
                && structure == previous_structure
                && let Some(row) = rows.last_mut()
            {
                row.keys.extend(keys);
                row.last = child;
            } else {
                let role = role(node, index);
                rows.push(TreeLine { node: child, keys, last: child, role, index: index as u64, parent_path });
            }
            previous_structure = structure;
        }

        // An unnamed graph that is a step's whole body gives way to its own steps.
        match rows.as_slice() {
            [only] if !node.is_flow() && only.node.is_nameless_flow() => only.children(),
            _ => rows,
        }
    }

    /// Its label, or its path from the named node around it, or what kind of step it is.
    pub fn name(&self) -> String {
        let Some(first) = self.node.label.as_deref().or(self.relative_path(self.node)) else {
            return text::one_line(&self.node.kind);
        };

        // A folded row is named by its range, as in `layers.0–29`.
        if self.node.path != self.last.path
            && let Some(last) = self.relative_path(self.last)
        {
            let last_part = last.rsplit('.').next().unwrap_or(last);
            return text::one_line(&format!("{first}–{last_part}"));
        }
        text::one_line(first)
    }

    /// The path of `node`, without that of the named node around this row if it begins with it.
    fn relative_path(&self, node: &'a Node) -> Option<&'a str> {
        let path = node.path.as_deref()?;
        let relative = path.strip_prefix(self.parent_path).and_then(|rest| rest.strip_prefix('.'));
        Some(relative.unwrap_or(path))
    }

    /// A short description: the node's kind, unless that is shown as its name, and its settings.
    pub fn about(&self) -> String {
        let node = self.node;
        let mut parts = Vec::new();
        if !node.is_flow() && node.path.is_some() {
            parts.push(node.kind.as_str());
        }

        let meaning = match node.known_kind() {
            Some(NodeKind::Also) => "residual connection",
            Some(NodeKind::Fork) => "side branch, not added back",
            _ => &node.detail,
        };
        parts.push(meaning);

        parts.retain(|part| !part.is_empty());
        text::one_line(&parts.join(", "))
    }

    /// The input and output widths as text, such as `576 → 1536`. Equal widths are shown once.
    pub fn shape(&self) -> String {
        match (self.node.input, self.node.output) {
            (Some(input), Some(output)) if input != output => format!("{input} → {output}"),
            (Some(input), _) => input.to_string(),
            (None, Some(output)) => format!("→ {output}"),
            (None, None) => String::new(),
        }
    }

    /// Whether a value that a context observed at the node `key` is this row's: one of its tags, or a gate's weights.
    pub fn holds(&self, key: Key, name: &str) -> bool {
        // A folded row shows only the values of its first node.
        let is_at_this_node = key == self.keys[0];
        // A gate's weights are recorded under the empty name.
        let is_gate_weights = name.is_empty();
        if is_gate_weights {
            return is_at_this_node;
        }

        // A fork or a split records the tags of its branches.
        let is_at_parent = key.with(self.index) == self.keys[0];
        let has_tag = self.node.tags.iter().chain(&self.node.inputs).any(|tag| tag == name);
        has_tag && (is_at_this_node || is_at_parent)
    }

    /// The node's connections as text: `input #x` for an input, `uses #x` for a value from `using`, and `#x` for a tag.
    pub fn wiring(&self) -> Vec<String> {
        let mut wires = Vec::new();
        for name in &self.node.inputs {
            wires.push(format!("input #{}", text::one_line(name)));
        }
        for name in &self.node.using {
            wires.push(format!("uses #{}", text::one_line(name)));
        }
        for name in &self.node.tags {
            wires.push(format!("#{}", text::one_line(name)));
        }
        wires
    }

    /// The row as the printed tree has it, where it stands for `repeats` identical neighbours.
    fn printed(&self, repeats: usize) -> String {
        let node = self.node;
        let title = match &self.role {
            Some(role) => format!("{role}: {}", self.name()),
            None => self.name(),
        };

        let mut parts = vec![title];
        if repeats > 1 {
            parts.push(format!("× {repeats}"));
        }
        parts.push(self.about());

        // The Graph view has column headings. Here each figure has to say what it is.
        if node.input.is_some() {
            parts.push(format!("width {}", self.shape()));
        } else if let Some(output) = node.output {
            parts.push(format!("output width {output}"));
        }
        if node.parameters > 0 {
            let noun = if node.parameters == 1 { "parameter" } else { "parameters" };
            let each = if repeats > 1 { " each" } else { "" };
            parts.push(format!("({} {noun}{each})", text::count(node.parameters)));
        }
        if node.trained > 0 && node.children.is_empty() {
            parts.push("trained".into());
        }
        parts.extend(self.wiring());

        parts.retain(|part| !part.is_empty());
        parts.join("  ")
    }

    /// Writes this row after `lead`, and the rows below it after `indent`.
    fn write(&self, f: &mut fmt::Formatter<'_>, lead: &str, indent: &str, repeats: usize) -> fmt::Result {
        writeln!(f, "{lead}{}", self.printed(repeats))?;

        let children = self.children();
        for (index, child) in children.iter().enumerate() {
            let is_last = index + 1 == children.len();
            let branch = if is_last { "└─ " } else { "├─ " };
            let trunk = if is_last { "   " } else { "│  " };
            child.write(f, &format!("{indent}{branch}"), &format!("{indent}{trunk}"), child.repeats(self))?;
        }
        Ok(())
    }
}

/// What the `index`-th child is to `parent`: `router`, `halt`, or a branch's number.
pub(super) fn role(parent: &Node, index: usize) -> Option<String> {
    match parent.known_kind()? {
        NodeKind::Switch | NodeKind::Gate if index == 0 => Some("router".into()),
        NodeKind::Switch | NodeKind::Gate => Some((index - 1).to_string()),
        NodeKind::Split => Some(index.to_string()),
        NodeKind::Loop if index == 1 => Some("halt".into()),
        _ => None,
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        TreeLine::root(self).write(f, "", "", 1)
    }
}

impl Node {
    fn is_flow(&self) -> bool {
        self.known_kind() == Some(NodeKind::Flow)
    }

    fn is_nameless_flow(&self) -> bool {
        let unwired = self.inputs.is_empty() && self.tags.is_empty() && self.using.is_empty();
        self.is_flow() && self.path.is_none() && self.label.is_none() && unwired
    }
}
