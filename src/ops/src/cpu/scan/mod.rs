//! The scan on the CPU, with one task for each value head. `crate::scan` has the formulas, and the names here follow them.
//!
//! A head's state and one chunk's matrices fit in a core's cache. The tasks fill buffers of their own, and those of the
//! heads that share a key head are then summed in a fixed order.

mod arithmetic;
mod backward;
mod chunk;
mod forward;

use std::ops::Range;

use super::{
    parallel::fill_rows,
    simd::{add_scaled, vectorised},
};
use crate::{Packing, ScanHeads};

/// One layer's inputs, as in [`Scan`](crate::Scan).
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub heads: ScanHeads,
    /// The queries, `[tokens, key heads · key size]`, as are the keys.
    pub q: &'a [f32],
    pub k: &'a [f32],
    /// `[tokens, value heads · value size]`
    pub v: &'a [f32],
    /// The log-decays, `[tokens, value heads]`, as are the strengths β.
    pub g: &'a [f32],
    pub beta: &'a [f32],
    /// For each value head, the factor by which v is added to the output. It may be empty.
    pub skip: &'a [f32],
    pub packing: &'a Packing,
}

/// Whether anything reads the state that a run of tokens ends with. If nothing does, it is not computed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FinalState {
    Needed,
    Unused,
}

impl<'a> Layer<'a> {
    fn state_size(self) -> usize {
        self.heads.key_size * self.heads.value_size
    }

    /// A measure of the layer's arithmetic, for `for_each`.
    fn work(self) -> usize {
        self.packing.tokens() * self.heads.value * self.state_size()
    }

    fn segment_tokens(self, segment: usize) -> &'a Range<usize> {
        &self.packing.segments()[segment].tokens
    }

    /// One token's part for the value head `head` of a matrix that is shaped like k.
    fn key_row(self, all: &[f32], token: usize, head: usize) -> &[f32] {
        let key_head = head / self.heads.group();
        &all[(token * self.heads.key + key_head) * self.heads.key_size..][..self.heads.key_size]
    }

    /// One token's part for `head` of a matrix that is shaped like v.
    fn value_row(self, all: &[f32], token: usize, head: usize) -> &[f32] {
        &all[(token * self.heads.value + head) * self.heads.value_size..][..self.heads.value_size]
    }

    /// Joins `parts`, a `[tokens, size]` for each value head, as `[tokens, heads / group · size]`: each `group` of
    /// neighbouring heads is summed. If there is a `skip_input`, shaped like v, each head adds its skip times that.
    fn join(self, parts: Vec<&[f32]>, group: usize, skip_input: Option<&[f32]>) -> Vec<f32> {
        let tokens = self.packing.tokens();
        let size = parts[0].len() / tokens.max(1);
        let width = parts.len() / group * size;

        let [joined] = fill_rows(tokens, [width], |token, [row]| {
            vectorised!(for (head, part) in parts.iter().enumerate() {
                let sum = &mut row[head / group * size..][..size];
                add_scaled(sum, 1.0, &part[token * size..]);
                if let Some(skip_input) = skip_input
                    && let Some(&factor) = self.skip.get(head)
                {
                    add_scaled(sum, factor, self.value_row(skip_input, token, head));
                }
            });
        });
        joined
    }
}
