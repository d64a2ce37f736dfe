//! All that the workbench knows.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet, VecDeque},
    path::PathBuf,
    time::Instant,
};

use ratatui::layout::Rect;

use super::{Theme, action::View, curves::Curves, dialog::Dialog, follow::Interest};
use crate::{
    adapter::Report,
    config::{Change, Experiment, Mix, Selector, Timing, changes},
    engine::{
        protocol::{Curve, Launch, MixerState, Notice, Phase, Preview, RunView, Sample},
        views::{AdapterView, DataView, ModelView},
    },
    error::Error,
    files::Transfer,
    train::{
        Insight,
        folder::{Record, Status},
    },
};

pub struct State {
    pub now: Instant,
    pub theme: Theme,
    pub view: View,
    /// The first is on screen, and the others wait.
    pub dialogs: VecDeque<Dialog>,
    /// A line in the footer, and when it came.
    pub toast: Option<(String, Instant)>,
    pub messages: Vec<String>,
    pub quitting: bool,
    pub can_go_offline: bool,
    /// Whether the worker is to load the weights before anything needs them.
    pub loads_at_once: bool,

    /// The files as they last read well, and what is wrong with each that does not.
    pub experiment: Experiment,
    pub broken: HashMap<Watched, Error>,
    pub link: Link,
    pub known: Known,

    pub mixer_state: MixerState,
    pub history: History,

    /// A run that is shown from its files, in place of the worker's.
    pub followed: Option<Followed>,
    pub curves: HashMap<PathBuf, Curves>,
    pub runs: Option<Vec<(PathBuf, Record)>>,
    pub marked: Vec<PathBuf>,
    pub sort: usize,
    pub split: usize,

    /// By [`View`].
    pub lists: [List; 7],
    /// The slider that the mouse holds, and its track.
    pub dragging: Option<(Selector, Rect)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Watched {
    Config,
    Mix,
    Theme,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// To the worker of a run, or to this experiment's own. With `insists`, our mix replaces the worker's.
    Joining {
        own: bool,
        insists: bool,
    },
    Joined {
        own: bool,
    },
    /// The worker is gone, and another is started once the user has read why.
    Lost,
}

/// What the worker has said.
#[derive(Default)]
pub struct Known {
    pub accepted: Option<Experiment>,
    pub problem: Option<Error>,
    pub model: Option<ModelView>,
    pub planned: Option<AdapterView>,
    pub data: Option<DataView>,
    pub scouting: Option<Transfer>,
    pub loading: Option<Transfer>,
    pub working: Option<Transfer>,
    pub ready: bool,
    pub adapters: Vec<AdapterView>,
    pub reports: Vec<Report>,
    pub sizes: Vec<(String, Vec<f32>)>,
    pub preview: Option<Preview>,
    pub curve: Curve,
    pub run: Option<RunView>,
    pub run_config: Option<Experiment>,
    pub steps_per_epoch: usize,
    pub insight: Insight,
    pub sample: Option<Sample>,
    pub last_notice: Option<Notice>,
    /// A run has been asked for, and has not been heard of yet.
    pub launching: Option<Launch>,
    /// Another's desk has come since ours was sent, so the worker may have had ours last.
    pub desk_crossed: bool,
}

pub struct Followed {
    pub run: PathBuf,
    /// With its checkpoints, once it has been read.
    pub record: Option<(Record, Vec<usize>)>,
}

#[derive(Default)]
pub struct History {
    pub undo: Vec<Mix>,
    pub redo: Vec<Mix>,
    /// Moves of one slider in quick succession are undone together.
    pub last_move: Option<(Selector, Instant)>,
    /// The mix that is not on the desk, and whether the one that is is B.
    pub other: Option<Mix>,
    pub on_b: bool,
    /// What mix.yaml holds.
    pub saved: Option<Mix>,
}

#[derive(Default)]
pub struct List {
    pub cursor: usize,
    /// The first row on screen. Drawing moves it, since only that knows the height.
    pub top: Cell<usize>,
    /// The rows that are folded the other way than they began.
    pub toggled: HashSet<String>,
    pub filter: String,
}

impl State {
    pub fn new(experiment: Experiment, mix: Mix, theme: Theme, author: u64) -> Self {
        Self {
            now: Instant::now(),
            theme,
            view: if experiment.file().is_some() { View::Train } else { View::Mixer },
            dialogs: VecDeque::new(),
            toast: None,
            messages: Vec::new(),
            quitting: false,
            can_go_offline: false,
            loads_at_once: true,
            experiment,
            broken: HashMap::new(),
            link: Link::Lost,
            known: Known::default(),
            mixer_state: MixerState { mix, author, ..MixerState::default() },
            history: History::default(),
            followed: None,
            curves: HashMap::new(),
            runs: None,
            marked: Vec::new(),
            sort: 0,
            split: 0,
            lists: Default::default(),
            dragging: None,
        }
    }

