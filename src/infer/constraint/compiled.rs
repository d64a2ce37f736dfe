//! [`Constraint`], a rule that has been compiled, and [`RowConstraint`], which follows one reply through it.

use std::{fmt::Display, sync::Arc, thread};

use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar};

use super::{
    grammar::reply_grammar,
    rule::{ContentRule, ReplyRule},
    thought_starts::ThoughtStarts,
    vocabulary::factory_for,
};
use crate::{
    data::{CallPlace, ContentKind, PromptEnd, ReplyFormat, ReplyReader},
    error::{Error, Result, input_error},
    model::Tokenizer,
    ops::TokenSet,
    text::{clip, one_line},
};

/// Compiling recurses through a schema's nesting and its references. This is enough for the largest that is allowed.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// Those of llguidance's errors that would not tell a user what to change, and what is said in their place.
const REWORDED: [(&str, &str); 2] = [
    ("NoExtensionBias", "no reply satisfies it, as happens when a `$ref` leads only back to itself"),
    ("coerce_one_of", "the alternatives of a `oneOf` may overlap; use `anyOf`"),
];

/// A rule for the replies of one model. Any number of rows can share it.
#[derive(Clone)]
pub struct Constraint {
    /// A reply's start, for each [`PromptEnd`].
    before_thought: Matcher,
    in_thought: Matcher,
    after_thought: Matcher,
    thought_starts: ThoughtStarts,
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
    /// This is set until the first token, if it is for the model to choose whether it reasons.
    pub thought_starts: Option<ThoughtStarts>,
}

impl Constraint {
    /// Compiles a rule. If it cannot be honoured, the error names the part of it that is the cause.
    pub fn new(rule: &ReplyRule, format: &ReplyFormat, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        rule.validate()?;
        let factory = factory_for(tokenizer)?;

        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let compiler = builder
                .spawn_scoped(scope, || Self::compile(rule, format, tokenizer, &factory))
                .map_err(Error::failure)?;
            compiler.join().unwrap_or_else(|_| Err(cannot_be_honoured("its grammar could not be compiled")))
        })
    }

    fn compile(rule: &ReplyRule, format: &ReplyFormat, tokenizer: &Tokenizer, factory: &ParserFactory) -> Result<Self> {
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
            after_thought: matcher_after(PromptEnd::ClosedThought)?,
            before_thought: matcher_after(PromptEnd::TurnStart)?,
            in_thought: matcher_after(PromptEnd::OpenThought)?,
            thought_starts: ThoughtStarts::of(format, tokenizer)?,
            call_place,
            content_kind,
        })
    }

    /// Begins a reply, and tells its `reader` to leave the content as it is constrained to be.
    pub(in crate::infer) fn begin(&self, reader: &mut ReplyReader, stop_tokens: &[u32]) -> Result<RowConstraint> {
        reader.call_place = self.call_place;
        reader.content_kind = self.content_kind;

        let (matcher, thought_starts) = match reader.prompt_end() {
            PromptEnd::TurnStart => (&self.before_thought, Some(self.thought_starts.clone())),
            PromptEnd::OpenThought => (&self.in_thought, None),
            PromptEnd::ClosedThought => (&self.after_thought, None),
        };
        // If the model may choose to reason, its first token is still picked as if it had finished reasoning, lest the
        // constraint drive it to a thought. `ThoughtStarts` begins one only if the unconstrained model would.
        let for_first_token = if thought_starts.is_some() { &self.after_thought } else { matcher };
        let allowed = next_tokens(&mut for_first_token.clone(), stop_tokens)?.into();
        Ok(RowConstraint { matcher: matcher.clone(), stop_tokens: stop_tokens.into(), allowed, thought_starts })
    }
}

impl RowConstraint {
    /// Goes on past a token that does not end the reply.
    pub fn advance(&mut self, token: u32) -> Result<()> {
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
    let mut cause = cause.to_string();
    for (its_words, ours) in REWORDED {
        if cause.contains(its_words) {
            cause = ours.into();
        }
    }

    // llguidance begins with a place in the grammar and ends by quoting it, and the user has never seen that.
    // The quoted lines begin with their numbers, and the place has the form `at …): `.
    let lines = cause.lines().take_while(|line| !line.trim_start().starts_with(|letter: char| letter.is_ascii_digit()));
    let cause = one_line(&lines.collect::<Vec<_>>().join(" "));
    let after_place = cause.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    input_error!("the constraint cannot be honoured: {}", clip(after_place.map_or(&cause, |(_, rest)| rest), 300))
}
