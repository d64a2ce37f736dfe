//! [`PendingResponse`], which waits for the decoder's updates and sends them as one object or as a stream.
//!
//! A request gets a spare place when all the regular ones are taken. It is computed there, but may still be displaced
//! and refused, so nothing is sent until it has a regular place or has ended. See `places.rs`.

use std::{collections::VecDeque, convert::Infallible};

use axum::{
    Json,
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    api_error::ApiError,
    connections::Answering,
    places::Place,
    request_log::RequestLog,
    response::{Piece, Responder},
};
use crate::{error::Error, infer::Update};

type Result<T> = std::result::Result<T, ApiError>;

/// What the decoder has for one of a response's choices.
pub struct ChoiceUpdate {
    pub index: usize,
    pub update: crate::Result<Update>,
}

impl ChoiceUpdate {
    /// Whether the choice ends with this, as it also does with an error.
    pub fn is_last(&self) -> bool {
        match &self.update {
            Ok(update) => update.end.is_some(),
            Err(_) => true,
        }
    }
}

/// A response that the decoder is still to finish. Dropping it frees the request's rows.
pub struct PendingResponse {
    /// The updates that came while the request had only a spare place.
    held_back: VecDeque<ChoiceUpdate>,
    updates: UnboundedReceiver<ChoiceUpdate>,
    responder: Responder,
    place: Place,
    _answering: Answering,
    log: RequestLog,
}

/// What one update adds to a stream.
struct StreamStep {
    chunks: Vec<Value>,
    is_last: bool,
}

impl PendingResponse {
    pub fn new(
        updates: UnboundedReceiver<ChoiceUpdate>,
        responder: Responder,
        place: Place,
        answering: Answering,
        log: RequestLog,
    ) -> Self {
        Self { held_back: VecDeque::new(), updates, responder, place, _answering: answering, log }
    }

    /// Waits until the request has a regular place, or all its replies have ended. It fails if the request is displaced
    /// first.
    pub async fn hold_back_while_refusable(&mut self) -> Result<()> {
        let mut unfinished = self.responder.choice_count();
        let collect_to_end = async {
            while unfinished > 0 {
                let update = self.updates.recv().await.ok_or_else(server_stopped)?;
                if update.is_last() {
                    unfinished -= 1;
                }
                self.held_back.push_back(update);
            }
            Ok(())
        };
        // `biased` tries the replies first, so a request that has ended is answered even if it is displaced too.
        tokio::select! {
            biased;
            outcome = collect_to_end => outcome,
            outcome = self.place.become_regular() => outcome,
        }
    }

    async fn next_piece(&mut self) -> Result<Piece> {
        let next = match self.held_back.pop_front() {
            Some(update) => Some(update),
            None => self.updates.recv().await,
        };
        let ChoiceUpdate { index, update } = next.ok_or_else(server_stopped)?;
        Ok(self.responder.read(index, update?)?)
    }

    pub async fn into_whole(mut self) -> Result<Response> {
        let mut choices = self.responder.first_pieces();
        while !self.responder.has_ended() {
            let piece = self.next_piece().await?;
            choices[piece.index].append(piece);
        }

        // Writing many log-probabilities here would hold up the streams of other clients.
        let writing = tokio::task::spawn_blocking(move || self.write_whole(&choices));
        Ok(writing.await.map_err(Error::failure)?)
    }

    fn write_whole(mut self, choices: &[Piece]) -> Response {
        Json(self.responder.whole(choices)).into_response()
    }

    pub fn into_stream(mut self) -> Response {
        let opening = stream::iter(self.responder.opening_chunks());
        // The pending response is handed from step to step. After the last it is `None`, which ends the stream.
        let steps = stream::unfold(Some(self), |pending| async move {
            let mut pending = pending?;
            let step = match pending.next_step().await {
                Ok(step) => step,
                Err(error) => StreamStep { chunks: vec![error.body()], is_last: true },
            };
            let still_pending = if step.is_last { None } else { Some(pending) };
            Some((stream::iter(step.chunks), still_pending))
        });

        let chunks = opening.chain(steps.flatten());
        let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
        let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    async fn next_step(&mut self) -> Result<StreamStep> {
        let piece = self.next_piece().await?;
        let is_last = self.responder.has_ended();

        let mut chunks = Vec::new();
        chunks.extend(self.responder.chunk(&piece));
        if is_last {
            chunks.extend(self.responder.usage_chunk());
        }
        Ok(StreamStep { chunks, is_last })
    }
}

fn server_stopped() -> ApiError {
    Error::failure("the server has stopped").into()
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        self.log.set_summary(self.responder.summary());
    }
}
