//! Launches the kernels of routing.cuh and experts.cuh. Each struct here is the one of the same name there.

use candle_core::{DType, Result, Tensor};

use super::{state::Fused, weight::Weight};
use crate::{
    Routing, Selection, TopK,
    cuda::launch::{Span, arguments, int},
    direction::Direction,
    experts::{ExpertLayout, GroupedMatmul},
};

#[repr(C)]
struct Router<'a> {
    logits: Span<'a>,
    scales: Span<'a>,
    tokens: i32,
    experts: i32,
    count: i32,
    is_normalized: i32,
}

#[repr(C)]
struct Experts<'a> {
    offsets: Span<'a>,
    rows: i32,
    columns: i32,
    is_interleaved: i32,
}

#[repr(C)]
struct GroupedProduct<'a> {
    x: Span<'a>,
    bias: Span<'a>,
    y: Span<'a>,
    scale: f32,
    adds_to_y: i32,
}

arguments!(Router<'_>, Experts<'_>, GroupedProduct<'_>);

/// The whole of a u32 tensor.
fn indices(tensor: &Tensor) -> Result<Span<'_>> {
    Span::new(tensor, DType::U32, tensor.elem_count())
}

impl<'a> Experts<'a> {
    fn new(routing: &'a Routing, (rows, columns): (usize, usize), layout: ExpertLayout) -> Result<Self> {
        let is_interleaved = (layout == ExpertLayout::Interleaved).into();
        Ok(Self { offsets: indices(&routing.offsets)?, rows: int(rows)?, columns: int(columns)?, is_interleaved })
    }
}

impl Fused {
    fn router<'a>(&self, logits: &'a Tensor, top_k: &'a TopK) -> Result<Router<'a>> {
        let (tokens, experts) = logits.dims2()?;
        Ok(Router {
            logits: Span::new(logits, self.dtype, tokens * experts)?,
            scales: Span::optional(top_k.scales.as_ref(), DType::F32, experts)?,
            tokens: int(tokens)?,
            experts: int(experts)?,
            count: int(top_k.count)?,
            is_normalized: top_k.is_normalized.into(),
        })
    }

    pub(super) fn launch_route(&self, logits: &Tensor, top_k: &TopK) -> Result<(Routing, Tensor)> {
        let ((tokens, experts), router) = (logits.dims2()?, self.router(logits, top_k)?);
        let (slots, list) = (tokens * top_k.count, |length| self.output(length, DType::U32));
        let (choices, by_token) = (list(slots)?, self.output(slots, DType::F32)?);
        let [chosen, unsorted] = [indices(&choices)?, Span::new(&by_token, DType::F32, slots)?];
        // SAFETY: these are the parameters in routing.cuh, and both results have a place for each slot.
        unsafe { self.module.launch("top_k", [tokens, 1, 1], &[&router, &chosen, &unsorted]) }?;

        let (offsets, weights) = (list(experts + 1)?, self.output((slots, 1), self.dtype)?);
        let selection =
            Selection { rows: list(slots)?, starts: list(tokens + 1)?, places: list(slots)?, on_host: None };
        let [rows, starts, places] =
            [indices(&selection.rows)?, indices(&selection.starts)?, indices(&selection.places)?];
        let [to_offsets, to_weights] = [indices(&offsets)?, Span::new(&weights, self.dtype, slots)?];
        // SAFETY: these are the parameters in routing.cuh, and every choice is one of the experts.
        unsafe {
            self.module.launch(
                "sort_by_expert",
                [experts, 1, 1],
                &[&chosen, &unsorted, &to_offsets, &rows, &starts, &places, &to_weights, &router.count],
            )
        }?;
        Ok((Routing { tokens: selection, offsets, choices }, weights))
    }

    pub(super) fn launch_route_backward(
        &self,
        logits: &Tensor,
        top_k: &TopK,
        routing: &Routing,
        dy: &Tensor,
    ) -> Result<Tensor> {
        let (router, tokens, dx) =
            (self.router(logits, top_k)?, logits.dim(0)?, self.output(logits.shape(), self.dtype)?);
        let [choices, places] = [indices(&routing.choices)?, indices(&routing.tokens.places)?];
        let [dy, to] = [Span::new(dy, self.dtype, tokens * top_k.count)?, Span::new(&dx, self.dtype, dx.elem_count())?];
        // SAFETY: these are the parameters in routing.cuh, and the routing was made from these logits.
        unsafe { self.module.launch("top_k_backward", [tokens, 1, 1], &[&router, &choices, &places, &dy, &to]) }?;
        Ok(dx)
    }

    pub(super) fn launch_grouped_matmul(
        &self,
        job: &GroupedMatmul,
        routing: &Routing,
        accumulator: Option<Tensor>,
    ) -> Result<Tensor> {
        let (x, count, slots) = (job.x.contiguous()?, routing.experts(), routing.choices.elem_count());
        let ((sizes, width), adds_to_y) = (job.sizes(count)?, accumulator.is_some().into());
        let y = accumulator.map_or_else(|| self.output((slots, width), self.dtype), Ok)?;
        let operands = GroupedProduct {
            x: Span::new(&x, self.dtype, slots * x.dim(1)?)?,
            bias: Span::optional(job.bias, DType::F32, count * width)?,
            y: Span::new(&y, self.dtype, slots * width)?,
            scale: job.scale,
            adds_to_y,
        };
        let name = if job.direction == Direction::Forward { "grouped_matmul" } else { "grouped_matmul_backward" };
        let (experts, weight) = (Experts::new(routing, sizes, job.layout)?, Weight::of(job.weights, self.dtype)?);
        let work = [slots + count * self.module.tile(name)?[0], width, 1];
        // SAFETY: these are the parameters in experts.cuh, and the tensors have the routing's slots and the weights' sizes.
        unsafe { self.module.launch(name, work, &[&experts, &weight, &operands]) }?;
        Ok(y)
    }

    pub(super) fn launch_grouped_gradient(
        &self,
        dy: &Tensor,
        x: &Tensor,
        routing: &Routing,
        layout: ExpertLayout,
    ) -> Result<Tensor> {
        let (dy, x, count, slots) =
            (dy.contiguous()?, x.contiguous()?, routing.experts(), routing.choices.elem_count());
        let (rows, columns) = (dy.dim(1)?, x.dim(1)?);
        let shape = if layout == ExpertLayout::Stacked { (count * rows, columns) } else { (rows, columns * count) };
        let (sums, experts) = (self.output(shape, DType::F32)?, Experts::new(routing, (rows, columns), layout)?);
        let [dy, x] = [Span::new(&dy, self.dtype, slots * rows)?, Span::new(&x, self.dtype, slots * columns)?];
        let to = Span::new(&sums, DType::F32, count * rows * columns)?;
        // SAFETY: these are the parameters in experts.cuh, and both inputs have the routing's slots.
        unsafe { self.module.launch("grouped_gradient", [count, rows, columns], &[&experts, &dy, &x, &to]) }?;
        Ok(sums)
    }
}
