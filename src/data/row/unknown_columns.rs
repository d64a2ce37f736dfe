//! Explains why a row's columns fit no format.
//!
//! The error offers a guess at the config's `columns`, but the guess is never used silently.

use serde_json::{Value, json};

use super::{
    cells::Record,
    columns::{REJECTED_COLUMNS, RowFormat, has_column, is_one_of, same_column_name},
    part::holds_messages,
};
use crate::{
    config::Columns,
    error::{Error, input_error},
    text::{clip, list, quote},
};

/// The last words of the names of columns that probably hold a prompt. The next lists are for a completion, for the
/// row's number, and for when and by whom the row was made.
const PROMPT_WORDS: &[&str] =
    &["prompt", "instruction", "question", "query", "input", "request", "source", "user", "message", "text"];
const COMPLETION_WORDS: &[&str] =
    &["completion", "response", "answer", "output", "reply", "target", "summary", "assistant", "label"];
const INDEX_WORDS: &[&str] = &["", "#", "id", "index", "idx", "no", "no.", "nr", "nr.", "num", "number", "uuid"];
const RECORD_KEEPING_WORDS: &[&str] = &["at", "by", "date", "time", "timestamp", "annotator"];

impl RowFormat<'_> {
    /// The error for when [`Self::detect`] finds no format. It lists the columns, and offers a guess at the `columns`
    /// setting both in its text and as a suggested value.
    pub fn unknown_columns_error(names: &[&str], columns: Option<&Columns>) -> Error {
        if let Some(columns) = columns {
            if let Some(missing) = first_missing_column(columns, names) {
                return missing_column_error(missing, names);
            }
        } else if let Some(error) = preference_error(names) {
            return error;
        }

        let error = no_format_error(names);
        match guess_format(names) {
            Some(RowFormat::Pair { prompt, completion }) => {
                with_guess(error, json!({"prompt": name_as_json(prompt), "completion": name_as_json(completion)}))
            }
            Some(RowFormat::Text(text)) => with_guess(error, json!({"text": name_as_json(text)})),
            _ => with_example(error, "{prompt: …, completion: …}"),
        }
    }

    /// The same error for a record, whose values show which columns can be read. Only text can be a prompt or a reply,
    /// and where the rows' texts may be inside lists or objects, the other columns are not offered in their place.
    pub fn unknown_record_error(record: &Record, columns: Option<&Columns>) -> Error {
        let names: Vec<_> = record.keys().map(String::as_str).collect();
        let (nested, plain): (Vec<&str>, Vec<&str>) =
            names.iter().partition(|name| record[**name].is_array() || record[**name].is_object());
        if nested.is_empty() || columns.is_some() || preference_error(&names).is_some() {
            return Self::unknown_columns_error(&names, columns);
        }

        let error = no_format_error(&names);
        // The first guess is a column that holds a conversation, and the second is two plain ones that are named like a
        // pair.
        if let Some(chat) = nested.iter().find(|name| holds_messages(&record[**name]))
            // A conversation needs a prompt and a reply, so a list of one message is not offered.
            && record[*chat].as_array().is_some_and(|messages| messages.len() > 1)
        {
            return with_guess(error, json!({"messages": name_as_json(chat)}));
        }
        if let Some(prompt) = take_named(&mut plain.clone(), PROMPT_WORDS)
            && let Some(completion) = take_named(&mut plain.clone(), COMPLETION_WORDS)
        {
            return with_guess(error, json!({"prompt": name_as_json(prompt), "completion": name_as_json(completion)}));
        }

        let nested = list(nested.iter().map(|name| quote(name.trim())));
        let error = error.note(format_args!(
            "Nothing inside a list or an object can be named, so give each text to read from {nested} a column of its own."
        ));
        with_example(error, "{prompt: …, completion: …}")
    }
}

fn no_format_error(names: &[&str]) -> Error {
    let found = list(names.iter().map(|name| quote(name.trim())));
    input_error!("no known data format has the columns {found}")
}

