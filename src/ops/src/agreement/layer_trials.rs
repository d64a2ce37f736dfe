//! The trials of the kernels that gated, recurrent and sparse layers use. `trials` says what a trial is.

use candle_core::{Result, Tensor};

use super::inputs::Trial;
use crate::{
    Activation, Glu, Matrix, Packing, Routing, Scan, ScanHeads, StepWeights, TopK,
    direction::Direction,
    experts::{ExpertLayout, ExpertProduct, ExpertTerm},
};

impl Trial<'_> {
    pub fn gating(&mut self, is_aligned: bool) -> Result<()> {
        let (rows, width) = (self.between(2, 7), self.width(1030, 1300, is_aligned));
        let (a, b, column) = (self.matrix(rows, width)?, self.matrix(rows, width)?, self.matrix(rows, 1)?);
        for other in [None, Some(&b), Some(&column)] {
            self.keep("gating", [self.backend.multiply(&a, other, 0.7)?])?;
        }
        self.keep("gating", [self.backend.soft_cap(&a, 1.5, None)?])?;
        self.keep("gating backward", [self.backend.row_dots(&a, &b)?, self.backend.soft_cap(&a, 1.5, Some(&b))?])?;
        let x = self.matrix(rows, 2 * width)?;
        for glu in
            [Glu::Halves(Activation::Silu), Glu::Halves(Activation::GeluTanh), Glu::Clamped { alpha: 1.7, limit: 1.25 }]
        {
            self.keep("gating", [self.backend.glu(glu, &x)?])?;
            self.keep("gating backward", [self.backend.glu_backward(glu, &x, &b)?])?;
        }
        Ok(())
    }

    pub fn convolution(&mut self, is_aligned: bool) -> Result<()> {
        let (size, channels, prefix) = (self.between(2, 5), self.width(1030, 1300, is_aligned), self.between(0, 5));
        let (taps, bias) = (self.floats(size, channels)?, is_aligned.then(|| self.vector(channels)).transpose()?);
        let packing = if is_aligned { self.batch(prefix + 1, 6) } else { self.tree(prefix, 6) };
        let x = self.matrix(packing.tokens(), channels)?;
        self.keep("convolution", [self.backend.convolve(&x, &taps, bias.as_ref(), &packing)?])?;
        self.keep("convolution backward", [self.backend.convolve_backward(&x, &taps, &packing)?])?;
        let (earlier, cached) = (self.between(1, size - 1), Packing::single(9, 2));
        let x = self.matrix(earlier + 2, channels)?;
        self.keep("convolution", [self.backend.convolve(&x, &taps, bias.as_ref(), &cached)?])
    }

    /// The aligned shape has the delta rule and the largest keys. The other is Mamba2's, and may have no prefix.
    pub fn scan(&mut self, is_aligned: bool) -> Result<()> {
        let key_size = if is_aligned { 128 } else { self.between(3, 60) | 1 };
        let value_size = if is_aligned { self.width(65, 80, true) } else { self.width(17, 40, false) };
        let key = if is_aligned { 1 } else { 2 };
        let heads = ScanHeads { key, value: 2 * key, key_size, value_size, is_delta_rule: is_aligned };
        let prefix = if is_aligned { self.between(1, 40) } else { self.draws.below(2) * self.between(1, 40) };
        let longest = self.between(97, 110);
        let cached = Packing::single(7, self.between(1, 5));
        for packing in [self.batch(prefix, longest), self.tree(prefix, 35), cached] {
            let tokens = packing.tokens();
            let (a, b) =
                (self.matrix(tokens, heads.value)?, is_aligned.then(|| self.matrix(tokens, heads.value)).transpose()?);
            let limits = if is_aligned { (0.0, f32::INFINITY) } else { (0.125, 1.5) };
            // The decay is slow enough for a state to outlast a chunk.
            let weights = StepWeights {
                log_rate: self.changed_vector(heads.value, |rates| rates - 4.0)?,
                bias: self.vector(heads.value)?,
                limits,
            };
            let [g, beta] = self.backend.scan_steps(&a, b.as_ref(), &weights)?;
            // The delta rule needs keys that are no longer than about 1.
            let mut keys = || self.scaled_matrix(tokens, key * key_size, 1.0 / 16.0);
            let inputs = [keys()?, keys()?, self.matrix(tokens, heads.value * value_size)?, g, beta];
            let scan = Scan {
                heads,
                inputs,
                skip: (!is_aligned).then(|| self.changed_vector(heads.value, |skip| skip / 16.0)).transpose()?,
            };
            if packing.past() > 0 {
                let state = self.floats(heads.value * key_size, value_size)?.reshape(heads.state_shape())?;
                let (y, last) = self.backend.scan(&scan, &packing, Some(&state))?;
                self.keep("scan", last.into_iter().chain([y]))?;
                continue;
            }
            let dy = self.matrix(tokens, heads.value * value_size)?;
            self.keep("scan", [self.backend.scan(&scan, &packing, None)?.0])?;
            let gradients = self.backend.scan_backward(&scan, &packing, &dy)?;
            let (da, db) =
                self.backend.scan_steps_backward(&a, b.as_ref(), &weights, [&gradients[3], &gradients[4]])?;
            self.keep("scan backward", gradients.into_iter().chain([da]).chain(db))?;
        }
        Ok(())
    }

    /// The aligned shape has a few experts with more than a tile of slots. The other has more experts than a warp has
    /// lanes, of which some have no slot.
    pub fn experts(&mut self, is_aligned: bool) -> Result<()> {
        let (tokens, experts) =
            if is_aligned { (self.between(130, 140), 2) } else { (self.between(1, 3), self.between(33, 40)) };
        let scales = is_aligned.then(|| self.vector(experts)).transpose()?;
        let top_k = TopK { count: if is_aligned { 2 } else { 3 }, is_normalized: is_aligned, scales };
        let (logits, slots) = (self.matrix(tokens, experts)?, tokens * top_k.count);
        let (routing, weights) = self.backend.route(&logits, &top_k)?;
        let (lists, d_weights) = (&routing.tokens, self.matrix(slots, 1)?);
        self.keep(
            "routing",
            [&routing.offsets, &lists.rows, &lists.starts, &lists.places, &weights].map(Tensor::clone),
        )?;
        self.keep("routing backward", [self.backend.route_backward(&logits, &top_k, &routing, &d_weights)?])?;

        if !is_aligned {
            let rows = self.width(129, 140, false);
            let columns = self.width(65, 75, false);
            let weights = Matrix::Dense(self.matrix(experts * rows, columns)?);
            return self.expert_layer(&routing, &weights, [3, 17]);
        }
        let rows = self.width(65, 72, true);
        let weights = Matrix::Dense(self.matrix(experts * rows, 160)?);
        self.expert_layer(&routing, &weights, [16, 8])?;
        // A few slots are enough for each format, and one format for the tall tiles.
        let (few, _) = self.backend.route(&logits.narrow(0, 0, 5)?, &top_k)?;
        // With these depths, each pipeline uses its stages again.
        let deep = Matrix::Dense(self.matrix(experts * 200, 520)?);
        self.expert_layer(&few, &deep, [8])?;
        let quantized = self.quantized(experts * rows, 160)?;
        for weights in &quantized {
            self.expert_layer(&few, weights, [])?;
        }
        self.expert_layer(&routing, &quantized[1], [8])
    }

    /// The experts' products and their gradients, with a term of each rank.
    fn expert_layer<const N: usize>(&mut self, routing: &Routing, weights: &Matrix, ranks: [usize; N]) -> Result<()> {
        let experts = routing.experts();
        let (stacked_rows, columns) = weights.dims2()?;
        let rows = stacked_rows / experts;
        let x = self.scaled_matrix(routing.slots(), columns, 0.25)?;
        let dy = self.scaled_matrix(routing.slots(), rows, 0.25)?;
        let bias = self.floats(experts, rows)?;
        let mut factors = Vec::new();
        for rank in ranks {
            factors.push([self.floats(experts * rank, columns)?, self.floats(rows, rank * experts)?]);
        }
        let job = |x, bias, direction| {
            let terms = factors.iter().map(|[a, b]| ExpertTerm { a, b, scale: 0.125 }).collect();
            ExpertProduct { x, weights: Some(weights), bias, terms, direction }
        };
        let forward = self.backend.expert_product(&job(&x, Some(&bias), Direction::Forward), routing, None)?;
        let backward = self.backend.expert_product(&job(&dy, None, Direction::Backward), routing, Some(x.copy()?))?;
        self.keep("experts", forward.y)?;
        self.keep("experts backward", backward.y)?;
        for (([a, b], u), du) in factors.into_iter().zip(forward.projected).zip(backward.projected) {
            self.backend.add_grouped_gradient(&a, &du, &x, routing, ExpertLayout::Stacked)?;
            self.backend.add_grouped_gradient(&b, &dy, &u, routing, ExpertLayout::Interleaved)?;
            self.keep("experts", [u])?;
            self.keep("experts backward", [du, a, b])?;
        }
        Ok(())
    }
}
