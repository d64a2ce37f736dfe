//! Makes an experiment's rows into prompts as an adapter's own rows were, whatever the config says now.
//!
//! A source that the adapter's run has read is read as it was then. For any other, only the config knows the columns, and
//! those are put into the adapter's `prompt_template`.

use std::path::Path;

use crate::{
    config::{Columns, DataDir, DataSource, Experiment, Piece, PromptTemplates, TrainConfig},
    data::{Frame, MessageForm, same_column_name},
    runs::{self, Record, run_of},
};

/// How an adapter's rows were made into prompts.
pub struct RowFormat<'a> {
    form: &'a MessageForm,
    /// The config of the adapter's run, if that is a run of this experiment.
    run_config: Option<TrainConfig>,
    /// Whether the experiment goes on from an adapter. Its rows may then have that one's template filled in, as Chat's do.
    has_init_adapter: bool,
}

/// Whether an experiment's rows give the prompts that an adapter knows.
#[derive(Clone, Copy, PartialEq)]
pub enum RowFit {
    Fits,
    /// Their columns do not say how, so they are still read as the config says.
    OtherColumns,
}

impl<'a> RowFormat<'a> {
    /// `adapter` is the path of the adapter that has this form, unless that is a merged model's.
    pub fn new(form: &'a MessageForm, adapter: Option<&str>, experiment: &Experiment) -> Self {
        let run_config = adapter.and_then(|adapter| config_of_own_run(adapter, experiment));
        Self { form, run_config, has_init_adapter: experiment.train.init_adapter.is_some() }
    }

    /// Changes the config's `columns`, and those of each source that has its own.
    pub fn fit_columns(&self, config: &mut TrainConfig) -> RowFit {
        let mut fits = Vec::new();

        let sources = sources_of(config);
        // The config's `columns` are for the sources that have none of their own. The first of those stands for all.
        let inheriting = sources.iter().find(|source| source.columns.is_none());
        if inheriting.is_some() || sources.is_empty() {
            fits.push(self.fit(&mut config.columns, inheriting.map(|source| source.path.as_path())));
        }
        if let Some(DataDir::Sources(sources)) = &mut config.data_dir {
            for source in sources.iter_mut().filter(|source| source.columns.is_some()) {
                fits.push(self.fit(&mut source.columns, Some(&source.path)));
            }
        }

        if fits.contains(&RowFit::OtherColumns) { RowFit::OtherColumns } else { RowFit::Fits }
    }

    /// Gives each source the system prompt that it had in the run. Any other source whose own is the `replaced` one takes
    /// the config's. A source's `system_prompt` is `None` to take the config's, and `Some(None)` to have none.
    pub fn fit_system_prompts(&self, config: &mut TrainConfig, replaced: Option<&str>) {
        let Some(DataDir::Sources(sources)) = &mut config.data_dir else { return };
        for source in sources {
            if let Some(in_run) = self.source_in_run(&source.path) {
                source.system_prompt = in_run.system_prompt;
            } else if let Some(Some(given)) = &source.system_prompt
                && Some(given.as_str()) == replaced
            {
                source.system_prompt = None;
            }
        }
    }

    /// The source at `path` as the run had it, with the columns by which it was read.
    fn source_in_run(&self, path: &Path) -> Option<DataSource> {
        let config = self.run_config.as_ref()?;
        let mut source = sources_of(config).into_iter().find(|source| source.path == path)?;
        source.columns = source.columns.or_else(|| config.columns.clone());
        Some(source)
    }

    /// Changes the `columns` by which the source at `path` is read.
    fn fit(&self, columns: &mut Option<Columns>, path: Option<&Path>) -> RowFit {
        if let Some(in_run) = path.and_then(|path| self.source_in_run(path)) {
            if templates_of(in_run.columns.as_ref()) != templates_of(columns.as_ref()) {
                *columns = in_run.columns;
            }
            return RowFit::Fits;
        }

        // With no `columns` there is nothing to put into a template, so such rows fit only if none is needed.
        let needs_template = templates_of(self.form.columns.as_ref()).is_some() && !self.has_init_adapter;
        match columns {
            Some(columns) => self.fit_by_names(columns),
            None if needs_template => RowFit::OtherColumns,
            None => RowFit::Fits,
        }
    }

