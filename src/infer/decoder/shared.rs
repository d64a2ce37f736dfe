//! [`SharedDecoder`], in which the replies of several jobs are rows of one batch.
//!
//! Whichever job takes a step advances all the rows. Each reads its own updates from a [`ReplyStream`], and a row leaves
//! the decoder when its stream is dropped.

use std::{
    cell::RefCell,
    collections::{HashMap, VecDeque},
    rc::{self, Rc},
    sync::{self, Arc},
};

use super::{Decoder, Request, RowId, Update};
use crate::{
    error::{ErrorKind, Result, without_panic},
    graph::Pause,
    model::Model,
};

type Updates = RefCell<VecDeque<Result<Update>>>;

/// One reply that is being generated.
pub struct ReplyStream {
    updates: Rc<Updates>,
    /// A reply that has begun is finished on its model, even if that has been replaced.
    _model: Arc<Model>,
}

impl ReplyStream {
    /// Takes the oldest update that has not been read. An error is that of a whole pass, and ends the reply.
    pub fn next_update(&mut self) -> Result<Option<Update>> {
        self.updates.borrow_mut().pop_front().transpose()
    }
}

/// Says that a user is waiting for room in the decoder, for as long as it is held.
pub struct RoomClaim {
    _count: Rc<()>,
}

/// A decoder for any number of jobs on one thread. All its rows at one time are of one model.
#[derive(Default)]
pub struct SharedDecoder {
    decoder: Decoder,
    model: sync::Weak<Model>,
    readers: HashMap<RowId, rc::Weak<Updates>>,
    /// Each [`RoomClaim`] holds a clone of it.
    claims: Rc<()>,
}

impl SharedDecoder {
    pub fn claim_room(&self) -> RoomClaim {
        RoomClaim { _count: self.claims.clone() }
    }

    /// Whether a user is waiting for room. A job with many rows adds none then, or it would take each place that is freed.
    pub fn is_claimed(&self) -> bool {
        Rc::strong_count(&self.claims) > 1
    }

    /// Begins a reply, unless it must wait for other rows to leave.
    pub fn try_add(&mut self, model: &Arc<Model>, request: &Request) -> Option<ReplyStream> {
        self.remove_abandoned_rows();
        let is_other_model = !self.model.ptr_eq(&Arc::downgrade(model));
        if is_other_model {
            if !self.decoder.is_empty() {
                return None;
            }
            *self = Self { model: Arc::downgrade(model), ..Self::default() };
        }
        if !self.decoder.has_room_for(model, request) {
            return None;
        }

        let updates = Rc::default();
        let row = self.decoder.add(model, request.clone());
        self.readers.insert(row, Rc::downgrade(&updates));
        Some(ReplyStream { updates, _model: model.clone() })
    }

    /// Runs one forward pass for all the rows. If `pause` cancels it, they are as they were. Any other failure goes to
    /// every row's stream.
    pub fn step(&mut self, pause: Pause) -> Result<()> {
        self.remove_abandoned_rows();
        let Some(model) = self.model.upgrade() else {
            return Ok(());
        };

        match without_panic(|| self.decoder.step(&model, pause)) {
            Ok(updates) => {
                for update in updates {
                    self.deliver(update);
                }
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            Err(error) => {
                let failed = std::mem::take(self);
                for reader in failed.readers.values().filter_map(rc::Weak::upgrade) {
                    reader.borrow_mut().push_back(Err(error.clone()));
                }
            }
        }
        Ok(())
    }

    /// Runs one pass to its end. A pass is short, and replies must go on however often the user presses a key.
    pub fn step_without_pause(&mut self) -> Result<()> {
        self.step(&mut || Ok(()))
    }

    /// Frees the memory of an idle decoder whose cached prefixes can no longer be used.
    pub fn release_unusable(&mut self) {
        self.remove_abandoned_rows();
        let is_usable = self.model.upgrade().is_some_and(|model| self.decoder.has_current_weights(&model));
        if self.decoder.is_empty() && !is_usable {
            *self = Self::default();
        }
    }

    fn deliver(&mut self, update: Update) {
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
