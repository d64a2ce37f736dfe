//! Opens the model of a recipe, for the settings whose meaning depends on it. Its weights are not read.

use serde::Deserialize;

use super::{
    import::{Import, TEMPLATE_FILE},
    section::Given,
};
use crate::{
    config::{Experiment, TemplateChoice},
    data::{self, Content, Encoder},
    error::{ErrorKind, FileResult, Result},
    files::TempFolder,
    model::Model,
    report::Reporter,
};

/// The experiment with the settings so far, and its model.
pub struct Loaded {
    pub experiment: Experiment,
    pub model: Model,
    pub config: ModelConfig,
    /// It holds the template that the import has not written yet.
    _folder: TempFolder,
}

/// The keys of the model's config.json on which the tools' rules depend.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ModelConfig {
    pub model_type: String,
    pub output_router_logits: Option<bool>,
    pub router_aux_loss_coef: Option<f64>,
}

/// The ends of a row as the chat template writes it.
pub struct RowEnds {
    pub first: u32,
    /// The last token that is trained.
    pub last: u32,
}

impl Loaded {
    /// Gives `None` if the model cannot be opened, and the report then says so.
    pub fn open(import: &mut Import, reporter: &dyn Reporter) -> Result<Option<Self>> {
        // If the settings have a mistake, `Import::finish` reports it.
        let Ok(experiment) = import.experiment() else { return Ok(None) };
        match Self::of(experiment, import.template.as_deref(), reporter) {
            Ok(loaded) => Ok(Some(loaded)),
            Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
            Err(error) => {
                let cause = error.headline();
                let why = format!("it could not be read, so its targets, router loss and tokens may differ: {cause}");
                import.not_supported(&Given::absent("the model"), why);
                Ok(None)
            }
        }
    }

    fn of(mut experiment: Experiment, template: Option<&str>, reporter: &dyn Reporter) -> Result<Self> {
        let folder = TempFolder::new()?;
        if let Some(template) = template {
            let file = folder.path().join(TEMPLATE_FILE);
            std::fs::write(&file, template).writing(&file)?;
            experiment.train.chat_template = TemplateChoice::File(file);
        }

        let model = Model::plan(&experiment, reporter)?;
        let config = match model.base.as_ref().and_then(|base| base.config.as_ref()) {
            Some(config) => config.keys()?,
            None => ModelConfig::default(),
        };
        Ok(Self { experiment, model, config, _folder: folder })
    }

    /// The id of a token, if there is such a token and the tokenizer has it.
    pub fn token_id(&self, token: Option<&str>) -> Option<u32> {
        self.model.tokenizer.inner.token_to_id(token?)
    }

    /// Gives `None` if rows have no chat template, or if it fails, which `check` will report.
    pub fn row_ends(&self) -> Option<RowEnds> {
        let encoder = Encoder::new(&self.model.tokenizer, &self.experiment.train, data::now()).ok()?;
        encoder.template_source()?;

        let row = Content::Pair { system: None, prompt: "a".into(), completion: "b".into() };
        let encoded = encoder.encode(&row).ok()?;
        let sequence = encoded.sequences().next()?;
        Some(RowEnds { first: sequence.id(0), last: sequence.id(sequence.trained().next_back()?) })
    }
}
