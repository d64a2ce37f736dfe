//! The Chat view's replies: the mix's, and the base model's beside it if that is wanted.
//!
//! They are greedy, so that whatever changes in a reply when a slider moves is the slider's doing.

use std::sync::Arc;

use super::{Jobs, Slot, Workspace};
use crate::{
    data::{Encoder, Record, TemplateInput},
    engine::{
        loaded_model::LoadedModel,
        protocol::{ChatFormat, ChatPrompt, ChatReplies, ChatRequest, Event, Reply},
        scheduler::{Job, JobStatus, Priority},
    },
    error::{Error, Result, input_error},
    graph::Pause,
    infer::{Finish, ReplyStream, Request, Runner, Sampling},
    model::Model,
    random::Key,
};

/// It leaves room for long reasoning, and is meant to end only a reply that repeats itself.
const MAX_REPLY_TOKENS: usize = 4096;
/// Memory is set aside for this many tokens of a reply.
const EXPECTED_REPLY_TOKENS: usize = 1024;
/// The most tokens in a conversation, for a model that states no context length.
const MAX_PROMPT_TOKENS: usize = 32_768;

#[derive(Clone, Copy, PartialEq)]
enum Speaker {
    Mix,
    Base,
}

/// One reply to a conversation.
struct ChatJob {
    speaker: Speaker,
    model: Arc<Model>,
    encoder: Arc<Encoder>,
    request: Request,
    /// `None` until its first step.
    stream: Option<ReplyStream>,
    /// The tokens so far.
    ids: Vec<u32>,
}

/// Begins whichever replies to the conversation are missing, or are for another mix than that of `mix_hash`.
pub fn follow(jobs: &mut Jobs, workspace: &mut Workspace, loaded: &LoadedModel, chat: &ChatRequest, mix_hash: Key) {
    let replies = &mut workspace.chat;
    if replies.id != chat.id {
        stop(jobs);
        *replies = ChatReplies { id: chat.id, ..ChatReplies::default() };
    }

    let encoder = &loaded.prompts.encoder;
    let prompt = encode_conversation(&chat.messages, encoder, &loaded.adapted.model);
    let prompt_key = Key::default().named(&format!("{:?}", prompt.as_ref().ok()));

    let mix_key = prompt_key.with(mix_hash.0);
    if !jobs.has(Slot::ChatWithMix, mix_key) {
        jobs.cancel(Slot::ChatWithMix);
        replies.mix = Reply::default();
        replies.inline_thought = None;
        replies.failure = prompt.as_ref().err().map(Error::to_string);
        if let Ok(prompt) = &prompt {
            let job = ChatJob::new(Speaker::Mix, loaded.adapted.runner(), prompt, encoder);
            jobs.start_keyed(Slot::ChatWithMix, mix_key, job);
        }
    }

    if let Ok(prompt) = &prompt
        && chat.with_base
        && !jobs.has(Slot::ChatWithBase, prompt_key)
    {
        replies.base = Reply::default();
        let job = ChatJob::new(Speaker::Base, loaded.base().base_runner(), prompt, encoder);
        jobs.start_keyed(Slot::ChatWithBase, prompt_key, job);
    }
    workspace.shared.publish(Event::Chat(replies.clone().into()));
}

/// Abandons the replies.
pub fn stop(jobs: &mut Jobs) {
    jobs.cancel(Slot::ChatWithMix);
    jobs.cancel(Slot::ChatWithBase);
}

fn encode_conversation(messages: &[Record], encoder: &Encoder, model: &Model) -> Result<Vec<u32>> {
    let limit = model.context().unwrap_or(MAX_PROMPT_TOKENS);
    let ids = match ChatFormat::of(encoder).prompt(messages)? {
        ChatPrompt::Messages(messages) => encoder.conversation_prompt(messages, &TemplateInput::default(), limit)?,
        ChatPrompt::Text(text) => encoder.text_prompt(&text, limit)?,
    };
    ids.ok_or_else(|| input_error!("the conversation is longer than the model's context, {limit} tokens"))
}

impl ChatJob {
    fn new(speaker: Speaker, runner: Runner, prompt: &[u32], encoder: &Arc<Encoder>) -> Self {
        let sampling = Sampling::greedy(MAX_REPLY_TOKENS);
        let mut request = Request::reply(prompt.into(), runner.attached, encoder, sampling);
        // Chat offers no tools. Saying so keeps a reply that is plain JSON from being read as a call.
        request.reader.set_tools(Arc::default());
        request.expected_tokens = Some(EXPECTED_REPLY_TOKENS);
        request.continues_text = encoder.template_source().is_none();
        Self { speaker, model: runner.model, encoder: encoder.clone(), request, stream: None, ids: Vec::new() }
    }

    fn reply_in<'a>(&self, replies: &'a mut ChatReplies) -> &'a mut Reply {
        match self.speaker {
            Speaker::Mix => &mut replies.mix,
            Speaker::Base => &mut replies.base,
        }
    }

    /// Adds the tokens that have arrived to the reply.
    fn read_updates(&mut self, replies: &mut ChatReplies) -> Result<JobStatus> {
        while let Some(stream) = &mut self.stream
            && let Some(update) = stream.next_update()?
        {
            self.ids.extend(update.picked.map(|picked| picked.token));
            let reply = self.reply_in(replies);
            let begins_reasoning = reply.parts.reasoning.is_empty() && !update.added.reasoning.is_empty();
            let begins_content = reply.parts.content.is_empty() && !update.added.content.is_empty();
            reply.parts.extend(update.added);

            // `inline_thought` has the markers that must stay around the reasoning when the reply is saved. The user
            // may stop and save a reply at any moment, so they are sent as soon as they are written.
            if self.speaker == Speaker::Mix && (begins_reasoning || begins_content || update.end.is_some()) {
                replies.inline_thought = self.encoder.inline_thought(&self.request.prompt, &self.ids);
            }
            if let Some(whole) = update.end.transpose()? {
                let reply = self.reply_in(replies);
                reply.done = true;
                reply.is_cut = whole.finish == Finish::Length;
                return Ok(JobStatus::Finished);
            }
        }
        Ok(JobStatus::Unfinished)
    }
}

impl Job<Workspace> for ChatJob {
    fn priority(&self) -> Priority {
        Priority::Shared
    }

    fn step(&mut self, workspace: &mut Workspace, _: Pause) -> Result<JobStatus> {
        if self.stream.is_none() {
            self.stream = Some(workspace.decoder.add_interactive(&self.model, self.request.clone()));
        }
        workspace.decoder.step_without_pause()?;

        let status = self.read_updates(&mut workspace.chat)?;
        workspace.shared.publish(Event::Chat(workspace.chat.clone().into()));
        Ok(status)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        self.reply_in(&mut workspace.chat).done = true;
        workspace.chat.failure = Some(error.to_string());
        workspace.shared.publish(Event::Chat(workspace.chat.clone().into()));
    }
}
