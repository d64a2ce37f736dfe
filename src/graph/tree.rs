//! A graph as a tree of plain data, which can be printed, or sent to another process as JSON.
//!
//! The tree is made by walking the steps that run. A node's key is derived from the child indices on the way to it, as
//! in a [`Context`], so the times that a context records can be looked up in the tree.

use std::{collections::HashSet, fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Context, Graph, Merge, Module, NodeKind, Times,
    step::{HaltCheck, MapSource, Step, StepOp},
    structural_hash::with_names,
};
use crate::{random::Key, text::plural};

/// A module or a step of a [`Graph`]. It prints as text, and serialises as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Node {
    /// A module's kind (`Linear`), `flow` for a graph, or the step: `also`, `fork`, `split`, `loop`, `switch`, `gate`
    /// or `map`.
    pub kind: String,
    /// The module's path.
    pub path: Option<String>,
    /// A graph's label.
    pub label: Option<String>,
    /// Its settings as they are shown to people, such as a loop's passes. The wording may change.
    pub detail: String,
    /// The last dimension that it takes, where that is known.
    pub input: Option<usize>,
    /// The last dimension that it gives, where that is known.
    pub output: Option<usize>,
    /// The values in its parameters and its children's. Tied ones count where they first appear.
    pub parameters: usize,
    /// How many of those are trained.
    pub trained: usize,
    /// Names for a graph's inputs: any tags on the main one, then those that it declares.
    pub inputs: Vec<String>,
    /// Names for its output.
    pub tags: Vec<String>,
    /// The tagged values that it is handed.
    pub using: Vec<String>,
    /// What is inside it. A router comes before its branches, and a loop's body before its condition.
    pub children: Vec<Node>,
}

impl Node {
    /// Its [`kind`](Self::kind) as an enum, or `None` for a module that no code needs to tell from the others.
    pub(crate) fn known_kind(&self) -> Option<NodeKind> {
        NodeKind::parse(&self.kind)
    }

    /// The time that a context has spent in this tree's node at `route`, children included, forward and backward.
    /// A route is the index of the child to take at each level, and the tree is that of the graph that ran.
    pub fn time(&self, route: &[usize], cx: &Context) -> Option<Duration> {
        let node = route.iter().try_fold(self, |node, &index| node.children.get(index))?;
        let key = route.iter().fold(Key::default(), |key, &index| key.with(index as u64));
        Some(node.total(key, &cx.times().ok()?, &mut Times::new()))
    }

    /// Records in `totals` the time of this node and of each node below it, children included, and returns this node's.
    /// `key` is this node's key, and `own` has each node's time without its children.
    pub(crate) fn total(&self, key: Key, own: &Times, totals: &mut Times) -> Duration {
        let below = (0..).zip(&self.children).map(|(index, child)| child.total(key.with(index), own, totals));
        let total = below.sum::<Duration>() + own.get(&key).copied().unwrap_or_default();
        totals.insert(key, total);
        total
    }

    /// A hash of the structure, in which layers that differ only in their paths are alike.
    pub(super) fn hash_without_paths(&self) -> Key {
        let mut hash = Key::default().named(&self.kind).named(&self.detail);
        for names in [&self.inputs, &self.tags, &self.using] {
            hash = with_names(hash, names);
        }
        for size in [self.input.unwrap_or(0), self.output.unwrap_or(0), self.parameters, self.children.len()] {
            hash = hash.with(size as u64);
        }
        for child in &self.children {
            hash = hash.with(child.hash_without_paths().0);
        }
        hash
    }

    /// Sets the children, and adds their parameter counts to this node's.
    fn with_children(mut self, children: Vec<Node>) -> Self {
        for child in &children {
            self.parameters = self.parameters.saturating_add(child.parameters);
            self.trained = self.trained.saturating_add(child.trained);
        }
        Self { children, ..self }
    }
}

/// Builds the nodes of one tree.
struct TreeBuilder {
    /// The parameters seen so far, so that tied ones are counted once.
    counted: HashSet<usize>,
}

impl TreeBuilder {
    fn module(&mut self, module: &dyn Module) -> Node {
        let description = module.describe();
        let mut node = Node {
            input: description.input,
            output: description.output_width(),
            kind: description.kind,
            path: description.path,
            detail: description.detail,
            ..Node::default()
        };
        for parameter in module.parameters().iter().filter(|parameter| self.counted.insert(parameter.identity())) {
            node.parameters = node.parameters.saturating_add(parameter.count());
            node.trained = node.trained.saturating_add(if parameter.is_trained() { parameter.count() } else { 0 });
        }
        let Some(Graph { flow }) = Graph::of(module) else {
            return node.with_children(module.children().iter().map(|child| self.module(&**child)).collect());
        };
        node.label = flow.label.clone();
        node.inputs = [&flow.input_tags[..], &flow.inputs].concat();
        node.with_children(flow.steps.iter().map(|step| self.step(step)).collect())
    }

    fn step(&mut self, step: &Step) -> Node {
        let mut children: Vec<_> = step.modules.iter().map(|module| self.module(&**module)).collect();
        for child in children.iter_mut().take(step.consumers().len()) {
            child.using.clone_from(&step.using);
        }
        for (child, tag) in children.iter_mut().zip(step.inner_tags()) {
            child.tags.push(tag);
        }
        if step.op == StepOp::Through {
            return Node { tags: step.tags.clone(), ..children.swap_remove(0) };
        }
        let (kind, detail) = describe_step(step);
        let (tags, using) = (step.tags.clone(), step.over.iter().cloned().collect());
        Node { kind: kind.into(), detail, tags, using, ..Node::default() }.with_children(children)
    }
}

/// The kind and the detail that are shown for a step.
fn describe_step(step: &Step) -> (&'static str, String) {
    let (kind, detail) = match step.op {
        StepOp::Through => (NodeKind::Through, String::new()),
        StepOp::Also => (NodeKind::Also, String::new()),
        StepOp::Fork => (NodeKind::Fork, String::new()),
        StepOp::Split(Some(Merge::Mean)) => (NodeKind::Split, "mean of the branches".into()),
        StepOp::Split(_) => (NodeKind::Split, "sum of the branches".into()),
        StepOp::Loop(HaltCheck::Never, 1) => (NodeKind::Loop, "1 pass".into()),
        StepOp::Loop(HaltCheck::Never, passes) => (NodeKind::Loop, format!("{passes} passes")),
        StepOp::Loop(HaltCheck::Before, passes) => (NodeKind::Loop, format!("0 to {passes} passes")),
        StepOp::Loop(HaltCheck::After, passes) => (NodeKind::Loop, format!("1 to {passes} passes")),
        StepOp::Switch => (NodeKind::Switch, format!("runs one of {} branches", step.modules.len() - 1)),
        StepOp::Gate => (NodeKind::Gate, format!("weighted sum of {} branches", step.modules.len() - 1)),
        StepOp::Map { source, batched } => {
            let parts = match (source, &step.over) {
                (MapSource::Slices(count), _) => format!("over {} of the width", plural(count, "slice")),
                (_, Some(tag)) => format!("over each row of #{tag}"),
                _ => "over each row".into(),
            };
            (NodeKind::Map, if batched { parts + ", batched" } else { parts })
        }
    };
    (kind.identifier(), detail)
}

impl Graph {
    /// The graph as a tree, to print or inspect.
    pub fn tree(&self) -> Node {
        TreeBuilder { counted: HashSet::new() }.module(self)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.tree(), f)
    }
}
