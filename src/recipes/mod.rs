//! Turns a recipe for Axolotl, LLaMA-Factory or TRL into an experiment that means the same.
//!
//! A tool's reader takes keys out of the recipe as it translates them, and fills in that tool's defaults. Every key ends in
//! one of the report's three lists. One that no reader takes, and that is not known to be harmless, counts as not supported,
//! so nothing that changes the numbers is dropped in silence.
//!
//! What a tool does also depends on the model and the rows. So each reader ends by opening those, to fit the `targets`
//! and to report the `differences` that no key shows.

mod axolotl;
mod axolotl_data;
mod axolotl_pairs;
mod axolotl_prompts;
mod axolotl_steps;
mod differences;
mod import;
mod leftovers;
mod llama_factory;
mod llama_factory_data;
mod llama_factory_template;
mod loaded;
mod mended_rows;
mod other_kinds;
mod report;
mod router_loss;
mod section;
mod sources;
mod targets;
mod train_file;
mod trainer_arguments;
mod trl;
mod trl_data;

use std::path::Path;

use serde_json::{Map, Value};

pub use self::import::{Imported, NewFile};
use self::{import::Import, section::Given};
use crate::{
    config::{Source, Tool},
    error::{Result, input_error},
    report::Reporter,
    text::display_path,
};

/// Reads the recipe in `file`, for an experiment whose train.yaml will be in `folder`. `model` replaces the recipe's.
pub fn import(file: &Path, folder: &Path, model: Option<String>, reporter: &dyn Reporter) -> Result<Imported> {
    let source = Source::read(file)?;
    let recipe = match source.value_in_python()? {
        Value::Object(keys) => keys,
        _ => Map::new(),
    };
    let Some(tool) = Tool::of_recipe(&recipe) else {
        let error = input_error!("{} is not a recipe for Axolotl, LLaMA-Factory or TRL", display_path(file));
        return Err(error.note(
            "Axolotl's has `base_model` and `datasets`. The others have `model_name_or_path`, with `dataset` for LLaMA-Factory and `dataset_name` for TRL.",
        ));
    };

    let mut import = Import::new(tool, recipe, file, folder, model);
    // No tool trains a token's embedding unless its recipe says so.
    import.set(&Given::absent("unlearned tokens"), "train_unlearned_tokens", false);

    let outcome = match tool {
        Tool::Axolotl => axolotl::read(&mut import, reporter),
        Tool::LlamaFactory => llama_factory::read(&mut import, reporter),
        Tool::Trl => trl::read(&mut import, reporter),
    };
    outcome.map_err(|error| source.locate(error))?;
    import.finish()
}
