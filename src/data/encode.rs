//! The one function from a row to ids and a mask, for training, evaluation, previews and the Data view.
//!
//! A reply is trained after exactly the prompt that inference would give it. Measuring prefixes in one rendering of
//! the whole conversation would be wrong for the templates that rewrite earlier turns (Qwen3), move the system prompt
//! (Mistral) or close the text (Phi-3).

use std::{ops::Range, sync::Arc};

use jiff::civil::DateTime;
use minijinja::{Value, value::Serde};

use super::{
    row::{Content, Record, is_trained_reply, message},
    stats::Oddity,
    template::Template,
    tokenise::{Token, Tokeniser},
};
use crate::{
    config::{TemplateChoice, TrainConfig},
    error::{Result, bail, input_error},
    files::read_text,
    model::Tokenizer,
    text::quote,
};

/// Stands for a reply, to show where a template puts one.
const PLACEHOLDER: &str = "Zq9ReplyStandsHere7";

/// Token ids, each with a flag in its top bit for whether it is trained.
#[derive(Clone, Copy)]
pub struct Sequence<'a>(pub(super) &'a [u32]);

const TRAINED: u32 = 1 << 31;

impl<'a> Sequence<'a> {
    pub fn len(self) -> usize {
        self.0.len()
    }

    pub fn ids(self) -> Vec<u32> {
        self.0.iter().map(|token| token & !TRAINED).collect()
    }

    pub fn id(self, position: usize) -> u32 {
        self.0[position] & !TRAINED
    }

    pub fn is_trained(self, position: usize) -> bool {
        self.0[position] & TRAINED != 0
    }

    pub fn trained(self) -> impl DoubleEndedIterator<Item = usize> + 'a {
        (0..self.len()).filter(move |&position| self.is_trained(position))
    }

    /// The positions of its last run of trained tokens. A text row is trained whole, so that gives its second half.
    pub fn reply(self) -> Range<usize> {
        let end = self.trained().next_back().map_or(self.len(), |last| last + 1);
        let start = (0..end).rfind(|&position| !self.is_trained(position)).map_or(0, |before| before + 1);
        if start <= 1 { end.div_ceil(2)..end } else { start..end }
    }
}

#[derive(Default)]
pub struct Encoded {
    /// Only those with something to train.
    pub(super) sequences: Vec<Vec<u32>>,
    pub cut: bool,
    /// What the row has and the template did not write.
    pub left_out: Vec<&'static str>,
    pub oddities: Vec<Oddity>,
}

impl Encoded {
    pub fn sequences(&self) -> impl Iterator<Item = Sequence<'_>> {
        self.sequences.iter().map(|tokens| Sequence(tokens))
    }
}

/// Text, and the byte ranges in it that are trained.
#[derive(Default)]
struct Marked {
    text: String,
    trained: Vec<Range<usize>>,
}

pub struct Encoder {
    pub tokenizer: Arc<Tokenizer>,
    tokeniser: Tokeniser,
    template: Option<Template>,
    /// The template's text, if it is not the model's own.
    pub own_template: Option<String>,
    pub system_prompt: Option<String>,
    limit: usize,
    end_of_turn: Option<String>,
    /// Generation ends on any of these.
    pub stops: Vec<u32>,
}

impl Encoder {
    pub fn new(tokenizer: &Arc<Tokenizer>, config: &TrainConfig, now: DateTime) -> Result<Self> {
        Self::build(tokenizer, config, now).map_err(|error| error.at_key("chat_template"))
    }

    fn build(tokenizer: &Arc<Tokenizer>, config: &TrainConfig, now: DateTime) -> Result<Self> {
        let own_template =
            if let TemplateChoice::File(path) = &config.chat_template { Some(read_text(path, 1 << 20)?) } else { None };
        let (source, for_tools) = match config.chat_template {
            TemplateChoice::Auto => (tokenizer.template.as_deref(), tokenizer.tool_template.as_deref()),
            _ => (own_template.as_deref(), None),
        };
        let variables = tokenizer.specials.clone().into_iter().chain(config.template_args.clone()).collect();
        let template = source.map(|source| Template::new(source, for_tools, variables, now)).transpose()?;
        if template.is_none() && config.system_prompt.is_some() {
            return Err(
                input_error!("`system_prompt` needs a chat template, and there is none").at_key("system_prompt")
            );
        }
        let mut end_of_turn = None;
        if let Some(template) = &template {
            let text =
                template.render(&values(&[message("user", "Hi"), message("assistant", PLACEHOLDER)]), None, false)?;
            let Some((_, after)) = text.split_once(PLACEHOLDER) else {
                bail!("the chat template does not write the assistant's reply")
            };
            let specials = tokenizer.inner.get_added_tokens_decoder().into_iter().filter(|(_, token)| token.special);
            let placed = specials.filter_map(|(id, token)| {
                Some((after.find(&token.content)?, std::cmp::Reverse(token.content.len()), id, token.content))
            });
            end_of_turn = placed.min().map(|(.., id, text)| (id, text));
        }
        let (stop, end_of_turn) = end_of_turn.unzip();
        let stops: indexmap::IndexSet<u32> = stop.into_iter().chain(tokenizer.stops.iter().copied()).collect();
        let system_prompt = config.system_prompt.clone();
        let limit = config.max_seq_length;
        Ok(Self {
            tokenizer: tokenizer.clone(),
            tokeniser: Tokeniser::new(tokenizer),
            template,
            own_template,
            system_prompt,
            limit,
            end_of_turn,
            stops: stops.into_iter().collect(),
        })
    }

