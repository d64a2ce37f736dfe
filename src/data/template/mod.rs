//! Renders conversations with a chat template, and finds the parts of that text which are trained.
//!
//! `chat_template` runs Jinja as transformers does, with `rewrite` for the syntax that minijinja lacks and the
//! `python_` modules for what Python would do. `render` renders each reply after its own prompt, once `dialect` has put
//! the messages in the form that the template reads. `reasoning` restores what the template drops from a reply, and
//! `omissions` finds whatever else it drops. `reply_probes` finds the markers by which a reply is read.

mod call_probes;
mod calls_in_content;
mod chat_template;
mod conversation;
mod dialect;
mod omissions;
mod python_compat;
mod python_json;
mod python_strings;
mod reasoning;
mod render;
mod reply_probes;
mod rewrite;
mod thinking;

#[cfg(test)]
pub use chat_template::{ChatTemplate, Ending};
pub use conversation::TemplateInput;
pub use python_json::dumps;
pub use reasoning::split_reasoning;
pub use render::{ChatRenderer, RenderedRow, TextWithSpans, Texts};
pub use thinking::{ENABLE_THINKING, is_thinking_off_by_default};

/// The template that `chat_template: chatml` means.
pub const CHATML: &str = include_str!("chatml.jinja");
