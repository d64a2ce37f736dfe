//! A reply's parts, which are its reasoning, its content and its tool calls, and how a model marks them.
//!
//! A [`ReplyFormat`] describes the markers of one family of models, and `template` finds that description by rendering
//! probes. It serves to write a reply for training, to read one with a [`ReplyReader`], and to constrain one.

mod call_format;
mod call_reading;
#[cfg(test)]
pub mod examples;
mod format;
mod markers;
mod parts;
mod reader;
#[cfg(test)]
mod tests;
mod tools;

pub use call_format::{CallBody, CallFormat, Pairs, Strings};
pub use format::{PromptEnd, ReplyFormat, Thought};
pub use markers::{after_marker, pieces, shared_pieces};
pub use parts::{ReplyParts, ToolCall};
pub use reader::{CallPlace, ContentKind, ReplyReader};
pub use tools::{Tool, may_be_string};
