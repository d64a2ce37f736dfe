//! Looks at a grid before anything is trained: whether each of its keys has an effect, and whether its runs can be ranked.
//!
//! Where the keys alone do not tell, the rows are tokenised as a run would, once for each way of reading them.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use indexmap::IndexMap;
use jiff::civil::DateTime;
use serde_json::{Value, json};

use crate::{
    config::{
        Aspect, Experiment, Metric, Needs, ObjectiveName, Setting, acts_only_through_tokens, effective_settings,
        flatten, keys, may_sway_figures, unmet_need,
    },
    data::{self, Corpus, Datasets, RowDigests},
    error::{Result, input_error},
    files::sha256,
    model::Model,
    report::{Reporter, Silent},
    runs::{Conditions, Criterion, NoRanking, Ranking, Unlike},
    text::{list, quote},
    train::folder::input_digests,
};

const UNRANKED_HINT: &str =
    "With `--unranked`, `loradeck sweep` and `loradeck queue add` train such a grid all the same.";

/// One combination of a grid's values.
pub struct Combination {
    /// Its settings as text, such as `lora.r=8,seed=1`.
    pub label: String,
    /// One for each axis, which is a key that the grid varies, in the order of those keys.
    pub settings: Vec<Setting>,
    pub experiment: Experiment,
}

/// What a run would find in its files.
struct Survey {
    inputs: IndexMap<String, String>,
    digests: Datasets<RowDigests>,
    token_hashes: Datasets<String>,
}

impl Survey {
    fn of(experiment: &Experiment, now: DateTime) -> Result<Self> {
        let model = Model::plan(experiment, &Silent)?;
        let corpus = Corpus::load(experiment, &model.tokenizer, now, &Silent)?;
        let token_hashes = corpus.datasets().map(|data| data.token_hash());
        Ok(Self { inputs: input_digests(experiment), digests: corpus.digests(experiment), token_hashes })
    }

    /// Everything about the rows that decides what a run learns, and which of its checkpoints is the best.
    fn deciding_rows(&self, metric: &Metric) -> Value {
        let Self { digests, token_hashes, .. } = self;
        let mut rows = vec![json!([digests.train, digests.val, token_hashes.train, token_hashes.val])];
        if let Metric::SetLoss(set) = metric {
            rows.push(json!(token_hashes.eval_sets.get(set)));
        }
        rows.into()
    }
}

/// A combination, with what has been found out about it.
struct Reviewed {
    combination: Combination,
    /// The value of every config key, by its dotted name.
    values: IndexMap<String, Value>,
    /// It is `None` if the keys tell enough, or if the files cannot be read. The run then fails with the reason.
    survey: Option<Rc<Survey>>,
}

impl Reviewed {
    /// A hash that is the same for two combinations only if they would train the same adapter.
    fn identity(&self) -> String {
        let experiment = &self.combination.experiment;
        let mut settings = effective_settings(experiment);

        let mut rows = Value::Null;
        if let Some(survey) = &self.survey {
            // The rows themselves stand for these keys, so two values that give the same tokens count as equal.
            settings.retain(|key, _| !acts_only_through_tokens(key, &experiment.train));
            rows = survey.deciding_rows(&experiment.train.metric_for_best_model);
        }
        sha256(json!([settings, rows]).to_string().as_bytes())
    }
}

/// Refuses a grid that has a key with no effect, or whose runs cannot be ranked. Returns its combinations, without those
/// that would only repeat another.
pub fn review(combinations: Vec<Combination>, reporter: &dyn Reporter) -> Result<Vec<Combination>> {
    if combinations.len() < 2 {
        return Ok(combinations);
    }

    let mut all = Vec::new();
    for combination in combinations {
        all.push(Reviewed { values: flatten(&combination.experiment), combination, survey: None });
    }
    if needs_survey(&all) {
        survey(&mut all);
    }

    let identities: Vec<_> = all.iter().map(Reviewed::identity).collect();
    for axis in 0..all[0].combination.settings.len() {
        ensure_has_effect(axis, &all, &identities)?;
    }
    ensure_rankable(&all)?;

    let mut seen = HashSet::new();
    let mut distinct = Vec::new();
    let mut repeats = Vec::new();
    for (Reviewed { combination, .. }, identity) in all.into_iter().zip(identities) {
        if seen.insert(identity) {
            distinct.push(combination);
        } else {
            repeats.push(quote(&combination.label));
        }
    }
    if !repeats.is_empty() {
        reporter.note(&format!("left out, since each would train the same as another run: {}", list(repeats)));
    }
    Ok(distinct)
}

