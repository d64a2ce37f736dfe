//! Tests that a row's reply does not depend on the other rows, that a shared prefix is computed once, and the text.

use std::{cell::RefCell, ops::Range};

use candle_core::Device;
use proptest::{
    prelude::*,
    test_runner::{TestCaseResult, TestRunner},
};

use super::{
    reply_text::{ReplyText, TextState},
    *,
};
use crate::{
    infer::AdaptedModel,
    model::{Model, Tokenizer},
    ops::agreement::difference,
    report::Silent,
    testing::{case, seeded},
};

const ADAPTER_NAMES: [&str; 3] = ["a", "b", "c"];
const SCALES: [f64; 3] = [0.0, 1.0, -0.6];

/// A model with adapters named `a`, `b` and so on. Its paths are under tests/reference.
fn adapted(folder: &str, model: &str, adapters: &[&str]) -> AdaptedModel {
    let model = Model::load(&case(&format!("../{folder}/models/{model}")), &Device::Cpu).unwrap();
    let mut adapted = AdaptedModel::new(model);
    for (name, adapter) in ADAPTER_NAMES.into_iter().zip(adapters) {
        adapted.load(name, case(&format!("../{folder}/adapters/{adapter}")), &Silent).unwrap();
    }
    adapted
}

fn request(adapted: &AdaptedModel, prompt: Vec<u32>, sampling: Sampling) -> Request {
    Request::new(prompt, adapted.runner().attached, &[], sampling)
}

fn step(decoder: &mut Decoder, adapted: &AdaptedModel) -> Vec<Update> {
    decoder.step(&adapted.model, &mut || Ok(())).unwrap()
}

#[derive(Debug)]
struct RandomRow {
    /// How many steps the decoder takes before the next row joins.
    steps: usize,
    /// How many tokens of its prompt are from the beginning that all rows have.
    shared_tokens: usize,
    rest_of_prompt: Vec<u32>,
    /// The index in `SCALES` of the first adapter's scale. The other adapters have the next ones.
    first_scale: usize,
    max_new_tokens: usize,
    /// Its draft is this many tokens of the right reply, and then `rest_of_draft`.
    right_in_draft: usize,
    rest_of_draft: Vec<u32>,
}

fn random_row() -> impl Strategy<Value = RandomRow> {
    let prompt = (0..45usize, prop::collection::vec(3..300u32, 1..12));
    let draft = (0..5usize, prop::collection::vec(3..300u32, 0..3));
    let fields = (0..3usize, prompt, 0..3usize, 0..7usize, draft);
    fields.prop_map(|(steps, prompt, first_scale, max_new_tokens, draft)| RandomRow {
        steps,
        shared_tokens: prompt.0,
        rest_of_prompt: prompt.1,
        first_scale,
        max_new_tokens,
        right_in_draft: draft.0,
        rest_of_draft: draft.1,
    })
}

/// The greedy reply by a whole forward pass for each token, in which nothing is reused.
fn reply_without_cache(adapted: &AdaptedModel, prompt: &[u32], max_new_tokens: usize) -> Vec<u32> {
    let mut ids = prompt.to_vec();
    for _ in 0..max_new_tokens {
        let logits = SharedDecoder::default().logits(&adapted.runner(), &ids, ids.len() - 1, &mut || Ok(())).unwrap();
        ids.extend(logits.argmax(1).unwrap().to_vec1::<u32>().unwrap());
    }
    ids.split_off(prompt.len())
}

fn check_rows_against_single_rows(adapted: &mut AdaptedModel, rows: Vec<RandomRow>, family: &str) -> TestCaseResult {
    let adapter_count = adapted.mix.adapters.len();
    let mut decoder = Decoder::default();
    let mut expected = Vec::new();
    let mut updates = Vec::new();
    for row in rows {
        for (index, name) in ADAPTER_NAMES[..adapter_count].iter().enumerate() {
            adapted.set_scale(name, None, SCALES[(row.first_scale + index) % 3]).unwrap();
        }
        let prompt: Vec<_> = (100..100 + row.shared_tokens as u32).chain(row.rest_of_prompt).collect();
        let alone = reply_without_cache(adapted, &prompt, row.max_new_tokens);

        let mut request = request(adapted, prompt, Sampling::greedy(row.max_new_tokens));
        request.draft = alone.iter().copied().take(row.right_in_draft).chain(row.rest_of_draft).collect();
        let id = decoder.add(&adapted.model, request);
        expected.push((id, alone));
        for _ in 0..row.steps {
            updates.extend(step(&mut decoder, adapted));
        }
    }
    while !decoder.is_empty() {
        updates.extend(step(&mut decoder, adapted));
    }

    for (id, alone) in expected {
        let of_row: Vec<_> = updates.iter().filter(|update| update.row == id).collect();
        let reply = of_row.iter().find_map(|update| update.end.clone()).unwrap().unwrap();
        let streamed: String = of_row.iter().map(|update| update.added.content.as_str()).collect();
        prop_assert_eq!(&reply.ids, &alone, "{}", family);
        prop_assert_eq!(&reply.parts.content, &adapted.model.tokenizer.decode(&alone));
        prop_assert_eq!(streamed, reply.parts.content);
    }
    Ok(())
}

