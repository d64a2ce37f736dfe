//! Defines [`Tokenizer`], which turns ids back into text, compares itself with another, and writes its files.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde_json::{Map, Value, json};

use super::class::name_class_as_stored;
use crate::{
    error::{Error, FileResult, Result},
    files::{self, read_json, write_atomic, write_json},
};

/// A Hugging Face tokenizer, with the settings that templates and generation need.
#[derive(Clone)]
pub struct Tokenizer {
    pub inner: tokenizers::Tokenizer,
    /// The number of ids that both the tokenizer and the model know.
    pub size: usize,
    /// The chat template.
    pub template: Option<String>,
    /// The template for rows with tools, if the model has a separate one.
    pub tool_template: Option<String>,
    /// If it seems to have no template only because the hub could not be asked, the error that says so.
    pub unknown_template: Option<Error>,
    /// What its config says of the markers in a reply, for transformers' `parse_response`. It is null if nothing.
    pub response_template: Value,
    /// `bos_token`, `eos_token` and the like, which templates read.
    pub specials: Map<String, Value>,
    /// The ids that end generation: the tokenizer's EOS, and every `eos_token_id` in the model's configs.
    pub stops: Vec<u32>,
    /// The most tokens in a row that its model was made for, if that is known.
    pub context: Option<usize>,
    /// The files that it came from, which an export copies, by their names in the repository.
    pub(in crate::model) files: Vec<(String, PathBuf)>,
    /// The `model_type` of its model, which can decide its pipeline: how it normalises, splits and decodes text. It is
    /// empty if there is none.
    pub(in crate::model) model_type: String,
    /// If its tokens have been changed from those in its files, the settings for its new tokenizer_config.json.
    pub(in crate::model) changed: Option<Map<String, Value>>,
    /// The adapters' tokenizers that have been found to add nothing to this one.
    pub(in crate::model) compatible: Arc<Mutex<RowsByDigests>>,
}

/// For the digests of a tokenizer's files, the size of the embedding that those files record.
pub type RowsByDigests = HashMap<Vec<String>, Option<usize>>;

pub const TOKENIZER_JSON: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// The files that a changed tokenizer is written as.
pub const TOKENIZER_FILES: [&str; 2] = [TOKENIZER_JSON, TOKENIZER_CONFIG];

/// One more than a tokenizer's highest id.
pub fn id_count(tokenizer: &tokenizers::Tokenizer) -> usize {
    let highest_added = tokenizer.get_added_tokens_decoder().into_keys().max();
    let after_added = highest_added.map_or(0, |id| id as usize + 1);
    tokenizer.get_vocab_size(true).max(after_added)
}

impl Tokenizer {
    pub fn bos(&self) -> Option<&str> {
        self.specials.get("bos_token")?.as_str()
    }

    pub fn eos(&self) -> Option<&str> {
        self.specials.get("eos_token")?.as_str()
    }

    /// Ids as text, without the special tokens. Those may mark the parts of a reply, so only tests read text in this way.
    #[cfg(test)]
    pub fn decode(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, true).unwrap_or_default()
    }

    pub fn decode_with_special_tokens(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }

    /// The text of each token. A token that ends inside a character gets an empty string, and the next gets the whole
    /// character.
    pub fn pieces(&self, ids: &[u32]) -> Vec<String> {
        let mut stream = self.inner.decode_stream(false);
        ids.iter().map(|&id| stream.step(id).ok().flatten().unwrap_or_default()).collect()
    }

    /// One token's text as it reads within a text, with any space that begins it.
    pub fn token_text(&self, id: u32) -> String {
        // A decoder may strip the space that begins a text, so the token is read where it follows itself.
        let once = self.decode_with_special_tokens(&[id]);
        let twice = self.decode_with_special_tokens(&[id, id]);
        match twice.strip_prefix(&once) {
            Some(second) => second.to_owned(),
            None => once,
        }
    }

    /// Writes its files into a model folder.
    pub fn write(&self, folder: &Path) -> Result<()> {
        // The built-in tokenizer has no files to copy.
        if self.files.is_empty() {
            self.write_with_settings(folder, &self.specials)?;
        }

        for (name, file) in &self.files {
            // These two would override the tokens of a changed tokenizer with the old ones.
            let lists_tokens = name == "special_tokens_map.json" || name == "added_tokens.json";
            if lists_tokens && self.is_changed() {
                continue;
            }

            let copy = folder.join(name);
            let parent_folder = copy.with_file_name("");
            std::fs::create_dir_all(parent_folder).writing(&copy)?;
            files::copy(file, &copy)?;
        }

        self.write_if_changed(folder)
    }

    /// Whether it has other tokens than the base model's files give.
    pub fn is_changed(&self) -> bool {
        self.changed.is_some()
    }

    /// Whether both are known to be the same, given that they are of one base model. Two changed ones are not compared.
    pub fn is_same_as(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || (!self.is_changed() && !other.is_changed())
    }

    pub(in crate::model) fn has_special(&self, text: &str) -> bool {
        self.inner.get_added_vocabulary().is_special_token(text)
    }

    pub(in crate::model) fn file(&self, name: &str) -> Option<&Path> {
        self.files.iter().find(|(listed, _)| listed == name).map(|(_, file)| file.as_path())
    }

    /// The contents of its tokenizer_config.json.
    pub(in crate::model) fn settings(&self) -> Result<Map<String, Value>> {
        match self.file(TOKENIZER_CONFIG) {
            Some(file) => read_json(file),
            None => Ok(Map::new()),
        }
    }

    /// The ids of its tokens that `other` lacks, or uses for another token.
    pub(in crate::model) fn ids_new_to(&self, other: &Self) -> Vec<u32> {
        let mut ids = Vec::new();
        for id in 0..id_count(&self.inner) as u32 {
            let token = self.inner.id_to_token(id);
            if token.is_some() && token != other.inner.id_to_token(id) {
                ids.push(id);
            }
        }
        ids
    }

    /// The first of its tokens that `other` does not have at the same id.
    pub(in crate::model) fn token_missing_from(&self, other: &Self) -> Option<String> {
        let id = *self.ids_new_to(other).first()?;
        self.inner.id_to_token(id)
    }

    /// Writes [`TOKENIZER_FILES`] into a folder, if it is changed. transformers reads those alone.
    pub fn write_if_changed(&self, folder: &Path) -> Result<()> {
        let Some(mut settings) = self.changed.clone() else { return Ok(()) };

        let mut added: Vec<_> = self.inner.get_added_tokens_decoder().into_iter().collect();
        added.sort_by_key(|(id, _)| *id);
        let by_id = added.iter().map(|(id, token)| (id.to_string(), json!(token))).collect();
        settings.insert("added_tokens_decoder".into(), by_id);
        settings.extend(self.specials.clone());
        // tokenizer.json has the pipeline that is in use. The base model's tokenizer class could build another in
        // transformers, so the config names the class that reads that file as it is.
        name_class_as_stored(&mut settings);

        self.write_with_settings(folder, &settings)
    }

    /// Writes its tokenizer.json, and `settings` as its tokenizer_config.json.
    pub(super) fn write_with_settings(&self, folder: &Path, settings: &Map<String, Value>) -> Result<()> {
        let pretty = false;
        let text = self.inner.to_string(pretty).map_err(Error::failure)?;
        write_atomic(&folder.join(TOKENIZER_JSON), text)?;
        write_json(&folder.join(TOKENIZER_CONFIG), settings)
    }
}
