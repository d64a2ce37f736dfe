//! [`Server`], as the thread that owns the device sees it: the requests that have arrived, and those that are in the decoder.

use std::sync::{Arc, mpsc};

use tokio::sync::{mpsc::UnboundedSender, oneshot, watch};

use super::{
    catalog::Catalog,
    intake::Intake,
    listener::{self, Bound},
    places::Places,
    routes::{self, Service, Submission},
};
use crate::{
    error::Result,
    infer::{ReplyStream, SharedDecoder, Update},
};

/// A running server. Dropping it closes the socket.
pub struct Server {
    /// What a client takes as its base URL.
    pub url: String,
    catalog: watch::Sender<Option<Arc<Catalog>>>,
    arrivals: mpsc::Receiver<Submission>,
    /// The requests that join the decoder at the next step.
    waiting: Vec<Submission>,
    running: Vec<RunningRequest>,
    _stop: oneshot::Sender<()>,
}

struct RunningRequest {
    stream: ReplyStream,
    client: UnboundedSender<Result<Update>>,
    has_ended: bool,
}

impl Server {
    /// Starts the HTTP thread, which calls `wake` whenever a request has arrived.
    pub fn start(
        Bound { listener, address, guard }: Bound,
        catalog: Option<Catalog>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let (submissions, arrivals) = mpsc::channel();
        let catalog = watch::Sender::new(catalog.map(Arc::new));
        let service = Service {
            guard,
            catalog: catalog.subscribe(),
            submissions,
            wake: Box::new(wake),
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
        self.running.retain(|request| !request.client.is_closed());
    }

    /// Whether any request is running or waiting.
    pub fn is_busy(&self) -> bool {
        !self.running.is_empty() || !self.waiting.is_empty()
    }

    /// Lets the new requests join the decoder, runs one pass, and sends each client what is new.
    pub fn step(&mut self, decoder: &mut SharedDecoder) -> Result<()> {
        for Submission { model, request, updates } in self.waiting.drain(..) {
            let stream = decoder.add_interactive(&model, request);
            self.running.push(RunningRequest { stream, client: updates, has_ended: false });
        }

        decoder.step_without_pause()?;
        for request in &mut self.running {
            request.forward_updates();
        }
        self.running.retain(|request| !request.has_ended);
        Ok(())
    }
}

impl RunningRequest {
    fn forward_updates(&mut self) {
        while let Some(update) = self.stream.next_update().transpose() {
            self.has_ended = match &update {
                Ok(update) => update.end.is_some(),
                Err(_) => true,
            };
            // A client that has left is dropped before the next step.
            let _ = self.client.send(update);
        }
    }
}
