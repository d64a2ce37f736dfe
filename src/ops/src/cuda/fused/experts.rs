//! Launches the kernels of experts.cuh and expert_factors.cuh. Each `repr(C)` struct is the one of the same name there.
//!
//! `crate::experts` defines the jobs. A slot is one token's visit to one expert. The base is the frozen weight, and a
//! term is an adapter's x·Aᵀ·Bᵀ, whose first product is u. The stored B interleaves the experts, so the kernels take a
//! copy in the contiguous form, where each expert's part is in one piece.
//!
//! A `Span` is a tensor's elements as a kernel's argument. A launch's work is its extent in x, y and z, and each block
//! takes one tile of that.

use candle_core::{DType, Result, Tensor, bail};

use super::{quantized::Quantized, state::Fused};
use crate::{
    Matrix, Routing,
    cuda::launch::{Span, arguments, int},
    direction::Direction,
    experts::{ExpertLayout, ExpertOutput, ExpertProduct, ExpertTerm},
};

/// With this many slots for an expert on average, the product is bound by arithmetic, and takes tall tiles.
/// A tile is the part of the result that one block computes. A short one has 32 slots, and a tall one 128 (64 in f32).
const MANY_SLOTS: usize = 64;

/// The operands of one product: `x: [slots, depth]`, and each expert's `[width, depth]`, or backward `[depth, width]`.
/// The default is no product.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Factors<'a> {
    x: Span<'a>,
    matrices: Span<'a>,
    depth: i32,
}

/// y = scale · (base + term) + bias + earlier, as `[slots, width]`.
#[repr(C)]
struct GroupedProduct<'a> {
    /// Expert e has the slots from `offsets[e]` up to `offsets[e + 1]`.
    offsets: Span<'a>,
    base: Factors<'a>,
    term: Factors<'a>,
    bias: Span<'a>,
    /// It is `y` itself if that is added to, and otherwise absent.
    earlier: Span<'a>,
    y: Span<'a>,
    width: i32,
    scale: f32,
}

/// The sizes of B, which is stored as `[out, rank, experts]`.
#[repr(C)]
struct Interleaved<'a> {
    offsets: Span<'a>,
    experts: i32,
    out: i32,
    rank: i32,
    /// Whether an expert's contiguous form is `[rank, out]`, and not `[out, rank]`.
    is_transposed: i32,
}

arguments!(GroupedProduct<'_>, Interleaved<'_>);

impl<'a> Interleaved<'a> {
    /// The layout of a tensor that is shaped like B. For the backward pass, its contiguous form is transposed.
    fn of(b: &Tensor, routing: &'a Routing, direction: Direction) -> Result<Self> {
        let (out, columns) = b.dims2()?;
        Ok(Self {
            offsets: Span::whole(&routing.offsets, DType::U32)?,
            experts: int(routing.experts())?,
            out: int(out)?,
            rank: int(columns / routing.experts())?,
            is_transposed: i32::from(direction == Direction::Backward),
        })
    }

    /// The work of a launch that copies or adds B: one expert's elements in x, and the experts in y.
    fn work(&self) -> [usize; 3] {
        [self.out as usize * self.rank as usize, self.experts as usize, 1]
    }
}

/// A term whose first product has been taken.
struct Projected {
    /// `[slots, rank]`
    u: Tensor,
    /// The copy of the other factor, which lies as the base's matrices do.
    second: Tensor,
}

/// What one launch adds up.
#[derive(Default)]
struct Parts<'a> {
    base: Factors<'a>,
    /// The base's matrices, if they are not in `base`.
    quantized: Option<Quantized<'a>>,
    term: Factors<'a>,
    bias: Option<&'a Tensor>,
}

/// Where the experts' gradient goes.
#[derive(Clone, Copy)]
enum Destination<'a> {
    /// A sum in f32.
    AddedTo(&'a Tensor),
    /// A new tensor in the element type.
    WrittenTo(&'a Tensor),
}

/// The kernels for one height of tile.
struct GroupedKernels {
    forward: &'static str,
    backward: &'static str,
    quantized_forward: &'static str,
    quantized_backward: &'static str,
}

const SHORT: GroupedKernels = GroupedKernels {
    forward: "grouped_short",
    backward: "grouped_short_backward",
    quantized_forward: "grouped_short_quantized",
    quantized_backward: "grouped_short_quantized_backward",
};

const TALL: GroupedKernels = GroupedKernels {
    forward: "grouped_tall",
    backward: "grouped_tall_backward",
    quantized_forward: "grouped_tall_quantized",
    quantized_backward: "grouped_tall_quantized_backward",
};

/// The kernel for a product with a base or with a term's second factor.
fn kernel_for(parts: &Parts, routing: &Routing, direction: Direction) -> &'static str {
    let kernels = if routing.slots() >= MANY_SLOTS * routing.experts() { TALL } else { SHORT };
    let is_quantized = parts.quantized.is_some();
    match direction {
        Direction::Forward if is_quantized => kernels.quantized_forward,
        Direction::Forward => kernels.forward,
        Direction::Backward if is_quantized => kernels.quantized_backward,
        Direction::Backward => kernels.backward,
    }
}

