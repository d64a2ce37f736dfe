//! The Chat view's replies: the mix's, and the base model's beside it if that is wanted.
//!
//! They are greedy, so that whatever changes in a reply when a slider moves is the slider's doing.

use std::sync::Arc;

use super::{Jobs, Slot, Workspace};
use crate::{
    data::{Encoder, TemplateInput},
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

const MAX_REPLY_TOKENS: usize = 1024;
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
    request: Request,
    /// `None` until its first step.
    stream: Option<ReplyStream>,
}

/// Begins whichever replies to the conversation are missing, or are for another mix than that of `mix_hash`.
pub fn follow(jobs: &mut Jobs, workspace: &mut Workspace, loaded: &LoadedModel, chat: &ChatRequest, mix_hash: Key) {
    let replies = &mut workspace.chat;
    if replies.id != chat.id {
        stop(jobs);
        *replies = ChatReplies { id: chat.id, ..ChatReplies::default() };
    }

    let encoder = &loaded.prompts.encoder;
    let prompt = encode_conversation(&chat.texts, encoder, &loaded.adapted.model);
    let prompt_key = Key::default().named(&format!("{:?}", prompt.as_ref().ok()));

    let mix_key = prompt_key.with(mix_hash.0);
    if !jobs.has(Slot::ChatWithMix, mix_key) {
        jobs.cancel(Slot::ChatWithMix);
        replies.mix = Reply::default();
        replies.is_cut = false;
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
    workspace.shared.publish(Event::Chat(replies.clone()));
}

/// Abandons the replies.
pub fn stop(jobs: &mut Jobs) {
    jobs.cancel(Slot::ChatWithMix);
    jobs.cancel(Slot::ChatWithBase);
}

fn encode_conversation(texts: &[String], encoder: &Encoder, model: &Model) -> Result<Vec<u32>> {
    let limit = model.context().unwrap_or(MAX_PROMPT_TOKENS);
    let ids = match ChatFormat::of(encoder).prompt(texts)? {
        ChatPrompt::Messages(messages) => encoder.conversation_prompt(messages, &TemplateInput::default(), limit)?,
        ChatPrompt::Text(text) => encoder.text_prompt(&text, limit)?,
    };
    ids.ok_or_else(|| input_error!("the conversation is longer than the model's context, {limit} tokens"))
}

impl ChatJob {
    fn new(speaker: Speaker, runner: Runner, prompt: &[u32], encoder: &Encoder) -> Self {
        let sampling = Sampling::greedy(MAX_REPLY_TOKENS);
        let mut request = Request::new(prompt.into(), runner.attached, &encoder.stops, sampling);
        request.continues_text = encoder.template_source().is_none();
        Self { speaker, model: runner.model, request, stream: None }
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
            self.reply_in(replies).text += &update.added.content;
            if let Some(whole) = update.end.transpose()? {
                self.reply_in(replies).done = true;
                if self.speaker == Speaker::Mix {
                    replies.is_cut = whole.finish == Finish::Length;
                }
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
        workspace.shared.publish(Event::Chat(workspace.chat.clone()));
        Ok(status)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        self.reply_in(&mut workspace.chat).done = true;
        workspace.chat.failure = Some(error.to_string());
        workspace.shared.publish(Event::Chat(workspace.chat.clone()));
    }
}
