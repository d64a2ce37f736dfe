//! A conversation that a viewer wants a reply to, and the replies so far.

use serde::{Deserialize, Serialize};

use super::preview::Reply;

/// The worker replies to this, and again whenever the mix changes while the Chat view is on screen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChatRequest {
    /// Identifies the conversation. It is unique among all viewers.
    pub id: u64,
    /// The user's messages and the replies in turn. The last is the user's.
    pub texts: Vec<String>,
    /// Whether the base model is to reply too.
    pub with_base: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChatReplies {
    /// The id of the request that these replies answer.
    pub id: u64,
    pub mix: Reply,
    pub base: Reply,
    /// Whether the mix's reply was cut off before its end.
    pub is_cut: bool,
    pub failure: Option<String>,
}
