//! Finds a run's newest intact checkpoint, and loads it.
//!
//! A checkpoint is damaged only if its files are missing or differ from their hashes. A file that cannot be read says
//! nothing about that, so it is read again, and if that fails too the resume is refused with nothing changed.

use std::{path::Path, time::Duration};

use super::state::{CheckpointState, OPTIMIZER_FILE, RunProgress};
use crate::{
    adapter::file,
    error::{FileResult, Result, bail, input_error},
    files::{TensorFile, digest, disk, file_name, is_taken},
    model::MODULES,
    report::Reporter,
    runs::{self, Record, STATE, checkpoints},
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
    for (step, folder) in checkpoints(run)?.into_iter().rev() {
        let state = match verify(&folder)? {
            Verified::Intact(state) => state,
            Verified::Damaged(damage) => {
                damaged.push((step, folder, damage));
                continue;
            }
        };
        let progress = load(&folder, *state, train_state)?;
        for (step, folder, damage) in damaged {
            let mut names = (1..).map(|number| run.join(format!("damaged-{step}-{number}")));
            let aside = names.find(|aside| !is_taken(aside)).unwrap_or_default();
            disk::rename_new(&folder, &aside).writing(&aside)?;
            let aside = file_name(&aside);
            reporter.warn(&format!(
                "checkpoint-{step} is damaged ({damage}); it is now {aside}, and the run goes on from before it"
            ));
        }
        return Ok(progress);
    }
    if record.step == 0 && damaged.is_empty() {
        return Ok(RunProgress::default());
    }
    let error = damaged.iter().fold(
        input_error!("{} has no whole checkpoint to go on from", display_path(run)),
        |error, (step, _, damage)| error.note(format_args!("checkpoint-{step} is damaged: {damage}")),
    );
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

fn verify(folder: &Path) -> Result<Verified> {
    for attempt in 1..READ_ATTEMPTS {
        if let intact @ Ok(Verified::Intact(_)) = verify_once(folder) {
            return intact;
        }
        std::thread::sleep(Duration::from_millis(100 * attempt));
    }
    verify_once(folder).map_err(|error| error.note("Nothing was changed. Resume again once the file can be read."))
}

/// Reads a checkpoint's state.json, and checks every other file against its hash.
fn verify_once(folder: &Path) -> Result<Verified> {
    let is_missing = |name: &str| Ok::<_, crate::Error>(!folder.join(name).try_exists().reading(&folder.join(name))?);
    if folder.is_file() || is_missing(STATE)? {
        return Ok(Verified::Damaged(format!("{STATE} is missing")));
    }
    let path = folder.join(STATE);
    let state: CheckpointState = match serde_json::from_slice(&std::fs::read(&path).reading(&path)?) {
        Ok(state) => state,
        Err(error) => return Ok(Verified::Damaged(format!("{STATE}: {}", clip(&error.to_string(), 200)))),
    };
    for (name, hash) in &state.files {
        if is_missing(name)? {
            return Ok(Verified::Damaged(format!("{name} is missing")));
        }
        if digest([folder.join(name)])? != *hash {
            return Ok(Verified::Damaged(format!("{name} is not as it was written")));
        }
    }
    Ok(Verified::Intact(state.into()))
}

/// Loads a checkpoint's tensors into the optimiser, after checking that the model still has the same structure.
fn load(folder: &Path, state: CheckpointState, train_state: &mut TrainState) -> Result<RunProgress> {
    match state.trained_on.is(train_state.plan.model.graph()) {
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
    train_state.restore(Some(stored), state.progress.rollout.clone())?;
    Ok(state.progress)
}
