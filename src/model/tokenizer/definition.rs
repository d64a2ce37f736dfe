//! Loads a model's tokenizer, with its chat template and special tokens, from the files that transformers saves.
//!
//! A model that is trained from scratch gets a built-in byte-level tokenizer instead.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde_json::{Map, Value, json};

use super::{
    chat_templates::{EXTRA_TEMPLATES, named_templates, read_template},
    config::{add_tokens, check_post_processor, rebuild_pipeline},
};
use crate::{
    adapter::file::CHAT_TEMPLATE,
    error::{Error, FileResult, Result, catch_panic, input_error},
    files::{self, Repo, read_json, write_atomic, write_json},
    report::Reporter,
    text::display_path,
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
    /// `bos_token`, `eos_token` and the like, which templates read.
    pub specials: Map<String, Value>,
    /// The ids that end generation: the tokenizer's EOS, and every `eos_token_id` in the model's configs.
    pub stops: Vec<u32>,
    /// The files that it came from, which an export copies, by their names in the repository.
    pub(in crate::model) files: Vec<(String, PathBuf)>,
    /// If its tokens have been changed from those in its files, the settings for its new tokenizer_config.json.
    pub(in crate::model) changed: Option<Map<String, Value>>,
    /// The adapters' tokenizers that have been found to add nothing to this one.
    pub(in crate::model) compatible: Arc<Mutex<RowsByDigests>>,
}

/// For the digests of a tokenizer's files, the size of the embedding that those files record.
type RowsByDigests = HashMap<Vec<String>, Option<usize>>;

/// The files that a changed tokenizer is written as.
pub const TOKENIZER_FILES: [&str; 2] = ["tokenizer.json", "tokenizer_config.json"];

/// One more than a tokenizer's highest id.
pub fn id_count(tokenizer: &tokenizers::Tokenizer) -> usize {
    let added = tokenizer.get_added_tokens_decoder();
    tokenizer.get_vocab_size(true).max(added.keys().max().map_or(0, |&id| id as usize + 1))
}

/// The end-of-text token of the byte-level tokenizer.
const BYTES_EOS: &str = "<|end|>";

impl Tokenizer {
    /// Loads the tokenizer of `repo`, for a model whose vocabulary has `size` ids.
    pub fn open(repo: &Repo, size: usize, reporter: &dyn Reporter) -> Result<Self> {
        let path = repo.get("tokenizer.json", reporter)?;
        let damaged = |cause: &dyn std::fmt::Display| input_error!("{} is damaged: {cause}", display_path(&path));
        let read = catch_panic(|| tokenizers::Tokenizer::from_file(&path)).map_err(|cause| damaged(&cause))?;
        let mut tokenizer = read.map_err(|error| damaged(&error))?;
        check_post_processor(&tokenizer).map_err(|error| damaged(&error))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::failure)?;
        let mut files = vec![("tokenizer.json".to_owned(), path.clone())];
        let mut optional = |name: &str| {
            repo.find(name, reporter).inspect(|path| files.extend(path.clone().map(|path| (name.into(), path))))
        };
        let json = |path: Option<PathBuf>| path.map_or(Ok(Map::new()), |path| read_json(&path));
        let (token_map, config) =
            (json(optional("special_tokens_map.json")?)?, json(optional("tokenizer_config.json")?)?);
        let has_token_list = config.contains_key("added_tokens_decoder");
        let added = if has_token_list { Map::new() } else { json(optional("added_tokens.json")?)? };
        let jinja = optional(CHAT_TEMPLATE)?;
        let tool_jinja = optional(&format!("{EXTRA_TEMPLATES}/tool_use.jinja"))?;
        let generation = json(optional("generation_config.json")?)?;
        let model = json(repo.find("config.json", reporter)?)?;
        let text_tower = model.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default();
        let configs = [model, generation, text_tower];

        // transformers reads special_tokens_map.json only for a config without a list of tokens, and then prefers it.
        let layers = if has_token_list { [Map::new(), config] } else { [config, token_map] };
        let mut settings: Map<_, _> = layers.into_iter().flatten().filter(|(_, value)| !value.is_null()).collect();
        let model_type = configs[0].get("model_type").and_then(Value::as_str).unwrap_or_default();
        rebuild_pipeline(&mut tokenizer, &settings, model_type)?;
        add_tokens(&mut tokenizer, &settings, &added)?;
        tokenizer.set_encode_special_tokens(settings.get("split_special_tokens") == Some(&true.into()));
        let mut templates = named_templates(settings.remove("chat_template"));
        // Files of templates replace all those in the config.
        if jinja.is_some() || tool_jinja.is_some() {
            templates.retain(|name, _| name == "default");
        }
        let read = |file: Option<PathBuf>| file.map(|file| read_template(&file)).transpose();
        let template = read(jinja)?.or(templates.remove("default"));
        let tool_template = read(tool_jinja)?.or(templates.remove("tool_use"));
        let unknown_template = [CHAT_TEMPLATE, "tokenizer_config.json"]
            .into_iter()
            .filter(|_| template.is_none())
            .find_map(|file| repo.why_unknown(file));

