//! Finds a chat template's [`ReplyFormat`], by rendering small conversations whose texts are placeholders.
//!
//! Every text here is what a template writes after the question. With `C` for the content and `R` for the reasoning:
//!
//! ```text
//! the prompt          <end><assistant><think>
//! a plain reply       <end><assistant><think></think>C<end>
//! a reasoned reply    <end><assistant><think>R</think>C<end>
//! ```
//!
//! All three begin with the *turn's start*, `<end><assistant>`. The markers are what stands between that and the
//! placeholders. As this example shows, the three may share the opening of a thought too, which is no part of that start.

use serde_json::{Value, json};

use super::{
    call_probes::{FUNCTION, KEY, OTHER_FUNCTION, OTHER_KEY, call, find_call_format},
    chat_template::{ChatTemplate, Ending},
    dialect::Dialect,
};
use crate::{
    data::{
        reply::{CallFormat, ReplyFormat, Thought, ToolCall, after_marker, pieces, shared_pieces},
        row::{REASONING_KEYS, Record, message},
    },
    model::{SpecialToken, Tokenizer},
};

const QUESTION: &str = "Zq9Question";
const REASONING: &str = "Zq9Reasoning";
const CONTENT: &str = "Zq9Content";
/// Mistral's templates refuse an id that has not nine characters.
const CALL_ID: &str = "call12345";

/// What the probes have shown.
pub struct Findings {
    pub format: ReplyFormat,
    /// The special token that ends a turn of calls, if that is not one of the stop tokens already.
    pub end_of_calls: Option<SpecialToken>,
}

/// Renders a question and a reply to it.
pub struct Prober<'a> {
    pub template: &'a ChatTemplate,
    pub dialect: &'a Dialect,
    pub tokenizer: &'a Tokenizer,
    /// The token with which the template ends a plain reply.
    pub end_of_turn: Option<&'a SpecialToken>,
}

impl Prober<'_> {
    pub fn find_format(&self) -> Findings {
        let prompt = self.after_question(None, None).unwrap_or_default();
        let before_content = self.text_before(CONTENT, message("assistant", CONTENT)).unwrap_or_default();
        let mut turn_start = shared_pieces(&prompt, &before_content);

        let reasoned = self.reasoned_text(message("assistant", CONTENT), CONTENT);
        let mut thought = None;
        if let Some(reasoned) = &reasoned {
            turn_start = reasoned.turn_start(turn_start);
            thought = reasoned.thought(turn_start, &before_content[turn_start.len()..]);
        }
        let content_header = without_empty_thought(&before_content[turn_start.len()..], thought.as_ref());

        let end_of_calls = self.find_end_of_calls();
        let write_calls = |calls: &[ToolCall]| {
            let text = self.text_of_calls(calls)?;
            let reply = without_empty_thought(&text[shared_pieces(turn_start, &text).len()..], thought.as_ref());
            Some(self.before_stop(reply, end_of_calls.as_ref()).to_owned())
        };
        let calls = find_call_format(&write_calls);

        if thought.is_none() {
            thought = self
                .thought_before_calls(turn_start, calls.as_ref())
                .or_else(|| self.stated_thought())
                .or_else(|| self.thought_of_tokens());
        }
        Findings { format: ReplyFormat::new(thought, content_header.into(), calls, self.tokenizer), end_of_calls }
    }

    /// What the template writes after the question: through the `reply`, or else through the prompt for one.
    fn after_question(&self, reply: Option<Record>, tools: Option<&Value>) -> Option<String> {
        let ending = if reply.is_some() { Ending::LastMessage } else { Ending::GenerationPrompt };
        let mut turns = vec![self.dialect.template_value(&message("user", QUESTION))];
        if let Some(mut reply) = reply {
            self.dialect.adapt(&mut reply).ok()?;
            turns.push(self.dialect.template_value(&reply));
        }

        let tools = tools.map(|tools| minijinja::Value::from(minijinja::value::Serde(tools)));
        let text = self.template.render(&turns, tools.as_ref(), ending).ok()?;
        let (_, after) = text.rsplit_once(QUESTION)?;
        Some(after.into())
    }

    /// What the template writes between the question and a `placeholder` in the reply.
    fn text_before(&self, placeholder: &str, reply: Record) -> Option<String> {
        let tools = if reply.contains_key("tool_calls") { Some(probe_tools()) } else { None };
        let text = self.after_question(Some(reply), tools.as_ref())?;
        let (before, _) = text.split_once(placeholder)?;
        Some(before.into())
    }

    /// Gives a reply reasoning, and renders it as far as a `placeholder` that follows that.
    fn reasoned_text(&self, mut reply: Record, placeholder: &str) -> Option<ReasonedText> {
        reply.insert(REASONING_KEYS[0].into(), REASONING.into());
        let text = self.text_before(placeholder, reply)?;
        let (before, after) = text.split_once(REASONING)?;
        Some(ReasonedText { before: before.into(), after: after.into() })
    }

    /// The markers of a template that writes reasoning only if a call follows it, as Gemma 4's first one does.
    fn thought_before_calls(&self, turn_start: &str, calls: Option<&CallFormat>) -> Option<Thought> {
        let opening = &calls?.opening;
        let reasoned = self.reasoned_text(reply_of_calls(&[call(FUNCTION, json!({}))]), FUNCTION)?;
        let (close, _) = reasoned.after.rsplit_once(opening.as_str())?;
        thought_between(reasoned.before.strip_prefix(turn_start)?, close)
    }

    /// The markers that the tokenizer's `response_template` gives as plain texts.
    fn stated_thought(&self) -> Option<Thought> {
        let fields = &self.tokenizer.response_template["fields"];
        let field = REASONING_KEYS.iter().find_map(|key| fields.get(key))?;
        thought_between(field["open"].as_str()?, field["close"].as_str()?)
    }

    /// The markers for which the tokenizer has tokens. Some models reason although their templates never write that.
    fn thought_of_tokens(&self) -> Option<Thought> {
        for (open, close) in [("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]")] {
            if self.tokenizer.inner.token_to_id(close.trim()).is_some() {
                return thought_between(open, close);
            }
        }
        None
    }

    fn text_of_calls(&self, calls: &[ToolCall]) -> Option<String> {
        self.after_question(Some(reply_of_calls(calls)), Some(&probe_tools()))
    }

    /// The special token that stands last in a turn of calls, if no stop token does. A model's files need not list it.
    fn find_end_of_calls(&self) -> Option<SpecialToken> {
        // None is looked for in a template that does not end even a plain reply with a special token.
        self.end_of_turn?;
        let calls = [call(FUNCTION, json!({})), call(OTHER_FUNCTION, json!({}))];
        let text = self.text_of_calls(&calls).or_else(|| self.text_of_calls(&calls[..1]))?;
        let (_, from_name) = text.split_once(FUNCTION)?;
        if self.before_stop(from_name, None) != from_name {
            return None;
        }

        // A token that ends each call does not end the turn.
        let mut tokens = self.tokenizer.special_tokens().into_iter();
        tokens.find(|token| from_name.trim_end().ends_with(&token.text) && from_name.matches(&token.text).count() == 1)
    }

    /// The texts of the tokens that stop generation.
    pub fn stop_texts(&self, end_of_calls: Option<&SpecialToken>) -> Vec<String> {
        let mut stops: Vec<_> = self.end_of_turn.into_iter().chain(end_of_calls).map(|end| end.text.clone()).collect();
        stops.extend(self.tokenizer.stops.iter().filter_map(|&id| self.tokenizer.inner.id_to_token(id)));
        stops
    }

    /// A reply's text up to the first token that stops generation.
    fn before_stop<'t>(&self, mut text: &'t str, end_of_calls: Option<&SpecialToken>) -> &'t str {
        for stop in self.stop_texts(end_of_calls) {
            if let Some((before, _)) = text.split_once(&stop) {
                text = before;
            }
        }
        text
    }
}

