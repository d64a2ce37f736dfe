//! The generation that goes on beside everything else on the device thread: the Chat view's replies, the HTTP server's,
//! and the Results view's rows.

use std::sync::Arc;

use tracing::info;

use super::{
    chat::Chat,
    loaded_model::LoadedModel,
    protocol::{Event, Focus, MixerState, Severity},
    results::Results,
    shared::SharedState,
};
use crate::serve::{Catalog, Server};

#[derive(Default)]
pub struct Generation {
    chat: Chat,
    results: Results,
    server: Option<Server>,
}

impl Generation {
    /// Starts or stops the server, and stops a reply, if a viewer has asked for that.
    pub fn take_commands(&mut self, shared: &Arc<SharedState>) {
        let (serve, has_chat) = {
            let mut inbox = shared.inbox();
            self.results.is_shown = inbox.mixer_state.focus == Focus::Results;
            (inbox.serve.take(), inbox.chat.is_some())
        };
        if !has_chat {
            self.chat.stop();
        }
        let Some(options) = serve else { return };
        let waker = shared.clone();
        let started = options.map(|options| Server::start(options.bind()?, None, move || waker.change(|_| {})));
        match started.transpose() {
            Ok(server) => self.server = server,
            Err(error) => return shared.notice(Severity::Error, error),
        }
        let url = self.server.as_ref().map(|server| server.url.clone());
        info!("the server's URL is now {url:?}");
        shared.publish(Event::Serving(url));
    }

    pub fn is_serving(&self) -> bool {
        self.server.is_some()
    }

    /// Gives the chat, the results and new requests the mix that has just been applied.
    pub fn follow(&mut self, loaded: &mut LoadedModel, mixer_state: &MixerState, shared: &SharedState) {
        if let Some(server) = &mut self.server {
            server.offer(Some(Catalog::new(&loaded.adapted, loaded.setup.encoder.clone())));
        }
        if self.results.is_shown {
            self.results.follow(loaded, shared);
        }
        let request = shared.inbox().chat.clone().filter(|_| mixer_state.focus == Focus::Chat);
        request.iter().for_each(|request| self.chat.follow(request, mixer_state.mix_hash(), loaded, shared));
    }

    /// Lets go of a model that is being replaced. Requests that have begun on it are finished.
    pub fn leave_model(&mut self) {
        (self.chat, self.results) = Default::default();
        self.server.iter_mut().for_each(|server| server.offer(None));
    }

    pub fn has_work(&mut self) -> bool {
        self.server.as_mut().is_some_and(Server::has_work) || self.chat.has_work()
    }

    /// Computes a token for each reply, and returns false if there were none.
    pub fn step(&mut self, loaded: Option<&LoadedModel>, shared: &SharedState) -> bool {
        let chatting = loaded.filter(|_| self.chat.has_work());
        chatting.iter().for_each(|loaded| self.chat.step(&loaded.setup.model, shared));
        let has_viewers = shared.viewers.load(std::sync::atomic::Ordering::SeqCst) > 0;
        let scoring = loaded.filter(|_| self.results.has_work() && has_viewers);
        scoring.iter().for_each(|loaded| self.results.step(&loaded.setup.model, shared));
        self.server.as_mut().is_some_and(Server::step) || chatting.or(scoring).is_some()
    }
}
