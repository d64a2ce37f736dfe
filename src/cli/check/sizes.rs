//! The part of `check`'s report that follows from a model's shapes: its parameters, the adapter's targets and the memory.
//!
//! It is the whole report where there is no experiment, or a folder has only a config.json, so
//! that a model can be sized before it is fetched.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use crate::{
    adapter::Adapter,
    cli::table::Facts,
    config::Experiment,
    error::Result,
    files::short_commit,
    model::{Base, Model, device::Placement},
    report::{Recorder, Reporter},
    text::{bytes, count, display_path, list},
    train::{
        RunPlan,
        memory::{self, Estimate},
        trained_values,
    },
};

/// The report on a model for which no data can be read.
pub struct Sizes {
    model: Model,
    adapter: Arc<Adapter>,
    placement: Placement,
    estimate: Estimate,
    warnings: Vec<String>,
}

impl Sizes {
    /// The report, or `None` if there is more of the experiment's model than its config.json.
    pub fn of_config_alone(experiment: &Experiment, reporter: &dyn Reporter) -> Result<Option<Self>> {
        let Some(name) = &experiment.train.base_model else { return Ok(None) };
        let base = Base::open_config_alone(name).map_err(|error| error.at_key("base_model"))?;
        let Some(base) = base else { return Ok(None) };

        let model = Model::over(Some(Arc::new(base)), experiment)?;
        let reason = "the model's folder has no tokenizer.json and no weights, which training needs";
        Self::of(model, experiment, reason, reporter).map(Some)
    }

    /// The report for an experiment that has a model and no data.
    pub fn without_data(experiment: &Experiment, reporter: &dyn Reporter) -> Result<Self> {
        if let Some(sizes) = Self::of_config_alone(experiment, reporter)? {
            return Ok(sizes);
        }
        Self::of(Model::plan(experiment, reporter)?, experiment, "there is no train.yaml", reporter)
    }

    /// `reason` says why no data is checked.
    fn of(model: Model, experiment: &Experiment, reason: &str, reporter: &dyn Reporter) -> Result<Self> {
        let config = &experiment.train;
        model.ensure_runs()?;
        let adapter = RunPlan::plan_adapter(experiment, &model, reporter)?;

        let notes = Recorder::new(reporter);
        let placement = Placement::choose(config, &notes)?;
        let estimate = memory::estimate_for_full_rows(&model, &adapter, &placement, config);
        model.report_caveats(&notes);
        notes.note(&format!(
            "{reason}; so the data was not checked, and the memory is for batches of {} rows of {} tokens",
            config.train_batch_size,
            config.assumed_row_length()
        ));

        Ok(Self { model, adapter, placement, estimate, warnings: notes.texts() })
    }

    pub fn text(&self) -> String {
        let mut facts = Facts::default();
        facts.add("model", describe_model(&self.model, &self.placement.to_string()));
        add_adapter_facts(&mut facts, &self.model, &self.adapter);
        facts.add("memory", describe_memory(&self.estimate));

        format!("{}\n{}", facts.into_table(), note_lines(&self.warnings))
    }

    pub fn json(&self) -> Value {
        json!({
            "targets": self.adapter.parts.len(),
            "trained_parameters": trained_values(&self.model, &self.adapter),
            "parameters": self.model.graph().tree().parameters,
            "device": self.placement.to_string(),
            "memory": self.estimate,
            "warnings": self.warnings,
        })
    }
}

pub fn describe_model(model: &Model, device: &str) -> String {
    let name = display_path(model.name().unwrap_or("graph.yaml").as_ref());
    format!("{name}, {} parameters, on {device}", count(model.graph().tree().parameters))
}

/// Adds the report's line on the commits that a run would take from the hub, if it takes any.
pub fn add_commit_facts(facts: &mut Facts, experiment: &Experiment) {
    let mut commits = Vec::new();
    for name in experiment.hub_names() {
        if let Some(commit) = experiment.commits.get(&name) {
            commits.push(name.at(short_commit(commit)));
        }
    }
    if !commits.is_empty() {
        facts.add("commits", commits.join(", "));
    }
}

/// Adds the report's lines on the adapter's targets and on the number of trained parameters.
pub fn add_adapter_facts(facts: &mut Facts, model: &Model, adapter: &Adapter) {
    facts.add("targets", describe_targets(adapter));

    let trained = trained_values(model, adapter);
    let percent = 100.0 * trained as f64 / model.graph().tree().parameters as f64;
    facts.add("trained", format!("{} parameters, {percent:.2}% of the model's", count(trained)));
}

/// For each method, how many modules it changes and what they are called.
fn describe_targets(adapter: &Adapter) -> String {
    if adapter.parts.is_empty() {
        return "none".into();
    }

    let mut names_by_method: IndexMap<&str, Vec<&str>> = IndexMap::new();
    for part in &adapter.parts {
        // Only a part that is not of the adapter's own type has a label, such as a bias or a module trained in full.
        let method = part.delta.label().unwrap_or(adapter.method);
        names_by_method.entry(method).or_default().push(part.module.leaf());
    }

    let mut descriptions = Vec::new();
    for (method, names) in &names_by_method {
        let distinct_names: IndexSet<_> = names.iter().collect();
        descriptions.push(format!("{} ({method}): {}", names.len(), list(distinct_names)));
    }
    descriptions.join("; ")
}

pub fn describe_memory(estimate: &Estimate) -> String {
    let mut text = format!("about {} at the peak", bytes(estimate.peak));
    if let Some(free) = estimate.free {
        text += &format!(", of {} free", bytes(free));
    }

    text += &format!(
        ": weights {}, training state {}, activations {}",
        bytes(estimate.weights),
        bytes(estimate.trained),
        bytes(estimate.activations)
    );
    text
}

/// The lines with which a report ends, one for each warning.
pub fn note_lines(warnings: &[String]) -> String {
    warnings.iter().map(|warning| format!("note: {warning}\n")).collect()
}
