//! Finds the last number of a text, which may be a decimal, a fraction or a mixed number.
//!
//! Reading a decimal and dividing two whole numbers both give the nearest float, so `3/10` is exactly `0.3`.

use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};

/// A dash after a digit or a letter is no sign.
const SIGN: &str = r"(?<![\w)])[-−]";
/// A dash with a space after it is most often punctuation or a subtraction. It is a sign where a formula begins, or before
/// a command in LaTeX if no number comes before it.
const SPACED_SIGN: &str = r"(?:(?<=[={$(])|(?<== ))[-−] +|(?<![\w)}])(?<![0-9)}] )[-−] +(?=\\)";
/// It may have commas between its thousands.
const DECIMAL: &str = r"(?>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)";
/// The argument of a command in LaTeX: one digit, or braces with at most one level of others inside.
const ARGUMENT: &str = r"[0-9]|\{(?>[^{}]+|\{[^{}]*\})*\}";
/// A numerator that is written without LaTeX. Most other words and letters before a slash are units.
const PLAIN_TERM: &str = r"(?<![A-Za-z])(?:pi|[nxyz])|(?:sqrt)?\([^()]{1,40}\)";

static NUMBER: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let in_latex = format!(r"\\[dtc]?frac\s*(?<top>{ARGUMENT})\s*(?<bottom>{ARGUMENT})");
    let constants = format!(r"(?:\\pi|π|√[0-9]+|\\sqrt ?(?:{ARGUMENT}))+");
    let left = format!("{constants}|{PLAIN_TERM}|{DECIMAL}");
    let right = format!("-?(?:(?:{DECIMAL})?{constants}|{DECIMAL})");
    // Three numbers between slashes are a date.
    let with_slash = format!(r"(?<![0-9]/)(?<left>{left}) ?/ ?(?<right>{right})(?!/[0-9])");
    let whole_part = format!(r"(?<whole>{DECIMAL})(?: |\\,|~)?");

    let fraction = format!("(?:{whole_part})?(?<fraction>{in_latex}|{with_slash})");
    Regex::new(&format!("(?<sign>{SIGN}|{SPACED_SIGN})?(?:{fraction}|(?<decimal>{DECIMAL}))")).ok()
});

const FRACTION_SIGNS: [(char, &str); 9] = [
    ('½', r"\frac12"),
    ('⅓', r"\frac13"),
    ('⅔', r"\frac23"),
    ('¼', r"\frac14"),
    ('¾', r"\frac34"),
    ('⅛', r"\frac18"),
    ('⅜', r"\frac38"),
    ('⅝', r"\frac58"),
    ('⅞', r"\frac78"),
];

/// A number that a text has.
#[derive(Debug, PartialEq)]
pub enum Number {
    Value(f64),
    /// A fraction such as `\frac{\pi}{4}`, which equals only one that is written with the same terms.
    Symbolic {
        is_negative: bool,
        numerator: String,
        denominator: String,
    },
}

pub fn last_number(text: &str) -> Option<Number> {
    let mut text = text.to_owned();
    for (sign, in_latex) in FRACTION_SIGNS {
        text = text.replace(sign, in_latex);
    }

    let found = NUMBER.as_ref()?.captures_iter(&text).map_while(Result::ok).last()?;
    let sign = if found.name("sign").is_some() { -1.0 } else { 1.0 };
    match found.name("decimal") {
        Some(decimal) => Some(Number::Value(sign * value_of(decimal.as_str())?)),
        None => fraction_of(&found, sign),
    }
}

