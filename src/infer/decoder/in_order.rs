//! Runs a list of requests through a decoder, and gives their replies in the list's order.

use std::collections::VecDeque;

use super::{
    batch::Decoder,
    request::{Reply, Request, RowId},
    turns::MAX_ROWS,
};
use crate::{
    error::{Error, Result},
    graph::Pause,
    model::Model,
    report::{ProgressReport, Reporter},
};

/// How far the rows may get ahead of one with a long reply. An interruption loses the replies that wait for it.
const MAX_WAITING: usize = 8 * MAX_ROWS;

/// A request that has joined the decoder, and whose reply has not been given yet.
struct Waiting<T> {
    row: RowId,
    tag: T,
    /// `None` until the row has ended.
    reply: Option<Result<Reply>>,
}

/// Calls `on_reply` with each request's tag and its reply. A request is taken only when it is nearly its turn, so the
/// list may be of any length. `pause` is called between layers.
pub fn generate_in_order<T>(
    model: &Model,
    requests: impl Iterator<Item = Result<(T, Request)>>,
    pause: Pause,
    on_reply: &mut dyn FnMut(T, Result<Reply>) -> Result<()>,
) -> Result<()> {
    let mut decoder = Decoder::default();
    let mut requests = requests.peekable();
    let mut waiting: VecDeque<Waiting<T>> = VecDeque::new();
    loop {
        while let Some(next) = requests.next_if(|next| is_its_turn(next, waiting.len(), &decoder, model)) {
            let (tag, request) = next?;
            let row = decoder.add(model, request);
            waiting.push_back(Waiting { row, tag, reply: None });
        }
        if waiting.is_empty() {
            return Ok(());
        }

        for update in decoder.step(model, pause)? {
            if update.end.is_some()
                && let Some(ended) = waiting.iter_mut().find(|waiting| waiting.row == update.row)
            {
                ended.reply = update.end;
            }
        }

        while let Some(first) = waiting.pop_front_if(|first| first.reply.is_some()) {
            if let Some(reply) = first.reply {
                on_reply(first.tag, reply)?;
            }
        }
    }
}

/// Whether the next item of the list can be taken, when the replies of `waiting` earlier ones are still to be given.
fn is_its_turn<T>(next: &Result<(T, Request)>, waiting: usize, decoder: &Decoder, model: &Model) -> bool {
    match next {
        Ok((_, request)) => waiting < MAX_WAITING && decoder.has_room_for(model, request),
        // An error waits until the replies before it have been given.
        Err(_) => waiting == 0,
    }
}

/// The reply to one request.
pub fn generate_one(model: &Model, request: Request, reporter: &dyn Reporter) -> Result<Reply> {
    let max_new_tokens = request.sampling.max_new_tokens;
    let mut decoder = Decoder::default();
    decoder.add(model, request);

    let no_pause: Pause = &mut || Ok(());
    let mut tokens = 0;
    while !decoder.is_empty() {
        for update in decoder.step(model, no_pause)? {
            tokens += 1;
            reporter.progress(ProgressReport::count("generating", tokens, max_new_tokens))?;
            if let Some(reply) = update.end {
                return reply;
            }
        }
    }
    Err(Error::failure("the decoder gave no reply"))
}
