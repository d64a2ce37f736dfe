//! Attention, one task for each row and key head.
//!
//! The query heads that share a key head are stacked, so that one product scores them all. Tasks fill buffers of
//! their own, which are gathered in a fixed order: the prefix's keys get gradient from every row.

use std::{borrow::Cow, ops::Range};

use super::{
    product::{Left, Product, Right},
    simd::{dot, softmax, vectorised},
    threads::for_each,
};
use crate::{Heads, Packing};

/// Query positions scored at once.
const BLOCK: usize = 32;
/// A long row is shared among up to this many tasks, which take its blocks in turn.
const TURNS: usize = 4;

struct Task {
    /// Packed tokens that all of the queries see, then the queries' own.
    before: usize,
    own: Range<usize>,
    head: usize,
    turn: (usize, usize),
    /// Stacked rows for each block in turn: the output, or the queries' gradient.
    rows: Vec<f32>,
    /// The gradients of the keys and values that the task sees.
    sums: [Vec<f32>; 2],
}

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub qkv: [&'a [f32]; 3],
    pub heads: Heads,
    pub packing: &'a Packing,
}

impl Task {
    /// Each block's packed tokens, and their positions.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + use<> {
        let own = self.own.clone();
        let before = self.before;
        let (turn, turns) = self.turn;
        (0..own.len()).step_by(BLOCK).skip(turn).step_by(turns).map(move |start| {
            let end = own.len().min(start + BLOCK);
            (own.start + start..own.start + end, before + start..before + end)
        })
    }
}

impl<'a> Attention<'a> {
    pub fn forward(self) -> Vec<f32> {
        let size = self.heads.size;
        let tasks = self.run(|task| {
            let keys = self.visible(task, 1);
            let values = self.visible(task, 2);
            let (mut q, mut p) = (Vec::new(), Vec::new());
            for (tokens, positions) in task.blocks() {
                self.stack(self.qkv[0], task.head, tokens, &mut q);
                let rows = q.len() / size;
                let seen = self.probabilities(&q, &keys, positions, &mut p);
                let right = Right::rows(values.from(seen.start), values.stride);
                Product { left: Left::rows(&p, seen.len()), right, size: [rows, seen.len(), size], scale: 1.0 }
                    .here(extend(&mut task.rows, q.len()), false);
            }
        });
        self.unstack(&tasks)
    }

    /// dV = Pᵀ·dY; dP = dY·Vᵀ; dS = P·(dP − Σ P·dP); dQ = scale · dS·K; dK = scale · dSᵀ·Q.
    pub fn backward(self, dy: &[f32]) -> [Vec<f32>; 3] {
        let Heads { size, scale, key_value, .. } = self.heads;
        let tasks = self.run(|task| {
            let keys = self.visible(task, 1);
            let values = self.visible(task, 2);
            task.sums = [(); 2].map(|()| vec![0.0; (task.before + task.own.len()) * size]);
            let mut q = Vec::new();
            let mut dy_block = Vec::new();
            let mut p = Vec::new();
            let mut ds = Vec::new();
            for (tokens, positions) in task.blocks() {
                self.stack(self.qkv[0], task.head, tokens.clone(), &mut q);
                self.stack(dy, task.head, tokens, &mut dy_block);
                let rows = q.len() / size;
                let seen = self.probabilities(&q, &keys, positions, &mut p);
                let count = seen.len();
                ds.resize(p.len(), 0.0);
                let right = Right::columns(values.from(seen.start), values.stride);
                Product { left: Left::rows(&dy_block, size), right, size: [rows, size, count], scale: 1.0 }
                    .here(&mut ds, false);
                vectorised!(for (ds, p) in ds.chunks_exact_mut(count).zip(p.chunks_exact(count)) {
                    let mean = dot(ds, p);
                    ds.iter_mut().zip(p).for_each(|(ds, p)| *ds = p * (*ds - mean));
                });
                let right = Right::rows(keys.from(seen.start), keys.stride);
                Product { left: Left::rows(&ds, count), right, size: [rows, count, size], scale }
                    .here(extend(&mut task.rows, q.len()), false);
                for (sum, (weights, block, scale)) in task.sums.iter_mut().zip([(&ds, &q, scale), (&p, &dy_block, 1.0)])
                {
                    let left = Left::columns(weights, count);
                    let right = Right::rows(block, size);
                    Product { left, right, size: [count, rows, size], scale }.here(&mut sum[seen.start * size..], true);
                }
            }
        });
        let [dk, dv] = [0, 1].map(|which| {
            let mut total = vec![0.0; self.qkv[1].len()];
            for task in &tasks {
                for (token, part) in (0..task.before).chain(task.own.clone()).zip(task.sums[which].chunks_exact(size)) {
                    let sums = &mut total[(token * key_value + task.head) * size..];
                    sums.iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
                }
            }
            total
        });
        [self.unstack(&tasks), dk, dv]
    }

