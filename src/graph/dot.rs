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

        let input = dot.add_vertex("input", "plain");
        let last = dot.draw_node(self, input, &mut Scope::default());
        let output = dot.add_vertex("output", "plain");
        dot.add_edge(last, output, "", "solid");

        dot.text + &dot.edges + "}\n"
    }
}

/// The DOT text that has been written so far.
#[derive(Default)]
struct Dot {
    text: String,
    /// Edges are written last, since an edge inside a cluster would pull both its ends into that cluster.
    edges: String,
    /// Ids count from 1, so this is also the id of the latest vertex.
    vertex_count: usize,
}

/// One graph's tags, and the vertices that use them. Their edges are drawn at the graph's end, since a tag may come
/// after its use.
#[derive(Default)]
struct Scope<'a> {
    tags: HashMap<&'a str, usize>,
    uses: Vec<TagUse<'a>>,
}

/// A vertex that is handed a tagged value.
struct TagUse<'a> {
    tag: &'a str,
    vertex: usize,
}

impl Dot {
    fn write_line(&mut self, line: fmt::Arguments) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "  {line}");
    }

    /// Adds a vertex and returns its id.
    fn add_vertex(&mut self, label: &str, shape: &str) -> usize {
        self.vertex_count += 1;
        let id = self.vertex_count;
        self.write_line(format_args!("n{id} [label={}, shape={shape}];", quoted(label)));
        id
    }

    fn add_edge(&mut self, from: usize, to: usize, label: &str, style: &str) {
        self.edges += &format!("  n{from} -> n{to} [label={}, style={style}];\n", quoted(label));
    }

    /// Draws a node that is fed from the vertex `from`, and returns the vertex of its output.
    fn draw_node<'a>(&mut self, node: &'a Node, from: usize, scope: &mut Scope<'a>) -> usize {
        let next_vertex = self.vertex_count + 1;
        let end = match node.known_kind() {
            Some(NodeKind::Flow) => self.draw_flow(node, from),
            Some(
                NodeKind::Also
                | NodeKind::Fork
                | NodeKind::Split
                | NodeKind::Loop
                | NodeKind::Switch
                | NodeKind::Gate
                | NodeKind::Map,
            ) => self.draw_step(node, from, scope),
            Some(NodeKind::Through | NodeKind::Linear) | None => self.draw_module(node, from),
        };

        // Tags are handed to the node's first vertex. An empty graph adds none, so the latest vertex stands in.
        let first_vertex = next_vertex.min(self.vertex_count);
        for tag in &node.using {
            scope.uses.push(TagUse { tag, vertex: first_vertex });
        }
        for tag in &node.tags {
            scope.tags.insert(tag, end);
        }
        end
    }

    /// Draws a module as one box, without its children, and returns that vertex.
    fn draw_module(&mut self, node: &Node, from: usize) -> usize {
        let name = node.path.as_ref().unwrap_or(&node.detail);
        let title = format!("{name} {} {}", node.kind, TreeLine::root(node).shape());

        let vertex = self.add_vertex(title.trim(), "box");
        self.add_edge(from, vertex, "", "solid");
        vertex
    }

    /// Draws a graph's steps one after another, and returns the vertex of its output.
    fn draw_flow(&mut self, node: &Node, from: usize) -> usize {
        let cluster_name = node.label.as_ref().or(node.path.as_ref());
        if let Some(name) = cluster_name {
            // The text only grows, so its length is an id that no other cluster has.
            let id = self.text.len();
            self.write_line(format_args!("subgraph cluster_{id} {{ label={};", quoted(name)));
        }

        let mut scope = Scope::default();
        for input in &node.inputs {
            let vertex = self.add_vertex(input, "plain");
            scope.tags.insert(input, vertex);
        }

        let mut end = from;
        for child in &node.children {
            end = self.draw_node(child, end, &mut scope);
        }
        if cluster_name.is_some() {
            self.write_line(format_args!("}}"));
        }

        for TagUse { tag, vertex } in scope.uses {
            if let Some(&tagged) = scope.tags.get(tag) {
                self.add_edge(tagged, vertex, tag, "dashed");
            }
        }
        end
    }

    /// Draws a step's children and the vertex that joins them, and returns the vertex of its output.
    fn draw_step<'a>(&mut self, node: &'a Node, from: usize, scope: &mut Scope<'a>) -> usize {
        let kind = node.known_kind();
        let first_vertex = self.vertex_count + 1;

        let mut ends = Vec::new();
        for child in &node.children {
            ends.push(self.draw_node(child, from, scope));
        }
        // A fork leaves the stream as it is, so there is nothing to join.
        if kind == Some(NodeKind::Fork) {
            return from;
        }

        let title = match kind {
            Some(NodeKind::Also) => "+".into(),
            _ => format!("{}: {}", node.kind, node.detail),
        };
        let join = self.add_vertex(&title, "ellipse");
        for (index, end) in ends.into_iter().enumerate() {
            let label = role(node, index).unwrap_or_default();
            self.add_edge(end, join, &label, "solid");
        }

        match kind {
            Some(NodeKind::Also) => self.add_edge(from, join, "", "solid"),
            Some(NodeKind::Loop) => self.add_edge(join, first_vertex, "again", "dotted"),
            _ => {}
        }
        join
    }
}

/// A label as a DOT string literal. Graphviz reads HTML entities in a label, so `&` is escaped too.
fn quoted(label: &str) -> String {
    let escaped = text::one_line(label).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{escaped}\"")
}
