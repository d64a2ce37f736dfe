//! Parallel loops on top of the thread pool.
//!
//! Tasks write disjoint results, each summed in a fixed order, so no number depends on which thread ran what.

use std::{
    collections::VecDeque,
    mem::MaybeUninit,
    ops::Range,
    sync::{Mutex, PoisonError},
};

use super::thread_pool;

/// Multiply-adds, or the like, below which waking other threads costs more than it saves.
const MIN_PARALLEL_WORK: usize = 1 << 15;
/// How many values one task of an element-wise kernel writes.
const VALUES_PER_TASK: usize = 1 << 13;

/// The tasks that one thread is still to run. It has cache lines of its own, so that threads do not contend for them.
#[repr(align(128))]
struct Share<T>(Mutex<VecDeque<T>>);

impl<T> Share<T> {
    fn take_first(&self) -> Option<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).pop_front()
    }

    fn take_last(&self) -> Option<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).pop_back()
    }
}

/// Runs every task. `work` estimates their total multiply-adds, and a small total stays on this thread.
///
/// Each thread begins with its own part of the list, and then takes from the ends of the others' parts. So successive
/// kernels give a thread the same rows, which are still in its cache. That matters most where cores share no cache, as on
/// two of an EPYC's chiplets.
pub fn for_each<T: Send>(tasks: impl Iterator<Item = T>, work: usize, run: impl Fn(T) + Sync) {
    let threads = thread_pool::threads();
    if work < MIN_PARALLEL_WORK || threads == 1 {
        for task in tasks {
            run(task);
        }
        return;
    }

    let shares = share_out(tasks.collect(), threads);
    thread_pool::broadcast(&|thread| {
        while let Some(task) = shares[thread].take_first() {
            run(task);
        }
        for other in thread + 1..thread + threads {
            while let Some(task) = shares[other % threads].take_last() {
                run(task);
            }
        }
    });
}

/// Cuts the tasks into one run for each thread. The runs are of nearly equal length, with the longer ones first.
fn share_out<T>(tasks: Vec<T>, threads: usize) -> Vec<Share<T>> {
    let mut tasks = tasks.into_iter();
    let mut shares = Vec::with_capacity(threads);
    for threads_left in (1..=threads).rev() {
        let count = tasks.len().div_ceil(threads_left);
        let share = tasks.by_ref().take(count).collect();
        shares.push(Share(Mutex::new(share)));
    }
    shares
}

/// Some rows of `N` matrices, which one task is to write.
struct UnwrittenRows<'a, const N: usize> {
    rows: Range<usize>,
    parts: [&'a mut [MaybeUninit<f32>]; N],
}

/// Builds `N` matrices `[rows, widths[i]]` in parallel. `fill(row, outputs)` writes that row of each of them.
pub fn fill_rows<const N: usize>(
    rows: usize,
    widths: [usize; N],
    fill: impl Fn(usize, [&mut [f32]; N]) + Sync,
) -> [Vec<f32>; N] {
    let mut results = widths.map(|width| Vec::with_capacity(rows * width));
    let total_width: usize = widths.iter().sum();
    let rows_per_task = (VALUES_PER_TASK / total_width.max(1)).max(1);

    // Each task splits its rows off the front of every result's unwritten memory.
    let mut rest = results.each_mut().map(Vec::spare_capacity_mut);
    let tasks = (0..rows).step_by(rows_per_task).map(move |start| {
        let rows = start..rows.min(start + rows_per_task);
        let parts = std::array::from_fn(|i| split_off_front(&mut rest[i], rows.len() * widths[i]));
        UnwrittenRows::<N> { rows, parts }
    });
    for_each(tasks, rows * total_width, |task| {
        // Zeroing here, just before use, is nearly free: the lines are wanted in the cache anyway.
        let mut parts = task.parts.map(zeroed);
        for row in task.rows {
            let outputs = std::array::from_fn(|i| split_off_front(&mut parts[i], widths[i]));
            fill(row, outputs);
        }
    });

    for (result, width) in results.iter_mut().zip(widths) {
        // SAFETY: the tasks cover `rows * width` values of the capacity, and each task zeroed its own.
        unsafe { result.set_len(rows * width) };
    }
    results
}

/// Splits the first `count` elements off `rest` and returns them.
fn split_off_front<'a, T>(rest: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    let (head, tail) = std::mem::take(rest).split_at_mut(count);
    *rest = tail;
    head
}

fn zeroed(values: &mut [MaybeUninit<f32>]) -> &mut [f32] {
    values.fill(MaybeUninit::new(0.0));
    // SAFETY: every value has just been written.
    unsafe { values.assume_init_mut() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        for count in [0, 1, 2, 3, 7, 64, 1001] {
            let mut runs = vec![0; count];
            for_each(runs.iter_mut(), usize::MAX, |times| *times += 1);
            assert_eq!(runs, vec![1; count]);
        }
    }
}