/// Rows join at different steps, begin alike for different lengths, and have different scales and drafts.
#[test]
fn each_row_of_a_batch_gets_the_greedy_reply_that_it_gets_alone() {
    let batches = prop::collection::vec(random_row(), 2..8);
    for (folder, family, adapters) in [
        ("cases", "llama", &["llama-lora", "llama-dora", "llama-ia3"][..]),
        ("cases", "gpt2", &["gpt2-lora"]),
        ("cases", "qwen2", &["qwen2-allbias"]),
        ("families", "qwen35moe", &["qwen35moe-experts"]),
        ("families", "gptoss", &["gptoss-experts"]),
        ("families", "gemma4", &["gemma4-lora"]),
        ("families", "granitemamba", &["granitemamba-lora"]),
        ("families", "lfm2", &["lfm2-lora"]),
        ("families", "ministral3", &["ministral3-lora"]),
        ("families", "phi4long", &[]),
    ] {
        let adapted = RefCell::new(adapted(folder, family, adapters));
        let mut runner = TestRunner::new(seeded(4));
        runner.run(&batches, |rows| check_rows_against_single_rows(&mut adapted.borrow_mut(), rows, family)).unwrap();
    }
}

/// Runs a row for each of `endings`, whose prompts are the same 300 tokens and then that one three times. Returns how
/// many tokens were computed.
fn run_rows(decoder: &mut Decoder, adapted: &AdaptedModel, endings: Range<u32>) -> usize {
    let before = decoder.computed_tokens;
    for ending in endings {
        let prompt = (10..310).chain([ending; 3]).collect();
        decoder.add(&adapted.model, request(adapted, prompt, Sampling::greedy(2)));
    }
    while !decoder.is_empty() {
        step(decoder, adapted);
    }
    decoder.computed_tokens - before
}

#[test]
fn a_shared_prefix_is_computed_once_until_the_weights_change() {
    for adapted in [adapted("cases", "llama", &[]), adapted("families", "qwen35", &[])] {
        let mut decoder = Decoder::default();
        assert_eq!(run_rows(&mut decoder, &adapted, 3..7), 300 + 4 * 4);
        assert_eq!(run_rows(&mut decoder, &adapted, 7..27), 20 * 4);
        assert_eq!(run_rows(&mut decoder, &adapted, 27..28), 4);

        adapted.model.count_weights_change();
        assert_eq!(run_rows(&mut decoder, &adapted, 28..29), 304);
    }
}

#[test]
fn rows_that_leave_before_their_turn_push_out_no_prefix() {
    let adapted = adapted("cases", "llama", &[]);
    let mut decoder = Decoder::default();
    run_rows(&mut decoder, &adapted, 3..4);

    for _ in 0..10 {
        let row = decoder.add(&adapted.model, request(&adapted, vec![4, 5], Sampling::greedy(2)));
        decoder.remove(row);
    }
    assert_eq!(run_rows(&mut decoder, &adapted, 4..5), 4);
}

fn sampled_request(adapted: &AdaptedModel, seed: u64) -> Request {
    let sampling = Sampling { temperature: 1.0, top_k: 50, seed, ..Sampling::greedy(12) };
    request(adapted, vec![0, 9, 200], sampling)
}

#[test]
fn a_seed_gives_the_same_sample_in_any_batch() {
    let adapted = adapted("cases", "llama", &[]);
    let requests = (0..40).map(|seed| Ok((seed, sampled_request(&adapted, seed))));

    let mut replies = Vec::new();
    generate_in_order(&adapted.model, requests, &mut || Ok(()), &mut |seed, reply| {
        assert_eq!(seed as usize, replies.len());
        assert_eq!(reply, generate_one(&adapted.model, sampled_request(&adapted, seed), &Silent));
        replies.push(reply.unwrap().ids);
        Ok(())
    })
    .unwrap();

    assert_eq!(replies.len(), 40);
    assert_ne!(replies[0], replies[1]);
}

