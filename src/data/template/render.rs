//! Renders a conversation with the chat template, and finds the spans of that text which are trained.
//!
//! Each reply is trained after exactly the prompt that inference would give it, so a conversation is rendered once for
//! each reply. Measuring prefixes in one rendering of the whole conversation would be wrong for templates that rewrite
//! earlier turns (Qwen3), move the system prompt (Mistral) or append a closing token (Phi-3). Other tools do render it
//! only once, and `once` gives their results to a config that asks for them.

mod once;

use std::{cmp::Reverse, ops::Range};

use jiff::civil::DateTime;
use minijinja::{Value, value::Serde};

use super::{
    chat_template::{ChatTemplate, Ending},
    dialect::Dialect,
    omissions::{lacks_a_function, omitted_from_prompt, omitted_from_reply},
    reasoning,
};
use crate::{
    config::{Conversations, TemplateChoice, TrainConfig},
    data::row::{Record, RowIssue, is_trained_reply, message, pair_as_messages},
    error::{Result, bail},
    model::Tokenizer,
    text::shared_start,
};

/// Rendered in place of a reply, to find where a template puts replies and what it writes after them.
const REPLY_PLACEHOLDER: &str = "Zq9ReplyStandsHere7";

/// A text, and the byte ranges in it that are trained.
pub struct TextWithSpans {
    pub text: String,
    pub trained: Vec<Range<usize>>,
}

/// How many texts a conversation may become.
#[derive(Clone, Copy, PartialEq)]
pub enum Texts {
    /// As many as it takes for each reply to follow exactly its own prompt, unless the config says otherwise.
    Several,
    One,
}

/// A row as text, and what was noticed while rendering it.
#[derive(Default)]
pub struct RenderedRow {
    /// Each of these is tokenized on its own.
    pub texts: Vec<TextWithSpans>,
    /// Whether later replies were left out, because their prompt alone is too long.
    pub cut: bool,
    /// The parts of the row that the template did not render, as a warning names them.
    pub omitted_by_template: Vec<&'static str>,
    pub issues: Vec<RowIssue>,
}

impl RenderedRow {
    /// Adds a text that is a prompt and then a reply. It takes the place of the last text if the prompt starts with
    /// that.
    fn push_reply(&mut self, prompt: &str, text: String) {
        let mut trained = match self.texts.pop_if(|last| prompt.starts_with(&last.text)) {
            Some(last) => last.trained,
            None => Vec::new(),
        };
        trained.push(prompt.len()..text.len());
        self.texts.push(TextWithSpans { text, trained });
    }

    /// Notes what the rendered `text` lacks of a conversation's tools, and of these messages before a reply.
    fn note_omissions(&mut self, conversation: &Conversation, messages: &[Record], text: &str) {
        self.omitted_by_template.extend(messages.iter().filter_map(|message| omitted_from_prompt(message, text)));
        if conversation.given_tools.is_some_and(|tools| lacks_a_function(tools, text)) {
            self.omitted_by_template.push("the tools");
        }
    }
}

/// A chat template, with the system prompt that goes with it and what has been found out about how it writes replies.
pub struct ChatRenderer {
    template: ChatTemplate,
    dialect: Dialect,
    /// Added to each conversation that has no system message.
    system_prompt: Option<String>,
    end_of_turn: Option<EndOfTurn>,
    conversations: Conversations,
}

/// The special token with which a template ends a reply. Nothing after it is trained.
struct EndOfTurn {
    id: u32,
    text: String,
}

impl ChatRenderer {
    /// Compiles the model's template under `chat_template: auto`, and otherwise `own_template`. Returns `None` if there
    /// is no template. `now` is the time that the template is told.
    pub fn new(
        tokenizer: &Tokenizer,
        config: &TrainConfig,
        own_template: Option<&str>,
        now: DateTime,
    ) -> Result<Option<Self>> {
        let mut source = own_template;
        let mut tool_source = None;
        if config.chat_template == TemplateChoice::Auto {
            if let Some(error) = &tokenizer.unknown_template {
                return Err(error.clone().note(
                    "So it is not known whether the model has a chat template. If it has none, set `chat_template: none`.",
                ));
            }
            source = tokenizer.template.as_deref();
            tool_source = tokenizer.tool_template.as_deref();
        }
        let Some(source) = source else { return Ok(None) };

        let mut variables = tokenizer.specials.clone();
        variables.extend(config.template_args.clone());
        let template = ChatTemplate::new(source, tool_source, variables, now)?;

        Ok(Some(Self {
            end_of_turn: find_end_of_turn(&template, tokenizer)?,
            dialect: Dialect::of(&template),
            template,
            system_prompt: config.system_prompt.clone(),
            conversations: config.conversations,
        }))
    }

