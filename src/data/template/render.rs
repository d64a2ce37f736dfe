//! Renders a conversation with the chat template, and finds the spans of that text which are trained.
//!
//! Each reply is trained after exactly the prompt that inference would give it, so a conversation is rendered once for
//! each reply. Measuring prefixes in one rendering of the whole conversation would be wrong for templates that rewrite
//! earlier turns (Qwen3), move the system prompt (Mistral) or append a closing token (Phi-3). Other tools do render it
//! only once, and `once` gives their results to a config that asks for them.

mod once;

use std::{cmp::Reverse, ops::Range, sync::Arc};

use jiff::civil::DateTime;

use super::{
    chat_template::ChatTemplate,
    conversation::{Conversation, REPLY_PLACEHOLDER, TemplateInput},
    dialect::{Dialect, content_of, first_text},
    omissions::{lacks_a_function, omitted_from_prompt, omitted_from_reply},
    reasoning::{ReplyCompleter, thinking_is_off},
    reply_probes::{Findings, Prober},
    thinking::ENABLE_THINKING,
};
use crate::{
    config::{Conversations, TemplateChoice, TrainConfig},
    data::{
        reply::ReplyFormat,
        row::{REASONING_KEYS, Record, RowIssue, is_trained_reply, message, pair_as_messages},
    },
    error::{Result, bail},
    model::{SpecialToken, Tokenizer},
    text::shared_start,
};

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
        if conversation.input.tools.as_ref().is_some_and(|tools| lacks_a_function(tools, text)) {
            self.omitted_by_template.push("the tools");
        }
    }
}

/// A chat template, with the system prompt that goes with it and what has been found out about how it writes replies.
pub struct ChatRenderer {
    template: ChatTemplate,
    /// The form in which the template reads roles, reasoning and tool calls. Messages are adapted to that form.
    dialect: Dialect,
    /// Added to each conversation that has no system message.
    system_prompt: Option<String>,
    /// The special token with which it ends a reply. Nothing after that is trained.
    end_of_turn: Option<SpecialToken>,
    /// The one with which it ends a reply that calls tools, if no other stop token does.
    end_of_calls: Option<SpecialToken>,
    /// The texts of those two, and of the model's own stop tokens.
    stop_texts: Vec<String>,
    /// What it writes between a prompt and the content of a plain reply, such as a channel's name or an empty thought.
    reply_header: String,
    /// What it writes after the content of a plain reply that ends a conversation.
    pub reply_ending: String,
    pub reply_format: Arc<ReplyFormat>,
    /// Whether a conversation is rendered for each reply, or only once.
    conversations: Conversations,
    is_thinking_on: bool,
    /// Whether a row may have no reply, as in reward training.
    has_optional_replies: bool,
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

        let dialect = Dialect::of(&template, tokenizer);
        let PlainReply { header, ending, end_of_turn } = PlainReply::of(&template, &dialect, tokenizer)?;
        let prober = Prober { template: &template, dialect: &dialect, tokenizer, end_of_turn: end_of_turn.as_ref() };
        let Findings { format, end_of_calls } = prober.find_format();

        let stop_texts = prober.stop_texts(end_of_calls.as_ref());

