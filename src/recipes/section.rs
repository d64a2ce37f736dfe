//! A mapping of a recipe, from which keys are taken as they are understood.

use serde_json::{Map, Value};

use crate::error::{Result, input_error};

pub struct Section {
    /// Its dotted key with a final dot, or nothing for the whole recipe.
    prefix: String,
    /// The keys that have not been taken. A null is usually the same as no key.
    keys: Map<String, Value>,
    nulls: Vec<String>,
}

/// One key of a recipe.
#[derive(Clone)]
pub struct Given {
    pub key: String,
    /// `None` if the recipe does not have it.
    pub value: Option<Value>,
}

impl Section {
    pub fn new(prefix: String, mut keys: Map<String, Value>) -> Self {
        let nulls = keys.iter().filter(|(_, value)| value.is_null()).map(|(name, _)| name.clone()).collect();
        keys.retain(|_, value| !value.is_null());
        Self { prefix, keys, nulls }
    }

    /// Whether the key is there, with no value.
    pub fn is_null(&self, name: &str) -> bool {
        self.nulls.iter().any(|null| null == name)
    }

    pub fn take(&mut self, name: &str) -> Given {
        Given { key: format!("{}{name}", self.prefix), value: self.keys.shift_remove(name) }
    }

    /// Gives a key as [`Self::take`] does, but leaves it in the section.
    pub fn get(&self, name: &str) -> Given {
        Given { key: format!("{}{name}", self.prefix), value: self.keys.get(name).cloned() }
    }

    /// Takes the first of several names for one setting that is there.
    pub fn take_any(&mut self, names: &[&str]) -> Given {
        self.take(names.iter().find(|name| self.keys.contains_key(**name)).or(names.first()).unwrap_or(&""))
    }

    pub fn peek(&self, name: &str) -> &Value {
        self.keys.get(name).unwrap_or(&Value::Null)
    }

    /// The keys that have not been taken, each with its own name.
    pub fn rest(self) -> impl Iterator<Item = (String, Given)> {
        let prefix = self.prefix;
        self.keys
            .into_iter()
            .map(move |(name, value)| (name.clone(), Given { key: format!("{prefix}{name}"), value: Some(value) }))
    }
}

impl Given {
    pub fn text(&self) -> Option<&str> {
        self.value.as_ref()?.as_str()
    }

    pub fn is_true(&self) -> bool {
        self.value == Some(true.into())
    }

    /// Its value, which must be a number if there is one. The tools also take a number in quotes.
    pub fn number(&self) -> Result<Option<f64>> {
        let read = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok());
        self.value.as_ref().map(|value| read(value).ok_or_else(|| self.must_be("a number"))).transpose()
    }

    /// Its value, which must be a text.
    pub fn required_text(&self) -> Result<&str> {
        self.text().ok_or_else(|| self.must_be("given, as a text"))
    }

    /// Its items, from a list or from a text with commas.
    pub fn items(&self) -> Vec<String> {
        match &self.value {
            Some(Value::Array(items)) => items.iter().map(crate::config::show).collect(),
            Some(one) => crate::config::show(one)
                .split(',')
                .map(str::trim)
                .filter(|item| !item.is_empty())
                .map(String::from)
                .collect(),
            None => Vec::new(),
        }
    }

    /// Its value, which must be a mapping if there is one.
    pub fn section(&self) -> Result<Section> {
        let keys = self.value.as_ref().map_or(Some(Map::new()), |value| value.as_object().cloned());
        Ok(Section::new(format!("{}.", self.key), keys.ok_or_else(|| self.must_be("a mapping"))?))
    }

    /// Its value, which must be a list of mappings if there is one.
    pub fn sections(&self) -> Result<Vec<Section>> {
        let items = self.value.as_ref().map_or(Some(&[][..]), |value| value.as_array().map(Vec::as_slice));
        let section = |(index, item): (usize, &Value)| {
            Self { key: format!("{}.{index}", self.key), value: Some(item.clone()) }.section()
        };
        items.ok_or_else(|| self.must_be("a list"))?.iter().enumerate().map(section).collect()
    }

    fn must_be(&self, what: &str) -> crate::Error {
        input_error!("`{}` must be {what}", self.key).at_key(&self.key)
    }
}
