//! Runs matmuls: hands their tasks to the threads, and gives each to its kernel.

use std::cell::RefCell;

use super::{
    operands::{Matmul, Mode, Output, Product, Task},
    panels::PACKING_SCRATCH,
    plan::{LONG_DOT, MAX_BLOCK_VALUES, Rectangle},
    tiled::Tiled,
};
use crate::cpu::{
    instructions::{Instructions, WithInstructions, dispatch, dispatch_with_bf16},
    parallel::for_each,
    simd::lanes,
    stored::StoredWeights,
    thread_pool::threads,
};

/// `bias + Σ products`, added in that order. A task adds all of them to its part of the result while that is in its
/// cache.
pub struct Sum<'a> {
    /// `[m, n]`
    pub size: [usize; 2],
    /// One row, or nothing.
    pub bias: &'a [f32],
    pub products: Vec<Product<'a>>,
}

impl<'a> From<Product<'a>> for Sum<'a> {
    fn from(product: Product<'a>) -> Self {
        let [m, _, n] = product.matmul.size;
        Self { size: [m, n], bias: &[], products: vec![product] }
    }
}

/// Returns each sum's result. The threads share them all out at once, and so wait for each other only once.
pub fn compute_sums(sums: &[Sum]) -> Vec<Vec<f32>> {
    let mut results: Vec<Vec<f32>> = sums.iter().map(|sum| Vec::with_capacity(sum.size[0] * sum.size[1])).collect();
    let outputs: Vec<_> =
        results.iter_mut().map(|result| Output { start: result.as_mut_ptr(), accumulate: false }).collect();
    run_sums(sums, &outputs);
    for (result, sum) in results.iter_mut().zip(sums) {
        // SAFETY: the tasks cover the result, and without `accumulate` each writes its part before reading any.
        unsafe { result.set_len(sum.size[0] * sum.size[1]) };
    }
    results
}

fn run_sums(sums: &[Sum], outputs: &[Output]) {
    let threads = threads();
    let mut tasks = Vec::with_capacity(threads * sums.len());
    let mut work = 0;
    for (sum, output) in sums.iter().zip(outputs) {
        let [m, n] = sum.size;
        assert!(sum.bias.is_empty() || sum.bias.len() == n, "the bias does not fit the sum");
        for product in &sum.products {
            let [rows, k, columns] = product.matmul.size;
            assert!([rows, columns] == sum.size, "a product does not fit the sum");
            product.check_operands();
            work += m * k * n;
        }
        // The deepest product takes the most time. But a weight that is stored by rows must be cut between its blocks.
        match sum.products.iter().max_by_key(|Product { matmul, .. }| (!matmul.right.transposed, matmul.size[1])) {
            Some(leading) => tasks.extend(leading.plan_tasks(threads, lanes()).map(|part| (sum, output, part))),
            None => tasks.push((sum, output, Rectangle { rows: 0..m, columns: 0..n })),
        }
    }
    // Each thread begins with a run of the tasks, which should have a like part of every sum.
    if sums.len() > 1 {
        tasks.sort_by_key(|(sum, _, part)| {
            let middle = part.columns.start.midpoint(part.columns.end);
            middle * threads / sum.size[1].max(1)
        });
    }
    for_each(tasks.into_iter(), work, |(sum, output, part)| sum.compute_part(*output, part));
}

impl Sum<'_> {
    fn compute_part(&self, mut output: Output, Rectangle { rows, columns }: Rectangle) {
        let is_empty = self.products.iter().all(|product| product.matmul.size[1] == 0);
        if !output.accumulate && (is_empty || !self.bias.is_empty()) {
            for row in rows.clone() {
                // SAFETY: these elements are this task's, and the bias has as many from its first column on.
                unsafe {
                    let first = output.start.add(row * self.size[1] + columns.start);
                    if self.bias.is_empty() {
                        first.write_bytes(0, columns.len());
                    } else {
                        first.copy_from_nonoverlapping(self.bias[columns.clone()].as_ptr(), columns.len());
                    }
                }
            }
            output.accumulate = true;
        }
        for &Product { matmul, mode } in &self.products {
            Task { matmul, mode, output, rows: rows.clone(), columns: columns.clone() }.run();
            output.accumulate |= matmul.size[1] > 0;
        }
    }
}

