//! A config file's text, kept so that any later error can be shown at its line.

use std::{
    hash::Hash,
    ops::Range,
    path::{Path, PathBuf},
};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use indexmap::IndexMap;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, IntoDeserializer},
};
use serde_json::Value;
use serde_path_to_error::Segment;
use yamlpath::{Component, Document, Route};

use super::yaml;
use crate::{
    error::{Error, Result, input_error},
    files::read_text,
    text::{clip, printable, quote, suggest},
};

const LARGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), text: read_text(path, LARGEST_FILE)?.replace("\r\n", "\n") })
    }

    pub fn read_if_present(path: &Path) -> Result<Option<Self>> {
        (path.exists() || path.is_symlink()).then(|| Self::read(path)).transpose()
    }

    pub fn value(&self) -> Result<Value> {
        let parsed = yaml::parse(&self.text).map_err(|syntax| {
            let start = syntax.offset.map(|offset| self.text.floor_char_boundary(offset));
            let error = self.show(input_error!("{}", clip(&syntax.message, 300)), start.map(|start| start..start));
            // Neither can be seen on the line.
            let unseen = [('\t', "a tab"), ('\u{a0}', "a no-break space")]
                .into_iter()
                .find_map(|(sign, name)| Some((1 + self.text.lines().position(|line| line.contains(sign))?, name)));
            unseen.into_iter().fold(error, |error, (line, name)| {
                error.note(format_args!("Line {line} has {name}, and YAML is laid out with plain spaces."))
            })
        })?;
        yaml::plain(parsed, "").map_err(|error| self.locate(error))
    }

    /// The file as one typed value. An empty file is an empty mapping.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let value = self.value()?;
        typed(if value.is_null() { Value::Object(Default::default()) } else { value })
            .map_err(|error| self.locate(error))
    }

    /// Shows an error at the line of the key that it blames, or of the nearest key around it that the file has.
    pub fn locate(&self, error: Error) -> Error {
        let span = error.key().and_then(|key| self.span(key));
        self.show(error, span)
    }

    pub fn line_of(&self, key: &str) -> Option<usize> {
        self.span(key).map(|span| self.line_at(span.start))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text[..offset].matches('\n').count()
    }

    fn span(&self, key: &str) -> Option<Range<usize>> {
        let document = Document::new(self.text.as_str()).ok()?;
        let mut route = Route::default();
        let mut rest = key;
        let mut span = None;
        while !rest.is_empty() {
            // A name may hold dots itself, as a glob does.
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

    fn show(&self, error: Error, span: Option<Range<usize>>) -> Error {
        let Some(span) = span else { return error.in_file(&self.path, None).located() };
        let start = self.text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = self.text[start..].lines().next().unwrap_or_default();
        let number = self.line_at(start);
        // Measured in what is shown, where control codes have become visible.
        let shown = |end: usize| printable(&line[..line.floor_char_boundary(end - start)]).len();
        let snippet = Snippet::source(printable(line)).line_start(number);
        let snippet = snippet.annotation(AnnotationKind::Primary.span(shown(span.start)..shown(span.end)));
        let drawn = Renderer::plain().term_width(100).render(&[Group::with_level(Level::ERROR).element(snippet)]);
        error.in_file(&self.path, Some(number)).note(drawn).located()
    }
}

/// A value as a type. An error blames the key, and says what would be right.
pub(super) fn typed<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let names = error.path().iter().filter_map(|segment| match segment {
            Segment::Seq { index } => Some(index.to_string()),
            Segment::Map { key } | Segment::Enum { variant: key } => Some(key.clone()),
            Segment::Unknown => None,
        });
        let key = names.collect::<Vec<_>>().join(".");
        input_error!("{}", reword(&key, &error.inner().to_string())).at_key(key)
    })
}

/// Reads a mapping whose keys are an enum. Read directly, such a key would be missing from an error's path.
pub fn by_name<'de, D, K, V>(deserializer: D) -> Result<IndexMap<K, V>, D::Error>
where
    D: Deserializer<'de>,
    K: DeserializeOwned + Hash + Eq,
    V: Deserialize<'de>,
{
    #[derive(Hash, PartialEq, Eq)]
    struct Named<K>(K);
    impl<'de, K: DeserializeOwned> Deserialize<'de> for Named<K> {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            K::deserialize(String::deserialize(deserializer)?.into_deserializer()).map(Self)
        }
    }
    Ok(IndexMap::<Named<K>, V>::deserialize(deserializer)?
        .into_iter()
        .map(|(Named(key), value)| (key, value))
        .collect())
}

/// serde's message in a user's words.
fn reword(key: &str, message: &str) -> String {
    let subject = if key.is_empty() { "the file".into() } else { quote(key) };
    for (opening, what) in [("unknown field `", "key"), ("unknown variant `", "value")] {
        if let Some((wrong, rest)) = message.strip_prefix(opening).and_then(|rest| rest.rsplit_once("`, expected ")) {
            return format!("unknown {what} {}; {}", quote(wrong), suggest(wrong, rest.split('`').skip(1).step_by(2)));
        }
    }
    if let Some(name) = message.strip_prefix("missing field ") {
        return format!("{name} is required");
    }
    let mismatch = ["invalid type: ", "invalid value: "].iter().find_map(|opening| message.strip_prefix(opening));
    let Some((found, wanted)) = mismatch.and_then(|rest| rest.rsplit_once(", expected ")) else {
        return format!("{subject}: {}", clip(message, 300));
    };
    let wanted = match wanted {
        "f64" | "f32" => "a number",
        "usize" | "u64" | "u32" => "a whole number, 0 or more",
        "a nonzero usize" => "a whole number, 1 or more",
        "a boolean" => "true or false",
        "a string" | "path string" if found.contains(char::is_numeric) => "text (put a number in quotes)",
        "a string" | "path string" => "text",
        "map with a single key" => "one name with its settings",
        "a sequence" => "a list",
        "string or map" => "a name",
        other if other.starts_with("struct ") || other == "a map" => "a mapping of keys to values",
        other => other,
    };
    let found = match found {
        "null" | "unit value" => "empty".into(),
        "sequence" => "a list".into(),
        "map" => "a mapping".into(),
        _ => clip(found.trim_start_matches("floating point ").trim_start_matches("integer "), 100).replacen(
            "string ",
            "the text ",
            1,
        ),
    };
    format!("{subject} must be {wanted}, but is {found}")
}
