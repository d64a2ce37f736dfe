//! What `train` and `resume` print: progress while the run trains, and a summary when it ends.

use std::{path::Path, sync::mpsc, time::Duration};

use serde_json::json;

use crate::{
    cli::output::Output,
    error::Result,
    runs::{ADAPTER, Record, Status, step_figure},
    text::{self, display_path, figure, shell_word},
    train::TrainEvent,
};

/// Prints the trainer's updates until the channel closes. A terminal gets a progress bar and the evaluations. Anything
/// else gets a line for each row of metrics.
pub fn print_progress(updates: mpsc::Receiver<TrainEvent>, output: &Output) {
    let bar = output.bar("training", "{pos}/{len}");
    let mut throughput = crate::train::Throughput::default();
    for event in updates {
        match event {
            TrainEvent::Config(_, plan) => bar.set_length(plan.total as u64),
            TrainEvent::Step { step, loss, reward, tokens, time, .. } => {
                throughput.add(time, tokens);
                let time_left = text::duration(Duration::from_secs_f64(
                    throughput.seconds_for((bar.length().unwrap_or(0) as usize).saturating_sub(step)),
                ));
                bar.set_message(format!(
                    " {}  {:.0} tok/s  {time_left} left",
                    step_figure(loss, reward).unwrap_or_default(),
                    throughput.tokens_per_second()
                ));
                bar.set_position(step as u64);
            }
            TrainEvent::Evaluating => bar.set_message(" evaluating"),
            TrainEvent::Row(row) if row.loss.is_none() || !Output::is_terminal() => output.note(row),
            TrainEvent::Notice(notice) => output.note(notice),
            TrainEvent::Warning(warning) => output.note(format_args!("warning: {warning}")),
            TrainEvent::Row(_) | TrainEvent::Saved(_) | TrainEvent::Group(_) => {}
        }
    }
}

/// Prints the command's result: the run's status, its best evaluation, and where its output is or how to resume it.
pub fn print_summary(run: &Path, output: &Output) -> Result<()> {
    let record = Record::stored(run)?;
    let adapter = run.join(ADAPTER);
    let mut text = format!("{} at step {} of {}", record.status.name(), record.step, record.total_steps);
    text.extend(
        record
            .best
            .as_ref()
            .map(|best| format!("; the best eval_{} is {}, at step {}", best.metric, figure(best.value), best.step)),
    );
    text.extend(record.remarks().iter().map(|remark| format!("\n{remark}")));
    text.extend(record.set_losses().map(|(set, before, loss)| {
        let before = before.map(|before| format!(", and was {} before training", figure(before))).unwrap_or_default();
        format!("\neval_{set}_loss is {}{before}", figure(loss))
    }));
    text += &match (record.status, run.join("model")) {
        (Status::Finished, model) if model.exists() => format!("\nThe model is in {}", display_path(&model)),
        (Status::Finished, _) => format!("\nThe adapter is in {}", display_path(&adapter)),
        _ => format!("\nTo go on: loradeck resume {}", shell_word(&display_path(run))),
    };
    let Record { status, step, total_steps, loss, best, baseline, stopped_early, .. } = &record;
    let value = json!({
        "run_dir": run,
        "adapter": adapter,
        "status": status,
        "step": step,
        "total_steps": total_steps,
        "loss": loss,
        "best": best,
        "baseline": baseline,
        "beats_baseline": record.beats_baseline(),
        "stopped_early": stopped_early,
        "remarks": record.remarks(),
    });
    output.result(&value, text)
}

/// Prints the command's result for a run that was stopped while it was loading, and so has not changed.
pub fn print_stopped_early(run: &Path, output: &Output) -> Result<()> {
    let step = Record::stored(run).map_or(0, |record| record.step);
    let text = format!("{} was stopped while it was loading, and has trained nothing", display_path(run));
    output.result(&json!({"run_dir": run, "status": Status::Stopped, "step": step}), text)
}
