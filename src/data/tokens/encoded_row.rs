//! Turns a row into token ids and a loss mask. Training, evaluation, previews and the Data view all use this code.
//!
//! The chat template makes a conversation into text with its trained spans. Here that text is tokenized and cut to
//! `max_seq_length`, and a token is trained if it overlaps one of the spans.

use serde_json::Value;

use super::{
    cached_tokenizer::SpecialTokens,
    encoder::Encoder,
    sequence::{FLAGS, INPUT, Sequence, TRAINED},
    shorten::{shorten_sides, shorten_turns},
};
use crate::{
    config::LongRows,
    data::{
        row::{Content, DataRow, Record, RowIssue, message, pair_as_messages},
        template::{RenderedRow, TextWithSpans},
    },
    error::{Result, bail},
};

/// A row's token sequences, and what was noticed while encoding it.
#[derive(Default)]
pub struct EncodedRow {
    /// The sequences that have a trained token, in the representation of [`Sequence`].
    pub(super) sequences: Vec<Vec<u32>>,
    /// For a preference pair, which has one sequence, the rejected side's.
    pub(super) rejected: Option<Vec<u32>>,
    /// Whether the row was truncated at `max_seq_length`.
    pub cut: bool,
    /// Whether it is a long text, whose sequences follow one another.
    pub is_split: bool,
    /// Whether it is left out because it is longer than `max_seq_length`.
    pub is_too_long: bool,
    /// The parts of the row that the chat template did not render, as a warning names them.
    pub omitted_by_template: Vec<&'static str>,
    pub issues: Vec<RowIssue>,
}

impl EncodedRow {
    pub fn sequences(&self) -> impl Iterator<Item = Sequence<'_>> {
        self.sequences.iter().map(|tokens| Sequence(tokens))
    }

    pub fn rejected(&self) -> Option<Sequence<'_>> {
        self.rejected.as_deref().map(Sequence)
    }
}

impl Encoder {
    /// Encodes a row, with both sides if it is a preference pair.
    pub fn encode_row(&self, row: &DataRow) -> Result<EncodedRow> {
        let mut encoded = match &row.rejected {
            Some(rejected) => self.encode_pair(&row.content, rejected)?,
            None => self.encode(&row.content)?,
        };
        if self.has_optional_replies {
            encoded.issues.retain(|issue| *issue != RowIssue::EmptyReply);
        }

        if encoded.cut && self.long_rows == Some(LongRows::Drop) {
            return Ok(EncodedRow { is_too_long: true, ..EncodedRow::default() });
        }
        Ok(encoded)
    }

    /// Encodes a preference pair. If either side has nothing to train, the pair has no sequence.
    fn encode_pair(&self, chosen: &Content, rejected: &Content) -> Result<EncodedRow> {
        let mut encoded = self.encode_unshortened(chosen)?;
        let mut rejected_side = self.encode_unshortened(rejected)?;
        if encoded.sequences.len() > 1 || rejected_side.sequences.len() > 1 {
            bail!("each side of a pair must be one reply, and the chat template makes several of this one");
        }
        encoded.cut |= rejected_side.cut;

        let (Some(mut chosen_tokens), Some(mut rejected_tokens)) =
            (encoded.sequences.pop(), rejected_side.sequences.pop())
        else {
            return Ok(encoded);
        };
        if chosen_tokens.len().max(rejected_tokens.len()) > self.max_seq_length {
            shorten_sides([&mut chosen_tokens, &mut rejected_tokens], self.max_seq_length);
            encoded.cut = true;
        }
        if !has_trained_token(&chosen_tokens) || !has_trained_token(&rejected_tokens) {
            return Ok(encoded);
        }

        if chosen_tokens == rejected_tokens {
            let issue = if encoded.cut && rejected != chosen { RowIssue::EqualAfterCut } else { RowIssue::EqualSides };
            encoded.issues.push(issue);
        }
        encoded.sequences.push(chosen_tokens);
        encoded.rejected = Some(rejected_tokens);
        Ok(encoded)
    }

    /// Encodes the content of a row that is no preference pair.
    pub fn encode(&self, content: &Content) -> Result<EncodedRow> {
        let mut encoded = self.encode_unshortened(content)?;
        let Some(first_long) = encoded.sequences.iter().position(|tokens| tokens.len() > self.max_seq_length) else {
            return Ok(encoded);
        };

        // Any later sequence is a later reply of the same conversation, for which no room is left.
        let shortened = shorten_turns(&encoded.sequences[first_long], self.max_seq_length);
        encoded.sequences.truncate(first_long);
        if has_trained_token(&shortened) {
            encoded.sequences.push(shortened);
        }
        encoded.cut = true;
        Ok(encoded)
    }

    /// Whether `long_rows: shorten` applies. A plain text has no prompt to shorten, so it only loses its end.
    fn is_shortened(&self, content: &Content) -> bool {
        self.long_rows == Some(LongRows::Shorten) && !matches!(content, Content::Text(_))
    }