fn fraction_of(found: &Captures, sign: f64) -> Option<Number> {
    let numerator = bare_term(found.name("top").or(found.name("left"))?.as_str());
    let denominator = bare_term(found.name("bottom").or(found.name("right"))?.as_str());
    let Some((top, bottom)) = value_of(&numerator).zip(value_of(&denominator)) else {
        let numerator = match found.name("whole") {
            Some(factor) => product(factor.as_str(), &numerator),
            None => numerator,
        };
        return Some(Number::Symbolic { is_negative: sign < 0.0, numerator, denominator });
    };
    if bottom == 0.0 {
        return None;
    }

    let Some(whole) = found.name("whole") else {
        return Some(Number::Value(sign * top / bottom));
    };
    let whole = value_of(whole.as_str())?;
    let is_mixed_number = whole.fract() == 0.0 && 0.0 < top && top < bottom;
    // Otherwise the number before the fraction is another one, and the sign is that one's.
    Some(Number::Value(if is_mixed_number { sign * (whole * bottom + top) / bottom } else { top / bottom }))
}

/// A number times a term, as a numerator would have it.
fn product(factor: &str, term: &str) -> String {
    let needs_brackets = term.starts_with(|first: char| first.is_ascii_digit()) || term.contains(['+', '-']);
    if needs_brackets { format!("{factor}({term})") } else { format!("{factor}{term}") }
}

/// A numerator or a denominator without its braces and its spaces.
fn bare_term(term: &str) -> String {
    let inside = term.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    inside.unwrap_or(term).split_whitespace().collect()
}

fn value_of(decimal: &str) -> Option<f64> {
    decimal.replace(',', "").replace('−', "-").parse().ok()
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
            (r"\boxed{−8}", -8.0),
            ("So 3/8.", 0.375),
            ("3 / 10", 0.3),
            ("12/16", 0.75),
            ("-2/6", -1.0 / 3.0),
            (r"$\boxed{\frac{3}{8}}$", 0.375),
            (r"\dfrac{ -1,000 }{16}", -62.5),
            (r"-\tfrac12", -0.5),
            (r"- \frac{1}{2}", -0.5),
            (r"It is - \frac{1}{2}", -0.5),
            ("x = - 4", -4.0),
            (r"3 - \frac{1}{2}", 0.5),
            ("In all:\n- 4 pears", 4.0),
            ("tea w/ 2 sugars", 2.0),
            ("2 1/2 cups", 2.5),
            (r"-1\frac{1}{10}", -1.1),
            ("2¾", 2.75),
            ("Step 2 9/4", 2.25),
            ("2\n1/2", 0.5),
            ("48/2 = 24", 24.0),
            ("60 km/h", 60.0),
            ("on 12/25/2024", 2024.0),
        ] {
            assert_eq!(last_number(text), Some(Number::Value(number)), "{text}");
        }
        assert_eq!(last_number("1/0"), None);
    }

    #[test]
    fn a_fraction_with_symbols_is_not_its_denominator() {
        let number = last_number(r"\frac{\sqrt{3}}{4}");
        assert_eq!(number, last_number(r"So it is \dfrac{ \sqrt{3} }4."));
        for other in ["4", r"\frac{\sqrt{2}}{4}", r"-\frac{\sqrt{3}}{4}"] {
            assert_ne!(number, last_number(other), "{other}");
        }
    }

    #[test]
    fn symbols_beside_a_slash_and_a_factor_before_a_fraction_are_a_part_of_it() {
        for (text, same, other) in [
            (r"\pi/4", r"\frac{\pi}{4}", "4"),
            (r"\sqrt{3}/2", r"\frac{\sqrt{3}}{2}", "2"),
            (r"1/\sqrt{2}", r"\frac{1}{\sqrt{2}}", "2"),
            ("-3x/2", r"-\frac{3x}{2}", "x/2"),
            ("(1 + √5)/2", "(1+√5) / 2", "2"),
            (r"3\frac{\pi}{4}", r"3\pi/4", r"\frac{\pi}{4}"),
            (r"3\frac{2\pi}{5}", r"3 \frac{2\pi}{5}", r"\frac{32\pi}{5}"),
        ] {
            assert_eq!(last_number(text), last_number(same), "{text}");
            assert_ne!(last_number(text), last_number(other), "{text}");
        }
    }
}
