//! Parses YAML as PyYAML does, with which other tools read their recipes.
//!
//! That is YAML 1.1, in which `yes`, `off`, `500_000`, `010` and `1:30` are no texts. It also lets a key be given twice,
//! and keeps the last value.

use std::{cell::Cell, fmt, sync::LazyLock};

use fancy_regex::Regex;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_yaml::{Mapping, Value as Yaml};

use super::yaml::{Budget, MAX_EXPANDED_BYTES, SyntaxError, check_open_brackets};

/// Parses one document, and applies its merge keys.
pub fn parse(text: &str) -> Result<Yaml, SyntaxError> {
    check_open_brackets(text)?;

    let bytes_left = Cell::new(MAX_EXPANDED_BYTES);
    let builder = Builder { text, budget: Budget { bytes_left: &bytes_left } };
    let mut value = builder.deserialize(serde_yaml::Deserializer::from_str(text))?;
    value.apply_merge()?;
    Ok(value)
}

/// Builds the tree of a document's values.
#[derive(Clone, Copy)]
struct Builder<'a> {
    text: &'a str,
    /// It limits how far aliases may expand the document. Each value costs a fixed amount, so `spend(0)` is not free.
    budget: Budget<'a>,
}

impl Builder<'_> {
    /// Whether a scalar that the parser has borrowed from the text is in quotes there. The parser does not say.
    fn is_quoted(self, scalar: &str) -> bool {
        // For a scalar that is not in the text, the offset is out of range, and the answer is no.
        let offset = scalar.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr());
        self.text.get(..offset).is_some_and(|before| before.ends_with(['"', '\'']))
    }
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Yaml;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Yaml, D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Implements the `Visitor` methods for scalars that both versions of YAML read alike.
macro_rules! scalars {
    ($($visit:ident($kind:ty)),*) => {$(
        fn $visit<E: de::Error>(self, value: $kind) -> Result<Yaml, E> {
            self.budget.spend(0).map(|()| value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Yaml;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("plain YAML, with no `!` tags")
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_unit<E: de::Error>(self) -> Result<Yaml, E> {
        self.budget.spend(0).map(|()| Yaml::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Yaml, E> {
        self.visit_unit()
    }

    // The parser calls this for a text that it had to build, such as one with escapes. That is never a number or a
    // boolean.
    fn visit_str<E: de::Error>(self, scalar: &str) -> Result<Yaml, E> {
        self.budget.spend(scalar.len()).map(|()| scalar.into())
    }

    fn visit_borrowed_str<E: de::Error>(self, scalar: &'de str) -> Result<Yaml, E> {
        let as_text = self.visit_str::<E>(scalar)?;
        if self.is_quoted(scalar) {
            return Ok(as_text);
        }
        Ok(boolean(scalar).or_else(|| number(scalar)).unwrap_or(as_text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Yaml, A::Error> {
        let mut sequence = Vec::new();
        while let Some(item) = items.next_element_seed(self)? {
            sequence.push(item);
        }
        self.budget.spend(0).map(|()| Yaml::Sequence(sequence))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Yaml, A::Error> {
        let mut mapping = Mapping::new();
        while let Some(name) = entries.next_key::<String>()? {
            self.budget.spend::<A::Error>(name.len())?;
            mapping.insert(name.into(), entries.next_value_seed(self)?);
        }
        self.budget.spend(0).map(|()| Yaml::Mapping(mapping))
    }
}

fn boolean(scalar: &str) -> Option<Yaml> {
    match scalar {
        "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Some(true.into()),
        "no" | "No" | "NO" | "off" | "Off" | "OFF" => Some(false.into()),
        _ => None,
    }
}

/// Reads a number that has underscores, or is in base 8 or 60.
fn number(scalar: &str) -> Option<Yaml> {
    let sign: i64 = if scalar.starts_with('-') { -1 } else { 1 };
    let unsigned = scalar.strip_prefix(['-', '+']).unwrap_or(scalar);
    if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == '.') {
        return None;
    }

    let digits = unsigned.replace('_', "");
    if let Some(whole) = whole_number(&digits) {
        return Some((sign * whole).into());
    }
    // Digits that are no whole number, such as `08`, stay a text.
    if !digits.contains(['.', 'e', 'E']) {
        return None;
    }
    let fraction = digits.parse::<f64>().ok().filter(|value| value.is_finite())?;
    Some((sign as f64 * fraction).into())
}

/// Reads digits with no sign or underscores: in base 60 as in `1:30`, in the base of their prefix, or in base 10.
fn whole_number(digits: &str) -> Option<i64> {
    static BASE_60: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new("^[1-9][0-9]*(:[0-5]?[0-9])+$").ok());

    if BASE_60.as_ref()?.is_match(digits).ok()? {
        let mut value: i64 = 0;
        for place in digits.split(':') {
            value = value.checked_mul(60)?.checked_add(place.parse().ok()?)?;
        }
        return Some(value);
    }

    for (prefix, base) in [("0x", 16), ("0b", 2), ("0", 8)] {
        if let Some(rest) = digits.strip_prefix(prefix) {
            return u64::from_str_radix(rest, base).ok()?.try_into().ok();
        }
    }
    digits.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(text: &str) -> Value {
        json!(parse(text).ok().unwrap())
    }

    #[test]
    fn plain_scalars_are_read_as_in_yaml_1_1() {
        let found =
            read("[500_000, -1_0.5, 1_0e-4, 010, 0x1_F, 0b1_1, 1:30, yes, Off, 08, 1:60, 1.2.3, y, 2024-01-02]");
        let expected =
            json!([500_000, -10.5, 0.001, 8, 31, 3, 90, true, false, "08", "1:60", "1.2.3", "y", "2024-01-02"]);
        assert_eq!(found, expected);
        assert_eq!(read("- 'yes'\n- \"1_0\"\n- |-\n  no"), json!(["yes", "1_0", "no"]));
    }

    #[test]
    fn the_last_of_a_repeated_key_holds_and_anchors_keep_their_meaning() {
        let found = read("a: 1\nb: &both {c: no, d: 'no'}\na: 2\ne: {<<: *both}");
        assert_eq!(found, json!({"a": 2, "b": {"c": false, "d": "no"}, "e": {"c": false, "d": "no"}}));
    }
}
