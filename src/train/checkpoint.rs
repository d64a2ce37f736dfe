//! Saves and restores checkpoints. Each is a PEFT adapter folder, plus all that an exact resume needs.
//!
//! Training waits only while the tensors are copied. Another thread writes them, and removes older checkpoints only
//! once the new one is completely on disk. Every file is hashed, so a resume can skip a damaged checkpoint.

use std::{collections::BTreeMap, fs::File, path::Path};

use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use super::{
    folder::write_record, journal::JournalPosition, loss_scale::LossScale, model_card, optimizer::flat,
    state::TrainState,
};
use crate::{
    adapter::file::{self, ADAPTER, PeftConfig, STATE, TrainedOn, checkpoints},
    error::{Error, FileResult, Result, bail, input_error},
    files::{Staged, TensorFile, copy, digest, entries, file_name, read_json, write_atomic, write_json, write_tensors},
    model::MODULES,
    ops::all_finite,
    runs::{Best, METRICS, Record},
    text::display_path,
};

const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// The training loop's own state, which a checkpoint stores.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoopState {
    /// The number of finished steps.
    pub step: usize,
    pub best: Option<Best>,
    /// The step of the latest evaluation.
    pub evaluated_at: Option<usize>,
    /// The steps since the last row of metrics.
    pub window: LogWindow,
    pub last_loss: Option<f64>,
    /// For each step in the current streak of non-finite steps, the line numbers of its rows in the data file.
    pub not_finite: Vec<Vec<usize>>,
}

/// The figures of the steps since the last row of metrics. The gradient norm and the rate are those of the latest step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogWindow {
    pub steps: usize,
    pub loss_sum: f64,
    pub tokens: usize,
    pub grad_norm: f64,
    pub learning_rate: f64,
}

/// The contents of a checkpoint's state.json.
#[derive(Serialize, Deserialize)]
struct CheckpointState {
    position: LoopState,
    journal: JournalPosition,
    updates: usize,
    loss_scale: LossScale,
    #[serde(flatten)]
    trained_on: TrainedOn,
    /// The SHA-256 of every other file in the checkpoint.
    files: BTreeMap<String, String>,
}

/// A checkpoint that has been copied to host memory and not yet written.
pub struct Snapshot {
    state: CheckpointState,
    config: Option<PeftConfig>,
    adapter: Vec<(String, Tensor)>,
    modules: Vec<(String, Tensor)>,
    moments: Vec<(String, Tensor)>,
}

impl Snapshot {
    /// Copies the parameters and the optimiser's state. `dropout` is the value to record in the adapter's config.
    pub fn take(
        train_state: &TrainState,
        position: &LoopState,
        journal: JournalPosition,
        dropout: Option<f64>,
    ) -> Result<Self> {
        let optimizer = &train_state.optimizer;
        let model = &train_state.job.model;
        let parts = |buffer: &Tensor| {
            optimizer.parts(&if buffer.device().is_cpu() { buffer.copy()? } else { buffer.to_device(&Device::Cpu)? })
        };
        let new: Vec<_> = model.new_parameters().iter().map(|parameter| parameter.name().to_owned()).collect();
        let (modules, adapter) =
            parts(&optimizer.state().values)?.into_iter().partition(|(name, _)| new.contains(name));
        let mut moments = Vec::new();
        for (suffix, buffer) in [("exp_avg", &optimizer.state().first), ("exp_avg_sq", &optimizer.state().second)] {
            moments.extend(parts(buffer)?.into_iter().map(|(name, values)| (format!("{name}.{suffix}"), values)));
        }
        let config = train_state
            .adapter
            .lora
            .clone()
            .filter(|_| !train_state.adapter.parts.is_empty())
            .map(|config| config.for_model(model.name(), model.revision(), dropout));
        let updates = optimizer.updates;
        let loss_scale = train_state.loss_scale;
        let trained_on = TrainedOn::new(model.graph());
        let state = CheckpointState {
            position: position.clone(),
            journal,
            updates,
            loss_scale,
            trained_on,
            files: BTreeMap::new(),
        };
        Ok(Self { state, config, adapter, modules, moments })
    }

    /// Writes the checkpoint, updates `adapter/` and run.json, and only then removes the checkpoints beyond `limit`.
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
        write_tensors(&folder.join(OPTIMIZER_FILE), &self.moments)?;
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

/// Replaces the run's `adapter/` folder with the adapter of checkpoint `step` and a model card.
pub fn publish_adapter(run: &Path, step: usize, record: &Record) -> Result<()> {
    let checkpoint = file::checkpoint(run, step);
    let staged = Staged::folder(&run.join(ADAPTER))?;
    for name in [file::CONFIG, file::WEIGHTS, MODULES].into_iter().filter(|name| checkpoint.join(name).exists()) {
        copy(&checkpoint.join(name), &staged.path().join(name))?;
    }
    write_atomic(&staged.path().join("README.md"), model_card::render(record, step))?;
    staged.publish()
}

/// Loads the newest intact checkpoint into `train_state`. Newer, damaged ones are renamed, each with a warning.
///
/// A run that has saved before but has no intact checkpoint is refused, because starting again would overwrite its
/// adapter.
pub fn restore(
    run: &Path,
    train_state: &mut TrainState,
    record: &Record,
    warnings: &mut Vec<String>,
) -> Result<(LoopState, JournalPosition)> {
    let mut damaged = Vec::new();
    let whole = checkpoints(run)?.into_iter().rev().find_map(|(step, folder)| {
        read_verified(&folder).map_err(|damage| damaged.push((step, damage))).ok().map(|state| (folder, state))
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
    let restored = load(&folder, state, train_state)?;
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
    read_verified(&file::checkpoint(run, step)).err().map(|damage| damage.headline())
}

/// Reads a checkpoint's state.json, and checks every other file against its hash.
fn read_verified(folder: &Path) -> Result<CheckpointState> {
    let state: CheckpointState = read_json(&folder.join(STATE))?;
    for (name, hash) in &state.files {
        if digest([folder.join(name)])? != *hash {
            bail!("{name} is not as it was written");
        }
    }
    Ok(state)
}

/// Loads a checkpoint's tensors into the optimiser, after checking that the model still has the same structure.
fn load(folder: &Path, state: CheckpointState, train_state: &mut TrainState) -> Result<(LoopState, JournalPosition)> {
    match state.trained_on.is(train_state.job.model.graph()) {
        Some(true) => {}
        Some(false) => {
            bail!("{} was trained on a model with another structure than this one has now", display_path(folder))
        }
        None => bail!("{} was written by a newer loradeck: upgrade this one", display_path(folder)),
    }
    let present =
        [file::WEIGHTS, MODULES, OPTIMIZER_FILE].into_iter().map(|name| folder.join(name)).filter(|file| file.exists());
    let files = present.map(|file| TensorFile::open(&file)).collect::<Result<Vec<_>>>()?;
    let optimizer = &mut train_state.optimizer;
    let parameters = optimizer.parameters.clone();
    let device = optimizer.state().values.device().clone();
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
    optimizer.updates = state.updates;
    train_state.loss_scale = state.loss_scale;
    train_state.restore(Some(stored))?;
    Ok((state.position, state.journal))
}
