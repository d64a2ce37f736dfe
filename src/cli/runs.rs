//! `loradeck runs`: lists runs with their status and loss, and a column for each setting in which they differ.
//! For one run, it also lists the checkpoints with their scores.

use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::output::{Output, table};
use crate::{
    error::Result,
    files::file_name,
    runs::{
        Prefer, RECORD, Record, ScoredCheckpoint, describe_location, differing, find_run, metrics::MetricsRow, runs_at,
        scored_checkpoints, starting_runs,
    },
    text::{clip, display_path, figure},
};

/// List runs, with the settings in which they differ
#[derive(clap::Args)]
pub struct Args {
    /// An experiment or a folder of runs, or one run for its checkpoints too [default: here]
    place: Option<PathBuf>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    // A word that is no path is a part of one run's name.
    let named = args.place.as_deref().filter(|place| !place.exists() && place.components().count() == 1);
    let place = named.map(|name| find_run(Some(name), Prefer::Any, output)).transpose()?.or(args.place);
    let runs = runs_at(place.as_deref(), output)?;
    let folder = describe_location(place.as_deref());
    for run in starting_runs(place.as_deref())? {
        output.note(format_args!("{} is loading its model and data", display_path(&run)));
    }
    let (value, text) = format_runs(&runs);
    match &runs[..] {
        [] => output.result(&json!({"runs": value}), format!("There is no run in {folder}.")),
        [(run, record)] if place.is_some_and(|place| place.join(RECORD).exists()) => {
            let (checkpoints, table) = format_checkpoints(run, record);
            let value = json!({"runs": value, "baseline": record.baseline, "checkpoints": checkpoints});
            output.result(&value, format!("{text}\n{table}{}", record.remarks().join("\n")))
        }
        _ => output.result(&json!({"runs": value}), text),
    }
}

/// Formats a run's checkpoints with their scores, both as JSON objects and as a text table that begins with the scores
/// from before the first step.
fn format_checkpoints(run: &Path, record: &Record) -> (Vec<Value>, String) {
    let checkpoints = scored_checkpoints(run, record);
    let evaluations = record.baseline.iter().chain(checkpoints.iter().flat_map(|checkpoint| &checkpoint.evaluation));
    let metrics: IndexSet<_> = evaluations.flat_map(MetricsRow::evaluation).map(|(metric, _)| metric).collect();
    let line = |name: String, row: Option<&MetricsRow>, remark: &str| {
        let scores = metrics.iter().map(|metric| row.and_then(|row| row.metric(metric)).map_or("-".into(), figure));
        [name].into_iter().chain(scores).chain([remark.into()]).collect()
    };
    let heading =
        ["checkpoint".into()].into_iter().chain(metrics.iter().map(|metric| format!("eval_{metric}"))).collect();
    let start = record.baseline.iter().map(|row| line("before step 1".into(), Some(row), ""));
    let lines = checkpoints.iter().map(|ScoredCheckpoint { path, evaluation, is_best, .. }| {
        line(file_name(path), evaluation.as_ref(), if *is_best { "best" } else { "" })
    });
    let to_json = |ScoredCheckpoint { step, path, evaluation, is_best }: &ScoredCheckpoint| {
        let mut value = json!({"step": step, "path": path, "best": is_best});
        evaluation
            .iter()
            .flat_map(MetricsRow::evaluation)
            .for_each(|(metric, score)| value[format!("eval_{metric}")] = score.into());
        value
    };
    (checkpoints.iter().map(to_json).collect(), table([heading].into_iter().chain(start).chain(lines)))
}

/// Formats runs in the given order, both as JSON objects and as a text table.
pub fn format_runs(runs: &[(PathBuf, Record)]) -> (Vec<Value>, String) {
    let keys = differing(runs.iter().map(|(_, record)| record));
    let sets: IndexSet<_> = runs.iter().flat_map(|(_, record)| record.set_losses().map(|(set, ..)| set)).collect();
    let row = |run: &Path, record: &Record| {
        let best = record
            .best
            .as_ref()
            .map(|best| format!("eval_{} {} at step {}", best.metric, figure(best.value), best.step))
            .unwrap_or_default();
        let fixed_cells = [
            display_path(run),
            record.status.name().into(),
            format!("{}/{}", record.step, record.total_steps),
            record.loss.filter(|_| record.is_judged_by_loss()).map(figure).unwrap_or_default(),
            best,
        ];
        let loss_on = |set: &&str| record.set_losses().find(|(own, ..)| own == set).map(|(.., loss)| figure(loss));
        let set_cells = sets.iter().map(|set| loss_on(set).unwrap_or_default());
        fixed_cells
            .into_iter()
            .chain(set_cells)
            .chain(keys.iter().map(|key| clip(&record.brief(key), 30).into()))
            .collect()
    };
    let to_json = |(run, record): &(PathBuf, Record)| {
        let Record { name, status, started, step, total_steps, loss, best, error, .. } = record;
        let settings: Value = keys.iter().map(|key| (key.clone(), record.setting(key))).collect();
        json!({
            "run_dir": run,
            "name": name,
            "status": status,
            "started": started,
            "step": step,
            "total_steps": total_steps,
            "loss": loss,
            "best": best,
            "evaluation": record.evaluation,
            "stopped_early": record.stopped_early,
            "error": error,
            "settings": settings,
        })
    };
    let fixed_headings = ["run", "status", "step", "train loss", "best evaluation"].map(String::from).into_iter();
    let heading = fixed_headings.chain(sets.iter().map(|set| format!("eval_{set}_loss"))).chain(keys.clone()).collect();
    (
        runs.iter().map(to_json).collect(),
        table(std::iter::once(heading).chain(runs.iter().map(|(run, record)| row(run, record)))),
    )
}
