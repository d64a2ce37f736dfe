//! Measures how much each target of an adapter changes its base weight, as the ratio of Frobenius norms ‖ΔW‖/‖W‖ with
//! the sliders at 1. The Targets view shows these.

use std::collections::HashMap;

use candle_core::DType;

use crate::{
    adapter::{Part, by_expert},
    error::Result,
    infer::Deck,
};

/// The norms that have been computed so far.
#[derive(Default)]
pub struct DeltaNormCache {
    /// ‖W‖² by module id.
    base_squares: HashMap<usize, f32>,
    /// ‖ΔW‖/‖W‖ of each target, by the adapter's path.
    by_adapter: HashMap<String, Vec<f32>>,
}

impl DeltaNormCache {
    /// Discards the norms of the adapter at `path`, whose weights have changed.
    pub fn invalidate(&mut self, path: &str) {
        self.by_adapter.remove(path);
    }

    /// Each adapter's name with the relative norms of its targets. `check_cancelled` is called before each target.
    pub fn of_mix(&mut self, deck: &Deck, check_cancelled: impl Fn() -> Result<()>) -> Result<Vec<(String, Vec<f32>)>> {
        let mut all = Vec::new();
        for (name, entry) in &deck.mix.adapters {
            if !self.by_adapter.contains_key(&entry.path) {
                let parts = deck.adapter(name).into_iter().flat_map(|adapter| &adapter.parts);
                let norms = parts
                    .map(|part| check_cancelled().and_then(|()| self.relative_norm(part)))
                    .collect::<Result<_>>()?;
                self.by_adapter.insert(entry.path.clone(), norms);
            }
            all.push((name.clone(), self.by_adapter[&entry.path].clone()));
        }
        Ok(all)
    }

    /// ‖ΔW‖/‖W‖ of one target, or 0 if that is not finite. For a low-rank pair A `[rank, in]` and B `[out, rank]`,
    /// ‖B·A‖² = Σ (BᵀB ⊙ A·Aᵀ), which needs only `[rank, rank]` matrices.
    fn relative_norm(&mut self, part: &Part) -> Result<f32> {
        let module = &part.module;
        let squared_norm = |x: &candle_core::Tensor| x.sqr()?.sum_all()?.to_scalar::<f32>();
        let weight = || Ok::<_, crate::Error>(module.weight.matrix()?.to_dtype(DType::F32)?);
        let (change, base) = match part.delta.factors() {
            Some(factors) => {
                let [a, b] = by_expert(&factors.a.values()?, &factors.b.values()?, module.experts().unwrap_or(1))?;
                let base = self
                    .base_squares
                    .get(&module.id)
                    .copied()
                    .map_or_else(|| Ok::<_, crate::Error>(squared_norm(&weight()?)?), Ok)?;
                self.base_squares.insert(module.id, base);
                (
                    (b.t()?.matmul(&b)? * a.matmul(&a.t()?)?)?.sum_all()?.to_scalar::<f32>()?
                        * part.own_scale().powi(2),
                    base,
                )
            }
            None => {
                let weight = weight()?;
                let bias = module
                    .bias
                    .as_ref()
                    .map(|bias| Ok::<_, crate::Error>(bias.tensor()?.to_dtype(DType::F32)?))
                    .transpose()?;
                let merged = part.delta.merged(&weight, bias.as_ref(), part.own_scale())?;
                match merged.weight.zip(Some(weight)).or(merged.bias.zip(bias)) {
                    Some((change, base)) => (squared_norm(&change)?, squared_norm(&base)?),
                    None => (0.0, 1.0),
                }
            }
        };
        Ok(Some((change / base).sqrt()).filter(|norm| norm.is_finite()).unwrap_or(0.0))
    }
}
