//! Launches the kernels of lora.cuh and dropout.cuh. Each struct here is the one of the same name there.
//!
//! `crate::lora` defines the three kinds of job. A factor is B or Aᵀ, as `[width, rank]`; x and y are
//! `[tokens, width]`, and u is `[tokens, rank]`. A `Span` is a tensor's elements as a kernel's argument. A launch's
//! work is its extent in x, y and z, and each block takes one tile of that.

use candle_core::{Context, DType, Result, Tensor, bail};

use super::state::Fused;
use crate::{
    composed::lora::{NOTHING_TO_EXPAND, add_products},
    cuda::launch::{Argument, Span, arguments, int},
    dropout::Table,
    lora::{LoraExpansion, LoraGradient, LoraProjection, LoraTerm},
    once::get_or_try_init,
};

/// The most jobs, or terms, in one launch.
const MOST_JOBS: usize = 8;
/// The kernels read their wide operand again for every 16 ranks. Above this rank, cuBLAS takes the products.
const MAX_RANK: usize = 64;

/// Whether the kernels take a factor of `[width, rank]`.
pub fn is_thin(factor: &Tensor) -> bool {
    factor.dims2().is_ok_and(|(_, rank)| rank <= MAX_RANK)
}

pub fn fits_one_launch(job: &LoraExpansion) -> bool {
    job.terms.len() <= MOST_JOBS && job.terms.iter().all(|term| is_thin(term.factor))
}

/// A dropout mask, as `crate::dropout` describes it. The default drops nothing.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Mask<'a> {
    /// A bit for each element of the noise, set if it is kept.
    table: Span<'a>,
    /// Two words for each token. Their hash with `place` is where its mask begins in the table.
    token_keys: Span<'a>,
    place: u64,
}

/// An f32 matrix of `[width, rank]`, stored by rows or by columns.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Factor<'a> {
    values: Span<'a>,
    width: i32,
    rank: i32,
    width_stride: i32,
    rank_stride: i32,
}

/// u = scale · mask(x)·factor
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ProjectJob<'a> {
    x: Span<'a>,
    factor: Factor<'a>,
    mask: Mask<'a>,
    u: Span<'a>,
    scale: f32,
}

/// scale · mask(u·factorᵀ)
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ExpandTerm<'a> {
    u: Span<'a>,
    factor: Factor<'a>,
    mask: Mask<'a>,
    scale: f32,
}

/// y = bias + the launch's terms from `first_term` up to `end_term`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ExpandJob<'a> {
    y: Span<'a>,
    bias: Span<'a>,
    width: i32,
    first_term: i32,
    end_term: i32,
}

/// sum += scale · mask(x)ᵀ·u
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct GradientJob<'a> {
    x: Span<'a>,
    u: Span<'a>,
    mask: Mask<'a>,
    sum: Factor<'a>,
    /// If the tokens are split into parts, a matrix like `sum` for each, which is written instead.
    partials: Span<'a>,
    scale: f32,
}

/// sum += Σ partials
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct GradientSum<'a> {
    partials: Span<'a>,
    sum: Span<'a>,
}

#[repr(C)]
struct Jobs<Job>([Job; MOST_JOBS]);

