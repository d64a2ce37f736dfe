//! Attention on the CPU for rows that have one new token, with a task for each row and key head.
//!
//! Each key and value is read once, in place, for all the query heads that share it.

use super::{
    parallel::for_each,
    simd::{dot, softmax_with_sink, vectorised},
};
use crate::{CacheSlots, Heads};

/// softmax(scale · q·Kᵀ)·V for each row of `q`. `sinks` has a score for each query head, or none at all.
pub fn attention([q, keys, values]: [&[f32]; 3], heads: Heads, sinks: &[f32], slots: &CacheSlots) -> Vec<f32> {
    let (size, group) = (heads.size, heads.group());
    let mut y = vec![0.0; q.len()];
    let tasks = y.chunks_exact_mut(group * size).zip(q.chunks_exact(group * size)).enumerate();
    // A product that is bound by memory takes several times as long as its arithmetic.
    let work = 8 * slots.ranges[..slots.decoding].iter().map(|row| row.len()).sum::<usize>() * heads.query * size;
    for_each(tasks, work, |(task, (y, q))| {
        let (row, head) = (&slots.on_host[slots.ranges[task / heads.key_value].clone()], task % heads.key_value);
        let seen = &row[heads.seen(row.len() - 1..row.len())];
        let start = |slot: u32| (slot as usize * heads.key_value + head) * size;
        let mut p = vec![0.0; group * seen.len()];
        vectorised!({
            for (index, &slot) in seen.iter().enumerate() {
                for (member, q) in q.chunks_exact(size).enumerate() {
                    p[member * seen.len() + index] = heads.scale * dot(q, &keys[start(slot)..][..size]);
                }
            }
            for (member, p) in p.chunks_exact_mut(seen.len()).enumerate() {
                softmax_with_sink(p, sinks.get(head * group + member));
            }
            for (index, &slot) in seen.iter().enumerate() {
                for (member, y) in y.chunks_exact_mut(size).enumerate() {
                    let p = p[member * seen.len() + index];
                    y.iter_mut().zip(&values[start(slot)..][..size]).for_each(|(y, value)| *y += p * value);
                }
            }
        });
    });
    y
}
