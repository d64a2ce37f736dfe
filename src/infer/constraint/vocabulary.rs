//! Gives llguidance a model's tokens, as the tree of bytes that it walks to find those that a grammar allows.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use llguidance::{
    ParserFactory,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};

use crate::{
    error::{Error, Result},
    model::Tokenizer,
};

struct Cached {
    tokenizer: Weak<Tokenizer>,
    factory: Arc<ParserFactory>,
}

/// The factories of the tokenizers that are in use. It takes up to a second to make one.
static CACHE: Mutex<Vec<Cached>> = Mutex::new(Vec::new());

/// What compiles grammars for this tokenizer.
pub fn factory_for(tokenizer: &Arc<Tokenizer>) -> Result<Arc<ParserFactory>> {
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    cache.retain(|cached| cached.tokenizer.strong_count() > 0);

    let wanted = Arc::downgrade(tokenizer);
    if let Some(cached) = cache.iter().find(|cached| cached.tokenizer.ptr_eq(&wanted)) {
        return Ok(cached.factory.clone());
    }
    let factory = Arc::new(new_factory(tokenizer)?);
    cache.push(Cached { tokenizer: wanted, factory: factory.clone() });
    Ok(factory)
}

fn new_factory(tokenizer: &Tokenizer) -> Result<ParserFactory> {
    let mut tokens = tokenizer.bytes_of_tokens();
    for (bytes, id) in tokens.iter_mut().zip(0..) {
        if tokenizer.is_special(id) {
            bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
        } else if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
            // That byte is in no UTF-8 text.
            bytes.clear();
        }
    }

    // llguidance needs one token that ends a text. Each row has its own stop tokens, so it gets one that no model has.
    let end_of_text = tokens.len() as u32;
    tokens.push([&[TokTrie::SPECIAL_TOKEN_MARKER], b"<end of text>".as_slice()].concat());

    let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, end_of_text), &tokens);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(Error::failure)?;
    factory.quiet();
    factory.limits_mut().verbose_errors = false;
    Ok(factory)
}
