//! Per-node timings, activation sizes and gradient norms of one training step, for the workbench.
//!
//! Collecting them copies the whole gradient to the host, so it is done only on steps for which a viewer asks.

use std::{collections::HashMap, time::Duration};

use candle_core::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use super::{forward_backward::PassRecord, optimizer::Optimizer};
use crate::{adapter::Adapter, error::Result, random::Key};

/// The diagnostics of one step, which the Train, Graph and Targets views show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepDiagnostics {
    /// The time spent in each graph node, excluding its children.
    pub times: Vec<(Key, Duration)>,
    /// Entries of (node, tag, values). A tagged value gives its root mean square. A gate has an empty tag, and gives
    /// the mean weight of each branch.
    pub values: Vec<(Key, String, Vec<f32>)>,
    /// The gradient's L2 norm for each of the adapter's parts, in their order.
    pub grad_norms: Vec<f32>,
    /// For each layer of experts, how many of the step's tokens each expert got.
    pub expert_loads: Vec<Vec<u32>>,
}

/// Sums the experts' tokens over a step's passes.
fn expert_loads(passes: &[Vec<Tensor>]) -> Result<Vec<Vec<u32>>> {
    let mut loads = Vec::new();
    for (layer, offsets) in passes.iter().flat_map(|pass| pass.iter().enumerate()) {
        let offsets = offsets.to_vec1::<u32>()?;
        loads.resize_with(loads.len().max(layer + 1), || vec![0; offsets.len() - 1]);
        loads[layer].iter_mut().zip(offsets.windows(2)).for_each(|(load, pair)| *load += pair[1] - pair[0]);
    }
    Ok(loads)
}

impl StepDiagnostics {
    /// Summarises a step. `gradient` is the flat `[parameters]` gradient, still multiplied by the loss `scale`.
    pub(super) fn collect(
        optimizer: &Optimizer,
        adapter: &Adapter,
        record: PassRecord,
        gradient: &Tensor,
        scale: f64,
    ) -> Result<Self> {
        let backend = crate::ops::Compute::cpu().backend;
        let on_host = gradient.to_device(&Device::Cpu)?;
        let squares = optimizer
            .parts(&on_host)?
            .into_iter()
            .map(|(name, part)| Ok((name, backend.sum_of_squares(&part)?.to_vec1::<f32>()?[0])));
        let squares = squares.collect::<Result<HashMap<_, _>>>()?;
        let norm = |part: &crate::adapter::Part| {
            part.delta.parameters().iter().filter_map(|own| squares.get(own.name())).sum::<f32>().sqrt() / scale as f32
        };
        let summary = |(node, name, value): (Key, String, Tensor)| {
            let value = value.to_dtype(DType::F32)?;
            let figures = if name.is_empty() { value.mean(0)? } else { value.sqr()?.mean_all()?.sqrt()? };
            Ok((node, name, figures.flatten_all()?.to_vec1()?))
        };
        let values = record.values.into_iter().flatten().map(summary).collect::<Result<_>>()?;
        Ok(Self {
            times: record.times.into_iter().collect(),
            values,
            expert_loads: expert_loads(&record.expert_offsets)?,
            grad_norms: adapter.parts.iter().map(norm).collect(),
        })
    }
}
