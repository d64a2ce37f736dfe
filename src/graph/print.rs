//! The tree as rows of text, and as DOT.

use std::{
    collections::HashMap,
    fmt::{self, Write},
};

use super::{Node, NodeKind};
use crate::{random::Key, text};

/// A line of the tree as people read it: identical neighbours are one row, and a nameless flow that is all of its
/// parent's body gives way to its steps.
#[derive(Clone, Debug)]
pub struct Row<'a> {
    pub node: &'a Node,
    /// The keys of the nodes that this row stands for, and the first and last of them.
    pub keys: Vec<Key>,
    pub last: &'a Node,
    /// What it is to its parent: `router`, `halt`, or a branch's number.
    pub role: Option<String>,
    /// Its index among its parent's children.
    index: u64,
    /// The path of the nearest named node around it.
    parent: &'a str,
}

impl<'a> Row<'a> {
    pub fn root(node: &'a Node) -> Self {
        Self { node, keys: vec![Key::default()], last: node, role: None, index: 0, parent: "" }
    }

    /// How many identical neighbours the row stands for.
    pub fn repeats(&self, parent: &Row) -> usize {
        self.keys.len() / parent.keys.len()
    }

    pub fn children(&self) -> Vec<Row<'a>> {
        let node = self.node;
        let parent = self.node.path.as_deref().unwrap_or(self.parent);
        let mut rows: Vec<Row> = Vec::new();
        let mut previous = None;
        for (index, child) in node.children.iter().enumerate() {
            let keys = self.keys.iter().map(|key| key.with(index as u64));
            let shape = (node.is_flow() && !child.children.is_empty()).then(|| child.hash(false));
            match rows.last_mut().filter(|_| shape.is_some() && shape == previous) {
                Some(row) => {
                    row.keys.extend(keys);
                    row.last = child;
                }
                None => rows.push(Row {
                    node: child,
                    keys: keys.collect(),
                    last: child,
                    role: role(node, index),
                    index: index as u64,
                    parent,
                }),
            }
            previous = shape;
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

    /// Its kind, unless that is its name, and its settings.
    pub fn about(&self) -> String {
        let node = self.node;
        let kind = Some(node.kind.as_str()).filter(|_| !node.is_flow() && node.path.is_some());
        let meaning = match node.known_kind() {
            Some(NodeKind::Also) => "x + m(x)",
            Some(NodeKind::Fork) => "aside; x goes on",
            _ => &node.detail,
        };
        text::one_line(
            &kind.into_iter().chain([meaning]).filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", "),
        )
    }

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

