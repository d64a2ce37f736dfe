//! Loads a model's tokenizer, with its chat template and special tokens, from the files that transformers saves.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::{Map, Value};

use super::{
    TOKENIZER_CONFIG, TOKENIZER_JSON, Tokenizer,
    added_text::keep_added_text,
    chat_templates::{EXTRA_TEMPLATES, named_templates, read_template},
    class::Class,
    config::{add_tokens, check_post_processor},
    id_count,
};
use crate::{
    adapter::file::CHAT_TEMPLATE,
    error::{Error, Result, catch_panic, input_error},
    files::{Repo, read_json},
    report::Reporter,
    text::display_path,
};

impl Tokenizer {
    /// Loads the tokenizer of `repo`, for a model whose vocabulary has `size` ids.
    pub fn open(repo: &Repo, size: usize, reporter: &dyn Reporter) -> Result<Self> {
        let unknown_model_type = "";
        Self::open_as(repo, size, unknown_model_type, reporter)
    }

    /// Loads it as [`Self::open`] does. If `repo` has no model, as an adapter's has not, it is for one of `model_type`.
    pub(in crate::model) fn open_as(
        repo: &Repo,
        size: usize,
        model_type: &str,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let path = repo.get(TOKENIZER_JSON, reporter)?;
        let mut inner = read_tokenizer_json(&path)?;

        let mut finder = FileFinder { repo, reporter, found: vec![(TOKENIZER_JSON.to_owned(), path)] };
        let token_map = finder.read_json("special_tokens_map.json")?;
        let mut config = finder.read_json(TOKENIZER_CONFIG)?;
        let added_tokens = if has_token_list(&config) { Map::new() } else { finder.read_json("added_tokens.json")? };
        let template_file = finder.find(CHAT_TEMPLATE)?;
        let tool_template_file = finder.find(&format!("{EXTRA_TEMPLATES}/tool_use.jinja"))?;
        let generation = finder.read_json("generation_config.json")?;
        // config.json is not one of the tokenizer's files, so the finder must not list it.
        let model = read_json_if_found(repo.find("config.json", reporter)?)?;
        let configs = ModelConfigs { model, generation };

        let model_type = model_type_in(repo, &configs.model)?.unwrap_or(model_type.into());
        // transformers' own class for a model keeps only parts of tokenizer.json, and builds the rest itself.
        if let Some(class) = Class::of(&inner, &config, &configs.model, &model_type) {
            class.fill_in_tokens(&mut config, &inner);
            class.rebuild(&mut inner, &config)?;
        }

        let mut settings = merged_settings(config, token_map);
        add_tokens(&mut inner, &settings, &added_tokens)?;
        keep_added_text(&mut inner)?;
        inner.set_encode_special_tokens(settings.get("split_special_tokens") == Some(&Value::Bool(true)));

        let templates = Templates::read(settings.remove("chat_template"), template_file, tool_template_file)?;
        // A template may seem absent only because the hub could not be asked. That error is kept for whoever needs one.
        let mut unknown_template = None;
        if templates.chat.is_none() {
            unknown_template = repo.why_unknown(CHAT_TEMPLATE).or_else(|| repo.why_unknown(TOKENIZER_CONFIG));
        }

        let mut specials = special_tokens(&settings);
        // Where the settings lack a token, as GPT-2's do, the model's configs may give its id. That is not tried for
        // the BOS of a chat model, which has none unless it names one.
        let may_come_from_id: &[&str] =
            if templates.chat.is_none() { &["bos_token", "eos_token"] } else { &["eos_token"] };
        for &name in may_come_from_id {
            if !settings.contains_key(name)
                && let Some(&id) = configs.ids(&format!("{name}_id")).first()
                && let Some(token) = inner.id_to_token(id)
            {
                specials.insert(name.into(), token.into());
            }
        }

        Ok(Self {
            // These are the ids that both the model and the tokenizer know.
            size: size.min(id_count(&inner)),
            stops: stop_ids(&inner, &specials, &configs),
            context: None,
            inner,
            template: templates.chat,
            tool_template: templates.tools,
            unknown_template,
            response_template: settings.remove("response_template").unwrap_or_default(),
            specials,
            files: finder.found,
            model_type,
            changed: None,
            compatible: Arc::default(),
        })
    }
}

/// Reads a tokenizer.json, without any padding or truncation that it asks for.
fn read_tokenizer_json(path: &Path) -> Result<tokenizers::Tokenizer> {
    let damaged = |cause: &dyn Display| input_error!("{} is damaged: {cause}", display_path(path));
    let read = catch_panic(|| tokenizers::Tokenizer::from_file(path)).map_err(|cause| damaged(&cause))?;
    let mut tokenizer = read.map_err(|error| damaged(&error))?;
    check_post_processor(&tokenizer).map_err(|error| damaged(&error))?;

    tokenizer.with_padding(None).with_truncation(None).map_err(Error::failure)?;
    Ok(tokenizer)
}

