//! Rewrites what OpenAI's API allows and a strict chat template does not, with nothing lost.
//!
//! Each change is made only for a template that needs it, so that others get the prompts on which they were trained.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::data::{Encoder, REASONING_KEYS, Record, TemplateInput, ToolCall, message};

/// A word that no template writes by itself.
const PLACEHOLDER: &str = "zq9";
const CALLS: &str = "tool_calls";

pub fn fit_to_template(mut messages: Vec<Record>, input: &mut TemplateInput, encoder: &Encoder) -> Vec<Record> {
    if input.tools.is_some() && encoder.conversation_text(vec![greeting()], input).is_err() {
        add_missing_descriptions(input);
    }

    let instructions = messages.iter().take_while(|message| is_instruction(message)).count();
    if instructions > 1 && !writes_all(&messages[..instructions], input, encoder) {
        let texts: Vec<_> = messages[..instructions].iter().map(|message| text_in(message, "content")).collect();
        messages[0]["content"] = texts.join("\n\n").into();
        messages.drain(1..instructions);
    }

    let has_calls = |message: &Record| message.contains_key(CALLS);
    if messages.iter().any(has_calls) && refuses_content_beside_reasoning(input, encoder) {
        for reply in messages.iter_mut().filter(|message| has_calls(message)) {
            move_reasoning_into_content(reply);
        }
    }

    if encoder.reply_format.calls.as_ref().is_some_and(|calls| calls.between.is_none()) {
        return with_one_call_a_turn(messages);
    }
    messages
}

fn greeting() -> Record {
    message("user", "Hi")
}

fn text_in<'a>(message: &'a Record, key: &str) -> &'a str {
    message.get(key).and_then(Value::as_str).unwrap_or_default()
}

fn add_missing_descriptions(input: &mut TemplateInput) {
    for tool in input.tools.as_mut().and_then(Value::as_array_mut).into_iter().flatten() {
        let function = if tool.get("function").is_some() { &mut tool["function"] } else { tool };
        if function.is_object() && function["description"].is_null() {
            function["description"] = "".into();
        }
    }
}

fn is_instruction(message: &Record) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

/// Whether the template writes each of these messages when a conversation begins with them.
fn writes_all(instructions: &[Record], input: &TemplateInput, encoder: &Encoder) -> bool {
    let mut probe: Vec<_> = instructions.iter().map(|given| message(text_in(given, "role"), PLACEHOLDER)).collect();
    probe.push(greeting());
    encoder.conversation_text(probe, input).is_ok_and(|text| text.matches(PLACEHOLDER).count() >= instructions.len())
}

/// Whether the template takes a call that has reasoning only if it has no content.
fn refuses_content_beside_reasoning(input: &TemplateInput, encoder: &Encoder) -> bool {
    let renders_with = |content: &str| {
        let call = ToolCall { name: "f".into(), arguments: Record::new() };
        let mut reply = message("assistant", content);
        reply.insert("reasoning_content".into(), PLACEHOLDER.into());
        reply.insert(CALLS.into(), json!([call.to_template_value("call12345")]));
        encoder.conversation_text(vec![greeting(), reply], input).is_ok()
    };
    !renders_with(PLACEHOLDER) && renders_with("")
}

/// Such a template takes the words beside a call for its reasoning, so it writes the two alike.
fn move_reasoning_into_content(reply: &mut Record) {
    let content = text_in(reply, "content");
    let reasoning = REASONING_KEYS.into_iter().map(|key| text_in(reply, key)).find(|text| !text.is_empty());
    if let Some(reasoning) = reasoning
        && !content.is_empty()
    {
        reply["content"] = format!("{reasoning}\n\n{content}").into();
        reply.retain(|key, _| !REASONING_KEYS.contains(&key.as_str()));
    }
}

