//! The text that [`Graph::structural_hash`] is computed from.
//!
//! The hash covers the graph's tree with a kind and a detail for each node. It is public, and checkpoints with a
//! version 1 fingerprint have nothing else, so it must never change. Its text is therefore kept here, apart from the
//! text on screen, which is free to change. Do not edit these strings.

use super::{
    Description, Graph, Merge, Node, Operation,
    step::{HaltCheck, MapSource, Step, StepOp},
    tree::NodeWording,
};

impl Graph {
    /// A hash of the steps, their modules, shapes and settings. Labels and weights are not part of it.
    /// Checkpoints record it, so it stays the same from one version to the next.
    pub fn structural_hash(&self) -> u64 {
        Node::with_wording(self, NodeWording { module: module_kind_and_detail, step: step_kind_and_detail })
            .hash(true)
            .0
    }
}

/// The kind and detail that are hashed for a module.
fn module_kind_and_detail(description: &Description) -> (String, String) {
    let (kind, detail) = match description.operation {
        Operation::Other => (description.kind.as_str(), description.detail.clone()),
        Operation::Identity => ("Identity", String::new()),
        Operation::StateAdd => ("StateAdd", String::new()),
        Operation::Activation(activation) => ("Activation", activation.name().into()),
        Operation::Dropout { rate } => ("Dropout", rate.to_string()),
        Operation::Named(name, _) => (name, String::new()),
        Operation::Linear { has_bias, .. } => ("Linear", if has_bias { "bias" } else { "" }.into()),
        Operation::Embedding { count, .. } => ("Embedding", format!("{count} ids")),
        Operation::Positions { count } => ("Positions", format!("up to {count}")),
        Operation::Norm(spec) => (if spec.centred { "LayerNorm" } else { "RmsNorm" }, String::new()),
        Operation::Attention { heads, .. } => {
            let shared = (heads.key_value != heads.query).then(|| format!(" on {}", heads.key_value));
            let window = heads.window.map(|window| format!(", window {window}"));
            ("Attention", format!("{} heads{}{}", heads.query, shared.unwrap_or_default(), window.unwrap_or_default()))
        }
        Operation::Mlp { activation, is_gated } => {
            ("Mlp", format!("{}{}", if is_gated { "gated " } else { "" }, activation.name()))
        }
        Operation::SoftmaxRouter => ("SoftmaxRouter", String::new()),
        Operation::SigmoidRouter => ("SigmoidRouter", String::new()),
        Operation::ArgmaxRouter => ("ArgmaxRouter", String::new()),
        Operation::FixedRouter { branch } => ("FixedRouter", format!("branch {branch}")),
        Operation::LearnedHalt => ("LearnedHalt", String::new()),
        Operation::ThresholdHalt { threshold } => ("ThresholdHalt", format!("above {threshold}")),
    };
    (kind.into(), detail)
}

/// The kind and detail that are hashed for a step.
fn step_kind_and_detail(step: &Step) -> (&'static str, String) {
    let branches = step.modules.len() - 1;
    match step.op {
        StepOp::Through => ("through", String::new()),
        StepOp::Also => ("also", String::new()),
        StepOp::Fork => ("fork", String::new()),
        StepOp::Split(merge) => ("split", if merge == Some(Merge::Mean) { "mean" } else { "add" }.into()),
        StepOp::Loop(halting, passes) => {
            let least = match halting {
                HaltCheck::Never => "",
                HaltCheck::Before => "0 to ",
                HaltCheck::After => "1 to ",
            };
            ("loop", format!("{least}{passes} passes"))
        }
        StepOp::Switch => ("switch", format!("one of {branches}")),
        StepOp::Gate => ("gate", format!("weighted sum of {branches}")),
        StepOp::Map { source, batched } => {
            let suffix = if batched { ", batched" } else { "" };
            match (source, &step.over) {
                (MapSource::Slices(count), _) => ("map", format!("{count} slices{suffix}")),
                (_, Some(tag)) => ("map", format!("each row of {tag}{suffix}")),
                _ => ("map", format!("each row{suffix}")),
            }
        }
    }
}
