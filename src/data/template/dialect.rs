//! Gives a conversation's roles, reasoning and tool calls to a chat template in the form that it reads.
//!
//! Templates differ in where they look for reasoning, in whether they take a tool's arguments as an object or as JSON
//! text, and in whether they know a `developer`. That is found out once for each template, by rendering small examples.

use minijinja::{Value as TemplateValue, value::Serde};
use serde_json::{Value, json};

use super::{
    calls_in_content::CallsInContent,
    chat_template::{ChatTemplate, Ending},
    python_json::dumps,
};
use crate::{
    data::{
        reply::ToolCall,
        row::{REASONING_KEYS, Record, arguments_mut, is_trained_reply, parse_arguments},
    },
    error::Result,
    model::Tokenizer,
};

/// A word that no template writes by itself.
const PLACEHOLDER: &str = "zq9";

/// What one template reads.
pub struct Dialect {
    /// The keys whose reasoning it writes.
    reasoning_keys: Vec<&'static str>,
    /// Whether it takes reasoning only as a `thinking` part of the content, as Ministral's does.
    takes_thinking_part: bool,
    /// Whether it writes arguments that are JSON text as they are.
    takes_text: bool,
    /// Whether it fails on arguments that are an object, or prints them as Python would and not as JSON.
    needs_text: bool,
    /// How calls are written, if it lists tools and has no place for calls.
    calls_in_content: Option<CallsInContent>,
    has_developer_role: bool,
    /// Whether it writes a system message, and neither refuses nor ignores it.
    pub has_system_role: bool,
    /// Whether it tells the model of the tools that it is given.
    pub lists_tools: bool,
}

impl Dialect {
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        // No JSON writer would put two spaces there, so they come out only if the text is written as it is.
        let text = format!(r#"{{"{PLACEHOLDER}":  1}}"#);
        let from_text = render_call(template, text.as_str().into());
        let takes_text = from_text.contains(&text);

        let from_object = render_call(template, json!({PLACEHOLDER: 1}));
        // Python prints a dict's keys in single quotes.
        let writes_object_as_json =
            from_object.contains(PLACEHOLDER) && !from_object.contains(&format!("'{PLACEHOLDER}'"));
        let writes_calls = from_text.contains(PLACEHOLDER) || from_object.contains(PLACEHOLDER);
        let lists_tools = render(template, &[greeting()], Some(&one_tool(PLACEHOLDER))).contains(PLACEHOLDER);

        let reasoning_keys: Vec<_> = REASONING_KEYS.into_iter().filter(|key| writes_reasoning(template, key)).collect();
        Self {
            takes_thinking_part: reasoning_keys.is_empty() && writes_thinking_part(template),
            reasoning_keys,
            takes_text,
            needs_text: takes_text && !writes_object_as_json,
            calls_in_content: if lists_tools && !writes_calls { CallsInContent::of(tokenizer) } else { None },
            has_developer_role: has_developer_role(template),
            has_system_role: has_system_role(template),
            lists_tools,
        }
    }

    /// Puts some consecutive messages in this form. Two that are one turn become one message.
    pub fn adapt_all(&self, given: Vec<Record>) -> Result<Vec<Record>> {
        let mut messages: Vec<Record> = Vec::with_capacity(given.len());
        for mut message in given {
            if message["role"] == "developer" && !self.has_developer_role {
                message["role"] = "system".into();
                if let Some(system) = messages.last_mut().filter(|last| last["role"] == "system") {
                    system["content"] = format!("{}\n\n{}", content_of(system), content_of(&message)).into();
                    continue;
                }
            }

            match messages.last_mut() {
                Some(last) if goes_on_with_calls(last, &message) => move_calls(message, last),
                _ => messages.push(message),
            }
        }

        for message in &mut messages {
            self.adapt(message)?;
        }
        Ok(messages)
    }

    /// Puts a message's reasoning and calls in this form.
    pub fn adapt(&self, message: &mut Record) -> Result<()> {
        // Reasoning that is only under a key which the template does not read is copied to one that it does.
        if let Some(&key) = self.reasoning_keys.first()
            && first_text(message, &self.reasoning_keys).is_none()
            && let Some(reasoning) = first_text(message, &REASONING_KEYS)
        {
            message.insert(key.into(), reasoning.into());
        }

        if let Some(notation) = &self.calls_in_content
            && let Some(calls) = message.shift_remove("tool_calls")
        {
            message["content"] = [content_of(message), &notation.write(&ToolCall::all_in(&calls)?)].concat().into();
        }
        for arguments in arguments_mut(message) {
            match arguments {
                Value::String(_) if !self.takes_text => *arguments = parse_arguments(arguments.take())?,
                Value::Object(_) if self.needs_text => *arguments = dumps(arguments).into(),
                _ => {}
            }
        }
        Ok(())
    }

