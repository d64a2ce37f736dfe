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
    parent: &'a str,
}

impl<'a> TreeLine<'a> {
    pub fn root(node: &'a Node) -> Self {
        Self { node, keys: vec![Key::default()], last: node, role: None, index: 0, parent: "" }
    }

    /// How many identical neighbours the row stands for.
    pub fn repeats(&self, parent: &TreeLine) -> usize {
        self.keys.len() / parent.keys.len()
    }

    /// The rows one level below this one.
    pub fn children(&self) -> Vec<TreeLine<'a>> {
        let node = self.node;
        let parent = self.node.path.as_deref().unwrap_or(self.parent);
        let mut rows: Vec<TreeLine> = Vec::new();
        let mut previous = None;
        for (index, child) in node.children.iter().enumerate() {
            let keys = self.keys.iter().map(|key| key.with(index as u64));
            let structure = (node.is_flow() && !child.children.is_empty()).then(|| child.hash_without_paths());
            match rows.last_mut().filter(|_| structure.is_some() && structure == previous) {
                Some(row) => {
                    row.keys.extend(keys);
                    row.last = child;
                }
                None => rows.push(TreeLine {
                    node: child,
                    keys: keys.collect(),
                    last: child,
                    role: role(node, index),
                    index: index as u64,
                    parent,
                }),
            }
            previous = structure;
        }
        match &rows[..] {
            [only] if !node.is_flow() && only.node.is_nameless_flow() => only.children(),
            _ => rows,
        }
    }

    /// Its label, or its path from the named node around it, or what kind of step it is.
    pub fn name(&self) -> String {
        let short = |node: &'a Node| {
            let path = node.path.as_deref()?;
            Some(path.strip_prefix(self.parent).and_then(|rest| rest.strip_prefix('.')).unwrap_or(path))
        };
        let name = match (self.node.label.as_deref().or(short(self.node)), short(self.last)) {
            (Some(first), Some(last)) if self.node.path != self.last.path => {
                format!("{first}–{}", last.rsplit('.').next().unwrap_or(last))
            }
            (name, _) => name.unwrap_or(&self.node.kind).into(),
        };
        text::one_line(&name)
    }

    /// A short description: the node's kind, unless that is shown as its name, and its settings.
    pub fn about(&self) -> String {
        let node = self.node;
        let kind = Some(node.kind.as_str()).filter(|_| !node.is_flow() && node.path.is_some());
        let meaning = match node.known_kind() {
            Some(NodeKind::Also) => "residual connection",
            Some(NodeKind::Fork) => "side branch, not added back",
            _ => &node.detail,
        };
        text::one_line(
            &kind.into_iter().chain([meaning]).filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", "),
        )
    }

    /// The input and output widths as text, such as `576 → 1536`. Equal widths are shown once.
    pub fn shape(&self) -> String {
        match (self.node.input, self.node.output) {
            (Some(input), Some(output)) if input != output => format!("{input} → {output}"),
            (None, Some(output)) => format!("→ {output}"),
            (width, _) => width.map(|width| width.to_string()).unwrap_or_default(),
        }
    }

    /// Whether a value that a context observed at the node `key` is this row's: one of its tags, or a gate's weights.
    pub fn holds(&self, key: Key, name: &str) -> bool {
        // A fork or a split records the tags of its branches.
        let is_here = key == self.keys[0] || key.with(self.index) == self.keys[0] && !name.is_empty();
        is_here && (name.is_empty() || self.node.tags.iter().chain(&self.node.inputs).any(|tag| tag == name))
    }

    /// The node's connections as text: `input #x` for an input, `uses #x` for a value from `using`, and `#x` for a tag.
    pub fn wiring(&self) -> Vec<String> {
        let lists = [("input #", &self.node.inputs), ("uses #", &self.node.using), ("#", &self.node.tags)];
        lists
            .iter()
            .flat_map(|(mark, names)| names.iter().map(move |name| format!("{mark}{}", text::one_line(name))))
            .collect()
    }

    /// Writes this row after `lead`, and the rows below it after `indent`.
    fn write(&self, f: &mut fmt::Formatter<'_>, lead: &str, indent: &str, repeats: usize) -> fmt::Result {
        let node = self.node;
        let mut parts = vec![self.role.iter().map(|role| format!("{role}: ")).collect::<String>() + &self.name()];
        if repeats > 1 {
            parts.push(format!("× {repeats}"));
        }
        parts.push(self.about());
        // The Graph view has column headings. Here each figure has to say what it is.
        match (node.input, node.output) {
            (None, None) => {}
            (None, Some(output)) => parts.push(format!("output width {output}")),
            (Some(_), _) => parts.push(format!("width {}", self.shape())),
        }
        if node.parameters > 0 {
            let noun = if node.parameters == 1 { "parameter" } else { "parameters" };
            parts.push(format!("({} {noun}{})", text::count(node.parameters), if repeats > 1 { " each" } else { "" }));
        }
        if node.trained > 0 && node.children.is_empty() {
            parts.push("trained".into());
        }
        parts.extend(self.wiring());
        parts.retain(|part| !part.is_empty());
        writeln!(f, "{lead}{}", parts.join("  "))?;
        let children = self.children();
        for (index, child) in children.iter().enumerate() {
            let (branch, trunk) = if index + 1 == children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            child.write(f, &format!("{indent}{branch}"), &format!("{indent}{trunk}"), child.repeats(self))?;
        }
        Ok(())
    }
}

/// What the `index`-th child is to `parent`: `router`, `halt`, or a branch's number.
pub(super) fn role(parent: &Node, index: usize) -> Option<String> {
    match (parent.known_kind(), index) {
        (Some(NodeKind::Switch | NodeKind::Gate), 0) => Some("router".into()),
        (Some(NodeKind::Switch | NodeKind::Gate), _) => Some((index - 1).to_string()),
        (Some(NodeKind::Split), _) => Some(index.to_string()),
        (Some(NodeKind::Loop), 1) => Some("halt".into()),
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
