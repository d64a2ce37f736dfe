//! The reply that a model should give to one of a dataset's sequences.
//!
//! A sequence that has been cut may hold only the start of it. A reply that is right would go on from there, so the
//! dataset keeps the whole beside the sequence.

use serde::{Deserialize, Serialize};

use super::{dataset::Dataset, encoder::Encoder, sequence::Sequence};

/// All of a reply of which a sequence has only the start.
#[derive(Clone, Serialize, Deserialize)]
pub struct WholeReply {
    text: String,
    tokens: usize,
}

impl WholeReply {
    /// The last reply of `kept`, if that is longer in the `whole` sequence from which it was cut.
    pub(super) fn of(kept: Sequence, whole: Sequence, encoder: &Encoder) -> Option<Self> {
        // The pairs end with the last reply of `kept`, although `whole` may have later ones.
        let (kept_reply, reply) = kept.replies().into_iter().zip(whole.replies()).next_back()?;
        if reply.len() == kept_reply.len() {
            return None;
        }
        Some(Self { tokens: reply.len(), text: encoder.tokenizer.decode(&whole.ids()[reply]) })
    }
}

impl Dataset {
    /// The text that the model should reply with to the sequence with this index.
    pub fn reference(&self, index: usize, encoder: &Encoder) -> String {
        if let Some(whole) = self.whole_reply(index) {
            return whole.text.clone();
        }
        let sequence = self.sequence(index);
        encoder.tokenizer.decode(&sequence.ids()[sequence.reply()])
    }

    /// The most tokens to generate for a comparison with [`Self::reference`], which is twice its length and 16 more.
    /// For a plain text that has no end, it is just its length.
    pub fn reply_limit(&self, index: usize, encoder: &Encoder) -> usize {
        let sequence = self.sequence(index);
        let reply = sequence.reply();

        // A plain text that has been cut or split goes on, and so would a reply that is right.
        let has_stopped = encoder.stops.contains(&sequence.id(reply.end - 1));
        if !sequence.has_prompt() && !has_stopped {
            return reply.len();
        }
        let reference_tokens = self.whole_reply(index).map_or(reply.len(), |whole| whole.tokens);
        2 * reference_tokens + 16
    }

    fn whole_reply(&self, index: usize) -> Option<&WholeReply> {
        self.whole_replies.get(&self.stored_index(index))
    }
}
