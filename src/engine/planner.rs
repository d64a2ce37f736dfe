//! The planner thread, which checks each config that a viewer sends and hands it to the device thread.
//!
//! It reads the model's config, the tokenizer and the data, but no weights, so it can work while a run trains. It
//! reuses what is still valid of the last config, and abandons one as soon as a different one arrives.

use std::{sync::Arc, time::Duration};

use tracing::{debug, error, info};

use super::{
    accepted::Accepted,
    protocol::{
        Event,
        views::{AdapterView, DataView, ModelView},
    },
    shared::{PendingConfig, SharedState},
};
use crate::{
    config::Experiment,
    error::{Error, ErrorKind, Result, without_panic},
    session::Setup,
    train::RunPlan,
};

/// The planner is woken by any change of the inbox, so this only has to be long.
const IDLE_WAIT: Duration = Duration::from_secs(3600);

/// Plans each config that arrives in the inbox, and never returns. `last` is the one that is already in use, if any.
pub fn run(shared: &Arc<SharedState>, mut last: Option<Accepted>) {
    loop {
        // `live` has the edits that a run in progress takes on if the config is accepted.
        let PendingConfig { experiment, live, load } = next_config(shared);
        let last_setup = last.as_ref().map(|last| &last.setup);

        match without_panic(|| plan(&experiment, last_setup, shared)) {
            Ok(mut accepted) => {
                info!("accepted the config");
                accepted.preloads_weights = load;
                last = Some(accepted.clone());
                shared.publish(Event::Problem(None));
                shared.publish(Event::Accepted(experiment.into()));

                shared.change(|inbox| {
                    inbox.is_planning = false;
                    inbox.accepted = Some(accepted);
                    if inbox.running {
                        inbox.edits.extend(live);
                    }
                });
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                debug!("planning was cancelled");
                shared.change(|inbox| {
                    inbox.is_planning = false;
                    // The live edits of a config that was superseded still apply, before those of the newer one.
                    if let Some(newer) = &mut inbox.configure {
                        newer.live.splice(0..0, live);
                    }
                });
            }
            Err(error) => {
                reject(error, &experiment, last.as_ref(), shared);
                shared.change(|inbox| inbox.is_planning = false);
            }
        }
    }
}

/// Waits for a config, and marks the planner as busy with it.
fn next_config(shared: &SharedState) -> PendingConfig {
    loop {
        let inbox_version = shared.inbox_version();
        let mut inbox = shared.inbox();
        if let Some(pending) = inbox.configure.take() {
            inbox.is_planning = true;
            return pending;
        }

        drop(inbox);
        shared.wait(inbox_version, IDLE_WAIT);
    }
}

/// Tells the viewers why a config cannot be used.
fn reject(error: Error, experiment: &Experiment, last: Option<&Accepted>, shared: &SharedState) {
    // Planning may have published views of this config. A graph that cannot be trained is still worth drawing, but after
    // any other error the views of the last good config are restored.
    let is_drawable = error.key().is_some_and(|key| key.starts_with("graph."));
    let is_running = shared.inbox().running;
    if let Some(last) = last
        && !is_drawable
        && !is_running
    {
        last.publish(shared);
    }

    let error = experiment.locate(error);
    error!("rejected the config: {error}");
    shared.publish(Event::Problem(Some(error)));
}

/// Builds all that one config needs but its weights. Each view is published as soon as it is known, so the graph and the
/// targets appear before the data has been read.
fn plan(experiment: &Experiment, last: Option<&Setup>, shared: &Arc<SharedState>) -> Result<Accepted> {
    let is_superseded = || shared.inbox().configure.as_ref().is_some_and(|newer| newer.experiment != *experiment);
    let reporter = shared.reporter(Event::Planning).cancelling_when(is_superseded);

    info!("reading the model's config and tokenizer");
    // The last run's adapter is in the mix, so the model must be at the hub's commits that it was trained on.
    let mut at_run_commits = experiment.clone();
    at_run_commits.commits.extend(&shared.inbox().run_commits);
    let setup = Setup::of_model(&at_run_commits, last, &reporter)?;
    let is_new_model = last.is_none_or(|last| last.model.name() != setup.model.name());
    if is_new_model {
        setup.model.report_caveats(&reporter);
    }
    publish_unless_running(Event::Model(ModelView::of(&setup.model, setup.placement.to_string()).into()), shared);
    setup.model.ensure_runs()?;
    // Without a train file there is no run to plan.
    if experiment.train_file().is_none() {
        return Accepted::new(setup);
    }

    let adapter = RunPlan::plan_adapter(&setup.experiment, &setup.model, &reporter)?;
    // The empty path marks an adapter that is only planned.
    publish_unless_running(Event::Planned(AdapterView::of(&experiment.name(), "", &adapter)), shared);

    info!("loading the data");
    let plan = setup.plan_run(adapter, last, &reporter)?;
    let data = DataView::of(&plan);
    let accepted = Accepted::new(Setup::of_plan(plan))?;
    shared.publish(Event::Data(data.into()));
    Ok(accepted)
}

/// During a run, viewers keep seeing that run's model and adapter.
fn publish_unless_running(event: Event, shared: &SharedState) {
    let is_running = shared.inbox().running;
    if !is_running {
        shared.publish(event);
    }
}
