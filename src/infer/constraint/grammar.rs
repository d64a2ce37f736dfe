//! Writes the grammar of a whole reply: its reasoning, and then its content or its calls.

use llguidance::regex_to_lark;

use super::{
    call_grammar::calls_after_opening,
    lark::{ANY_TEXT, Lark, Unsupported, one_of, quoted},
    rule::{ContentRule, ReplyRule},
};
use crate::{
    data::{PromptEnd, ReplyFormat, Thought},
    error::{Result, bail},
};

/// The white space that a model may write before its content or its calls.
const PADDING: &str = r"/[ \n]{1,4}/?";

/// The grammar of a reply that follows `rule`, after a prompt that ends in this way.
pub fn reply_grammar(rule: &ReplyRule, format: &ReplyFormat, prompt_end: PromptEnd) -> Result<String> {
    let mut lark = Lark::new(&format.marker_tokens);
    let mut start = Vec::new();

    match (prompt_end, format.thought()) {
        (PromptEnd::TurnStart, Some(_)) => {
            let mut thoughts = Vec::new();
            for thought in &format.thoughts {
                thoughts.push(format!(
                    "{} {}",
                    lark.marker(thought.open.trim()),
                    rest_of_thought(thought, rule, &mut lark)
                ));
            }
            start.push(format!("{}?", one_of(thoughts)));
        }
        (PromptEnd::OpenThought, Some(thought)) => start.push(rest_of_thought(thought, rule, &mut lark)),
        (PromptEnd::ClosedThought, _) | (_, None) => {}
    }

    if !rule.is_space_significant() && rule.content != Some(ContentRule::Any) {
        start.push(PADDING.into());
    }
    start.push(one_of(answers(rule, format, &mut lark)?));
    Ok(lark.finish(&start.join(" ")))
}

/// The expression for reasoning that has been opened, with the marker that closes it.
fn rest_of_thought(thought: &Thought, rule: &ReplyRule, lark: &mut Lark) -> String {
    // Content that may begin with white space of its own follows exactly that of the marker.
    lark.text_through(if rule.is_space_significant() { thought.close.trim_start() } else { thought.close.trim() })
}

/// An expression for each thing that may follow the reasoning.
fn answers(rule: &ReplyRule, format: &ReplyFormat, lark: &mut Lark) -> Result<Vec<String>> {
    let header = format.content_header.trim();
    let mut answers = Vec::new();
    if let Some(content) = &rule.content {
        answers.push(format!("{} {}", lark.marker(header), content_expression(content, lark)));
    }

    if let Some(call_rule) = &rule.calls {
        let Some(calls) = &format.calls else { bail!("the chat template has no way to write a tool call") };
        let may_follow_text = rule.content == Some(ContentRule::Any) && header.is_empty() && !calls.is_bare();

        let opening = if may_follow_text {
            // The text ends where a reader takes the calls to begin.
            let trigger = calls.trigger();
            let after_trigger = calls.opening.trim_start().strip_prefix(&trigger).unwrap_or_default();
            format!("{} {}", lark.text_through(&trigger), lark.marker(after_trigger))
        } else if rule.content == Some(ContentRule::Any) || rule.is_space_significant() {
            lark.marker(&calls.opening)
        } else {
            lark.marker(calls.opening.trim_start())
        };
        answers.push(format!("{opening} {}", calls_after_opening(call_rule, calls, lark)?));
    }
    Ok(answers)
}

fn content_expression(rule: &ContentRule, lark: &mut Lark) -> String {
    match rule {
        ContentRule::Any => ANY_TEXT.into(),
        ContentRule::Json(schema) => lark.json(schema, Unsupported::Refuse),
        // The `d` makes `\d` an ASCII digit, and not one of any script.
        ContentRule::Regex(pattern) => format!("/(?:{})/", regex_to_lark(pattern, "d")),
        ContentRule::Choices(choices) => lark.terminal(&one_of(choices.iter().map(|choice| quoted(choice)))),
    }
}
