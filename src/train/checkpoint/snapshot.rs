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
    /// The adapter's tensors, by name.
    adapter: Vec<(String, Tensor)>,
    /// The tensors of the new modules, which are those of graph.yaml that the base lacks. They have their own file.
    modules: Vec<(String, Tensor)>,
    /// Adam's two moments of each trained parameter, named as in PyTorch.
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

        let trained = optimizer.parts(&copy_to_host(&optimizer.state().values)?)?;
        let new_parameters = model.new_parameters();
        let mut adapter = Vec::new();
        let mut modules = Vec::new();
        for (name, values) in trained {
            if new_parameters.iter().any(|parameter| parameter.name() == name) {
                modules.push((name, values));
            } else {
                adapter.push((name, values));
            }
        }
        // The optimiser holds only what is trained, but the adapter's file needs its frozen tensors too.
        for frozen in train_state.adapter.parameters().iter().filter(|parameter| !parameter.is_trained()) {
            adapter.push((frozen.name().into(), frozen.values()?.to_device(&Device::Cpu)?));
        }

        let mut moments = Vec::new();
        for (suffix, buffer) in [("exp_avg", &optimizer.state().first), ("exp_avg_sq", &optimizer.state().second)] {
            for (name, values) in optimizer.parts(&copy_to_host(buffer)?)? {
                moments.push((format!("{name}.{suffix}"), values));
            }
        }

        Ok(Self {
            config: adapter_config(train_state, dropout),
            tokenizer: model.tokenizer.clone(),
            adapter,
            modules,
            moments,
            updates: optimizer.updates,
            loss_scale: train_state.loss_scale,
            trained_on: TrainedOn::new(model.graph()),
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
        let existing = CheckpointState::of(&folder);
        if let Some(files) = self.files.get()
            && has_files(&folder, existing.as_ref(), files)
        {
            return self.write_state(&folder, progress, files);
        }

        // The hashes are known only after a first write, which may show that the folder has the same files already.
        let staged = Staged::folder(&folder)?;
        let new_hashes = self.write_tensor_files(&staged.path())?;
        let files = self.files.get_or_init(|| new_hashes);
        if has_files(&folder, existing.as_ref(), files) {
            return self.write_state(&folder, progress, files);
        }

        self.write_state(&staged.path(), progress, files)?;
        put_in_place(staged, &folder, existing)
    }

    fn write_state(&self, folder: &Path, progress: &RunProgress, files: &FileHashes) -> Result<()> {
        let state = CheckpointState {
            progress: progress.clone(),
            updates: self.updates,
            loss_scale: self.loss_scale,
            trained_on: self.trained_on.clone(),
            files: files.clone(),
        };
        write_json(&folder.join(STATE), &state)
    }

    /// Writes every file of the checkpoint but state.json, and returns their hashes.
    fn write_tensor_files(&self, folder: &Path) -> Result<FileHashes> {
        if let Some(config) = &self.config {
            file::save(folder, config, &self.adapter)?;
        }
        self.tokenizer.write_if_changed(folder)?;
        if !self.modules.is_empty() {
            write_tensors(&folder.join(MODULES), &self.modules)?;
        }
        write_tensors(&folder.join(OPTIMIZER_FILE), &self.moments)?;

        let mut hashes = FileHashes::new();
        for file in entries(folder)? {
            hashes.insert(file_name(&file), digest([&file])?);
        }
        Ok(hashes)
    }
}

/// A copy in host memory, which later steps do not change.
fn copy_to_host(buffer: &Tensor) -> Result<Tensor> {
    // On the CPU, `to_device` would share the buffer's storage.
    if buffer.device().is_cpu() {
        return Ok(buffer.copy()?);
    }
    Ok(buffer.to_device(&Device::Cpu)?)
}

/// The config to store with the adapter. A run that trains only new modules has none.
fn adapter_config(train_state: &TrainState, dropout: Option<f64>) -> Option<PeftConfig> {
    if train_state.adapter.parts.is_empty() {
        return None;
    }
    let model = &train_state.plan.model;
    let config = train_state.adapter.lora.clone()?;
    Some(config.for_model(model.name(), model.revision(), dropout))
}

/// Whether the checkpoint in `folder`, whose state is `existing`, was saved with these `files` and still has them all.
fn has_files(folder: &Path, existing: Option<&CheckpointState>, files: &FileHashes) -> bool {
    existing.is_some_and(|existing| existing.files == *files) && files.keys().all(|name| folder.join(name).exists())
}

/// Gives a staged checkpoint its name, `folder`. An `existing` one is replaced if it holds only its own files, and
/// anything else that has the name is moved aside.
fn put_in_place(staged: Staged, folder: &Path, existing: Option<CheckpointState>) -> Result<()> {
    if let Some(existing) = existing
        && existing.has_only_own_files_in(folder)
    {
        // The old folder is checked again once it has lost its name, when nothing more can be added to it.
        return staged.replace(|old_folder| {
            if !existing.has_only_own_files_in(old_folder) {
                bail!("a file has been added to {}", display_path(folder));
            }
            Ok(())
        });
    }

    if is_taken(folder) {
        move_aside(folder)?;
    }
    staged.publish_new()
}
