//! Launches the kernels of the scan, which scan.cuh lists. A sweep has one launch for each level of the batch's tree.
//!
//! `crate::scan` has the formulas. A sweep carries the state, or its gradient, through the chunks in turn. The levels
//! are the prefix, its children and the rows of stems, as `crate::packing` describes them. A `Span` is a tensor's
//! elements as a kernel's argument. A launch's work is its extent in x, y and z, and each block takes one tile of that.
//!
//! A *stem* is what a group of rows shares after the prefix. A *segment* is the prefix, a stem or a row's own tokens.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Packing, Scan, ScanHeads, StepWeights,
    cuda::launch::{Span, VECTOR, arguments, int},
};

// These two are as in scan.cuh.
const CHUNK: usize = 32;
pub const MAX_KEY_SIZE: usize = 128;
/// The floats of `Figures` in scan.cuh for each token: the running sum G of its log-decays, the decays γ from the
/// chunk's start and e to its end, and the strength β.
const FIGURES: usize = 4;

/// `Scan` in scan.cuh.
#[repr(C)]
struct Problem<'a> {
    q: Span<'a>,
    k: Span<'a>,
    v: Span<'a>,
    g: Span<'a>,
    beta: Span<'a>,
    skip: Span<'a>,
    /// 0, and then the end of each segment.
    bounds: Span<'a>,
    /// Each segment's parent.
    parents: Span<'a>,
    key_heads: i32,
    value_heads: i32,
    key_size: i32,
    value_size: i32,
    is_delta_rule: i32,
}

/// `ChunkScores` in scan.cuh.
#[repr(C)]
struct ChunkScores<'a> {
    /// `[2·CHUNK, CHUNK]` for each chunk and value head: M, with the solution of the delta rule's system below it.
    /// M is the lower triangle of Q·Kᵀ, each entry times the decay between its two tokens.
    matrices: Span<'a>,
    /// `[FIGURES, CHUNK]` for each chunk and value head.
    figures: Span<'a>,
}

/// `SweepResults` in scan_sweeps.cuh. The forward pass asks for `y`, and the backward pass for `saved` and `r`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct SweepResults<'a> {
    /// The state that each segment ends with.
    last: Span<'a>,
    /// Each chunk's S₀, the state that it begins with.
    saved: Span<'a>,
    /// R, shaped like v: each value less what the state gives for its key.
    r: Span<'a>,
    y: Span<'a>,
}

/// `SweptValues` in scan_gradients.cuh.
#[repr(C)]
struct SweptValues<'a> {
    dy: Span<'a>,
    r: Span<'a>,
    /// W, shaped like v: the gradient of what each token writes.
    w: Span<'a>,
    saved: Span<'a>,
    /// The states' gradients, laid out as `saved` is.
    d_saved: Span<'a>,
}

/// `ScanGradients` in scan_gradients.cuh.
#[repr(C)]
struct ScanGradients<'a> {
    dq: Span<'a>,
    dk: Span<'a>,
    dv: Span<'a>,
    dg: Span<'a>,
    d_beta: Span<'a>,
}

/// `Steps` in scan_steps.cuh. The step is Δ = clamp(softplus(a + bias), least, most). It gives the log-decay
/// g = −e^log_rate·Δ, and the strength β is σ(b), or without `b` the step itself.
#[repr(C)]
struct Steps<'a> {
    a: Span<'a>,
    b: Span<'a>,
    log_rate: Span<'a>,
    bias: Span<'a>,
    least: f32,
    most: f32,
}

arguments!(Problem<'_>, ChunkScores<'_>, SweepResults<'_>, SweptValues<'_>, ScanGradients<'_>, Steps<'_>);

/// The elements of one chunk's saved states. Each is transposed, and its rows are padded to whole vectors.
fn saved_size(heads: ScanHeads) -> usize {
    heads.value * heads.value_size * heads.key_size.next_multiple_of(VECTOR)
}

