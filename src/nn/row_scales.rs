//! Lets the rows of one pass have different adapters and scales.
//!
//! A delta's difference is proportional to its scale. So a delta on which the rows disagree is computed at 1 for every
//! token, and then multiplied by each token's own scale. The base weights are still read once for all.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use candle_core::Tensor;
use indexmap::IndexMap;

use super::{AdapterScale, Attached, Delta, Factors, Merged, TargetModule};
use crate::{
    error::{Error, Result},
    graph::{Context, Parameter},
    ops::Compute,
};

/// A delta times a scale for each token, as `[tokens, 1]`.
struct ScaledByToken(Arc<dyn Delta>, Tensor);

impl Delta for ScaledByToken {
    fn difference(&self, site: &TargetModule, strength: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let difference = self.0.difference(site, strength, cx)?;
        let scaled = cx.tape.multiply(&difference.reshape((self.1.dim(0)?, ()))?, &self.1)?;
        Ok(scaled.reshape(difference.shape())?)
    }

    fn factors_by_token(&self) -> Option<(&Factors, &Tensor)> {
        Some((self.0.factors()?, &self.1))
    }

    fn merged(&self, _: &Tensor, _: Option<&Tensor>, _: f32) -> Result<Merged> {
        Err(Error::failure("scales that differ from token to token cannot be merged"))
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.0.parameters()
    }
}

impl Attached {
    /// Whether both have the same deltas at the same scales.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.by_path.len() == other.by_path.len()
            && self.by_path.iter().all(|(path, ours)| {
                let mut pairs = ours.iter().zip(other.at(path));
                ours.len() == other.at(path).len()
                    && pairs.all(|(a, b)| Arc::ptr_eq(&a.0, &b.0) && a.1.scale == b.1.scale)
            })
    }

    /// The deltas for a pass over these rows, each given by its own deltas and its number of tokens.
    pub fn for_rows(rows: &[(&Arc<Self>, usize)], compute: &Compute) -> Result<Arc<Self>> {
        if let [(first, _), rest @ ..] = rows
            && rest.iter().all(|(other, _)| Arc::ptr_eq(first, other))
        {
            return Ok(Arc::clone(first));
        }
        let mut all = IndexMap::new();
        for (row, (attached, _)) in rows.iter().enumerate() {
            for (path, (delta, strength)) in
                attached.by_path.iter().flat_map(|(path, own)| own.iter().map(move |one| (path, one)))
            {
                let key = (path, Arc::as_ptr(delta).cast::<()>());
                all.entry(key).or_insert_with(|| (delta, vec![0.0; rows.len()])).1[row] += strength.scale;
            }
        }
        // Most deltas of an adapter have the same scales, which are uploaded once.
        let (mut joined, mut columns) = (Self::default(), HashMap::new());
        for ((path, _), (delta, scales)) in all {
            if scales.iter().all(|&scale| scale == scales[0]) {
                joined.add(path, delta, AdapterScale { scale: scales[0], dropout: 0.0 });
                continue;
            }
            let column = match columns.entry(scales.iter().map(|scale| f32::to_bits(*scale)).collect::<Vec<_>>()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let by_token = scales.iter().zip(rows).flat_map(|(&scale, (_, tokens))| vec![scale; *tokens]);
                    new.insert(Tensor::from_iter(by_token, &compute.device)?.unsqueeze(1)?.to_dtype(compute.dtype)?)
                }
            };
            let scaled: Arc<dyn Delta> = Arc::new(ScaledByToken(delta.clone(), column.clone()));
            joined.add(path, &scaled, AdapterScale { scale: 1.0, dropout: 0.0 });
        }
        Ok(joined.into())
    }
}
