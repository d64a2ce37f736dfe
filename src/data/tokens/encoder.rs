//! Turns a row into token ids and a loss mask. Training, evaluation, previews and the Data view all use this code.
//!
//! `render` makes a conversation into text with its trained spans. Here that text is tokenized and cut to
//! `max_seq_length`, and a token is trained if it overlaps one of the spans.

use std::{ops::Range, path::PathBuf, sync::Arc};

use jiff::civil::DateTime;

use super::{
    cached_tokenizer::{CachedTokenizer, Token},
    cells::Record,
    messages::message,
    render::{ChatRenderer, RenderedRow, TextWithSpans},
    row::{Content, DataRow},
    row_issue::RowIssue,
    sequence::{FLAGS, INPUT, Sequence, TRAINED},
};
use crate::{
    config::{LongRows, ObjectiveName, TemplateChoice, TrainConfig},
    error::{Result, bail, input_error},
    model::{Tokenizer, read_template},
    text::quote,
};

/// The template that `chat_template: chatml` means.
pub const CHATML: &str = include_str!("../template/chatml.jinja");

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
}

/// Encodes rows and prompts with a model's tokenizer and an experiment's chat template.
pub struct Encoder {
    pub tokenizer: Arc<Tokenizer>,
    cached_tokenizer: CachedTokenizer,
    /// `None` if there is no chat template.
    renderer: Option<ChatRenderer>,
    /// The chat template's source, if it comes from the config's `chat_template` and not from the model.
    pub own_template: Option<String>,
    /// The file that `own_template` is from.
    pub own_template_file: Option<PathBuf>,
    pub template_args: serde_json::Map<String, serde_json::Value>,
    /// Whether a row may have no reply, as in reward training.
    pub(super) has_optional_replies: bool,
    /// Added to each conversation that has no system message.
    pub system_prompt: Option<String>,
    max_seq_length: usize,
    long_rows: LongRows,
    trains_inputs: bool,
    /// The time that the template is told.
    pub(super) now: DateTime,
    /// The ids of the tokens that end generation: the end-of-turn token first, then the model's own.
    pub stops: Vec<u32>,
}

impl Encoder {
    /// Compiles the chat template that the config chooses. `now` is the time that the template is told.
    pub fn new(tokenizer: &Arc<Tokenizer>, config: &TrainConfig, now: DateTime) -> Result<Self> {
        Self::build(tokenizer, config, now).map_err(|error| error.at_key("chat_template"))
    }

    fn build(tokenizer: &Arc<Tokenizer>, config: &TrainConfig, now: DateTime) -> Result<Self> {
        let own_template_file =
            if let TemplateChoice::File(path) = &config.chat_template { Some(path.clone()) } else { None };
        let own_template = own_template_file.as_deref().map(read_template).transpose()?;
        let own_template = own_template.or((config.chat_template == TemplateChoice::ChatMl).then(|| CHATML.into()));
        let renderer = ChatRenderer::new(tokenizer, config, own_template.as_deref(), now)?;
        if renderer.is_none() && config.system_prompt.is_some() {
            return Err(
                input_error!("`system_prompt` needs a chat template, and there is none").at_key("system_prompt")
            );
        }
        let end_of_turn = renderer.as_ref().and_then(ChatRenderer::end_of_turn_id);
        let stops: indexmap::IndexSet<u32> = end_of_turn.into_iter().chain(tokenizer.stops.iter().copied()).collect();
        Ok(Self {
            tokenizer: tokenizer.clone(),
            cached_tokenizer: CachedTokenizer::new(tokenizer),
            renderer,
            own_template,
            own_template_file,
            template_args: config.template_args.clone(),
            has_optional_replies: config.objective == ObjectiveName::Grpo,
            system_prompt: config.system_prompt.clone(),
            max_seq_length: config.max_seq_length,
            long_rows: config.long_rows,
            trains_inputs: config.train_on_inputs,
            now,
            stops: stops.into_iter().collect(),
        })
    }

    /// The renderer, without which a conversation is an error.
    fn renderer(&self) -> Result<&ChatRenderer> {
        self.renderer.as_ref().ok_or_else(|| {
            input_error!(
                "a conversation needs a chat template, and there is none; set `chat_template` to `chatml` or a Jinja file"
            )
        })
    }

    /// The source of the chat template that is in use, if there is one.
    pub fn template_source(&self) -> Option<&str> {
        self.renderer.as_ref().and(self.own_template.as_deref().or(self.tokenizer.template.as_deref()))
    }

