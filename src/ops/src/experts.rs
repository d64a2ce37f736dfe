//! The types of a mixture of experts: the routing of tokens to experts, and the grouped matmul over each expert's tokens.
//!
//! A token's visit to one of its experts is a slot. The slots are sorted by expert, and within an expert by token, so
//! each expert multiplies one run of rows. The routing stays on the device, where kernels read it.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use crate::{Matrix, Selection, direction::Direction};

/// How a router's logits become a choice of experts, with a weight for each.
#[derive(Clone)]
pub struct TopK {
    /// How many experts each token visits.
    pub count: usize,
    /// Whether the softmax is taken over the chosen experts only, so that their weights sum to 1.
    pub is_normalized: bool,
    /// A frozen f32 factor on each expert's weight.
    pub scales: Option<Tensor>,
}

/// The slots of a batch. Its tensors are u32.
#[derive(Clone)]
pub struct Routing {
    /// Each slot's token, and the reverse map.
    pub tokens: Selection,
    /// `[experts + 1]`: expert e has the slots from `offsets[e]` up to `offsets[e + 1]`.
    pub offsets: Tensor,
    /// `[tokens · count]`: each token's experts, the best first. `tokens.places` has their slots in the same order.
    pub(crate) choices: Tensor,
}

impl Routing {
    pub fn experts(&self) -> usize {
        self.offsets.elem_count() - 1
    }

    pub fn slots(&self) -> usize {
        self.choices.elem_count()
    }

    /// Each expert's slots. On a GPU this waits for the card.
    pub fn slots_on_host(&self) -> Result<Vec<Range<usize>>> {
        let offsets = self.offsets.to_vec1::<u32>()?;
        Ok(offsets.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize).collect())
    }
}

/// How the `[out, in]` matrices of all the experts lie in one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertLayout {
    /// `[experts · out, in]`
    Stacked,
    /// `[out, in · experts]`, with the expert as the last index. PEFT stores LoRA's B so.
    Interleaved,
}

/// The operands of a grouped matmul: `scale · x·Wₑᵀ + biasₑ` for each slot and its expert e, or backward `scale · x·Wₑ`.
pub struct GroupedMatmul<'a> {
    /// `[slots, in]`, or backward `[slots, out]`.
    pub x: &'a Tensor,
    pub weights: &'a Matrix,
    pub layout: ExpertLayout,
    pub direction: Direction,
    /// `[experts, out]` in f32.
    pub bias: Option<&'a Tensor>,
    pub scale: f32,
}

/// The sizes of a [`GroupedMatmul`].
pub(crate) struct GroupedSizes {
    /// One expert's matrix is `[rows, columns]`, which is `[out, in]`.
    pub rows: usize,
    pub columns: usize,
    /// The width of the result.
    pub width: usize,
}

impl GroupedMatmul<'_> {
    /// Fails unless `x` fits the experts' matrices.
    pub(crate) fn sizes(&self, experts: usize) -> Result<GroupedSizes> {
        let (mut rows, mut columns) = self.weights.dims2()?;
        match self.layout {
            ExpertLayout::Stacked => rows /= experts,
            ExpertLayout::Interleaved => columns /= experts,
        }

        let is_forward = self.direction == Direction::Forward;
        let depth = if is_forward { columns } else { rows };
        let width = if is_forward { rows } else { columns };
        if self.x.dim(1)? != depth || self.weights.is_transposed() {
            bail!("cannot multiply {:?} by experts of [{rows}, {columns}]", self.x.shape());
        }
        Ok(GroupedSizes { rows, columns, width })
    }
}

/// A low-rank term on experts, with A as `[experts · rank, in]` and B as `[out, rank · experts]`, contiguous and in f32.
pub struct ExpertTerm<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub scale: f32,
}

/// The experts' linear layer with its adapters: `x·Wₑᵀ + biasₑ + Σ u·Bₑᵀ` with `u = scale · x·Aₑᵀ` for each slot and its
/// expert e, or backward `x·Wₑ + Σ u·Aₑ` with `u = scale · x·Bₑ`.
pub struct ExpertProduct<'a> {
    /// `[slots, in]`, or backward `[slots, out]`.
    pub x: &'a Tensor,
    /// `[experts · out, in]`. Without them there is no bias either.
    pub weights: Option<&'a Matrix>,
    /// `[experts, out]` in f32.
    pub bias: Option<&'a Tensor>,
    pub terms: Vec<ExpertTerm<'a>>,
    pub direction: Direction,
}

impl ExpertProduct<'_> {
    /// The product with the weights alone.
    pub(crate) fn base<'a>(&'a self, weights: &'a Matrix) -> GroupedMatmul<'a> {
        let Self { x, bias, direction, .. } = *self;
        GroupedMatmul { x, weights, layout: ExpertLayout::Stacked, direction, bias, scale: 1.0 }
    }
}

/// The result of an [`ExpertProduct`].
pub struct ExpertOutput {
    /// It is computed only if there were weights or an accumulator for the terms to be added to.
    pub y: Option<Tensor>,
    /// Each term's u, as `[slots, rank]`.
    pub projected: Vec<Tensor>,
}
