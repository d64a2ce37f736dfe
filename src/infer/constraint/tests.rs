//! Tests that whatever a constraint allows is read as what its rule asks for, in each family's markers and in a batch.

use std::collections::HashMap;

use candle_core::Device;
use serde_json::{Value, json};

use super::*;
use crate::{
    data::{
        Encoder, ReplyParts, Tool,
        examples::{EXAMPLES, Example, JSON_IN_TAGS, MARKED_STRINGS, PARAMETERS_IN_TAGS, tools},
        now,
    },
    infer::{AdaptedModel, Finish, Request, Sampling, generate_in_order},
    model::Model,
    ops::Picked,
    random::Key,
    testing::{case, experiment},
};

fn schema() -> Value {
    let tags = json!({"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 1, "maxItems": 2});
    let properties = json!({"age": {"type": "integer", "minimum": 1, "maximum": 99}, "tags": tags});
    json!({"type": "object", "properties": properties, "required": ["age", "tags"], "additionalProperties": false})
}

fn choices() -> Vec<String> {
    ["no", "not sure", "\"é\"", "<5"].map(String::from).into()
}

fn content_rules() -> [ContentRule; 3] {
    [ContentRule::Json(schema()), ContentRule::Regex(r"^[ a]{2}/\d$".into()), ContentRule::Choices(choices())]
}

#[track_caller]
fn assert_follows(rule: &ContentRule, content: &str) {
    let follows = match rule {
        ContentRule::Any => true,
        ContentRule::Choices(choices) => choices.iter().any(|choice| choice == content),
        ContentRule::Regex(pattern) => fancy_regex::Regex::new(pattern).unwrap().is_match(content).unwrap(),
        ContentRule::Json(_) => {
            let value: HashMap<String, Value> = serde_json::from_str(content).unwrap();
            let tags = value["tags"].as_array().unwrap();
            let are_short = tags.iter().all(|tag| tag.as_str().unwrap().chars().count() <= 2);
            value.len() == 2 && (1..=99).contains(&value["age"].as_u64().unwrap()) && tags.len() <= 2 && are_short
        }
    };
    assert!(follows, "{content:?} against {rule:?}");
}

/// Picks allowed tokens at random until one is a stop token, and reads them. It often takes those of `wished`, in
/// order, so that free texts come to an end.
fn random_reply(encoder: &Encoder, constraint: &Constraint, wished: &[u32], seed: u64) -> Option<ReplyParts> {
    let prompt = encoder.prompt("Well?", &Default::default()).unwrap();
    let mut reader = encoder.reply_reader(&prompt);
    reader.set_tools(Tool::all_in(&tools()).into());
    let mut row = constraint.begin(&mut reader, &encoder.stops).unwrap();

    let mut draws = Key(seed).draws();
    let mut ids = Vec::new();
    // A wished token is also the likeliest one.
    let as_pick = |&token: &u32| Some(Picked { token: u32::MAX, log_prob: None, alternatives: vec![(token, 0.0)] });
    let mut thought_start = Vec::new();
    if let Some(starts) = row.thought_starts.take() {
        let picks = starts.choose(wished.iter().take(starts.draft().len() + 1).map(as_pick).collect());
        thought_start.extend(picks.into_iter().flatten().filter(|picked| picked.log_prob.is_some()));
    }

    let mut wished = wished.iter().copied().peekable();
    while ids.len() < 600 {
        let allowed: Vec<u32> = (0..encoder.tokenizer.size as u32).filter(|&id| row.allowed.contains(id)).collect();
        let mut token = allowed[(draws.unit() * allowed.len() as f32) as usize];
        if let Some(next) = wished.next_if(|&next| ids.len() < thought_start.len() || row.allowed.contains(next)) {
            token = next;
        }

        if encoder.stops.contains(&token) {
            reader.push(&encoder.tokenizer.decode_with_special_tokens(&ids));
            reader.finish();
            return Some(reader.parts);
        }
        ids.push(token);
        row.advance(token).unwrap();
    }
    None
}

/// The tokens of a reply that thinks `Hm.`, and then has these calls or else the content `no`.
fn reasoned(encoder: &Encoder, calls: Value) -> Vec<u32> {
    let content = if calls == json!([]) { "no" } else { "" };
    let parts = json!({"reasoning": "Hm.", "content": content, "tool_calls": calls});
    crate::data::examples::trained(encoder, &serde_json::from_value(parts).unwrap()).unwrap().reply
}

fn compile(rule: &ReplyRule, encoder: &Encoder) -> crate::Result<Constraint> {
    Constraint::new(rule, &encoder.reply_format, &encoder.tokenizer)
}

#[test]
fn the_content_follows_its_rule_after_any_familys_reasoning() {
    for example in EXAMPLES {
        let encoder = example.encoder(&[]);
        let wished = reasoned(&encoder, json!([]));
        for rule in content_rules() {
            let constraint = compile(&rule.clone().into(), &encoder).unwrap();
            for seed in 0..4 {
                let parts = random_reply(&encoder, &constraint, &wished, seed).expect(example.name);
                assert_eq!(parts.reasoning, "Hm.", "{}", example.name);
                assert_follows(&rule, &parts.content);
            }
        }
    }
}

#[test]
fn a_thought_begins_only_if_the_model_would_write_its_marker() {
    // The first has a token for `<think>`. The second spells that out, and has other markers of its own.
    for example in [JSON_IN_TAGS, MARKED_STRINGS] {
        let encoder = example.encoder(&[]);
        let constraint = compile(&ContentRule::Json(schema()).into(), &encoder).unwrap();
        for (text, reasoning) in [("", ""), ("<title>Hm.", ""), ("<think>Hm.</think>", "Hm.")] {
            let wished = encoder.tokenizer.inner.encode(text, false).unwrap();
            let parts = random_reply(&encoder, &constraint, wished.get_ids(), 1).unwrap();
            assert_eq!(parts.reasoning, reasoning, "{text}");
            assert_follows(&ContentRule::Json(schema()), &parts.content);
        }
    }
}

#[test]
fn a_strict_tools_strings_are_held_to_their_schema_or_refused() {
    let arguments_for = |example: &Example, text: Value| -> crate::Result<Value> {
        let parameters = json!({"type": "object", "properties": {"text": text}, "required": ["text"]});
        let tools = vec![Tool { name: "note".into(), parameters, is_strict: true }];
        let rule = ReplyRule { content: None, calls: Some(CallRule { tools, allows_several: false }) };

        let encoder = example.encoder(&[]);
        let parts = random_reply(&encoder, &compile(&rule, &encoder)?, &reasoned(&encoder, json!([])), 0).unwrap();
        Ok(parts.tool_calls[0].arguments["text"].clone())
    };

    let digits = json!({"type": "string", "pattern": "^7{3}$"});
    assert_eq!(arguments_for(&MARKED_STRINGS, digits.clone()).unwrap(), "777");
    assert!(arguments_for(&PARAMETERS_IN_TAGS, digits).unwrap_err().to_string().contains("`pattern`"));
    for example in [MARKED_STRINGS, PARAMETERS_IN_TAGS] {
        assert_eq!(arguments_for(&example, json!({"const": "z"})).unwrap(), "z");
        assert_eq!(arguments_for(&example, json!({"anyOf": [{"enum": ["z"]}, {"const": "z"}]})).unwrap(), "z");
    }
}

#[test]
fn a_call_that_is_required_is_made_in_each_familys_markers() {
    let note = json!({"name": "note", "arguments": {"count": 12, "unit": "kg"}});
    let time = json!({"name": "get-time", "arguments": {}});
    for example in EXAMPLES {
        let encoder = example.encoder(&[]);
        let calls = if example.has_several_calls { json!([note, time]) } else { json!([note]) };
        let wished = reasoned(&encoder, calls.clone());

        let call_rule = CallRule { tools: Tool::all_in(&tools()), allows_several: true };
        for content in [None, Some(ContentRule::Any), Some(ContentRule::Json(schema()))] {
            let constraint = compile(&ReplyRule { content, calls: Some(call_rule.clone()) }, &encoder).unwrap();
            let parts = random_reply(&encoder, &constraint, &wished, 0).expect(example.name);
            assert_eq!(
                json!(parts),
                json!({"reasoning": "Hm.", "content": "", "tool_calls": calls}),
                "{}",
                example.name
            );
        }

        // This model would rather answer.
        let only_time = CallRule { tools: call_rule.tools[1..].into(), allows_several: false };
        let constraint = compile(&ReplyRule { content: None, calls: Some(only_time) }, &encoder).unwrap();
        let parts = random_reply(&encoder, &constraint, &reasoned(&encoder, json!([])), 0).expect(example.name);
        assert_eq!(json!(parts.tool_calls), json!([time]), "{}", example.name);
    }
}

#[test]
fn a_rule_that_cannot_be_honoured_is_refused_by_its_cause() {
    let mut definitions = json!({"d1500": {"type": "null"}});
    for index in 0..1500 {
        definitions[format!("d{index}")] = json!({"$ref": format!("#/$defs/d{}", index + 1)});
    }
    let encoder = JSON_IN_TAGS.encoder(&[]);
    assert!(compile(&ContentRule::Json(json!({"$defs": definitions, "$ref": "#/$defs/d0"})).into(), &encoder).is_ok());

    for (rule, cause) in [
        (ContentRule::Json(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (ContentRule::Json(json!({"not": {}, "x-guidance": {"lenient": true}})), "not"),
        (ContentRule::Json(json!({"type": "string", "format": "colour"})), "colour"),
        (ContentRule::Json(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (ContentRule::Json(json!({"$ref": "other.json"})), "other.json"),
        (ContentRule::Json(json!({"const": "a".repeat(70_000)})), "limit is 64 KiB"),
        (ContentRule::Json(json!({"properties": {"id": {"minimum": (1u64 << 53) + 1}}})), "9007199254740993"),
        (ContentRule::Regex("a(?=b)".into()), "look-around"),
        (ContentRule::Choices(Vec::new()), "empty"),
    ] {
        let message = compile(&rule.into(), &encoder).err().expect(cause).to_string();
        assert!(message.contains(cause) && !message.contains("rule_"), "{message}");
    }
}

#[test]
fn rows_of_one_batch_each_follow_their_own_rule() {
    for family in ["llama", "qwen3"] {
        let adapted = AdaptedModel::new(Model::load(&case(&format!("models/{family}")), &Device::Cpu).unwrap());
        let encoder = Encoder::new(&adapted.model.tokenizer, &experiment(family, &[]).train, now()).unwrap();

        let mut requests = Vec::new();
        for rule in content_rules() {
            let constraint = compile(&rule.clone().into(), &encoder).unwrap();
            for seed in 0..4 {
                let sampling = Sampling { temperature: 1.0, seed, ..Sampling::greedy(200) };
                let prompt = encoder.prompt("Well?", &Default::default()).unwrap();
                let mut request = Request::reply(prompt, adapted.runner().attached, &encoder, sampling);
                request.constrain(&constraint).unwrap();
                requests.push(Ok((rule.clone(), request)));
            }
        }

        let mut ended = 0;
        let mut check = |rule: ContentRule, reply: crate::Result<crate::infer::Reply>| {
            let reply = reply?;
            if reply.finish == Finish::Stop {
                assert_follows(&rule, &reply.parts.content);
                ended += 1;
            }
            Ok(())
        };
        generate_in_order(&adapted.model, requests.into_iter(), &mut || Ok(()), &mut check).unwrap();
        assert!(ended > 8, "{ended}");
    }
}
