//! Copies a new run's inputs into its folder, so that it can be resumed after the originals have changed.

use std::path::Path;

use crate::{
    adapter::file::{AdapterFiles, PROMPT_FORMAT},
    error::Result,
    files::{self, Staged, write_atomic, write_json},
    model::MODULES,
    report::Silent,
    runs,
    train::plan::RunPlan,
};

/// Writes the config, the prompt format, and any prepared data, tokenizer, template file and `init_adapter`.
pub fn write_inputs(plan: &RunPlan, run: &Path) -> Result<()> {
    plan.experiment.write(&run.join(runs::CONFIG))?;
    write_json(&run.join(runs::CONFIG).join(PROMPT_FORMAT), &plan.prompt_format())?;
    plan.corpus.copy_prepared(&run.join(runs::DATA))?;
    if let Some(template) = &plan.corpus.encoder.own_template {
        write_atomic(&run.join(runs::TEMPLATE), template)?;
    }
    if plan.experiment.train.tokenizer.is_some() {
        plan.model.tokenizer.write_if_changed(&run.join(runs::TOKENIZER))?;
    }
    if let Some(source) = &plan.experiment.train_at_commits().init_adapter {
        copy_init_adapter(source, plan, run)?;
    }
    Ok(())
}

/// Copies the adapter at `source`, with the tokenizer and any new modules that were trained with it.
fn copy_init_adapter(source: &str, plan: &RunPlan, run: &Path) -> Result<()> {
    let staged = Staged::folder(&run.join(runs::INITIAL))?;
    let place = runs::adapter_path(source)?;
    AdapterFiles::find(&place, &Silent)?.copy_to(&staged.path())?;
    plan.model.tokenizer.write_if_changed(&staged.path())?;

    let modules = Path::new(&place).join(MODULES);
    if modules.exists() {
        files::copy(&modules, &staged.path().join(MODULES))?;
    }
    // Whatever is there already has been left by an earlier attempt to start this run.
    let may_replace = |_: &Path| true;
    staged.merge(may_replace)
}
