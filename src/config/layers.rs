//! How a value is arrived at: the defaults, then the files, then each `--set`.

use std::str::FromStr;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{
    declare::File,
    keys::{KEYS, takes_free_text},
    source::{Source, typed},
    yaml,
};
use crate::{
    error::{Error, Result, bail, input_error},
    text::quote,
};

/// One `--set KEY=VALUE`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub key: String,
    pub value: Value,
}

impl FromStr for Setting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((key, value)) = text.split_once('=') else { bail!("{} is not KEY=VALUE", quote(text)) };
        let key = key.trim();
        let parsed = yaml::parse(value);
        if takes_free_text(key) && !["null", ""].contains(&value) && !value.starts_with(['"', '\'']) {
            return Ok(Self::new(key, value));
        }
        let parsed = parsed.map_err(|syntax| input_error!("{} is not YAML: {}", quote(value), syntax.message))?;
        Ok(Self { key: key.into(), value: yaml::plain(parsed, key)? })
    }
}

impl std::fmt::Display for Setting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={}", self.key, super::show(&self.value))
    }
}

impl Setting {
    pub fn new(key: &str, value: impl Into<Value>) -> Self {
        Self { key: key.into(), value: value.into() }
    }

    /// Whether it sets this key, a key inside it, or the key around it.
    pub fn covers(&self, key: &str) -> bool {
        let own = format!("{}.", self.key);
        let key = format!("{key}.");
        own.starts_with(&key) || key.starts_with(&own)
    }

    fn apply(&self, values: &mut Map<String, Value>) {
        let nested = self
            .key
            .rsplit('.')
            .fold(self.value.clone(), |value, name| Value::Object(Map::from_iter([(name.into(), value)])));
        let Value::Object(nested) = nested else { return };
        // A whole mapping replaces what is there, and a key inside one joins it.
        if KEYS.contains_key(&self.key) && !self.key.contains('.') {
            return values.extend(nested);
        }
        merge(values, nested, &|_| true);
    }
}

/// Lays `over` on `base`, going inside the mappings that `enter` picks. An empty key over a mapping keeps it.
fn merge(base: &mut Map<String, Value>, over: Map<String, Value>, enter: &dyn Fn(&str) -> bool) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Object(inner)), Value::Object(value)) if enter(&key) => merge(inner, value, enter),
            (Some(Value::Object(_)), Value::Null) => {}
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

/// What lies over the defaults.
pub(super) struct Layers<'a> {
    pub sources: &'a [Option<Source>; 4],
    pub overrides: &'a [Setting],
}

impl Layers<'_> {
    pub fn typed<T: DeserializeOwned>(&self, file: File) -> Result<T> {
        let mut values = file.defaults()?;
        if let Some(source) = &self.sources[file as usize] {
            let given: Map<_, _> = source.parse()?;
            if let Some((key, home)) =
                given.keys().find_map(|key| Some((key, File::of(key).filter(|home| *home != file)?)))
            {
                return Err(source.locate(input_error!("`{key}` belongs in {}", home.name()).at_key(key)));
            }
            merge(&mut values, given, &|key| !KEYS.contains_key(key));
        }
        for setting in self.overrides.iter().filter(|setting| File::of(&setting.key) == Some(file)) {
            setting.apply(&mut values);
        }
        typed(values.into()).map_err(|error| self.locate(error, Some(file)))
    }

    pub fn locate(&self, error: Error, file: Option<File>) -> Error {
        let Some(key) = error.key() else { return error };
        if let Some(setting) = self.overrides.iter().rfind(|setting| setting.covers(key)) {
            return if setting.key == "base_model" {
                error
            } else {
                error.within(format_args!("--set {}", setting.key))
            }
            .located();
        }
        match file.or(File::of(key)).and_then(|file| self.sources[file as usize].as_ref()) {
            Some(source) => source.locate(error),
            None => error.located(),
        }
    }
}
