//! The state of the workbench, and the values that are derived from it.
//!
//! `update` changes it and `view` reads it. It holds plain data only: no file, socket or tensor.

mod conversation;
mod grid;
mod mix;
mod results;
mod runs;
mod worker;

use std::{
    cell::Cell,
    collections::{HashMap, HashSet, VecDeque},
    path::PathBuf,
    time::Instant,
};

use ratatui::layout::Rect;

use super::{action::View, curves::Curves, dialog::Dialog, theme::Theme};
use crate::{
    config::{Change, Experiment, Mix, ObjectiveName, Selector, Timing, changes},
    engine::protocol::MixerState,
    error::Error,
    queue::Entry,
    report::ProgressReport,
    runs::ListedRun,
};
pub use conversation::{AppendedRow, CHAT_FILE, Conversation, Mode, PAIRS_FILE, Turn, UNSAVED_FILE, editor_with};
pub use grid::SliderDraft;
pub use mix::{MixHistory, SliderMove};
pub use results::{MAX_MODEL_NAME_CHARS, ResultsState};
pub use runs::{FollowedRun, RunFiles, RunOrder};
pub use worker::{ConnectionState, MixOnConnect, WorkerState};

const MAX_MESSAGES: usize = 100;

/// Everything that the workbench knows.
pub struct State {
    /// When the present message arrived. The runtime sets it, so that `update` reads no clock.
    pub now: Instant,
    pub theme: Theme,
    pub view: View,
    /// The open dialogs. The first is on screen, and the others wait their turn.
    pub dialogs: VecDeque<Dialog>,
    pub toast: Option<Toast>,
    /// The recent messages, oldest first, which the `!` key shows.
    pub messages: Vec<String>,
    /// The user chose to stop the run and quit, so the workbench exits when the run has ended.
    pub quitting: bool,
    /// Whether an example that needs no download can be offered after a network error.
    pub has_offline_example: bool,
    /// Whether the worker is to load the weights before anything needs them.
    pub preload_weights: bool,

    /// The config as it was when its files last loaded without an error.
    pub experiment: Experiment,
    /// The error of each watched file that does not load at present.
    pub file_errors: HashMap<WatchedFile, Error>,
    pub connection: ConnectionState,
    pub worker: WorkerState,

    /// The mix, the probe (the prompt that is previewed) and the selected slider. The worker is sent a copy whenever
    /// they change.
    pub mixer_state: MixerState,
    pub history: MixHistory,
    pub slider_draft: SliderDraft,

    pub chat: Conversation,
    pub results: ResultsState,
    /// Whether the reasoning of replies is unfolded, in every view.
    pub shows_reasoning: bool,

    /// A run that is shown from its files, in place of the run of the connected worker.
    pub followed: Option<FollowedRun>,
    /// The curves of the runs on screen, by run folder.
    pub curves: HashMap<PathBuf, Curves>,
    /// The runs in the output folder, or `None` until they have been listed.
    pub runs: Option<Vec<ListedRun>>,
    /// The runs that are marked for comparison in the Runs view.
    pub marked: Vec<PathBuf>,
    pub run_order: RunOrder,
    /// The runs that are queued. The Runs view's cursor goes on into them after the last run.
    pub queue: Vec<Entry>,
    /// The host that trains them, if it is not this one.
    pub queue_host: Option<String>,
    /// The index of the data split that the Data view shows.
    pub split: usize,

    /// The state of each view's list, indexed by [`View`].
    lists: [ListState; View::ALL.len()],
    pub dragging: Option<DraggedSlider>,
}

/// A short message in the footer.
pub struct Toast {
    pub text: String,
    pub shown_at: Instant,
}

/// A slider that is being dragged with the mouse.
#[derive(Clone)]
pub struct DraggedSlider {
    pub slider: Selector,
    /// Where its track is on screen.
    pub track: Rect,
}

/// A kind of file that is reloaded when it is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WatchedFile {
    Config,
    Mix,
    Theme,
}

/// The selection, scrolling, folding and filter of one view's list.
#[derive(Default)]
pub struct ListState {
    pub cursor: usize,
    /// The first row on screen. Drawing updates it, because only drawing knows the height of the list.
    pub top: Cell<usize>,
    /// The ids of the rows that the user has expanded or collapsed, away from their default.
    pub toggled: HashSet<String>,
    pub filter: String,
}

