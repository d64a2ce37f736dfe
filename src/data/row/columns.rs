//! Detects a dataset's format from its column names.
//!
//! The config's `columns` decides if it is set. Otherwise the usual names are tried in a fixed order.

use crate::config::Columns;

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

pub fn has_column(names: &[&str], wanted: &str) -> bool {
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
}
