//! A config file's text, which is kept after parsing so that any later error can be shown at the line of its key.

use std::{
    cell::OnceCell,
    ops::Range,
    path::{Path, PathBuf},
};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use yamlpath::{Component, Document, Route};

use super::{
    deserialize::deserialize,
    python_yaml,
    yaml::{self, SyntaxError},
};
use crate::{
    error::{Error, Result, input_error},
    files::read_text,
    text::{clip, printable},
};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A YAML file's path and its text, with `\n` line ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, MAX_FILE_BYTES)?;
        Ok(Self { path: path.into(), text: text.replace("\r\n", "\n") })
    }

    /// Reads the file if there is one. A broken link counts as present, so that it is reported.
    pub fn read_if_present(path: &Path) -> Result<Option<Self>> {
        if !path.exists() && !path.is_symlink() {
            return Ok(None);
        }
        Ok(Some(Self::read(path)?))
    }

    /// The file as a tree of JSON values. A syntax error is shown at its line.
    pub fn value(&self) -> Result<Value> {
        let parsed = yaml::parse(&self.text).map_err(|syntax| self.explain_syntax(&syntax))?;
        // The empty text is the dotted key of the file's root, from which an error builds the key that it blames.
        yaml::to_json(parsed, "").map_err(|error| self.locate(error))
    }

    /// The file as [`Self::value`] gives it, but read as a tool in Python reads it.
    /// That is YAML 1.1, in which `yes` and `off` are booleans, and a key may be given twice.
    pub fn value_in_python(&self) -> Result<Value> {
        let parsed = python_yaml::parse(&self.text).map_err(|syntax| self.explain_syntax(&syntax))?;
        yaml::to_json(parsed, "").map_err(|error| self.locate(error))
    }

    fn explain_syntax(&self, syntax: &SyntaxError) -> Error {
        let start = syntax.offset.map(|offset| self.text.floor_char_boundary(offset));
        let span = start.map(|start| start..start);
        let error = self.with_snippet(input_error!("{}", clip(&syntax.message, 300)), span);

        // A tab or a no-break space looks like a plain space in the snippet, so the error names it.
        for (character, name) in [('\t', "a tab"), ('\u{a0}', "a no-break space")] {
            if let Some(index) = self.text.lines().position(|line| line.contains(character)) {
                let line = index + 1;
                return error.note(format_args!("Line {line} has {name}, and YAML is laid out with plain spaces."));
            }
        }
        error
    }

    /// The file as a `T`, or all of its mistakes, each at its line. An empty file is an empty mapping.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let mut value = self.value()?;
        if value.is_null() {
            value = Value::Object(Map::new());
        }
        deserialize(value).map_err(|error| self.locate(error))
    }

    /// Shows each error in `error` at the line of the key that it blames, or of the nearest enclosing key in the file.
    pub fn locate(&self, error: Error) -> Error {
        let locator = Locator::new(self);
        error.map_each(|error| locator.locate(error))
    }

    /// The line of a dotted key, or of the nearest enclosing key in the file, counting from 1.
    pub fn line_of(&self, key: &str) -> Option<usize> {
        let span = Locator::new(self).span(key)?;
        Some(self.line_at(span.start))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text[..offset].matches('\n').count()
    }

    /// Puts this file on an error. With a `span` of bytes, it also adds the line number and the underlined line.
    fn with_snippet(&self, error: Error, span: Option<Range<usize>>) -> Error {
        let Some(span) = span else {
            return error.in_file(&self.path, None).located();
        };

        let line_start = self.text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = self.text[line_start..].lines().next().unwrap_or_default();
        let line_number = self.line_at(line_start);

        let underline_start = printable_offset(line, span.start - line_start);
        let underline_end = printable_offset(line, span.end - line_start);
        let underline = AnnotationKind::Primary.span(underline_start..underline_end);
        let snippet = Snippet::source(printable(line)).line_start(line_number).annotation(underline);
        let group = Group::with_level(Level::ERROR).element(snippet);
        let drawn = Renderer::plain().term_width(100).render(&[group]);

        error.in_file(&self.path, Some(line_number)).note(drawn).located()
    }
}

/// Where a byte of `line` is in the printable line, in which a control code has become a longer character.
fn printable_offset(line: &str, offset: usize) -> usize {
    let before = &line[..line.floor_char_boundary(offset)];
    printable(before).len()
}

/// Finds the lines of keys in one [`Source`]. The text is parsed once, however many errors there are to locate.
pub(super) struct Locator<'a> {
    pub source: &'a Source,
    document: OnceCell<Option<Document>>,
}

impl<'a> Locator<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { source, document: OnceCell::new() }
    }

    /// Shows one error at the line of the key that it blames, or of the nearest enclosing key in the file.
    pub fn locate(&self, error: Error) -> Error {
        let span = error.key().and_then(|key| self.span(key));
        self.source.with_snippet(error, span)
    }

    /// The bytes of a dotted key and its value, or those of the nearest enclosing key in the file.
    fn span(&self, key: &str) -> Option<Range<usize>> {
        let document = self.document.get_or_init(|| Document::new(self.source.text.as_str()).ok());
        let document = document.as_ref()?;

        // The key is followed a name at a time, and the span is that of the deepest one that is found.
        let mut walk = Walk { route: Route::default(), rest: key };
        let mut span = None;
        while let Some(deeper) = walk.descend(document) {
            if let Ok(found) = document.query_pretty(&deeper.route) {
                let (start, end) = found.location.byte_span;
                span = Some(start..end);
            }
            walk = deeper;
        }
        span
    }
}

/// How far a dotted key has been followed into a document.
struct Walk<'k> {
    route: Route<'k>,
    /// The part of the key that lies beyond `route`.
    rest: &'k str,
}

impl Walk<'_> {
    /// Follows the key's next name or index, if the document has it.
    fn descend(&self, document: &Document) -> Option<Self> {
        if self.rest.is_empty() {
            return None;
        }

        // A name may itself contain dots, as a glob does, so each dot is tried as the end of the name.
        let dots = self.rest.match_indices('.').map(|(at, _)| at);
        for end in dots.chain([self.rest.len()]) {
            let name = &self.rest[..end];
            let rest = self.rest.get(end + 1..).unwrap_or_default();

            // A number is tried as a list's index first, and then as a mapping's key.
            if let Ok(index) = name.parse() {
                let route = self.route.with_key(Component::Index(index));
                if document.query_exists(&route) {
                    return Some(Self { route, rest });
                }
            }

            let route = self.route.with_key(Component::from(name));
            if document.query_exists(&route) {
                return Some(Self { route, rest });
            }
        }
        None
    }
}
