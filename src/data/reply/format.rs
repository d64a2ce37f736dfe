//! Defines [`ReplyFormat`], the markers with which a family of models sets the parts of a reply apart.

use serde::{Deserialize, Serialize};

use super::{call_format::CallFormat, markers::pieces};
use crate::model::{SpecialToken, Tokenizer};

/// What is written around reasoning, with its white space.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thought {
    pub open: String,
    pub close: String,
}

impl Thought {
    /// The tags that data sets use, whichever model they are for.
    pub fn usual() -> Self {
        Self { open: "<think>\n".into(), close: "\n</think>\n\n".into() }
    }
}

/// What a prompt has already written of the reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PromptEnd {
    /// Nothing, so it is for the model to choose.
    #[default]
    TurnStart,
    /// The reply begins as reasoning.
    OpenThought,
    /// An empty thought, which is how templates turn thinking off.
    ClosedThought,
}

/// The markers of a reply. The default has none, so that all of a text is content.
#[derive(Clone, Debug, Default)]
pub struct ReplyFormat {
    /// The ways to mark reasoning: the family's, if it has one, and then the [usual](Thought::usual).
    pub thoughts: Vec<Thought>,
    /// What stands before the content, such as `<|channel|>final<|message|>`. In most families that is nothing.
    pub content_header: String,
    /// `None` if the model cannot call tools.
    pub calls: Option<CallFormat>,
    /// The special tokens within the markers. No other special token is ever a part of a reply's text.
    pub marker_tokens: Vec<SpecialToken>,
}

impl ReplyFormat {
    pub fn new(
        of_family: Option<Thought>,
        content_header: String,
        calls: Option<CallFormat>,
        tokenizer: &Tokenizer,
    ) -> Self {
        let thoughts: Vec<_> = of_family.into_iter().chain([Thought::usual()]).collect();
        let format = Self { thoughts, content_header, calls, marker_tokens: Vec::new() };

        let markers = format.markers();
        let mut marker_tokens = tokenizer.special_tokens();
        marker_tokens.retain(|token| markers.iter().any(|marker| marker.contains(&token.text)));
        Self { marker_tokens, ..format }
    }

    /// The format of a model that has no chat template.
    pub fn without_template(tokenizer: &Tokenizer) -> Self {
        Self::new(None, String::new(), None, tokenizer)
    }

    /// The way in which the model is expected to mark its reasoning.
    pub fn thought(&self) -> Option<&Thought> {
        self.thoughts.first()
    }

    /// Whether the family has markers for reasoning, and not only the usual ones that any model can learn.
    pub fn has_thought_of_family(&self) -> bool {
        self.thoughts.len() > 1
    }

    /// All its fixed texts.
    fn markers(&self) -> Vec<&str> {
        let mut markers = vec![self.content_header.as_str()];
        for thought in &self.thoughts {
            markers.extend([thought.open.as_str(), &thought.close]);
        }
        markers.extend(self.calls.iter().flat_map(CallFormat::markers));
        markers
    }

    /// The tags within its markers, such as `<think>` and `[ARGS]`.
    pub fn tags(&self) -> Vec<&str> {
        let is_tag = |piece: &&str| piece.len() > 2 && piece.starts_with(['<', '[']);
        self.markers().into_iter().flat_map(pieces).filter(is_tag).collect()
    }

    pub fn end_of(&self, prompt: &str) -> PromptEnd {
        let Some(thought) = self.thought() else { return PromptEnd::TurnStart };
        let prompt = prompt.trim_end();
        // Where each part is a message of its own, a thought ends just as a prompt does: by starting the next message.
        let has_headers = !self.content_header.trim().is_empty();

        if prompt.ends_with(thought.open.trim()) {
            PromptEnd::OpenThought
        } else if prompt.ends_with(thought.close.trim()) && !has_headers {
            PromptEnd::ClosedThought
        } else {
            PromptEnd::TurnStart
        }
    }

    /// If every part begins with a header that says what it is, the marker at which all such headers end.
    pub(super) fn header_end(&self) -> Option<&str> {
        let last = pieces(self.content_header.trim()).last()?;
        let ends_every_header = self.thought()?.open.trim_end().ends_with(last);
        if ends_every_header { Some(last) } else { None }
    }
}