impl Fused {
    /// The experts' linear layer with its adapters. The first term shares the base's launch, and each further one has
    /// its own.
    pub(super) fn launch_expert_product(
        &self,
        job: &ExpertProduct,
        routing: &Routing,
        accumulator: Option<Tensor>,
    ) -> Result<ExpertOutput> {
        let x = job.x.contiguous()?;
        let mut terms = Vec::new();
        for term in &job.terms {
            terms.push(self.project_term(&x, term, job.direction, routing)?);
        }
        let mut y = accumulator;
        let mut remaining_terms = &terms[..];

        if let Some(weights) = job.weights {
            let width = job.base(weights).sizes(routing.experts())?.width;
            let dense = if let Matrix::Dense(values) = weights { Some(values.to_dtype(self.dtype)?) } else { None };
            let mut parts = Parts {
                base: self.factors(&x, dense.as_ref(), width, routing)?,
                quantized: Quantized::of(weights)?,
                bias: job.bias,
                ..Parts::default()
            };
            if let Some(first) = remaining_terms.split_off_first() {
                parts.term = self.factors(&first.u, Some(&first.second), width, routing)?;
            }
            let kernel = kernel_for(&parts, routing, job.direction);
            y = Some(self.launch_grouped(kernel, parts, routing, width, 1.0, y)?);
        }
        for term in remaining_terms {
            // With neither weights nor an accumulator there is no result, and only each `u` is returned.
            let Some(sum) = y else { break };
            let width = sum.dim(1)?;
            let parts = Parts { term: self.factors(&term.u, Some(&term.second), width, routing)?, ..Parts::default() };
            let kernel = kernel_for(&parts, routing, job.direction);
            y = Some(self.launch_grouped(kernel, parts, routing, width, 1.0, Some(sum))?);
        }
        Ok(ExpertOutput { y, projected: terms.into_iter().map(|term| term.u).collect() })
    }

    /// Copies a term's factors to the contiguous form, and multiplies `x` by the first of them.
    fn project_term(
        &self,
        x: &Tensor,
        term: &ExpertTerm,
        direction: Direction,
        routing: &Routing,
    ) -> Result<Projected> {
        let layout = Interleaved::of(term.b, routing, direction)?;
        let a = self.output(term.a.shape(), self.dtype)?;
        let b = self.output(term.b.shape(), self.dtype)?;

        let from_a = Span::whole(term.a, DType::F32)?;
        let from_b = Span::whole(term.b, DType::F32)?;
        let to_a = Span::whole(&a, self.dtype)?;
        let to_b = Span::whole(&b, self.dtype)?;
        // SAFETY: these are the parameters in expert_factors.cuh, and each copy has its factor's size.
        unsafe {
            self.module.launch("copy_expert_factors", layout.work(), &[&layout, &from_a, &from_b, &to_a, &to_b])
        }?;

        // The forward pass multiplies by A and then B, and the backward pass by B and then A.
        let mut first = a;
        let mut second = b;
        if direction == Direction::Backward {
            std::mem::swap(&mut first, &mut second);
        }
        let rank = layout.rank as usize;
        let parts = Parts { base: self.factors(x, Some(&first), rank, routing)?, ..Parts::default() };
        let u = self.launch_grouped("grouped_thin", parts, routing, rank, term.scale, None)?;
        Ok(Projected { u, second })
    }

