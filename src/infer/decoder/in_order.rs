//! Runs a list of requests through a decoder, and gives their replies in the list's order.

use std::collections::VecDeque;

use super::{
    batch::{Decoder, MAX_ROWS},
    request::{Reply, Request, RowId},
};
use crate::{
    error::{Error, Result},
    graph::Pause,
    model::Model,
    report::{ProgressReport, Reporter},
};

/// How far the rows may get ahead of one with a long reply. An interruption loses the replies that wait for it.
const MAX_WAITING: usize = 8 * MAX_ROWS;

/// Calls `on_reply` with each request's tag and its reply. A request is taken only when it is nearly its turn, so the
/// list may be of any length. `pause` is called between layers.
pub fn generate_in_order<T>(
    model: &Model,
    requests: impl Iterator<Item = Result<(T, Request)>>,
    pause: Pause,
    on_reply: &mut dyn FnMut(T, Result<Reply>) -> Result<()>,
) -> Result<()> {
    let (mut decoder, mut requests) = (Decoder::default(), requests.peekable());
    let mut waiting: VecDeque<(RowId, T, Option<Result<Reply>>)> = VecDeque::new();
    loop {
        // An error waits until the replies before it have been given.
        while let Some(next) = requests.next_if(|next| match next {
            Ok((_, request)) => waiting.len() < MAX_WAITING && decoder.has_room_for(model, request),
            Err(_) => waiting.is_empty(),
        }) {
            let (tag, request) = next?;
            waiting.push_back((decoder.add(model, request), tag, None));
        }
        if waiting.is_empty() {
            return Ok(());
        }
        for update in decoder.step(model, pause)?.into_iter().filter(|update| update.end.is_some()) {
            if let Some((.., reply)) = waiting.iter_mut().find(|(row, ..)| *row == update.row) {
                *reply = update.end;
            }
        }
        while let Some((_, tag, Some(reply))) = waiting.pop_front_if(|(.., reply)| reply.is_some()) {
            on_reply(tag, reply)?;
        }
    }
}

/// The reply to one request.
pub fn generate_one(model: &Model, request: Request, reporter: &dyn Reporter) -> Result<Reply> {
    let (mut decoder, mut tokens) = (Decoder::default(), 0);
    let most = request.sampling.max_new_tokens;
    decoder.add(model, request);
    while !decoder.is_empty() {
        for update in decoder.step(model, &mut || Ok(()))? {
            tokens += 1;
            reporter.progress(ProgressReport::count("generating", tokens, most))?;
            if let Some(reply) = update.end {
                return reply;
            }
        }
    }
    Err(Error::failure("the decoder gave no reply"))
}
