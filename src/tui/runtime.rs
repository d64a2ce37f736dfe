//! The event loop, and the effects.

use std::{
    collections::{BTreeSet, VecDeque},
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

use ratatui::buffer::Buffer;
use rustix::process::{Signal, getpid, kill_process};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};

use super::{
    ExitInfo, Offline, StartOptions, Theme,
    dialog::Dialog,
    editor::edit,
    follow::{Interest, follow},
    offers::{autopsy, offer},
    state::{Followed, Link, State},
    terminal::Screen,
    update::{Effect, Message, update},
    view::{self, Hits},
};
use crate::{
    config::{Experiment, Mix, Watch},
    data::own_files,
    engine::{
        Connection, Incoming, Socket,
        protocol::{Command, Event},
    },
    error::{Error, Result},
    train::folder::{self, Record, Status},
};

/// Frames that no key asked for keep to this many bytes a second, and come no faster than this.
const BYTES_PER_SECOND: f64 = 7000.0;
const FRAME: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_secs(1);

enum Wake {
    Message(Message),
    /// From the connection of this number, which may have been replaced since.
    Worker(u64, Incoming),
    Changed(Vec<PathBuf>),
    Signal(i32),
}

struct Runtime {
    state: State,
    screen: Screen,
    hits: Hits,
    wakes: UnboundedSender<Wake>,
    connection: Option<Connection>,
    /// How many connections there have been.
    connections: u64,
    follower: mpsc::Sender<Interest>,
    /// What the follower was last sent.
    interest: Interest,
    watch: Option<Watch>,
    /// Its files, and the `data_dir` whose files it has too.
    watched: (Vec<PathBuf>, Option<PathBuf>),
    /// Those that have gone stay here, since they may come back.
    data_files: BTreeSet<PathBuf>,
    offline: Option<Offline>,
}

pub fn run(opening: StartOptions) -> Result<ExitInfo> {
    let lost = |error| Error::failure(format!("the terminal cannot be used: {error}"));
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?.block_on(async {
        let (wakes, received) = unbounded_channel();
        for number in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGTSTP] {
            let mut arrivals = signal(SignalKind::from_raw(number)).map_err(Error::failure)?;
            let wakes = wakes.clone();
            tokio::spawn(async move {
                while arrivals.recv().await.is_some() && wakes.send(Wake::Signal(number)).is_ok() {}
            });
        }
        let (keys, found) = (wakes.clone(), wakes.clone());
        let screen = Screen::open(move |event| drop(keys.send(Wake::Message(Message::Input(event))))).map_err(lost)?;
        let follower = follow(move |news| drop(found.send(Wake::Message(Message::Found(news)))));
        let StartOptions { experiment, mix, insists, run, theme, offline } = opening;
        let state = State::new(experiment, mix, theme, std::process::id().into());
        let mut runtime = Runtime {
            state,
            screen,
            hits: Hits::new(),
            wakes,
            connection: None,
            connections: 0,
            follower,
            interest: Interest::default(),
            watch: None,
            watched: Default::default(),
            data_files: BTreeSet::new(),
            offline,
        };
        runtime.draw().map_err(lost)?;
        runtime.begin(run, insists);
        // A terminal that cannot be written to has hung up.
        let parting = runtime.turn(received).await.unwrap_or(ExitInfo { words: None, signal: Some(libc::SIGHUP) });
        if let Some(connection) = runtime.connection.take() {
            connection.close();
        }
        Ok(parting)
    })
}

