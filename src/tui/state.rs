//! The state of the workbench, and the values that are derived from it.
//!
//! `update` changes it and `view` reads it. It holds plain data only: no file, socket or tensor.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet, VecDeque},
    path::PathBuf,
    time::Instant,
};

use ratatui::layout::Rect;

use super::{
    action::View,
    conversation::{Conversation, editor_with},
    curves::Curves,
    dialog::Dialog,
    message::RunQuery,
    results::ResultsState,
    theme::Theme,
    worker_state::{ConnectionState, WorkerState},
};
use crate::{
    config::{Change, Experiment, Mix, Selector, Timing, changes},
    engine::protocol::{MixerState, PAGE_ROWS, Phase, ResultsPage, ResultsRequest, RunView, SetLoss},
    error::Error,
    eval::{Listing, ResultRow},
    queue::Entry,
    report::ProgressReport,
    runs::{Record, Status},
};

/// Everything that the workbench knows.
pub struct State {
    /// When the present message arrived. The runtime sets it, so that `update` reads no clock.
    pub now: Instant,
    pub theme: Theme,
    pub view: View,
    /// The open dialogs. The first is on screen, and the others wait their turn.
    pub dialogs: VecDeque<Dialog>,
    /// A short message in the footer, and when it appeared.
    pub toast: Option<(String, Instant)>,
    /// The recent messages, oldest first, which the `!` key shows.
    pub messages: Vec<String>,
    /// The user chose to stop the run and quit, so the workbench exits when the run has ended.
    pub quitting: bool,
    pub has_offline_example: bool,
    /// Whether the worker is to load the weights before anything needs them.
    pub preload_weights: bool,

    /// The config as it was when its files last loaded without an error.
    pub experiment: Experiment,
    /// The error of each watched file that does not load at present.
    pub file_errors: HashMap<WatchedFile, Error>,
    pub connection: ConnectionState,
    pub worker: WorkerState,

    /// The mix, the probe and the selected slider. The worker is sent a copy whenever they change.
    pub mixer_state: MixerState,
    pub history: MixHistory,

    pub chat: Conversation,
    pub results: ResultsState,

    /// A run that is shown from its files, in place of the run of the connected worker.
    pub followed: Option<FollowedRun>,
    /// The curves of the runs on screen, by run folder.
    pub curves: HashMap<PathBuf, Curves>,
    /// The runs in the output folder, or `None` until they have been listed.
    pub runs: Option<Vec<(PathBuf, Record)>>,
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
    pub lists: [ListState; View::ALL.len()],
    /// The slider that is being dragged with the mouse, and where its track is on screen.
    pub dragging: Option<(Selector, Rect)>,
}

/// A kind of file that is reloaded when it is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WatchedFile {
    Config,
    Mix,
    Theme,
}

/// A run that is shown by reading its folder.
pub struct FollowedRun {
    pub run: PathBuf,
    /// Its record and the steps of its checkpoints, once they have been read.
    pub record: Option<(Record, Vec<usize>)>,
}

/// The other versions of the mix: those for undo and redo, the A/B alternative, and the saved one.
#[derive(Default)]
pub struct MixHistory {
    pub undo: Vec<Mix>,
    pub redo: Vec<Mix>,
    /// The slider that was moved last, and when. Moves of one slider in quick succession are undone together.
    pub last_move: Option<(Selector, Instant)>,
    /// Whichever of the mixes A and B is not in use. It is `None` until they are first swapped.
    pub other: Option<Mix>,
    /// The mix in use is B.
    pub on_b: bool,
    /// What mix.yaml holds.
    pub saved: Option<Mix>,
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

/// The column by which the Runs view is sorted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunOrder {
    Newest,
    Best,
    Loss,
    Status,
    Name,
}

impl RunOrder {
    /// The word that the Runs view shows for this order.
    pub fn name(self) -> &'static str {
        match self {
            Self::Newest => "start time",
            Self::Best => "best evaluation",
            Self::Loss => "train loss",
            Self::Status => "status",
            Self::Name => "name",
        }
    }

    /// The order that the sort key switches to.
    pub fn next(self) -> Self {
        match self {
            Self::Newest => Self::Best,
            Self::Best => Self::Loss,
            Self::Loss => Self::Status,
            Self::Status => Self::Name,
            Self::Name => Self::Newest,
        }
    }
}

