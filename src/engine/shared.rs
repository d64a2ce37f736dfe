//! The state that the worker's threads share: the latest event of each kind, and an inbox of pending commands.
//!
//! Neither is a queue. A newer event or command replaces an older one of its kind, so nothing piles up behind a slow
//! viewer or a busy device. A job's step is abandoned if the inbox's version changes while it is under way.
//!
//! The planner is the thread that checks each config from a viewer, and hands it to the device thread.

use std::{
    collections::HashMap,
    fmt::Display,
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
    accepted::Accepted,
    log,
    protocol::{ChatRequest, Command, Event, Launch, MixerState, Notice, Severity, Task},
    results_page::SharedResults,
};
use crate::{
    config::{Experiment, Mix, Setting},
    files::Commits,
    serve,
    train::folder::RunLock,
};

const MAX_NOTICES: usize = 50;
/// The [`MixerState::author`] of a change that the worker has made.
const WORKER_AS_AUTHOR: u64 = 0;

/// Everything that passes between the server, planner and device threads.
#[derive(Default)]
pub struct SharedState {
    events: Mutex<HashMap<Discriminant<Event>, PublishedEvent>>,
    /// The sequence number of the latest event. The server waits for it to change.
    pub latest_event: watch::Sender<u64>,
    notices: Mutex<Vec<Notice>>,
    inbox: Mutex<Inbox>,
    results: Mutex<SharedResults>,
    /// Notified whenever `inbox_version` increases, or the device thread is woken.
    changed: Condvar,
    /// Counts the inbox's changes, so that a computation can tell that it is out of date without taking a lock.
    inbox_version: AtomicU64,
    /// The number of viewers that are connected.
    pub viewers: AtomicUsize,
    /// The signal that asked the process to end, or 0.
    pub signal: AtomicI32,
}

/// The latest event of one variant.
#[derive(Clone)]
pub struct PublishedEvent {
    pub number: u64,
    /// Its JSON, with the line break.
    pub line: Arc<str>,
}

/// The requests that wait for the planner or the device thread, and what those are doing.
#[derive(Default)]
pub struct Inbox {
    /// The config that waits for the planner.
    pub configure: Option<PendingConfig>,
    /// Whether the planner is working on a config.
    pub is_planning: bool,
    /// The planner's result, which waits for the device thread.
    pub accepted: Option<Accepted>,
    pub mixer_state: MixerState,
    /// The run to start once planning is done and any active run has stopped.
    pub launch: Option<Launch>,
    /// True from when the device thread takes a launch until that run has ended.
    pub running: bool,
    /// The lock of the run that `loradeck train` is loading, to be released if the process ends before it begins.
    pub starting: Option<Arc<RunLock>>,
    /// The commits on the hub of the last run. Viewers' configs take them, since that run's adapter is in their mix.
    pub run_commits: Commits,
    /// Live edits that the run takes before its next step.
    pub edits: Vec<Setting>,
    pub paused: bool,
    /// Whether the run has been asked to save and stop.
    pub stop: bool,
    /// The task that waits for the device thread.
    pub task: Option<Task>,
    pub running_task: Option<Task>,
    /// Where the running task has last put the sliders.
    tuned_mix: Option<Mix>,
    /// Whether the running task is to be dropped.
    pub task_is_cancelled: bool,
    /// The conversation whose last reply follows the mix.
    pub chat: Option<ChatRequest>,
    pub server_command: Option<ServerCommand>,
    /// Whether a request has reached the HTTP server since the device thread last waited.
    has_new_request: bool,
}

/// The contents of a [`Command::Configure`] that the planner has not taken yet.
pub struct PendingConfig {
    pub experiment: Experiment,
    /// Settings that the active run takes on, if the config is accepted.
    pub live: Vec<Setting>,
    /// Whether to load the weights at once, before anything needs them.
    pub load: bool,
}

/// A [`Command::Serve`] that has not been carried out yet.
pub enum ServerCommand {
    Start(serve::Options),
    Stop,
}

/// Locks a mutex even if a thread has panicked while holding it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the viewers are told.
impl SharedState {
    /// Makes `event` the latest of its kind and wakes the server, unless it equals the previous one.
    pub fn publish(&self, event: Event) {
        let Ok(json) = serde_json::to_string(&event) else {
            return;
        };
        let line = json + "\n";
        let kind = discriminant(&event);

        let mut events = lock(&self.events);
        if events.get(&kind).is_some_and(|known| *known.line == line) {
            return;
        }
        self.latest_event.send_modify(|number| {
            *number += 1;
            events.insert(kind, PublishedEvent { number: *number, line: line.into() });
        });
    }

