//! Launches the kernels of the scan. Each level of the batch's tree has one launch.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Packing, Scan, ScanHeads, StepWeights,
    cuda::launch::{Span, arguments, int},
};

// These three are as in scan.cuh.
const CHUNK: usize = 32;
const SLICE: usize = 32;
pub const MAX_KEY_SIZE: usize = 128;

/// `Scan` in scan.cuh.
#[repr(C)]
struct Problem<'a> {
    inputs: [Span<'a>; 5],
    skip: Span<'a>,
    bounds: Span<'a>,
    parents: Span<'a>,
    /// The key heads, value heads, key size and value size.
    sizes: [i32; 4],
    is_delta_rule: i32,
    level: i32,
}

/// `ScanGradients` in scan_backward.cuh: the parts of dq, dk, dg and dβ, and then dv.
#[repr(C)]
struct Gradients<'a>([Span<'a>; 5]);

/// `Steps` in scan_steps.cuh: a, b, the rates' logarithms and the bias, and then the limits.
#[repr(C)]
struct Steps<'a>([Span<'a>; 4], [f32; 2]);

arguments!(Problem<'_>, Gradients<'_>, Steps<'_>);

/// The backward pass's temporary memory in bytes per token: the chunks' states, and the partial sums of dq and dk.
pub fn fused_scan_bytes(heads: ScanHeads) -> u64 {
    let for_each_key_element = heads.value_size.div_ceil(CHUNK) + 2 * heads.value_size.div_ceil(SLICE);
    (heads.value * heads.key_size * for_each_key_element * size_of::<f32>()) as u64
}

/// All of an f32 tensor, if there is one.
fn floats(tensor: Option<&Tensor>) -> Result<Span<'_>> {
    Span::optional(tensor, DType::F32, tensor.map_or(0, Tensor::elem_count))
}

/// The levels of the batch's tree that have any work: the prefix, its children, and the rows of stems.
fn levels(packing: &Packing) -> std::ops::Range<usize> {
    usize::from(packing.prefix() == 0)..2 + usize::from(packing.has_stems())
}

