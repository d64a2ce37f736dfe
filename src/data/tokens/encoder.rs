//! Defines the encoder, which is a model's tokenizer with an experiment's chat template, and encodes prompts with it.
//!
//! `encoded_row` has the methods that encode rows for training.

use std::{ops::Range, path::PathBuf, sync::Arc};

use indexmap::IndexSet;
use jiff::civil::DateTime;

use super::{
    cached_tokenizer::{CachedTokenizer, SpecialTokens, Token},
    sequence::TRAINED,
};
use crate::{
    config::{LongRows, ObjectiveName, TaughtSide, TeacherPrompt, TemplateChoice, TrainConfig},
    data::{
        reading::Reading,
        reply::{ReplyFormat, ReplyParts, ReplyReader},
        row::{MessageForm, Record, message},
        template::{CHATML, ChatRenderer, TemplateInput},
    },
    error::{Result, bail, input_error},
    model::{Tokenizer, read_template},
    text::quote,
};

/// The context that is assumed of a model that states none.
const ASSUMED_CONTEXT: usize = 1 << 17;

/// Encodes rows and prompts with a model's tokenizer and an experiment's chat template.
pub struct Encoder {
    pub tokenizer: Arc<Tokenizer>,
    cached_tokenizer: CachedTokenizer,
    /// `None` if there is no chat template.
    renderer: Option<ChatRenderer>,
    /// The markers by which its replies are read.
    pub reply_format: Arc<ReplyFormat>,
    /// The chat template's source, if it comes from the config's `chat_template` and not from the model.
    pub own_template: Option<String>,
    /// The file that `own_template` is from.
    pub own_template_file: Option<PathBuf>,
    pub template_args: serde_json::Map<String, serde_json::Value>,
    /// Whether a row may have no reply, as in reward training.
    pub(super) has_optional_replies: bool,
    /// The sides on which each row is taught, if the objective has a teacher.
    pub(super) taught_sides: Vec<TaughtSide>,
    /// If a teacher has another system prompt, an encoder that adds none of its own, and that cuts only at the context.
    pub(super) teacher_encoder: Option<Box<Encoder>>,
    /// Added to each conversation that has no system message.
    pub system_prompt: Option<String>,
    /// The form into which a user's messages are put. A row's prompt has been made before it comes here.
    pub form: MessageForm,
    /// The most tokens in a sequence. If the config sets no limit, it is the model's context.
    pub max_seq_length: usize,
    /// The most tokens that the model can take.
    pub(super) context: usize,
    pub(super) long_rows: Option<LongRows>,
    /// Whether a long plain text becomes several sequences, and does not lose its end.
    pub(super) splits_texts: bool,
    /// Whether rows are taken as they are, or with corrections such as dropping a BOS token that is there twice.
    pub reading: Reading,
    /// Whether the loss is computed on the prompts too.
    pub(super) trains_inputs: bool,
    /// Whether each prompt and reply is tokenized by itself, so that no token spans both.
    pub(super) tokenizes_apart: bool,
    /// The time that the template is told.
    pub(in crate::data) now: DateTime,
    /// The ids of the tokens that end generation: the end-of-turn token first, then the model's own.
    pub stops: Vec<u32>,
}

/// The first tokens of a text, up to some limit.
pub(super) struct Tokenized {
    pub ids: Vec<u32>,
    /// Whether the text has more.
    pub cut: bool,
}

impl Encoder {
    /// Compiles the chat template that the config chooses. `now` is the time that the template is told.
    pub fn new(tokenizer: &Arc<Tokenizer>, config: &TrainConfig, now: DateTime) -> Result<Self> {
        Self::build(tokenizer, config, now).map_err(|error| error.at_key("chat_template"))
    }

