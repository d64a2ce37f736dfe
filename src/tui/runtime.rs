//! The event loop, and the effects.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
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
    Offline, Opening, Parting, Theme,
    dialog::{Deed, Dialog, Item},
    follow::{Interest, follow},
    state::{Followed, Link, State},
    terminal::Screen,
    update::{Effect, Message, update},
    view::{self, Hits},
};
use crate::{
    adapter::file::checkpoints,
    config::{Experiment, Mix, Watch},
    engine::{
        Connection, Incoming, Socket,
        protocol::{Command, Event, Launch},
    },
    error::{Error, Result},
    files::file_name,
    text::{figure, near},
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
    connection: (u64, Option<Connection>),
    follower: (Interest, mpsc::Sender<Interest>),
    watch: (Vec<PathBuf>, Option<Watch>),
    offline: Option<Offline>,
}

pub fn run(opening: Opening) -> Result<Parting> {
    let lost = |error| Error::failure(format!("the terminal cannot be used: {error}"));
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?.block_on(async {
        let (wakes, received) = unbounded_channel();
        for number in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGTSTP] {
            let (mut arrivals, wakes) = (signal(SignalKind::from_raw(number)).map_err(Error::failure)?, wakes.clone());
            tokio::spawn(async move {
                while arrivals.recv().await.is_some() && wakes.send(Wake::Signal(number)).is_ok() {}
            });
        }
        let (keys, found) = (wakes.clone(), wakes.clone());
        let screen = Screen::open(move |event| drop(keys.send(Wake::Message(Message::Input(event))))).map_err(lost)?;
        let follower = (Interest::default(), follow(move |news| drop(found.send(Wake::Message(Message::Found(news))))));
        let Opening { experiment, mix, insists, run, theme, offline } = opening;
        let state = State::new(experiment, mix, theme, std::process::id().into());
        let mut runtime = Runtime {
            state,
            screen,
            hits: Hits::new(),
            wakes,
            connection: (0, None),
            follower,
            watch: (Vec::new(), None),
            offline,
        };
        runtime.draw().map_err(lost)?;
        runtime.begin(run, insists);
        // A terminal that cannot be written to has hung up.
        let parting = runtime.turn(received).await.unwrap_or(Parting { words: None, signal: Some(libc::SIGHUP) });
        runtime.connection.1.take().into_iter().for_each(Connection::close);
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
        (state.followed, state.loads_at_once) =
            (shown.map(|(run, _)| Followed { run: run.clone(), record: None }), running.is_none());
        (state.can_go_offline, state.link) = (self.offline.is_some(), Link::Joining { own: socket.is_none(), insists });
        state.history.saved = state.experiment.saved_mix().ok().flatten();
        let configure = Command::Configure {
            experiment: state.experiment.clone().into(),
            live: Vec::new(),
            load: state.loads_at_once,
        };
        self.join(socket);
        self.connection.1.iter().for_each(|connection| connection.send(configure.clone()));
    }

    async fn turn(&mut self, mut received: UnboundedReceiver<Wake>) -> std::io::Result<Parting> {
        let (mut next_frame, mut is_dirty) = (Instant::now(), true);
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
                (next_frame, is_dirty) = (Instant::now() + if is_urgent { FRAME } else { FRAME.max(spent) }, false);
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
        let (experiment, interest) = (&self.state.experiment, self.state.interest());
        let files = [experiment.watched(), vec![experiment.mix_file()], self.state.theme.files.clone()].concat();
        if files != self.watch.0 {
            let wakes = self.wakes.clone();
            self.watch =
                (files.clone(), Some(Watch::new(files, move |changed| drop(wakes.send(Wake::Changed(changed))))));
        }
        if interest != self.follower.0 && self.follower.1.send(interest.clone()).is_ok() {
            self.follower.0 = interest;
        }
    }

    fn handle(&mut self, wake: Wake) -> std::io::Result<Option<Parting>> {
        let mut messages: VecDeque<_> = match wake {
            Wake::Message(message) => [message].into(),
            Wake::Worker(number, incoming) => {
                (number == self.connection.0).then_some(Message::Worker(incoming)).into_iter().collect()
            }
            Wake::Changed(files) => self.reload(&files),
            Wake::Signal(libc::SIGTSTP) => return self.bring_about(Effect::Suspend).map(|_| None),
            Wake::Signal(signal) => return Ok(Some(Parting { words: None, signal: Some(signal) })),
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
        let (State { experiment, theme, .. }, among) =
            (&self.state, |own: &[PathBuf]| own.iter().any(|file| files.contains(file)));
        let config = among(&experiment.watched()).then(|| Message::Config(experiment.reload().into()));
        let mix = among(&[experiment.mix_file()]).then(|| Message::Mix(experiment.saved_mix()));
        config
            .into_iter()
            .chain(mix)
            .chain(among(&theme.files).then(|| Message::Theme(Theme::load(&theme.name))))
            .collect()
    }

    fn join(&mut self, socket: Option<PathBuf>) {
        let (number, wakes, is_own) = (self.connection.0 + 1, self.wakes.clone(), socket.is_none());
        let hear = move |incoming| drop(wakes.send(Wake::Worker(number, incoming)));
        let socket = socket.map_or_else(|| Socket::of(&self.state.experiment), |path| Ok(Socket(path)));
        self.connection = (
            number,
            socket
                .map_err(|error| hear(Incoming::Lost(error)))
                .ok()
                .map(|socket| Connection::open(socket, is_own, hear)),
        );
    }

    fn bring_about(&mut self, effect: Effect) -> std::io::Result<Option<Message>> {
        let failed = |title, error: Error| Message::Show(Dialog::error(title, error, Vec::new()));
        let experiment = &self.state.experiment;
        match effect {
            Effect::Send(command) => self.connection.1.iter().for_each(|connection| connection.send(command.clone())),
            Effect::Join(socket) => self.join(socket),
            Effect::Autopsy(run, cause) => return Ok(Some(Message::Show(autopsy(run, &cause)))),
            Effect::SaveMix(mix) => {
                return Ok(Some(Message::Saved(mix.save(&experiment.mix_file(), &experiment.root).map(|()| mix))));
            }
            Effect::Offer { run, branch } => return Ok(Some(Message::Show(offer(experiment, run.as_deref(), branch)))),
            Effect::StopByFile(run) => {
                return Ok(folder::request_stop(&run).err().map(|error| failed("The run was not stopped", error)));
            }
            Effect::Theme(name) => return Ok(Some(Message::Theme(Theme::load(&name)))),
            Effect::Edit(file) => {
                return Ok(self
                    .screen
                    .lend(|| edit(&file))?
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
        self.state = State::new(experiment, mix, self.state.theme.clone(), self.state.desk.author);
        self.begin(None, false);
    }
}

/// The user's editor may be a command with arguments, so a shell runs it. The file's name is never read as shell.
///
/// Ctrl-Z stops the whole process group, and must stop this process with it or the shell never gets the terminal.
/// Ctrl-C is the editor's alone.
fn edit(file: &Path) -> Result<()> {
    let dispose = |number, action: &libc::sigaction| {
        // SAFETY: all zeros is a valid `sigaction`, and what is installed is the default, the ignoring, or the very
        // handler that was there before.
        unsafe {
            let mut before = std::mem::zeroed();
            libc::sigaction(number, action, &mut before);
            before
        }
    };
    // SAFETY: as above.
    let plain = |handler| libc::sigaction { sa_sigaction: handler, ..unsafe { std::mem::zeroed() } };
    let handlers = [(libc::SIGTSTP, libc::SIG_DFL), (libc::SIGINT, libc::SIG_IGN)]
        .map(|(number, handler)| (number, dispose(number, &plain(handler))));
    let editor =
        ["VISUAL", "EDITOR"].into_iter().find_map(|name| std::env::var(name).ok().filter(|editor| !editor.is_empty()));
    let status = std::process::Command::new("sh")
        .args(["-c", &format!("{} \"$1\"", editor.as_deref().unwrap_or("vi")), "sh"])
        .arg(file)
        .status();
    handlers.iter().for_each(|(number, handler)| _ = dispose(*number, handler));
    let status = status.map_err(Error::failure)?;
    if status.success() {
        Ok(())
    } else {
        Err(Error::failure(format!("it ended with {status}; set EDITOR to your editor's command")))
    }
}

fn autopsy(run: Option<PathBuf>, cause: &str) -> Dialog {
    let unfinished = run
        .and_then(|run| Some((Record::read(&run).ok()?, run)))
        .filter(|(record, _)| record.status != Status::Finished);
    let Some((record, run)) = unfinished else {
        return Dialog::error(
            "The worker is gone",
            format_args!("{cause}\n\nClosing this starts another."),
            Vec::new(),
        );
    };
    let text = format!(
        "{cause}\n\n{} is safe up to step {} of {}, and resumes exactly from there.",
        near(&run),
        record.step,
        record.total_steps
    );
    Dialog::error("The worker is gone", text, vec![('r', "resume", Deed::Send(Command::Launch(Launch::Resume(run))))])
}

/// A picker of one run's checkpoints, or of every run's.
fn offer(experiment: &Experiment, only: Option<&Path>, branch: bool) -> Dialog {
    let runs =
        only.map_or_else(|| folder::list(&experiment.train.output_dir), |run| vec![(run.into(), Record::read(run))]);
    let mut items = Vec::new();
    for (run, record) in runs.into_iter().filter_map(|(run, record)| Some((run, record.ok()?))) {
        let item = |label: String, detail: String, path: PathBuf| {
            let deed = if branch {
                Deed::Send(Command::Launch(Launch::New { from: Some(path), ignore_memory: false }))
            } else {
                Deed::Add(path.to_string_lossy().into())
            };
            Item { label, detail, deed }
        };
        let (saved, best) = (
            checkpoints(&run).unwrap_or_default(),
            record.best.map(|best| format!("best: {} {}", best.metric.name(), figure(best.value))),
        );
        items.extend((!saved.is_empty()).then(|| item(file_name(&run), best.unwrap_or("newest".into()), run.clone())));
        items.extend(
            saved
                .into_iter()
                .rev()
                .map(|(step, path)| item(format!("{} · step {step}", file_name(&run)), String::new(), path)),
        );
    }
    Dialog::pick(if branch { "Start a new run from" } else { "Add an adapter" }, items, !branch)
}
