//! A copy in host memory of the tensors that a checkpoint stores, and the writing of them to a checkpoint's folder.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use candle_core::{Device, Tensor};

use super::state::{CheckpointState, FileHashes, OPTIMIZER_FILE, RunProgress};
use crate::{
    adapter::file::{self, PeftConfig},
    error::{Result, bail},
    files::{Staged, digest, entries, file_name, is_taken, move_aside, write_json, write_tensors},
    model::{MODULES, Tokenizer},
    ops::all_finite,
    runs::{self, STATE, TrainedOn},
    text::display_path,
    train::step::{LossScale, TrainState},
};

/// The trained values and the optimiser's state after one step.
pub struct Snapshot {
    config: Option<PeftConfig>,
    tokenizer: Arc<Tokenizer>,
    adapter: Vec<(String, Tensor)>,
    modules: Vec<(String, Tensor)>,
    moments: Vec<(String, Tensor)>,
    updates: usize,
    loss_scale: LossScale,
    trained_on: TrainedOn,
    /// The hashes of its files, once they have been written.
    files: OnceLock<FileHashes>,
}

impl Snapshot {
    /// Copies the parameters and the optimiser's state. `dropout` is the value to record in the adapter's config.
    pub fn take(train_state: &TrainState, dropout: Option<f64>) -> Result<Self> {
        let optimizer = &train_state.optimizer;
        let model = &train_state.plan.model;
        let parts = |buffer: &Tensor| {
            optimizer.parts(&if buffer.device().is_cpu() { buffer.copy()? } else { buffer.to_device(&Device::Cpu)? })
        };
        let new: Vec<_> = model.new_parameters().iter().map(|parameter| parameter.name().to_owned()).collect();
        let (modules, mut adapter): (Vec<_>, Vec<_>) =
            parts(&optimizer.state().values)?.into_iter().partition(|(name, _)| new.contains(name));
        for frozen in train_state.adapter.parameters().iter().filter(|parameter| !parameter.is_trained()) {
            adapter.push((frozen.name().into(), frozen.values()?.to_device(&Device::Cpu)?));
        }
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
        let tokenizer = model.tokenizer.clone();
        Ok(Self {
            config,
            tokenizer,
            adapter,
            modules,
            moments,
            updates,
            loss_scale,
            trained_on,
            files: OnceLock::new(),
        })
    }

    /// The name of a tensor that holds a NaN or an infinity, if any does.
    pub fn non_finite_tensor(&self) -> Result<Option<&str>> {
        for (name, values) in self.adapter.iter().chain(&self.modules).chain(&self.moments) {
            if !all_finite(values)? {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// Writes the checkpoint of `progress`. If these tensors are there already, only state.json is replaced.
    pub fn write(&self, run: &Path, progress: &RunProgress) -> Result<()> {
        let folder = runs::checkpoint(run, progress.position.step);
        let state = |files: &FileHashes| CheckpointState {
            progress: progress.clone(),
            updates: self.updates,
            loss_scale: self.loss_scale,
            trained_on: self.trained_on.clone(),
            files: files.clone(),
        };
        let existing = CheckpointState::of(&folder);
        let is_there = |files: &&FileHashes| {
            existing.as_ref().is_some_and(|existing| existing.files == **files)
                && files.keys().all(|name| folder.join(name).exists())
        };
        if let Some(files) = self.files.get().filter(is_there) {
            return write_json(&folder.join(STATE), &state(files));
        }
        let staged = Staged::folder(&folder)?;
        let files = self.write_tensor_files(&staged.path())?;
        let files = self.files.get_or_init(|| files);
        if is_there(&files) {
            return write_json(&folder.join(STATE), &state(files));
        }
        write_json(&staged.path().join(STATE), &state(files))?;
        match existing.filter(|existing| existing.accounts_for(&folder)) {
            Some(existing) => staged.replace(|old| match existing.accounts_for(old) {
                true => Ok(()),
                false => bail!("a file has been added to {}", display_path(&folder)),
            }),
            None if is_taken(&folder) => move_aside(&folder).and_then(|()| staged.publish_new()),
            None => staged.publish_new(),
        }
    }

    fn write_tensor_files(&self, folder: &Path) -> Result<FileHashes> {
        if let Some(config) = &self.config {
            file::save(folder, config, &self.adapter)?;
        }
        self.tokenizer.write_if_changed(folder)?;
        if !self.modules.is_empty() {
            write_tensors(&folder.join(MODULES), &self.modules)?;
        }
        write_tensors(&folder.join(OPTIMIZER_FILE), &self.moments)?;
        entries(folder)?.iter().map(|file| Ok((file_name(file), digest([file])?))).collect()
    }
}
