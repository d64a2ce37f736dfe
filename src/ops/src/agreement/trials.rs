//! Each kernel's trial: its operations, forward and backward, on small inputs that are drawn from a seed.
//!
//! Whatever the seed, a trial has a shape of whole, aligned vectors and one that is neither, and sizes that take a
//! kernel's loops round more than once and end in a part of a tile.
//!
//! The ranges of sizes below are chosen for that. The other numbers, such as keys, rates and scales, are sample values.
//! `keep` records results under a name, to be compared with those of another backend.

use candle_core::{Result, Tensor};

use super::{inputs::Trial, outcome::Outcome};
use crate::{
    Activation, AdamStep, BatchIndices, Compute, Divergence, Heads, Kernel, Moments, Noise, NormSpec, NormWeights,
    Packing, Rotary, direction::Direction, random::Key,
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
            Kernel::Divergence => trial.divergence(is_aligned),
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

/// A norm whose width is from `least` to `most`, on rows of `runs` times that width.
struct NormCase {
    spec: NormSpec,
    least: usize,
    most: usize,
    runs: usize,
}

impl Trial<'_> {
    fn rows(&mut self, is_aligned: bool) -> Result<()> {
        let tokens = self.between(3, 9);
        let width = self.width(1030, 1300, is_aligned);
        let x = self.matrix(tokens, width)?;
        let other = self.matrix(tokens, width)?;
        let sum = self.backend.add(&x, &other)?;
        let repeated = self.backend.repeat(&other.get(0)?, tokens)?;
        self.keep("add", [sum, repeated])?;

        // Some rows repeat, and the last is left out.
        let rows: Vec<_> = (0..tokens + 2).map(|_| self.draws.below(tokens - 1) as u32).collect();
        // A selection is made as a batch's sources are. This batch needs no ids and no targets.
        let selection = BatchIndices::upload(&Packing::single(0, tokens), &[], &rows, &[], x.device())?.sources;
        let dy = self.matrix(rows.len(), width)?;
        let start = self.width(1, 9, is_aligned);

        let selected = self.backend.select_rows(&x, &selection.rows)?;
        let dx = self.backend.select_rows_backward(&dy, &selection)?;
        let columns = self.backend.copy_columns(&x, start, width - 2 * start)?;
        self.keep("rows", [selected, dx, columns])
    }

    fn dropout(&mut self, is_aligned: bool) -> Result<()> {
        let tokens = self.between(5, 20);
        let width = self.width(1030, 1300, is_aligned);
        let mask = Noise::new(Key(3)).mask(Key(4), &Packing::single(0, tokens).into(), width, 0.25);
        let x = self.matrix(tokens, width)?;
        self.keep("dropout", [self.backend.dropout(&x, &mask)?])
    }

    fn norm(&mut self, is_aligned: bool) -> Result<()> {
        let rms = NormSpec { epsilon: 1e-2, centred: false, adds_one: false };
        let cases = [
            NormCase { spec: rms, least: 520, most: 700, runs: 1 },
            // The short norm is of each head, and has Gemma's gain.
            NormCase { spec: NormSpec { adds_one: true, ..rms }, least: 4, most: 130, runs: 2 },
            NormCase { spec: NormSpec { centred: true, ..rms }, least: 260, most: 300, runs: 1 },
        ];

        for NormCase { spec, least, most, runs } in cases {
            let tokens = self.between(5, 11);
            let width = self.width(least, most, is_aligned);
            let x = self.matrix(tokens, runs * width)?;
            let residual = self.matrix(tokens, runs * width)?;
            let dy = self.matrix(tokens, runs * width)?;
            let bias = if spec.centred { Some(self.vector(width)?) } else { None };
            let norm = NormWeights { weight: self.vector(width)?, bias, spec };

            self.keep("norm", [self.backend.norm(&x, &norm)?])?;
            self.keep("norm", self.backend.add_and_norm(&x, &residual, &norm)?)?;
            // `earlier` is a gradient that x has already, to which the result is added. Any matrix will do for it.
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
        let mut rotary = Rotary { frequencies: &frequencies, amplitude: 1.0, head_size: 2 * half };
        // The odd shape rotates only a part of each head, and has YaRN's amplitude.
        if !is_aligned {
            rotary.amplitude = 1.25;
            rotary.head_size += self.between(1, 200);
        }
        let angles = self.backend.rope_angles(rotary, &packing, &self.compute.device)?;

        let q = self.matrix(packing.tokens(), 6 * rotary.head_size)?;
        let k = self.matrix(packing.tokens(), 2 * rotary.head_size)?;
        let both = [q.clone(), k];
        self.keep("rotation", self.backend.rope(&both, &angles, Direction::Forward)?)?;
        self.keep("rotation", self.backend.rope(&both, &angles, Direction::Backward)?)?;
        self.keep("rotation", self.backend.rope(&[q], &angles, Direction::Forward)?)
    }

    /// Attention with heads of more than `above` elements, and at most `most`. The aligned shape has the largest heads
    /// and a prefix. The other has a window, sinks and groups of three heads, and may have no prefix.
    fn attention(&mut self, above: usize, most: usize, is_aligned: bool) -> Result<()> {
        // The lengths below are measured in `tile`, a number of tokens. The smallest heads have the largest tiles,
        // and cost the least.
        let tile = match most {
            ..=64 => 64,
            65..=128 => 40,
            _ => 20,
        };
        let size = if is_aligned { most } else { self.odd_width(above + 1, most - 1) };
        let key_value = if most <= 64 { 2 } else { 1 };
        let group = if is_aligned { 2 } else { 3 };
        let window = if is_aligned { None } else { Some(self.between(2, tile + tile / 2)) };
        let heads = Heads { query: key_value * group, key_value, size, scale: (size as f32).sqrt().recip(), window };

        let prefix = self.prefix_length(tile + 9, is_aligned);
        let longest = self.between(tile + 1, 2 * tile + 9);
        let past = self.between(1, 2 * tile);
        let cached = Packing::single(past, self.between(1, 5));
        let batch = self.batch(prefix, longest);
        let tree = self.tree(prefix, longest.min(tile + 9));
        for packing in [batch, tree, cached] {
            self.attend(heads, &packing, is_aligned)?;
        }
        Ok(())
    }

    fn attend(&mut self, heads: Heads, packing: &Packing, is_aligned: bool) -> Result<()> {
        let tokens = packing.tokens();
        let keys = packing.past() + tokens;
        let q = self.matrix(tokens, heads.query * heads.size)?;
        let dy = self.matrix(tokens, heads.query * heads.size)?;
        let k = self.matrix(keys, heads.key_value * heads.size)?;
        let v = self.matrix(keys, heads.key_value * heads.size)?;
        let sinks = if is_aligned { None } else { Some(self.vector(heads.query)?) };

        let attended = self.backend.attention([&q, &k, &v], heads, sinks.as_ref(), packing)?;
        // A row that goes on from a cache has no backward pass.
        if packing.past() == 0 {
            let gradients = self.backend.attention_backward([&q, &k, &v], heads, packing, &attended, &dy)?;
            self.keep("attention backward", gradients)?;
        }
        self.keep("attention", [attended.y])
    }

    fn activation(&mut self, is_aligned: bool) -> Result<()> {
        let width = self.width(700, 900, is_aligned);
        let x = self.scaled_matrix(3, width, 2.0)?;
        let up = self.matrix(3, width)?;
        let dy = self.matrix(3, width)?;

        for f in Activation::ALL {
            self.keep("activation", [self.backend.activate(f, &x, None)?])?;
            self.keep("activation", [self.backend.activate(f, &x, Some(&up))?])?;
            self.keep("activation backward", [self.backend.activate_backward(f, &x, &dy)?])?;
            self.keep("activation backward", self.backend.gated_backward(f, x.copy()?, up.copy()?, &dy)?)?;
        }
        Ok(())
    }

    fn cross_entropy(&mut self, is_aligned: bool) -> Result<()> {
        for widths in [2..=134, 8200..=12_000] {
            let rows = self.between(2, 5);
            let width = self.width(*widths.start(), *widths.end(), is_aligned);
            let mut targets: Vec<_> = (0..rows).map(|_| self.draws.below(width) as u32).collect();
            // One target is always in the last column.
            targets[0] = width as u32 - 1;
            let logits = self.scaled_matrix(rows, width, 8.0)?;
            let targets = Tensor::new(targets, &self.compute.device)?;

            let (losses, _) = self.backend.cross_entropy(logits.clone(), &targets, None)?;
            self.keep("loss", [losses])?;

            // Given a weight for the loss, it computes the gradient too.
            let (losses, gradient) = self.backend.cross_entropy(logits, &targets, Some(0.5))?;
            self.keep("loss", [losses])?;
            self.keep("loss backward", gradient)?;
        }
        Ok(())
    }

    fn divergence(&mut self, is_aligned: bool) -> Result<()> {
        // The widest rows take a block's loop round twice.
        for (beta, widths) in [(0.0, 4200..=5000), (1.0, 2..=134), (0.3, 600..=900)] {
            let divergence = Divergence { beta };
            let rows = self.between(2, 4);
            let width = self.width(*widths.start(), *widths.end(), is_aligned);
            let logits = self.scaled_matrix(rows, width, 4.0)?;
            let teacher_logits = self.scaled_matrix(rows, width, 4.0)?;

            let (losses, _) = self.backend.divergence(logits.clone(), &teacher_logits, divergence, None)?;
            self.keep("divergence", [losses])?;

            let (losses, gradient) = self.backend.divergence(logits, &teacher_logits, divergence, Some(0.5))?;
            self.keep("divergence", [losses])?;
            self.keep("divergence backward", gradient)?;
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

        let sum = self.backend.sum(&state.second)?;
        let sum_of_squares = self.backend.sum_of_squares(&gradient)?;
        self.backend.adamw(&state, &gradient, &step)?;

        // A parameter's part of a buffer begins anywhere.
        let start = self.width(1, 50, is_aligned);
        self.backend.accumulate(&state.first.narrow(0, start, 3000)?, &gradient.narrow(0, 0, 3000)?)?;
        self.keep("optimiser", [sum, sum_of_squares, state.values, state.first, state.second])
    }
}