    /// The latest event of each kind whose sequence number is above `seen`, in the order of publication.
    pub fn events_after(&self, seen: u64) -> Vec<PublishedEvent> {
        let mut events: Vec<_> = lock(&self.events).values().filter(|event| event.number > seen).cloned().collect();
        events.sort_by_key(|event| event.number);
        events
    }

    /// Logs a passing remark, and shows it to the viewers.
    pub fn inform(&self, text: impl Display) {
        info!("{text}");
        self.publish_notice(Severity::Info, None, text.to_string());
    }

    /// Logs a failure, and shows it to the viewers.
    pub fn alert(&self, text: impl Display) {
        error!("{text}");
        self.publish_notice(Severity::Error, None, text.to_string());
    }

    /// Logs a task's result, and shows it to the viewers under a title.
    pub fn announce_result(&self, title: String, text: String) {
        info!("{title}: {text}");
        self.publish_notice(Severity::Result, Some(title), text);
    }

    /// Shows a message to the viewers without logging it.
    pub fn publish_notice(&self, severity: Severity, title: Option<String>, text: String) {
        let mut notices = lock(&self.notices);
        let serial = notices.last().map_or(1, |last| last.serial + 1);
        notices.push(Notice { serial, severity, title, text });
        if notices.len() > MAX_NOTICES {
            notices.remove(0);
        }
        self.publish(Event::Notices(notices.clone()));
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

    pub fn has_viewers(&self) -> bool {
        self.viewers.load(SeqCst) > 0
    }
}

/// The inbox.
impl SharedState {
    /// Locks the inbox without waking anyone. A change that other threads must notice goes through [`Self::change`].
    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }

    /// Changes the inbox, increases its version, and wakes the threads that wait for it.
    pub fn change<T>(&self, change: impl FnOnce(&mut Inbox) -> T) -> T {
        let mut inbox = self.inbox();
        let result = change(&mut inbox);
        self.inbox_version.fetch_add(1, SeqCst);
        self.changed.notify_all();
        result
    }

    /// Makes the device thread follow the inbox again, as it must when a viewer has come or gone.
    pub fn mark_changed(&self) {
        // The lock keeps a thread from missing the change between its look at the version and its wait.
        let _inbox = self.inbox();
        self.inbox_version.fetch_add(1, SeqCst);
        self.changed.notify_all();
    }

    /// Wakes the device thread for a request to the HTTP server. Unlike a command, this abandons no step.
    pub fn wake_device(&self) {
        self.inbox().has_new_request = true;
        self.changed.notify_all();
    }

    /// How often the inbox has changed.
    pub fn inbox_version(&self) -> u64 {
        self.inbox_version.load(SeqCst)
    }

    /// Waits until the inbox has changed since `inbox_version`, or the time is up.
    pub fn wait(&self, inbox_version: u64, time: Duration) {
        let _woken = self.changed.wait_timeout_while(self.inbox(), time, |_| self.inbox_version() == inbox_version);
    }

    /// Waits as [`Self::wait`] does, or until [`Self::wake_device`] is called.
    pub fn wait_for_device_work(&self, inbox_version: u64, time: Duration) {
        let is_idle = |inbox: &mut Inbox| self.inbox_version() == inbox_version && !inbox.has_new_request;
        let (mut inbox, _) =
            self.changed.wait_timeout_while(self.inbox(), time, is_idle).unwrap_or_else(PoisonError::into_inner);
        inbox.has_new_request = false;
    }

    /// Changes the mixer state with the worker as its author, so that every viewer takes the change.
    pub fn edit_mixer_state(&self, edit: impl FnOnce(&mut MixerState)) {
        self.change(|inbox| {
            edit(&mut inbox.mixer_state);
            self.publish_as_worker(&mut inbox.mixer_state);
        });
    }

    fn publish_as_worker(&self, state: &mut MixerState) {
        state.author = WORKER_AS_AUTHOR;
        self.publish(Event::MixerState(state.clone().into()));
    }

