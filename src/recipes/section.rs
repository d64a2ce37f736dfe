//! A mapping of a recipe, from which keys are taken as they are understood.

use serde_json::{Map, Value};

use crate::{
    config::show,
    error::{Error, Result, input_error},
};

pub struct Section {
    /// Its dotted key with a final dot, or nothing for the whole recipe.
    prefix: String,
    /// The keys that have not been taken. A null is usually the same as no key.
    keys: Map<String, Value>,
    /// The names of the keys that were null, for the few where that has a meaning.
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
        let mut nulls = Vec::new();
        for (name, value) in &keys {
            if value.is_null() {
                nulls.push(name.clone());
            }
        }

        keys.retain(|_, value| !value.is_null());
        Self { prefix, keys, nulls }
    }

    pub fn empty() -> Self {
        Self::new(String::new(), Map::new())
    }

    /// Whether the key is there with a value, and has not been taken.
    pub fn has(&self, name: &str) -> bool {
        self.keys.contains_key(name)
    }

    /// Whether the key is there, with no value.
    pub fn is_null(&self, name: &str) -> bool {
        self.nulls.iter().any(|null| null == name)
    }

    /// Removes a key from the section, and gives it. It has no value if it was not there.
    pub fn take(&mut self, name: &str) -> Given {
        Given { key: format!("{}{name}", self.prefix), value: self.keys.shift_remove(name) }
    }

    /// Gives a key as [`Self::take`] does, but leaves it in the section.
    pub fn get(&self, name: &str) -> Given {
        Given { key: format!("{}{name}", self.prefix), value: self.keys.get(name).cloned() }
    }

    /// Takes the first of several names for one setting that is there.
    pub fn take_any(&mut self, names: &[&str]) -> Given {
        for name in names {
            if self.has(name) {
                return self.take(name);
            }
        }

        // None is there, so the absent key is reported under its first name.
        let usual_name = names.first().copied().unwrap_or_default();
        self.take(usual_name)
    }

    /// A key's value, or null if it is not there. The key stays in the section.
    pub fn peek(&self, name: &str) -> &Value {
        self.keys.get(name).unwrap_or(&Value::Null)
    }

    /// The keys that have not been taken, each with its own name.
    pub fn rest(self) -> Vec<(String, Given)> {
        let mut rest = Vec::new();
        for (name, value) in self.keys {
            let given = Given { key: format!("{}{name}", self.prefix), value: Some(value) };
            rest.push((name, given));
        }
        rest
    }
}

impl Given {
    /// Something for the report that no key of the recipe gives.
    pub fn absent(key: &str) -> Self {
        Self { key: key.into(), value: None }
    }

    /// Whether the recipe has this key.
    pub fn is_present(&self) -> bool {
        self.value.is_some()
    }

    pub fn text(&self) -> Option<&str> {
        self.value.as_ref()?.as_str()
    }

    /// Its value as text, whatever its type. YAML takes a name that has only digits for a number.
    pub fn name(&self) -> Option<String> {
        self.value.as_ref().map(show)
    }

    /// Its value as a flag. The tools also take one in quotes, and 0 or 1.
    pub fn flag(&self) -> Option<bool> {
        match self.name()?.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        }
    }

    pub fn is_true(&self) -> bool {
        self.flag() == Some(true)
    }

    pub fn is_false(&self) -> bool {
        self.flag() == Some(false)
    }

    /// Its value, which must be a number if there is one. The tools also take a number in quotes.
    pub fn number(&self) -> Result<Option<f64>> {
        let number = match &self.value {
            None => return Ok(None),
            Some(Value::String(text)) => text.replace('_', "").parse().ok().filter(|number: &f64| number.is_finite()),
            Some(other) => other.as_f64(),
        };
        if number.is_none() {
            return Err(self.must_be("a number"));
        }
        Ok(number)
    }

    /// Its value, which must be a text.
    pub fn required_text(&self) -> Result<&str> {
        self.text().ok_or_else(|| self.must_be("given, as a text"))
    }

    /// Its items, from a list or from a text with commas.
    pub fn items(&self) -> Vec<String> {
        match &self.value {
            Some(Value::Array(items)) => items.iter().map(show).collect(),
            Some(one) => {
                let text = show(one);
                let items = text.split(',').map(str::trim);
                items.filter(|item| !item.is_empty()).map(String::from).collect()
            }
            None => Vec::new(),
        }
    }

    /// Its value, which must be a mapping if there is one.
    pub fn section(&self) -> Result<Section> {
        let keys = match &self.value {
            None => Map::new(),
            Some(Value::Object(keys)) => keys.clone(),
            Some(_) => return Err(self.must_be("a mapping")),
        };
        Ok(Section::new(format!("{}.", self.key), keys))
    }

    /// Its value, which must be a list of mappings if there is one.
    pub fn sections(&self) -> Result<Vec<Section>> {
        let items = match &self.value {
            None => return Ok(Vec::new()),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.must_be("a list")),
        };

        let mut sections = Vec::new();
        for (index, item) in items.iter().enumerate() {
            let item = Self { key: format!("{}.{index}", self.key), value: Some(item.clone()) };
            sections.push(item.section()?);
        }
        Ok(sections)
    }

    fn must_be(&self, what: &str) -> Error {
        input_error!("`{}` must be {what}", self.key).at_key(&self.key)
    }
}
