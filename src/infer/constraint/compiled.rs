//! [`Constraint`], a rule that has been compiled, and [`RowConstraint`], which follows one reply through it.

use std::{fmt::Display, sync::Arc, thread};

use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar};

use super::{
    grammar::reply_grammar,
    rule::{ContentRule, ReplyRule},
    vocabulary::factory_for,
};
use crate::{
    data::{CallPlace, ContentKind, PromptEnd, ReplyFormat, ReplyReader},
    error::{Error, Result, input_error},
    model::Tokenizer,
    ops::{Picked, TokenSet},
    text::{clip, one_line},
};

/// Compiling recurses through a schema's nesting and its references. This is enough for the largest that is allowed.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// A rule for the replies of one model. Any number of rows can share it.
#[derive(Clone)]
pub struct Constraint {
    /// A reply's start, for each [`PromptEnd`].
    before_thought: Matcher,
    in_thought: Matcher,
    after_thought: Matcher,
    call_place: CallPlace,
    content_kind: ContentKind,
}

/// How far one reply has come in its constraint.
#[derive(Clone)]
pub struct RowConstraint {
    matcher: Matcher,
    stop_tokens: Vec<u32>,
    /// The tokens from which the next one is picked.
    pub allowed: Arc<TokenSet>,
    /// At the start of a reply that may have reasoning: the tokens that are allowed, with those that open a thought.
    allowed_with_thought: Option<TokenSet>,
}

impl Constraint {
    /// Compiles a rule. If it cannot be honoured, the error names the part of it that is the cause.
    pub fn new(rule: &ReplyRule, format: &ReplyFormat, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        rule.validate()?;
        let factory = factory_for(tokenizer)?;

        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let compiler =
                builder.spawn_scoped(scope, || Self::compile(rule, format, &factory)).map_err(Error::failure)?;
            compiler.join().unwrap_or_else(|_| Err(cannot_be_honoured("its grammar could not be compiled")))
        })
    }

    fn compile(rule: &ReplyRule, format: &ReplyFormat, factory: &ParserFactory) -> Result<Self> {
        let matcher_after = |prompt_end: PromptEnd| -> Result<Matcher> {
            let grammar = TopLevelGrammar::from_lark(reply_grammar(rule, format, prompt_end)?);
            let mut matcher = Matcher::new(factory.create_parser(grammar));
            // Some faults show only now, such as a pattern that nothing matches.
            matcher.compute_mask_or_eos().map_err(cannot_be_honoured)?;
            Ok(matcher)
        };

        let is_free = rule.content == Some(ContentRule::Any);
        let call_place = match &format.calls {
            Some(calls) if rule.calls.is_some() && is_free && !calls.is_bare() => CallPlace::Anywhere,
            Some(_) if rule.calls.is_some() => CallPlace::InPlaceOfContent,
            _ => CallPlace::Nowhere,
        };
        let content_kind = if is_free {
            ContentKind::Free
        } else if rule.is_space_significant() {
            ContentKind::Exact
        } else {
            ContentKind::Constrained
        };

        Ok(Self {
            after_thought: matcher_after(PromptEnd::AfterThought)?,
            before_thought: matcher_after(PromptEnd::BeforeThought)?,
            in_thought: matcher_after(PromptEnd::InThought)?,
            call_place,
            content_kind,
        })
    }

    /// Begins a reply, and tells its `reader` to leave the content as it is constrained to be.
    pub(in crate::infer) fn begin(&self, reader: &mut ReplyReader, stop_tokens: &[u32]) -> Result<RowConstraint> {
        reader.call_place = self.call_place;
        reader.content_kind = self.content_kind;

        let prompt_end = reader.prompt_end();
        let mut matcher = match prompt_end {
            PromptEnd::BeforeThought => self.before_thought.clone(),
            PromptEnd::InThought => self.in_thought.clone(),
            PromptEnd::AfterThought => self.after_thought.clone(),
        };
        let mut allowed = next_tokens(&mut matcher, stop_tokens)?;

        let mut allowed_with_thought = None;
        if prompt_end == PromptEnd::BeforeThought {
            let without_thought = next_tokens(&mut self.after_thought.clone(), stop_tokens)?;
            allowed_with_thought = Some(std::mem::replace(&mut allowed, without_thought));
        }
        Ok(RowConstraint { matcher, stop_tokens: stop_tokens.into(), allowed: allowed.into(), allowed_with_thought })
    }
}

impl RowConstraint {
    /// Whether the next pick must come with the likeliest token of all, for [`Self::with_thought_if_wanted`].
    pub fn needs_likeliest_token(&self) -> bool {
        self.allowed_with_thought.is_some()
    }

    /// Replaces a reply's first pick with the start of a thought, if that is the likeliest token of all. If such tokens
    /// were simply allowed, a model that never reasons could be driven to one when all that it would write is ruled out.
    pub fn with_thought_if_wanted(&self, picked: Picked) -> Picked {
        if let Some(with_thought) = &self.allowed_with_thought
            && let Some(&(token, log_prob)) = picked.alternatives.first()
            && with_thought.contains(token)
            && !self.allowed.contains(token)
        {
            return Picked { token, log_prob: Some(log_prob), ..picked };
        }
        picked
    }

    /// Goes on past a token that does not end the reply.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.allowed_with_thought = None;
        self.matcher.consume_token(token).map_err(cannot_be_honoured)?;
        self.allowed = next_tokens(&mut self.matcher, &self.stop_tokens)?.into();
        Ok(())
    }
}

/// The tokens that may come next. The stop tokens are among them only if the reply is complete.
fn next_tokens(matcher: &mut Matcher, stop_tokens: &[u32]) -> Result<TokenSet> {
    let mut mask = matcher.compute_mask_or_eos().map_err(cannot_be_honoured)?;
    // The last token is llguidance's own end of a text.
    let end_of_text = mask.len() - 1;
    let is_complete = mask.get(end_of_text);
    mask.set(end_of_text, false);

    for &token in stop_tokens {
        if (token as usize) < end_of_text {
            mask.set(token as usize, is_complete);
        }
    }
    if mask.is_zero() {
        return Err(cannot_be_honoured("the model has no token with which the reply could go on"));
    }
    Ok(TokenSet::from_words(mask.as_slice().into()))
}

fn cannot_be_honoured(cause: impl Display) -> Error {
    // llguidance begins with a place in the grammar and ends by quoting it, and the user has never seen that.
    let cause = cause.to_string();
    let lines = cause.lines().take_while(|line| !line.trim_start().starts_with(|letter: char| letter.is_ascii_digit()));
    let cause = one_line(&lines.collect::<Vec<_>>().join(" "));
    let after_place = cause.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    input_error!("the constraint cannot be honoured: {}", clip(after_place.map_or(&cause, |(_, rest)| rest), 300))
}
