//! The Train view's sample: the reply to the first probe from the adapter in training, alone and at scale 1.

use std::sync::Arc;

use tracing::error;

use super::{
    Jobs, Slot, Workspace,
    probe_reply::{ProbeReply, finished_reply, text_of},
};
use crate::{
    adapter::Scales,
    data::Encoder,
    engine::{
        accepted::Accepted,
        protocol::{Event, Sample},
        scheduler::{Job, JobStatus, Priority},
    },
    error::{Error, Result},
    graph::Pause,
    infer::Runner,
};

struct SampleJob {
    /// All of the sample but its output.
    sample: Sample,
    encoder: Arc<Encoder>,
    reply: ProbeReply,
}

/// Starts a sample under `scales`, which apply only the adapter in training, after `step` steps.
pub fn start(jobs: &mut Jobs, workspace: &mut Workspace, accepted: &Accepted, scales: &Scales, step: usize) {
    let Some(probe) = accepted.probes.first() else {
        return;
    };
    let runner = Runner::new(&accepted.setup.model, scales);
    let encoder = accepted.setup.encoder.clone();

    let reference = text_of(&probe.reference, &encoder);
    let job = SampleJob {
        sample: Sample { step, input: probe.input.clone(), output: String::new(), reference },
        reply: ProbeReply::begin(probe, &workspace.sample_draft, &runner, &encoder, &mut workspace.decoder),
        encoder,
    };
    jobs.start(Slot::Sample, job);
}

impl Job<Workspace> for SampleJob {
    fn priority(&self) -> Priority {
        Priority::Urgent
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        self.reply.extend(&mut workspace.decoder, pause)?;
        if !self.reply.is_finished {
            return Ok(JobStatus::Unfinished);
        }

        let output = finished_reply(&self.reply.ids, &self.encoder).text;
        workspace.shared.publish(Event::Sample(Sample { output, ..self.sample.clone() }));
        workspace.sample_draft.clone_from(&self.reply.ids);
        Ok(JobStatus::Finished)
    }

    /// The last sample stays on screen, and another is tried at the next refresh.
    fn fail(&mut self, _: &mut Workspace, error: Error) {
        error!("the sample failed: {error}");
    }
}
