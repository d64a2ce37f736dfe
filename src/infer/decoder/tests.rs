//! Tests that a row's reply does not depend on the other rows, that a shared prefix is computed once, and the text.

use candle_core::Device;
use proptest::prelude::*;

use super::*;
use crate::{
    infer::{AdaptedModel, SingleRow},
    model::Model,
    report::Silent,
    testing::{case, seeded},
};

/// A model with adapters named `a`, `b` and so on. Its paths are under tests/reference.
fn adapted(folder: &str, model: &str, adapters: &[&str]) -> AdaptedModel {
    let mut adapted =
        AdaptedModel::new(Model::load(&case(&format!("../{folder}/models/{model}")), &Device::Cpu).unwrap());
    for (name, adapter) in ["a", "b", "c"].into_iter().zip(adapters) {
        adapted.load(name, case(&format!("../{folder}/adapters/{adapter}")), &crate::report::Silent).unwrap();
    }
    adapted
}

fn request(adapted: &AdaptedModel, prompt: Vec<u32>, sampling: Sampling) -> Request {
    Request::new(prompt, adapted.runner().attached, &[], sampling)
}

/// Rows join at different steps, begin alike for different lengths, and have different scales.
#[test]
fn each_row_of_a_batch_gets_the_greedy_reply_that_it_gets_alone() {
    let row = (0..3usize, 0..45usize, prop::collection::vec(3..300u32, 1..12), 0..3usize, 0..7usize);
    for (folder, model, adapters) in [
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
        let adapted = std::cell::RefCell::new(adapted(folder, model, adapters));
        let outcome =
            proptest::test_runner::TestRunner::new(seeded(4)).run(&prop::collection::vec(row.clone(), 2..8), |rows| {
                let (mut adapted, mut decoder) = (adapted.borrow_mut(), Decoder::default());
                let (mut expected, mut updates) = (Vec::new(), Vec::new());
                for (steps, shared, own, scale, most) in rows {
                    for (index, name) in ["a", "b", "c"].into_iter().take(adapters.len()).enumerate() {
                        adapted.set_scale(name, None, [0.0, 1.0, -0.6][(scale + index) % 3]).unwrap();
                    }
                    let prompt: Vec<_> = (100..100 + shared as u32).chain(own).collect();
                    let alone = SingleRow::new(adapted.runner()).greedy_reply(&prompt, &[], most);
                    expected
                        .push((decoder.add(&adapted.model, request(&adapted, prompt, Sampling::greedy(most))), alone));
                    (0..steps).for_each(|_| updates.extend(decoder.step(&adapted.model, &mut || Ok(())).unwrap()));
                }
                while !decoder.is_empty() {
                    updates.extend(decoder.step(&adapted.model, &mut || Ok(())).unwrap());
                }
                for (row, alone) in expected {
                    let own = || updates.iter().filter(|update| update.row == row);
                    let reply = own().find_map(|update| update.end.clone()).unwrap().unwrap();
                    prop_assert_eq!(&reply.ids, &alone, "{}", model);
                    prop_assert_eq!(&reply.text, &adapted.model.tokenizer.decode(&alone));
                    prop_assert_eq!(own().map(|update| &*update.text).collect::<String>(), reply.text);
                }
                Ok(())
            });
        outcome.unwrap();
    }
}

#[test]
fn a_shared_prefix_is_computed_once_until_the_weights_change() {
    for adapted in [adapted("cases", "llama", &[]), adapted("families", "qwen35", &[])] {
        let mut decoder = Decoder::default();
        let run = |decoder: &mut Decoder, rows: std::ops::Range<u32>| {
            let before = decoder.computed_tokens;
            for own in rows {
                decoder
                    .add(&adapted.model, request(&adapted, (10..310).chain([own; 3]).collect(), Sampling::greedy(2)));
            }
            while !decoder.is_empty() {
                decoder.step(&adapted.model, &mut || Ok(())).unwrap();
            }
            decoder.computed_tokens - before
        };
        assert_eq!(run(&mut decoder, 3..7), 300 + 4 * 4);
        assert_eq!(run(&mut decoder, 7..27), 20 * 4);
        assert_eq!(run(&mut decoder, 27..28), 4);
        adapted.model.count_weights_change();
        assert_eq!(run(&mut decoder, 28..29), 304);
    }
}

#[test]
fn a_seed_gives_the_same_sample_in_any_batch() {
    let adapted = adapted("cases", "llama", &[]);
    let sampled = |seed| {
        request(&adapted, vec![0, 9, 200], Sampling { temperature: 1.0, top_k: 50, seed, ..Sampling::greedy(12) })
    };
    let mut replies = Vec::new();
    let requests = (0..40).map(|seed| Ok((seed, sampled(seed))));
    let mut check = |seed, reply: crate::Result<Reply>| {
        assert_eq!(seed as usize, replies.len());
        assert_eq!(reply, generate_one(&adapted.model, sampled(seed), &Silent));
        replies.push(reply.unwrap().ids);
        Ok(())
    };
    generate_in_order(&adapted.model, requests, &mut || Ok(()), &mut check).unwrap();
    assert!(replies.len() == 40 && replies[0] != replies[1]);
}

#[test]
fn a_text_ends_before_a_stop_text_of_which_nothing_is_given_out() {
    let tokenizer = crate::model::Tokenizer::bytes().unwrap();
    let stops = ["東京!".to_owned(), "never".into()];
    let (mut text, mut given) = (reply_text::ReplyText::default(), Vec::new());
    let stopped = "a東京 東京!b".bytes().position(|byte| {
        let has_stopped = text.push(&tokenizer, byte.into(), &stops, false);
        given.push(text.take_certain(&stops));
        has_stopped
    });
    given.retain(|piece| !piece.is_empty());
    assert_eq!((stopped, &*text.text, given), (Some(14), "a東京 ", vec!["a".to_owned(), "東京 ".into()]));
}
