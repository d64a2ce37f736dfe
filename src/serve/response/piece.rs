//! Defines [`Piece`], a stretch of one of a response's choices.

use crate::{data::ReplyParts, infer::Finish, ops::Picked};

#[derive(Default)]
pub struct Piece {
    /// The index of its choice.
    pub index: usize,
    pub parts: ReplyParts,
    /// The tokens whose log-probabilities are reported.
    pub tokens: Vec<Picked>,
    /// It is set if the choice ends here.
    pub finish: Option<Finish>,
}

impl Piece {
    pub fn is_empty(&self) -> bool {
        self.parts == ReplyParts::default() && self.tokens.is_empty() && self.finish.is_none()
    }

    pub fn append(&mut self, next: Self) {
        self.parts.reasoning += &next.parts.reasoning;
        self.parts.content += &next.parts.content;
        self.parts.tool_calls.extend(next.parts.tool_calls);
        self.tokens.extend(next.tokens);
        self.finish = next.finish;
    }

    /// A reply's calls all come in its last piece.
    pub fn finish_reason(&self) -> Option<&'static str> {
        Some(self.finish?.reason(&self.parts))
    }
}
