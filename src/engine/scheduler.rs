//! Runs jobs a step at a time, by priority, and shares the device between them and training.
//!
//! Each job has a *slot*, which holds one job at a time. The caller says what it wants in each slot, and then calls
//! [`Scheduler::step`] until that finds nothing to do. The scheduler knows nothing of what the jobs compute.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{
    error::{Error, ErrorKind, Result, without_panic},
    graph::Pause,
    random::Key,
};

/// The longest that urgent jobs keep the shared ones waiting, so that replies go on while a slider is held down.
const MAX_SHARED_WAIT: Duration = Duration::from_millis(200);
/// The most seconds that training can owe the shared jobs.
const MAX_CREDIT: f64 = 1.0;

/// How a job competes for the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Priority {
    /// The user is waiting for it. It runs to its end before training goes on, after those in earlier slots.
    Urgent,
    /// It gets as much time as each of the other shared jobs. Together they get as much as training.
    Shared,
    /// It began as urgent, and takes too long to stay so. It is shared, except that the idle jobs get as much time as it.
    Lengthy,
    /// It runs only when nothing else wants the device, after those in earlier slots.
    Idle,
}

/// Whether a job needs another step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobStatus {
    Unfinished,
    Finished,
}

/// Whether a run is waiting for the device.
#[derive(Clone, Copy, PartialEq)]
pub enum Training {
    Waiting,
    /// There is none, or it is paused.
    Absent,
}

/// A piece of work that is done in short steps. `W` is what all the jobs work with.
pub trait Job<W> {
    /// It may change from one step to the next.
    fn priority(&self) -> Priority;

    /// Does a little of the work, such as one forward pass. If `pause` cancels the step, it is taken again later.
    fn step(&mut self, workspace: &mut W, pause: Pause) -> Result<JobStatus>;

    /// Tells the user of the error that has ended the job. It ends nothing else.
    fn fail(&mut self, workspace: &mut W, error: Error);
}

struct Entry<W> {
    job: Box<dyn Job<W>>,
    /// How long its steps as a shared job have taken.
    time_used: Duration,
}

/// The jobs in slots of type `S`, whose order is that in which jobs of one priority run.
pub struct Scheduler<S, W> {
    running: BTreeMap<S, Entry<W>>,
    /// What each slot's job computes, or has computed.
    keys: BTreeMap<S, Key>,
    /// The seconds that training owes the shared jobs. It is negative if they have had more than their share.
    credit: f64,
    /// When [`Self::step`] last returned. The time since then was training's.
    returned_at: Instant,
    /// Since when the shared jobs have been waiting.
    shared_waiting_since: Instant,
    /// The seconds that the lengthy jobs owe the idle ones.
    idle_credit: f64,
    /// How long urgent and lengthy steps have kept training waiting so far.
    pub urgent_time: Duration,
    clock: fn() -> Instant,
}

impl<S: Copy + Ord, W> Scheduler<S, W> {
    pub fn new(clock: fn() -> Instant) -> Self {
        Self {
            running: BTreeMap::new(),
            keys: BTreeMap::new(),
            credit: 0.0,
            returned_at: clock(),
            shared_waiting_since: clock(),
            idle_credit: 0.0,
            urgent_time: Duration::ZERO,
            clock,
        }
    }

    /// Puts a job in a slot, in place of any that is there.
    pub fn start(&mut self, slot: S, job: impl Job<W> + 'static) {
        self.cancel(slot);

        // A new job is neither ahead of the others nor behind them.
        let least_used = self.shared_jobs().map(|(_, entry)| entry.time_used).min();
        let has_shared_jobs = least_used.is_some();
        if !has_shared_jobs {
            self.shared_waiting_since = (self.clock)();
        }
        self.running.insert(slot, Entry { job: Box::new(job), time_used: least_used.unwrap_or_default() });
    }

    /// Starts a job whose result is described by `key`, for [`Self::has`] to recognise.
    pub fn start_keyed(&mut self, slot: S, key: Key, job: impl Job<W> + 'static) {
        self.start(slot, job);
        self.keys.insert(slot, key);
    }

    /// Whether the slot's job has this key, and is running or has finished. One that has failed is forgotten.
    pub fn has(&self, slot: S, key: Key) -> bool {
        self.keys.get(&slot) == Some(&key)
    }

    pub fn is_running(&self, slot: S) -> bool {
        self.running.contains_key(&slot)
    }

    pub fn has_lengthy_job(&self) -> bool {
        self.with_priority(Priority::Lengthy).next().is_some()
    }

    /// Drops the slot's job, and forgets its key.
    pub fn cancel(&mut self, slot: S) {
        self.running.remove(&slot);
        self.keys.remove(&slot);
    }

