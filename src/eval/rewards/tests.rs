//! Checks which part of a reply each reward judges, in every kind of family.

use serde_json::{Value, json};

use super::{Attempt, Rewards};
use crate::{
    data::{
        Content, Encoder, Problem, Record, ReplyParts,
        examples::{self, EXAMPLES, JSON_IN_TAGS, THINKING_PARTS, Trained},
        message,
    },
    testing::experiment,
};

fn parts(value: Value) -> ReplyParts {
    serde_json::from_value(value).unwrap()
}

fn problem_with(reference: &ReplyParts) -> Problem {
    let messages = vec![message("user", "Well?"), reference.to_chat_message(None)];
    Problem::new(&Content::Chat { messages, tools: Some(examples::tools()), first_trained: 0 }, Record::new())
}

/// The `rewards` of a reply.
fn scores(rewards: &str, problem: &Problem, trained: &Trained, encoder: &Encoder) -> Vec<f64> {
    let config = experiment("llama", &["objective=grpo", &format!("rewards={rewards}")]).train;
    let attempt = Attempt::new(problem, &trained.prompt, &trained.reply, encoder);
    Rewards::new(&config).unwrap().score(&[attempt], &mut || Ok(())).unwrap()
}

#[test]
fn rewards_judge_the_content_and_pay_nothing_for_an_unfinished_thought() {
    let rewards = "[exact_match, final_number, json, chrf, {type: regex, pattern: '12'}]";
    let reasoning = "[12] perhaps, but let me go over all of it once again to be sure.";
    let problem = problem_with(&parts(json!({"content": "<think>Or 7?</think> [12]"})));

    for example in EXAMPLES {
        let encoder = example.encoder(&[]);
        let reply = parts(json!({"reasoning": reasoning, "content": "[12]"}));
        let mut trained = examples::trained(&encoder, &reply).unwrap();
        assert_eq!(scores(rewards, &problem, &trained, &encoder), [1.0; 5], "{}", example.name);

        trained.reply.truncate(40);
        assert_eq!(scores(rewards, &problem, &trained, &encoder), [0.0; 5], "{}", example.name);
    }
}

#[test]
fn a_reference_that_is_a_call_is_matched_only_by_that_call() {
    let noting = |text: &str| parts(json!({"tool_calls": [{"name": "note", "arguments": {"text": text, "count": 7}}]}));
    // Some families write the text "7" just as they write the number.
    let problem = problem_with(&noting("7"));

    for example in EXAMPLES {
        let encoder = example.encoder(&[]);
        for (reply, reward) in [(noting("7"), 1.0), (noting("8"), 0.0), (parts(json!({"content": "7"})), 0.0)] {
            let trained = examples::trained(&encoder, &reply).unwrap();
            assert_eq!(scores("[exact_match]", &problem, &trained, &encoder), [reward], "{}", example.name);
        }
    }
}

#[test]
fn a_pattern_that_names_a_marker_sees_all_that_was_written() {
    let reply = parts(json!({"reasoning": "Hm.", "content": "Yes."}));
    for (example, pattern, reward) in [
        (JSON_IN_TAGS, r"(?s)^<think>.+<\/think>\s*Yes", 1.0),
        (THINKING_PARTS, r"Hm\.\[/MUSE\]", 1.0),
        (JSON_IN_TAGS, "Hm", 0.0),
        (JSON_IN_TAGS, "^Yes", 1.0),
    ] {
        let encoder = example.encoder(&[]);
        let trained = examples::trained(&encoder, &reply).unwrap();
        let rewards = format!("[{{type: regex, pattern: '{pattern}'}}]");
        assert_eq!(scores(&rewards, &problem_with(&reply), &trained, &encoder), [reward], "{pattern}");
    }
}