impl Fused {
    fn steps<'a>(&self, a: &'a Tensor, b: Option<&'a Tensor>, weights: &'a StepWeights) -> Result<Steps<'a>> {
        let (span, heads) = (|tensor| Span::optional(tensor, self.dtype, a.elem_count()), a.dim(1)?);
        let by_head = |tensor| Span::new(tensor, DType::F32, heads);
        Ok(Steps(
            [span(Some(a))?, span(b)?, by_head(&weights.log_rate)?, by_head(&weights.bias)?],
            weights.limits.into(),
        ))
    }

    pub(super) fn launch_scan_steps(
        &self,
        a: &Tensor,
        b: Option<&Tensor>,
        weights: &StepWeights,
    ) -> Result<[Tensor; 2]> {
        let [g, beta] = [self.output(a.shape(), DType::F32)?, self.output(a.shape(), DType::F32)?];
        let (steps, work) = (self.steps(a, b, weights)?, [a.elem_count(), 1, 1]);
        // SAFETY: these are the parameters in scan_steps.cuh, and all have one size.
        unsafe { self.module.launch("scan_steps", work, &[&steps, &floats(Some(&g))?, &floats(Some(&beta))?]) }?;
        Ok([g, beta])
    }

    pub(super) fn launch_scan_steps_backward(
        &self,
        a: &Tensor,
        b: Option<&Tensor>,
        weights: &StepWeights,
        [dg, d_beta]: [&Tensor; 2],
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (size, steps) = (a.elem_count(), self.steps(a, b, weights)?);
        let (da, db) =
            (self.output(a.shape(), self.dtype)?, b.map(|b| self.output(b.shape(), self.dtype)).transpose()?);
        let [dg, d_beta] = [Span::new(dg, DType::F32, size)?, Span::new(d_beta, DType::F32, size)?];
        let [to_a, to_b] = [Span::new(&da, self.dtype, size)?, Span::optional(db.as_ref(), self.dtype, size)?];
        // SAFETY: these are the parameters in scan_steps.cuh, and all have one size.
        unsafe { self.module.launch("scan_steps_backward", [size, 1, 1], &[&steps, &dg, &d_beta, &to_a, &to_b]) }?;
        Ok((da, db))
    }

    /// The problem and the work of the launch for one level.
    fn scan_problem<'a>(
        &self,
        scan: &'a Scan,
        packing: &'a Packing,
        level: usize,
    ) -> Result<(Problem<'a>, [usize; 3])> {
        let (Scan { heads, inputs: [q, k, v, g, beta], skip }, tokens) = (scan, packing.tokens());
        let keys = |tensor| Span::new(tensor, self.dtype, tokens * heads.key * heads.key_size);
        let per_head = |tensor| Span::new(tensor, DType::F32, tokens * heads.value);
        let values = Span::new(v, self.dtype, tokens * heads.value * heads.value_size)?;
        let (indices, segments) = (packing.indices(&self.device)?, packing.segments().len());
        let problem = Problem {
            inputs: [keys(q)?, keys(k)?, values, per_head(g)?, per_head(beta)?],
            skip: Span::optional(skip.as_ref(), DType::F32, heads.value)?,
            bounds: Span::new(&indices.bounds, DType::U32, segments + 1)?,
            parents: Span::new(&indices.parents, DType::U32, segments)?,
            sizes: [int(heads.key)?, int(heads.value)?, int(heads.key_size)?, int(heads.value_size)?],
            is_delta_rule: heads.is_delta_rule.into(),
            level: int(level)?,
        };
        Ok((problem, [heads.value_size, heads.value, if level == 0 { 1 } else { segments - 1 }]))
    }

    /// Allocates this many recurrent states.
    fn states(&self, scan: &Scan, count: usize) -> Result<Tensor> {
        let (heads, key_size, value_size) = scan.heads.state_shape();
        self.output((count * heads, key_size, value_size), DType::F32)
    }

    /// Runs the forward kernel for each level in turn. It writes the final state to `last`, each chunk's initial state
    /// to `saved` and the output to `y`, as far as those are given.
    fn sweep(
        &self,
        scan: &Scan,
        packing: &Packing,
        first: Option<&Tensor>,
        [last, saved, y]: [Option<&Tensor>; 3],
    ) -> Result<()> {
        let (y, mut first) = (Span::optional(y, self.dtype, scan.inputs[2].elem_count())?, first.cloned());
        for level in levels(packing) {
            let places = if level == 0 { 1 } else { packing.segments().len() };
            let has_next = level + 1 < levels(packing).end;
            let last = if has_next { Some(self.states(scan, places)?) } else { last.cloned() };
            let (problem, work) = self.scan_problem(scan, packing, level)?;
            // SAFETY: these are the parameters in scan_forward.cuh, and `saved` has a state for each place of a chunk.
            unsafe {
                self.module.launch(
                    "scan",
                    work,
                    &[&problem, &floats(first.as_ref())?, &floats(last.as_ref())?, &floats(saved)?, &y],
                )
            }?;
            first = last;
        }
        Ok(())
    }

    pub(super) fn launch_scan(
        &self,
        scan: &Scan,
        packing: &Packing,
        state: Option<&Tensor>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let y = self.output(scan.inputs[2].shape(), self.dtype)?;
        let last = state.map(|_| self.states(scan, 1)).transpose()?;
        self.sweep(scan, packing, state, [last.as_ref(), None, Some(&y)])?;
        Ok((y, last))
    }

    pub(super) fn launch_scan_backward(&self, scan: &Scan, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 5]> {
        let (heads, tokens, segments) = (scan.heads, packing.tokens(), packing.segments().len());
        let saved = self.states(scan, tokens / CHUNK + segments)?;
        self.sweep(scan, packing, None, [None, Some(&saved), None])?;

        let (dy, dv, slices) =
            (dy.contiguous()?, self.output(dy.shape(), self.dtype)?, heads.value_size.div_ceil(SLICE));
        let parts = |width| self.output(tokens * heads.value * slices * width, DType::F32);
        let [dq, dk, dg, d_beta] = [parts(heads.key_size)?, parts(heads.key_size)?, parts(1)?, parts(1)?];
        let values = |tensor| Span::new(tensor, self.dtype, scan.inputs[2].elem_count());
        let out = Gradients([
            floats(Some(&dq))?,
            floats(Some(&dk))?,
            floats(Some(&dg))?,
            floats(Some(&d_beta))?,
            values(&dv)?,
        ]);
        let [saved, dy] = [floats(Some(&saved))?, values(&dy)?];
        let mut d_children = None;
        for level in levels(packing).rev() {
            let d_own = (level > levels(packing).start).then(|| self.states(scan, segments)).transpose()?;
            let (problem, work) = self.scan_problem(scan, packing, level)?;
            let [d_last, d_first] = [floats(d_children.as_ref())?, floats(d_own.as_ref())?];
            // SAFETY: these are the parameters in scan_backward.cuh, and the tensors have the problem's sizes.
            unsafe { self.module.launch("scan_backward", work, &[&problem, &saved, &dy, &d_last, &d_first, &out]) }?;
            d_children = d_own;
        }
        let [q, k, _, g, beta] = &scan.inputs;
        let sum = |parts, like, width| self.launch_sum_parts(parts, like, width);
        Ok([sum(&dq, q, heads.key_size)?, sum(&dk, k, heads.key_size)?, dv, sum(&dg, g, 1)?, sum(&d_beta, beta, 1)?])
    }

    /// Adds up the parts of each run of `width` values, into a tensor of the shape and type of `like`.
    fn launch_sum_parts(&self, parts: &Tensor, like: &Tensor, width: usize) -> Result<Tensor> {
        let (sums, size) = (self.output(like.shape(), like.dtype())?, like.elem_count());
        let is_exact = sums.dtype() == DType::F32;
        let rounded = Span::optional(Some(&sums).filter(|_| !is_exact), self.dtype, size)?;
        let (from, exact) = (floats(Some(parts))?, floats(Some(&sums).filter(|_| is_exact))?);
        let (count, width) = (int(parts.elem_count() / size)?, int(width)?);
        // SAFETY: these are the parameters in scan_backward.cuh, and there are `count` parts for each sum.
        unsafe { self.module.launch("sum_parts", [size, 1, 1], &[&from, &rounded, &exact, &count, &width]) }?;
        Ok(sums)
    }
}
