//! Launches the kernels of routing.cuh. Each struct here is the one of the same name there.
//!
//! A slot is one token's visit to one expert. `crate::experts` describes the `Routing` that lists them.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Routing, Selection, TopK,
    cuda::launch::{Span, arguments, int},
};

#[repr(C)]
struct Router<'a> {
    logits: Span<'a>,
    /// A factor on each expert's weight. It may be absent.
    scales: Span<'a>,
    tokens: i32,
    experts: i32,
    /// How many experts each token visits.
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

    /// Chooses each token's experts, and sorts the slots by expert. It also gives each slot's weight, as `[slots, 1]`.
    pub(super) fn launch_route(&self, logits: &Tensor, top_k: &TopK) -> Result<(Routing, Tensor)> {
        let (tokens, experts) = logits.dims2()?;
        let router = self.router(logits, top_k)?;
        let slots = tokens * top_k.count;
        let new_indices = |length| self.output(length, DType::U32);
        let choices = new_indices(slots)?;
        let weights_by_token = self.output(slots, DType::F32)?;

        let chosen = indices(&choices)?;
        let unsorted_weights = Span::new(&weights_by_token, DType::F32, slots)?;
        // SAFETY: these are the parameters in routing.cuh, and both results have a place for each slot.
        unsafe { self.module.launch("top_k", [tokens, 1, 1], &[&router, &chosen, &unsorted_weights]) }?;

        let offsets = new_indices(experts + 1)?;
        let weights = self.output((slots, 1), self.dtype)?;
        let selection = Selection {
            rows: new_indices(slots)?,
            starts: new_indices(tokens + 1)?,
            places: new_indices(slots)?,
            on_host: None,
        };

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

    /// The gradient of the logits, from `dy`, which is that of the slots' weights.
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