impl Runtime {
    /// Shows `run`, or else the experiment's newest, and joins its worker if it has one on this host.
    fn begin(&mut self, run: Option<PathBuf>, insists: bool) {
        let state = &mut self.state;
        let runs = match run {
            Some(run) => Record::read(&run).map(|record| (run, record)).into_iter().collect(),
            None => state.experiment.file().map(|_| folder::runs_of(&state.experiment)).unwrap_or_default(),
        };
        let shown = runs.iter().find(|(_, record)| record.status == Status::Running).or(runs.first());
        let running =
            shown.filter(|(_, record)| record.status == Status::Running).and_then(|(_, record)| record.worker.as_ref());
        let socket = running.filter(|worker| worker.is_here()).and_then(|worker| worker.socket.clone());
        // Only looking at a run that is elsewhere is no reason to take memory here.
        state.followed = shown.map(|(run, _)| Followed { run: run.clone(), record: None });
        state.loads_at_once = running.is_none();
        state.can_go_offline = self.offline.is_some();
        state.link = Link::Joining { own: socket.is_none(), insists };
        state.history.saved = state.experiment.saved_mix().ok().flatten();
        let configure = Command::Configure {
            experiment: state.experiment.clone().into(),
            live: Vec::new(),
            load: state.loads_at_once,
        };
        self.join(socket);
        self.send(configure);
    }

    async fn turn(&mut self, mut received: UnboundedReceiver<Wake>) -> std::io::Result<ExitInfo> {
        let mut next_frame = Instant::now();
        let mut is_dirty = true;
        loop {
            self.keep_watch();
            let deadline = if is_dirty { next_frame } else { Instant::now() + TICK };
            let first = tokio::time::timeout_at(deadline.into(), received.recv()).await.ok().flatten();
            if first.is_none() && !is_dirty && !self.screen.is_there() {
                return Err(std::io::ErrorKind::BrokenPipe.into());
            }
            let tick = (first.is_none() && self.state.toast.is_some()).then_some(Wake::Message(Message::Tick));
            let mut is_urgent = false;
            for wake in first.into_iter().chain(tick).chain(std::iter::from_fn(|| received.try_recv().ok()).take(256)) {
                is_urgent |= matches!(
                    wake,
                    Wake::Message(Message::Input(_))
                        | Wake::Changed(_)
                        | Wake::Worker(_, Incoming::Event(Event::Preview(_)))
                );
                is_dirty = true;
                if let Some(parting) = self.handle(wake)? {
                    return Ok(parting);
                }
            }
            if is_dirty && (is_urgent || Instant::now() >= next_frame) {
                let spent = Duration::from_secs_f64(self.draw()? as f64 / BYTES_PER_SECOND);
                next_frame = Instant::now() + if is_urgent { FRAME } else { FRAME.max(spent) };
                is_dirty = false;
            }
        }
    }

    fn draw(&mut self) -> std::io::Result<usize> {
        let mut frame = Buffer::empty(self.screen.area());
        self.hits = view::draw(&self.state, &mut frame);
        self.screen.show(frame)
    }

    /// Points the watcher and the follower at what the state needs now.
    fn keep_watch(&mut self) {
        let experiment = &self.state.experiment;
        let interest = self.state.interest();
        let files = [experiment.watched(), vec![experiment.mix_file()], self.state.theme.files.clone()].concat();
        let wanted = (files, experiment.train.data_dir.clone());
        if wanted != self.watched {
            self.watched = wanted;
            self.data_files.clear();
            self.watch = None;
            self.watch_files();
        }
        if interest != self.interest && self.follower.send(interest.clone()).is_ok() {
            self.interest = interest;
        }
    }

    /// Starts the watcher, or starts it again if there are data files that it lacks.
    fn watch_files(&mut self) {
        let known = self.data_files.len();
        self.data_files.extend(own_files(&self.state.experiment));
        if self.watch.is_none() || self.data_files.len() > known {
            let wakes = self.wakes.clone();
            let files = self.watched.0.iter().chain(&self.data_files).cloned().collect();
            self.watch = Some(Watch::new(files, move |changed| drop(wakes.send(Wake::Changed(changed)))));
        }
    }