#[test]
fn a_right_draft_is_verified_in_one_pass_even_when_sampling() {
    let adapted = adapted("cases", "llama", &[]);
    let mut request = sampled_request(&adapted, 5);
    request.sampling.repetition_penalty = 1.3;
    let reply = generate_one(&adapted.model, request.clone(), &Silent).unwrap();

    request.draft = [&reply.ids[..], &reply.ids].concat();
    let mut decoder = Decoder::default();
    decoder.add(&adapted.model, request);
    let last = step(&mut decoder, &adapted).pop().unwrap();

    assert_eq!(last.end, Some(Ok(reply)));
}

#[test]
fn a_scored_row_beside_others_gets_the_logits_that_it_gets_alone() {
    let adapted = adapted("cases", "llama", &[]);
    let ids = [0, 9, 200, 31, 7];
    let alone = SharedDecoder::default().logits(&adapted.runner(), &ids, 2, &mut || Ok(())).unwrap();
    let first_token = reply_without_cache(&adapted, &[4, 5], 1)[0];

    let mut decoder = Decoder::default();
    decoder.add(&adapted.model, Request::scoring(&ids, 2, adapted.runner().attached));
    decoder.add(&adapted.model, request(&adapted, vec![4, 5], Sampling::greedy(3)));
    let updates = step(&mut decoder, &adapted);

    assert!(difference(updates[0].logits.as_ref().unwrap(), &alone).unwrap() < 1e-4);
    assert_eq!(updates[1].picked.as_ref().unwrap().token, first_token);
}

/// A request for the log-probabilities of a prompt that takes several steps.
fn request_for_prompt_log_probs(adapted: &AdaptedModel, max_new_tokens: usize) -> Request {
    let prompt = (0..2 * plan::MAX_PROMPT_LOGITS as u32 + 9).map(|place| 3 + place * 7 % 300).collect();
    let request = request(adapted, prompt, Sampling::greedy(max_new_tokens));
    Request { wants_prompt_log_probs: true, alternatives: Some(1), ..request }
}

#[test]
fn a_prompts_log_probabilities_come_in_chunks_and_are_those_of_one_whole_pass() {
    for adapted in [adapted("cases", "llama", &["llama-lora"]), adapted("families", "qwen35", &[])] {
        let prompt = request_for_prompt_log_probs(&adapted, 0).prompt;
        let logits = SharedDecoder::default().logits(&adapted.runner(), &prompt, 0, &mut || Ok(())).unwrap();
        let expected: Vec<Vec<f32>> = candle_nn::ops::log_softmax(&logits, 1).unwrap().to_vec2().unwrap();

        // The second row has a prefix that the first has computed, and still needs all its logits.
        let mut decoder = Decoder::default();
        let rows = [2, 0].map(|tokens| decoder.add(&adapted.model, request_for_prompt_log_probs(&adapted, tokens)));
        let mut updates = Vec::new();
        while !decoder.is_empty() {
            let of_step = step(&mut decoder, &adapted);
            assert!(of_step.iter().map(|update| update.prompt_tokens.len()).sum::<usize>() <= plan::MAX_PROMPT_LOGITS);
            updates.extend(of_step);
        }

        for (row, reply) in rows.into_iter().zip([reply_without_cache(&adapted, &prompt, 2), Vec::new()]) {
            let of_row: Vec<_> = updates.iter().filter(|update| update.row == row).collect();
            let scored: Vec<_> = of_row.iter().flat_map(|update| &update.prompt_tokens).collect();
            assert_eq!(scored.iter().map(|picked| picked.token).collect::<Vec<_>>(), prompt[1..]);
            for (picked, log_probs) in scored.iter().zip(&expected) {
                let largest = log_probs.iter().copied().fold(f32::MIN, f32::max);
                assert!((picked.log_prob.unwrap() - log_probs[picked.token as usize]).abs() < 1e-3);
                assert!((picked.alternatives[0].1 - largest).abs() < 1e-3);
            }
            assert_eq!(of_row.last().unwrap().end.clone().unwrap().unwrap().ids, reply);
        }
    }
}

