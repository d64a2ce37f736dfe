//! Works out how many steps a recipe for Axolotl trains and warms up for.
//!
//! Axolotl trains for ⌈rows · epochs / batch⌉ steps, where the Trainer would round up each epoch, and it rounds the warm-up
//! down. So the rows are counted, and the steps are written as numbers.

use super::{
    import::{Import, number},
    loaded::Loaded,
    section::Given,
};
use crate::{
    config::TrainConfig,
    data::Corpus,
    error::{Result, input_error},
    train::Schedule,
};

/// The share of the steps for which Axolotl warms up, if the recipe does not say.
const DEFAULT_WARMUP_SHARE: f64 = 0.03;
/// The most steps that this default gives.
const MAX_DEFAULT_WARMUP_STEPS: f64 = 100.0;

/// Sets the warm-up, and `max_steps` if our count of steps would differ. `loaded` is `None` if the model could not be
/// opened.
pub fn read(import: &mut Import, loaded: Option<&Loaded>) -> Result<()> {
    let warmup_ratio = import.take("warmup_ratio");
    let warmup_share = warmup_ratio.number()?;
    let has_warmup_steps = read_warmup_steps(import)?;
    if has_warmup_steps {
        import.not_needed(&warmup_ratio, "`warmup_steps` is set");
    }

    let Some(corpus) = loaded.and_then(|loaded| loaded.literal_corpus.as_ref()) else {
        if !has_warmup_steps {
            import.set(&warmup_ratio, "warmup_ratio", warmup_share.unwrap_or(DEFAULT_WARMUP_SHARE));
        }
        let why = "the rows could not be counted, so each epoch and the warm-up are rounded up";
        import.not_supported(&Given::absent("the number of steps"), why);
        return Ok(());
    };

    let config = &import.experiment()?.train;
    let our_steps = Schedule::new(config, corpus.train.len()).total;
    let their_steps = (their_rows(config, corpus) as f64 * config.num_epochs / config.rows_in_a_step() as f64).ceil();
    if config.max_steps.is_none() && their_steps != our_steps as f64 {
        import.set(&Given::absent("max_steps"), "max_steps", number(their_steps));
    }

    if !has_warmup_steps {
        import.set(&warmup_ratio, "warmup_steps", warmup_of_run(config, their_steps, warmup_share));
    }
    Ok(())
}

/// Reads `warmup_steps`, and says whether the recipe has that key.
fn read_warmup_steps(import: &mut Import) -> Result<bool> {
    let given = import.take("warmup_steps");
    let Some(steps) = given.number()? else { return Ok(false) };

    if steps.fract() == 0.0 {
        import.set(&given, "warmup_steps", whole_warmup_steps(steps));
    } else if (0.0..1.0).contains(&steps) {
        // The Trainer reads such a number as a share of the run, which it rounds up.
        import.set(&given, "warmup_ratio", steps);
    } else {
        return Err(input_error!("`warmup_steps` must be a whole number, or a share below 1").at_key("warmup_steps"));
    }
    Ok(true)
}

/// The warm-up steps of a run whose epochs take `steps` steps, from the `share` that the recipe may give.
fn warmup_of_run(config: &TrainConfig, mut steps: f64, share: Option<f64>) -> u64 {
    // Axolotl lowers its count to `max_steps` only in supervised training.
    if let Some(most) = config.max_steps
        && !config.objective.takes_pairs()
    {
        steps = steps.min(most.get() as f64);
    }

    let warmup = match share {
        Some(share) => share * steps,
        None => (DEFAULT_WARMUP_SHARE * steps).min(MAX_DEFAULT_WARMUP_STEPS),
    };
    whole_warmup_steps(warmup)
}

/// Axolotl rounds a warm-up down, and turns one of a single step into two.
fn whole_warmup_steps(steps: f64) -> u64 {
    let steps = steps as u64;
    if steps == 1 { 2 } else { steps }
}

/// The number of rows that Axolotl would train on. It drops long rows before it sets any aside.
fn their_rows(config: &TrainConfig, corpus: &Corpus) -> usize {
    let Some(val_size) = config.val_size else { return corpus.train.len().max(1) };
    let all_rows = corpus.train.len() + corpus.val.as_ref().map_or(0, |val| val.len());
    all_rows.saturating_sub(val_size.of(all_rows)).max(1)
}
