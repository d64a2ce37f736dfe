//! The grouped matmuls of routed experts on the CPU.
//!
//! A slot is a token's visit to one of its experts. Slots are sorted by expert, so each expert has one run of rows.
//! Most experts have few slots, and each of those is one task. An expert with a large share of them gets all the cores.

use std::{cmp::Reverse, ops::Range};

use candle_core::{Result, Tensor};

use super::{
    access::{WeightGuard, read, tensor, write},
    matmul::{Left, Matmul, Product, Right, RoundedRows, Rounding, Size, Store},
    parallel::{fill_rows, for_each},
    rows::add_to,
    stored::StoredWeights,
    thread_pool::threads,
};
use crate::{
    Routing,
    direction::Direction,
    experts::{ExpertLayout, GroupedMatmul, GroupedSizes},
};

/// One expert's slots, and its part of the result.
struct Group<'a> {
    expert: usize,
    slots: Range<usize>,
    result: &'a mut [f32],
    /// Whether its product is shared among the threads. If not, the whole group is one thread's task.
    has_all_cores: bool,
}

impl Group<'_> {
    fn add(&mut self, product: Product) {
        if self.has_all_cores {
            product.add_to(self.result);
        } else {
            product.compute_on_this_thread(self.result, Store::Add);
        }
    }
}

/// Runs `work` for each expert that has slots. `part_length` gives the length of its part of `result`, from
/// its number of slots.
fn for_each_expert(
    slots_by_expert: Vec<Range<usize>>,
    mut result: &mut [f32],
    part_length: impl Fn(usize) -> usize,
    work: impl Fn(Group) + Sync,
) {
    let total_slots = slots_by_expert.last().map_or(0, |last| last.end);
    let mut small_groups = Vec::new();
    for (expert, slots) in slots_by_expert.into_iter().enumerate() {
        let (part, rest) = result.split_at_mut(part_length(slots.len()));
        result = rest;
        if slots.is_empty() {
            continue;
        }

        // An expert with more than half of one thread's share of the slots could keep the other threads waiting.
        let has_all_cores = 2 * threads() * slots.len() > total_slots;
        let group = Group { expert, slots, result: part, has_all_cores };
        if has_all_cores {
            work(group);
        } else {
            small_groups.push(group);
        }
    }

    // The largest come first, so that the small ones are left to even out the threads' loads.
    small_groups.sort_by_key(|group| Reverse(group.slots.len()));
    let always_worth_threads = usize::MAX;
    for_each(small_groups.into_iter(), always_worth_threads, work);
}

/// What every expert's part of a grouped matmul reads.
struct Operands<'a> {
    job: &'a GroupedMatmul<'a>,
    /// `[slots, depth]`
    x: &'a [f32],
    /// `x` again, if it is multiplied in bf16.
    rounded: Option<RoundedRows>,
    rounding: Rounding,
    /// `[experts, width]`. It is used only if the job has a bias.
    bias: &'a [f32],
    /// A matrix of `[rows, columns]` for each of the `experts`.
    weights: StoredWeights<'a>,
    experts: usize,
    rows: usize,
    columns: usize,
    /// The width of `x`, over which the product sums.
    depth: usize,
    /// The width of the result.
    width: usize,
}

impl Operands<'_> {
    /// Adds one expert's bias and product to its part of the result.
    fn multiply(&self, mut group: Group) {
        let Self { job, experts, columns, depth, width, .. } = *self;
        if job.bias.is_some() {
            for row in group.result.chunks_exact_mut(width) {
                add_to(row, &self.bias[group.expert * width..]);
            }
        }

        let expert_size = self.rows * columns;
        // An expert's W is `[out, in]`. Forward is x·Wᵀ, whose depth is `columns`, and backward is x·W, with `rows`.
        let transposed = job.direction == Direction::Forward;
        let mut right = Right { values: self.weights, first: group.expert * expert_size, stride: columns, transposed };
        // An interleaved matrix is an adapter's B, in f32. The expert's values are spread out in it, so they are copied
        // together.
        let gathered: Vec<f32>;
        if job.layout == ExpertLayout::Interleaved
            && let StoredWeights::F32(all) = self.weights
        {
            let values = all[group.expert..].iter().step_by(experts);
            gathered = values.take(expert_size).copied().collect();
            right = Right { values: StoredWeights::F32(&gathered), first: 0, ..right };
        }

        let left = Left::rows(&self.x[group.slots.start * depth..], depth);
        let size = Size { m: group.slots.len(), k: depth, n: width };
        let matmul = Matmul { left, right, size, scale: job.scale };
        let product = match &self.rounded {
            Some(rounded) => rounded.multiply(group.slots.start, matmul),
            None => Product { matmul, mode: self.rounding.mode() },
        };
        group.add(product);
    }
}