        Ok(Some(Self {
            stop_texts,
            template,
            dialect,
            system_prompt: config.system_prompt.clone(),
            end_of_turn,
            end_of_calls,
            reply_header: header,
            reply_ending: ending,
            reply_format: format.into(),
            conversations: config.conversations,
            is_thinking_on: config.template_args.get(ENABLE_THINKING).is_some_and(|is_on| is_on == true),
            has_optional_replies: config.objective.writes_replies(),
        }))
    }

    /// The ids of the special tokens with which the template ends a reply. That of a plain reply is first.
    pub fn stop_ids(&self) -> impl Iterator<Item = u32> {
        self.end_of_turn.iter().chain(&self.end_of_calls).map(|end| end.id)
    }

    /// Whether the template tells the model of the tools that it is given.
    pub fn lists_tools(&self) -> bool {
        self.dialect.lists_tools
    }

    pub fn has_system_role(&self) -> bool {
        self.dialect.has_system_role
    }

    /// The text that asks for the next reply in a conversation.
    pub fn prompt(&self, messages: Vec<Record>, input: &TemplateInput) -> Result<String> {
        let messages = self.dialect.adapt_all(messages)?;
        let conversation = self.conversation(messages, input);
        self.prompt_for(&conversation, conversation.messages.len())
    }

    /// The text that asks for the reply at `index`.
    fn prompt_for(&self, conversation: &Conversation, index: usize) -> Result<String> {
        let prompt = conversation.prompt_for(index)?;
        let follows_result = conversation.messages[..index].last().is_some_and(|last| last["role"] == "tool");
        let has_ended_turn = self.end_of_turn.as_ref().is_some_and(|end| prompt.trim_end().ends_with(&end.text));
        if !follows_result || !has_ended_turn {
            return Ok(prompt);
        }

        // After a call that has text beside it, Gemma 4's prompt ends the turn and begins no other. Yet once the reply is
        // there, its template writes that within the same turn.
        // So the turns up to `index` are rendered with a placeholder as that reply, and the prompt is what precedes it.
        let with_placeholder = conversation.with_placeholder(index, index)?;
        Ok(with_placeholder.rsplit_once(REPLY_PLACEHOLDER).map_or(prompt, |(before, _)| before.into()))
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
        mut given: Vec<Record>,
        tools: Option<&serde_json::Value>,
        first_trained: usize,
        texts: Texts,
        mut is_too_long: impl FnMut(&str) -> Result<bool>,
    ) -> Result<RenderedRow> {
        // Messages may be joined, and a system prompt put before them, so the trained ones are counted from the end.
        let trained = self.dialect.adapt_all(given.split_off(first_trained.min(given.len())))?;
        let trained_count = trained.len();
        let input = TemplateInput::of_tools(tools);
        let conversation = self.conversation([self.dialect.adapt_all(given)?, trained].concat(), &input);
        let messages = &conversation.messages;
        let first_trained = messages.len() - trained_count;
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

            let prompt = match self.prompt_for(&conversation, index) {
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
            self.start_of_reply(prompt, &with_reply, &conversation.with_placeholder(index, index)?)?
        };
        conversation.ensure_calls_are_written(index)?;

        let format = &self.reply_format;
        let completer =
            ReplyCompleter { format, prompt_end: format.end_of(prompt), is_thinking_on: self.is_thinking_on };
        completer.complete(self.through_end_of_turn(&with_reply[start..], reply), reply)
    }

    /// Where the reply starts in `with_reply`, for a template that writes the prompt differently once a reply follows it.
    /// `with_placeholder` is the same conversation with [`REPLY_PLACEHOLDER`] as that reply.
    fn start_of_reply(&self, prompt: &str, with_reply: &str, with_placeholder: &str) -> Result<usize> {
        // A reply starts where the two texts part, which is at the latest where the placeholder stands.
        let mut before = with_placeholder.rsplit_once(REPLY_PLACEHOLDER).map_or(with_placeholder, |(before, _)| before);
        // Both texts have the header. Unless the prompt has it too, it is for the model to write, and so is in the
        // reply.
        if !prompt.ends_with(&self.reply_header) {
            before = before.strip_suffix(&self.reply_header).unwrap_or(before);
        }
        let start = shared_start(with_reply, before).len();

        // A plain reply follows the prompt, yet this one has changed the prompt's end. That happens when it has reasoning
        // where the prompt has written an empty one.
        if before == prompt && !prompt[start..].trim().is_empty() {
            return Err(thinking_is_off());
        }
        Ok(start)
    }

    /// A conversation of adapted messages. The system prompt is put first, unless they have a system message already.
    fn conversation<'a>(&'a self, mut messages: Vec<Record>, input: &'a TemplateInput) -> Conversation<'a> {
        let has_system_message =
            messages.first().is_some_and(|first| first["role"] == "system" || first["role"] == "developer");
        if !has_system_message && let Some(system) = &self.system_prompt {
            messages.insert(0, message("system", system));
        }

        let mut conversation = Conversation::new(&self.template, &self.dialect, messages, input);
        conversation.allows_blank_reply = self.has_optional_replies;
        conversation
    }

    /// Cuts a rendered reply after its end-of-turn token, passing over any that the message itself contains.
    fn through_end_of_turn<'a>(&self, reply: &'a str, message: &Record) -> &'a str {
        let Some(end_of_turn) = &self.end_of_turn else { return reply };
        let end = end_of_turn.text.as_str();

        // A template may drop the reasoning, and any end-of-turn tokens in that are then not in `reply` to pass over.
        let reasoning = first_text(message, &REASONING_KEYS).filter(|reasoning| reply.contains(reasoning.trim()));
        let calls = message.get("tool_calls").map(ToString::to_string).unwrap_or_default();
        let texts = [content_of(message), reasoning.unwrap_or_default(), &calls];
        let quoted = texts.iter().map(|text| text.matches(end).count()).sum();
        match reply.match_indices(end).nth(quoted) {
            Some((at, _)) => &reply[..at + end.len()],
            None => reply,
        }
    }
}

/// What a template writes around the content of a reply that has nothing else.
struct PlainReply {
    header: String,
    ending: String,
    /// The first special token after it, and the longest if several start there.
    end_of_turn: Option<SpecialToken>,
}

impl PlainReply {
    fn of(template: &ChatTemplate, dialect: &Dialect, tokenizer: &Tokenizer) -> Result<Self> {
        let input = TemplateInput::default();
        let conversation =
            Conversation::new(template, dialect, pair_as_messages("Hi", REPLY_PLACEHOLDER).into(), &input);
        let reply_index = 1;
        let text = conversation.through(reply_index)?;
        let Some((before, after)) = text.split_once(REPLY_PLACEHOLDER) else {
            bail!("the chat template does not write the assistant's reply");
        };

        // The header is what `before` has after the prompt. It is empty if there is no prompt with which `before`
        // starts.
        let prompt = conversation.prompt_for(reply_index).unwrap_or_else(|_| before.into());
        let later_tokens = tokenizer.special_tokens().into_iter().filter(|token| after.contains(&token.text));
        Ok(Self {
            header: before.strip_prefix(&prompt).unwrap_or_default().into(),
            ending: after.into(),
            end_of_turn: later_tokens.min_by_key(|end| (after.find(&end.text), Reverse(end.text.len()), end.id)),
        })
    }
}
