//! Builds OpenAI's response objects from the decoder's updates: one whole object, or the chunks of a stream.
//!
//! Each update becomes a [`Piece`] of one choice. A stream has a chunk for each piece, and a whole response joins them.

mod log_probs;
mod message;
mod piece;
mod responder;

pub use piece::Piece;
pub use responder::Responder;
