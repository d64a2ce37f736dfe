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
        let mut node = self;
        let mut key = Key::default();
        for &index in route {
            node = node.children.get(index)?;
            key = key.with(index as u64);
        }

        let self_times = cx.times().ok()?;
        let mut unused_totals = Times::new();
        Some(node.total(key, &self_times, &mut unused_totals))
    }

    /// Records in `totals` the time of this node and of each node below it, children included, and returns this node's.
    /// `key` is this node's key, and `self_times` has each node's time without its children.
    pub(crate) fn total(&self, key: Key, self_times: &Times, totals: &mut Times) -> Duration {
        let mut total = self_times.get(&key).copied().unwrap_or_default();
        for (index, child) in self.children.iter().enumerate() {
            total += child.total(key.with(index as u64), self_times, totals);
        }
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
    fn module_node(&mut self, module: &dyn Module) -> Node {
        let description = module.describe();
        let mut node = Node {
            input: description.input,
            output: description.output_width(),
            kind: description.kind,
            path: description.path,
            detail: description.detail,
            ..Node::default()
        };
        self.count_parameters(module, &mut node);

        let mut children = Vec::new();
        if let Some(Graph { flow }) = Graph::of(module) {
            node.label = flow.label.clone();
            node.inputs = flow.input_tags.iter().chain(&flow.inputs).cloned().collect();
            for step in &flow.steps {
                children.push(self.step_node(step));
            }
        } else {
            for child in module.children() {
                children.push(self.module_node(&*child));
            }
        }
        node.with_children(children)
    }

    /// Adds to the node's counts those of the module's parameters that no earlier node has.
    fn count_parameters(&mut self, module: &dyn Module, node: &mut Node) {
        for parameter in module.parameters() {
            let is_new = self.counted.insert(parameter.identity());
            if !is_new {
                continue;
            }

            node.parameters = node.parameters.saturating_add(parameter.count());
            if parameter.is_trained() {
                node.trained = node.trained.saturating_add(parameter.count());
            }
        }
    }

    fn step_node(&mut self, step: &Step) -> Node {
        let mut children = Vec::new();
        for (index, module) in step.modules.iter().enumerate() {
            let mut child = self.module_node(&**module);
            // The tagged values go to every branch of a split, and otherwise only to the body or the router.
            if step.is_consumer(index) {
                child.using.clone_from(&step.using);
            }
            children.push(child);
        }
        // An inner tag names the output of a fork's side, or that of one branch of a split.
        for (child, tag) in children.iter_mut().zip(step.inner_tags()) {
            child.tags.push(tag);
        }

        // A plain step and its module are one node.
        if step.op == StepOp::Through {
            let module_node = children.remove(0);
            return Node { tags: step.tags.clone(), ..module_node };
        }

        let node = Node {
            kind: step_kind(step.op).identifier().into(),
            detail: step_detail(step),
            tags: step.tags.clone(),
            using: step.over.as_slice().to_vec(),
            ..Node::default()
        };
        node.with_children(children)
    }
}

fn step_kind(op: StepOp) -> NodeKind {
    match op {
        StepOp::Through => NodeKind::Through,
        StepOp::Also => NodeKind::Also,
        StepOp::Fork => NodeKind::Fork,
        StepOp::Split(_) => NodeKind::Split,
        StepOp::Loop(..) => NodeKind::Loop,
        StepOp::Switch => NodeKind::Switch,
        StepOp::Gate => NodeKind::Gate,
        StepOp::Map { .. } => NodeKind::Map,
    }
}

/// A step's settings, as they are shown.
fn step_detail(step: &Step) -> String {
    match step.op {
        StepOp::Through | StepOp::Also | StepOp::Fork => String::new(),
        StepOp::Split(Some(Merge::Mean)) => "mean of the branches".into(),
        StepOp::Split(_) => "sum of the branches".into(),
        StepOp::Loop(HaltCheck::Never, 1) => "1 pass".into(),
        StepOp::Loop(HaltCheck::Never, passes) => format!("{passes} passes"),
        StepOp::Loop(HaltCheck::Before, passes) => format!("0 to {passes} passes"),
        StepOp::Loop(HaltCheck::After, passes) => format!("1 to {passes} passes"),
        StepOp::Switch => format!("runs one of {} branches", step.routed_branches()),
        StepOp::Gate => format!("weighted sum of {} branches", step.routed_branches()),
        StepOp::Map { source, batched } => {
            let mut detail = match (source, &step.over) {
                (MapSource::Slices(count), _) => format!("over {} of the width", plural(count, "slice")),
                (_, Some(tag)) => format!("over each row of #{tag}"),
                (_, None) => "over each row".into(),
            };
            if batched {
                detail.push_str(", batched");
            }
            detail
        }
    }
}

impl Graph {
    /// The graph as a tree, to print or inspect.
    pub fn tree(&self) -> Node {
        let mut builder = TreeBuilder { counted: HashSet::new() };
        builder.module_node(self)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.tree(), f)
    }
}
