//! Finds the class of tokenizer that transformers' `AutoTokenizer` uses for a model, and gives a tokenizer its pipeline.
//!
//! Such a class keeps only the vocabulary, the merges and the post-processor of tokenizer.json. A checkpoint names its
//! class, but many name a wrong one, so transformers overrides that for some types of model.

use serde_json::{Map, Value, json};
use tokenizers::{DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use crate::error::{Error, Result};

/// The key of tokenizer_config.json, and of config.json, that names the class.
const CLASS_KEY: &str = "tokenizer_class";

/// The key of tokenizer_config.json that names classes in the checkpoint's own Python files.
pub const CODE_KEY: &str = "auto_map";

/// The name, in transformers 4 and 5, of the class that reads tokenizer.json as it is.
const AS_STORED: &str = "PreTrainedTokenizerFast";

const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// It keeps a mark, such as a vowel sign, with its letter.
const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const END_OF_TEXT: &str = "<|endoftext|>";

/// A class that builds its own pipeline.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Llama,
    CodeLlama,
    Gemma,
    Gpt2,
    GptNeoX,
    Qwen2,
    Qwen3_5,
}

/// Which class a type of model gets.
pub enum Rule {
    /// The one that its checkpoint names.
    AsNamed,
    /// None, so that its tokenizer.json is used as it is.
    AsStored,
    Always(Class),
}

impl Rule {
    pub fn of(model_type: &str) -> Self {
        match model_type {
            "qwen2" => Self::Always(Class::Qwen2),
            "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" => Self::Always(Class::Qwen3_5),
            "mistral" | "ministral" | "mistral3" | "ministral3" => Self::AsStored,
            "granite" | "granitemoehybrid" | "olmo3" | "phi3" => Self::AsStored,
            _ => Self::AsNamed,
        }
    }
}

impl Class {
    /// The class of a tokenizer whose tokenizer_config.json is `settings`, beside the config.json `model_config`. It is
    /// `None` if tokenizer.json is to be used as it is, as it also is if neither file names a class.
    pub fn of(
        tokenizer: &tokenizers::Tokenizer,
        settings: &Map<String, Value>,
        model_config: &Map<String, Value>,
        model_type: &str,
    ) -> Option<Self> {
        let name = [settings, model_config].into_iter().find_map(|keys| keys.get(CLASS_KEY)?.as_str())?;
        let class = match Rule::of(model_type) {
            // Nothing is overridden for a checkpoint that brings code for its tokenizer.
            _ if has_own_code(settings) => Self::named(name)?,
            Rule::AsNamed => Self::named(name)?,
            Rule::AsStored => return None,
            Rule::Always(class) => class,
        };

        // A pipeline for the other kind of vocabulary would lose all spaces. A stage may be nested in a sequence of
        // them, so their JSON is searched.
        let stages = json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()]);
        let is_byte_level = stages.to_string().contains("ByteLevel");
        if is_byte_level == class.is_byte_level() { Some(class) } else { None }
    }

    fn named(name: &str) -> Option<Self> {
        match name.trim_end_matches("Fast") {
            "LlamaTokenizer" => Some(Self::Llama),
            "CodeLlamaTokenizer" => Some(Self::CodeLlama),
            "GemmaTokenizer" => Some(Self::Gemma),
            "GPT2Tokenizer" => Some(Self::Gpt2),
            "GPTNeoXTokenizer" => Some(Self::GptNeoX),
            "Qwen2Tokenizer" => Some(Self::Qwen2),
            "Qwen3_5Tokenizer" => Some(Self::Qwen3_5),
            _ => None,
        }
    }

    /// Whether its vocabulary has a character for each byte, and is not SentencePiece's.
    fn is_byte_level(self) -> bool {
        !matches!(self, Self::Llama | Self::CodeLlama | Self::Gemma)
    }

    /// Puts the class's special tokens into `settings`, for each key that it lacks and whose token is in the vocabulary.
    pub fn fill_in_tokens(self, settings: &mut Map<String, Value>, tokenizer: &tokenizers::Tokenizer) {
        let defaults: &[(&str, &str)] = match self {
            Self::Llama | Self::CodeLlama => &[("unk", "<unk>"), ("bos", "<s>"), ("eos", "</s>")],
            Self::Gemma => {
                &[("unk", "<unk>"), ("bos", "<bos>"), ("eos", "<eos>"), ("pad", "<pad>"), ("mask", "<mask>")]
            }
            Self::Gpt2 => &[("unk", END_OF_TEXT), ("bos", END_OF_TEXT), ("eos", END_OF_TEXT)],
            Self::GptNeoX => {
                &[("unk", END_OF_TEXT), ("bos", END_OF_TEXT), ("eos", END_OF_TEXT), ("pad", "<|padding|>")]
            }
            Self::Qwen2 | Self::Qwen3_5 => &[("unk", END_OF_TEXT), ("eos", END_OF_TEXT), ("pad", END_OF_TEXT)],
        };

        for &(role, token) in defaults {
            if tokenizer.token_to_id(token).is_some() {
                settings.entry(format!("{role}_token")).or_insert(token.into());
            }
        }
    }

    /// Gives the tokenizer the class's normalizer, pre-tokenizer and decoder, and its options for merging.
    pub fn rebuild(self, tokenizer: &mut tokenizers::Tokenizer, settings: &Map<String, Value>) -> Result<()> {
        let adds_space = flag(settings, "add_prefix_space").unwrap_or(!self.is_byte_level());
        // The second argument of `metaspace` says whether decoding strips a leading space. CodeLlama always does.
        let pipeline = match self {
            Self::Llama | Self::CodeLlama if !adds_space => Pipeline::metaspace("never", self == Self::CodeLlama),
            // With `legacy`, the text after each special token gets a leading space too.
            Self::Llama if flag(settings, "legacy") == Some(true) => Pipeline::metaspace("always", true),
            Self::Llama | Self::CodeLlama => Pipeline::metaspace("first", true),
            Self::Gemma => Pipeline::gemma(),
            Self::Gpt2 => Pipeline::gpt2(adds_space),
            Self::GptNeoX => Pipeline { normalizer: json!({"type": "NFC"}), ..Pipeline::gpt2(adds_space) },
            Self::Qwen2 => Pipeline::qwen(QWEN2_WORDS, adds_space),
            Self::Qwen3_5 => Pipeline::qwen(QWEN3_5_WORDS, adds_space),
        };

        tokenizer.with_normalizer(parse_stage::<NormalizerWrapper>(pipeline.normalizer)?).map_err(Error::failure)?;
        tokenizer.with_pre_tokenizer(parse_stage::<PreTokenizerWrapper>(pipeline.pre_tokenizer)?);
        tokenizer.with_decoder(parse_stage::<DecoderWrapper>(pipeline.decoder)?);
        // This one class puts no token before or after a text, whatever is stored.
        if self == Self::GptNeoX {
            tokenizer.with_post_processor(None::<PostProcessorWrapper>);
        }

        self.reset_merging(tokenizer);
        Ok(())
    }

    /// Gives a BPE model the class's options in place of the stored ones: every merge applies, none is dropped, and
    /// only SentencePiece falls back to bytes.
    fn reset_merging(self, tokenizer: &mut tokenizers::Tokenizer) {
        let ModelWrapper::BPE(stored) = tokenizer.get_model() else { return };
        let byte_fallback = !self.is_byte_level();

        // The vocabulary is large, so it is copied only if an option differs.
        if stored.ignore_merges || stored.dropout.is_some() || stored.byte_fallback != byte_fallback {
            let mut model = stored.clone();
            model.ignore_merges = false;
            model.dropout = None;
            model.byte_fallback = byte_fallback;
            tokenizer.with_model(model);
        }
    }
}