impl State {
    /// The state before a worker is connected. `author` tells this viewer's changes of the mix from other viewers'.
    pub fn new(experiment: Experiment, mix: Mix, theme: Theme, author: u64) -> Self {
        Self {
            now: Instant::now(),
            theme,
            view: if experiment.file().is_some() { View::Train } else { View::Mixer },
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
            chat: Conversation { draft: editor_with(""), request_id: author, ..Conversation::default() },
            followed: None,
            curves: HashMap::new(),
            runs: None,
            marked: Vec::new(),
            run_order: RunOrder::Newest,
            queue: Vec::new(),
            queue_host: None,
            results: ResultsState::default(),
            split: 0,
            lists: Default::default(),
            dragging: None,
        }
    }

    /// The list of the view that is showing.
    pub fn list(&self) -> &ListState {
        &self.lists[self.view as usize]
    }

    pub fn list_mut(&mut self) -> &mut ListState {
        &mut self.lists[self.view as usize]
    }

    /// Shows a message in the footer, and keeps it in the list of recent messages.
    pub fn show_toast(&mut self, text: impl ToString) {
        const MAX_MESSAGES: usize = 100;
        self.toast = Some((text.to_string(), self.now));
        self.messages.push(text.to_string());
        self.messages.drain(..self.messages.len().saturating_sub(MAX_MESSAGES));
    }

    /// The worker's run, if it has not ended.
    pub fn active_run(&self) -> Option<&RunView> {
        self.worker.run.as_ref().filter(|run| run.is_active())
    }

    /// The run that the Train view shows.
    pub fn shown_run(&self) -> Option<RunView> {
        let Some(FollowedRun { run, record }) = &self.followed else { return self.worker.run.clone() };
        let (record, checkpoints) = record.as_ref()?;
        let curves = self.curves.get(run);
        let phase = if record.status == Status::Running { Phase::Training } else { Phase::Ended(record.status) };
        let step = curves.map_or(0, |curves| curves.step).max(record.step);
        let loss = curves.and_then(|curves| curves.loss.last).or(record.loss);
        let mut view = RunView::new(run.clone(), phase, step, record.total_steps);
        view.take_scores(record);
        let reward = curves.and_then(|curves| curves.reward.last);
        Some(RunView { loss, reward, error: record.error.clone(), checkpoints: checkpoints.clone(), ..view })
    }

    /// The last config that the worker accepted, or else the one that was loaded from the files.
    pub fn config(&self) -> &Experiment {
        self.worker.accepted.as_ref().unwrap_or(&self.experiment)
    }

    /// How the files differ from what the run is using.
    pub fn pending_changes(&self) -> Vec<Change> {
        let running = self.worker.run_config.as_ref().filter(|_| self.active_run().is_some());
        let all = running.map(|running| changes(running, self.config())).unwrap_or_default();
        all.into_iter().filter(|change| change.timing() != Timing::AtOnce).chain(self.data_change()).collect()
    }

    /// A change that stands for edited data: the run's data files are the same ones, but their hash differs.
    fn data_change(&self) -> Option<Change> {
        let files = |experiment: &Experiment| (experiment.train.data_dir.clone(), experiment.train.val_rows == Some(0));
        let (from, to) = (self.active_run()?.data_hash.as_deref()?, self.worker.data.as_ref()?.hash.as_str());
        (from != to && files(self.worker.run_config.as_ref()?) == files(self.config())).then(|| Change {
            key: "the data".into(),
            from: from.into(),
            to: to.into(),
        })
    }

