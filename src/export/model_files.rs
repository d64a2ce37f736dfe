//! Writes the files of a merged model other than its weights.

use std::{fs, path::Path};

use candle_core::DType;
use serde_json::{Map, Value};

use super::modelfile;
use crate::{
    adapter::file::CHAT_TEMPLATE,
    data::Encoder,
    error::Result,
    files::{copy, read_json, write_atomic, write_json},
    model::{EXTRA_TEMPLATES, Model, set_vocabulary, untie_head},
    report::Silent,
};

/// Writes everything in the folder except the weights: the tokenizer, chat template, configs, any graph.yaml, and a
/// Modelfile for Ollama. `untied` says that the head no longer shares the embedding's weight.
pub fn write_config_files(
    model: &Model,
    encoder: &Encoder,
    dtype: Option<DType>,
    untied: bool,
    folder: &Path,
) -> Result<()> {
    model.tokenizer.write(folder)?;
    if let Some(base) = &model.base {
        // Converters read the slow tokenizer's files, and servers need the processors' configs for a vision tower.
        let for_towers = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
        let has_towers = base.layers.is_some_and(|layers| layers.contains("language_model"));
        for name in ["tokenizer.model", "vocab.json", "merges.txt"]
            .into_iter()
            .filter(|_| !model.tokenizer.is_changed())
            .chain(for_towers.into_iter().filter(|_| has_towers))
        {
            base.repo.find(name, &Silent)?.map_or(Ok(()), |file| copy(&file, &folder.join(name)))?;
        }
    }
    let edit_json = |name: &str, change: &dyn Fn(&mut Map<String, Value>)| {
        let path = folder.join(name);
        let mut config = if path.exists() { read_json(&path)? } else { Map::new() };
        change(&mut config);
        write_json(&path, &config)
    };
    // llama.cpp prefers the template in tokenizer_config.json, and transformers the file, so both must be right.
    if encoder.template_source() != model.tokenizer.template.as_deref() {
        let _ = (fs::remove_file(folder.join(CHAT_TEMPLATE)), fs::remove_dir_all(folder.join(EXTRA_TEMPLATES)));
        edit_json("tokenizer_config.json", &|config| drop(config.shift_remove("chat_template")))?;
    }
    if let Some(template) = encoder.template_source() {
        let is_in_a_file = encoder.own_template.is_some() || folder.join(CHAT_TEMPLATE).exists();
        if is_in_a_file {
            write_atomic(&folder.join(CHAT_TEMPLATE), template)?;
            edit_json("tokenizer_config.json", &|config| drop(config.insert("chat_template".into(), template.into())))?;
        }
    }
    edit_json("generation_config.json", &|config| {
        drop(config.insert("eos_token_id".into(), encoder.stops.clone().into()))
    })?;
    if let Some(text) = &model.graph_source {
        write_atomic(&folder.join("graph.yaml"), text)?;
    }
    let base_folder = if model.graph_source.is_some() { folder.join("base") } else { folder.into() };
    if let Some(base) = &model.base {
        base.write_graph_sources(&base_folder)?;
        if base.stored_vocabulary.is_some() {
            let name = if model.graph_source.is_some() { "base/config.json" } else { "config.json" };
            edit_json(name, &|config| set_vocabulary(config, model.vocabulary()))?;
        }
    }
    if !model.is_standard() {
        return Ok(());
    }
    let edit_config = |config: &mut Map<String, Value>| {
        // The weights have been dequantised.
        config.shift_remove("quantization_config");
        let name = dtype.map(|dtype| match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        });
        // transformers 5 reads `dtype`, and earlier versions and other programs read `torch_dtype`.
        let stored = config.get("dtype").or(config.get("torch_dtype")).cloned();
        if let Some(name) = name.map(Value::from).or(stored) {
            config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), name.clone())));
        }
    };
    edit_json("config.json", &|config| {
        if untied {
            untie_head(config);
        }
        edit_config(config);
        config.get_mut("text_config").and_then(Value::as_object_mut).into_iter().for_each(edit_config);
    })?;
    write_atomic(&folder.join("Modelfile"), modelfile::for_folder(encoder))
}
