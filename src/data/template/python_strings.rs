//! Implements the methods of Python's `str` that minijinja's own compatibility layer lacks or has only in part.
//!
//! As in Python, a position in a string counts characters, and a negative one counts from the end.

use minijinja::{
    Error, Value,
    value::{Kwargs, from_args},
};

use super::python_compat::invalid;

/// The widest that a string may be padded.
const MAX_WIDTH: usize = 1 << 20;

/// The end of a string from which a method works.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Left,
    Right,
}

/// Where a string goes when it is padded.
#[derive(Clone, Copy, PartialEq)]
enum Alignment {
    Left,
    Center,
    Right,
    /// To the right, with zeros between its sign and its digits.
    Number,
}

/// Calls a method of Python's `str`, or returns `None` for one that is left to minijinja.
pub fn string_method(text: &str, name: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let result = match name {
        "removeprefix" => remove_affix(text, arguments, Side::Left)?.into(),
        "removesuffix" => remove_affix(text, arguments, Side::Right)?.into(),
        "partition" => partition(text, arguments, Side::Left)?,
        "rpartition" => partition(text, arguments, Side::Right)?,
        "split" => split(text, arguments, Side::Left)?,
        "rsplit" => split(text, arguments, Side::Right)?,

        "find" => Search::new(text, arguments)?.find(Side::Left),
        "rfind" => Search::new(text, arguments)?.find(Side::Right),
        "index" => Search::new(text, arguments)?.index(Side::Left)?,
        "rindex" => Search::new(text, arguments)?.index(Side::Right)?,
        "count" => Search::new(text, arguments)?.count().into(),
        // With one argument, which may be a tuple, these two are left to minijinja.
        "startswith" if arguments.len() > 1 => Search::new(text, arguments)?.is_at(Side::Left).into(),
        "endswith" if arguments.len() > 1 => Search::new(text, arguments)?.is_at(Side::Right).into(),

        "ljust" => pad(text, arguments, Alignment::Left)?.into(),
        "center" => pad(text, arguments, Alignment::Center)?.into(),
        "rjust" => pad(text, arguments, Alignment::Right)?.into(),
        "zfill" => pad(text, arguments, Alignment::Number)?.into(),

        "title" => title_case(text).into(),
        "casefold" => text.to_lowercase().replace('ß', "ss").into(),
        "swapcase" => swap_case(text).into(),

        "istitle" => is_title(text).into(),
        "isprintable" => text.chars().all(is_printable).into(),
        "isdecimal" => is_decimal(text).into(),
        "isidentifier" => is_identifier(text).into(),
        _ => return Ok(None),
    };
    Ok(Some(result))
}

fn remove_affix<'a>(text: &'a str, arguments: &[Value], side: Side) -> Result<&'a str, Error> {
    let (affix,): (&str,) = from_args(arguments)?;
    let stripped = match side {
        Side::Left => text.strip_prefix(affix),
        Side::Right => text.strip_suffix(affix),
    };
    Ok(stripped.unwrap_or(text))
}

fn partition(text: &str, arguments: &[Value], side: Side) -> Result<Value, Error> {
    let (separator,): (&str,) = from_args(arguments)?;
    let found = match side {
        Side::Left => text.split_once(separator),
        Side::Right => text.rsplit_once(separator),
    };

    let parts = match found {
        Some((before, after)) => [before, separator, after],
        None if side == Side::Left => [text, "", ""],
        None => ["", "", text],
    };
    Ok(parts.into_iter().collect())
}

/// Splits at most `maxsplit` times, at `sep` or else at runs of white space.
fn split(text: &str, arguments: &[Value], side: Side) -> Result<Value, Error> {
    let (separator, max_splits, options): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    let separator = separator.or(options.get("sep")?);
    let max_splits = max_splits.or(options.get("maxsplit")?);
    // A negative number means that there is no limit.
    let max_splits = max_splits.and_then(|max_splits| usize::try_from(max_splits).ok()).unwrap_or(usize::MAX);

    let mut parts = match (separator, side) {
        (Some(separator), Side::Left) => text.splitn(max_splits.saturating_add(1), separator).collect(),
        (Some(separator), Side::Right) => text.rsplitn(max_splits.saturating_add(1), separator).collect(),
        (None, Side::Left) => words_from_left(text, max_splits),
        (None, Side::Right) => words_from_right(text, max_splits),
    };
    // Splitting from the right has given the last part first.
    if side == Side::Right {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

/// At most `max_splits` words from the start of a text, and then the rest of it.
fn words_from_left(text: &str, max_splits: usize) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut rest = text.trim_start();
    while parts.len() < max_splits
        && let Some((word, after)) = rest.split_once(char::is_whitespace)
    {
        parts.push(word);
        rest = after.trim_start();
    }
    if !rest.is_empty() {
        parts.push(rest);
    }
    parts
}

/// At most `max_splits` words from the end of a text, the last one first, and then the rest of it.
fn words_from_right(text: &str, max_splits: usize) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut rest = text.trim_end();
    while parts.len() < max_splits
        && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
    {
        parts.push(word);
        rest = before.trim_end();
    }
    if !rest.is_empty() {
        parts.push(rest);
    }
    parts
}

