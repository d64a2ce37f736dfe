//! Tells when files have changed.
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
const SETTLE: Duration = Duration::from_millis(80);
const POLL: Duration = Duration::from_secs(1);
/// A file larger than this, or later in the list, is compared by its size and time.
const LARGEST_COMPARED: u64 = 1 << 20;
const MOST_COMPARED: usize = 16;

/// Watches until it is dropped.
pub struct Watch {
    signals: Sender<Signal>,
    _events: Option<RecommendedWatcher>,
}

enum Signal {
    Hint,
    End,
}

#[derive(PartialEq)]
enum Contents {
    Missing,
    Small(Vec<u8>),
    Large(u64, Option<SystemTime>),
}

fn contents((place, path): (usize, &PathBuf)) -> Contents {
    match std::fs::metadata(path) {
        Ok(about) if about.len() > LARGEST_COMPARED || place >= MOST_COMPARED || !about.is_file() => {
            Contents::Large(about.len(), about.modified().ok())
        }
        _ => std::fs::read(path).map_or(Contents::Missing, Contents::Small),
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
            RecommendedWatcher::new(move |_| drop(hints.send(Signal::Hint)), config).ok().map(|mut events| {
                for folder in &folders {
                    let _ = events.watch(folder, RecursiveMode::NonRecursive);
                }
                events
            });
        watch
    }

    /// The same by the timer alone.
    pub fn polling(files: Vec<PathBuf>, mut changed: impl FnMut(Vec<PathBuf>) + Send + 'static) -> Self {
        let (signals, received) = mpsc::channel();
        let read = |files: &[PathBuf]| files.iter().enumerate().map(contents).collect::<Vec<_>>();
        let mut known = read(&files);
        std::thread::spawn(move || {
            while let Ok(Signal::Hint) | Err(RecvTimeoutError::Timeout) = received.recv_timeout(POLL) {
                let (mut now, mut since) = (read(&files), Instant::now());
                while now != known && since.elapsed() < SETTLE {
                    std::thread::sleep(SETTLE / 8);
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
        let _ = self.signals.send(Signal::End);
    }
}
