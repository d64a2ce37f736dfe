//! Detects a dataset's format from its column names.
//!
//! The config's `columns` decides if it is set. Otherwise the usual names are tried in a fixed order. If none match,
//! the error offers a guess at `columns`, but the guess is never used silently.

use serde_json::{Value, json};

use crate::{
    config::Columns,
    error::{Error, input_error},
    text::{list, quote},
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
/// The usual names of a prompt column and its completion column.
const PAIR_COLUMNS: [(&str, &str); 4] =
    [("prompt", "completion"), ("input", "output"), ("question", "answer"), ("raw", "clean")];

/// A dataset format, with the names of the columns that it reads.
#[derive(Clone, Copy)]
pub enum RowFormat<'a> {
    Text(&'a str),
    /// The prompt's column and the completion's.
    Pair(&'a str, &'a str),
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
    pub only_prompts: bool,
}

impl<'a> Wanted<'a> {
    /// The format that these column names have. With `only_prompts`, a prompt's column alone counts as a text.
    pub fn detect(self, names: &[&str]) -> Option<RowFormat<'a>> {
        let whole = RowFormat::detect(names, self.columns);
        if whole.is_some() || !self.only_prompts {
            return whole;
        }
        let has = |wanted: &&str| names.iter().any(|name| same_column_name(name, wanted));
        let own = self.columns.and_then(Columns::prompt_column).filter(has);
        let usual = || ["instruction"].into_iter().chain(PAIR_COLUMNS.map(|(prompt, _)| prompt)).find(has);
        let usual_whole = || RowFormat::detect(names, None).filter(|format| !matches!(format, RowFormat::Text(_)));
        let text = || usual().or(Some("text").filter(has)).map(RowFormat::Text);
        let named_side = self.columns.and_then(|columns| columns.rejected.as_deref());
        // A preference pair's prompt may be a part of its sides.
        let side = || named_side.into_iter().chain(REJECTED_COLUMNS).find(has).map(RowFormat::Text);
        own.map(RowFormat::Text).or_else(usual_whole).or_else(text).or_else(side)
    }
}

/// Compares two column names, ignoring case and surrounding white space.
pub fn same_column_name(a: &str, b: &str) -> bool {
    let (a, b) = (a.trim(), b.trim());
    a.eq_ignore_ascii_case(b) || !a.is_ascii() && a.to_lowercase() == b.to_lowercase()
}

impl<'a> RowFormat<'a> {
    /// The first format whose columns are all among `names`. With `columns`, only the format that it describes is
    /// tried.
    pub fn detect(names: &[&str], columns: Option<&'a Columns>) -> Option<Self> {
        let has = |wanted: &str| names.iter().any(|name| same_column_name(name, wanted));
        let fits = |format: &Self| match *format {
            Self::Text(column) | Self::Chat(column) => has(column),
            Self::Pair(prompt, completion) => has(prompt) && has(completion),
            Self::Alpaca => has("instruction") && has("output"),
        };
        match columns {
            Some(columns @ Columns { completion: Some(completion), .. }) => {
                Some(Self::Pair(columns.prompt_column()?, completion)).filter(fits)
            }
            Some(Columns { messages: Some(messages), .. }) => Some(Self::Chat(messages)).filter(fits),
            Some(Columns { text, .. }) => text.as_deref().map(Self::Text).filter(fits),
            None => {
                let pairs = PAIR_COLUMNS.map(|(prompt, completion)| Self::Pair(prompt, completion));
                CHAT_COLUMNS
                    .map(Self::Chat)
                    .into_iter()
                    .chain([Self::Alpaca])
                    .chain(pairs)
                    .chain([Self::Text("text")])
                    .find(fits)
            }
        }
    }

