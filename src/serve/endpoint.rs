//! The two endpoints that generate, and what differs between their requests.

/// The most tokens in a chat's reply if the request sets no limit.
const DEFAULT_CHAT_TOKENS: usize = 4096;
/// The most tokens in a text's completion if the request sets no limit, as in OpenAI's API.
const DEFAULT_TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Text,
}

impl Endpoint {
    /// The field that holds the prompt.
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Text => "prompt",
        }
    }

    pub fn default_max_tokens(self) -> usize {
        match self {
            Self::Chat => DEFAULT_CHAT_TOKENS,
            Self::Text => DEFAULT_TEXT_TOKENS,
        }
    }
}
