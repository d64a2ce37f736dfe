//! Reads sets when they are first needed, and keeps them for as long as their files and settings stay the same.

use std::sync::Arc;

use super::{CheckedSet, NamedSet, SetList, SetRole};
use crate::{
    cache::Cache,
    data::{self, Corpus, LoadedSet, SetSource, Split, Splits, Stats},
    error::{ErrorKind, Result, input_error},
    eval::{Criterion, Judge, MeasuredSet, measurement::SampledRows},
    random::Key,
    report::Reporter,
    runs::{self, run_of},
};

/// The sets that have been read.
#[derive(Default)]
pub struct SetLoader {
    /// By a set's version: its rows, `None` if it does not exist, or why it cannot be read.
    read: Cache<Result<Option<LoadedSet>>>,
    /// By a set's version and the adapters that it was checked against.
    checked: Cache<CheckedSet>,
}

/// A hash of all on which a set's tokens depend.
fn version_of(source: &SetSource, list: &SetList) -> Key {
    source.version().named(&source.name).with(Arc::as_ptr(&list.tokenizer) as u64)
}

/// The versions of the list's sets, and of the test splits that go with them.
fn versions_in(list: &SetList) -> Vec<Key> {
    let mut versions = Vec::new();
    for source in list.sets.iter().filter_map(|set| set.source.as_ref().ok()) {
        versions.push(version_of(source, list));
        if let Some(test) = source.test_split() {
            versions.push(version_of(&test, list));
        }
    }
    versions
}

impl SetLoader {
    /// Takes the rows that planning a run has tokenised, if their files have not changed since.
    pub fn take_from(&mut self, corpus: &Corpus, list: &SetList) {
        if !corpus.is_current(&list.experiment) {
            return;
        }

        for set in &list.sets {
            let Ok(source) = &set.source else { continue };
            // A row can give other tokens in a literal `Reading` than in a careful one.
            if source.reading != corpus.encoder.reading {
                continue;
            }
            let of_corpus = corpus.sets().find(|loaded| loaded.name == set.name).cloned();
            let rows = match set.role {
                // A corpus has neither the test split nor a brought set, which is another experiment's held-out rows.
                SetRole::Split(Split::Test) | SetRole::Brought => continue,
                SetRole::Split(split) => corpus.split(split),
                SetRole::Source(_) => of_corpus,
                // Another experiment's files are not among those that the corpus knows to be current.
                // A named set that has a test split is such an experiment, and not a file.
                SetRole::Named if of_corpus.is_none() || source.test_split().is_some() => continue,
                SetRole::Named => of_corpus,
            };
            self.read.insert(version_of(source, list), Ok(rows));
        }
    }

    /// Frees the rows of all but the list's sets.
    pub fn keep_only(&mut self, list: &SetList) {
        let versions = versions_in(list);
        self.read.retain(|version, _| versions.contains(version));

        let mut checked_keys = Vec::new();
        for version in versions {
            checked_keys.push(list.key_with_adapters(version));
        }
        self.checked.retain(|key, _| checked_keys.contains(key));
    }