    fn build(tokenizer: &Arc<Tokenizer>, config: &TrainConfig, now: DateTime) -> Result<Self> {
        let mut own_template = None;
        let mut own_template_file = None;
        if let TemplateChoice::File(path) = &config.chat_template {
            own_template = Some(read_template(path)?);
            own_template_file = Some(path.clone());
        } else if config.chat_template == TemplateChoice::ChatMl {
            own_template = Some(CHATML.into());
        }

        let renderer = ChatRenderer::new(tokenizer, config, own_template.as_deref(), now)?;
        if renderer.is_none() && config.system_prompt.is_some() {
            let error = input_error!("`system_prompt` needs a chat template, and there is none");
            return Err(error.at_key("system_prompt"));
        }

        let taught_sides = config.taught_sides();
        let mut teacher_encoder = None;
        if taught_sides.iter().any(|side| side.prompt != TeacherPrompt::Same) {
            teacher_encoder = Some(Box::new(Self::for_teacher_prompts(tokenizer, config, now)?));
        }

        let reply_format = match &renderer {
            Some(renderer) => renderer.reply_format.clone(),
            None => ReplyFormat::without_template(tokenizer).into(),
        };
        let mut stops: IndexSet<u32> = renderer.iter().flat_map(ChatRenderer::stop_ids).collect();
        stops.extend(tokenizer.stops.iter().copied());

        // The shortest sequence that trains anything has two tokens.
        let context = tokenizer.context.unwrap_or(ASSUMED_CONTEXT).max(2);
        // A user who has set no limit wants all of a text to be trained.
        let splits_texts = match config.long_rows {
            Some(long_rows) => long_rows == LongRows::Split,
            None => config.max_seq_length.is_none() && config.objective == ObjectiveName::Sft,
        };

        Ok(Self {
            tokenizer: tokenizer.clone(),
            cached_tokenizer: CachedTokenizer::new(tokenizer),
            renderer,
            reply_format,
            own_template,
            own_template_file,
            template_args: config.template_args.clone(),
            has_optional_replies: config.objective.writes_replies(),
            taught_sides,
            teacher_encoder,
            system_prompt: config.system_prompt.clone(),
            form: MessageForm::of_config(config),
            max_seq_length: config.max_seq_length.unwrap_or(context),
            context,
            long_rows: config.long_rows,
            splits_texts,
            reading: Reading::Careful,
            trains_inputs: config.train_on_inputs,
            tokenizes_apart: config.tokenize_apart,
            now,
            stops: stops.into_iter().collect(),
        })
    }

    fn for_teacher_prompts(tokenizer: &Arc<Tokenizer>, config: &TrainConfig, now: DateTime) -> Result<Self> {
        let plain = TrainConfig {
            teacher: None,
            slider: None,
            system_prompt: None,
            max_seq_length: None,
            long_rows: None,
            ..config.clone()
        };
        let encoder = Self::build(tokenizer, &plain, now)?;
        if !encoder.has_template() {
            bail!("a slider's sentence or a teacher's system prompt needs a chat template, and there is none");
        }
        Ok(encoder)
    }

    /// Whether a row's own reply is not trained, but is the reference that rewards compare sampled replies with.
    pub(super) fn has_reference_replies(&self) -> bool {
        self.has_optional_replies && self.taught_sides.is_empty()
    }

    /// An encoder for `config`, with this one's tokenizer, time, limit and reading.
    pub fn for_config(&self, config: &TrainConfig) -> Result<Self> {
        let encoder = Self::new(&self.tokenizer, config, self.now)?;
        Ok(Self { max_seq_length: self.max_seq_length, reading: self.reading, ..encoder })
    }

    pub(super) fn has_template(&self) -> bool {
        self.renderer.is_some()
    }

    /// The renderer, without which a conversation is an error.
    pub(super) fn renderer(&self) -> Result<&ChatRenderer> {
        let Some(renderer) = &self.renderer else {
            bail!(
                "a conversation needs a chat template, and there is none; set `chat_template` to `chatml` or a Jinja file"
            );
        };
        Ok(renderer)
    }

    /// The source of the chat template that is in use, if there is one.
    pub fn template_source(&self) -> Option<&str> {
        if !self.has_template() {
            return None;
        }
        self.own_template.as_deref().or(self.tokenizer.template.as_deref())
    }