    /// The id of the special token with which the template ends a reply, if it has one.
    pub fn end_of_turn_id(&self) -> Option<u32> {
        self.end_of_turn.as_ref().map(|end| end.id)
    }

    /// The text that asks for the next reply in a conversation.
    pub fn prompt(&self, messages: Vec<Record>, tools: Option<&serde_json::Value>) -> Result<String> {
        let conversation = self.conversation(messages, tools)?;
        conversation.prompt_for(conversation.messages.len())
    }

    /// Renders each trained reply, from the message at `first_trained` on, after its own prompt.
    ///
    /// When a prompt starts with the previous reply's text, the two share one text with several trained spans. So most
    /// templates give one text for the whole conversation.
    ///
    /// Each reply renders all the turns before it, which takes quadratic time. So this stops at the first prompt for
    /// which `is_too_long` holds.
    pub fn training_texts(
        &self,
        given: Vec<Record>,
        tools: Option<&serde_json::Value>,
        first_trained: usize,
        texts: Texts,
        mut is_too_long: impl FnMut(&str) -> Result<bool>,
    ) -> Result<RenderedRow> {
        let given_count = given.len();
        let conversation = self.conversation(given, tools)?;
        let messages = &conversation.messages;
        // A system prompt may have been put before the messages.
        let first_trained = first_trained + messages.len() - given_count;
        if texts == Texts::One || self.conversations != Conversations::PerReply {
            return self.render_once(&conversation, first_trained, is_too_long);
        }

        let mut row = RenderedRow::default();
        // The messages before this index have been checked for parts that the template omits.
        let mut first_unchecked = 0;
        for (index, message) in messages.iter().enumerate().skip(first_trained) {
            if !is_trained_reply(message) {
                continue;
            }

            let prompt = match conversation.prompt_for(index) {
                Ok(prompt) => prompt,
                // Many templates fail on a conversation with no message, which is the prompt of an opening reply.
                Err(_) if index == 0 => {
                    row.issues.push(RowIssue::ReplyWithoutPrompt);
                    continue;
                }
                Err(error) => return Err(error),
            };
            if is_too_long(&prompt)? {
                row.cut = true;
                break;
            }

            let reply = self.reply_after(&prompt, &conversation, index)?;
            if reasoning::is_left_open(&prompt, &reply) {
                row.issues.push(RowIssue::UnclosedThinking);
            }

            row.note_omissions(&conversation, &messages[first_unchecked..index], &prompt);
            row.omitted_by_template.extend(omitted_from_reply(message, &reply));
            first_unchecked = index + 1;
            row.push_reply(&prompt, [prompt.as_str(), &reply].concat());
        }
        Ok(row)
    }

    /// The text to train for the reply at `index`, which follows `prompt`.
    fn reply_after(&self, prompt: &str, conversation: &Conversation, index: usize) -> Result<String> {
        let reply = &conversation.messages[index];
        let with_reply = conversation.through(index)?;
        let start = if with_reply.starts_with(prompt) {
            prompt.len()
        } else {
            let with_placeholder = conversation.with_other_reply(index, &message("assistant", REPLY_PLACEHOLDER))?;
            start_of_reply(prompt, &with_reply, &with_placeholder)?
        };
        conversation.ensure_calls_are_written(index)?;

        let rendered = self.through_end_of_turn(&with_reply[start..], reply);
        reasoning::complete_reply(prompt, rendered, reply)
    }

