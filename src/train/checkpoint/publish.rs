//! What follows a checkpoint: the run's `adapter/` folder is updated, and old checkpoints are removed. Neither replaces
//! or removes a file that the user has added or edited.

use std::path::Path;

use super::state::CheckpointState;
use crate::{
    adapter::file::{self, CHAT_TEMPLATE, PROMPT_FORMAT},
    error::Result,
    files::{Staged, copy, digest, file_name, write_json, write_new},
    infer::PromptFormat,
    model::{MODULES, TOKENIZER_FILES},
    runs::{self, ADAPTER, Best, CheckpointFolder, Record, checkpoints},
    train::folder::model_card,
};

/// Removes the temporary checkpoints before `step`, and then the oldest ones beyond `limit`. That of `step`, the best,
/// and any that holds other files than ours always stay.
pub fn rotate(run: &Path, step: usize, best: Option<&Best>, limit: Option<usize>) -> Result<()> {
    let mut temporary = Vec::new();
    // These are oldest first, as `checkpoints` lists them.
    let mut removable = Vec::new();
    let mut protected_count = 0;
    for CheckpointFolder { step: saved_step, folder } in checkpoints(run)? {
        let Some(state) = CheckpointState::of(&folder) else { continue };
        if !state.has_only_own_files_in(&folder) {
            continue;
        }

        let is_best = best.is_some_and(|best| best.step == saved_step);
        if saved_step >= step || is_best {
            protected_count += 1;
        } else if state.progress.is_temporary {
            temporary.push(folder);
        } else {
            removable.push(folder);
        }
    }

    for folder in &temporary {
        Staged::remove(folder)?;
    }
    let remaining_count: usize = protected_count + removable.len();
    let excess = limit.map_or(0, |limit| remaining_count.saturating_sub(limit));
    for folder in removable.iter().take(excess) {
        Staged::remove(folder)?;
    }
    Ok(())
}

/// Puts the adapter of checkpoint `step` in the run's `adapter/` folder, with the run's prompt format and a model
/// card. A card that has been edited stays as it is.
pub fn publish_adapter(run: &Path, step: usize, record: &Record) -> Result<()> {
    let checkpoint = runs::checkpoint(run, step);
    let adapter = run.join(ADAPTER);
    let staged = Staged::folder(&adapter)?;

    for name in [file::CONFIG, file::WEIGHTS, MODULES].into_iter().chain(TOKENIZER_FILES) {
        let source = checkpoint.join(name);
        if source.exists() {
            copy(&source, &staged.path().join(name))?;
        }
    }
    // The template and the prompt format do not change during a run, so each is written only if `adapter/` lacks it.
    let template = run.join(runs::TEMPLATE);
    if template.exists() && !adapter.join(CHAT_TEMPLATE).exists() {
        copy(&template, &staged.path().join(CHAT_TEMPLATE))?;
    }
    // The adapter is published even if the run's config can no longer be read.
    let format = PromptFormat::of_run(run).ok();
    if format.is_some() && !adapter.join(PROMPT_FORMAT).exists() {
        write_json(&staged.path().join(PROMPT_FORMAT), &format)?;
    }
    if model_card::is_replaceable(&adapter.join(model_card::FILE), run) {
        write_new(&staged.path().join(model_card::FILE), model_card::render(record, step, format.as_ref()))?;
    }

    // Any other file that is in the way is the user's, and is moved aside. A card has been staged only if the old one
    // is unedited.
    let may_replace = |path: &Path| path.ends_with(model_card::FILE) || is_from_a_checkpoint(path, run);
    staged.merge(may_replace)
}

/// Whether one of the run's checkpoints was saved with a file of the same name and contents as the one at `path`.
fn is_from_a_checkpoint(path: &Path, run: &Path) -> bool {
    let Ok(checkpoints) = checkpoints(run) else { return false };
    let Ok(hash) = digest([path]) else { return false };

    let name = file_name(path);
    let mut states = checkpoints.iter().rev().filter_map(|checkpoint| CheckpointState::of(&checkpoint.folder));
    states.any(|state| state.files.get(&name) == Some(&hash))
}
