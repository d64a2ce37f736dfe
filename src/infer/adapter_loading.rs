//! Reads an adapter for a model, and warns if it seems to have been made for another.

use std::path::Path;

use candle_core::Device;

use super::model_name::is_same_model;
use crate::{
    adapter::{
        Adapter,
        file::{self, AdapterFiles, Purpose},
    },
    error::Result,
    files::{Repo, TempFolder},
    model::Model,
    report::{Reporter, Silent},
    runs::{TrainedOn, adapter_path},
    text::{display_path, quote},
};

/// Reads an adapter, and any weights of new modules beside it, from a folder, file, run or hub id.
pub fn read_adapter(model: &Model, path: &str, reporter: &dyn Reporter) -> Result<Adapter> {
    let place = adapter_path(path)?;
    let modules = model.read_modules(place.as_ref())?;
    let has_only_new_modules = modules.is_some() && !Path::new(&place).join(file::CONFIG).exists();
    if has_only_new_modules {
        return Ok(Adapter { method: "new modules", modules, ..Adapter::default() });
    }

    // Shapes and names can be checked, and the targets shown, before the model has its weights.
    let device = model.compute().map_or(&Device::Cpu, |compute| &compute.device);
    let adapter = AdapterFiles::find(&place, reporter)?.load(&model.base_modules, device, Purpose::Inference)?;
    Ok(Adapter { modules, ..adapter })
}

/// Reads the adapter that has this name in a mix, and reports what does not fit. An error blames its key in mix.yaml.
pub fn load_adapter(model: &Model, name: &str, path: &str, reporter: &dyn Reporter) -> Result<Adapter> {
    let advice = model.vocabulary_advice(path, reporter).map(|advice| format!("{}: {advice}", quote(name)));
    let adapter = match read_adapter(model, path, reporter) {
        Ok(adapter) => adapter,
        Err(mut error) => {
            if let Some(advice) = advice {
                error = error.note(advice);
            }
            return Err(error.at_key(format_args!("adapters.{name}")));
        }
    };

    let other_model = base_model_warning(model, name, &adapter)
        .or_else(|| revision_warning(model, name, &adapter))
        .or_else(|| graph_warning(model, name, path));
    for warning in [advice, adapter.ignored_tensors_warning(name), other_model].into_iter().flatten() {
        reporter.warn(&warning);
    }
    Ok(adapter)
}

/// A copy of an adapter that is being trained, with values of its own. It is saved to a temporary folder and read back.
pub fn frozen_copy(model: &Model, adapter: &Adapter) -> Result<Adapter> {
    // Only a LoRA's parts are trained. Any other adapter, or one without parts, has no values that could change.
    let Some(config) = &adapter.lora else {
        return Ok(adapter.clone());
    };
    if adapter.parts.is_empty() {
        return Ok(adapter.clone());
    }

    let mut tensors = Vec::new();
    for parameter in adapter.parameters() {
        tensors.push((parameter.name().to_owned(), parameter.values()?.to_device(&Device::Cpu)?));
    }

    let folder = TempFolder::new()?;
    file::save(folder.path(), config, &tensors)?;
    read_adapter(model, &folder.path().to_string_lossy(), &Silent)
}

/// A warning if the adapter names another base model.
fn base_model_warning(model: &Model, name: &str, adapter: &Adapter) -> Option<String> {
    let made_for = adapter.base_model.as_deref()?;
    let in_use = model.name()?;
    if is_same_model(made_for, in_use) {
        return None;
    }
    Some(format!(
        "{} was made for {}, and the model is {}",
        quote(name),
        quote(made_for),
        display_path(in_use.as_ref())
    ))
}

/// A warning if the adapter names another revision of the base model than the one that is loaded.
fn revision_warning(model: &Model, name: &str, adapter: &Adapter) -> Option<String> {
    let made_for = adapter.base_revision.as_deref()?;
    let Repo::Hub(repo) = &model.base.as_ref()?.repo else {
        return None;
    };
    if repo.is_revision(made_for) {
        return None;
    }

    let loaded = repo.commit().unwrap_or_default();
    Some(format!(
        "{} was made for revision {} of the model, and this is {loaded}; `--model NAME@REVISION` chooses one",
        quote(name),
        quote(made_for)
    ))
}

/// A warning if the adapter is in a run that was trained on another graph.
fn graph_warning(model: &Model, name: &str, path: &str) -> Option<String> {
    let trained_on = TrainedOn::of_adapter(adapter_path(path).ok()?.as_ref())?;
    // A fingerprint that is too new to be compared gives no warning.
    let is_same_graph = trained_on.is(model.graph())?;
    if is_same_graph {
        return None;
    }
    Some(format!("{} was trained on another graph than this model has; its run's config/ has that one", quote(name)))
}