fn with_one_call_a_turn(given: Vec<Record>) -> Vec<Record> {
    let mut messages = Vec::new();
    let mut rest = given.into_iter().peekable();
    while let Some(mut next) = rest.next() {
        let calls = match next.get_mut(CALLS) {
            Some(Value::Array(calls)) if calls.len() > 1 => std::mem::take(calls),
            _ => {
                messages.push(next);
                continue;
            }
        };

        let mut results = Vec::new();
        while let Some(result) = rest.next_if(|message| message["role"] == "tool") {
            results.push(result);
        }
        let results_of_calls = group_by_call(results, &calls);

        // The reply's own words go with its first call.
        let mut reply = next;
        for (call, results) in calls.into_iter().zip(results_of_calls) {
            reply.insert(CALLS.into(), json!([call]));
            messages.push(reply);
            messages.extend(results);
            reply = message("assistant", "");
        }
    }
    messages
}

/// The results of each call. Where ids do not tell the calls apart, the results are taken to be in their order.
fn group_by_call(results: Vec<Record>, calls: &[Value]) -> Vec<Vec<Record>> {
    let mut index_of_id = HashMap::new();
    for (index, call) in calls.iter().enumerate() {
        index_of_id.insert(call["id"].as_str().unwrap_or_default(), index);
    }
    if index_of_id.len() < calls.len() {
        index_of_id.clear();
    }

    let mut groups = vec![Vec::new(); calls.len()];
    for (position, result) in results.into_iter().enumerate() {
        let by_id = index_of_id.get(text_in(&result, "tool_call_id")).copied();
        groups[by_id.unwrap_or(position.min(calls.len() - 1))].push(result);
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{examples, parse_messages};

    /// It needs descriptions, and takes one system message, one call a turn, and either content or reasoning with that.
    const STRICT: &str = "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}{% endfor %}\
        {% for m in messages %}{% if m.role == 'assistant' %}<|model|>{% if m.tool_calls %}\
        {% if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% endif %}\
        {% if m.content or m.thinking %}<|on|>{{ m.content or m.thinking }}<|over|>{% endif %}\
        <|use|>{{ m.tool_calls[0].function.name }}<|text|>{{ m.tool_calls[0].function.arguments | tojson }}\
        {% else %}{{ m.content }}{% endif %}<|done|>\
        {% elif m.role != 'system' or loop.first %}[{{ m.content }}]{% endif %}{% endfor %}\
        {% if add_generation_prompt %}<|model|>{% endif %}";

    fn request() -> (Vec<Record>, TemplateInput) {
        let call = |id: &str, name: &str| json!({"id": id, "function": {"name": name, "arguments": {}}});
        let calls = [call("1", "f"), call("2", "g")];
        let messages = json!([
            {"role": "system", "content": "A"},
            {"role": "system", "content": "B"},
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": "Wait.", "reasoning_content": "Both.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "2", "content": "of g"},
            {"role": "tool", "tool_call_id": "1", "content": "of f"},
        ]);
        let tools = json!([{"function": {"name": "f"}}, {"function": {"name": "g", "description": null}}]);
        (parse_messages(messages, "messages").unwrap(), TemplateInput::of_tools(Some(&tools)))
    }

    #[test]
    fn a_strict_template_gets_all_of_an_agents_request() {
        let encoder = examples::encoder_for_published(STRICT, &[]);
        let (messages, mut input) = request();
        let fitted = fit_to_template(messages, &mut input, &encoder);

        let expected = "f:g:[A\n\nB][Go]<|model|><|on|>Both.\n\nWait.<|over|><|use|>f<|text|>{}<|done|>[of f]\
            <|model|><|use|>g<|text|>{}<|done|>[of g]<|model|>";
        assert_eq!(encoder.conversation_text(fitted, &input).unwrap(), expected);
    }

    #[test]
    fn a_lenient_template_gets_it_unchanged() {
        let encoder = examples::JSON_IN_TAGS.encoder(&[]);
        let (messages, mut input) = request();
        assert_eq!(fit_to_template(messages.clone(), &mut input, &encoder), messages);
        assert_eq!(input.tools, request().1.tools);
    }
}
