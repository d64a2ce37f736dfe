//! A sweep on this machine: a process for each point, one at a time or one on each GPU.

use std::{
    collections::VecDeque,
    fs::File,
    process::{Child, Command, Stdio},
    time::Duration,
};

use tokio::signal::unix::{SignalKind, signal};

use super::grid::Point;
use crate::{
    cli::Output,
    error::{Error, FileResult, Result},
    model::gpu::VISIBLE,
    train::folder::{self, Record, Status},
};

/// Gives the points that failed with their reasons, and any signal that ended the sweep.
pub async fn train_all(
    mut waiting: VecDeque<&Point>,
    devices: &[usize],
    output: &Output,
) -> Result<(Vec<(String, String)>, Option<i32>)> {
    let listen = |kind| signal(kind).map_err(Error::failure);
    let mut interrupts = listen(SignalKind::interrupt())?;
    let mut ends = listen(SignalKind::terminate())?;
    let _hangups = listen(SignalKind::hangup())?;
    let mut slots: Vec<Option<Running>> = (0..devices.len().max(1)).map(|_| None).collect();
    let (mut failed, mut ended_by) = (Vec::new(), None);
    while slots.iter().any(Option::is_some) || ended_by.is_none() && !waiting.is_empty() {
        let mut tell = |point: &Point, outcome: Result<Status>| match outcome {
            Ok(status) => output.note(format_args!("{}: {}", point.label, status.name())),
            Err(error) => {
                output.note(format_args!("{}: {error}", point.label));
                failed.push((point.label.clone(), error.to_string()));
            }
        };
        for (index, slot) in slots.iter_mut().enumerate() {
            if let Some(ended) = slot.take_if(|running| !matches!(running.child.try_wait(), Ok(None))) {
                tell(ended.point, ended.outcome(ended_by.is_some()));
            }
            if let Some(point) = waiting.pop_front_if(|_| slot.is_none() && ended_by.is_none()) {
                let gpu = devices.get(index);
                let place = gpu.map(|gpu| format!(" on GPU {gpu}")).unwrap_or_default();
                output.note(format_args!("{}: training{place}", point.label));
                *slot = Running::start(point, gpu).map_err(|error| tell(point, Err(error))).ok();
            }
        }
        let arrived = tokio::select! {
            _ = interrupts.recv() => libc::SIGINT,
            _ = ends.recv() => libc::SIGTERM,
            () = tokio::time::sleep(Duration::from_millis(50)) => continue,
        };
        ended_by = Some(arrived);
        for Running { child, .. } in slots.iter().flatten() {
            let _ =
                rustix::process::kill_process(rustix::process::Pid::from_child(child), rustix::process::Signal::TERM);
        }
    }
    Ok((failed, ended_by))
}

struct Running<'a> {
    point: &'a Point,
    child: Child,
    /// The bytes of its log that earlier attempts wrote.
    earlier: usize,
}

impl<'a> Running<'a> {
    fn start(point: &'a Point, gpu: Option<&usize>) -> Result<Self> {
        let log = point.run.join(folder::LOG);
        let errors = std::fs::create_dir_all(&point.run)
            .and_then(|()| File::options().create(true).append(true).open(&log))
            .writing(&log)?;
        let earlier = errors.metadata().reading(&log)?.len() as usize;
        let mut command = Command::new(std::env::current_exe().map_err(Error::failure)?);
        command.args(&point.arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
        if let Some(&gpu) = gpu {
            // Numbers count among the GPUs that this process can see.
            let among = |list: String| list.split(',').nth(gpu).unwrap_or_default().into();
            let visible = std::env::var(VISIBLE).map_or(gpu.to_string(), among);
            command.env(VISIBLE, visible).args(["--device", "cuda"]);
        }
        Ok(Self { point, child: command.spawn().map_err(Error::failure)?, earlier })
    }

    /// How it has ended. A point that the sweep `has_signalled` may not have begun its run.
    fn outcome(mut self, has_signalled: bool) -> Result<Status> {
        if self.child.wait().is_ok_and(|status| status.success()) || has_signalled {
            return Ok(Record::read(&self.point.run).map_or(Status::Stopped, |record| record.status));
        }
        let why = folder::error_in_log(&self.point.run, self.earlier);
        Err(Error::failure(why.as_deref().and_then(|why| why.lines().next()).unwrap_or("it was killed")))
    }
}