    /// The error for when [`Self::detect`] finds no format. It lists the columns, and offers a guess at the `columns`
    /// setting both in its text and as a suggested value.
    pub fn unknown_columns_error(names: &[&str], columns: Option<&Columns>) -> Error {
        if let Some(error) = preference_error(names).filter(|_| columns.is_none()) {
            return error;
        }
        let found = list(names.iter().map(|name| quote(name.trim())));
        let json_name = |name: &str| Value::from(crate::text::clip(name.trim(), 100).as_ref());
        let (mapping, guess) = match guess_prompt_and_completion(names)[..] {
            [prompt, completion, ..] => {
                let (prompt, completion) = (json_name(prompt), json_name(completion));
                let mapping = format!("{{prompt: {prompt}, completion: {completion}}}");
                (mapping, Some(json!({"prompt": prompt, "completion": completion})))
            }
            [text] => (format!("{{text: {}}}", json_name(text)), Some(json!({"text": json_name(text)}))),
            [] => ("{prompt: …, completion: …}".into(), None),
        };
        let mut wanted = columns.iter().flat_map(|columns| {
            let others = [&columns.completion, &columns.text, &columns.messages, &columns.chosen, &columns.rejected];
            columns.prompt_column().into_iter().chain(others.into_iter().filter_map(Option::as_deref))
        });
        if let Some(missing) = wanted.find(|wanted| !names.iter().any(|name| same_column_name(name, wanted))) {
            return missing_column_error(missing, names);
        }
        let problem = input_error!("no known data format has the columns {found}");
        let error = problem.note(format_args!("Name the ones to read in train.yaml, such as\n  columns: {mapping}"));
        match guess {
            Some(guess) => error.suggesting("columns", guess),
            None => error,
        }
    }
}

/// The error for a column that the config's `columns` names, in rows that have only `names`.
pub fn missing_column_error(missing: &str, names: &[&str]) -> Error {
    input_error!("`columns` names {}, but the rows have no such column", quote(missing))
        .with_candidates(missing, names.iter().map(|name| name.trim()))
}

/// The error for rows with these columns, if one of them holds the rejected side of a preference pair.
pub fn preference_error(names: &[&str]) -> Option<Error> {
    let name = names.iter().find(|name| REJECTED_COLUMNS.iter().any(|rejected| same_column_name(name, rejected)))?;
    let error = input_error!(
        "its {} column makes it a preference pair, which needs an `objective` such as dpo",
        quote(name.trim())
    )
    .suggesting("objective", json!("dpo"));
    Some(match ["prompt", "chosen"].iter().all(|wanted| names.contains(wanted)) {
        true => error.note(
            "To train on the chosen replies alone, name their column:\n  columns: {prompt: prompt, completion: chosen}",
        ),
        false => {
            error.note("To train on the chosen replies alone, name their column and the prompt's under `columns`.")
        }
    })
}

/// Picks at most two columns: the likeliest prompt, then the likeliest completion. Index columns are never picked.
fn guess_prompt_and_completion<'a>(names: &[&'a str]) -> Vec<&'a str> {
    const PROMPT_NAMES: &[&str] =
        &["prompt", "instruction", "question", "query", "input", "request", "source", "user", "message", "text"];
    const COMPLETION_NAMES: &[&str] =
        &["completion", "response", "answer", "output", "reply", "target", "summary", "assistant", "label"];
    let ends_in = |name: &str, word: &str| {
        name.trim().rsplit([' ', '_', '-']).next().is_some_and(|last| same_column_name(last, word))
    };
    let is_index = |name: &str| {
        ["", "#", "id", "index", "idx", "no", "no.", "nr", "nr.", "num", "number", "uuid"]
            .iter()
            .any(|word| ends_in(name, word))
    };
    let mut rest: Vec<_> = names.iter().copied().filter(|name| !is_index(name)).collect();
    let known = [PROMPT_NAMES, COMPLETION_NAMES].map(|usual| {
        let place = usual.iter().find_map(|usual| rest.iter().position(|name| ends_in(name, usual)));
        place.map(|place| rest.remove(place))
    });
    let mut rest = rest.into_iter();
    known.into_iter().filter_map(|known| known.or_else(|| rest.next())).collect()
}
