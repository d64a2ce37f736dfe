//! Draws a graph's data flow in Graphviz's DOT language. Named graphs become clusters, and tags become dashed edges.

use std::{
    collections::HashMap,
    fmt::{self, Write},
};

use super::{Node, NodeKind, TreeLine, print::role};
use crate::text;

impl Node {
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

/// The DOT text that has been written so far.
#[derive(Default)]
struct Dot {
    text: String,
    /// Edges are written last, since an edge inside a cluster would pull both its ends into that cluster.
    edges: String,
    vertices: usize,
}

/// One graph's tags, and the vertices that use them. Their edges are drawn at the graph's end, since a tag may come
/// after its use.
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

    /// Adds a vertex and returns its id.
    fn vertex(&mut self, label: &str, shape: &str) -> usize {
        self.vertices += 1;
        let id = self.vertices;
        self.line(format_args!("n{id} [label={}, shape={shape}];", quoted(label)));
        id
    }

    fn edge(&mut self, from: usize, to: usize, label: &str, style: &str) {
        self.edges += &format!("  n{from} -> n{to} [label={}, style={style}];\n", quoted(label));
    }

    /// Draws a node that is fed from the vertex `from`, and returns the vertex of its output.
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
                let title =
                    [node.path.as_ref().unwrap_or(&node.detail), node.kind.as_str(), &TreeLine::root(node).shape()]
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

    /// Draws a graph's steps one after another, and returns the vertex of its output.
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

    /// Draws a step's children and the vertex that joins them, and returns the vertex of its output.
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

/// A label as a DOT string literal.
fn quoted(label: &str) -> String {
    format!("\"{}\"", text::one_line(label).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"))
}
