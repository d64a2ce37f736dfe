//! Parses a list or a dict as Python prints it, which is how pandas and the datasets library put one in a table's cell.
//!
//! numpy's arrays are read too: they have no commas between their items, and inner ones are `array([…], dtype=object)`.
//! So is JSON, with the `NaN` and `Infinity` that Python adds to it. Nothing is evaluated.

use serde_json::{Map, Value};

use crate::{
    error::{Result, bail, input_error},
    text::{clip, quote},
};

/// The deepest that values may nest, which bounds the recursion. It is serde_json's limit too.
const MAX_DEPTH: usize = 128;

/// Parses a text that is one value.
pub fn parse_python(text: &str) -> Result<Value> {
    let (value, rest) = parse_python_start(text)?;
    if !rest.trim().is_empty() {
        bail!("it goes on after its end, at {}", quote(&clip(rest.trim(), 20)));
    }
    Ok(value)
}

/// Parses the value with which a text begins, and returns it with the rest of the text.
pub fn parse_python_start(text: &str) -> Result<(Value, &str)> {
    parse_marked_start(text, "")
}

/// Does what [`parse_python_start`] does, for a notation in which a string may also stand as it is between two of
/// `string_mark`, and a key needs no quotation marks. Gemma 4 writes its tools' arguments so.
pub fn parse_marked_start<'a>(text: &'a str, string_mark: &str) -> Result<(Value, &'a str)> {
    // Python's own quotation marks keep their meaning.
    let is_other_mark = !["", "'", "\""].contains(&string_mark);
    let mut parser = Parser { rest: text, string_mark: is_other_mark.then(|| string_mark.into()) };
    let value = parser.value(0)?;
    Ok((value, parser.rest))
}

struct Parser<'a> {
    rest: &'a str,
    string_mark: Option<String>,
}

impl<'a> Parser<'a> {
    /// Passes over white space, and then over `mark` if that comes next.
    fn skip(&mut self, mark: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(after) = self.rest.strip_prefix(mark) else { return false };
        self.rest = after;
        true
    }

    fn expect(&mut self, mark: char) -> Result<()> {
        if self.skip(mark) {
            return Ok(());
        }
        if self.rest.is_empty() {
            bail!("it is cut off");
        }
        bail!("`{mark}` is missing before {}", quote(&clip(self.rest, 20)))
    }

    fn next_char(&mut self) -> Result<char> {
        let Some(next) = self.rest.chars().next() else { bail!("it is cut off") };
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    fn value(&mut self, depth: usize) -> Result<Value> {
        if depth > MAX_DEPTH {
            bail!("it nests more than {MAX_DEPTH} deep");
        }

        self.rest = self.rest.trim_start();
        if let Some(mark) = &self.string_mark
            && let Some(inside) = self.rest.strip_prefix(mark)
        {
            let Some((text, rest)) = inside.split_once(mark) else { bail!("it is cut off") };
            self.rest = rest;
            return Ok(text.into());
        }

        let word = self.word();
        if word == "array" || word == "list" || (word.starts_with("np.") && self.rest.starts_with('(')) {
            return self.wrapped_value(depth + 1);
        }
        if !word.is_empty() {
            return constant(word);
        }

        match self.next_char()? {
            '[' => self.list(']', depth + 1),
            '(' => self.list(')', depth + 1),
            '{' => self.dict(depth + 1),
            mark @ ('\'' | '"') => self.string(mark),
            other => bail!("{} stands where a value should", quote(&other.to_string())),
        }
    }

    /// Takes the name or the number that comes next, which may be empty.
    fn word(&mut self) -> &'a str {
        let is_outside = |letter: char| !letter.is_ascii_alphanumeric() && !"_.+-".contains(letter);
        let end = self.rest.find(is_outside).unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        word
    }

    /// The value in the brackets after a type's name, as in `np.int64(3)` or `array([], dtype=object)`.
    fn wrapped_value(&mut self, depth: usize) -> Result<Value> {
        self.expect('(')?;
        let value = self.value(depth)?;
        // Any further arguments, such as `dtype=object`, are passed over.
        if self.skip(',') {
            self.rest = self.rest.trim_start_matches(|letter| letter != ')');
        }
        self.expect(')')?;
        Ok(value)
    }

