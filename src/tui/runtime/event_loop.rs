//! The event loop, which waits for wake-ups, passes them to `update` as messages, and draws.
//!
//! Input, the worker, the file watcher, the run follower and signals all send to one channel. A frame that answers the
//! user is drawn at once. Other frames are rate-limited by their size, so that a run stays watchable over a slow link.

use std::{
    collections::VecDeque,
    io,
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

use ratatui::buffer::Buffer;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::timeout_at,
};

use super::{
    effects, follower,
    terminal::{Screen, is_connected},
    watcher::FileWatcher,
    workbench::{Wakeup, Workbench},
};
use crate::{
    engine::{Incoming, protocol::Event},
    error::{Error, Result},
    tui::{
        click::ClickTargets,
        message::{Effect, Message, RunQuery},
        options::{ExitInfo, StartOptions},
        state::{MixOnConnect, State},
        update::update,
        view,
    },
};

/// The output budget for frames that do not answer a key, a saved file or a preview.
const BYTES_PER_SECOND: f64 = 7000.0;
/// The shortest time between such frames.
const MIN_FRAME_INTERVAL: Duration = Duration::from_millis(50);
/// How often an idle loop wakes, to expire the toast and to check that the terminal is still there.
const TICK_INTERVAL: Duration = Duration::from_secs(1);
/// How many waiting wake-ups are handled, after the one that woke the loop, before a frame may be drawn.
const MAX_BATCH: usize = 256;

/// Takes over the terminal, and runs the workbench until the user quits or a signal ends it.
pub fn run(options: StartOptions) -> Result<ExitInfo> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;
    runtime.block_on(run_workbench(options))
}

async fn run_workbench(options: StartOptions) -> Result<ExitInfo> {
    let StartOptions { experiment, mix, overrides_shared_mix, run, theme, offline } = options;
    let mix_on_connect = if overrides_shared_mix { MixOnConnect::KeepOurs } else { MixOnConnect::TakeShared };

    let (wakeups, received) = unbounded_channel();
    forward_signals(&wakeups).map_err(Error::failure)?;
    let screen = open_screen(wakeups.clone()).map_err(unusable_terminal)?;

    // Several workbenches can share a worker. By this id, each tells its own changes of the mix from the others'.
    let author = u64::from(std::process::id());
    let state = State::new(experiment, mix, theme, author);
    let workbench =
        Workbench { state, screen, wakeups, connection: None, connection_count: 0, make_offline_example: offline };
    let mut event_loop = EventLoop::new(workbench);
    // The first frame is drawn before the runs are read and the worker is started, so that the screen appears at once.
    event_loop.draw().map_err(unusable_terminal)?;
    event_loop.workbench.open_experiment(run, mix_on_connect);

    let mut exit = match event_loop.run_until_exit(received).await {
        Ok(exit) => exit,
        // A terminal that cannot be written to has hung up.
        Err(_) => ExitInfo { message: None, signal: Some(libc::SIGHUP) },
    };
    // The user can no longer be asked about replies that were corrected in Chat and not saved, so they go to a file.
    if let Some(rescued) = effects::rescue_corrections(&event_loop.workbench.state) {
        let lines: Vec<_> = exit.message.into_iter().chain([rescued]).collect();
        exit.message = Some(lines.join("\n"));
    }
    if let Some(connection) = event_loop.workbench.connection.take() {
        connection.close();
    }
    Ok(exit)
}

fn unusable_terminal(error: io::Error) -> Error {
    Error::failure(format!("the terminal cannot be used: {error}"))
}

/// Starts a task for each signal that the workbench handles, which wakes the loop whenever that signal arrives.
fn forward_signals(wakeups: &UnboundedSender<Wakeup>) -> io::Result<()> {
    for number in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH] {
        let mut arrivals = signal(SignalKind::from_raw(number))?;
        let wakeups = wakeups.clone();
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                if wakeups.send(Wakeup::Signal(number)).is_err() {
                    break;
                }
            }
        });
    }
    Ok(())
}