impl Matmul<'_> {
    /// Writes the product to `result`, or adds it, on this thread.
    pub fn compute_on_this_thread(self, result: &mut [f32], accumulate: bool) {
        Product::from(self).compute_on_this_thread(result, accumulate);
    }
}

impl Product<'_> {
    /// Returns the `[m, n]` result, computed on all cores.
    pub fn compute(self) -> Vec<f32> {
        compute_sums(&[self.into()]).remove(0)
    }

    /// Adds the product to `result`, on all cores.
    pub fn add_to(self, result: &mut [f32]) {
        run_sums(&[self.into()], &[self.output(result, true)]);
    }

    /// Writes the product to `result`, or adds it, on this thread.
    pub fn compute_on_this_thread(self, result: &mut [f32], accumulate: bool) {
        let Self { matmul, mode } = self;
        self.check_operands();
        let output = self.output(result, accumulate);
        Task { matmul, mode, output, rows: 0..matmul.size[0], columns: 0..matmul.size[2] }.run();
    }

    pub(super) fn output(self, result: &mut [f32], accumulate: bool) -> Output {
        let [m, _, n] = self.matmul.size;
        assert!(result.len() >= m * n, "the result is too small for the product");
        Output { start: result.as_mut_ptr(), accumulate }
    }
}

// Each thread keeps its buffer for packed panels and upcast weights from one task to the next.
thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });

/// Calls `work` with this thread's buffer, which begins at a cache line.
pub(super) fn with_scratch(work: impl FnOnce(&mut [f32])) {
    const ALIGNMENT: usize = 16;
    SCRATCH.with_borrow_mut(|scratch| {
        scratch.resize(MAX_BLOCK_VALUES + PACKING_SCRATCH + ALIGNMENT, 0.0);
        let aligned = scratch.as_ptr().align_offset(4 * ALIGNMENT).min(ALIGNMENT);
        work(&mut scratch[aligned..]);
    });
}

impl Task<'_> {
    fn run(&self) {
        if self.rows.is_empty() || self.columns.is_empty() || self.matmul.size[1] == 0 {
            return;
        }
        with_scratch(|scratch| match self.mode {
            Mode::Bf16 { .. } => dispatch_with_bf16(InBf16 { task: self, scratch }),
            _ => dispatch(InF32 { task: self, scratch }),
        });
    }
}

/// A task whose kernel multiplies in f32.
pub(super) struct InF32<'a> {
    pub task: &'a Task<'a>,
    pub scratch: &'a mut [f32],
}

impl WithInstructions for InF32<'_> {
    type Output = ();

    fn with<I: Instructions>(self, isa: I) {
        let Self { task, scratch } = self;
        if (Product { matmul: task.matmul, mode: task.mode }).uses_dot_products() {
            if let StoredWeights::F32(weight) = task.matmul.right.values
                && task.matmul.size[1] < LONG_DOT
            {
                isa.enable(
                    #[inline(always)]
                    || task.run_shallow_kernel(isa, weight),
                );
            } else if !task.try_streaming_kernel(isa) {
                isa.enable(
                    #[inline(always)]
                    || task.run_dot_kernel(isa, scratch),
                );
            }
            return;
        }
        if const { I::LANES == 16 } {
            // An adapter's rank would fill only part of a wide panel.
            match task.columns.len() {
                ..=16 => Tiled::<I, 1, false> { isa, task }.run(scratch),
                17..=32 => Tiled::<I, 2, false> { isa, task }.run(scratch),
                _ => Tiled::<I, 4, false> { isa, task }.run(scratch),
            }
        } else if const { I::LANES == 8 } {
            Tiled::<I, 2, false> { isa, task }.run(scratch);
        } else {
            Tiled::<I, 4, false> { isa, task }.run(scratch);
        }
    }
}

/// A task whose kernel multiplies in bf16.
pub(super) struct InBf16<'a> {
    pub task: &'a Task<'a>,
    pub scratch: &'a mut [f32],
}

impl WithInstructions for InBf16<'_> {
    type Output = ();

    fn with<I: Instructions>(self, isa: I) {
        let Self { task, scratch } = self;
        if const { I::LANES == 8 } {
            Tiled::<I, 2, true> { isa, task }.run(scratch);
        } else {
            Tiled::<I, 4, true> { isa, task }.run(scratch);
        }
    }
}
