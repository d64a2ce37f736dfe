//! The matrix product: f32 activations by weights in any stored format.
//!
//! A general library would need each weight widened to f32 first, which doubles the memory that generation reads.
//! Here a task widens one block of the right-hand side into panels that stay in its L2 cache, and sweeps the rows of
//! the left-hand side over them six at a time, straight from where they lie.

use std::{cell::RefCell, ops::Range};

use pulp::{Simd, WithSimd};

use super::{
    crew::threads,
    simd::lanes,
    stored::{Stored, prefetch},
    threads::for_each,
};

/// Rows in a tile. Six rows of two vectors are twelve sums, which with three operands fill AVX2's sixteen registers.
/// AVX-512 and NEON have thirty-two, and take six rows of four.
const TILE: usize = 6;
/// Blocks begin at multiples of this, and so are whole blocks of a quantised weight.
const ALIGN: usize = 32;
/// The most rows of the right-hand side in one block, and the most values.
const DEPTH: usize = 768;
const BLOCK: usize = 56 * 1024;
/// Building a panel takes about as long as sweeping this many tiles over it.
const PACKING: usize = 4;
/// Values in a cache line.
const LINE: usize = 16;
/// Up to this many rows, dot products with the stored rows beat building panels.
const FEW: usize = 4;
/// One core gets more from memory by reading in several places at once, and asking this many values ahead.
const STREAMS: usize = 4;
const AHEAD: usize = 512;

/// Tasks take columns in strips of this many, which are whole panels.
const fn strip(lanes: usize) -> usize {
    if lanes >= 16 { 4 * lanes } else { ALIGN }
}

/// A matrix whose element (i, j) lies at `i·row_stride + j·column_stride`.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub values: &'a [f32],
    pub row_stride: usize,
    pub column_stride: usize,
}

/// A matrix whose rows lie `stride` apart, or with `transposed` its columns.
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub values: Stored<'a>,
    pub stride: usize,
    pub transposed: bool,
}

impl<'a> Left<'a> {
    pub fn rows(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: stride, column_stride: 1 }
    }

    pub fn columns(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: 1, column_stride: stride }
    }
}

impl<'a> Right<'a> {
    pub fn rows(values: &'a [f32], stride: usize) -> Self {
        Self { values: Stored::F32(values), stride, transposed: false }
    }

    pub fn columns(values: &'a [f32], stride: usize) -> Self {
        Self { values: Stored::F32(values), stride, transposed: true }
    }
}

/// `scale · left·right`, for `left: [m, k]` and `right: [k, n]`.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: Left<'a>,
    pub right: Right<'a>,
    pub size: [usize; 3],
    pub scale: f32,
}

/// The `[m, n]` result, which tasks write in disjoint parts.
#[derive(Clone, Copy)]
struct Target {
    start: *mut f32,
    accumulate: bool,
}

// SAFETY: the pointer is only used for each task's own rows and columns, while its owner waits.
unsafe impl Sync for Target {}

