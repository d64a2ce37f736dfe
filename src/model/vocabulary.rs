//! Gives a pretrained model another vocabulary: an adapter's tokenizer, more tokens, or tables of another size.
//!
//! A new row of the embedding or the head starts as the mean of the stored ones, which is the centre of the values that
//! transformers would draw. Such a row takes no part in the logits until an adapter that changes those tables is applied,
//! so with every slider at 0 the model gives the base's probabilities.

use std::{path::Path, sync::Arc};

use candle_core::{DType, Tensor};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::{Base, Model, Tokenizer, tokenizer::id_count};
use crate::{
    adapter::file::{AdapterFiles, files_beside},
    config::{Experiment, Mix, Setting, TrainConfig},
    error::{Error, Result, bail, input_error},
    files::{Progress, digest, read_json, write_atomic, write_json},
    graph::Context,
    nn::Attached,
    text::quote,
};

/// The files that a changed tokenizer is written as.
pub const TOKENIZER_FILES: [&str; 2] = ["tokenizer.json", "tokenizer_config.json"];
/// The key in a written tokenizer_config.json for the number of rows in the model's tables.
const TABLE_ROWS: &str = "loradeck_vocab_size";
/// What is taken off the logit of an untrained token. In f32 its probability then adds nothing to a sum.
const UNTRAINED_PENALTY: f32 = 30.0;

/// What an adapter or another model has in place of a model's own vocabulary.
#[derive(Default)]
struct Brought {
    tokenizer: Option<Tokenizer>,
    /// The number of rows in its embedding and its head.
    rows: Option<usize>,
}

impl Brought {
    fn differs_from(&self, model: &Model) -> bool {
        self.tokenizer.is_some() || self.rows.is_some_and(|rows| rows != model.vocabulary())
    }

    /// Reads what `source` has. A tokenizer that is the same as `known` does not count.
    fn by(source: &str, known: &Tokenizer, progress: Progress) -> Result<Self> {
        let Some((place, repo)) = files_beside(source) else { return Ok(Self::default()) };
        let rows = AdapterFiles::find(&place, progress).ok().and_then(|files| files.vocabulary());
        let Some(file) = repo.find(TOKENIZER_FILES[0], progress)? else { return Ok(Self { tokenizer: None, rows }) };
        let config = repo.find(TOKENIZER_FILES[1], progress)?;
        let is_known = |name: &str, file: &Path| {
            known
                .file(name)
                .is_some_and(|own| digest([own]).is_ok_and(|own| digest([file]).is_ok_and(|hash| hash == own)))
        };
        if !known.is_changed()
            && is_known(TOKENIZER_FILES[0], &file)
            && config.iter().all(|config| is_known(TOKENIZER_FILES[1], config))
        {
            return Ok(Self { tokenizer: None, rows });
        }
        let tokenizer = Tokenizer::open(&repo, usize::MAX, false, progress)?;
        let recorded = tokenizer.settings()?.get(TABLE_ROWS).and_then(Value::as_u64).map(|rows| rows as usize);
        let has_other_eos = tokenizer.eos().is_some_and(|eos| Some(eos) != known.eos());
        let differs = has_other_eos || tokenizer.token_missing_from(known).is_some();
        Ok(Self { tokenizer: differs.then_some(tokenizer), rows: rows.or(recorded) })
    }
}

/// Whether the adapter at `source` has a tokenizer or a whole table. If not, no model needs to be read to compare with.
pub fn may_bring_vocabulary(source: &str) -> bool {
    files_beside(source).is_some_and(|(place, repo)| {
        !matches!(repo.find(TOKENIZER_FILES[0], &mut |_| Ok(())), Ok(None))
            || AdapterFiles::find(&place, &mut |_| Ok(())).is_ok_and(|files| files.vocabulary().is_some())
    })
}

impl Tokenizer {
    /// Whether it has other tokens than the base model's files give.
    pub fn is_changed(&self) -> bool {
        self.changed.is_some()
    }

    /// Whether both are known to be the same, given that they are of one base model.
    pub fn is_same_as(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || !self.is_changed() && !other.is_changed()
    }

    fn has_special(&self, text: &str) -> bool {
        self.inner.get_added_vocabulary().is_special_token(text)
    }

    fn file(&self, name: &str) -> Option<&Path> {
        self.files.iter().find(|(own, _)| own == name).map(|(_, file)| file.as_path())
    }

    /// The contents of its tokenizer_config.json.
    fn settings(&self) -> Result<Map<String, Value>> {
        self.file(TOKENIZER_FILES[1]).map_or(Ok(Map::new()), read_json)
    }

    /// The ids that `other` has for another token or for none.
    pub(super) fn ids_new_to(&self, other: &Self) -> Vec<u32> {
        let is_new =
            |id: &u32| self.inner.id_to_token(*id).is_some_and(|token| other.inner.id_to_token(*id) != Some(token));
        (0..id_count(&self.inner) as u32).filter(is_new).collect()
    }

