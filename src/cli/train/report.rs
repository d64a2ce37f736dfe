//! What `train` and `resume` print: a line at the start, progress while the run trains, and a summary when it ends.

use std::{path::Path, sync::mpsc, time::Duration};

use serde_json::json;

use crate::{
    cli::output::Output,
    error::Result,
    report::Reporter,
    runs::{ADAPTER, LossOnSet, Record, Status, step_figure},
    text::{count, display_path, duration, figure, plural, shell_word},
    train::{RunPlan, Throughput, TrainEvent},
};

/// Says what is about to be trained, and where.
pub fn print_start(plan: &RunPlan, steps_done: usize, run: &Path, output: &Output) {
    let parameters = count(plan.trained_values());
    let rows = plural(plan.corpus.train.rows_in_use().count(), "row");

    let mut text = format!("training {parameters} parameters on {rows} on {}", plan.device());
    if steps_done > 0 {
        text += &format!(", from step {steps_done}");
    }
    text += &format!(", in {}", display_path(run));
    output.note(text);
}

/// Prints the trainer's updates until the channel closes. A terminal gets a progress bar and the evaluations. Anything
/// else gets a line for each row of metrics.
pub fn print_progress(updates: mpsc::Receiver<TrainEvent>, output: &Output) {
    let bar = output.bar("training", "{pos}/{len}");
    let mut throughput = Throughput::default();
    for event in updates {
        match event {
            TrainEvent::Config(_, schedule) => bar.set_length(schedule.total as u64),
            TrainEvent::Step { step, loss, reward, tokens, time, .. } => {
                throughput.add(time, tokens);
                let total_steps = bar.length().unwrap_or(0) as usize;
                let pace = describe_pace(&throughput, total_steps.saturating_sub(step));
                let loss_or_reward = step_figure(loss, reward).unwrap_or_default();

                bar.set_message(format!(" {loss_or_reward}  {pace}"));
                bar.set_position(step as u64);
            }
            TrainEvent::Evaluating => bar.set_message(" evaluating"),
            // A row with no training loss is an evaluation, which the bar does not show.
            TrainEvent::Row(row) if row.loss.is_none() || !Output::is_terminal() => output.note(row),
            TrainEvent::Notice(notice) => output.note(notice),
            TrainEvent::Warning(warning) => output.warn(&warning),
            TrainEvent::Row(_) | TrainEvent::Saved(_) | TrainEvent::Group(_) => {}
        }
    }
}

/// The speed of training, and the time that the remaining steps will take.
fn describe_pace(throughput: &Throughput, steps_left: usize) -> String {
    let time_left = Duration::from_secs_f64(throughput.seconds_for(steps_left));
    format!("{:.0} tok/s  {} left", throughput.tokens_per_second(), duration(time_left))
}

/// Prints the command's result: the run's status, its best evaluation, and where its output is or how to resume it.
pub fn print_summary(run: &Path, output: &Output) -> Result<()> {
    let record = Record::stored(run)?;
    let json = json!({
        "run_dir": run,
        "adapter": run.join(ADAPTER),
        "status": record.status,
        "step": record.step,
        "total_steps": record.total_steps,
        "loss": record.loss,
        "best": record.best,
        "baseline": record.baseline,
        "beats_baseline": record.beats_baseline(),
        "stopped_early": record.stopped_early,
        "remarks": record.remarks(),
    });
    output.result(&json, summary_text(run, &record))
}

fn summary_text(run: &Path, record: &Record) -> String {
    let mut text = format!("{} at step {} of {}", record.status.name(), record.step, record.total_steps);
    if let Some(best) = &record.best {
        text += &format!("; the best eval_{} is {}, at step {}", best.metric, figure(best.value), best.step);
        if !record.keeps_best() {
            text += ", and the adapter is the last step's";
        }
    }
    for remark in record.remarks() {
        text += &format!("\n{remark}");
    }

    for LossOnSet { set, before, loss } in record.set_losses() {
        text += &format!("\neval_{set}_loss is {}", figure(loss));
        if let Some(before) = before {
            text += &format!(", and was {} before training", figure(before));
        }
    }

    // Only a model that was trained from scratch is written whole.
    let model = run.join("model");
    if record.status != Status::Finished {
        text += &format!("\nTo go on: loradeck resume {}", shell_word(&display_path(run)));
    } else if model.exists() {
        text += &format!("\nThe model is in {}", display_path(&model));
    } else {
        text += &format!("\nThe adapter is in {}", display_path(&run.join(ADAPTER)));
    }
    text
}

/// Prints the command's result for a run that was stopped while it was loading, and so has not changed.
pub fn print_stopped_early(run: &Path, output: &Output) -> Result<()> {
    let step = Record::stored(run).map_or(0, |record| record.step);
    let text = format!("{} was stopped while it was loading, and has trained nothing", display_path(run));
    output.result(&json!({"run_dir": run, "status": Status::Stopped, "step": step}), text)
}