    /// Puts the sliders where tuning has found them best. Returns false, and leaves them, if the user has moved one or the
    /// mix now has other adapters.
    pub fn move_sliders(&self, tuned: &Mix) -> bool {
        let paths = |mix: &Mix| mix.adapters.values().map(|entry| entry.path.clone()).collect::<Vec<_>>();
        self.change(|inbox| {
            // Moving a slider by hand cancels the tuning task.
            if inbox.task_is_cancelled || paths(&inbox.mixer_state.mix) != paths(tuned) {
                return false;
            }
            inbox.mixer_state.mix = tuned.clone();
            inbox.tuned_mix = Some(tuned.clone());
            self.publish_as_worker(&mut inbox.mixer_state);
            true
        })
    }

    /// Takes the task that is waiting, and marks it as running until [`Self::end_task`]. It goes on waiting if the Mixer's
    /// mix is no longer the one that has been `applied`.
    pub fn begin_task(&self, applied: &Mix) -> Option<Task> {
        let mut inbox = self.inbox();
        if inbox.mixer_state.mix != *applied {
            return None;
        }

        inbox.running_task = inbox.task.take();
        inbox.task_is_cancelled = false;
        inbox.tuned_mix = None;
        inbox.running_task.clone()
    }

    pub fn end_task(&self) {
        self.change(|inbox| inbox.running_task = None);
    }

    /// Logs a command, and records it in the inbox for the thread that will carry it out.
    pub fn receive(&self, command: Command) {
        log::command(&command);
        match command {
            Command::Results(request) => {
                let mut results = self.results();
                let is_same_comparison = results.request.comparison == request.comparison;
                results.request = *request;
                drop(results);

                // Another page of the same results needs nothing from the device thread, and must not interrupt it.
                if is_same_comparison { self.publish_results() } else { self.mark_changed() }
            }
            Command::MixerState(state) => self.change(|inbox| {
                inbox.take_mixer_state(&state);
                self.publish(Event::MixerState(state));
            }),
            Command::Configure { experiment, live, load } => self.change(|inbox| {
                // The live edits of a config that the planner has not taken yet still apply.
                let earlier_edits = inbox.configure.take().map(|pending| pending.live).unwrap_or_default();
                let live = [earlier_edits, live].concat();
                inbox.configure = Some(PendingConfig { experiment: *experiment, live, load });
            }),
            // An active run makes way for the new one.
            Command::Launch(launch) => self.change(|inbox| {
                inbox.launch = Some(launch);
                inbox.stop = inbox.running;
            }),
            Command::Stop => self.change(|inbox| {
                inbox.launch = None;
                inbox.stop = inbox.running;
            }),
            Command::Edit(settings) => self.change(|inbox| inbox.edits.extend(settings)),
            Command::Pause => self.change(|inbox| inbox.paused = true),
            Command::Unpause => self.change(|inbox| inbox.paused = false),
            Command::Task(task) => self.change(|inbox| inbox.task = Some(task)),
            Command::CancelTask => self.change(|inbox| {
                inbox.task = None;
                inbox.task_is_cancelled = true;
            }),
            Command::Chat(request) => self.change(|inbox| inbox.chat = request),
            Command::Serve(options) => {
                let command = options.map_or(ServerCommand::Stop, ServerCommand::Start);
                self.change(|inbox| inbox.server_command = Some(command));
            }
        }
    }
}

impl Inbox {
    /// Whether the planner has a config to work on.
    pub fn awaits_planner(&self) -> bool {
        self.configure.is_some() || self.is_planning
    }

    /// Whether tuning is running, and was the last to move the sliders.
    pub fn shows_tuned_mix(&self) -> bool {
        matches!(self.running_task, Some(Task::Tune { .. })) && self.tuned_mix.as_ref() == Some(&self.mixer_state.mix)
    }

    /// Takes a viewer's mixer state. Changing the mix by hand cancels tuning, which would undo the change.
    fn take_mixer_state(&mut self, state: &MixerState) {
        // A viewer that only changes its view may send a mix that tuning has just left behind.
        let is_same_view = state.focus == self.mixer_state.focus;
        let has_changed_mix = is_same_view && state.mix != self.mixer_state.mix;
        if has_changed_mix && matches!(self.running_task, Some(Task::Tune { .. })) {
            self.task_is_cancelled = true;
        }
        self.mixer_state = state.clone();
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
        match self.0.signal.load(SeqCst) {
            0 => None,
            signal => Some(signal),
        }
    }
}