/// Takes over the terminal. Its input wakes the loop, and the end of its input does so as a hang-up.
fn open_screen(wakeups: UnboundedSender<Wakeup>) -> io::Result<Screen> {
    Screen::open(move |event| {
        let wakeup = match event {
            Some(event) => Wakeup::Message(Message::Input(event)),
            None => Wakeup::Signal(libc::SIGHUP),
        };
        let _ = wakeups.send(wakeup);
    })
}

/// How the screen stands to the state.
#[derive(Clone, Copy, PartialEq)]
enum Freshness {
    UpToDate,
    /// The state has changed, and is drawn when the output budget allows.
    Stale,
    /// The user is waiting for a change, so it is drawn at once.
    Awaited,
}

/// A workbench, with what the loop needs to draw it and to feed it from files.
struct EventLoop {
    workbench: Workbench,
    /// What a click on each part of the last frame means.
    click_targets: ClickTargets,
    /// Tells the follower, a thread that reads runs from their files, which ones to read.
    follower: mpsc::Sender<RunQuery>,
    /// What the follower thread was last asked for.
    last_query: RunQuery,
    watcher: FileWatcher,
    freshness: Freshness,
    /// The earliest time for a frame that the user is not waiting for.
    next_frame: Instant,
}

impl EventLoop {
    /// Starts the follower thread.
    fn new(workbench: Workbench) -> Self {
        let wakeups = workbench.wakeups.clone();
        let follower = follower::spawn(move |found| {
            let _ = wakeups.send(Wakeup::Message(Message::Runs(found)));
        });
        Self {
            workbench,
            click_targets: ClickTargets::new(),
            follower,
            last_query: RunQuery::default(),
            watcher: FileWatcher::default(),
            freshness: Freshness::Stale,
            next_frame: Instant::now(),
        }
    }

    /// Handles wake-ups in batches, drawing after each batch if a frame is due. It fails if the terminal is gone.
    async fn run_until_exit(&mut self, mut received: UnboundedReceiver<Wakeup>) -> io::Result<ExitInfo> {
        loop {
            self.sync_background_readers();

            if let Some(wakeup) = self.wait_for_wakeup(&mut received).await?
                && let Some(exit) = self.handle(wakeup)?
            {
                return Ok(exit);
            }
            for _ in 0..MAX_BATCH {
                let Ok(wakeup) = received.try_recv() else { break };
                if let Some(exit) = self.handle(wakeup)? {
                    return Ok(exit);
                }
            }

            self.draw_if_due()?;
        }
    }

    /// Waits for a wake-up until the next frame or tick is due. If none comes while a toast is shown, it returns a tick.
    /// It fails if the terminal is gone.
    async fn wait_for_wakeup(&self, received: &mut UnboundedReceiver<Wakeup>) -> io::Result<Option<Wakeup>> {
        let is_idle = self.freshness == Freshness::UpToDate;
        let deadline = if is_idle { Instant::now() + TICK_INTERVAL } else { self.next_frame };
        if let Ok(Some(wakeup)) = timeout_at(deadline.into(), received.recv()).await {
            return Ok(Some(wakeup));
        }

        if is_idle && !is_connected() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if self.workbench.state.toast.is_some() {
            return Ok(Some(Wakeup::Message(Message::Tick)));
        }
        Ok(None)
    }

    fn draw_if_due(&mut self) -> io::Result<()> {
        let interval = match self.freshness {
            Freshness::Awaited => {
                self.draw()?;
                MIN_FRAME_INTERVAL
            }
            Freshness::Stale if Instant::now() >= self.next_frame => {
                let byte_count = self.draw()?;
                let time_to_send = Duration::from_secs_f64(byte_count as f64 / BYTES_PER_SECOND);
                MIN_FRAME_INTERVAL.max(time_to_send)
            }
            Freshness::Stale | Freshness::UpToDate => return Ok(()),
        };

        self.next_frame = Instant::now() + interval;
        self.freshness = Freshness::UpToDate;
        Ok(())
    }

