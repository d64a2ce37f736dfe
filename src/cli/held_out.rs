//! Keeps a score honest, by noticing rows on which an adapter of the mix was trained.
//!
//! If the experiment's split has changed since a run, that run is scored on the split that it had. Any trained rows that
//! remain get a warning.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::output::Output;
use crate::{
    config::{Experiment, Mix},
    data::{Dataset, Encoder, Split},
    runs::{self, Record, own_split, run_of, trained_row_ids},
    text::{display_path, quote},
};

/// The context in which rows are about to be scored.
pub struct HeldOut<'a> {
    pub experiment: &'a Experiment,
    pub mix: &'a Mix,
    pub encoder: &'a Encoder,
    pub output: &'a Output,
}

impl HeldOut<'_> {
    /// Checks `data`, which is the experiment's `split` or else a file that the user has named. It may be replaced by a
    /// run's own split.
    pub fn check(&self, data: &mut Arc<Dataset>, split: Option<Split>) {
        let progress = self.output;
        let applied = self.mix.active();
        let runs: Vec<(&String, PathBuf, Option<Vec<u64>>)> = applied
            .filter_map(|(name, entry)| {
                run_of(entry.path.as_ref()).map(|run| (name, run.clone(), trained_row_ids(&run, progress)))
            })
            .collect();
        let better_split = runs.iter().filter(|(_, run, _)| self.is_its_source(run)).find_map(|(_, run, trained)| {
            let share = |data: &Dataset| Some(data.count_among(trained.as_ref()?) as f64 / data.stats.rows as f64);
            let now = share(data).filter(|share| *share > 0.0)?;
            own_split(run, split?, self.encoder, progress).filter(|own| share(own) < Some(now)).map(|own| (run, own))
        });
        if let Some((run, own)) = better_split {
            self.output.note(format_args!(
                "the split has changed since {} was trained, so its own is used",
                display_path(run)
            ));
            *data = own.into();
        }
        for (name, run, trained) in &runs {
            let name = quote(name);
            match trained.as_ref().map(|trained| data.count_among(trained)) {
                Some(count @ 1..) => self.output.note(format_args!(
                    "warning: {name} was trained on {count} of the {}, so it will score worse on new data than here",
                    data.describe()
                )),
                None if self.is_its_source(run) => self.output.note(format_args!(
                    "warning: the data has changed since {name} was trained, so it may have been trained on these rows"
                )),
                _ => {}
            }
        }
    }

    /// Whether a run took its rows from where the experiment takes them.
    fn is_its_source(&self, run: &Path) -> bool {
        let data_dir = &self.experiment.train.data_dir;
        let has_same_dir = |stored: Experiment| stored.train.data_dir == *data_dir;
        let is_prepared_here = || {
            self.experiment.data.seed_path.is_some()
                && Record::stored(run).is_ok_and(|record| record.is_of(run, self.experiment.file()))
        };
        [runs::portable_experiment, runs::experiment].iter().any(|load| load(run).is_ok_and(has_same_dir))
            || is_prepared_here()
    }
}
