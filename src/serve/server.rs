//! [`Server`], as the thread that owns the device sees it: the requests that have arrived, and those that are in the decoder.

use std::sync::{Arc, mpsc};

use tokio::sync::{mpsc::UnboundedSender, oneshot, watch};

use super::{
    catalog::Catalog,
    intake::Intake,
    listener::{self, Bound},
    pending::ChoiceUpdate,
    places::Places,
    routes::{self, Service, Submission},
};
use crate::{
    error::Result,
    infer::{ReplyStream, SharedDecoder},
};

/// A running server. Dropping it closes the socket.
pub struct Server {
    /// What a client takes as its base URL.
    pub url: String,
    catalog: watch::Sender<Option<Arc<Catalog>>>,
    arrivals: mpsc::Receiver<Submission>,
    /// The requests that join the decoder at the next step.
    waiting: Vec<Submission>,
    running: Vec<RunningChoice>,
    _stop: oneshot::Sender<()>,
}

/// One of the replies that a request has asked for.
struct RunningChoice {
    index: usize,
    stream: ReplyStream,
    client: UnboundedSender<ChoiceUpdate>,
    has_ended: bool,
}

impl Server {
    /// Starts the HTTP thread, which calls `wake` whenever a request has arrived, and `log` with a line for each that has
    /// ended. Neither may block.
    pub fn start(
        Bound { listener, address, guard }: Bound,
        catalog: Option<Catalog>,
        wake: impl Fn() + Send + Sync + 'static,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (submissions, arrivals) = mpsc::channel();
        let catalog = watch::Sender::new(catalog.map(Arc::new));
        let service = Service {
            guard,
            catalog: catalog.subscribe(),
            submissions,
            wake: Box::new(wake),
            log: Arc::new(log),
            intake: Intake::default(),
            places: Places::default(),
        };

        Ok(Self {
            url: format!("http://{address}/v1"),
            catalog,
            arrivals,
            waiting: Vec::new(),
            running: Vec::new(),
            _stop: listener::spawn(listener, routes::router(service))?,
        })
    }

    /// Sets what new requests get. One that has begun keeps its own model and scales.
    pub fn offer(&mut self, catalog: Option<Catalog>) {
        self.catalog.send_replace(catalog.map(Arc::new));
    }

    /// Takes the requests that have arrived, and drops those whose clients have left.
    pub fn take_arrivals(&mut self) {
        self.waiting.extend(self.arrivals.try_iter());
        self.waiting.retain(|submission| !submission.updates.is_closed());
        self.running.retain(|choice| !choice.client.is_closed());
    }

    /// Whether any request is running or waiting.
    pub fn is_busy(&self) -> bool {
        !self.running.is_empty() || !self.waiting.is_empty()
    }

    /// Lets the new requests join the decoder, runs one pass, and sends each client what is new.
    pub fn step(&mut self, decoder: &mut SharedDecoder) -> Result<()> {
        for Submission { model, rows, updates } in self.waiting.drain(..) {
            for (index, row) in rows.into_iter().enumerate() {
                let stream = decoder.add_interactive(&model, row);
                self.running.push(RunningChoice { index, stream, client: updates.clone(), has_ended: false });
            }
        }

        decoder.step_without_pause()?;
        for choice in &mut self.running {
            choice.forward_updates();
        }
        self.running.retain(|choice| !choice.has_ended);
        Ok(())
    }
}

impl RunningChoice {
    fn forward_updates(&mut self) {
        while let Some(update) = self.stream.next_update().transpose() {
            let update = ChoiceUpdate { index: self.index, update };
            self.has_ended = update.is_last();
            // A client that has left is dropped before the next step.
            let _ = self.client.send(update);
        }
    }
}
