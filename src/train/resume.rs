//! Plans the job that resumes a run, and checks that it has the settings, tokens and base weights that the run began
//! with.

use std::path::Path;

use super::job::Job;
use crate::{
    config::{Change, Experiment, Metric, Setting, Timing, changes, keys},
    error::{Result, bail, input_error},
    files::Progress,
    runs::{self, METRICS, Record, metrics::Tail},
    text::{display_path, list, quote},
};

const START_AGAIN: &str = "or start a new run with `init_adapter` set to this one.";

/// Plans the job that resumes `run` with these overrides. It is refused if its rows give other tokens, in either split,
/// than the run has been trained and evaluated on.
pub fn job_to_resume(run: &Path, overrides: &[Setting], progress: Progress) -> Result<Job> {
    let record = Record::stored(run)?;
    let experiment = experiment_to_resume(run, overrides)?;
    let chooses_again = !record.bf16_products && overrides.iter().any(|setting| setting.key == "bf16");
    let stored_bf16 = if chooses_again { None } else { Some(record.bf16_products) };
    let mut job = Job::plan_with(&experiment, Some(record.template_time), stored_bf16, progress)?;
    ensure_same_tokens(&record, &job, run)?;
    for (set, hash) in job.set_hashes() {
        if record.set_hashes.get(&set).is_none_or(|stored| *stored == hash) {
            continue;
        }
        let changed = format!("the evaluation set {} has changed since this run began", quote(&set));
        if job.experiment.train.metric_for_best_model == Metric::SetLoss(set) {
            return Err(input_error!("{changed}, and it picks the best checkpoint, so the run cannot go on")
                .note(format_args!("Put the old rows back, {START_AGAIN}")));
        }
        job.notices.push(format!("{changed}, so its new losses cannot be compared with the earlier ones"));
    }
    Ok(job)
}

/// The run's experiment with those of `overrides` that are not live keys. The trainer records the others as edits.
fn experiment_to_resume(run: &Path, overrides: &[Setting]) -> Result<Experiment> {
    let stored = runs::experiment(run)?;
    let fixed = overrides.iter().filter(|setting| Timing::of(&setting.key) == Timing::NewRun).cloned();
    let wanted = stored.overridden(fixed)?;
    let changed = changes(&stored, &wanted);
    if let Some(change) = changed.iter().find(|change| !keys::resumable().contains(&change.key.as_str())) {
        bail!(
            "a run cannot go on with another `{}`; a resume can change only the keys that apply during a run, and {}",
            change.key,
            list(keys::resumable())
        );
    }
    let rows = stored.train.rows_in_a_step();
    if wanted.train.rows_in_a_step() != rows {
        bail!("`train_batch_size` times `gradient_accumulation_steps` must stay {rows} for the run to go on");
    }
    runs::portable_experiment(run)?.overridden(changed.iter().map(Change::setting))
}

fn ensure_same_tokens(record: &Record, job: &Job, run: &Path) -> Result<()> {
    let has_same_files = job.corpus.hash == record.data_hash;
    let has_same_tokens = match &record.token_hash {
        Some(hash) => *hash == job.corpus.token_hash,
        None => has_same_files && matches_logged_counts(job, run),
    };
    let data = job.experiment.data_dir()?;
    match (has_same_tokens, has_same_files) {
        (true, _) => Ok(()),
        (_, false) => Err(input_error!("the data in {data} has changed since this run began, so it cannot go on")
            .note(format_args!("Put the old data back, {START_AGAIN}"))),
        (_, true) => {
            Err(input_error!("the data in {data} gives other tokens than when this run began, so it cannot go on")
                .note("Rows have moved between the splits, or the model's tokenizer or chat template has changed.")
                .note(format_args!("Undo that, {START_AGAIN}")))
        }
    }
}

/// For a run with no hash of its tokens: whether the job's first steps train as many tokens as the run has logged.
fn matches_logged_counts(job: &Job, run: &Path) -> bool {
    const ROWS_COMPARED: usize = 200;
    let mut rows = Vec::new();
    Tail::new(run.join(METRICS)).read(|row| rows.extend(Some(row).filter(|_| rows.len() < ROWS_COMPARED)));
    let (config, schedule, data) = (&job.experiment.train, job.schedule(), &job.corpus.train);
    let mut order = (0, schedule.order(config, 0));
    let mut tokens_of_step = |done: usize| {
        let (epoch, range) = schedule.rows_of_step(done);
        if epoch != order.0 {
            order = (epoch, schedule.order(config, epoch));
        }
        order.1[range].iter().map(|&index| data.sequence(index).trained().count()).sum::<usize>()
    };
    // A row counts the steps since the one before it. The user may have trimmed the file, so where that was not the
    // usual number of steps ago, or a step was skipped, the row says nothing.
    let mut previous = 0;
    rows.iter().take_while(|row| row.skipped.is_none()).filter_map(|row| Some((row.step, row.tokens?))).all(
        |(step, tokens)| {
            let steps = std::mem::replace(&mut previous, step)..step;
            steps.len() != config.logging_steps.get() || steps.map(&mut tokens_of_step).sum::<usize>() == tokens
        },
    )
}

/// Refuses a job whose loaded base weights differ from those that the run has been trained on.
pub fn ensure_same_weights(record: &Record, job: &Job) -> Result<()> {
    if record.weights_checksum.is_none() || record.weights_checksum == job.model.weights_checksum() {
        return Ok(());
    }
    let model = display_path(job.model.name().unwrap_or_default().as_ref());
    Err(input_error!("the weights of {model} have changed since this run began, so it cannot go on")
        .note(format_args!("Put the old weights back, {START_AGAIN}")))
}
