//! Runs every kernel, forward and backward, on seeded inputs of odd shapes, so that two forms or two devices can be
//! held against each other. `doctor` and the property tests share it.

use candle_core::{DType, Device, Tensor};

use super::{Activation, AdamStep, Angles, Compute, Heads, Matrix, Moments, Noise, NormSpec, Packing, Quantization};
use crate::{
    error::Result,
    random::{Draws, Key},
};

/// Each kernel's largest difference between two computes, relative to its largest value.
pub fn compare(reference: &Compute, other: &Compute, seeds: std::ops::Range<u64>) -> Result<Vec<(&'static str, f32)>> {
    let mut worst = indexmap::IndexMap::new();
    for seed in seeds {
        for ((name, expected), (_, found)) in results(reference, seed)?.into_iter().zip(results(other, seed)?) {
            let most = worst.entry(name).or_insert(0f32);
            *most = most.max(difference(&expected, &found)?);
        }
    }
    Ok(worst.into_iter().collect())
}

/// What [`compare`] may find between correct kernels, with f32 as the reference.
pub fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 6e-2,
        DType::F16 => 1e-2,
        _ => 2e-5,
    }
}

/// max |a − b| / max |a|, and infinite if either holds a NaN.
pub fn difference(a: &Tensor, b: &Tensor) -> Result<f32> {
    let values = |x: &Tensor| x.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
    let shapes_agree = a.shape() == b.shape();
    let a = values(a)?;
    let b = values(b)?;
    let size = a.iter().fold(1e-3f32, |most, a| most.max(a.abs()));
    let gaps = a.iter().zip(&b).map(|(a, b)| (a - b).abs() / size);
    let worst = gaps.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap }).fold(0.0, f32::max);
    Ok(if shapes_agree { worst } else { f32::INFINITY })
}

struct Trial<'a> {
    compute: &'a Compute,
    draws: Draws,
    results: Vec<(&'static str, Tensor)>,
}

fn results(compute: &Compute, seed: u64) -> Result<Vec<(&'static str, Tensor)>> {
    let mut trial = Trial { compute, draws: Key(seed).draws(), results: Vec::new() };
    trial.products()?;
    trial.rows()?;
    trial.attention()?;
    trial.optimiser()?;
    Ok(trial.results)
}

