//! The replies that a model should give to one of a dataset's sequences.
//!
//! A sequence that has been cut may hold only the start of its last reply. A reply that is right would go on from there,
//! so the dataset keeps the whole beside the sequence.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{dataset::Dataset, encoder::Encoder, sequence::Sequence};
use crate::data::{ReplyParts, ReplyReader};

/// All of a reply of which a sequence has only the start.
#[derive(Clone, Serialize, Deserialize)]
pub struct WholeReply {
    /// Its text, with the markers of its parts.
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
        Some(Self { tokens: reply.len(), text: encoder.text_with_markers(&whole.ids()[reply]) })
    }
}

/// One reply of a sequence, with which a model's own is compared.
#[derive(Clone, Debug, Default)]
pub struct Reference {
    pub parts: ReplyParts,
    /// How many of the sequence's first tokens are its prompt.
    pub prompt_tokens: usize,
    pub tokens: usize,
    /// Whether it is a piece of a plain text that has been cut or split. A reply that is right would go on too.
    pub goes_on: bool,
    /// Whether it only stands for the missing reply of a row that is a prompt. Nothing is compared with it.
    pub is_absent: bool,
}

impl Reference {
    /// The most tokens to generate for a comparison with it, apart from reasoning. That is twice its length and 16 more.
    pub fn answer_limit(&self) -> usize {
        if self.goes_on { self.tokens } else { 2 * self.tokens + 16 }
    }

    pub fn has_calls(&self) -> bool {
        !self.parts.tool_calls.is_empty()
    }

    /// Whether it has a text to compare. One that is blank counts, unless it is absent or calls a tool in its place.
    pub fn has_text(&self) -> bool {
        !self.is_absent && (!self.has_calls() || !self.parts.content.trim().is_empty())
    }
}

impl Dataset {
    /// A reader for a reply to a `prompt` from the sequence with this index. It knows the tools of that sequence's row.
    pub fn reply_reader(&self, index: usize, prompt: &[u32], encoder: &Encoder) -> ReplyReader {
        let mut reader = encoder.reply_reader(prompt);
        if let Some(tools) = self.tools.of(self.row_of(index)) {
            reader.set_tools(tools.into());
        }
        reader
    }

    /// The replies that are judged of the sequence with this index, in order. That is its last, and if it calls a tool
    /// anywhere, all the earlier ones too, since a call is seldom what ends a conversation.
    pub fn references(&self, index: usize, encoder: &Encoder) -> Vec<Reference> {
        let sequence = self.sequence(index);
        let ids = sequence.ids();

        let last_reply = sequence.reply();
        let goes_on = !sequence.has_prompt() && !encoder.ends_with_stop(&ids[..last_reply.end]);
        let mut last = Reference { goes_on, ..self.reference_at(index, &ids, last_reply, encoder) };
        if let Some(whole) = self.whole_replies.get(&self.stored_index(index)) {
            last.parts = self.reply_reader(index, &ids[..last.prompt_tokens], encoder).read_whole(&whole.text);
            last.tokens = whole.tokens;
        }

        let mut earlier = sequence.replies();
        earlier.pop();
        let mut references: Vec<_> =
            earlier.into_iter().map(|reply| self.reference_at(index, &ids, reply, encoder)).collect();
        if !last.has_calls() && !references.iter().any(Reference::has_calls) {
            references.clear();
        }
        references.push(last);
        references
    }

    /// The last reply of the [rejected side](Self::rejected) of the sequence with this index.
    pub fn rejected_reply(&self, index: usize, encoder: &Encoder) -> Option<ReplyParts> {
        let rejected = self.rejected(index)?;
        Some(self.reference_at(index, &rejected.ids(), rejected.reply(), encoder).parts)
    }

