//! Checks that a graph can run as a causal language model. This is separate from building it, so that a graph that
//! fails the check can still be drawn.

use std::{any::Any, collections::HashSet};

use super::Model;
use crate::{
    error::{Error, Result, input_error},
    graph::Module,
    nn::Embedding,
    text::quote,
};

impl Model {
    /// Checks that the graph takes only tokens, starts with an embedding and ends with logits that fit the tokenizer,
    /// names each parameter once, and is causal.
    pub(crate) fn ensure_runs(&self) -> Result<()> {
        let graph = &self.graph;
        let at = |module: &dyn Module, error: Error| graph.blame(module, error);
        if graph.describe().named_inputs {
            return Err(graph.blame_inputs(input_error!("a language model has no inputs but its tokens")));
        }
        let tokens = self.tokenizer.size;
        let modules = graph.modules();
        let first = modules
            .iter()
            .find(|module| module.children().is_empty() || (&***module as &dyn Any).is::<Embedding>())
            .map_or(&*self.head.1 as &dyn Module, |first| &**first);
        let ids = (first as &dyn Any).downcast_ref::<Embedding>().map_or(0, |embedding| embedding.weight().shape()[0]);
        if ids < tokens {
            return Err(at(
                first,
                input_error!("a language model's first step is an embedding of the tokenizer's {tokens} ids"),
            ));
        }
        if !(tokens..=ids).contains(&self.vocabulary()) {
            let logits = self.vocabulary();
            let error = input_error!(
                "the last step gives {logits} logits; the tokenizer has {tokens} ids, and the embedding {ids}"
            );
            return Err(at(&*self.head.1, error));
        }
        let (mut seen, mut names) = (HashSet::new(), HashSet::new());
        for module in &modules {
            for parameter in module.parameters() {
                if seen.insert(parameter.identity()) && !names.insert(parameter.name().to_owned()) {
                    let name = quote(parameter.name());
                    return Err(at(
                        &**module,
                        input_error!("two modules have the parameter {name}: give each a name of its own"),
                    ));
                }
            }
        }
        graph.ensure_causal()
    }
}
