//! Reads runs from their files, on a thread of its own. That works for a run on any host, and for one long ended.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use super::curves::Curves;
use crate::train::{
    folder::{self, Record},
    metrics::Tail,
};

const POLL: Duration = Duration::from_secs(1);
/// A long list is read again only so often that it takes this share of the time.
const LISTING_SHARE: f64 = 0.004;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interest {
    /// The runs whose curves are wanted.
    pub curves: Vec<PathBuf>,
    /// A run that no worker tells of.
    pub record: Option<PathBuf>,
    /// A folder of runs.
    pub list: Option<PathBuf>,
    /// Changes when there is likely to be something new.
    pub step: usize,
}

pub enum Found {
    Curves(PathBuf, Box<Curves>),
    /// With the steps of its checkpoints.
    Record(PathBuf, Box<Record>, Vec<usize>),
    List(Vec<(PathBuf, Record)>),
}

/// Tells `hear` of each change in what it has last been sent.
pub fn follow(hear: impl Fn(Found) + Send + 'static) -> Sender<Interest> {
    let (sender, interests) = mpsc::channel::<Interest>();
    std::thread::spawn(move || {
        let mut interest = Interest::default();
        let mut tails = HashMap::<PathBuf, (Tail, Curves)>::new();
        let mut record = None;
        let mut list = None;
        let mut next_listing = Instant::now();
        loop {
            match interests.recv_timeout(POLL) {
                Ok(newer) => {
                    let newer = interests.try_iter().last().unwrap_or(newer);
                    list = list.filter(|_| newer.list == interest.list);
                    record = record.filter(|_| newer.record == interest.record);
                    interest = newer;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if let Some(folder) = interest.list.as_ref().filter(|_| list.is_none() || Instant::now() >= next_listing) {
                let start = Instant::now();
                let runs: Vec<_> =
                    folder::list(folder).into_iter().filter_map(|(run, record)| Some((run, record.ok()?))).collect();
                let is_lively = runs.iter().any(|(_, record)| record.status == folder::Status::Running);
                next_listing =
                    start + start.elapsed().div_f64(if is_lively { 10.0 * LISTING_SHARE } else { LISTING_SHARE });
                if list.as_ref() != Some(&runs) {
                    hear(Found::List(list.insert(runs).clone()));
                }
            }
            if let Some((run, now)) = interest
                .record
                .as_ref()
                .and_then(|run| Some((run, Record::read(run).ok()?)))
                .filter(|(_, now)| Some(now) != record.as_ref())
            {
                hear(Found::Record(
                    run.clone(),
                    record.insert(now).clone().into(),
                    crate::engine::protocol::checkpoint_steps(run),
                ));
            }
            tails.retain(|run, _| interest.curves.contains(run));
            for run in &interest.curves {
                let (tail, curves) = tails
                    .entry(run.clone())
                    .or_insert_with(|| (Tail::new(run.join(folder::METRICS)), Curves::default()));
                let mut changed = tail.rewound();
                if changed {
                    *curves = Curves::default();
                }
                tail.read(|row| {
                    changed = true;
                    curves.push(row);
                });
                changed.then(|| hear(Found::Curves(run.clone(), curves.clone().into())));
            }
        }
    });
    sender
}
