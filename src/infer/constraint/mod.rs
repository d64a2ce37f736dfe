//! Holds a reply to a JSON Schema, a regular expression, a list of choices, or calls of some tools.
//!
//! A [`ReplyRule`] says what is wanted. `grammar` writes that in the markers of the model's family, with room for
//! reasoning before it. llguidance compiles the grammar, and then says before each token which ones may come next.

mod call_grammar;
mod compiled;
mod grammar;
mod lark;
mod rule;
#[cfg(test)]
mod tests;
mod thought_starts;
mod vocabulary;

pub use compiled::{Constraint, RowConstraint};
pub use rule::{CallRule, ContentRule, ReplyRule};