/// The backward pass's temporary memory for a batch of this many tokens and rows.
pub fn fused_scan_bytes(heads: ScanHeads, dtype: DType, tokens: usize, rows: usize) -> u64 {
    let bytes = |elements: usize, floats: usize| (elements * dtype.size_in_bytes() + floats * size_of::<f32>()) as u64;
    // A chunk has its state with that state's gradient, and its scores.
    let states = 2 * saved_size(heads);
    let score_matrices = heads.value * 2 * CHUNK * CHUNK;
    let figures = heads.value * FIGURES * CHUNK;
    let of_a_chunk = bytes(states + score_matrices, figures);
    // A token has R, and each value head's dq and dk. A row has the gradient that it hands to its prefix.
    let of_a_token = bytes(heads.value * (heads.value_size + 2 * heads.key_size), 0);
    let of_a_row = bytes(0, saved_size(heads));

    // Each row may end in a short chunk.
    let of_chunks = of_a_chunk.saturating_mul((tokens / CHUNK + rows) as u64);
    let of_tokens = of_a_token.saturating_mul(tokens as u64);
    let of_rows = of_a_row.saturating_mul(rows as u64);
    of_chunks.saturating_add(of_tokens).saturating_add(of_rows)
}

/// How many places there are for the batch's chunks. Each segment may end in a short chunk, so it has one to spare.
fn chunk_places(packing: &Packing) -> usize {
    packing.tokens() / CHUNK + packing.segments().len()
}

/// A scan whose scores have been computed. It owns the two tensors of its [`ChunkScores`].
struct Prepared<'a> {
    heads: ScanHeads,
    packing: &'a Packing,
    problem: Problem<'a>,
    matrices: Tensor,
    figures: Tensor,
}

impl Prepared<'_> {
    fn scores(&self) -> Result<ChunkScores<'_>> {
        Ok(ChunkScores {
            matrices: Span::whole(&self.matrices, self.matrices.dtype())?,
            figures: Span::whole(&self.figures, DType::F32)?,
        })
    }

    /// The work of a sweep's launch for one level.
    fn work(&self, level: usize) -> [usize; 3] {
        // Level 0 is the prefix alone. Another level's launch has blocks for every segment but the prefix.
        let segments = if level == 0 { 1 } else { self.packing.segments().len() - 1 };
        [self.heads.value_size, self.heads.value, segments]
    }
}

/// The levels of the batch's tree that have any work: the prefix, its children, and the rows of stems.
fn levels(packing: &Packing) -> std::ops::Range<usize> {
    let first = if packing.prefix() > 0 { 0 } else { 1 };
    let end = if packing.has_stems() { 3 } else { 2 };
    first..end
}

