//! The scan's forward pass. Each head goes through the prefix, and then through each stem and row with a copy of the
//! state before it.
//!
//! `crate::packing` describes the prefix, the stems and the rows, and `chunk.rs` defines a chunk's terms, such as M and
//! U. To sweep some tokens is to carry the state through their chunks in turn.

use std::ops::Range;

use super::{
    FinalState, Layer,
    arithmetic::multiply_add,
    chunk::{Chunk, chunks},
};
use crate::{
    cpu::{
        matmul::{Left, Right, Size},
        parallel::for_each,
    },
    direction::Direction,
};

/// The result of the forward pass.
pub struct Output {
    /// It is shaped like v.
    pub y: Vec<f32>,
    /// `[value heads, key size, value size]`. It is valid only if an initial state was given.
    pub final_state: Vec<f32>,
}

impl Layer<'_> {
    /// `states` has each head's initial state, for a packing of a single row. If it is empty, the scan begins with
    /// zeros and no final state is computed.
    pub fn forward(self, mut states: Vec<f32>) -> Output {
        let final_state = if states.is_empty() { FinalState::Unused } else { FinalState::Needed };
        states.resize(self.heads.value * self.state_size(), 0.0);

        let mut outputs = vec![Vec::new(); self.heads.value];
        let tasks = states.chunks_exact_mut(self.state_size()).zip(&mut outputs).enumerate();
        for_each(tasks, self.work(), |(head, (state, y))| {
            y.reserve(self.packing.tokens() * self.heads.value_size);
            HeadForward { layer: self, head, chunk: Chunk::default(), y }.run(state, final_state);
        });

        // Each value head has an output of its own, so none are summed. `join` adds skip·v to each.
        let group = 1;
        let y = self.join(outputs.iter().map(Vec::as_slice).collect(), group, Some(self.v));
        Output { y, final_state: states }
    }
}

/// The forward pass of one value head.
struct HeadForward<'a> {
    layer: Layer<'a>,
    head: usize,
    /// The buffers that each chunk uses in turn.
    chunk: Chunk,
    /// `[tokens, value size]`, up to the last token that has been swept.
    y: &'a mut Vec<f32>,
}

impl HeadForward<'_> {
    /// Sweeps every segment in the order in which they are stored. Only a single row can leave its final state.
    fn run(&mut self, shared_state: &mut [f32], final_state: FinalState) {
        let layer = self.layer;
        let packing = layer.packing;
        self.sweep(&(0..packing.prefix()), shared_state, FinalState::Needed);
        if let [only_row] = packing.rows() {
            self.sweep(only_row, shared_state, final_state);
            return;
        }

        // A child of the prefix, which is segment 0, is a stem with rows below it, or else a row.
        for child in packing.children(0) {
            let mut state = shared_state.to_vec();
            let rows: Vec<usize> = packing.children(child).collect();
            let final_state = if rows.is_empty() { FinalState::Unused } else { FinalState::Needed };
            self.sweep(layer.segment_tokens(child), &mut state, final_state);
            for row in rows {
                self.sweep(layer.segment_tokens(row), &mut state.clone(), FinalState::Unused);
            }
        }
    }

    /// Appends the output of a run of tokens that begins with `state`.
    fn sweep(&mut self, tokens: &Range<usize>, state: &mut [f32], final_state: FinalState) {
        let heads = self.layer.heads;
        let value_size = heads.value_size;
        let chunk = &mut self.chunk;
        for chunk_tokens in chunks(tokens) {
            chunk.prepare(self.layer, self.head, chunk_tokens, state, Direction::Forward);

            // Y = γ·Q·S₀ + M·U. The first `size` rows of the reads are γ·Q·S₀, and those of the scores are M.
            let size = chunk.size();
            let scores = Left::rows(&chunk.scores, size);
            let u = Right::rows(&chunk.u, value_size);
            multiply_add(scores, u, Size { m: size, k: size, n: value_size }, &mut chunk.reads);
            self.y.extend(&chunk.reads[..size * value_size]);

            let has_next_chunk = chunk.tokens.end < tokens.end;
            if final_state == FinalState::Needed || has_next_chunk {
                chunk.advance(heads, state);
            }
        }
    }
}
