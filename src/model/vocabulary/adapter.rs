//! Reads the vocabulary that an adapter was trained with, and compares it with a model's.
//!
//! Parsing a tokenizer can take a second. So one that has been found compatible with a model's is remembered by the digests
//! of its files, and is not parsed again for that model.

use std::sync::{MutexGuard, PoisonError};

use serde_json::Value;

use crate::{
    adapter::file::{AdapterFiles, FilesBeside, files_beside},
    error::Result,
    files::digest,
    model::{
        TOKENIZER_FILES, Tokenizer,
        tokenizer::{RowsByDigests, TOKENIZER_CONFIG, TOKENIZER_JSON},
    },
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
    /// Reads the vocabulary of `source`, and compares its tokenizer with the model's.
    pub fn read(source: &str, model_tokenizer: &Tokenizer, reporter: &dyn Reporter) -> Result<Self> {
        let Some(FilesBeside { place, repo }) = files_beside(source) else { return Ok(Self::default()) };
        // An adapter's own embedding or head shows the number of rows. Without one, its tokenizer may record that.
        let rows = AdapterFiles::find(&place, reporter).ok().and_then(|files| files.vocabulary());
        let Some(tokenizer_file) = repo.find(TOKENIZER_JSON, reporter)? else { return Ok(Self::compatible(rows)) };
        let config_file = repo.find(TOKENIZER_CONFIG, reporter)?;

        let mut digests = vec![digest([tokenizer_file])?];
        if let Some(file) = config_file {
            digests.push(digest([file])?);
        }
        // The files need no parsing if they have been compared before, or if they are the model's own.
        if let Some(recorded_rows) = model_tokenizer.compatible_tokenizers().get(&digests).copied() {
            return Ok(Self::compatible(rows.or(recorded_rows)));
        }
        if !model_tokenizer.is_changed() && model_tokenizer.has_files_with(&digests) {
            return Ok(Self::compatible(rows));
        }

        let no_size_limit = usize::MAX;
        let tokenizer = Tokenizer::open_as(&repo, no_size_limit, &model_tokenizer.model_type, reporter)?;
        let recorded_rows = tokenizer.recorded_rows()?;
        let rows = rows.or(recorded_rows);
        let has_other_eos = tokenizer.eos().is_some_and(|eos| Some(eos) != model_tokenizer.eos());
        if has_other_eos || tokenizer.token_missing_from(model_tokenizer).is_some() {
            return Ok(Self { tokenizer: Some(tokenizer), digests, rows });
        }

        model_tokenizer.mark_compatible(digests, recorded_rows);
        Ok(Self::compatible(rows))
    }

    /// A vocabulary that needs no other tokenizer than the model's.
    fn compatible(rows: Option<usize>) -> Self {
        Self { rows, ..Self::default() }
    }

    /// Whether it differs from the vocabulary of the model that it was compared with, whose head has `model_rows`.
    pub fn differs(&self, model_rows: usize) -> bool {
        self.tokenizer.is_some() || self.rows.is_some_and(|rows| rows != model_rows)
    }
}

impl Tokenizer {
    /// The size of the embedding that its tokenizer_config.json records, if loradeck wrote that file.
    pub(super) fn recorded_rows(&self) -> Result<Option<usize>> {
        let rows = self.settings()?.get(TABLE_ROWS).and_then(Value::as_u64);
        Ok(rows.map(|rows| rows as usize))
    }

    /// Remembers that the tokenizer whose files have these `digests` has no token and no EOS that this one lacks.
    pub(super) fn mark_compatible(&self, digests: Vec<String>, recorded_rows: Option<usize>) {
        self.compatible_tokenizers().insert(digests, recorded_rows);
    }

    fn compatible_tokenizers(&self) -> MutexGuard<'_, RowsByDigests> {
        self.compatible.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether its files have these `digests`, which are in the order of [`TOKENIZER_FILES`].
    fn has_files_with(&self, digests: &[String]) -> bool {
        for (name, expected) in TOKENIZER_FILES.into_iter().zip(digests) {
            let Some(file) = self.file(name) else { return false };
            if !digest([file]).is_ok_and(|found| found == *expected) {
                return false;
            }
        }
        true
    }
}

/// Whether the adapter at `source` has a tokenizer, or a whole embedding or head. If not, it fits any vocabulary.
pub fn may_bring_vocabulary(source: &str) -> bool {
    let Some(FilesBeside { place, repo }) = files_beside(source) else { return false };

    let lacks_tokenizer = matches!(repo.find(TOKENIZER_JSON, &Silent), Ok(None));
    if !lacks_tokenizer {
        return true;
    }
    AdapterFiles::find(&place, &Silent).is_ok_and(|files| files.vocabulary().is_some())
}
