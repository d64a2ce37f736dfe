//! Causal attention on the CPU, forward and backward, with one or more tasks for each sequence and key head.
//!
//! The query heads that share a key head are stacked, so that one matmul scores them all. Shared keys get
//! gradient from several sequences, so tasks fill buffers of their own, which are then summed in a fixed order.

use std::{borrow::Cow, ops::Range};

use super::{
    matmul::{Left, Matmul, Right},
    parallel::{fill_rows, for_each},
    simd::{add_scaled, dot, softmax_with_sink, vectorised},
};
use crate::{Heads, Packing};

/// How many query positions are scored at once.
const QUERY_BLOCK: usize = 32;
/// A long sequence is shared among up to this many tasks, which take its query blocks round-robin.
const MAX_SHARDS: usize = 4;

/// The work on one key head for some query blocks of one sequence, with the buffers for its results.
struct Task {
    /// How many earlier tokens all of the queries see: the cached tokens or the shared prefix, and the stem.
    earlier_tokens: usize,
    /// The packed indices of the stem.
    stem: Range<usize>,
    /// The packed indices of the sequence's own tokens, which are the queries.
    own_tokens: Range<usize>,
    head: usize,
    /// This task's index among those that share the sequence and head, and their number.
    shard: (usize, usize),
    /// `[queries · group, head size]`, block after block: the output, or the queries' gradient.
    rows: Vec<f32>,
    /// The gradients of the keys and values that the task sees.
    kv_gradients: [Vec<f32>; 2],
}

/// One layer's inputs: q `[tokens, query heads · size]`, and k and v `[past + tokens, key heads · size]`.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub qkv: [&'a [f32]; 3],
    pub heads: Heads,
    /// A score for each query head, or none at all.
    pub sinks: &'a [f32],
    pub packing: &'a Packing,
}

impl Task {
    /// The indices of the keys that the task sees, in order of position.
    fn keys(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.earlier_tokens - self.stem.len()).chain(self.stem.clone()).chain(self.own_tokens.clone())
    }

    /// For each query block of this task, the packed indices of its tokens and their positions in the sequence.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + use<> {
        let own_tokens = self.own_tokens.clone();
        let earlier_tokens = self.earlier_tokens;
        let (shard, shards) = self.shard;
        (0..own_tokens.len()).step_by(QUERY_BLOCK).skip(shard).step_by(shards).map(move |start| {
            let end = own_tokens.len().min(start + QUERY_BLOCK);
            (own_tokens.start + start..own_tokens.start + end, earlier_tokens + start..earlier_tokens + end)
        })
    }
}

impl<'a> Attention<'a> {
    /// softmax(scale · Q·Kᵀ)·V, shaped like q.
    pub fn forward(self) -> Vec<f32> {
        let size = self.heads.size;
        let tasks = self.run(|task| {
            let keys = self.visible(task, 1);
            let values = self.visible(task, 2);
            let (mut q, mut p) = (Vec::new(), Vec::new());
            for (tokens, positions) in task.blocks() {
                self.stack(self.qkv[0], task.head, tokens, &mut q);
                let rows = q.len() / size;
                let seen = self.probabilities(task.head, &q, &keys, positions, &mut p);
                let right = Right::rows(values.starting_at(seen.start), values.stride);
                Matmul { left: Left::rows(&p, seen.len()), right, size: [rows, seen.len(), size], scale: 1.0 }
                    .compute_on_this_thread(extend(&mut task.rows, q.len()), false);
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
            task.kv_gradients = [(); 2].map(|()| vec![0.0; (task.earlier_tokens + task.own_tokens.len()) * size]);
            let mut q = Vec::new();
            let mut dy_block = Vec::new();
            let mut p = Vec::new();
            let mut ds = Vec::new();
            for (tokens, positions) in task.blocks() {
                self.stack(self.qkv[0], task.head, tokens.clone(), &mut q);
                self.stack(dy, task.head, tokens, &mut dy_block);
                let rows = q.len() / size;
                let seen = self.probabilities(task.head, &q, &keys, positions, &mut p);
                let count = seen.len();
                ds.resize(p.len(), 0.0);
                let right = Right::columns(values.starting_at(seen.start), values.stride);
                Matmul { left: Left::rows(&dy_block, size), right, size: [rows, size, count], scale: 1.0 }
                    .compute_on_this_thread(&mut ds, false);
                vectorised!(for (ds, p) in ds.chunks_exact_mut(count).zip(p.chunks_exact(count)) {
                    let mean = dot(ds, p);
                    ds.iter_mut().zip(p).for_each(|(ds, p)| *ds = p * (*ds - mean));
                });
                let right = Right::rows(keys.starting_at(seen.start), keys.stride);
                Matmul { left: Left::rows(&ds, count), right, size: [rows, count, size], scale }
                    .compute_on_this_thread(extend(&mut task.rows, q.len()), false);
                for (sum, (weights, block, scale)) in
                    task.kv_gradients.iter_mut().zip([(&ds, &q, scale), (&p, &dy_block, 1.0)])
                {
                    let left = Left::columns(weights, count);
                    let right = Right::rows(block, size);
                    Matmul { left, right, size: [count, rows, size], scale }
                        .compute_on_this_thread(&mut sum[seen.start * size..], true);
                }
            }
        });
        let mut totals = [Vec::new(), Vec::new()];
        for_each(totals.iter_mut().enumerate(), self.qkv[1].len(), |(which, total)| {
            total.resize(self.qkv[1].len(), 0.0);
            vectorised!(for task in &tasks {
                for (token, part) in task.keys().zip(task.kv_gradients[which].chunks_exact(size)) {
                    add_scaled(&mut total[(token * key_value + task.head) * size..], 1.0, part);
                }
            });
        });
        let [dk, dv] = totals;
        [self.unstack(&tasks), dk, dv]
    }

    /// Plans the tasks, longest first, runs `work` on each in parallel, and returns them with their results.
    fn run(self, work: impl Fn(&mut Task) + Sync) -> Vec<Task> {
        let packing = self.packing;
        // The prefix comes last among equally long ones.
        let segments = packing.segments()[1..].iter().chain(&packing.segments()[..1]);
        let mut segments: Vec<_> = segments.filter(|segment| !segment.tokens.is_empty()).collect();
        segments.sort_by_key(|segment| std::cmp::Reverse(segment.tokens.len()));
        let mut tasks = Vec::new();
        for segment in segments {
            let (earlier_tokens, own_tokens) = (packing.past() + segment.depth, &segment.tokens);
            let shards = (own_tokens.len() / (4 * QUERY_BLOCK)).clamp(1, MAX_SHARDS);
            for (head, shard) in (0..self.heads.key_value).flat_map(|head| (0..shards).map(move |shard| (head, shard)))
            {
                let shard = (shard, shards);
                tasks.push(Task {
                    earlier_tokens,
                    stem: packing.stem_of(segment),
                    own_tokens: own_tokens.clone(),
                    head,
                    shard,
                    rows: Vec::new(),
                    kv_gradients: Default::default(),
                });
            }
        }
        let pairs: usize =
            tasks.iter().map(|task| task.own_tokens.len() * (task.earlier_tokens + task.own_tokens.len())).sum();
        for_each(tasks.iter_mut(), pairs * self.heads.group() * self.heads.size, work);
        tasks
    }

    /// The keys (`which` = 1) or values (2) that a task sees. They are copied only if shared ones lie apart from them.
    fn visible(self, task: &Task, which: usize) -> VisibleRows<'a> {
        let size = self.heads.size;
        let stride = self.heads.key_value * self.heads.size;
        let all = &self.qkv[which][task.head * size..];
        if task.earlier_tokens == self.packing.past() {
            return VisibleRows { values: all[task.own_tokens.start * stride..].into(), stride };
        }
        let mut gathered = Vec::with_capacity((task.earlier_tokens + task.own_tokens.len()) * size);
        task.keys().for_each(|token| gathered.extend(&all[token * stride..][..size]));
        VisibleRows { values: gathered.into(), stride: size }
    }

