//! Layers the config: the defaults, then the files over them, then each `--set` over those.
//!
//! It also traces an error back through those layers, to the `--set` or the line that gave the value at fault.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{
    config_files::ConfigFiles,
    deserialize::{MAX_ERRORS_SHOWN, deserialize_leniently, limit_errors},
    other_tools::foreign_key_error,
    setting::Setting,
    source::{Locator, Source},
};
use crate::{
    config::schema::{declare::File, keys::KEYS, retired::is_retired, rules::Rules, teaching::defaults_of_objective},
    error::{Error, ErrorLocation, Result, input_error},
    text::quote,
};

/// Writes one `--set` into the nested values of its file.
fn apply_setting(Setting { key, value }: &Setting, values: &mut Map<String, Value>) {
    // `--set splits={…}` replaces the whole mapping, while `--set splits.val=…` keeps its other entries.
    let is_top_level_key = KEYS.contains_key(key) && !key.contains('.');
    if is_top_level_key {
        values.insert(key.clone(), value.clone());
        return;
    }

    // `a.b=1` becomes `{a: {b: 1}}`, which is built from the inside out.
    let mut nested = value.clone();
    for name in key.rsplit('.') {
        let mut parent = Map::new();
        parent.insert(name.into(), nested);
        nested = Value::Object(parent);
    }
    if let Value::Object(nested) = nested {
        let every_mapping = |_: &str| true;
        merge(values, nested, &every_mapping);
    }
}

/// Merges `over` into `base`. Two mappings are merged key by key if `is_merged` accepts their name, and any other
/// value replaces the old one, except that `null` leaves a mapping as it is.
fn merge(base: &mut Map<String, Value>, over: Map<String, Value>, is_merged: &dyn Fn(&str) -> bool) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Object(inner)), Value::Object(value)) if is_merged(&key) => merge(inner, value, is_merged),
            (Some(Value::Object(_)), Value::Null) => {}
            (_, value) => {
                base.insert(key, value);
            }
        }
    }
}

/// The file that `key` belongs in, if that is not `file`.
fn other_home(key: &str, file: File) -> Option<File> {
    File::of(key).filter(|home| *home != file)
}

/// Replaces the error for an unknown key by advice, if another tool has that key.
fn explain_foreign_key(error: Error) -> Error {
    if let Some(key) = error.key()
        && let Some(foreign) = foreign_key_error(key)
    {
        return foreign.at_key(key);
    }
    error
}

/// The files and the `--set` flags that lie over the defaults.
pub struct Layers<'a> {
    files: ConfigFiles<Locator<'a>>,
    overrides: &'a [Setting],
}

/// Where an error in a file comes in the report.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ReportPosition {
    /// The file's place among those of the experiment.
    file: Option<usize>,
    line: usize,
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
        if let Some(meant) = error.nearest_candidate() {
            let key = error.key().unwrap_or_default();
            let meant_key = match key.rsplit_once('.') {
                Some((parent, _)) => format!("{parent}.{meant}"),
                None => meant.to_owned(),
            };
            self.unread_keys.push(meant_key);
        }

        if let Some(key) = error.key() {
            self.unread_keys.push(key.into());
        }
    }

    /// Returns the value of `result`, or else records its error.
    pub fn value_or_record<T>(&mut self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.errors.push(error);
                None
            }
        }
    }

    /// A checker for the rules, which skips those about keys that could not be read.
    pub fn rules(&self) -> Rules {
        Rules::skipping(self.unread_keys.clone())
    }
}

impl<'a> Layers<'a> {
    pub fn new(sources: &'a ConfigFiles<Source>, overrides: &'a [Setting]) -> Self {
        Self { files: sources.map(Locator::new), overrides }
    }

