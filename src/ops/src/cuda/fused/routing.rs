//! Launches the kernels of routing.cuh. Each struct here is the one of the same name there.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Routing, Selection, TopK,
    cuda::launch::{Span, arguments, int},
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

arguments!(Router<'_>);

/// The whole of a u32 tensor.
fn indices(tensor: &Tensor) -> Result<Span<'_>> {
    Span::whole(tensor, DType::U32)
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
        let (tokens, experts) = logits.dims2()?;
        let router = self.router(logits, top_k)?;
        let slots = tokens * top_k.count;
        let list = |length| self.output(length, DType::U32);
        let choices = list(slots)?;
        let weights_by_token = self.output(slots, DType::F32)?;

        let chosen = indices(&choices)?;
        let unsorted_weights = Span::new(&weights_by_token, DType::F32, slots)?;
        // SAFETY: these are the parameters in routing.cuh, and both results have a place for each slot.
        unsafe { self.module.launch("top_k", [tokens, 1, 1], &[&router, &chosen, &unsorted_weights]) }?;

        let offsets = list(experts + 1)?;
        let weights = self.output((slots, 1), self.dtype)?;
        let selection =
            Selection { rows: list(slots)?, starts: list(tokens + 1)?, places: list(slots)?, on_host: None };

        let rows = indices(&selection.rows)?;
        let starts = indices(&selection.starts)?;
        let places = indices(&selection.places)?;
        let to_offsets = indices(&offsets)?;
        let to_weights = Span::new(&weights, self.dtype, slots)?;
        // SAFETY: these are the parameters in routing.cuh, and every choice is one of the experts.
        unsafe {
            self.module.launch(
                "sort_by_expert",
                [experts, 1, 1],
                &[&chosen, &unsorted_weights, &to_offsets, &rows, &starts, &places, &to_weights, &router.count],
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
        let router = self.router(logits, top_k)?;
        let tokens = logits.dim(0)?;
        let dx = self.output(logits.shape(), self.dtype)?;

        let choices = indices(&routing.choices)?;
        let places = indices(&routing.tokens.places)?;
        let dy = Span::new(dy, self.dtype, tokens * top_k.count)?;
        let to = Span::whole(&dx, self.dtype)?;
        // SAFETY: these are the parameters in routing.cuh, and the routing was made from these logits.
        unsafe { self.module.launch("top_k_backward", [tokens, 1, 1], &[&router, &choices, &places, &dy, &to]) }?;
        Ok(dx)
    }
}