    pub fn list(&self) -> &List {
        &self.lists[self.view as usize]
    }

    pub fn list_mut(&mut self) -> &mut List {
        &mut self.lists[self.view as usize]
    }

    pub fn tell(&mut self, text: impl ToString) {
        const KEPT: usize = 100;
        self.toast = Some((text.to_string(), self.now));
        self.messages.push(text.to_string());
        self.messages.drain(..self.messages.len().saturating_sub(KEPT));
    }

    /// The worker's run, if it has not ended.
    pub fn active_run(&self) -> Option<&RunView> {
        self.known.run.as_ref().filter(|run| run.is_active())
    }

    /// The run that the Train view shows.
    pub fn shown_run(&self) -> Option<RunView> {
        let Some(Followed { run, record }) = &self.followed else { return self.known.run.clone() };
        let (record, checkpoints) = record.as_ref()?;
        let curves = self.curves.get(run);
        let phase = if record.status == Status::Running { Phase::Training } else { Phase::Ended(record.status) };
        let step = curves.map_or(0, |curves| curves.step).max(record.step);
        let loss = curves.and_then(|curves| curves.loss.last).or(record.loss);
        Some(RunView {
            loss,
            error: record.error.clone(),
            checkpoints: checkpoints.clone(),
            ..RunView::new(run.clone(), phase, step, record.total_steps)
        })
    }

    /// The last good config.
    pub fn config(&self) -> &Experiment {
        self.known.accepted.as_ref().unwrap_or(&self.experiment)
    }

    /// How the files differ from what the run is using.
    pub fn pending(&self) -> Vec<Change> {
        let running = self.known.run_config.as_ref().filter(|_| self.active_run().is_some());
        let all = running.map(|running| changes(running, self.config())).unwrap_or_default();
        all.into_iter().filter(|change| change.timing() != Timing::AtOnce).chain(self.data_change()).collect()
    }

    /// The rows in the run's files, if they are no longer those that it has read.
    fn data_change(&self) -> Option<Change> {
        let files = |experiment: &Experiment| (experiment.train.data_dir.clone(), experiment.train.val_rows == Some(0));
        let (from, to) = (self.active_run()?.data_hash.as_deref()?, self.known.data.as_ref()?.hash.as_str());
        (from != to && files(self.known.run_config.as_ref()?) == files(self.config())).then(|| Change {
            key: "the data".into(),
            from: from.into(),
            to: to.into(),
        })
    }

    /// What a stop means for the worker's run. It has its own copy of prepared rows, and none of the user's.
    pub fn after_a_stop(&self) -> &'static str {
        match self.data_change().filter(|_| self.config().data.seed_path.is_none()) {
            Some(_) => {
                "It is saved first. The data has changed, and it can be resumed only on the data that it began with."
            }
            None => "It is saved first, and can be resumed on the same data.",
        }
    }

    pub fn problem(&self) -> Option<&Error> {
        let broken = |file| self.broken.get(&file);
        broken(Watched::Config).or(self.known.problem.as_ref()).or(broken(Watched::Mix)).or(broken(Watched::Theme))
    }

    pub fn is_mix_saved(&self) -> bool {
        self.history.saved.as_ref().is_some_and(|saved| saved.adapters == self.mixer_state.mix.adapters)
    }

    /// What the worker is busy with.
    pub fn busy(&self) -> Option<&Transfer> {
        self.known.working.as_ref().or(self.known.loading.as_ref()).or(self.known.scouting.as_ref())
    }

    /// The runs whose curves the Runs view overlays: those that are marked, and the selected one.
    pub fn compared(&self) -> Vec<&(PathBuf, Record)> {
        let sorted = super::rows::runs::sorted(self);
        let selected = sorted.get(self.lists[View::Runs as usize].cursor).filter(|(run, _)| !self.marked.contains(run));
        self.marked
            .iter()
            .filter_map(|marked| sorted.iter().find(|(run, _)| run == marked))
            .chain(selected)
            .copied()
            .collect()
    }

    /// What must be read from files for the screen as it is.
    pub fn interest(&self) -> Interest {
        let record = self.followed.as_ref().map(|followed| followed.run.clone());
        let lists = self.view == View::Runs;
        let shown = record.clone().or(self.known.run.as_ref().map(|run| run.folder.clone()));
        let compared = if lists { self.compared() } else { Vec::new() };
        let curves = shown.into_iter().chain(compared.into_iter().map(|(run, _)| run.clone())).collect();
        let step = self
            .known
            .run
            .as_ref()
            .map_or(0, |run| run.step + run.checkpoints.len() + usize::from(run.phase == Phase::Training));
        Interest { curves, record, list: lists.then(|| self.experiment.train.output_dir.clone()), step }
    }
}