    /// The token ids that ask the model for a reply to `text`. They are a user's turn, or the bare text if there is no
    /// chat template.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let too_long = || input_error!("the prompt is longer than `max_seq_length`, {} tokens", self.max_seq_length);
        self.prompt_within(text, self.max_seq_length)?.ok_or_else(too_long)
    }

    /// The token ids that [`Self::prompt`] gives, or `None` if there are more than `limit` of them.
    pub fn prompt_within(&self, text: &str, limit: usize) -> Result<Option<Vec<u32>>> {
        match self.renderer {
            Some(_) => self.conversation_prompt(vec![message("user", text)], None, limit),
            None => self.text_prompt(text, limit),
        }
    }

    /// The token ids that ask for the next reply in a conversation, or `None` if there are more than `limit`.
    pub fn conversation_prompt(
        &self,
        messages: Vec<Record>,
        tools: Option<&serde_json::Value>,
        limit: usize,
    ) -> Result<Option<Vec<u32>>> {
        self.whole_prompt(&self.conversation_text(messages, tools)?, false, limit)
    }

    /// The text that asks for the next reply in a conversation.
    pub fn conversation_text(&self, messages: Vec<Record>, tools: Option<&serde_json::Value>) -> Result<String> {
        self.renderer()?.prompt(messages, tools)
    }

    /// The token ids of a text that the model is to go on with, or `None` if there are more than `limit`.
    pub fn text_prompt(&self, text: &str, limit: usize) -> Result<Option<Vec<u32>>> {
        self.whole_prompt(text, true, limit)
    }

    fn whole_prompt(&self, text: &str, add_special_tokens: bool, limit: usize) -> Result<Option<Vec<u32>>> {
        let (ids, cut) = self.tokenize(text, &[], add_special_tokens, limit)?;
        if ids.is_empty() {
            bail!("the prompt is empty");
        }
        Ok((!cut).then_some(ids))
    }

    /// Encodes a row, with both sides if it is a preference pair.
    pub fn encode_row(&self, row: &DataRow) -> Result<EncodedRow> {
        let encoded = self.encode_sides(row)?;
        let is_too_long = encoded.cut && self.long_rows == LongRows::Drop;
        Ok(if is_too_long { EncodedRow { is_too_long, ..EncodedRow::default() } } else { encoded })
    }

    fn encode_sides(&self, row: &DataRow) -> Result<EncodedRow> {
        let mut encoded = self.encode(&row.content)?;
        encoded.issues.retain(|issue| *issue != RowIssue::EmptyReply || !self.has_optional_replies);
        let Some(content) = &row.rejected else { return Ok(encoded) };
        let mut rejected = self.encode(content)?;
        if encoded.sequences.len().max(rejected.sequences.len()) > 1 {
            bail!("each side of a pair must be one reply, and the chat template makes several of this one");
        }
        encoded.cut |= rejected.cut;
        if !encoded.sequences.is_empty() && encoded.sequences == rejected.sequences {
            encoded.issues.push(if *content != row.content && encoded.cut {
                RowIssue::EqualAfterCut
            } else {
                RowIssue::EqualSides
            });
        }
        encoded.rejected = rejected.sequences.pop().filter(|_| !encoded.sequences.is_empty());
        encoded.sequences.retain(|_| encoded.rejected.is_some());
        Ok(encoded)
    }

    /// Encodes a row's content, which is one side if the row is a preference pair.
    pub fn encode(&self, content: &Content) -> Result<EncodedRow> {
        let (RenderedRow { texts, cut, omitted_by_template, mut issues }, is_templated) = self.render(content)?;
        if content.has_empty_reply() {
            issues.insert(0, RowIssue::EmptyReply);
        }
        let is_split = self.long_rows == LongRows::Split && matches!(content, Content::Text(_));
        let limit = if is_split { usize::MAX } else { self.max_seq_length };
        let mut encoded = EncodedRow { cut, is_split, omitted_by_template, issues, ..EncodedRow::default() };
        for TextWithSpans { text, trained } in texts {
            // A chat template writes BOS itself.
            let (tokens, cut) = self.tokenize(&text, &trained, !is_templated, limit)?;
            encoded.cut |= cut;
            if self.has_duplicate_bos_or_stop(&tokens) {
                encoded.issues.push(RowIssue::DuplicateBosOrStop);
            }
            for mut part in tokens.chunks(self.max_seq_length).map(<[u32]>::to_vec) {
                if self.trains_inputs {
                    part.iter_mut().filter(|token| **token & TRAINED == 0).for_each(|token| *token |= TRAINED | INPUT);
                }
                // Nothing comes before the first token to predict it.
                part[0] &= !FLAGS;
                encoded.sequences.extend(Some(part).filter(|part| part.iter().any(|token| token & TRAINED != 0)));
            }
        }
        Ok(encoded)
    }

    /// A row's content as text, and whether that has gone through the chat template. A plain text never does.
    fn render(&self, content: &Content) -> Result<(RenderedRow, bool)> {
        let (messages, tools, first_trained) = match content {
            Content::Text(text) => return Ok((self.join_plain("", text)?, false)),
            Content::Pair { system: None, prompt, completion } if self.renderer.is_none() => {
                return Ok((self.join_plain(prompt, completion)?, false));
            }
            Content::Pair { system, prompt, completion } => {
                let system = system.iter().map(|system| message("system", system));
                (system.chain([message("user", prompt), message("assistant", completion)]).collect(), None, 0)
            }
            Content::Chat { messages, tools, first_trained } => (messages.clone(), tools.as_ref(), *first_trained),
        };
        // To save time, a prompt's tokens are counted only when it has twice the bytes of the last one that was counted.
        let mut next_check = 4 * self.max_seq_length.min(1 << 30);
        let is_too_long = |prompt: &str| {
            if prompt.len() <= next_check {
                return Ok(false);
            }
            next_check = 2 * prompt.len();
            self.tokenize(prompt, &[], false, self.max_seq_length).map(|(_, cut)| cut)
        };
        Ok((self.renderer()?.training_texts(messages, tools, first_trained, is_too_long)?, true))
    }

    /// Joins a prompt, its completion and EOS with no template. The prompt is not trained.
    fn join_plain(&self, prompt: &str, completion: &str) -> Result<RenderedRow> {
        let Some(eos) = self.tokenizer.eos() else {
            bail!("the tokenizer has no EOS token to end the row with; name one in `eos_token`")
        };
        let text = [prompt, completion, eos].concat();
        let trained = std::iter::once(prompt.len()..text.len()).collect();
        Ok(RenderedRow { texts: vec![TextWithSpans { text, trained }], ..RenderedRow::default() })
    }

    /// Returns at most `limit` ids, and whether the text was truncated. Tokens that overlap one of the `trained` byte
    /// ranges have the [`TRAINED`] flag. Of a very long text, only as much is tokenized as is needed.
    fn tokenize(
        &self,
        text: &str,
        trained: &[Range<usize>],
        add_special_tokens: bool,
        limit: usize,
    ) -> Result<(Vec<u32>, bool)> {
        /// With this many tokens past the limit, the rest of the text cannot change the tokens within it.
        const MARGIN: usize = 64;
        let enough_tokens = limit.saturating_add(MARGIN);
        let mut prefix_bytes = enough_tokens.saturating_mul(8);
        let tokens = loop {
            let tokens =
                self.cached_tokenizer.tokens(&text[..text.floor_char_boundary(prefix_bytes)], add_special_tokens)?;
            if prefix_bytes >= text.len() || tokens.len() > enough_tokens {
                break tokens;
            }
            prefix_bytes *= 2;
        };
        let flag = |(position, Token { id, bytes }): (usize, &Token)| {
            if *id as usize >= self.tokenizer.size {
                let token = quote(&self.tokenizer.decode_with_special_tokens(&[*id]));
                bail!("the token {token} is outside the model's vocabulary of {} tokens", self.tokenizer.size);
            }
            let is_trained = trained.iter().any(|span| bytes.start < span.end && bytes.end > span.start);
            Ok(if is_trained && position > 0 { id | TRAINED } else { *id })
        };
        let flagged = tokens.iter().take(limit).enumerate().map(flag).collect::<Result<_>>()?;
        Ok((flagged, tokens.len() > limit))
    }

    /// Whether a sequence starts with BOS twice, or ends with the same stop token twice.
    fn has_duplicate_bos_or_stop(&self, tokens: &[u32]) -> bool {
        let repeated_id = |pair: Option<&[u32; 2]>| {
            pair.map(|pair| pair.map(|token| token & !FLAGS)).filter(|[a, b]| a == b).map(|[id, _]| id)
        };
        repeated_id(tokens.last_chunk()).is_some_and(|id| self.stops.contains(&id))
            || repeated_id(tokens.first_chunk()).is_some_and(|id| {
                self.tokenizer.bos().and_then(|bos| self.tokenizer.inner.token_to_id(bos)) == Some(id)
            })
    }
}
