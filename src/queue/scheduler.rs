//! Trains a queue's runs on this machine, each in a child process.
//!
//! What has become of a run is read from its folder, so a new scheduler takes over from one that was killed, and waits
//! for the children that the old one has left. The signals that stop a run are passed on to the children as SIGTERM, so
//! they save before they stop, and stay queued. SIGHUP is ignored.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    devices::{Devices, Slot},
    entry::{Entry, EntryState, Exit, QueueEvent, SchedulerMode},
    point::{Point, STOP_AT_FLAG},
    store::Queue,
};
use crate::{
    engine::{ChildError, GpuLock},
    error::{Error, FileResult, Result},
    files::{file_name, this_program},
    model::gpu::VISIBLE,
    runs::{self, Record},
    train::{STOP_SIGNALS, folder},
};

/// How often the queue's file and the devices are looked at while no child ends.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A process that is training a point.
struct Trainer {
    run: PathBuf,
    slot: Slot,
    child: Child,
    error: ChildError,
    /// Reserves the GPU from the start, because the child takes its own lock only once it has loaded the model.
    _gpu: Option<GpuLock>,
}

struct Scheduler<'a> {
    queue: &'a Queue,
    devices: &'a Devices,
    on_event: &'a mut dyn FnMut(&Point, QueueEvent),
    trainers: Vec<Trainer>,
    stop_signal: Option<i32>,
}

/// Trains the queue's runs until none is left, and returns the signal that stopped it before that, if one did. It
/// returns at once if the queue has a scheduler already.
pub fn schedule(queue: &Queue, devices: &Devices, on_event: &mut dyn FnMut(&Point, QueueEvent)) -> Result<Option<i32>> {
    let mut lock = queue.lock_scheduler()?;
    let mut scheduler = Scheduler { queue, devices, on_event, trainers: Vec::new(), stop_signal: None };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;
    runtime.block_on(async {
        let (sender, mut signals) = tokio::sync::mpsc::unbounded_channel();
        for number in STOP_SIGNALS {
            let (mut arrivals, sender) =
                (signal(SignalKind::from_raw(number)).map_err(Error::failure)?, sender.clone());
            tokio::spawn(async move { while arrivals.recv().await.is_some() && sender.send(number).is_ok() {} });
        }
        let _hangups = signal(SignalKind::hangup()).map_err(Error::failure)?;
        let mut next_poll = Instant::now();
        while lock.is_some() {
            if Instant::now() >= next_poll || scheduler.trainers.iter_mut().any(Trainer::has_ended) {
                next_poll = Instant::now() + POLL_INTERVAL;
                queue.edit_as_scheduler(|entries| {
                    // The scheduler's lock is released during an edit, when no entry can be added. Whoever adds the
                    // next one therefore sees that it must start a new scheduler.
                    if scheduler.advance(entries)? {
                        lock = None;
                    }
                    Ok(())
                })?;
            } else if let Ok(Some(received)) = tokio::time::timeout(Duration::from_millis(50), signals.recv()).await {
                (scheduler.stop_signal, next_poll) = (Some(received), Instant::now());
                scheduler.trainers.iter().for_each(Trainer::stop);
            }
        }
        Ok(scheduler.stop_signal)
    })
}

