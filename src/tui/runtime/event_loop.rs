//! The event loop, which waits for wake-ups, passes them to `update` as messages, and draws.
//!
//! Input, the worker, the file watcher, the run follower and signals all send to one channel. A frame that answers the
//! user is drawn at once. Other frames are rate-limited by their size, so that a run stays watchable over a slow link.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

use ratatui::buffer::Buffer;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
};

use super::{
    effects, follower,
    session::{Session, Wakeup},
    terminal::{Screen, is_connected},
    watcher::FileWatcher,
};
use crate::{
    engine::{Incoming, protocol::Event},
    error::{Error, Result},
    tui::{
        click::ClickTargets,
        message::{Effect, Message, RunQuery},
        options::{ExitInfo, StartOptions},
        state::State,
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

/// A session, with what the loop needs to draw it and to feed it from files.
struct EventLoop {
    session: Session,
    /// What a click on each part of the last frame means.
    click_targets: ClickTargets,
    /// Tells the follower thread which runs to read.
    follower: mpsc::Sender<RunQuery>,
    /// What the follower thread was last asked for.
    query: RunQuery,
    watcher: FileWatcher,
}

/// Takes over the terminal, and runs the workbench until the user quits or a signal ends it.
pub fn run(options: StartOptions) -> Result<ExitInfo> {
    let lost = |error| Error::failure(format!("the terminal cannot be used: {error}"));
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?.block_on(async {
        let (wakeups, received) = unbounded_channel();
        for number in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH] {
            let mut arrivals = signal(SignalKind::from_raw(number)).map_err(Error::failure)?;
            let wakeups = wakeups.clone();
            tokio::spawn(async move {
                while arrivals.recv().await.is_some() && wakeups.send(Wakeup::Signal(number)).is_ok() {}
            });
        }
        let (keys, found) = (wakeups.clone(), wakeups.clone());
        let screen = Screen::open(move |event| {
            drop(keys.send(event.map_or(Wakeup::Signal(libc::SIGHUP), |event| Wakeup::Message(Message::Input(event)))))
        })
        .map_err(lost)?;
        let follower = follower::spawn(move |event| drop(found.send(Wakeup::Message(Message::Runs(event)))));
        let StartOptions { experiment, mix, overrides_shared_mix, run, theme, offline } = options;
        let state = State::new(experiment, mix, theme, std::process::id().into());
        let session = Session { state, screen, wakeups, connection: None, connection_count: 0, offline };
        let mut event_loop = EventLoop {
            session,
            click_targets: ClickTargets::new(),
            follower,
            query: RunQuery::default(),
            watcher: FileWatcher::default(),
        };
        event_loop.draw().map_err(lost)?;
        event_loop.session.open_experiment(run, overrides_shared_mix);
        // A terminal that cannot be written to has hung up.
        let exit =
            event_loop.run_until_exit(received).await.unwrap_or(ExitInfo { message: None, signal: Some(libc::SIGHUP) });
        if let Some(connection) = event_loop.session.connection.take() {
            connection.close();
        }
        Ok(exit)
    })
}

impl EventLoop {
    /// Handles wake-ups in batches, drawing after each batch if a frame is due. It fails if the terminal is gone.
    async fn run_until_exit(&mut self, mut received: UnboundedReceiver<Wakeup>) -> std::io::Result<ExitInfo> {
        let mut next_frame = Instant::now();
        let mut is_dirty = true;
        loop {
            self.sync_background_readers();
            let deadline = if is_dirty { next_frame } else { Instant::now() + TICK_INTERVAL };
            let first = tokio::time::timeout_at(deadline.into(), received.recv()).await.ok().flatten();
            if first.is_none() && !is_dirty && !is_connected() {
                return Err(std::io::ErrorKind::BrokenPipe.into());
            }
            let tick =
                (first.is_none() && self.session.state.toast.is_some()).then_some(Wakeup::Message(Message::Tick));
            let mut is_urgent = false;
            for wakeup in first.into_iter().chain(tick).chain(std::iter::from_fn(|| received.try_recv().ok()).take(256))
            {
                is_urgent |= matches!(
                    wakeup,
                    Wakeup::Message(Message::Input(_))
                        | Wakeup::Signal(_)
                        | Wakeup::FilesChanged(_)
                        | Wakeup::Worker(_, Incoming::Event(Event::Preview(_)))
                );
                // A page that scrolling or sorting has asked for answers the user too.
                is_urgent |= matches!(&wakeup, Wakeup::Worker(_, Incoming::Event(Event::Results(page)))
                    if self.session.state.worker.results.as_ref().is_none_or(|last| last.request != page.request));
                is_dirty = true;
                if let Some(exit) = self.handle(wakeup)? {
                    return Ok(exit);
                }
            }
            if is_dirty && (is_urgent || Instant::now() >= next_frame) {
                let spent = Duration::from_secs_f64(self.draw()? as f64 / BYTES_PER_SECOND);
                next_frame =
                    Instant::now() + if is_urgent { MIN_FRAME_INTERVAL } else { MIN_FRAME_INTERVAL.max(spent) };
                is_dirty = false;
            }
        }
    }

    /// Draws the state, and returns the number of bytes written to the terminal.
    fn draw(&mut self) -> std::io::Result<usize> {
        let mut frame = Buffer::empty(self.session.screen.area());
        self.click_targets = view::draw(&self.session.state, &mut frame);
        self.session.screen.show(frame)
    }

    /// Points the file watcher and the follower thread at the files that the state needs now.
    fn sync_background_readers(&mut self) {
        self.watcher.sync(&self.session.state, self.on_files_changed());
        let query = self.session.state.run_query();
        if query != self.query && self.follower.send(query.clone()).is_ok() {
            self.query = query;
        }
    }

    /// A callback for the file watcher that wakes this loop.
    fn on_files_changed(&self) -> impl Fn(Vec<PathBuf>) + Send + use<> {
        let wakeups = self.session.wakeups.clone();
        move |changed| drop(wakeups.send(Wakeup::FilesChanged(changed)))
    }

    /// Runs `update` on a wake-up and on every message that its effects answer with. `Some` ends the loop.
    fn handle(&mut self, wakeup: Wakeup) -> std::io::Result<Option<ExitInfo>> {
        let mut messages: VecDeque<_> = match wakeup {
            Wakeup::Message(message) => [message].into(),
            Wakeup::Worker(number, incoming) => {
                (number == self.session.connection_count).then_some(Message::Worker(incoming)).into_iter().collect()
            }
            Wakeup::FilesChanged(files) => {
                self.watcher.add_new_data_files(&self.session.state, self.on_files_changed());
                self.watcher.reload(&self.session.state, &files).into()
            }
            Wakeup::Signal(libc::SIGTSTP) => return effects::execute(&mut self.session, Effect::Suspend).map(|_| None),
            Wakeup::Signal(libc::SIGWINCH) => {
                let size = self.session.screen.area();
                [Message::Input(crossterm::event::Event::Resize(size.width, size.height))].into()
            }
            Wakeup::Signal(signal) => return Ok(Some(ExitInfo { message: None, signal: Some(signal) })),
        };
        while let Some(message) = messages.pop_front() {
            self.session.state.now = Instant::now();
            for effect in update(&mut self.session.state, message, &self.click_targets) {
                match effect {
                    Effect::Quit(exit) => return Ok(Some(exit)),
                    effect => messages.extend(effects::execute(&mut self.session, effect)?),
                }
            }
        }
        Ok(None)
    }
}
