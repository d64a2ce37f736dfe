//! Causal attention on the CPU, forward and backward, with one or more tasks for each sequence and key head.
//!
//! The query heads that share a key head are stacked, so that one matmul scores them all. Shared keys get
//! gradient from several sequences, so tasks fill buffers of their own, which are then summed in a fixed order.
//!
//! S = scale · Q·Kᵀ are the scores, P = softmax(S) the probabilities, and Y = P·V the output; dZ is the gradient of Z.
//! A group is the query heads of one key head. A task's sequence is one segment of `crate::packing`: the prefix, a stem
//! or a row's own tokens. All rows share the prefix, and a stem is what some share after it, such as a pair's prompt.

use std::{borrow::Cow, cmp::Reverse, ops::Range};

use super::{
    matmul::{Left, Matmul, Right, Size, Store},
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
    /// The key head.
    head: usize,
    /// This task's index among those that share the sequence and head.
    shard: usize,
    shards: usize,
    /// `[queries · group, head size]`, block after block: the output, or the queries' gradient.
    rows: Vec<f32>,
    /// The gradient of the keys that the task sees, `[keys, head size]`.
    dk: Vec<f32>,
    /// The gradient of the values that the task sees, in the same shape.
    dv: Vec<f32>,
}

/// The queries that are scored at once.
struct QueryBlock {
    /// Their packed indices.
    tokens: Range<usize>,
    /// Their positions in the sequence.
    positions: Range<usize>,
}

/// One of the two inputs whose gradient several tasks add to.
#[derive(Clone, Copy)]
enum SharedInput {
    Keys,
    Values,
}

/// One layer's inputs.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// `[tokens, query heads · size]`
    pub q: &'a [f32],
    /// `[past + tokens, key heads · size]`, as is v.
    pub k: &'a [f32],
    pub v: &'a [f32],
    pub heads: Heads,
    /// For each query head, a score that joins its softmax and has no value. It may be empty.
    pub sinks: &'a [f32],
    pub packing: &'a Packing,
}

/// The gradients of a layer's inputs, each shaped like its input.
pub struct Gradients {
    pub dq: Vec<f32>,
    pub dk: Vec<f32>,
    pub dv: Vec<f32>,
}

impl Task {
    /// How many keys the task sees.
    fn key_count(&self) -> usize {
        self.earlier_tokens + self.own_tokens.len()
    }

    /// The indices of the keys that the task sees, in order of position.
    fn keys(&self) -> impl Iterator<Item = usize> + use<> {
        let before_stem = 0..self.earlier_tokens - self.stem.len();
        before_stem.chain(self.stem.clone()).chain(self.own_tokens.clone())
    }

    /// The query blocks that are this task's share.
    fn blocks(&self) -> impl Iterator<Item = QueryBlock> + use<> {
        let first_token = self.own_tokens.start;
        let first_position = self.earlier_tokens;
        let length = self.own_tokens.len();

        let starts = (self.shard * QUERY_BLOCK..length).step_by(self.shards * QUERY_BLOCK);
        starts.map(move |start| {
            let end = length.min(start + QUERY_BLOCK);
            QueryBlock {
                tokens: first_token + start..first_token + end,
                positions: first_position + start..first_position + end,
            }
        })
    }
}

impl<'a> Attention<'a> {
    /// softmax(scale · Q·Kᵀ)·V, shaped like q.
    pub fn forward(self) -> Vec<f32> {
        let tasks = self.run(|task| self.forward_task(task));
        self.unstack(&tasks)
    }

    fn forward_task(self, task: &mut Task) {
        let size = self.heads.size;
        let keys = self.visible(task, self.k);
        let values = self.visible(task, self.v);

        let mut q = Vec::new();
        let mut p = Vec::new();
        for block in task.blocks() {
            self.stack(self.q, task.head, block.tokens, &mut q);
            let seen = self.fill_probabilities(task.head, &q, &keys, block.positions, &mut p);

            let y = Matmul {
                left: Left::rows(&p, seen.len()),
                right: Right::rows(values.starting_at(seen.start), values.stride),
                size: Size { m: q.len() / size, k: seen.len(), n: size },
                scale: 1.0,
            };
            y.compute_on_this_thread(append_zeros(&mut task.rows, q.len()), Store::Overwrite);
        }
    }

