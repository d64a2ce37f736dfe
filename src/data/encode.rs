//! Turns a row into token ids and a loss mask. Training, evaluation, previews and the Data view all use this code.
//!
//! Each reply is trained after exactly the prompt that inference would give it, so a conversation is rendered once for
//! each reply. Measuring prefixes in one rendering of the whole conversation would be wrong for templates that rewrite
//! earlier turns (Qwen3), move the system prompt (Mistral) or append a closing token (Phi-3).

use std::{ops::Range, path::PathBuf, sync::Arc};

use jiff::civil::DateTime;
use minijinja::{Value, value::Serde};
use serde::{Deserialize, Serialize};

use super::{
    cached_tokenizer::{CachedTokenizer, Token},
    cells::Record,
    dialect::Dialect,
    messages::{REASONING_KEYS, is_trained_reply, message},
    reasoning,
    row::{Content, Row},
    sequence::{FLAGS, INPUT, Sequence, TRAINED},
    template::ChatTemplate,
};
use crate::{
    config::{LongRows, ObjectiveName, TemplateChoice, TrainConfig},
    error::{Result, bail, input_error},
    model::{Tokenizer, read_template},
    text::quote,
};

/// Rendered in place of a reply, to find where a template puts replies and what it writes after them.
const REPLY_PLACEHOLDER: &str = "Zq9ReplyStandsHere7";

/// The template that `chat_template: chatml` means.
pub const CHATML: &str = include_str!("chatml.jinja");

/// A probable mistake in a row. The row is still trained as it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowIssue {
    /// A trained reply is blank.
    EmptyReply,
    /// The text has a BOS or stop token of its own, and was given a second.
    #[serde(rename = "doubled_end")]
    DuplicateBosOrStop,
    /// The conversation opens with a reply for which the template can render no prompt, so that reply is not trained.
    #[serde(rename = "unprompted_reply")]
    ReplyWithoutPrompt,
    /// The prompt opens the reasoning, and the reply has none and so never ends it.
    UnclosedThinking,
    /// A pair's two replies are the same.
    EqualSides,
    /// They differ only after `max_seq_length`.
    EqualAfterCut,
}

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

/// A rendered text, and the byte ranges in it that are trained.
#[derive(Default)]
struct TextWithSpans {
    text: String,
    trained: Vec<Range<usize>>,
}

