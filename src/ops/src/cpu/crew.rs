//! Threads that help with a piece of work if they get a core in time.
//!
//! A step shares out thousands of short pieces, so waiting threads spin before they sleep. Candle's pool also waits
//! for every thread to turn up for each piece, which makes a step three times as long once another program takes a
//! core. Here only the threads that have begun are waited for.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        LazyLock, Mutex, PoisonError, RwLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

const SPIN: Duration = Duration::from_micros(300);

type Work<'a> = &'a (dyn Fn() + Sync);

/// A helper holds the read lock for as long as it works.
static WORK: RwLock<Option<Work<'static>>> = RwLock::new(None);
static ROUND: AtomicUsize = AtomicUsize::new(0);
static FAILED: AtomicBool = AtomicBool::new(false);
static LEADER: Mutex<()> = Mutex::new(());
static HELPERS: LazyLock<Vec<Thread>> = LazyLock::new(|| {
    let start = |_| Some(thread::Builder::new().name("kernels".into()).spawn(help).ok()?.thread().clone());
    (1..threads()).map_while(start).collect()
});

/// The physical cores or `RAYON_NUM_THREADS`, within what a container or a scheduler allows.
pub fn threads() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        candle_core::utils::get_num_threads().min(thread::available_parallelism().map_or(1, usize::from))
    });
    *COUNT
}

/// Calls `work` here and on the helpers that are free, and returns when all those calls have.
pub fn together(work: Work) {
    let Ok(leading) = LEADER.try_lock() else { return work() };
    // SAFETY: a helper uses the reference only under the read lock, and it is taken back under the write lock before
    // this function returns, even after a panic.
    offer(Some(unsafe { std::mem::transmute::<Work, Work<'static>>(work) }));
    ROUND.fetch_add(1, Ordering::Release);
    let own = catch_unwind(AssertUnwindSafe(|| {
        HELPERS.iter().for_each(Thread::unpark);
        work();
    }));
    offer(None);
    let failed = FAILED.swap(false, Ordering::Relaxed);
    drop(leading);
    assert!(own.is_ok() && !failed, "a kernel panicked");
}

fn offer(work: Option<Work<'static>>) {
    let lock = spin(|| WORK.try_write().ok());
    *lock.unwrap_or_else(|| WORK.write().unwrap_or_else(PoisonError::into_inner)) = work;
}

fn help() {
    let mut seen = 0;
    loop {
        let Some(round) = spin(|| Some(ROUND.load(Ordering::Acquire)).filter(|&round| round != seen)) else {
            thread::park();
            continue;
        };
        seen = round;
        if let Ok(lock) = WORK.try_read()
            && let Some(work) = *lock
            && catch_unwind(AssertUnwindSafe(work)).is_err()
        {
            FAILED.store(true, Ordering::Relaxed);
        }
    }
}

fn spin<T>(poll: impl Fn() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < SPIN {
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
    fn work_is_over_when_it_returns_whoever_else_is_leading_and_after_a_panic() {
        assert!(catch_unwind(|| together(&|| panic!("on purpose"))).is_err());
        let lead = || {
            for _ in 0..200 {
                let (taken, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
                together(&|| {
                    while taken.fetch_add(1, Ordering::Relaxed) < 20 {
                        thread::yield_now();
                        done.fetch_add(1, Ordering::Relaxed);
                    }
                });
                assert_eq!(done.into_inner(), 20);
            }
        };
        thread::scope(|scope| {
            scope.spawn(lead);
            lead();
        });
    }
}