    /// The ids that ask for a reply to `text`: a user's turn, or with no template the text itself.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let messages = values(&self.with_system(vec![message("user", text)]));
        let rendered = self.template.as_ref().map(|template| template.render(&messages, None, true)).transpose()?;
        let (ids, cut) = self
            .tokens(&Marked { text: rendered.unwrap_or(text.into()), trained: Vec::new() }, self.template.is_none())?;
        match (ids.is_empty(), cut) {
            (true, _) => bail!("the prompt is empty"),
            (_, true) => bail!("the prompt is longer than `max_seq_length`, {} tokens", self.limit),
            _ => Ok(ids),
        }
    }

    pub fn encode(&self, content: &Content) -> Result<Encoded> {
        let mut encoded = Encoded::default();
        if content.has_empty_reply() {
            encoded.oddities.push(Oddity::EmptyReply);
        }
        let plain = |prompt: &str, completion: &str| {
            let eos = self
                .tokenizer
                .eos()
                .ok_or_else(|| input_error!("the tokenizer has no EOS token to end the row with"))?;
            let text = [prompt, completion, eos].concat();
            Ok::<_, crate::Error>(vec![Marked { trained: std::iter::once(prompt.len()..text.len()).collect(), text }])
        };
        let (texts, templated) = match (content, &self.template) {
            (Content::Text(text), _) => (plain("", text)?, false),
            (Content::Pair { system: Some(_), .. } | Content::Chat { .. }, None) => {
                bail!("a conversation needs a chat template, and there is none; set `chat_template` to a file")
            }
            (Content::Pair { prompt, completion, .. }, None) => (plain(prompt, completion)?, false),
            (Content::Pair { system, prompt, completion }, Some(template)) => {
                let system = system.iter().map(|system| message("system", system));
                let messages = system.chain([message("user", prompt), message("assistant", completion)]).collect();
                (self.conversation(template, messages, None, 0, &mut encoded)?, true)
            }
            (Content::Chat { messages, tools, from }, Some(template)) => {
                (self.conversation(template, messages.clone(), tools.as_ref(), *from, &mut encoded)?, true)
            }
        };
        for text in texts {
            let (tokens, cut) = self.tokens(&text, !templated)?;
            encoded.cut |= cut;
            if self.has_doubled_end(&tokens) {
                encoded.oddities.push(Oddity::DoubledEnd);
            }
            encoded.sequences.extend(Some(tokens).filter(|tokens| tokens.iter().any(|token| token & TRAINED != 0)));
        }
        Ok(encoded)
    }

    fn with_system(&self, mut messages: Vec<Record>) -> Vec<Record> {
        let has_own = messages.first().is_some_and(|first| first["role"] == "system" || first["role"] == "developer");
        messages.splice(0..0, self.system_prompt.iter().filter(|_| !has_own).map(|system| message("system", system)));
        messages
    }

    fn conversation(
        &self,
        template: &Template,
        given: Vec<Record>,
        tools: Option<&serde_json::Value>,
        from: usize,
        encoded: &mut Encoded,
    ) -> Result<Vec<Marked>> {
        let count = given.len();
        let messages = self.with_system(given);
        let turns = values(&messages);
        let tool_values = tools.map(|tools| Value::from(Serde(tools)));
        let render = |turns: &[Value], open| template.render(turns, tool_values.as_ref(), open);
        let mut texts = Vec::<Marked>::new();
        let mut unchecked = 0;
        let mut measure_at = 4 * self.limit.min(1 << 30);
        for index in (from + messages.len() - count..messages.len()).filter(|&index| is_trained_reply(&messages[index]))
        {
            let prompt = match render(&turns[..index], true) {
                Err(_) if index == 0 => {
                    encoded.oddities.push(Oddity::UnpromptedReply);
                    continue;
                }
                prompt => prompt?,
            };
            // Each turn renders all before it, so a long conversation ends where the rest would be cut anyway.
            if prompt.len() > measure_at {
                measure_at = 2 * prompt.len();
                encoded.cut = self.tokens(&Marked { text: prompt.clone(), trained: Vec::new() }, false)?.1;
                if encoded.cut {
                    break;
                }
            }
            let whole = render(&turns[..=index], false)?;
            let start = if whole.starts_with(&prompt) {
                prompt.len()
            } else {
                let stand_in =
                    render(&[&turns[..index], &values(&[message("assistant", PLACEHOLDER)])].concat(), false)?;
                let before = stand_in.rfind(PLACEHOLDER).map_or(stand_in.as_str(), |at| &stand_in[..at]);
                let start =
                    whole.floor_char_boundary(whole.bytes().zip(before.bytes()).take_while(|(a, b)| a == b).count());
                if before == prompt && !prompt[start..].trim().is_empty() {
                    bail!(
                        "the chat template begins this reply otherwise than its prompt does; has it reasoning, with thinking turned off?"
                    );
                }
                start
            };
            let text = [&prompt, self.through_end_of_turn(&whole[start..], &messages[index])].concat();
            encoded.left_out.extend(messages[unchecked..=index].iter().filter_map(|message| left_out(message, &text)));
            let tool = tools.and_then(|tools| tools[0]["function"]["name"].as_str().or(tools[0]["name"].as_str()));
            encoded.left_out.extend(tool.filter(|name| !prompt.contains(name)).map(|_| "the tools"));
            unchecked = index + 1;
            let mut trained = texts.pop_if(|last| prompt.starts_with(&last.text)).unwrap_or_default().trained;
            trained.push(prompt.len()..text.len());
            texts.push(Marked { text, trained });
        }
        Ok(texts)
    }

    fn through_end_of_turn<'a>(&self, reply: &'a str, message: &Record) -> &'a str {
        let Some(end) = self.end_of_turn.as_deref() else { return reply };
        let quoted = message["content"].as_str().map_or(0, |content| content.matches(end).count());
        reply.match_indices(end).nth(quoted).map_or(reply, |(at, _)| &reply[..at + end.len()])
    }

    /// A text's flagged tokens up to the limit, and whether there were more.
    fn tokens(&self, marked: &Marked, specials: bool) -> Result<(Vec<u32>, bool)> {
        /// Tokens past the limit after which the rest of the text cannot change those before it.
        const MARGIN: usize = 64;
        let text = marked.text.as_str();
        let enough = self.limit.saturating_add(MARGIN);
        let mut taken = enough.saturating_mul(8);
        let tokens = loop {
            let tokens = self.tokeniser.tokens(&text[..text.floor_char_boundary(taken)], specials)?;
            if taken >= text.len() || tokens.len() > enough {
                break tokens;
            }
            taken *= 2;
        };
        let flag = |(position, Token { id, bytes }): (usize, &Token)| {
            if *id as usize >= self.tokenizer.size {
                let token = quote(&self.tokenizer.decode(&[*id], true));
                bail!("the token {token} is not among the model's {}", self.tokenizer.size);
            }
            let is_trained = marked.trained.iter().any(|span| bytes.start < span.end && bytes.end > span.start);
            Ok(if is_trained && position > 0 { id | TRAINED } else { *id })
        };
        let flagged = tokens.iter().take(self.limit).enumerate().map(flag).collect::<Result<_>>()?;
        Ok((flagged, tokens.len() > self.limit))
    }

    /// Whether a text that had its own BOS or stop has been given another.
    fn has_doubled_end(&self, tokens: &[u32]) -> bool {
        let same = |pair: Option<&[u32; 2]>| {
            pair.map(|pair| pair.map(|token| token & !TRAINED)).filter(|[a, b]| a == b).map(|[id, _]| id)
        };
        same(tokens.last_chunk()).is_some_and(|id| self.stops.contains(&id))
            || same(tokens.first_chunk()).is_some_and(|id| {
                self.tokenizer.bos().and_then(|bos| self.tokenizer.inner.token_to_id(bos)) == Some(id)
            })
    }
}

fn values(messages: &[Record]) -> Vec<Value> {
    messages.iter().map(|message| Value::from(Serde(message))).collect()
}

/// What of a message is missing from its rendering. Templates trim and escape, so its last word stands for it.
fn left_out(message: &Record, text: &str) -> Option<&'static str> {
    let call =
        message.get("tool_calls").and_then(|calls| calls[0]["function"]["name"].as_str().or(calls[0]["name"].as_str()));
    if call.is_some_and(|name| !text.contains(name)) {
        return Some("a tool call");
    }
    let is_missing = |field: &str| {
        let mut words = message
            .get(field)
            .and_then(serde_json::Value::as_str)
            .unwrap_or_default()
            .rsplit(|c: char| !c.is_alphanumeric());
        words.find(|word| !word.is_empty()).is_some_and(|word| !text.contains(word))
    };
    if is_missing("reasoning_content") || is_missing("thinking") {
        return Some("reasoning");
    }
    is_missing("content").then(|| match message["role"].as_str() {
        Some("user") => "a user message",
        Some("assistant") => "an assistant message",
        Some("tool") => "a tool's result",
        _ => "the system message",
    })
}