impl State {
    /// The state before a worker is connected. `author` tells this viewer's changes of the mix from other viewers'.
    pub fn new(experiment: Experiment, mix: Mix, theme: Theme, author: u64) -> Self {
        Self {
            now: Instant::now(),
            theme,
            view: if experiment.train_file().is_some() { View::Train } else { View::Mixer },
            dialogs: VecDeque::new(),
            toast: None,
            messages: Vec::new(),
            quitting: false,
            has_offline_example: false,
            preload_weights: true,
            experiment,
            file_errors: HashMap::new(),
            connection: ConnectionState::Lost,
            worker: WorkerState::default(),
            mixer_state: MixerState { mix, author, ..MixerState::default() },
            history: MixHistory::default(),
            slider_draft: SliderDraft::default(),
            // Each viewer's request ids begin at its own number, so that it can tell its replies from other viewers'.
            chat: Conversation { draft: editor_with(""), request_id: author, ..Conversation::default() },
            followed: None,
            curves: HashMap::new(),
            runs: None,
            marked: Vec::new(),
            run_order: RunOrder::Newest,
            queue: Vec::new(),
            queue_host: None,
            results: ResultsState::default(),
            shows_reasoning: false,
            split: 0,
            lists: Default::default(),
            dragging: None,
        }
    }

    /// The list of the view that is showing.
    pub fn list(&self) -> &ListState {
        self.list_of(self.view)
    }

    pub fn list_mut(&mut self) -> &mut ListState {
        self.list_of_mut(self.view)
    }

    pub fn list_of(&self, view: View) -> &ListState {
        &self.lists[view as usize]
    }

    pub fn list_of_mut(&mut self, view: View) -> &mut ListState {
        &mut self.lists[view as usize]
    }

    /// Shows a message in the footer, and keeps it in the list of recent messages.
    pub fn show_toast(&mut self, text: impl ToString) {
        let text = text.to_string();
        self.toast = Some(Toast { text: text.clone(), shown_at: self.now });

        self.messages.push(text);
        let excess = self.messages.len().saturating_sub(MAX_MESSAGES);
        self.messages.drain(..excess);
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.connection, ConnectionState::Connected { .. })
    }

    /// The last config that the worker accepted, or else the one that was loaded from the files.
    pub fn config(&self) -> &Experiment {
        self.worker.accepted.as_ref().unwrap_or(&self.experiment)
    }

    /// The config that the worker's run is using, if that run has not ended. A new slider or a fusion has a train file of its
    /// own, and so has nothing to do with edits of this experiment's.
    pub fn active_run_config(&self) -> Option<&Experiment> {
        self.active_run()?;
        let running = self.worker.run_config.as_ref()?;

        // A resumed run has its own copy of the train file, so another file does not yet mean another experiment.
        let has_other_file = running.train_file() != self.experiment.train_file();
        let config = &self.experiment.train;
        let is_other_slider = running.train.slider.is_some() && running.train.slider != config.slider;
        let is_fusion = running.train.objective == ObjectiveName::Distill && running.train.data_dir != config.data_dir;
        if has_other_file && (is_other_slider || is_fusion) { None } else { Some(running) }
    }

    /// How the files differ from what the run is using.
    pub fn pending_changes(&self) -> Vec<Change> {
        let Some(running) = self.active_run_config() else { return Vec::new() };

        let mut pending = changes(running, self.config());
        // A change that applies at once does not wait for the run.
        pending.retain(|change| change.timing() != Timing::AtOnce);
        if let Some(change) = self.data_change() {
            pending.push(change);
        }
        pending
    }

    /// A change that stands for edited data: the run's data files are the same ones, but their hash differs.
    fn data_change(&self) -> Option<Change> {
        let running = self.active_run_config()?;
        let trained_hash = self.active_run()?.data_hash.as_deref()?;
        let present_hash = self.worker.data.as_ref()?.hash.as_str();

        if trained_hash == present_hash || !use_same_data_files(running, self.config()) {
            return None;
        }
        Some(Change { key: "the data".into(), from: trained_hash.into(), to: present_hash.into() })
    }

    /// Tells the user what a stop means for the worker's run.
    pub fn stop_explanation(&self) -> &'static str {
        if self.data_change().is_some() {
            "It is saved first. The data has changed, and it will resume on the rows that it began with."
        } else {
            "It is saved first, and can be resumed."
        }
    }

    /// The error to show, if there are any: the config's first, then the worker's, the mix's and the theme's.
    pub fn problem(&self) -> Option<&Error> {
        let mix_error = self.file_errors.get(&WatchedFile::Mix);
        let theme_error = self.file_errors.get(&WatchedFile::Theme);
        self.config_problem().or(mix_error).or(theme_error)
    }

    /// Why the config's files do not load, or else why the worker cannot use them.
    pub fn config_problem(&self) -> Option<&Error> {
        self.file_errors.get(&WatchedFile::Config).or(self.worker.problem.as_ref())
    }

    /// The progress of whatever the worker is busy with, other than training.
    pub fn current_progress(&self) -> Option<&ProgressReport> {
        let WorkerState { working, loading, planning, .. } = &self.worker;
        working.as_ref().or(loading.as_ref()).or(planning.as_ref())
    }
}

/// Whether two configs read the same data files. One with `val_rows: 0` reads no validation file.
fn use_same_data_files(a: &Experiment, b: &Experiment) -> bool {
    let skips_validation = |experiment: &Experiment| experiment.train.val_rows == Some(0);
    a.train.data_dir == b.train.data_dir && skips_validation(a) == skips_validation(b)
}