    /// Reads one `reply` among the `ids` of either side of the sequence with this index.
    fn reference_at(&self, index: usize, ids: &[u32], reply: Range<usize>, encoder: &Encoder) -> Reference {
        let text = encoder.text_with_markers(&ids[reply.clone()]);
        let parts = self.reply_reader(index, &ids[..reply.start], encoder).read_whole(&text);
        let is_absent = encoder.is_missing_reply(&parts);
        Reference { parts, prompt_tokens: reply.start, tokens: reply.len(), goes_on: false, is_absent }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::data::{
        Content,
        examples::{self, EXAMPLES, JSON_IN_TAGS, MARKED_STRINGS},
        message,
        row::Record,
    };

    /// The parts of all the references of a conversation.
    fn references_of(messages: Vec<Record>, encoder: &Encoder) -> Vec<ReplyParts> {
        let encoded = encoder.encode(&Content::Chat { messages, tools: None, first_trained: 0 }).unwrap();
        let mut data = Dataset { whole_replies: encoded.whole_replies.clone(), ..Dataset::default() };
        for sequence in encoded.sequences() {
            data.push_sequence(sequence, 0);
        }
        (0..data.len()).flat_map(|index| data.references(index, encoder)).map(|reference| reference.parts).collect()
    }

    #[test]
    fn the_calls_before_an_answer_are_judged_in_every_family() {
        let call: ReplyParts =
            serde_json::from_value(json!({"tool_calls": [{"name": "note", "arguments": {"count": 2}}]})).unwrap();
        let answer = ReplyParts { reasoning: "It worked.".into(), content: "Noted.".into(), tool_calls: Vec::new() };
        let messages = [
            message("user", "Note 2."),
            call.to_chat_message(None),
            message("tool", "ok"),
            answer.to_chat_message(None),
        ];
        for example in EXAMPLES {
            let references = references_of(messages.to_vec(), &example.encoder(&[]));
            assert_eq!(references, [call.clone(), answer.clone()], "{}", example.name);
        }

        let small_talk = ["user", "assistant", "user", "assistant"].map(|role| message(role, "Hi"));
        assert_eq!(references_of(small_talk.into(), &JSON_IN_TAGS.encoder(&[])).len(), 1);
    }

    /// The reference of each of these replies to a question with these tools, after a run has stored them.
    fn stored_references(rows: &[(&ReplyParts, Option<Value>)], encoder: &Encoder) -> Vec<ReplyParts> {
        let mut data = Dataset::default();
        for (row, (reply, tools)) in rows.iter().enumerate() {
            let messages = vec![message("user", "Well?"), reply.to_chat_message(None)];
            let content = Content::Chat { messages, tools: tools.clone(), first_trained: 0 };
            data.push_sequence(encoder.encode(&content).unwrap().sequences().last().unwrap(), row);
            data.tools.push(row, &content);
        }

        let stored = Dataset::from_bytes(&data.to_bytes().unwrap()).unwrap();
        (0..stored.len()).map(|index| stored.references(index, encoder).remove(0).parts).collect()
    }

    #[test]
    fn a_reference_is_read_by_the_tools_of_its_row() {
        let call: ReplyParts =
            serde_json::from_value(json!({"tool_calls": [{"name": "note", "arguments": {"text": "3.10"}}]})).unwrap();
        let calling = (&call, Some(examples::tools()));
        let encoder = examples::PARAMETERS_IN_TAGS.encoder(&[]);
        assert_eq!(stored_references(&[calling.clone(), calling.clone()], &encoder), [call.clone(), call.clone()]);

        let answer = ReplyParts { content: r#"{"name": "note", "parameters": {}}"#.into(), ..ReplyParts::default() };
        let encoder = examples::BARE_JSON.with_prompt("<|model|>").encoder(&[]);
        let references = stored_references(&[calling.clone(), (&answer, None), calling], &encoder);
        assert_eq!(references, [call.clone(), answer, call]);
    }

    #[test]
    fn a_reference_that_is_cut_in_its_reasoning_keeps_all_its_parts() {
        let reply = ReplyParts { reasoning: ["Hm."; 20].join(" "), content: "Yes.".into(), tool_calls: Vec::new() };
        for example in [MARKED_STRINGS, examples::PARAMETERS_IN_TAGS, examples::CHANNELS] {
            let messages = vec![message("user", "Well?"), reply.to_chat_message(None)];
            let references = references_of(messages, &example.encoder(&["max_seq_length=50"]));
            assert_eq!(references, std::slice::from_ref(&reply), "{}", example.name);
        }
    }

    #[test]
    fn a_whole_reply_that_a_run_has_stored_is_read_into_parts() {
        let encoder = JSON_IN_TAGS.encoder(&[]);
        let stored = json!({"0": {"text": "<think>\nHm.\n</think>\n\nYes.", "tokens": 12}});
        let mut data = Dataset { whole_replies: serde_json::from_value(stored).unwrap(), ..Dataset::default() };
        data.push_sequence(crate::data::OwnedSequence::new(&[1, 2], &[3]).as_sequence(), 0);

        let reference = data.references(0, &encoder).remove(0);
        assert_eq!(reference.parts.content, "Yes.");
        assert_eq!(reference.answer_limit(), 40);
    }
}
