//! Runs a matmul: hands its tasks to the threads, and picks each task's kernel for the processor's vector width.

use std::cell::RefCell;

use pulp::{Simd, WithSimd};

use super::{
    dot::STREAMS,
    operands::{Matmul, Output, Task},
    plan::{BLOCK_ALIGN, MAX_BLOCK_DEPTH, MAX_BLOCK_VALUES, MAX_DOT_ROWS, strip_width},
};
use crate::cpu::{parallel::for_each, simd::lanes, thread_pool::threads};

impl Matmul<'_> {
    /// Returns the `[m, n]` result, computed on all cores.
    pub fn compute(self) -> Vec<f32> {
        let count = self.size[0] * self.size[2];
        if self.size[1] == 0 {
            return vec![0.0; count];
        }
        let mut result = Vec::with_capacity(count);
        self.run(Output { start: result.as_mut_ptr(), accumulate: false }, threads());
        // SAFETY: the tasks cover the result, and without `accumulate` each writes its part before reading any.
        unsafe { result.set_len(count) };
        result
    }

    /// Adds the product to `result`, on all cores.
    pub fn add_to(self, result: &mut [f32]) {
        self.run(self.output(result, true), threads());
    }

    /// Writes the product to `result`, or adds it, on this thread.
    pub fn compute_on_this_thread(self, result: &mut [f32], accumulate: bool) {
        self.run(self.output(result, accumulate), 1);
    }

    pub(super) fn output(self, result: &mut [f32], accumulate: bool) -> Output {
        assert!(result.len() >= self.size[0] * self.size[2], "the result is too small for the product");
        Output { start: result.as_mut_ptr(), accumulate }
    }

    fn run(self, output: Output, threads: usize) {
        let (output, [m, k, n]) = (&output, self.size);
        // With very few rows a matmul is bound by memory, and takes as long as one with `MAX_DOT_ROWS` rows.
        let work = if threads > 1 { m.max(MAX_DOT_ROWS) * k * n } else { 0 };
        for_each(self.plan_tasks(threads, strip_width(lanes())), work, |(rows, columns)| {
            pulp::Arch::new().dispatch(Task { matmul: self, output: *output, rows, columns });
        });
    }
}

// Each thread keeps its buffer for packed panels and upcast weights from one task to the next.
thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut scratch = SCRATCH.take();
        let needed = (MAX_BLOCK_VALUES + 8 * MAX_BLOCK_DEPTH + MAX_BLOCK_VALUES / BLOCK_ALIGN)
            .max(STREAMS * self.matmul.size[1])
            + 16;
        scratch.resize(scratch.len().max(needed), 0.0);
        let aligned = scratch.as_ptr().align_offset(64).min(16);
        let buffer = &mut scratch[aligned..];
        match (S::F32_LANES, self.columns.len()) {
            _ if self.matmul.uses_dot_kernel() => self.run_dot_kernel(simd, buffer),
            // An adapter's rank would fill only part of a wide panel.
            (16, ..=16) => self.run_tiled_kernel::<S, 1>(simd, buffer),
            (16, ..=32) | (8, _) => self.run_tiled_kernel::<S, 2>(simd, buffer),
            _ => self.run_tiled_kernel::<S, 4>(simd, buffer),
        }
        SCRATCH.set(scratch);
    }
}
