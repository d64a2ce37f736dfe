//! Tells what kind of task a set's references are for, which decides the metrics and what counts as a right reply.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use serde_json::Value;

use super::{
    calls::are_same_calls,
    json::{are_equal, parse_json},
};
use crate::{
    data::{MAX_LABEL_BYTES, MAX_LABELS, ReplyParts},
    eval::Generated,
};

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

    /// Whether a reply is an [exact match](is_exact_match), or would be but for the layout of JSON.
    pub fn is_right(&self, reply: &Generated, reference: &ReplyParts) -> bool {
        if is_exact_match(reply, reference) {
            return true;
        }
        matches!(self, Self::Json(_))
            && are_same_json(&reply.parts.content, &reference.content)
            && are_same_calls(&reply.parts.tool_calls, &reference.tool_calls)
    }
}

/// Whether a reply has its reference's calls, and its content apart from white space at the ends.
pub fn is_exact_match(reply: &Generated, reference: &ReplyParts) -> bool {
    // A thought that was cut is not a blank answer.
    !reply.is_cut_in_reasoning()
        && reply.parts.content.trim() == reference.content.trim()
        && are_same_calls(&reply.parts.tool_calls, &reference.tool_calls)
}