    /// The set's rows, from the cache or else from its files. An error is cached too, unless the reading was cancelled.
    fn read_or_recall(
        &mut self,
        source: &SetSource,
        version: Key,
        list: &SetList,
        reporter: &dyn Reporter,
    ) -> Result<Option<LoadedSet>> {
        if let Some(known) = self.read.get(version) {
            return known.clone();
        }

        let rows = source.load_if_present(&list.tokenizer, data::now(), reporter);
        let was_cancelled = rows.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled);
        if !was_cancelled {
            self.read.insert(version, rows.clone());
        }
        rows
    }

    /// The set's rows, or `None` if it does not exist.
    pub fn load_if_present(
        &mut self,
        set: &NamedSet,
        list: &SetList,
        reporter: &dyn Reporter,
    ) -> Result<Option<CheckedSet>> {
        let source = set.source.as_ref().map_err(Clone::clone)?;
        let version = version_of(source, list);
        let key = list.key_with_adapters(version);
        if let Some(checked) = self.checked.get(key) {
            return Ok(Some(checked.clone()));
        }

        let Some(rows) = self.read_or_recall(source, version, list, reporter)? else {
            return Ok(None);
        };
        let checked = CheckedSet::new(rows, set.role, version, list, reporter)?;
        self.checked.insert(key, checked.clone());
        Ok(Some(checked))
    }

    pub fn load(&mut self, set: &NamedSet, list: &SetList, reporter: &dyn Reporter) -> Result<CheckedSet> {
        self.load_if_present(set, list, reporter)?
            .ok_or_else(|| input_error!("there are no {} rows to score", set.name))
    }

    /// Leaves out of the list the splits that the experiment does not have.
    pub fn remove_absent(&mut self, list: &mut SetList, reporter: &dyn Reporter) {
        let mut present = Vec::new();
        for set in &list.sets {
            let exists = match set.role {
                SetRole::Split(Split::Test) => data::has_test_split(&list.experiment),
                // A set that cannot be read stays, so that its error is shown.
                SetRole::Split(Split::Val) | SetRole::Source(_) => {
                    !matches!(self.load_if_present(set, list, reporter), Ok(None))
                }
                SetRole::Split(Split::Train) | SetRole::Named | SetRole::Brought => true,
            };
            if exists {
                present.push(set.clone());
            }
        }
        list.sets = present;
    }

    /// The judge of the replies on a set.
    pub fn judge(&self, rows: &LoadedSet, list: &SetList, reporter: &dyn Reporter) -> Judge {
        Judge::new(rows, |references| self.training_labels(references, list, reporter))
    }

    /// The sequences that have these indices in a set, for measuring mixes on them.
    pub fn sample(
        &self,
        rows: &LoadedSet,
        sequences: Vec<usize>,
        criterion: Criterion,
        list: &SetList,
        reporter: &dyn Reporter,
    ) -> MeasuredSet {
        let judge = Judge::of_sample(rows, &sequences, |references| self.training_labels(references, list, reporter));
        let has_reward_objective = criterion.has_rewards();
        let criterion = list.with_eval_rewards(criterion, &rows.data, reporter);
        let batch_size = list.experiment.train.eval_batch_size.get();
        MeasuredSet::Rows(
            SampledRows { set: rows.clone(), sequences, criterion, has_reward_objective, judge, batch_size }.into(),
        )
    }

    /// A small set may lack some labels, or not look like labels at all. So the labels are those of the first adapter's
    /// run whose labels include every reference, or else the experiment's.
    fn training_labels(&self, references: &[&str], list: &SetList, reporter: &dyn Reporter) -> Vec<String> {
        for (_, entry) in list.mix.applied() {
            let stats = run_of(entry.path.as_ref()).and_then(|run| runs::training_stats(&run));
            let labels = stats.as_ref().map(reply_labels).unwrap_or_default();
            let is_label = |reference: &str| labels.iter().any(|label| label.trim() == reference.trim());
            if references.iter().all(|reference| is_label(reference)) {
                return labels;
            }
        }
        // Rows that are given by a flag are scored even if the experiment's own cannot be read.
        self.experiment_labels(list, reporter).unwrap_or_default()
    }

    fn experiment_labels(&self, list: &SetList, reporter: &dyn Reporter) -> Option<Vec<String>> {
        let source = list.split(Split::Train)?.source.as_ref().ok()?;
        if let Some(Ok(Some(train))) = self.read.get(version_of(source, list)) {
            return Some(reply_labels(&train.data.stats));
        }
        Splits::find(&list.experiment, reporter).ok()?.train_labels().ok()
    }
}

/// The labels that a dataset's replies are, if they are labels.
pub fn reply_labels(stats: &Stats) -> Vec<String> {
    let are_replies = stats.unread_label_column.is_none();
    if are_replies { stats.labels.keys().cloned().collect() } else { Vec::new() }
}
