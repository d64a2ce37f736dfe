//! Detects a dataset's format from its column names.
//!
//! The config's `columns` decides if it is set. Otherwise the usual names are tried in a fixed order. If none match,
//! the error offers a guess at `columns`, but the guess is never used silently.

use serde_json::{Value, json};

use crate::{
    config::Columns,
    error::{Error, input_error},
    text::{clip, list, quote},
};

/// The usual names of a column that holds a conversation.
pub const CHAT_COLUMNS: [&str; 2] = ["messages", "conversations"];
/// The usual names of the column that holds the rejected side of a preference pair.
pub const REJECTED_COLUMNS: [&str; 6] = [
    "rejected",
    "rejected_response",
    "rejected_messages",
    "response_rejected",
    "rejected_completion",
    "non_preferred_output",
];
/// The formats that are known by the names of their columns, in the order in which they are tried.
const USUAL_FORMATS: [RowFormat; 8] = [
    RowFormat::Chat(CHAT_COLUMNS[0]),
    RowFormat::Chat(CHAT_COLUMNS[1]),
    RowFormat::Alpaca,
    RowFormat::Pair { prompt: "prompt", completion: "completion" },
    RowFormat::Pair { prompt: "input", completion: "output" },
    RowFormat::Pair { prompt: "question", completion: "answer" },
    RowFormat::Pair { prompt: "raw", completion: "clean" },
    RowFormat::Text("text"),
];

/// The last words of the names of columns that probably hold a prompt, a completion, or the row's number.
const PROMPT_WORDS: &[&str] =
    &["prompt", "instruction", "question", "query", "input", "request", "source", "user", "message", "text"];
const COMPLETION_WORDS: &[&str] =
    &["completion", "response", "answer", "output", "reply", "target", "summary", "assistant", "label"];
const INDEX_WORDS: &[&str] = &["", "#", "id", "index", "idx", "no", "no.", "nr", "nr.", "num", "number", "uuid"];

/// A dataset format, with the names of the columns that it reads.
#[derive(Clone, Copy)]
pub enum RowFormat<'a> {
    Text(&'a str),
    Pair {
        prompt: &'a str,
        completion: &'a str,
    },
    /// The columns `instruction` and `output`, and optionally `input`.
    Alpaca,
    Chat(&'a str),
}

/// What a reader is looking for in a file.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// The config's `columns`.
    pub columns: Option<&'a Columns>,
    /// Whether prompts are enough, with no completions.
    pub are_prompts_enough: bool,
}

impl<'a> Wanted<'a> {
    /// The format that these column names have. With `are_prompts_enough`, a prompt's column alone counts as a text.
    pub fn detect(self, names: &[&str]) -> Option<RowFormat<'a>> {
        let complete_format = RowFormat::detect(names, self.columns);
        if complete_format.is_some() || !self.are_prompts_enough {
            return complete_format;
        }

        // A prompt is enough. It is looked for under the config's name, then in a usual format that has replies, and
        // then alone under a usual name.
        if let Some(prompt) = self.columns.and_then(Columns::prompt_column)
            && has_column(names, prompt)
        {
            return Some(RowFormat::Text(prompt));
        }
        if let Some(usual) = RowFormat::detect(names, None)
            && !matches!(usual, RowFormat::Text(_))
        {
            return Some(usual);
        }
        let mut usual_prompts = USUAL_FORMATS.into_iter().filter_map(RowFormat::prompt_column);
        if let Some(prompt) = usual_prompts.find(|prompt| has_column(names, prompt)) {
            return Some(RowFormat::Text(prompt));
        }

        // A preference pair may have no column for its prompt, which is then in its sides. So a side is enough too.
        if let Some(side) = self.columns.and_then(|columns| columns.rejected.as_deref())
            && has_column(names, side)
        {
            return Some(RowFormat::Text(side));
        }
        REJECTED_COLUMNS.into_iter().find(|side| has_column(names, side)).map(RowFormat::Text)
    }
}

/// Compares two column names, ignoring case and surrounding white space.
pub fn same_column_name(a: &str, b: &str) -> bool {
    let a = a.trim();
    let b = b.trim();
    a.eq_ignore_ascii_case(b) || (!a.is_ascii() && a.to_lowercase() == b.to_lowercase())
}

/// Whether a column's name is one of `known`.
pub fn is_one_of(name: &str, known: &[&str]) -> bool {
    known.iter().any(|known| same_column_name(name, known))
}

fn has_column(names: &[&str], wanted: &str) -> bool {
    names.iter().any(|name| same_column_name(name, wanted))
}

impl<'a> RowFormat<'a> {
    /// The first format whose columns are all among `names`. With `columns`, only the format that it describes is
    /// tried.
    pub fn detect(names: &[&str], columns: Option<&'a Columns>) -> Option<Self> {
        match columns {
            Some(columns) => Self::described_by(columns).filter(|format| format.fits(names)),
            None => USUAL_FORMATS.into_iter().find(|format| format.fits(names)),
        }
    }

    fn described_by(columns: &'a Columns) -> Option<Self> {
        if let Some(completion) = &columns.completion {
            return Some(Self::Pair { prompt: columns.prompt_column()?, completion });
        }
        if let Some(messages) = &columns.messages {
            return Some(Self::Chat(messages));
        }
        columns.text.as_deref().map(Self::Text)
    }

    /// Whether all the columns that it needs are among `names`.
    fn fits(self, names: &[&str]) -> bool {
        match self {
            Self::Text(column) | Self::Chat(column) => has_column(names, column),
            Self::Pair { prompt, completion } => has_column(names, prompt) && has_column(names, completion),
            Self::Alpaca => has_column(names, "instruction") && has_column(names, "output"),
        }
    }

    /// The column whose text would be the prompt, if the row had no completion.
    fn prompt_column(self) -> Option<&'a str> {
        match self {
            Self::Text(prompt) | Self::Pair { prompt, .. } => Some(prompt),
            Self::Alpaca => Some("instruction"),
            Self::Chat(_) => None,
        }
    }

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

        let found = list(names.iter().map(|name| quote(name.trim())));
        let error = input_error!("no known data format has the columns {found}");
        match guess_format(names) {
            Some(RowFormat::Pair { prompt, completion }) => {
                let prompt = name_as_json(prompt);
                let completion = name_as_json(completion);
                let error = with_example(error, &format!("{{prompt: {prompt}, completion: {completion}}}"));
                error.suggesting("columns", json!({"prompt": prompt, "completion": completion}))
            }
            Some(RowFormat::Text(text)) => {
                let text = name_as_json(text);
                let error = with_example(error, &format!("{{text: {text}}}"));
                error.suggesting("columns", json!({"text": text}))
            }
            _ => with_example(error, "{prompt: …, completion: …}"),
        }
    }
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
    if let [only] = rest[..] {
        return Some(RowFormat::Text(only));
    }

    let named_prompt = take_named(&mut rest, PROMPT_WORDS);
    let named_completion = take_named(&mut rest, COMPLETION_WORDS);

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
