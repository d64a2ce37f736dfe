//! Watches files, and calls back when their contents have changed.
//!
//! An event is only a hint: editors save by rename, links point elsewhere, and network file systems send nothing. So
//! the folders are watched, contents are compared, and they are compared on a timer too.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    time::{Duration, Instant, SystemTime},
};

use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

/// How long contents must stay the same before they count as saved.
const SETTLE_TIME: Duration = Duration::from_millis(80);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A file larger than this is compared by its size and modification time, and not by its bytes.
const MAX_COMPARED_BYTES: u64 = 1 << 20;
/// Only this many files, from the start of the list, are compared by their bytes.
const MAX_COMPARED_FILES: usize = 16;

/// Watches a list of files on a background thread, until it is dropped.
pub struct Watch {
    signals: Sender<Signal>,
    _events: Option<RecommendedWatcher>,
}

/// A message to the watching thread.
enum Signal {
    FileEvent,
    Stop,
}

/// What is remembered of a file, to tell whether it has changed.
#[derive(PartialEq)]
enum Snapshot {
    Missing,
    Bytes(Vec<u8>),
    SizeAndTime(u64, Option<SystemTime>),
}

fn snapshot((index, path): (usize, &PathBuf)) -> Snapshot {
    match std::fs::metadata(path) {
        Ok(metadata) if metadata.len() > MAX_COMPARED_BYTES || index >= MAX_COMPARED_FILES || !metadata.is_file() => {
            Snapshot::SizeAndTime(metadata.len(), metadata.modified().ok())
        }
        _ => std::fs::read(path).map_or(Snapshot::Missing, Snapshot::Bytes),
    }
}

impl Watch {
    /// Calls `changed`, on another thread, with the files whose contents have changed.
    pub fn new(files: Vec<PathBuf>, changed: impl FnMut(Vec<PathBuf>) + Send + 'static) -> Self {
        let folders = files.iter().flat_map(|file| [Some(file.clone()), file.canonicalize().ok()]);
        let folders: BTreeSet<PathBuf> = folders.filter_map(|file| Some(file?.parent()?.into())).collect();
        let mut watch = Self::polling(files, changed);
        let hints = watch.signals.clone();
        // Without the mask, reading a file would be an event. If events cannot be had, the timer is enough.
        let config = Config::default().with_event_kinds(EventKindMask::CORE);
        watch._events =
            RecommendedWatcher::new(move |_| drop(hints.send(Signal::FileEvent)), config).ok().map(|mut events| {
                for folder in &folders {
                    let _ = events.watch(folder, RecursiveMode::NonRecursive);
                }
                events
            });
        watch
    }

    /// Calls `changed` as [`Self::new`] does, but checks only on a timer and uses no file system events.
    pub fn polling(files: Vec<PathBuf>, mut changed: impl FnMut(Vec<PathBuf>) + Send + 'static) -> Self {
        let (signals, received) = mpsc::channel();
        let read = |files: &[PathBuf]| files.iter().enumerate().map(snapshot).collect::<Vec<_>>();
        let mut known = read(&files);
        std::thread::spawn(move || {
            while let Ok(Signal::FileEvent) | Err(RecvTimeoutError::Timeout) = received.recv_timeout(POLL_INTERVAL) {
                let (mut now, mut since) = (read(&files), Instant::now());
                while now != known && since.elapsed() < SETTLE_TIME {
                    std::thread::sleep(SETTLE_TIME / 8);
                    let later = read(&files);
                    if later != now {
                        (now, since) = (later, Instant::now());
                    }
                }
                if now != known {
                    let differing = files.iter().zip(now.iter().zip(&known)).filter(|(_, (now, known))| now != known);
                    changed(differing.map(|(file, _)| file.clone()).collect());
                    known = now;
                }
            }
        });
        Self { signals, _events: None }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.signals.send(Signal::Stop);
    }
}
