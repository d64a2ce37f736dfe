//! The part of `check`'s report that follows from a model's shapes: its parameters, the adapter's targets and the memory.
//!
//! It is the whole report for a folder that has only a config.json, so that a model can be sized before it is fetched.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use crate::{
    adapter::Adapter,
    cli::output::table,
    config::Experiment,
    error::Result,
    model::{Base, Model, device::Placement},
    report::{Recorder, Reporter},
    text::{bytes, count, display_path, list},
    train::{
        RunPlan,
        memory::{self, Estimate},
        trained_values,
    },
};

/// The report for a model of which there is only the config.json.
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
        let config = &experiment.train;
        let base = config.base_model.as_deref().map_or(Ok(None), Base::open_config_alone);
        let Some(base) = base.map_err(|error| error.at_key("base_model"))? else { return Ok(None) };
        let model = Model::over(Some(Arc::new(base)), experiment)?;
        model.ensure_runs()?;
        let adapter = RunPlan::plan_adapter(experiment, &model, reporter)?;
        let notes = Recorder::new(reporter);
        let placement = Placement::choose(config, &notes)?;
        let estimate = memory::estimate_for_full_rows(&model, &adapter, &placement, config);
        let caveat = format!(
            "the model's folder has no tokenizer.json and no weights, which training needs; so the data was not \
             checked, and the memory is for batches of {} rows of {} tokens",
            config.train_batch_size, config.max_seq_length
        );
        model.report_caveats(&notes);
        notes.note(&caveat);
        let warnings = notes.texts();
        Ok(Some(Self { model, adapter, placement, estimate, warnings }))
    }

    pub fn text(&self) -> String {
        let mut facts = vec![("model", describe_model(&self.model, &self.placement.to_string()))];
        facts.extend(describe_adapter(&self.model, &self.adapter));
        facts.push(("memory", describe_memory(&self.estimate)));
        let mut text = table(facts.into_iter().map(|(name, fact)| vec![name.into(), fact])) + "\n";
        text.extend(self.warnings.iter().map(|warning| format!("note: {warning}\n")));
        text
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

/// The report's lines on the adapter's targets and on the number of trained parameters, with their labels.
pub fn describe_adapter(model: &Model, adapter: &Adapter) -> [(&'static str, String); 2] {
    let mut by_method = IndexMap::<_, Vec<_>>::new();
    for part in &adapter.parts {
        by_method.entry(part.delta.label().unwrap_or(adapter.method)).or_default().push(part.module.leaf());
    }
    let describe = |(method, names): (&&str, &Vec<&str>)| {
        format!("{} ({method}): {}", names.len(), list(IndexSet::<_>::from_iter(names)))
    };
    let targets = Some(by_method.iter().map(describe).collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty());
    let trained = trained_values(model, adapter);
    let percent = 100.0 * trained as f64 / model.graph().tree().parameters as f64;
    [
        ("targets", targets.unwrap_or("none".into())),
        ("trained", format!("{} parameters, {percent:.2}% of the model's", count(trained))),
    ]
}

pub fn describe_memory(estimate: &Estimate) -> String {
    let free = estimate.free.map(|free| format!(", of {} free", bytes(free))).unwrap_or_default();
    let [peak, weights, state, activations] =
        [estimate.peak, estimate.weights, estimate.trained, estimate.activations].map(bytes);
    format!("about {peak} at the peak{free}: weights {weights}, training state {state}, activations {activations}")
}
