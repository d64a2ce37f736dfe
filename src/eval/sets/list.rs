//! Lists the sets of an experiment and a mix, and finds the one that a user names. It reads no row.
//!
//! An adapter that another experiment has trained brings that one's validation rows along. Tuned on one task's rows
//! alone, the other task's adapter would only be turned down.
//!
//! An adapter of a mix is *applied* unless it is muted or another is solo.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    config::{DataDir, EvalSet, Experiment, Mix, ObjectiveName, TrainConfig, root_of},
    data::{Reading, SetSource, Split, data_extension},
    error::{Result, input_error},
    files::absolute,
    model::Tokenizer,
    random::Key,
    runs::{self, Record, run_of},
    text::quote,
};

/// Why a set is among those of a mix.
#[derive(Clone, Copy, PartialEq)]
pub enum SetRole {
    /// It is a split of the experiment.
    Split(Split),
    /// It is the validation rows of the source with this index in `data_dir`, of which there are several.
    Source(usize),
    /// The config's `eval_sets`, the mix's `sets` or a flag names it.
    Named,
    /// It is the held-out rows of another experiment, which has trained one of the mix's adapters.
    Brought,
}

/// A set that may not have been read yet. A split may turn out not to exist.
#[derive(Clone)]
pub struct NamedSet {
    pub name: String,
    pub role: SetRole,
    /// Where its rows are, or why that is not known.
    pub source: Result<SetSource>,
}

/// The sets of an experiment and a mix, with all that is needed to read them.
#[derive(Clone)]
pub struct SetList {
    pub(super) experiment: Experiment,
    pub(super) tokenizer: Arc<Tokenizer>,
    pub mix: Mix,
    /// The held-out splits come first, and the training rows last.
    pub sets: Vec<NamedSet>,
}

fn split_set(experiment: &Experiment, split: Split) -> NamedSet {
    let source = SetSource::of_splits(split.name(), experiment, &[split]);
    NamedSet { name: split.name().into(), role: SetRole::Split(split), source: Ok(source) }
}

impl SetList {
    pub fn new(experiment: &Experiment, tokenizer: &Arc<Tokenizer>, mix: &Mix) -> Self {
        let experiment = &able_to_read_pairs_of(mix, experiment);
        let config = &experiment.train;
        let mut sets = Vec::new();

        // A slider on the general prompts is seen in their replies, and a student needs its divergence from the teacher.
        if config.data_dir.is_none() && config.objective == ObjectiveName::Distill {
            sets.push(split_set(experiment, Split::Val));
        }
        if let Some(data_dir) = &config.data_dir {
            sets.push(split_set(experiment, Split::Val));
            sets.push(split_set(experiment, Split::Test));
            for (index, name) in data_dir.source_set_names().into_iter().enumerate() {
                let source = Ok(SetSource::of_source(&name, experiment, index));
                sets.push(NamedSet { name, role: SetRole::Source(index), source });
            }
        }

        for (name, set) in &config.eval_sets {
            let source = SetSource::new(name, set, experiment);
            let source = source.map_err(|error| error.at_key(format_args!("eval_sets.{name}")));
            sets.push(NamedSet { name: name.clone(), role: SetRole::Named, source });
        }
        for (name, set) in &mix.sets {
            if !config.eval_sets.contains_key(name) {
                let source = SetSource::new(name, set, experiment);
                sets.push(NamedSet { name: name.clone(), role: SetRole::Named, source });
            }
        }
        add_brought_sets(&mut sets, experiment, mix);

        if config.data_dir.is_some() {
            sets.push(split_set(experiment, Split::Train));
        }

        // A reading says whether the usual mistakes in data are mended. A brought set has that of its own run already.
        let reading = reading_of_runs(mix);
        for set in sets.iter_mut().filter(|set| set.role != SetRole::Brought) {
            if let Ok(source) = &mut set.source {
                source.reading = reading;
            }
        }
        Self { experiment: experiment.clone(), tokenizer: tokenizer.clone(), mix: mix.clone(), sets }
    }

