//! Checks that a graph is causal, so that it can train as a language model on packed batches.
//!
//! No token may see a later token, another row of its batch, or an earlier batch.

use std::collections::HashSet;

use super::{
    Description, Graph, Module, Reach,
    step::{MapSource, Step, StepOp},
};
use crate::{
    error::{Result, input_error},
    text::quote,
};

impl Graph {
    /// Refuses any step by which a token could see a later token, another row or another batch.
    pub(crate) fn ensure_causal(&self) -> Result<()> {
        let graphs = self.modules();
        for graph in std::iter::once(self).chain(graphs.iter().filter_map(|module| Self::of(&**module))) {
            let mut tagged: HashSet<_> = graph.flow.inputs.iter().chain(&graph.flow.input_tags).cloned().collect();
            for step in &graph.flow.steps {
                if let Some(reason) = causality_violation(step, &tagged) {
                    return Err(step
                        .origin
                        .blame(input_error!("a language model cannot train with this step: {reason}")));
                }
                tagged.extend(step.inner_tags().into_iter().chain(step.tags.clone()));
            }
        }
        Ok(())
    }
}

/// Why `step` would break causality, if it would. `tagged` has the tags that are set before it.
fn causality_violation(step: &Step, tagged: &HashSet<String>) -> Option<String> {
    fn first_position_dependent(module: &dyn Module) -> Option<Description> {
        let own = Some(module.describe()).filter(|description| description.reach > Reach::Token);
        own.or_else(|| module.children().iter().find_map(|child| first_position_dependent(&**child)))
    }
    if let Some(name) = step.using.iter().find(|name| !tagged.contains(*name)) {
        return Some(format!("{} is a forward reference, which would carry one batch into the next", quote(name)));
    }
    if let Some(reader) =
        step.modules.iter().map(|module| module.describe()).find(|description| description.reach == Reach::Batch)
    {
        return Some(format!(
            "{} reads the whole batch, so a token would see later tokens and other rows",
            reader.name()
        ));
    }
    match step.op {
        StepOp::Switch if step.modules[0].describe().reach > Reach::Nothing => {
            Some("a switch's router would choose for the whole batch from its data".into())
        }
        StepOp::Loop(..) if step.modules.len() > 1 => {
            Some("a loop's halt condition would decide for the whole batch from its data".into())
        }
        StepOp::Map { source, batched } if batched == matches!(source, MapSource::Slices(_)) => {
            let description = first_position_dependent(&*step.modules[0])?;
            Some(format!("this map hides the batch's rows and positions from {}", description.name()))
        }
        _ => None,
    }
}
