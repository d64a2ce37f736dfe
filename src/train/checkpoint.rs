//! Checkpoints: a PEFT adapter folder, plus all that an exact resume needs.
//!
//! Training waits only for a copy of the numbers. Another thread writes them, and removes older checkpoints only once
//! the new one is whole on the disk.

use std::{collections::BTreeMap, fs::File, path::Path};

use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use super::{
    card,
    folder::{Best, METRICS, Record, write_record},
    journal::Mark,
    learner::{Learner, LossScale},
    optimiser::flat,
};
use crate::{
    adapter::file::{self, ADAPTER, PeftConfig, STATE, TrainedOn, checkpoints},
    error::{Error, FileResult, Result, bail, input_error},
    files::{Staged, TensorFile, copy, digest, entries, file_name, read_json, write_json, write_tensors, write_whole},
    model::MODULES,
    ops::all_finite,
    text::display_path,
};

const MOMENTS: &str = "optimizer.safetensors";

/// Where the loop is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    pub step: usize,
    pub best: Option<Best>,
    pub evaluated_at: Option<usize>,
    /// The steps since the last row of metrics.
    pub window: Window,
    pub last_loss: Option<f64>,
    /// The lines of the rows of the latest steps in a row that were not finite.
    pub not_finite: Vec<Vec<usize>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Window {
    pub steps: usize,
    pub loss_sum: f64,
    pub tokens: usize,
    pub grad_norm: f64,
    pub learning_rate: f64,
}

/// state.json.
#[derive(Serialize, Deserialize)]
struct State {
    position: Position,
    journal: Mark,
    updates: usize,
    loss_scale: LossScale,
    #[serde(flatten)]
    trained_on: TrainedOn,
    /// The SHA-256 of each other file.
    files: BTreeMap<String, String>,
}

/// A checkpoint in memory.
pub struct Snapshot {
    state: State,
    config: Option<PeftConfig>,
    adapter: Vec<(String, Tensor)>,
    modules: Vec<(String, Tensor)>,
    moments: Vec<(String, Tensor)>,
}

impl Snapshot {
    pub fn take(learner: &Learner, position: &Position, journal: Mark, dropout: Option<f64>) -> Result<Self> {
        let optimiser = &learner.optimiser;
        let model = &learner.job.model;
        let parts = |buffer: &Tensor| {
            optimiser.parts(&if buffer.device().is_cpu() { buffer.copy()? } else { buffer.to_device(&Device::Cpu)? })
        };
        let new: Vec<_> = model.new_parameters().iter().map(|parameter| parameter.name().to_owned()).collect();
        let (modules, adapter) =
            parts(&optimiser.state().values)?.into_iter().partition(|(name, _)| new.contains(name));
        let mut moments = Vec::new();
        for (suffix, buffer) in [("exp_avg", &optimiser.state().first), ("exp_avg_sq", &optimiser.state().second)] {
            moments.extend(parts(buffer)?.into_iter().map(|(name, values)| (format!("{name}.{suffix}"), values)));
        }
        let config = learner
            .adapter
            .lora
            .clone()
            .filter(|_| !learner.adapter.parts.is_empty())
            .map(|config| config.for_model(model.name(), model.revision(), dropout));
        let updates = optimiser.updates;
        let loss_scale = learner.loss_scale;
        let trained_on = TrainedOn::new(model.graph());
        let state =
            State { position: position.clone(), journal, updates, loss_scale, trained_on, files: BTreeMap::new() };
        Ok(Self { state, config, adapter, modules, moments })
    }

    /// Writes the checkpoint, brings `adapter/` and the record up to date, and only then removes what is beyond `limit`.
    pub fn save(mut self, run: &Path, record: &Record, limit: Option<usize>) -> Result<()> {
        let step = self.state.position.step;
        let best = self.state.position.best;
        for (name, values) in self.adapter.iter().chain(&self.modules) {
            if !all_finite(values)? {
                return Err(Error::failure(format!("step {step} has made `{name}` not finite, and is not saved")));
            }
        }
        let metrics = run.join(METRICS);
        File::open(&metrics).and_then(|metrics| metrics.sync_data()).writing(&metrics)?;
        let staged = Staged::folder(&file::checkpoint(run, step))?;
        let folder = staged.path();
        if let Some(config) = self.config.as_ref() {
            file::save(&folder, config, &self.adapter)?;
        }
        if !self.modules.is_empty() {
            write_tensors(&folder.join(MODULES), &self.modules)?;
        }
        write_tensors(&folder.join(MOMENTS), &self.moments)?;
        self.state.files =
            entries(&folder)?.iter().map(|file| Ok((file_name(file), digest([file])?))).collect::<Result<_>>()?;
        write_json(&folder.join(STATE), &self.state)?;
        staged.publish()?;
        if best.is_none_or(|best| best.step == step) {
            publish_adapter(run, step, record)?;
        }
        write_record(run, record)?;
        rotate(run, step, best, limit)
    }
}

