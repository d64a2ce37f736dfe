//! The decoder, which generates for many rows at once. Rows join and leave between its steps.
//!
//! Each row has its own adapters, scales and sampling, and its reply does not depend on the other rows. A row can have
//! a draft of its reply verified, give its prompt's log-probabilities, or only be scored. `batch` is the decoder itself,
//! `turns` decides which rows a step takes, `plan` what it computes of them, `in_order` runs a whole list of requests, and
//! `shared` lets several jobs use one decoder.

mod batch;
mod in_order;
mod plan;
mod reply_text;
mod request;
mod row;
mod shared;
#[cfg(test)]
mod tests;
mod turns;

pub use batch::Decoder;
pub use in_order::{generate_in_order, generate_one};
pub use request::{Finish, Reply, Request, RowId, Sampling, Update};
pub use shared::{ReplyStream, SharedDecoder};
pub use turns::MAX_ROWS;