    /// Adds an error for each `--set` whose key is in no file.
    pub fn check_override_keys(&self, mistakes: &mut Mistakes) {
        let keys = self.overrides.iter().map(|setting| &setting.key);
        let unknown_keys = keys.filter(|key| File::of(key).is_none() && !is_retired(key));

        // One error more than are shown is enough to say that there are more.
        for key in unknown_keys.take(MAX_ERRORS_SHOWN + 1) {
            let error = match foreign_key_error(key) {
                Some(error) => error,
                None => input_error!("unknown key {}", quote(key)).with_candidates(key, KEYS.keys()),
            };
            mistakes.mark_unread(&error);
            mistakes.errors.push(error.within("--set"));
        }
    }

    /// Reads one file's keys through all the layers, and adds what is wrong with them to `mistakes`.
    ///
    /// A wrong value is replaced by its default, so that the rules can still be checked on the rest. Returns `None` if
    /// the file cannot be read at all.
    pub fn read<T: DeserializeOwned>(&self, file: File, mistakes: &mut Mistakes) -> Option<T> {
        let mut defaults = mistakes.value_or_record(file.defaults())?;
        let mut given = mistakes.value_or_record(self.given_in(file))?;

        self.check_misplaced_keys(file, &given, mistakes);
        given.retain(|key, _| other_home(key, file).is_none() && !is_retired(key));

        // The objective is known only once the layers are merged, and may bring defaults of its own.
        defaults.extend(defaults_of_objective(&self.over_defaults(file, defaults.clone(), given.clone())));
        let values = self.over_defaults(file, defaults.clone(), given);

        let mut errors = Vec::new();
        let config = deserialize_leniently(values.into(), &defaults.into(), &mut errors);
        for error in errors {
            let error = explain_foreign_key(error);
            mistakes.mark_unread(&error);
            mistakes.errors.push(self.locate_one(error, Some(file)));
        }
        config
    }

    /// Puts the values that are `given` in a file over its defaults, and each `--set` over those.
    fn over_defaults(
        &self,
        file: File,
        mut values: Map<String, Value>,
        given: Map<String, Value>,
    ) -> Map<String, Value> {
        // A group of keys, such as `lora`, is merged. A mapping that is one key's value, such as `splits`, is replaced.
        let is_group_of_keys = |name: &str| !KEYS.contains_key(name);
        merge(&mut values, given, &is_group_of_keys);
        for setting in self.overrides {
            if File::of(&setting.key) == Some(file) {
                apply_setting(setting, &mut values);
            }
        }
        values
    }

    /// Adds an error for each key that is `given` in `file`, but belongs in another.
    fn check_misplaced_keys(&self, file: File, given: &Map<String, Value>, mistakes: &mut Mistakes) {
        let mut count = 0;
        for key in given.keys() {
            let Some(home) = other_home(key, file) else {
                continue;
            };
            let error = input_error!("`{key}` belongs in {}", home.name()).at_key(key);
            mistakes.mark_unread(&error);
            mistakes.errors.push(self.locate_in(Some(file), error));

            count += 1;
            if count > MAX_ERRORS_SHOWN {
                break;
            }
        }
    }

    /// The values that are written in a file. A file that is absent has none.
    fn given_in(&self, file: File) -> Result<Map<String, Value>> {
        match self.files.get(file) {
            Some(locator) => locator.source.parse(),
            None => Ok(Map::new()),
        }
    }

    /// Fails with all of `mistakes`, if there are any: those of `--set` first, and then those of each file by line.
    pub fn report(&self, mistakes: Mistakes) -> Result<()> {
        let mut errors: Vec<_> = mistakes.errors.into_iter().flat_map(Error::into_each).collect();
        // An error of `--set` has no position, and `None` sorts first.
        errors.sort_by_key(|error| self.position_of(error));
        Error::all(errors).map_err(limit_errors)
    }

    /// An error that is in no file has no position, and one that has no line comes last in its file.
    fn position_of(&self, error: &Error) -> Option<ReportPosition> {
        let ErrorLocation { path, line } = error.location()?;
        let mut present = self.files.in_order().into_iter().flatten();
        let file = present.position(|locator| locator.source.path == path);
        Some(ReportPosition { file, line: line.unwrap_or(usize::MAX) })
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
        match file.and_then(|file| self.files.get(file)) {
            Some(locator) => locator.locate(error),
            None => error.located(),
        }
    }
}
