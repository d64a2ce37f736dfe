//! Works out how many steps a recipe for Axolotl trains and warms up for.
//!
//! Axolotl trains for ⌈rows · epochs / batch⌉ steps, where the Trainer would round up each epoch, and it rounds the warm-up
//! down. So the rows are counted, and the steps are written as numbers.

use std::sync::Arc;

use super::{
    import::{Import, TEMPLATE_FILE, number},
    section::Given,
};
use crate::{
    config::{Experiment, TemplateChoice, TrainConfig},
    data::{self, Corpus},
    error::{ErrorKind, FileResult, Result, input_error},
    files::TempFolder,
    model::Model,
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

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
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

    // If the settings have a mistake, `Import::finish` reports it.
    let Ok(experiment) = import.experiment() else { return Ok(()) };
    let counts = match count_rows(experiment.clone(), import.template.as_deref(), reporter) {
        Ok(counts) => counts,
        Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
        Err(error) => {
            if fixed_warmup.is_none() {
                import.set(&warmup_ratio, "warmup_ratio", warmup_share.unwrap_or(DEFAULT_WARMUP_SHARE));
            }
            let cause = error.headline();
            let why = format!("the rows could not be counted, so each epoch and the warm-up are rounded up: {cause}");
            import.not_supported(&Given { key: "the number of steps".into(), value: None }, why);
            return Ok(());
        }
    };

    let config = &experiment.train;
    let their_steps = (counts.their_rows as f64 * config.num_epochs / config.rows_in_a_step() as f64).ceil();
    if config.max_steps.is_none() && their_steps != counts.our_steps as f64 {
        let given = Given { key: "max_steps".into(), value: None };
        import.set(&given, "max_steps", number(their_steps));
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

fn count_rows(mut experiment: Experiment, template: Option<&str>, reporter: &dyn Reporter) -> Result<Counts> {
    let folder = TempFolder::new()?;
    if let Some(template) = template {
        let file = folder.path().join(TEMPLATE_FILE);
        std::fs::write(&file, template).writing(&file)?;
        experiment.train.chat_template = TemplateChoice::File(file);
    }

    let tokenizer = Arc::clone(&Model::plan(&experiment, reporter)?.tokenizer);
    let corpus = Corpus::load(&experiment, &tokenizer, data::now(), reporter)?;

    // Axolotl drops long rows before it sets any aside.
    let all_rows = corpus.train.len() + corpus.val.as_ref().map_or(0, |val| val.len());
    let their_rows = match experiment.train.val_size {
        Some(size) => all_rows.saturating_sub(size.of(all_rows)),
        None => corpus.train.len(),
    };
    let our_steps = Schedule::new(&experiment.train, corpus.train.len()).total;
    Ok(Counts { their_rows: their_rows.max(1), our_steps })
}
