//! Copies a new run's inputs into its folder, so that it can be resumed after the originals have changed.

use std::path::Path;

use crate::{
    adapter::file::{self, AdapterFiles},
    error::Result,
    files::{self, Staged, write_atomic},
    model::MODULES,
    runs,
    train::job::Job,
};

/// Writes the config, any prepared data, tokenizer, template file and `init_adapter`, and the ids of the training rows.
pub fn write_inputs(job: &Job, run: &Path) -> Result<()> {
    job.experiment.write(&run.join(runs::CONFIG))?;
    job.corpus.copy_prepared(&run.join(runs::DATA))?;
    if let Some(template) = &job.corpus.encoder.own_template {
        write_atomic(&run.join(runs::TEMPLATE), template)?;
    }
    if job.experiment.train.tokenizer.is_some() {
        job.model.tokenizer.write_if_changed(&run.join(runs::TOKENIZER))?;
    }
    let ids: Vec<u8> = job.corpus.train.row_ids().iter().flat_map(|id| id.to_le_bytes()).collect();
    write_atomic(&run.join(runs::TRAINED_ROWS), ids)?;
    let Some(source) = &job.experiment.train.init_adapter else { return Ok(()) };
    let staged = Staged::folder(&run.join(runs::INITIAL))?;
    let place = file::adapter_path(source)?;
    AdapterFiles::find(&place, &mut |_| Ok(()))?.copy_to(&staged.path())?;
    job.model.tokenizer.write_if_changed(&staged.path())?;
    let modules = Path::new(&place).join(MODULES);
    if modules.exists() {
        files::copy(&modules, &staged.path().join(MODULES))?;
    }
    staged.merge(|_| true)
}
