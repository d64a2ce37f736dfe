//! Trains a queue's runs on this machine, each in a child process.
//!
//! What has become of a run is read from its folder, so a new scheduler takes over from one that was killed, and waits
//! for the children that the old one has left. The signals that stop a run are passed on to the children as SIGTERM, so
//! they save before they stop, and stay queued. SIGHUP is ignored.
//!
//! A full disk ends nothing. What cannot be written is kept in memory, and no run is started until there is room.
//!
//! An entry's *point* describes the run to train. An entry is *open* unless it has failed.

use std::{
    fs::File,
    time::{Duration, Instant},
};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::timeout,
};

use super::{
    devices::{Devices, Slot},
    edit::{QueueEdit, UnsavedChanges},
    entry::{Entry, EntryState, Exit, QueueEvent, SchedulerMode},
    halving::Halving,
    point::Point,
    store::Queue,
    trainer::Trainer,
};
use crate::{
    error::{Error, Result},
    files::file_name,
    runs::{Record, has_trainer},
    train::{STOP_SIGNALS, folder},
};

/// How often the queue's file and the devices are looked at while no child ends.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the scheduler waits for a signal before it looks at its children again.
const SIGNAL_WAIT: Duration = Duration::from_millis(50);
/// How long no run is started after one has found the disk full.
const DISK_WAIT: Duration = Duration::from_secs(10);

struct Scheduler<'a> {
    queue: &'a Queue,
    devices: &'a Devices,
    on_event: &'a mut dyn FnMut(&Point, QueueEvent),
    trainers: Vec<Trainer>,
    stop_signal: Option<i32>,
    /// The scheduler works for as long as it holds this lock.
    lock: Option<File>,
    /// What the last poll could not write, and the next one applies again.
    unsaved: UnsavedChanges,
    /// Whether the last poll could not write something. The user is told once, and not at each poll.
    is_write_failing: bool,
    /// No run is started before this time.
    next_start: Instant,
}

/// A step at which a grid's runs stop to be compared, and at which some wait now. `index` says which of those it is.
#[derive(PartialEq)]
struct ReachedHalving {
    halving: Halving,
    index: usize,
}

/// Trains the queue's runs until none is left, and returns the signal that stopped it before that, if one did. It
/// returns at once if the queue has a scheduler already.
pub fn schedule(queue: &Queue, devices: &Devices, on_event: &mut dyn FnMut(&Point, QueueEvent)) -> Result<Option<i32>> {
    let lock = queue.lock_scheduler()?;
    let mut scheduler = Scheduler {
        queue,
        devices,
        on_event,
        trainers: Vec::new(),
        stop_signal: None,
        lock,
        unsaved: UnsavedChanges::default(),
        is_write_failing: false,
        next_start: Instant::now(),
    };

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;
    runtime.block_on(scheduler.run())?;
    Ok(scheduler.stop_signal)
}

/// Catches the signals that stop a run, and returns a channel of their numbers. It must be called within the runtime.
fn catch_stop_signals() -> Result<UnboundedReceiver<i32>> {
    let (sender, receiver) = unbounded_channel();
    for number in STOP_SIGNALS {
        let mut arrivals = signal(SignalKind::from_raw(number)).map_err(Error::failure)?;
        let sender = sender.clone();
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                if sender.send(number).is_err() {
                    break;
                }
            }
        });
    }
    Ok(receiver)
}

