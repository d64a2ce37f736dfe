//! Chooses the one vocabulary in which all of a mix's adapters can run, and tells the user when an adapter needs another.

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

/// One of a mix's adapters, with its vocabulary.
struct Candidate<'a> {
    name: &'a str,
    path: &'a str,
    vocabulary: AdapterVocabulary,
}

impl Candidate<'_> {
    /// The tokenizer that it needs, if that is known. One whose vocabulary does not differ needs the model's.
    fn tokenizer<'a>(&'a self, model: &'a Model) -> Option<&'a Tokenizer> {
        match self.vocabulary.differs(model.vocabulary()) {
            true => self.vocabulary.tokenizer.as_ref(),
            false => Some(&model.tokenizer),
        }
    }

    /// The experiment with this adapter's vocabulary in place of its own.
    fn adopted_by(&self, experiment: &Experiment) -> Result<Experiment> {
        let settings = [
            ("tokenizer", json!(self.path)),
            ("added_tokens", json!([])),
            ("special_tokens", json!([])),
            ("eos_token", Value::Null),
        ];
        experiment.overridden(settings.map(|(key, value)| Setting::new(key, value)))
    }
}

impl Model {
    /// Whether the adapter at `source` has another vocabulary than this model, or may have.
    pub(crate) fn lacks_vocabulary_of(&self, source: &str) -> bool {
        let read = AdapterVocabulary::read(source, &self.tokenizer, &Silent);
        !read.is_ok_and(|vocabulary| !vocabulary.differs(self.vocabulary()))
    }

    /// What to tell the user, if the adapter at `source` was trained with another vocabulary than this model has.
    pub(crate) fn vocabulary_advice(&self, source: &str, reporter: &dyn Reporter) -> Option<String> {
        let AdapterVocabulary { tokenizer, rows, .. } =
            AdapterVocabulary::read(source, &self.tokenizer, reporter).ok()?;
        let difference = match (tokenizer.and_then(|own| own.token_missing_from(&self.tokenizer)), rows) {
            (Some(token), _) => {
                format!("its tokenizer has the token {}, which the one in use lacks or gives another id", quote(&token))
            }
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
        reporter: &dyn Reporter,
    ) -> Result<Option<Experiment>> {
        self.choose_vocabulary(mix, reporter)?.map(|chosen| chosen.adopted_by(experiment)).transpose()
    }

    /// The model to run a mix on, which is this one unless the adapters need another vocabulary. In that case it comes with
    /// its experiment, as [`Self::experiment_for`] gives it. No weights may have been loaded.
    pub(crate) fn for_mix(
        self,
        experiment: &Experiment,
        mix: &Mix,
        reporter: &dyn Reporter,
    ) -> Result<(Self, Option<Experiment>)> {
        let Some(chosen) = self.choose_vocabulary(mix, reporter)? else { return Ok((self, None)) };
        let experiment = chosen.adopted_by(experiment)?;
        // A base that still has its own vocabulary takes the adapter's as it has been read, with nothing parsed again.
        let model = match self.base.filter(|base| !base.tokenizer.is_changed()).and_then(Arc::into_inner) {
            Some(base) => base
                .adopting(chosen.vocabulary, &experiment.train)
                .and_then(|base| Self::over(Some(Arc::new(base)), &experiment)),
            None => Self::plan(&experiment, reporter),
        };
        Ok((model.map_err(|error| experiment.locate(error))?, Some(experiment)))
    }

    /// If any adapter's vocabulary differs from this model's, the adapter with the largest tokenizer. It is an error if another
    /// adapter does not fit that one's vocabulary.
    fn choose_vocabulary<'a>(&self, mix: &'a Mix, reporter: &dyn Reporter) -> Result<Option<Candidate<'a>>> {
        let (mut candidates, mut needs_current) = (Vec::new(), None);
        for (name, entry) in mix.adapters.iter().filter(|_| self.base.is_some()) {
            let vocabulary = AdapterVocabulary::read(&entry.path, &self.tokenizer, reporter)
                .map_err(|error| error.within(quote(name)))?;
            let candidate = Candidate { name, path: &entry.path, vocabulary };
            if candidate.vocabulary.differs(self.vocabulary()) {
                candidates.push(candidate);
            } else if candidate.vocabulary.rows.is_some() {
                needs_current = Some(candidate);
            }
        }
        if candidates.is_empty() {
            return Ok(None);
        }
        candidates.extend(needs_current);
        candidates.sort_by_key(|candidate| Reverse(candidate.tokenizer(self).map(|own| own.size)));
        let chosen = candidates.remove(0);
        let tokenizer = chosen.tokenizer(self).unwrap_or(&self.tokenizer);
        for other in &candidates {
            let both = format!("{} and {} cannot be in one mix", quote(chosen.name), quote(other.name));
            if let Some(token) = other.tokenizer(self).and_then(|own| own.token_missing_from(tokenizer)) {
                bail!("{both}: their tokenizers disagree on the token {}", quote(&token));
            }
            if let Some((a, b)) = chosen.vocabulary.rows.zip(other.vocabulary.rows).filter(|(a, b)| a != b) {
                bail!("{both}: their vocabularies have {a} and {b} tokens");
            }
        }
        Ok(Some(chosen))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::MixEntry, testing::experiment};

    #[test]
    fn a_model_takes_the_vocabulary_of_a_mix_and_remembers_its_tokenizer() {
        let plan = |experiment: &Experiment| Model::plan(experiment, &Silent).unwrap();
        let trained = plan(&experiment("llama", &["special_tokens=[<a>,<b>,<c>,<d>,<e>]"]));
        let folder = tempfile::tempdir().unwrap();
        trained.tokenizer.write_if_changed(folder.path()).unwrap();
        let path = folder.path().to_string_lossy();
        let mix = Mix { adapters: [("a".to_owned(), MixEntry::new(&*path))].into(), ..Mix::default() };
        for sets in [&[][..], &["special_tokens=[<other>]"]] {
            let start = experiment("llama", sets);
            assert!(plan(&start).vocabulary_advice(&path, &Silent).is_some());
            let (model, changed) = plan(&start).for_mix(&start, &mix, &Silent).unwrap();
            assert_eq!(changed.unwrap().train.tokenizer.as_deref(), Some(&*path));
            assert_eq!(model.vocabulary(), trained.vocabulary());
            assert_eq!(model.base_modules.new_tokens, trained.base_modules.new_tokens);
            assert_eq!(model.tokenizer.compatible.lock().unwrap().len(), 1);
            assert_eq!(model.vocabulary_advice(&path, &Silent), None);
        }
    }
}
