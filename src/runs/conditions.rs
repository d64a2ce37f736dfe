//! Decides whether the figures of two runs can be compared. The keys that bear on that are marked in the table of keys.

use std::fmt;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;

use super::{migrate::has_older_split, record::Record};
use crate::{
    config::{Aspect, DEFAULT_SETTINGS, Metric, ObjectiveName, Reward, RewardKind, keys_swaying},
    data::{Datasets, RowDigests},
};

/// A figure by which runs may be ranked.
#[derive(Clone, Debug, PartialEq)]
pub enum Criterion {
    Evaluation(Metric),
    TrainingLoss,
}

impl fmt::Display for Criterion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Evaluation(metric) => write!(f, "eval_{metric}"),
            Self::TrainingLoss => f.write_str("train loss"),
        }
    }
}

/// Why two runs cannot be compared. As text, it is a clause about both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unlike {
    In(Aspect),
    /// GRPO's loss stays near 0 however well it goes, and the reward of one batch is mostly chance.
    GrpoWithoutValidation,
}

impl fmt::Display for Unlike {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::In(Aspect::Metric) => "they are judged by different metrics",
            Self::In(Aspect::Objective) => "they have different objectives",
            Self::In(Aspect::LossScale) => "their losses have different scales",
            Self::In(Aspect::Rows) => "they are scored on different rows",
            Self::In(Aspect::Tokens) => "their losses are of different tokens",
            Self::In(Aspect::Prompts) => "their losses count different tokens of the prompts",
            Self::In(Aspect::Reference) => "each is measured against another reference model",
            Self::In(Aspect::Teacher) => "each is measured against another teacher",
            Self::In(Aspect::Reward | Aspect::LengthReward) => "they have different rewards",
            Self::In(Aspect::TrainingLoss) => {
                "they have no validation rows, and their last training losses are of other batches or settings"
            }
            Self::GrpoWithoutValidation => "they have no validation rows, and GRPO's loss says nothing of a run",
        })
    }
}

/// What a run's figures are measured under. The run may not have begun.
pub struct Conditions<'a> {
    settings: &'a IndexMap<String, Value>,
    /// The digests of the files that the settings name, by key.
    inputs: &'a IndexMap<String, String>,
    /// Some stored runs have none. Their settings and the hash of their data files then stand for them.
    digests: Option<&'a Datasets<RowDigests>>,
    /// It is `None` for a run that is only planned.
    record: Option<&'a Record>,
}

/// The value of a dotted key. A run from before the key existed has its default.
pub(super) fn value_or_default<'a>(settings: &'a IndexMap<String, Value>, key: &str) -> &'a Value {
    settings.get(key).or_else(|| DEFAULT_SETTINGS.get(key)).unwrap_or(&Value::Null)
}

impl<'a> Conditions<'a> {
    /// The conditions of a run that would have these settings, digests of inputs, and digests of rows.
    pub fn planned(
        settings: &'a IndexMap<String, Value>,
        inputs: &'a IndexMap<String, String>,
        digests: &'a Datasets<RowDigests>,
    ) -> Self {
        Self { settings, inputs, digests: Some(digests), record: None }
    }

    pub fn of(record: &'a Record) -> Self {
        let Record { settings, inputs, row_digests, .. } = record;
        Self { settings, inputs, digests: row_digests.as_ref(), record: Some(record) }
    }

    fn setting(&self, key: &str) -> &Value {
        value_or_default(self.settings, key)
    }

    pub(super) fn objective(&self) -> ObjectiveName {
        ObjectiveName::deserialize(self.setting("objective")).unwrap_or_default()
    }

    pub(super) fn beta(&self) -> f64 {
        self.setting("beta").as_f64().unwrap_or(self.objective().default_beta())
    }

    fn metric(&self) -> Metric {
        Metric::deserialize(self.setting("metric_for_best_model")).unwrap_or_default()
    }

