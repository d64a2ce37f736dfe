//! The follower thread, which polls run folders for records and metrics, and the queue.
//!
//! It reads files and needs no worker, so it works for a run on any host, and for one that ended long ago.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use crate::{
    engine::protocol::checkpoint_steps,
    queue::{Entry, Queue},
    runs::{self, ListedRun, Record, Status, metrics::Tail},
    tui::{
        curves::Curves,
        message::{RunQuery, RunUpdate},
        state::RunFiles,
    },
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The largest share of time to spend on listing runs, so a long list is read less often. It is ten times as much while
/// a run in the list is running.
const LISTING_TIME_SHARE: f64 = 0.004;

/// The shortest time between two attempts to start a queue's scheduler.
const RESTART_INTERVAL: Duration = Duration::from_secs(10);

/// Starts the thread. It reads what the newest query asks for, calls `on_event` with whatever has changed, and ends
/// when the returned sender is dropped.
pub fn spawn(on_event: impl Fn(RunUpdate) + Send + 'static) -> Sender<RunQuery> {
    let (sender, queries) = mpsc::channel();
    std::thread::spawn(move || Follower::new(Box::new(on_event)).run(&queries));
    sender
}

/// What the thread is asked for, and what it has reported so far.
struct Follower {
    on_event: Box<dyn Fn(RunUpdate)>,
    query: RunQuery,
    reported_runs: Option<Vec<ListedRun>>,
    reported_record: Option<Record>,
    reported_queue: Vec<Entry>,
    /// The reader of each run's metrics, by run folder.
    readers: HashMap<PathBuf, CurveReader>,
    next_listing: Instant,
    next_restart: Instant,
}

impl Follower {
    fn new(on_event: Box<dyn Fn(RunUpdate)>) -> Self {
        Self {
            on_event,
            query: RunQuery::default(),
            reported_runs: None,
            reported_record: None,
            reported_queue: Vec::new(),
            readers: HashMap::new(),
            next_listing: Instant::now(),
            next_restart: Instant::now(),
        }
    }

    fn run(mut self, queries: &Receiver<RunQuery>) {
        loop {
            match queries.recv_timeout(POLL_INTERVAL) {
                Ok(query) => {
                    let newest = queries.try_iter().last().unwrap_or(query);
                    self.take_query(newest);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }

            self.poll_list();
            self.poll_record();
            self.poll_queue();
            self.poll_curves();
        }
    }

    /// Switches to a new query. What was reported for another folder is forgotten, so that the new one is reported.
    fn take_query(&mut self, query: RunQuery) {
        if query.list != self.query.list {
            self.reported_runs = None;
        }
        if query.record != self.query.record {
            self.reported_record = None;
        }
        self.query = query;
    }

    fn poll_list(&mut self) {
        let Some(folder) = &self.query.list else { return };
        let start = Instant::now();
        let is_due = self.reported_runs.is_none() || start >= self.next_listing;
        if !is_due {
            return;
        }

        let runs = runs::readable_runs(folder);
        let has_running_run = runs.iter().any(|run| run.record.status == Status::Running);
        let time_share = if has_running_run { 10.0 * LISTING_TIME_SHARE } else { LISTING_TIME_SHARE };
        // The next listing waits until this one has been only `time_share` of the time since it began.
        self.next_listing = start + start.elapsed().div_f64(time_share);

        if self.reported_runs.as_ref() != Some(&runs) {
            self.reported_runs = Some(runs.clone());
            (self.on_event)(RunUpdate::List(runs));
        }
    }

    fn poll_record(&mut self) {
        let Some(run) = &self.query.record else { return };
        let Ok(record) = Record::read(run) else { return };
        if self.reported_record.as_ref() == Some(&record) {
            return;
        }

        self.reported_record = Some(record.clone());
        let files = RunFiles { record, checkpoint_steps: checkpoint_steps(run) };
        (self.on_event)(RunUpdate::Files(run.clone(), Box::new(files)));
    }

    fn poll_queue(&mut self) {
        let Some(folder) = &self.query.queue else { return };
        let queue = Queue::of(folder);
        let entries = queue.entries().unwrap_or_default();
        if !entries.is_empty() {
            self.restart_scheduler_if_gone(&queue);
        }

        if entries != self.reported_queue {
            self.reported_queue = entries.clone();
            (self.on_event)(RunUpdate::Queue { entries, host: queue.other_host() });
        }
    }

    /// Starts this host's scheduler if none is running, as after it was killed or the machine restarted.
    fn restart_scheduler_if_gone(&mut self, queue: &Queue) {
        if Instant::now() < self.next_restart || queue.other_host().is_some() || queue.has_scheduler() {
            return;
        }
        self.next_restart = Instant::now() + RESTART_INTERVAL;
        let _ = queue.start();
    }

    fn poll_curves(&mut self) {
        self.readers.retain(|run, _| self.query.curves.contains(run));
        for run in &self.query.curves {
            let reader = self.readers.entry(run.clone()).or_insert_with(|| CurveReader::new(run));
            if let Some(curves) = reader.read_new_rows() {
                (self.on_event)(RunUpdate::Curves(run.clone(), Box::new(curves.clone())));
            }
        }
    }
}

/// A run's metrics file, and the curves of as much as has been read of it.
struct CurveReader {
    tail: Tail,
    curves: Curves,
}

impl CurveReader {
    fn new(run: &Path) -> Self {
        Self { tail: Tail::new(run.join(runs::METRICS)), curves: Curves::default() }
    }

    /// Reads the rows that have been written since the last call, and returns the curves if they have changed.
    fn read_new_rows(&mut self) -> Option<&Curves> {
        let mut has_changed = false;
        // The file no longer has what was read from it, so it is read again from its start.
        if !self.tail.is_intact() {
            self.tail.rewind();
            self.curves = Curves::default();
            has_changed = true;
        }
        self.tail.read(|row| {
            self.curves.push(row);
            has_changed = true;
        });

        if has_changed { Some(&self.curves) } else { None }
    }
}
