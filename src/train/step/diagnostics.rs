//! Per-node timings, activation sizes and gradient norms of one training step, for the workbench.
//!
//! They are reduced on the device, and only on steps for which a viewer asks.

use std::{collections::HashMap, time::Duration};

use candle_core::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::{forward_backward::PassRecord, optimizer::Optimizer};
use crate::{
    adapter::Adapter,
    error::Result,
    graph::Observation,
    ops::{Compute, to_host},
    random::Key,
};

/// Whether a step collects its [`StepDiagnostics`].
#[derive(Clone, Copy, PartialEq)]
pub enum Diagnostics {
    Collect,
    Skip,
}

/// What was measured at one of a node's tagged values, or at a gate, whose tag is empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub node: Key,
    pub tag: String,
    /// A tagged value's root mean square, or the mean weight of each of a gate's branches.
    pub figures: Vec<f32>,
}

/// The diagnostics of one step, which the Train, Graph and Targets views show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepDiagnostics {
    /// The time spent in each graph node, excluding its children.
    pub times: Vec<(Key, Duration)>,
    pub values: Vec<Measurement>,
    /// The gradient's L2 norm for each of the adapter's parts, in their order.
    pub grad_norms: Vec<f32>,
    /// For each layer of experts, how many of the step's tokens each expert got.
    pub expert_loads: Vec<Vec<u32>>,
}

/// Sums the experts' tokens over a step's passes. Each pass has, for each layer, the offsets at which the experts'
/// tokens begin and the last one's end.
fn expert_loads(passes: &[Vec<Tensor>]) -> Result<Vec<Vec<u32>>> {
    let mut loads = Vec::new();
    for pass in passes {
        for (layer, offsets) in pass.iter().enumerate() {
            let offsets = offsets.to_vec1::<u32>()?;
            let is_new_layer = layer == loads.len();
            if is_new_layer {
                loads.push(vec![0; offsets.len() - 1]);
            }
            for (load, bounds) in loads[layer].iter_mut().zip(offsets.windows(2)) {
                *load += bounds[1] - bounds[0];
            }
        }
    }
    Ok(loads)
}

/// The L2 norm of the gradient of each of the adapter's parts. `gradient` is still multiplied by the loss `scale`, and
/// the norms are not.
fn gradient_norms(
    optimizer: &Optimizer,
    adapter: &Adapter,
    gradient: &Tensor,
    scale: f64,
    compute: &Compute,
) -> Result<Vec<f32>> {
    let mut names = Vec::new();
    let mut sums = Vec::new();
    for (name, parameter_gradient) in optimizer.parts(gradient)? {
        names.push(name);
        sums.push(compute.backend.sum_of_squares(&parameter_gradient)?);
    }
    let sums_on_host = to_host(&Tensor::cat(&sums, 0)?)?;
    let squares_by_name: HashMap<_, _> = names.into_iter().zip(sums_on_host).collect();

    let mut norms = Vec::new();
    for part in &adapter.parts {
        let square: f32 =
            part.delta.parameters().iter().filter_map(|parameter| squares_by_name.get(parameter.name())).sum();
        norms.push(square.sqrt() / scale as f32);
    }
    Ok(norms)
}

fn root_mean_square(value: &Tensor, compute: &Compute) -> Result<f32> {
    let sum = compute.backend.sum_of_squares(&value.to_dtype(DType::F32)?)?;
    Ok((to_host(&sum)?[0] / value.elem_count() as f32).sqrt())
}

impl StepDiagnostics {
    /// Summarises a step. `gradient` is the flat `[parameters]` gradient, still multiplied by the loss `scale`.
    pub(super) fn collect(
        optimizer: &Optimizer,
        adapter: &Adapter,
        record: PassRecord,
        gradient: &Tensor,
        scale: f64,
        compute: &Compute,
    ) -> Result<Self> {
        let mut values = Vec::new();
        for Observation { node, tag, value } in record.values.unwrap_or_default() {
            let is_gate = tag.is_empty();
            let figures = if is_gate {
                to_host(&value.to_dtype(DType::F32)?.mean(0)?.flatten_all()?)?
            } else {
                vec![root_mean_square(&value, compute)?]
            };
            values.push(Measurement { node, tag, figures });
        }

        Ok(Self {
            times: record.stopwatch.times()?.into_iter().collect(),
            values,
            expert_loads: expert_loads(&record.expert_offsets)?,
            grad_norms: gradient_norms(optimizer, adapter, gradient, scale, compute)?,
        })
    }
}
