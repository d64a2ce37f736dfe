//! Loads a model's tokenizer, with its chat template and special tokens, from the files that transformers saves.
//!
//! A model that is trained from scratch gets a built-in byte-level tokenizer instead.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    error::{Error, Result, input_error},
    files::{self, Progress, Repo, read_json, read_text, write_atomic, write_json},
    text::display_path,
};

/// A Hugging Face tokenizer, with the settings that templates and generation need.
pub struct Tokenizer {
    pub inner: tokenizers::Tokenizer,
    /// The number of ids that both the tokenizer and the model know.
    pub size: usize,
    /// The chat template.
    pub template: Option<String>,
    /// The template for rows with tools, if the model has a separate one.
    pub tool_template: Option<String>,
    /// `bos_token`, `eos_token` and the like, which templates read.
    pub specials: Map<String, Value>,
    /// The ids that end generation: the tokenizer's EOS, and every `eos_token_id` in the model's configs.
    pub stops: Vec<u32>,
    /// The files that it came from, which an export copies.
    files: Vec<PathBuf>,
}

/// The two forms that `chat_template` can take in tokenizer_config.json.
#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

/// The end-of-text token of the byte-level tokenizer.
const BYTES_EOS: &str = "<|end|>";

impl Tokenizer {
    /// Loads the tokenizer of `repo`, for a model whose vocabulary has `size` ids.
    pub fn open(repo: &Repo, size: usize, progress: Progress) -> Result<Self> {
        let path = repo.get("tokenizer.json", progress)?;
        let mut tokenizer = tokenizers::Tokenizer::from_file(&path)
            .map_err(|error| input_error!("{} is damaged: {error}", display_path(&path)))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::failure)?;
        let mut files = vec![path];
        let mut optional = |name: &str| repo.find(name, progress).inspect(|path| files.extend(path.clone()));
        let json = |path: Option<PathBuf>| path.map_or(Ok(Map::new()), |path| read_json(&path));
        let mut settings = json(optional("special_tokens_map.json")?)?;
        settings.extend(json(optional("tokenizer_config.json")?)?.into_iter().filter(|(_, value)| !value.is_null()));
        let jinja = optional("chat_template.jinja")?;
        let generation = json(optional("generation_config.json")?)?;

        let mut templates = match settings.remove("chat_template").and_then(|value| serde_json::from_value(value).ok())
        {
            Some(Templates::One(template)) => HashMap::from([("default".into(), template)]),
            Some(Templates::Named(named)) => {
                named.into_iter().map(|Named { name, template }| (name, template)).collect()
            }
            None => HashMap::new(),
        };
        let template = jinja.map(|path| read_text(&path, 1 << 20)).transpose()?.or(templates.remove("default"));

        let configs = [json(repo.find("config.json", progress)?)?, generation];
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
        let size = size.min(
            tokenizer
                .get_vocab_size(true)
                .max(tokenizer.get_added_tokens_decoder().keys().max().map_or(0, |&id| id as usize + 1)),
        );
        Ok(Self {
            inner: tokenizer,
            size,
            template,
            tool_template: templates.remove("tool_use"),
            specials,
            stops,
            files,
        })
    }

    /// The tokenizer for a model trained from scratch: each byte's id is its value, and id 256 ends a text.
    pub fn bytes() -> Result<Self> {
        // The byte-level scheme writes printable bytes as themselves, and the others as U+0100 on.
        let mut spare = 0x100..;
        let mut sign = |byte: u8| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
            _ => spare.next().and_then(char::from_u32).unwrap_or_default(),
        };
        let vocab: Map<_, _> = (0..=255).map(|byte| (sign(byte).into(), byte.into())).collect();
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
            specials,
            stops: vec![256],
            files: Vec::new(),
        })
    }

    pub fn bos(&self) -> Option<&str> {
        self.specials.get("bos_token")?.as_str()
    }

    pub fn eos(&self) -> Option<&str> {
        self.specials.get("eos_token")?.as_str()
    }

    /// Ids as text. With `special`, special tokens are shown too.
    pub fn decode(&self, ids: &[u32], special: bool) -> String {
        self.inner.decode(ids, !special).unwrap_or_default()
    }

    /// The text of each token. A token that ends inside a character gets an empty string, and the next gets the whole
    /// character.
    pub fn pieces(&self, ids: &[u32]) -> Vec<String> {
        let mut stream = self.inner.decode_stream(false);
        ids.iter().map(|&id| stream.step(id).ok().flatten().unwrap_or_default()).collect()
    }

    /// Writes its files into a model folder.
    pub fn write(&self, folder: &Path) -> Result<()> {
        if self.files.is_empty() {
            write_atomic(&folder.join("tokenizer.json"), self.inner.to_string(false).map_err(Error::failure)?)?;
            write_json(&folder.join("tokenizer_config.json"), &self.specials)?;
        }
        self.files.iter().try_for_each(|file| files::copy(file, &folder.join(files::file_name(file))))
    }
}
