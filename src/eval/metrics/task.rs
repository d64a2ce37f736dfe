//! Tells what kind of task a set's references are for, which decides the metrics and what counts as a right reply.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use serde_json::Value;

use crate::data::{MAX_LABEL_BYTES, MAX_LABELS};

/// The most fields of JSON references that are scored.
const MAX_FIELDS: usize = 50;
/// References are labels if each has this many rows on average.
const MIN_ROWS_PER_LABEL: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    Text,
    /// Each reference is one of these labels, which are sorted.
    Labels(Vec<String>),
    /// The references are JSON. Each field is given by the keys that lead to it.
    Json(Vec<Vec<String>>),
}

/// A text's value, if it is a JSON object or array. A bare number or string is far more likely to be plain text.
pub fn parse_json(text: &str) -> Option<Value> {
    if !text.trim_start().starts_with(['{', '[']) {
        return None;
    }
    serde_json::from_str(text).ok()
}

/// The value that these keys lead to.
pub fn field<'a>(value: &'a Value, keys: &[String]) -> Option<&'a Value> {
    let mut inner = value;
    for key in keys {
        inner = inner.get(key)?;
    }
    Some(inner)
}

/// Whether two values are equal, whatever the order of keys, and with 1 equal to 1.0.
pub fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(x), Value::Number(y)) if x.is_f64() || y.is_f64() => x.as_f64() == y.as_f64(),
        (Value::Array(x), Value::Array(y)) => x.len() == y.len() && x.iter().zip(y).all(|(x, y)| are_equal(x, y)),
        (Value::Object(x), Value::Object(y)) => {
            x.len() == y.len() && x.iter().all(|(key, x)| y.get(key).is_some_and(|y| are_equal(x, y)))
        }
        _ => a == b,
    }
}

/// Adds the innermost fields of `value`, to which `keys` lead.
fn collect_fields(value: &Value, keys: &[String], fields: &mut IndexSet<Vec<String>>) {
    if fields.len() >= MAX_FIELDS {
        return;
    }

    if let Some(object) = value.as_object()
        && !object.is_empty()
    {
        for (key, inner) in object {
            let inner_keys = [keys, std::slice::from_ref(key)].concat();
            collect_fields(inner, &inner_keys, fields);
        }
    } else if !keys.is_empty() {
        fields.insert(keys.to_vec());
    }
}

/// The fields of the references, if nearly all of them are JSON.
fn json_fields(references: &[&str]) -> Option<Vec<Vec<String>>> {
    let mut fields = IndexSet::new();
    let mut parsed = 0;
    for value in references.iter().filter_map(|reference| parse_json(reference)) {
        collect_fields(&value, &[], &mut fields);
        parsed += 1;
    }

    // Nine in ten are enough, since a few references may be malformed.
    if 10 * parsed < 9 * references.len().max(1) {
        return None;
    }
    Some(fields.into_iter().collect())
}

/// Whether the `distinct` references of so many rows are few and short enough to be labels.
fn look_like_labels(distinct: &BTreeSet<&str>, rows: usize) -> bool {
    (2..=MAX_LABELS).contains(&distinct.len())
        && rows >= MIN_ROWS_PER_LABEL * distinct.len()
        && distinct.iter().all(|label| label.len() <= MAX_LABEL_BYTES)
}

fn are_same_json(reply: &str, reference: &str) -> bool {
    let Some(reply) = parse_json(reply) else {
        return false;
    };
    parse_json(reference).is_some_and(|reference| are_equal(&reply, &reference))
}

impl Task {
    /// The task of these references. `known_labels` are those of the training rows, where they are at hand: they make a
    /// small set's references labels, and may include some that the set lacks.
    pub fn of<'a>(references: &[&'a str], known_labels: impl Iterator<Item = &'a str>) -> Self {
        if let Some(fields) = json_fields(references) {
            return Self::Json(fields);
        }

        let distinct: BTreeSet<_> = references.iter().map(|reference| reference.trim()).collect();
        let known: BTreeSet<_> = known_labels.map(str::trim).collect();
        let labels = if distinct.is_subset(&known) {
            known
        } else if look_like_labels(&distinct, references.len()) {
            distinct
        } else {
            return Self::Text;
        };
        Self::Labels(labels.into_iter().map(String::from).collect())
    }

    /// Whether a reply equals its reference, apart from white space at its ends and the layout of JSON.
    pub fn is_right(&self, reply: &str, reference: &str) -> bool {
        if reply.trim() == reference.trim() {
            return true;
        }
        matches!(self, Self::Json(_)) && are_same_json(reply, reference)
    }
}