/// What a template writes from the question to the reasoning, and from there to the next part.
struct ReasonedText {
    before: String,
    after: String,
}

impl ReasonedText {
    /// The start of the assistant's turn, which is `shared` by the prompt and a plain reply, without any thought's marker.
    fn turn_start<'a>(&self, shared: &'a str) -> &'a str {
        // Texts are compared in pieces, which are whole tags, words or other characters, so no marker is cut in two.
        let shared = shared_pieces(shared, &self.before);
        // If more text stands between the shared start and the reasoning, that text is the opening marker.
        if !self.before[shared.len()..].trim().is_empty() {
            return shared;
        }

        // The prompt and the plain reply have both opened a thought too, so its marker is the last piece of `shared`.
        let marker = pieces(shared.trim_end()).last().unwrap_or_default();
        &shared[..shared.trim_end().len() - marker.len()]
    }

    /// The markers, if the next part is the content. A plain reply has `before_content` after the start of its turn.
    fn thought(&self, turn_start: &str, before_content: &str) -> Option<Thought> {
        let open = self.before.strip_prefix(turn_start)?;
        // `after` is the closing marker, followed by any header that the content has. Where a plain reply has an empty
        // thought, or only repeats `after`, it shows no such header, and all of `after` is taken for the marker.
        let has_empty_thought = after_marker(before_content, open).is_some();
        if has_empty_thought || before_content.trim() == self.after.trim() {
            return thought_between(open, &self.after);
        }
        thought_between(open, self.after.strip_suffix(before_content).unwrap_or(&self.after))
    }
}

fn thought_between(open: &str, close: &str) -> Option<Thought> {
    if open.trim().is_empty() || close.trim().is_empty() {
        return None;
    }
    Some(Thought { open: open.into(), close: close.into() })
}

/// The start of a reply, without the empty thought that some templates put there. The prompt may have opened that.
fn without_empty_thought<'a>(text: &'a str, of_family: Option<&Thought>) -> &'a str {
    let thought = of_family.cloned().unwrap_or_else(Thought::usual);
    let inside = after_marker(text, &thought.open).unwrap_or(text);
    match after_marker(inside, &thought.close) {
        Some(rest) => rest.trim_start(),
        None => text,
    }
}

fn reply_of_calls(calls: &[ToolCall]) -> Record {
    let mut reply = message("assistant", "");
    reply.insert("tool_calls".into(), calls.iter().map(|call| call.to_template_value(CALL_ID)).collect());
    reply
}

/// The tools that the probes call.
pub fn probe_tools() -> Value {
    let argument = json!({"type": "string", "description": "A text."});
    let parameters = json!({"type": "object", "properties": {KEY: argument, OTHER_KEY: argument}, "required": []});

    let mut tools = Vec::new();
    for name in [FUNCTION, OTHER_FUNCTION] {
        let function = json!({"name": name, "description": "A function.", "parameters": parameters});
        tools.push(json!({"type": "function", "function": function}));
    }
    tools.into()
}
