//! Plans the resumption of a run, with the settings, rows and base weights that it began with.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use serde_json::json;

use super::{
    precision::Bf16Products,
    run_plan::{PlanParts, RunPlan},
};
use crate::{
    config::{Change, Experiment, Setting, Timing, changes, flatten, keys},
    data::Encoder,
    error::{Result, bail, input_error},
    eval::rewards::digest_programs,
    files::sha256,
    model::{Model, device::Placement},
    report::Reporter,
    runs::{self, Record, START_AGAIN, first_changed_file},
    text::{display_path, list, quote, shell_word},
    train::folder::input_digests,
};

/// The plan that resumes `run` with these overrides.
pub fn plan_to_resume(run: &Path, overrides: &[Setting], reporter: &dyn Reporter) -> Result<RunPlan> {
    let record = Record::stored(run)?;
    let stored = runs::experiment(run)?;

    // Overrides of live keys are left out here, because the trainer applies them as live edits.
    let fixed_overrides = overrides.iter().filter(|setting| Timing::of(&setting.key) == Timing::NewRun);
    let wanted = stored.overridden(fixed_overrides.cloned())?;
    ensure_resumable(&stored, &wanted)?;

    // The same changes are made to the form of the config that points at the run's own copies and revisions.
    let changed = changes(&stored, &wanted);
    let experiment = runs::portable_experiment(run)?.overridden(changed.iter().map(Change::setting))?;

    let model = Arc::new(Model::plan(&experiment, reporter)?);
    let adapter = RunPlan::plan_adapter(&experiment, &model, reporter)?;
    let encoder = Arc::new(Encoder::new(&model.tokenizer, &experiment.train, record.template_time)?);
    let new_sets = new_eval_sets(&record, &wanted);
    let corpus = Arc::new(runs::corpus_to_resume(run, &record, &experiment, &new_sets, encoder, reporter)?);
    let placement = Placement::choose(&experiment.train, reporter)?;

    // A run keeps its choice of bf16 products, except that one without them chooses again on `--set bf16=…`.
    let chooses_again = !record.bf16_products && overrides.iter().any(|setting| setting.key == "bf16");
    let stored_bf16 = if chooses_again { None } else { Some(record.bf16_products) };
    let bf16_products = Bf16Products::choose(experiment.train.bf16, &placement, stored_bf16);

    let mut plan = RunPlan::from_parts(PlanParts { experiment, model, adapter, corpus, placement })?;
    ensure_same_reply_tokens(&record, &plan)?;
    ensure_same_teachers(&record, &plan)?;
    plan.set_token_rows(record.fitted.token_rows)?;
    Ok(RunPlan { bf16_products, ..plan })
}

impl RunPlan {
    /// A hash of the vocabulary and the stop tokens, if the run generates replies. Its rows are stored as tokens, so nothing
    /// else of the model's tokenizer and chat template matters once it has begun.
    pub(in crate::train) fn reply_tokens_hash(&self) -> Option<String> {
        let config = &self.experiment.train;
        if !config.objective.writes_replies() && !config.keeps_base() && !config.metric_for_best_model.needs_replies() {
            return None;
        }

        let encoder = &self.corpus.encoder;
        let vocabulary: BTreeMap<_, _> = encoder.tokenizer.inner.get_vocab(true).into_iter().collect();
        Some(sha256(json!([encoder.stops, vocabulary]).to_string().as_bytes()))
    }
}

/// Refuses a plan under which the run's replies would end elsewhere, or read otherwise, than they have so far.
fn ensure_same_reply_tokens(record: &Record, plan: &RunPlan) -> Result<()> {
    let Some(stored) = &record.reply_tokens_hash else { return Ok(()) };
    // A plan that generates no replies has no hash, and then there is nothing to keep the same.
    if plan.reply_tokens_hash().is_none_or(|current| current == *stored) {
        return Ok(());
    }

    let model = display_path(plan.model.name().unwrap_or_default().as_ref());
    Err(input_error!(
        "the vocabulary or the stop tokens of {model} have changed since this run began, so it cannot go on"
    )
    .note(format_args!("Put back its tokenizer, chat template and generation_config.json, {START_AGAIN}")))
}

/// Refuses a plan whose teachers on this machine have other files than when the run began.
fn ensure_same_teachers(record: &Record, plan: &RunPlan) -> Result<()> {
    let Some(stored) = record.inputs.get("teacher") else { return Ok(()) };
    if input_digests(&plan.experiment).get("teacher") == Some(stored) {
        return Ok(());
    }

    Err(input_error!("a teacher's model or adapter has changed since this run began, so it cannot go on")
        .note(format_args!("Put its files back, {START_AGAIN}")))
}

/// Refuses changes with which the run would no longer be the same run.
fn ensure_resumable(stored: &Experiment, wanted: &Experiment) -> Result<()> {
    for change in changes(stored, wanted) {
        if !keys::resumable().contains(&change.key.as_str()) {
            bail!(
                "a run cannot go on with another `{}`; a resume can change only the keys that apply during a run, and {}",
                change.key,
                list(keys::resumable())
            );
        }
    }

    let rows = stored.train.rows_in_a_step();
    if wanted.train.rows_in_a_step() != rows {
        bail!("`train_batch_size` times `gradient_accumulation_steps` must stay {rows} for the run to go on");
    }
    Ok(())
}

/// The names of those of the wanted `eval_sets` that the run does not have with the same settings.
fn new_eval_sets(record: &Record, wanted: &Experiment) -> Vec<String> {
    let stored_sets = record.setting("eval_sets");
    let wanted_sets = flatten(wanted).swap_remove("eval_sets").unwrap_or_default();
    let names = wanted.train.eval_sets.keys();
    names.filter(|name| stored_sets[name] != wanted_sets[name]).cloned().collect()
}

/// Refuses a plan whose loaded base weights differ from those that the run has been trained on.
pub fn ensure_same_weights(record: &Record, plan: &RunPlan) -> Result<()> {
    if record.weights_checksum.is_none() || record.weights_checksum == plan.model.weights_checksum() {
        return Ok(());
    }

    let model = display_path(plan.model.name().unwrap_or_default().as_ref());
    Err(input_error!("the weights of {model} have changed since this run began, so it cannot go on")
        .note(format_args!("Put the old weights back, {START_AGAIN}")))
}

/// Refuses a plan whose reward programs are not those that `run` has been trained with. A run cannot keep a copy of a
/// program, as it does of its other inputs.
pub fn ensure_same_reward_programs(run: &Path, plan: &RunPlan) -> Result<()> {
    let record = Record::stored(run)?;
    let current = digest_programs(&plan.experiment.train)?;
    let Some(file) = first_changed_file(&record.reward_programs, &current) else {
        return Ok(());
    };

    let resume = format!("loradeck resume {} --accept-changed-rewards", shell_word(&display_path(run)));
    Err(input_error!("the reward program's file {} has changed since this run began", quote(file))
        .note(format_args!("Put it back, or go on with the new rewards and choose the best checkpoint anew: {resume}")))
}
