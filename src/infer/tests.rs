//! Tests decoding with a KV cache, refusing bad adapters, and that sliders do not depend on earlier moves.

use std::{fs, path::Path, sync::Arc};

use candle_core::{Device, Tensor};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{
    adapter::file::{CONFIG, WEIGHTS},
    config::{Part, Step},
    files::{TensorFile, write_tensors},
    model::Model,
    ops::agreement::difference,
    report::Silent,
    testing::{case, experiment, seeded},
};

const IDS: [u32; 20] = [0, 9, 200, 31, 7, 7, 150, 66, 12, 250, 3, 88, 41, 5, 199, 23, 101, 77, 8, 30];
const ADAPTERS: [&str; 7] =
    ["llama-lora", "llama-dora", "llama-loha", "llama-lokr", "llama-ia3", "llama-mlx", "llama.gguf"];

fn adapted(family: &str) -> AdaptedModel {
    AdaptedModel::new(Model::load(&case(&format!("models/{family}")), &Device::Cpu).unwrap())
}

fn logits(adapted: &AdaptedModel, ids: &[u32]) -> Tensor {
    SingleRow::new(adapted.runner()).logits(ids, 0, &mut || Ok(())).unwrap()
}

/// The logits of a short prompt, for comparing two decks bit for bit.
fn exact_logits(adapted: &AdaptedModel) -> Vec<Vec<f32>> {
    logits(adapted, &IDS[..5]).to_vec2().unwrap()
}

/// Whether decoding a token at a time with the KV cache gives the logits of one full forward pass.
fn cached_decoding_matches_full_pass(adapted: &AdaptedModel) -> bool {
    let mut decoder = SingleRow::new(adapted.runner());
    let steps: Vec<_> =
        (1..=IDS.len()).map(|end| decoder.logits(&IDS[..end], end - 1, &mut || Ok(())).unwrap()).collect();
    difference(&logits(adapted, &IDS), &Tensor::cat(&steps, 0).unwrap()).unwrap() < 1e-4
}

#[test]
fn cached_decoding_matches_the_full_pass_in_every_family() {
    for family in ["llama3", "qwen2", "qwen3", "mistral", "gemma3", "phi3", "gpt2"] {
        assert!(cached_decoding_matches_full_pass(&adapted(family)), "{family}");
    }
}

const RECURRENT_OR_SPARSE: [&str; 8] =
    ["qwen35moe", "gemma4", "gemma4moe", "gptoss", "granitemamba", "lfm2", "ministral3", "phi4long"];

fn current_deck(family: &str) -> AdaptedModel {
    AdaptedModel::new(Model::load(&case(&format!("../families/models/{family}")), &Device::Cpu).unwrap())
}

