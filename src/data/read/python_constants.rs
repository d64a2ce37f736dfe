//! Makes JSON of what Python's `json.dumps` writes, which may have `NaN`, `Infinity` and `-Infinity` for numbers.
//!
//! NaN is what pandas has for an empty cell, so it becomes null. An infinity becomes the text that it was written as,
//! as other numbers in a column do.

use std::{
    borrow::Cow,
    collections::VecDeque,
    io::{self, BufRead, Read},
};

const LONGEST_CONSTANT: usize = "-Infinity".len();

/// One row's text, with the constants replaced.
pub fn replace_constants(text: &str) -> Cow<'_, str> {
    if !text.contains("NaN") && !text.contains("Infinity") {
        return text.into();
    }

    let mut replacer = Replacer::default();
    replacer.add(text.as_bytes());
    replacer.end_word();
    String::from_utf8_lossy(replacer.output.make_contiguous()).into_owned().into()
}

/// A reader of a whole file's text, with the constants replaced.
pub struct ReplacingReader<R> {
    inner: R,
    replacer: Replacer,
}

impl<R: BufRead> ReplacingReader<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, replacer: Replacer::default() }
    }
}

impl<R: BufRead> Read for ReplacingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.replacer.output.is_empty() {
            let bytes = self.inner.fill_buf()?;
            if bytes.is_empty() {
                self.replacer.end_word();
                break;
            }

            let count = bytes.len();
            self.replacer.add(bytes);
            self.inner.consume(count);
        }
        self.replacer.output.read(buffer)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    OutsideString,
    InString,
    AfterBackslash,
}

#[derive(Default)]
struct Replacer {
    place: Place,
    /// The letters outside a string that are held back, because they may turn out to be a constant.
    word: Vec<u8>,
    output: VecDeque<u8>,
}

impl Replacer {
    fn add(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.place == Place::OutsideString {
                let is_of_word = byte.is_ascii_alphabetic() || byte == b'-';
                if is_of_word && self.word.len() < LONGEST_CONSTANT {
                    self.word.push(byte);
                    continue;
                }
                self.end_word();
            }

            self.output.push_back(byte);
            self.place = match (self.place, byte) {
                (Place::OutsideString, b'"') | (Place::AfterBackslash, _) => Place::InString,
                (Place::InString, b'"') => Place::OutsideString,
                (Place::InString, b'\\') => Place::AfterBackslash,
                (place, _) => place,
            };
        }
    }

    /// Writes out the word that is held back, or its replacement if it is a constant.
    fn end_word(&mut self) {
        let replaced: &[u8] = match &self.word[..] {
            b"NaN" => b"null",
            b"Infinity" => b"\"Infinity\"",
            b"-Infinity" => b"\"-Infinity\"",
            other => other,
        };
        self.output.extend(replaced);
        self.word.clear();
    }
}
