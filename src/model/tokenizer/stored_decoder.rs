//! Makes transformers' `AutoTokenizer` keep the decoder that is stored in a model's folder.
//!
//! For Qwen2 and Qwen3.5 it ignores the class that a folder names, and builds a decoder that garbles an added token such
//! as `Rückgabe`. It makes one exception: a folder that brings code for its tokenizer. So such a folder gets an empty
//! class. That is run only under `trust_remote_code=True`, and otherwise the named class is used, which does the same.

use std::path::Path;

use serde_json::{Map, json};

use super::{
    TOKENIZER_CONFIG, Tokenizer,
    added_text::garbled_tokens,
    class::{CODE_KEY, Rule, name_class_as_stored},
};
use crate::{
    error::Result,
    files::{read_json, write_atomic},
};

const MODULE: &str = "tokenization_as_stored";

const SOURCE: &str = r#"from transformers import PreTrainedTokenizerFast


class StoredTokenizer(PreTrainedTokenizerFast):
    """Uses tokenizer.json as it is, so that added tokens are decoded as they were written."""
"#;

impl Tokenizer {
    /// Changes its files in a model's `folder`, if transformers would otherwise garble one of its tokens.
    pub fn keep_decoder_in(&self, folder: &Path) -> Result<()> {
        let is_overridden = matches!(Rule::of(&self.model_type), Rule::Always(_));
        if !is_overridden || garbled_tokens(&self.inner).is_empty() {
            return Ok(());
        }

        let config_file = folder.join(TOKENIZER_CONFIG);
        let mut settings = if config_file.exists() { read_json(&config_file)? } else { Map::new() };
        settings.extend(self.specials.clone());
        name_class_as_stored(&mut settings);
        // The list has the slow tokenizer's class, and then the fast one's.
        settings.insert(CODE_KEY.into(), json!({"AutoTokenizer": [null, format!("{MODULE}.StoredTokenizer")]}));

        write_atomic(&folder.join(format!("{MODULE}.py")), SOURCE)?;
        self.write_with_settings(folder, &settings)
    }
}
