//! Makes minijinja behave as Jinja does in Python, where chat templates rely on it: the tests of a value's type, `%`, and
//! the methods of strings, lists and dicts that minijinja's own compatibility layer lacks or has only in part.

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    formatting::{FormatStyle, format},
    value::{Kwargs, ValueKind, from_args},
};

/// The widest that a string may be padded.
const MAX_WIDTH: usize = 1 << 20;

/// Adds all of it to an environment.
pub fn install(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    environment.set_unknown_method_callback(
        move |state: &mut State, value: &Value, name: &str, arguments: &[Value]| {
            let own = match value.kind() {
                ValueKind::String => string_method(value.as_str().unwrap_or_default(), name, arguments)?,
                ValueKind::Seq | ValueKind::Map => collection_method(value, name, arguments)?,
                _ => None,
            };
            own.map_or_else(|| minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments), Ok)
        },
    );
    environment.add_filter("percent", percent);
    environment.add_filter("wordcount", |text: &str| {
        text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count()
    });
    environment.add_test("callable", |_: &Value| false);
    let has_items = |value: &Value| {
        matches!(
            value.kind(),
            ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Iterable
        )
    };
    environment.add_test("iterable", has_items);
    environment.add_test("sequence", has_items);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
}

fn invalid(message: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Python's `left % right`, which formats a string and takes the remainder of a number.
fn percent(left: Value, right: Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        let arguments = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right] };
        return format(FormatStyle::Printf, pattern, &arguments).map(Value::from);
    }
    if let (true, Some(a), Some(b)) = (left.is_integer() && right.is_integer(), left.as_i64(), right.as_i64()) {
        let remainder = a.checked_rem(b).ok_or_else(|| invalid("it divides by zero"))?;
        return Ok(Value::from(if remainder != 0 && (remainder < 0) != (b < 0) { remainder + b } else { remainder }));
    }
    let (a, b) = (f64::try_from(left)?, f64::try_from(right)?);
    Ok(Value::from(a - b * (a / b).floor()))
}

/// The part of `text` from the character `start` to `end`, counted as in a slice, and the number of characters before it.
fn window(text: &str, start: Option<i64>, end: Option<i64>) -> (&str, usize) {
    let length = text.chars().count() as i64;
    let place = |index: i64| (if index < 0 { index + length } else { index }).clamp(0, length) as usize;
    let byte = |place: usize| text.char_indices().nth(place).map_or(text.len(), |(at, _)| at);
    let (start, end) = (place(start.unwrap_or(0)), place(end.unwrap_or(length)));
    (&text[byte(start)..byte(end.max(start))], start)
}

