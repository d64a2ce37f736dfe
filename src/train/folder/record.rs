//! Creates and writes a run's record, run.json. The type and its reader are in [`crate::runs`].

use std::path::Path;

use jiff::Timestamp;

use crate::{
    error::Result,
    files::write_json,
    model::kernel_check::KernelsUsed,
    runs::{FORMAT, RECORD, Record, Status},
    train::job::Job,
};

/// The record of a run that is about to take its first step in the folder `run`.
pub fn new_record(job: &Job, run: &Path) -> Record {
    Record {
        format: FORMAT,
        status: Status::Running,
        name: job.experiment.name(),
        started: Timestamp::now(),
        version: env!("CARGO_PKG_VERSION").into(),
        device: job.device(),
        bf16_products: job.bf16_products.are_chosen,
        kernels: job.model.compute().ok().map(KernelsUsed::of),
        model_revision: job.model.base.as_ref().and_then(|base| base.repo.revision()),
        data_revisions: job.corpus.revisions.clone(),
        weights_checksum: job.model.weights_checksum(),
        data_hash: job.corpus.hash.clone(),
        token_hash: Some(job.corpus.token_hash.clone()),
        template_time: job.corpus.now,
        origin: run.into(),
        experiment: job.experiment.file().map(Into::into),
        step: 0,
        total_steps: job.schedule().total,
        loss: None,
        best: None,
        baseline: None,
        evaluation: None,
        stopped_early: false,
        set_hashes: job.set_hashes(),
        error: None,
        worker: None,
        settings: crate::config::flatten(&job.experiment),
    }
}

/// Replaces the run's run.json atomically.
pub fn write_record(run: &Path, record: &Record) -> Result<()> {
    write_json(&run.join(RECORD), record)
}