/// `[rows, width]` of zeros, written by all the threads.
fn zeros(rows: usize, width: usize) -> Vec<f32> {
    let [zeros] = fill_rows(rows, [width], |_, _| {});
    zeros
}

/// Multiplies each slot by its expert's matrix, and adds that to `accumulator` if it is given. The `rounding` is only
/// for weights that are not in f32, and so never for an adapter's factors.
pub fn matmul(
    job: &GroupedMatmul,
    routing: &Routing,
    accumulator: Option<Tensor>,
    rounding: Rounding,
) -> Result<Tensor> {
    let experts = routing.experts();
    let slots_by_expert = routing.slots_on_host()?;
    let (slots, depth) = job.x.dims2()?;
    let GroupedSizes { rows, columns, width } = job.sizes(experts)?;
    let y = match accumulator {
        Some(y) => y,
        None => tensor(zeros(slots, width), (slots, width))?,
    };

    let guard = WeightGuard::new(job.weights)?;
    let weights = guard.right()?.values;
    let is_in_bf16 = rounding == Rounding::Bf16 && !matches!(weights, StoredWeights::F32(_));

    // Without a bias, x is read in its place and is not added.
    let bias = job.bias.unwrap_or(job.x);
    read([job.x, bias], |[x, bias]| {
        let rounded = if is_in_bf16 { Some(RoundedRows::new(x, slots, depth)) } else { None };
        let operands = Operands { job, x, rounded, rounding, bias, weights, experts, rows, columns, depth, width };
        write(&y, |y| {
            for_each_expert(slots_by_expert, y, |slot_count| slot_count * width, |group| operands.multiply(group));
        })
    })??;
    Ok(y)
}

/// The gradient of the experts' weights: `dyᵀ·x` over each expert's slots, as one matrix in this layout.
pub fn gradient(dy: &Tensor, x: &Tensor, routing: &Routing, layout: ExpertLayout) -> Result<Tensor> {
    let experts = routing.experts();
    let rows = dy.dim(1)?;
    let columns = x.dim(1)?;
    let slots_by_expert = routing.slots_on_host()?;

    let mut stacked = zeros(experts, rows * columns);
    read([dy, x], |[dy, x]| {
        for_each_expert(
            slots_by_expert,
            &mut stacked,
            |_| rows * columns,
            |mut group| {
                let left = Left::columns(&dy[group.slots.start * rows..], rows);
                let right = Right::rows(&x[group.slots.start * columns..], columns);
                let size = Size { m: rows, k: group.slots.len(), n: columns };
                group.add(Matmul { left, right, size, scale: 1.0 }.into());
            },
        );
    })?;

    match layout {
        ExpertLayout::Stacked => tensor(stacked, (experts * rows, columns)),
        ExpertLayout::Interleaved => tensor(interleave(&stacked, experts, rows, columns), (rows, columns * experts)),
    }
}

/// Turns `stacked: [experts, rows, columns]` into `[rows, columns, experts]`.
fn interleave(stacked: &[f32], experts: usize, rows: usize, columns: usize) -> Vec<f32> {
    let [interleaved] = fill_rows(rows, [columns * experts], |row, [all]| {
        for expert in 0..experts {
            let values = &stacked[(expert * rows + row) * columns..][..columns];
            let places = all[expert..].iter_mut().step_by(experts);
            for (place, value) in places.zip(values) {
                *place = *value;
            }
        }
    });
    interleaved
}