        let ids = |key: &str| -> Vec<u32> {
            let values = configs.iter().filter_map(|config| config.get(key));
            let listed = values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
            listed.filter_map(|id| id.as_u64()?.try_into().ok()).collect()
        };
        let text = |value: &Value| Some(value.get("content").unwrap_or(value).clone()).filter(Value::is_string);
        let specials = settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let mut specials: Map<_, _> = specials.filter_map(|(name, value)| Some((name.clone(), text(value)?))).collect();
        for name in ["bos_token", "eos_token"] {
            if let (false, Some(token)) = (
                settings.contains_key(name),
                ids(&format!("{name}_id")).first().and_then(|&id| tokenizer.id_to_token(id)),
            ) {
                // GPT-2 names its tokens only by id. A chat model that names no BOS has none.
                if name == "eos_token" || template.is_none() {
                    specials.insert(name.into(), token.into());
                }
            }
        }
        let own_eos = specials.get("eos_token").and_then(|token| tokenizer.token_to_id(token.as_str()?));
        let stops = own_eos.into_iter().chain(ids("eos_token_id")).collect();
        let size = size.min(id_count(&tokenizer));
        Ok(Self {
            inner: tokenizer,
            size,
            template,
            tool_template,
            unknown_template,
            specials,
            stops,
            files,
            changed: None,
            compatible: Arc::default(),
        })
    }

    /// The tokenizer for a model trained from scratch: each byte's id is its value, and id 256 ends a text.
    pub fn bytes() -> Result<Self> {
        // The byte-level scheme writes printable bytes as themselves, and the others as U+0100 on.
        let mut spare = 0x100..;
        let mut character = |byte: u8| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
            _ => spare.next().and_then(char::from_u32).unwrap_or_default(),
        };
        let vocab: Map<_, _> = (0..=255).map(|byte| (character(byte).into(), byte.into())).collect();
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let end = json!({
            "id": 256, "content": BYTES_EOS, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        let whole =
            json!({"version": "1.0", "added_tokens": [end], "pre_tokenizer": level, "decoder": level, "model": model});
        let tokenizer = whole.to_string().parse().map_err(Error::failure)?;
        let specials = Map::from_iter([("eos_token".into(), BYTES_EOS.into())]);
        Ok(Self {
            inner: tokenizer,
            size: 257,
            template: None,
            tool_template: None,
            unknown_template: None,
            specials,
            stops: vec![256],
            files: Vec::new(),
            changed: None,
            compatible: Arc::default(),
        })
    }

    pub fn bos(&self) -> Option<&str> {
        self.specials.get("bos_token")?.as_str()
    }

    pub fn eos(&self) -> Option<&str> {
        self.specials.get("eos_token")?.as_str()
    }

    /// Ids as text. With `special`, special tokens are shown too.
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
        let (once, twice) = (self.decode_with_special_tokens(&[id]), self.decode_with_special_tokens(&[id, id]));
        twice.strip_prefix(&once).map_or(once.clone(), Into::into)
    }

    /// Writes its files into a model folder.
    pub fn write(&self, folder: &Path) -> Result<()> {
        if self.files.is_empty() {
            write_atomic(&folder.join("tokenizer.json"), self.inner.to_string(false).map_err(Error::failure)?)?;
            write_json(&folder.join("tokenizer_config.json"), &self.specials)?;
        }
        let is_outdated =
            |name: &str| self.is_changed() && ["special_tokens_map.json", "added_tokens.json"].contains(&name);
        self.files.iter().filter(|(name, _)| !is_outdated(name)).try_for_each(|(name, file)| {
            let copy = folder.join(name);
            std::fs::create_dir_all(copy.with_file_name("")).writing(&copy)?;
            files::copy(file, &copy)
        })?;
        self.write_if_changed(folder)
    }

    /// Whether it has other tokens than the base model's files give.
    pub fn is_changed(&self) -> bool {
        self.changed.is_some()
    }

    /// Whether both are known to be the same, given that they are of one base model.
    pub fn is_same_as(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || !self.is_changed() && !other.is_changed()
    }

    pub(in crate::model) fn has_special(&self, text: &str) -> bool {
        self.inner.get_added_vocabulary().is_special_token(text)
    }

    pub(in crate::model) fn file(&self, name: &str) -> Option<&Path> {
        self.files.iter().find(|(own, _)| own == name).map(|(_, file)| file.as_path())
    }

    /// The contents of its tokenizer_config.json.
    pub(in crate::model) fn settings(&self) -> Result<Map<String, Value>> {
        self.file(TOKENIZER_FILES[1]).map_or(Ok(Map::new()), read_json)
    }

    /// The ids of its tokens that `other` lacks, or uses for another token.
    pub(in crate::model) fn ids_new_to(&self, other: &Self) -> Vec<u32> {
        let is_new =
            |id: &u32| self.inner.id_to_token(*id).is_some_and(|token| other.inner.id_to_token(*id) != Some(token));
        (0..id_count(&self.inner) as u32).filter(is_new).collect()
    }

    /// The first of its tokens that `other` does not have at the same id.
    pub(in crate::model) fn token_missing_from(&self, other: &Self) -> Option<String> {
        self.inner.id_to_token(*self.ids_new_to(other).first()?)
    }

    /// Writes [`TOKENIZER_FILES`] into a folder, if it is changed. transformers reads those alone.
    pub fn write_if_changed(&self, folder: &Path) -> Result<()> {
        let Some(mut settings) = self.changed.clone() else { return Ok(()) };
        let mut added = Vec::from_iter(self.inner.get_added_tokens_decoder());
        added.sort_by_key(|(id, _)| *id);
        settings.insert(
            "added_tokens_decoder".into(),
            added.iter().map(|(id, token)| (id.to_string(), json!(token))).collect(),
        );
        settings.extend(self.specials.clone());
        write_atomic(&folder.join(TOKENIZER_FILES[0]), self.inner.to_string(false).map_err(Error::failure)?)?;
        write_json(&folder.join(TOKENIZER_FILES[1]), &settings)
    }
}
