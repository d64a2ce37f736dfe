//! The rewards that need no command.

use fancy_regex::Regex;

use super::{attempt::Attempt, number::last_number};
use crate::{data::ReplyFormat, eval::metrics::TextCounts};

/// 1 if the reply's content has a match. The content never has the markers of reasoning and calls, so a pattern that names
/// one is looked for in all that the model has written.
pub fn regex(pattern: &Regex, attempt: &Attempt) -> f64 {
    let is_about_markers = names_marker(pattern.as_str(), attempt.format);
    let text = if is_about_markers { &attempt.text } else { &attempt.reply.parts.content };
    if !is_about_markers && attempt.reply.is_cut_in_reasoning() {
        return 0.0;
    }
    // A search that backtracks beyond the library's limit has found nothing.
    f64::from(pattern.is_match(text).unwrap_or(false))
}

fn names_marker(pattern: &str, format: &ReplyFormat) -> bool {
    // Both `<think>` and `</think>` are in a pattern such as `<\/?think>`.
    let bare = |text: &str| text.replace(['\\', '/', '?'], "");
    let pattern = bare(pattern);
    format.tags().into_iter().any(|tag| pattern.contains(&bare(tag)))
}

/// 1 if the last number of the reply equals the last number of the reference.
pub fn final_number(reply: &str, reference: &str) -> f64 {
    let Some(number) = last_number(reply) else {
        return 0.0;
    };
    f64::from(last_number(reference) == Some(number))
}

/// 1 if the reply is a JSON object or array.
pub fn json(reply: &str) -> f64 {
    let Ok(value) = serde_json::from_str::<serde_json::Value>(reply) else {
        return 0.0;
    };
    f64::from(value.is_object() || value.is_array())
}

/// The reply's chrF, from 0 to 1.
pub fn chrf(reply: &str, reference: &str) -> f64 {
    let mut counts = TextCounts::default();
    counts.count(reply, reference);
    counts.metrics().chrf / 100.0
}

/// 0 at the `target` number of tokens, and 1 less for each `most` tokens away from it.
pub fn length(tokens: usize, target: usize, most: usize) -> f64 {
    // Negating would give -0.0 at the target.
    0.0 - tokens.abs_diff(target) as f64 / most as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reward_scores_a_text() {
        assert_eq!(final_number(r"It is \frac{3}{8}.", "0.375"), 1.0);
        assert_eq!(final_number(r"It is \frac{3}{8}.", "5/8"), 0.0);
        assert_eq!(final_number("so 42.0", "#### 42"), 1.0);
        assert_eq!(final_number("none", "none"), 0.0);

        assert_eq!(json(" {\"a\": [1]}\n"), 1.0);
        assert_eq!(json("42"), 0.0);
        assert_eq!(json("{"), 0.0);

        assert_eq!(chrf("a cat", "a cat"), 1.0);
        assert_eq!(chrf("xyz", "a cat"), 0.0);
        assert_eq!(length(30, 10, 40), -0.5);
    }
}
