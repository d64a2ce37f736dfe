//! Finds the model that a mix's runs were trained on. Their adapters may fit another of the same shapes, and would then
//! give wrong results.

use super::commits::hold_to_adapters;
use crate::{
    config::{Experiment, Mix, Setting},
    error::Result,
    infer::is_same_model,
    report::Reporter,
    runs::{Record, run_of},
    train::folder::input_digests,
};

/// Whether the user has named the experiment's model for the adapters at hand, and not in a train file for the next run.
pub fn is_model_chosen(experiment: &Experiment) -> bool {
    experiment.train_file().is_none() || experiment.is_overridden("base_model")
}

/// The model of the mix's first run, if none of its runs was trained on the experiment's. Muted adapters count only if all
/// are muted, so that muting them shows their own base model.
pub fn other_model_of_runs(experiment: &Experiment, mix: &Mix) -> Option<String> {
    let configured = experiment.train.base_model.as_deref()?;
    let mut entries: Vec<_> = mix.applied().map(|(_, entry)| entry).collect();
    if entries.is_empty() {
        entries = mix.adapters.values().collect();
    }

    let mut first = None;
    for entry in entries {
        let Some(run) = run_of(entry.path.as_ref()) else { continue };
        let Ok(record) = Record::stored(&run) else { continue };
        let Some(trained_on) = record.setting("base_model").as_str().map(String::from) else { continue };
        if is_same_model(&trained_on, configured) || has_files_of_model(experiment, &record) {
            return None;
        }
        first.get_or_insert(trained_on);
    }
    first
}

/// Whether the experiment's model is a folder with the files that the run was trained on, as after a renaming.
fn has_files_of_model(experiment: &Experiment, record: &Record) -> bool {
    let Some(recorded) = record.inputs.get("base_model") else { return false };
    input_digests(experiment).get("base_model") == Some(recorded)
}

/// The experiment on the model that the mix's runs were trained on, if its train file names another and the user has not.
pub fn on_model_of_runs(experiment: &Experiment, mix: &Mix, reporter: &dyn Reporter) -> Result<Option<Experiment>> {
    if is_model_chosen(experiment) {
        return Ok(None);
    }
    let Some(model) = other_model_of_runs(experiment, mix) else { return Ok(None) };

    let mut adjusted = experiment.overridden([Setting::new("base_model", model)])?;
    hold_to_adapters(&mut adjusted, mix, reporter);
    Ok(Some(adjusted))
}