impl Fused {
    fn steps<'a>(&self, a: &'a Tensor, b: Option<&'a Tensor>, weights: &'a StepWeights) -> Result<Steps<'a>> {
        let heads = a.dim(1)?;
        let (least, most) = weights.limits;
        Ok(Steps {
            a: Span::whole(a, self.dtype)?,
            b: Span::optional(b, self.dtype, a.elem_count())?,
            log_rate: Span::new(&weights.log_rate, DType::F32, heads)?,
            bias: Span::new(&weights.bias, DType::F32, heads)?,
            least,
            most,
        })
    }

    pub(super) fn launch_scan_steps(
        &self,
        a: &Tensor,
        b: Option<&Tensor>,
        weights: &StepWeights,
    ) -> Result<[Tensor; 2]> {
        let g = self.output(a.shape(), DType::F32)?;
        let beta = self.output(a.shape(), DType::F32)?;

        let steps = self.steps(a, b, weights)?;
        let to_g = Span::whole(&g, DType::F32)?;
        let to_beta = Span::whole(&beta, DType::F32)?;
        let work = [a.elem_count(), 1, 1];
        // SAFETY: these are the parameters in scan_steps.cuh, and all have one size.
        unsafe { self.module.launch("scan_steps", work, &[&steps, &to_g, &to_beta]) }?;
        Ok([g, beta])
    }

    pub(super) fn launch_scan_steps_backward(
        &self,
        a: &Tensor,
        b: Option<&Tensor>,
        weights: &StepWeights,
        [dg, d_beta]: [&Tensor; 2],
    ) -> Result<(Tensor, Option<Tensor>)> {
        let size = a.elem_count();
        let steps = self.steps(a, b, weights)?;
        let da = self.output(a.shape(), self.dtype)?;
        let db = b.map(|b| self.output(b.shape(), self.dtype)).transpose()?;

        let dg = Span::new(dg, DType::F32, size)?;
        let d_beta = Span::new(d_beta, DType::F32, size)?;
        let to_a = Span::new(&da, self.dtype, size)?;
        let to_b = Span::optional(db.as_ref(), self.dtype, size)?;
        // SAFETY: these are the parameters in scan_steps.cuh, and all have one size.
        unsafe { self.module.launch("scan_steps_backward", [size, 1, 1], &[&steps, &dg, &d_beta, &to_a, &to_b]) }?;
        Ok((da, db))
    }

    fn scan_problem<'a>(&self, scan: &'a Scan, packing: &'a Packing) -> Result<Problem<'a>> {
        let Scan { heads, inputs: [q, k, v, g, beta], skip } = scan;
        let tokens = packing.tokens();
        let segments = packing.segments().len();
        let indices = packing.indices(&self.device)?;

        Ok(Problem {
            q: Span::new(q, self.dtype, tokens * heads.key * heads.key_size)?,
            k: Span::new(k, self.dtype, tokens * heads.key * heads.key_size)?,
            v: Span::new(v, self.dtype, tokens * heads.value * heads.value_size)?,
            g: Span::new(g, DType::F32, tokens * heads.value)?,
            beta: Span::new(beta, DType::F32, tokens * heads.value)?,
            skip: Span::optional(skip.as_ref(), DType::F32, heads.value)?,
            bounds: Span::new(&indices.bounds, DType::U32, segments + 1)?,
            parents: Span::new(&indices.parents, DType::U32, segments)?,
            key_heads: int(heads.key)?,
            value_heads: int(heads.value)?,
            key_size: int(heads.key_size)?,
            value_size: int(heads.value_size)?,
            is_delta_rule: heads.is_delta_rule.into(),
        })
    }

    /// Computes what each chunk needs that does not depend on the state. Both passes begin with this.
    fn launch_scan_scores<'a>(&self, scan: &'a Scan, packing: &'a Packing) -> Result<Prepared<'a>> {
        let chunks = chunk_places(packing) * scan.heads.value;
        let prepared = Prepared {
            heads: scan.heads,
            packing,
            problem: self.scan_problem(scan, packing)?,
            matrices: self.output((chunks, 2 * CHUNK, CHUNK), self.dtype)?,
            figures: self.output((chunks, FIGURES, CHUNK), DType::F32)?,
        };
        let ChunkScores { matrices, figures } = prepared.scores()?;
        let work = [chunk_places(packing), scan.heads.value, 1];
        // SAFETY: these are the parameters in scan_scores.cuh, and the results have room for each place and head.
        unsafe { self.module.launch("scan_scores", work, &[&prepared.problem, &matrices, &figures]) }?;
        Ok(prepared)
    }

    /// Allocates this many recurrent states.
    fn states(&self, heads: ScanHeads, count: usize) -> Result<Tensor> {
        self.output((count * heads.value, heads.key_size, heads.value_size), DType::F32)
    }

    /// Sweeps through each level in turn. `results.last` is for the last level, and the others hand their states on.
    fn sweep_forward(&self, scan: &Prepared, initial_state: Option<&Tensor>, results: SweepResults) -> Result<()> {
        let levels = levels(scan.packing);
        let mut parent_states = initial_state.cloned();
        for level in levels.clone() {
            // The prefix ends with one state. A later level has a place for each segment's.
            let state_count = if level == 0 { 1 } else { scan.packing.segments().len() };
            let has_next_level = level + 1 < levels.end;
            let handed_on = if has_next_level { Some(self.states(scan.heads, state_count)?) } else { None };
            let mut level_results = results;
            if let Some(states) = &handed_on {
                level_results.last = Span::whole(states, DType::F32)?;
            }
            let first = Span::whole_or_absent(parent_states.as_ref(), DType::F32)?;
            // SAFETY: these are the parameters in scan_sweeps.cuh, and the tensors have the problem's sizes.
            unsafe {
                self.module.launch(
                    "scan",
                    scan.work(level),
                    &[&scan.problem, &int(level)?, &scan.scores()?, &first, &level_results],
                )
            }?;
            parent_states = handed_on;
        }
        Ok(())
    }

    /// Sweeps back through each level in turn, and writes W and the gradients of the saved states.
    fn sweep_backward(&self, scan: &Prepared, swept: &SweptValues) -> Result<()> {
        let levels = levels(scan.packing);
        let segments = scan.packing.segments().len();
        let mut child_gradients = None;
        for level in levels.clone().rev() {
            // Each segment hands the gradient of its first state to its parent, unless no level is left.
            let handed_back = if level > levels.start { Some(self.states(scan.heads, segments)?) } else { None };
            let d_last = Span::whole_or_absent(child_gradients.as_ref(), DType::F32)?;
            let d_first = Span::whole_or_absent(handed_back.as_ref(), DType::F32)?;
            // SAFETY: these are the parameters in scan_sweeps.cuh, and the tensors have the problem's sizes.
            unsafe {
                self.module.launch(
                    "scan_backward",
                    scan.work(level),
                    &[
                        &scan.problem,
                        &int(level)?,
                        &scan.scores()?,
                        &swept.dy,
                        &d_last,
                        &d_first,
                        &swept.d_saved,
                        &swept.w,
                    ],
                )
            }?;
            child_gradients = handed_back;
        }
        Ok(())
    }

    /// The scan's output. Given the initial `state` of a packing's only row, it also returns that row's final state.
    pub(super) fn launch_scan(
        &self,
        scan: &Scan,
        packing: &Packing,
        state: Option<&Tensor>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let [_, _, v, ..] = &scan.inputs;
        let y = self.output(v.shape(), self.dtype)?;
        let last = if state.is_some() { Some(self.states(scan.heads, 1)?) } else { None };
        let results = SweepResults {
            last: Span::whole_or_absent(last.as_ref(), DType::F32)?,
            y: Span::whole(&y, self.dtype)?,
            ..SweepResults::default()
        };

        let prepared = self.launch_scan_scores(scan, packing)?;
        self.sweep_forward(&prepared, state, results)?;
        Ok((y, last))
    }

    pub(super) fn launch_scan_backward(&self, scan: &Scan, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 5]> {
        let Scan { heads, inputs: [q, _, v, g, _], .. } = scan;
        let prepared = self.launch_scan_scores(scan, packing)?;
        let dy = dy.contiguous()?;
        let saved = self.output((chunk_places(packing), saved_size(*heads)), self.dtype)?;
        let d_saved = self.output(saved.shape(), self.dtype)?;
        // Without the delta rule, R is v itself.
        let r = if heads.is_delta_rule { self.output(v.shape(), self.dtype)? } else { v.clone() };
        // `dv` holds W until the last kernel.
        let dv = self.output(v.shape(), self.dtype)?;
        let swept = SweptValues {
            dy: Span::new(&dy, self.dtype, v.elem_count())?,
            r: Span::whole(&r, self.dtype)?,
            w: Span::whole(&dv, self.dtype)?,
            saved: Span::whole(&saved, self.dtype)?,
            d_saved: Span::whole(&d_saved, self.dtype)?,
        };

        // The forward pass has kept nothing, so its sweep is repeated for the saved states and R.
        let mut results = SweepResults { saved: swept.saved, ..SweepResults::default() };
        if heads.is_delta_rule {
            results.r = swept.r;
        }
        self.sweep_forward(&prepared, None, results)?;
        self.sweep_backward(&prepared, &swept)?;

        // Each value head writes a dq and a dk of its own. Those that share a key head are summed at the end.
        let dq = self.output((packing.tokens() * heads.key, heads.group(), heads.key_size), self.dtype)?;
        let dk = self.output(dq.shape(), self.dtype)?;
        let dg = self.output(g.shape(), DType::F32)?;
        let d_beta = self.output(g.shape(), DType::F32)?;
        let out = ScanGradients {
            dq: Span::whole(&dq, self.dtype)?,
            dk: Span::whole(&dk, self.dtype)?,
            dv: swept.w,
            dg: Span::whole(&dg, DType::F32)?,
            d_beta: Span::whole(&d_beta, DType::F32)?,
        };
        let figures = prepared.scores()?.figures;
        let work = [chunk_places(packing), heads.value, 1];
        // SAFETY: these are the parameters in scan_gradients.cuh, and the tensors have the problem's sizes.
        unsafe { self.module.launch("scan_gradients", work, &[&prepared.problem, &figures, &swept, &out]) }?;
        let dq = self.launch_sum_parts(dq)?.reshape(q.shape())?;
        let dk = self.launch_sum_parts(dk)?.reshape(q.shape())?;
        Ok([dq, dk, dv, dg, d_beta])
    }
}
