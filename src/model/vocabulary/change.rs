//! Gives a pretrained model another vocabulary: an adapter's tokenizer, more tokens, or a resized embedding and head.
//!
//! A new row of the embedding or the head starts as the mean of the stored ones, which is the centre of the values that
//! transformers would draw.

use std::sync::Arc;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::adapter::{AdapterVocabulary, TABLE_ROWS};
use crate::{
    adapter::file::files_beside,
    config::TrainConfig,
    error::{Error, Result},
    files::Repo,
    model::{
        Base, Tokenizer,
        tokenizer::{TOKENIZER_JSON, id_count, keep_added_text},
    },
    report::Reporter,
};

impl Base {
    /// The model with the vocabulary that a config asks for.
    pub(in crate::model) fn with_vocabulary(self, config: &TrainConfig, reporter: &dyn Reporter) -> Result<Self> {
        let vocabulary = if let Some(source) = &config.tokenizer {
            read_named_tokenizer(source, &self.tokenizer, reporter).map_err(|error| error.at_key("tokenizer"))?
        } else if let Some(source) = &config.init_adapter {
            AdapterVocabulary::read(source, &self.tokenizer, reporter).map_err(|error| error.at_key("init_adapter"))?
        } else {
            AdapterVocabulary::default()
        };
        self.adopting(vocabulary, config)
    }

    /// The model with a vocabulary that has been read, and then with the tokens that the config adds.
    pub(super) fn adopting(self, vocabulary: AdapterVocabulary, config: &TrainConfig) -> Result<Self> {
        let original = self.tokenizer.clone();
        let stored_rows = self.vocabulary();
        if !vocabulary.differs(stored_rows) && original.has_tokens_of(config) {
            return Ok(self);
        }

        // `compatible` lists the adapters' tokenizers that are known to add nothing to this one. That may not hold for
        // the changed copy, so its list starts empty.
        let mut tokenizer = Tokenizer { compatible: Arc::default(), ..Tokenizer::clone(&original) };
        let mut settings = original.settings()?;
        if let Some(other) = vocabulary.tokenizer {
            // The result has all of that tokenizer's tokens. It has its EOS too, unless the config names another.
            if config.eos_token.is_none() {
                tokenizer.mark_compatible(vocabulary.digests, other.recorded_rows()?);
            }
            settings = with_template_of(other.settings()?, settings);
            tokenizer.specials.extend(other.specials);
            tokenizer.inner = other.inner;
        }
        tokenizer.add_tokens_of(config)?;
        tokenizer.put_eos_first_in_stops();

        let new_tokens = tokenizer.ids_new_to(&original);

        // The embedding and the head take the adapter's size, unless that would drop some of the base's tokens.
        let mut rows = match vocabulary.rows {
            Some(adapter_rows) if adapter_rows >= original.size => adapter_rows,
            _ => stored_rows.max(original.size),
        };
        // They grow further if a new token would have no row.
        if let Some(&highest_new_id) = new_tokens.last() {
            rows = rows.max(highest_new_id as usize + 1);
        }

        tokenizer.size = rows.min(id_count(&tokenizer.inner));
        settings.insert(TABLE_ROWS.into(), rows.into());
        tokenizer.changed = Some(settings);

        let mut base = if rows == stored_rows { self } else { self.resized(rows)? };
        base.tokenizer = Arc::new(tokenizer);
        base.new_tokens = new_tokens;
        Ok(base)
    }
}

impl Tokenizer {
    /// Whether it already has every token that a config adds, and the config's EOS as its own.
    fn has_tokens_of(&self, config: &TrainConfig) -> bool {
        let has_plain = config.added_tokens.iter().all(|text| self.inner.token_to_id(text).is_some());
        let has_specials = config.special_tokens.iter().all(|text| self.has_special(text));
        let has_eos = config.eos_token.as_deref().is_none_or(|eos| self.has_special(eos) && self.eos() == Some(eos));
        has_plain && has_specials && has_eos
    }

    /// Adds those of a config's tokens that it lacks, the special ones first, and takes the config's EOS.
    fn add_tokens_of(&mut self, config: &TrainConfig) -> Result<()> {
        let mut specials: Vec<_> = config.special_tokens.iter().collect();
        if let Some(eos) = &config.eos_token {
            specials.push(eos);
        }

        // The second argument of `AddedToken::from` says whether the token is special.
        let mut missing = Vec::new();
        for text in specials {
            if !self.has_special(text) {
                missing.push(AddedToken::from(text, true).normalized(false));
            }
        }
        for text in &config.added_tokens {
            if self.inner.token_to_id(text).is_none() {
                missing.push(AddedToken::from(text, false).normalized(false));
            }
        }
        self.inner.add_tokens(missing).map_err(Error::failure)?;
        keep_added_text(&mut self.inner)?;

        if let Some(eos) = &config.eos_token {
            self.specials.insert("eos_token".into(), eos.clone().into());
        }
        Ok(())
    }

    fn put_eos_first_in_stops(&mut self) {
        let Some(eos) = self.eos().and_then(|eos| self.inner.token_to_id(eos)) else { return };
        if self.stops.first() != Some(&eos) {
            self.stops.insert(0, eos);
        }
    }
}

/// Reads the vocabulary that a config's `tokenizer` names, and compares it with the model's.
fn read_named_tokenizer(
    source: &str,
    model_tokenizer: &Tokenizer,
    reporter: &dyn Reporter,
) -> Result<AdapterVocabulary> {
    let vocabulary = AdapterVocabulary::read(source, model_tokenizer, reporter)?;

    // A `tokenizer` that changes nothing may be a mistyped path, so its file must at least exist.
    if vocabulary.tokenizer.is_none() && vocabulary.rows.is_none() {
        let repo = match files_beside(source) {
            Some(beside) => beside.repo,
            None => Repo::open(source)?,
        };
        repo.get(TOKENIZER_JSON, reporter)?;
    }
    Ok(vocabulary)
}

/// An adapter's tokenizer settings, with the chat template of the model's. Whether to use an adapter's own is decided
/// separately.
fn with_template_of(mut adapter: Map<String, Value>, mut model: Map<String, Value>) -> Map<String, Value> {
    adapter.shift_remove("chat_template");
    if let Some(template) = model.shift_remove("chat_template") {
        adapter.insert("chat_template".into(), template);
    }
    adapter
}
