//! Runs matmuls: hands their tasks to the threads, and gives each to its kernel.
//!
//! The product is `[m, k]` times `[k, n]`, and `operands.rs` defines it and its `Task`. `mod.rs` says what each kernel
//! is for. `isa` is the instruction set, whose vectors have `I::LANES` f32 values.
//! A product's *depth* is `k`. A *panel* is a few columns of the weight, copied in the order that `Tiled` reads them.

use std::cell::RefCell;

use super::{
    operands::{Matmul, Mode, Output, Product, Size, Store, Task},
    panels::PACKING_SCRATCH,
    plan::{LONG_DOT, MAX_BLOCK_VALUES, Rectangle},
    tiled::Tiled,
};
use crate::cpu::{
    blocks::Attempt,
    instructions::{Instructions, WithInstructions, dispatch, dispatch_with_bf16},
    parallel::for_each,
    simd::lanes,
    stored::StoredWeights,
    thread_pool::threads,
};

/// `bias + Σ products`, added in that order. A task adds all of them to its part of the result while that is in its
/// cache.
pub struct Sum<'a> {
    pub rows: usize,
    pub columns: usize,
    /// One row, or nothing.
    pub bias: &'a [f32],
    /// Each gives `[rows, columns]`.
    pub products: Vec<Product<'a>>,
}

impl<'a> From<Product<'a>> for Sum<'a> {
    fn from(product: Product<'a>) -> Self {
        let Size { m, n, .. } = product.matmul.size;
        Self { rows: m, columns: n, bias: &[], products: vec![product] }
    }
}

/// Returns each sum's result. The threads share them all out at once, and so wait for each other only once.
pub fn compute_sums(sums: &[Sum]) -> Vec<Vec<f32>> {
    let mut results: Vec<Vec<f32>> = sums.iter().map(|sum| Vec::with_capacity(sum.rows * sum.columns)).collect();
    let outputs: Vec<_> =
        results.iter_mut().map(|result| Output { start: result.as_mut_ptr(), accumulate: false }).collect();
    run_sums(sums, &outputs);

    for (result, sum) in results.iter_mut().zip(sums) {
        // SAFETY: the tasks cover the result, and without `accumulate` each writes its part before reading any.
        unsafe { result.set_len(sum.rows * sum.columns) };
    }
    results
}

/// Cuts each sum into tasks, and runs them all. Each sum goes to the output with the same index.
fn run_sums(sums: &[Sum], outputs: &[Output]) {
    let threads = threads();
    let mut parts = Vec::with_capacity(threads * sums.len());
    let mut work = 0;
    for (sum, output) in sums.iter().zip(outputs) {
        sum.check_operands();
        work += sum.multiply_adds();

        // A sum that is only a bias is one task.
        let Some(leading) = sum.leading_product() else {
            let rectangle = Rectangle { rows: 0..sum.rows, columns: 0..sum.columns };
            parts.push(SumPart { sum, output, rectangle });
            continue;
        };
        for rectangle in leading.plan_tasks(threads, lanes()) {
            parts.push(SumPart { sum, output, rectangle });
        }
    }

    // Each thread begins with its own stretch of the list. Sorting gives that stretch an equal part of every sum.
    if sums.len() > 1 {
        parts.sort_by_key(|part| part.preferred_thread(threads));
    }
    for_each(parts.into_iter(), work, SumPart::compute);
}

impl<'a> Sum<'a> {
    /// Panics unless the bias and the products fit the result, and are as the kernels rely on them to be.
    fn check_operands(&self) {
        assert!(self.bias.is_empty() || self.bias.len() == self.columns, "the bias does not fit the sum");
        for product in &self.products {
            let Size { m, n, .. } = product.matmul.size;
            assert!(m == self.rows && n == self.columns, "a product does not fit the sum");
            product.check_operands();
        }
    }

    fn multiply_adds(&self) -> usize {
        self.products.iter().map(|product| self.rows * product.matmul.size.k * self.columns).sum()
    }

    /// The product whose plan they all follow. It is one whose weight is stored by rows if there is any, since such a
    /// weight may be cut only between its quantised blocks. Among equals it is the deepest, which takes the most time.
    fn leading_product(&self) -> Option<&Product<'a>> {
        self.products.iter().max_by_key(|product| {
            let is_by_rows = !product.matmul.right.transposed;
            (is_by_rows, product.matmul.size.k)
        })
    }
}

/// The rectangle of a sum that one thread computes.
struct SumPart<'a> {
    sum: &'a Sum<'a>,
    output: &'a Output,
    rectangle: Rectangle,
}