    /// An adapted message as the template gets it. Everywhere else, its content stays one text.
    pub fn template_value(&self, message: &Record) -> TemplateValue {
        let reasoning = first_text(message, &REASONING_KEYS).unwrap_or_default();
        if !self.takes_thinking_part || reasoning.is_empty() {
            return Serde(message).into();
        }

        let mut with_parts = message.clone();
        with_parts["content"] = thinking_and_text(reasoning, content_of(message));
        Serde(with_parts).into()
    }
}

/// The text under the first of `keys` that has one.
pub fn first_text<'a>(message: &'a Record, keys: &[&str]) -> Option<&'a str> {
    keys.iter().find_map(|key| message.get(*key)?.as_str())
}

pub fn content_of(message: &Record) -> &str {
    first_text(message, &["content"]).unwrap_or_default()
}

/// Whether `next` is only calls that belong to the reply before it. Some data sets have a message for each call.
fn goes_on_with_calls(reply: &Record, next: &Record) -> bool {
    let are_replies = reply["role"] == "assistant" && next["role"] == "assistant";
    let reasoning = first_text(next, &REASONING_KEYS).unwrap_or_default();
    let is_only_calls = next.get("tool_calls").is_some_and(Value::is_array)
        && content_of(next).trim().is_empty()
        && reasoning.trim().is_empty();
    let has_room_for_calls = reply.get("tool_calls").is_none_or(Value::is_array);
    are_replies && is_only_calls && has_room_for_calls && is_trained_reply(reply) == is_trained_reply(next)
}

fn move_calls(mut from: Record, to: &mut Record) {
    if let Some(Value::Array(more)) = from.shift_remove("tool_calls")
        && let Value::Array(calls) = to.entry("tool_calls").or_insert(json!([]))
    {
        calls.extend(more);
    }
}

fn thinking_and_text(reasoning: &str, text: &str) -> Value {
    let mut parts = vec![json!({"type": "thinking", "thinking": reasoning})];
    if !text.is_empty() {
        parts.push(json!({"type": "text", "text": text}));
    }
    parts.into()
}

fn writes_reasoning(template: &ChatTemplate, key: &str) -> bool {
    let answer = json!({"role": "assistant", "content": "Hi", key: PLACEHOLDER});
    // Some templates write it only before a call.
    let mut call = reply_with_call(json!({}));
    call[key] = PLACEHOLDER.into();

    render(template, &[greeting(), answer], None).contains(PLACEHOLDER)
        || render(template, &[greeting(), call], Some(&one_tool("f"))).contains(PLACEHOLDER)
}

fn writes_thinking_part(template: &ChatTemplate) -> bool {
    let reply = json!({"role": "assistant", "content": thinking_and_text(PLACEHOLDER, "Hi")});
    let text = render(template, &[greeting(), reply], None);
    // A template that knows no parts may print the list itself, with its texts in quotation marks.
    let is_quoted = ['\'', '"'].iter().any(|mark| text.contains(&format!("{mark}{PLACEHOLDER}{mark}")));
    text.contains(PLACEHOLDER) && !is_quoted
}

fn has_system_role(template: &ChatTemplate) -> bool {
    let system = json!({"role": "system", "content": PLACEHOLDER});
    render(template, &[system, greeting()], None).contains(PLACEHOLDER)
}

/// Whether a template writes a developer's message beside the system's, and not just as it would write any role's.
fn has_developer_role(template: &ChatTemplate) -> bool {
    let with_role = |role: &str| {
        let system = json!({"role": "system", "content": "Hi"});
        render(template, &[system, json!({"role": role, "content": PLACEHOLDER}), greeting()], None)
    };
    // `stranger` is a role that no template knows. Case is ignored, since a template may capitalise a role's name.
    let written = with_role("developer");
    written.contains(PLACEHOLDER)
        && written.to_lowercase() != with_role("stranger").to_lowercase().replace("stranger", "developer")
}

fn greeting() -> Value {
    json!({"role": "user", "content": "Hi"})
}

fn one_tool(name: &str) -> Value {
    let function = json!({"name": name, "description": "F.", "parameters": {"type": "object", "properties": {}}});
    json!([{"type": "function", "function": function}])
}

fn reply_with_call(arguments: Value) -> Value {
    // Mistral's templates refuse an id that does not have nine characters.
    let call = json!({"id": "call12345", "type": "function", "function": {"name": "f", "arguments": arguments}});
    json!({"role": "assistant", "content": "", "tool_calls": [call]})
}

/// Renders a reply that calls a tool with these arguments.
fn render_call(template: &ChatTemplate, arguments: Value) -> String {
    render(template, &[greeting(), reply_with_call(arguments)], Some(&one_tool("f")))
}

/// Renders some messages, or gives no text if the template fails.
fn render(template: &ChatTemplate, messages: &[Value], tools: Option<&Value>) -> String {
    let turns: Vec<_> = messages.iter().map(|message| TemplateValue::from(Serde(message))).collect();
    let tools = tools.map(|tools| TemplateValue::from(Serde(tools)));
    template.render(&turns, tools.as_ref(), Ending::LastMessage).unwrap_or_default()
}