    /// Tells the user whether the worker's run could be resumed after a stop. A run keeps its own copy of rows that
    /// were prepared from a seed file, but no copy of the user's own data files.
    pub fn stop_explanation(&self) -> &'static str {
        match self.data_change().filter(|_| self.config().data.seed_path.is_none()) {
            Some(_) => {
                "It is saved first. The data has changed, and it can be resumed only on the data that it began with."
            }
            None => "It is saved first, and can be resumed on the same data.",
        }
    }

    /// The error to show, if there are any: the config's first, then the worker's, the mix's and the theme's.
    pub fn problem(&self) -> Option<&Error> {
        let broken = |file| self.file_errors.get(&file);
        broken(WatchedFile::Config)
            .or(self.worker.problem.as_ref())
            .or(broken(WatchedFile::Mix))
            .or(broken(WatchedFile::Theme))
    }

    /// What the user must know to type a prompt like those of the training rows, if anything.
    pub fn typed_prompt_warning(&self) -> Option<&str> {
        self.worker.data.as_ref()?.typed_prompt_warning.as_deref()
    }

    pub fn is_mix_saved(&self) -> bool {
        let mix = &self.mixer_state.mix;
        self.history.saved.as_ref().is_some_and(|saved| Mix { model: mix.model.clone(), ..saved.clone() } == *mix)
    }

    /// The present mix's loss on a set, once that has been computed.
    pub fn mix_loss(&self, set: &SetLoss) -> Option<f64> {
        set.mix.filter(|(hash, _)| *hash == self.mixer_state.mix_hash()).map(|(_, loss)| loss)
    }

    /// The queue's entry that is selected in the Runs view.
    pub fn selected_entry(&self) -> Option<&Entry> {
        let runs = self.runs.as_ref().map_or(0, Vec::len);
        self.queue.get(self.lists[View::Runs as usize].cursor.checked_sub(runs)?)
    }

    /// The progress of whatever the worker is busy with, other than training.
    pub fn current_progress(&self) -> Option<&ProgressReport> {
        self.worker.working.as_ref().or(self.worker.loading.as_ref()).or(self.worker.planning.as_ref())
    }

    /// The runs that the Runs view lists, in the chosen order.
    pub fn sorted_runs(&self) -> Vec<&(PathBuf, Record)> {
        let mut runs: Vec<_> = self.runs.iter().flatten().collect();
        let loss = |record: &Record| record.loss.unwrap_or(f64::INFINITY);
        runs.sort_by(|(a_run, a), (b_run, b)| match self.run_order {
            RunOrder::Newest => b.started.cmp(&a.started),
            RunOrder::Best => a.compare(b),
            RunOrder::Loss => loss(a).total_cmp(&loss(b)),
            RunOrder::Status => a.status.cmp(&b.status),
            RunOrder::Name => (&a.name, a_run).cmp(&(&b.name, b_run)),
        });
        runs
    }

    /// The runs whose curves the Runs view overlays: those that are marked, and the selected one.
    pub fn compared_runs(&self) -> Vec<&(PathBuf, Record)> {
        let sorted = self.sorted_runs();
        let selected = sorted.get(self.lists[View::Runs as usize].cursor).filter(|(run, _)| !self.marked.contains(run));
        self.marked
            .iter()
            .filter_map(|marked| sorted.iter().find(|(run, _)| run == marked))
            .chain(selected)
            .copied()
            .collect()
    }

    /// The request for a page that reaches well past the cursor on both sides.
    pub fn results_request(&self) -> ResultsRequest {
        let ResultsState { comparison, order, filter, .. } = &self.results;
        let (list, step) = (&self.lists[View::Results as usize], PAGE_ROWS / 5);
        ResultsRequest {
            comparison: comparison.clone(),
            listing: Listing { order: *order, filter: *filter, search: list.filter.clone() },
            first: (list.cursor / step).saturating_sub(2) * step,
        }
    }

    /// The newest page, unless it is of other models or another set.
    pub fn results_page(&self) -> Option<&ResultsPage> {
        self.worker.results.as_ref().filter(|page| page.request.comparison == self.results.comparison)
    }

    /// The row at this place in the listing, if the page has it.
    pub fn result_row(&self, place: usize) -> Option<&ResultRow> {
        let page = self.results_page()?;
        page.rows.get(place.checked_sub(page.request.first)?)
    }

    /// What the follower thread must read from the run folders for the present screen.
    pub fn run_query(&self) -> RunQuery {
        let record = self.followed.as_ref().map(|followed| followed.run.clone());
        let lists = self.view == View::Runs;
        let shown = record.clone().or(self.worker.run.as_ref().map(|run| run.folder.clone()));
        let compared = if lists { self.compared_runs() } else { Vec::new() };
        let curves = shown.into_iter().chain(compared.into_iter().map(|(run, _)| run.clone())).collect();
        let step = self
            .worker
            .run
            .as_ref()
            .map_or(0, |run| run.step + run.checkpoints.len() + usize::from(run.phase == Phase::Training));
        let folder = || self.experiment.train.output_dir.clone();
        RunQuery { curves, record, list: lists.then(folder), queue: self.experiment.file().map(|_| folder()), step }
    }
}
