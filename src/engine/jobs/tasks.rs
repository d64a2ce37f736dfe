//! The long jobs that a user starts by hand: tuning the Mixer's sliders, and exporting its mix.
//!
//! Each works on a snapshot of the mix, so a run goes on training meanwhile. Its result arrives as a notice.

use super::{Jobs, Slot, Workspace};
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
    eval::{Goal, SetList, TuneResult, Tuning, TuningOptions, TuningSet, load_tuning_sets},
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
        let shows_tuned_mix = shared.inbox().shows_tuned_mix();
        shared.inform(if shows_tuned_mix { "stopped at the best mix so far; press u to undo" } else { "cancelled" });
        shared.end_task();
    }
}

impl TaskJob {
    fn new(task: Task, workspace: &mut Workspace, loaded: &LoadedModel) -> Result<Self> {
        let snapshot = loaded.adapted.snapshot()?;
        let work = match task {
            Task::Tune { layers, goal } => {
                let layer_groups = if layers { Some(LAYER_GROUPS) } else { None };
                let goal = goal.as_deref().map(str::parse::<Goal>).transpose()?;
                let options = TuningOptions { goal, rows: None, layer_groups };
                Work::Tune(TuneTask::new(&snapshot, options, workspace, loaded)?.into())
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
        options: TuningOptions,
        workspace: &mut Workspace,
        loaded: &LoadedModel,
    ) -> Result<Self> {
        let experiment = &loaded.prompts.experiment;
        let list = SetList::new(experiment, &snapshot.model.tokenizer, &snapshot.mix);

        let reporter = workspace.shared.reporter(Event::Loading);
        let loading_messages = Recorder::new(&reporter);
        let sets = load_tuning_sets(&list, &mut workspace.sets, &loading_messages)?;
        // A goal may need only the general prompts.
        if sets.is_empty() && options.goal.is_none() {
            bail!("tuning needs rows that were not trained on: press O to add a set");
        }

        // The task keeps the messages for its summary, in a recorder that does not borrow this function's reporter.
        let warnings = Recorder::new(&Silent);
        loading_messages.replay(&warnings);
        for rows in sets.iter().flat_map(TuningSet::checked_sets) {
            rows.report_caveats(&snapshot.mix, &warnings);
        }

        let tuning = Tuning::new(snapshot.clone(), sets, options, &workspace.sets, &list)?;
        Ok(Self { tuning, shown: snapshot.mix.clone(), warnings })
    }

    /// Takes a pass, and moves the sliders on every viewer's screen if a better mix has been found.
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
        let may_move = !snapshot.has_new_modules() || result.is_some();
        if may_move
            && let Some(best) = self.tuning.best()
            && (*best != self.shown || result.is_some())
        {
            self.shown = best.clone();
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
        let mut text = "tuning".to_owned();
        if let Some(time) = self.tuning.time_left() {
            text += &format!(", about {} left", duration(time));
        }
        match self.tuning.best_figures() {
            Some(figures) => format!("{text}: {figures}"),
            None => format!("{text}: {}", plural(self.tuning.trials(), "trial")),
        }
    }

    fn summary(&self, result: &TuneResult) -> String {
        result.warn(&self.warnings);

        let mut text = result.to_string();
        for warning in self.warnings.texts() {
            text += &format!("\nWarning: {}.", warning.trim_end_matches('.'));
        }
        text + "\nThe sliders are now at these scales. Close this, and press `u` to undo that, `w` to save them or `M` to name them."
    }
}
