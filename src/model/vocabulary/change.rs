//! Gives a pretrained model another vocabulary: an adapter's tokenizer, more tokens, or a resized embedding and head.
//!
//! A new row of the embedding or the head starts as the mean of the stored ones, which is the centre of the values that
//! transformers would draw.

use std::sync::Arc;

use tokenizers::AddedToken;

use super::adapter::{AdapterVocabulary, TABLE_ROWS};
use crate::{
    adapter::file::files_beside,
    config::TrainConfig,
    error::{Error, Result},
    files::Repo,
    model::{Base, TOKENIZER_FILES, Tokenizer, tokenizer::id_count},
    report::Reporter,
};

impl Base {
    /// The model with the vocabulary that a config asks for.
    pub(in crate::model) fn with_vocabulary(self, config: &TrainConfig, reporter: &dyn Reporter) -> Result<Self> {
        let sources = [("tokenizer", &config.tokenizer), ("init_adapter", &config.init_adapter)];
        let adopted = match sources.into_iter().find_map(|(key, source)| Some((key, source.as_ref()?))) {
            Some((key, source)) => {
                AdapterVocabulary::read(source, &self.tokenizer, reporter).map_err(|error| error.at_key(key))?
            }
            None => AdapterVocabulary::default(),
        };
        // A `tokenizer` that changes nothing may be a mistyped path, so its file must at least exist.
        if let Some(source) =
            config.tokenizer.as_ref().filter(|_| adopted.tokenizer.is_none() && adopted.rows.is_none())
        {
            let repo = files_beside(source).map_or_else(|| Repo::open(source), |(_, repo)| Ok(repo));
            repo.and_then(|repo| repo.get(TOKENIZER_FILES[0], reporter)).map_err(|error| error.at_key("tokenizer"))?;
        }
        self.adopting(adopted, config)
    }

    /// The model with a vocabulary that has been read, and then with the tokens that the config adds.
    pub(super) fn adopting(self, adopted: AdapterVocabulary, config: &TrainConfig) -> Result<Self> {
        let (own, stored) = (self.tokenizer.clone(), self.vocabulary());
        let wanted: Vec<_> = config.special_tokens.iter().chain(&config.eos_token).collect();
        let has_plain = config.added_tokens.iter().all(|text| own.inner.token_to_id(text).is_some());
        let has_tokens = has_plain
            && wanted.iter().all(|text| own.has_special(text))
            && config.eos_token.iter().all(|eos| own.eos() == Some(eos));
        if adopted.tokenizer.is_none() && adopted.rows.is_none_or(|rows| rows == stored) && has_tokens {
            return Ok(self);
        }
        let mut tokenizer = Tokenizer { compatible: Arc::default(), ..Tokenizer::clone(&own) };
        let mut settings = own.settings()?;
        if let Some(other) = adopted.tokenizer {
            if config.eos_token.is_none() {
                tokenizer.mark_compatible(adopted.digests, other.recorded_rows()?);
            }
            // The chat template stays the model's. Whether to use an adapter's own is decided separately.
            let template = settings.shift_remove("chat_template");
            settings = other.settings()?;
            settings.shift_remove("chat_template");
            settings.extend(template.map(|template| ("chat_template".into(), template)));
            tokenizer.specials.extend(other.specials);
            tokenizer.inner = other.inner;
        }
        let new = wanted.into_iter().filter(|text| !tokenizer.has_special(text));
        let new = Vec::from_iter(new.map(|text| AddedToken::from(text, true).normalized(false)));
        let plain = config.added_tokens.iter().filter(|text| tokenizer.inner.token_to_id(text).is_none());
        let new = [new, plain.map(|text| AddedToken::from(text, false).normalized(false)).collect()].concat();
        tokenizer.inner.add_tokens(new).map_err(Error::failure)?;
        tokenizer.specials.extend(config.eos_token.clone().map(|token| ("eos_token".into(), token.into())));
        let eos = tokenizer.eos().and_then(|eos| tokenizer.inner.token_to_id(eos));
        tokenizer.stops.splice(0..0, eos.filter(|eos| own.stops.first() != Some(eos)));

        let new_tokens = tokenizer.ids_new_to(&own);
        let needed = new_tokens.last().map_or(own.size, |&id| own.size.max(id as usize + 1));
        let rows = adopted.rows.filter(|&rows| rows >= own.size).unwrap_or(stored).max(needed);
        tokenizer.size = rows.min(id_count(&tokenizer.inner));
        settings.insert(TABLE_ROWS.into(), rows.into());
        tokenizer.changed = Some(settings);
        let mut base = if rows == stored { self } else { self.resized(rows)? };
        (base.tokenizer, base.new_tokens) = (Arc::new(tokenizer), new_tokens);
        Ok(base)
    }
}
