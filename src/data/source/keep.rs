//! Loads the rows on which `keep` holds a model to its base: the user's, or else the built-in general prompts.

use crate::{
    config::{ObjectiveName, TrainConfig},
    data::{
        general,
        read::Reader,
        tokens::{Dataset, Encoder},
    },
    error::Result,
    report::Reporter,
};

/// The rows, if the config keeps the base. They get the chat template and nothing else of the experiment's format, since
/// under its system prompt a general question would be a row of its task.
pub fn load_keep_rows(config: &TrainConfig, encoder: &Encoder, reporter: &dyn Reporter) -> Result<Option<Dataset>> {
    if !config.keeps_base() {
        return Ok(None);
    }

    let mut plain = TrainConfig {
        objective: ObjectiveName::Distill,
        teacher: None,
        slider: None,
        system_prompt: None,
        columns: None,
        train_on_inputs: false,
        long_rows: None,
        ..config.clone()
    };
    let file = if let Some(file) = &config.keep_prompts {
        file.clone()
    } else {
        // The built-in prompts are short, and a limit that suits the task's rows may be shorter still.
        plain.max_seq_length = None;
        if encoder.has_system_role() {
            general::file_for_keeping()?
        } else {
            general::folder()?.join(general::TRAINING_FILE)
        }
    };

    let encoder = Encoder::new(&encoder.tokenizer, &plain, encoder.now)?;
    let no_limit = None;
    let loaded = Dataset::of_file(&file, no_limit, &Reader::new(&plain), &plain, &encoder, reporter);
    loaded.map(Some).map_err(|error| error.within("`keep_prompts`"))
}
