//! Makes the names by which a config refers to things.

use serde::Serialize;

/// A unit variant as the config spells it.
pub fn spelled(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|name| Some(name.as_str()?.into())).unwrap_or_default()
}

/// The first of `stem`, `stem-2`, `stem-3`, … that is not taken.
pub fn first_free_name(stem: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (2..).map(|number| format!("{stem}-{number}"));
    std::iter::once(stem.to_owned()).chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}
