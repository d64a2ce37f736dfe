//! The Train view's sample: the reply to the first probe from the adapter in training, alone and at scale 1.

use tracing::error;

use super::{
    Jobs, Slot, Workspace,
    probe_reply::{ProbeReply, ReplySoFar},
};
use crate::{
    adapter::Scales,
    engine::{
        accepted::Accepted,
        protocol::{Event, Reply, Sample},
        scheduler::{Job, JobStatus, Priority},
    },
    error::{Error, Result},
    graph::Pause,
    infer::Runner,
};

struct SampleJob {
    /// All of the sample but its output.
    sample: Sample,
    reply: ProbeReply,
}

/// Starts a sample under `scales`, which apply only the adapter in training, after `step` steps.
pub fn start(jobs: &mut Jobs, workspace: &mut Workspace, accepted: &Accepted, scales: &Scales, step: usize) {
    let Some(probe) = accepted.probes.first() else {
        return;
    };
    let runner = Runner::new(&accepted.setup.model, scales);
    let encoder = &accepted.setup.encoder;

    let reference = encoder.read_reply(&probe.prompt, &probe.whole_reference);
    let job = SampleJob {
        sample: Sample { step, input: probe.input.clone(), output: Reply::default(), reference },
        reply: ProbeReply::begin(probe, &workspace.sample_draft, &runner, encoder, &mut workspace.decoder),
    };
    jobs.start(Slot::Sample, job);
}

impl Job<Workspace> for SampleJob {
    fn priority(&self) -> Priority {
        self.reply.priority()
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        self.reply.extend(&mut workspace.decoder, pause)?;
        let ReplySoFar { ids, reply } = &self.reply.so_far;

        // The last sample stays on screen until this one is whole, unless that takes long.
        if reply.done || self.priority() == Priority::Lengthy {
            workspace.shared.publish(Event::Sample(Sample { output: reply.clone(), ..self.sample.clone() }.into()));
        }
        if !reply.done {
            return Ok(JobStatus::Unfinished);
        }

        workspace.sample_draft.clone_from(ids);
        Ok(JobStatus::Finished)
    }

    /// The last sample stays on screen, and another is tried at the next refresh.
    fn fail(&mut self, _: &mut Workspace, error: Error) {
        error!("the sample failed: {error}");
    }
}
