//! Digests of what a dataset's figures are measured on, by which two runs are known to be comparable.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{dataset::Dataset, sequence::Sequence};
use crate::files::hex;

/// Runs store these, so what they cover must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowDigests {
    /// Which rows are scored, whatever tokens they have.
    pub rows: String,
    /// The tokens of their replies. Another system prompt, or another date in the template, leaves these the same.
    pub replies: String,
}

impl Dataset {
    /// `noise` says how its prompts were made from clean sentences, which the ids of its rows do not.
    pub fn digests(&self, noise: &str) -> RowDigests {
        // The order of the rows changes no figure, so each digest is of sorted values.
        let mut row_ids = Vec::new();
        let mut replies = Vec::new();
        for index in 0..self.len() {
            row_ids.push(self.row_ids[self.row_of(index)]);

            let mut reply = Sha256::new();
            hash_reply(self.sequence(index), &mut reply);
            if let Some(rejected) = self.rejected(index) {
                hash_reply(rejected, &mut reply);
            }
            replies.push(reply.finalize());
        }
        row_ids.sort_unstable();
        // A row has several sequences with one template, and a single one with another.
        row_ids.dedup();
        replies.sort_unstable();

        let mut rows_hash = Sha256::new_with_prefix(noise);
        for id in row_ids {
            rows_hash.update(id.to_le_bytes());
        }
        let mut replies_hash = Sha256::new();
        for reply in replies {
            replies_hash.update(reply);
        }
        RowDigests { rows: hex(&rows_hash.finalize()), replies: hex(&replies_hash.finalize()) }
    }
}

fn hash_reply(sequence: Sequence, hash: &mut Sha256) {
    let mut bytes = Vec::new();
    for position in 0..sequence.len() {
        if sequence.is_in_reply(position) {
            bytes.extend(sequence.id(position).to_le_bytes());
        }
    }
    hash.update((bytes.len() as u64).to_le_bytes());
    hash.update(bytes);
}