impl Product<'_> {
    /// The product, on all cores.
    pub fn compute(self) -> Vec<f32> {
        let count = self.size[0] * self.size[2];
        if self.size[1] == 0 {
            return vec![0.0; count];
        }
        let mut result = Vec::with_capacity(count);
        self.run(Target { start: result.as_mut_ptr(), accumulate: false }, threads());
        // SAFETY: the tasks cover the result, and without `accumulate` each writes its part before reading any.
        unsafe { result.set_len(count) };
        result
    }

    /// Adds the product to `result`, on all cores.
    pub fn add_to(self, result: &mut [f32]) {
        self.run(self.target(result, true), threads());
    }

    /// Writes the product to `result`, or adds it, on this thread.
    pub fn here(self, result: &mut [f32], accumulate: bool) {
        self.run(self.target(result, accumulate), 1);
    }

    fn target(self, result: &mut [f32], accumulate: bool) -> Target {
        assert!(result.len() >= self.size[0] * self.size[2], "the result is too small for the product");
        Target { start: result.as_mut_ptr(), accumulate }
    }

    fn run(self, target: Target, threads: usize) {
        let (target, [m, k, n]) = (&target, self.size);
        // A product of so few rows waits for memory, and takes as long as one of several.
        let work = if threads > 1 { m.max(FEW) * k * n } else { 0 };
        for_each(self.parts(threads, strip(lanes())), work, |(rows, columns)| {
            pulp::Arch::new().dispatch(Task { product: self, target: *target, rows, columns });
        });
    }

    /// The depth of a block: `k` in equal parts.
    fn depth(self) -> usize {
        let k = self.size[1];
        k.div_ceil(k.div_ceil(DEPTH).max(1)).next_multiple_of(ALIGN).max(ALIGN)
    }

    fn by_dots(self) -> bool {
        self.size[0] <= FEW && self.right.transposed && self.left.column_stride == 1
    }

    /// Cuts the result into tasks, by columns first, since tasks that share columns each build the same panels.
    fn parts(self, threads: usize, strip: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + Send {
        let [m, k, n] = self.size;
        let Self { left: Left { values, row_stride, column_stride }, .. } = self;
        assert!(
            m * k == 0 || (m - 1) * row_stride + (k - 1) * column_stride < values.len(),
            "the operand is too small"
        );
        let strips = n.div_ceil(strip);
        let tiles = m.div_ceil(TILE);
        let widest = if self.by_dots() { 2048 / strip } else { BLOCK / self.depth() / strip };
        let mut across = strips.div_ceil(widest).max(1);
        // Shallow panels are cheap to build again, and whole rows of the result are written faster.
        if self.depth() > 2 * ALIGN || tiles < threads {
            across = across.next_multiple_of(threads).min(strips.max(1));
        }
        // The columns that would leave threads idle in the last round are cut by rows too.
        let last = across % threads;
        let time = |down: &usize| (last * down).div_ceil(threads) * (tiles.div_ceil(*down) + PACKING);
        let down = (1..=threads.min(tiles)).min_by_key(time).unwrap_or(1);
        let share = |part: usize, parts: usize, units: usize, unit: usize, end: usize| {
            part * units / parts * unit..end.min((part + 1) * units / parts * unit)
        };
        (0..across).flat_map(move |i| {
            let down = if i < across - last { 1 } else { down };
            (0..down).map(move |j| (share(j, down, tiles, TILE, m), share(i, across, strips, strip, n)))
        })
    }
}

struct Task<'a> {
    product: Product<'a>,
    target: Target,
    rows: Range<usize>,
    columns: Range<usize>,
}

thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut scratch = SCRATCH.take();
        let needed = (BLOCK + 8 * DEPTH + BLOCK / ALIGN).max(self.product.size[1]) + 16;
        scratch.resize(scratch.len().max(needed), 0.0);
        let aligned = scratch.as_ptr().align_offset(64).min(16);
        let room = &mut scratch[aligned..];
        match (S::F32_LANES, self.columns.len()) {
            _ if self.product.by_dots() => self.dots(simd, room),
            // An adapter's rank would fill only part of a wide panel.
            (16, ..=16) => self.blocks::<S, 1>(simd, room),
            (16, ..=32) | (8, _) => self.blocks::<S, 2>(simd, room),
            _ => self.blocks::<S, 4>(simd, room),
        }
        SCRATCH.set(scratch);
    }
}

