//! Writes train, validation and test files from a seed file, adding noise to its clean sentences.
//!
//! The output depends only on the seed file and the config. A manifest in the folder records both, with a hash of each
//! file written, so up-to-date files are kept and a file that the user wrote or edited is never replaced.
//!
//! The seed file has the rows to start from. An *op* is one kind of noise, which inject.yaml lists under `ops`.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{
    inject::Injector,
    manifest::{Manifest, Recipe, file_name_of},
    seed_split::{SeedRows, split_seed_rows},
};
use crate::{
    config::Experiment,
    data::{
        read::{ROWS_PER_PROGRESS_REPORT, error_at_line},
        row::{Content, DataRow},
        source::Split,
    },
    error::{FileResult, Result, bail, input_error},
    files::{Staged, digest},
    random::Key,
    report::{ProgressReport, Reporter},
    text::{display_path, plural},
};

/// The number of rows in each split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SplitSizes {
    pub train: usize,
    pub val: usize,
    pub test: usize,
}

impl SplitSizes {
    fn of(manifest: &Manifest) -> Self {
        let [train, val, test] = manifest.rows;
        Self { train, val, test }
    }
}

/// What [`prepare`] found or did. `Display` gives a line for the user.
pub struct PrepareOutcome {
    pub folder: PathBuf,
    pub rows: SplitSizes,
    pub warnings: Vec<String>,
    /// False if the files were up to date.
    pub written: bool,
}

impl fmt::Display for PrepareOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SplitSizes { train, val, test } = self.rows;
        let verb = if self.written { "prepared" } else { "up to date:" };
        write!(f, "{verb} {train} train, {val} val and {test} test rows in {}", display_path(&self.folder))
    }
}

/// A folder whose files are up to date.
pub struct PreparedFolder {
    pub outcome: PrepareOutcome,
    /// No other process prepares there until this is dropped.
    pub lock: File,
}

/// Writes the splits in `data_dir` if they are missing or stale.
pub fn prepare(experiment: &Experiment, reporter: &dyn Reporter) -> Result<PreparedFolder> {
    let Some(folder) = experiment.data_dir()?.path() else {
        let error = input_error!("`data_dir` is a list of sources, so there is nothing to prepare");
        return Err(error.at_key("data_dir"));
    };
    let Some(seed) = &experiment.data.seed_path else {
        bail!("there is nothing to prepare: data.yaml needs a `seed_path`");
    };
    let recipe = Recipe::of(seed, experiment)?;

    let lock = create_and_lock(folder)?;
    let outcome = Preparation { experiment, seed, folder, recipe, reporter }.run()?;
    Ok(PreparedFolder { outcome, lock })
}

fn create_and_lock(folder: &Path) -> Result<File> {
    if folder.is_file() {
        let file = display_path(folder);
        let error = input_error!("with a `seed_path`, `data_dir` is the folder to write to, and {file} is a file");
        return Err(error.at_key("data_dir"));
    }

    fs::create_dir_all(folder).writing(folder)?;
    let lock = File::open(folder).writing(folder)?;
    // Some file systems cannot lock a folder. Each file is still written atomically there.
    let _ = lock.lock();
    Ok(lock)
}

/// The work on a folder that has been locked.
struct Preparation<'a> {
    experiment: &'a Experiment,
    seed: &'a Path,
    folder: &'a Path,
    recipe: Recipe,
    reporter: &'a dyn Reporter,
}