    /// dV = Pᵀ·dY; dP = dY·Vᵀ; dS = P·(dP − Σ P·dP); dQ = scale · dS·K; dK = scale · dSᵀ·Q.
    pub fn backward(self, dy: &[f32]) -> Gradients {
        let tasks = self.run(|task| self.backward_task(task, dy));

        let mut dk = Vec::new();
        let mut dv = Vec::new();
        let totals = [(SharedInput::Keys, &mut dk), (SharedInput::Values, &mut dv)];
        let estimated_work = self.k.len();
        for_each(totals.into_iter(), estimated_work, |(input, total)| *total = self.total_gradient(&tasks, input));
        Gradients { dq: self.unstack(&tasks), dk, dv }
    }

    fn backward_task(self, task: &mut Task, all_dy: &[f32]) {
        let Heads { size, scale, .. } = self.heads;
        let keys = self.visible(task, self.k);
        let values = self.visible(task, self.v);
        task.dk = vec![0.0; task.key_count() * size];
        task.dv = vec![0.0; task.key_count() * size];

        let mut q = Vec::new();
        let mut dy = Vec::new();
        let mut p = Vec::new();
        let mut ds = Vec::new();
        for block in task.blocks() {
            self.stack(self.q, task.head, block.tokens.clone(), &mut q);
            self.stack(all_dy, task.head, block.tokens, &mut dy);
            let seen = self.fill_probabilities(task.head, &q, &keys, block.positions, &mut p);
            let queries = q.len() / size;
            let key_count = seen.len();

            // `ds` holds dP at first, which `softmax_backward` turns into dS.
            ds.resize(p.len(), 0.0);
            let dp = Matmul {
                left: Left::rows(&dy, size),
                right: Right::columns(values.starting_at(seen.start), values.stride),
                size: Size { m: queries, k: size, n: key_count },
                scale: 1.0,
            };
            dp.compute_on_this_thread(&mut ds, Store::Overwrite);
            softmax_backward(&p, key_count, &mut ds);

            let dq = Matmul {
                left: Left::rows(&ds, key_count),
                right: Right::rows(keys.starting_at(seen.start), keys.stride),
                size: Size { m: queries, k: key_count, n: size },
                scale,
            };
            dq.compute_on_this_thread(append_zeros(&mut task.rows, q.len()), Store::Overwrite);

            let by_key = Size { m: key_count, k: queries, n: size };
            let dk = Matmul { left: Left::columns(&ds, key_count), right: Right::rows(&q, size), size: by_key, scale };
            dk.compute_on_this_thread(&mut task.dk[seen.start * size..], Store::Add);
            let dv =
                Matmul { left: Left::columns(&p, key_count), right: Right::rows(&dy, size), size: by_key, scale: 1.0 };
            dv.compute_on_this_thread(&mut task.dv[seen.start * size..], Store::Add);
        }
    }

    /// Sums the tasks' gradients of the keys or of the values.
    fn total_gradient(self, tasks: &[Task], input: SharedInput) -> Vec<f32> {
        let Heads { size, key_value, .. } = self.heads;
        let mut total = vec![0.0; self.k.len()];
        vectorised!(for task in tasks {
            let gradient = match input {
                SharedInput::Keys => &task.dk,
                SharedInput::Values => &task.dv,
            };
            for (token, part) in task.keys().zip(gradient.chunks_exact(size)) {
                let start = (token * key_value + task.head) * size;
                add_scaled(&mut total[start..], 1.0, part);
            }
        });
        total
    }

    /// Runs `work` on each task in parallel, and returns the tasks with their results.
    fn run(self, work: impl Fn(&mut Task) + Sync) -> Vec<Task> {
        let mut tasks = self.plan_tasks();
        let query_key_pairs: usize = tasks.iter().map(|task| task.own_tokens.len() * task.key_count()).sum();
        let multiply_adds = query_key_pairs * self.heads.group() * self.heads.size;
        for_each(tasks.iter_mut(), multiply_adds, work);
        tasks
    }

    /// The tasks, longest first.
    fn plan_tasks(self) -> Vec<Task> {
        let packing = self.packing;
        // The prefix sees no earlier segment and so is the least work: it comes last among equally long ones.
        let (prefix, others) = packing.segments().split_at(1);
        let mut segments: Vec<_> = others.iter().chain(prefix).filter(|segment| !segment.tokens.is_empty()).collect();
        segments.sort_by_key(|segment| Reverse(segment.tokens.len()));

        let mut tasks = Vec::new();
        for segment in segments {
            // A segment is shared only so far that each task has at least four query blocks.
            let shards = (segment.tokens.len() / (4 * QUERY_BLOCK)).clamp(1, MAX_SHARDS);
            for head in 0..self.heads.key_value {
                for shard in 0..shards {
                    tasks.push(Task {
                        earlier_tokens: packing.past() + segment.depth,
                        stem: packing.stem_of(segment),
                        own_tokens: segment.tokens.clone(),
                        head,
                        shard,
                        shards,
                        rows: Vec::new(),
                        dk: Vec::new(),
                        dv: Vec::new(),
                    });
                }
            }
        }
        tasks
    }

