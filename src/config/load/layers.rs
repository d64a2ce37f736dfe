//! Layers the config: the defaults, then the files over them, then each `--set` over those.
//!
//! It also traces an error back through those layers, to the `--set` or the line that gave the value at fault.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{
    deserialize::{MAX_ERRORS_SHOWN, deserialize_leniently, limit_errors},
    other_tools::foreign_key_error,
    setting::Setting,
    source::{Locator, Source},
};
use crate::{
    config::schema::{declare::File, keys::KEYS, retired::is_retired, rules::Rules},
    error::{Error, Result, input_error},
    text::quote,
};

/// Writes one `--set` into the nested values of its file.
fn apply(Setting { key, value }: &Setting, values: &mut Map<String, Value>) {
    let nested =
        key.rsplit('.').fold(value.clone(), |value, name| Value::Object(Map::from_iter([(name.into(), value)])));
    let Value::Object(nested) = nested else { return };
    // `--set splits={…}` replaces the whole mapping, while `--set splits.val=…` keeps its other entries.
    if KEYS.contains_key(key) && !key.contains('.') {
        return values.extend(nested);
    }
    merge(values, nested, &|_| true);
}

/// Merges `over` into `base`. Two mappings are merged key by key if `enter` accepts their name, and any other value
/// replaces the old one, except that `null` leaves a mapping as it is.
fn merge(base: &mut Map<String, Value>, over: Map<String, Value>, enter: &dyn Fn(&str) -> bool) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Object(inner)), Value::Object(value)) if enter(&key) => merge(inner, value, enter),
            (Some(Value::Object(_)), Value::Null) => {}
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

/// The files and the `--set` flags that lie over the defaults.
pub struct Layers<'a> {
    /// Indexed by [`File`], with graph.yaml last.
    files: [Option<Locator<'a>>; 4],
    overrides: &'a [Setting],
}

/// The mistakes found so far in one load of the config.
#[derive(Default)]
pub struct Mistakes {
    /// Each has been given its file and line, or its `--set`.
    pub errors: Vec<Error>,
    /// The dotted keys whose values could not be read, so that their defaults stand in for them.
    unread_keys: Vec<String>,
}

impl Mistakes {
    /// Records the key that `error` blames as unread. For a misspelt key, the one that was probably meant is too.
    fn mark_unread(&mut self, error: &Error) {
        let key = error.key().unwrap_or_default();
        let parent = &key[..key.rfind('.').map_or(0, |dot| dot + 1)];
        self.unread_keys.extend(error.nearest_candidate().map(|meant| format!("{parent}{meant}")));
        self.unread_keys.extend(error.key().map(String::from));
    }

    /// A checker for the rules, which skips those about keys that could not be read.
    pub fn rules(&self) -> Rules {
        Rules::skipping(self.unread_keys.clone())
    }
}

impl<'a> Layers<'a> {
    pub fn new(sources: &'a [Option<Source>; 4], overrides: &'a [Setting]) -> Self {
        Self { files: sources.each_ref().map(|source| source.as_ref().map(Locator::new)), overrides }
    }

    /// Adds an error for each `--set` whose key is in no file.
    pub fn check_override_keys(&self, mistakes: &mut Mistakes) {
        let unknown =
            self.overrides.iter().filter(|setting| File::of(&setting.key).is_none() && !is_retired(&setting.key));
        for Setting { key, .. } in unknown.take(MAX_ERRORS_SHOWN + 1) {
            let misspelt = || input_error!("unknown key {}", quote(key)).with_candidates(key, KEYS.keys());
            let error = foreign_key_error(key).unwrap_or_else(misspelt).within("--set");
            mistakes.mark_unread(&error);
            mistakes.errors.push(error);
        }
    }

    /// Reads one file's keys through all the layers, and adds what is wrong with them to `mistakes`.
    ///
    /// A wrong value is replaced by its default, so that the rules can still be checked on the rest. Returns `None` if
    /// the file cannot be read at all.
    pub fn read<T: DeserializeOwned>(&self, file: File, mistakes: &mut Mistakes) -> Option<T> {
        let (defaults, mut given) = match file.defaults().and_then(|defaults| Ok((defaults, self.given_in(file)?))) {
            Ok(both) => both,
            Err(error) => {
                mistakes.errors.push(error);
                return None;
            }
        };
        let other_home = |key: &str| File::of(key).filter(|home| *home != file);
        for (key, home) in given.keys().filter_map(|key| Some((key, other_home(key)?))).take(MAX_ERRORS_SHOWN + 1) {
            let error = input_error!("`{key}` belongs in {}", home.name()).at_key(key);
            mistakes.mark_unread(&error);
            mistakes.errors.push(self.locate_in(Some(file), error));
        }
        given.retain(|key, _| other_home(key).is_none() && !is_retired(key));

        let mut values = defaults.clone();
        merge(&mut values, given, &|key| !KEYS.contains_key(key));
        for setting in self.overrides.iter().filter(|setting| File::of(&setting.key) == Some(file)) {
            apply(setting, &mut values);
        }
        let mut errors = Vec::new();
        let config = deserialize_leniently(values.into(), &defaults.into(), &mut errors);
        for error in errors {
            let foreign = error.key().and_then(|key| Some(foreign_key_error(key)?.at_key(key)));
            let error = foreign.unwrap_or(error);
            mistakes.mark_unread(&error);
            mistakes.errors.push(self.locate_one(error, Some(file)));
        }
        config
    }

    /// The values that are written in a file. A file that is absent has none.
    fn given_in(&self, file: File) -> Result<Map<String, Value>> {
        self.files[file as usize].as_ref().map_or_else(|| Ok(Map::new()), |locator| locator.source.parse())
    }

    /// Fails with all of `mistakes`, if there are any: those of `--set` first, and then those of each file by line.
    pub fn report(&self, mistakes: Mistakes) -> Result<()> {
        let mut errors: Vec<_> = mistakes.errors.into_iter().flat_map(Error::into_each).collect();
        errors.sort_by_key(|error| {
            let (path, line) = error.location()?;
            let file = self.files.iter().flatten().position(|locator| locator.source.path == path);
            Some((file, line.unwrap_or(usize::MAX)))
        });
        Error::all(errors).map_err(limit_errors)
    }

    /// Shows an error at the `--set` or the line that gave the key which it blames. `file` is the file to look in, if
    /// the key's name does not tell, as that of an unknown key does not.
    pub fn locate_one(&self, error: Error, file: Option<File>) -> Error {
        let Some(key) = error.key() else { return error };
        match self.overrides.iter().rfind(|setting| setting.covers(key)) {
            // The user may have typed `--model` for this one, so naming `--set` could mislead.
            Some(setting) if setting.key == "base_model" => error.located(),
            Some(setting) => error.within(format_args!("--set {}", setting.key)).located(),
            None => self.locate_in(file.or(File::of(key)), error),
        }
    }

    /// Shows an error at its key's line in `file`, if the experiment has that file.
    fn locate_in(&self, file: Option<File>, error: Error) -> Error {
        match file.and_then(|file| self.files[file as usize].as_ref()) {
            Some(locator) => locator.locate(error),
            None => error.located(),
        }
    }
}