impl Task<'_> {
    #[inline(always)]
    fn dots<S: Simd>(&self, simd: S, scratch: &mut [f32]) {
        let Product { left, right, size: [m, k, _], .. } = self.product;
        let is_even = m == 1 && k.is_multiple_of(2 * S::F32_LANES) && right.stride.is_multiple_of(2);
        // Generation with bf16 weights spends most of its time here.
        if let Some(pairs) = right.values.pairs().filter(|_| is_even) {
            let (evens, odds) = scratch[..k].split_at_mut(k / 2);
            for ((even, odd), pair) in evens.iter_mut().zip(&mut *odds).zip(left.values.as_chunks().0) {
                [*even, *odd] = *pair;
            }
            let Range { start, end } = self.columns;
            let apart = (end - start).div_ceil(STREAMS);
            for first in start..start + apart {
                let columns: [_; STREAMS] = std::array::from_fn(|stream| first + stream * apart);
                let stored = columns.map(|column| &pairs[column.min(end - 1) * right.stride / 2..][..k / 2]);
                for (column, sum) in columns.into_iter().zip(dot_pairs(simd, evens, odds, stored)) {
                    if column < end {
                        self.put(0, column, sum);
                    }
                }
            }
            return;
        }
        for column in self.columns.clone() {
            right.values.prefetch(column * right.stride + AHEAD.max(4 * right.stride), k);
            let stored = right.values.widen(column * right.stride, &mut scratch[..k]);
            for row in self.rows.clone() {
                self.put(row, column, dot(simd, &left.values[row * left.row_stride..][..k], stored));
            }
        }
    }

    /// Writes, or adds, one of this task's sums.
    #[inline(always)]
    fn put(&self, row: usize, column: usize, sum: f32) {
        let Product { size: [_, _, n], scale, .. } = self.product;
        // SAFETY: the element is this task's, and is initialised if it is to be added to.
        unsafe {
            let at = self.target.start.add(row * n + column);
            at.write(if self.target.accumulate { at.read() + scale * sum } else { scale * sum });
        }
    }

    /// A panel is `V` vectors wide.
    #[inline(always)]
    fn blocks<S: Simd, const V: usize>(&self, simd: S, scratch: &mut [f32]) {
        let k = self.product.size[1];
        let width = V * S::F32_LANES;
        let (panels, scratch) = scratch.split_at_mut(BLOCK);
        for start in (0..k).step_by(self.product.depth()) {
            let depth = start..k.min(start + self.product.depth());
            let panels = &mut panels[..self.columns.len().next_multiple_of(width) * depth.len()];
            self.product.right.pack(&depth, &self.columns, width, panels, scratch);
            for row in self.rows.clone().step_by(TILE) {
                match self.rows.end - row {
                    1 => self.sweep::<S, V, 1>(simd, row, &depth, panels),
                    2 => self.sweep::<S, V, 2>(simd, row, &depth, panels),
                    3 => self.sweep::<S, V, 3>(simd, row, &depth, panels),
                    4 => self.sweep::<S, V, 4>(simd, row, &depth, panels),
                    5 => self.sweep::<S, V, 5>(simd, row, &depth, panels),
                    _ => self.sweep::<S, V, TILE>(simd, row, &depth, panels),
                }
            }
        }
    }

    /// `R` rows from `row` on, by every panel of a block.
    #[inline(always)]
    fn sweep<S: Simd, const V: usize, const R: usize>(
        &self,
        simd: S,
        row: usize,
        depth: &Range<usize>,
        panels: &[f32],
    ) {
        let Product { left, size: [_, _, n], scale, .. } = self.product;
        let width = V * S::F32_LANES;
        let scale = simd.splat_f32s(scale);
        let accumulate = self.target.accumulate || depth.start > 0;
        let first = left.values[row * left.row_stride + depth.start * left.column_stride..].as_ptr();
        for (panel, column) in panels.chunks_exact(width * depth.len()).zip(self.columns.clone().step_by(width)) {
            let corner = self.target.start.wrapping_add(row * n + column);
            for r in 0..R {
                (1..=width / LINE).for_each(|line| prefetch(corner.wrapping_add(r * n + line * LINE - 1)));
            }
            let mut sums = [[simd.splat_f32s(0.0); V]; R];
            let (steps, odd) = S::as_simd_f32s(panel).0.as_chunks::<V>().0.as_chunks::<4>();
            let mut at = first;
            for four in steps {
                for step in four {
                    // SAFETY: `parts` checked that every (row, k) lies inside the operand.
                    unsafe { multiply(simd, &mut sums, at, left.row_stride, step) };
                    at = at.wrapping_add(left.column_stride);
                }
            }
            for step in odd {
                // SAFETY: as above.
                unsafe { multiply(simd, &mut sums, at, left.row_stride, step) };
                at = at.wrapping_add(left.column_stride);
            }
            let count = width.min(self.columns.end - column);
            for (r, sums) in sums.into_iter().enumerate() {
                // SAFETY: these `count` elements are this task's, and are initialised if they are to be added to.
                unsafe { store(simd, corner.add(r * n), count, sums, scale, accumulate) };
            }
        }
    }
}

