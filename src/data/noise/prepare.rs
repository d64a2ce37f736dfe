//! Writes train, validation and test files from a seed file, adding noise to its clean sentences.
//!
//! The output depends only on the seed file and the config. A manifest in the folder records both, with a hash of each
//! file written, so up-to-date files are kept and a file that the user wrote or edited is never replaced.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Content, DataRow, Split, Stats,
    inject::Injector,
    read::{ROWS_PER_PROGRESS_REPORT, error_at_line},
    seed_split::split_seed_rows,
};
use crate::{
    config::Experiment,
    error::{FileResult, Result, input_error},
    files::{Staged, digest, read_json, write_json},
    random::Key,
    report::{ProgressReport, Reporter},
    text::{display_path, plural},
};

/// The version of the way in which rows are split and given noise. Raising it makes every prepared folder stale.
const METHOD_VERSION: u32 = 2;

/// The contents of `.prepared.json`: what `prepare` last wrote in a folder.
#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    /// The seed file's hash and the settings that the files were made with. It is null while they are being replaced.
    recipe: serde_json::Value,
    /// The number of rows in each split.
    rows: [usize; 3],
    #[serde(default)]
    warnings: Vec<String>,
    /// For each file, the hashes that count as unedited. While it is being replaced, both the old and the new one do.
    files: BTreeMap<String, Vec<String>>,
}

/// What [`prepare`] found or did. `Display` gives a line for the user.
pub struct PrepareOutcome {
    pub folder: PathBuf,
    /// The number of rows in each split, indexed by [`Split`].
    pub rows: [usize; 3],
    pub warnings: Vec<String>,
    /// False if the files were up to date.
    pub written: bool,
}

impl fmt::Display for PrepareOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [train, val, test] = self.rows;
        let verb = if self.written { "prepared" } else { "up to date:" };
        write!(f, "{verb} {train} train, {val} val and {test} test rows in {}", display_path(&self.folder))
    }
}

/// Writes the splits in `data_dir` if they are missing or stale. Also returns a lock on that folder: no other process
/// prepares there until it is dropped.
pub fn prepare(experiment: &Experiment, reporter: &dyn Reporter) -> Result<(PrepareOutcome, File)> {
    let folder = folder_of(experiment)?;
    let config = &experiment.train;
    let seed = experiment
        .data
        .seed_path
        .as_ref()
        .ok_or_else(|| input_error!("there is nothing to prepare: data.yaml needs a `seed_path`"))?;
    let hash = digest([seed]).map_err(|error| error.at_key("seed_path"))?;
    let data = &experiment.data;
    let inject = &experiment.inject;
    // This is stored in manifests, so changing its members or their order makes every prepared folder stale.
    let inputs = json!([hash, data.splits, data.random_seed, inject, config.language, config.columns, config.bad_rows]);
    let recipe = json!([METHOD_VERSION, inputs]);
    if folder.is_file() {
        return Err(input_error!(
            "with a `seed_path`, `data_dir` is the folder to write to, and {} is a file",
            display_path(folder)
        )
        .at_key("data_dir"));
    }
    let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder)).writing(folder)?;
    // Some file systems cannot lock a folder. Each file is still written atomically there.
    let _ = lock.lock();

    let manifest_path = folder.join(".prepared.json");
    let mut manifest: Manifest = if manifest_path.exists() { read_json(&manifest_path)? } else { Manifest::default() };
    let outcome = |rows, warnings, written| PrepareOutcome { folder: folder.into(), rows, warnings, written };
    let names = Split::ALL.map(|split| format!("{}.jsonl", split.name()));
    let is_unedited = |name: &String| {
        manifest.files.get(name).is_some_and(|ours| digest([folder.join(name)]).is_ok_and(|hash| ours.contains(&hash)))
    };
    let edited = names
        .iter()
        .find(|name| folder.join(name).exists() && !is_unedited(name))
        .map(|name| display_path(&folder.join(name)));
    // Files that an older method prepared are made again, unless they have been edited since. The first method
    // recorded no version.
    let is_current = manifest.recipe == recipe || manifest.recipe == inputs && edited.is_some();
    if is_current && manifest.files.keys().all(|name| folder.join(name).exists()) {
        manifest
            .warnings
            .extend(edited.map(|file| format!("{file} has been edited since it was prepared, and is read as it is")));
        return Ok((outcome(manifest.rows, manifest.warnings, false), lock));
    }
    if let Some(file) = edited {
        let error = input_error!("{file} must be prepared again, but it was edited or `prepare` did not write it");
        return Err(
            error.note("Move it away, choose another `data_dir`, or remove `seed_path` to train on it as it is.")
        );
    }
    let (splits, stats) = split_seed_rows(seed, experiment, reporter)?;
    let mut unchanged = 0;
    let mut staged = Vec::new();
    let mut new_hashes = BTreeMap::new();
    for (name, rows) in names.iter().zip(&splits).filter(|(_, rows)| !rows.is_empty()) {
        let file = Staged::new(&folder.join(name))?;
        unchanged += write_split(rows, &file.path(), seed, experiment, reporter)?;
        let hash = digest([file.path()])?;
        manifest.files.entry(name.clone()).or_default().push(hash.clone());
        new_hashes.insert(name.clone(), vec![hash]);
        staged.push(file);
    }
    // Record the new hashes before publishing the files, so that after a crash they are not taken for the user's.
    write_json(&manifest_path, &Manifest { recipe: json!(null), ..manifest })?;
    staged.into_iter().try_for_each(Staged::publish)?;
    for emptied in names
        .iter()
        .filter(|name| !new_hashes.contains_key(*name))
        .map(|name| folder.join(name))
        .filter(|path| path.exists())
    {
        fs::remove_file(&emptied).writing(&emptied)?;
    }
    let rows = splits.each_ref().map(Vec::len);
    let warnings = seed_warnings(&splits, &stats, unchanged, experiment);
    write_json(&manifest_path, &Manifest { recipe, rows, warnings: warnings.clone(), files: new_hashes })?;
    Ok((outcome(rows, warnings, true), lock))
}

