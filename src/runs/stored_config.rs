//! Loads the experiment that is stored in a run folder, either exactly as stored or adjusted so that it can be rerun.

use std::path::Path;

use super::{CONFIG, DATA, INITIAL, TEMPLATE, TOKENIZER, record::Record};
use crate::{
    config::{Change, DataDir, Experiment, TemplateChoice, changes},
    error::Result,
};

/// The experiment that the run began with.
pub fn experiment(run: &Path) -> Result<Experiment> {
    Experiment::load(run.join(CONFIG))
}

/// The run's stored experiment, adjusted so that it loads what the run really used.
///
/// The model and any hub data are pinned to the recorded revisions. Prepared data, the tokenizer, the chat template and
/// `init_adapter` point at the run's own copies. Any other path that is gone, or holds something newer, is looked up
/// relative to the run, in case the whole project has moved.
pub fn portable_experiment(run: &Path) -> Result<Experiment> {
    let record = Record::stored(run)?;
    let mut experiment = experiment(run)?;
    let is_as_old = |path: &Path| {
        let modified = path.metadata().and_then(|metadata| metadata.modified());
        modified.is_ok_and(|time| jiff::Timestamp::try_from(time).is_ok_and(|time| time <= record.started))
    };
    experiment.map_paths(|_, path| {
        let moved = record.moved_along(run, path);
        let has_moved = if path.exists() { !is_as_old(path) && is_as_old(&moved) } else { moved.exists() };
        if path.is_absolute() && has_moved { moved } else { path.into() }
    });
    let config = &mut experiment.train;
    if let (Some(name), Some(commit)) = (&mut config.base_model, &record.model_revision) {
        *name = format!("{}@{commit}", name.split('@').next().unwrap_or_default());
    }
    if let Some(data_dir) = config.data_dir.as_mut().filter(|_| !record.data_revisions.is_empty()) {
        let mut sources = data_dir.sources();
        for (index, source) in sources.iter_mut().enumerate() {
            source.revision = record.data_revisions.get(&index).cloned();
        }
        *data_dir = DataDir::Sources(sources);
    }
    if let Some(source) = config.tokenizer.as_mut().filter(|_| run.join(TOKENIZER).exists()) {
        *source = run.join(TOKENIZER).to_string_lossy().into();
    }
    if experiment.data.seed_path.take().is_some() {
        config.data_dir = Some(DataDir::Path(run.join(DATA)));
        config.columns = None;
        experiment.inject.ops.clear();
    }
    if let TemplateChoice::File(path) = &mut config.chat_template {
        *path = run.join(TEMPLATE);
    }
    if let Some(source) = &mut config.init_adapter {
        *source = run.join(INITIAL).to_string_lossy().into();
    }
    let stored = self::experiment(run)?;
    stored.overridden(changes(&stored, &experiment).iter().map(Change::setting))
}
