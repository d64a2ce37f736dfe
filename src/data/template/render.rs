//! Renders a conversation with the chat template, and finds the spans of that text which are trained.
//!
//! Each reply is trained after exactly the prompt that inference would give it, so a conversation is rendered once for
//! each reply. Measuring prefixes in one rendering of the whole conversation would be wrong for templates that rewrite
//! earlier turns (Qwen3), move the system prompt (Mistral) or append a closing token (Phi-3).

use std::ops::Range;

use jiff::civil::DateTime;
use minijinja::{Value, value::Serde};

use super::{
    cells::Record,
    dialect::Dialect,
    messages::{REASONING_KEYS, is_trained_reply, message},
    reasoning,
    row_issue::RowIssue,
    template::ChatTemplate,
};
use crate::{
    config::{TemplateChoice, TrainConfig},
    error::{Result, bail},
    model::Tokenizer,
};

/// Rendered in place of a reply, to find where a template puts replies and what it writes after them.
const REPLY_PLACEHOLDER: &str = "Zq9ReplyStandsHere7";

/// A text, and the byte ranges in it that are trained.
#[derive(Default)]
pub struct TextWithSpans {
    pub text: String,
    pub trained: Vec<Range<usize>>,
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

/// A chat template, with the system prompt that goes with it and what has been found out about how it writes replies.
pub struct ChatRenderer {
    template: ChatTemplate,
    dialect: Dialect,
    /// Added to each conversation that has no system message.
    system_prompt: Option<String>,
    /// The id and text of the special token with which the template ends a reply. Nothing after it is trained.
    end_of_turn: Option<(u32, String)>,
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
        let (source, tool_source) = match (&config.chat_template, &tokenizer.unknown_template) {
            (TemplateChoice::Auto, Some(error)) => {
                return Err(error.clone().note(
                    "So it is not known whether the model has a chat template. If it has none, set `chat_template: none`.",
                ));
            }
            (TemplateChoice::Auto, None) => (tokenizer.template.as_deref(), tokenizer.tool_template.as_deref()),
            _ => (own_template, None),
        };
        let Some(source) = source else { return Ok(None) };
        let variables = tokenizer.specials.clone().into_iter().chain(config.template_args.clone()).collect();
        let template = ChatTemplate::new(source, tool_source, variables, now)?;
        Ok(Some(Self {
            end_of_turn: find_end_of_turn(&template, tokenizer)?,
            dialect: Dialect::of(&template),
            template,
            system_prompt: config.system_prompt.clone(),
        }))
    }

    /// The id of the special token with which the template ends a reply, if it has one.
    pub fn end_of_turn_id(&self) -> Option<u32> {
        self.end_of_turn.as_ref().map(|(id, _)| *id)
    }

    /// The text that asks for the next reply in a conversation.
    pub fn prompt(&self, messages: Vec<Record>, tools: Option<&serde_json::Value>) -> Result<String> {
        let turns = template_values(&self.adapt(messages)?);
        self.template.render(&turns, tools.map(|tools| Value::from(Serde(tools))).as_ref(), true)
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
        mut is_too_long: impl FnMut(&str) -> Result<bool>,
    ) -> Result<RenderedRow> {
        let given_count = given.len();
        let messages = self.adapt(given)?;
        let first_trained = first_trained + messages.len() - given_count;
        let turns = template_values(&messages);
        let tool_values = tools.map(|tools| Value::from(Serde(tools)));
        let render = |turns: &[Value], add_generation_prompt| {
            self.template.render(turns, tool_values.as_ref(), add_generation_prompt)
        };
        let mut row = RenderedRow::default();
        let mut first_unchecked = 0;
        for index in (first_trained..messages.len()).filter(|&index| is_trained_reply(&messages[index])) {
            let prompt = match render(&turns[..index], true) {
                Err(_) if index == 0 => {
                    row.issues.push(RowIssue::ReplyWithoutPrompt);
                    continue;
                }
                prompt => prompt?,
            };
            if is_too_long(&prompt)? {
                row.cut = true;
                break;
            }
            let render_with_other_reply =
                |reply: Record| render(&[&turns[..index], &template_values(&[reply])].concat(), false);
            let with_reply = render(&turns[..=index], false)?;
            let start = match with_reply.starts_with(&prompt) {
                true => prompt.len(),
                false => {
                    let with_placeholder = render_with_other_reply(message("assistant", REPLY_PLACEHOLDER))?;
                    start_of_reply(&prompt, &with_reply, &with_placeholder)?
                }
            };
            let mut reply = self.through_end_of_turn(&with_reply[start..], &messages[index]).to_owned();
            let mut checked = messages[first_unchecked..=index].to_vec();
            // A template that writes the same without the last call has dropped it, and perhaps all the others.
            if let Some(shorter) = without_last_call(&messages[index])
                && render_with_other_reply(shorter).is_ok_and(|text| text == with_reply)
            {
                bail!(
                    "the chat template leaves a tool call out of a reply, which would be trained without it; use a template that writes tool calls"
                );
            }
            checked.last_mut().map(|reply| reply.shift_remove("tool_calls"));
            reply = reasoning::complete_reply(&prompt, &reply, &messages[index])?;
            row.issues.extend(reasoning::is_left_open(&prompt, &reply).then_some(RowIssue::UnclosedThinking));
            let text = [prompt.as_str(), &reply].concat();
            row.omitted_by_template.extend(checked.iter().filter_map(|message| omitted_part(message, &text)));
            let tool = tools.and_then(first_function_name);
            row.omitted_by_template.extend(tool.filter(|name| !prompt.contains(name)).map(|_| "the tools"));
            first_unchecked = index + 1;
            let mut trained = row.texts.pop_if(|last| prompt.starts_with(&last.text)).unwrap_or_default().trained;
            trained.push(prompt.len()..text.len());
            row.texts.push(TextWithSpans { text, trained });
        }
        Ok(row)
    }

