//! The words that [`Graph::structural_hash`] is computed from.
//!
//! The first release hashed the graph's tree with the text that it displayed. That hash is public, and it is all that
//! the checkpoints of that release have, so it must never change. Its words are therefore kept here, apart from the
//! text on screen, which is free to change. Do not edit them.

use super::{
    Description, Graph, Merge, Node, Operation,
    outline::Wording,
    step::{Halting, Op, Source, Step},
};

impl Graph {
    /// A hash of the steps, their modules, shapes and settings. Labels and weights are not part of it.
    /// Checkpoints record it, so it stays the same from one version to the next.
    pub fn structural_hash(&self) -> u64 {
        Node::worded(self, Wording { module: module_words, step: step_words }).hash(true).0
    }
}

fn module_words(about: &Description) -> (String, String) {
    let (kind, detail) = match about.operation {
        Operation::Other => (about.kind.as_str(), about.detail.clone()),
        Operation::Identity => ("Identity", String::new()),
        Operation::StateAdd => ("StateAdd", String::new()),
        Operation::Activation(activation) => ("Activation", activation.name().into()),
        Operation::Dropout { rate } => ("Dropout", rate.to_string()),
        Operation::Linear { has_bias } => ("Linear", if has_bias { "bias" } else { "" }.into()),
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

fn step_words(step: &Step) -> (&'static str, String) {
    let branches = step.modules.len() - 1;
    match step.op {
        Op::Through => ("through", String::new()),
        Op::Also => ("also", String::new()),
        Op::Fork => ("fork", String::new()),
        Op::Split(merge) => ("split", if merge == Some(Merge::Mean) { "mean" } else { "add" }.into()),
        Op::Loop(halting, passes) => {
            let least = match halting {
                Halting::Never => "",
                Halting::Before => "0 to ",
                Halting::After => "1 to ",
            };
            ("loop", format!("{least}{passes} passes"))
        }
        Op::Switch => ("switch", format!("one of {branches}")),
        Op::Gate => ("gate", format!("weighted sum of {branches}")),
        Op::Map { source, batched } => {
            let suffix = if batched { ", batched" } else { "" };
            match (source, &step.over) {
                (Source::Slices(count), _) => ("map", format!("{count} slices{suffix}")),
                (_, Some(tag)) => ("map", format!("each row of {tag}{suffix}")),
                _ => ("map", format!("each row{suffix}")),
            }
        }
    }
}
