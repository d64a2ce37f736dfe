//! Keeps a score honest, by leaving out the rows on which an adapter of the mix was trained.
//!
//! If the experiment's split has changed since a run, that run is scored on the split that it had. Trained rows are
//! scored, with a warning, only for a user who asks for the training data.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{SetList, SetRole};
use crate::{
    config::{Experiment, Mix},
    data::{self, Dataset, LoadedSet, Split},
    error::{Result, input_error},
    random::Key,
    report::Reporter,
    runs::{self, Record, run_of},
    text::{display_path, plural, quote},
};

/// A set's rows, checked against the adapters of a mix.
#[derive(Clone)]
pub struct CheckedSet {
    pub rows: LoadedSet,
    /// A hash that changes whenever the rows may have.
    pub version: Key,
    /// The run whose own split these rows are, if they are not the experiment's.
    split_of_run: Option<PathBuf>,
    overlaps: Vec<Overlap>,
}

/// An adapter that was trained on some of a set's rows, or may have been.
#[derive(Clone)]
struct Overlap {
    adapter_path: String,
    /// `None` if it is not known.
    rows: Option<usize>,
}

/// The run that has trained one of the mix's adapters.
struct AdapterRun<'a> {
    adapter_path: &'a str,
    folder: PathBuf,
    /// The sorted ids of its training rows, if they are known.
    trained_ids: Option<Vec<u64>>,
}

impl CheckedSet {
    /// Checks the rows against the list's applied adapters. A run's own split may take their place.
    pub(super) fn new(
        mut rows: LoadedSet,
        role: SetRole,
        version: Key,
        list: &SetList,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let mut adapter_runs = Vec::new();
        for (_, entry) in list.mix.applied() {
            if let Some(folder) = run_of(entry.path.as_ref()) {
                let trained_ids = runs::trained_row_ids(&folder, reporter);
                adapter_runs.push(AdapterRun { adapter_path: &entry.path, folder, trained_ids });
            }
        }

        let mut split_of_run = None;
        for run in &adapter_runs {
            if let Some(data) = cleaner_split(run, &rows, role, list, reporter) {
                rows.data = data;
                split_of_run = Some(run.folder.clone());
                break;
            }
        }

        leave_out_trained_rows(&mut rows, role, &adapter_runs)?;

        let mut overlaps = Vec::new();
        for run in &adapter_runs {
            let count = run.trained_ids.as_ref().map(|ids| rows.data.count_among(ids));
            let overlaps_or_may = match count {
                Some(count) => count > 0,
                None => has_same_source(&run.folder, &list.experiment),
            };
            if overlaps_or_may {
                overlaps.push(Overlap { adapter_path: run.adapter_path.into(), rows: count });
            }
        }

        let mut version = version.named(&format!("{split_of_run:?}"));
        for row in rows.data.rows_in_use() {
            version = version.with(row as u64);
        }
        Ok(Self { rows, version, split_of_run, overlaps })
    }

    /// Whether an adapter is known to have been trained on some of the rows.
    pub fn is_trained_on(&self) -> bool {
        self.overlaps.iter().any(|overlap| overlap.rows.is_some())
    }

    /// Tells the user what they must know in order to trust the score of `mix` on these rows.
    pub fn report_caveats(&self, mix: &Mix, reporter: &dyn Reporter) {
        let data = &self.rows.data;
        if let Some(run) = &self.split_of_run {
            reporter
                .note(&format!("the split has changed since {} was trained, so its own is used", display_path(run)));
        }

        if data.stats.also_in_train > 0 {
            let rows = plural(data.stats.also_in_train, "row");
            reporter.warn(&format!("not scored, for having been trained on: {rows} of {}", display_path(&data.path)));
        }

        for (name, entry) in mix.active() {
            let Some(overlap) = self.overlaps.iter().find(|overlap| overlap.adapter_path == entry.path) else {
                continue;
            };
            let name = quote(name);
            reporter.warn(&match overlap.rows {
                Some(count) => format!(
                    "{name} was trained on {count} of the {}, so it will score worse on new data than here",
                    data.describe()
                ),
                None => {
                    format!("the data has changed since {name} was trained, so it may have been trained on these rows")
                }
            });
        }

        let is_all_plain_text = data.text_rows == data.stats.rows;
        if is_all_plain_text {
            reporter.note(&format!(
                "{} was read as plain text, with no references: the loss is on all of each text, and a reply is compared \
                 with its second half. `columns` names a prompt and a completion.",
                display_path(&data.path)
            ));
        }
    }
}