/// Removes the oldest checkpoints beyond `limit`, but never that of `step` or the best.
pub fn rotate(run: &Path, step: usize, best: Option<Best>, limit: Option<usize>) -> Result<()> {
    let all = checkpoints(run)?;
    let spare = all.iter().filter(|(other, _)| *other < step && best.is_none_or(|best| best.step != *other));
    spare.take(limit.map_or(0, |limit| all.len().saturating_sub(limit))).try_for_each(|(_, old)| Staged::remove(old))
}

/// Makes `adapter/` that of a checkpoint, with a model card.
pub fn publish_adapter(run: &Path, step: usize, record: &Record) -> Result<()> {
    let checkpoint = file::checkpoint(run, step);
    let staged = Staged::folder(&run.join(ADAPTER))?;
    for name in [file::CONFIG, file::WEIGHTS, MODULES].into_iter().filter(|name| checkpoint.join(name).exists()) {
        copy(&checkpoint.join(name), &staged.path().join(name))?;
    }
    write_whole(&staged.path().join("README.md"), card::write(record, step))?;
    staged.publish()
}

/// Gives the learner the newest checkpoint that is whole. Newer, damaged ones are moved aside, with a warning.
///
/// A run that has saved and has no whole checkpoint left is refused: starting it again would write over its adapter.
pub fn restore(
    run: &Path,
    learner: &mut Learner,
    record: &Record,
    warnings: &mut Vec<String>,
) -> Result<(Position, Mark)> {
    let mut damaged = Vec::new();
    let whole = checkpoints(run)?.into_iter().rev().find_map(|(step, folder)| {
        verified(&folder).map_err(|damage| damaged.push((step, damage))).ok().map(|state| (folder, state))
    });
    let Some((folder, state)) = whole else {
        if record.step == 0 && damaged.is_empty() {
            return Ok(Default::default());
        }
        let error = damaged.iter().fold(
            input_error!("{} has no whole checkpoint to go on from", display_path(run)),
            |error, (step, damage)| error.note(format_args!("checkpoint-{step} is damaged: {}", damage.headline())),
        );
        return Err(error.note("Nothing was changed. A new run can start from its adapter, with `init_adapter`."));
    };
    let restored = load(&folder, state, learner)?;
    for (step, damage) in damaged {
        let aside = (1..)
            .map(|number| run.join(format!("damaged-{step}-{number}")))
            .find(|aside| !aside.exists())
            .unwrap_or_default();
        std::fs::rename(file::checkpoint(run, step), &aside).writing(&aside)?;
        let damage = damage.headline();
        let aside = file_name(&aside);
        warnings.push(format!(
            "checkpoint-{step} is damaged ({damage}); it is now {aside}, and the run goes on from before it"
        ));
    }
    Ok(restored)
}

/// What is wrong with a checkpoint, if anything.
pub fn damage(run: &Path, step: usize) -> Option<String> {
    verified(&file::checkpoint(run, step)).err().map(|damage| damage.headline())
}

fn verified(folder: &Path) -> Result<State> {
    let state: State = read_json(&folder.join(STATE))?;
    for (name, hash) in &state.files {
        if digest([folder.join(name)])? != *hash {
            bail!("{name} is not as it was written");
        }
    }
    Ok(state)
}

fn load(folder: &Path, state: State, learner: &mut Learner) -> Result<(Position, Mark)> {
    match state.trained_on.is(learner.job.model.graph()) {
        Some(true) => {}
        Some(false) => {
            bail!("{} was trained on a model with another structure than this one has now", display_path(folder))
        }
        None => bail!("{} was written by a newer loradeck: upgrade this one", display_path(folder)),
    }
    let present =
        [file::WEIGHTS, MODULES, MOMENTS].into_iter().map(|name| folder.join(name)).filter(|file| file.exists());
    let files = present.map(|file| TensorFile::open(&file)).collect::<Result<Vec<_>>>()?;
    let optimiser = &mut learner.optimiser;
    let parameters = optimiser.parameters.clone();
    let device = optimiser.state().values.device().clone();
    let buffer = |suffix: &str| {
        let values = flat(&parameters, |parameter| {
            let name = format!("{}{suffix}", parameter.name());
            let file = files.iter().find(|file| file.entry(&name).is_ok_and(|entry| entry.shape == parameter.shape()));
            file.ok_or_else(|| {
                input_error!("{} has no `{name}` of the shape that the run's config gives it", display_path(folder))
            })?
            .read(&name)
        });
        Ok::<_, crate::Error>(values?.to_device(&device)?)
    };
    let stored =
        crate::ops::Moments { values: buffer("")?, first: buffer(".exp_avg")?, second: buffer(".exp_avg_sq")? };
    optimiser.updates = state.updates;
    learner.loss_scale = state.loss_scale;
    learner.restore(Some(stored))?;
    Ok((state.position, state.journal))
}
