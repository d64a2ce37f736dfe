//! A model's tokenizer, with its chat templates and special tokens.
//!
//! `opening` reads a pretrained model's, and `byte_level` makes the one for a model that is trained from scratch.

mod added_text;
mod byte_level;
mod chat_templates;
mod class;
mod config;
mod definition;
mod opening;
mod stored_decoder;
#[cfg(test)]
mod tests;
mod tokens;

pub(super) use added_text::keep_added_text;
pub use chat_templates::{EXTRA_TEMPLATES, read_template};
pub(super) use definition::{RowsByDigests, TOKENIZER_CONFIG, TOKENIZER_JSON, id_count};
pub use definition::{TOKENIZER_FILES, Tokenizer};
pub use tokens::SpecialToken;
