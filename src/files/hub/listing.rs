//! What the hub says of one revision of a data set: its commit, its files, and the settings on its card.

use std::io::{BufReader, Read};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The most bytes of the hub's answer that are read.
const MAX_BYTES: u64 = 1 << 28;

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub commit: String,
    /// The paths of all its files, sorted.
    pub files: Vec<String>,
    /// The YAML at the top of its README.
    pub card: Value,
}

impl Listing {
    pub(super) fn parse(answer: impl Read) -> Option<Self> {
        let reader = BufReader::new(answer.take(MAX_BYTES));
        let mut answer: Value = serde_json::from_reader(reader).ok()?;

        let mut files = Vec::new();
        for sibling in answer["siblings"].as_array()? {
            files.push(sibling["rfilename"].as_str()?.to_owned());
        }
        files.sort();

        let commit = answer["sha"].as_str()?.to_owned();
        Some(Self { commit, files, card: answer["cardData"].take() })
    }
}
