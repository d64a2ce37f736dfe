//! A model's tokenizer, with its chat templates and special tokens.

mod chat_templates;
mod config;
mod definition;

pub use chat_templates::{EXTRA_TEMPLATES, read_template};
pub(super) use definition::id_count;
pub use definition::{TOKENIZER_FILES, Tokenizer};
