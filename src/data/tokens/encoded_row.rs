//! Turns a row into token ids and a loss mask. Training, evaluation, previews and the Data view all use this code.
//!
//! The chat template makes a conversation into text with its trained spans. Here that text is tokenized and cut to
//! `max_seq_length`, and a token is trained if it overlaps one of the spans.
//!
//! The mask is in the high bits of each id, the `FLAGS`. `TRAINED` marks a token that counts in the loss, and `INPUT`
//! one that does so only because of `train_on_inputs`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    cached_tokenizer::SpecialTokens,
    encoder::Encoder,
    reference::WholeReply,
    sequence::{FLAGS, INPUT, Sequence, TRAINED},
    shorten::{shorten_sides, shorten_turns},
};
use crate::{
    config::LongRows,
    data::{
        reading::Reading,
        row::{Content, DataRow, Record, RowIssue, message, pair_as_messages},
        template::{RenderedRow, TextWithSpans, Texts},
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
    /// For each sequence, each side's teacher's prompt. An empty one stands for the student's own.
    pub(super) teacher_prompts: Vec<Vec<Vec<u32>>>,
    /// Whether the last sequence ends with a blank reply, in whose place a model is to write one.
    pub(super) is_unanswered: bool,
    /// The replies that have been cut, by the index of the sequence that has their start.
    pub(super) whole_replies: BTreeMap<usize, WholeReply>,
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

        // A row that fits the student may still be cut for a teacher.
        let is_dropped = |encoded: &EncodedRow| encoded.cut && self.long_rows == Some(LongRows::Drop);
        if !is_dropped(&encoded) {
            self.add_lessons(&row.content, &mut encoded)?;
        }
        if is_dropped(&encoded) {
            return Ok(EncodedRow { is_too_long: true, ..EncodedRow::default() });
        }
        Ok(encoded)
    }

    /// Encodes a preference pair. If either side has nothing to train, the pair has no sequence.
    fn encode_pair(&self, chosen: &Content, rejected: &Content) -> Result<EncodedRow> {
        let mut encoded = self.encode_uncut(chosen, Texts::Several)?;
        let mut rejected_side = self.encode_uncut(rejected, Texts::Several)?;
        // A side is scored as a whole, even where the template rewrites its earlier replies.
        if encoded.sequences.len() > 1 || rejected_side.sequences.len() > 1 {
            encoded = self.encode_uncut(chosen, Texts::One)?;
            rejected_side = self.encode_uncut(rejected, Texts::One)?;
        }
        encoded.cut |= rejected_side.cut;

        // Each side now has one sequence or none. The chosen one is put back only if the pair is kept.
        let Some(whole_chosen) = encoded.sequences.pop() else { return Ok(encoded) };
        let Some(mut rejected_tokens) = rejected_side.sequences.pop() else { return Ok(encoded) };
        let mut chosen_tokens = whole_chosen.clone();
        if chosen_tokens.len().max(rejected_tokens.len()) > self.max_seq_length {
            self.cut_sides([&mut chosen_tokens, &mut rejected_tokens]);
            encoded.cut = true;
        }
        if !has_trained_token(&chosen_tokens) || !has_trained_token(&rejected_tokens) {
            return Ok(encoded);
        }

        if chosen_tokens == rejected_tokens {
            let issue = if encoded.cut && rejected != chosen { RowIssue::EqualAfterCut } else { RowIssue::EqualSides };
            encoded.issues.push(issue);
        }
        self.keep_sequence(&mut encoded, chosen_tokens, &whole_chosen);
        encoded.rejected = Some(rejected_tokens);
        Ok(encoded)
    }

    /// Fits both sides of a pair into `max_seq_length`.
    fn cut_sides(&self, sides: [&mut Vec<u32>; 2]) {
        if self.shortens() {
            return shorten_sides(sides, self.max_seq_length);
        }
        for side in sides {
            side.truncate(self.max_seq_length);
        }
    }

    /// Encodes the content of a row that is no preference pair.
    pub fn encode(&self, content: &Content) -> Result<EncodedRow> {
        let mut encoded = self.encode_uncut(content, Texts::Several)?;
        for whole in std::mem::take(&mut encoded.sequences) {
            if whole.len() <= self.max_seq_length {
                encoded.sequences.push(whole);
                continue;
            }

            encoded.cut = true;
            // No reply can be written to a prompt that has lost its end, so no room is made for a placeholder.
            if self.shortens() && !self.is_answered_by_model(content) {
                self.keep_sequence(&mut encoded, shorten_turns(&whole, self.max_seq_length), &whole);
                // Any later sequence is a later reply of the same conversation, for which no room is left.
                break;
            }
            self.keep_sequence(&mut encoded, whole[..self.max_seq_length].into(), &whole);
        }
        Ok(encoded)
    }

    /// Adds to a row what is `kept` of a `whole` sequence, unless that has nothing to train.
    fn keep_sequence(&self, encoded: &mut EncodedRow, kept: Vec<u32>, whole: &[u32]) {
        if !has_trained_token(&kept) {
            return;
        }
        if let Some(reply) = WholeReply::of(Sequence(&kept), Sequence(whole), self) {
            encoded.whole_replies.insert(encoded.sequences.len(), reply);
        }
        encoded.sequences.push(kept);
    }

    /// Whether a long row loses some of its prompts to make room for its replies, and is not just cut at the limit.
    fn shortens(&self) -> bool {
        self.long_rows == Some(LongRows::Shorten)
    }

    /// How many of the first tokens of a row's text are needed.
    fn tokens_needed_of(&self, content: &Content) -> usize {
        match content {
            Content::Text(_) if self.splits_texts => usize::MAX,
            Content::Text(_) => self.max_seq_length,
            _ if self.shortens() => usize::MAX,
            // A reply that is cut is still a reference, for as far as the model could generate it. A full context
            // predicts one token more.
            _ => self.max_seq_length.max(self.context.saturating_add(1)),
        }
    }

    /// Encodes a row's content, or one side of a pair. A plain text is cut or split already, and any other is not.
    /// With `Texts::Several`, a conversation becomes as many sequences as it takes for each reply to follow exactly its
    /// own prompt.
    fn encode_uncut(&self, content: &Content, texts: Texts) -> Result<EncodedRow> {
        if let Some(conversation) = self.conversation_of_transcript(content) {
            return self.encode_uncut(&conversation, texts);
        }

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
                let rendered = self.render_conversation(messages, None, first_trained, texts)?;
                self.encode_texts(content, rendered, SpecialTokens::Omit)
            }
            Content::Chat { messages, tools, first_trained } => {
                let rendered = self.render_conversation(messages.clone(), tools.as_ref(), *first_trained, texts)?;
                self.encode_texts(content, rendered, SpecialTokens::Omit)
            }
        }
    }

    /// The turns of a row that is a transcript, if there is a chat template to write them in the model's own way.
    pub(in crate::data) fn conversation_of_transcript(&self, content: &Content) -> Option<Content> {
        if self.has_template() { content.transcript_as_conversation() } else { None }
    }

    /// Tokenizes the texts that `content` has been `rendered` as.
    fn encode_texts(&self, content: &Content, rendered: RenderedRow, specials: SpecialTokens) -> Result<EncodedRow> {
        let mut encoded = EncodedRow {
            cut: rendered.cut,
            is_split: self.splits_texts && matches!(content, Content::Text(_)),
            omitted_by_template: rendered.omitted_by_template,
            issues: rendered.issues,
            ..EncodedRow::default()
        };
        if content.has_empty_reply() {
            encoded.issues.insert(0, RowIssue::EmptyReply);
        }

        let limit = self.tokens_needed_of(content);
        let part_length = if encoded.is_split { self.max_seq_length } else { limit };
        for TextWithSpans { text, trained } in rendered.texts {
            // Tokenizing apart takes each prompt and each reply by itself, so that no token spans both.
            let mut tokenized = if self.tokenizes_apart {
                self.tokenize_apart(&text, &trained, specials, limit)?
            } else {
                self.tokenize(&text, &trained, specials, limit)?
            };
            encoded.cut |= tokenized.cut;
            if self.reading == Reading::Careful {
                self.remove_duplicate_bos_and_stops(&mut tokenized.ids, content);
            }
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
        texts: Texts,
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
            Ok(was_too_long && !self.shortens())
        };
        self.renderer()?.training_texts(messages, tools, first_trained, texts, is_too_long)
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

    /// Removes the BOS and stop tokens that are there twice, because they are added to a row that has them already. A
    /// prompt keeps its own, as it does in generation.
    fn remove_duplicate_bos_and_stops(&self, tokens: &mut Vec<u32>, content: &Content) {
        if matches!(content, Content::Text(_)) && self.starts_with_bos_twice(tokens) {
            tokens.remove(1);
        }
        tokens.dedup_by(|token, before| {
            let is_trained_stop = *token & TRAINED != 0 && self.stops.contains(&(*token & !FLAGS));
            is_trained_stop && token == before
        });
    }

    /// Whether a sequence starts with BOS twice, or ends with the same stop token twice.
    fn has_duplicate_bos_or_stop(&self, tokens: &[u32]) -> bool {
        if let Some(id) = tokens.last_chunk().and_then(repeated_id)
            && self.stops.contains(&id)
        {
            return true;
        }
        self.starts_with_bos_twice(tokens)
    }

    fn starts_with_bos_twice(&self, tokens: &[u32]) -> bool {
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