    /// What the chat template writes after a reply, if that has no token at which generation would stop.
    pub fn ending_without_stop(&self) -> Option<&str> {
        let renderer = self.renderer.as_ref()?;
        let has_stop = renderer.stop_ids().next().is_some();
        if has_stop { None } else { Some(&renderer.reply_ending) }
    }

    /// The token ids that ask the model for a reply to a user's message, with any `fields` that are given apart from it.
    pub fn prompt(&self, message: &str, fields: &Record) -> Result<Vec<u32>> {
        let text = self.form.fill(message, fields)?;
        match self.prompt_within(&text, self.max_seq_length)? {
            Some(ids) => Ok(ids),
            None if self.max_seq_length == self.context => {
                bail!("the prompt is longer than the model's context, {} tokens", self.context)
            }
            None => bail!("the prompt is longer than `max_seq_length`, {} tokens", self.max_seq_length),
        }
    }

    /// The token ids of `text` as a user's turn, or as it is if there is no chat template. It is `None` if there are more
    /// than `limit` of them.
    pub fn prompt_within(&self, text: &str, limit: usize) -> Result<Option<Vec<u32>>> {
        if self.has_template() {
            self.conversation_prompt(vec![message("user", text)], &TemplateInput::default(), limit)
        } else {
            self.text_prompt(text, limit)
        }
    }

    /// The token ids that ask for the next reply in a conversation, or `None` if there are more than `limit`.
    pub fn conversation_prompt(
        &self,
        messages: Vec<Record>,
        input: &TemplateInput,
        limit: usize,
    ) -> Result<Option<Vec<u32>>> {
        let text = self.conversation_text(messages, input)?;
        self.whole_prompt(&text, SpecialTokens::Omit, limit)
    }

    /// The text that asks for the next reply in a conversation.
    pub fn conversation_text(&self, messages: Vec<Record>, input: &TemplateInput) -> Result<String> {
        self.renderer()?.prompt(messages, input)
    }

    /// Whether the chat template tells the model of tools, and has a way for it to call them.
    pub fn supports_tools(&self) -> bool {
        self.renderer.as_ref().is_some_and(ChatRenderer::lists_tools) && self.reply_format.calls.is_some()
    }

    /// Whether the chat template writes a system message. Some refuse one, as Gemma 2's does, and some ignore it.
    pub fn has_system_role(&self) -> bool {
        self.renderer.as_ref().is_some_and(ChatRenderer::has_system_role)
    }

    /// Whether a row's reply is only the blank that stands for a missing one.
    pub fn is_missing_reply(&self, reply: &ReplyParts) -> bool {
        self.has_optional_replies && reply.tool_calls.is_empty() && reply.content.trim().is_empty()
    }

    /// Whether the last of these tokens is one that ends a reply.
    pub fn ends_with_stop(&self, ids: &[u32]) -> bool {
        ids.last().is_some_and(|last| self.stops.contains(last))
    }

    /// A reader for the reply to a prompt.
    pub fn reply_reader(&self, prompt: &[u32]) -> ReplyReader {
        /// This many tokens are enough for any marker with which a prompt may end.
        const LAST_TOKENS: usize = 32;

        let prompt_end = self.tokenizer.decode_with_special_tokens(&prompt[prompt.len().saturating_sub(LAST_TOKENS)..]);
        ReplyReader::after(&prompt_end, &self.reply_format)
    }

    /// The parts of a whole `reply` to a prompt, which may end with a stop token.
    pub fn read_reply(&self, prompt: &[u32], reply: &[u32]) -> ReplyParts {
        self.reply_reader(prompt).read_whole(&self.text_with_markers(reply))
    }

    /// The text that a reader is given for some tokens. It has no stop token at its end, and no special tokens but those
    /// that mark a reply's parts.
    pub fn text_with_markers(&self, ids: &[u32]) -> String {
        let reader = ReplyReader::after("", &self.reply_format);
        let mut ids = ids.to_vec();
        ids.pop_if(|last| self.stops.contains(last));
        ids.retain(|&id| !reader.skips(id, &self.tokenizer));
        self.tokenizer.decode_with_special_tokens(&ids)
    }