/// The type of the model in `repo`, whose config.json is `config`. A model from a graph.yaml has the type of its base,
/// which is described one `base/` deeper.
fn model_type_in(repo: &Repo, config: &Map<String, Value>) -> Result<Option<String>> {
    let type_of = |config: &Map<String, Value>| Some(config.get("model_type")?.as_str()?.to_owned());
    let mut model_type = type_of(config);

    if let Repo::Folder(folder) = repo {
        let mut folder = folder.clone();
        while folder.join("graph.yaml").exists() {
            folder.push("base");
            if folder.join("config.json").exists() {
                model_type = type_of(&read_json(&folder.join("config.json"))?);
            }
        }
    }
    Ok(model_type)
}

/// Looks for a tokenizer's optional files, and lists those that exist.
struct FileFinder<'a> {
    repo: &'a Repo,
    reporter: &'a dyn Reporter,
    /// The files so far, by their names in the repository.
    found: Vec<(String, PathBuf)>,
}

impl FileFinder<'_> {
    fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.repo.find(name, self.reporter)?;
        if let Some(path) = &path {
            self.found.push((name.into(), path.clone()));
        }
        Ok(path)
    }

    fn read_json(&mut self, name: &str) -> Result<Map<String, Value>> {
        read_json_if_found(self.find(name)?)
    }
}

/// The contents of a file. One that was not found counts as empty.
fn read_json_if_found(path: Option<PathBuf>) -> Result<Map<String, Value>> {
    match path {
        Some(path) => read_json(&path),
        None => Ok(Map::new()),
    }
}

/// The contents of a model's config.json and generation_config.json.
struct ModelConfigs {
    model: Map<String, Value>,
    generation: Map<String, Value>,
}

impl ModelConfigs {
    /// The token ids that they give for `key`, alone or in a list. Those of the text tower come last.
    fn ids(&self, key: &str) -> Vec<u32> {
        let of_text_tower = self.model.get("text_config").and_then(|text| text.get(key));
        let given = [self.model.get(key), self.generation.get(key), of_text_tower];

        let mut ids = Vec::new();
        for value in given.into_iter().flatten() {
            let listed = match value {
                Value::Array(listed) => listed.as_slice(),
                single => std::slice::from_ref(single),
            };
            ids.extend(listed.iter().filter_map(as_id));
        }
        ids
    }
}

fn as_id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

/// Whether a tokenizer_config.json lists its added tokens.
fn has_token_list(config: &Map<String, Value>) -> bool {
    config.contains_key("added_tokens_decoder")
}

/// The settings of tokenizer_config.json and special_tokens_map.json that are not null.
fn merged_settings(config: Map<String, Value>, token_map: Map<String, Value>) -> Map<String, Value> {
    // transformers reads special_tokens_map.json only for a config without a list of tokens, and then prefers it.
    let overrides = if has_token_list(&config) { Map::new() } else { token_map };
    config.into_iter().chain(overrides).filter(|(_, value)| !value.is_null()).collect()
}

/// A model's chat templates.
struct Templates {
    chat: Option<String>,
    tools: Option<String>,
}

impl Templates {
    /// Reads each template from its file, or else from the `chat_template` of tokenizer_config.json.
    fn read(in_config: Option<Value>, chat_file: Option<PathBuf>, tools_file: Option<PathBuf>) -> Result<Self> {
        let mut named = named_templates(in_config);
        // If there is any file of a template, only the config's default one is still used.
        if chat_file.is_some() || tools_file.is_some() {
            named.retain(|name, _| name == "default");
        }

        let chat = match chat_file {
            Some(file) => Some(read_template(&file)?),
            None => named.remove("default"),
        };
        let tools = match tools_file {
            Some(file) => Some(read_template(&file)?),
            None => named.remove("tool_use"),
        };
        Ok(Self { chat, tools })
    }
}

/// The text of `bos_token`, `eos_token` and the like. Each is given as a string, or as an object with its `content`.
fn special_tokens(settings: &Map<String, Value>) -> Map<String, Value> {
    let mut specials = Map::new();
    for (name, value) in settings {
        let text = value.get("content").unwrap_or(value);
        if name.ends_with("_token") && text.is_string() {
            specials.insert(name.clone(), text.clone());
        }
    }
    specials
}

/// The ids that end generation, beginning with the tokenizer's EOS.
fn stop_ids(tokenizer: &tokenizers::Tokenizer, specials: &Map<String, Value>, configs: &ModelConfigs) -> Vec<u32> {
    let mut stops = Vec::new();
    if let Some(eos) = specials.get("eos_token").and_then(Value::as_str)
        && let Some(id) = tokenizer.token_to_id(eos)
    {
        stops.push(id);
    }
    stops.extend(configs.ids("eos_token_id"));
    stops
}