    /// Takes one step of the job that is due. Returns false if none is, so that training may go on.
    pub fn step(&mut self, workspace: &mut W, training: Training, pause: Pause) -> bool {
        let start = (self.clock)();
        let has_shared_jobs = self.shared_jobs().next().is_some();
        if training == Training::Waiting && has_shared_jobs {
            let seconds_of_training = (start - self.returned_at).as_secs_f64();
            self.credit = MAX_CREDIT.min(self.credit + seconds_of_training);
        } else {
            self.credit = 0.0;
        }
        // Lengthy jobs owe time to idle ones only while there are jobs of both kinds.
        if !self.has_lengthy_job() || self.with_priority(Priority::Idle).next().is_none() {
            self.idle_credit = 0.0;
        }

        let due = self.due_slot(training, start);
        if let Some(slot) = due {
            self.step_job(slot, workspace, training, pause);
        }
        self.returned_at = (self.clock)();
        due.is_some()
    }

    fn with_priority(&self, priority: Priority) -> impl Iterator<Item = (&S, &Entry<W>)> {
        self.running.iter().filter(move |(_, entry)| entry.job.priority() == priority)
    }

    fn shared_jobs(&self) -> impl Iterator<Item = (&S, &Entry<W>)> {
        self.with_priority(Priority::Shared).chain(self.with_priority(Priority::Lengthy))
    }

    /// The slot whose job takes the next step, by the rules of [`Priority`]. `None` leaves the device to training.
    fn due_slot(&self, training: Training, now: Instant) -> Option<S> {
        let first_with = |priority| self.with_priority(priority).next().map(|(slot, _)| *slot);
        let least_served = self.shared_jobs().min_by_key(|(_, entry)| entry.time_used);
        let shared = least_served.map(|(slot, _)| *slot);

        if let Some(urgent) = first_with(Priority::Urgent) {
            let shared_is_overdue = shared.is_some() && now - self.shared_waiting_since > MAX_SHARED_WAIT;
            return if shared_is_overdue { shared } else { Some(urgent) };
        }
        match training {
            Training::Waiting if self.credit > 0.0 => shared,
            Training::Waiting => None,
            Training::Absent if self.idle_credit > 0.0 => first_with(Priority::Idle),
            Training::Absent => shared.or(first_with(Priority::Idle)),
        }
    }

