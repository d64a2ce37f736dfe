//! Runs a sweep on this machine, with a child process for each point: one at a time, or one on each GPU.
//!
//! The signals that stop a run are passed on to the children as SIGTERM, so they save before they stop. SIGHUP is ignored.

use std::{
    collections::VecDeque,
    fs::File,
    process::{Child, Command, Stdio},
    time::Duration,
};

use tokio::signal::unix::{SignalKind, signal};

use super::grid::Point;
use crate::{
    cli::{child_error::ChildError, output::Output},
    error::{Error, FileResult, Result},
    model::gpu::VISIBLE,
    runs::{self, Record, Status},
    train::STOP_SIGNALS,
};

/// Trains the `pending` points. Returns the label and error message of each that failed, and the signal that stopped
/// the sweep, if one did.
pub async fn train_all(
    mut pending: VecDeque<&Point>,
    devices: &[usize],
    output: &Output,
) -> Result<(Vec<(String, String)>, Option<i32>)> {
    let (sender, mut signals) = tokio::sync::mpsc::unbounded_channel();
    for number in STOP_SIGNALS {
        let (mut arrivals, sender) = (signal(SignalKind::from_raw(number)).map_err(Error::failure)?, sender.clone());
        tokio::spawn(async move { while arrivals.recv().await.is_some() && sender.send(number).is_ok() {} });
    }
    let _hangups = signal(SignalKind::hangup()).map_err(Error::failure)?;
    let mut slots: Vec<Option<RunningPoint>> = (0..devices.len().max(1)).map(|_| None).collect();
    let (mut failed, mut stop_signal) = (Vec::new(), None);
    while slots.iter().any(Option::is_some) || stop_signal.is_none() && !pending.is_empty() {
        let mut report_outcome = |point: &Point, outcome: Result<Status>| match outcome {
            Ok(status) => output.note(format_args!("{}: {}", point.label, status.name())),
            Err(error) => {
                output.note(format_args!("{}: {error}", point.label));
                failed.push((point.label.clone(), error.to_string()));
            }
        };
        for (index, slot) in slots.iter_mut().enumerate() {
            if let Some(ended) = slot.take_if(|running| !matches!(running.child.try_wait(), Ok(None))) {
                report_outcome(ended.point, ended.outcome(stop_signal.is_some()));
            }
            if let Some(point) = pending.pop_front_if(|_| slot.is_none() && stop_signal.is_none()) {
                let gpu = devices.get(index);
                let place = gpu.map(|gpu| format!(" on GPU {gpu}")).unwrap_or_default();
                output.note(format_args!("{}: training{place}", point.label));
                *slot = RunningPoint::start(point, gpu).map_err(|error| report_outcome(point, Err(error))).ok();
            }
        }
        let Ok(Some(received)) = tokio::time::timeout(Duration::from_millis(50), signals.recv()).await else {
            continue;
        };
        stop_signal = Some(received);
        for RunningPoint { child, .. } in slots.iter().flatten() {
            let _ =
                rustix::process::kill_process(rustix::process::Pid::from_child(child), rustix::process::Signal::TERM);
        }
    }
    Ok((failed, stop_signal))
}

/// A point and the process that is training it.
struct RunningPoint<'a> {
    point: &'a Point,
    child: Child,
    error: ChildError,
}

impl<'a> RunningPoint<'a> {
    /// Starts the point's process, with its stderr appended to the run's log, and with only `gpu` visible if given.
    fn start(point: &'a Point, gpu: Option<&usize>) -> Result<Self> {
        let log = point.run.join(runs::LOG);
        let log_file = std::fs::create_dir_all(&point.run)
            .and_then(|()| File::options().create(true).append(true).open(&log))
            .writing(&log)?;
        let mut command = Command::new(std::env::current_exe().map_err(Error::failure)?);
        command.args(&point.arguments).stdin(Stdio::null()).stderr(log_file);
        if let Some(&gpu) = gpu {
            // `--devices` indexes the GPUs that this process can see, which CUDA_VISIBLE_DEVICES may already limit.
            let nth_visible = |list: String| list.split(',').nth(gpu).unwrap_or_default().into();
            let visible = std::env::var(VISIBLE).map_or(gpu.to_string(), nth_visible);
            command.env(VISIBLE, visible).args(["--device", "cuda"]);
        }
        let error = ChildError::capture(&mut command)?;
        Ok(Self { point, child: command.spawn().map_err(Error::failure)?, error })
    }

    /// Waits for the process, and returns the run's status or the first line of its error. A process that `was_signalled` has
    /// not failed, even if it ended before it created its run.
    fn outcome(mut self, was_signalled: bool) -> Result<Status> {
        if self.child.wait().is_ok_and(|status| status.success()) || was_signalled {
            return Ok(Record::read(&self.point.run).map_or(Status::Stopped, |record| record.status));
        }
        Err(Error::failure(self.error.read().map_or("it was killed".into(), |error| error.headline())))
    }
}
