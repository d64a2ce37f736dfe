//! Defines the probable mistakes that are noticed in a row while it is encoded.

use serde::{Deserialize, Serialize};

/// A probable mistake in a row. The row is still trained as it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowIssue {
    /// A trained reply is blank.
    EmptyReply,
    /// The text has a BOS or stop token of its own, and was given a second.
    #[serde(rename = "doubled_end")]
    DuplicateBosOrStop,
    /// The conversation opens with a reply for which the template can render no prompt, so that reply is not trained.
    #[serde(rename = "unprompted_reply")]
    ReplyWithoutPrompt,
    /// A pair's two replies are the same.
    EqualSides,
    /// They differ only after `max_seq_length`.
    EqualAfterCut,
}