    /// Puts the system prompt first, unless the conversation has a system message already, and gives each message the
    /// form that the template reads.
    fn adapt(&self, mut messages: Vec<Record>) -> Result<Vec<Record>> {
        let has_system_message =
            messages.first().is_some_and(|first| first["role"] == "system" || first["role"] == "developer");
        if let Some(system) = self.system_prompt.as_ref().filter(|_| !has_system_message) {
            messages.insert(0, message("system", system));
        }
        messages.iter_mut().try_for_each(|message| self.dialect.adapt(message))?;
        Ok(messages)
    }

    /// Cuts a rendered reply after its end-of-turn token, passing over any that the message's own text contains.
    fn through_end_of_turn<'a>(&self, reply: &'a str, message: &Record) -> &'a str {
        let Some((_, end)) = &self.end_of_turn else { return reply };
        let quoted = message["content"].as_str().map_or(0, |content| content.matches(end.as_str()).count());
        reply.match_indices(end.as_str()).nth(quoted).map_or(reply, |(at, _)| &reply[..at + end.len()])
    }
}

/// The first special token that a template writes after a reply, and the longest if several start there.
fn find_end_of_turn(template: &ChatTemplate, tokenizer: &Tokenizer) -> Result<Option<(u32, String)>> {
    let turns = template_values(&[message("user", "Hi"), message("assistant", REPLY_PLACEHOLDER)]);
    let text = template.render(&turns, None, false)?;
    let Some((_, after)) = text.split_once(REPLY_PLACEHOLDER) else {
        bail!("the chat template does not write the assistant's reply")
    };
    let special_tokens = tokenizer.inner.get_added_tokens_decoder().into_iter().filter(|(_, token)| token.special);
    let after_reply = special_tokens.filter_map(|(id, token)| {
        Some((after.find(&token.content)?, std::cmp::Reverse(token.content.len()), id, token.content))
    });
    Ok(after_reply.min().map(|(.., id, text)| (id, text)))
}

/// Where the reply starts in `with_reply`, for a template that writes the prompt differently once a reply follows it.
/// `with_placeholder` is the same conversation with [`REPLY_PLACEHOLDER`] as that reply.
fn start_of_reply(prompt: &str, with_reply: &str, with_placeholder: &str) -> Result<usize> {
    let before = with_placeholder.rfind(REPLY_PLACEHOLDER).map_or(with_placeholder, |at| &with_placeholder[..at]);
    let shared_bytes = with_reply.bytes().zip(before.bytes()).take_while(|(a, b)| a == b).count();
    let start = with_reply.floor_char_boundary(shared_bytes);
    if before == prompt && !prompt[start..].trim().is_empty() {
        return Err(reasoning::thinking_is_off());
    }
    Ok(start)
}

/// The name in the first of a list of tools or tool calls, with or without OpenAI's `function` around it.
fn first_function_name(list: &serde_json::Value) -> Option<&str> {
    list[0]["function"]["name"].as_str().or(list[0]["name"].as_str())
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
    let call = message.get("tool_calls").and_then(first_function_name);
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