    fn handle(&mut self, wake: Wake) -> std::io::Result<Option<ExitInfo>> {
        let mut messages: VecDeque<_> = match wake {
            Wake::Message(message) => [message].into(),
            Wake::Worker(number, incoming) => {
                (number == self.connections).then_some(Message::Worker(incoming)).into_iter().collect()
            }
            Wake::Changed(files) => {
                self.watch_files();
                self.reload(&files)
            }
            Wake::Signal(libc::SIGTSTP) => return self.bring_about(Effect::Suspend).map(|_| None),
            Wake::Signal(signal) => return Ok(Some(ExitInfo { words: None, signal: Some(signal) })),
        };
        while let Some(message) = messages.pop_front() {
            self.state.now = Instant::now();
            for effect in update(&mut self.state, message, &self.hits) {
                match effect {
                    Effect::Quit(parting) => return Ok(Some(parting)),
                    effect => messages.extend(self.bring_about(effect)?),
                }
            }
        }
        Ok(None)
    }

    fn reload(&self, files: &[PathBuf]) -> VecDeque<Message> {
        let State { experiment, theme, .. } = &self.state;
        let among = |own: &[PathBuf]| own.iter().any(|file| files.contains(file));
        let config = (among(&experiment.watched()) || files.iter().any(|file| self.data_files.contains(file)))
            .then(|| Message::Config(experiment.reload().into()));
        let mix = among(&[experiment.mix_file()]).then(|| Message::Mix(experiment.saved_mix()));
        config
            .into_iter()
            .chain(mix)
            .chain(among(&theme.files).then(|| Message::Theme(Theme::load(&theme.name))))
            .collect()
    }

    fn join(&mut self, socket: Option<PathBuf>) {
        self.connections += 1;
        let number = self.connections;
        let wakes = self.wakes.clone();
        let is_own = socket.is_none();
        let hear = move |incoming| drop(wakes.send(Wake::Worker(number, incoming)));
        let socket = socket.map_or_else(|| Socket::of(&self.state.experiment), |path| Ok(Socket(path)));
        self.connection = match socket {
            Ok(socket) => Some(Connection::open(socket, is_own, hear)),
            Err(error) => {
                hear(Incoming::Lost(error));
                None
            }
        };
    }

    fn send(&self, command: Command) {
        if let Some(connection) = &self.connection {
            connection.send(command);
        }
    }

    fn bring_about(&mut self, effect: Effect) -> std::io::Result<Option<Message>> {
        let failed = |title, error: Error| Message::Show(Dialog::error(title, error, Vec::new()));
        let experiment = &self.state.experiment;
        match effect {
            Effect::Send(command) => self.send(command),
            Effect::Join(socket) => self.join(socket),
            Effect::Autopsy { run, cause, may_end } => {
                return Ok(Some(autopsy(run, &cause, may_end).map_or(Message::Rejoin, Message::Show)));
            }
            Effect::SaveMix(mix) => {
                return Ok(Some(Message::Saved(mix.save(&experiment.mix_file(), &experiment.root).map(|()| mix))));
            }
            Effect::Offer { run, branch } => return Ok(Some(Message::Show(offer(experiment, run.as_deref(), branch)))),
            Effect::StopByFile(run) => {
                return Ok(folder::request_stop(&run).err().map(|error| failed("The run was not stopped", error)));
            }
            Effect::Theme(name) => return Ok(Some(Message::Theme(Theme::load(&name)))),
            Effect::Edit(file, line) => {
                return Ok(self
                    .screen
                    .lend(|| edit(&file, line))?
                    .err()
                    .map(|error| failed("The editor did not run", error)));
            }
            Effect::Offline => {
                return Ok(self
                    .offline
                    .take()
                    .map(|make| make().map(|made| self.switch(made)))
                    .and_then(Result::err)
                    .map(|error| failed("The example did not open", error)));
            }
            Effect::Suspend => self.screen.lend(|| _ = kill_process(getpid(), Signal::STOP))?,
            Effect::Redraw => self.screen.forget(),
            Effect::Quit(_) => {}
        }
        Ok(None)
    }

    fn switch(&mut self, (experiment, mix): (Experiment, Mix)) {
        self.state = State::new(experiment, mix, self.state.theme.clone(), self.state.mixer_state.author);
        self.begin(None, false);
    }
}