    /// Draws the state, and returns the number of bytes written to the terminal.
    fn draw(&mut self) -> io::Result<usize> {
        let mut frame = Buffer::empty(self.workbench.screen.area());
        self.click_targets = view::draw(&self.workbench.state, &mut frame);
        self.workbench.screen.show(frame)
    }

    /// Points the file watcher and the follower thread at the files that the state needs now.
    fn sync_background_readers(&mut self) {
        self.watcher.sync(&self.workbench.state, self.on_files_changed());

        let query = self.workbench.state.run_query();
        if query == self.last_query {
            return;
        }
        let sent = self.follower.send(query.clone());
        if sent.is_ok() {
            self.last_query = query;
        }
    }

    /// A callback for the file watcher that wakes this loop.
    fn on_files_changed(&self) -> impl Fn(Vec<PathBuf>) + Send + use<> {
        let wakeups = self.workbench.wakeups.clone();
        move |changed| {
            let _ = wakeups.send(Wakeup::FilesChanged(changed));
        }
    }

    /// Whether the user is waiting to see what comes of this wake-up.
    fn answers_user(&self, wakeup: &Wakeup) -> bool {
        match wakeup {
            Wakeup::Message(Message::Input(_)) | Wakeup::Signal(_) | Wakeup::FilesChanged(_) => true,
            Wakeup::Worker(_, Incoming::Event(Event::Preview(_))) => true,
            // A page that scrolling or sorting has asked for answers the user too.
            Wakeup::Worker(_, Incoming::Event(Event::Results(page))) => {
                let last_page = self.workbench.state.worker.results.as_ref();
                last_page.is_none_or(|last| last.request != page.request)
            }
            _ => false,
        }
    }

    /// Turns a wake-up into messages, and applies them. `Some` ends the loop.
    fn handle(&mut self, wakeup: Wakeup) -> io::Result<Option<ExitInfo>> {
        if self.answers_user(&wakeup) {
            self.freshness = Freshness::Awaited;
        } else if self.freshness == Freshness::UpToDate {
            self.freshness = Freshness::Stale;
        }

        let mut messages = VecDeque::new();
        match wakeup {
            Wakeup::Message(message) => messages.push_back(message),
            Wakeup::Worker(connection_number, incoming) => {
                let is_present_connection = connection_number == self.workbench.connection_count;
                if is_present_connection {
                    messages.push_back(Message::Worker(incoming));
                }
            }
            Wakeup::FilesChanged(files) => {
                self.watcher.add_new_data_files(&self.workbench.state, self.on_files_changed());
                messages.extend(self.watcher.reload(&self.workbench.state, &files));
            }
            Wakeup::Signal(libc::SIGTSTP) => effects::suspend(&mut self.workbench.screen)?,
            Wakeup::Signal(libc::SIGWINCH) => {
                let area = self.workbench.screen.area();
                let resize = crossterm::event::Event::Resize(area.width, area.height);
                messages.push_back(Message::Input(resize));
            }
            Wakeup::Signal(signal) => return Ok(Some(ExitInfo { message: None, signal: Some(signal) })),
        }
        self.apply(messages)
    }

    /// Runs `update` on the messages, and on every message that their effects answer with. `Some` ends the loop.
    fn apply(&mut self, mut messages: VecDeque<Message>) -> io::Result<Option<ExitInfo>> {
        while let Some(message) = messages.pop_front() {
            self.workbench.state.now = Instant::now();
            for effect in update(&mut self.workbench.state, message, &self.click_targets) {
                if let Effect::Quit(exit) = effect {
                    return Ok(Some(exit));
                }
                if let Some(answer) = effects::execute(&mut self.workbench, effect)? {
                    messages.push_back(answer);
                }
            }
        }
        Ok(None)
    }
}
