//! Turns a tree of values into a Rust type, and reports everything in it that does not fit.
//!
//! serde stops at the first error. So the offending value is taken out, or reset to its default, and the tree is read
//! again. The number of passes is limited, which keeps the cost proportional to the size of the file.

use std::{collections::HashMap, hash::Hash};

use indexmap::IndexMap;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IntoDeserializer},
};
use serde_json::Value;
use serde_path_to_error::{Path, Segment};

use crate::{
    error::{Error, Result, input_error},
    text::{clip, quote},
};

/// The most errors that are shown for one load of the config.
pub const MAX_ERRORS_SHOWN: usize = 20;

/// Enough passes to find one error more than are shown. Removing a value may cost further passes that report nothing,
/// when the mapping around it then lacks a required key.
const MAX_PASSES: usize = 4 * MAX_ERRORS_SHOWN;

/// Reads `value` as a `T`. The error holds every mistake that was found, each blaming its dotted key.
pub fn deserialize<T: DeserializeOwned>(value: Value) -> Result<T> {
    let mut errors = Vec::new();
    let parsed = deserialize_leniently(value, &Value::Null, &mut errors);
    Error::all(errors).map_err(limit_errors)?;
    parsed.ok_or_else(|| Error::failure("a config value could not be read, and no cause was found"))
}

/// Reads `value` as a `T`, adding an error to `errors` for each part that does not fit, and using that part of
/// `defaults` in its place. Returns `None` if there are too many errors, or if what remains is not a `T`.
pub(super) fn deserialize_leniently<T: DeserializeOwned>(
    mut value: Value,
    defaults: &Value,
    errors: &mut Vec<Error>,
) -> Option<T> {
    let mut blamed_keys: Vec<String> = Vec::new();
    // How many items have been removed from each list, by the list's key.
    let mut removed_items: HashMap<String, usize> = HashMap::new();

    for _ in 0..MAX_PASSES {
        let error = match serde_path_to_error::deserialize(&value) {
            Ok(parsed) => return Some(parsed),
            Err(error) => error,
        };
        let Blame { key, to_discard } = assign_blame(error.path(), &mut removed_items);

        // An error in a mapping from which a value has been removed may be only the result of removing it.
        let contains_earlier_error = blamed_keys.iter().any(|earlier| is_within(earlier, &key));
        if !contains_earlier_error {
            errors.push(explain(&key, &error.inner().to_string()).at_key(&key));
            blamed_keys.push(key);
        }
        if blamed_keys.len() > MAX_ERRORS_SHOWN {
            return None;
        }

        let discarded = discard(&mut value, defaults, &to_discard);
        if discarded == Discarded::Nothing {
            return None;
        }
    }
    None
}

/// The value that one of serde's errors is about.
struct Blame {
    /// Its dotted key in the tree as the user wrote it.
    key: String,
    /// The path of what must be taken out of the tree as it is now.
    to_discard: Vec<String>,
}

/// Finds what to blame for an error at `path`. If that is in a list, the item is counted in `removed_items`.
fn assign_blame(path: &Path, removed_items: &mut HashMap<String, usize>) -> Blame {
    let segments: Vec<_> = path.iter().filter(|segment| !matches!(segment, Segment::Unknown)).collect();
    let mut names: Vec<_> = segments.iter().map(|segment| segment_name(segment)).collect();

    for (depth, segment) in segments.iter().enumerate() {
        let Segment::Seq { index } = segment else {
            continue;
        };

        // An item of a list is removed whole. The later items then move up, but must be blamed by their index in the file.
        let to_discard = names[..=depth].to_vec();
        let list_key = names[..depth].join(".");
        let removed = removed_items.entry(list_key).or_default();
        names[depth] = (index + *removed).to_string();
        *removed += 1;
        return Blame { key: names.join("."), to_discard };
    }
    Blame { key: names.join("."), to_discard: names }
}

fn segment_name(segment: &Segment) -> String {
    match segment {
        Segment::Seq { index } => index.to_string(),
        Segment::Map { key } | Segment::Enum { variant: key } => key.clone(),
        Segment::Unknown => String::new(),
    }
}

/// Whether the dotted key `inner` is `outer` or lies inside it. Every key lies inside the empty key.
pub fn is_within(inner: &str, outer: &str) -> bool {
    if outer.is_empty() {
        return true;
    }
    let Some(rest) = inner.strip_prefix(outer) else {
        return false;
    };
    rest.is_empty() || rest.starts_with('.')
}

/// What [`discard`] found to take out of a tree.
#[derive(PartialEq)]
enum Discarded {
    Value,
    Nothing,
}

