//! Runs a model with adapters outside training: loss on a dataset, generation, text metrics, slider previews, and the
//! search for the best scales.

mod adapted_model;
mod adapter_loading;
mod cached_forward;
mod decoder;
mod probe;
mod prompt_format;
mod score;
mod single_row;
#[cfg(test)]
mod tests;
mod text_metrics;
mod tune;
mod tune_result;

pub use adapted_model::{AdaptedModel, LiveAdapter};
pub use decoder::{
    Decoder, Finish, MAX_ROWS, Reply, Request, RowId, Sampling, Update, generate_in_order, generate_one,
};
pub use probe::{Baseline, Probe};
pub use prompt_format::{PromptFormat, template_file_of, typed_prompt_warning, warn_of_other_prompts};
pub use score::{LossSum, Runner, Scores};
pub use single_row::SingleRow;
pub use text_metrics::{TextCounts, TextMetrics, reference_text, reply_request};
pub use tune::{Search, SearchSet, TuneProgress, spread};
pub use tune_result::TuneResult;
