//! Stores a run's tokenised rows. A dataset that a neighbouring run has stored already is a hard link to that one's file,
//! so it takes space once, and stays whole when either run is moved or deleted.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use crate::{
    data::{Dataset, Datasets},
    error::{FileResult, Result},
    files::{HeldFolder, Staged, digest, entries, sha256, write_atomic},
    runs::{self, rows_file},
    train::plan::RunPlan,
};

/// Stores each of the plan's datasets in the run, unless it is there already, and returns their hashes.
pub fn write_rows(plan: &RunPlan, run: &HeldFolder) -> Result<Datasets<String>> {
    // The rows are a copy of the user's data, which others may not be allowed to read.
    let folder = run.join(runs::ROWS);
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).writing(&folder)?;
    Staged::remove_leftovers(&folder)?;

    let neighbours = neighbours(&run.location(), &plan.experiment.train.output_dir);
    plan.corpus.datasets().try_map(|data| write_dataset(data, run, &neighbours))
}

/// The folders beside the run, and the runs under `output_dir`.
fn neighbours(run: &Path, output_dir: &Path) -> Vec<PathBuf> {
    let mut folders = entries(run.parent().unwrap_or(run)).unwrap_or_default();
    folders.extend(runs::folders(output_dir));
    folders
}

fn write_dataset(data: &Dataset, run: &Path, neighbours: &[PathBuf]) -> Result<String> {
    let bytes = data.to_bytes()?;
    let hash = sha256(&bytes);
    let is_intact = |file: &Path| file.is_file() && digest([file]).is_ok_and(|found| found == hash);

    let target = rows_file(run, &hash);
    if is_intact(&target) {
        return Ok(hash);
    }

    let shared = neighbours.iter().map(|other| rows_file(other, &hash)).find(|file| is_intact(file));
    if let Some(shared) = shared {
        let staged = Staged::new(&target)?;
        // There are no links between two file systems, and some have none at all.
        if fs::hard_link(shared, staged.path()).is_ok() {
            staged.publish()?;
            return Ok(hash);
        }
    }

    write_atomic(&target, bytes)?;
    Ok(hash)
}