/// Offers a value for the `columns` setting, in an error's text and as its suggested value.
pub fn with_guess(error: Error, guess: Value) -> Error {
    let entries = guess.as_object().into_iter().flatten();
    let entries: Vec<_> = entries.map(|(key, name)| format!("{key}: {name}")).collect();
    with_example(error, &format!("{{{}}}", entries.join(", "))).suggesting("columns", guess)
}

/// The first column that the config's `columns` names and that is not among `names`.
fn first_missing_column<'a>(columns: &'a Columns, names: &[&str]) -> Option<&'a str> {
    let named = [
        columns.prompt_column(),
        columns.completion.as_deref(),
        columns.text.as_deref(),
        columns.messages.as_deref(),
        columns.chosen.as_deref(),
        columns.rejected.as_deref(),
    ];
    named.into_iter().flatten().find(|wanted| !has_column(names, wanted))
}

fn name_as_json(name: &str) -> Value {
    Value::from(clip(name.trim(), 100).as_ref())
}

/// Adds an example of the `columns` setting to an error.
fn with_example(error: Error, mapping: &str) -> Error {
    error.note(format_args!("Name the ones to read in train.yaml, such as\n  columns: {mapping}"))
}

/// The error for a column that the config's `columns` names, in rows that have only `names`.
pub fn missing_column_error(missing: &str, names: &[&str]) -> Error {
    input_error!("`columns` names {}, but the rows have no such column", quote(missing))
        .with_candidates(missing, names.iter().map(|name| name.trim()))
}

/// The error for rows with these columns, if one of them holds the rejected side of a preference pair.
pub fn preference_error(names: &[&str]) -> Option<Error> {
    let rejected = names.iter().find(|name| is_one_of(name, &REJECTED_COLUMNS))?;
    let error = input_error!(
        "its {} column makes it a preference pair, which needs an `objective` such as dpo",
        quote(rejected.trim())
    );

    let advice = if names.contains(&"prompt") && names.contains(&"chosen") {
        "To train on the chosen replies alone, name their column:\n  columns: {prompt: prompt, completion: chosen}"
    } else {
        "To train on the chosen replies alone, name their column and the prompt's under `columns`."
    };
    Some(error.suggesting("objective", json!("dpo")).note(advice))
}

/// Pairs the likeliest prompt with the likeliest completion, or takes the only column for a text. Index columns are
/// never picked.
fn guess_format<'a>(names: &[&'a str]) -> Option<RowFormat<'a>> {
    let mut rest = names.to_vec();
    rest.retain(|name| !INDEX_WORDS.iter().any(|word| last_word_is(name, word)));
    // Columns such as a date are dropped only if two others remain, since otherwise one may be what is asked for.
    let is_record_keeping = |name: &&str| RECORD_KEEPING_WORDS.iter().any(|word| last_word_is(name, word));
    if rest.iter().filter(|name| !is_record_keeping(name)).count() > 1 {
        rest.retain(|name| !is_record_keeping(name));
    }
    if let [only] = rest[..] {
        return Some(RowFormat::Text(only));
    }

    let named_prompt = take_named(&mut rest, PROMPT_WORDS);
    let named_completion = take_named(&mut rest, COMPLETION_WORDS);

    // Where no name says which it is, the columns are taken in their order.
    let mut others = rest.into_iter();
    let prompt = named_prompt.or_else(|| others.next())?;
    let completion = named_completion.or_else(|| others.next())?;
    Some(RowFormat::Pair { prompt, completion })
}

/// Removes and returns a name that ends in one of `words`. An earlier word is preferred.
fn take_named<'a>(names: &mut Vec<&'a str>, words: &[&str]) -> Option<&'a str> {
    for word in words {
        if let Some(index) = names.iter().position(|name| last_word_is(name, word)) {
            return Some(names.remove(index));
        }
    }
    None
}

fn last_word_is(name: &str, word: &str) -> bool {
    let last_word = name.trim().rsplit([' ', '_', '-']).next();
    last_word.is_some_and(|last| same_column_name(last, word))
}
