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
    train::folder,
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
    let mut slots: Vec<Option<(&Point, Child)>> = (0..devices.len().max(1)).map(|_| None).collect();
    let (mut failed, mut ended_by) = (Vec::new(), None);
    while slots.iter().any(Option::is_some) || ended_by.is_none() && !waiting.is_empty() {
        for (index, slot) in slots.iter_mut().enumerate() {
            if let Some((point, mut child)) = slot.take_if(|(_, child)| !matches!(child.try_wait(), Ok(None))) {
                let log = std::fs::read_to_string(point.run.join(folder::LOG)).unwrap_or_default();
                let why = log.lines().rev().find_map(|line| line.strip_prefix("error: ")).unwrap_or("it was killed");
                let succeeded = child.wait().is_ok_and(|status| status.success()) || ended_by.is_some();
                output.note(format_args!("{}: {}", point.label, if succeeded { "done" } else { why }));
                if !succeeded {
                    failed.push((point.label.clone(), why.into()));
                }
            }
            if let Some(point) = waiting.pop_front_if(|_| slot.is_none() && ended_by.is_none()) {
                output.note(format_args!(
                    "{}: training{}",
                    point.label,
                    devices.get(index).map(|gpu| format!(" on GPU {gpu}")).unwrap_or_default()
                ));
                *slot = Some((point, start(point, devices.get(index))?));
            }
        }
        let arrived = tokio::select! {
            _ = interrupts.recv() => libc::SIGINT,
            _ = ends.recv() => libc::SIGTERM,
            () = tokio::time::sleep(Duration::from_millis(50)) => continue,
        };
        ended_by = Some(arrived);
        for (_, child) in slots.iter().flatten() {
            let _ =
                rustix::process::kill_process(rustix::process::Pid::from_child(child), rustix::process::Signal::TERM);
        }
    }
    Ok((failed, ended_by))
}

fn start(point: &Point, gpu: Option<&usize>) -> Result<Child> {
    let log = point.run.join(folder::LOG);
    let errors = std::fs::create_dir_all(&point.run)
        .and_then(|()| File::options().create(true).append(true).open(&log))
        .writing(&log)?;
    let mut command = Command::new(std::env::current_exe().map_err(Error::failure)?);
    // Numbers count among the GPUs that this process can see.
    let visible = |&gpu: &usize| {
        std::env::var("CUDA_VISIBLE_DEVICES")
            .ok()
            .map_or(gpu.to_string(), |list| list.split(',').nth(gpu).unwrap_or_default().into())
    };
    command.args(&point.arguments).envs(gpu.map(|gpu| ("CUDA_VISIBLE_DEVICES", visible(gpu))));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors).spawn().map_err(Error::failure)
}
