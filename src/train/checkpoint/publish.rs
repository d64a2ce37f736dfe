//! What follows a checkpoint: the run's `adapter/` folder is updated, and old checkpoints are removed. Neither replaces
//! or removes a file that the user has added or edited.

use std::path::Path;

use super::state::CheckpointState;
use crate::{
    adapter::file::{self, CHAT_TEMPLATE},
    error::Result,
    files::{Staged, copy, digest, file_name, write_new},
    model::{MODULES, TOKENIZER_FILES},
    runs::{self, ADAPTER, Best, Record, checkpoints},
    train::folder::model_card,
};

/// Removes the temporary checkpoints before `step`, and then the oldest ones beyond `limit`. That of `step`, the best,
/// and any that holds other files than ours always stay.
pub fn rotate(run: &Path, step: usize, best: Option<&Best>, limit: Option<usize>) -> Result<()> {
    let with_state = |(step, folder): (usize, std::path::PathBuf)| {
        let state = CheckpointState::of(&folder).filter(|state| state.accounts_for(&folder))?;
        Some((step, folder, state.progress.is_temporary))
    };
    let all: Vec<_> = checkpoints(run)?.into_iter().filter_map(with_state).collect();
    let spare = all.iter().filter(|(other, ..)| *other < step && best.is_none_or(|best| best.step != *other));
    let (temporary, others): (Vec<_>, Vec<_>) = spare.partition(|(.., is_temporary)| *is_temporary);
    let excess = limit.map_or(0, |limit| (all.len() - temporary.len()).saturating_sub(limit));
    temporary.into_iter().chain(others.into_iter().take(excess)).try_for_each(|(_, folder, _)| Staged::remove(folder))
}

/// Puts the adapter of checkpoint `step` in the run's `adapter/` folder, with the run's own chat template and a model
/// card. A card that has been edited stays as it is.
pub fn publish_adapter(run: &Path, step: usize, record: &Record) -> Result<()> {
    let (checkpoint, adapter) = (runs::checkpoint(run, step), run.join(ADAPTER));
    let staged = Staged::folder(&adapter)?;
    for name in [file::CONFIG, file::WEIGHTS, MODULES]
        .into_iter()
        .chain(TOKENIZER_FILES)
        .filter(|name| checkpoint.join(name).exists())
    {
        copy(&checkpoint.join(name), &staged.path().join(name))?;
    }
    if run.join(runs::TEMPLATE).exists() && !adapter.join(CHAT_TEMPLATE).exists() {
        copy(&run.join(runs::TEMPLATE), &staged.path().join(CHAT_TEMPLATE))?;
    }
    if model_card::is_replaceable(&adapter.join(model_card::FILE), run) {
        write_new(&staged.path().join(model_card::FILE), model_card::render(record, step))?;
    }
    let is_from_a_checkpoint = |path: &Path| {
        let mut states =
            checkpoints(run).into_iter().flatten().rev().filter_map(|(_, folder)| CheckpointState::of(&folder));
        digest([path]).is_ok_and(|hash| states.any(|state| state.files.get(&file_name(path)) == Some(&hash)))
    };
    staged.merge(|path| path.ends_with(model_card::FILE) || is_from_a_checkpoint(path))
}
