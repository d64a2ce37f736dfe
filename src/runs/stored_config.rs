//! Loads the experiment that is stored in a run folder, either exactly as stored or adjusted so that it can be rerun.

use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::{CONFIG, DATA, INITIAL, TEMPLATE, TOKENIZER, record::Record};
use crate::{
    config::{Change, DataDir, Experiment, TemplateChoice, TrainConfig, changes},
    error::Result,
    files::{Commits, HubKind, HubName},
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

    let mut adjusted = experiment(run)?;
    adjusted.map_paths(|_, path| current_place(path, run, &record));
    pin_revisions(&mut adjusted.train, &record);
    point_at_copies(&mut adjusted, run);

    // The adjustments are made again as overrides. Fields that are only assigned would be lost at the next override,
    // which builds the experiment anew from its files.
    let mut stored = experiment(run)?;
    stored.commits = record.commits;
    stored.overridden(changes(&stored, &adjusted).iter().map(Change::setting))
}

/// The commits on the hub that the run was trained on, by the names in its config.
pub fn commits(run: &Path) -> Result<Commits> {
    let record = Record::stored(run)?;
    let config = experiment(run)?.train;

    // Some stored runs lack `commits`, so it is completed from `model_revision` and `data_revisions`, which all have.
    let mut commits = record.commits;
    if let Some(commit) = &record.model_revision
        && let Some(name) = config.base_model.and_then(|name| HubName::new(HubKind::Model, &name))
    {
        commits.set(&name, commit);
    }
    for (index, source) in config.data_dir.as_ref().map(DataDir::sources).unwrap_or_default().iter().enumerate() {
        if let Some(commit) = record.data_revisions.get(&index)
            && let Some(name) = source.hub_id().and_then(|id| HubName::new(HubKind::Dataset, &id))
        {
            commits.set(&name, commit);
        }
    }
    Ok(commits)
}

/// Where the file is now that the run knew as `path`.
fn current_place(path: &Path, run: &Path, record: &Record) -> PathBuf {
    if !path.is_absolute() {
        return path.into();
    }

    let moved = record.moved_along(run, path);
    let has_moved = if path.exists() {
        // Something newer has taken the old place, and the file that the run knew is at the new one.
        !is_unchanged_since(path, record.started) && is_unchanged_since(&moved, record.started)
    } else {
        moved.exists()
    };
    if has_moved { moved } else { path.into() }
}

pub(super) fn is_unchanged_since(path: &Path, time: Timestamp) -> bool {
    let Ok(modified) = path.metadata().and_then(|metadata| metadata.modified()) else {
        return false;
    };
    Timestamp::try_from(modified).is_ok_and(|modified| modified <= time)
}

/// Pins the model and the data that came from the hub to the commits that the run used.
fn pin_revisions(config: &mut TrainConfig, record: &Record) {
    if let Some(name) = &mut config.base_model
        && let Some(commit) = &record.model_revision
    {
        let repository = name.split('@').next().unwrap_or_default();
        *name = format!("{repository}@{commit}");
    }

    if let Some(data_dir) = &mut config.data_dir
        && !record.data_revisions.is_empty()
    {
        let mut sources = data_dir.sources();
        for (index, source) in sources.iter_mut().enumerate() {
            source.revision = record.data_revisions.get(&index).cloned();
        }
        *data_dir = DataDir::Sources(sources);
    }
}

/// Points the settings for which the run has its own copy of a file at that copy.
fn point_at_copies(experiment: &mut Experiment, run: &Path) {
    let config = &mut experiment.train;
    if let Some(source) = &mut config.tokenizer
        && run.join(TOKENIZER).exists()
    {
        *source = run.join(TOKENIZER).to_string_lossy().into();
    }
    if let TemplateChoice::File(path) = &mut config.chat_template {
        *path = run.join(TEMPLATE);
    }
    if let Some(source) = &mut config.init_adapter {
        *source = run.join(INITIAL).to_string_lossy().into();
    }

    // The run has a copy of its prepared data, which is read as it is and not prepared again.
    if experiment.data.seed_path.is_some() {
        experiment.data.seed_path = None;
        experiment.inject.ops.clear();
        config.data_dir = Some(DataDir::Path(run.join(DATA)));
        config.columns = None;
    }
}
