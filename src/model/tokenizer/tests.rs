//! Tests that a tokenizer gets the class that transformers gives it, and that added tokens decode as written.

use std::path::Path;

use serde_json::{Value, json};
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::{TOKENIZER_CONFIG, TOKENIZER_JSON, Tokenizer};
use crate::{
    files::{Repo, read_json, write_json},
    report::Silent,
    testing::case,
};

/// The tiny byte-level tokenizer, as `edit` changes it, beside these two configs.
fn open(model_config: Value, settings: Value, edit: impl FnOnce(&mut Value)) -> Tokenizer {
    let mut description = read_json(&Path::new(&case("models/llama")).join(TOKENIZER_JSON)).unwrap();
    edit(&mut description);

    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in [(TOKENIZER_JSON, description), (TOKENIZER_CONFIG, settings), ("config.json", model_config)]
    {
        write_json(&folder.path().join(name), &contents).unwrap();
    }
    Tokenizer::open(&Repo::Folder(folder.path().into()), usize::MAX, &Silent).unwrap()
}

/// Into how many words a model's tokenizer splits a text that each way of splitting cuts differently.
fn word_count(model_config: Value, settings: Value) -> usize {
    let tokenizer =
        open(model_config, settings, |description| description["pre_tokenizer"]["use_regex"] = false.into());
    let mut text = PreTokenizedString::from("नमस्ते 123456");
    tokenizer.inner.get_pre_tokenizer().unwrap().pre_tokenize(&mut text).unwrap();
    text.get_splits(OffsetReferential::Original, OffsetType::Byte).len()
}

const STORED: usize = 1;
const GPT2: usize = 5;
const QWEN2: usize = 10;
const QWEN3_5: usize = 8;

#[test]
fn the_class_is_the_one_that_transformers_chooses() {
    for (model_type, class, words) in [
        ("qwen3_5", "Qwen2Tokenizer", QWEN3_5),
        ("qwen3_5_moe", "TokenizersBackend", QWEN3_5),
        ("qwen3_5_moe_text", "Qwen2TokenizerFast", QWEN3_5),
        ("qwen3_5_text", "Qwen3_5Tokenizer", QWEN3_5),
        ("qwen2", "LlamaTokenizerFast", QWEN2),
        ("qwen2", "PreTrainedTokenizerFast", QWEN2),
        ("qwen3", "Qwen2Tokenizer", QWEN2),
        ("qwen3", "LlamaTokenizerFast", STORED),
        ("llama", "GPT2Tokenizer", GPT2),
        ("llama", "GPTNeoXTokenizerFast", GPT2),
        ("ministral", "GPT2Tokenizer", STORED),
        ("granite", "GPT2Tokenizer", STORED),
    ] {
        let named_by_tokenizer = word_count(json!({"model_type": model_type}), json!({"tokenizer_class": class}));
        assert_eq!(named_by_tokenizer, words, "{class} for {model_type}");

        let named_by_model = word_count(json!({"model_type": model_type, "tokenizer_class": class}), json!({}));
        assert_eq!(named_by_model, words, "{class} in the config.json of {model_type}");
    }

    let with_code = json!({"tokenizer_class": "GPT2Tokenizer", "auto_map": {"AutoTokenizer": ["own.Class", null]}});
    assert_eq!(word_count(json!({"model_type": "phi3"}), with_code), GPT2);
}

#[test]
fn a_class_has_its_own_options_and_special_tokens() {
    let with_whole_word = |description: &mut Value| {
        description["model"]["ignore_merges"] = true.into();
        description["model"]["vocab"]["zzz"] = 384.into();
        description["model"]["vocab"]["<|endoftext|>"] = 385.into();
    };
    let ids = |tokenizer: &Tokenizer| tokenizer.inner.encode("zzz", false).unwrap().len();

    let stored = open(json!({}), json!({}), with_whole_word);
    assert_eq!(ids(&stored), 1);
    assert_eq!(stored.eos(), None);

    let rebuilt = open(json!({}), json!({"tokenizer_class": "GPT2Tokenizer", "bos_token": null}), with_whole_word);
    assert_eq!(ids(&rebuilt), 3);
    assert_eq!(rebuilt.eos(), Some("<|endoftext|>"));
    assert_eq!(rebuilt.bos(), None);
}

#[test]
fn an_added_token_decodes_as_it_was_written() {
    let added = json!({
        "384": {"content": "Rückgabe"}, "385": {"content": "(ça+)"}, "386": {"content": "«fin»", "special": true},
        "387": {"content": "žádný"},
    });
    let tokenizer = open(json!({}), json!({"added_tokens_decoder": added}), |_| {});

    let text = "é Rückgabe, Rück (ça+)žádný«fin» ç";
    let ids = tokenizer.inner.encode(text, false).unwrap().get_ids().to_vec();
    assert!((384..=387).all(|id| ids.contains(&id)));
    assert_eq!(tokenizer.decode_with_special_tokens(&ids), text);
    assert_eq!(tokenizer.pieces(&ids).concat(), text);
    assert_eq!(tokenizer.decode(&ids), text.replace("«fin»", ""));
    assert_eq!(tokenizer.token_text(384), "Rückgabe");
}
