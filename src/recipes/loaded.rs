//! Opens the model and the rows of a recipe, for the settings whose meaning depends on them. The weights are not read.

use std::num::NonZeroUsize;

use serde::Deserialize;

use super::{
    import::{Import, TEMPLATE_FILE},
    section::Given,
};
use crate::{
    config::{DataDir, Experiment, TemplateChoice, Tool},
    data::{self, Content, Corpus, Encoder, Reading, Splits},
    error::{FileResult, Result},
    files::TempFolder,
    model::Model,
    report::Reporter,
};

/// The most rows of a source that are read only for the report, so that an import need not download a large data set.
pub const MAX_EXAMINED_ROWS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// The experiment with the settings so far, with its model and its rows.
pub struct Loaded {
    pub experiment: Experiment,
    pub model: Model,
    pub config: ModelConfig,
    /// The rows as the tools take them, with nothing mended. It is `None` if they could not be read.
    pub literal_corpus: Option<Corpus>,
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
    /// Gives `None` if the model cannot be opened. The report says so, and also if the rows cannot be read.
    pub fn open(import: &mut Import, reporter: &dyn Reporter) -> Result<Option<Self>> {
        // If the settings have a mistake, `Import::finish` reports it.
        let Ok(experiment) = import.experiment() else { return Ok(None) };

        let opened = Self::of(experiment, import.template.as_deref(), reporter);
        let doubt = "it could not be read, so its targets, router loss and tokens may differ";
        let Some(mut loaded) = import.or_report(opened, &Given::absent("the model"), doubt)? else { return Ok(None) };

        let doubt = "they could not be read, so see with `check` what is trained and scored";
        let corpus = loaded.read_literally(import.tool(), reporter);
        loaded.literal_corpus = import.or_report(corpus, &Given::absent("the rows"), doubt)?;
        Ok(Some(loaded))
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
        Ok(Self { experiment, model, config, literal_corpus: None, _folder: folder })
    }

    /// Reads and tokenises the rows as the tools do, with nothing mended.
    fn read_literally(&self, tool: Tool, reporter: &dyn Reporter) -> Result<Corpus> {
        let mut experiment = self.experiment.clone();
        // Axolotl's number of steps follows from that of its rows, so all of those are read.
        if tool != Tool::Axolotl {
            let mut sources = experiment.data_dir()?.sources();
            for source in &mut sources {
                source.rows = Some(source.rows.unwrap_or(MAX_EXAMINED_ROWS).min(MAX_EXAMINED_ROWS));
            }
            experiment.train.data_dir = Some(DataDir::Sources(sources));
        }

        let mut encoder = Encoder::new(&self.model.tokenizer, &experiment.train, data::now())?;
        encoder.reading = Reading::Literal;
        let splits = Splits::find_for(Reading::Literal, &experiment, reporter)?;
        let no_lower_limit = None;
        Corpus::from_splits(splits, encoder.into(), no_lower_limit, reporter)
    }

    /// The id of a token, if there is such a token and the tokenizer has it.
    pub fn token_id(&self, token: Option<&str>) -> Option<u32> {
        self.model.tokenizer.inner.token_to_id(token?)
    }

    /// Gives `None` if rows have no chat template, or if it fails, which `check` will report.
    pub fn row_ends(&self) -> Option<RowEnds> {
        let encoder = Encoder::new(&self.model.tokenizer, &self.experiment.train, data::now()).ok()?;
        // Without a template, this returns `None`.
        encoder.template_source()?;

        let row = Content::Pair { system: None, prompt: "a".into(), completion: "b".into() };
        let encoded = encoder.encode(&row).ok()?;
        let sequence = encoded.sequences().next()?;
        Some(RowEnds { first: sequence.id(0), last: sequence.id(sequence.trained().next_back()?) })
    }
}
