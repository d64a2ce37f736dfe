//! Finds a run's newest intact checkpoint, and loads it.
//!
//! A checkpoint is damaged only if its files are missing or differ from their hashes. A file that cannot be read says
//! nothing about that, so it is read again, and if that fails too the resume is refused with nothing changed.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use candle_core::Tensor;

use super::state::{CheckpointState, OPTIMIZER_FILE, RunProgress};
use crate::{
    adapter::file,
    error::{FileResult, Result, bail, input_error},
    files::{TensorFile, digest, disk, file_name, is_taken},
    graph::Parameter,
    model::MODULES,
    ops::Moments,
    report::Reporter,
    runs::{self, CheckpointFolder, Record, STATE, checkpoints},
    text::{clip, display_path},
    train::step::{TrainState, flat},
};

/// How often a checkpoint is read before it counts as damaged or unreadable.
const READ_ATTEMPTS: u64 = 3;

/// What reading a checkpoint has found.
enum Verified {
    Intact(Box<CheckpointState>),
    /// The text says what is wrong with it.
    Damaged(String),
}

/// A checkpoint that a resume has to skip.
struct DamagedCheckpoint {
    step: usize,
    folder: PathBuf,
    /// What is wrong with it.
    damage: String,
}

impl DamagedCheckpoint {
    /// Renames it to the first of `damaged-<step>-1`, `damaged-<step>-2`, … that is free, with a warning.
    fn move_aside(&self, run: &Path, reporter: &dyn Reporter) -> Result<()> {
        let Self { step, folder, damage } = self;
        let numbered = |number: usize| run.join(format!("damaged-{step}-{number}"));
        let mut number = 1;
        while is_taken(&numbered(number)) {
            number += 1;
        }
        let aside = numbered(number);
        disk::rename_new(folder, &aside).writing(&aside)?;

        let name = file_name(&aside);
        reporter.warn(&format!(
            "checkpoint-{step} is damaged ({damage}); it is now {name}, and the run goes on from before it"
        ));
        Ok(())
    }
}

/// Loads the newest intact checkpoint into `train_state`. Newer, damaged ones are renamed, each with a warning.
///
/// A run that has saved before but has no intact checkpoint is refused, because starting again would overwrite its
/// adapter.
pub fn restore(
    run: &Path,
    train_state: &mut TrainState,
    record: &Record,
    reporter: &dyn Reporter,
) -> Result<RunProgress> {
    let mut damaged = Vec::new();
    for CheckpointFolder { step, folder } in checkpoints(run)?.into_iter().rev() {
        match verify(&folder)? {
            Verified::Damaged(damage) => damaged.push(DamagedCheckpoint { step, folder, damage }),
            Verified::Intact(state) => {
                let progress = load(&folder, *state, train_state)?;
                for checkpoint in &damaged {
                    checkpoint.move_aside(run, reporter)?;
                }
                return Ok(progress);
            }
        }
    }

    let has_never_saved = record.step == 0 && damaged.is_empty();
    if has_never_saved {
        return Ok(RunProgress::default());
    }

    let mut error = input_error!("{} has no whole checkpoint to go on from", display_path(run));
    for DamagedCheckpoint { step, damage, .. } in &damaged {
        error = error.note(format_args!("checkpoint-{step} is damaged: {damage}"));
    }
    Err(error.note("Nothing was changed. A new run can start from its adapter, with `init_adapter`."))
}

/// What is wrong with a checkpoint, if anything.
pub fn damage(run: &Path, step: usize) -> Option<String> {
    match verify(&runs::checkpoint(run, step)) {
        Ok(Verified::Intact(_)) => None,
        Ok(Verified::Damaged(damage)) => Some(damage),
        Err(error) => Some(error.headline()),
    }
}

/// Calls [`verify_once`] until the checkpoint is intact, with growing pauses. Only the last attempt can condemn it.
fn verify(folder: &Path) -> Result<Verified> {
    for attempt in 1..READ_ATTEMPTS {
        if let Ok(Verified::Intact(state)) = verify_once(folder) {
            return Ok(Verified::Intact(state));
        }
        std::thread::sleep(Duration::from_millis(100 * attempt));
    }
    verify_once(folder).map_err(|error| error.note("Nothing was changed. Resume again once the file can be read."))
}

/// Reads a checkpoint's state.json, and checks every other file against its hash.
fn verify_once(folder: &Path) -> Result<Verified> {
    let state_path = folder.join(STATE);
    if folder.is_file() || !state_path.try_exists().reading(&state_path)? {
        return Ok(Verified::Damaged(format!("{STATE} is missing")));
    }
    let bytes = fs::read(&state_path).reading(&state_path)?;
    let state: CheckpointState = match serde_json::from_slice(&bytes) {
        Ok(state) => state,
        Err(error) => return Ok(Verified::Damaged(format!("{STATE}: {}", clip(&error.to_string(), 200)))),
    };

    for (name, hash) in &state.files {
        let path = folder.join(name);
        if !path.try_exists().reading(&path)? {
            return Ok(Verified::Damaged(format!("{name} is missing")));
        }
        if digest([path])? != *hash {
            return Ok(Verified::Damaged(format!("{name} is not as it was written")));
        }
    }
    Ok(Verified::Intact(state.into()))
}

/// Loads a checkpoint's tensors into the optimiser, after checking that the model still has the same structure.
fn load(folder: &Path, state: CheckpointState, train_state: &mut TrainState) -> Result<RunProgress> {
    // There is no answer if the checkpoint's fingerprint of its model is of a version too new to compare.
    let Some(has_same_structure) = state.trained_on.is(train_state.plan.model.graph()) else {
        bail!("{} was written by a newer loradeck: upgrade this one", display_path(folder));
    };
    if !has_same_structure {
        bail!("{} was trained on a model with another structure than this one has now", display_path(folder));
    }

    let tensors = StoredTensors::open(folder)?;
    let parameters = &train_state.optimizer.parameters;
    let device = train_state.optimizer.state().values.device();
    let stored = Moments {
        values: tensors.read_flat(parameters, "")?.to_device(device)?,
        first: tensors.read_flat(parameters, ".exp_avg")?.to_device(device)?,
        second: tensors.read_flat(parameters, ".exp_avg_sq")?.to_device(device)?,
    };

    train_state.optimizer.updates = state.updates;
    train_state.loss_scale = state.loss_scale;
    train_state.restore(Some(stored), state.progress.rollout.clone())?;
    Ok(state.progress)
}

/// The open tensor files of the checkpoint in `folder`.
struct StoredTensors<'a> {
    folder: &'a Path,
    files: Vec<TensorFile>,
}

impl<'a> StoredTensors<'a> {
    fn open(folder: &'a Path) -> Result<Self> {
        let mut files = Vec::new();
        for name in [file::WEIGHTS, MODULES, OPTIMIZER_FILE] {
            let path = folder.join(name);
            if path.exists() {
                files.push(TensorFile::open(&path)?);
            }
        }
        Ok(Self { folder, files })
    }

    /// One flat `[values]` tensor of all those whose names are a parameter's with `suffix` added.
    fn read_flat(&self, parameters: &[Parameter], suffix: &str) -> Result<Tensor> {
        flat(parameters, |parameter| self.read(&format!("{}{suffix}", parameter.name()), parameter.shape()))
    }

    fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        for file in &self.files {
            if file.entry(name).is_ok_and(|entry| entry.shape == shape) {
                return file.read(name);
            }
        }
        bail!("{} has no `{name}` of the shape that the run's config gives it", display_path(self.folder))
    }
}