/// Adds one column of `R` rows, times one row of a panel, to the tile's sums.
#[inline(always)]
unsafe fn multiply<S: Simd, const V: usize, const R: usize>(
    simd: S,
    sums: &mut [[S::f32s; V]; R],
    column: *const f32,
    row_stride: usize,
    step: &[S::f32s; V],
) {
    for (r, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller's.
        let factor = simd.splat_f32s(unsafe { column.add(r * row_stride).read() });
        for v in 0..V {
            sums[v] = simd.mul_add_e_f32s(factor, step[v], sums[v]);
        }
    }
}

/// Writes, or adds, the first `count` of `scale · sums` at `at`.
#[inline(always)]
unsafe fn store<S: Simd, const V: usize>(
    simd: S,
    at: *mut f32,
    count: usize,
    mut sums: [S::f32s; V],
    scale: S::f32s,
    accumulate: bool,
) {
    for sum in &mut sums {
        *sum = simd.mul_f32s(*sum, scale);
    }
    // SAFETY: the caller's.
    unsafe {
        if count == V * S::F32_LANES {
            for (v, sum) in sums.into_iter().enumerate() {
                let at = at.cast::<S::f32s>().add(v);
                at.write_unaligned(if accumulate { simd.add_f32s(at.read_unaligned(), sum) } else { sum });
            }
        } else {
            let edge = sums;
            for (i, &sum) in bytemuck::cast_slice::<_, f32>(&edge)[..count].iter().enumerate() {
                at.add(i).write(if accumulate { at.add(i).read() + sum } else { sum });
            }
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = S::as_simd_f32s(a);
    let (b, b_rest) = S::as_simd_f32s(b);
    let (a, a_odd) = a.as_chunks::<4>();
    let (b, b_odd) = b.as_chunks::<4>();
    let mut sums = [simd.splat_f32s(0.0); 4];
    for (a, b) in a.iter().zip(b) {
        for i in 0..4 {
            sums[i] = simd.mul_add_e_f32s(a[i], b[i], sums[i]);
        }
    }
    let mut sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
    for (&a, &b) in a_odd.iter().zip(b_odd) {
        sum = simd.mul_add_e_f32s(a, b, sum);
    }
    a_rest.iter().zip(b_rest).fold(simd.reduce_sum_f32s(sum), |sum, (a, b)| sum + a * b)
}

/// A bf16 is the top half of an f32, so a pair of them widens by a shift and a mask, without leaving the registers.
/// All are a whole number of vectors.
#[inline(always)]
fn dot_pairs<S: Simd>(simd: S, evens: &[f32], odds: &[f32], stored: [&[u32]; STREAMS]) -> [f32; STREAMS] {
    let (evens, odds) = (S::as_simd_f32s(evens).0, S::as_simd_f32s(odds).0);
    let stored = stored.map(|pairs| &S::as_simd_u32s(pairs).0[..evens.len()]);
    let (half, top) = (simd.splat_u32s(16), simd.splat_u32s(0xffff_0000));
    let mut sums = [[simd.splat_f32s(0.0); 2]; STREAMS];
    for (i, (&evens, &odds)) in evens.iter().zip(odds).enumerate() {
        for (sums, pairs) in sums.iter_mut().zip(stored) {
            prefetch(pairs.as_ptr().wrapping_add(i).wrapping_byte_add(2 * AHEAD));
            let first = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(pairs[i], half));
            let second = simd.transmute_f32s_u32s(simd.and_u32s(pairs[i], top));
            *sums = [simd.mul_add_e_f32s(evens, first, sums[0]), simd.mul_add_e_f32s(odds, second, sums[1])];
        }
    }
    let mut totals = [0.0; STREAMS];
    for (total, [first, second]) in totals.iter_mut().zip(sums) {
        *total = simd.reduce_sum_f32s(simd.add_f32s(first, second));
    }
    totals
}

impl Right<'_> {
    /// Lays a block out as panels `[depth, width]`, one after another. What lies beyond the last column is zero.
    #[inline(always)]
    fn pack(self, depth: &Range<usize>, columns: &Range<usize>, width: usize, panels: &mut [f32], scratch: &mut [f32]) {
        let size = width * depth.len();
        if !columns.len().is_multiple_of(width) {
            panels[columns.len() / width * size..].fill(0.0);
        }
        if !self.transposed {
            for (k, row) in depth.clone().enumerate() {
                self.values.prefetch((row + 8) * self.stride + columns.start, columns.len());
                let values = self.values.widen(row * self.stride + columns.start, &mut scratch[..columns.len()]);
                let whole = values.chunks_exact(width);
                let count = whole.len();
                let rest = whole.remainder();
                for (panel, values) in whole.enumerate() {
                    panels[panel * size + k * width..][..width].copy_from_slice(values);
                }
                if !rest.is_empty() {
                    panels[count * size + k * width..][..rest.len()].copy_from_slice(rest);
                }
            }
            return;
        }
        for offset in (0..columns.len()).step_by(4) {
            let mut four: [&[f32]; 4] = [&[]; 4];
            for (i, scratch) in scratch.chunks_exact_mut(depth.len()).take(4).enumerate() {
                let start = (columns.start + offset + i) * self.stride + depth.start;
                self.values.prefetch(start + 4 * self.stride, depth.len());
                four[i] =
                    if offset + i < columns.len() { self.values.widen(start, scratch) } else { &ZEROS[..depth.len()] };
            }
            interleave(four, &mut panels[offset / width * size + offset % width..], width);
        }
    }
}

