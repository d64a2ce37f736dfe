//! The state that the worker's threads share: the latest event of each kind, and an inbox of pending commands.
//!
//! Neither is a queue. A newer event or command replaces an older one of its kind, so nothing piles up behind a slow
//! viewer or a busy device. Long computations compare the inbox's version with the one at which they began, and stop
//! early if it has changed.

use std::{
    collections::HashMap,
    mem::{Discriminant, discriminant},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::sync::watch;
use tracing::{error, info};

use super::{
    log,
    protocol::{ChatRequest, Command, Event, Launch, MixerState, Notice, Severity, Task},
    results_page::SharedResults,
    setup::Setup,
};
use crate::{
    config::{Experiment, Setting},
    error::{Error, Result},
    report::ProgressReport,
    serve,
    train::folder::RunLock,
};

const MAX_NOTICES: usize = 50;

/// Everything that passes between the server, planner and device threads.
#[derive(Default)]
pub struct SharedState {
    published: Mutex<Published>,
    /// The sequence number of the latest event. The server waits for it to change.
    pub latest_event: watch::Sender<u64>,
    inbox: Mutex<Inbox>,
    results: Mutex<SharedResults>,
    /// Notified whenever `inbox_version` increases.
    changed: Condvar,
    /// Counts the inbox's changes, so that a computation can tell that it is out of date without taking a lock.
    inbox_version: AtomicU64,
    /// The number of viewers that are connected.
    pub viewers: AtomicUsize,
    /// The signal that asked the process to end, or 0.
    pub signal: AtomicI32,
}

/// What has been published for viewers.
#[derive(Default)]
struct Published {
    /// The latest event of each variant, as its sequence number and its line of JSON.
    events: HashMap<Discriminant<Event>, (u64, Arc<str>)>,
    notices: Vec<Notice>,
}

/// The requests that wait for the planner or the device thread, and flags that say what those are doing.
#[derive(Default)]
pub struct Inbox {
    /// The config that waits for the planner.
    pub configure: Option<PendingConfig>,
    /// Whether the planner is working on a config.
    pub is_planning: bool,
    /// The planner's result, which waits for the device thread.
    pub setup: Option<Setup>,
    pub mixer_state: MixerState,
    /// The run to start once planning is done and any active run has stopped.
    pub launch: Option<Launch>,
    /// True from when the device thread takes a launch until that run has ended.
    pub running: bool,
    /// The lock of the run that `loradeck train` is loading, to be released if the process ends before it begins.
    pub starting: Option<Arc<RunLock>>,
    /// Live edits that the run takes before its next step.
    pub edits: Vec<Setting>,
    pub paused: bool,
    /// Whether the run has been asked to save and stop.
    pub stop: bool,
    pub task: Option<Task>,
    pub task_is_running: bool,
    pub cancel_task: bool,
    /// The conversation whose last reply follows the mix.
    pub chat: Option<ChatRequest>,
    /// A [`Command::Serve`] that has not been carried out yet.
    pub serve: Option<Option<serve::Options>>,
}

/// The contents of a [`Command::Configure`] that the planner has not taken yet.
pub struct PendingConfig {
    pub experiment: Experiment,
    pub live: Vec<Setting>,
    pub load: bool,
}

/// Locks a mutex even if a thread has panicked while holding it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SharedState {
    /// Makes `event` the latest of its kind and wakes the server, unless it equals the previous one.
    pub fn publish(&self, event: Event) {
        let Ok(line) = serde_json::to_string(&event) else { return };
        let mut published = lock(&self.published);
        let line = line + "\n";
        if published.events.get(&discriminant(&event)).is_none_or(|(_, known)| **known != line) {
            self.latest_event.send_modify(|latest_event| {
                *latest_event += 1;
                published.events.insert(discriminant(&event), (*latest_event, line.into()));
            });
        }
    }

    /// The latest event of each kind whose sequence number is above `seen`, as lines of JSON in the order of
    /// publication.
    pub fn events_after(&self, seen: u64) -> Vec<(u64, Arc<str>)> {
        let mut events: Vec<_> =
            lock(&self.published).events.values().filter(|(number, _)| *number > seen).cloned().collect();
        events.sort_by_key(|(number, _)| *number);
        events
    }

    /// Logs a message, and shows it to viewers.
    pub fn notice(&self, severity: Severity, text: impl ToString) {
        let text = text.to_string();
        match severity {
            Severity::Error => error!("{text}"),
            Severity::Info | Severity::Result => info!("{text}"),
        }
        self.publish_notice(severity, None, text);
    }

    /// Logs a task's result, and shows it to viewers under a title.
    pub fn result(&self, title: String, text: String) {
        info!("{title}: {text}");
        self.publish_notice(Severity::Result, Some(title), text);
    }

    /// Shows a message to viewers without logging it.
    pub fn publish_notice(&self, severity: Severity, title: Option<String>, text: String) {
        let mut published = lock(&self.published);
        let serial = published.notices.last().map_or(1, |last| last.serial + 1);
        published.notices.push(Notice { serial, severity, title, text });
        let excess = published.notices.len().saturating_sub(MAX_NOTICES);
        let notices = published.notices.split_off(excess);
        published.notices.clone_from(&notices);
        drop(published);
        self.publish(Event::Notices(notices));
    }

    /// A reporter whose progress is published as `event`.
    pub fn reporter(&self, event: fn(Option<ProgressReport>) -> Event) -> super::reporter::ViewerReporter<'_> {
        super::reporter::ViewerReporter::new(self, event)
    }

    /// Locks the inbox without waking anyone. A change that other threads must notice goes through [`Self::change`].
    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }

    pub fn results(&self) -> MutexGuard<'_, SharedResults> {
        lock(&self.results)
    }

    /// Publishes the page of results that was last asked for, if there is one.
    pub fn publish_results(&self) {
        let mut results = self.results();
        if let Some(page) = results.page() {
            self.publish(Event::Results(page.into()));
        }
    }

    /// Changes the inbox, increases its version, and wakes the threads that wait for it.
    pub fn change(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox();
        change(&mut inbox);
        self.inbox_version.fetch_add(1, SeqCst);
        self.changed.notify_all();
    }

    /// The number of times that [`Self::change`] has been called.
    pub fn inbox_version(&self) -> u64 {
        self.inbox_version.load(SeqCst)
    }

    /// Returns a cancellation error if the inbox has changed since `inbox_version`.
    pub fn ensure_unchanged(&self, inbox_version: u64) -> Result<()> {
        if self.inbox_version() == inbox_version { Ok(()) } else { Err(Error::cancelled()) }
    }

    /// Waits until the inbox has changed since `inbox_version`, or the time is up.
    pub fn wait(&self, inbox_version: u64, time: Duration) {
        drop(self.changed.wait_timeout_while(self.inbox(), time, |_| self.inbox_version() == inbox_version));
    }

    /// Changes the mixer state with the worker as its author, so that every viewer takes the change.
    pub fn edit_mixer_state(&self, edit: impl FnOnce(&mut MixerState)) {
        self.change(|inbox| {
            edit(&mut inbox.mixer_state);
            inbox.mixer_state.author = 0;
            self.publish(Event::MixerState(inbox.mixer_state.clone().into()));
        });
    }

    /// Logs a command, and records it in the inbox for the thread that will carry it out.
    pub fn receive(&self, command: Command) {
        log::command(&command);
        if let Command::Results(request) = &command {
            let earlier = std::mem::replace(&mut self.results().request, (**request).clone());
            // Another page of the same results needs nothing from the device thread, and must not interrupt it.
            if earlier.comparison == request.comparison {
                return self.publish_results();
            }
        }
        self.change(|inbox| match command {
            Command::Configure { experiment, live, load } => {
                // The live edits of a config that the planner has not taken yet still apply.
                let earlier = inbox.configure.take().map(|pending| pending.live).unwrap_or_default();
                inbox.configure = Some(PendingConfig { experiment: *experiment, live: [earlier, live].concat(), load });
            }
            Command::MixerState(mixer_state) => {
                // Changing the mix by hand cancels a task, which works on the mix as it was.
                inbox.cancel_task |=
                    mixer_state.mix != inbox.mixer_state.mix && mixer_state.focus == inbox.mixer_state.focus;
                inbox.mixer_state = (*mixer_state).clone();
                self.publish(Event::MixerState(mixer_state));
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
            Command::Results(_) => {}
            Command::Chat(request) => inbox.chat = request,
            Command::Serve(options) => inbox.serve = Some(options),
            Command::CancelTask => (inbox.task, inbox.cancel_task) = (None, true),
        });
    }
}

/// A handle on a worker in this process, for other threads.
#[derive(Clone)]
pub struct WorkerHandle(pub(super) Arc<SharedState>);

impl WorkerHandle {
    /// Changes live config keys of the active run, from its next step.
    pub fn edit(&self, settings: Vec<Setting>) {
        self.0.receive(Command::Edit(settings));
    }

    /// The signal that has asked the process to end, if one has.
    pub fn signal(&self) -> Option<i32> {
        Some(self.0.signal.load(SeqCst)).filter(|&signal| signal != 0)
    }
}
