//! Tests of what applications ask of the server: tools, reasoning, constraints, several choices and scored prompts.

use serde_json::{Value, json};

use super::{CHAT, MIX, Server, TEXT, chat};
use crate::support::*;

/// It writes reasoning and calls, lists the tools' names, and passes over a system message that is not the first.
const TEMPLATE: &str = r#"{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{{ reasoning_effort or '' }}
{%- for m in messages if m.role != 'system' or m == messages[0] %}<|im_start|>{{ m.role }}{{ m.name or '' }}{{ '\n' }}
{%- if m.reasoning_content %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' ~ ('<think>\n' if enable_thinking else '') }}{% endif %}"#;

/// A project with [`TEMPLATE`], in which the tiny model can learn one row by heart.
fn project_with_tools() -> Project {
    let project = Project::new(
        "chat_template: tools.jinja\nval_rows: 0\nmax_steps: 120\nlearning_rate: 0.01\n\
         lora: {r: 16, dropout: 0.0, modules_to_save: [lm_head]}",
    );
    project.write("tools.jinja", TEMPLATE);
    project
}

/// The tools `weigh` and `ring`, each of which takes a `unit` of these.
fn tools(units: &[&str], is_strict: bool) -> Value {
    let parameters = json!({"type": "object", "properties": {"unit": {"enum": units}}, "required": ["unit"]});
    let function = |name| json!({"name": name, "parameters": parameters, "strict": is_strict});
    ["weigh", "ring"].map(|name| json!({"type": "function", "function": function(name)})).into()
}

fn call(name: &str, arguments: &str) -> Value {
    json!({"id": "abcDEF123", "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// Each of a message's calls as its name and then its arguments.
fn calls_in(message: &Value) -> Vec<String> {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let text = |call: &Value, key: &str| call["function"][key].as_str().unwrap().to_owned();
    calls.map(|call| text(call, "name") + &text(call, "arguments")).collect()
}

/// The choices with this index in a stream's chunks.
fn choices_at(chunks: &[Value], index: usize) -> Vec<&Value> {
    chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index).collect()
}

fn joined(choices: &[&Value], pointer: &str) -> String {
    choices.iter().filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}

fn json_in(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}

#[test]
fn a_reply_has_its_reasoning_and_the_calls_that_the_request_allows() {
    let project = project_with_tools();
    let calls = [call("weigh", r#"{"unit": "kg"}"#), call("ring", r#"{"unit": "lb"}"#)];
    let reply = json!({"role": "assistant", "reasoning_content": "Both.", "tool_calls": calls});
    let offered = tools(&["kg", "lb"], false);
    let row = json!({"tools": offered, "messages": [{"role": "user", "content": "Go"}, reply]});
    project.write("row.jsonl", json_lines([row]));
    project.json("train --set data_dir=row.jsonl --run-dir run");
    let server = Server::start(&project, "--adapter run");

    let request = |mut fields: Value| {
        fields.as_object_mut().unwrap().entry("tools").or_insert(offered.clone());
        fields.as_object_mut().unwrap().entry("max_tokens").or_insert(json!(300));
        chat("Go", fields)
    };
    let choice_for = |fields: Value| server.json(CHAT, &request(fields))["choices"][0].clone();
    let both = [r#"weigh{"unit":"kg"}"#, r#"ring{"unit":"lb"}"#];

    let whole = server.json(CHAT, &request(json!({})));
    let message = &whole["choices"][0]["message"];
    assert_eq!(calls_in(message), both, "{whole}");
    assert_eq!(message["reasoning_content"], "Both.");
    assert_eq!(message["content"], Value::Null);
    assert_eq!(whole["choices"][0]["finish_reason"], "tool_calls");
    let ids = [0, 1].map(|index| message["tool_calls"][index]["id"].as_str().unwrap());
    assert!(ids[0] != ids[1] && ids[0].len() == 9 && ids[0].bytes().all(|byte| byte.is_ascii_alphanumeric()));
    let tokens = whole["usage"]["completion_tokens"].as_u64().unwrap();
    assert!(
        (1..tokens / 2).contains(&whole["usage"]["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap())
    );

    let chunks = server.chunks(CHAT, request(json!({})));
    let streamed = choices_at(&chunks, 0);
    let last = streamed.last().unwrap();
    assert_eq!(joined(&streamed, "/delta/reasoning_content"), "Both.");
    assert_eq!(joined(&streamed, "/delta/content"), "");
    assert_eq!(calls_in(&last["delta"]), both);
    assert_eq!(last["delta"]["tool_calls"][1]["index"], 1);
    assert_eq!(last["finish_reason"], "tool_calls");

    let cut = choice_for(json!({"max_tokens": tokens - 1}));
    assert_eq!(calls_in(&cut["message"]), both);
    assert_eq!(cut["finish_reason"], "length");

    let calls_for = |fields: Value| calls_in(&choice_for(fields)["message"]);
    assert_eq!(calls_for(json!({"parallel_tool_calls": false})), both[..1]);
    assert_eq!(calls_for(json!({"tool_choice": "required"})), both);
    assert_eq!(calls_for(json!({"response_format": {"type": "json_object"}})), both);
    assert!(calls_for(json!({"tool_choice": "none"})).is_empty());

    let named = json!({"type": "function", "function": {"name": "ring"}});
    assert_eq!(calls_for(json!({"tool_choice": named, "tools": tools(&["g"], false)})), [r#"ring{"unit":"g"}"#]);
    let strict = json!({"tools": tools(&["g"], true), "parallel_tool_calls": false});
    assert_eq!(calls_for(strict), [r#"weigh{"unit":"g"}"#]);
}

#[test]
fn all_of_a_request_reaches_the_template_or_it_is_refused() {
    let project = project_with_tools();
    let server = Server::start(&project, "");
    let prompt_of = |fields: Value| server.json(CHAT, &chat("Go", fields))["usage"]["prompt_tokens"].as_u64().unwrap();
    let bare = prompt_of(json!({}));
    assert!(prompt_of(json!({"tools": tools(&["kg"], false)})) > bare);
    assert!(prompt_of(json!({"reasoning_effort": "none"})) > bare);

    let harmless = json!({"store": true, "verbosity": "medium", "prediction": {"type": "content", "content": "So"}});
    assert_eq!(prompt_of(harmless), bare);

    let many_turns = vec![json!({"role": "user", "content": "Go"}); 100];
    let multiplied = chat("", json!({"messages": many_turns, "fields": {"topic": "a".repeat(50_000)}}));
    assert!(server.call(CHAT, "", &multiplied.to_string()).body.contains("more than 4 MiB"));

    // A call with malformed arguments, as a client sends it back, is the same as its tidy form.
    let question = json!({"role": "user", "content": "Go"});
    let sent_back = json!([
        question,
        {"role": "assistant", "content": null, "refusal": null, "annotations": [], "tool_calls": [call("ring", "{unit")]},
        {"role": "tool", "tool_call_id": "abcDEF123", "content": "4"},
    ]);
    let tidy = json!([
        question,
        {"role": "assistant", "tool_calls": [call("ring", r#"{"malformed_arguments": "{unit"}"#)]},
        {"role": "tool", "name": "ring", "content": "4"},
    ]);
    assert_eq!(prompt_of(json!({"messages": sent_back})), prompt_of(json!({"messages": tidy})));

    let thinks = |fields: Value| server.json(CHAT, &chat("Go", fields))["choices"][0]["message"]["content"] == "";
    let switch = |is_on: bool| json!({"enable_thinking": is_on});
    assert!(thinks(json!({"chat_template_kwargs": switch(true)})));
    assert!(thinks(json!({"reasoning_effort": "low"})));
    assert!(!thinks(json!({"reasoning_effort": "none"})));
    assert!(!thinks(json!({"reasoning_effort": "low", "chat_template_kwargs": switch(false)})));

    // The text of this system message is in the prompt all the same.
    let late_system = json!({"messages": [question, {"role": "system", "content": "Go"}]});
    let refusal = server.call(CHAT, "", &chat("", late_system).to_string());
    assert!(refusal.status == 400 && refusal.body.contains("leaves out message 2"), "{}", refusal.body);
}

#[test]
fn a_reply_of_an_untrained_model_has_the_form_that_is_asked_for() {
    let project = Project::empty();
    let server = Server::start(&project, MIX);
    let schema = json!({"type": "object", "properties": {"size": {"enum": ["S", "M"]}}, "required": ["size"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"name": "shirt", "strict": true, "schema": schema}});
    let sizes = [json!({"size": "S"}), json!({"size": "M"})];

    let sampled = json!({"response_format": format, "n": 4, "temperature": 1, "seed": 1, "max_tokens": 300});
    for choice in server.json(CHAT, &chat("hello", sampled))["choices"].as_array().unwrap() {
        assert!(sizes.contains(&json_in(&choice["message"]["content"])), "{choice}");
    }
    let completed = server.json(TEXT, &json!({"prompt": "a", "response_format": format, "seed": 1, "max_tokens": 300}));
    assert!(sizes.contains(&json_in(&completed["choices"][0]["text"])));

    let in_object = json!({"response_format": {"type": "json_object", "schema": {"const": 7}}, "max_tokens": 300});
    assert_eq!(json_in(&server.reply("hello", in_object)), 7);

    let object = server.reply("hello", json!({"response_format": {"type": "json_object"}}));
    assert!(object.as_str().unwrap().starts_with('{'), "{object}");
    let reply_with = |wanted: Value| server.reply("hello", json!({"structured_outputs": wanted, "max_tokens": 20}));
    assert_eq!(reply_with(json!({"choice": ["maybe"]})), "maybe");
    assert_eq!(reply_with(json!({"regex": "7{3}", "json": null})), "777");
}

#[test]
fn each_choice_has_a_seed_of_its_own_whole_and_streamed() {
    let project = Project::empty();
    let server = Server::start(&project, MIX);
    let no_stop_token = json!({"2": -100});
    let request =
        |count: usize| chat("hello", json!({"n": count, "temperature": 1.5, "seed": 7, "logit_bias": no_stop_token}));
    let whole = server.json(CHAT, &request(3));
    let alone = server.json(CHAT, &request(1));

    let texts = [0, 1, 2].map(|index| whole["choices"][index]["message"]["content"].as_str().unwrap());
    assert!(texts[0] != texts[1] && texts[1] != texts[2]);
    assert_eq!(whole["choices"][0], alone["choices"][0]);
    assert_eq!(whole["usage"]["prompt_tokens"], alone["usage"]["prompt_tokens"]);
    assert_eq!(whole["usage"]["completion_tokens"], 24);

    let chunks = server.chunks(CHAT, request(3));
    for (index, text) in texts.into_iter().enumerate() {
        let streamed = choices_at(&chunks, index);
        assert_eq!(joined(&streamed, "/delta/role"), "assistant");
        assert_eq!(joined(&streamed, "/delta/content"), text);
        assert_eq!(joined(&streamed, "/finish_reason"), "length");
    }
}

#[test]
fn a_bias_brings_a_token_on_and_the_penalties_hold_it_back() {
    let project = Project::empty();
    let server = Server::start(&project, MIX);
    // Only these two tokens can win. The penalties are enough for the less likely one to get a turn.
    let runs_with = |penalty: f64| {
        let mut body = json!({"prompt": [5], "max_tokens": 12, "temperature": 0, "logprobs": 0});
        body["logit_bias"] = json!({"70": 100, "71": 88});
        body["frequency_penalty"] = penalty.into();
        body["presence_penalty"] = penalty.into();
        let mut tokens = server.json(TEXT, &body)["choices"][0]["logprobs"]["tokens"].as_array().unwrap().clone();
        tokens.dedup();
        tokens.len()
    };
    assert_eq!(runs_with(0.0), 1);
    assert!(runs_with(2.0) > 1);

    // A stop that is a special token ends the reply, though it is in no text.
    let stopped = server.json(CHAT, &chat("hello", json!({"logit_bias": {"1": 100}, "stop": "<|im_start|>"})));
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");
    assert_eq!(stopped["usage"]["completion_tokens"], 1);
}

#[test]
fn an_echoed_prompt_has_the_log_probabilities_with_which_it_would_be_generated() {
    let project = Project::empty();
    let server = Server::start(&project, MIX);
    let complete = |fields: Value| {
        let mut body = json!({"temperature": 0, "logprobs": 1, "max_tokens": 1});
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        server.json(TEXT, &body)
    };
    let forced = complete(json!({"prompt": [0, 9], "logit_bias": {"70": 100}}));
    let expected = &forced["choices"][0]["logprobs"]["token_logprobs"][0];

    // The new token is the stop token, and must still be the last in the lists.
    let echoed = complete(json!({"prompt": [[0, 9, 70], [0, 9]], "n": 2, "echo": true, "logit_bias": {"2": 100}}));
    let log_probs = [0, 1, 2, 3].map(|index| &echoed["choices"][index]["logprobs"]);
    assert_eq!(log_probs.map(|lists| lists["token_logprobs"].as_array().unwrap().len()), [4, 4, 3, 3]);
    assert_eq!(echoed["usage"], json!({"prompt_tokens": 5, "completion_tokens": 4, "total_tokens": 9}));
    assert!(log_probs[0]["token_logprobs"][0].is_null() && log_probs[0]["top_logprobs"][0].is_null());
    assert_close(&log_probs[0]["token_logprobs"][2], expected, 1e-4, "the log-probability");

    let only_prompts = json!({"prompt": ["so it is", "no"], "echo": true, "max_tokens": 0, "logprobs": 1});
    let scored = complete(only_prompts.clone());
    let chunks = server.chunks(TEXT, only_prompts);
    for (index, text) in ["so it is", "no"].into_iter().enumerate() {
        let choice = &scored["choices"][index];
        let streamed = choices_at(&chunks, index);
        let offsets = streamed.iter().flat_map(|choice| choice["logprobs"]["text_offset"].as_array().unwrap());
        assert_eq!(choice["text"], text);
        assert_eq!(joined(&streamed, "/text"), text);
        assert_eq!(offsets.cloned().collect::<Value>(), choice["logprobs"]["text_offset"]);
    }
}

#[test]
fn the_base_model_has_its_new_modules_untrained() {
    let project = Project::new("max_steps: 5\nlearning_rate: 0.05\nval_rows: 0");
    project.write(
        "graph.yaml",
        "- through: {base: model.embed_tokens}\n- through: {layers: {from: 0, to: 1}}\n\
         - also: {linear: {name: extra, input: 64, output: 64, init: zeros}}\n\
         - through: {base: model.norm}\n- through: {base: lm_head}\n",
    );
    let untrained = project.json("generate --prompt hello --max-new-tokens 8")["text"].clone();
    project.json("train --run-dir run");

    let server = Server::start(&project, "--adapter a=run");
    assert_eq!(server.reply("hello", json!({"model": "base"})), untrained);
    assert_ne!(server.reply("hello", json!({"scales": ["a=0"]})), untrained);
}

#[test]
fn each_request_is_logged_without_its_text_or_its_key() {
    let project = Project::empty();
    let server = Server::start(&project, &format!("{MIX} --api-key secret"));
    let key = "Authorization: Bearer secret\r\n";
    assert_eq!(server.call("/health", "", "").status, 200);
    assert_eq!(server.call("/secret?secret", "", "").status, 401);
    assert_eq!(server.call(CHAT, key, &chat("secret", json!({"model": "secret"})).to_string()).status, 404);
    assert_eq!(server.call(CHAT, key, &chat("secret", json!({"stream": true})).to_string()).status, 200);

    let expected = ["GET /health 200", "GET (an unknown path) 401", "POST /v1/chat/completions 404", "in, 8 out\n"];
    until_true("the log's lines", || expected.iter().all(|line| project.read("server.log").contains(line)));
    assert!(!project.read("server.log").contains("secret"));
}
