//! `loradeck runs`: lists runs with their status and loss, and a column for each setting in which they differ.
//! For one run, it also lists the checkpoints with their scores.

use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::{output::Output, table::table};
use crate::{
    config::Metric,
    error::Result,
    files::file_name,
    runs::{
        Criterion, Difference, Groups, ListedRun, Prefer, RECORD, Record, ScoredCheckpoint, SortFigure,
        describe_location, differences, find_run, metrics::MetricsRow, runs_at, scored_checkpoints, starting_runs,
    },
    text::{clip, display_path, figure},
};

/// A setting's value is clipped to this length in the table.
const MAX_SETTING_CHARS: usize = 30;

/// List runs, with the settings in which they differ
#[derive(clap::Args)]
pub struct Args {
    /// An experiment or a folder of runs, or one run for its checkpoints too [default: here]
    place: Option<PathBuf>,
}

/// A list of runs or of checkpoints, both as JSON objects and as a text table.
pub struct Listing {
    pub json: Vec<Value>,
    pub text: String,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let mut place = args.place;
    // A word that is no path is a part of one run's name.
    if let Some(word) = &place
        && !word.exists()
        && word.components().count() == 1
    {
        place = Some(find_run(Some(word), Prefer::Any, output)?);
    }
    let place = place.as_deref();

    let runs = runs_at(place, output)?;
    for run in starting_runs(place)? {
        output.note(format_args!("{} is loading its model and data", display_path(&run)));
    }

    let listing = list_runs(&runs, None);
    if runs.is_empty() {
        let text = format!("There is no run in {}.", describe_location(place));
        return output.result(&json!({"runs": listing.json}), text);
    }

    let is_place_a_run = place.is_some_and(|place| place.join(RECORD).exists());
    if is_place_a_run && let [ListedRun { folder, record }] = runs.as_slice() {
        let checkpoints = list_checkpoints(folder, record);
        let json = json!({"runs": listing.json, "baseline": record.baseline, "checkpoints": checkpoints.json});
        let text = format!("{}\n{}{}", listing.text, checkpoints.text, record.remarks().join("\n"));
        return output.result(&json, text);
    }
    output.result(&json!({"runs": listing.json}), listing.text)
}

/// Lists a run's checkpoints with their scores. The table begins with the scores from before the first step.
fn list_checkpoints(run: &Path, record: &Record) -> Listing {
    let checkpoints = scored_checkpoints(run, record);
    let metrics = evaluated_metrics(record, &checkpoints);

    let mut heading = vec!["checkpoint".to_owned()];
    heading.extend(metrics.iter().map(|metric| format!("eval_{metric}")));

    let mut lines = vec![heading];
    if let Some(baseline) = &record.baseline {
        lines.push(score_cells("before step 1".into(), Some(baseline), &metrics));
    }
    for checkpoint in &checkpoints {
        let mut line = score_cells(file_name(&checkpoint.path), checkpoint.evaluation.as_ref(), &metrics);
        if checkpoint.is_best {
            line.push("best".into());
        }
        lines.push(line);
    }

    Listing { json: checkpoints.iter().map(checkpoint_json).collect(), text: table(lines) }
}

/// The metrics that the baseline or any checkpoint has a score for.
fn evaluated_metrics(record: &Record, checkpoints: &[ScoredCheckpoint]) -> IndexSet<Metric> {
    let mut metrics = IndexSet::new();
    if let Some(baseline) = &record.baseline {
        metrics.extend(baseline.evaluation().map(|(metric, _)| metric));
    }
    for checkpoint in checkpoints {
        if let Some(row) = &checkpoint.evaluation {
            metrics.extend(row.evaluation().map(|(metric, _)| metric));
        }
    }
    metrics
}

/// A name, followed by the evaluation's score for each of the metrics.
fn score_cells(name: String, evaluation: Option<&MetricsRow>, metrics: &IndexSet<Metric>) -> Vec<String> {
    let mut cells = vec![name];
    for metric in metrics {
        let score = evaluation.and_then(|row| row.metric(metric));
        cells.push(score.map_or("-".into(), figure));
    }
    cells
}

fn checkpoint_json(checkpoint: &ScoredCheckpoint) -> Value {
    let mut json = json!({"step": checkpoint.step, "path": checkpoint.path, "best": checkpoint.is_best});
    if let Some(row) = &checkpoint.evaluation {
        for (metric, score) in row.evaluation() {
            json[format!("eval_{metric}")] = score.into();
        }
    }
    json
}