    /// Puts the system prompt first, unless the conversation has a system message already, and gives each message the
    /// form that the template reads.
    fn conversation<'a>(
        &'a self,
        mut messages: Vec<Record>,
        given_tools: Option<&'a serde_json::Value>,
    ) -> Result<Conversation<'a>> {
        let has_system_message =
            messages.first().is_some_and(|first| first["role"] == "system" || first["role"] == "developer");
        if !has_system_message && let Some(system) = &self.system_prompt {
            messages.insert(0, message("system", system));
        }
        for message in &mut messages {
            self.dialect.adapt(message)?;
        }

        let turns = template_values(&messages);
        let tools = given_tools.map(|tools| Value::from(Serde(tools)));
        Ok(Conversation { template: &self.template, messages, turns, given_tools, tools })
    }

    /// Cuts a rendered reply after its end-of-turn token, passing over any that the message's own text contains.
    fn through_end_of_turn<'a>(&self, reply: &'a str, message: &Record) -> &'a str {
        let Some(end_of_turn) = &self.end_of_turn else { return reply };
        let end = end_of_turn.text.as_str();

        let quoted = message["content"].as_str().map_or(0, |content| content.matches(end).count());
        match reply.match_indices(end).nth(quoted) {
            Some((at, _)) => &reply[..at + end.len()],
            None => reply,
        }
    }
}

/// A conversation in the form that its template reads, of which any beginning can be rendered.
struct Conversation<'a> {
    template: &'a ChatTemplate,
    messages: Vec<Record>,
    /// The same messages, as the template's values.
    turns: Vec<Value>,
    given_tools: Option<&'a serde_json::Value>,
    /// The same tools, as the template's value.
    tools: Option<Value>,
}

impl Conversation<'_> {
    /// The text that asks for the message at `index`.
    fn prompt_for(&self, index: usize) -> Result<String> {
        self.template.render(&self.turns[..index], self.tools.as_ref(), Ending::GenerationPrompt)
    }

    /// The text that ends with the message at `index`.
    fn through(&self, index: usize) -> Result<String> {
        self.template.render(&self.turns[..=index], self.tools.as_ref(), Ending::LastMessage)
    }

    /// Fails if the template drops a tool call from the reply at `index`.
    fn ensure_calls_are_written(&self, index: usize) -> Result<()> {
        let Some(shorter) = without_last_call(&self.messages[index]) else { return Ok(()) };
        let with_reply = self.through(index)?;

        // A template that writes the same without the last call has dropped it, and perhaps all the others.
        if self.with_other_reply(index, &shorter).is_ok_and(|text| text == with_reply) {
            bail!(
                "the chat template leaves a tool call out of a reply, which would be trained without it; use a template that writes tool calls"
            );
        }
        Ok(())
    }

    /// The text that ends with `reply` in place of the message at `index`.
    fn with_other_reply(&self, index: usize, reply: &Record) -> Result<String> {
        let mut turns = self.turns[..=index].to_vec();
        turns[index] = Value::from(Serde(reply));
        self.template.render(&turns, self.tools.as_ref(), Ending::LastMessage)
    }
}

/// The first special token that a template writes after a reply, and the longest if several start there.
fn find_end_of_turn(template: &ChatTemplate, tokenizer: &Tokenizer) -> Result<Option<EndOfTurn>> {
    let turns = template_values(&pair_as_messages("Hi", REPLY_PLACEHOLDER));
    let text = template.render(&turns, None, Ending::LastMessage)?;
    let Some((_, after)) = text.split_once(REPLY_PLACEHOLDER) else {
        bail!("the chat template does not write the assistant's reply");
    };

    let mut candidates = Vec::new();
    for (id, token) in tokenizer.inner.get_added_tokens_decoder() {
        if token.special && after.contains(&token.content) {
            candidates.push(EndOfTurn { id, text: token.content });
        }
    }
    Ok(candidates.into_iter().min_by_key(|end| (after.find(&end.text), Reverse(end.text.len()), end.id)))
}

/// Where the reply starts in `with_reply`, for a template that writes the prompt differently once a reply follows it.
/// `with_placeholder` is the same conversation with [`REPLY_PLACEHOLDER`] as that reply.
fn start_of_reply(prompt: &str, with_reply: &str, with_placeholder: &str) -> Result<usize> {
    let before = match with_placeholder.rfind(REPLY_PLACEHOLDER) {
        Some(at) => &with_placeholder[..at],
        None => with_placeholder,
    };
    let start = shared_start(with_reply, before).len();

    // A plain reply follows the prompt, yet this one has changed the prompt's end. That happens when it has reasoning
    // where the prompt has written an empty one.
    if before == prompt && !prompt[start..].trim().is_empty() {
        return Err(reasoning::thinking_is_off());
    }
    Ok(start)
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
