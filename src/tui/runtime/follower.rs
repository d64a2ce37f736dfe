//! The follower thread, which polls run folders for records and metrics, and the queue.
//!
//! It reads files and needs no worker, so it works for a run on any host, and for one that ended long ago.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use crate::{
    queue::Queue,
    runs::{self, Record, metrics::Tail},
    tui::{
        curves::Curves,
        message::{RunQuery, RunUpdate},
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
    let (sender, queries) = mpsc::channel::<RunQuery>();
    std::thread::spawn(move || {
        let mut query = RunQuery::default();
        let mut tails = HashMap::<PathBuf, (Tail, Curves)>::new();
        let mut record = None;
        let mut list = None;
        let mut next_listing = Instant::now();
        let (mut queued, mut next_restart) = (Vec::new(), Instant::now());
        loop {
            match queries.recv_timeout(POLL_INTERVAL) {
                Ok(newer) => {
                    let newer = queries.try_iter().last().unwrap_or(newer);
                    list = list.filter(|_| newer.list == query.list);
                    record = record.filter(|_| newer.record == query.record);
                    query = newer;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if let Some(folder) = query.list.as_ref().filter(|_| list.is_none() || Instant::now() >= next_listing) {
                let start = Instant::now();
                let runs: Vec<_> =
                    runs::list(folder).into_iter().filter_map(|(run, record)| Some((run, record.ok()?))).collect();
                let has_running_run = runs.iter().any(|(_, record)| record.status == runs::Status::Running);
                next_listing = start
                    + start.elapsed().div_f64(if has_running_run {
                        10.0 * LISTING_TIME_SHARE
                    } else {
                        LISTING_TIME_SHARE
                    });
                if list.as_ref() != Some(&runs) {
                    on_event(RunUpdate::List(list.insert(runs).clone()));
                }
            }
            if let Some((run, now)) = query
                .record
                .as_ref()
                .and_then(|run| Some((run, Record::read(run).ok()?)))
                .filter(|(_, now)| Some(now) != record.as_ref())
            {
                on_event(RunUpdate::Record(
                    run.clone(),
                    record.insert(now).clone().into(),
                    crate::engine::protocol::checkpoint_steps(run),
                ));
            }
            if let Some(queue) = query.queue.as_deref().map(Queue::of) {
                let entries = queue.entries().unwrap_or_default();
                // The scheduler may have been killed, or the machine restarted.
                if !entries.is_empty()
                    && Instant::now() >= next_restart
                    && queue.other_host().is_none()
                    && !queue.has_scheduler()
                {
                    next_restart = Instant::now() + RESTART_INTERVAL;
                    let _ = queue.start();
                }
                if entries != queued {
                    queued = entries;
                    on_event(RunUpdate::Queue(queued.clone(), queue.other_host()));
                }
            }
            tails.retain(|run, _| query.curves.contains(run));
            for run in &query.curves {
                let (tail, curves) =
                    tails.entry(run.clone()).or_insert_with(|| (Tail::new(run.join(runs::METRICS)), Curves::default()));
                let mut changed = tail.rewound();
                if changed {
                    *curves = Curves::default();
                }
                tail.read(|row| {
                    changed = true;
                    curves.push(row);
                });
                changed.then(|| on_event(RunUpdate::Curves(run.clone(), curves.clone().into())));
            }
        }
    });
    sender
}
