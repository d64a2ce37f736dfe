//! Checks that a graph is causal, so that it can train as a language model on packed batches.
//!
//! No token may see a later token, another row of its batch, or an earlier batch.
//!
//! A module's `Reach` says which tokens one token of its output depends on. In rising order: none, the same token, its
//! position and earlier tokens, or the whole batch. `run.rs` describes the kinds of step, tags and forward references.

use std::collections::HashSet;

use super::{
    Description, Graph, Module, Reach,
    flow::Flow,
    step::{BODY, HaltCheck, MapSource, ROUTER, Step, StepOp},
};
use crate::{
    error::{Result, input_error},
    text::quote,
};

impl Graph {
    /// Refuses any step by which a token could see a later token, another row or another batch.
    pub(crate) fn ensure_causal(&self) -> Result<()> {
        for flow in self.flows() {
            check_steps(&flow)?;
        }
        Ok(())
    }
}

/// Checks one graph's steps, without those of the graphs that are nested in it.
fn check_steps(flow: &Flow) -> Result<()> {
    let mut tagged: HashSet<_> = flow.inputs.iter().chain(&flow.input_tags).cloned().collect();
    for step in &flow.steps {
        if let Some(reason) = causality_violation(step, &tagged) {
            let error = input_error!("a language model cannot train with this step: {reason}");
            return Err(step.origin.blame(error));
        }
        tagged.extend(step.all_tags());
    }
    Ok(())
}

/// Why `step` would break causality, if it would. `tagged` has the tags that are set before it.
fn causality_violation(step: &Step, tagged: &HashSet<String>) -> Option<String> {
    if let Some(name) = step.using.iter().find(|name| !tagged.contains(*name)) {
        return Some(format!("{} is a forward reference, which would carry one batch into the next", quote(name)));
    }

    for module in &step.modules {
        let description = module.describe();
        if description.reach == Reach::Batch {
            let name = description.name();
            return Some(format!("{name} reads the whole batch, so a token would see later tokens and other rows"));
        }
    }

    match step.op {
        // A router that reads no token chooses the same branch whatever the data is.
        StepOp::Switch if step.modules[ROUTER].describe().reach > Reach::Nothing => {
            Some("a switch's router would choose for the whole batch from its data".into())
        }
        StepOp::Loop(HaltCheck::Before | HaltCheck::After, _) => {
            Some("a loop's halt condition would decide for the whole batch from its data".into())
        }
        // In these maps, the rows that the body is given are not the batch's tokens in their order.
        StepOp::Map { source: MapSource::Slices(_), batched: true }
        | StepOp::Map { source: MapSource::Rows | MapSource::Tag, batched: false } => {
            let description = first_position_dependent(&*step.modules[BODY])?;
            Some(format!("this map hides the batch's rows and positions from {}", description.name()))
        }
        _ => None,
    }
}

/// The description of `module`, or of the first module inside it, whose output depends on more than the same token.
fn first_position_dependent(module: &dyn Module) -> Option<Description> {
    let description = module.describe();
    if description.reach > Reach::Token {
        return Some(description);
    }
    module.children().iter().find_map(|child| first_position_dependent(&**child))
}
