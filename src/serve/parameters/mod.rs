//! Turns the JSON of a completion request into rows for the decoder.
//!
//! Each field is taken out as it is used. Any that is left over and asks for something is refused by name, so that no
//! option is ignored in silence. `completion` has the steps in their order.

mod chat;
mod completion;
mod context;
mod fields;
mod fitting;
mod history;
mod omissions;
mod rule;
mod sampling;
mod text;
mod tools;

pub use completion::Completion;
pub use text::Echo;
