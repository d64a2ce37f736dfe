//! The rewards that need no command.

use std::sync::LazyLock;

use fancy_regex::Regex;

use crate::eval::metrics::TextCounts;

/// A number, perhaps with a sign, commas between its thousands, and decimals. A dash after a digit is no sign.
static NUMBER: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"(?:(?<![\w)])[-−])?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)")
        .ok()
});

fn last_number(text: &str) -> Option<f64> {
    let numbers = NUMBER.as_ref()?.find_iter(text).map_while(Result::ok);
    let written = numbers.last()?.as_str();
    let plain = written.replace(',', "").replace('−', "-");
    plain.parse().ok()
}

pub fn exact_match(reply: &str, reference: &str) -> f64 {
    f64::from(reply.trim() == reference.trim())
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
    fn the_last_number_is_read_as_people_write_it() {
        for (text, number) in [
            ("3 + 4 = 7.", 7.0),
            ("It costs $1,234.50 in all", 1234.5),
            ("#### -12", -12.0),
            ("pages 10-12", 12.0),
            ("1,2,3", 3.0),
            ("about .5", 0.5),
            ("\\boxed{−8}", -8.0),
        ] {
            assert_eq!(last_number(text), Some(number), "{text}");
        }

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
