//! What `loradeck check` prints about a planned run, as text and as JSON.

use serde_json::{Value, json};

use super::{
    loss_mask::{rejected_json, row_json, show_loss_masks},
    sizes::{add_adapter_facts, add_commit_facts, describe_memory, describe_model, note_lines},
};
use crate::{
    cli::table::Facts,
    config::{Experiment, Metric, ObjectiveName, TrainConfig, spelled},
    data::{DataWarning, Dataset, Sample, Split, Splits, Stats, describe_labels, has_test_split},
    error::Result,
    eval::MIN_INTERVAL_ROWS,
    report::{Recorder, Reporter},
    session::plan_new_run,
    text::{count, display_path, plural},
    train::{
        RunPlan,
        memory::{self, Estimate},
    },
};

/// A planned run, with what the report needs besides.
pub struct CheckReport {
    pub plan: RunPlan,
    /// The test split, which training itself does not load.
    test: Option<Dataset>,
    estimate: Estimate,
    /// What planning has reported.
    concerns: Vec<String>,
}

impl CheckReport {
    /// Plans a run of the experiment. Progress goes to `reporter`, and messages go into the report.
    pub fn of(experiment: &Experiment, reporter: &dyn Reporter) -> Result<Self> {
        let concerns = Recorder::new(reporter);
        // The `None` says that no model or data has been loaded already, which the plan could reuse.
        let plan = plan_new_run(experiment, None, &concerns)?;
        plan.report_concerns(&concerns);

        let mut test = None;
        if has_test_split(experiment) {
            let splits = Splits::find(experiment, &concerns)?;
            test = splits.load(Split::Test, &plan.corpus.encoder, &concerns)?;
        }

        let estimate = memory::estimate(&plan);
        Ok(Self { plan, test, estimate, concerns: concerns.texts() })
    }

    pub fn text(&self) -> String {
        let plan = &self.plan;
        let mut facts = Facts::default();
        facts.add("model", describe_model(&plan.model, &plan.device()));
        add_commit_facts(&mut facts, &plan.experiment);
        self.add_data_facts(&mut facts);
        facts.add("stopping", self.describe_stopping());
        add_adapter_facts(&mut facts, &plan.model, &plan.adapter);
        self.add_training_facts(&mut facts);
        facts.add("memory", describe_memory(&self.estimate));

        let mut text = facts.into_table();
        text += &show_loss_masks(&plan.corpus.train);
        text.push('\n');
        text += &note_lines(&self.warnings());
        text
    }

    pub fn json(&self) -> Value {
        let plan = &self.plan;
        let val = plan.corpus.val.as_ref();
        let eval_sets: Value = plan.corpus.sets().map(|set| (&set.name, json!(set.data.stats))).collect();
        let schedule = plan.schedule();

        json!({
            "commits": plan.experiment.commits,
            "train": self.train_stats(),
            "val": val.map(|val| &val.stats),
            "test": self.test.as_ref().map(|test| &test.stats),
            "eval_sets": eval_sets,
            "sources": {"train": plan.corpus.train.sources, "val": val.map(|val| &val.sources)},
            "objective": plan.experiment.train.objective,
            "rejected_sample": self.sample().and_then(rejected_json),
            "overlap": self.val_overlap(),
            "learns_to_stop": self.learns_to_stop(),
            "row": self.sample().map(row_json),
            "targets": plan.adapter.parts.len(),
            "trained_parameters": plan.trained_values(),
            "parameters": plan.model.graph().tree().parameters,
            "steps": schedule.total,
            "warmup_steps": schedule.warmup,
            "device": plan.device(),
            "memory": self.estimate,
            "warnings": self.warnings(),
        })
    }

    fn train_stats(&self) -> &Stats {
        &self.plan.corpus.train.stats
    }

    /// The first sampled train row that was not dropped, to show as an example.
    fn sample(&self) -> Option<&Sample> {
        self.plan.corpus.train.samples.iter().find(|sample| sample.sequence.is_some())
    }

    /// How many val rows are also in the train split, or `None` if there is no val split.
    fn val_overlap(&self) -> Option<usize> {
        let corpus = &self.plan.corpus;
        // If all of them are, the corpus has dropped its val split, and only this warning has their number.
        for warning in &corpus.warnings {
            if let DataWarning::NoValidationLeft(rows) = warning {
                return Some(*rows);
            }
        }
        Some(corpus.val.as_ref()?.stats.also_in_train)
    }

    /// Whether at least one train sequence ends with a stop token.
    fn learns_to_stop(&self) -> bool {
        self.train_stats().unstopped < self.train_stats().sequences
    }

    fn add_data_facts(&self, facts: &mut Facts) {
        let corpus = &self.plan.corpus;
        self.add_split_facts(facts, Split::Train, &corpus.train);
        if let Some(val) = &corpus.val {
            self.add_split_facts(facts, Split::Val, val);
        }
        if let Some(test) = &self.test {
            self.add_split_facts(facts, Split::Test, test);
        }
        for set in &corpus.eval_sets {
            facts.add("eval set", format!("{}: {}", set.name, describe_dataset(&set.data)));
        }

        if let Some(shared_rows) = self.val_overlap() {
            facts.add("overlap", format!("{} also in train", plural(shared_rows, "val row")));
        }
        let labels = &self.train_stats().labels;
        if !labels.is_empty() {
            facts.add("labels", describe_labels(labels));
        }
    }

