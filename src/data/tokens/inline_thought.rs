//! Finds the form in which a model's reasoning must be saved, so that training on it gives the model's own tokens.
//!
//! A message's `reasoning_content` is the usual place. But some templates drop that, and a model may have learnt other
//! markers than its template writes. Its reasoning then stays in the message's text.

use super::encoder::Encoder;
use crate::data::{
    reply::{PromptEnd, ReplyParts, Thought},
    row::{Content, message},
};

impl Encoder {
    /// The markers to keep around the reasoning of a `reply`, which may be unfinished. It is `None` if the reply has no
    /// thought, or if a field of its own will do.
    pub fn inline_thought(&self, prompt: &[u32], reply: &[u32]) -> Option<Thought> {
        let written = self.thought_as_written(prompt, reply)?;
        if !self.reply_format.has_thought_of_family() {
            return Some(written);
        }

        // The trial is short, so that no limit on a row's length cuts it.
        let has_reasoning = !self.read_reply(prompt, reply).reasoning.is_empty();
        let reasoning = if has_reasoning { "Hm." } else { "" };
        let trial = ReplyParts { reasoning: reasoning.into(), content: "So.".into(), tool_calls: Vec::new() };
        let expected = [&written.open, reasoning, &written.close].concat();
        let is_trained_as_written = |inline_thought: Option<&Thought>| {
            self.trained_text(&trial, inline_thought).is_some_and(|text| text.starts_with(&expected))
        };

        if !is_trained_as_written(None) && is_trained_as_written(Some(&written)) { Some(written) } else { None }
    }

    /// The markers of the thought with which a reply begins, with the white space that the model has put around them.
    fn thought_as_written(&self, prompt: &[u32], reply: &[u32]) -> Option<Thought> {
        let text = self.tokenizer.decode_with_special_tokens(reply);
        let is_opened_by_prompt = self.reply_reader(prompt).prompt_end() == PromptEnd::OpenThought;

        for thought in &self.reply_format.thoughts {
            let open = if is_opened_by_prompt { "" } else { thought.open.trim() };
            let Some(after_open) = text.trim_start().strip_prefix(open) else { continue };
            let from_reasoning = after_open.trim_start();

            let close = match from_reasoning.split_once(thought.close.trim()) {
                Some((reasoning, answer)) => {
                    let answer_at = from_reasoning.len() - answer.trim_start().len();
                    &from_reasoning[reasoning.trim_end().len()..answer_at]
                }
                None => thought.close.as_str(),
            };
            return Some(Thought { open: text[..text.len() - from_reasoning.len()].into(), close: close.into() });
        }
        None
    }

    /// The text that is trained for a reply to a greeting, unless the template refuses it.
    fn trained_text(&self, parts: &ReplyParts, inline_thought: Option<&Thought>) -> Option<String> {
        let messages = vec![message("user", "Hi"), parts.to_chat_message(inline_thought)];
        let encoded = self.encode(&Content::Chat { messages, tools: None, first_trained: 0 }).ok()?;
        let sequence = encoded.sequences().last()?;
        Some(self.tokenizer.decode_with_special_tokens(&sequence.ids()[sequence.reply()]))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::data::{
        ToolCall,
        examples::{self, EXAMPLES, MARKED_STRINGS, Trained},
    };

    #[test]
    fn a_saved_reply_is_trained_as_the_model_wrote_it_in_every_family() {
        let call = ToolCall { name: "note".into(), arguments: json!({"count": 2}).as_object().unwrap().clone() };
        let answer = ReplyParts { reasoning: "Two.\nYes.".into(), content: "Done.".into(), tool_calls: Vec::new() };
        let calling = ReplyParts { content: String::new(), tool_calls: vec![call], ..answer.clone() };

        for example in EXAMPLES {
            let encoder = example.encoder(&[]);
            for parts in [&answer, &calling] {
                let Trained { prompt, reply } = examples::trained(&encoder, parts).unwrap();
                let inline_thought = encoder.inline_thought(&prompt, &reply);
                assert!(inline_thought.is_none() || !encoder.reply_format.has_thought_of_family(), "{}", example.name);

                let saved = encoder.trained_text(&encoder.read_reply(&prompt, &reply), inline_thought.as_ref());
                assert_eq!(saved.unwrap(), encoder.tokenizer.decode_with_special_tokens(&reply), "{}", example.name);
            }
        }
    }

    #[test]
    fn markers_that_the_template_would_not_write_stay_in_the_text() {
        let without_reasoning = examples::BARE_JSON.with_prompt("<|model|>");
        for example in [without_reasoning, MARKED_STRINGS] {
            let encoder = example.encoder(&[]);
            let prompt = encoder.prompt_within("Hi", 100).unwrap().unwrap();
            for text in ["<think>t</think>Yes.", "<think>\nWhy?\n</think>\nYes.", "<think>\n\n</think>\n\nYes."] {
                let reply = encoder.tokenizer.inner.encode(text, false).unwrap().get_ids().to_vec();
                let parts = encoder.read_reply(&prompt, &reply);
                assert_eq!(parts.content, "Yes.");

                let saved = encoder.trained_text(&parts, encoder.inline_thought(&prompt, &reply).as_ref());
                assert_eq!(saved.unwrap(), format!("{text}<|done|>"), "{}", example.name);
            }
        }
    }
}