    /// The items up to the closing bracket `end`. Commas are optional, since numpy writes none.
    fn list(&mut self, end: char, depth: usize) -> Result<Value> {
        let mut items = Vec::new();
        while !self.skip(end) {
            items.push(self.value(depth)?);
            self.skip(',');
        }
        Ok(Value::Array(items))
    }

    fn dict(&mut self, depth: usize) -> Result<Value> {
        let mut entries = Map::new();
        while !self.skip('}') {
            let key = self.key(depth)?;
            if entries.contains_key(&key) {
                bail!("{} is in one object twice", quote(&key));
            }

            self.expect(':')?;
            entries.insert(key, self.value(depth)?);
            if !self.skip(',') {
                self.expect('}')?;
                break;
            }
        }
        Ok(Value::Object(entries))
    }

    /// Takes a dict's key as a text. Only a notation with a `string_mark` has keys without quotation marks.
    fn key(&mut self, depth: usize) -> Result<String> {
        if let Some(mark) = &self.string_mark
            && !self.rest.starts_with(mark)
            && !self.rest.starts_with(['\'', '"'])
            && let Some(colon) = self.rest.find(':')
        {
            let (bare_key, rest) = self.rest.split_at(colon);
            self.rest = rest;
            return Ok(bare_key.trim_end().into());
        }

        match self.value(depth)? {
            Value::String(text) => Ok(text),
            other => Ok(other.to_string()),
        }
    }

    /// The string that the quotation `mark` has just opened.
    fn string(&mut self, mark: char) -> Result<Value> {
        let mut text = String::new();
        loop {
            match self.next_char()? {
                '\\' => text.push(self.escaped_char()?),
                letter if letter == mark => return Ok(text.into()),
                letter => text.push(letter),
            }
        }
    }

    /// The character that is meant by what follows a backslash.
    fn escaped_char(&mut self) -> Result<char> {
        let code = match self.next_char()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'b' => return Ok('\u{8}'),
            'f' => return Ok('\u{c}'),
            letter @ ('\\' | '\'' | '"' | '/') => return Ok(letter),
            'x' => self.hexadecimal(2)?,
            'u' => self.utf16_code()?,
            'U' => self.hexadecimal(8)?,
            other => bail!("{} is no escape", quote(&format!("\\{other}"))),
        };
        char::from_u32(code).ok_or_else(|| input_error!("it has an escape that is no character"))
    }

    /// The code after a `\u`. JSON writes a character above U+FFFF as two such escapes.
    fn utf16_code(&mut self) -> Result<u32> {
        let first = self.hexadecimal(4)?;
        if (0xd800..0xdc00).contains(&first)
            && let Some(rest) = self.rest.strip_prefix("\\u")
        {
            self.rest = rest;
            let units = [first as u16, self.hexadecimal(4)? as u16];
            if let Some(Ok(letter)) = char::decode_utf16(units).next() {
                return Ok(letter.into());
            }
        }
        Ok(first)
    }

    fn hexadecimal(&mut self, digits: usize) -> Result<u32> {
        let mut code = 0;
        for _ in 0..digits {
            let Some(digit) = self.next_char()?.to_digit(16) else { bail!("it has an escape that is no character") };
            code = code * 16 + digit;
        }
        Ok(code)
    }
}

/// The value of a name or a number. NaN is what pandas has for an empty cell, and JSON has no number for infinity.
fn constant(word: &str) -> Result<Value> {
    let value = match word {
        "None" | "null" | "nan" | "NaN" => Value::Null,
        "True" | "true" | "np.True_" => true.into(),
        "False" | "false" | "np.False_" => false.into(),
        "inf" | "Infinity" => "Infinity".into(),
        "-inf" | "-Infinity" => "-Infinity".into(),
        "..." => bail!("numpy has written `...` in place of most of its items; save the rows as JSON Lines"),
        _ => match (word.parse::<i64>(), word.parse::<u64>(), word.parse::<f64>()) {
            (Ok(whole), ..) => whole.into(),
            (_, Ok(whole), _) => whole.into(),
            (.., Ok(number)) => number.into(),
            _ => bail!("{} stands where a value should", quote(word)),
        },
    };
    Ok(value)
}