    /// Whether a higher value of the metric is better for this run.
    pub(super) fn maximises(&self, metric: &Metric) -> bool {
        match self.setting("greater_is_better").as_bool() {
            Some(is_greater_better) if *metric == self.metric() => is_greater_better,
            _ => metric.rises(),
        }
    }

    /// What the run judges itself by: its `metric_for_best_model`, if it has rows for that.
    pub fn own_criterion(&self) -> Criterion {
        let criterion = Criterion::Evaluation(self.metric());
        let is_evaluated = match self.digests {
            Some(_) => self.digests_for(&criterion).is_some(),
            // Without digests, only a stored result shows that the run has such rows.
            None => self.record.is_some_and(|record| record.best.is_some() || record.baseline.is_some()),
        };
        if is_evaluated { criterion } else { Criterion::TrainingLoss }
    }

    /// The digests of the rows on which this figure is measured.
    fn digests_for(&self, criterion: &Criterion) -> Option<&RowDigests> {
        let digests = self.digests?;
        match criterion {
            Criterion::TrainingLoss => Some(&digests.train),
            Criterion::Evaluation(Metric::SetLoss(set)) => digests.eval_sets.get(set).or(digests.source_sets.get(set)),
            Criterion::Evaluation(_) => digests.val.as_ref(),
        }
    }

    /// Why the two runs cannot be compared by what each judges itself by, if they cannot.
    pub fn unlike(&self, other: &Self) -> Option<Unlike> {
        let criterion = self.own_criterion();
        let metric = self.metric();
        if other.own_criterion() != criterion {
            return Some(Unlike::In(Aspect::Metric));
        }
        if criterion != Criterion::TrainingLoss && self.maximises(&metric) != other.maximises(&metric) {
            return Some(Unlike::In(Aspect::Metric));
        }
        self.unlike_in(other, &criterion)
    }

    /// Why the two runs' values of this figure cannot be compared, if they cannot.
    pub fn unlike_in(&self, other: &Self, criterion: &Criterion) -> Option<Unlike> {
        let has_grpo = [self, other].iter().any(|run| run.objective() == ObjectiveName::Grpo);
        if has_grpo && *criterion == Criterion::TrainingLoss {
            return Some(Unlike::GrpoWithoutValidation);
        }

        let mut aspects = self.aspects_of(criterion);
        aspects.extend(other.aspects_of(criterion));
        aspects.into_iter().find(|&aspect| self.differs_in(other, aspect, criterion)).map(Unlike::In)
    }

    /// All that this run's value of a figure depends on, besides how good its adapter is.
    fn aspects_of(&self, criterion: &Criterion) -> Vec<Aspect> {
        use Aspect::{LengthReward, LossScale, Objective, Prompts, Reference, Rows, Teacher, Tokens};

        let objective = self.objective();
        // These are the aspects of the objective's loss.
        let loss = match objective {
            ObjectiveName::Dpo => vec![Objective, Rows, Tokens, Reference, LossScale],
            ObjectiveName::Orpo => vec![Objective, Rows, Tokens, Prompts, LossScale],
            ObjectiveName::Simpo => vec![Objective, Rows, Tokens, LossScale],
            ObjectiveName::Distill | ObjectiveName::Slider => vec![Objective, Rows, Tokens, Teacher, LossScale],
            _ => [vec![Objective], self.aspects_of_cross_entropy()].concat(),
        };
        // These decide which reply of a pair is preferred. ORPO and SimPO prefer the same, whatever their `beta`.
        let preference = match objective {
            ObjectiveName::Dpo => vec![Objective, Rows, Tokens, Reference],
            _ => vec![Rows, Tokens],
        };

        match criterion {
            Criterion::TrainingLoss => [vec![Aspect::TrainingLoss], loss].concat(),
            Criterion::Evaluation(Metric::Loss) => loss,
            // A source's own validation rows are judged by its teacher.
            Criterion::Evaluation(Metric::SetLoss(set))
                if objective.has_teacher() && self.setting("eval_sets")[set].is_null() =>
            {
                loss
            }
            Criterion::Evaluation(Metric::SetLoss(_)) => self.aspects_of_cross_entropy(),
            Criterion::Evaluation(Metric::RewardAccuracy) => preference,
            Criterion::Evaluation(Metric::RewardMargin) => [preference, vec![LossScale]].concat(),
            // The scale of the `length` reward depends on `max_completion_length`, which is the aspect `LengthReward`.
            Criterion::Evaluation(Metric::Reward) if self.rewards_length() => vec![Rows, Aspect::Reward, LengthReward],
            Criterion::Evaluation(Metric::Reward) => vec![Rows, Aspect::Reward],
            Criterion::Evaluation(
                Metric::ExactMatch | Metric::Chrf | Metric::Wer | Metric::CallAccuracy | Metric::ToolAccuracy,
            ) => vec![Rows],
        }
    }

