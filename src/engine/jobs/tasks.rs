//! The long jobs that a user starts by hand: tuning the Mixer's sliders, and exporting its mix.
//!
//! Each works on a snapshot of the mix, so a run goes on training meanwhile. Its result arrives as a notice.

use super::{Jobs, Slot, Workspace, mixer_sets::sample_rows};
use crate::{
    config::Mix,
    engine::{
        loaded_model::LoadedModel,
        protocol::{Event, Task},
        reporter::ViewerReporter,
        scheduler::{Job, JobStatus, Priority},
        shared::SharedState,
    },
    error::{Error, Result, bail, without_panic},
    eval::{RowLimits, SetList, TuneResult, Tuning, TuningOptions, TuningSet, load_tuning_sets},
    export::Export,
    graph::Pause,
    infer::{AdaptedModel, SharedDecoder},
    report::{ProgressReport, Recorder, Reporter, Silent},
    text::{duration, plural},
};

/// Into how many groups the layers are divided when they get scales of their own.
const LAYER_GROUPS: usize = 3;

enum Work {
    Tune(Box<TuneTask>),
    Export(Box<Export>),
}

struct TuneTask {
    tuning: Tuning,
    /// The mix that the viewers' sliders show.
    shown: Mix,
    warnings: Recorder<'static>,
}

struct TaskJob {
    work: Work,
    snapshot: AdaptedModel,
    priority: Priority,
    reporter: ViewerReporter<'static>,
}

/// Starts the task that a viewer has asked for once the last has ended.
pub fn follow(jobs: &mut Jobs, workspace: &mut Workspace, loaded: &LoadedModel) {
    let shared = workspace.shared.clone();
    if jobs.is_running(Slot::Task) {
        return;
    }
    let Some(task) = shared.begin_task(&loaded.adapted.mix) else {
        return;
    };

    match without_panic(|| TaskJob::new(task, workspace, loaded)) {
        Ok(job) => jobs.start(Slot::Task, job),
        Err(error) => {
            shared.alert(error);
            shared.end_task();
        }
    }
}

/// Drops the running task, if a viewer has cancelled it.
pub fn cancel_if_asked(jobs: &mut Jobs, shared: &SharedState) {
    if jobs.is_running(Slot::Task) && shared.inbox().task_is_cancelled {
        jobs.cancel(Slot::Task);
        shared.inform("cancelled");
        shared.end_task();
    }
}

impl TaskJob {
    fn new(task: Task, workspace: &mut Workspace, loaded: &LoadedModel) -> Result<Self> {
        let snapshot = loaded.adapted.snapshot()?;
        let work = match task {
            Task::Tune { layers } => {
                let layer_groups = if layers { Some(LAYER_GROUPS) } else { None };
                Work::Tune(TuneTask::new(&snapshot, layer_groups, workspace, loaded)?.into())
            }
            Task::Export(request) => {
                Work::Export(Export::new(snapshot.clone(), loaded.prompts.encoder.clone(), request)?.into())
            }
        };

        // New modules are those that a graph.yaml adds to the model, and are trained in full. A snapshot has no copy of
        // them, so a run that trains them waits for the task.
        let holds_up_run = snapshot.has_new_modules() && loaded.adapted.is_in_training();
        let priority = if holds_up_run { Priority::Urgent } else { Priority::Shared };

        let reporter = workspace.shared.reporter(Event::TaskProgress);
        Ok(Self { work, snapshot, priority, reporter })
    }
}

impl Job<Workspace> for TaskJob {
    fn priority(&self) -> Priority {
        self.priority
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        let shared = &workspace.shared;
        let status = match &mut self.work {
            Work::Tune(task) => task.step(&self.snapshot, shared, &mut workspace.decoder, pause, &self.reporter)?,
            Work::Export(export) => match export.step(pause, &self.reporter)? {
                Some(exported) => {
                    shared.announce_result(exported.title(), exported.to_string());
                    JobStatus::Finished
                }
                None => JobStatus::Unfinished,
            },
        };

        if status == JobStatus::Finished {
            shared.end_task();
        }
        Ok(status)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        workspace.shared.alert(error);
        workspace.shared.end_task();
    }
}

impl TuneTask {
    fn new(
        snapshot: &AdaptedModel,
        layer_groups: Option<usize>,
        workspace: &mut Workspace,
        loaded: &LoadedModel,
    ) -> Result<Self> {
        let experiment = &loaded.prompts.experiment;
        let list = SetList::new(experiment, &snapshot.model.tokenizer, &snapshot.mix);
        // The rows to report on are scored only twice, so there can be more of them.
        let searched = sample_rows(&snapshot.model);
        let limits = RowLimits { searched, held_out: 4 * searched };

        let reporter = workspace.shared.reporter(Event::Loading);
        let loading_messages = Recorder::new(&reporter);
        let sets = load_tuning_sets(&list, &mut workspace.sets, limits, &loading_messages)?;
        if sets.is_empty() {
            bail!("tuning needs rows that were not trained on: press O to add a set");
        }

        // The task keeps the messages for its summary, in a recorder that does not borrow this function's reporter.
        let warnings = Recorder::new(&Silent);
        loading_messages.replay(&warnings);
        for rows in sets.iter().flat_map(TuningSet::checked_sets) {
            rows.report_caveats(&snapshot.mix, &warnings);
        }

        let options = TuningOptions { batch_size: experiment.train.eval_batch_size.get(), layer_groups };
        let tuning = Tuning::new(snapshot.clone(), sets, options)?;
        Ok(Self { tuning, shown: snapshot.mix.clone(), warnings })
    }

    /// Scores a batch, and moves the sliders on every viewer's screen if a better mix has been found.
    fn step(
        &mut self,
        snapshot: &AdaptedModel,
        shared: &SharedState,
        decoder: &mut SharedDecoder,
        pause: Pause,
        reporter: &dyn Reporter,
    ) -> Result<JobStatus> {
        reporter.progress(ProgressReport::open_ended(&self.describe_progress()))?;
        let result = self.tuning.step(decoder, pause)?;

        // The sliders decide whose new modules are in use, so on a model that has any they move only at the end.
        let shows_better_mix = !snapshot.has_new_modules() && *self.tuning.best() != self.shown;
        if shows_better_mix || result.is_some() {
            self.shown = self.tuning.best().clone();
            let have_moved = shared.move_sliders(&self.shown);
            if !have_moved {
                shared.inform("tuning is cancelled, since the mix has changed");
                return Ok(JobStatus::Finished);
            }
        }

        let Some(result) = result else {
            return Ok(JobStatus::Unfinished);
        };
        shared.announce_result(result.title(), self.summary(&result));
        Ok(JobStatus::Finished)
    }

    fn describe_progress(&self) -> String {
        let trials = plural(self.tuning.trials(), "trial");
        match self.tuning.time_left() {
            Some(time) => format!("tuning, {trials}, about {} left", duration(time)),
            None => format!("tuning, {trials}"),
        }
    }

    fn summary(&self, result: &TuneResult) -> String {
        result.warn_of_small_sets(&self.warnings);

        let mut text = result.to_string();
        for warning in self.warnings.texts() {
            text += &format!("\nWarning: {}.", warning.trim_end_matches('.'));
        }
        text + "\nThe sliders are now at these scales. Close this, and press `u` to undo that or `w` to save them."
    }
}