/// Encodes rows and prompts with a model's tokenizer and an experiment's chat template.
pub struct Encoder {
    pub tokenizer: Arc<Tokenizer>,
    cached_tokenizer: CachedTokenizer,
    template: Option<ChatTemplate>,
    /// The chat template's source, if it comes from the config's `chat_template` and not from the model.
    pub own_template: Option<String>,
    /// The file that `own_template` is from.
    pub own_template_file: Option<PathBuf>,
    pub template_args: serde_json::Map<String, serde_json::Value>,
    dialect: Dialect,
    /// Whether rows are encoded as the first release encoded them.
    is_legacy: bool,
    /// Whether a row may have no reply, as in reward training.
    pub(super) has_optional_replies: bool,
    /// Added to each conversation that has no system message.
    pub system_prompt: Option<String>,
    max_seq_length: usize,
    long_rows: LongRows,
    trains_inputs: bool,
    /// The time that the template is told.
    pub(super) now: DateTime,
    /// The special token with which the template ends a reply. Nothing after it is trained.
    end_of_turn: Option<String>,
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
        let (source, tool_source) = match config.chat_template {
            TemplateChoice::Auto => (tokenizer.template.as_deref(), tokenizer.tool_template.as_deref()),
            _ => (own_template.as_deref(), None),
        };
        if let Some(error) = tokenizer.unknown_template.clone().filter(|_| config.chat_template == TemplateChoice::Auto)
        {
            return Err(error.note(
                "So it is not known whether the model has a chat template. If it has none, set `chat_template: none`.",
            ));
        }
        let is_legacy = config.uses_legacy_reader();
        let variables = tokenizer.specials.clone().into_iter().chain(config.template_args.clone()).collect();
        let template =
            source.map(|source| ChatTemplate::new(source, tool_source, variables, now, is_legacy)).transpose()?;
        if template.is_none() && config.system_prompt.is_some() {
            return Err(
                input_error!("`system_prompt` needs a chat template, and there is none").at_key("system_prompt")
            );
        }
        let mut end_of_turn = None;
        if let Some(template) = &template {
            let text = template.render(
                &template_values(&[message("user", "Hi"), message("assistant", REPLY_PLACEHOLDER)]),
                None,
                false,
            )?;
            let Some((_, after)) = text.split_once(REPLY_PLACEHOLDER) else {
                bail!("the chat template does not write the assistant's reply")
            };
            // The end-of-turn token is the first special token after the reply, and the longest if several start there.
            let special_tokens =
                tokenizer.inner.get_added_tokens_decoder().into_iter().filter(|(_, token)| token.special);
            let after_reply = special_tokens.filter_map(|(id, token)| {
                Some((after.find(&token.content)?, std::cmp::Reverse(token.content.len()), id, token.content))
            });
            end_of_turn = after_reply.min().map(|(.., id, text)| (id, text));
        }
        let (stop, end_of_turn) = end_of_turn.unzip();
        let stops: indexmap::IndexSet<u32> = stop.into_iter().chain(tokenizer.stops.iter().copied()).collect();
        let system_prompt = config.system_prompt.clone();
        let max_seq_length = config.max_seq_length;
        Ok(Self {
            has_optional_replies: config.objective == ObjectiveName::Grpo,
            tokenizer: tokenizer.clone(),
            cached_tokenizer: CachedTokenizer::new(tokenizer),
            dialect: template.as_ref().filter(|_| !is_legacy).map(Dialect::of).unwrap_or_default(),
            template,
            own_template,
            own_template_file,
            template_args: config.template_args.clone(),
            is_legacy,
            system_prompt,
            max_seq_length,
            long_rows: config.long_rows,
            trains_inputs: config.train_on_inputs,
            now,
            end_of_turn,
            stops: stops.into_iter().collect(),
        })
    }

    /// The source of the chat template that is in use, if there is one.
    pub fn template_source(&self) -> Option<&str> {
        self.template.as_ref().and(self.own_template.as_deref().or(self.tokenizer.template.as_deref()))
    }

    /// The token ids that ask the model for a reply to `text`. They are a user's turn, or the bare text if there is no
    /// chat template.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let too_long = || input_error!("the prompt is longer than `max_seq_length`, {} tokens", self.max_seq_length);
        self.prompt_within(text, self.max_seq_length)?.ok_or_else(too_long)
    }

    /// The same, or `None` if there are more than `limit` of them.
    pub fn prompt_within(&self, text: &str, limit: usize) -> Result<Option<Vec<u32>>> {
        match self.template {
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
        self.whole_prompt(self.conversation_text(messages, tools)?, false, limit)
    }

    /// The text that asks for the next reply in a conversation.
    pub fn conversation_text(&self, messages: Vec<Record>, tools: Option<&serde_json::Value>) -> Result<String> {
        let Some(template) = &self.template else {
            bail!("a conversation needs a chat template, and there is none; set `chat_template` to a file")
        };
        let mut messages = self.with_system_prompt(messages);
        messages.iter_mut().try_for_each(|message| self.dialect.adapt(message))?;
        template.render(&template_values(&messages), tools.map(|tools| Value::from(Serde(tools))).as_ref(), true)
    }

    /// The token ids of a text that the model is to go on with, or `None` if there are more than `limit`.
    pub fn text_prompt(&self, text: &str, limit: usize) -> Result<Option<Vec<u32>>> {
        self.whole_prompt(text.into(), true, limit)
    }

    fn whole_prompt(&self, text: String, add_special_tokens: bool, limit: usize) -> Result<Option<Vec<u32>>> {
        let (ids, cut) = self.tokenize(&TextWithSpans { text, trained: Vec::new() }, add_special_tokens, limit)?;
        if ids.is_empty() {
            bail!("the prompt is empty");
        }
        Ok((!cut).then_some(ids))
    }

    /// Encodes a row, with both sides if it is a preference pair.
    pub fn encode_row(&self, row: &Row) -> Result<EncodedRow> {
        let encoded = self.encode_sides(row)?;
        let is_too_long = encoded.cut && self.long_rows == LongRows::Drop;
        Ok(if is_too_long { EncodedRow { is_too_long, ..EncodedRow::default() } } else { encoded })
    }

    fn encode_sides(&self, row: &Row) -> Result<EncodedRow> {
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

    /// Encodes a row's content. A text, or a pair without a chat template, is joined and ended with EOS. Anything else goes
    /// through the template.
    pub fn encode(&self, content: &Content) -> Result<EncodedRow> {
        let mut encoded = EncodedRow::default();
        if content.has_empty_reply() {
            encoded.issues.push(RowIssue::EmptyReply);
        }
        let plain = |prompt: &str, completion: &str| {
            let eos = self
                .tokenizer
                .eos()
                .ok_or_else(|| input_error!("the tokenizer has no EOS token to end the row with"))?;
            let text = [prompt, completion, eos].concat();
            Ok::<_, crate::Error>(vec![TextWithSpans {
                trained: std::iter::once(prompt.len()..text.len()).collect(),
                text,
            }])
        };
        let (texts, templated) = match (content, &self.template) {
            (Content::Text(text), _) => (plain("", text)?, false),
            (Content::Pair { system: Some(_), .. } | Content::Chat { .. }, None) => {
                bail!("a conversation needs a chat template, and there is none; set `chat_template` to a file")
            }
            (Content::Pair { prompt, completion, .. }, None) => (plain(prompt, completion)?, false),
            (Content::Pair { system, prompt, completion }, Some(template)) => {
                let system = system.iter().map(|system| message("system", system));
                let messages = system.chain([message("user", prompt), message("assistant", completion)]).collect();
                (self.render_conversation(template, messages, None, 0, &mut encoded)?, true)
            }
            (Content::Chat { messages, tools, first_trained }, Some(template)) => (
                self.render_conversation(template, messages.clone(), tools.as_ref(), *first_trained, &mut encoded)?,
                true,
            ),
        };
        encoded.is_split = self.long_rows == LongRows::Split && matches!(content, Content::Text(_));
        for text in texts {
            let limit = if encoded.is_split { usize::MAX } else { self.max_seq_length };
            let (tokens, cut) = self.tokenize(&text, !templated, limit)?;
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

    /// Puts the configured system prompt first, unless the conversation has a system message already.
    fn with_system_prompt(&self, mut messages: Vec<Record>) -> Vec<Record> {
        let has_system_message =
            messages.first().is_some_and(|first| first["role"] == "system" || first["role"] == "developer");
        messages.splice(
            0..0,
            self.system_prompt.iter().filter(|_| !has_system_message).map(|system| message("system", system)),
        );
        messages
    }

    /// Renders each trained reply after its own prompt, and records truncation, issues and omitted parts in `encoded`.
    ///
    /// When a prompt starts with the previous reply's text, the two share one text with several trained spans. So most
    /// templates give one text for the whole conversation.
    fn render_conversation(
        &self,
        template: &ChatTemplate,
        given: Vec<Record>,
        tools: Option<&serde_json::Value>,
        first_trained: usize,
        encoded: &mut EncodedRow,
    ) -> Result<Vec<TextWithSpans>> {
        let count = given.len();
        let mut messages = self.with_system_prompt(given);
        messages.iter_mut().try_for_each(|message| self.dialect.adapt(message))?;
        let turns = template_values(&messages);
        let tool_values = tools.map(|tools| Value::from(Serde(tools)));
        let render = |turns: &[Value], add_generation_prompt| {
            template.render(turns, tool_values.as_ref(), add_generation_prompt)
        };
        let mut texts = Vec::<TextWithSpans>::new();
        let mut first_unchecked = 0;
        let mut next_length_check = 4 * self.max_seq_length.min(1 << 30);
        for index in
            (first_trained + messages.len() - count..messages.len()).filter(|&index| is_trained_reply(&messages[index]))
        {
            let prompt = match render(&turns[..index], true) {
                Err(_) if index == 0 => {
                    encoded.issues.push(RowIssue::ReplyWithoutPrompt);
                    continue;
                }
                prompt => prompt?,
            };
            // Each turn renders all the turns before it, which takes quadratic time. So stop once the prompt alone is
            // too long.
            if prompt.len() > next_length_check {
                next_length_check = 2 * prompt.len();
                encoded.cut = self
                    .tokenize(&TextWithSpans { text: prompt.clone(), trained: Vec::new() }, false, self.max_seq_length)?
                    .1;
                if encoded.cut {
                    break;
                }
            }
            let with_reply = render(&turns[..=index], false)?;
            // Find where the reply starts. If the template writes the prompt differently once a reply follows it,
            // compare with a rendering of a placeholder reply.
            let start = if with_reply.starts_with(&prompt) {
                prompt.len()
            } else {
                let with_placeholder = render(
                    &[&turns[..index], &template_values(&[message("assistant", REPLY_PLACEHOLDER)])].concat(),
                    false,
                )?;
                let before = with_placeholder
                    .rfind(REPLY_PLACEHOLDER)
                    .map_or(with_placeholder.as_str(), |at| &with_placeholder[..at]);
                let start = with_reply
                    .floor_char_boundary(with_reply.bytes().zip(before.bytes()).take_while(|(a, b)| a == b).count());
                if before == prompt && !prompt[start..].trim().is_empty() {
                    return Err(reasoning::thinking_is_off());
                }
                start
            };
            let mut reply = self.through_end_of_turn(&with_reply[start..], &messages[index]).to_owned();
            let mut checked = messages[first_unchecked..=index].to_vec();
            if !self.is_legacy {
                // A template that writes the same without the last call has dropped it, and perhaps all the others.
                if let Some(shorter) = without_last_call(&messages[index])
                    && render(&[&turns[..index], &template_values(&[shorter])].concat(), false)
                        .is_ok_and(|text| text == with_reply)
                {
                    bail!(
                        "the chat template leaves a tool call out of a reply, which would be trained without it; use a template that writes tool calls"
                    );
                }
                checked.last_mut().map(|reply| reply.shift_remove("tool_calls"));
                reply = reasoning::complete_reply(&prompt, &reply, &messages[index])?;
                encoded.issues.extend(reasoning::is_left_open(&prompt, &reply).then_some(RowIssue::UnclosedThinking));
            }
            let text = [prompt.as_str(), &reply].concat();
            encoded.omitted_by_template.extend(checked.iter().filter_map(|message| omitted_part(message, &text)));
            let tool = tools.and_then(|tools| tools[0]["function"]["name"].as_str().or(tools[0]["name"].as_str()));
            encoded.omitted_by_template.extend(tool.filter(|name| !prompt.contains(name)).map(|_| "the tools"));
            first_unchecked = index + 1;
            let mut trained = texts.pop_if(|last| prompt.starts_with(&last.text)).unwrap_or_default().trained;
            trained.push(prompt.len()..text.len());
            texts.push(TextWithSpans { text, trained });
        }
        Ok(texts)
    }

    /// Cuts a rendered reply after its end-of-turn token, passing over any that the message's own text contains.
    fn through_end_of_turn<'a>(&self, reply: &'a str, message: &Record) -> &'a str {
        let Some(end) = self.end_of_turn.as_deref() else { return reply };
        let quoted = message["content"].as_str().map_or(0, |content| content.matches(end).count());
        reply.match_indices(end).nth(quoted).map_or(reply, |(at, _)| &reply[..at + end.len()])
    }

    /// Returns at most `limit` ids with their [`TRAINED`] flags, and whether the text was truncated. Of a very
    /// long text, only as much is tokenized as is needed.
    fn tokenize(&self, input: &TextWithSpans, add_special_tokens: bool, limit: usize) -> Result<(Vec<u32>, bool)> {
        /// With this many tokens past the limit, the rest of the text cannot change the tokens within it.
        const MARGIN: usize = 64;
        let text = input.text.as_str();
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
                let token = quote(&self.tokenizer.decode(&[*id], true));
                bail!("the token {token} is not among the model's {}", self.tokenizer.size);
            }
            let is_trained = input.trained.iter().any(|span| bytes.start < span.end && bytes.end > span.start);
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

fn template_values(messages: &[Record]) -> Vec<Value> {
    messages.iter().map(|message| Value::from(Serde(message))).collect()
}

/// A message without its last tool call, if it has any.
fn without_last_call(message: &Record) -> Option<Record> {
    let (_, others) = message.get("tool_calls")?.as_array()?.split_last()?;
    let mut shorter = message.clone();
    if others.is_empty() {
        shorter.shift_remove("tool_calls");
    } else {
        shorter.insert("tool_calls".into(), others.into());
    }
    Some(shorter)
}

/// Names the part of a message that is missing from the rendered `text`, if there is one. Templates trim and escape, so
/// only the last word of each field is searched for.
fn omitted_part(message: &Record, text: &str) -> Option<&'static str> {
    let call =
        message.get("tool_calls").and_then(|calls| calls[0]["function"]["name"].as_str().or(calls[0]["name"].as_str()));
    if call.is_some_and(|name| !text.contains(name)) {
        return Some("a tool call");
    }
    let is_missing = |field: &str| {
        let mut words = message
            .get(field)
            .and_then(serde_json::Value::as_str)
            .unwrap_or_default()
            .rsplit(|c: char| !c.is_alphanumeric());
        words.find(|word| !word.is_empty()).is_some_and(|word| !text.contains(word))
    };
    if REASONING_KEYS.into_iter().any(is_missing) {
        return Some("reasoning");
    }
    is_missing("content").then(|| match message["role"].as_str() {
        Some("user") => "a user message",
        Some("assistant") => "an assistant message",
        Some("tool") => "a tool's result",
        _ => "the system message",
    })
}