impl SumPart<'_> {
    /// The thread that would have its middle column if each had an equal share of the sum's columns.
    fn preferred_thread(&self, threads: usize) -> usize {
        let columns = &self.rectangle.columns;
        let middle = columns.start.midpoint(columns.end);
        middle * threads / self.sum.columns.max(1)
    }

    fn compute(self) {
        let mut output = *self.output;
        let has_no_depth = self.sum.products.iter().all(|product| product.matmul.size.k == 0);
        // With no bias to start from, the first product that has any depth overwrites the result, and the others add.
        // A product with `k` = 0 writes nothing, so if all are such, the result must be zeroed here.
        let needs_initial_values = has_no_depth || !self.sum.bias.is_empty();
        if !output.accumulate && needs_initial_values {
            self.write_bias();
            output.accumulate = true;
        }

        let Rectangle { rows, columns } = &self.rectangle;
        for &Product { matmul, mode } in &self.sum.products {
            Task { matmul, mode, output, rows: rows.clone(), columns: columns.clone() }.run();
            if matmul.size.k > 0 {
                output.accumulate = true;
            }
        }
    }

    /// Fills the rectangle with the bias, or with zeros if there is none.
    fn write_bias(&self) {
        let Rectangle { rows, columns } = &self.rectangle;
        let bias = self.sum.bias;
        for row in rows.clone() {
            // SAFETY: these elements are this task's, and the bias has as many from its first column on.
            unsafe {
                let first = self.output.start.add(row * self.sum.columns + columns.start);
                if bias.is_empty() {
                    first.write_bytes(0, columns.len());
                } else {
                    first.copy_from_nonoverlapping(bias[columns.clone()].as_ptr(), columns.len());
                }
            }
        }
    }
}

impl Matmul<'_> {
    /// Writes the product to `result`, or adds it, on this thread.
    pub fn compute_on_this_thread(self, result: &mut [f32], store: Store) {
        Product::from(self).compute_on_this_thread(result, store);
    }
}

impl Product<'_> {
    /// Returns the `[m, n]` result, computed on all cores.
    pub fn compute(self) -> Vec<f32> {
        compute_sums(&[self.into()]).remove(0)
    }

    /// Adds the product to `result`, on all cores.
    pub fn add_to(self, result: &mut [f32]) {
        run_sums(&[self.into()], &[self.output(result, Store::Add)]);
    }

    /// Writes the product to `result`, or adds it, on this thread.
    pub fn compute_on_this_thread(self, result: &mut [f32], store: Store) {
        let Self { matmul, mode } = self;
        self.check_operands();
        let output = self.output(result, store);
        Task { matmul, mode, output, rows: 0..matmul.size.m, columns: 0..matmul.size.n }.run();
    }

    pub(super) fn output(self, result: &mut [f32], store: Store) -> Output {
        let Size { m, n, .. } = self.matmul.size;
        assert!(result.len() >= m * n, "the result is too small for the product");
        Output { start: result.as_mut_ptr(), accumulate: store == Store::Add }
    }
}

// Each thread keeps its buffer for packed panels and upcast weights from one task to the next.
thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });

/// Calls `work` with this thread's buffer, which begins at a cache line.
pub(super) fn with_scratch(work: impl FnOnce(&mut [f32])) {
    /// A cache line, in f32 values of four bytes each.
    const ALIGNMENT: usize = 16;
    SCRATCH.with_borrow_mut(|scratch| {
        scratch.resize(MAX_BLOCK_VALUES + PACKING_SCRATCH + ALIGNMENT, 0.0);
        // `align_offset` is allowed to give up and return `usize::MAX`, which would cost only speed here.
        let aligned = scratch.as_ptr().align_offset(4 * ALIGNMENT).min(ALIGNMENT);
        work(&mut scratch[aligned..]);
    });
}

impl Task<'_> {
    fn run(&self) {
        if self.rows.is_empty() || self.columns.is_empty() || self.matmul.size.k == 0 {
            return;
        }
        with_scratch(|scratch| match self.mode {
            Mode::Bf16 { .. } => dispatch_with_bf16(InBf16 { task: self, scratch }),
            _ => dispatch(InF32 { task: self, scratch }),
        });
    }

    /// Runs whichever of the kernels that compute dot products suits this task.
    fn run_dot_products<I: Instructions>(&self, isa: I, scratch: &mut [f32]) {
        if let StoredWeights::F32(weight) = self.matmul.right.values
            && self.matmul.size.k < LONG_DOT
        {
            isa.enable(
                #[inline(always)]
                || self.run_shallow_kernel(isa, weight),
            );
            return;
        }
        if self.try_streaming_kernel(isa) == Attempt::Done {
            return;
        }
        isa.enable(
            #[inline(always)]
            || self.run_dot_kernel(isa, scratch),
        );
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
        let product = Product { matmul: task.matmul, mode: task.mode };
        if product.uses_dot_products() {
            task.run_dot_products(isa, scratch);
            return;
        }

        // `Tiled` takes a panel's width in vectors, and `false` for f32. AVX2 (8 lanes) has registers for only two.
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
        // `Tiled` takes a panel's width in vectors, and `true` for bf16. AVX2 (8 lanes) has registers for only two.
        if const { I::LANES == 8 } {
            Tiled::<I, 2, true> { isa, task }.run(scratch);
        } else {
            Tiled::<I, 4, true> { isa, task }.run(scratch);
        }
    }
}