    /// What a task sees of `all` the keys or values. They are copied only if shared ones lie apart from them.
    fn visible(self, task: &Task, all: &'a [f32]) -> VisibleRows<'a> {
        let size = self.heads.size;
        let stride = self.heads.key_value * size;
        let all = &all[task.head * size..];
        let sees_no_shared_tokens = task.earlier_tokens == self.packing.past();
        if sees_no_shared_tokens {
            // With cached tokens there is one row, whose own tokens start at 0, so this begins at the first cached one.
            return VisibleRows { values: Cow::Borrowed(&all[task.own_tokens.start * stride..]), stride };
        }

        let mut gathered = Vec::with_capacity(task.key_count() * size);
        for token in task.keys() {
            gathered.extend(&all[token * stride..][..size]);
        }
        VisibleRows { values: Cow::Owned(gathered), stride: size }
    }

    /// The range, within q, of one token's query heads that share the key head `head`.
    fn group_range(self, token: usize, head: usize) -> Range<usize> {
        let width = self.heads.group() * self.heads.size;
        let start = (token * self.heads.key_value + head) * width;
        start..start + width
    }

    /// Gathers the query heads of key head `head` for `tokens` into `block: [tokens · group, size]`.
    fn stack(self, all: &[f32], head: usize, tokens: Range<usize>, block: &mut Vec<f32>) {
        block.clear();
        for token in tokens {
            block.extend(&all[self.group_range(token, head)]);
        }
    }

    /// Scatters the tasks' stacked results into one matrix shaped like q.
    fn unstack(self, tasks: &[Task]) -> Vec<f32> {
        let width = self.heads.group() * self.heads.size;
        // For each token and key head, in the order of q, the part of a task's rows that holds its group.
        let mut groups: Vec<&[f32]> = vec![&[]; self.q.len() / width];
        for task in tasks {
            let tokens = task.blocks().flat_map(|block| block.tokens);
            for (token, group) in tokens.zip(task.rows.chunks_exact(width)) {
                groups[token * self.heads.key_value + task.head] = group;
            }
        }

        let [all] = fill_rows(groups.len(), [width], |index, [group]| group.copy_from_slice(groups[index]));
        all
    }

    /// Fills `p: [queries · group, keys]` with a block's attention weights, and returns the positions of those keys.
    fn fill_probabilities(
        self,
        head: usize,
        q: &[f32],
        keys: &VisibleRows,
        positions: Range<usize>,
        p: &mut Vec<f32>,
    ) -> Range<usize> {
        let heads = self.heads;
        let seen = heads.seen(positions.clone());
        let queries = q.len() / heads.size;

        p.resize(queries * seen.len(), 0.0);
        let scores = Matmul {
            left: Left::rows(q, heads.size),
            right: Right::columns(keys.starting_at(seen.start), keys.stride),
            size: Size { m: queries, k: heads.size, n: seen.len() },
            scale: heads.scale,
        };
        scores.compute_on_this_thread(p, Store::Overwrite);

        vectorised!(for (row, scores) in p.chunks_exact_mut(seen.len()).enumerate() {
            let position = positions.start + row / heads.group();
            let query_head = head * heads.group() + row % heads.group();
            // The block has scored every key that any of its queries sees. This query keeps only those in its window.
            let window = heads.seen(position..position + 1);
            let first = window.start - seen.start;
            let end = window.end - seen.start;

            softmax_with_sink(&mut scores[first..end], self.sinks.get(query_head));
            scores[..first].fill(0.0);
            scores[end..].fill(0.0);
        });
        seen
    }
}

/// Turns the `gradient` of the probabilities `p` into that of their scores. Both have rows of `width` values.
fn softmax_backward(p: &[f32], width: usize, gradient: &mut [f32]) {
    vectorised!(for (gradient, p) in gradient.chunks_exact_mut(width).zip(p.chunks_exact(width)) {
        let mean = dot(gradient, p);
        for (gradient, p) in gradient.iter_mut().zip(p) {
            *gradient = p * (*gradient - mean);
        }
    });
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
fn append_zeros(values: &mut Vec<f32>, more: usize) -> &mut [f32] {
    let start = values.len();
    values.resize(start + more, 0.0);
    &mut values[start..]
}
