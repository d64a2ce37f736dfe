//! The Mixer's curve: the probe's loss along the selected slider, a point at a time.

use super::{Jobs, Slot, Workspace, preview::probe_key};
use crate::{
    cache::Cache,
    config::Mix,
    engine::{
        loaded_model::LoadedModel,
        protocol::{Curve, Event, MixerState},
        scheduler::{Job, JobStatus, Priority},
    },
    error::{Error, Result},
    graph::Pause,
    infer::{AdaptedModel, Probe},
    random::Key,
};

/// The scales at which a curve is evaluated, ordered so that a coarse curve appears first.
const CURVE_SCALES: [f64; 13] = [0.0, 1.0, -1.0, 2.0, 0.5, -0.5, 1.5, 0.25, 0.75, 1.25, -0.25, 1.75, -0.75];

/// A probe's losses, by the version of the model and by the probe.
pub type Losses = Cache<f64, 1024>;

/// The mix with the selected slider at one of a curve's scales.
#[derive(Clone)]
pub(super) struct CurvePoint {
    pub scale: f64,
    pub mix: Mix,
    /// The version of the model under that mix.
    version: Key,
}

/// The points of the curve along the selected slider, if one is selected.
pub(super) fn curve_points(state: &MixerState, adapted: &AdaptedModel) -> Vec<CurvePoint> {
    let Some(slider) = &state.slider else {
        return Vec::new();
    };

    let mut points = Vec::new();
    for scale in CURVE_SCALES {
        let mut mix = state.mix.clone();
        if mix.set(slider, scale).is_ok() {
            points.push(CurvePoint { scale, version: adapted.version_at(&mix), mix });
        }
    }
    points
}

/// The curve through those of the points whose losses are known and finite.
fn known_curve(state_hash: Key, points: &[CurvePoint], loss_at: impl Fn(Key) -> Option<f64>) -> Curve {
    let mut curve = Curve { state_hash, points: Vec::new() };
    for point in points {
        if let Some(loss) = loss_at(point.version)
            && loss.is_finite()
        {
            curve.points.push((point.scale, loss));
        }
    }
    curve.points.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    curve
}

struct CurveJob {
    adapted: AdaptedModel,
    probe: Probe,
    probe_key: Key,
    base_version: Key,
    state_hash: Key,
    points: Vec<CurvePoint>,
    /// Whether it has shown the points that were known at its start. Only that first step is urgent.
    has_shown_known: bool,
}

pub fn follow(jobs: &mut Jobs, loaded: &LoadedModel, state: &MixerState, probe: &Probe) {
    let Some(state_hash) = state.curve_hash() else {
        jobs.cancel(Slot::Curve);
        return;
    };

    let job = CurveJob {
        adapted: loaded.adapted.clone(),
        probe: probe.clone(),
        probe_key: probe_key(probe, &loaded.prompts.encoder),
        base_version: loaded.base().base_version(),
        state_hash,
        points: curve_points(state, &loaded.adapted),
        has_shown_known: false,
    };
    jobs.start(Slot::Curve, job);
}

impl CurveJob {
    fn key_at(&self, version: Key) -> Key {
        version.with(self.probe_key.0)
    }

    fn publish(&self, workspace: &Workspace) {
        let loss_at = |version| workspace.curve_losses.get(self.key_at(version)).copied();
        workspace.shared.publish(Event::Curve(known_curve(self.state_hash, &self.points, loss_at)));
    }
}

impl Job<Workspace> for CurveJob {
    fn priority(&self) -> Priority {
        if self.has_shown_known { Priority::Idle } else { Priority::Urgent }
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        if !self.has_shown_known {
            self.has_shown_known = true;
            self.publish(workspace);
            return Ok(JobStatus::Unfinished);
        }

        let is_unknown = |point: &&CurvePoint| workspace.curve_losses.get(self.key_at(point.version)).is_none();
        let Some(point) = self.points.iter().find(is_unknown) else {
            return Ok(JobStatus::Finished);
        };
        // There is no reference only if the preview has failed.
        let base_key = self.key_at(self.base_version);
        let Some(reference) = workspace.previews.reference(&self.probe, base_key) else {
            return Ok(JobStatus::Finished);
        };

        let runner = self.adapted.runner_at(&point.mix)?;
        let loss = self.probe.predict(reference, &runner, &mut workspace.decoder, pause)?.loss;
        workspace.curve_losses.insert(self.key_at(point.version), loss.into());
        self.publish(workspace);
        Ok(JobStatus::Unfinished)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        // It is tried again at each key press, so its failure must not open a dialog.
        workspace.shared.inform(format_args!("the loss along the slider cannot be computed: {}", error.headline()));
    }
}