impl Scheduler<'_> {
    /// Records the runs that have ended, and starts others. Returns whether the scheduler is done.
    fn advance(&mut self, entries: &mut Vec<Entry>) -> Result<bool> {
        let mut ended: Vec<_> = self.trainers.extract_if(.., Trainer::has_ended).collect();
        let mode = self.mode();
        entries.retain_mut(|entry| {
            let EntryState::Started(from_step) = entry.state else { return true };
            let is_its = |trainer: &Trainer| trainer.run == entry.point.run;
            if self.trainers.iter().any(is_its) || entry.has_trainer() {
                return true;
            }
            let exit = ended.iter().position(is_its).map_or(Exit::Unexplained, |index| ended.remove(index).exit());
            let (stays, event) = entry.record_exit(from_step, exit, mode);
            (self.on_event)(&entry.point, event);
            stays
        });
        let is_cancelled = |trainer: &&Trainer| entries.iter().all(|entry| entry.point.run != trainer.run);
        self.trainers.iter().filter(is_cancelled).for_each(Trainer::stop);
        ended.iter().filter(is_cancelled).for_each(|trainer| folder::remove_if_never_begun(&trainer.run));
        if self.stop_signal.is_none() {
            self.halve(entries)?;
            self.start_waiting(entries);
        }
        Ok(self.trainers.is_empty() && (self.stop_signal.is_some() || !entries.iter().any(Entry::is_open)))
    }

    fn mode(&self) -> SchedulerMode {
        match self.devices {
            _ if self.stop_signal.is_some() => SchedulerMode::Stopping,
            Devices::Free => SchedulerMode::Background,
            Devices::Given(_) => SchedulerMode::Foreground,
        }
    }

    /// Drops the worse half of each grid whose runs have all come to the same stop, and lets the others go on.
    fn halve(&mut self, entries: &mut Vec<Entry>) -> Result<()> {
        let stopped = entries.iter().filter_map(|entry| match entry.state {
            EntryState::AtHalving(index) => Some((entry.point.halving.clone()?, index)),
            _ => None,
        });
        let mut grids: Vec<_> = stopped.collect();
        grids.dedup();
        for (halving, index) in grids {
            let is_member = |entry: &Entry| entry.is_open() && entry.point.halving.as_ref() == Some(&halving);
            let members = || entries.iter().filter(|entry| is_member(entry));
            if members().any(|entry| entry.state != EntryState::AtHalving(index)) {
                continue;
            }
            halving.decide(index, &members().map(|entry| &*entry.point.run).collect::<Vec<&Path>>())?;
            let dropped_runs = halving.dropped_runs();
            let is_dropped =
                |entry: &mut Entry| is_member(entry) && dropped_runs.contains(&file_name(&entry.point.run));
            for dropped in entries.extract_if(.., is_dropped) {
                (self.on_event)(&dropped.point, QueueEvent::Dropped);
            }
            entries.iter_mut().filter(|entry| is_member(entry)).for_each(|entry| entry.state = EntryState::Waiting);
        }
        Ok(())
    }

    /// Starts the first waiting entry that fits in each free slot.
    fn start_waiting(&mut self, entries: &mut [Entry]) {
        if entries.iter().all(|entry| entry.state != EntryState::Waiting) {
            return;
        }
        let taken: Vec<_> = self.trainers.iter().map(|trainer| trainer.slot).collect();
        let fits = self.devices.fit();
        for slot in self.devices.free_slots(&taken, self.queue.runs_folder()) {
            let is_next = |entry: &&mut Entry| entry.state == EntryState::Waiting && fits(entry.point.device, slot);
            let Some(entry) = entries.iter_mut().find(is_next) else { continue };
            entry.state = EntryState::Started(Record::stored(&entry.point.run).map_or(0, |record| record.step));
            match Trainer::start(&entry.point, slot) {
                Ok(trainer) => {
                    self.trainers.push(trainer);
                    (self.on_event)(&entry.point, QueueEvent::Started(slot));
                }
                Err(error) => {
                    entry.state = EntryState::Failed(error.to_string());
                    (self.on_event)(&entry.point, QueueEvent::Failed(error.to_string()));
                }
            }
        }
    }
}

impl Trainer {
    /// Starts the point's process, with its stderr appended to the run's log, and with only its slot's GPU visible.
    fn start(point: &Point, slot: Slot) -> Result<Self> {
        let log = point.run.join(runs::LOG);
        let log_file = std::fs::create_dir_all(&point.run)
            .and_then(|()| File::options().create(true).append(true).open(&log))
            .writing(&log)?;
        let mut command = Command::new(this_program()?);
        command.args(&point.arguments).stdin(Stdio::null()).stderr(log_file);
        command.args(point.next_halving().map(|(_, at)| format!("--{STOP_AT_FLAG}={at}")));
        if let Some(gpu) = slot {
            // The ordinal counts the GPUs that this process can see, which CUDA_VISIBLE_DEVICES may already limit.
            let nth_visible = |list: String| list.split(',').nth(gpu).unwrap_or_default().into();
            let visible = std::env::var(VISIBLE).map_or(gpu.to_string(), nth_visible);
            command.env(VISIBLE, visible).args(["--device", "cuda"]);
        }
        let error = ChildError::capture(&mut command)?;
        let child = command
            .spawn()
            .map_err(|error| Error::failure(format!("cannot start {}: {error}", command.get_program().display())))?;
        Ok(Self { run: point.run.clone(), slot, child, error, _gpu: slot.and_then(GpuLock::take) })
    }

    fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    fn stop(&self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
    }

    fn exit(mut self) -> Exit {
        if self.child.wait().is_ok_and(|status| status.success()) {
            return Exit::Success;
        }
        self.error.read().map_or(Exit::Unexplained, |error| Exit::Error(error.headline()))
    }
}
