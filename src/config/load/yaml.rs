//! Parses YAML text into a tree of JSON values.
//!
//! A small file can cost much time or memory, through nested brackets or aliases, so both are limited before the tree
//! is built.

use std::{cell::Cell, fmt};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_yaml::Value as Yaml;

use crate::error::{Result, input_error};

/// The largest size of a file with its aliases expanded. Each value counts as 16 bytes plus its text.
const MAX_EXPANDED_BYTES: usize = 16 << 20;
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
        let message = message.split(" at line ").next().unwrap_or_default();
        let message = message.replace("repetition limit exceeded", "its aliases expand too far");
        Self { message, offset: error.location().map(|location| location.index()) }
    }
}

/// Parses one document, and applies its merge keys.
pub fn parse(text: &str) -> Result<Yaml, SyntaxError> {
    let mut open = 0usize;
    let too_deep = text.bytes().position(|byte| {
        open = (open + usize::from(b"[{".contains(&byte))).saturating_sub(usize::from(b"]}".contains(&byte)));
        open > MAX_OPEN_BRACKETS
    });
    if too_deep.is_some() {
        return Err(SyntaxError {
            message: format!("more than {MAX_OPEN_BRACKETS} brackets are open"),
            offset: too_deep,
        });
    }
    Budget(&Cell::new(MAX_EXPANDED_BYTES)).deserialize(serde_yaml::Deserializer::from_str(text))?;
    let mut value: Yaml = serde_yaml::from_str(text)?;
    value.apply_merge()?;
    Ok(value)
}

/// Converts a YAML tree to JSON, refusing tags and non-finite numbers. `key` is the dotted key of the tree itself, from
/// which an error builds the key that it blames.
pub fn to_json(yaml: Yaml, key: &str) -> Result<Value> {
    let child_key = |name: &dyn fmt::Display| if key.is_empty() { name.to_string() } else { format!("{key}.{name}") };
    Ok(match yaml {
        Yaml::Number(number) if !number.is_finite() => {
            return Err(input_error!("`{key}` must be a finite number").at_key(key));
        }
        Yaml::Tagged(tagged) => return Err(input_error!("the tag `{}` means nothing here", tagged.tag).at_key(key)),
        Yaml::Sequence(items) => items
            .into_iter()
            .enumerate()
            .map(|(index, item)| to_json(item, &child_key(&index)))
            .collect::<Result<_>>()?,
        Yaml::Mapping(entries) => {
            let entry = |(name, value)| {
                let name = match to_json(name, key)? {
                    Value::String(name) => name,
                    other => other.to_string(),
                };
                to_json(value, &child_key(&name)).map(|value| (name, value))
            };
            Value::Object(entries.into_iter().map(entry).collect::<Result<_>>()?)
        }
        scalar => serde_json::to_value(scalar).map_err(|error| input_error!("{error}").at_key(key))?,
    })
}

/// Walks a document without keeping it. It fails when aliases expand too far, and on a repeated key, where the
/// parser's own check would blame the start of the mapping.
#[derive(Clone, Copy)]
struct Budget<'a>(&'a Cell<usize>);

/// Reads one key of a mapping, and fails if it is in the set of that mapping's earlier keys.
struct KeySeed<'a, 'b>(Budget<'a>, &'b mut std::collections::HashSet<String>);

impl Budget<'_> {
    /// Takes the cost of one value, with `text` bytes of text, from the bytes that are left.
    fn spend<E: de::Error>(self, text: usize) -> Result<(), E> {
        let left =
            self.0.get().checked_sub(16 + text).ok_or_else(|| E::custom("its aliases expand to more than 16 MiB"))?;
        self.0.set(left);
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
        let mut seen = Default::default();
        while entries.next_key_seed(KeySeed(self, &mut seen))?.is_some() {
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
        if !self.1.insert(name.into()) {
            return Err(E::custom(format_args!("the key {} is given twice", crate::text::quote(name))));
        }
        self.0.spend(name.len())
    }
}
