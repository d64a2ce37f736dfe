//! Says on which sets a mix is judged besides the experiment's own.
//!
//! An adapter that another experiment has trained brings that one's validation rows along. Tuned on one task's rows
//! alone, the other task's adapter would only be turned down.

use std::path::Path;

use crate::{
    config::{EvalSet, Experiment, Mix, MixEntry, TrainConfig, root_of},
    data::{Dataset, SetSource, Split},
    error::Result,
    report::Silent,
    runs::{self, Record, run_of, trained_row_ids},
    text::quote,
};

/// The mix's own `sets` by name, other than those whose names the config's `eval_sets` has.
pub fn added_sets<'a>(
    experiment: &'a Experiment,
    mix: &'a Mix,
) -> impl Iterator<Item = (&'a String, Result<SetSource>)> {
    let added = mix.sets.iter().filter(|(name, _)| !experiment.train.eval_sets.contains_key(*name));
    added.map(|(name, set)| (name, SetSource::new(name, set, experiment)))
}

/// The held-out rows of each other experiment that has trained one of the mix's adapters, unless a set has them
/// already.
pub fn sets_of_other_experiments(experiment: &Experiment, mix: &Mix) -> Vec<SetSource> {
    let given: Vec<_> = experiment.train.eval_sets.iter().chain(&mix.sets).collect();
    let task_of =
        |config: &TrainConfig| (config.data_dir.clone(), config.columns.clone(), config.system_prompt.clone());
    let (mut sets, mut tasks, mut train_files) =
        (Vec::<SetSource>::new(), vec![task_of(&experiment.train)], Vec::new());
    for run in mix.adapters.values().filter_map(|entry| run_of(entry.path.as_ref())) {
        let (Ok(record), Ok(other)) = (Record::stored(&run), runs::portable_experiment(&run)) else { continue };
        let is_its_config = |path: &Path| record.experiment.iter().any(|file| path == file || path == root_of(file));
        let is_known = record.is_of(&run, experiment.file())
            || tasks.contains(&task_of(&other.train))
            || train_files.contains(&record.experiment)
            || given.iter().any(|(_, set)| is_its_config(&set.settings().path));
        if !is_known {
            let is_taken =
                |name: &str| given.iter().any(|(own, _)| *own == name) || sets.iter().any(|set| set.name == name);
            let name = EvalSet::name_for(record.name.as_ref(), is_taken);
            sets.push(SetSource::of_splits(&name, &other, &[Split::Val, Split::Test]));
            tasks.push(task_of(&other.train));
            train_files.push(record.experiment);
        }
    }
    sets
}

/// A warning for each applied adapter that was trained on some of these rows.
pub fn trained_row_warnings(mix: &Mix, data: &Dataset) -> Vec<String> {
    let applied = mix.active();
    let warnings = applied.filter_map(|(name, entry)| {
        let count = count_trained_rows(entry, data);
        (count > 0).then(|| {
            format!(
                "{} was trained on {count} of these rows, so it will score worse on new data than here",
                quote(name)
            )
        })
    });
    warnings.collect()
}

/// How many rows of `data` an adapter is known to have been trained on.
pub fn count_trained_rows(adapter: &MixEntry, data: &Dataset) -> usize {
    let trained = run_of(adapter.path.as_ref()).and_then(|run| trained_row_ids(&run, &Silent));
    trained.map_or(0, |trained| data.count_among(&trained))
}