    /// Changes the `columns` of a source that the run has not read, so that its prompts take the adapter's form.
    fn fit_by_names(&self, columns: &mut Columns) -> RowFit {
        let available = prompt_columns(columns);
        // Conversations and plain texts have no prompt to put into a template.
        if available.is_empty() || self.knows_templates_of(columns) {
            return RowFit::Fits;
        }
        let is_available = |name: &str| available.iter().any(|other| same_column_name(name, other));

        let fields = self.form.fields();
        let bare_column = self.form.columns.as_ref().and_then(|trained| trained.prompt.as_deref());
        if !fields.is_empty() && fields.iter().all(|field| is_available(field)) {
            // The source has every column that the adapter's templates name.
            use_templates(columns, self.form.prompt_template.clone());
        } else if let Some(name) = bare_column
            && is_available(name)
        {
            // The adapter was prompted with one column as it is, and the source has that column.
            use_bare_column(columns, name);
        } else if let [only] = &available[..]
            && fields.is_empty()
        {
            // The adapter has no template with a field, so the source's one column is the prompt.
            use_bare_column(columns, only);
        } else if let [only] = &available[..]
            && let Some(frame) = self.form.frame_of_plain_message()
        {
            // The source's one column takes the place of the one field that the adapter's template needs.
            // The frame is that template's text around the field.
            use_templates(columns, Some(template_around(only, &frame)));
        } else {
            return RowFit::OtherColumns;
        }
        RowFit::Fits
    }

    /// Whether the adapter was trained with the templates that `columns` has, or like them with none.
    fn knows_templates_of(&self, columns: &Columns) -> bool {
        match (&columns.prompt_template, &self.form.prompt_template) {
            (Some(given), Some(trained)) => given.texts().iter().all(|text| trained.texts().contains(text)),
            (given, trained) => given.is_none() && trained.is_none(),
        }
    }
}

/// The config of the run that `adapter` is from, if that run was made from this experiment's train file.
fn config_of_own_run(adapter: &str, experiment: &Experiment) -> Option<TrainConfig> {
    let run = run_of(adapter.as_ref())?;
    if !Record::stored(&run).ok()?.is_of(&run, experiment.train_file()) {
        return None;
    }
    Some(runs::portable_experiment(&run).ok()?.train)
}

fn sources_of(config: &TrainConfig) -> Vec<DataSource> {
    config.data_dir.as_ref().map(DataDir::sources).unwrap_or_default()
}

fn templates_of(columns: Option<&Columns>) -> Option<&PromptTemplates> {
    columns?.prompt_template.as_ref()
}

/// The columns from which a row's prompt is made, each once.
fn prompt_columns(columns: &Columns) -> Vec<String> {
    let Some(templates) = &columns.prompt_template else {
        return columns.prompt.iter().cloned().collect();
    };

    let mut names: Vec<_> = templates.parsed().iter().flatten().filter_map(Piece::column).map(String::from).collect();
    names.sort();
    names.dedup();
    names
}

fn use_templates(columns: &mut Columns, templates: Option<PromptTemplates>) {
    columns.prompt = None;
    columns.prompt_template = templates;
}

fn use_bare_column(columns: &mut Columns, name: &str) {
    columns.prompt = Some(name.into());
    columns.prompt_template = None;
}

/// The template that puts a column between the texts of a frame.
fn template_around(column: &str, Frame(texts): &Frame) -> PromptTemplates {
    let escaped: Vec<_> = texts.iter().map(|text| text.replace('{', "{{").replace('}', "}}")).collect();
    PromptTemplates::One(escaped.join(&format!("{{{column}}}")))
}