/// A search for a substring, from the arguments `(sub, start, end)`.
struct Search<'a> {
    wanted: &'a str,
    /// The part of the text from `start` to `end`.
    window: &'a str,
    /// How many characters come before the window.
    skipped: usize,
}

impl<'a> Search<'a> {
    fn new(text: &'a str, arguments: &'a [Value]) -> Result<Self, Error> {
        let (wanted, start, end): (&str, Option<i64>, Option<i64>) = from_args(arguments)?;
        let length = text.chars().count() as i64;
        let start = slice_bound(start.unwrap_or(0), length);
        let end = slice_bound(end.unwrap_or(length), length).max(start);

        let window = &text[byte_offset(text, start)..byte_offset(text, end)];
        Ok(Self { wanted, window, skipped: start })
    }

    fn position(&self, side: Side) -> Option<usize> {
        let offset = match side {
            Side::Left => self.window.find(self.wanted)?,
            Side::Right => self.window.rfind(self.wanted)?,
        };
        Some(self.skipped + self.window[..offset].chars().count())
    }

    /// The position of the substring, or -1.
    fn find(&self, side: Side) -> Value {
        self.position(side).map_or(Value::from(-1), Value::from)
    }

    /// The position of the substring, or an error.
    fn index(&self, side: Side) -> Result<Value, Error> {
        self.position(side).map(Value::from).ok_or_else(|| invalid("substring not found"))
    }

    fn count(&self) -> usize {
        self.window.matches(self.wanted).count()
    }

    fn is_at(&self, side: Side) -> bool {
        match side {
            Side::Left => self.window.starts_with(self.wanted),
            Side::Right => self.window.ends_with(self.wanted),
        }
    }
}

/// How many characters come before an index of a slice, in a text of this length.
fn slice_bound(index: i64, length: i64) -> usize {
    let from_start = if index < 0 { index + length } else { index };
    from_start.clamp(0, length) as usize
}

fn byte_offset(text: &str, characters: usize) -> usize {
    text.char_indices().nth(characters).map_or(text.len(), |(offset, _)| offset)
}

fn pad(text: &str, arguments: &[Value], alignment: Alignment) -> Result<String, Error> {
    let (width, fill): (i64, Option<char>) = from_args(arguments)?;
    let missing = (width.clamp(0, MAX_WIDTH as i64) as usize).saturating_sub(text.chars().count());
    let left_padding = match alignment {
        Alignment::Left => 0,
        // Python puts an odd character of padding on the left only if the width is odd too.
        Alignment::Center if width % 2 == 1 => missing.div_ceil(2),
        Alignment::Center => missing / 2,
        Alignment::Right | Alignment::Number => missing,
    };

    let is_number = alignment == Alignment::Number;
    let sign_length = if is_number && text.starts_with(['+', '-']) { 1 } else { 0 };
    let (sign, rest) = text.split_at(sign_length);
    let fill = fill.unwrap_or(if is_number { '0' } else { ' ' }).to_string();
    Ok([sign, &fill.repeat(left_padding), rest, &fill.repeat(missing - left_padding)].concat())
}

/// Python's `str.title`, for which a word is a run of letters.
fn title_case(text: &str) -> String {
    let mut cased = String::new();
    let mut follows_letter = false;
    for c in text.chars() {
        if follows_letter {
            cased.extend(c.to_lowercase());
        } else {
            cased.extend(c.to_uppercase());
        }
        follows_letter = c.is_alphabetic();
    }
    cased
}

fn swap_case(text: &str) -> String {
    let mut swapped = String::new();
    for c in text.chars() {
        if c.is_uppercase() {
            swapped.extend(c.to_lowercase());
        } else {
            swapped.extend(c.to_uppercase());
        }
    }
    swapped
}

fn is_title(text: &str) -> bool {
    title_case(text) == text && text.chars().any(char::is_uppercase)
}

fn is_printable(c: char) -> bool {
    c == ' ' || (!c.is_control() && !c.is_whitespace())
}

fn is_decimal(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_digit())
}

fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_numeric()) && text.chars().all(|c| c.is_alphanumeric() || c == '_')
}
