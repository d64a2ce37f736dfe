//! The runs that the workbench shows: the worker's, one that is followed from its files, and those of the Runs view.

use std::{cmp::Reverse, path::PathBuf};

use super::State;
use crate::{
    engine::protocol::{Phase, RunView},
    queue::Entry,
    runs::{ListedRun, Record, SortFigure, Status, best_first},
    tui::{action::View, message::RunQuery},
};

/// A run that is shown by reading its folder.
pub struct FollowedRun {
    pub folder: PathBuf,
    /// It is `None` until the folder has been read.
    pub files: Option<RunFiles>,
}

impl FollowedRun {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, files: None }
    }
}

/// What is read from the folder of a followed run, other than its curves.
pub struct RunFiles {
    pub record: Record,
    pub checkpoint_steps: Vec<usize>,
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

    fn sort(self, mut runs: Vec<&ListedRun>) -> Vec<&ListedRun> {
        match self {
            Self::Newest => runs.sort_by_key(|run| Reverse(run.record.started)),
            Self::Best | Self::Loss => runs = best_first(&runs, self.figure()),
            Self::Status => runs.sort_by_key(|run| run.record.status),
            Self::Name => runs.sort_by(|a, b| a.record.name.cmp(&b.record.name).then_with(|| a.folder.cmp(&b.folder))),
        }
        runs
    }

    /// The figure by which the Runs view says which runs can be compared.
    pub fn figure(self) -> SortFigure {
        // `Own` is whatever figure each run judges itself by.
        if self == Self::Loss { SortFigure::TrainingLoss } else { SortFigure::Own }
    }
}

impl State {
    /// The worker's run, if it has not ended.
    pub fn active_run(&self) -> Option<&RunView> {
        self.worker.run.as_ref().filter(|run| run.is_active())
    }

    /// The run that the Train view shows.
    pub fn shown_run(&self) -> Option<RunView> {
        match &self.followed {
            Some(followed) => self.view_of(followed),
            None => self.worker.run.clone(),
        }
    }

    /// A followed run, as a worker would report it.
    fn view_of(&self, followed: &FollowedRun) -> Option<RunView> {
        let RunFiles { record, checkpoint_steps } = followed.files.as_ref()?;
        let curves = self.curves.get(&followed.folder);

        let phase = if record.status == Status::Running { Phase::Training } else { Phase::Ended(record.status) };
        // Either the metrics file or the record may have been read last, so the later of their steps is taken.
        let step = curves.map_or(0, |curves| curves.step).max(record.step);

        let mut view = RunView::new(followed.folder.clone(), phase, step, record.total_steps);
        view.take_scores(record);
        view.loss = curves.and_then(|curves| curves.loss.last).or(record.loss);
        view.reward = curves.and_then(|curves| curves.reward.last);
        view.error = record.error.clone();
        view.checkpoints = checkpoint_steps.clone();
        Some(view)
    }

    /// How many runs the Runs view lists before the queue.
    pub fn listed_run_count(&self) -> usize {
        self.runs.as_ref().map_or(0, Vec::len)
    }

    /// The runs that the Runs view lists, in the chosen order.
    pub fn sorted_runs(&self) -> Vec<&ListedRun> {
        let Some(runs) = &self.runs else { return Vec::new() };
        self.run_order.sort(runs.iter().collect())
    }

    /// The run that is selected in the Runs view.
    pub fn selected_run(&self) -> Option<&ListedRun> {
        let cursor = self.list_of(View::Runs).cursor;
        self.sorted_runs().get(cursor).copied()
    }

    /// The queue's entry that is selected in the Runs view.
    pub fn selected_entry(&self) -> Option<&Entry> {
        let cursor = self.list_of(View::Runs).cursor;
        let place_in_queue = cursor.checked_sub(self.listed_run_count())?;
        self.queue.get(place_in_queue)
    }

    /// The runs whose curves the Runs view overlays: those that are marked, and the selected one.
    pub fn compared_runs(&self) -> Vec<&ListedRun> {
        let Some(runs) = &self.runs else { return Vec::new() };

        let mut compared = Vec::new();
        for marked in &self.marked {
            if let Some(run) = runs.iter().find(|run| run.folder == *marked) {
                compared.push(run);
            }
        }
        if let Some(selected) = self.selected_run()
            && !self.marked.contains(&selected.folder)
        {
            compared.push(selected);
        }
        compared
    }

    /// What the follower thread must read from the run folders for the present screen.
    pub fn run_query(&self) -> RunQuery {
        let output_dir = &self.experiment.train.output_dir;
        let mut query = RunQuery::default();

        if let Some(followed) = &self.followed {
            query.record = Some(followed.folder.clone());
            query.curves.push(followed.folder.clone());
        } else if let Some(run) = &self.worker.run {
            query.curves.push(run.folder.clone());
        }

        if self.view == View::Runs {
            query.list = Some(output_dir.clone());
            for run in self.compared_runs() {
                query.curves.push(run.folder.clone());
            }
        }

        if self.experiment.train_file().is_some() {
            query.queue = Some(output_dir.clone());
        }

        // The sum means nothing in itself. It changes with each step, each checkpoint, and the start or end of an
        // evaluation or a pause, and that makes the thread read at once.
        if let Some(run) = &self.worker.run {
            query.step = run.step + run.checkpoints.len();
            if run.phase == Phase::Training {
                query.step += 1;
            }
        }
        query
    }
}