#[test]
fn a_row_that_is_alone_neither_waits_for_room_nor_moves_with_the_others() {
    let adapted = adapted("cases", "llama", &[]);
    let request = request(&adapted, vec![0, 9], Sampling::greedy(4));
    let mut decoder = SharedDecoder::default();
    let mut others: Vec<_> = std::iter::from_fn(|| decoder.try_add(&adapted.model, &request)).collect();
    let mut alone = decoder.add_alone(&adapted.model, request);

    decoder.step_alone(&alone, &mut || Ok(())).unwrap();
    assert!(alone.next_update().unwrap().is_some());
    assert!(others[0].next_update().unwrap().is_none());

    decoder.step_without_pause().unwrap();
    assert!(alone.next_update().unwrap().is_none());
    assert!(others[0].next_update().unwrap().is_some());
}

#[test]
fn rows_join_by_their_expected_length_and_take_turns_when_they_outgrow_it() {
    let adapted = adapted("cases", "llama", &[]);
    let model = &adapted.model;
    // The caches get a third of this, which is enough for one whole reply, or for the beginnings of five.
    model.assume_spare_memory(3 * model.cache_bytes(30));
    let hopeful = |last| Request { expected_tokens: Some(4), ..request(&adapted, vec![0, last], Sampling::greedy(20)) };

    let mut decoder = SharedDecoder::default();
    let mut streams: Vec<_> = (9..20).map_while(|last| decoder.try_add(model, &hopeful(last))).collect();
    assert_eq!(streams.len(), 5);

    let mut replies = vec![None; streams.len()];
    let mut steps = 0;
    while replies.contains(&None) {
        decoder.step_without_pause().unwrap();
        steps += 1;
        for (stream, reply) in streams.iter_mut().zip(&mut replies) {
            if let Some(ended) = reply_if_ended(stream) {
                *reply = Some(ended.ids);
            }
        }
    }
    assert!(steps > 20, "all the rows were held at once");
    for (last, reply) in (9..).zip(replies) {
        assert_eq!(reply, Some(generate_one(model, hopeful(last), &Silent).unwrap().ids));
    }
}

/// Reads the updates that a stream has, and gives its reply if that has ended.
fn reply_if_ended(stream: &mut ReplyStream) -> Option<Reply> {
    let last = std::iter::from_fn(|| stream.next_update().unwrap()).last()?;
    last.end.map(Result::unwrap)
}

#[test]
fn a_users_short_request_waits_neither_for_a_long_prompt_nor_for_long_replies_that_fill_the_batch() {
    let adapted = adapted("cases", "llama", &[]);
    let short = request(&adapted, vec![0, 9, 200], Sampling::greedy(1));
    let long_prompt = request(&adapted, (0..500).map(|place| 3 + place % 300).collect(), Sampling::greedy(1));
    let long_reply = request(&adapted, vec![4, 5], Sampling::greedy(70));

    for (long, count) in [(long_prompt, 1), (request_for_prompt_log_probs(&adapted, 1), 2), (long_reply, MAX_ROWS + 3)]
    {
        let mut decoder = SharedDecoder::default();
        let mut others: Vec<_> = (0..count).map(|_| decoder.add_interactive(&adapted.model, long.clone())).collect();
        let mut stream = decoder.add_interactive(&adapted.model, short.clone());
        decoder.step_without_pause().unwrap();
        assert_eq!(reply_if_ended(&mut stream), generate_one(&adapted.model, short.clone(), &Silent).ok());

        // Taking turns changes no reply.
        for _ in 0..150 {
            decoder.step_without_pause().unwrap();
        }
        let alone = generate_one(&adapted.model, long, &Silent).ok();
        assert!(others.iter_mut().all(|other| reply_if_ended(other) == alone));
    }
}

#[test]
fn a_text_ends_before_a_stop_text_of_which_nothing_is_given_out() {
    let tokenizer = Tokenizer::bytes().unwrap();
    let stops = ["東京!".to_owned(), "never".into()];

    let mut text = ReplyText::new(Default::default(), &[]);
    let mut given = Vec::new();
    let mut stopped_at = None;
    for (index, byte) in "a東京 東京!b".bytes().enumerate() {
        let state = text.push(&tokenizer, byte.into(), &stops);
        given.push(text.take_certain(&stops).content);
        if state == TextState::Stopped {
            stopped_at = Some(index);
            break;
        }
    }
    given.retain(|piece| !piece.is_empty());

    assert_eq!(stopped_at, Some(14));
    assert_eq!(text.parts().content, "a東京 ");
    assert_eq!(given, ["a", "東京 "]);
}
