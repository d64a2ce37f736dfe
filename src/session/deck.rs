//! [`Deck`], by which the library's users put adapters under sliders.

use std::{fmt, path::Path, sync::Arc};

use super::{Prompted, load_weights};
use crate::{
    adapter::Report,
    config::{Experiment, Setting},
    data::Record,
    error::Result,
    infer::{AdaptedModel, Request, Sampling, generate_one},
    model::{Model, device::Placement},
    report::{Recorder, Silent},
};

/// A model with adapters under sliders. With every slider at 0 it is the base model, bit for bit.
pub struct Deck {
    adapted: AdaptedModel,
    /// The experiment whose prompt format holds where the adapters have none, or `None` for the defaults.
    experiment: Option<Experiment>,
}

impl fmt::Debug for Deck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let AdaptedModel { model, mix, .. } = &self.adapted;
        f.debug_struct("Deck").field("model", model).field("scales", &mix.settings()).finish_non_exhaustive()
    }
}

impl Deck {
    /// A deck with no adapters.
    pub fn new(model: impl Into<Arc<Model>>) -> Self {
        Self { adapted: AdaptedModel::new(model), experiment: None }
    }

    /// A deck with no adapters on an experiment's model, with its graph, device, precision, chat template and system
    /// prompt.
    pub fn for_experiment(experiment: &Experiment) -> Result<Self> {
        let model = open_model(experiment).map_err(|error| experiment.locate(error))?;
        Ok(Self { adapted: AdaptedModel::new(model), experiment: Some(experiment.clone()) })
    }

    /// Loads an adapter, from a folder, file, run or hub id, with its slider at 1, and gives any warnings. On an error
    /// nothing changes. A source that is loaded under another name is not read again.
    pub fn load(&mut self, name: &str, source: impl AsRef<Path>) -> Result<Vec<String>> {
        let warnings = Recorder::new(&Silent);
        self.adapted.load(name, source, &warnings)?;
        Ok(warnings.texts())
    }

    /// Unloads an adapter, if there is one of that name.
    pub fn unload(&mut self, name: &str) -> Result<()> {
        self.adapted.unload(name)
    }

    /// Sets an adapter's slider, or with a `glob` one more factor for its targets whose paths match.
    pub fn set_scale(&mut self, name: &str, glob: Option<&str>, value: f64) -> Result<Report> {
        self.adapted.set_scale(name, glob, value)
    }

    /// The greedy reply to a user's turn, or with no chat template the text that follows `prompt`. The prompt is
    /// put into the format in which the adapters were trained. It gives only the content, without reasoning or tool calls.
    pub fn generate(&self, prompt: &str, max_new_tokens: usize) -> Result<String> {
        let AdaptedModel { model, mix, .. } = &self.adapted;
        let experiment = match &self.experiment {
            Some(experiment) => experiment.clone(),
            None => Experiment::bare(".".as_ref(), vec![Setting::new("base_model", model.name())])?,
        };
        let encoder = Prompted::new(mix, &experiment, &model.tokenizer, &Silent)?.encoder(&model.tokenizer)?;
        let ids = encoder.prompt(prompt, &Record::new())?;

        let attached = self.adapted.runner().attached;
        let mut request = Request::reply(ids, attached, &encoder, Sampling::greedy(max_new_tokens));
        request.reader.set_tools(Arc::default());
        Ok(generate_one(model, request, &Silent)?.parts.content)
    }
}

fn open_model(experiment: &Experiment) -> Result<Model> {
    let model = Model::plan(experiment, &Silent)?;
    let placement = Placement::choose(&experiment.train, &Silent)?;
    load_weights(&model, experiment, &placement, &Silent)?;
    Ok(model)
}