/// Calls a method of Python's `str`, or returns `None` for one that is left to minijinja.
fn string_method(text: &str, name: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match name {
        "removeprefix" | "removesuffix" => {
            let (part,): (&str,) = from_args(arguments)?;
            (if name == "removeprefix" { text.strip_prefix(part) } else { text.strip_suffix(part) })
                .unwrap_or(text)
                .into()
        }
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(arguments)?;
            let (found, whole) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            found.map_or(whole, |(before, after)| [before, separator, after]).into_iter().collect()
        }
        "find" | "rfind" | "index" | "rindex" | "count" => {
            let (part, start, end): (&str, Option<i64>, Option<i64>) = from_args(arguments)?;
            let (text, skipped) = window(text, start, end);
            match if name.starts_with('r') { text.rfind(part) } else { text.find(part) } {
                _ if name == "count" => text.matches(part).count().into(),
                Some(at) => (skipped + text[..at].chars().count()).into(),
                None if name.ends_with("find") => (-1).into(),
                None => return Err(invalid("substring not found")),
            }
        }
        "startswith" | "endswith" if arguments.len() > 1 => {
            let (part, start, end): (&str, Option<i64>, Option<i64>) = from_args(arguments)?;
            let (text, _) = window(text, start, end);
            (if name == "startswith" { text.starts_with(part) } else { text.ends_with(part) }).into()
        }
        "split" | "rsplit" => {
            let (separator, most, options): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
            let separator = separator.or(options.get("sep")?);
            let most = most.or(options.get("maxsplit")?).and_then(|most| usize::try_from(most).ok());
            split(text, separator, most.unwrap_or(usize::MAX), name == "rsplit").into_iter().collect()
        }
        "ljust" | "rjust" | "center" | "zfill" => {
            let (width, fill): (i64, Option<char>) = from_args(arguments)?;
            let missing = (width.clamp(0, MAX_WIDTH as i64) as usize).saturating_sub(text.chars().count());
            let left = match name {
                "ljust" => 0,
                "center" => missing / 2 + (missing & width as usize & 1),
                _ => missing,
            };
            let (sign, digits) = text.split_at(usize::from(name == "zfill" && text.starts_with(['+', '-'])));
            let fill = fill.unwrap_or(if name == "zfill" { '0' } else { ' ' }).to_string();
            [sign, &fill.repeat(left), digits, &fill.repeat(missing - left)].concat().into()
        }
        "title" => title_case(text).into(),
        "istitle" => (title_case(text) == text && text.chars().any(char::is_uppercase)).into(),
        "isprintable" => text.chars().all(|c| c == ' ' || !c.is_control() && !c.is_whitespace()).into(),
        "casefold" => text.to_lowercase().replace('ß', "ss").into(),
        "swapcase" => text
            .chars()
            .map(|c| if c.is_uppercase() { c.to_lowercase().to_string() } else { c.to_uppercase().to_string() })
            .collect::<String>()
            .into(),
        "isdecimal" => (!text.is_empty() && text.chars().all(|c| c.is_ascii_digit())).into(),
        "isidentifier" => (text.starts_with(|c: char| !c.is_numeric())
            && text.chars().all(|c| c.is_alphanumeric() || c == '_'))
        .into(),
        _ => return Ok(None),
    }))
}

/// Python's `str.title`, for which a word is a run of letters.
fn title_case(text: &str) -> String {
    let follows_letter = std::iter::once(false).chain(text.chars().map(char::is_alphabetic));
    let cased = |(c, follows_letter): (char, bool)| match follows_letter {
        true => c.to_lowercase().to_string(),
        false => c.to_uppercase().to_string(),
    };
    text.chars().zip(follows_letter).map(cased).collect()
}

/// Splits at most `most` times, at a separator or else at runs of white space.
fn split<'a>(text: &'a str, separator: Option<&str>, most: usize, from_right: bool) -> Vec<&'a str> {
    let mut parts: Vec<_> = match separator {
        Some(separator) if from_right => text.rsplitn(most.saturating_add(1), separator).collect(),
        Some(separator) => text.splitn(most.saturating_add(1), separator).collect(),
        None => {
            let (mut parts, mut rest) = (Vec::new(), if from_right { text.trim_end() } else { text.trim_start() });
            while !rest.is_empty() {
                let cut = match from_right {
                    true => rest.rsplit_once(char::is_whitespace).map(|(rest, word)| (word, rest.trim_end())),
                    false => rest.split_once(char::is_whitespace).map(|(word, rest)| (word, rest.trim_start())),
                };
                let (word, after) = cut.filter(|_| parts.len() < most).unwrap_or((rest, ""));
                parts.push(word);
                rest = after;
            }
            parts
        }
    };
    if from_right {
        parts.reverse();
    }
    parts
}

/// Calls a method of a list or a dict that changes nothing, or returns `None` for one that is left to minijinja.
fn collection_method(value: &Value, name: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    Ok(match (name, value.kind()) {
        ("copy", _) => Some(value.clone()),
        ("index", ValueKind::Seq) => {
            let (item,): (&Value,) = from_args(arguments)?;
            Some(
                value
                    .try_iter()?
                    .position(|other| other == *item)
                    .ok_or_else(|| invalid("the item is not in the list"))?
                    .into(),
            )
        }
        _ => None,
    })
}