    /// Its inputs, what it is handed, and its tags.
    pub fn wiring(&self) -> Vec<String> {
        let lists = [("in #", &self.node.inputs), ("← #", &self.node.using), ("#", &self.node.tags)];
        lists
            .iter()
            .flat_map(|(mark, names)| names.iter().map(move |name| format!("{mark}{}", text::one_line(name))))
            .collect()
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, lead: &str, indent: &str, repeats: usize) -> fmt::Result {
        let node = self.node;
        let mut parts = vec![self.role.iter().map(|role| format!("{role}: ")).collect::<String>() + &self.name()];
        if repeats > 1 {
            parts.push(format!("× {repeats}"));
        }
        parts.extend([self.about(), self.shape()]);
        if node.parameters > 0 {
            parts.push(format!("({})", text::count(node.parameters)));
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

fn role(parent: &Node, index: usize) -> Option<String> {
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
        Row::root(self).write(f, "", "", 1)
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

    /// The data flow in Graphviz's DOT language.
    pub fn to_dot(&self) -> String {
        let mut dot = Dot { text: "digraph {\n  node [shape=box, style=rounded];\n".into(), ..Dot::default() };
        let input = dot.vertex("input", "plain");
        let last = dot.node(self, input, &mut Scope::default());
        let output = dot.vertex("output", "plain");
        dot.edge(last, output, "", "solid");
        dot.text + &dot.edges + "}\n"
    }
}

#[derive(Default)]
struct Dot {
    text: String,
    /// They come last, since an edge inside a cluster would draw both its ends into that.
    edges: String,
    vertices: usize,
}

/// One graph's tags, and the vertices that use them. Edges wait for its end, since a tag may come after its use.
#[derive(Default)]
struct Scope<'a> {
    tags: HashMap<&'a str, usize>,
    uses: Vec<(&'a str, usize)>,
}

impl Dot {
    fn line(&mut self, line: fmt::Arguments) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "  {line}");
    }

    fn vertex(&mut self, label: &str, shape: &str) -> usize {
        self.vertices += 1;
        let id = self.vertices;
        self.line(format_args!("n{id} [label={}, shape={shape}];", quoted(label)));
        id
    }

    fn edge(&mut self, from: usize, to: usize, label: &str, style: &str) {
        self.edges += &format!("  n{from} -> n{to} [label={}, style={style}];\n", quoted(label));
    }

    /// Draws a node fed from the vertex `from`, and gives the vertex that its output leaves.
    fn node<'a>(&mut self, node: &'a Node, from: usize, scope: &mut Scope<'a>) -> usize {
        let first = self.vertices + 1;
        let end = match node.known_kind() {
            Some(NodeKind::Flow) => self.flow(node, from),
            Some(
                NodeKind::Also
                | NodeKind::Fork
                | NodeKind::Split
                | NodeKind::Loop
                | NodeKind::Switch
                | NodeKind::Gate
                | NodeKind::Map,
            ) => self.step(node, from, scope),
            Some(NodeKind::Through | NodeKind::Linear) | None => {
                let title = [node.path.as_ref().unwrap_or(&node.detail), node.kind.as_str(), &Row::root(node).shape()]
                    .join(" ");
                let vertex = self.vertex(title.trim(), "box");
                self.edge(from, vertex, "", "solid");
                vertex
            }
        };
        scope.uses.extend(node.using.iter().map(|name| (name.as_str(), first.min(self.vertices))));
        scope.tags.extend(node.tags.iter().map(|name| (name.as_str(), end)));
        end
    }

    fn flow(&mut self, node: &Node, from: usize) -> usize {
        let name = node.label.as_ref().or(node.path.as_ref());
        let id = self.text.len();
        if let Some(name) = name {
            self.line(format_args!("subgraph cluster_{id} {{ label={};", quoted(name)));
        }
        let mut scope = Scope::default();
        for input in &node.inputs {
            scope.tags.insert(input, self.vertex(input, "plain"));
        }
        let end = node.children.iter().fold(from, |from, child| self.node(child, from, &mut scope));
        if name.is_some() {
            self.line(format_args!("}}"));
        }
        for (name, user) in scope.uses {
            if let Some(&tagged) = scope.tags.get(name) {
                self.edge(tagged, user, name, "dashed");
            }
        }
        end
    }

    fn step<'a>(&mut self, node: &'a Node, from: usize, scope: &mut Scope<'a>) -> usize {
        let first = self.vertices + 1;
        let ends: Vec<_> = node.children.iter().map(|child| self.node(child, from, scope)).collect();
        if node.known_kind() == Some(NodeKind::Fork) {
            return from;
        }
        let title = if node.known_kind() == Some(NodeKind::Also) {
            "+".into()
        } else {
            format!("{}: {}", node.kind, node.detail)
        };
        let join = self.vertex(&title, "ellipse");
        for (index, end) in ends.into_iter().enumerate() {
            self.edge(end, join, &role(node, index).unwrap_or_default(), "solid");
        }
        match node.known_kind() {
            Some(NodeKind::Also) => self.edge(from, join, "", "solid"),
            Some(NodeKind::Loop) => self.edge(join, first, "again", "dotted"),
            _ => {}
        }
        join
    }
}

fn quoted(label: &str) -> String {
    format!("\"{}\"", text::one_line(label).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"))
}
