//! Renders a conversation once, as other tools do, and finds its replies in that one text.
//!
//! A row is then always one sequence. An earlier reply is trained as the template writes it in a history, which may not
//! be what follows its prompt at inference.

use std::ops::Range;

use super::{ChatRenderer, Conversation, REPLY_PLACEHOLDER, RenderedRow, TextWithSpans, omitted_from_reply};
use crate::{config::Conversations, data::row::is_trained_reply, error::Result, text::shared_start};

impl ChatRenderer {
    /// The whole conversation as one text. Its replies are looked for from the message at `first_trained` on, until the
    /// text before one `is_too_long`.
    pub(super) fn render_once(
        &self,
        conversation: &Conversation,
        first_trained: usize,
        mut is_too_long: impl FnMut(&str) -> Result<bool>,
    ) -> Result<RenderedRow> {
        let mut row = RenderedRow::default();
        let Some((last, earlier)) = conversation.messages.split_last() else { return Ok(row) };
        let last_index = earlier.len();
        let text = conversation.through(last_index)?;

        let mut trained: Vec<Range<usize>> = Vec::new();
        for (index, message) in conversation.messages.iter().enumerate().skip(first_trained) {
            if !is_trained_reply(message) {
                continue;
            }
            conversation.ensure_calls_are_written(index)?;

            let span = self.span_of_reply(conversation, index, &text)?;
            if is_too_long(&text[..span.start])? {
                row.cut = true;
                break;
            }
            // A template that moves text between turns can make a span reach back into the one before it.
            let earliest = trained.last().map_or(0, |before| before.end);
            trained.push(span.start.max(earliest)..span.end.max(earliest));
        }

        if !row.cut {
            row.note_omissions(conversation, earlier, &text);
            row.omitted_by_template.extend(omitted_from_reply(last, &text));
        }
        row.texts.push(TextWithSpans { text, trained });
        Ok(row)
    }

    /// The bytes of the whole conversation's `text` that are trained for the reply at `index`. With `conversations:
    /// turns` that is all that its turn adds to its prompt, and otherwise its content with the end-of-turn token.
    fn span_of_reply(&self, conversation: &Conversation, index: usize, text: &str) -> Result<Range<usize>> {
        // An opening reply has no prompt to measure from.
        if self.conversations == Conversations::Turns && index > 0 {
            let with_reply = conversation.through(index)?;
            // If later turns make the template rewrite this one, only its content can still be found.
            if text.starts_with(&with_reply) {
                let start = shared_start(&with_reply, &conversation.prompt_for(index)?).len();
                return Ok(start..with_reply.len());
            }
        }

        // Other tools' spans are followed only for a config that asks for them.
        let is_careful = self.conversations == Conversations::PerReply && index > 0;
        if is_careful && let Some(span) = self.span_of_calls(conversation, index, text)? {
            return Ok(span);
        }

        let mut content = content_of_reply(conversation, index, text)?;
        if is_careful {
            // The model also writes whatever stands between its prompt and the content.
            let before_content = &text[..content.start];
            let before_header = before_content.strip_suffix(&self.reply_header).unwrap_or(before_content);
            content.start = self.end_of_prompt(conversation, index, before_content)?.unwrap_or(before_header.len());
        }
        let after = text[content.end..].trim_start();
        let start_of_after = text.len() - after.len();
        match &self.end_of_turn {
            Some(end) if after.starts_with(&end.text) => Ok(content.start..start_of_after + end.text.len()),
            _ => Ok(content),
        }
    }

    /// Where the prompt for the reply at `index` ends in the conversation's `text`, unless that has rewritten it.
    fn end_of_prompt(&self, conversation: &Conversation, index: usize, text: &str) -> Result<Option<usize>> {
        let prompt = self.prompt_for(conversation, index)?;
        Ok(text.starts_with(&prompt).then_some(prompt.len()))
    }

    /// The span of the reply at `index`, if it has calls. A plain reply cannot stand in for such a one, since the tools'
    /// results follow it. So it is found by the name of its first function, and ends at the next stop token.
    fn span_of_calls(&self, conversation: &Conversation, index: usize, text: &str) -> Result<Option<Range<usize>>> {
        let mut renamed = conversation.messages[index].clone();
        let name = renamed.get_mut("tool_calls").and_then(|calls| calls.pointer_mut("/0/function/name"));
        let Some(name) = name else { return Ok(None) };
        let Some(format) = &self.reply_format.calls else { return Ok(None) };
        *name = REPLY_PLACEHOLDER.into();
        let other = conversation.with_other_reply(index, conversation.messages.len() - 1, &renamed)?;
        let (before_name, from_name) = text.split_at(shared_start(text, &other).len());

        let start_of_calls = before_name.rfind(format.opening.as_str());
        let start = self.end_of_prompt(conversation, index, text)?.or(start_of_calls).unwrap_or(before_name.len());
        let ends = self.stop_texts.iter().filter_map(|stop| Some(from_name.find(stop)? + stop.len()));
        Ok(ends.min().map(|end| start..before_name.len() + end))
    }
}

/// The bytes of the whole conversation's `text` that change when the reply at `index` is replaced by another.
fn content_of_reply(conversation: &Conversation, index: usize, text: &str) -> Result<Range<usize>> {
    let other = conversation.with_placeholder(index, conversation.messages.len() - 1)?;
    let (before, after) = other.split_once(REPLY_PLACEHOLDER).unwrap_or((other.as_str(), ""));

    let start = shared_start(text, before).len();
    let mut end = text.len();
    for (in_text, in_other) in text[start..].chars().rev().zip(after.chars().rev()) {
        if in_text != in_other {
            break;
        }
        end -= in_text.len_utf8();
    }
    Ok(start..end)
}