/// Resets the value at `path` to its default, or removes it if it has none. If the path leads further than the tree
/// does, the last value on it is taken.
fn discard(value: &mut Value, defaults: &Value, path: &[String]) -> Discarded {
    let Some((name, deeper)) = path.split_first() else {
        return Discarded::Nothing;
    };

    match value {
        Value::Array(items) => match name.parse::<usize>() {
            Ok(index) if index < items.len() => {
                items.remove(index);
                Discarded::Value
            }
            _ => Discarded::Nothing,
        },
        Value::Object(entries) => {
            let Some(entry) = entries.get_mut(name) else {
                return Discarded::Nothing;
            };
            let inside = discard(entry, &defaults[name], deeper);
            if inside == Discarded::Value {
                return Discarded::Value;
            }

            // The path ends here, or leads nowhere inside this entry, so the entry itself is taken.
            if let Some(default) = defaults.get(name) {
                *entry = default.clone();
            } else {
                entries.shift_remove(name);
            }
            Discarded::Value
        }
        _ => Discarded::Nothing,
    }
}

/// Keeps the first [`MAX_ERRORS_SHOWN`] errors of those in `error`. If there were more, a last line says so.
pub fn limit_errors(error: Error) -> Error {
    error.truncated(MAX_ERRORS_SHOWN, format_args!("There are more errors; only {MAX_ERRORS_SHOWN} are shown."))
}

/// Deserializes a mapping whose keys are an enum, for `#[serde(deserialize_with)]`. Each key is read as a string first,
/// because it would otherwise be missing from the path of an error.
pub fn by_name<'de, D, K, V>(deserializer: D) -> Result<IndexMap<K, V>, D::Error>
where
    D: Deserializer<'de>,
    K: DeserializeOwned + Hash + Eq,
    V: Deserialize<'de>,
{
    let entries = IndexMap::<Named<K>, V>::deserialize(deserializer)?;
    Ok(entries.into_iter().map(|(Named(key), value)| (key, value)).collect())
}

/// A key that is read as a string, and only then as a `K`.
#[derive(Hash, PartialEq, Eq)]
struct Named<K>(K);

impl<'de, K: DeserializeOwned> Deserialize<'de> for Named<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        K::deserialize(name.into_deserializer()).map(Self)
    }
}

/// The error for serde's `message` about the value at `key`, with Rust's type names replaced by a user's words.
fn explain(key: &str, message: &str) -> Error {
    for (opening, what) in [("unknown field `", "key"), ("unknown variant `", "value")] {
        if let Some(rest) = message.strip_prefix(opening)
            && let Some((wrong, expected)) = rest.rsplit_once("`, expected ")
        {
            // Of the pieces between backticks, every second one is a name, as in "one of `a`, `b`".
            let names_in_backticks = expected.split('`').skip(1).step_by(2);
            return input_error!("unknown {what} {}", quote(wrong)).with_candidates(wrong, names_in_backticks);
        }
    }

    if let Some(name) = message.strip_prefix("missing field ") {
        return input_error!("{name} is required");
    }

    let subject = if key.is_empty() { "the file".into() } else { quote(key) };
    for opening in ["invalid type: ", "invalid value: "] {
        if let Some(rest) = message.strip_prefix(opening)
            && let Some((found, wanted)) = rest.rsplit_once(", expected ")
        {
            let wanted = describe_wanted(wanted, found);
            let found = describe_found(found);
            return input_error!("{subject} must be {wanted}, but is {found}");
        }
    }
    input_error!("{subject}: {}", clip(message, 300))
}

/// A user's words for the type that serde `wanted` in place of the value that it `found`.
fn describe_wanted<'a>(wanted: &'a str, found: &str) -> &'a str {
    match wanted {
        "f64" | "f32" => "a number",
        "usize" | "u64" | "u32" => "a whole number, 0 or more",
        "a nonzero usize" => "a whole number, 1 or more",
        "a boolean" => "true or false",
        "a string" | "path string" if found.contains(char::is_numeric) => "text (put a number in quotes)",
        "a string" | "path string" => "text",
        "map with a single key" => "one name with its settings",
        "a sequence" => "a list",
        "string or map" => "a name",
        other if other.starts_with("struct ") || other == "a map" => "a mapping of keys to values",
        other => other,
    }
}

/// A user's words for the value that serde `found`.
fn describe_found(found: &str) -> String {
    match found {
        "null" | "unit value" => "empty".into(),
        "sequence" => "a list".into(),
        "map" => "a mapping".into(),
        _ => {
            let scalar = found.trim_start_matches("floating point ").trim_start_matches("integer ");
            clip(scalar, 100).replacen("string ", "the text ", 1)
        }
    }
}
