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

use super::{AdapterScale, Attached, Delta, Factors, Merged, TargetModule, adapter_hook::ActiveDelta};
use crate::{
    error::{Error, Result},
    graph::{Context, Parameter},
    ops::Compute,
};

/// A delta times a scale for each token.
struct ScaledByToken {
    delta: Arc<dyn Delta>,
    /// `[tokens, 1]`
    scales: Tensor,
}

impl Delta for ScaledByToken {
    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let difference = self.delta.difference(target, scaling, cx)?;
        let by_token = difference.reshape((self.scales.dim(0)?, ()))?;
        let scaled = cx.tape.multiply(&by_token, &self.scales)?;
        Ok(scaled.reshape(difference.shape())?)
    }

    fn factors_by_token(&self) -> Option<(&Factors, &Tensor)> {
        let factors = self.delta.factors()?;
        Some((factors, &self.scales))
    }

    fn merged(&self, _: &Tensor, _: Option<&Tensor>, _: f32) -> Result<Merged> {
        Err(Error::failure("scales that differ from token to token cannot be merged"))
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.delta.parameters()
    }
}

/// One delta of the module at `path`, with its scale in each row of a pass.
struct RowScales<'a> {
    path: &'a Arc<str>,
    delta: &'a Arc<dyn Delta>,
    /// It is 0 for a row that does not have the delta.
    scales: Vec<f32>,
}

impl Attached {
    /// Whether both have the same deltas at the same scales.
    pub fn is_same_as(&self, other: &Self) -> bool {
        if self.by_path.len() != other.by_path.len() {
            return false;
        }
        self.by_path.iter().all(|(path, deltas)| are_same(deltas, other.at(path)))
    }

    /// The deltas for a pass over these rows, each given by its own deltas and its number of tokens.
    pub fn for_rows(rows: &[(&Arc<Self>, usize)], compute: &Compute) -> Result<Arc<Self>> {
        if let Some(&(first, _)) = rows.first()
            && rows.iter().all(|&(other, _)| Arc::ptr_eq(first, other))
        {
            return Ok(Arc::clone(first));
        }

        let mut joined = Self::default();
        // Most deltas of an adapter have the same scales, which are uploaded once.
        // They are looked up by their bits, since floats cannot be hashed.
        let mut columns_by_bits = HashMap::new();
        for RowScales { path, delta, scales } in scales_by_delta(rows) {
            let rows_agree = scales.iter().all(|&scale| scale == scales[0]);
            if rows_agree {
                joined.add(path, delta, AdapterScale { scale: scales[0], dropout: 0.0 });
                continue;
            }

            let bits: Vec<u32> = scales.iter().map(|scale| scale.to_bits()).collect();
            let column = match columns_by_bits.entry(bits) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(upload_column(&scales, rows, compute)?),
            };
            let scaled: Arc<dyn Delta> = Arc::new(ScaledByToken { delta: delta.clone(), scales: column.clone() });
            joined.add(path, &scaled, AdapterScale { scale: 1.0, dropout: 0.0 });
        }
        Ok(Arc::new(joined))
    }
}

/// Whether two lists have the same deltas at the same scales, in the same order.
fn are_same(ours: &[ActiveDelta], theirs: &[ActiveDelta]) -> bool {
    if ours.len() != theirs.len() {
        return false;
    }
    ours.iter().zip(theirs).all(|(a, b)| Arc::ptr_eq(&a.delta, &b.delta) && a.scaling.scale == b.scaling.scale)
}

/// Every delta that any of the rows has, in the order that they first appear.
fn scales_by_delta<'a>(rows: &[(&'a Arc<Attached>, usize)]) -> impl Iterator<Item = RowScales<'a>> {
    let mut found = IndexMap::new();
    for (row, &(attached, _)) in rows.iter().enumerate() {
        for (path, deltas) in &attached.by_path {
            for ActiveDelta { delta, scaling } in deltas {
                let address = Arc::as_ptr(delta).cast::<()>();
                let entry = found.entry((path, address));
                let known = entry.or_insert_with(|| RowScales { path, delta, scales: vec![0.0; rows.len()] });
                known.scales[row] += scaling.scale;
            }
        }
    }
    found.into_values()
}

/// Each row's scale, repeated for each of its tokens, as `[tokens, 1]` on the device.
fn upload_column(scales: &[f32], rows: &[(&Arc<Attached>, usize)], compute: &Compute) -> Result<Tensor> {
    let mut by_token = Vec::new();
    for (&scale, &(_, tokens)) in scales.iter().zip(rows) {
        by_token.extend(std::iter::repeat_n(scale, tokens));
    }

    let tokens = by_token.len();
    let column = Tensor::from_vec(by_token, tokens, &compute.device)?.unsqueeze(1)?;
    Ok(column.to_dtype(compute.dtype)?)
}
