//! Reads the vocabulary that an adapter was trained with, and compares it with a model's.
//!
//! Parsing a tokenizer can take a second. So one that has been found compatible with a model's is remembered by the digests
//! of its files, and is not parsed again for that model.

use std::sync::PoisonError;

use serde_json::Value;

use crate::{
    adapter::file::{AdapterFiles, files_beside},
    error::Result,
    files::digest,
    model::{TOKENIZER_FILES, Tokenizer},
    report::{Reporter, Silent},
};

/// The key in a written tokenizer_config.json for the number of rows in the model's embedding and head.
pub(super) const TABLE_ROWS: &str = "loradeck_vocab_size";

/// The vocabulary in the folder of an adapter, or of another model.
#[derive(Default)]
pub(super) struct AdapterVocabulary {
    /// Its tokenizer, if that has a token or an EOS that the model's lacks.
    pub tokenizer: Option<Tokenizer>,
    /// The digests of that tokenizer's files.
    pub digests: Vec<String>,
    /// The number of rows in its embedding and its head, if that is known.
    pub rows: Option<usize>,
}

impl AdapterVocabulary {
    /// Reads the vocabulary of `source`, and compares its tokenizer with the model's, which is `known`.
    pub fn read(source: &str, known: &Tokenizer, reporter: &dyn Reporter) -> Result<Self> {
        let Some((place, repo)) = files_beside(source) else { return Ok(Self::default()) };
        let rows = AdapterFiles::find(&place, reporter).ok().and_then(|files| files.vocabulary());
        let compatible = |recorded_rows| Self { rows: rows.or(recorded_rows), ..Self::default() };
        let Some(file) = repo.find(TOKENIZER_FILES[0], reporter)? else { return Ok(compatible(None)) };
        let files = std::iter::once(file).chain(repo.find(TOKENIZER_FILES[1], reporter)?);
        let digests = files.map(|file| digest([file])).collect::<Result<Vec<_>>>()?;
        if let Some(&recorded_rows) = known.compatible.lock().unwrap_or_else(PoisonError::into_inner).get(&digests) {
            return Ok(compatible(recorded_rows));
        }
        let is_copy = |(name, hash): (&str, &String)| {
            known.file(name).is_some_and(|own| digest([own]).is_ok_and(|own| own == *hash))
        };
        if !known.is_changed() && TOKENIZER_FILES.into_iter().zip(&digests).all(is_copy) {
            return Ok(compatible(None));
        }
        let tokenizer = Tokenizer::open(&repo, usize::MAX, reporter)?;
        let recorded_rows = tokenizer.recorded_rows()?;
        let has_other_eos = tokenizer.eos().is_some_and(|eos| Some(eos) != known.eos());
        if has_other_eos || tokenizer.token_missing_from(known).is_some() {
            return Ok(Self { tokenizer: Some(tokenizer), digests, rows: rows.or(recorded_rows) });
        }
        known.mark_compatible(digests, recorded_rows);
        Ok(compatible(recorded_rows))
    }

    /// Whether it differs from the vocabulary of the model that it was compared with, whose head has `model_rows`.
    pub fn differs(&self, model_rows: usize) -> bool {
        self.tokenizer.is_some() || self.rows.is_some_and(|rows| rows != model_rows)
    }
}

impl Tokenizer {
    /// The size of the embedding that its tokenizer_config.json records, if loradeck wrote that file.
    pub(super) fn recorded_rows(&self) -> Result<Option<usize>> {
        Ok(self.settings()?.get(TABLE_ROWS).and_then(Value::as_u64).map(|rows| rows as usize))
    }

    /// Remembers that the tokenizer whose files have these `digests` has no token and no EOS that this one lacks.
    pub(super) fn mark_compatible(&self, digests: Vec<String>, recorded_rows: Option<usize>) {
        self.compatible.lock().unwrap_or_else(PoisonError::into_inner).insert(digests, recorded_rows);
    }
}

/// Whether the adapter at `source` has a tokenizer, or a whole embedding or head. If not, it fits any vocabulary.
pub fn may_bring_vocabulary(source: &str) -> bool {
    files_beside(source).is_some_and(|(place, repo)| {
        !matches!(repo.find(TOKENIZER_FILES[0], &Silent), Ok(None))
            || AdapterFiles::find(&place, &Silent).is_ok_and(|files| files.vocabulary().is_some())
    })
}