    /// Adds a line for the split, and one for each of its sources if there are several or one has a weight.
    fn add_split_facts(&self, facts: &mut Facts, split: Split, data: &Dataset) {
        facts.add(split.name(), describe_dataset(data));

        // Sources have names only if there are several.
        let source_names = match &self.plan.experiment.train.data_dir {
            Some(data_dir) => data_dir.source_set_names(),
            None => Vec::new(),
        };
        // `len` counts the sequences of an epoch, which a weight repeats or thins out, and `stats` counts each once.
        let is_weighted = data.len() != data.stats.sequences;
        if source_names.is_empty() && !is_weighted {
            return;
        }

        for source in &data.sources {
            let name = source_names.get(source.index).cloned().unwrap_or_else(|| display_path(&source.path));
            let mut line = format!("{name}: {}, {} tokens", plural(source.rows, "row"), count(source.tokens));
            if is_weighted {
                line += &format!("; {} in an epoch", source.in_an_epoch);
            }
            facts.add("", line);
        }
    }

    fn describe_stopping(&self) -> String {
        let config = &self.plan.experiment.train;
        let stop_token = self.plan.stop_token();
        if config.objective == ObjectiveName::Grpo {
            format!("a sampled reply ends at {stop_token}, or after {} tokens", config.max_completion_length)
        } else if config.objective.has_teacher() {
            format!(
                "a reply that a model writes ends at {stop_token}, or after {} tokens",
                config.max_completion_length
            )
        } else if self.learns_to_stop() {
            format!("it will learn to end a reply with {stop_token}")
        } else {
            format!("IT WILL NOT LEARN TO STOP, since no row ends with {stop_token}")
        }
    }

    fn add_training_facts(&self, facts: &mut Facts) {
        let config = &self.plan.experiment.train;
        if let Some(path) = &config.init_adapter {
            facts.add("starts as", display_path(path.as_ref()));
        }
        if config.objective != ObjectiveName::Sft || config.keeps_base() {
            facts.add("objective", describe_objective(config));
        }

        let schedule = self.plan.schedule();
        let steps = format!(
            "{} ({} an epoch, {} to warm up), of {} each",
            schedule.total,
            schedule.steps_per_epoch,
            schedule.warmup,
            describe_step(config)
        );
        facts.add("steps", steps);
    }

    fn warnings(&self) -> Vec<String> {
        let corpus = &self.plan.corpus;
        let mut warnings = self.concerns.clone();
        if let Some(test) = &self.test {
            warnings.extend(test.stats.warnings("test"));
            let shared_rows = test.count_among(&corpus.train.sorted_row_ids());
            if shared_rows > 0 {
                warnings.push(format!("{} also in train, and so not scored", plural(shared_rows, "test row")));
            }
        }

        let duplicates = self.train_stats().duplicates;
        if duplicates > 0 {
            warnings.push(format!("{} repeat an earlier one", plural(duplicates, "train row")));
        }

        if let Some(val) = &corpus.val
            && (1..MIN_INTERVAL_ROWS).contains(&val.stats.rows_kept())
        {
            warnings.push(format!(
                "with only {}, a result is mostly chance; `val_size` sets more rows aside",
                plural(val.stats.rows_kept(), "validation row")
            ));
        }
        let is_judged_on_a_set = matches!(self.plan.experiment.train.metric_for_best_model, Metric::SetLoss(_));
        if corpus.val.is_none() && !is_judged_on_a_set {
            warnings.push("there are no validation rows, so the last checkpoint will count as the best".into());
        }
        warnings
    }
}

/// One line with a dataset's path and its counts of rows and tokens.
fn describe_dataset(data: &Dataset) -> String {
    let Stats { longest, cut, dropped, duplicates, .. } = data.stats;
    let sizes = data.stats.sizes(&data.samples).join(", ");
    let place = if data.sources.len() > 1 { plural(data.sources.len(), "source") } else { display_path(&data.path) };
    format!("{place}: {sizes}, longest {longest}; {cut} cut, {dropped} dropped, {duplicates} repeated")
}

/// The objective's name, followed by each reward with its weight.
fn describe_objective(config: &TrainConfig) -> String {
    let mut text = spelled(config.objective);
    for (index, reward) in config.rewards.iter().enumerate() {
        text += &format!(", {} × {}", config.reward_weight(index), reward.name());
    }
    if config.keeps_base() {
        text += &format!(", and {} × drift", config.keep);
    }
    text
}

/// What one optimiser step trains on.
fn describe_step(config: &TrainConfig) -> String {
    let rows = config.rows_in_a_step();
    match config.objective {
        ObjectiveName::Sft | ObjectiveName::Distill | ObjectiveName::Slider => plural(rows, "row"),
        ObjectiveName::Grpo => {
            let replies = config.num_generations;
            format!("{} with {replies} replies", plural(rows / replies, "prompt"))
        }
        _ => plural(rows, "pair"),
    }
}