impl Trial<'_> {
    fn size(&mut self, most: usize) -> usize {
        1 + self.draws.below(most)
    }

    /// Values that every type holds exactly.
    fn on_host(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let values = (0..rows * columns).map(|_| (self.draws.within(2.0) * 32.0).round() / 32.0).collect();
        Ok(Tensor::from_vec(values, (rows, columns), &Device::Cpu)?)
    }

    fn matrix(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(self.on_host(rows, columns)?.to_device(&self.compute.device)?.to_dtype(self.compute.dtype)?)
    }

    fn keep(&mut self, name: &'static str, results: impl IntoIterator<Item = Tensor>) {
        self.results.extend(results.into_iter().map(|result| (name, result)));
    }

    fn products(&mut self) -> Result<()> {
        let kernels = self.compute.kernels();
        for m in [self.size(4), self.size(40)] {
            let (k, n) = (self.size(900), self.size(150));
            for (a, stored) in [(self.matrix(m, k)?, DType::BF16), (self.matrix(k, m)?.t()?, DType::F32)] {
                for b in [self.matrix(k, n)?.to_dtype(stored)?, self.matrix(n, k)?.to_dtype(DType::F16)?.t()?] {
                    let b = Matrix::Dense(b);
                    let onto = self.matrix(m, n)?;
                    self.keep(
                        "product",
                        [kernels.product(&a, &b, 1.0, None)?, kernels.product(&a, &b, -0.5, Some(onto))?],
                    );
                }
            }
            for format in [Quantization::Q8, Quantization::Q4] {
                let k = Quantization::BLOCK * self.size(27);
                let weight = Matrix::quantize(&self.on_host(n, k)?, format, &self.compute.device)?;
                let y = kernels.product(&self.matrix(m, k)?, &weight.t()?, 1.0, None)?;
                let dx = kernels.product(&self.matrix(m, n)?, &weight, 1.0, None)?;
                self.keep("quantised product", [y, dx]);
            }
        }
        Ok(())
    }

    fn rows(&mut self) -> Result<()> {
        let kernels = self.compute.kernels();
        let tokens = self.size(300);
        let width = 4 + self.size(130);
        let [x, up, dy] = [self.matrix(tokens, width)?, self.matrix(tokens, width)?, self.matrix(tokens, width)?];
        let weight = self.matrix(1, width)?.squeeze(0)?;
        self.keep("add", [kernels.add(&x, &up)?, kernels.repeat(&weight, tokens)?]);
        let mask = Noise::new(Key(3)).mask(Key(4), Packing::single(0, tokens).keys(), width, 0.25);
        self.keep("dropout", [kernels.dropout(&x, &mask)?]);
        for centred in [false, true] {
            let spec = NormSpec { epsilon: 1e-5, centred };
            self.keep("norm", [kernels.norm(&x, &weight, spec)?]);
            self.keep("norm backward", [kernels.norm_backward(&x, &weight, spec, &dy)?]);
        }
        for (f, up) in Activation::ALL.into_iter().flat_map(|f| [(f, None), (f, Some(&up))]) {
            let (dx, d_up) = kernels.activate_backward(f, &x, up, &dy)?;
            self.keep("activation", [kernels.activate(f, &x, up)?]);
            self.keep("activation backward", [dx].into_iter().chain(d_up));
        }
        let targets: Vec<_> = (0..tokens).map(|_| self.draws.below(width) as u32).collect();
        let (losses, gradient) = kernels.cross_entropy(&x.affine(8.0, 0.0)?, &targets, Some(0.5))?;
        self.keep("loss", [losses]);
        self.keep("loss backward", gradient);
        Ok(())
    }

    fn attention(&mut self) -> Result<()> {
        let kernels = self.compute.kernels();
        let key_value = self.size(3);
        let size = 2 * self.size(20);
        let window = (self.size(2) == 1).then(|| self.size(70));
        let heads =
            Heads { query: key_value * self.size(3), key_value, size, scale: 0.5 / (size as f32).sqrt(), window };
        let prefix = self.draws.below(2) * self.size(40);
        let longest = [20, 300][self.draws.below(2)];
        let row = |id| [vec![0; prefix], vec![id; self.draws.below(longest) + usize::from(id == 1)]].concat();
        let rows: Vec<_> = (1..=3).map(row).collect();
        let batch = Packing::of(&rows.iter().map(Vec::as_slice).collect::<Vec<_>>()).0;
        let lone = Packing::single(0, self.size(longest));
        let cached = Packing::single(self.size(90), self.size(3));
        for packing in [batch, lone, cached] {
            let tokens = packing.tokens();
            let seen = packing.past() + packing.tokens();
            let [q, dy] = [self.matrix(tokens, heads.query * size)?, self.matrix(tokens, heads.query * size)?];
            let [k, v] = [self.matrix(seen, key_value * size)?, self.matrix(seen, key_value * size)?];
            let frequencies: Vec<_> = (0..size / 2).map(|_| self.draws.unit()).collect();
            self.keep("rotation", [kernels.rotate(&q, &Angles::new(&frequencies, &packing, self.compute)?)?]);
            let y = kernels.attend([&q, &k, &v], heads, &packing)?;
            if packing.past() == 0 {
                self.keep("attention backward", kernels.attend_backward([&q, &k, &v], heads, &packing, &y, &dy)?);
            }
            self.keep("attention", [y]);
        }
        Ok(())
    }

    fn optimiser(&mut self) -> Result<()> {
        let kernels = self.compute.kernels();
        let count = self.size(40_000);
        let mut flat = || Ok::<_, crate::Error>(self.matrix(1, count)?.squeeze(0)?.to_dtype(DType::F32)?);
        let gradient = flat()?;
        let mut state = Moments { values: flat()?, first: flat()?, second: flat()?.exp()? };
        let decayed = self.draws.below(count + 1);
        let step = AdamStep {
            gradient_scale: 0.7,
            betas: (0.9, 0.98),
            epsilon: 1e-6,
            rate: 0.1,
            bias: 0.4,
            keep: 0.9,
            decayed,
        };
        kernels.adamw(&mut state, &gradient, &step)?;
        self.keep("optimiser", [kernels.sum_of_squares(&gradient)?, state.values, state.first, state.second]);
        Ok(())
    }
}
