//! `loradeck check`: does everything that training would do before it loads the weights, and reports the result.
//!
//! The report covers the data, the loss mask of one row, the adapter's targets, the number of steps and a memory
//! estimate. The command fails, after printing it, if the run would not fit in memory.

mod sizes;

use serde_json::{Value, json};
use sizes::{Sizes, describe_adapter, describe_memory, describe_model};

use super::{
    args::ExperimentArgs,
    output::{Output, table},
};
use crate::{
    config::{Metric, ObjectiveName, spelled},
    data::{Dataset, Sample, Split, Splits, Stats, describe_labels},
    error::Result,
    eval::MIN_INTERVAL_ROWS,
    report::Recorder,
    session::plan_new_run,
    text::{self, display_path, plural, printable},
    train::{
        RunPlan,
        memory::{self, Estimate},
    },
};

/// Show what would be trained, and check the config, data and memory, without training
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    experiment_args: ExperimentArgs,
}

/// A planned run, with what the report needs besides.
struct CheckReport {
    plan: RunPlan,
    /// The test split, which training itself does not load.
    test: Option<Dataset>,
    estimate: Estimate,
    /// What planning has reported.
    concerns: Vec<String>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let experiment = args.experiment_args.load()?;
    if let Some(sizes) = Sizes::of_config_alone(&experiment, output).map_err(|error| experiment.locate(error))? {
        return output.result(&sizes.json(), sizes.text());
    }
    let build_report = || {
        let progress = &Recorder::new(output);
        let plan = plan_new_run(&experiment, None, progress)?;
        plan.report_concerns(progress);
        let has_splits = crate::data::has_test_split(&experiment);
        let test =
            has_splits.then(|| Splits::find(&experiment, progress)?.load(Split::Test, &plan.corpus.encoder, progress));
        Ok(CheckReport {
            test: test.transpose()?.flatten(),
            estimate: memory::estimate(&plan),
            plan,
            concerns: progress.texts(),
        })
    };
    let report = build_report().map_err(|error| experiment.locate(error))?;
    output.result(&report.json(), report.text())?;
    memory::ensure_fits(&report.plan, "`train --ignore-memory`")
}

impl CheckReport {
    fn train_stats(&self) -> &Stats {
        &self.plan.corpus.train.stats
    }

    /// The first sampled train row that was not dropped, to show as an example.
    fn sample(&self) -> Option<&Sample> {
        self.plan.corpus.train.samples.iter().find(|sample| sample.sequence.is_some())
    }

    /// How many val rows are also in the train split, or `None` if there is no val split.
    fn val_overlap(&self) -> Option<usize> {
        self.plan.corpus.val.as_ref().map(|val| val.overlap(&self.plan.corpus.train))
    }

    /// The text of the first token that ends a reply.
    fn stop_token(&self) -> String {
        let first = self.plan.corpus.encoder.stops.first();
        first.map_or("a stop token".into(), |&id| self.plan.model.tokenizer.decode_with_special_tokens(&[id]))
    }

    /// Whether at least one train sequence ends with a stop token.
    fn learns_to_stop(&self) -> bool {
        self.train_stats().unstopped < self.train_stats().sequences
    }

    /// A line for each of a split's sources, if there are several or one has a weight.
    fn describe_sources(&self, data: &Dataset) -> Vec<String> {
        let data_dir = self.plan.experiment.train.data_dir.iter();
        let names: Vec<_> = data_dir.flat_map(|data_dir| data_dir.set_names()).collect();
        let is_weighted = data.len() != data.stats.sequences;
        let lines = data.sources.iter().filter(|_| is_weighted || !names.is_empty()).map(|source| {
            let name = names.get(source.index).cloned().unwrap_or_else(|| display_path(&source.path));
            let sizes = format!("{name}: {}, {} tokens", plural(source.rows, "row"), text::count(source.tokens));
            if is_weighted { format!("{sizes}; {} in an epoch", source.in_an_epoch) } else { sizes }
        });
        lines.collect()
    }

    fn warnings(&self) -> Vec<String> {
        let Stats { unstopped, sequences, duplicates, .. } = *self.train_stats();
        let mut warnings = self.concerns.clone();
        if let Some(test) = &self.test {
            warnings.extend(test.stats.warnings("test"));
            if let shared_rows @ 1.. = test.overlap(&self.plan.corpus.train) {
                warnings.push(format!("{} also in train", plural(shared_rows, "test row")));
            }
        }
        if unstopped > 0 {
            let (all, stop_token) = (plural(sequences, "train sequence"), self.stop_token());
            warnings
                .push(format!("{unstopped} of {all} do not end with {stop_token}, and teach nothing about stopping"));
        }
        if duplicates > 0 {
            warnings.push(format!("{} repeat an earlier one", plural(duplicates, "train row")));
        }
        if let Some(rows @ 1..MIN_INTERVAL_ROWS) = self.plan.corpus.val.as_ref().map(|val| val.stats.rows) {
            warnings.push(format!(
                "with only {}, a result is mostly chance; `val_size` sets more rows aside",
                plural(rows, "validation row")
            ));
        }
        if self.plan.corpus.val.is_none()
            && !matches!(self.plan.experiment.train.metric_for_best_model, Metric::SetLoss(_))
        {
            warnings.push("there are no validation rows, so the last checkpoint will count as the best".into());
        }
        warnings
    }

