//! The version handshake, and the parsing of one line of the socket.

use serde::{Deserialize, Serialize};

/// The crate's version and the protocol's number. A viewer refuses a worker whose version differs in either, because it
/// would otherwise skip the events that it cannot parse. Raise the number whenever the JSON of a message changes.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+protocol.14");

/// The first line that a worker sends. Its shape must never change, so that any two versions can recognise each other.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
}

/// Parses one line of JSON with no limit on nesting, since a graph's tree may be deeper than serde_json's default.
pub fn parse<T: serde::de::DeserializeOwned>(line: &str) -> serde_json::Result<T> {
    let mut reader = serde_json::Deserializer::from_str(line);
    reader.disable_recursion_limit();
    T::deserialize(&mut reader)
}
