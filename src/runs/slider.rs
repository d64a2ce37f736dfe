//! Recognises the adapter of a slider from words, which is one whose run has `objective: slider`.

use std::path::PathBuf;

use super::{record::Record, run_of};
use crate::config::SliderSentences;

/// What a slider's run has recorded.
pub struct SliderRun {
    pub sentences: SliderSentences,
    /// The system prompt that the sentences have followed.
    pub system_prompt: Option<String>,
    /// The train file that the run was made from.
    pub train_file: Option<PathBuf>,
}

impl SliderRun {
    /// The run of the adapter at `path`, if that is a slider from words.
    pub fn of_adapter(path: &str) -> Option<Self> {
        let record = Record::stored(&run_of(path.as_ref())?).ok()?;
        let sentences = serde_json::from_value(record.setting("slider")).ok()?;
        let system_prompt = record.setting("system_prompt").as_str().map(String::from);
        Some(Self { sentences, system_prompt, train_file: record.experiment })
    }
}