/// Whether the rows must be read: for GRPO, or if the combinations differ in a key that can make figures unlike.
fn needs_survey(all: &[Reviewed]) -> bool {
    // Only the files tell whether there are validation rows, without which GRPO's runs have no ranking.
    if all.iter().any(|one| one.combination.experiment.train.objective == ObjectiveName::Grpo) {
        return true;
    }

    let mut swaying = all[0].values.iter().filter(|(key, _)| may_sway_figures(key));
    swaying.any(|(key, value)| all.iter().any(|other| other.values[key] != *value))
}

/// Gives each combination its survey. Those that agree in all the keys that a survey reads share one.
fn survey(all: &mut [Reviewed]) {
    let now = data::now();
    let mut keys = keys::changing_tokens();
    // These change no token, but a survey has digests of the files that they name.
    keys.extend(["init_adapter", "rewards"]);

    let mut surveys = HashMap::new();
    for one in all {
        let values: Vec<_> = keys.iter().map(|&key| &one.values[key]).collect();
        let known = surveys.entry(json!(values).to_string());
        one.survey = known.or_insert_with(|| Survey::of(&one.combination.experiment, now).ok().map(Rc::new)).clone();
    }
}

/// Refuses an axis whose further values give no run that its first value does not.
fn ensure_has_effect(axis: usize, all: &[Reviewed], identities: &[String]) -> Result<()> {
    let first = &all[0].combination;
    let setting = &first.settings[axis];

    let mut with_first_value = HashSet::new();
    let mut with_other_values = HashSet::new();
    for (one, identity) in all.iter().zip(identities) {
        if one.combination.settings[axis] == *setting {
            with_first_value.insert(identity);
        } else {
            with_other_values.insert(identity);
        }
    }
    if with_other_values.is_empty() || !with_other_values.is_subset(&with_first_value) {
        return Ok(());
    }

    let reason = match unmet_need(&setting.key, &first.experiment.train) {
        Some(needs) => needs.reason(),
        None if keys::changing_tokens().iter().any(|key| setting.covers(key)) => "each value gives the same rows",
        // The key lacks nothing, so it is its values that all mean the same.
        None => Needs::Nothing.reason(),
    };
    let error =
        input_error!("{} has no effect here, so the grid would train equal runs: {reason}", quote(&setting.key));
    Err(error.note(UNRANKED_HINT))
}

/// Refuses a grid whose runs have no common measure. A combination without a survey gives no reason to.
fn ensure_rankable(all: &[Reviewed]) -> Result<()> {
    let mut labels = Vec::new();
    let mut conditions = Vec::new();
    for Reviewed { combination, values, survey } in all {
        if let Some(survey) = survey {
            labels.push(&combination.label);
            conditions.push(Conditions::planned(values, &survey.inputs, &survey.digests));
        }
    }

    let Err(NoRanking { index, cause }) = Ranking::of(&conditions) else { return Ok(()) };
    let error = input_error!("{} and {} cannot be ranked, since {cause}", quote(labels[0]), quote(labels[index]));
    Err(error.note(advice(cause, &conditions[0].own_criterion())).note(UNRANKED_HINT))
}

/// How to give a common measure to runs whose values of `criterion` are unlike.
fn advice(cause: Unlike, criterion: &Criterion) -> &'static str {
    match cause {
        _ if *criterion == Criterion::TrainingLoss => "Give them all the same validation rows, as with `val_size`.",
        Unlike::In(Aspect::Metric) => "Give them all one `metric_for_best_model`, and rows to measure it on.",
        Unlike::In(Aspect::Rows) => {
            "Rank them on one file that none is trained on: `eval_sets: {held: FILE}` with `metric_for_best_model: held_loss`."
        }
        _ => "Rank them by their replies: set `metric_for_best_model` to `chrf` or `exact_match`.",
    }
}
