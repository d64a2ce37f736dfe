//! Each kernel's trial: its operations, forward and backward, on small inputs that are drawn from a seed.
//!
//! Whatever the seed, a trial has a shape of whole, aligned vectors and one that is neither, and sizes that take a
//! kernel's loops round more than once and end in a part of a tile.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::{inputs::Trial, outcome::Outcome};
use crate::{
    Activation, AdamStep, BatchIndices, Compute, Heads, Kernel, Matrix, Moments, Noise, NormSpec, NormWeights, Packing,
    Quantization, Rotary,
    direction::Direction,
    lora::{LoraExpansion, LoraGradient, LoraProjection, LoraTerm},
    random::Key,
};

/// Runs a kernel's trial. The same seed gives the same inputs on every device and in every type.
pub fn run(kernel: Kernel, compute: &Compute, seed: u64) -> Result<Vec<Outcome>> {
    let draws = Key(seed).with(kernel as u64).draws();
    let mut trial = Trial { compute, backend: &*compute.backend, draws, outcomes: Vec::new() };
    for is_aligned in [true, false] {
        match kernel {
            Kernel::Matmul => trial.matmul(is_aligned),
            Kernel::Dequantize => trial.dequantize(is_aligned),
            Kernel::Rows => trial.rows(is_aligned),
            Kernel::Dropout => trial.dropout(is_aligned),
            Kernel::Lora => trial.lora(is_aligned),
            Kernel::Norm => trial.norm(is_aligned),
            Kernel::Rope => trial.rope(is_aligned),
            Kernel::Attention64 => trial.attention(0, 64, is_aligned),
            Kernel::Attention96 => trial.attention(64, 96, is_aligned),
            Kernel::Attention128 => trial.attention(96, 128, is_aligned),
            Kernel::Attention256 => trial.attention(128, 256, is_aligned),
            Kernel::Attention512 => trial.attention(256, 512, is_aligned),
            Kernel::Activation => trial.activation(is_aligned),
            Kernel::CrossEntropy => trial.cross_entropy(is_aligned),
            Kernel::Optimizer => trial.optimizer(is_aligned),
            Kernel::Gating => trial.gating(is_aligned),
            Kernel::Convolution => trial.convolution(is_aligned),
            Kernel::Scan => trial.scan(is_aligned),
            Kernel::Experts => trial.experts(is_aligned),
            Kernel::Decoding => trial.decoding(is_aligned),
            Kernel::Sampling => trial.sampling(is_aligned),
        }?;
    }
    Ok(trial.outcomes)
}

