//! Checks that a graph can run as a causal language model. This is separate from building it, so that a graph that
//! fails the check can still be drawn.

use std::{any::Any, collections::HashSet, sync::Arc};

use super::Model;
use crate::{
    error::{Result, input_error},
    graph::Module,
    nn::Embedding,
    text::quote,
};

impl Model {
    /// Checks that the graph takes only tokens, starts with an embedding and ends with logits that fit the tokenizer,
    /// names each parameter once, and is causal.
    pub(crate) fn ensure_runs(&self) -> Result<()> {
        if self.graph.describe().named_inputs {
            return Err(self.graph.blame_inputs(input_error!("a language model has no inputs but its tokens")));
        }

        let modules = self.graph.modules();
        self.ensure_fits_tokenizer(&modules)?;
        self.ensure_unique_names(&modules)?;
        self.graph.ensure_causal()
    }

    fn ensure_fits_tokenizer(&self, modules: &[Arc<dyn Module>]) -> Result<()> {
        let head: &dyn Module = &*self.head.linear;
        let first = first_to_run(modules).unwrap_or(head);

        let tokenizer_size = self.tokenizer.size;
        let embedding_rows = as_embedding(first).map_or(0, |embedding| embedding.weight().shape()[0]);
        if embedding_rows < tokenizer_size {
            let error =
                input_error!("a language model's first step is an embedding of the tokenizer's {tokenizer_size} ids");
            return Err(self.graph.blame(first, error));
        }

        let logit_count = self.vocabulary();
        if !(tokenizer_size..=embedding_rows).contains(&logit_count) {
            let error = input_error!(
                "the last step gives {logit_count} logits; the tokenizer has {tokenizer_size} ids, \
                 and the embedding {embedding_rows}"
            );
            return Err(self.graph.blame(head, error));
        }
        Ok(())
    }

    fn ensure_unique_names(&self, modules: &[Arc<dyn Module>]) -> Result<()> {
        let mut seen_parameters = HashSet::new();
        let mut seen_names = HashSet::new();
        for module in modules {
            for parameter in module.parameters() {
                // Modules may share one parameter, as a tied head does.
                if !seen_parameters.insert(parameter.identity()) {
                    continue;
                }
                if !seen_names.insert(parameter.name().to_owned()) {
                    let name = quote(parameter.name());
                    let error = input_error!("two modules have the parameter {name}: give each a name of its own");
                    return Err(self.graph.blame(module.as_ref(), error));
                }
            }
        }
        Ok(())
    }
}

/// The first module that is not a container of others. An embedding counts, even if it has children.
fn first_to_run(modules: &[Arc<dyn Module>]) -> Option<&dyn Module> {
    modules.iter().map(Arc::as_ref).find(|&module| module.children().is_empty() || as_embedding(module).is_some())
}

fn as_embedding(module: &dyn Module) -> Option<&Embedding> {
    (module as &dyn Any).downcast_ref()
}
