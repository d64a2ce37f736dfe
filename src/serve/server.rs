//! [`Server`], as the thread that owns the device sees it: the requests that wait, and those that are in the decoder.

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc},
};

use tokio::sync::{Semaphore, mpsc::UnboundedSender, oneshot, watch};

use super::{
    catalog::Catalog,
    listener::{self, Bound},
    routes::{self, MAX_REQUESTS, Service, Submission},
};
use crate::{
    error::Result,
    infer::{ReplyStream, RoomClaim, SharedDecoder, Update},
};

/// A running server. Dropping it closes the socket.
pub struct Server {
    /// What a client takes as its base URL.
    pub url: String,
    catalog: watch::Sender<Option<Arc<Catalog>>>,
    arrivals: mpsc::Receiver<Submission>,
    waiting: VecDeque<Submission>,
    running: Vec<RunningRequest>,
    /// It is held while a request is waiting, so that the decoder's other jobs leave it the next free row.
    claim: Option<RoomClaim>,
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
        let permits = Arc::new(Semaphore::new(MAX_REQUESTS));
        let service = Service { guard, catalog: catalog.subscribe(), submissions, wake: Box::new(wake), permits };

        Ok(Self {
            url: format!("http://{address}/v1"),
            catalog,
            arrivals,
            waiting: VecDeque::new(),
            running: Vec::new(),
            claim: None,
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
        if self.waiting.is_empty() {
            self.claim = None;
        }
        self.running.retain(|request| !request.client.is_closed());
    }

    /// Whether any request is running or waiting.
    pub fn is_busy(&self) -> bool {
        !self.running.is_empty() || !self.waiting.is_empty()
    }

    /// Lets requests join the decoder in their order, runs one pass, and sends each client what is new.
    pub fn step(&mut self, decoder: &mut SharedDecoder) -> Result<()> {
        while let Some(next) = self.waiting.front() {
            let Some(stream) = decoder.try_add(&next.model, &next.request) else {
                break;
            };
            self.running.push(RunningRequest { stream, client: next.updates.clone(), has_ended: false });
            self.waiting.pop_front();
        }
        self.claim = if self.waiting.is_empty() { None } else { Some(decoder.claim_room()) };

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