impl Preparation<'_> {
    fn run(&self) -> Result<PrepareOutcome> {
        let manifest = Manifest::read(self.folder)?;
        let edited_file = manifest.first_edited_file(self.folder).map(|file| display_path(&file));

        // The recipe is all that the files depend on, with the version of the method that splits rows and adds noise.
        // Files from the first version of that method are made again, unless they have been edited since.
        let is_by_first_method = manifest.recipe == *self.recipe.of_first_method();
        let may_keep = manifest.recipe == self.recipe.to_json() || (is_by_first_method && edited_file.is_some());
        if may_keep && manifest.has_all_files(self.folder) {
            let rows = SplitSizes::of(&manifest);
            let mut warnings = manifest.warnings;
            if let Some(file) = edited_file {
                warnings.push(format!("{file} has been edited since it was prepared, and is read as it is"));
            }
            return Ok(PrepareOutcome { folder: self.folder.into(), rows, warnings, written: false });
        }

        if let Some(file) = edited_file {
            let error = input_error!("{file} must be prepared again, but it was edited or `prepare` did not write it");
            let advice = "Move it away, choose another `data_dir`, or remove `seed_path` to train on it as it is.";
            return Err(error.note(advice));
        }
        let manifest = self.replace_files(manifest)?;
        let rows = SplitSizes::of(&manifest);
        Ok(PrepareOutcome { folder: self.folder.into(), rows, warnings: manifest.warnings, written: true })
    }

    /// Writes the splits in place of those of the `old` manifest. Returns the new one.
    fn replace_files(&self, mut old: Manifest) -> Result<Manifest> {
        let seed_rows = split_seed_rows(self.seed, self.experiment, self.reporter)?;

        let mut unchanged_sentences = 0;
        let mut staged = Vec::new();
        let mut new_hashes = BTreeMap::new();
        for (split, rows) in Split::ALL.into_iter().zip(&seed_rows.splits) {
            if rows.is_empty() {
                continue;
            }
            let name = file_name_of(split);
            let file = Staged::new(&self.folder.join(&name))?;
            unchanged_sentences += self.write_split(rows, &file.path())?;

            let hash = digest([file.path()])?;
            old.files.entry(name.clone()).or_default().push(hash.clone());
            new_hashes.insert(name, vec![hash]);
            staged.push(file);
        }

        // The old manifest now has the new hashes too. It is written before the files are published, so that after a
        // crash neither version of a file is taken for the user's. With no recipe, it has them prepared again.
        old.recipe = Value::Null;
        old.write(self.folder)?;
        for file in staged {
            file.publish()?;
        }
        self.remove_emptied_splits(&seed_rows)?;

        let manifest = Manifest {
            recipe: self.recipe.to_json(),
            rows: seed_rows.splits.each_ref().map(Vec::len),
            warnings: seed_warnings(&seed_rows, unchanged_sentences, self.experiment),
            files: new_hashes,
        };
        manifest.write(self.folder)?;
        Ok(manifest)
    }

    /// Removes the earlier file of each split that now has no rows.
    fn remove_emptied_splits(&self, seed_rows: &SeedRows) -> Result<()> {
        for (split, rows) in Split::ALL.into_iter().zip(&seed_rows.splits) {
            let path = self.folder.join(file_name_of(split));
            if rows.is_empty() && path.exists() {
                fs::remove_file(&path).writing(&path)?;
            }
        }
        Ok(())
    }

    /// Writes one split as JSON Lines. A pair is written as it is, and a clean sentence becomes the completion of a
    /// noisy prompt. Returns how many sentences no op changed.
    fn write_split(&self, rows: &[DataRow], path: &Path) -> Result<usize> {
        let injector = Injector::new(&self.experiment.inject, &self.experiment.train.language)?;
        let mut file = BufWriter::new(File::create(path).writing(self.folder)?);
        let mut unchanged_sentences = 0;

        for (index, row) in rows.iter().enumerate() {
            let line = if let Content::Pair { system, prompt, completion } = &row.content {
                match system {
                    Some(system) => json!({"system": system, "prompt": prompt, "completion": completion}),
                    None => json!({"prompt": prompt, "completion": completion}),
                }
            } else {
                self.ensure_noise(&injector, row)?;
                let clean = sentence_of(row);
                // A self-correction may take its wrong word from the next row. The last row's next is the first.
                let neighbour = sentence_of(&rows[(index + 1) % rows.len()]);
                let draws = Key(self.experiment.data.random_seed).named(clean).with(index as u64).draws();

                let noisy = injector.inject(clean, neighbour, draws);
                if noisy.ops.is_empty() {
                    unchanged_sentences += 1;
                }
                json!({"prompt": noisy.text, "completion": clean, "injected": noisy.ops})
            };
            writeln!(file, "{line}").writing(self.folder)?;

            if (index + 1) % ROWS_PER_PROGRESS_REPORT == 0 {
                let fraction = index as f64 / rows.len() as f64;
                self.reporter.progress(ProgressReport::share("preparing the rows".into(), fraction))?;
            }
        }

        file.flush().writing(self.folder)?;
        Ok(unchanged_sentences)
    }

    /// Refuses a clean sentence if there is no noise to make its prompt with.
    fn ensure_noise(&self, injector: &Injector, row: &DataRow) -> Result<()> {
        if !injector.changes_nothing() {
            return Ok(());
        }
        let error = input_error!(
            "a clean sentence needs `ops` in inject.yaml, which add the noise that makes its prompt; with none, it would teach copying"
        );
        Err(error_at_line(error, self.seed, row.line, sentence_of(row)))
    }
}

/// A row's clean sentence, or nothing if it is a pair.
fn sentence_of(row: &DataRow) -> &str {
    match &row.content {
        Content::Text(clean) => clean,
        _ => "",
    }
}

/// What a user may not expect of the prepared rows. `unchanged` is the number of sentences that no op changed.
fn seed_warnings(seed_rows: &SeedRows, unchanged: usize, experiment: &Experiment) -> Vec<String> {
    let rows = seed_rows.splits.iter().flatten();
    let sentences = rows.filter(|row| matches!(row.content, Content::Text(_))).count();

    let mut warnings = seed_rows.stats.warnings("seed");
    if sentences == 0 && !experiment.inject.ops.is_empty() {
        warnings.push(
            "the `ops` in inject.yaml add no noise, since the seed file has only pairs and no clean sentences".into(),
        );
    }
    let are_most_unchanged = 2 * unchanged > sentences;
    if are_most_unchanged {
        warnings.push(format!(
            "the `ops` in inject.yaml added no noise to {unchanged} of {}, which will teach the model to copy its prompt",
            plural(sentences, "seed sentence")
        ));
    }
    warnings
}
