//! The trials of the kernels that gated, recurrent and sparse layers use. `trials` says what a trial is.
//!
//! Each runs twice: with widths that are multiples of 8 if `is_aligned`, and otherwise with odd ones. The sizes take a
//! kernel's loops round more than once and end in a part of a tile. `keep` records results, to be compared with another
//! backend's. A slot is one token at one of its experts.

use candle_core::{Result, Tensor};

use super::inputs::Trial;
use crate::{
    Activation, Glu, Matrix, Packing, Routing, Scan, ScanHeads, Selection, StepWeights, TopK,
    direction::Direction,
    experts::{ExpertLayout, ExpertProduct, ExpertTerm},
};

/// The factors of a low-rank term on experts.
struct Factors {
    a: Tensor,
    b: Tensor,
}

fn terms_of(factors: &[Factors]) -> Vec<ExpertTerm<'_>> {
    factors.iter().map(|Factors { a, b }| ExpertTerm { a, b, scale: 0.125 }).collect()
}

impl Trial<'_> {
    pub fn gating(&mut self, is_aligned: bool) -> Result<()> {
        let rows = self.between(2, 7);
        let width = self.width(1030, 1300, is_aligned);
        let a = self.matrix(rows, width)?;
        let b = self.matrix(rows, width)?;
        let column = self.matrix(rows, 1)?;

        for other in [None, Some(&b), Some(&column)] {
            self.keep("gating", [self.backend.multiply(&a, other, 0.7)?])?;
        }
        self.keep("gating", [self.backend.soft_cap(&a, 1.5, None)?])?;
        self.keep("gating backward", [self.backend.row_dots(&a, &b)?])?;
        self.keep("gating backward", [self.backend.soft_cap(&a, 1.5, Some(&b))?])?;

        let x = self.matrix(rows, 2 * width)?;
        let clamped = Glu::Clamped { alpha: 1.7, limit: 1.25 };
        for glu in [Glu::Halves(Activation::Silu), Glu::Halves(Activation::GeluTanh), clamped] {
            self.keep("gating", [self.backend.glu(glu, &x)?])?;
            self.keep("gating backward", [self.backend.glu_backward(glu, &x, &b)?])?;
        }
        Ok(())
    }

    pub fn convolution(&mut self, is_aligned: bool) -> Result<()> {
        let size = self.between(2, 5);
        let channels = self.width(1030, 1300, is_aligned);
        let prefix = self.between(0, 5);
        let taps = self.floats(size, channels)?;
        let bias = if is_aligned { Some(self.vector(channels)?) } else { None };

        let packing = if is_aligned { self.batch(prefix + 1, 6) } else { self.tree(prefix, 6) };
        let x = self.matrix(packing.tokens(), channels)?;
        self.keep("convolution", [self.backend.convolve(&x, &taps, bias.as_ref(), &packing)?])?;
        self.keep("convolution backward", [self.backend.convolve_backward(&x, &taps, &packing)?])?;

        // A row that goes on from a cache has inputs for some earlier tokens before those of its two new ones.
        let cached = Packing::single(9, 2);
        let earlier = self.between(1, size - 1);
        let x = self.matrix(earlier + 2, channels)?;
        self.keep("convolution", [self.backend.convolve(&x, &taps, bias.as_ref(), &cached)?])
    }

    /// The aligned shape has the delta rule and the largest keys. The other is Mamba2's, and may have no prefix.
    pub fn scan(&mut self, is_aligned: bool) -> Result<()> {
        let key_size = if is_aligned { 128 } else { self.odd_width(3, 60) };
        let value_size = if is_aligned { self.aligned_width(65, 80) } else { self.odd_width(17, 40) };
        let key_heads = if is_aligned { 1 } else { 2 };
        let heads = ScanHeads { key: key_heads, value: 2 * key_heads, key_size, value_size, is_delta_rule: is_aligned };

        let prefix = self.prefix_length(40, is_aligned);
        let longest = self.between(97, 110);
        let cached = Packing::single(7, self.between(1, 5));
        let batch = self.batch(prefix, longest);
        let tree = self.tree(prefix, 35);
        for packing in [batch, tree, cached] {
            self.scan_over(heads, &packing)?;
        }
        Ok(())
    }

    fn scan_over(&mut self, heads: ScanHeads, packing: &Packing) -> Result<()> {
        let tokens = packing.tokens();
        let a = self.matrix(tokens, heads.value)?;
        let b = if heads.is_delta_rule { Some(self.matrix(tokens, heads.value)?) } else { None };
        // The decay is slow enough for a state to outlast a chunk.
        let weights = StepWeights {
            log_rate: self.changed_vector(heads.value, |rates| rates - 4.0)?,
            bias: self.vector(heads.value)?,
            limits: if heads.is_delta_rule { (0.0, f32::INFINITY) } else { (0.125, 1.5) },
        };
        let [g, beta] = self.backend.scan_steps(&a, b.as_ref(), &weights)?;

        // The delta rule needs keys that are no longer than about 1.
        let q = self.scaled_matrix(tokens, heads.key * heads.key_size, 1.0 / 16.0)?;
        let k = self.scaled_matrix(tokens, heads.key * heads.key_size, 1.0 / 16.0)?;
        let v = self.matrix(tokens, heads.value * heads.value_size)?;
        let mut scan = Scan { heads, inputs: [q, k, v, g, beta], skip: None };
        if !heads.is_delta_rule {
            scan.skip = Some(self.changed_vector(heads.value, |skip| skip / 16.0)?);
        }

        if packing.past() > 0 {
            let state = self.floats(heads.value * heads.key_size, heads.value_size)?.reshape(heads.state_shape())?;
            let (y, final_state) = self.backend.scan(&scan, packing, Some(&state))?;
            self.keep("scan", final_state)?;
            return self.keep("scan", [y]);
        }

        let dy = self.matrix(tokens, heads.value * heads.value_size)?;
        let (y, _) = self.backend.scan(&scan, packing, None)?;
        self.keep("scan", [y])?;

        let [dq, dk, dv, dg, d_beta] = self.backend.scan_backward(&scan, packing, &dy)?;
        let (da, db) = self.backend.scan_steps_backward(&a, b.as_ref(), &weights, [&dg, &d_beta])?;
        self.keep("scan backward", [dq, dk, dv, dg, d_beta, da])?;
        self.keep("scan backward", db)
    }

    /// The aligned shape has a few experts with more than a tile of slots. The other has more experts than a warp has
    /// lanes, of which some have no slot.
    pub fn experts(&mut self, is_aligned: bool) -> Result<()> {
        if is_aligned { self.few_experts() } else { self.many_experts() }
    }

    fn few_experts(&mut self) -> Result<()> {
        let tokens = self.between(130, 140);
        let experts = 2;
        let top_k = TopK { count: 2, is_normalized: true, scales: Some(self.vector(experts)?) };
        let logits = self.matrix(tokens, experts)?;
        let routing = self.routing(&logits, &top_k)?;

        let rows = self.aligned_width(65, 72);
        let weights = Matrix::Dense(self.matrix(experts * rows, 160)?);
        self.expert_layer(&routing, &weights, &[16, 8])?;

        let (few_slots, _) = self.backend.route(&logits.narrow(0, 0, 5)?, &top_k)?;
        // A kernel loads ahead into a ring of buffers. Sums of 520 terms forward and 200 backward make it reuse them.
        let deep = Matrix::Dense(self.matrix(experts * 200, 520)?);
        self.expert_layer(&few_slots, &deep, &[8])?;

        // A few slots are enough to try each format. For experts with many slots a GPU has other kernels, whose tiles
        // are taller, and one format is enough for those.
        let quantized = self.quantized(experts * rows, 160)?;
        for weights in &quantized {
            self.expert_layer(&few_slots, weights, &[])?;
        }
        let q4 = &quantized[1];
        self.expert_layer(&routing, q4, &[8])
    }

    fn many_experts(&mut self) -> Result<()> {
        let tokens = self.between(1, 3);
        let experts = self.between(33, 40);
        let top_k = TopK { count: 3, is_normalized: false, scales: None };
        let logits = self.matrix(tokens, experts)?;
        let routing = self.routing(&logits, &top_k)?;

        let rows = self.odd_width(129, 140);
        let columns = self.odd_width(65, 75);
        let weights = Matrix::Dense(self.matrix(experts * rows, columns)?);
        self.expert_layer(&routing, &weights, &[3, 17])
    }

    /// Routes by these logits, and keeps the results of that and of its backward pass.
    fn routing(&mut self, logits: &Tensor, top_k: &TopK) -> Result<Routing> {
        let (routing, weights) = self.backend.route(logits, top_k)?;
        let Selection { rows, starts, places, .. } = routing.tokens.clone();
        self.keep("routing", [routing.offsets.clone(), rows, starts, places, weights])?;

        let d_weights = self.matrix(logits.dim(0)? * top_k.count, 1)?;
        self.keep("routing backward", [self.backend.route_backward(logits, top_k, &routing, &d_weights)?])?;
        Ok(routing)
    }

    /// The experts' products and their gradients, with a term of each rank.
    fn expert_layer(&mut self, routing: &Routing, weights: &Matrix, ranks: &[usize]) -> Result<()> {
        let experts = routing.experts();
        let (stacked_rows, columns) = weights.dims2()?;
        let rows = stacked_rows / experts;
        let x = self.scaled_matrix(routing.slots(), columns, 0.25)?;
        let dy = self.scaled_matrix(routing.slots(), rows, 0.25)?;
        let bias = self.floats(experts, rows)?;
        let mut factors = Vec::new();
        for rank in ranks {
            let a = self.floats(experts * rank, columns)?;
            let b = self.floats(rows, rank * experts)?;
            factors.push(Factors { a, b });
        }

        let job = ExpertProduct {
            x: &x,
            weights: Some(weights),
            bias: Some(&bias),
            terms: terms_of(&factors),
            direction: Direction::Forward,
        };
        let forward = self.backend.expert_product(&job, routing, None)?;
        let job = ExpertProduct { x: &dy, bias: None, direction: Direction::Backward, ..job };
        let backward = self.backend.expert_product(&job, routing, Some(x.copy()?))?;
        self.keep("experts", forward.y)?;
        self.keep("experts backward", backward.y)?;

        for ((Factors { a, b }, u), du) in factors.into_iter().zip(forward.projected).zip(backward.projected) {
            // The factors are not needed again, so they serve as the sums that their gradients are added to.
            self.backend.add_grouped_gradient(&a, &du, &x, routing, ExpertLayout::Stacked)?;
            self.backend.add_grouped_gradient(&b, &dy, &u, routing, ExpertLayout::Interleaved)?;
            self.keep("experts", [u])?;
            self.keep("experts backward", [du, a, b])?;
        }
        Ok(())
    }
}
