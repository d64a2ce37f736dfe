use serde_json::json;

use super::{Output, output::table, subject::Config};
use crate::{
    data::{Dataset, Sample},
    error::Result,
    text::{self, bytes, count, list, near, plural, printable},
    train::{Job, memory},
};

/// Check everything short of training, which needs no weights
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: Config,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let experiment = args.config.experiment()?;
    let job = Job::plan(&experiment, None, &mut output.progress()).map_err(|error| experiment.locate(error))?;
    let corpus = &job.corpus;
    let plan = job.schedule();
    let estimate = memory::estimate(&job);
    let config = &experiment.train;
    let train = &corpus.train.stats;
    let total = job.model.graph().tree().parameters;
    let sample = corpus.train.samples.iter().find(|sample| sample.sequence.is_some());
    let overlap = corpus.val.as_ref().map(|val| val.overlap(&corpus.train));

    let stop = corpus.encoder.stops.first().map_or("a stop token".into(), |&id| job.model.lexicon.decode(&[id], true));
    let mut warnings = job.notices.clone();
    if train.unstopped > 0 {
        warnings.push({
            format!(
                "{} of {} do not end with {stop}, and teach nothing about stopping",
                train.unstopped,
                plural(train.sequences, "train sequence")
            )
        });
    }
    if train.duplicates > 0 {
        warnings.push(format!("{} repeat an earlier one", plural(train.duplicates, "train row")));
    }
    if corpus.val.is_none() {
        warnings.push("there are no validation rows, so the last checkpoint will count as the best".into());
    }
    let learns_to_stop = train.unstopped < train.sequences;

    let leaves: indexmap::IndexSet<_> = job.planned.parts.iter().map(|part| part.module.leaf()).collect();
    let data = |name: &str, data: &Dataset| {
        let stats = &data.stats;
        let rows = plural(stats.rows, "row");
        let tokens = count(stats.tokens);
        let trained = count(stats.trained_tokens);
        let faults = format!("{} cut, {} dropped, {} repeated", stats.cut, stats.dropped, stats.duplicates);
        [
            name.into(),
            format!(
                "{}: {rows}, {tokens} tokens, {trained} trained, longest {}; {faults}",
                near(&data.path),
                stats.longest
            ),
        ]
    };
    let free = estimate.free.map(|free| format!(", of {} free", bytes(free))).unwrap_or_default();
    let mut facts = vec![
        [
            "model".into(),
            format!(
                "{}, {} parameters, on {}",
                near(job.model.name().unwrap_or("graph.yaml").as_ref()),
                count(total),
                job.placement
            ),
        ],
        data("train", &corpus.train),
    ];
    facts.extend(corpus.val.iter().map(|val| data("val", val)));
    facts.extend(overlap.map(|both| ["overlap".into(), format!("{} also in train", plural(both, "val row"))]));
    facts.extend([
        [
            "stopping".into(),
            if learns_to_stop {
                format!("it will learn to end a reply with {stop}")
            } else {
                "IT WILL NOT LEARN TO STOP".into()
            },
        ],
        ["targets".into(), format!("{} ({}): {}", job.planned.parts.len(), job.planned.method, list(leaves))],
        [
            "trained".into(),
            format!(
                "{} parameters, {:.2}% of the model's",
                count(job.trained_values()),
                100.0 * job.trained_values() as f64 / total as f64
            ),
        ],
        [
            "steps".into(),
            format!(
                "{} ({} an epoch, {} to warm up), of {} each",
                plan.total,
                plan.steps_per_epoch,
                plan.warmup,
                plural(config.train_batch_size.get().saturating_mul(config.gradient_accumulation_steps.get()), "row")
            ),
        ],
        [
            "memory".into(),
            format!(
                "about {} at the peak{free}: weights {}, training state {}, activations {}",
                bytes(estimate.peak),
                bytes(estimate.weights),
                bytes(estimate.trained),
                bytes(estimate.activations)
            ),
        ],
    ]);
    let mut text = table(facts.into_iter().map(Vec::from));
    text.extend(sample.map(masked));
    text.extend(
        warnings
            .iter()
            .enumerate()
            .map(|(index, warning)| format!("{}note: {warning}\n", if index == 0 { "\n" } else { "" })),
    );
    let spans = sample.map(|sample| {
        sample
            .runs
            .iter()
            .flatten()
            .map(|(text, trained)| json!({"text": text, "trained": trained}))
            .collect::<Vec<_>>()
    });
    let value = json!({
        "train": train, "val": corpus.val.as_ref().map(|val| &val.stats), "overlap": overlap, "learns_to_stop": learns_to_stop, "row": spans,
        "targets": job.planned.parts.len(), "trained_parameters": job.trained_values(), "parameters": total,
        "steps": plan.total, "warmup_steps": plan.warmup, "device": job.placement.to_string(), "memory": estimate, "warnings": warnings,
    });
    output.result(&value, text)?;
    memory::ensure_fits(&job, "`train --ignore-memory`")
}

fn masked(sample: &Sample) -> String {
    let marked = |(text, trained): &(String, bool)| {
        let text = printable(&text::clip(text, 1500)).into_owned();
        if *trained { format!("⟦{text}⟧") } else { text }
    };
    let sequences: Vec<String> = sample.runs.iter().map(|runs| runs.iter().map(marked).collect()).collect();
    let indented: String = sequences.join("\n\n").lines().map(|line| format!("  {line}\n")).collect();
    format!("\nLine {} as the model sees it, with what is trained ⟦marked⟧:\n{indented}", sample.line)
}
