//! Defines a token sequence with its loss mask. The mask is kept in the top bits of each id, so a dataset takes four
//! bytes a token.

use std::ops::Range;

/// A borrowed sequence of token ids, each of which may have the [`TRAINED`] flag.
#[derive(Clone, Copy)]
pub struct Sequence<'a>(pub(super) &'a [u32]);

/// The bit that is set in a token's id if the loss is computed on that token.
pub(super) const TRAINED: u32 = 1 << 31;
/// The bit that is also set if the token is in a prompt, and is trained only because of `train_on_inputs`.
pub(super) const INPUT: u32 = 1 << 30;
pub(super) const FLAGS: u32 = TRAINED | INPUT;

impl<'a> Sequence<'a> {
    pub fn len(self) -> usize {
        self.0.len()
    }

    /// The token ids without their flags.
    pub fn ids(self) -> Vec<u32> {
        self.0.iter().map(|token| token & !FLAGS).collect()
    }

    pub fn id(self, position: usize) -> u32 {
        self.0[position] & !FLAGS
    }

    pub fn is_trained(self, position: usize) -> bool {
        self.0[position] & TRAINED != 0
    }

    /// The positions of the trained tokens, in order.
    pub fn trained(self) -> impl DoubleEndedIterator<Item = usize> + 'a {
        (0..self.len()).filter(move |&position| self.is_trained(position))
    }

    /// The positions that generation should reproduce: the last run of trained tokens. A text row is trained from its
    /// start, so for one of those it is the second half.
    pub fn reply(self) -> Range<usize> {
        let last_of_reply = (0..self.len()).rfind(|&position| self.is_in_reply(position));
        let end = last_of_reply.map_or(self.len(), |last| last + 1);

        let last_of_prompt = (0..end).rfind(|&position| !self.is_in_reply(position));
        let start = last_of_prompt.map_or(0, |last| last + 1);

        // A sequence's first token is never trained, so a text that is trained from its start has a `start` of 1.
        let has_no_prompt = start <= 1;
        if has_no_prompt { end.div_ceil(2)..end } else { start..end }
    }

    /// Whether anything comes before its last reply. In a plain text, nothing does.
    ///
    /// The first token is never trained, so it is not taken for a prompt.
    pub fn has_prompt(self) -> bool {
        self.replies().last().is_some_and(|reply| reply.start > 1)
    }

    /// Its start, up to the end of the reply that has `count` others after it. It is whole if there is no such reply.
    pub fn without_last_replies(self, count: usize) -> Self {
        match self.replies().iter().nth_back(count) {
            Some(reply) => Self(&self.0[..reply.end]),
            None => self,
        }
    }

    /// The ids before its first trained token.
    pub fn first_prompt(self) -> Vec<u32> {
        Self(&self.0[..self.first_prompt_length()]).ids()
    }

    pub(super) fn first_prompt_length(self) -> usize {
        self.trained().next().unwrap_or(self.len())
    }

    pub(super) fn to_owned(self) -> OwnedSequence {
        OwnedSequence(self.0.into())
    }

    /// A copy that ends with these trained tokens in place of its last reply.
    pub(super) fn with_last_reply(self, reply: &[u32]) -> OwnedSequence {
        let start = self.replies().last().map_or(self.len(), |last| last.start);
        let mut tokens = self.0[..start].to_vec();
        tokens.extend(reply.iter().map(|id| id | TRAINED));
        OwnedSequence(tokens)
    }

    /// The positions of each of its replies, in order.
    pub(super) fn replies(self) -> Vec<Range<usize>> {
        let mut replies: Vec<Range<usize>> = Vec::new();
        for position in (0..self.len()).filter(|&position| self.is_in_reply(position)) {
            match replies.last_mut() {
                Some(reply) if reply.end == position => reply.end += 1,
                _ => replies.push(position..position + 1),
            }
        }
        replies
    }

    /// Whether a token is trained, and not only because of `train_on_inputs`.
    pub(super) fn is_in_reply(self, position: usize) -> bool {
        self.0[position] & FLAGS == TRAINED
    }
}

/// A sequence that is in no dataset.
#[derive(Clone)]
pub struct OwnedSequence(Vec<u32>);

impl OwnedSequence {
    /// A prompt, which must not be empty, and the trained tokens after it.
    pub fn new(prompt: &[u32], trained: &[u32]) -> Self {
        Self(prompt.iter().copied().chain(trained.iter().map(|id| id | TRAINED)).collect())
    }

    /// A copy that has `start`, which is not trained, in place of its first `count` tokens.
    pub(super) fn with_start(&self, count: usize, start: &[u32]) -> Self {
        Self([start, &self.0[count..]].concat())
    }

    pub fn as_sequence(&self) -> Sequence<'_> {
        Sequence(&self.0)
    }
}