    /// The first of its tokens that `other` does not have at the same id.
    fn token_missing_from(&self, other: &Self) -> Option<String> {
        self.inner.id_to_token(*self.ids_new_to(other).first()?)
    }

    /// Writes [`TOKENIZER_FILES`] into a folder, if it is changed. transformers reads those alone.
    pub fn write_if_changed(&self, folder: &Path) -> Result<()> {
        let Some(mut settings) = self.changed.clone() else { return Ok(()) };
        let mut added = Vec::from_iter(self.inner.get_added_tokens_decoder());
        added.sort_by_key(|(id, _)| *id);
        settings.insert(
            "added_tokens_decoder".into(),
            added.iter().map(|(id, token)| (id.to_string(), json!(token))).collect(),
        );
        settings.extend(self.specials.clone());
        write_atomic(&folder.join(TOKENIZER_FILES[0]), self.inner.to_string(false).map_err(Error::failure)?)?;
        write_json(&folder.join(TOKENIZER_FILES[1]), &settings)
    }
}

impl Base {
    /// The model with the vocabulary that a config asks for.
    pub(super) fn with_vocabulary(self, config: &TrainConfig, progress: Progress) -> Result<Self> {
        let (own, stored) = (self.tokenizer.clone(), self.vocabulary());
        let source = [("tokenizer", &config.tokenizer), ("init_adapter", &config.init_adapter)];
        let brought = match source.into_iter().find_map(|(key, source)| Some((key, source.as_ref()?))) {
            Some((key, source)) => Brought::by(source, &own, progress).map_err(|error| error.at_key(key))?,
            None => Brought::default(),
        };
        if let Some(source) =
            config.tokenizer.as_ref().filter(|_| brought.tokenizer.is_none() && brought.rows.is_none())
        {
            let repo = files_beside(source).map_or_else(|| crate::files::Repo::open(source), |(_, repo)| Ok(repo));
            repo.and_then(|repo| repo.get(TOKENIZER_FILES[0], progress)).map_err(|error| error.at_key("tokenizer"))?;
        }
        let wanted: Vec<_> = config.special_tokens.iter().chain(&config.eos_token).collect();
        let has_plain = config.added_tokens.iter().all(|text| own.inner.token_to_id(text).is_some());
        let has_tokens = has_plain
            && wanted.iter().all(|text| own.has_special(text))
            && config.eos_token.iter().all(|eos| own.eos() == Some(eos));
        if brought.tokenizer.is_none() && brought.rows.is_none_or(|rows| rows == stored) && has_tokens {
            return Ok(self);
        }
        let mut tokenizer = Tokenizer::clone(&own);
        let mut settings = own.settings()?;
        if let Some(other) = brought.tokenizer {
            // The chat template stays the model's. An adapter's own is chosen apart from its tokens.
            let template = settings.shift_remove("chat_template");
            settings = other.settings()?;
            settings.shift_remove("chat_template");
            settings.extend(template.map(|template| ("chat_template".into(), template)));
            tokenizer.specials.extend(other.specials);
            tokenizer.inner = other.inner;
        }
        let new = wanted.into_iter().filter(|text| !tokenizer.has_special(text));
        let new = Vec::from_iter(new.map(|text| AddedToken::from(text, true).normalized(false)));
        let plain = config.added_tokens.iter().filter(|text| tokenizer.inner.token_to_id(text).is_none());
        let new = [new, plain.map(|text| AddedToken::from(text, false).normalized(false)).collect()].concat();
        tokenizer.inner.add_tokens(new).map_err(Error::failure)?;
        tokenizer.specials.extend(config.eos_token.clone().map(|token| ("eos_token".into(), token.into())));
        let eos = tokenizer.eos().and_then(|eos| tokenizer.inner.token_to_id(eos));
        tokenizer.stops.splice(0..0, eos.filter(|eos| own.stops.first() != Some(eos)));

        let new_tokens = tokenizer.ids_new_to(&own);
        let needed = new_tokens.last().map_or(own.size, |&id| own.size.max(id as usize + 1));
        let rows = brought.rows.filter(|&rows| rows >= own.size).unwrap_or(stored).max(needed);
        tokenizer.size = rows.min(id_count(&tokenizer.inner));
        settings.insert(TABLE_ROWS.into(), rows.into());
        tokenizer.changed = Some(settings);
        let mut base = if rows == stored { self } else { self.resized(rows)? };
        (base.tokenizer, base.new_tokens) = (Arc::new(tokenizer), new_tokens);
        Ok(base)
    }
}

