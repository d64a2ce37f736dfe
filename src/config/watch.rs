//! Watches files, and calls back when their contents have changed.
//!
//! An event is only a hint: editors save by rename, links point elsewhere, and network file systems send nothing. So
//! the folders are watched, contents are compared, and they are compared on a timer too.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    time::{Duration, Instant, SystemTime},
};

use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

/// How long contents must stay the same before they count as saved.
const SETTLE_TIME: Duration = Duration::from_millis(80);
/// How often they are compared in that time.
const SETTLE_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A file larger than this is compared by its size and modification time, and not by its bytes.
const MAX_COMPARED_BYTES: u64 = 1 << 20;
/// Only this many files, from the start of the list, are compared by their bytes.
const MAX_COMPARED_FILES: usize = 16;

/// Watches a list of files on a background thread, until it is dropped.
pub struct Watch {
    signals: Sender<Signal>,
    /// It is only kept alive, since it sends events until it is dropped. It is `None` if there is only the timer.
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
    SizeAndTime { size: u64, modified: Option<SystemTime> },
}

/// The snapshot of the file that is at `index` in the watched list.
fn snapshot(index: usize, path: &Path) -> Snapshot {
    if let Ok(metadata) = std::fs::metadata(path) {
        let compares_bytes = metadata.is_file() && metadata.len() <= MAX_COMPARED_BYTES && index < MAX_COMPARED_FILES;
        if !compares_bytes {
            return Snapshot::SizeAndTime { size: metadata.len(), modified: metadata.modified().ok() };
        }
    }

    match std::fs::read(path) {
        Ok(bytes) => Snapshot::Bytes(bytes),
        Err(_) => Snapshot::Missing,
    }
}

fn snapshots(files: &[PathBuf]) -> Vec<Snapshot> {
    files.iter().enumerate().map(|(index, path)| snapshot(index, path)).collect()
}

/// Takes snapshots until they are the `known` ones, or have stayed the same for [`SETTLE_TIME`].
fn settled_snapshots(files: &[PathBuf], known: &[Snapshot]) -> Vec<Snapshot> {
    let mut current = snapshots(files);
    let mut unchanged_since = Instant::now();

    while current != known && unchanged_since.elapsed() < SETTLE_TIME {
        std::thread::sleep(SETTLE_CHECK_INTERVAL);
        let later = snapshots(files);
        if later != current {
            current = later;
            unchanged_since = Instant::now();
        }
    }
    current
}

/// Compares the files with their `known` snapshots after each event and on a timer, until it is told to stop.
fn watch_until_stopped(
    files: &[PathBuf],
    mut known: Vec<Snapshot>,
    signals: &Receiver<Signal>,
    mut changed: impl FnMut(Vec<PathBuf>),
) {
    loop {
        match signals.recv_timeout(POLL_INTERVAL) {
            Ok(Signal::FileEvent) | Err(RecvTimeoutError::Timeout) => {}
            Ok(Signal::Stop) | Err(RecvTimeoutError::Disconnected) => return,
        }

        let current = settled_snapshots(files, &known);
        let mut differing = Vec::new();
        for (index, file) in files.iter().enumerate() {
            if current[index] != known[index] {
                differing.push(file.clone());
            }
        }

        if !differing.is_empty() {
            changed(differing);
            known = current;
        }
    }
}

/// The folders that hold `files`, and those that hold the files to which they link.
fn folders_of(files: &[PathBuf]) -> BTreeSet<PathBuf> {
    let mut folders = BTreeSet::new();
    for file in files {
        if let Some(folder) = file.parent() {
            folders.insert(folder.into());
        }
        if let Ok(target) = file.canonicalize()
            && let Some(folder) = target.parent()
        {
            folders.insert(folder.into());
        }
    }
    folders
}

/// Sends a signal for each event in `folders`, for as long as the watcher lives. If events cannot be had, there is no
/// watcher, and the timer is enough.
fn forward_events(folders: &BTreeSet<PathBuf>, signals: Sender<Signal>) -> Option<RecommendedWatcher> {
    // Without the mask, reading a file would be an event.
    let config = Config::default().with_event_kinds(EventKindMask::CORE);
    let on_event = move |_| {
        let _ = signals.send(Signal::FileEvent);
    };
    let mut watcher = RecommendedWatcher::new(on_event, config).ok()?;

    for folder in folders {
        let _ = watcher.watch(folder, RecursiveMode::NonRecursive);
    }
    Some(watcher)
}

impl Watch {
    /// Calls `changed`, on another thread, with the files whose contents have changed.
    pub fn new(files: Vec<PathBuf>, changed: impl FnMut(Vec<PathBuf>) + Send + 'static) -> Self {
        let folders = folders_of(&files);
        let mut watch = Self::polling(files, changed);
        watch._events = forward_events(&folders, watch.signals.clone());
        watch
    }

    /// Calls `changed` as [`Self::new`] does, but checks only on a timer and uses no file system events.
    pub fn polling(files: Vec<PathBuf>, changed: impl FnMut(Vec<PathBuf>) + Send + 'static) -> Self {
        let (signals, received) = mpsc::channel();
        let known = snapshots(&files);
        std::thread::spawn(move || watch_until_stopped(&files, known, &received, changed));
        Self { signals, _events: None }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.signals.send(Signal::Stop);
    }
}
