//! The Train view's sample: the reply to the first probe from the adapter in training, alone and at scale 1.

use std::sync::Arc;

use tracing::error;

use super::{
    Jobs, Slot, Workspace,
    probe_reply::{begin_reply, finished_reply, text_of},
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
    infer::{GreedyReply, Runner, SingleRow},
};

struct SampleJob {
    /// All of the sample but its output.
    sample: Sample,
    encoder: Arc<Encoder>,
    row: SingleRow,
    reply: GreedyReply,
}

/// Starts a sample under `scales`, which apply only the adapter in training, after `step` steps.
pub fn start(jobs: &mut Jobs, workspace: &Workspace, accepted: &Accepted, scales: &Scales, step: usize) {
    let Some(probe) = accepted.probes.first() else {
        return;
    };
    let model = &accepted.setup.model;
    let encoder = accepted.setup.encoder.clone();

    let reference = text_of(&probe.reference, &encoder);
    let job = SampleJob {
        sample: Sample { step, input: probe.input.clone(), output: String::new(), reference },
        row: SingleRow::new(Runner::new(model, scales)),
        reply: begin_reply(model, probe, &encoder).with_draft(&workspace.sample_draft),
        encoder,
    };
    jobs.start(Slot::Sample, job);
}

impl Job<Workspace> for SampleJob {
    fn priority(&self) -> Priority {
        Priority::Urgent
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        self.row.extend(&mut self.reply, pause)?;
        if !self.reply.is_finished() {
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
