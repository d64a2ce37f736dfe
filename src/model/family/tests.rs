//! Tests that a config.json which leaves out keys means what it means in transformers.

use serde_json::{Value, json};

use super::{BuiltModel, FAMILIES, build};
use crate::nn::Activation;

fn built(config: Value) -> BuiltModel {
    let Value::Object(config) = config else { panic!("a config is an object") };
    build(config, || None).unwrap()
}

/// The context of each family's config class in transformers 5.27, with its number of key and value heads.
const CONTEXTS_AND_HEADS: [(&str, usize, usize); FAMILIES.len()] = [
    ("llama", 2048, 32),
    ("qwen2", 32768, 32),
    ("qwen3", 32768, 32),
    ("qwen3_moe", 32768, 4),
    ("qwen3_vl_text", 128000, 32),
    ("qwen3_5_text", 32768, 4),
    ("qwen3_5_moe_text", 32768, 2),
    ("mistral", 131072, 8),
    ("ministral", 131072, 8),
    ("ministral3", 262144, 8),
    ("gemma3_text", 131072, 4),
    ("gemma4_text", 131072, 4),
    ("gemma4_unified_text", 262144, 4),
    ("gpt_oss", 131072, 8),
    ("granite", 2048, 32),
    ("granitemoehybrid", 2048, 32),
    ("lfm2", 128000, 8),
    ("phi3", 4096, 32),
    ("smollm3", 32768, 4),
    ("olmo3", 2048, 32),
    ("gpt2", 1024, 12),
];

#[test]
fn a_model_type_alone_is_a_whole_config() {
    for (model_type, context, key_value_heads) in CONTEXTS_AND_HEADS {
        let model = built(json!({"model_type": model_type}));
        assert_eq!(model.context, Some(context), "{model_type}");

        let heads = model.config.num_key_value_heads.unwrap_or(model.config.num_attention_heads);
        assert_eq!(heads, key_value_heads, "{model_type}");
    }

    let with_towers = built(json!({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}));
    assert_eq!(with_towers.context, Some(131072));
}

#[test]
fn a_family_reads_only_its_own_spelling_of_a_key() {
    let gemma = built(json!({"model_type": "gemma3_text", "hidden_act": "silu"}));
    assert!(gemma.config.activation().unwrap() == Activation::GeluTanh);

    let llama = built(json!({"model_type": "llama", "norm_eps": 0.5, "hidden_activation": "relu"}));
    assert_eq!(llama.config.rms_norm_eps, 1e-6);
    assert!(llama.config.activation().unwrap() == Activation::Silu);

    let lfm2 = built(json!({"model_type": "lfm2", "rms_norm_eps": 0.5}));
    assert_eq!(lfm2.config.rms_norm_eps, 1e-5);
}

#[test]
fn llama_3s_scaling_starts_from_the_context_if_it_names_no_other() {
    let divisors = |original: Option<usize>| {
        let scaling = json!({
            "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": original,
        });
        let model = built(json!({"model_type": "llama", "rope_scaling": scaling}));
        model.config.rope(super::config::LayerType::Full).unwrap().divisors()
    };
    assert_eq!(divisors(None), divisors(Some(2048)));
    assert_ne!(divisors(None), divisors(Some(8192)));
}