    /// `x` with the experts' matrices, which give a result of this width. Quantised ones are absent here, and go to the
    /// kernel apart.
    fn factors<'a>(
        &self,
        x: &'a Tensor,
        matrices: Option<&'a Tensor>,
        width: usize,
        routing: &Routing,
    ) -> Result<Factors<'a>> {
        let depth = x.dim(1)?;
        Ok(Factors {
            x: Span::new(x, self.dtype, routing.slots() * depth)?,
            matrices: Span::optional(matrices, self.dtype, routing.experts() * width * depth)?,
            depth: int(depth)?,
        })
    }

    /// `scale · (base + term) + bias` as `[slots, width]`, added to `accumulator` if that is given.
    fn launch_grouped(
        &self,
        kernel: &'static str,
        parts: Parts,
        routing: &Routing,
        width: usize,
        scale: f32,
        accumulator: Option<Tensor>,
    ) -> Result<Tensor> {
        let adds = accumulator.is_some();
        let y = self.accumulator_or_output(accumulator, routing.slots(), width)?;
        let product = GroupedProduct {
            offsets: Span::whole(&routing.offsets, DType::U32)?,
            base: parts.base,
            term: parts.term,
            bias: Span::optional(parts.bias, DType::F32, routing.experts() * width)?,
            earlier: if adds { Span::whole(&y, self.dtype)? } else { Span::default() },
            y: Span::whole(&y, self.dtype)?,
            width: int(width)?,
            scale,
        };

        let [_, slots_in_block, _] = self.module.tile(kernel)?;
        // Each expert's slots may end in a tile that is only partly full, so there is one more tile for each.
        let work = [width, routing.slots() + routing.experts() * slots_in_block, 1];
        // SAFETY: these are the parameters in experts.cuh, and the tensors have the routing's slots and experts.
        unsafe {
            match &parts.quantized {
                Some(weight) => self.module.launch(kernel, work, &[&product, weight]),
                None => self.module.launch(kernel, work, &[&product]),
            }
        }?;
        Ok(y)
    }

    /// Adds each expert's `dyᵀ·x` to `sum`. The stacked layout is A's, whose gradient is added where it lies. B's is
    /// first made in the contiguous form, and in the element type.
    pub(super) fn launch_add_grouped_gradient(
        &self,
        sum: &Tensor,
        dy: &Tensor,
        x: &Tensor,
        routing: &Routing,
        layout: ExpertLayout,
    ) -> Result<()> {
        if layout == ExpertLayout::Stacked {
            return self.launch_grouped_gradient(Destination::AddedTo(sum), dy, x, routing);
        }

        // `Backward` chooses the transposed contiguous form, in which the gradient is made below.
        let layout = Interleaved::of(sum, routing, Direction::Backward)?;
        if layout.out != int(dy.dim(1)?)? {
            bail!("the gradient of {:?} does not fit a factor of {:?}", dy.shape(), sum.shape());
        }
        let contiguous = self.output(sum.shape(), self.dtype)?;
        // For B, `x` is the thin operand and `dy` the wide one, so each expert's gradient comes out transposed.
        self.launch_grouped_gradient(Destination::WrittenTo(&contiguous), x, dy, routing)?;

        let from = Span::whole(&contiguous, self.dtype)?;
        let to = Span::whole(sum, DType::F32)?;
        // SAFETY: these are the parameters in expert_factors.cuh, and both tensors have the layout's size.
        unsafe { self.module.launch("add_interleaved", layout.work(), &[&layout, &from, &to]) }
    }

    /// Computes each expert's `uᵀ·x`.
    fn launch_grouped_gradient(
        &self,
        destination: Destination,
        u: &Tensor,
        x: &Tensor,
        routing: &Routing,
    ) -> Result<()> {
        let u = u.contiguous()?;
        let x = x.contiguous()?;
        let rank = u.dim(1)?;
        let width = x.dim(1)?;

        let offsets = Span::whole(&routing.offsets, DType::U32)?;
        let thin = Span::new(&u, self.dtype, routing.slots() * rank)?;
        let wide = Span::new(&x, self.dtype, routing.slots() * width)?;
        let size = routing.experts() * rank * width;
        // The kernel has an argument for each kind of destination, and the other one stays absent.
        let mut sums = Span::default();
        let mut y = Span::default();
        match destination {
            Destination::AddedTo(result) => sums = Span::new(result, DType::F32, size)?,
            Destination::WrittenTo(result) => y = Span::new(result, self.dtype, size)?,
        }
        // SAFETY: these are the parameters in expert_factors.cuh, and both inputs have the routing's slots.
        unsafe {
            self.module.launch(
                "grouped_gradient",
                [width, rank, routing.experts()],
                &[&offsets, &thin, &wide, &sums, &y, &int(rank)?, &int(width)?],
            )
        }
    }
}