impl Scheduler<'_> {
    async fn run(&mut self) -> Result<()> {
        let mut stop_signals = catch_stop_signals()?;
        // Catching a signal, and never reading it, is how it is ignored. A write past the limit on a file's size then
        // fails as it does on a full disk.
        let _hangups = signal(SignalKind::hangup()).map_err(Error::failure)?;
        let _oversized_files = signal(SignalKind::from_raw(libc::SIGXFSZ)).map_err(Error::failure)?;

        // `poll` gives up the lock once there is nothing more to do, which ends the loop.
        let mut next_poll = Instant::now();
        while self.lock.is_some() {
            if Instant::now() >= next_poll || self.trainers.iter_mut().any(Trainer::has_ended) {
                next_poll = Instant::now() + POLL_INTERVAL;
                self.poll()?;
            } else if let Ok(Some(received)) = timeout(SIGNAL_WAIT, stop_signals.recv()).await {
                self.stop_signal = Some(received);
                next_poll = Instant::now();
                for trainer in &self.trainers {
                    trainer.stop();
                }
            }
        }
        Ok(())
    }

    /// Brings the queue's file up to date, and gives up the scheduler's lock if there is nothing more to do.
    fn poll(&mut self) -> Result<()> {
        let mut edit = self.queue.begin_edit()?;
        edit.redo(std::mem::take(&mut self.unsaved));

        let written = self.advance(&mut edit);
        if let Err(error) = &written {
            self.unsaved = edit.unsaved_changes();
            // An event needs a point, so this one is reported for the first that is held up.
            if !self.is_write_failing
                && let Some(entry) = edit.entries.iter().find(|entry| entry.is_open())
            {
                (self.on_event)(&entry.point, QueueEvent::WaitsForDisk(error.headline()));
            }
        }
        self.is_write_failing = written.is_err();

        // The scheduler's lock is released during an edit, when no entry can be added. Whoever adds the next one
        // therefore sees that it must start a new scheduler.
        if self.is_done(&edit.entries) {
            self.lock = None;
        }
        Ok(())
    }

    fn is_done(&self, entries: &[Entry]) -> bool {
        // Only a background queue's file is read again. After a stop, the runs' folders say enough.
        let has_more_to_write = self.is_write_failing && self.mode() == SchedulerMode::Background;
        let has_more_to_start = self.stop_signal.is_none() && entries.iter().any(Entry::is_open);
        self.trainers.is_empty() && !has_more_to_start && !has_more_to_write
    }

    /// Records what has become of the runs, and starts others. It fails only if something cannot be written.
    fn advance(&mut self, edit: &mut QueueEdit) -> Result<()> {
        self.supervise_trainers(&mut edit.entries);
        if self.stop_signal.is_some() {
            return edit.save();
        }

        for reached in reached_halvings(&edit.entries) {
            self.halve(&reached, &mut edit.entries)?;
        }
        // Where the queue cannot be written, a run could not be either, so none is started.
        edit.save()?;

        if Instant::now() >= self.next_start {
            self.start_waiting(&mut edit.entries);
        }
        edit.save()
    }

    /// Records the runs that have ended, and stops those that were cancelled.
    fn supervise_trainers(&mut self, entries: &mut Vec<Entry>) {
        // `record_exits` takes out those that still have an entry, so only cancelled ones are left afterwards.
        let mut ended: Vec<_> = self.trainers.extract_if(.., Trainer::has_ended).collect();
        self.record_exits(entries, &mut ended);

        for trainer in &self.trainers {
            if is_cancelled(trainer, entries) {
                trainer.stop();
            }
        }
        for trainer in &ended {
            if is_cancelled(trainer, entries) {
                folder::remove_if_never_begun(&trainer.run);
            }
        }
    }

    /// Passes on what has become of a process. After a full disk, the next run is not started at once.
    fn report(&mut self, point: &Point, event: QueueEvent) {
        if matches!(event, QueueEvent::WaitsForDisk(_)) {
            self.next_start = Instant::now() + DISK_WAIT;
        }
        (self.on_event)(point, event);
    }

    /// Updates the started entries that no process is training any more, and takes their trainers out of `ended`.
    fn record_exits(&mut self, entries: &mut Vec<Entry>, ended: &mut Vec<Trainer>) {
        for mut entry in std::mem::take(entries) {
            if let EntryState::Started(from_step) = entry.state
                && !self.is_training(&entry)
            {
                let exit = match ended.iter().position(|trainer| trainer.run == entry.point.run) {
                    Some(index) => ended.remove(index).wait(),
                    None => Exit::Unexplained,
                };

                let recorded = entry.record_exit(from_step, exit, self.mode());
                self.report(&entry.point, recorded.event);
                if !recorded.stays_queued {
                    continue;
                }
            }
            entries.push(entry);
        }
    }

    /// Whether a child of this scheduler, or any other process, is at work on the entry's run.
    fn is_training(&self, entry: &Entry) -> bool {
        self.trainers.iter().any(|trainer| trainer.run == entry.point.run) || has_trainer(&entry.point.run)
    }

    fn mode(&self) -> SchedulerMode {
        if self.stop_signal.is_some() {
            return SchedulerMode::Stopping;
        }
        // `loradeck sweep` gives its devices, and the background scheduler takes whichever are free.
        match self.devices {
            Devices::Free => SchedulerMode::Background,
            Devices::Given(_) => SchedulerMode::Foreground,
        }
    }

    /// If a grid's runs have all come to the same stop, drops the worse half and lets the others go on.
    fn halve(&mut self, ReachedHalving { halving, index }: &ReachedHalving, entries: &mut Vec<Entry>) -> Result<()> {
        let members: Vec<_> = entries.iter().filter(|entry| takes_part(entry, halving)).collect();
        if members.iter().any(|entry| entry.state != EntryState::AtHalving(*index)) {
            return Ok(());
        }

        let stopped: Vec<_> = members.iter().map(|entry| entry.point.run.as_path()).collect();
        halving.decide(*index, &stopped)?;

        let dropped_runs = halving.dropped_runs();
        for mut entry in std::mem::take(entries) {
            if takes_part(&entry, halving) {
                if dropped_runs.contains(&file_name(&entry.point.run)) {
                    (self.on_event)(&entry.point, QueueEvent::Dropped);
                    continue;
                }
                entry.state = EntryState::Waiting;
            }
            entries.push(entry);
        }
        Ok(())
    }

    /// Starts the first waiting entry that fits in each free slot.
    fn start_waiting(&mut self, entries: &mut [Entry]) {
        if entries.iter().all(|entry| entry.state != EntryState::Waiting) {
            return;
        }

        let taken: Vec<_> = self.trainers.iter().map(|trainer| trainer.slot).collect();
        let rule = self.devices.slot_rule();
        for slot in self.devices.free_slots(&taken, self.queue.runs_folder()) {
            let mut waiting = entries.iter_mut().filter(|entry| entry.state == EntryState::Waiting);
            if let Some(entry) = waiting.find(|entry| rule.allows(entry.point.device, slot)) {
                self.start(entry, slot);
            }
        }
    }

    fn start(&mut self, entry: &mut Entry, slot: Slot) {
        let saved_steps = Record::stored(&entry.point.run).map_or(0, |record| record.step);
        match Trainer::start(&entry.point, slot) {
            Ok(trainer) => {
                self.trainers.push(trainer);
                entry.state = EntryState::Started(saved_steps);
                (self.on_event)(&entry.point, QueueEvent::Started(slot));
            }
            Err(error) => {
                let recorded = entry.record_error(&error);
                self.report(&entry.point, recorded.event);
            }
        }
    }
}

/// Whether the trainer's run has been taken out of the queue.
fn is_cancelled(trainer: &Trainer, entries: &[Entry]) -> bool {
    entries.iter().all(|entry| entry.point.run != trainer.run)
}

/// The stops at which any entry waits. Neighbouring entries at the same stop give it once.
fn reached_halvings(entries: &[Entry]) -> Vec<ReachedHalving> {
    let mut reached = Vec::new();
    for entry in entries {
        if let EntryState::AtHalving(index) = entry.state
            && let Some(halving) = &entry.point.halving
        {
            reached.push(ReachedHalving { halving: halving.clone(), index });
        }
    }
    reached.dedup();
    reached
}

/// Whether the entry is compared with others in this halving. One that has failed is not.
fn takes_part(entry: &Entry, halving: &Halving) -> bool {
    entry.is_open() && entry.point.halving.as_ref() == Some(halving)
}