    /// Encodes a row's content, or one side of a pair. Only sequences that are yet to be shortened can be too long.
    fn encode_unshortened(&self, content: &Content) -> Result<EncodedRow> {
        // A chat template writes BOS itself. A plain text never goes through one.
        match content {
            Content::Text(text) => self.encode_texts(content, self.join_plain("", text)?, SpecialTokens::Add),
            Content::Pair { system: None, prompt, completion } if !self.has_template() => {
                self.encode_texts(content, self.join_plain(prompt, completion)?, SpecialTokens::Add)
            }
            Content::Pair { system, prompt, completion } => {
                let mut messages = Vec::new();
                if let Some(system) = system {
                    messages.push(message("system", system));
                }
                messages.extend(pair_as_messages(prompt, completion));

                let first_trained = 0;
                let rendered = self.render_conversation(messages, None, first_trained)?;
                self.encode_texts(content, rendered, SpecialTokens::Omit)
            }
            Content::Chat { messages, tools, first_trained } => {
                let rendered = self.render_conversation(messages.clone(), tools.as_ref(), *first_trained)?;
                self.encode_texts(content, rendered, SpecialTokens::Omit)
            }
        }
    }

    /// Tokenizes the texts that `content` has been `rendered` as.
    fn encode_texts(&self, content: &Content, rendered: RenderedRow, specials: SpecialTokens) -> Result<EncodedRow> {
        let mut encoded = EncodedRow {
            cut: rendered.cut,
            is_split: self.long_rows == Some(LongRows::Split) && matches!(content, Content::Text(_)),
            omitted_by_template: rendered.omitted_by_template,
            issues: rendered.issues,
            ..EncodedRow::default()
        };
        if content.has_empty_reply() {
            encoded.issues.insert(0, RowIssue::EmptyReply);
        }

        let is_kept_whole = encoded.is_split || self.is_shortened(content);
        let limit = if is_kept_whole { usize::MAX } else { self.max_seq_length };
        let part_length = if encoded.is_split { self.max_seq_length } else { limit };
        for TextWithSpans { text, trained } in rendered.texts {
            let tokenized = if self.tokenizes_apart {
                self.tokenize_apart(&text, &trained, specials, limit)?
            } else {
                self.tokenize(&text, &trained, specials, limit)?
            };
            encoded.cut |= tokenized.cut;
            if self.has_duplicate_bos_or_stop(&tokenized.ids) {
                encoded.issues.push(RowIssue::DuplicateBosOrStop);
            }

            // Only a text that is split has more than one part.
            for part in tokenized.ids.chunks(part_length) {
                let sequence = self.sequence_of(part);
                if has_trained_token(&sequence) {
                    encoded.sequences.push(sequence);
                }
            }
        }
        Ok(encoded)
    }

    /// Some tokens of a text as a sequence of their own, with its final loss mask.
    fn sequence_of(&self, tokens: &[u32]) -> Vec<u32> {
        let mut sequence = tokens.to_vec();
        if self.trains_inputs {
            for token in &mut sequence {
                if *token & TRAINED == 0 {
                    *token |= TRAINED | INPUT;
                }
            }
        }
        // Nothing comes before the first token to predict it.
        sequence[0] &= !FLAGS;
        sequence
    }

    /// Renders a conversation's replies, up to the first whose prompt is longer than `max_seq_length`.
    fn render_conversation(
        &self,
        messages: Vec<Record>,
        tools: Option<&Value>,
        first_trained: usize,
    ) -> Result<RenderedRow> {
        const TYPICAL_BYTES_PER_TOKEN: usize = 4;

        // To save time, a prompt's tokens are first counted when its bytes suggest that it is too long, and after that
        // only when its bytes have doubled. The `min` keeps the product from overflowing.
        let mut next_check_bytes = TYPICAL_BYTES_PER_TOKEN * self.max_seq_length.min(1 << 30);
        let mut was_too_long = false;
        let is_too_long = |prompt: &str| -> Result<bool> {
            if was_too_long || prompt.len() <= next_check_bytes {
                return Ok(was_too_long);
            }
            next_check_bytes = 2 * prompt.len();
            let tokenized = self.tokenize(prompt, &[], SpecialTokens::Omit, self.max_seq_length)?;
            was_too_long = tokenized.cut;

            // The first prompt that is too long may still be shortened to make room for its reply.
            Ok(was_too_long && self.long_rows != Some(LongRows::Shorten))
        };
        self.renderer()?.training_texts(messages, tools, first_trained, is_too_long)
    }

    /// Joins a prompt, its completion and EOS with no template. The prompt is not trained.
    fn join_plain(&self, prompt: &str, completion: &str) -> Result<RenderedRow> {
        let Some(eos) = self.tokenizer.eos() else {
            bail!("the tokenizer has no EOS token to end the row with; name one in `eos_token`");
        };
        let text = [prompt, completion, eos].concat();
        let after_prompt = prompt.len()..text.len();
        Ok(RenderedRow { texts: vec![TextWithSpans { text, trained: vec![after_prompt] }], ..RenderedRow::default() })
    }

    /// Whether a sequence starts with BOS twice, or ends with the same stop token twice.
    fn has_duplicate_bos_or_stop(&self, tokens: &[u32]) -> bool {
        if let Some(id) = tokens.last_chunk().and_then(repeated_id)
            && self.stops.contains(&id)
        {
            return true;
        }

        let Some(id) = tokens.first_chunk().and_then(repeated_id) else { return false };
        let bos_id = self.tokenizer.bos().and_then(|bos| self.tokenizer.inner.token_to_id(bos));
        bos_id == Some(id)
    }
}

fn has_trained_token(sequence: &[u32]) -> bool {
    sequence.iter().any(|token| token & TRAINED != 0)
}

/// The id of two tokens, if it is the same.
fn repeated_id([first, second]: &[u32; 2]) -> Option<u32> {
    let id = first & !FLAGS;
    (id == second & !FLAGS).then_some(id)
}