arguments!(Mask<'_>, Jobs<ProjectJob<'_>>, Jobs<ExpandTerm<'_>>, Jobs<ExpandJob<'_>>, Jobs<GradientJob<'_>>);
arguments!(Jobs<GradientSum<'_>>);

impl<Job: Copy + Default> Jobs<Job> {
    /// Up to `MOST_JOBS` jobs, and empty ones after them.
    fn of(jobs: &[Job]) -> Self {
        Self(std::array::from_fn(|index| jobs.get(index).copied().unwrap_or_default()))
    }
}

impl<'a> Factor<'a> {
    fn of(factor: &'a Tensor) -> Result<Self> {
        let (width, rank) = factor.dims2()?;
        let is_by_rows = factor.is_contiguous();
        Ok(Self {
            values: Span::matrix(factor, DType::F32)?,
            width: int(width)?,
            rank: int(rank)?,
            width_stride: if is_by_rows { int(rank)? } else { 1 },
            rank_stride: if is_by_rows { 1 } else { int(width)? },
        })
    }
}

/// The largest of some sizes, which is the work of a launch that has them all.
fn largest(sizes: impl Iterator<Item = i32>) -> usize {
    sizes.max().unwrap_or(0) as usize
}

/// Into how many parts to split the tokens, so that a gradient that would have only this many blocks fills the card. It
/// does not depend on which card that is, so neither does the order of the sums.
fn token_parts(tokens: usize, blocks: usize) -> usize {
    /// About the multiprocessors of a large card. Half of them already read as fast as its memory gives.
    const ENOUGH_BLOCKS: usize = 127;
    /// A part with fewer tokens takes less time than the launch that adds the parts up.
    const LEAST_TOKENS: usize = 2048;
    (ENOUGH_BLOCKS / blocks.max(1)).min(tokens / LEAST_TOKENS).max(1)
}

/// The factor on what a mask keeps, or 1 without a mask. The kernels' masks only zero, so this goes into a job's scale.
fn kept_factor(mask: Option<&crate::Mask>) -> f32 {
    mask.map_or(1.0, |mask| mask.table.kept_factor())
}

fn has_bias_or_terms(job: &LoraExpansion) -> bool {
    job.bias.is_some() || !job.terms.is_empty()
}

/// The width of an expansion's result.
fn expanded_width(job: &LoraExpansion) -> Result<usize> {
    if let Some(bias) = job.bias {
        return bias.dim(0);
    }
    let Some(term) = job.terms.first() else { bail!("an expansion needs a bias or a term") };
    term.factor.dim(0)
}

fn contiguous<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Result<Vec<Tensor>> {
    tensors.map(Tensor::contiguous).collect()
}

impl Fused {
    /// A mask for `[tokens, width]`. The first use of its table draws the table.
    /// The table is one stretch of noise, in which each token's mask begins at a place of its own.
    fn mask<'a>(&self, mask: Option<&'a crate::Mask>, tokens: usize, width: usize) -> Result<Mask<'a>> {
        let Some(crate::Mask { table, place, packing }) = mask else { return Ok(Mask::default()) };
        if table.width != width {
            bail!("a dropout mask of width {} does not fit a width of {width}", table.width);
        }

        // A word holds 32 bits of the table. The kernels read two words at a time, so one more follows the last.
        let words = table.len().div_ceil(32) + 1;
        let bits = get_or_try_init(&table.bits, || self.launch_dropout_table(table, words))?;
        let token_keys = Span::new(&packing.indices(&self.device)?.keys, DType::U32, 2 * tokens)?;
        Ok(Mask { table: Span::new(bits, DType::U32, words)?, token_keys, place: place.0 })
    }

    fn launch_dropout_table(&self, table: &Table, words: usize) -> Result<Tensor> {
        let bits = self.output(words, DType::U32)?;
        let to = Span::new(&bits, DType::U32, words)?;
        // SAFETY: these are the parameters in dropout.cuh.
        unsafe { self.module.launch("dropout_table", [words, 1, 1], &[&to, &table.key.0, &table.rate]) }?;
        Ok(bits)
    }

    pub(super) fn launch_dropout(&self, x: &Tensor, mask: &crate::Mask) -> Result<Tensor> {
        let x = x.contiguous()?;
        let y = self.output(x.shape(), self.dtype)?;
        let (tokens, width) = x.dims2()?;

        let factor = mask.table.kept_factor();
        let mask = self.mask(Some(mask), tokens, width)?;
        let from = Span::new(&x, self.dtype, tokens * width)?;
        let to = Span::new(&y, self.dtype, tokens * width)?;
        // SAFETY: these are the parameters in dropout.cuh, and the mask is for these tokens and this width.
        unsafe { self.module.launch("dropout", [tokens, width, 1], &[&from, &to, &mask, &int(width)?, &factor]) }?;
        Ok(y)
    }

    pub(super) fn launch_lora_project(&self, jobs: &[LoraProjection]) -> Result<Vec<Tensor>> {
        let Some(first) = jobs.first() else { return Ok(Vec::new()) };
        let tokens = first.x.dim(0)?;
        let inputs = contiguous(jobs.iter().map(|job| job.x))?;
        let mut results = Vec::new();
        for job in jobs {
            results.push(self.output((tokens, job.factor.dim(1)?), self.dtype)?);
        }

        let mut kernel_jobs = Vec::new();
        for ((job, x), u) in jobs.iter().zip(&inputs).zip(&results) {
            let (width, rank) = job.factor.dims2()?;
            kernel_jobs.push(ProjectJob {
                mask: self.mask(job.mask, tokens, width)?,
                x: Span::new(x, self.dtype, tokens * width)?,
                u: Span::new(u, self.dtype, tokens * rank)?,
                factor: Factor::of(job.factor)?,
                scale: job.scale * kept_factor(job.mask),
            });
        }

        for chunk in kernel_jobs.chunks(MOST_JOBS) {
            let work = [largest(chunk.iter().map(|job| job.factor.rank)), chunk.len(), tokens];
            // SAFETY: these are the parameters in lora.cuh, and each job's tensors have its factor's sizes.
            unsafe { self.module.launch("lora_project", work, &[&Jobs::of(chunk), &int(tokens)?]) }?;
        }
        Ok(results)
    }

    /// Each job's whole result. Our kernel writes the bias and the terms, and cuBLAS adds the base's products to that.
    /// In this order the kernel need not read the result, and cuBLAS reads it while it is busy with its product.
    pub(super) fn expand_and_add_products(&self, tokens: usize, jobs: &[LoraExpansion]) -> Result<Vec<Tensor>> {
        let launched: Vec<_> = jobs.iter().filter(|job| has_bias_or_terms(job)).collect();
        let mut expanded = self.launch_lora_expand(tokens, &launched)?.into_iter();

        let mut results = Vec::new();
        for job in jobs {
            let y = if has_bias_or_terms(job) { expanded.next() } else { None };
            results.push(add_products(self, job, y)?.context(NOTHING_TO_EXPAND)?);
        }
        Ok(results)
    }

    /// The sum of each job's bias and terms. Each job must fit one launch. They share one if they fit it together.
    fn launch_lora_expand(&self, tokens: usize, jobs: &[&LoraExpansion]) -> Result<Vec<Tensor>> {
        // A launch has `MOST_JOBS` places for jobs and as many for terms, so a job without terms still takes one.
        let places: usize = jobs.iter().map(|job| job.terms.len().max(1)).sum();
        if jobs.len() > 1 && places > MOST_JOBS {
            let (first, second) = jobs.split_at(jobs.len() / 2);
            let mut results = self.launch_lora_expand(tokens, first)?;
            results.extend(self.launch_lora_expand(tokens, second)?);
            return Ok(results);
        }

        let mut results = Vec::new();
        for job in jobs {
            results.push(self.output((tokens, expanded_width(job)?), self.dtype)?);
        }

        let mut kernel_jobs = Vec::new();
        let mut terms = Vec::new();
        for (job, y) in jobs.iter().zip(&results) {
            let width = y.dim(1)?;
            let first_term = int(terms.len())?;
            for term in &job.terms {
                terms.push(self.expand_term(term, tokens, width)?);
            }
            kernel_jobs.push(ExpandJob {
                y: Span::new(y, self.dtype, tokens * width)?,
                bias: Span::optional(job.bias, DType::F32, width)?,
                width: int(width)?,
                first_term,
                end_term: int(terms.len())?,
            });
        }

        let work = [largest(kernel_jobs.iter().map(|job| job.width)), tokens, kernel_jobs.len()];
        let arguments: [&dyn Argument; 3] = [&Jobs::of(&kernel_jobs), &Jobs::of(&terms), &int(tokens)?];
        // SAFETY: these are the parameters in lora.cuh, all the terms are in the list, and each has its job's sizes.
        unsafe { self.module.launch("lora_expand", work, &arguments) }?;
        Ok(results)
    }

    /// Describes a term of a result of `[tokens, width]`.
    fn expand_term<'a>(&self, term: &LoraTerm<'a>, tokens: usize, width: usize) -> Result<ExpandTerm<'a>> {
        let (term_width, rank) = term.factor.dims2()?;
        if term_width != width {
            bail!("a term of width {term_width} cannot be added to a width of {width}");
        }
        Ok(ExpandTerm {
            mask: self.mask(term.mask, tokens, width)?,
            u: Span::new(term.u, self.dtype, tokens * rank)?,
            factor: Factor::of(term.factor)?,
            scale: kept_factor(term.mask),
        })
    }

    pub(super) fn launch_lora_gradients(&self, jobs: &[LoraGradient]) -> Result<()> {
        for chunk in jobs.chunks(MOST_JOBS) {
            self.launch_gradient_chunk(chunk)?;
        }
        Ok(())
    }

    /// Adds the gradients of up to `MOST_JOBS` jobs, which have the same tokens.
    fn launch_gradient_chunk(&self, jobs: &[LoraGradient]) -> Result<()> {
        let tokens = jobs[0].x.dim(0)?;
        let inputs = contiguous(jobs.iter().map(|job| job.x))?;
        let [ranks_in_block, _, columns_in_block] = self.module.tile("lora_gradient")?;
        let mut kernel_jobs = Vec::new();
        let mut blocks = 0;
        for (job, x) in jobs.iter().zip(&inputs) {
            let (width, rank) = job.sum.dims2()?;
            let mask = self.mask(job.mask, tokens, width)?;
            let scale = kept_factor(job.mask);
            let x = Span::new(x, self.dtype, tokens * width)?;
            let u = Span::new(job.u, self.dtype, tokens * rank)?;
            kernel_jobs.push(GradientJob { x, u, mask, sum: Factor::of(&job.sum)?, partials: Span::default(), scale });
            blocks += width.div_ceil(columns_in_block) * rank.div_ceil(ranks_in_block);
        }

        // With several parts, each writes a partial sum of its own, and a second launch adds those up.
        let parts = token_parts(tokens, blocks);
        let mut partials = Vec::new();
        if parts > 1 {
            for job in jobs {
                partials.push(self.output((parts, job.sum.elem_count()), DType::F32)?);
            }
        }
        let mut sums = Vec::new();
        for (job, job_partials) in kernel_jobs.iter_mut().zip(&partials) {
            job.partials = Span::whole(job_partials, DType::F32)?;
            sums.push(GradientSum { partials: job.partials, sum: job.sum.values });
        }

        let ranks = largest(kernel_jobs.iter().map(|job| job.sum.rank));
        let columns = largest(kernel_jobs.iter().map(|job| job.sum.width));
        let work = [ranks, jobs.len() * parts, columns];
        // SAFETY: these are the parameters in lora.cuh, and each job's tensors have its sum's sizes.
        unsafe { self.module.launch("lora_gradient", work, &[&Jobs::of(&kernel_jobs), &int(tokens)?, &int(parts)?]) }?;
        // SAFETY: as above. With one part there are no sums, and nothing is launched.
        unsafe {
            self.module.launch("lora_gradient_sum", [ranks * columns, sums.len(), 1], &[&Jobs::of(&sums), &int(parts)?])
        }
    }
}