    /// Takes one step of a slot's job, accounts for its time, and frees the slot if the job has ended.
    fn step_job(&mut self, slot: S, workspace: &mut W, training: Training, pause: Pause) {
        let Some(entry) = self.running.get_mut(&slot) else {
            return;
        };
        let priority = entry.job.priority();
        let start = (self.clock)();
        let result = without_panic(|| entry.job.step(workspace, pause));
        let end = (self.clock)();

        let time = end - start;
        if training == Training::Waiting && matches!(priority, Priority::Urgent | Priority::Lengthy) {
            self.urgent_time += time;
        }
        if matches!(priority, Priority::Shared | Priority::Lengthy) {
            entry.time_used += time;
            self.credit -= time.as_secs_f64();
            self.shared_waiting_since = end;
        }
        match priority {
            Priority::Lengthy if training == Training::Absent => self.idle_credit += time.as_secs_f64(),
            Priority::Idle => self.idle_credit -= time.as_secs_f64(),
            _ => {}
        }

        match result {
            Ok(JobStatus::Unfinished) => {}
            Ok(JobStatus::Finished) => {
                self.running.remove(&slot);
            }
            // The job stays, and takes this step again.
            Err(error) if error.kind() == ErrorKind::Cancelled => {}
            Err(error) => {
                entry.job.fail(workspace, error);
                self.cancel(slot);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local!(static NOW: Cell<Instant> = Cell::new(Instant::now()));

    fn pass(milliseconds: u64) {
        NOW.set(NOW.get() + Duration::from_millis(milliseconds));
    }

    /// A job that writes its name at each step, and `!` when it fails.
    struct Writer {
        name: char,
        priority: Priority,
        steps_left: usize,
        milliseconds: u64,
    }

    impl Job<String> for Writer {
        fn priority(&self) -> Priority {
            self.priority
        }

        fn step(&mut self, written: &mut String, pause: Pause) -> Result<JobStatus> {
            pause()?;
            assert!(self.steps_left > 0, "there is no step to take");
            pass(self.milliseconds);
            written.push(self.name);
            self.steps_left -= 1;
            Ok(if self.steps_left == 0 { JobStatus::Finished } else { JobStatus::Unfinished })
        }

        fn fail(&mut self, written: &mut String, _: Error) {
            written.push('!');
        }
    }

    fn writer(name: char, priority: Priority, steps_left: usize, milliseconds: u64) -> Writer {
        Writer { name, priority, steps_left, milliseconds }
    }

    /// A scheduler with each job in the slot of its name.
    fn scheduler(jobs: impl IntoIterator<Item = Writer>) -> Scheduler<char, String> {
        let mut scheduler = Scheduler::new(|| NOW.get());
        for job in jobs {
            scheduler.start(job.name, job);
        }
        scheduler
    }

    fn run(scheduler: &mut Scheduler<char, String>, training: Training) -> String {
        let mut written = String::new();
        while scheduler.step(&mut written, training, &mut || Ok(())) {}
        written
    }

    /// Trains layers of 10 ms, each written as a dot, with the jobs between them.
    fn train(scheduler: &mut Scheduler<char, String>, layers: usize) -> String {
        let mut written = String::new();
        for _ in 0..layers {
            written += &run(scheduler, Training::Waiting);
            pass(10);
            written.push('.');
        }
        written
    }

    #[test]
    fn jobs_run_by_priority_and_then_by_slot() {
        let mut scheduler = scheduler([
            writer('b', Priority::Idle, 2, 1),
            writer('a', Priority::Idle, 2, 1),
            writer('s', Priority::Shared, 2, 1),
            writer('v', Priority::Urgent, 2, 1),
            writer('u', Priority::Urgent, 2, 1),
        ]);
        assert_eq!(run(&mut scheduler, Training::Absent), "uuvvssaabb");
        assert_eq!(scheduler.urgent_time, Duration::ZERO);
    }

    #[test]
    fn training_waits_for_urgent_jobs_and_never_for_idle_ones() {
        let mut scheduler = scheduler([writer('i', Priority::Idle, 1, 1), writer('u', Priority::Urgent, 3, 50)]);
        assert_eq!(train(&mut scheduler, 3), "uuu...");
        assert_eq!(scheduler.urgent_time, Duration::from_millis(150));
        assert_eq!(run(&mut scheduler, Training::Absent), "i");
    }

    #[test]
    fn shared_jobs_get_equal_time_and_together_as_much_as_training() {
        let mut scheduler = scheduler([writer('a', Priority::Shared, 999, 5), writer('b', Priority::Shared, 999, 50)]);
        let written = train(&mut scheduler, 200);

        let milliseconds = |name: char, each: usize| written.matches(name).count() * each;
        assert!(milliseconds('a', 5).abs_diff(1000) <= 50, "{written}");
        assert!(milliseconds('b', 50).abs_diff(1000) <= 50, "{written}");
    }

    #[test]
    fn training_gets_its_half_however_long_a_shared_step_takes() {
        let mut scheduler = scheduler([writer('a', Priority::Shared, 999, 10_000)]);
        assert_eq!(train(&mut scheduler, 2500).matches('a').count(), 3);
    }

    #[test]
    fn a_shared_job_is_owed_nothing_for_the_time_before_it_began() {
        let mut scheduler = scheduler([writer('a', Priority::Shared, 999, 10)]);
        train(&mut scheduler, 50);
        scheduler.start('b', writer('b', Priority::Shared, 999, 10));
        assert!(!train(&mut scheduler, 10).replace('.', "").contains("bbb"));

        let mut alone = self::scheduler([]);
        train(&mut alone, 50);
        alone.start('a', writer('a', Priority::Shared, 999, 10));
        assert!(!train(&mut alone, 10).contains("aaa"));
    }

    #[test]
    fn a_lengthy_job_keeps_neither_training_nor_the_idle_jobs_waiting() {
        let jobs = || [writer('l', Priority::Lengthy, 6, 10), writer('i', Priority::Idle, 2, 24)];
        assert_eq!(run(&mut scheduler(jobs()), Training::Absent), "lillilll");

        let mut beside_run = scheduler(jobs());
        assert_eq!(train(&mut beside_run, 4), ".l.l.l.");
        assert_eq!(beside_run.urgent_time, Duration::from_millis(30));
    }

    #[test]
    fn urgent_jobs_do_not_starve_a_shared_one() {
        let mut scheduler = scheduler([writer('s', Priority::Shared, 2, 1), writer('u', Priority::Urgent, 7, 90)]);
        assert_eq!(run(&mut scheduler, Training::Absent), "uuusuuusu");
    }

    #[test]
    fn a_cancelled_step_is_taken_again_and_a_failure_ends_only_its_job() {
        let mut scheduler = scheduler([writer('b', Priority::Urgent, 2, 1)]);
        let mut written = String::new();
        assert!(scheduler.step(&mut written, Training::Absent, &mut || Err(Error::cancelled())));
        assert_eq!(written, "");

        // This one panics.
        scheduler.start_keyed('a', Key(1), writer('a', Priority::Urgent, 0, 1));
        assert_eq!(run(&mut scheduler, Training::Absent), "!bb");
        assert!(!scheduler.has('a', Key(1)));
    }

    #[test]
    fn a_slot_remembers_the_key_of_its_job_until_another_takes_its_place() {
        let mut scheduler = scheduler([]);
        scheduler.start_keyed('a', Key(1), writer('x', Priority::Idle, 1, 1));
        scheduler.start_keyed('a', Key(2), writer('y', Priority::Idle, 1, 1));
        assert_eq!(run(&mut scheduler, Training::Absent), "y");
        assert!(scheduler.has('a', Key(2)) && !scheduler.has('a', Key(1)) && !scheduler.is_running('a'));

        scheduler.cancel('a');
        assert!(!scheduler.has('a', Key(2)));
    }
}
