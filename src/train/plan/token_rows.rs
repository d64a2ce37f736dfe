//! Chooses the tokens whose rows of the embedding and the head a new run trains, although its config does not list them.
//!
//! A LoRA changes neither table. So without such rows it could teach the model neither a token that the config adds, nor
//! one that the base model has never learned to write.

use std::{collections::BTreeSet, sync::Arc};

use super::run_plan::RunPlan;
use crate::{
    adapter::{Adapter, BaseModule},
    error::{Result, input_error},
    report::Reporter,
    text::{list, quote},
};

impl RunPlan {
    /// Chooses the rows. Which tokens the base model has not learned is known only if its weights are on disk.
    pub fn choose_token_rows(&mut self) -> Result<()> {
        let mut ids = Vec::new();
        if self.adds_tokens() {
            ids.clone_from(&self.model.base_modules.new_tokens);
        }
        if self.experiment.train.train_unlearned_tokens {
            ids.extend(self.unlearned_tokens().unwrap_or_default());
        }
        self.set_token_rows(ids)
    }

    /// Chooses the rows again after downloading the base model's weights, if they were not on disk.
    pub fn settle_token_rows(&mut self, reporter: &dyn Reporter) -> Result<()> {
        if self.unlearned_tokens().is_none() {
            self.model.fetch_weights(reporter)?;
        }
        self.choose_token_rows()?;
        self.ensure_tokens_are_trained()
    }

    /// Makes the adapter train these tokens' rows. An `init_adapter` keeps its own shape, and so gets none.
    pub(in crate::train) fn set_token_rows(&mut self, ids: Vec<u32>) -> Result<()> {
        let config = &self.experiment.train;
        if config.init_adapter.is_none() && ids != self.token_rows {
            self.adapter = Arc::new(Adapter::plan(&self.model.base_modules, &config.lora, &ids)?);
            self.token_rows = ids;
        }
        Ok(())
    }

    /// The special and added tokens in the training rows' replies that the base model has, and has never learned to write.
    /// It is `None` if the base model's weights are not on disk.
    fn unlearned_tokens(&self) -> Option<Vec<u32>> {
        let mut candidates = BTreeSet::new();
        candidates.extend(self.model.tokenizer.inner.get_added_tokens_decoder().into_keys());
        candidates.extend(&self.corpus.encoder.stops);

        let mut written = self.corpus.train.reply_tokens_among(&candidates);
        written.retain(|id| !self.model.base_modules.new_tokens.contains(id));
        self.model.unlearned_tokens(&written)
    }

    /// Refuses a config under which a token needs a row in a table, and can get none. A tied head gets rows only along
    /// with the embedding.
    pub(super) fn ensure_tokens_are_trained(&self) -> Result<()> {
        let base_modules = &self.model.base_modules;
        for table in [base_modules.embedding(), base_modules.head()].into_iter().flatten() {
            let mut untrained = self.untrained_in(table, &self.token_rows);
            // The model can read a token that it has always had, so only the head matters for that one.
            untrained.retain(|id| table.is_head || base_modules.new_tokens.contains(id));
            if !untrained.is_empty() {
                let name = table.leaf();
                let error = input_error!(
                    "the base model has not learned {}, which would not be trained in {name}; add {name} to `lora.modules_to_save`",
                    self.describe_tokens(&untrained)
                );
                return Err(error.at_key("lora"));
            }
        }
        Ok(())
    }

    /// Tells which of the base model's own tokens it has not learned, and whether they are trained.
    pub(super) fn report_unlearned_tokens(&self, reporter: &dyn Reporter) {
        let Some(head) = self.model.base_modules.head() else { return };
        let unlearned = self.unlearned_tokens().unwrap_or_default();

        let untrained = self.untrained_in(head, &unlearned);
        if !untrained.is_empty() {
            let remedy = match self.experiment.train.init_adapter {
                Some(_) => "a new one would",
                None => "it would with `train_unlearned_tokens: true`",
            };
            reporter.warn(&format!(
                "the base model has never learned {}, and this adapter cannot teach it; {remedy}",
                self.describe_tokens(&untrained)
            ));
        } else if !unlearned.is_empty() {
            reporter.warn(&format!(
                "the base model has never learned {}, so the adapter has trained embeddings as well",
                self.describe_tokens(&unlearned)
            ));
        }
    }

    /// Those of the tokens whose rows in `table` the adapter cannot change.
    fn untrained_in(&self, table: &BaseModule, ids: &[u32]) -> Vec<u32> {
        let base_modules = &self.model.base_modules;
        ids.iter().copied().filter(|&id| !self.adapter.trains_token(id, table, base_modules)).collect()
    }

    fn describe_tokens(&self, ids: &[u32]) -> String {
        list(ids.iter().map(|&id| quote(&self.model.tokenizer.decode_with_special_tokens(&[id]))))
    }
}
