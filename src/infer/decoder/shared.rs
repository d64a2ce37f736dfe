//! [`SharedDecoder`], in which the replies of several jobs are rows of one batch.
//!
//! Whichever job takes a step advances all the rows. Each reads its own updates from a [`ReplyStream`], and a row leaves
//! the decoder when its stream is dropped. A row that must follow a key press, as a preview's does, is stepped alone. It
//! shares the KV cache and its prefixes, but never waits for the others' tokens.

use std::{
    cell::RefCell,
    collections::{HashMap, VecDeque},
    rc::{self, Rc},
    sync::{self, Arc},
};

use candle_core::Tensor;

use super::{Decoder, Request, RowId, Update, row::Pace};
use crate::{
    error::{Error, ErrorKind, Result, without_panic},
    graph::Pause,
    infer::Runner,
    model::Model,
};

type Updates = RefCell<VecDeque<Result<Update>>>;

/// One reply that is being generated.
pub struct ReplyStream {
    row: RowId,
    updates: Rc<Updates>,
    /// A reply that has begun is finished on its model, even if that has been replaced.
    model: Arc<Model>,
}

impl ReplyStream {
    /// Takes the oldest update that has not been read. An error is that of a whole pass, and ends the reply.
    pub fn next_update(&mut self) -> Result<Option<Update>> {
        self.updates.borrow_mut().pop_front().transpose()
    }
}

/// A decoder for any number of jobs on one thread.
#[derive(Default)]
pub struct SharedDecoder {
    /// There is more than one only while the replies of a model that has been replaced are being finished.
    batches: Vec<ModelBatch>,
}

/// The rows of one model, and who reads each.
struct ModelBatch {
    model: sync::Weak<Model>,
    decoder: Decoder,
    readers: HashMap<RowId, rc::Weak<Updates>>,
}

impl SharedDecoder {
    /// Begins a reply, unless it must wait for other rows to leave.
    pub fn try_add(&mut self, model: &Arc<Model>, request: &Request) -> Option<ReplyStream> {
        let batch = self.batch_of(model);
        if !batch.decoder.has_room_for(model, request) {
            return None;
        }
        let row = batch.decoder.add(model, request.clone());
        Some(batch.open_stream(row, model))
    }

    /// Begins a reply that a user is waiting for. If there is no room, it takes turns with the other rows.
    pub fn add_interactive(&mut self, model: &Arc<Model>, request: Request) -> ReplyStream {
        self.add_at_pace(model, request, Pace::Interactive)
    }

    /// Begins a reply at once, which only [`Self::step_alone`] advances.
    pub fn add_alone(&mut self, model: &Arc<Model>, request: Request) -> ReplyStream {
        self.add_at_pace(model, request, Pace::Alone)
    }

    fn add_at_pace(&mut self, model: &Arc<Model>, request: Request, pace: Pace) -> ReplyStream {
        let batch = self.batch_of(model);
        let row = batch.decoder.add_at_pace(model, request, pace);
        batch.open_stream(row, model)
    }

    /// Runs one forward pass for all the rows but those that are alone. If `pause` cancels it, they are as they were.
    /// Any other failure goes to every row's stream.
    pub fn step(&mut self, pause: Pause) -> Result<()> {
        for batch in &mut self.batches {
            batch.remove_abandoned_rows();
            let Some(model) = batch.model.upgrade() else {
                continue;
            };
            let outcome = without_panic(|| batch.decoder.step(&model, pause));
            batch.deliver(outcome)?;
        }
        Ok(())
    }

    /// Runs one pass to its end. A pass is short, and replies must go on however often the user presses a key.
    pub fn step_without_pause(&mut self) -> Result<()> {
        self.step(&mut || Ok(()))
    }

    /// Runs one forward pass for the row of this stream only. A failure is returned, and ends no other row.
    pub fn step_alone(&mut self, stream: &ReplyStream, pause: Pause) -> Result<()> {
        let batch = self.batch_of(&stream.model);
        let updates = without_panic(|| batch.decoder.step_alone(&stream.model, stream.row, pause))?;
        batch.deliver(Ok(updates))
    }

    /// The logits that follow each of `ids[from..]`, as `[ids.len() - from, vocab]`.
    pub fn logits(&mut self, runner: &Runner, ids: &[u32], from: usize, pause: Pause) -> Result<Tensor> {
        if from >= ids.len() {
            return Err(Error::failure("no logits were asked for"));
        }

        let request = Request::scoring(ids, from, runner.attached.clone());
        let mut stream = self.add_alone(&runner.model, request);
        loop {
            self.step_alone(&stream, pause)?;
            if let Some(Update { logits: Some(logits), .. }) = stream.next_update()? {
                return Ok(logits);
            }
        }
    }

    /// Frees the memory of each idle batch whose cached prefixes can no longer be used.
    pub fn release_unusable(&mut self) {
        self.batches.retain_mut(|batch| {
            batch.remove_abandoned_rows();
            let is_usable = batch.model.upgrade().is_some_and(|model| batch.decoder.has_current_weights(&model));
            is_usable || !batch.decoder.is_empty()
        });
    }

    /// The batch of this model, which is begun if there is none. The idle batches of other models are freed.
    fn batch_of(&mut self, model: &Arc<Model>) -> &mut ModelBatch {
        let model = Arc::downgrade(model);
        self.batches.retain_mut(|batch| {
            batch.remove_abandoned_rows();
            batch.model.ptr_eq(&model) || !batch.decoder.is_empty()
        });

        let found = self.batches.iter().position(|batch| batch.model.ptr_eq(&model));
        let index = found.unwrap_or(self.batches.len());
        if found.is_none() {
            self.batches.push(ModelBatch { model, decoder: Decoder::default(), readers: HashMap::new() });
        }
        &mut self.batches[index]
    }
}

impl ModelBatch {
    fn open_stream(&mut self, row: RowId, model: &Arc<Model>) -> ReplyStream {
        let updates = Rc::default();
        self.readers.insert(row, Rc::downgrade(&updates));
        ReplyStream { row, updates, model: model.clone() }
    }

    /// Gives each row's stream what a step has brought. It returns the error only of a step that was cancelled.
    fn deliver(&mut self, outcome: Result<Vec<Update>>) -> Result<()> {
        match outcome {
            Ok(updates) => {
                for update in updates {
                    self.deliver_update(update);
                }
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            Err(error) => {
                // The fault cannot be traced to a row, so all of them end, and the memory of their caches is freed.
                self.decoder = Decoder::default();
                for reader in std::mem::take(&mut self.readers).values().filter_map(rc::Weak::upgrade) {
                    reader.borrow_mut().push_back(Err(error.clone()));
                }
            }
        }
        Ok(())
    }

    fn deliver_update(&mut self, update: Update) {
        let reader = self.readers.get(&update.row).and_then(rc::Weak::upgrade);
        if update.end.is_some() {
            self.readers.remove(&update.row);
        }
        if let Some(reader) = reader {
            reader.borrow_mut().push_back(Ok(update));
        }
    }

    fn remove_abandoned_rows(&mut self) {
        for (row, _) in self.readers.extract_if(|_, reader| reader.strong_count() == 0) {
            self.decoder.remove(row);
        }
    }
}