    pub fn experiment(&self) -> &Experiment {
        &self.experiment
    }

    /// A key for what depends on a set of this version, and on which adapters are applied.
    pub fn key_with_adapters(&self, version: Key) -> Key {
        let mut key = version;
        for (_, entry) in self.mix.applied() {
            key = key.named(&entry.path);
        }
        key
    }

    pub fn split(&self, split: Split) -> Option<&NamedSet> {
        self.sets.iter().find(|set| set.role == SetRole::Split(split))
    }

    pub fn named(&self, name: &str) -> Option<&NamedSet> {
        self.sets.iter().find(|set| set.name == name)
    }

    /// The sets whose losses say how good a mix is, and which tuning lowers. Where there are several sources, each one's
    /// validation rows stand in for the whole split.
    pub fn for_judging_mixes(&self) -> Vec<NamedSet> {
        let has_sources = self.sets.iter().any(|set| matches!(set.role, SetRole::Source(_)));
        let mut sets = self.sets.clone();
        sets.retain(|set| match set.role {
            SetRole::Split(split) => split == Split::Val && !has_sources,
            SetRole::Source(_) | SetRole::Named | SetRole::Brought => true,
        });
        sets
    }

    /// The test split that goes with a set, if it can have one.
    pub fn test_split_of(&self, set: &NamedSet) -> Option<NamedSet> {
        match set.role {
            SetRole::Split(Split::Val) => self.split(Split::Test).cloned(),
            SetRole::Split(_) | SetRole::Source(_) => None,
            SetRole::Named | SetRole::Brought => {
                let source = set.source.as_ref().ok()?.test_split()?;
                Some(NamedSet { name: set.name.clone(), role: set.role, source: Ok(source) })
            }
        }
    }

    /// The set that a user means by a split's name, a data file, a set's name, or the path of an experiment or a folder.
    pub fn find(&self, given: &Path) -> Result<NamedSet> {
        let word = given.to_string_lossy();
        if let Some(split) = Split::ALL.into_iter().find(|split| split.name() == word) {
            return self.split(split).cloned().ok_or_else(|| input_error!("there are no {word} rows to score"));
        }

        let path = absolute(given);
        // The set joins no list, so any name is free.
        let name = EvalSet::name_for(&path, |_| false);
        if data_extension(&path).is_some() && !path.is_dir() {
            return Ok(self.named_by_user(SetSource::of_file(&name, &self.experiment, path)));
        }
        if let Some(set) = self.named(&word) {
            return Ok(set.clone());
        }

        if !path.exists() {
            let names = self.sets.iter().map(|set| &set.name);
            let error = input_error!("{} is not a file, a split or an evaluation set", quote(&word));
            return Err(error.with_candidates(&word, names));
        }
        let source = SetSource::new(&name, &EvalSet::Path(path), &self.experiment)?;
        Ok(self.named_by_user(source))
    }

    fn named_by_user(&self, mut source: SetSource) -> NamedSet {
        source.reading = reading_of_runs(&self.mix);
        NamedSet { name: source.name.clone(), role: SetRole::Named, source: Ok(source) }
    }
}

/// How the runs that have trained the mix's adapters read their rows. Unless they all agree, it is the usual way.
fn reading_of_runs(mix: &Mix) -> Reading {
    let mut readings = Vec::new();
    for (_, entry) in mix.applied() {
        if let Some(run) = run_of(entry.path.as_ref())
            && let Ok(record) = Record::stored(&run)
        {
            readings.push(runs::reading_of(&record));
        }
    }

    readings.dedup();
    if let [shared] = readings[..] { shared } else { Reading::Careful }
}