/// A stored table or a head's bias with its first dimension cut or filled up to `rows`.
pub(super) fn resize_rows(stored: &Tensor, rows: usize) -> Result<Tensor> {
    const ROWS_PER_CHUNK: usize = 4096;
    let count = stored.dim(0)?;
    if rows <= count {
        return Ok(stored.narrow(0, 0, rows)?.force_contiguous()?);
    }
    let sum_from =
        |start| stored.narrow(0, start, ROWS_PER_CHUNK.min(count - start))?.to_dtype(DType::F32)?.sum_keepdim(0);
    let sums = (0..count).step_by(ROWS_PER_CHUNK).map(sum_from).collect::<Result<Vec<_>, _>>()?;
    let mean = (Tensor::cat(&sums, 0)?.sum_keepdim(0)? / count as f64)?.to_dtype(stored.dtype())?;
    let shape = [&[rows - count], &stored.dims()[1..]].concat();
    Ok(Tensor::cat(&[stored, &mean.broadcast_as(shape)?.contiguous()?], 0)?)
}

impl Model {
    /// How many of the first tokens can be written under these adapters, if the others are new and untrained.
    pub(crate) fn trained_vocabulary(&self, attached: Option<&Attached>) -> Option<usize> {
        let stored = self.base.as_ref()?.stored_vocabulary.filter(|&stored| stored < self.vocabulary())?;
        let knows_new_tokens = |attached: &Attached| {
            attached.allows_untrained_tokens
                || self.base_modules.tables().any(|table| !attached.at(&table.path).is_empty())
        };
        (!attached.is_some_and(knows_new_tokens)).then_some(stored)
    }

    /// Lowers the logits, `[tokens, vocabulary]`, of any untrained tokens.
    pub(super) fn without_untrained_tokens(&self, logits: Tensor, cx: &Context) -> Result<Tensor> {
        let Some(stored) = self.trained_vocabulary(cx.attachment::<Attached>().as_deref()) else { return Ok(logits) };
        let penalties = (0..self.vocabulary()).map(|id| if id < stored { 0.0 } else { UNTRAINED_PENALTY });
        Ok(logits.broadcast_sub(&Tensor::from_iter(penalties, logits.device())?.to_dtype(logits.dtype())?)?)
    }

    /// Whether the adapter at `source` has another vocabulary than this model, or may have.
    pub(crate) fn lacks_vocabulary_of(&self, source: &str) -> bool {
        !Brought::by(source, &self.tokenizer, &mut |_| Ok(())).is_ok_and(|brought| !brought.differs_from(self))
    }

    /// What to tell the user, if the adapter at `source` was trained with another vocabulary than this model has.
    pub(crate) fn vocabulary_advice(&self, source: &str, progress: Progress) -> Option<String> {
        let Brought { tokenizer, rows } = Brought::by(source, &self.tokenizer, progress).ok()?;
        let difference = match (tokenizer.and_then(|own| own.token_missing_from(&self.tokenizer)), rows) {
            (Some(token), _) => format!(
                "its tokenizer has the token {}, which the one in use lacks or numbers otherwise",
                quote(&token)
            ),
            (_, Some(rows)) if rows != self.vocabulary() => {
                format!("its vocabulary has {rows} tokens, and the one in use has {}", self.vocabulary())
            }
            _ => return None,
        };
        Some(format!("{difference}; to use its own, set `tokenizer` to its path"))
    }

    /// The experiment with the vocabulary of the mix's adapters, if that is not this model's. It is an error if they disagree.
    pub(crate) fn experiment_for(
        &self,
        experiment: &Experiment,
        mix: &Mix,
        progress: Progress,
    ) -> Result<Option<Experiment>> {
        let mut others = Vec::new();
        let mut has_current_tokens = None;
        for (name, entry) in mix.adapters.iter().filter(|_| self.base.is_some()) {
            let brought =
                Brought::by(&entry.path, &self.tokenizer, progress).map_err(|error| error.within(quote(name)))?;
            if brought.differs_from(self) {
                others.push((name, &entry.path, brought));
            } else if brought.rows.is_some() {
                has_current_tokens = Some((
                    name,
                    &entry.path,
                    Brought { tokenizer: Some(Tokenizer::clone(&self.tokenizer)), ..brought },
                ));
            }
        }
        if others.is_empty() {
            return Ok(None);
        }
        others.extend(has_current_tokens);
        others.sort_by_key(|(.., brought)| std::cmp::Reverse(brought.tokenizer.as_ref().map(|own| own.size)));
        let (first, path, chosen) = &others[0];
        let tokenizer = chosen.tokenizer.as_ref().unwrap_or(&self.tokenizer);
        for (name, _, other) in &others[1..] {
            let both = format!("{} and {} cannot be in one mix", quote(first), quote(name));
            if let Some(token) = other.tokenizer.as_ref().and_then(|own| own.token_missing_from(tokenizer)) {
                bail!("{both}: their tokenizers disagree on the token {}", quote(&token));
            }
            if let Some((a, b)) = chosen.rows.zip(other.rows).filter(|(a, b)| a != b) {
                return Err(input_error!("{both}: their vocabularies have {a} and {b} tokens"));
            }
        }
        let settings = [
            ("tokenizer", json!(path)),
            ("added_tokens", json!([])),
            ("special_tokens", json!([])),
            ("eos_token", Value::Null),
        ];
        experiment.overridden(settings.map(|(key, value)| Setting::new(key, value))).map(Some)
    }
}