/// Each call keeps a part of the last one's tokens and adds others, as a draft or an edited prompt does. Some rows pass
/// the length at which LongRoPE changes.
#[test]
fn a_cache_gives_the_logits_of_a_full_pass_whatever_it_has_seen_before() {
    let calls = prop::collection::vec((0..70usize, prop::collection::vec(3..300u32, 1..30), 1..4usize), 1..8);
    for family in RECURRENT_OR_SPARSE {
        let adapted = current_deck(family);
        let outcome = proptest::test_runner::TestRunner::new(seeded(6)).run(&calls, |calls| {
            let (mut decoder, mut ids) = (SingleRow::new(adapted.runner()), Vec::new());
            for (kept, added, wanted) in calls {
                ids.truncate(kept);
                ids.extend(added);
                let from = ids.len().saturating_sub(wanted);
                let expected = logits(&adapted, &ids).narrow(0, from, ids.len() - from).unwrap();
                let found = decoder.logits(&ids, from, &mut || Ok(())).unwrap();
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
        let adapted = current_deck(family);
        for layers in 0..3 {
            let (mut decoder, mut left) = (SingleRow::new(adapted.runner()), layers);
            decoder.logits(&IDS[..9], 8, &mut || Ok(())).unwrap();
            let _abandoned = decoder.logits(&IDS[..10], 9, &mut || {
                left -= 1;
                if left < 0 { Err(crate::Error::failure("stop")) } else { Ok(()) }
            });
            let found = decoder.logits(&IDS, 9, &mut || Ok(())).unwrap();
            assert!(difference(&logits(&adapted, &IDS).narrow(0, 9, 11).unwrap(), &found).unwrap() < 1e-4, "{family}");
        }
    }
}

#[test]
fn a_draft_changes_no_result() {
    for adapted in [adapted("llama"), current_deck("qwen35")] {
        let generate = |draft: &[u32]| SingleRow::new(adapted.runner()).greedy_reply(&IDS, draft, 12);
        let greedy = generate(&[]);
        for draft in [greedy.clone(), [&greedy[..5], &IDS].concat(), IDS.to_vec(), [&greedy[..], &greedy].concat()] {
            assert_eq!(generate(&draft), greedy);
        }
    }
}

#[test]
fn a_bad_adapter_is_refused_by_its_cause_and_the_mix_stays() {
    /// PEFT saves this copy of the model's own weight with an adapter on the head.
    const HEAD: &str = "base_model.model.lm_head.base_layer.weight";
    fn embedding() -> Tensor {
        TensorFile::open(case("models/llama/model.safetensors").as_ref())
            .unwrap()
            .read("model.embed_tokens.weight")
            .unwrap()
    }
    let mut adapted = adapted("llama");
    adapted.load("good", case("adapters/llama-dora"), &crate::report::Silent).unwrap();
    let before = exact_logits(&adapted);
    let source = case("adapters/llama-lora");
    let edit_tensors = |change: fn(&mut Vec<(String, Tensor)>)| {
        move |folder: &Path| {
            let file = TensorFile::open(&folder.join(WEIGHTS)).unwrap();
            let mut all = file.names().into_iter().map(|name| (name.clone(), file.read(&name).unwrap())).collect();
            change(&mut all);
            write_tensors(&folder.join(WEIGHTS), &all).unwrap();
        }
    };
    let edit_config = |key: &'static str, value: Value| {
        move |folder: &Path| {
            let mut config: Value = crate::files::read_json(&folder.join(CONFIG)).unwrap();
            config[key] = value.clone();
            fs::write(folder.join(CONFIG), config.to_string()).unwrap();
        }
    };
    let mut load_corrupted = |corrupt: &dyn Fn(&Path)| {
        let folder = tempfile::tempdir().unwrap();
        for name in [CONFIG, WEIGHTS].iter() {
            crate::files::copy(&Path::new(&source).join(name), &folder.path().join(name)).unwrap();
        }
        corrupt(folder.path());
        let outcome = adapted
            .load("other", folder.path(), &crate::report::Silent)
            .map(|_| adapted.set_scale("other", None, 0.0).unwrap());
        assert!(exact_logits(&adapted) == before && adapted.mix.adapters.len() == 1 + usize::from(outcome.is_ok()));
        adapted.unload("other").and(outcome)
    };
    type Corruption<'a> = &'a dyn Fn(&Path);
    let corruptions: [(Corruption, &str); 11] = [
        (
            &|folder| fs::write(folder.join(WEIGHTS), &fs::read(folder.join(WEIGHTS)).unwrap()[..9000]).unwrap(),
            "is truncated",
        ),
        (&|folder| fs::rename(folder.join(WEIGHTS), folder.join("adapter_model.bin")).unwrap(), "is a pickle"),
        (&edit_tensors(|all| drop(all.pop())), "it has no tensor `base_model.model.model.layers.1."),
        (
            &edit_tensors(|all| all.push(("stray".into(), all[0].1.clone()))),
            "it has 1 tensor that no module of this model takes, such as stray",
        ),
        (&edit_tensors(|all| all[0].1 = (&all[0].1 * f64::NAN).unwrap()), "holds NaN"),
        (&edit_tensors(|all| all[0].1 = all[0].1.t().unwrap()), "it was made for another model"),
        (&edit_tensors(|all| all.push((HEAD.into(), embedding().t().unwrap()))), "it was made for another model"),
        (&edit_config("target_modules", json!(["q_proj", "embed_tokens"])), "embed_tokens.lora_embedding_A`"),
        (&edit_config("modules_to_save", json!(["lm_head"])), "it has no tensor `base_model.model.lm_head.weight`"),
        (&edit_config("init_lora_weights", json!("pissa")), "`pissa`, which changes the base model"),
        (&edit_config("peft_type", json!("VERA")), "`VERA`, which is not implemented"),
    ];
    for (corrupt, expected) in corruptions {
        let message = load_corrupted(corrupt).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(load_corrupted(&edit_tensors(|all| all.push((HEAD.into(), embedding())))).unwrap().modified_total, 14);
    let other_head = edit_tensors(|all| all.push((HEAD.into(), (embedding() * 1.1).unwrap())));
    assert_eq!(load_corrupted(&other_head).unwrap().modified_total, 15);
    assert_eq!(load_corrupted(&edit_config("a_later_key", json!(1))).unwrap().modified_total, 14);
    let report = load_corrupted(&edit_config("alpha_pattern", json!({"q_proj": 0}))).unwrap();
    assert_eq!((report.modified_total, report.skipped_by_kind[&crate::Kind::SetScaleFactor]), (12, 2));
    for (name, glob, value) in [("nobody", None, 1.0), ("good", None, f64::INFINITY), ("good", Some("*.q_prj"), 1.0)] {
        assert!(adapted.set_scale(name, glob, value).is_err() && exact_logits(&adapted) == before);
    }
}

/// Gemma 4 has a second embedding, for each layer's input, which its head is not tied to.
#[test]
fn a_tied_head_takes_an_adapters_copy_of_the_token_embedding_and_of_no_other() {
    let source = case("../families/adapters/gemma4-lora");
    for (table, expected) in
        [("embed_tokens", &["embed_tokens", "lm_head"][..]), ("embed_tokens_per_layer", &["embed_tokens_per_layer"])]
    {
        let (mut adapted, folder) = (current_deck("gemma4"), tempfile::tempdir().unwrap());
        let module = adapted.model.base_modules.tables().find(|module| module.leaf() == table).unwrap();
        let file = TensorFile::open(&Path::new(&source).join(WEIGHTS)).unwrap();
        let mut tensors: Vec<_> =
            file.names().into_iter().map(|name| (name.clone(), file.read(&name).unwrap())).collect();
        tensors.push((module.saved_weight_name(), (module.weight.values().unwrap() * 1.5).unwrap()));
        write_tensors(&folder.path().join(WEIGHTS), &tensors).unwrap();
        crate::files::copy(&Path::new(&source).join(CONFIG), &folder.path().join(CONFIG)).unwrap();
        adapted.load("a", folder.path(), &crate::report::Silent).unwrap();
        let replaced = adapted.adapter("a").unwrap().parts.iter().filter(|part| part.delta.replacement().is_some());
        assert_eq!(replaced.map(|part| part.module.leaf()).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_checkpoint_whose_embedding_is_a_scalar_is_refused() {
    let (source, folder) = (case("models/llama"), tempfile::tempdir().unwrap());
    for name in ["config.json", "tokenizer.json"] {
        crate::files::copy(&Path::new(&source).join(name), &folder.path().join(name)).unwrap();
    }
    let scalar = Tensor::new(1f32, &Device::Cpu).unwrap();
    scalar.save_safetensors("model.embed_tokens.weight", folder.path().join("model.safetensors")).unwrap();
    let message = Model::load(&folder.path().to_string_lossy(), &Device::Cpu).unwrap_err().to_string();
    assert!(message.contains("`model.embed_tokens.weight` is [], and its config says [387, 64]"), "{message}");
}

/// Random graph.yaml steps over hidden states of width 8. Some have mismatched shapes, and some would let a token see
/// later ones.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let linear = |input: usize| json!({"linear": {"input": input, "output": input}});
    let leaves = vec![
        linear(8),
        linear(8),
        linear(4),
        json!({"attention": {"width": 8, "heads": 2}}),
        json!({"attention": {"width": 4, "heads": 1}}),
        json!("tanh"),
        json!({"rms_norm": {"width": 8}}),
    ];
    let parts = prop::sample::select(leaves).prop_recursive(3, 12, 3, |part| {
        let step = (0..14usize, part.clone(), part, any::<bool>()).prop_map(|(kind, a, b, flag)| {
            let tag = if flag { "p" } else { "q" };
            let router = |name: &str| json!({name: {"width": 8, "branches": 2}});
            match kind {
                0 => json!([{"through": a}, {"tag": tag}]),
                1 | 2 => json!([{"also": a}]),
                3 => json!([{"fork": a}, {"tag": tag}, {"through": "state_add"}, {"using": [tag]}]),
                4 => json!([{"split": [a, b]}, {"merge": "mean"}]),
                5 => json!([{"through": "state_add"}, {"using": [tag]}]),
                6 | 7 => json!([{"loop": {"body": a, "for_n": 2}}]),
                8 => json!([{"loop": {"body": a, "until_cond": {"threshold_halt": 1.0}, "max": 2}}]),
                9 => json!([{"gate": {"router": router("softmax_router"), "branches": [a, b]}}]),
                10 => json!([{"switch": {"router": if flag { json!({"fixed_router": 1}) } else { router("argmax_router") }, "branches": [a, b]}}]),
                11 => json!([{"map": {"body": a, "batched": flag}}]),
                12 => json!([{"map": {"body": a, "slices": 2, "batched": flag}}]),
                _ => json!([{"split": [a, b]}, {"tag_group": tag}]),
            }
        });
        prop::collection::vec(step, 1..3).prop_map(|steps| steps.iter().flat_map(|steps| steps.as_array().unwrap().clone()).collect())
    });
    parts.prop_map(|middle| {
        let embedding = json!({"embedding": {"count": 257, "width": 8}});
        let head = json!({"linear": {"input": 8, "output": 257}});
        [embedding, middle, head].map(|part| Step::Through(serde_json::from_value::<Part>(part).unwrap())).into()
    })
}

#[test]
fn any_flow_is_refused_or_is_a_causal_model_that_decodes_as_its_full_pass() {
    let accepted = std::cell::Cell::new(0);
    let template = experiment("llama", &[]);
    let outcome = proptest::test_runner::TestRunner::new(seeded(400)).run(&steps(), |steps| {
        let mut experiment = template.clone();
        experiment.graph = Some(steps);
        let bound = |model: Model| {
            model.bind(&crate::ops::Compute::cpu(), crate::config::Quantize::None, 1, &Silent).map(|()| model)
        };
        let Ok(adapted) = Model::over(None, &experiment).and_then(bound).map(AdaptedModel::new) else { return Ok(()) };
        accepted.update(|count| count + 1);
        let [own, other] =
            [IDS.to_vec(), [&IDS[..9], &[1; 11]].concat()].map(|ids| logits(&adapted, &ids).narrow(0, 0, 9).unwrap());
        prop_assert!(difference(&own, &other).unwrap() < 1e-5 && cached_decoding_matches_full_pass(&adapted));
        Ok(())
    });
    assert!(outcome.is_ok() && (80..380).contains(&accepted.get()), "{outcome:?}, with {} accepted", accepted.get());
}

#[test]
fn only_the_last_slider_values_matter_and_all_zeros_give_the_base_model() {
    let model = adapted("llama").model;
    let base = exact_logits(&adapted("llama"));
    let moves = prop::collection::vec((0..ADAPTERS.len(), 0..6u8, -20..40i32), 1..25);
    let outcome = proptest::test_runner::TestRunner::new(seeded(30)).run(&moves, |moves| {
        let mut adapted = AdaptedModel::new(Arc::clone(&model));
        for (name, action, value) in
            moves.into_iter().map(|(kind, action, value)| (ADAPTERS[kind], action, f64::from(value) / 20.0))
        {
            match (adapted.adapter(name), action) {
                (None, _) => adapted.load(name, case(&format!("adapters/{name}")), &crate::report::Silent).unwrap(),
                (_, 0) => adapted.unload(name).unwrap(),
                _ => drop(adapted.set_scale(name, (action == 1).then_some("model.layers.1.*"), value).unwrap()),
            }
        }
        let mut fresh = AdaptedModel::new(Arc::clone(&model));
        fresh.apply(&adapted.mix, &Silent).unwrap();
        prop_assert!(exact_logits(&fresh) == exact_logits(&adapted));
        for name in fresh.mix.adapters.keys() {
            adapted.set_scale(name, None, 0.0).unwrap();
        }
        prop_assert!(exact_logits(&adapted) == base);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn an_adapter_loads_however_its_config_and_its_tensors_are_spelled() {
    let load = |source: &str, changes: Value, rename: &dyn Fn(&str) -> String| {
        let (source, folder) = (case(&format!("adapters/{source}")), tempfile::tempdir().unwrap());
        let mut config: Value = crate::files::read_json(&Path::new(&source).join(CONFIG)).unwrap();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
        let file = crate::files::TensorFile::open(&Path::new(&source).join(WEIGHTS)).unwrap();
        let tensors: Vec<_> = file.names().iter().map(|name| (rename(name), file.read(name).unwrap())).collect();
        crate::files::write_tensors(&folder.path().join(WEIGHTS), &tensors).unwrap();
        let mut adapted =
            AdaptedModel::new(crate::Model::load(&case("models/llama"), &candle_core::Device::Cpu).unwrap());
        adapted.load("a", folder.path(), &crate::report::Silent).map(|_| exact_logits(&adapted))
    };
    let expected = load("llama-lora", json!({}), &str::to_owned).unwrap();
    for changes in [
        json!({"fan_in_fan_out": null, "use_dora": null, "use_rslora": null, "lora_dropout": null, "bias": null}),
        json!({"target_modules": null}),
        json!({"init_lora_weights": "Gaussian"}),
        json!({"init_lora_weights": "mica", "loftq_config": {"loftq_bits": 4}, "corda_config": {"verbose": true}}),
        json!({"modules_to_save": ["classifier", "score"], "use_qalora": true, "bias": "all"}),
    ] {
        assert!(load("llama-lora", changes.clone(), &str::to_owned).unwrap() == expected, "{changes}");
    }
    for (from, to) in [
        (".weight", ".default.weight"),
        ("base_model.model.", ""),
        ("base_model.", "module.base_model."),
        (".self_attn", "._orig_mod.self_attn"),
    ] {
        assert!(load("llama-lora", json!({}), &|name| name.replace(from, to)).unwrap() == expected, "{to}");
    }
    let old_dora = |name: &str| name.replace("lora_magnitude_vector", "lora_magnitude_vector.default.weight");
    assert!(
        load("llama-dora", json!({}), &old_dora).unwrap() == load("llama-dora", json!({}), &str::to_owned).unwrap()
    );
}

#[test]
fn a_gguf_header_with_impossible_numbers_is_an_error() {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat();
    let header =
        |tensors: u64, keys: u64| [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat();
    let huge = (u64::MAX / 3).to_le_bytes().to_vec();
    for bytes in [
        [header(0, 1), text("general.alignment"), vec![4, 0, 0, 0, 0, 0, 0, 0]].concat(),
        [header(0, 1), huge.clone(), vec![0; 64]].concat(),
        [header(1 << 29, 1 << 29), vec![0; 64]].concat(),
        [header(1, 0), text("a"), vec![2, 0, 0, 0], huge.clone(), huge, vec![0; 64]].concat(),
    ] {
        let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
        fs::write(&file, bytes).unwrap();
        let mut adapted = AdaptedModel::new(crate::Model::named(&case("models/llama")).unwrap());
        let message = adapted.load("a", file.path(), &crate::report::Silent).unwrap_err().to_string();
        assert!(message.contains("is not a GGUF file"), "{message}");
    }
}