impl Trial<'_> {
    fn matmul(&mut self, is_aligned: bool) -> Result<()> {
        let m = if is_aligned { self.between(5, 40) } else { self.between(1, 4) };
        let (k, n) = (self.width(1, 900, is_aligned), self.width(1, 150, is_aligned));
        for (a, stored) in [(self.matrix(m, k)?, DType::BF16), (self.matrix(k, m)?.t()?, DType::F32)] {
            for b in [self.floats(k, n)?.to_dtype(stored)?, self.floats(n, k)?.to_dtype(DType::F16)?.t()?] {
                let (b, accumulator) = (Matrix::Dense(b), self.matrix(m, n)?);
                let results =
                    [self.backend.matmul(&a, &b, 1.0, None)?, self.backend.matmul(&a, &b, -0.5, Some(accumulator))?];
                self.keep("product", results)?;
            }
        }

        // A head's products, which for a vocabulary of odd size pass through padded copies.
        let tokens = self.between(32, 35);
        let width = self.width(1030, 1300, is_aligned);
        let head = Matrix::Dense(self.matrix(width, 8)?);
        let features = self.matrix(tokens, 8)?;
        let d_logits = self.matrix(tokens, width)?;
        let results = [
            self.backend.matmul(&features, &head.t()?, 1.0, None)?,
            self.backend.matmul(&d_logits, &head, 1.0, None)?,
            self.backend.matmul(&features, &head.t()?, 0.5, Some(d_logits))?,
        ];
        self.keep("product", results)
    }

    fn dequantize(&mut self, is_aligned: bool) -> Result<()> {
        let m = if is_aligned { self.between(9, 32) } else { self.between(1, 4) };
        let k = Quantization::BLOCK * if is_aligned { self.between(2, 7) } else { self.between(33, 39) };
        let n = self.width(20, 70, is_aligned);
        for weight in self.quantized(n, k)? {
            let y = self.backend.matmul(&self.matrix(m, k)?, &weight.t()?, 1.0, None)?;
            let dx = self.backend.matmul(&self.matrix(m, n)?, &weight, 1.0, None)?;
            let accumulator = self.matrix(m, n)?;
            let added = self.backend.matmul(&self.matrix(m, k)?, &weight.t()?, -0.5, Some(accumulator))?;
            self.keep("quantised product", [y, dx, added])?;
            self.keep("row norms", [self.backend.squared_row_norms(&weight)?])?;
        }
        let dense = Matrix::Dense(self.matrix(k, n)?);
        self.keep("row norms", [self.backend.squared_row_norms(&dense)?])
    }

    fn rows(&mut self, is_aligned: bool) -> Result<()> {
        let (tokens, width) = (self.between(3, 9), self.width(1030, 1300, is_aligned));
        let (x, other) = (self.matrix(tokens, width)?, self.matrix(tokens, width)?);
        self.keep("add", [self.backend.add(&x, &other)?, self.backend.repeat(&other.get(0)?, tokens)?])?;
        // Some rows repeat, and the last is left out.
        let rows: Vec<_> = (0..tokens + 2).map(|_| self.draws.below(tokens - 1) as u32).collect();
        let selection = BatchIndices::upload(&Packing::single(0, tokens), &[], &rows, &[], x.device())?.sources;
        let dy = self.matrix(rows.len(), width)?;
        let start = self.width(1, 9, is_aligned);
        let results = [
            self.backend.select_rows(&x, &selection.rows)?,
            self.backend.select_rows_backward(&dy, &selection)?,
            self.backend.copy_columns(&x, start, width - 2 * start)?,
        ];
        self.keep("rows", results)
    }

    fn dropout(&mut self, is_aligned: bool) -> Result<()> {
        let (tokens, width) = (self.between(5, 20), self.width(1030, 1300, is_aligned));
        let mask = Noise::new(Key(3)).mask(Key(4), &Packing::single(0, tokens).into(), width, 0.25);
        let x = self.matrix(tokens, width)?;
        self.keep("dropout", [self.backend.dropout(&x, &mask)?])
    }

    /// Three factors of two widths, stored both ways round, of which two have a mask.
    fn lora(&mut self, is_aligned: bool) -> Result<()> {
        let tokens = if is_aligned { self.between(130, 150) } else { self.between(1, 70) };
        let wide = self.width(520, 1100, is_aligned);
        let narrow = self.width(1, 90, is_aligned);
        let (noise, packing) = (Noise::new(Key(5)), Arc::new(Packing::single(0, tokens)));
        let mut parts = Vec::new();
        for (index, (width, most_rank)) in [(wide, 16), (wide, 40), (narrow, 16)].into_iter().enumerate() {
            let rank = self.width(most_rank - 15, most_rank - 1, is_aligned);
            let mut factor = || if index == 1 { self.floats(width, rank) } else { self.floats(rank, width)?.t() };
            let (factor, sum) = (factor()?, factor()?);
            let mask = (index != 1).then(|| noise.mask(Key(index as u64), &packing, width, 0.25));
            parts.push((self.matrix(tokens, width)?, self.matrix(tokens, rank)?, factor, mask, sum));
        }
        let jobs =
            parts.iter().map(|(x, _, factor, mask, _)| LoraProjection { x, mask: mask.as_ref(), factor, scale: 0.5 });
        self.keep("lora", self.backend.lora_project(&jobs.collect::<Vec<_>>())?)?;

        let bias = self.vector(narrow)?;
        let terms = |range: std::ops::Range<usize>| {
            parts[range].iter().map(|(_, u, factor, mask, _)| LoraTerm { u, factor, mask: mask.as_ref() }).collect()
        };
        let jobs = [(None, 0..2), (Some(&bias), 2..3), (Some(&bias), 0..0)].map(|(bias, range)| LoraExpansion {
            bias,
            products: Vec::new(),
            terms: terms(range),
        });
        self.keep("lora", self.backend.lora_expand(tokens, self.compute.dtype, &jobs)?)?;

        let jobs =
            parts.iter().map(|(x, u, _, mask, sum)| LoraGradient { x, mask: mask.as_ref(), u, sum: sum.clone() });
        self.backend.lora_gradients(&jobs.collect::<Vec<_>>())?;
        self.keep("lora backward", parts.into_iter().map(|(.., sum)| sum))?;

        // A narrow gradient over so many tokens that they are split into parts.
        let tokens = self.between(4097, 4200);
        let width = self.width(5, 8, is_aligned);
        let x = self.matrix(tokens, width)?;
        let u = self.matrix(tokens, 2)?;
        let sum = self.floats(width, 2)?;
        self.backend.lora_gradients(&[LoraGradient { x: &x, mask: None, u: &u, sum: sum.clone() }])?;
        self.keep("lora backward", [sum])
    }

    fn norm(&mut self, is_aligned: bool) -> Result<()> {
        for (centred, least, most) in [(false, 520, 700), (false, 4, 130), (true, 260, 300)] {
            // The short norm is of each head, two to a row, and has Gemma's gain.
            let (tokens, width, is_short) = (self.between(5, 11), self.width(least, most, is_aligned), most < 256);
            let mut activations = || self.matrix(tokens, width * (1 + usize::from(is_short)));
            let (x, residual, dy) = (activations()?, activations()?, activations()?);
            let bias = centred.then(|| self.vector(width)).transpose()?;
            let spec = NormSpec { epsilon: 1e-2, centred, adds_one: is_short };
            let norm = NormWeights { weight: self.vector(width)?, bias, spec };
            self.keep("norm", [self.backend.norm(&x, &norm)?])?;
            self.keep("norm", self.backend.add_and_norm(&x, &residual, &norm)?)?;
            for earlier in [None, Some(&residual)] {
                self.keep("norm backward", [self.backend.norm_backward(&x, &norm, &dy, earlier)?])?;
            }
        }
        Ok(())
    }

    fn rope(&mut self, is_aligned: bool) -> Result<()> {
        let half = self.width(130, 150, is_aligned);
        let packing = if is_aligned { self.batch(3, 6) } else { Packing::single(self.between(1000, 9000), 3) };
        let frequencies: Vec<_> = (0..half).map(|_| self.draws.unit()).collect();
        // The odd shape rotates only a part of each head, and has YaRN's amplitude.
        let (amplitude, head_size) = if is_aligned { (1.0, 2 * half) } else { (1.25, 2 * half + self.between(1, 200)) };
        let angles = self.backend.rope_angles(
            Rotary { frequencies: &frequencies, amplitude, head_size },
            &packing,
            &self.compute.device,
        )?;
        let parts = [self.matrix(packing.tokens(), 6 * head_size)?, self.matrix(packing.tokens(), 2 * head_size)?];
        for (count, direction) in [(2, Direction::Forward), (2, Direction::Backward), (1, Direction::Forward)] {
            self.keep("rotation", self.backend.rope(&parts[..count], &angles, direction)?)?;
        }
        Ok(())
    }

    /// Attention with heads of more than `above` elements, and at most `most`. The aligned shape has the largest heads
    /// and a prefix. The other has a window, sinks and groups of three heads, and may have no prefix.
    fn attention(&mut self, above: usize, most: usize, is_aligned: bool) -> Result<()> {
        let size = if is_aligned { most } else { self.between(above + 1, most - 1) | 1 };
        // The smallest heads have the largest tiles, and cost the least.
        let tile = match most {
            ..=64 => 64,
            65..=128 => 40,
            _ => 20,
        };
        let key_value = if most <= 64 { 2 } else { 1 };
        let query = key_value * if is_aligned { 2 } else { 3 };
        let window = (!is_aligned).then(|| self.between(2, tile + tile / 2));
        let heads = Heads { query, key_value, size, scale: (size as f32).sqrt().recip(), window };
        let prefix =
            if is_aligned { self.between(1, tile + 9) } else { self.draws.below(2) * self.between(1, tile + 9) };
        let longest = self.between(tile + 1, 2 * tile + 9);
        let cached = Packing::single(self.between(1, 2 * tile), self.between(1, 5));
        for packing in [self.batch(prefix, longest), self.tree(prefix, longest.min(tile + 9)), cached] {
            let (tokens, keys) = (packing.tokens(), packing.past() + packing.tokens());
            let [q, dy] = [self.matrix(tokens, query * size)?, self.matrix(tokens, query * size)?];
            let [k, v] = [self.matrix(keys, key_value * size)?, self.matrix(keys, key_value * size)?];
            let sinks = (!is_aligned).then(|| self.vector(query)).transpose()?;
            let attended = self.backend.attention([&q, &k, &v], heads, sinks.as_ref(), &packing)?;
            if packing.past() == 0 {
                let gradients = self.backend.attention_backward([&q, &k, &v], heads, &packing, &attended, &dy)?;
                self.keep("attention backward", gradients)?;
            }
            self.keep("attention", [attended.y])?;
        }
        Ok(())
    }

    fn activation(&mut self, is_aligned: bool) -> Result<()> {
        let width = self.width(700, 900, is_aligned);
        let x = self.scaled_matrix(3, width, 2.0)?;
        let up = self.matrix(3, width)?;
        let dy = self.matrix(3, width)?;
        for f in Activation::ALL {
            self.keep("activation", [self.backend.activate(f, &x, None)?, self.backend.activate(f, &x, Some(&up))?])?;
            self.keep("activation backward", [self.backend.activate_backward(f, &x, &dy)?])?;
            self.keep("activation backward", self.backend.gated_backward(f, x.copy()?, up.copy()?, &dy)?)?;
        }
        Ok(())
    }

    fn cross_entropy(&mut self, is_aligned: bool) -> Result<()> {
        for (least, most) in [(2, 134), (8200, 12_000)] {
            let (rows, width) = (self.between(2, 5), self.width(least, most, is_aligned));
            let mut targets: Vec<_> = (0..rows).map(|_| self.draws.below(width) as u32).collect();
            targets[0] = width as u32 - 1;
            let logits = self.scaled_matrix(rows, width, 8.0)?;
            let targets = Tensor::new(targets, &self.compute.device)?;
            self.keep("loss", [self.backend.cross_entropy(logits.clone(), &targets, None)?.0])?;
            let (losses, gradient) = self.backend.cross_entropy(logits, &targets, Some(0.5))?;
            self.keep("loss", [losses])?;
            self.keep("loss backward", gradient)?;
        }
        Ok(())
    }

    fn optimizer(&mut self, is_aligned: bool) -> Result<()> {
        let count = self.width(9000, 20_000, is_aligned);
        let gradient = self.vector(count)?;
        let state = Moments {
            values: self.vector(count)?,
            first: self.vector(count)?,
            second: self.changed_vector(count, Tensor::sqr)?,
        };
        let step = AdamStep {
            gradient_scale: 0.7,
            betas: (0.9, 0.98),
            epsilon: 1e-1,
            step_size: 0.1,
            bias_correction2: 0.4,
            decay_factor: 0.5,
            decayed: self.draws.below(count + 1),
        };
        let sums = [self.backend.sum(&state.second)?, self.backend.sum_of_squares(&gradient)?];
        self.backend.adamw(&state, &gradient, &step)?;
        // A parameter's part of a buffer begins anywhere.
        let start = self.width(1, 50, is_aligned);
        self.backend.accumulate(&state.first.narrow(0, start, 3000)?, &gradient.narrow(0, 0, 3000)?)?;
        self.keep("optimiser", sums.into_iter().chain([state.values, state.first, state.second]))
    }
}
