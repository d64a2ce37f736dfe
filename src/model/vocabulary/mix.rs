//! Chooses the one vocabulary in which all of a mix's adapters can run, and tells the user when an adapter needs another.
//!
//! A vocabulary is a tokenizer, and a number of `rows` in the embedding and the head. `Model::vocabulary` is that
//! number for the model.

use std::{cmp::Reverse, sync::Arc};

use serde_json::{Value, json};

use super::adapter::AdapterVocabulary;
use crate::{
    config::{Experiment, Mix, Setting},
    error::{Result, bail},
    model::{Model, Tokenizer},
    report::{Reporter, Silent},
    text::quote,
};

/// The model that a mix runs on.
pub(crate) struct ModelForMix {
    pub model: Model,
    /// If the model has taken an adapter's vocabulary, its experiment, as [`Model::experiment_for`] gives it.
    pub adjusted_experiment: Option<Experiment>,
}

/// One of a mix's adapters, with its vocabulary.
struct Candidate<'a> {
    name: &'a str,
    path: &'a str,
    vocabulary: AdapterVocabulary,
}

impl Candidate<'_> {
    /// The tokenizer that it needs. One whose vocabulary does not differ needs the model's. One that differs only in
    /// its number of rows gives `None`.
    fn tokenizer<'a>(&'a self, model: &'a Model) -> Option<&'a Tokenizer> {
        if self.vocabulary.differs(model.vocabulary()) {
            return self.vocabulary.tokenizer.as_ref();
        }
        Some(&model.tokenizer)
    }

    /// Checks that `other` can run in this adapter's vocabulary.
    fn ensure_covers(&self, other: &Self, model: &Model) -> Result<()> {
        let refusal = format!("{} and {} cannot be in one mix", quote(self.name), quote(other.name));

        let tokenizer = self.tokenizer(model).unwrap_or(&model.tokenizer);
        if let Some(other_tokenizer) = other.tokenizer(model)
            && let Some(token) = other_tokenizer.token_missing_from(tokenizer)
        {
            bail!("{refusal}: their tokenizers disagree on the token {}", quote(&token));
        }

        if let Some(rows) = self.vocabulary.rows
            && let Some(other_rows) = other.vocabulary.rows
            && rows != other_rows
        {
            bail!("{refusal}: their vocabularies have {rows} and {other_rows} tokens");
        }
        Ok(())
    }

    /// A copy of `experiment` that has this adapter's vocabulary in place of its own.
    fn applied_to(&self, experiment: &Experiment) -> Result<Experiment> {
        experiment.overridden([
            Setting::new("tokenizer", json!(self.path)),
            Setting::new("added_tokens", json!([])),
            Setting::new("special_tokens", json!([])),
            Setting::new("eos_token", Value::Null),
        ])
    }
}

impl Model {
    /// Whether the adapter at `source` has another vocabulary than this model, or may have.
    pub(crate) fn lacks_vocabulary_of(&self, source: &str) -> bool {
        match AdapterVocabulary::read(source, &self.tokenizer, &Silent) {
            Ok(vocabulary) => vocabulary.differs(self.vocabulary()),
            Err(_) => true,
        }
    }

    /// What to tell the user, if the adapter at `source` was trained with another vocabulary than this model has.
    pub(crate) fn vocabulary_advice(&self, source: &str, reporter: &dyn Reporter) -> Option<String> {
        let vocabulary = AdapterVocabulary::read(source, &self.tokenizer, reporter).ok()?;
        let missing = vocabulary.tokenizer.and_then(|tokenizer| tokenizer.token_missing_from(&self.tokenizer));

        let difference = if let Some(token) = missing {
            format!("its tokenizer has the token {}, which the one in use lacks or gives another id", quote(&token))
        } else if let Some(rows) = vocabulary.rows
            && rows != self.vocabulary()
        {
            format!("its vocabulary has {rows} tokens, and the one in use has {}", self.vocabulary())
        } else {
            return None;
        };
        Some(format!("{difference}; to use its own, set `tokenizer` to its path"))
    }

    /// The experiment with the vocabulary of the mix's adapters, if that is not this model's. It is an error if they disagree.
    pub(crate) fn experiment_for(
        &self,
        experiment: &Experiment,
        mix: &Mix,
        reporter: &dyn Reporter,
    ) -> Result<Option<Experiment>> {
        let Some(chosen) = self.choose_vocabulary(mix, reporter)? else { return Ok(None) };
        Ok(Some(chosen.applied_to(experiment)?))
    }

