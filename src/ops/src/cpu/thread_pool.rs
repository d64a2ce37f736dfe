//! A thread pool that runs one closure on every worker that gets a core in time.
//!
//! A training step broadcasts thousands of short kernels, so idle workers spin before they sleep. Candle's pool waits for
//! every thread to arrive for each one, which makes a step three times as long once another program takes a core. This
//! pool waits only for the workers that have begun.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        LazyLock, Mutex, PoisonError, RwLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// How long a thread polls before it sleeps.
const SPIN_TIME: Duration = Duration::from_micros(300);

/// Work that is given the index of its thread. The thread that broadcasts has 0.
type ParallelWork<'a> = &'a (dyn Fn(usize) + Sync);

/// The work being broadcast. A worker holds the read lock for as long as it runs it.
static CURRENT_WORK: RwLock<Option<ParallelWork<'static>>> = RwLock::new(None);
/// Counts broadcasts, so that a worker notices a new one.
static GENERATION: AtomicUsize = AtomicUsize::new(0);
static WORKER_PANICKED: AtomicBool = AtomicBool::new(false);
/// Held by the one thread that is broadcasting.
static BROADCAST_LOCK: Mutex<()> = Mutex::new(());
static WORKERS: LazyLock<Vec<Thread>> = LazyLock::new(start_workers);

/// The number of threads to compute on: the physical cores or `RAYON_NUM_THREADS`, within what a container or a
/// scheduler allows.
pub fn threads() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let allowed = thread::available_parallelism().map_or(1, usize::from);
        candle_core::utils::get_num_threads().min(allowed)
    });
    *COUNT
}

/// Calls `work` on this thread and on every free worker, and returns when all those calls have returned. If another
/// thread is broadcasting, `work` runs on this thread alone.
pub fn broadcast(work: ParallelWork) {
    let Ok(broadcasting) = BROADCAST_LOCK.try_lock() else {
        work(0);
        return;
    };

    // SAFETY: a worker uses the reference only under the read lock, and it is taken back under the write lock before
    // this function returns, even after a panic.
    let published = unsafe { std::mem::transmute::<ParallelWork, ParallelWork<'static>>(work) };
    set_current_work(Some(published));
    GENERATION.fetch_add(1, Ordering::Release);
    let result_here = catch_unwind(AssertUnwindSafe(|| {
        for worker in WORKERS.iter() {
            worker.unpark();
        }
        work(0);
    }));

    // This waits for the workers that have begun, and keeps any others from beginning.
    set_current_work(None);
    let worker_panicked = WORKER_PANICKED.swap(false, Ordering::Relaxed);
    drop(broadcasting);

    // A caller that catches the panic reports its message, so that is passed on.
    if let Err(panic) = result_here {
        resume_unwind(panic);
    }
    assert!(!worker_panicked, "a kernel panicked on another thread");
}

/// Publishes or withdraws the work, after waiting for any worker that is still running the previous one.
fn set_current_work(work: Option<ParallelWork<'static>>) {
    let mut current = match spin(|| CURRENT_WORK.try_write().ok()) {
        Some(current) => current,
        None => CURRENT_WORK.write().unwrap_or_else(PoisonError::into_inner),
    };
    *current = work;
}

/// Starts a worker for each thread but the one that broadcasts, or as many as the system allows.
fn start_workers() -> Vec<Thread> {
    let mut workers = Vec::new();
    for index in 1..threads() {
        let builder = thread::Builder::new().name("kernels".into());
        let Ok(worker) = builder.spawn(move || worker_loop(index)) else { break };
        workers.push(worker.thread().clone());
    }
    workers
}

fn worker_loop(index: usize) {
    let mut seen = 0;
    loop {
        let Some(generation) = spin(|| generation_after(seen)) else {
            thread::park();
            continue;
        };
        seen = generation;
        run_current_work(index);
    }
}

/// The latest broadcast's number, if there has been one since `seen`.
fn generation_after(seen: usize) -> Option<usize> {
    let generation = GENERATION.load(Ordering::Acquire);
    if generation == seen { None } else { Some(generation) }
}

/// Does a worker's part of the broadcast, unless it has come too late for that.
fn run_current_work(index: usize) {
    let Ok(current) = CURRENT_WORK.try_read() else { return };
    let Some(work) = *current else { return };
    // The lock is still held when the panic is noted, so the thread that broadcasts is sure to see it.
    if catch_unwind(AssertUnwindSafe(|| work(index))).is_err() {
        WORKER_PANICKED.store(true, Ordering::Relaxed);
    }
}

/// Polls until there is a value, or returns `None` after [`SPIN_TIME`].
fn spin<T>(poll: impl Fn() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < SPIN_TIME {
        if let Some(found) = poll() {
            return Some(found);
        }
        std::hint::spin_loop();
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn broadcast_repeatedly() {
        for _ in 0..200 {
            let taken = AtomicUsize::new(0);
            let done = AtomicUsize::new(0);
            broadcast(&|_| {
                while taken.fetch_add(1, Ordering::Relaxed) < 20 {
                    thread::yield_now();
                    done.fetch_add(1, Ordering::Relaxed);
                }
            });
            assert_eq!(done.into_inner(), 20);
        }
    }

    #[test]
    fn broadcast_finishes_its_work_despite_other_callers_and_an_earlier_panic() {
        let panic = catch_unwind(|| broadcast(&|_| panic!("on purpose"))).unwrap_err();
        assert_eq!(panic.downcast_ref::<&str>(), Some(&"on purpose"));

        thread::scope(|scope| {
            scope.spawn(broadcast_repeatedly);
            broadcast_repeatedly();
        });
    }
}
