//! The matmul kernel for one or two rows, which is bound by memory.
//!
//! It reads several rows of the weight at once, decodes each block into registers, and multiplies it there.
//!
//! The product is `[m, k]` times `[k, n]`, and `operands.rs` defines it and its `Task`. A row of the weight is a column
//! of the right operand, and a block is 32 of its values, as in `blocks.rs`. `isa` is the instruction set, whose
//! vectors have `I::LANES` f32 values.

use std::ops::Range;

use pulp::Simd;

use super::operands::{Matmul, Task};
use crate::cpu::{
    blocks::{Attempt, Blocks, WithBlocks},
    instructions::{BLOCK, Block, Instructions, Vector},
    stored::{CACHE_LINE, prefetch},
};

/// How many rows of the weight are read at once. One core gets more bandwidth from several streams than from one.
const STREAMS: usize = 4;
/// How many bytes ahead of the current block are prefetched.
const PREFETCH_DISTANCE: usize = 768;

/// A way to multiply a block of weights by a block of activations.
pub(super) trait Multiplier<I: Instructions, B> {
    /// The form in which it takes the activations.
    type Input;

    /// Adds the products with block `index` of `weights` to `sums`, spread over the lanes in any way.
    fn multiply_add(&self, weights: B, index: usize, x: &Self::Input, sums: Vector<I>) -> Vector<I>;
}

/// Multiplies the decoded weights in f32.
struct ByFloats<I>(I);

impl<I: Instructions, B: Blocks> Multiplier<I, B> for ByFloats<I> {
    type Input = Block;

    #[inline(always)]
    fn multiply_add(&self, weights: B, index: usize, x: &Block, sums: Vector<I>) -> Vector<I> {
        let simd = self.0.simd();
        let decoded = weights.decode(self.0, index);
        let decoded = <I::Simd>::as_simd_f32s(&decoded).0;
        let x = <I::Simd>::as_simd_f32s(x).0;
        // The block is summed by itself, so that it need not wait for the one before.
        let mut products = simd.mul_f32s(x[0], decoded[0]);
        for v in 1..BLOCK / I::LANES {
            products = simd.mul_add_e_f32s(x[v], decoded[v], products);
        }
        match weights.scale(index) {
            Some(scale) => simd.mul_add_e_f32s(products, simd.splat_f32s(scale), sums),
            None => simd.add_f32s(products, sums),
        }
    }
}

impl Task<'_> {
    /// Runs the streaming kernel if the task suits it.
    pub(super) fn try_streaming_kernel<I: Instructions>(&self, isa: I) -> Attempt {
        // Without vectors it would not be bound by memory.
        if const { I::LANES == 1 } {
            return Attempt::Unsuitable;
        }

        let Matmul { right, size, .. } = self.matmul;
        let has_whole_blocks =
            size.k.is_multiple_of(BLOCK) && right.stride.is_multiple_of(BLOCK) && right.first.is_multiple_of(BLOCK);
        if !has_whole_blocks {
            return Attempt::Unsuitable;
        }

        match size.m {
            1 => Streaming::<I, 1> { isa, task: self }.try_run(),
            2 => Streaming::<I, 2> { isa, task: self }.try_run(),
            _ => Attempt::Unsuitable,
        }
    }
}

/// A task of `R` rows whose `k` is a whole number of blocks.
pub(super) struct Streaming<'a, I, const R: usize> {
    pub isa: I,
    pub task: &'a Task<'a>,
}

impl<I: Instructions, const R: usize> WithBlocks for Streaming<'_, I, R> {
    fn with<B: Blocks>(self, weight: B) {
        self.isa.enable(
            #[inline(always)]
            || self.run(ByFloats(self.isa), weight, self.rows()),
        );
    }
}

impl<'a, I: Instructions, const R: usize> Streaming<'a, I, R> {
    /// Multiplies by integers if it may, and otherwise in f32, by way of [`WithBlocks::with`] above.
    fn try_run(self) -> Attempt {
        #[cfg(target_arch = "x86_64")]
        if self.try_integers() == Attempt::Done {
            return Attempt::Done;
        }
        self.task.matmul.right.values.try_with_blocks(self)
    }

    /// The task's rows of the left operand, in blocks.
    #[inline(always)]
    pub(super) fn rows(&self) -> [&'a [Block]; R] {
        let Matmul { left, size, .. } = self.task.matmul;
        std::array::from_fn(|r| left.values[(self.task.rows.start + r) * left.row_stride..][..size.k].as_chunks().0)
    }

    /// Computes the task's part of the result. `rows` is the left operand, in the form that `multiplier` takes.
    #[inline(always)]
    pub(super) fn run<M: Multiplier<I, B>, B: Blocks>(&self, multiplier: M, weight: B, rows: [&[M::Input]; R]) {
        let Self { isa, task } = *self;
        let Matmul { right, size, .. } = task.matmul;
        let blocks = size.k / BLOCK;
        let rows = rows.map(|row| &row[..blocks]);

        // Each stream reads its own share of the columns from end to end, so that its addresses only ever rise.
        let share = task.columns.len().div_ceil(STREAMS);
        for first in task.columns.start..task.columns.start + share {
            let mut streams = [weight; STREAMS];
            for (s, stream) in streams.iter_mut().enumerate() {
                // A stream that has run out of columns repeats the last one. Those sums are not stored.
                let column = (first + s * share).min(task.columns.end - 1);
                *stream = weight.part(right.line_start(column), blocks);
            }

            let mut sums = [[isa.simd().splat_f32s(0.0); STREAMS]; R];
            // The streams take turns with one block each. If decoding needs many registers, there is only one turn, of
            // all the blocks. The four calls are written out, since in a loop the compiler keeps the sums in memory.
            let blocks_per_turn = if B::NEEDS_MANY_REGISTERS { blocks } else { 1 };
            for turn in 0..blocks / blocks_per_turn {
                // In both cases a turn's number is also the index of its first block.
                let indices = turn..turn + blocks_per_turn;
                Self::add_blocks::<M, B, 0>(&multiplier, &streams, &rows, indices.clone(), &mut sums);
                Self::add_blocks::<M, B, 1>(&multiplier, &streams, &rows, indices.clone(), &mut sums);
                Self::add_blocks::<M, B, 2>(&multiplier, &streams, &rows, indices.clone(), &mut sums);
                Self::add_blocks::<M, B, 3>(&multiplier, &streams, &rows, indices, &mut sums);
            }

            for (r, sums) in sums.into_iter().enumerate() {
                for (s, total) in isa.sum_each(sums).into_iter().enumerate() {
                    let column = first + s * share;
                    if column < task.columns.end {
                        task.store_sums(task.rows.start + r, column, &[total], task.output.accumulate);
                    }
                }
            }
        }
    }

    /// Multiplies some blocks of stream `S` by every row.
    #[inline(always)]
    fn add_blocks<M: Multiplier<I, B>, B: Blocks, const S: usize>(
        multiplier: &M,
        streams: &[B; STREAMS],
        rows: &[&[M::Input]; R],
        indices: Range<usize>,
        sums: &mut [[Vector<I>; STREAMS]; R],
    ) {
        for index in indices {
            for line in 0..B::BYTES.div_ceil(CACHE_LINE) {
                prefetch(streams[S].address().wrapping_add(index * B::BYTES + line * CACHE_LINE + PREFETCH_DISTANCE));
            }
            for r in 0..R {
                sums[r][S] = multiplier.multiply_add(streams[S], index, &rows[r][index], sums[r][S]);
            }
        }
    }
}