/// What a user may not expect of the prepared rows. `unchanged` is the number of sentences that no op changed.
fn seed_warnings(splits: &[Vec<DataRow>; 3], stats: &Stats, unchanged: usize, experiment: &Experiment) -> Vec<String> {
    let sentences = splits.iter().flatten().filter(|row| matches!(row.content, Content::Text(_))).count();
    let mut warnings = stats.warnings("seed");
    if sentences == 0 && !experiment.inject.ops.is_empty() {
        warnings.push(
            "the `ops` in inject.yaml add no noise, since the seed file has only pairs and no clean sentences".into(),
        );
    }
    if 2 * unchanged > sentences {
        warnings.push(format!(
            "the `ops` in inject.yaml added no noise to {unchanged} of {}, which will teach the model to copy its prompt",
            plural(sentences, "seed sentence")
        ));
    }
    warnings
}

/// Writes one split as JSON Lines. A pair is written as it is, and a clean sentence becomes the completion of a noisy
/// prompt. Returns how many sentences no op changed.
fn write_split(
    rows: &[DataRow],
    path: &Path,
    seed: &Path,
    experiment: &Experiment,
    reporter: &dyn Reporter,
) -> Result<usize> {
    fn clean(row: &DataRow) -> &str {
        if let Content::Text(clean) = &row.content { clean } else { "" }
    }
    let injector = Injector::new(&experiment.inject, &experiment.train.language)?;
    let folder = folder_of(experiment)?;
    let mut file = BufWriter::new(File::create(path).writing(folder)?);
    let mut unchanged = 0;
    for (index, row) in rows.iter().enumerate() {
        let line = match &row.content {
            Content::Pair { system: None, prompt, completion } => json!({"prompt": prompt, "completion": completion}),
            Content::Pair { system, prompt, completion } => {
                json!({"system": system, "prompt": prompt, "completion": completion})
            }
            _ if injector.changes_nothing() => {
                let error = input_error!(
                    "a clean sentence needs `ops` in inject.yaml, which add the noise that makes its prompt; with none, it would teach copying"
                );
                return Err(error_at_line(error, seed, row.line, clean(row)));
            }
            _ => {
                let draws = Key(experiment.data.random_seed).named(clean(row)).with(index as u64).draws();
                let (noisy, ops) = injector.inject(clean(row), clean(&rows[(index + 1) % rows.len()]), draws);
                unchanged += usize::from(ops.is_empty());
                json!({"prompt": noisy, "completion": clean(row), "injected": ops})
            }
        };
        writeln!(file, "{line}").writing(folder)?;
        if (index + 1) % ROWS_PER_PROGRESS_REPORT == 0 {
            reporter.progress(ProgressReport::share("preparing the rows".into(), index as f64 / rows.len() as f64))?;
        }
    }
    file.flush().writing(folder).map(|()| unchanged)
}

/// The folder that is prepared.
fn folder_of(experiment: &Experiment) -> Result<&Path> {
    let folder = experiment.data_dir()?.path();
    folder.ok_or_else(|| {
        input_error!("`data_dir` is a list of sources, so there is nothing to prepare").at_key("data_dir")
    })
}
