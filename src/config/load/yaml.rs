//! Parses YAML text into a tree of JSON values.
//!
//! A small file can cost much time or memory, through nested brackets or aliases, so both are limited before the tree
//! is built.

use std::{cell::Cell, collections::HashSet, fmt};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use serde_yaml::Value as Yaml;

use crate::{
    error::{Result, input_error},
    text::quote,
};

/// The largest size of a file with its aliases expanded.
pub(super) const MAX_EXPANDED_BYTES: usize = 16 << 20;
/// What each value counts towards that size, besides its text.
const BYTES_PER_VALUE: usize = 16;
/// The parser's time grows with the square of the brackets that are open at once.
const MAX_OPEN_BRACKETS: usize = 1000;

/// Why some text is not acceptable YAML, and the byte offset of the mistake if that is known.
pub struct SyntaxError {
    pub message: String,
    pub offset: Option<usize>,
}

impl From<serde_yaml::Error> for SyntaxError {
    fn from(error: serde_yaml::Error) -> Self {
        let message = error.to_string();
        // The position is cut off the message, since the error is shown at its line.
        let message = message.split(" at line ").next().unwrap_or_default();
        let message = message.replace("repetition limit exceeded", "its aliases expand too far");
        Self { message, offset: error.location().map(|location| location.index()) }
    }
}

/// Parses one document, and applies its merge keys.
pub fn parse(text: &str) -> Result<Yaml, SyntaxError> {
    check_open_brackets(text)?;

    // A first pass keeps nothing, and only checks the expanded size and that no key is repeated.
    let bytes_left = Cell::new(MAX_EXPANDED_BYTES);
    let budget = Budget { bytes_left: &bytes_left };
    budget.deserialize(serde_yaml::Deserializer::from_str(text))?;

    let mut value: Yaml = serde_yaml::from_str(text)?;
    value.apply_merge()?;
    Ok(value)
}

/// Fails at the first bracket that opens more than [`MAX_OPEN_BRACKETS`] at once.
pub(super) fn check_open_brackets(text: &str) -> Result<(), SyntaxError> {
    let mut open = 0usize;
    for (offset, byte) in text.bytes().enumerate() {
        match byte {
            b'[' | b'{' => open += 1,
            b']' | b'}' => open = open.saturating_sub(1),
            _ => {}
        }
        if open > MAX_OPEN_BRACKETS {
            let message = format!("more than {MAX_OPEN_BRACKETS} brackets are open");
            return Err(SyntaxError { message, offset: Some(offset) });
        }
    }
    Ok(())
}

/// Converts a YAML tree to JSON, refusing tags and non-finite numbers. `key` is the dotted key of the tree itself, from
/// which an error builds the key that it blames.
pub fn to_json(yaml: Yaml, key: &str) -> Result<Value> {
    match yaml {
        Yaml::Number(number) if !number.is_finite() => Err(input_error!("`{key}` must be a finite number").at_key(key)),
        Yaml::Tagged(tagged) => Err(input_error!("the tag `{}` means nothing here", tagged.tag).at_key(key)),
        Yaml::Sequence(items) => sequence_to_json(items, key),
        Yaml::Mapping(entries) => mapping_to_json(entries, key),
        scalar => serde_json::to_value(scalar).map_err(|error| input_error!("{error}").at_key(key)),
    }
}

fn sequence_to_json(items: Vec<Yaml>, key: &str) -> Result<Value> {
    let mut array = Vec::with_capacity(items.len());
    for (index, item) in items.into_iter().enumerate() {
        array.push(to_json(item, &child_key(key, index))?);
    }
    Ok(Value::Array(array))
}

fn mapping_to_json(entries: serde_yaml::Mapping, key: &str) -> Result<Value> {
    let mut object = Map::new();
    for (name, value) in entries {
        let name = match to_json(name, key)? {
            Value::String(name) => name,
            other => other.to_string(),
        };
        let value = to_json(value, &child_key(key, &name))?;
        object.insert(name, value);
    }
    Ok(Value::Object(object))
}

/// The dotted key of the entry or item `name` in the value at the key `parent`.
fn child_key(parent: &str, name: impl fmt::Display) -> String {
    if parent.is_empty() { name.to_string() } else { format!("{parent}.{name}") }
}

/// Walks a document without keeping it. It fails when aliases expand too far, and on a repeated key, where the
/// parser's own check would blame the start of the mapping.
#[derive(Clone, Copy)]
pub(super) struct Budget<'a> {
    pub bytes_left: &'a Cell<usize>,
}

/// Reads one key of a mapping, and fails if it is in the set of that mapping's earlier keys.
struct KeySeed<'a, 'b> {
    budget: Budget<'a>,
    earlier_keys: &'b mut HashSet<String>,
}

impl Budget<'_> {
    /// Takes the cost of one value, with `text_bytes` of text, from the bytes that are left.
    pub fn spend<E: de::Error>(self, text_bytes: usize) -> Result<(), E> {
        let Some(left) = self.bytes_left.get().checked_sub(BYTES_PER_VALUE + text_bytes) else {
            return Err(E::custom("its aliases expand to more than 16 MiB"));
        };
        self.bytes_left.set(left);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Implements the `Visitor` methods for scalars that have no text.
macro_rules! scalars {
    ($($visit:ident($($kind:ty)?)),*) => {$(
        fn $visit<E: de::Error>(self $(, _: $kind)?) -> Result<(), E> {
            self.spend(0)
        }
    )*};
}

impl<'de> Visitor<'de> for Budget<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("plain YAML, with no `!` tags")
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        self.spend(0)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut keys = HashSet::new();
        while entries.next_key_seed(KeySeed { budget: self, earlier_keys: &mut keys })?.is_some() {
            entries.next_value_seed(self)?;
        }
        self.spend(0)
    }
}

impl<'de> DeserializeSeed<'de> for KeySeed<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for KeySeed<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name as the key")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<(), E> {
        let is_new = self.earlier_keys.insert(name.into());
        if !is_new {
            return Err(E::custom(format_args!("the key {} is given twice", quote(name))));
        }
        self.budget.spend(name.len())
    }
}