/// What the lines of a table of runs have in common.
struct Columns<'a> {
    /// The metric by which the runs are ranked, if that is not what picks their best checkpoints.
    ranking_metric: Option<&'a Metric>,
    has_groups: bool,
    /// The names of the evaluation sets on which any of the runs has a loss.
    sets: IndexSet<&'a str>,
    differences: Vec<Difference>,
}

/// Lists runs in the given order. Runs that are all `ranked_by` one criterion are one group. Any others are put in
/// groups, within each of which their figures can be compared.
pub fn list_runs(runs: &[ListedRun], ranked_by: Option<&Criterion>) -> Listing {
    let records: Vec<_> = runs.iter().map(|run| &run.record).collect();
    let groups = match ranked_by {
        Some(_) => Groups { numbers: vec![Some(1); runs.len()], cause: None },
        None => Groups::of(&records, SortFigure::Own),
    };

    let ranking_metric = match ranked_by {
        Some(Criterion::Evaluation(metric)) if records.iter().any(|record| record.metric() != *metric) => Some(metric),
        _ => None,
    };
    let columns = Columns {
        ranking_metric,
        // There is a cause only if there are two groups or more.
        has_groups: groups.cause.is_some(),
        sets: records.iter().flat_map(|record| record.set_losses()).map(|on_set| on_set.set).collect(),
        differences: differences(&records),
    };

    let mut lines = vec![columns.heading()];
    let mut json = Vec::new();
    for (run, &group) in runs.iter().zip(&groups.numbers) {
        lines.push(columns.cells(run, group));
        json.push(run_json(run, group, &columns.differences));
    }

    let mut text = table(lines);
    if let Some(cause) = groups.cause {
        text += &format!("Compare figures only within a group. Groups 1 and 2 are apart since {cause}.\n");
    }
    Listing { json, text }
}

impl Columns<'_> {
    fn heading(&self) -> Vec<String> {
        let mut heading = ["run", "status", "step", "train loss", "best evaluation"].map(String::from).to_vec();
        if self.has_groups {
            heading.push("group".into());
        }
        heading.extend(self.ranking_metric.map(|metric| format!("eval_{metric}")));
        heading.extend(self.sets.iter().map(|set| format!("eval_{set}_loss")));
        heading.extend(self.differences.iter().map(ToString::to_string));
        heading
    }

    fn cells(&self, ListedRun { folder, record }: &ListedRun, group: Option<usize>) -> Vec<String> {
        let progress = format!("{}/{}", record.step, record.total_steps);
        // GRPO's training loss stays near 0 however well it goes, so it is left blank.
        let train_loss = match record.loss {
            Some(loss) if record.is_judged_by_loss() => figure(loss),
            _ => String::new(),
        };
        let best = match &record.best {
            Some(best) => format!("eval_{} {} at step {}", best.metric, figure(best.value), best.step),
            None => String::new(),
        };
        let mut cells = vec![display_path(folder), record.status.name().into(), progress, train_loss, best];

        if self.has_groups {
            cells.push(group.map(|number| number.to_string()).unwrap_or_default());
        }
        if let Some(metric) = self.ranking_metric {
            let value = record.value_of(&Criterion::Evaluation(metric.clone()));
            cells.push(value.map(figure).unwrap_or_default());
        }
        for set in &self.sets {
            let on_set = record.set_losses().find(|on_set| on_set.set == *set);
            cells.push(on_set.map(|on_set| figure(on_set.loss)).unwrap_or_default());
        }
        for difference in &self.differences {
            cells.push(clip(&difference.brief_in(record), MAX_SETTING_CHARS).into());
        }
        cells
    }
}

fn run_json(ListedRun { folder, record }: &ListedRun, group: Option<usize>, differences: &[Difference]) -> Value {
    let mut settings = json!({});
    let mut contents = json!({});
    for &difference in differences {
        match difference {
            Difference::Setting(key) => settings[key] = difference.value_in(record),
            // Some runs have the same value for this key, but found other contents in the files that it names.
            Difference::Contents(key) => contents[key] = difference.value_in(record),
        }
    }

    json!({
        "run_dir": folder,
        "name": record.name,
        "status": record.status,
        "started": record.started,
        "step": record.step,
        "total_steps": record.total_steps,
        "loss": record.loss,
        "best": record.best,
        "evaluation": record.evaluation,
        "group": group,
        "stopped_early": record.stopped_early,
        "error": record.error,
        "settings": settings,
        "contents": contents,
    })
}
