//! The splits and sets on which the worker scores a mix. Those that a run would not load are read when first needed.

use std::collections::HashMap;

use super::{protocol::Event, setup::Setup, shared::SharedState};
use crate::{
    config::Mix,
    data::{self, LoadedSet, SetSource, Split},
    error::{Result, input_error},
    eval::{added_sets, sets_of_other_experiments},
    random::Key,
    text::quote,
};

/// A split or a set that may not have been read yet.
pub struct NamedSet {
    pub name: String,
    /// It changes whenever the set's rows may have.
    pub version: Key,
    /// Whether the Mixer shows its loss and tunes on it.
    pub is_in_mixer: bool,
    rows: Result<Rows>,
}

enum Rows {
    Loaded(LoadedSet),
    Unread(Box<SetSource>),
}

/// Every set of an experiment and a mix: the held-out splits, the named sets, and last the training rows.
pub fn list_sets(setup: &Setup, mix: &Mix) -> Vec<NamedSet> {
    let (experiment, corpus) = (&setup.experiment, setup.plan.as_ref().map(|plan| &plan.corpus));
    // A new dataset has a new address in memory. A freed address may be reused, so the files and settings are hashed
    // too.
    let settings = data::token_settings(experiment);
    let loaded = |set: LoadedSet, is_in_mixer| {
        let version = Key::default().named(&format!("{} {settings} {:p}", set.name, set.data));
        NamedSet { name: set.name.clone(), version, is_in_mixer, rows: Ok(Rows::Loaded(set)) }
    };
    let unread = |name: &str, source: Result<SetSource>, is_in_mixer| NamedSet {
        name: name.into(),
        version: source.as_ref().map_or(Key::default(), SetSource::version).named(name),
        is_in_mixer,
        rows: source.map(|source| Rows::Unread(source.into())),
    };
    let split = |split| corpus.and_then(|corpus| corpus.split(split));
    // The Mixer shows each source's validation rows, and so not all of them once more.
    let is_whole = corpus.is_none_or(|corpus| corpus.source_sets.is_empty());
    let mut sets: Vec<_> = split(Split::Val).map(|val| loaded(val, is_whole)).into_iter().collect();
    let has_val = !sets.is_empty();
    if data::has_test_split(experiment) {
        let name = Split::Test.name();
        sets.push(unread(name, Ok(SetSource::of_splits(name, experiment, &[Split::Test])), false));
    }
    sets.extend(corpus.iter().flat_map(|corpus| corpus.sets()).map(|set| loaded(set.clone(), true)));
    sets.extend(added_sets(experiment, mix).map(|(name, source)| unread(name, source, true)));
    sets.extend(
        sets_of_other_experiments(experiment, mix).into_iter().map(|set| unread(&set.name.clone(), Ok(set), true)),
    );
    sets.extend(split(Split::Train).map(|train| loaded(train, !has_val)));
    sets
}

/// The set of this name, or with `None` the first.
pub fn find_set<'a>(sets: &'a [NamedSet], name: Option<&str>) -> Result<&'a NamedSet> {
    sets.iter().find(|set| name.is_none_or(|name| set.name == name)).ok_or_else(|| match name {
        Some(name) => input_error!("there is no set {} any more", quote(name)),
        None => input_error!("there are no rows to score: open the workbench on a config, or add a set in the Mixer"),
    })
}

/// The sets that have been read, or why they could not be, by their versions.
#[derive(Default)]
pub struct SetCache(HashMap<Key, Result<LoadedSet>>);

impl SetCache {
    /// Forgets the sets that are no longer among these.
    pub fn keep_only(&mut self, sets: &[NamedSet]) {
        self.0.retain(|version, _| sets.iter().any(|set| set.version == *version));
    }

    pub fn load(&mut self, set: &NamedSet, setup: &Setup, shared: &SharedState) -> Result<LoadedSet> {
        let source = match set.rows.as_ref().map_err(Clone::clone)? {
            Rows::Loaded(loaded) => return Ok(loaded.clone()),
            Rows::Unread(source) => source,
        };
        let read = || {
            let loaded = source.load(&setup.model.tokenizer, data::now(), &shared.reporter(Event::Loading));
            shared.publish(Event::Loading(None));
            loaded
        };
        self.0.entry(set.version).or_insert_with(read).clone()
    }
}
