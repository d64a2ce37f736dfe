//! The child process in which the scheduler trains one point.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{
    devices::Slot,
    entry::Exit,
    point::{Point, STOP_AT_FLAG},
};
use crate::{
    engine::{ChildError, GpuLock},
    error::{Error, FileResult, Result},
    files::this_program,
    model::gpu::VISIBLE,
    runs,
    train::{RANK_COUNT_VARIABLES, STOP_SIGNALS},
};

/// A process that is training a point.
pub struct Trainer {
    pub run: PathBuf,
    pub slot: Slot,
    child: Child,
    error: ChildError,
    /// Reserves the GPU from the start, because the child takes its own lock only once it has loaded the model.
    _gpu: Option<GpuLock>,
}

impl Trainer {
    /// Starts the point's process, with its stderr appended to the run's log, and with only its slot's GPU visible.
    pub fn start(point: &Point, slot: Slot) -> Result<Self> {
        let log = point.run.join(runs::LOG);
        fs::create_dir_all(&point.run).writing(&log)?;
        let log_file = File::options().create(true).append(true).open(&log).writing(&log)?;

        let mut command = Command::new(this_program()?);
        command.args(&point.arguments).stdin(Stdio::null()).stderr(log_file);
        // It trains alone, whatever has started the scheduler.
        for variable in RANK_COUNT_VARIABLES {
            command.env_remove(variable);
        }
        if let Some(halving) = point.next_halving() {
            command.arg(format!("--{STOP_AT_FLAG}={}", halving.at));
        }
        if let Some(gpu) = slot {
            command.env(VISIBLE, visible_name(gpu)).args(["--device", "cuda"]);
        }

        let error = ChildError::capture(&mut command)?;
        let child = command
            .spawn()
            .map_err(|error| Error::failure(format!("cannot start {}: {error}", command.get_program().display())))?;
        Ok(Self { run: point.run.clone(), slot, child, error, _gpu: slot.and_then(GpuLock::take) })
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Asks the process to save and stop.
    pub fn stop(&self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
    }

    /// Waits for the process, and returns how it has ended.
    pub fn wait(mut self) -> Exit {
        // A process that has been killed has no exit status. One that has stopped on a signal adds 128 to its number.
        if let Some(status) = self.child.wait().ok().and_then(|status| status.code())
            && (status == 0 || STOP_SIGNALS.contains(&(status - 128)))
        {
            return Exit::Clean;
        }

        match self.error.read() {
            Some(error) => Exit::Error(error),
            None => Exit::Unexplained,
        }
    }
}

/// What CUDA_VISIBLE_DEVICES calls a GPU. Its ordinal counts the GPUs that this process can see, which that variable
/// may already limit. An ordinal past that list gets the empty name, which shows the child no GPU.
fn visible_name(ordinal: usize) -> String {
    match std::env::var(VISIBLE) {
        Ok(visible) => visible.split(',').nth(ordinal).unwrap_or_default().into(),
        Err(_) => ordinal.to_string(),
    }
}
