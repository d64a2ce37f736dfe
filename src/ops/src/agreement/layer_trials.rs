//! The trials of the kernels that gated, recurrent and sparse layers use. `trials` says what a trial is.

use candle_core::{Result, Tensor};

use super::inputs::Trial;
use crate::{
    Activation, Glu, Matrix, Packing, Scan, ScanHeads, StepWeights, TopK,
    direction::Direction,
    experts::{ExpertLayout, GroupedMatmul},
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
        let value_size = self.width(33, 40, is_aligned);
        let key = if is_aligned { 1 } else { 2 };
        let heads = ScanHeads { key, value: 2 * key, key_size, value_size, is_delta_rule: is_aligned };
        let prefix = if is_aligned { self.between(1, 40) } else { self.draws.below(2) * self.between(1, 40) };
        let (longest, cached) = (self.between(65, 75), Packing::single(7, self.between(1, 5)));
        for packing in [self.batch(prefix, longest), self.tree(prefix, 35), cached] {
            let tokens = packing.tokens();
            let (a, b) =
                (self.matrix(tokens, heads.value)?, is_aligned.then(|| self.matrix(tokens, heads.value)).transpose()?);
            let limits = if is_aligned { (0.0, f32::INFINITY) } else { (0.125, 1.5) };
            // The decay is slow enough for a state to outlast a chunk.
            let weights =
                StepWeights { log_rate: (self.vector(heads.value)? - 4.0)?, bias: self.vector(heads.value)?, limits };
            let [g, beta] = self.backend.scan_steps(&a, b.as_ref(), &weights)?;
            // The delta rule needs keys that are no longer than about 1.
            let mut keys = || self.matrix(tokens, key * key_size)? / 16.0;
            let inputs = [keys()?, keys()?, self.matrix(tokens, heads.value * value_size)?, g, beta];
            let scan =
                Scan { heads, inputs, skip: (!is_aligned).then(|| self.vector(heads.value)? / 16.0).transpose()? };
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
            if is_aligned { (self.between(70, 80), 2) } else { (self.between(1, 3), self.between(33, 40)) };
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

        let (rows, columns) = if is_aligned {
            (self.width(20, 40, true), 64)
        } else {
            (self.width(129, 140, false), self.width(65, 75, false))
        };
        let (x, dy, bias) = (self.matrix(slots, columns)?, self.matrix(slots, rows)?, self.floats(experts, rows)?);
        let mut all = vec![
            (Matrix::Dense(self.matrix(experts * rows, columns)?), ExpertLayout::Stacked),
            (Matrix::Dense(self.floats(rows, columns * experts)?), ExpertLayout::Interleaved),
        ];
        if is_aligned {
            all.extend(
                self.quantized(experts * rows, columns)?.into_iter().map(|matrix| (matrix, ExpertLayout::Stacked)),
            );
        }
        for (weights, layout) in &all {
            let forward = GroupedMatmul {
                x: &x,
                weights,
                layout: *layout,
                direction: Direction::Forward,
                bias: Some(&bias),
                scale: 1.0,
            };
            self.keep("experts", [self.backend.grouped_matmul(&forward, &routing, None)?])?;
            let backward = GroupedMatmul { x: &dy, direction: Direction::Backward, bias: None, scale: -0.5, ..forward };
            self.keep("experts backward", [self.backend.grouped_matmul(&backward, &routing, Some(x.copy()?))?])?;
        }
        for layout in [ExpertLayout::Stacked, ExpertLayout::Interleaved] {
            self.keep("experts backward", [self.backend.grouped_gradient(&dy, &x, &routing, layout)?])?;
        }
        Ok(())
    }
}
