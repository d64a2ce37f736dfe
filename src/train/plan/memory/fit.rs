//! Refuses a run that cannot fit in its device's memory, and finds settings with which it would.

use std::num::NonZeroUsize;

use super::estimate::{Estimate, estimate, estimate_with};
use crate::{
    config::{Quantize, TrainConfig, changes},
    error::{Result, input_error},
    text::bytes,
    train::plan::RunPlan,
};

/// Refuses a run that cannot fit. The error suggests settings that would fit, and names `override_hint` as the way to
/// try anyway.
pub fn ensure_fits(plan: &RunPlan, override_hint: &str) -> Result<()> {
    let Estimate { peak, free, .. } = estimate(plan);
    let Some(free) = free else { return Ok(()) };
    if peak <= free {
        return Ok(());
    }

    let error = input_error!(
        "this job needs about {}, and {} are free on {}",
        bytes(peak),
        bytes(free),
        plan.placement.device()
    );
    let advice = match smaller_settings(plan, free) {
        Some(SmallerSettings { flags, peak }) => format!("It would fit, in about {}, with {flags}", bytes(peak)),
        None => "It would not fit with gradient checkpointing, `quantize: q4` and a batch size of 1 either: \
                 shorten the rows, or take a smaller model"
            .into(),
    };
    Err(error.note(format_args!("{advice}.\n{override_hint} tries anyway.")))
}

/// A change of settings that makes a run fit.
struct SmallerSettings {
    /// The `--set` flags that make the change.
    flags: String,
    /// The estimated peak with them.
    peak: u64,
}

/// The mildest change that fits in `free` bytes. It turns on gradient checkpointing, then tries smaller batches with
/// the same rows per step, then quantisation.
fn smaller_settings(plan: &RunPlan, free: u64) -> Option<SmallerSettings> {
    let given = &plan.experiment.train;
    let largest_batch_size = given.train_batch_size.get().min(plan.corpus.train.len() * given.samples_of_a_row());
    let precisions = [Quantize::None, Quantize::Q8, Quantize::Q4];

    // No precision above the configured one is tried.
    for quantize in precisions.into_iter().skip_while(|&quantize| quantize != given.quantize) {
        for batch_size in (1..=largest_batch_size).rev() {
            let Some(config) = config_with(given, quantize, batch_size) else { continue };
            let peak = estimate_with(plan, &config).peak;
            if peak <= free {
                return Some(SmallerSettings { flags: flags_for(plan, config), peak });
            }
        }
    }
    None
}

/// The `given` config with gradient checkpointing and these settings, if the batch size divides its rows per step.
fn config_with(given: &TrainConfig, quantize: Quantize, batch_size: usize) -> Option<TrainConfig> {
    let rows = given.rows_in_a_step();
    if !rows.is_multiple_of(batch_size) {
        return None;
    }

    Some(TrainConfig {
        gradient_checkpointing: true,
        quantize,
        train_batch_size: NonZeroUsize::new(batch_size)?,
        gradient_accumulation_steps: NonZeroUsize::new(rows / batch_size)?,
        ..given.clone()
    })
}

/// The `--set` flags that turn the plan's own config into `config`.
fn flags_for(plan: &RunPlan, config: TrainConfig) -> String {
    let mut changed = plan.experiment.clone();
    changed.train = config;

    let changes = changes(&plan.experiment, &changed);
    let flags: Vec<_> = changes.iter().map(|change| format!("--set {}", change.setting())).collect();
    flags.join(" ")
}
