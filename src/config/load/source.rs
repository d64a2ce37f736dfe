//! A config file's text, which is kept after parsing so that any later error can be shown at the line of its key.

use std::{
    cell::OnceCell,
    ops::Range,
    path::{Path, PathBuf},
};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use yamlpath::{Component, Document, Route};

use super::{deserialize::deserialize, yaml};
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
        Ok(Self { path: path.into(), text: read_text(path, MAX_FILE_BYTES)?.replace("\r\n", "\n") })
    }

    /// Reads the file if there is one. A broken link counts as present, so that it is reported.
    pub fn read_if_present(path: &Path) -> Result<Option<Self>> {
        (path.exists() || path.is_symlink()).then(|| Self::read(path)).transpose()
    }

    /// The file as a tree of JSON values. A syntax error is shown at its line.
    pub fn value(&self) -> Result<Value> {
        let parsed = yaml::parse(&self.text).map_err(|syntax| {
            let start = syntax.offset.map(|offset| self.text.floor_char_boundary(offset));
            let error =
                self.with_snippet(input_error!("{}", clip(&syntax.message, 300)), start.map(|start| start..start));
            // A tab or a no-break space looks like a plain space in the snippet, so the error names it.
            let unseen = [('\t', "a tab"), ('\u{a0}', "a no-break space")]
                .into_iter()
                .find_map(|(sign, name)| Some((1 + self.text.lines().position(|line| line.contains(sign))?, name)));
            unseen.into_iter().fold(error, |error, (line, name)| {
                error.note(format_args!("Line {line} has {name}, and YAML is laid out with plain spaces."))
            })
        })?;
        yaml::to_json(parsed, "").map_err(|error| self.locate(error))
    }

    /// The file as a `T`, or all of its mistakes, each at its line. An empty file is an empty mapping.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let value = self.value()?;
        deserialize(if value.is_null() { Value::Object(Default::default()) } else { value })
            .map_err(|error| self.locate(error))
    }

    /// Shows each error in `error` at the line of the key that it blames, or of the nearest enclosing key in the file.
    pub fn locate(&self, error: Error) -> Error {
        let locator = Locator::new(self);
        error.map_each(|error| locator.locate(error))
    }

    /// The line of a dotted key, or of the nearest enclosing key in the file, counting from 1.
    pub fn line_of(&self, key: &str) -> Option<usize> {
        Locator::new(self).span(key).map(|span| self.line_at(span.start))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text[..offset].matches('\n').count()
    }

    /// Puts this file on an error. With a `span` of bytes, it also adds the line number and the underlined line.
    fn with_snippet(&self, error: Error, span: Option<Range<usize>>) -> Error {
        let Some(span) = span else { return error.in_file(&self.path, None).located() };
        let start = self.text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = self.text[start..].lines().next().unwrap_or_default();
        let number = self.line_at(start);
        // Offsets are measured in the printable line, where a control code has become a longer character.
        let shown = |end: usize| printable(&line[..line.floor_char_boundary(end - start)]).len();
        let snippet = Snippet::source(printable(line)).line_start(number);
        let snippet = snippet.annotation(AnnotationKind::Primary.span(shown(span.start)..shown(span.end)));
        let drawn = Renderer::plain().term_width(100).render(&[Group::with_level(Level::ERROR).element(snippet)]);
        error.in_file(&self.path, Some(number)).note(drawn).located()
    }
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
        let document = self.document.get_or_init(|| Document::new(self.source.text.as_str()).ok()).as_ref()?;
        let mut route = Route::default();
        let mut rest = key;
        let mut span = None;
        while !rest.is_empty() {
            // A name may itself contain dots, as a glob does, so each dot is tried as the end of the name.
            let ends = rest.match_indices('.').map(|(at, _)| at).chain([rest.len()]);
            let parts = ends.flat_map(|end| {
                let index = rest[..end].parse().ok().map(|index| (Component::Index(index), end));
                index.into_iter().chain([(Component::from(&rest[..end]), end)])
            });
            let Some((longer, end)) =
                parts.map(|(part, end)| (route.with_key(part), end)).find(|(longer, _)| document.query_exists(longer))
            else {
                break;
            };
            span = document.query_pretty(&longer).ok().map(|found| found.location.byte_span).or(span);
            route = longer;
            rest = rest.get(end + 1..).unwrap_or_default();
        }
        span.map(|(start, end)| start..end)
    }
}
