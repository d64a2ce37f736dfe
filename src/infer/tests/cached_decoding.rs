//! Tests that decoding with a KV cache gives what a full pass gives, whatever the cache has held before.

use proptest::{prelude::*, test_runner::TestRunner};

use super::{IDS, cached_decoding_matches_full_pass, case_model, family_model, logits, logits_from};
use crate::{error::Error, infer::SharedDecoder, ops::agreement::difference, testing::seeded};

const RECURRENT_OR_SPARSE: [&str; 8] =
    ["qwen35moe", "gemma4", "gemma4moe", "gptoss", "granitemamba", "lfm2", "ministral3", "phi4long"];

#[test]
fn cached_decoding_matches_the_full_pass_in_every_family() {
    for family in ["llama3", "qwen2", "qwen3", "mistral", "gemma3", "phi3", "gpt2"] {
        assert!(cached_decoding_matches_full_pass(&case_model(family)), "{family}");
    }
}

#[derive(Debug)]
struct Call {
    /// How many of the last call's tokens it begins with.
    kept: usize,
    added: Vec<u32>,
    /// For how many of its last tokens it wants the logits.
    wanted: usize,
}

fn random_call() -> impl Strategy<Value = Call> {
    let fields = (0..70usize, prop::collection::vec(3..300u32, 1..30), 1..4usize);
    fields.prop_map(|(kept, added, wanted)| Call { kept, added, wanted })
}

/// Each call keeps a part of the last one's tokens and adds others, as a draft or an edited prompt does. Some rows pass
/// the length at which LongRoPE changes.
#[test]
fn a_cache_gives_the_logits_of_a_full_pass_whatever_it_has_seen_before() {
    let calls = prop::collection::vec(random_call(), 1..8);
    for family in RECURRENT_OR_SPARSE {
        let adapted = family_model(family);
        let outcome = TestRunner::new(seeded(6)).run(&calls, |calls| {
            let mut decoder = SharedDecoder::default();
            let mut ids = Vec::new();
            for call in calls {
                ids.truncate(call.kept);
                ids.extend(call.added);
                let from = ids.len().saturating_sub(call.wanted);

                let expected = logits(&adapted, &ids).narrow(0, from, ids.len() - from).unwrap();
                let found = logits_from(&mut decoder, &adapted, &ids, from);
                prop_assert!(difference(&expected, &found).unwrap() < 1e-4, "{}", family);
            }
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn a_pass_that_is_abandoned_leaves_no_trace_in_a_recurrent_state() {
    for family in RECURRENT_OR_SPARSE {
        let adapted = family_model(family);
        for layers in 0..3 {
            let mut decoder = SharedDecoder::default();
            logits_from(&mut decoder, &adapted, &IDS[..9], 8);

            let mut layers_left = layers;
            let _abandoned = decoder.logits(&adapted.runner(), &IDS[..10], 9, &mut || {
                layers_left -= 1;
                if layers_left < 0 { Err(Error::failure("stop")) } else { Ok(()) }
            });

            let found = logits_from(&mut decoder, &adapted, &IDS, 9);
            let expected = logits(&adapted, &IDS).narrow(0, 9, 11).unwrap();
            assert!(difference(&expected, &found).unwrap() < 1e-4, "{family}");
        }
    }
}
