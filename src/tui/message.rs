//! The types that pass between `update` and the runtime: a `Message` goes into `update`, and `Effect`s come out.
//!
//! `update` does no input or output. When it needs an answer from the disk, it returns an effect, and the runtime
//! answers with a message before it handles anything else.
//!
//! The follower thread is the one that polls the run folders and the queue.

use std::path::PathBuf;

use super::{
    curves::Curves,
    dialog::{Dialog, PathUse, PickerItem},
    options::ExitInfo,
    state::RunFiles,
    theme::Theme,
};
use crate::{
    config::{Experiment, Mix, MixName, Setting},
    engine::{
        Incoming,
        protocol::{Command, Scored},
    },
    error::Result,
    eval::Side,
    export::Format,
    queue::{Entry, StopAt},
    runs::{ListedRun, Record},
};

/// Something that has happened. It is the only input of `update`.
pub enum Message {
    /// A key, a paste, the mouse or a resize.
    Input(crossterm::event::Event),
    /// An event from the worker, or the start or the end of the connection to it.
    Worker(Incoming),
    /// The follower thread has read something new from the run folders.
    Runs(RunUpdate),
    /// The config files were read again, because they or the data files changed.
    ConfigLoaded(Box<Result<Experiment>>),
    /// mix.yaml was read again. `None` means that there is no such file.
    MixLoaded(Result<Option<Mix>>),
    /// A theme was read, because the user chose it or its file changed.
    ThemeLoaded(Result<Theme>),
    /// The answer to [`Effect::SaveMix`], with the mix that was written.
    MixSaved(Result<Mix>),
    /// The answer to [`Effect::SaveNamedMix`], with where the mix that had the name is kept, if there was one.
    NamedMixSaved(MixName, Option<PathBuf>),
    /// The answer to [`Effect::ReadNamedMix`] for the Mixer.
    NamedMixLoaded(Box<Mix>),
    /// The answer to [`Effect::AppendRow`], with the file's name and the row that was written.
    RowAppended(&'static str, Result<serde_json::Value>),
    /// An answer to [`Effect::ResolvePath`]: an absolute path or a hub id.
    PathResolved(PathUse, String),
    /// An answer to [`Effect::ResolvePath`]: a mix file's contents, for this side of the Results view.
    MixChosen(Side, Scored),
    /// The answer to [`Effect::CompletePath`].
    PathsCompleted(Vec<String>),
    /// The answer to [`Effect::Enqueue`], which may come later: how many runs were added.
    Enqueued(Result<usize>),
    /// The answer to [`Effect::ResolveExportPath`].
    ExportPathResolved(Format, PathBuf),
    /// The answer to [`Effect::ResolveLiveEdit`]: the run's config with the edit, or `None` if that is not valid.
    LiveEditResolved(LiveEdit, Option<Box<Experiment>>),
    /// The answer to [`Effect::FindLocalWorker`], if there is such a worker: its socket.
    LocalWorkerFound(PathBuf),
    /// An effect has a dialog for the user, such as an error or a list of checkpoints.
    ShowDialog(Dialog),
    /// The worker exited normally with its run, so a new one can be started without telling the user.
    Reconnect,
    /// Time has passed, so the toast may have expired.
    Tick,
}

/// Work that `update` asks the runtime to do, because it needs a file, a socket or the terminal.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Send a command to the worker.
    Send(Command),
    /// Connect to the worker at this socket. With `None`, connect to the experiment's own, starting it if need be.
    Connect(Option<PathBuf>),
    /// Find out whether this run is being trained by a worker on this host.
    FindLocalWorker(Box<Record>),
    /// Read the record of the run that a lost worker was training, and tell the user the `cause` and what is safe.
    ReportWorkerLost {
        run: Option<PathBuf>,
        cause: String,
        /// The worker was due to exit with its run, so the user is told only if the run was cut off.
        exit_expected: bool,
    },
    /// Write this mix to the experiment's mix.yaml.
    SaveMix(Box<Mix>),
    /// Save this mix under a name.
    SaveNamedMix(MixName, Box<Mix>),
    /// Show a picker of the experiment's named mixes.
    PickNamedMix,
    /// Read the mix of this name, for one side of the Results view or else for the Mixer.
    ReadNamedMix(MixName, Option<Side>),
    /// Write the experiment that fuses the adapters of this mix. A dialog follows when that is done.
    Fuse(Box<Mix>),
    /// Append a row to the file of this name in the experiment's folder.
    AppendRow(&'static str, serde_json::Value),
    /// Ask the worker to serve on this port, with the API key that the environment has, if any.
    Serve(u16),
    /// Show a picker of the checkpoints of one run, or of all runs, after the items `first`.
    PickCheckpoint {
        run: Option<PathBuf>,
        path_use: PathUse,
        first: Vec<PickerItem>,
    },
    /// Decide whether this text names a local file, another experiment or a hub repository.
    ResolvePath(PathUse, String),
    /// List the paths that begin with this text.
    CompletePath(String),
    /// Queue the present config, or with `axes` a grid over it.
    Enqueue {
        axes: Vec<String>,
        /// The worse half of the grid's runs is dropped at each of these points.
        halve_at: Vec<StopAt>,
    },
    /// Move the run in this folder this many places later in the queue.
    MoveQueued(PathBuf, isize),
    CancelQueued(PathBuf),
    /// Ask where to export, suggesting a path that does not exist yet.
    AskExportPath(Format),
    /// Make the path that the user typed for an export absolute.
    ResolveExportPath(Format, String),
    /// Apply an edit to a copy of the run's config. That resolves the config's paths, which reads the disk.
    ResolveLiveEdit(LiveEdit),
    /// Stop a run that another process trains, by writing the stop file in its folder.
    StopViaFile(PathBuf),
    /// Open the user's editor at `problem` if that is in one of the experiment's own files, or else at `selected`.
    OpenEditor {
        problem: Option<FileLocation>,
        selected: FileLocation,
    },
    /// Open the user's editor at a row of a data file.
    EditRow(PathBuf, usize),
    /// Read the theme that has this name or path.
    LoadTheme(String),
    /// Write the example that needs no download, and open it in place of the present experiment.
    OpenOfflineExample,
    /// Give the terminal to the shell and stop the process, as Ctrl-Z does.
    Suspend,
    /// Write the next frame in full.
    Redraw,
    /// Leave the event loop.
    Quit(ExitInfo),
}

/// A place at which to open the editor.
#[derive(Clone, Debug, PartialEq)]
pub struct FileLocation {
    pub file: PathBuf,
    /// It counts from 1.
    pub line: Option<usize>,
}

/// New values for config keys that can change while a run trains.
#[derive(Clone, Debug, PartialEq)]
pub struct LiveEdit {
    pub settings: Vec<Setting>,
    /// The values come from a config file that was just saved, and not from the Config view's apply key.
    pub is_from_reload: bool,
}

/// What the follower thread should keep reading from the run folders.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunQuery {
    /// The runs whose curves are wanted.
    pub curves: Vec<PathBuf>,
    /// A run whose run.json is wanted, because no connected worker reports on it.
    pub record: Option<PathBuf>,
    /// A folder whose runs are to be listed.
    pub list: Option<PathBuf>,
    /// A folder of runs whose queue is to be read, and kept going.
    pub queue: Option<PathBuf>,
    /// A number that changes as the worker's run advances. A changed query makes the thread read at once.
    pub step: usize,
}

/// Something new that the follower thread has read.
pub enum RunUpdate {
    /// A run's folder, and its curves so far.
    Curves(PathBuf, Box<Curves>),
    /// A run's folder, and what has been read from it.
    Files(PathBuf, Box<RunFiles>),
    /// Every readable run in the folder of runs.
    List(Vec<ListedRun>),
    /// The queue's entries, and the host that trains them if that is not this one.
    Queue { entries: Vec<Entry>, host: Option<String> },
}