    /// The range, within q, of one token's query heads that share the key head `head`.
    fn group(self, token: usize, head: usize) -> Range<usize> {
        let width = self.heads.group() * self.heads.size;
        let start = (token * self.heads.key_value + head) * width;
        start..start + width
    }

    /// Gathers the query heads of key head `head` for `tokens` into `block: [tokens · group, size]`.
    fn stack(self, all: &[f32], head: usize, tokens: Range<usize>, block: &mut Vec<f32>) {
        block.clear();
        tokens.for_each(|token| block.extend(&all[self.group(token, head)]));
    }

    /// Scatters the tasks' stacked results into one matrix shaped like q.
    fn unstack(self, tasks: &[Task]) -> Vec<f32> {
        let width = self.heads.group() * self.heads.size;
        let mut groups: Vec<&[f32]> = vec![&[]; self.qkv[0].len() / width];
        for task in tasks {
            for (token, group) in task.blocks().flat_map(|(tokens, _)| tokens).zip(task.rows.chunks_exact(width)) {
                groups[token * self.heads.key_value + task.head] = group;
            }
        }
        let [all] = fill_rows(groups.len(), [width], |index, [group]| group.copy_from_slice(groups[index]));
        all
    }

    /// Fills `p: [queries · group, keys]` with a block's attention weights, and returns the positions of those keys.
    fn probabilities(
        self,
        head: usize,
        q: &[f32],
        keys: &VisibleRows,
        positions: Range<usize>,
        p: &mut Vec<f32>,
    ) -> Range<usize> {
        let heads = self.heads;
        let seen = self.heads.seen(positions.clone());
        let size = [q.len() / heads.size, heads.size, seen.len()];
        p.resize(size[0] * size[2], 0.0);
        let right = Right::columns(keys.starting_at(seen.start), keys.stride);
        Matmul { left: Left::rows(q, heads.size), right, size, scale: heads.scale }.compute_on_this_thread(p, false);
        vectorised!(for (row, scores) in p.chunks_exact_mut(seen.len()).enumerate() {
            let position = positions.start + row / heads.group();
            let window = heads.seen(position..position + 1);
            let (first, end) = (window.start - seen.start, window.end - seen.start);
            softmax_with_sink(&mut scores[first..end], self.sinks.get(head * heads.group() + row % heads.group()));
            scores[..first].fill(0.0);
            scores[end..].fill(0.0);
        });
        seen
    }
}

/// One head's keys or values in order of position, `stride` apart.
struct VisibleRows<'a> {
    values: Cow<'a, [f32]>,
    stride: usize,
}

impl VisibleRows<'_> {
    fn starting_at(&self, position: usize) -> &[f32] {
        &self.values[position * self.stride..]
    }
}

/// Appends `more` zeros and returns them, to be overwritten.
fn extend(values: &mut Vec<f32>, more: usize) -> &mut [f32] {
    let start = values.len();
    values.resize(start + more, 0.0);
    &mut values[start..]
}
