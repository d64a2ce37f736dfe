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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "give a text in quotes, or a list of texts")]
pub enum PromptTemplates {
    One(String),
    Several(Vec<String>),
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
            pieces.push(Piece::Text(&template[..=at]));
            template = &rest[2..];
            continue;
        }
        let (column, after) = rest.strip_prefix('{')?.split_once('}').filter(|(name, _)| !name.contains('{'))?;
        pieces.extend([Piece::Text(before), Piece::Column(column)]);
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
}

impl Columns {
    /// The column that holds the prompt. A template's result is put in the first column of the last template, which every
    /// row must have.
    pub fn prompt_column(&self) -> Option<&str> {
        let of_template = || self.prompt_template.as_ref()?.parsed().last()?.iter().find_map(Piece::column);
        self.prompt.as_deref().or_else(of_template)
    }

    /// Without `needs_replies`, a prompt alone will do.
    pub(super) fn validate(&self, key: &str, needs_replies: bool, rules: &mut Rules) {
        if let Some(templates) = self.prompt_template.as_ref().map(PromptTemplates::parsed) {
            let has_columns = templates.iter().all(|pieces| pieces.iter().any(|piece| piece.column().is_some()));
            let rule = "must name a column, as in `{question}`, and write any other brace twice";
            rules.require(has_columns && !templates.is_empty(), &format!("{key}.prompt_template"), rule);
            rules.require(self.prompt.is_none(), key, "takes `prompt` or `prompt_template`, and not both");
        }
        let has_prompt = self.prompt.is_some() || self.prompt_template.is_some();
        let given = [&self.completion, &self.text, &self.messages, &self.chosen, &self.rejected].map(Option::is_some);
        let is_complete = match given {
            [true, false, false, false, false] => has_prompt,
            [false, true, false, false, false] | [false, false, true, false, false] => !has_prompt,
            [false, false, false, true, true] => true,
            [false, false, false, false, false] => has_prompt && !needs_replies,
            _ => false,
        };
        rules.require(
            is_complete,
            key,
            "needs `prompt` and `completion`, or `text` alone, or `messages` alone, or `chosen` and `rejected`",
        );
        rules.require(
            self.completion.is_none() || self.prompt_column() != self.completion.as_deref(),
            key,
            "names one column for both the prompt and the completion",
        );
        rules.require(
            self.chosen.is_none() || self.chosen != self.rejected,
            key,
            "names one column for both sides of a pair",
        );
    }
}
