//! The kind and the detail of each node, in words that never change.
//!
//! `Graph::structural_hash` is computed from them, and checkpoints with a version 1 fingerprint have nothing else.
//! The details are also in the JSON of `loradeck graph`. So they are kept here, apart from the text on screen, which is
//! free to change. Do not edit these strings.

use super::{
    Description, Merge, Operation,
    step::{HaltCheck, MapSource, Step, StepOp},
};

pub(super) fn of_module(description: &Description) -> (String, String) {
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

pub(super) fn of_step(step: &Step) -> (&'static str, String) {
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
