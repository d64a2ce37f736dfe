//! The worker's [`Reporter`], which sends progress and messages to the viewers.

use std::{
    cell::Cell,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use super::{protocol::Event, shared::SharedState};
use crate::{
    error::{Error, Result},
    report::{Level, ProgressReport, Reporter},
};

/// The shortest time between two reports of progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Reports one piece of work. Its progress is cleared from the viewers' screens when this is dropped.
pub struct ViewerReporter<'a> {
    shared: Arc<SharedState>,
    /// The kind of event that carries the progress.
    event: fn(Option<ProgressReport>) -> Event,
    last_report: Cell<Option<Instant>>,
    is_unwanted: Option<Box<dyn Fn() -> bool + 'a>>,
}

impl SharedState {
    /// A reporter whose progress is published as `event`. It cancels the work only once a signal has arrived.
    pub fn reporter<'a>(self: &Arc<Self>, event: fn(Option<ProgressReport>) -> Event) -> ViewerReporter<'a> {
        ViewerReporter { shared: self.clone(), event, last_report: Cell::new(None), is_unwanted: None }
    }

    /// A reporter for reading a set's rows. It cancels the reading when the run is asked to stop, so that the stop need
    /// not wait.
    pub fn reporter_for_sets(self: &Arc<Self>) -> ViewerReporter<'static> {
        let shared = self.clone();
        self.reporter(Event::Loading).cancelling_when(move || shared.inbox().stop)
    }
}

impl<'a> ViewerReporter<'a> {
    /// Also cancels the work once `is_unwanted` holds.
    pub fn cancelling_when(mut self, is_unwanted: impl Fn() -> bool + 'a) -> Self {
        self.is_unwanted = Some(Box::new(is_unwanted));
        self
    }
}

impl Reporter for ViewerReporter<'_> {
    fn progress(&self, report: ProgressReport) -> Result<()> {
        let is_unwanted = self.is_unwanted.as_ref().is_some_and(|is_unwanted| is_unwanted());
        let has_signal = self.shared.signal.load(SeqCst) != 0;
        if is_unwanted || has_signal {
            return Err(Error::cancelled());
        }

        if self.last_report.get().is_none_or(|last| last.elapsed() > PROGRESS_INTERVAL) {
            self.last_report.set(Some(Instant::now()));
            self.shared.publish((self.event)(Some(report)));
        }
        Ok(())
    }

    fn tell(&self, level: Level, text: &str) {
        match level {
            Level::Note | Level::Warning => self.shared.inform(text),
            Level::Alarm => self.shared.alert(text),
        }
    }
}

impl Drop for ViewerReporter<'_> {
    fn drop(&mut self) {
        self.shared.publish((self.event)(None));
    }
}