    /// The model to run a mix on, which is this one unless the adapters need another vocabulary. No weights may have been
    /// loaded.
    pub(crate) fn for_mix(self, experiment: &Experiment, mix: &Mix, reporter: &dyn Reporter) -> Result<ModelForMix> {
        let Some(chosen) = self.choose_vocabulary(mix, reporter)? else {
            return Ok(ModelForMix { model: self, adjusted_experiment: None });
        };
        let experiment = chosen.applied_to(experiment)?;

        let model =
            self.replanned(&experiment, chosen.vocabulary, reporter).map_err(|error| experiment.locate(error))?;
        Ok(ModelForMix { model, adjusted_experiment: Some(experiment) })
    }

    /// Builds the model again, for an experiment that names an adapter's `vocabulary`.
    fn replanned(
        self,
        experiment: &Experiment,
        vocabulary: AdapterVocabulary,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        // If the base still has its own vocabulary and nothing else holds it, it takes the adapter's directly.
        // Otherwise it is opened anew, which parses the tokenizers again.
        if let Some(shared) = self.base
            && !shared.tokenizer.is_changed()
            && let Some(base) = Arc::into_inner(shared)
        {
            let base = base.adopting(vocabulary, &experiment.train)?;
            return Self::over(Some(Arc::new(base)), experiment);
        }
        Self::plan(experiment, reporter)
    }

    /// If any adapter's vocabulary differs from this model's, the adapter with the largest tokenizer. It is an error if another
    /// adapter does not fit that one's vocabulary.
    fn choose_vocabulary<'a>(&self, mix: &'a Mix, reporter: &dyn Reporter) -> Result<Option<Candidate<'a>>> {
        if self.base.is_none() {
            return Ok(None);
        }

        let mut candidates = Vec::new();
        let mut tied_to_model_vocabulary = None;
        for (name, entry) in &mix.adapters {
            let vocabulary = AdapterVocabulary::read(&entry.path, &self.tokenizer, reporter)
                .map_err(|error| error.within(quote(name)))?;
            let candidate = Candidate { name, path: &entry.path, vocabulary };
            if candidate.vocabulary.differs(self.vocabulary()) {
                candidates.push(candidate);
            } else if candidate.vocabulary.rows.is_some() {
                // It needs the model's present size. All such adapters need the same, so one stands for them.
                tied_to_model_vocabulary = Some(candidate);
            }
        }
        if candidates.is_empty() {
            return Ok(None);
        }
        if let Some(candidate) = tied_to_model_vocabulary {
            candidates.push(candidate);
        }

        // The largest tokenizer comes first, and an adapter that has none comes last.
        candidates.sort_by_key(|candidate| Reverse(candidate.tokenizer(self).map(|tokenizer| tokenizer.size)));
        let chosen = candidates.remove(0);
        for other in &candidates {
            chosen.ensure_covers(other, self)?;
        }
        Ok(Some(chosen))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::MixEntry, testing::experiment};

    fn plan(experiment: &Experiment) -> Model {
        Model::plan(experiment, &Silent).unwrap()
    }

    #[test]
    fn a_model_takes_the_vocabulary_of_a_mix_and_remembers_its_tokenizer() {
        let trained = plan(&experiment("llama", &["special_tokens=[<a>,<b>,<c>,<d>,<e>]"]));
        let folder = tempfile::tempdir().unwrap();
        trained.tokenizer.write_if_changed(folder.path()).unwrap();
        let path = folder.path().to_string_lossy();
        let mix = Mix { adapters: [("a".to_owned(), MixEntry::new(&*path))].into(), ..Mix::default() };

        for sets in [&[][..], &["special_tokens=[<other>]"]] {
            let start = experiment("llama", sets);
            assert!(plan(&start).vocabulary_advice(&path, &Silent).is_some());

            let ModelForMix { model, adjusted_experiment } = plan(&start).for_mix(&start, &mix, &Silent).unwrap();
            assert_eq!(adjusted_experiment.unwrap().train.tokenizer.as_deref(), Some(&*path));
            assert_eq!(model.vocabulary(), trained.vocabulary());
            assert_eq!(model.base_modules.new_tokens, trained.base_modules.new_tokens);
            assert_eq!(model.tokenizer.compatible.lock().unwrap().len(), 1);
            assert_eq!(model.vocabulary_advice(&path, &Silent), None);
        }
    }
}
