//! The planner thread, which turns each config that a viewer sends into a [`Setup`] for the device thread.
//!
//! It reads the model's config, the tokenizer and the data, but no weights, so it can work while a run trains. It
//! reuses what is still valid of the last setup, and abandons a config as soon as a different one arrives.

use std::{sync::Arc, time::Duration};

use tracing::{debug, error, info};

use super::{
    protocol::Event,
    setup::Setup,
    shared::{PendingConfig, SharedState},
    views::{AdapterView, DataView, ModelView},
};
use crate::{
    config::Experiment,
    data::{self, Encoder},
    error::{ErrorKind, Result, without_panic},
    train::RunPlan,
};

/// Plans each config that arrives in the inbox, and never returns. `last` is the setup that is already in use, if any.
pub fn run(shared: &SharedState, mut last: Option<Setup>) {
    loop {
        let inbox_version = shared.inbox_version();
        let mut inbox = shared.inbox();
        inbox.is_planning = inbox.configure.is_some();
        let Some(PendingConfig { experiment, live, load }) = inbox.configure.take() else {
            drop(inbox);
            shared.wait(inbox_version, Duration::from_secs(3600));
            continue;
        };
        drop(inbox);
        let planned = without_panic(|| plan(&experiment, last.as_ref(), shared)).map(|setup| Setup { load, ..setup });
        shared.publish(Event::Planning(None));
        match &planned {
            Ok(setup) => {
                info!("accepted the config");
                shared.publish(Event::Problem(None));
                shared.publish(Event::Accepted(experiment.into()));
                last = Some(setup.clone());
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => debug!("planning was cancelled"),
            Err(error) => {
                // `plan` may have published views of the rejected config. A graph that cannot be trained is still worth
                // drawing, but after any other error the views of the last good config are restored.
                let is_drawable = error.key().is_some_and(|key| key.starts_with("graph."));
                let is_idle = !shared.inbox().running;
                for last in last.iter().filter(|_| is_idle && !is_drawable) {
                    last.events().for_each(|event| shared.publish(event));
                }
                let error = experiment.locate(error.clone());
                error!("rejected the config: {error}");
                shared.publish(Event::Problem(Some(error)));
            }
        }
        shared.change(|inbox| {
            inbox.is_planning = false;
            match (planned, &mut inbox.configure) {
                (Ok(setup), _) => {
                    inbox.edits.extend(live.into_iter().filter(|_| inbox.running));
                    inbox.setup = Some(setup);
                }
                // The live edits of a config that was superseded still apply, before those of the newer one.
                (Err(error), Some(newer)) if error.kind() == ErrorKind::Cancelled => {
                    drop(newer.live.splice(0..0, live))
                }
                _ => {}
            }
        });
    }
}

/// Builds the setup for one config. Each view is published as soon as it is known, so the graph and the targets appear
/// before the data has been read.
fn plan(experiment: &Experiment, last: Option<&Setup>, shared: &SharedState) -> Result<Setup> {
    let superseded = || shared.inbox().configure.as_ref().is_some_and(|newer| newer.experiment != *experiment);
    let progress = &shared.reporter(Event::Planning).cancelling_when(superseded);
    let last = last.map(Setup::as_session);
    let opened = crate::session::Setup::of_model(experiment, last.as_ref(), progress)?;
    let (model, placement) = (opened.model.clone(), opened.placement.clone());
    // During a run, viewers keep seeing that run's model and adapter.
    let publish_if_idle = |event| {
        if !shared.inbox().running {
            shared.publish(event)
        }
    };
    publish_if_idle(Event::Model(ModelView::of(&model, placement.to_string()).into()));
    model.ensure_runs()?;
    if experiment.file().is_none() {
        let encoder = Arc::new(Encoder::new(&model.tokenizer, &experiment.train, data::now())?);
        return Setup::new(experiment, model, placement, encoder);
    }
    let planned = RunPlan::plan_adapter(experiment, &model, progress)?;
    publish_if_idle(Event::Planned(AdapterView::of(&experiment.name(), "", &planned)));
    let plan = opened.plan_run(planned, last.as_ref(), progress)?;
    let view = DataView::of(&plan);
    let setup = Setup::from_plan(plan)?;
    shared.publish(Event::Data(view.into()));
    Ok(setup)
}
