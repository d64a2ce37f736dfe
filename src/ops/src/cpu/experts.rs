//! The grouped matmuls of routed experts on the CPU.
//!
//! Most experts have few slots, and each of those is one task. An expert with a large share of them gets all the cores.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    access::{WeightGuard, read, tensor, write},
    matmul::{Left, Matmul, Product, Right, RoundedRows, Rounding},
    parallel::{fill_rows, for_each},
    rows::add_to,
    stored::StoredWeights,
    thread_pool::threads,
};
use crate::{
    Routing,
    direction::Direction,
    experts::{ExpertLayout, GroupedMatmul},
};

/// One expert's slots, and its part of the result.
struct Group<'a> {
    expert: usize,
    slots: Range<usize>,
    result: &'a mut [f32],
    has_all_cores: bool,
}

impl Group<'_> {
    fn add(&mut self, product: Product) {
        if self.has_all_cores { product.add_to(self.result) } else { product.compute_on_this_thread(self.result, true) }
    }
}

/// Runs `work` for each expert that has slots. `size` gives the length of an expert's part of `result` by its slots.
fn for_each_expert(
    all: Vec<Range<usize>>,
    mut result: &mut [f32],
    size: impl Fn(usize) -> usize,
    work: impl Fn(Group) + Sync,
) {
    let (total, mut small) = (all.last().map_or(0, |last| last.end), Vec::new());
    for (expert, slots) in all.into_iter().enumerate() {
        let own;
        (own, result) = result.split_at_mut(size(slots.len()));
        match (Group { expert, has_all_cores: 2 * threads() * slots.len() > total, slots, result: own }) {
            group if group.slots.is_empty() => {}
            group if group.has_all_cores => work(group),
            group => small.push(group),
        }
    }
    small.sort_by_key(|group| std::cmp::Reverse(group.slots.len()));
    for_each(small.into_iter(), usize::MAX, work);
}

/// The `rounding` is only for weights that are not in f32, and so never for an adapter's factors.
pub fn matmul(
    job: &GroupedMatmul,
    routing: &Routing,
    accumulator: Option<Tensor>,
    rounding: Rounding,
) -> Result<Tensor> {
    let experts = routing.experts();
    let all_slots = routing.slots_on_host()?;
    let (slots, depth) = job.x.dims2()?;
    let ((rows, columns), width) = job.sizes(experts)?;
    let y = match accumulator {
        Some(y) => y,
        None => {
            let [zeros] = fill_rows(slots, [width], |_, _| {});
            tensor(zeros, (slots, width))?
        }
    };
    let weights = WeightGuard::new(job.weights)?;
    let stored = weights.right()?.values;

    let multiply = |x: &[f32], bias: &[f32], y: &mut [f32]| {
        let is_rounded = rounding == Rounding::Bf16 && !matches!(stored, StoredWeights::F32(_));
        let rounded = is_rounded.then(|| RoundedRows::new(x, slots, depth));
        let work = |mut group: Group| {
            if job.bias.is_some() {
                for row in group.result.chunks_exact_mut(width) {
                    add_to(row, &bias[group.expert * width..]);
                }
            }
            let transposed = job.direction == Direction::Forward;
            let mut right = Right { values: stored, first: group.expert * rows * columns, stride: columns, transposed };
            let gathered: Vec<f32>;
            if let (ExpertLayout::Interleaved, StoredWeights::F32(all)) = (job.layout, stored) {
                gathered = all[group.expert..].iter().step_by(experts).take(rows * columns).copied().collect();
                right = Right { values: StoredWeights::F32(&gathered), first: 0, ..right };
            }
            let left = Left::rows(&x[group.slots.start * depth..], depth);
            let matmul = Matmul { left, right, size: [group.slots.len(), depth, width], scale: job.scale };
            match &rounded {
                Some(rounded) => group.add(rounded.multiply(group.slots.start, matmul)),
                None => group.add(Product { matmul, mode: rounding.mode() }),
            }
        };
        for_each_expert(all_slots, y, |slots| slots * width, work);
    };
    read([job.x, job.bias.unwrap_or(job.x)], |[x, bias]| write(&y, |y| multiply(x, bias, y)))??;
    Ok(y)
}

pub fn gradient(dy: &Tensor, x: &Tensor, routing: &Routing, layout: ExpertLayout) -> Result<Tensor> {
    let (experts, rows, columns, all_slots) = (routing.experts(), dy.dim(1)?, x.dim(1)?, routing.slots_on_host()?);
    let [mut sums] = fill_rows(experts, [rows * columns], |_, _| {});
    read([dy, x], |[dy, x]| {
        for_each_expert(
            all_slots,
            &mut sums,
            |_| rows * columns,
            |mut group| {
                let left = Left::columns(&dy[group.slots.start * rows..], rows);
                let right = Right::rows(&x[group.slots.start * columns..], columns);
                group.add(Matmul { left, right, size: [rows, group.slots.len(), columns], scale: 1.0 }.into());
            },
        );
    })?;
    if layout == ExpertLayout::Stacked {
        return tensor(sums, (experts * rows, columns));
    }
    let [interleaved] = fill_rows(rows, [columns * experts], |row, [all]| {
        for expert in 0..experts {
            let own = &sums[(expert * rows + row) * columns..][..columns];
            all[expert..].iter_mut().step_by(experts).zip(own).for_each(|(to, sum)| *to = *sum);
        }
    });
    tensor(interleaved, (rows, columns * experts))
}
