//! Where the worker's threads meet: the newest event of each kind, and the commands that wait.

use std::{
    collections::HashMap,
    mem::{Discriminant, discriminant},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::{
    protocol::{Command, Event, Launch, MixerState, Notice, Severity, Task},
    scout::Setup,
};
use crate::{
    config::{Experiment, Setting},
    error::{Error, Result},
    files::Transfer,
};

const NOTICES_KEPT: usize = 50;

#[derive(Default)]
pub struct Board {
    posted: Mutex<Posted>,
    /// The number of the newest event.
    pub newest: watch::Sender<u64>,
    inbox: Mutex<Inbox>,
    changed: Condvar,
    /// Counts the inbox's changes, so that work for an older state can give way without taking a lock.
    epoch: AtomicU64,
    pub viewers: AtomicUsize,
    /// The signal that asked the process to end, or 0.
    pub signal: AtomicI32,
}

#[derive(Default)]
struct Posted {
    events: HashMap<Discriminant<Event>, (u64, Arc<str>)>,
    notices: Vec<Notice>,
}

/// Only the newest of each thing waits, so nothing piles up.
#[derive(Default)]
pub struct Inbox {
    /// For the scout, which is at work while `scouting`.
    pub configure: Option<(Experiment, Vec<Setting>, bool)>,
    pub scouting: bool,
    /// From the scout.
    pub setup: Option<Setup>,
    pub mixer_state: MixerState,
    pub launch: Option<Launch>,
    /// From a launch's being taken until its run has ended.
    pub running: bool,
    pub edits: Vec<Setting>,
    pub paused: bool,
    pub stop: bool,
    pub task: Option<Task>,
    pub working: bool,
    pub cancel_task: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Board {
    pub fn post(&self, event: Event) {
        let Ok(line) = serde_json::to_string(&event) else { return };
        let mut posted = lock(&self.posted);
        let line = line + "\n";
        if posted.events.get(&discriminant(&event)).is_none_or(|(_, known)| **known != line) {
            self.newest.send_modify(|newest| {
                *newest += 1;
                posted.events.insert(discriminant(&event), (*newest, line.into()));
            });
        }
    }

    /// The newest event of each kind that came after number `seen`, in order.
    pub fn since(&self, seen: u64) -> Vec<(u64, Arc<str>)> {
        let mut events: Vec<_> =
            lock(&self.posted).events.values().filter(|(number, _)| *number > seen).cloned().collect();
        events.sort_by_key(|(number, _)| *number);
        events
    }

    pub fn notice(&self, severity: Severity, text: impl ToString) {
        let mut posted = lock(&self.posted);
        let serial = posted.notices.last().map_or(1, |last| last.serial + 1);
        posted.notices.push(Notice { serial, severity, text: text.to_string() });
        let excess = posted.notices.len().saturating_sub(NOTICES_KEPT);
        let notices = posted.notices.split_off(excess);
        posted.notices.clone_from(&notices);
        drop(posted);
        self.post(Event::Notices(notices));
    }

    /// Posts progress as `event`, ten times a second at most. A signal abandons the work.
    pub fn progress(&self, event: fn(Option<Transfer>) -> Event) -> impl FnMut(Transfer) -> Result<()> {
        let mut last: Option<Instant> = None;
        move |transfer| {
            if last.is_none_or(|last| last.elapsed() > Duration::from_millis(100)) {
                last = Some(Instant::now());
                self.post(event(Some(transfer)));
            }
            if self.signal.load(SeqCst) == 0 { Ok(()) } else { Err(Error::cancelled()) }
        }
    }

    /// For reading and taking. A change that others must notice goes through [`Self::change`].
    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }

    pub fn change(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox();
        change(&mut inbox);
        self.epoch.fetch_add(1, SeqCst);
        self.changed.notify_all();
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// An error once the inbox has changed since `epoch`.
    pub fn still(&self, epoch: u64) -> Result<()> {
        if self.epoch() == epoch { Ok(()) } else { Err(Error::cancelled()) }
    }

    /// Waits until the inbox has changed since `epoch`, or the time is up.
    pub fn wait(&self, epoch: u64, time: Duration) {
        drop(self.changed.wait_timeout_while(self.inbox(), time, |_| self.epoch() == epoch));
    }

    /// Changes the desk as the worker's own doing.
    pub fn edit_mixer_state(&self, edit: impl FnOnce(&mut MixerState)) {
        self.change(|inbox| {
            edit(&mut inbox.mixer_state);
            inbox.mixer_state.author = 0;
            self.post(Event::MixerState(inbox.mixer_state.clone()));
        });
    }

    pub fn obey(&self, command: Command) {
        self.change(|inbox| match command {
            Command::Configure { experiment, live, load } => {
                // Edits that the scout has not come to yet still count.
                let earlier = inbox.configure.take().map(|(_, live, _)| live).unwrap_or_default();
                inbox.configure = Some((*experiment, [earlier, live].concat(), load));
            }
            Command::MixerState(mixer_state) => {
                inbox.cancel_task |=
                    mixer_state.mix != inbox.mixer_state.mix && mixer_state.focus == inbox.mixer_state.focus;
                inbox.mixer_state = mixer_state.clone();
                self.post(Event::MixerState(mixer_state));
            }
            Command::Launch(launch) => {
                inbox.launch = Some(launch);
                inbox.stop = inbox.running;
            }
            Command::Edit(settings) => inbox.edits.extend(settings),
            Command::Pause(paused) => inbox.paused = paused,
            Command::Stop => (inbox.launch, inbox.stop) = (None, inbox.running),
            Command::Task(task) => {
                inbox.task = Some(task);
                inbox.cancel_task = false;
            }
            Command::CancelTask => (inbox.task, inbox.cancel_task) = (None, true),
        });
    }
}

/// A handle on a worker in this process, for other threads.
#[derive(Clone)]
pub struct Remote(pub(super) Arc<Board>);

impl Remote {
    pub fn edit(&self, settings: Vec<Setting>) {
        self.0.obey(Command::Edit(settings));
    }

    /// The signal that has asked the process to end, if one has.
    pub fn signal(&self) -> Option<i32> {
        Some(self.0.signal.load(SeqCst)).filter(|&signal| signal != 0)
    }
}