/// Leaves out of a set the rows that any of the runs has trained on, unless the user has asked for the training data.
fn leave_out_trained_rows(rows: &mut LoadedSet, role: SetRole, runs: &[AdapterRun]) -> Result<()> {
    let mut trained_ids = Vec::new();
    for run in runs {
        trained_ids.extend(run.trained_ids.iter().flatten());
    }
    trained_ids.sort_unstable();

    if rows.data.count_among(&trained_ids) == 0 || is_training_data(&rows.data, role, runs) {
        return Ok(());
    }
    rows.leave_out_trained_rows(&trained_ids);

    // A set of which no row would be left has been kept whole, so only then are any trained rows still in it.
    let has_only_trained_rows = rows.data.count_among(&trained_ids) > 0;
    if has_only_trained_rows && role != SetRole::Named {
        let error =
            input_error!("the mix was trained on all of the {}, so none is left to score", rows.data.describe());
        return Err(error.note("`--data` takes a file of other rows, or `train` for the training rows."));
    }
    Ok(())
}

/// Whether a set is the training split, or a file that the user has named and that one of the runs was trained on.
fn is_training_data(data: &Dataset, role: SetRole, runs: &[AdapterRun]) -> bool {
    if role == SetRole::Split(Split::Train) {
        return true;
    }

    // A set has a `part` if it is only some of the rows of its file.
    let is_named_file = role == SetRole::Named && data.part.is_none();
    let mut experiments = runs.iter().filter_map(|run| runs::portable_experiment(&run.folder).ok());
    is_named_file && experiments.any(|experiment| data::is_training_file(&experiment, &data.path, data.sheet()))
}

/// The run's own version of a split, if it was trained on a smaller share of that than of `rows`.
fn cleaner_split(
    run: &AdapterRun,
    rows: &LoadedSet,
    role: SetRole,
    list: &SetList,
    reporter: &dyn Reporter,
) -> Option<Arc<Dataset>> {
    let trained_ids = run.trained_ids.as_ref()?;
    let trained_share = |data: &Dataset| data.count_among(trained_ids) as f64 / data.stats.rows_kept() as f64;
    if trained_share(&rows.data) == 0.0 || !has_same_source(&run.folder, &list.experiment) {
        return None;
    }

    let run_rows: Arc<Dataset> = match role {
        SetRole::Split(Split::Train) | SetRole::Named | SetRole::Brought => return None,
        SetRole::Split(split) => runs::own_split(&run.folder, split, &rows.encoder, reporter)?.into(),
        SetRole::Source(index) => runs::own_source_split(&run.folder, index, &rows.encoder, reporter)?.into(),
    };
    let is_cleaner = trained_share(&run_rows) < trained_share(&rows.data);
    is_cleaner.then_some(run_rows)
}

/// Whether a run took its rows from where the experiment takes them.
fn has_same_source(run: &Path, experiment: &Experiment) -> bool {
    let has_same_dir = |stored: Experiment| stored.train.data_dir == experiment.train.data_dir;
    // The portable experiment has its paths adjusted for a project that has moved, and the other has them as stored.
    if runs::portable_experiment(run).is_ok_and(has_same_dir) || runs::experiment(run).is_ok_and(has_same_dir) {
        return true;
    }

    // Prepared rows have the same source if the run is of this very experiment.
    let is_prepared = experiment.data.seed_path.is_some();
    is_prepared && Record::stored(run).is_ok_and(|record| record.is_of(run, experiment.train_file()))
}
