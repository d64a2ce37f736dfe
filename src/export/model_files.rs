//! Writes the files of a merged model other than its weights.

use std::{fs, path::Path};

use candle_core::DType;
use serde_json::{Map, Value};

use super::{
    built_in_format::with_format,
    modelfile::{Import, Modelfile},
};
use crate::{
    adapter::file::{CHAT_TEMPLATE, gguf_names::architecture},
    data::Encoder,
    error::Result,
    files::{copy, read_json, write_atomic, write_json},
    model::{Base, EXTRA_TEMPLATES, Model, set_vocabulary, untie_head},
    report::Silent,
};

/// The slow tokenizer's files, which converters read.
const SLOW_TOKENIZER_FILES: [&str; 3] = ["tokenizer.model", "vocab.json", "merges.txt"];

/// The processors' configs, which servers need for a vision tower.
const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// Writes everything in the folder except the weights: the tokenizer, chat template, configs, any graph.yaml, and a
/// Modelfile for Ollama. `unties_head` says that the head no longer shares the embedding's weight.
pub fn write_config_files(
    model: &Model,
    encoder: &Encoder,
    dtype: Option<DType>,
    unties_head: bool,
    folder: &Path,
) -> Result<()> {
    model.tokenizer.write(folder)?;
    model.tokenizer.keep_decoder_in(folder)?;
    if let Some(base) = &model.base {
        if !model.tokenizer.is_changed() {
            copy_from_base(base, &SLOW_TOKENIZER_FILES, folder)?;
        }
        if is_multimodal(base) {
            copy_from_base(base, &PROCESSOR_FILES, folder)?;
        }
    }

    write_chat_template(model, encoder, folder)?;
    edit_json(&folder.join("generation_config.json"), |config| {
        config.insert("eos_token_id".into(), encoder.stops.clone().into());
    })?;
    write_graph_sources(model, folder)?;
    // Only loradeck can load a model with a graph of its own, and the rest is for other programs.
    if !model.is_standard() {
        return Ok(());
    }

    edit_json(&folder.join("config.json"), |config| {
        if unties_head {
            untie_head(config);
        }
        set_storage(config, dtype);
        if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
            set_storage(text_config, dtype);
        }
    })?;
    write_modelfile(model, encoder, folder)
}

fn write_modelfile(model: &Model, encoder: &Encoder, folder: &Path) -> Result<()> {
    // When Ollama converts a folder, this key alone decides whether its prompts get a BOS token.
    let settings = read_json_or_empty(&folder.join("tokenizer_config.json"))?;
    let adds_bos = settings.get("add_bos_token") == Some(&Value::Bool(true));

    let import = Import { architecture: architecture(&model.base_modules)?, adds_bos, context_limit: None };
    write_atomic(&folder.join("Modelfile"), Modelfile::for_folder(encoder, import).text)
}

/// Whether a base has a vision or an audio tower. Only then are its layers under a module called `language_model`.
fn is_multimodal(base: &Base) -> bool {
    base.layer_prefix.is_some_and(|layer_prefix| layer_prefix.contains("language_model"))
}

fn read_json_or_empty(path: &Path) -> Result<Map<String, Value>> {
    if path.exists() { read_json(path) } else { Ok(Map::new()) }
}

/// Changes the object in a JSON file. A file that is missing counts as an empty object.
fn edit_json(path: &Path, change: impl FnOnce(&mut Map<String, Value>)) -> Result<()> {
    let mut config = read_json_or_empty(path)?;
    change(&mut config);
    write_json(path, &config)
}

/// Copies those of the named files that the base has.
fn copy_from_base(base: &Base, names: &[&str], folder: &Path) -> Result<()> {
    for name in names {
        if let Some(file) = base.repo.find(name, &Silent)? {
            copy(&file, &folder.join(name))?;
        }
    }
    Ok(())
}

/// Gives the tokenizer's files the encoder's template. llama.cpp prefers the template in tokenizer_config.json, and
/// transformers the file, so both must be right.
fn write_chat_template(model: &Model, encoder: &Encoder, folder: &Path) -> Result<()> {
    let template_file = folder.join(CHAT_TEMPLATE);
    let tokenizer_config = folder.join("tokenizer_config.json");

    // The folder has the base's templates so far, which were copied with its tokenizer.
    let keeps_base_template = encoder.template_source() == model.tokenizer.template.as_deref();
    if !keeps_base_template {
        // The base may have neither the file nor the folder, so a failure is ignored.
        let _ = fs::remove_file(&template_file);
        let _ = fs::remove_dir_all(folder.join(EXTRA_TEMPLATES));
        edit_json(&tokenizer_config, |config| {
            config.shift_remove("chat_template");
        })?;
    }

    let Some(trained) = encoder.template_source() else {
        return Ok(());
    };
    // The rest of the prompt format, such as the template's arguments, is built into the template's source.
    let template = with_format(trained, encoder);
    // A base's template that is only in tokenizer_config.json is right as it is. One in a file must go there too.
    let has_base_template_file = keeps_base_template && template_file.exists();
    if encoder.own_template.is_some() || has_base_template_file || template != trained {
        write_atomic(&template_file, &template)?;
        edit_json(&tokenizer_config, |config| {
            config.insert("chat_template".into(), template.into());
        })?;
    }

    // The base's separate template for tools is kept unless the config has given a `chat_template` of its own.
    if encoder.own_template.is_none()
        && let Some(for_tools) = &model.tokenizer.tool_template
    {
        write_atomic(&folder.join(EXTRA_TEMPLATES).join("tool_use.jinja"), with_format(for_tools, encoder))?;
    }
    Ok(())
}

/// Writes the files that describe the graph: the base's, which are in `base/` if the model has a graph.yaml.
fn write_graph_sources(model: &Model, folder: &Path) -> Result<()> {
    let mut base_folder = folder.to_owned();
    if let Some(text) = &model.graph_source {
        write_atomic(&folder.join("graph.yaml"), text)?;
        base_folder.push("base");
    }

    let Some(base) = &model.base else {
        return Ok(());
    };
    base.write_graph_sources(&base_folder)?;

    // The copy of config.json still has the number of tokens from before the vocabulary was resized.
    let is_resized = base.stored_vocabulary.is_some();
    if is_resized {
        edit_json(&base_folder.join("config.json"), |config| set_vocabulary(config, model.vocabulary()))?;
    }
    Ok(())
}

/// Makes a config say how the weights have been written: dequantised, and in `dtype` if there is one.
fn set_storage(config: &mut Map<String, Value>, dtype: Option<DType>) {
    config.shift_remove("quantization_config");

    let name = match dtype {
        Some(DType::BF16) => Some("bfloat16".into()),
        Some(DType::F16) => Some("float16".into()),
        Some(_) => Some("float32".into()),
        None => config.get("dtype").or(config.get("torch_dtype")).cloned(),
    };
    // transformers 5 reads `dtype`, and earlier versions and other programs read `torch_dtype`.
    if let Some(name) = name {
        config.insert("dtype".into(), name.clone());
        config.insert("torch_dtype".into(), name);
    }
}
