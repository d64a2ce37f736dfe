//! Runs a model with adapters outside training: the losses of a batch, generation, and the passes of a slider's preview.

mod adapted_model;
mod adapter_loading;
mod cached_forward;
mod constraint;
mod decoder;
mod divergence;
mod model_name;
mod probe;
mod prompt_format;
mod score;
#[cfg(test)]
mod tests;

pub use adapted_model::{AdaptedModel, LiveAdapter};
pub use constraint::{CallRule, Constraint, ContentRule, ReplyRule};
pub use decoder::{
    Finish, MAX_ROWS, Reply, ReplyStream, Request, Sampling, SharedDecoder, Update, generate_in_order, generate_one,
};
pub use divergence::TeacherStates;
pub use model_name::is_same_model;
pub use probe::{Assessment, Predictions, Probe};
pub use prompt_format::{PromptFormat, template_file_of};
pub use score::{LossSum, PairLosses, Runner};