    /// The token ids of a text that the model is to go on with, or `None` if there are more than `limit`.
    pub fn text_prompt(&self, text: &str, limit: usize) -> Result<Option<Vec<u32>>> {
        self.whole_prompt(text, SpecialTokens::Add, limit)
    }

    fn whole_prompt(&self, text: &str, specials: SpecialTokens, limit: usize) -> Result<Option<Vec<u32>>> {
        let Tokenized { ids, cut } = self.tokenize(text, &[], specials, limit)?;
        if ids.is_empty() {
            bail!("the prompt is empty");
        }
        Ok(if cut { None } else { Some(ids) })
    }

    /// Tokenizes a text into at most `limit` ids. Tokens that overlap one of the `trained` byte ranges have the
    /// [`TRAINED`] flag, except the text's first token, which nothing comes before to predict.
    pub(super) fn tokenize(
        &self,
        text: &str,
        trained: &[Range<usize>],
        specials: SpecialTokens,
        limit: usize,
    ) -> Result<Tokenized> {
        let mut tokens = self.leading_tokens(text, specials, limit)?;
        let cut = tokens.len() > limit;
        tokens.truncate(limit);

        let mut ids = Vec::with_capacity(tokens.len());
        for (position, Token { id, bytes }) in tokens.into_iter().enumerate() {
            if id as usize >= self.tokenizer.size {
                let token = quote(&self.tokenizer.decode_with_special_tokens(&[id]));
                bail!("the token {token} is outside the model's vocabulary of {} tokens", self.tokenizer.size);
            }
            let is_trained = trained.iter().any(|span| bytes.start < span.end && bytes.end > span.start);
            ids.push(if is_trained && position > 0 { id | TRAINED } else { id });
        }
        Ok(Tokenized { ids, cut })
    }

    /// Does what [`Self::tokenize`] does, but tokenizes each trained range, and each text between them, by itself.
    pub(super) fn tokenize_apart(
        &self,
        text: &str,
        trained: &[Range<usize>],
        specials: SpecialTokens,
        limit: usize,
    ) -> Result<Tokenized> {
        let mut ends: Vec<_> = trained.iter().flat_map(|span| [span.start, span.end]).collect();
        ends.push(text.len());

        let mut ids = Vec::new();
        let mut start = 0;
        for (index, end) in ends.into_iter().enumerate() {
            // The tokenizer's own tokens, such as BOS, are added once for the whole text, with its first part.
            let specials = if index == 0 { specials } else { SpecialTokens::Omit };
            let part = self.tokenize(&text[start..end], &[], specials, limit - ids.len())?;

            // The parts alternate between prompts and replies.
            let flag = if index % 2 == 1 { TRAINED } else { 0 };
            ids.extend(part.ids.iter().map(|id| id | flag));
            if part.cut {
                return Ok(Tokenized { ids, cut: true });
            }
            start = end;
        }
        Ok(Tokenized { ids, cut: false })
    }

    /// All the tokens of a text, or of a very long one only enough for the first `limit` to be right.
    fn leading_tokens(&self, text: &str, specials: SpecialTokens, limit: usize) -> Result<Vec<Token>> {
        /// With this many tokens past the limit, the rest of the text cannot change the tokens within it.
        const MARGIN: usize = 64;
        /// A first guess, which is generous for most text. The prefix is doubled for as long as it has too few tokens.
        const BYTES_PER_TOKEN: usize = 8;

        let enough_tokens = limit.saturating_add(MARGIN);
        let mut prefix_bytes = enough_tokens.saturating_mul(BYTES_PER_TOKEN);
        loop {
            let prefix = &text[..text.floor_char_boundary(prefix_bytes)];
            let tokens = self.cached_tokenizer.tokens(prefix, specials)?;
            if prefix_bytes >= text.len() || tokens.len() > enough_tokens {
                return Ok(tokens);
            }
            prefix_bytes *= 2;
        }
    }
}
