//! Builds the parts of a PEFT adapter that replace the base's weights: `modules_to_save` and `trainable_token_indices`.

use std::collections::BTreeSet;

use super::{
    BaseModule, BaseModules, Part,
    delta::{TokenRows, WholeWeight},
    peft_config::{PeftConfig, TokenIndices},
    tensor_names::TOKEN_ROWS,
};
use crate::{
    error::{Result, bail, input_error},
    graph::Parameter,
    text::quote,
};

/// Gives the parameter with a name and shape, either from a file or newly created.
pub(super) type ParameterSource<'a> = &'a mut dyn FnMut(&str, &[usize]) -> Result<Parameter>;

impl PeftConfig {
    /// Adds to `modules_to_save` the modules that older versions of PEFT matched by any suffix, as `norm` matches
    /// `input_layernorm`, if the file has their weights. `has_tensor` says whether it has a tensor of some name.
    pub(super) fn extend_modules_to_save(&mut self, base_modules: &BaseModules, has_tensor: impl Fn(&str) -> bool) {
        let mut paths = Vec::new();
        for module in base_modules.all() {
            let is_named = self.modules_to_save.iter().any(|name| module.path.ends_with(name));
            if is_named && !self.saves(module) && has_tensor(&module.saved_weight_name()) {
                paths.push(module.path.to_string());
            }
        }
        self.modules_to_save.extend(paths);
    }

    /// The ids whose rows `trainable_token_indices` trains in a module, or `None` if there are none.
    pub(super) fn trained_tokens(&self, module: &BaseModule, base_modules: &BaseModules) -> Option<&[u32]> {
        let ids = match self.trainable_token_indices.as_ref()? {
            TokenIndices::OfEmbedding(ids) if base_modules.is_token_embedding(module) => ids,
            TokenIndices::OfEmbedding(_) => return None,
            TokenIndices::ByModule(by_module) => {
                let (_, ids) = by_module.iter().find(|(name, _)| module.path.ends_with(*name))?;
                ids
            }
        };
        if ids.is_empty() { None } else { Some(ids) }
    }

    /// The parts for `modules_to_save`. A tied head is a module of its own, unless `ensure_weight_tying` is set.
    pub(super) fn saved_parts(&self, base_modules: &BaseModules, get_parameter: ParameterSource) -> Result<Vec<Part>> {
        let shared_head = self.head_sharing_saved_embedding(base_modules);
        let mut parts = Vec::new();
        for module in base_modules.all() {
            let is_shared_head = shared_head.is_some_and(|head| head.id == module.id);
            // A head that shares the embedding's weight gets its part along with the embedding, below.
            if !self.saves(module) || is_shared_head {
                continue;
            }
            if module.experts().is_some() {
                bail!("`modules_to_save` has the experts {}, which is not implemented", quote(&module.path));
            }

            let weight = get_parameter(&module.saved_weight_name(), module.weight.shape())?;
            if module.is_embedding
                && let Some(head) = shared_head
            {
                parts.push(Part::unscaled(head, WholeWeight(weight.clone())));
            }
            parts.push(Part::unscaled(module, WholeWeight(weight)));

            if let Some(base_bias) = &module.bias {
                let bias = get_parameter(&Self::tensor(module, "bias"), base_bias.shape())?;
                parts.push(Part::bias(module, bias));
            }
        }
        Ok(parts)
    }

    /// The head, if it uses the embedding's saved weight.
    pub(super) fn head_sharing_saved_embedding<'a>(&self, base_modules: &'a BaseModules) -> Option<&'a BaseModule> {
        if !self.ensure_weight_tying || !self.saves(base_modules.embedding()?) {
            return None;
        }
        base_modules.head().filter(|head| head.is_tied_head())
    }

    /// If `module` is a tied head that uses the embedding's trained rows, their ids. A tied head uses them unless the
    /// config lists other ids for it.
    pub(super) fn shared_tokens(&self, module: &BaseModule, base_modules: &BaseModules) -> Option<&[u32]> {
        if !module.is_tied_head() {
            return None;
        }

        let embedding_ids = self.trained_tokens(base_modules.embedding()?, base_modules)?;
        match self.trained_tokens(module, base_modules) {
            Some(head_ids) if head_ids != embedding_ids => None,
            _ => Some(embedding_ids),
        }
    }

    /// The parts for `trainable_token_indices`.
    pub(super) fn token_parts(&self, base_modules: &BaseModules, get_parameter: ParameterSource) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        let mut embedding_rows = None;
        // The embedding comes first, since a tied head takes its rows.
        for module in [base_modules.embedding(), base_modules.head()] {
            let Some(module) = module else { continue };
            let &[vocabulary, width] = module.weight.shape() else { continue };

            if let Some(ids) = self.shared_tokens(module, base_modules)
                && let Some(rows) = embedding_rows.take()
            {
                parts.push(Part::unscaled(module, TokenRows { ids: ids.into(), rows }));
            } else if let Some(ids) = self.trained_tokens(module, base_modules) {
                check_ids(ids, vocabulary)?;
                let rows = get_parameter(&Self::tensor(module, TOKEN_ROWS), &[ids.len(), width])?;
                embedding_rows = Some(rows.clone());
                parts.push(Part::unscaled(module, TokenRows { ids: ids.into(), rows }));
            }
        }
        Ok(parts)
    }
}

/// Refuses a token id that is outside the vocabulary, or is listed twice.
pub(super) fn check_ids(ids: &[u32], vocabulary: usize) -> Result<()> {
    const KEY: &str = "lora.trainable_token_indices";

    let mut seen = BTreeSet::new();
    for &id in ids {
        if id as usize >= vocabulary {
            let error = input_error!("`trainable_token_indices` has {id}, and the vocabulary has {vocabulary} tokens");
            return Err(error.at_key(KEY));
        }
        if !seen.insert(id) {
            return Err(input_error!("`trainable_token_indices` has {id} twice").at_key(KEY));
        }
    }
    Ok(())
}
