//! Tests loading adapters, refusing bad files, and that sliders do not depend on earlier moves.

use std::{fs, path::Path, sync::Arc};

use candle_core::{Device, Tensor};
use proptest::{prelude::*, test_runner::TestRunner};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{IDS, case_model, family_model, logits};
use crate::{
    adapter::{
        Kind, Report,
        file::{CONFIG, WEIGHTS},
    },
    error::Result,
    files::{TensorFile, copy, read_json, write_tensors},
    infer::AdaptedModel,
    model::Model,
    report::Silent,
    testing::{case, seeded},
};

const ADAPTERS: [&str; 7] =
    ["llama-lora", "llama-dora", "llama-loha", "llama-lokr", "llama-ia3", "llama-mlx", "llama.gguf"];
/// PEFT saves this copy of the model's own weight with an adapter on the head.
const HEAD: &str = "base_model.model.lm_head.base_layer.weight";

/// The logits of a short prompt, for comparing two models bit for bit.
fn exact_logits(adapted: &AdaptedModel) -> Vec<Vec<f32>> {
    logits(adapted, &IDS[..5]).to_vec2().unwrap()
}

/// A copy of an adapter's folder, for a test to change.
struct AdapterCopy(TempDir);

impl AdapterCopy {
    /// `source` is relative to tests/reference/cases.
    fn of(source: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in [CONFIG, WEIGHTS] {
            copy(&Path::new(&case(source)).join(name), &folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// Sets each key of the object `changes` in its config.
    fn with_config(self, changes: Value) -> Self {
        let path = self.path().join(CONFIG);
        let mut config: Value = read_json(&path).unwrap();
        for (key, value) in changes.as_object().unwrap() {
            config[key] = value.clone();
        }
        fs::write(path, config.to_string()).unwrap();
        self
    }

    /// Lets `change` edit the list of its tensors and their names.
    fn with_tensors(self, change: impl FnOnce(&mut Vec<(String, Tensor)>)) -> Self {
        let path = self.path().join(WEIGHTS);
        let file = TensorFile::open(&path).unwrap();
        let mut tensors = file.names().into_iter().map(|name| (name.clone(), file.read(&name).unwrap())).collect();

        change(&mut tensors);
        write_tensors(&path, &tensors).unwrap();
        self
    }

    fn with_added_tensor(self, name: &str, tensor: Tensor) -> Self {
        self.with_tensors(|tensors| tensors.push((name.into(), tensor)))
    }

    fn with_first_tensor(self, change: impl FnOnce(&Tensor) -> Tensor) -> Self {
        self.with_tensors(|tensors| {
            let (_, first) = &mut tensors[0];
            *first = change(first);
        })
    }

    /// Replaces `from` with `to` in the name of each tensor.
    fn with_renamed_tensors(self, from: &str, to: &str) -> Self {
        self.with_tensors(|tensors| {
            for (name, _) in tensors {
                *name = name.replace(from, to);
            }
        })
    }
}

fn llama_lora() -> AdapterCopy {
    AdapterCopy::of("adapters/llama-lora")
}

fn llama_embedding() -> Tensor {
    let file = TensorFile::open(case("models/llama/model.safetensors").as_ref()).unwrap();
    file.read("model.embed_tokens.weight").unwrap()
}

/// Adapters that cannot be loaded, each with a part of its error.
fn bad_adapters() -> Vec<(AdapterCopy, &'static str)> {
    let truncated = llama_lora();
    let weights = truncated.path().join(WEIGHTS);
    let bytes = fs::read(&weights).unwrap();
    fs::write(&weights, &bytes[..9000]).unwrap();

    let pickled = llama_lora();
    fs::rename(pickled.path().join(WEIGHTS), pickled.path().join("adapter_model.bin")).unwrap();

    let incomplete = llama_lora().with_tensors(|tensors| {
        tensors.pop();
    });
    let with_stray = llama_lora().with_tensors(|tensors| {
        let (_, first) = &tensors[0];
        tensors.push(("stray".into(), first.clone()));
    });

    vec![
        (truncated, "is truncated"),
        (pickled, "is a pickle"),
        (incomplete, "it has no tensor `base_model.model.model.layers.1."),
        (with_stray, "it has 1 tensor that no module of this model takes, such as stray"),
        (llama_lora().with_first_tensor(|tensor| (tensor * f64::NAN).unwrap()), "holds NaN"),
        (llama_lora().with_first_tensor(|tensor| tensor.t().unwrap()), "it was made for another model"),
        (llama_lora().with_added_tensor(HEAD, llama_embedding().t().unwrap()), "it was made for another model"),
        (
            llama_lora().with_config(json!({"target_modules": ["q_proj", "embed_tokens"]})),
            "embed_tokens.lora_embedding_A`",
        ),
        (
            llama_lora().with_config(json!({"modules_to_save": ["lm_head"]})),
            "it has no tensor `base_model.model.lm_head.weight`",
        ),
        (llama_lora().with_config(json!({"init_lora_weights": "pissa"})), "`pissa`, which changes the base model"),
        (llama_lora().with_config(json!({"peft_type": "VERA"})), "`VERA`, which is not implemented"),
    ]
}

/// Loads a second adapter at scale 0 and unloads it again, and returns the report of its slider. Asserts that the
/// model's logits are those from `before`, whether or not the adapter is refused.
fn try_second_adapter(adapted: &mut AdaptedModel, adapter: &AdapterCopy, before: &[Vec<f32>]) -> Result<Report> {
    let outcome = match adapted.load("other", adapter.path(), &Silent) {
        Ok(()) => Ok(adapted.set_scale("other", None, 0.0).unwrap()),
        Err(error) => Err(error),
    };

    assert!(exact_logits(adapted) == before);
    assert_eq!(adapted.mix.adapters.len(), if outcome.is_ok() { 2 } else { 1 });

    adapted.unload("other")?;
    outcome
}

#[test]
fn a_bad_adapter_is_refused_by_its_cause_and_the_mix_stays() {
    let mut adapted = case_model("llama");
    adapted.load("good", case("adapters/llama-dora"), &Silent).unwrap();
    let before = exact_logits(&adapted);

    for (adapter, expected) in bad_adapters() {
        let message = try_second_adapter(&mut adapted, &adapter, &before).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }

    let same_head = llama_lora().with_added_tensor(HEAD, llama_embedding());
    assert_eq!(try_second_adapter(&mut adapted, &same_head, &before).unwrap().modified_total, 14);

    let other_head = llama_lora().with_added_tensor(HEAD, (llama_embedding() * 1.1).unwrap());
    assert_eq!(try_second_adapter(&mut adapted, &other_head, &before).unwrap().modified_total, 15);

    let unknown_key = llama_lora().with_config(json!({"a_later_key": 1}));
    assert_eq!(try_second_adapter(&mut adapted, &unknown_key, &before).unwrap().modified_total, 14);

    let zero_alpha = llama_lora().with_config(json!({"alpha_pattern": {"q_proj": 0}}));
    let report = try_second_adapter(&mut adapted, &zero_alpha, &before).unwrap();
    assert_eq!(report.modified_total, 12);
    assert_eq!(report.skipped_by_kind[&Kind::SetScaleFactor], 2);

    for (name, glob, value) in [("nobody", None, 1.0), ("good", None, f64::INFINITY), ("good", Some("*.q_prj"), 1.0)] {
        assert!(adapted.set_scale(name, glob, value).is_err());
        assert!(exact_logits(&adapted) == before);
    }
}

/// Gemma 4 has a second embedding, for each layer's input, which its head is not tied to.
#[test]
fn a_tied_head_takes_an_adapters_copy_of_the_token_embedding_and_of_no_other() {
    for (table, expected) in
        [("embed_tokens", &["embed_tokens", "lm_head"][..]), ("embed_tokens_per_layer", &["embed_tokens_per_layer"])]
    {
        let mut adapted = family_model("gemma4");
        let module = adapted.model.base_modules.tables().find(|module| module.leaf() == table).unwrap();
        let changed_table = (module.weight.values().unwrap() * 1.5).unwrap();
        let adapter = AdapterCopy::of("../families/adapters/gemma4-lora")
            .with_added_tensor(&module.saved_weight_name(), changed_table);
        adapted.load("a", adapter.path(), &Silent).unwrap();

        let parts = &adapted.adapter("a").unwrap().parts;
        let replaced = parts.iter().filter(|part| part.delta.replacement().is_some());
        let replaced_leaves: Vec<_> = replaced.map(|part| part.module.leaf()).collect();
        assert_eq!(replaced_leaves, expected);
    }
}

#[test]
fn a_checkpoint_whose_embedding_is_a_scalar_is_refused() {
    let source = case("models/llama");
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "tokenizer.json"] {
        copy(&Path::new(&source).join(name), &folder.path().join(name)).unwrap();
    }
    let scalar = Tensor::new(1f32, &Device::Cpu).unwrap();
    scalar.save_safetensors("model.embed_tokens.weight", folder.path().join("model.safetensors")).unwrap();

    let message = Model::load(&folder.path().to_string_lossy(), &Device::Cpu).unwrap_err().to_string();
    assert!(message.contains("`model.embed_tokens.weight` is [], and its config says [387, 64]"), "{message}");
}

/// Something that a user does to one adapter. If that is not loaded, it is loaded instead.
#[derive(Debug)]
struct Move {
    adapter: &'static str,
    action: Action,
}

#[derive(Debug)]
enum Action {
    Unload,
    ScaleOneLayer(f64),
    Scale(f64),
}

fn random_move() -> impl Strategy<Value = Move> {
    (0..ADAPTERS.len(), 0..6u8, -20..40i32).prop_map(|(adapter, choice, twentieths)| {
        let scale = f64::from(twentieths) / 20.0;
        let action = match choice {
            0 => Action::Unload,
            1 => Action::ScaleOneLayer(scale),
            _ => Action::Scale(scale),
        };
        Move { adapter: ADAPTERS[adapter], action }
    })
}

fn make_move(adapted: &mut AdaptedModel, Move { adapter, action }: Move) {
    if adapted.adapter(adapter).is_none() {
        adapted.load(adapter, case(&format!("adapters/{adapter}")), &Silent).unwrap();
        return;
    }

    match action {
        Action::Unload => adapted.unload(adapter).unwrap(),
        Action::ScaleOneLayer(scale) => {
            adapted.set_scale(adapter, Some("model.layers.1.*"), scale).unwrap();
        }
        Action::Scale(scale) => {
            adapted.set_scale(adapter, None, scale).unwrap();
        }
    }
}

#[test]
fn only_the_last_slider_values_matter_and_all_zeros_give_the_base_model() {
    let model = case_model("llama").model;
    let base = exact_logits(&case_model("llama"));
    let moves = prop::collection::vec(random_move(), 1..25);
    let outcome = TestRunner::new(seeded(30)).run(&moves, |moves| {
        let mut adapted = AdaptedModel::new(Arc::clone(&model));
        for next in moves {
            make_move(&mut adapted, next);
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

fn llama_logits_with(adapter: AdapterCopy) -> Vec<Vec<f32>> {
    let mut adapted = case_model("llama");
    adapted.load("a", adapter.path(), &Silent).unwrap();
    exact_logits(&adapted)
}

#[test]
fn an_adapter_loads_however_its_config_and_its_tensors_are_spelled() {
    let expected = llama_logits_with(llama_lora());
    for changes in [
        json!({"fan_in_fan_out": null, "use_dora": null, "use_rslora": null, "lora_dropout": null, "bias": null}),
        json!({"target_modules": null}),
        json!({"init_lora_weights": "Gaussian"}),
        json!({"init_lora_weights": "mica", "loftq_config": {"loftq_bits": 4}, "corda_config": {"verbose": true}}),
        json!({"modules_to_save": ["classifier", "score"], "use_qalora": true, "bias": "all"}),
    ] {
        assert!(llama_logits_with(llama_lora().with_config(changes.clone())) == expected, "{changes}");
    }

    for (from, to) in [
        (".weight", ".default.weight"),
        ("base_model.model.", ""),
        ("base_model.", "module.base_model."),
        (".self_attn", "._orig_mod.self_attn"),
    ] {
        assert!(llama_logits_with(llama_lora().with_renamed_tensors(from, to)) == expected, "{to}");
    }

    let dora = AdapterCopy::of("adapters/llama-dora");
    let old_dora = AdapterCopy::of("adapters/llama-dora")
        .with_renamed_tensors("lora_magnitude_vector", "lora_magnitude_vector.default.weight");
    assert!(llama_logits_with(old_dora) == llama_logits_with(dora));
}

fn gguf_header(tensors: u64, keys: u64) -> Vec<u8> {
    [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat()
}

fn gguf_text(text: &str) -> Vec<u8> {
    let length = text.len() as u64;
    [&length.to_le_bytes()[..], text.as_bytes()].concat()
}

#[test]
fn a_gguf_header_with_impossible_numbers_is_an_error() {
    let huge = (u64::MAX / 3).to_le_bytes().to_vec();
    for bytes in [
        [gguf_header(0, 1), gguf_text("general.alignment"), vec![4, 0, 0, 0, 0, 0, 0, 0]].concat(),
        [gguf_header(0, 1), huge.clone(), vec![0; 64]].concat(),
        [gguf_header(1 << 29, 1 << 29), vec![0; 64]].concat(),
        [gguf_header(1, 0), gguf_text("a"), vec![2, 0, 0, 0], huge.clone(), huge, vec![0; 64]].concat(),
    ] {
        let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
        fs::write(&file, bytes).unwrap();

        let mut adapted = AdaptedModel::new(Model::named(&case("models/llama")).unwrap());
        let message = adapted.load("a", file.path(), &Silent).unwrap_err().to_string();
        assert!(message.contains("is not a GGUF file"), "{message}");
    }
}

#[test]
fn a_tied_head_is_a_target_whether_the_others_are_listed_or_matched() {
    let logits_with = |changes: Value| {
        let adapter = AdapterCopy::of("../objectives/adapters/llama-embedding").with_config(changes);
        let mut adapted = case_model("llama");
        adapted.load("a", adapter.path().to_str().unwrap(), &Silent).unwrap();
        exact_logits(&adapted)
    };

    let with_named_head = logits_with(json!({}));
    for targets in [json!(["embed_tokens", "v_proj"]), json!(".*(embed_tokens|v_proj)")] {
        assert_eq!(logits_with(json!({"target_modules": targets, "ensure_weight_tying": true})), with_named_head);
    }
}
