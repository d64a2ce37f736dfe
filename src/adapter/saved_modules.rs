//! Builds the parts of a PEFT adapter that replace the base's weights: `modules_to_save` and `trainable_token_indices`.

use std::collections::BTreeSet;

use super::{
    BaseModule, BaseModules, Part,
    delta::{Bias, TokenRows, WholeWeight},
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
    pub(super) fn add_suffix_matches(&mut self, base_modules: &BaseModules, has_tensor: impl Fn(&str) -> bool) {
        let is_meant = |module: &&BaseModule| {
            let is_named = self.modules_to_save.iter().any(|name| module.path.ends_with(name));
            is_named && !self.saves(module) && has_tensor(&module.saved_weight_name())
        };
        let paths: Vec<_> = base_modules.all().filter(is_meant).map(|module| module.path.to_string()).collect();
        self.modules_to_save.extend(paths);
    }

    /// The ids whose rows are trained in a module.
    pub(super) fn trained_tokens(&self, module: &BaseModule, base_modules: &BaseModules) -> Option<&[u32]> {
        let ids = match self.trainable_token_indices.as_ref()? {
            TokenIndices::OfEmbedding(ids) => {
                Some(ids).filter(|_| base_modules.embedding().is_some_and(|own| own.id == module.id))
            }
            TokenIndices::ByModule(all) => {
                all.iter().find(|(name, _)| module.path.ends_with(*name)).map(|(_, ids)| ids)
            }
        };
        ids.map(Vec::as_slice).filter(|ids| !ids.is_empty())
    }

    /// The parts for `modules_to_save`. A tied head is a module of its own, unless `ensure_weight_tying` is set.
    pub(super) fn saved_parts(&self, base_modules: &BaseModules, get_parameter: ParameterSource) -> Result<Vec<Part>> {
        let shared_head = self.head_sharing_saved_embedding(base_modules);
        let mut parts = Vec::new();
        for module in base_modules
            .all()
            .filter(|module| self.saves(module) && shared_head.is_none_or(|head| head.id != module.id))
        {
            if module.experts().is_some() {
                bail!("`modules_to_save` has the experts {}, which is not implemented", quote(&module.path));
            }
            let weight = get_parameter(&module.saved_weight_name(), module.weight.shape())?;
            parts.extend(
                shared_head
                    .filter(|_| module.is_embedding)
                    .map(|head| Part::unscaled(head, WholeWeight(weight.clone()), false)),
            );
            parts.push(Part::unscaled(module, WholeWeight(weight), false));
            if let Some(base) = &module.bias {
                parts.push(Part::unscaled(
                    module,
                    Bias(get_parameter(&Self::bias_tensor(module, false), base.shape())?),
                    true,
                ));
            }
        }
        Ok(parts)
    }

    /// The head, if it uses the embedding's saved weight.
    pub(super) fn head_sharing_saved_embedding<'a>(&self, base_modules: &'a BaseModules) -> Option<&'a BaseModule> {
        let is_saved = base_modules.embedding().is_some_and(|embedding| self.saves(embedding));
        base_modules.head().filter(|head| self.ensure_weight_tying && is_saved && head.is_tied_head())
    }

    /// If `module` is a tied head that uses the embedding's trained rows, their ids. It does unless it has other ids.
    pub(super) fn shared_tokens(&self, module: &BaseModule, base_modules: &BaseModules) -> Option<&[u32]> {
        let embedding = base_modules.embedding().filter(|_| module.is_tied_head())?;
        let own = self.trained_tokens(module, base_modules);
        self.trained_tokens(embedding, base_modules).filter(|&ids| own.is_none_or(|own| own == ids))
    }

    /// The parts for `trainable_token_indices`.
    pub(super) fn token_parts(&self, base_modules: &BaseModules, get_parameter: ParameterSource) -> Result<Vec<Part>> {
        let (mut parts, mut embedding_rows) = (Vec::new(), None);
        for module in base_modules.embedding().into_iter().chain(base_modules.head()) {
            let &[count, width] = module.weight.shape() else { continue };
            let shared = self.shared_tokens(module, base_modules).zip(embedding_rows.take());
            let (ids, rows) = match (shared, self.trained_tokens(module, base_modules)) {
                (Some(shared), _) => shared,
                (None, Some(ids)) => {
                    check_ids(ids, count)?;
                    (ids, get_parameter(&Self::tensor(module, TOKEN_ROWS), &[ids.len(), width])?)
                }
                (None, None) => continue,
            };
            embedding_rows = Some(rows.clone());
            parts.push(Part::unscaled(module, TokenRows { ids: ids.into(), rows }, false));
        }
        Ok(parts)
    }
}

/// Refuses a token id that is outside the vocabulary, or is listed twice.
pub(super) fn check_ids(ids: &[u32], vocabulary: usize) -> Result<()> {
    let mut seen = BTreeSet::new();
    let problem = match ids.iter().find(|&&id| id as usize >= vocabulary || !seen.insert(id)) {
        Some(&id) if id as usize >= vocabulary => format!("{id}, and the vocabulary has {vocabulary} tokens"),
        Some(id) => format!("{id} twice"),
        None => return Ok(()),
    };
    Err(input_error!("`trainable_token_indices` has {problem}").at_key("lora.trainable_token_indices"))
}