    fn run(self, work: impl Fn(&mut Task) + Sync) -> Vec<Task> {
        let packing = self.packing;
        let prefix = self.packing.prefix();
        let rows = packing.rows().iter().map(|own| (prefix + packing.past(), own.clone()));
        let mut spans: Vec<_> = rows.chain([(0, 0..prefix)]).filter(|(_, own)| !own.is_empty()).collect();
        spans.sort_by_key(|(_, own)| std::cmp::Reverse(own.len()));
        let mut tasks = Vec::new();
        for (before, own) in spans {
            let turns = (own.len() / (4 * BLOCK)).clamp(1, TURNS);
            for (head, turn) in (0..self.heads.key_value).flat_map(|head| (0..turns).map(move |turn| (head, turn))) {
                let turn = (turn, turns);
                tasks.push(Task { before, own: own.clone(), head, turn, rows: Vec::new(), sums: Default::default() });
            }
        }
        let pairs: usize = tasks.iter().map(|task| task.own.len() * (task.before + task.own.len())).sum();
        for_each(tasks.iter_mut(), pairs * self.heads.group() * self.heads.size, work);
        tasks
    }

    /// The keys (1) or values (2) that a task sees, by position.
    fn visible(self, task: &Task, which: usize) -> Visible<'a> {
        let size = self.heads.size;
        let stride = self.heads.key_value * self.heads.size;
        let all = &self.qkv[which][task.head * size..];
        if self.packing.prefix() == 0 || task.before == 0 {
            return Visible { values: all[task.own.start * stride..].into(), stride };
        }
        let mut gathered = Vec::with_capacity((task.before + task.own.len()) * size);
        (0..task.before).chain(task.own.clone()).for_each(|token| gathered.extend(&all[token * stride..][..size]));
        Visible { values: gathered.into(), stride: size }
    }

    /// Where one token's group of query heads lies.
    fn group(self, token: usize, head: usize) -> Range<usize> {
        let width = self.heads.group() * self.heads.size;
        let start = (token * self.heads.key_value + head) * width;
        start..start + width
    }

    fn stack(self, all: &[f32], head: usize, tokens: Range<usize>, block: &mut Vec<f32>) {
        block.clear();
        tokens.for_each(|token| block.extend(&all[self.group(token, head)]));
    }

    fn unstack(self, tasks: &[Task]) -> Vec<f32> {
        let mut all = vec![0.0; self.qkv[0].len()];
        for task in tasks {
            let stacked = task.rows.chunks_exact(self.heads.group() * self.heads.size);
            for (token, group) in task.blocks().flat_map(|(tokens, _)| tokens).zip(stacked) {
                all[self.group(token, task.head)].copy_from_slice(group);
            }
        }
        all
    }

    /// Fills `p` with the block's softmax over the positions that it gives back.
    fn probabilities(self, q: &[f32], keys: &Visible, positions: Range<usize>, p: &mut Vec<f32>) -> Range<usize> {
        let heads = self.heads;
        let seen = self.heads.seen(positions.clone());
        let size = [q.len() / heads.size, heads.size, seen.len()];
        p.resize(size[0] * size[2], 0.0);
        let right = Right::columns(keys.from(seen.start), keys.stride);
        Product { left: Left::rows(q, heads.size), right, size, scale: heads.scale }.here(p, false);
        vectorised!(for (row, scores) in p.chunks_exact_mut(seen.len()).enumerate() {
            let position = positions.start + row / heads.group();
            let own = heads.seen(position..position + 1);
            let (first, end) = (own.start - seen.start, own.end - seen.start);
            softmax(&mut scores[first..end], 1.0);
            scores[..first].fill(0.0);
            scores[end..].fill(0.0);
        });
        seen
    }
}

struct Visible<'a> {
    values: Cow<'a, [f32]>,
    stride: usize,
}

impl Visible<'_> {
    fn from(&self, position: usize) -> &[f32] {
        &self.values[position * self.stride..]
    }
}

fn extend(values: &mut Vec<f32>, more: usize) -> &mut [f32] {
    let start = values.len();
    values.resize(start + more, 0.0);
    &mut values[start..]
}