/// The experiment, with the objective of a run of its own that has trained one of the mix's adapters on pairs. Only such an
/// objective reads pairs, and the run may have had it from a `--set`, or there may be no train file.
fn able_to_read_pairs_of(mix: &Mix, experiment: &Experiment) -> Experiment {
    let mut adjusted = experiment.clone();
    let is_set_by_flag = experiment.overrides().iter().any(|flag| flag.key == "objective");
    if is_set_by_flag || experiment.train.objective != ObjectiveName::Sft {
        return adjusted;
    }

    for (_, entry) in mix.applied() {
        let Some(run) = run_of(entry.path.as_ref()) else { continue };
        let Ok(record) = Record::stored(&run) else { continue };
        let objective: ObjectiveName = serde_json::from_value(record.setting("objective")).unwrap_or_default();
        if objective.takes_pairs() && is_run_of(experiment, &run, &record) {
            adjusted.train.objective = objective;
            break;
        }
    }
    adjusted
}

/// Whether `run` was trained for this experiment. One that has no train file stands for that of any run.
pub(super) fn is_run_of(experiment: &Experiment, run: &Path, record: &Record) -> bool {
    match experiment.train_file() {
        Some(file) => file.starts_with(run) || record.is_of(run, Some(file)),
        None => true,
    }
}

/// Adds the held-out rows of each other experiment that has trained one of the mix's adapters, unless a set has them.
fn add_brought_sets(sets: &mut Vec<NamedSet>, experiment: &Experiment, mix: &Mix) {
    let named_sets = experiment.train.eval_sets.values().chain(mix.sets.values());
    let named_paths: Vec<_> = named_sets.map(|set| set.settings().path).collect();
    let mut known_tasks = vec![experiment.train.clone()];
    let mut known_train_files = Vec::new();
    let fused_here = fused_runs(&experiment.train);
    let runs_of_mix: Vec<_> = mix.adapters.values().filter_map(|entry| run_of(entry.path.as_ref())).collect();

    for entry in mix.adapters.values() {
        let Some(run) = run_of(entry.path.as_ref()) else { continue };
        let Ok(record) = Record::stored(&run) else { continue };
        let train_file = &record.experiment;
        let is_of_this_experiment = record.is_of(&run, experiment.train_file());
        if is_of_this_experiment || known_train_files.contains(train_file) {
            continue;
        }
        // A named set may be that experiment already, by its train file or by its folder.
        if let Some(file) = train_file
            && named_paths.iter().any(|path| path == file || path == root_of(file))
        {
            continue;
        }
        let Ok(other) = runs::portable_experiment(&run) else { continue };
        // One that has no data was trained on general prompts.
        if other.train.data_dir.is_none() || known_tasks.iter().any(|known| is_same_task(known, &other.train)) {
            continue;
        }

        // A fusion's rows are copies of those of its teachers, so only one of the two is listed.
        let fused = fused_runs(&other.train);
        let has_all_parts = !fused.is_empty() && fused.iter().all(|part| runs_of_mix.contains(part));
        if has_all_parts || fused_here.contains(&run) {
            continue;
        }

        let name = EvalSet::name_for(record.name.as_ref(), |name| sets.iter().any(|set| set.name == name));
        let mut source = SetSource::of_splits(&name, &other, &[Split::Val, Split::Test]);
        source.reading = runs::reading_of(&record);
        sets.push(NamedSet { name, role: SetRole::Brought, source: Ok(source) });
        known_tasks.push(other.train);
        known_train_files.push(record.experiment);
    }
}

/// The runs whose adapters each teach one of the config's sources.
fn fused_runs(config: &TrainConfig) -> Vec<PathBuf> {
    let mut runs = Vec::new();
    for source in config.data_dir.iter().flat_map(DataDir::sources) {
        for entry in source.teacher.iter().flat_map(|teacher| teacher.adapters.values()) {
            runs.extend(run_of(entry.path.as_ref()));
        }
    }
    runs
}

fn is_same_task(a: &TrainConfig, b: &TrainConfig) -> bool {
    a.data_dir == b.data_dir && a.columns == b.columns && a.system_prompt == b.system_prompt
}