    fn aspects_of_cross_entropy(&self) -> Vec<Aspect> {
        let mut aspects = vec![Aspect::Rows, Aspect::Tokens];
        if *self.setting("train_on_inputs") == true {
            aspects.push(Aspect::Prompts);
        }
        aspects
    }

    fn rewards_length(&self) -> bool {
        let rewards = Vec::<Reward>::deserialize(self.setting("rewards")).unwrap_or_default();
        rewards.iter().any(|Reward(settings)| settings.kind == RewardKind::Length)
    }

    /// Whether the runs differ in an aspect. The keys decide, except about rows and tokens if both have digests.
    fn differs_in(&self, other: &Self, aspect: Aspect, criterion: &Criterion) -> bool {
        let digests = self.digests_for(criterion).zip(other.digests_for(criterion));
        let mut keys = keys_swaying(aspect);
        match (aspect, digests) {
            (Aspect::Rows, Some((ours, theirs))) => ours.rows != theirs.rows,
            (Aspect::Tokens, Some((ours, theirs))) => ours.replies != theirs.replies,
            (Aspect::Rows, None) => self.has_other_files_than(other) || keys.any(|key| self.differs_at(other, key)),
            // A key that is unset is fitted to the data, which mostly gives the tokens that a value gives.
            (Aspect::Tokens, None) => keys.any(|key| self.differs_at(other, key) && self.is_set_in_both(other, key)),
            (Aspect::Reference, _) if self.has_base_as_reference() && other.has_base_as_reference() => {
                self.differs_at(other, "base_model")
            }
            // A teacher that names no model is on the student's base.
            (Aspect::Teacher, _)
                if self.setting("teacher")["model"].is_null() && self.differs_at(other, "base_model") =>
            {
                true
            }
            _ => keys.any(|key| self.differs_at(other, key)),
        }
    }

    fn has_base_as_reference(&self) -> bool {
        self.setting("init_adapter").is_null() || *self.setting("reference_model") == "base"
    }

    /// Whether two stored runs have other data files, or have split them by other rules.
    fn has_other_files_than(&self, other: &Self) -> bool {
        let Some((ours, theirs)) = self.record.zip(other.record) else { return false };
        ours.data_hash != theirs.data_hash || has_older_split(ours) != has_older_split(theirs)
    }

    fn is_set_in_both(&self, other: &Self, key: &str) -> bool {
        !self.setting(key).is_null() && !other.setting(key).is_null()
    }

    /// Whether a key has another value, or names files that have other contents.
    fn differs_at(&self, other: &Self, key: &str) -> bool {
        // An unset `beta` stands for the objective's default.
        if key == "beta" {
            return self.beta() != other.beta();
        }
        let has_other_files =
            self.inputs.get(key).zip(other.inputs.get(key)).is_some_and(|(ours, theirs)| ours != theirs);
        has_other_files || self.setting(key) != other.setting(key)
    }
}
