//! [`Server`], as the thread that owns the device sees it: the jobs that wait, and the decoder that runs them.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, mpsc},
};

use tokio::sync::{Semaphore, mpsc::UnboundedSender, oneshot, watch};

use super::{
    catalog::Catalog,
    listener::{self, Bound},
    routes::{self, MAX_REQUESTS, Service, Submission},
};
use crate::{
    error::{Result, without_panic},
    infer::{Decoder, RowId, Update},
    model::Model,
};

/// A running server. Dropping it closes the socket.
pub struct Server {
    /// What a client takes as its base URL.
    pub url: String,
    catalog: watch::Sender<Option<Arc<Catalog>>>,
    arrivals: mpsc::Receiver<Submission>,
    waiting: VecDeque<Submission>,
    decoder: Decoder,
    /// The model of the decoder's rows.
    model: Option<Arc<Model>>,
    clients: HashMap<RowId, UnboundedSender<Update>>,
    _stop: oneshot::Sender<()>,
}

impl Server {
    /// Starts the HTTP thread, which calls `wake` whenever there is something new for [`Self::step`].
    pub fn start(
        Bound { listener, address, guard }: Bound,
        catalog: Option<Catalog>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let (jobs, arrivals) = mpsc::channel();
        let catalog = watch::Sender::new(catalog.map(Arc::new));
        let permits = Arc::new(Semaphore::new(MAX_REQUESTS));
        let service = Service { guard, catalog: catalog.subscribe(), jobs, wake: Box::new(wake), permits };
        Ok(Self {
            url: format!("http://{address}/v1"),
            catalog,
            arrivals,
            waiting: VecDeque::new(),
            decoder: Decoder::default(),
            model: None,
            clients: HashMap::new(),
            _stop: listener::spawn(listener, routes::router(service))?,
        })
    }

    /// Sets what new requests get. One that has begun keeps its own scales.
    pub fn offer(&mut self, catalog: Option<Catalog>) {
        if catalog.is_none() && self.decoder.is_empty() {
            (self.decoder, self.model) = Default::default();
        }
        self.catalog.send_replace(catalog.map(Arc::new));
    }

    /// Lets rows leave and join, and returns whether there is any to compute.
    pub fn has_work(&mut self) -> bool {
        self.clients.extract_if(|_, client| client.is_closed()).for_each(|(row, _)| self.decoder.remove(row));
        self.waiting.extend(self.arrivals.try_iter());
        self.waiting.retain(|job| !job.updates.is_closed());
        while let Some(Submission { model, request, .. }) = self.waiting.front() {
            let is_same_model = self.model.as_ref().is_some_and(|current| Arc::ptr_eq(current, model));
            if !is_same_model && self.decoder.is_empty() {
                (self.decoder, self.model) = (Decoder::default(), Some(model.clone()));
            } else if !is_same_model || !self.decoder.has_room_for(model, request) {
                break;
            }
            let job = self.waiting.pop_front();
            self.clients.extend(job.map(|job| (self.decoder.add(&job.model, job.request), job.updates)));
        }
        !self.decoder.is_empty()
    }

    /// Runs one step of the decoder, and returns false if there was nothing to do. A failure goes to the step's
    /// clients.
    pub fn step(&mut self) -> bool {
        let (true, Some(model)) = (self.has_work(), self.model.clone()) else { return false };
        let updates = without_panic(|| self.decoder.step(&model, &mut || Ok(()))).unwrap_or_else(|error| {
            self.decoder = Decoder::default();
            self.clients.keys().map(|&row| Update::failure(row, error.clone())).collect()
        });
        for update in updates {
            let (row, has_ended) = (update.row, update.end.is_some());
            if let Some(client) = self.clients.get(&row) {
                // A client that has left is removed before the next step.
                let _ = client.send(update);
            }
            if has_ended {
                self.clients.remove(&row);
            }
        }
        true
    }
}
