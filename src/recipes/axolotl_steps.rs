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
    data::{self, Corpus},
    error::{ErrorKind, Result, input_error},
    report::Reporter,
    train::Schedule,
};

/// The share of the steps for which Axolotl warms up, if the recipe does not say.
const DEFAULT_WARMUP_SHARE: f64 = 0.03;
/// The most steps that this default gives.
const MAX_DEFAULT_WARMUP_STEPS: f64 = 100.0;

/// What loading an experiment's data shows.
struct Counts {
    /// The number of rows that Axolotl would train on.
    their_rows: usize,
    /// The number of steps that the experiment has as it is.
    our_steps: usize,
}

/// `loaded` is `None` if the model could not be opened.
pub fn read(import: &mut Import, loaded: Option<&Loaded>, reporter: &dyn Reporter) -> Result<()> {
    let warmup_steps = import.take("warmup_steps");
    let warmup_ratio = import.take("warmup_ratio");
    let fixed_warmup = warmup_steps.number()?;
    let warmup_share = warmup_ratio.number()?;

    if let Some(steps) = fixed_warmup {
        if steps.fract() != 0.0 {
            return Err(input_error!("`warmup_steps` must be a whole number").at_key("warmup_steps"));
        }
        import.set(&warmup_steps, "warmup_steps", whole_warmup_steps(steps));
        import.not_needed(&warmup_ratio, "`warmup_steps` is set");
    }

    let counts = match loaded {
        Some(loaded) => count_rows(loaded, reporter),
        None => Err(input_error!("there is no tokenizer")),
    };
    let counts = match counts {
        Ok(counts) => counts,
        Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
        Err(error) => {
            if fixed_warmup.is_none() {
                import.set(&warmup_ratio, "warmup_ratio", warmup_share.unwrap_or(DEFAULT_WARMUP_SHARE));
            }
            let cause = error.headline();
            let why = format!("the rows could not be counted, so each epoch and the warm-up are rounded up: {cause}");
            import.not_supported(&Given::absent("the number of steps"), why);
            return Ok(());
        }
    };

    let config = &import.experiment()?.train;
    let their_steps = (counts.their_rows as f64 * config.num_epochs / config.rows_in_a_step() as f64).ceil();
    if config.max_steps.is_none() && their_steps != counts.our_steps as f64 {
        import.set(&Given::absent("max_steps"), "max_steps", number(their_steps));
    }

    if fixed_warmup.is_none() {
        import.set(&warmup_ratio, "warmup_steps", warmup_of_run(config, their_steps, warmup_share));
    }
    Ok(())
}

/// The warm-up steps of a run whose epochs take `steps` steps, from the `share` that the recipe may give.
fn warmup_of_run(config: &TrainConfig, mut steps: f64, share: Option<f64>) -> u64 {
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

fn count_rows(loaded: &Loaded, reporter: &dyn Reporter) -> Result<Counts> {
    let experiment = &loaded.experiment;
    let corpus = Corpus::load(experiment, &loaded.model.tokenizer, data::now(), reporter)?;

    // Axolotl drops long rows before it sets any aside.
    let all_rows = corpus.train.len() + corpus.val.as_ref().map_or(0, |val| val.len());
    let their_rows = match experiment.train.val_size {
        Some(size) => all_rows.saturating_sub(size.of(all_rows)),
        None => corpus.train.len(),
    };
    let our_steps = Schedule::new(&experiment.train, corpus.train.len()).total;
    Ok(Counts { their_rows: their_rows.max(1), our_steps })
}