/// Makes the `settings` of a tokenizer_config.json name the class that reads tokenizer.json as it is.
pub fn name_class_as_stored(settings: &mut Map<String, Value>) {
    settings.insert(CLASS_KEY.into(), AS_STORED.into());
    // Any classes in the base's own Python files are not copied.
    settings.shift_remove(CODE_KEY);
    // In transformers 4 this class would also give `token_type_ids`, which `generate` refuses.
    settings.entry("model_input_names").or_insert(json!(["input_ids", "attention_mask"]));
}

/// Whether a tokenizer_config.json names a tokenizer in the checkpoint's own Python files, as a bare list of classes or
/// under `AutoTokenizer`.
fn has_own_code(settings: &Map<String, Value>) -> bool {
    settings.get(CODE_KEY).is_some_and(|classes| classes.is_array() || !classes["AutoTokenizer"].is_null())
}

fn flag(settings: &Map<String, Value>, name: &str) -> Option<bool> {
    settings.get(name)?.as_bool()
}

/// A stage of the pipeline from its JSON, which is null for none.
pub fn parse_stage<T: serde::de::DeserializeOwned>(description: Value) -> Result<Option<T>> {
    serde_json::from_str(&description.to_string()).map_err(Error::failure)
}

/// The stages that a class sets, as tokenizer.json would describe them.
struct Pipeline {
    /// Null stands for no normalizer.
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
}

impl Pipeline {
    /// SentencePiece's pipeline. `scheme` says which parts of a text get a leading space, and `strips_space` whether
    /// decoding removes the first one.
    fn metaspace(scheme: &str, strips_space: bool) -> Self {
        let mut decoders = sentencepiece_decoders();
        if strips_space {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }

        Self {
            normalizer: Value::Null,
            pre_tokenizer: json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}),
            decoder: json!({"type": "Sequence", "decoders": decoders}),
        }
    }

    fn gemma() -> Self {
        Self {
            normalizer: json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}),
            pre_tokenizer: split(json!({"String": " "}), "MergedWithPrevious"),
            decoder: json!({"type": "Sequence", "decoders": sentencepiece_decoders()}),
        }
    }

    fn gpt2(adds_space: bool) -> Self {
        Self { normalizer: Value::Null, pre_tokenizer: byte_level(adds_space), decoder: byte_level(adds_space) }
    }

    fn qwen(words: &str, adds_space: bool) -> Self {
        let mut bytes = byte_level(adds_space);
        bytes["use_regex"] = Value::Bool(false);
        let stages = [split(json!({"Regex": words}), "Isolated"), bytes];

        Self {
            normalizer: json!({"type": "NFC"}),
            pre_tokenizer: json!({"type": "Sequence", "pretokenizers": stages}),
            decoder: byte_level(adds_space),
        }
    }
}

fn sentencepiece_decoders() -> Vec<Value> {
    vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ]
}

fn split(pattern: Value, behavior: &str) -> Value {
    json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": false})
}

/// The byte-level stage. As a pre-tokenizer, it also splits words as GPT-2 does.
fn byte_level(adds_space: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": true})
}