    fn text(&self) -> String {
        let Self { plan, test, estimate, .. } = self;
        let mut summary = vec![("model", describe_model(&plan.model, &plan.device()))];
        for (split, data) in
            Split::ALL.into_iter().zip([Some(&*plan.corpus.train), plan.corpus.val.as_deref(), test.as_ref()])
        {
            summary.extend(data.map(|data| (split.name(), describe_dataset(data))));
            summary.extend(data.into_iter().flat_map(|data| self.describe_sources(data)).map(|line| ("", line)));
        }
        let describe_set =
            |set: &crate::data::LoadedSet| ("eval set", format!("{}: {}", set.name, describe_dataset(&set.data)));
        summary.extend(plan.corpus.eval_sets.iter().map(describe_set));
        summary.extend(
            self.val_overlap()
                .map(|shared_rows| ("overlap", format!("{} also in train", plural(shared_rows, "val row")))),
        );
        let labels = &self.train_stats().labels;
        summary.extend((!labels.is_empty()).then(|| ("labels", describe_labels(labels))));
        summary.push(match self.learns_to_stop() {
            _ if plan.experiment.train.objective == ObjectiveName::Grpo => {
                let most = plan.experiment.train.max_completion_length;
                ("stopping", format!("a sampled reply ends at {}, or after {most} tokens", self.stop_token()))
            }
            true => ("stopping", format!("it will learn to end a reply with {}", self.stop_token())),
            false => ("stopping", format!("IT WILL NOT LEARN TO STOP, since no row ends with {}", self.stop_token())),
        });

        summary.extend(describe_adapter(&plan.model, &plan.adapter));
        let schedule = plan.schedule();
        let config = &plan.experiment.train;
        summary.extend(config.init_adapter.as_ref().map(|path| ("starts as", display_path(path.as_ref()))));
        let rows = match config.objective {
            ObjectiveName::Sft => plural(config.rows_in_a_step(), "row"),
            ObjectiveName::Grpo => format!(
                "{} with {} replies",
                plural(config.rows_in_a_step() / config.num_generations, "prompt"),
                config.num_generations
            ),
            _ => plural(config.rows_in_a_step(), "pair"),
        };
        let rewards = config
            .rewards
            .iter()
            .enumerate()
            .map(|(index, reward)| format!(", {} × {}", config.reward_weight(index), reward.name()));
        let objective = spelled(config.objective) + &rewards.collect::<String>();
        summary.extend((config.objective != ObjectiveName::Sft).then_some(("objective", objective)));
        summary.push((
            "steps",
            format!(
                "{} ({} an epoch, {} to warm up), of {rows} each",
                schedule.total, schedule.steps_per_epoch, schedule.warmup
            ),
        ));
        summary.push(("memory", describe_memory(estimate)));

        let mut text = table(summary.into_iter().map(|(name, fact)| vec![name.into(), fact]));
        let train = &plan.corpus.train;
        for (index, source) in train.sources.iter().enumerate() {
            let sample = train.samples.iter().find(|sample| sample.source == index && sample.sequence.is_some());
            let place =
                if train.sources.len() > 1 { format!(" of {}", display_path(&source.path)) } else { String::new() };
            text.extend(sample.map(|sample| show_loss_mask(sample, &place)));
        }
        text.push('\n');
        text.extend(self.warnings().iter().map(|warning| format!("note: {warning}\n")));
        text
    }

    fn json(&self) -> Value {
        let Self { plan, test, estimate, .. } = self;
        let span = |(text, trained): &(String, bool)| json!({"text": text, "trained": trained});
        json!({
            "train": self.train_stats(),
            "val": plan.corpus.val.as_ref().map(|val| &val.stats),
            "test": test.as_ref().map(|test| &test.stats),
            "eval_sets": Value::from_iter(plan.corpus.sets().map(|set| (&set.name, json!(set.data.stats)))),
            "sources": {"train": plan.corpus.train.sources, "val": plan.corpus.val.as_ref().map(|val| &val.sources)},
            "objective": plan.experiment.train.objective,
            "rejected_sample": self.sample().filter(|sample| sample.is_pair).map(|sample| Vec::from_iter(sample.runs[1].iter().map(span))),
            "overlap": self.val_overlap(),
            "learns_to_stop": self.learns_to_stop(),
            "row": self.sample().map(|sample| sample.runs.iter().flatten().map(span).collect::<Value>()),
            "targets": plan.adapter.parts.len(),
            "trained_parameters": plan.trained_values(),
            "parameters": plan.model.graph().tree().parameters,
            "steps": plan.schedule().total,
            "warmup_steps": plan.schedule().warmup,
            "device": plan.device(),
            "memory": estimate,
            "warnings": self.warnings(),
        })
    }
}

/// One line with a dataset's path and its counts of rows and tokens.
fn describe_dataset(data: &Dataset) -> String {
    let Stats { longest, cut, dropped, duplicates, .. } = data.stats;
    let sizes = data.stats.sizes(&data.samples).join(", ");
    let place = if data.sources.len() > 1 { plural(data.sources.len(), "source") } else { display_path(&data.path) };
    format!("{place}: {sizes}, longest {longest}; {cut} cut, {dropped} dropped, {duplicates} repeated")
}

/// Shows a row after templating, with brackets around the text that counts towards the loss.
fn show_loss_mask(sample: &Sample, place: &str) -> String {
    let marked = |(text, trained): &(String, bool)| {
        let text = printable(&text::clip(text, 1500)).into_owned();
        if *trained { format!("⟦{text}⟧") } else { text }
    };
    let sequences: Vec<String> = sample
        .runs
        .iter()
        .enumerate()
        .map(|(index, runs)| {
            sample.side(index).map(|side| format!("({side})\n")).into_iter().chain(runs.iter().map(marked)).collect()
        })
        .collect();
    let indented: String = sequences.join("\n\n").lines().map(|line| format!("  {line}\n")).collect();
    format!(
        "\nLine {}{place} as the model sees it, with the {} text ⟦marked⟧:\n{indented}",
        sample.line,
        sample.flag_name()
    )
}