static ZEROS: [f32; DEPTH] = [0.0; DEPTH];

/// Writes the k-th values of four rows side by side at `k·stride`.
#[inline(always)]
fn interleave(rows: [&[f32]; 4], out: &mut [f32], stride: usize) {
    let mut done = 0;
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__m128, _MM_TRANSPOSE4_PS};
        let [a, b, c, d] = rows.map(|row| row.as_chunks::<4>().0);
        for (((&a, &b), &c), &d) in a.iter().zip(b).zip(c).zip(d) {
            let [mut a, mut b, mut c, mut d]: [__m128; 4] = bytemuck::cast([a, b, c, d]);
            // SAFETY: every x86-64 processor has SSE.
            unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
            let out = &mut out[done * stride..][..3 * stride + 4];
            for (k, turned) in [a, b, c, d].into_iter().enumerate() {
                out[k * stride..][..4].copy_from_slice(&bytemuck::cast::<_, [f32; 4]>(turned));
            }
            done += 4;
        }
    }
    while done < rows[0].len() {
        out[done * stride..][..4].copy_from_slice(&[rows[0][done], rows[1][done], rows[2][done], rows[3][done]]);
        done += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Key;

    /// Other processors differ from this one in their vectors' width, which pulp can imitate.
    #[test]
    fn every_vector_width_gives_the_same_product() {
        let mut draws = Key(1).draws();
        let shapes = [
            ([13, 801, 77], true),
            ([7, 35, 130], false),
            ([50, 9, 16], false),
            ([25, 768, 350], false),
            ([2, 70, 9], true),
            ([1, 192, 67], true),
            ([1, 96, 5], true),
            ([1, 32, 1], true),
            ([1, 40, 7], true),
        ];
        for ([m, k, n], transposed) in shapes {
            let a: Vec<_> = (0..m * k).map(|_| draws.within(1.0)).collect();
            let stored: Vec<_> = (0..k * n).map(|_| half::bf16::from_f32(draws.within(1.0))).collect();
            let b: Vec<f32> = stored.iter().map(|&value| value.into()).collect();
            let right = Right { values: Stored::Bf16(&stored), stride: if transposed { k } else { n }, transposed };
            let product = Product { left: Left::rows(&a, k), right, size: [m, k, n], scale: 0.5 };
            let check = |lanes, run: &dyn Fn(Task)| {
                let mut result = vec![1.0; m * n];
                let target = product.target(&mut result, true);
                product.parts(3, strip(lanes)).for_each(|(rows, columns)| run(Task { product, target, rows, columns }));
                for (at, value) in result.iter().enumerate() {
                    let term = |i| a[at / n * k + i] * b[if transposed { at % n * k + i } else { i * n + at % n }];
                    assert!((value - 1.0 - 0.5 * (0..k).map(term).sum::<f32>()).abs() < 1e-4);
                }
            };
            check(lanes(), &|task| pulp::Arch::new().dispatch(task));
            check(1, &|task| task.with_simd(pulp::Scalar));
            check(4, &|task| task.with_simd(pulp::Scalar128b));
            check(8, &|task| task.with_simd(pulp::Scalar256b));
            check(16, &|task| task.with_simd(pulp::Scalar512b));
        }
    }
}
