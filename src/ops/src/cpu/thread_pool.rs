//! A thread pool that runs one closure on every worker that gets a core in time.
//!
//! A training step broadcasts thousands of short jobs, so idle workers spin before they sleep. Candle's pool waits for
//! every thread to arrive for each job, which makes a step three times as long once another program takes a core. This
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
type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// The job being broadcast. A worker holds the read lock for as long as it runs the job.
static JOB: RwLock<Option<Job<'static>>> = RwLock::new(None);
/// Counts broadcasts, so that a worker notices a new one.
static GENERATION: AtomicUsize = AtomicUsize::new(0);
static WORKER_PANICKED: AtomicBool = AtomicBool::new(false);
/// Held by the one thread that is broadcasting.
static BROADCAST_LOCK: Mutex<()> = Mutex::new(());
static WORKERS: LazyLock<Vec<Thread>> = LazyLock::new(|| {
    let start = |index| {
        Some(thread::Builder::new().name("kernels".into()).spawn(move || worker_loop(index)).ok()?.thread().clone())
    };
    (1..threads()).map_while(start).collect()
});

/// The number of threads to compute on: the physical cores or `RAYON_NUM_THREADS`, within what a container or a
/// scheduler allows.
pub fn threads() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        candle_core::utils::get_num_threads().min(thread::available_parallelism().map_or(1, usize::from))
    });
    *COUNT
}

/// Calls `work` on this thread and on every free worker, and returns when all those calls have returned. If another
/// thread is broadcasting, `work` runs on this thread alone.
pub fn broadcast(work: Job) {
    let Ok(broadcasting) = BROADCAST_LOCK.try_lock() else { return work(0) };
    // SAFETY: a worker uses the reference only under the read lock, and it is taken back under the write lock before
    // this function returns, even after a panic.
    set_job(Some(unsafe { std::mem::transmute::<Job, Job<'static>>(work) }));
    GENERATION.fetch_add(1, Ordering::Release);
    let own_result = catch_unwind(AssertUnwindSafe(|| {
        WORKERS.iter().for_each(Thread::unpark);
        work(0);
    }));
    set_job(None);
    let failed = WORKER_PANICKED.swap(false, Ordering::Relaxed);
    drop(broadcasting);
    // A caller that catches the panic reports its message, so that is passed on.
    own_result.unwrap_or_else(|panic| resume_unwind(panic));
    assert!(!failed, "a kernel panicked on another thread");
}

/// Publishes or withdraws the job, after waiting for any worker that is still running the previous one.
fn set_job(work: Option<Job<'static>>) {
    let lock = spin(|| JOB.try_write().ok());
    *lock.unwrap_or_else(|| JOB.write().unwrap_or_else(PoisonError::into_inner)) = work;
}

fn worker_loop(index: usize) {
    let mut seen = 0;
    loop {
        let Some(generation) =
            spin(|| Some(GENERATION.load(Ordering::Acquire)).filter(|&generation| generation != seen))
        else {
            thread::park();
            continue;
        };
        seen = generation;
        if let Ok(lock) = JOB.try_read()
            && let Some(work) = *lock
            && catch_unwind(AssertUnwindSafe(|| work(index))).is_err()
        {
            WORKER_PANICKED.store(true, Ordering::Relaxed);
        }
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

    #[test]
    fn broadcast_finishes_its_work_despite_other_callers_and_an_earlier_panic() {
        let panic = catch_unwind(|| broadcast(&|_| panic!("on purpose"))).unwrap_err();
        assert_eq!(panic.downcast_ref::<&str>(), Some(&"on purpose"));
        let broadcast_repeatedly = || {
            for _ in 0..200 {
                let (taken, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
                broadcast(&|_| {
                    while taken.fetch_add(1, Ordering::Relaxed) < 20 {
                        thread::yield_now();
                        done.fetch_add(1, Ordering::Relaxed);
                    }
                });
                assert_eq!(done.into_inner(), 20);
            }
        };
        thread::scope(|scope| {
            scope.spawn(broadcast_repeatedly);
            broadcast_repeatedly();
        });
    }
}
