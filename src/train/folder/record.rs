//! Creates and writes a run's record, run.json. The type and its reader are in [`crate::runs`].

use std::path::Path;

use jiff::Timestamp;

use super::input_digests::input_digests;
use crate::{
    data::Datasets,
    error::Result,
    eval::rewards::digest_programs,
    files::write_json,
    model::kernel_check::KernelsUsed,
    runs::{FORMAT, Fitted, RECORD, Record, Status},
    train::plan::RunPlan,
};

/// The record of a run that is about to take its first step in the folder `run`, where it has stored `rows`.
pub fn new_record(plan: &RunPlan, run: &Path, rows: Datasets<String>) -> Result<Record> {
    Ok(Record {
        format: FORMAT,
        status: Status::Running,
        name: plan.experiment.name(),
        started: Timestamp::now(),
        version: env!("CARGO_PKG_VERSION").into(),
        device: plan.device(),
        bf16_products: plan.bf16_products.are_chosen,
        kernels: plan.model.compute().ok().map(KernelsUsed::of),
        fitted: Fitted { max_seq_length: plan.corpus.origin.fitted_length, token_rows: plan.token_rows.clone() },
        model_revision: plan.model.base.as_ref().and_then(|base| base.repo.revision()),
        data_revisions: plan.corpus.origin.revisions.clone(),
        commits: plan.experiment.commits.clone(),
        weights_checksum: plan.model.weights_checksum(),
        data_hash: plan.corpus.origin.hash.clone(),
        rows: Some(rows),
        row_digests: Some(plan.corpus.digests(&plan.experiment)),
        inputs: input_digests(&plan.experiment),
        reward_programs: digest_programs(&plan.experiment.train)?,
        reply_tokens_hash: plan.reply_tokens_hash(),
        template_time: plan.corpus.origin.now,
        origin: run.into(),
        experiment: plan.experiment.train_file().map(Into::into),
        step: 0,
        total_steps: plan.schedule().total,
        loss: None,
        best: None,
        baseline: None,
        evaluation: None,
        stopped_early: false,
        format_1: None,
        error: None,
        worker: None,
        settings: crate::config::flatten(&plan.experiment),
    })
}

/// Replaces the run's run.json atomically.
pub fn write_record(run: &Path, record: &Record) -> Result<()> {
    write_json(&run.join(RECORD), record)
}
