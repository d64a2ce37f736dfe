//! The value of `columns`: which of a data set's columns are read, and how several of them make one prompt.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::Rules;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Columns {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// A prompt with `{column}` where a column's value goes. Of a list, the first whose columns are all filled is used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_template: Option<PromptTemplates>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chosen: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<String>,
    /// Columns to leave unread, such as a `system` that would otherwise be found by its name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "give a text in quotes, or a list of texts")]
pub enum PromptTemplates {
    One(String),
    Several(Vec<String>),
}

/// Whether rows must have a reply beside their prompt.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Replies {
    Required,
    Optional,
}

/// A part of a prompt template.
#[derive(Debug, PartialEq)]
pub enum Piece<'a> {
    Text(&'a str),
    Column(&'a str),
}

/// Cuts a template into its pieces. `{{` and `}}` are plain braces. Gives `None` if a brace has no partner.
fn pieces(mut template: &str) -> Option<Vec<Piece<'_>>> {
    let mut pieces = Vec::new();
    while let Some(at) = template.find(['{', '}']) {
        let (before, rest) = template.split_at(at);
        if rest.starts_with("{{") || rest.starts_with("}}") {
            // The text keeps the first of the two braces, and the second is skipped.
            pieces.push(Piece::Text(&template[..=at]));
            template = &rest[2..];
            continue;
        }

        let (column, after) = rest.strip_prefix('{')?.split_once('}')?;
        if column.contains('{') {
            return None;
        }
        pieces.push(Piece::Text(before));
        pieces.push(Piece::Column(column));
        template = after;
    }
    pieces.push(Piece::Text(template));
    Some(pieces)
}

impl<'a> Piece<'a> {
    pub fn column(&self) -> Option<&'a str> {
        if let Self::Column(name) = self { Some(name) } else { None }
    }
}

impl PromptTemplates {
    pub fn texts(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Several(texts) => texts,
        }
    }

    /// The pieces of each template. One that is not well formed has none.
    pub fn parsed(&self) -> Vec<Vec<Piece<'_>>> {
        self.texts().iter().map(|text| pieces(text).unwrap_or_default()).collect()
    }

    /// Whether there is a template, and each is well formed and has a column in it.
    fn each_names_a_column(&self) -> bool {
        let templates = self.parsed();
        let has_columns = templates.iter().all(|pieces| pieces.iter().any(|piece| piece.column().is_some()));
        has_columns && !templates.is_empty()
    }
}

impl Columns {
    /// The column that holds the prompt. A template's result is put in the first column of the last template, which every
    /// row must have.
    pub fn prompt_column(&self) -> Option<&str> {
        if let Some(prompt) = &self.prompt {
            return Some(prompt);
        }

        let templates = self.prompt_template.as_ref()?.parsed();
        templates.last()?.iter().find_map(Piece::column)
    }

    pub(super) fn validate(&self, key: &str, replies: Replies, rules: &mut Rules) {
        if let Some(templates) = &self.prompt_template {
            let rule = "must name a column, as in `{question}`, and write any other brace twice";
            rules.require(templates.each_names_a_column(), &format!("{key}.prompt_template"), rule);
            rules.require(self.prompt.is_none(), key, "takes `prompt` or `prompt_template`, and not both");
        }

        let rule = "needs `prompt` and `completion`, or `text` alone, or `messages` alone, or `chosen` and `rejected`";
        rules.require(self.is_complete(replies), key, rule);

        if self.completion.is_some() && self.prompt_column() == self.completion.as_deref() {
            rules.refuse(key, "names one column for both the prompt and the completion");
        }
        if self.chosen.is_some() && self.chosen == self.rejected {
            rules.refuse(key, "names one column for both sides of a pair");
        }
    }

    /// Whether these are all the columns of one kind of row, and none of another.
    fn is_complete(&self, replies: Replies) -> bool {
        let has_prompt = self.prompt.is_some() || self.prompt_template.is_some();
        let reply_columns = [&self.completion, &self.text, &self.messages, &self.chosen, &self.rejected];
        let named_count = reply_columns.iter().filter(|column| column.is_some()).count();

        // The kinds are a prompt alone, a prompt and its completion, a text or messages with no prompt, and a pair's
        // sides.
        match named_count {
            0 => has_prompt && replies == Replies::Optional,
            1 if self.completion.is_some() => has_prompt,
            1 if self.text.is_some() || self.messages.is_some() => !has_prompt,
            2 => self.chosen.is_some() && self.rejected.is_some(),
            _ => false,
        }
    }
}
