//! Describes how a family of models writes tool calls.

/// The calls of a reply are `opening`, a body, `between`, another body and so on, and then `closing`.
#[derive(Clone, Debug, PartialEq)]
pub struct CallFormat {
    pub opening: String,
    pub body: CallBody,
    /// `None` if a reply can have only one call.
    pub between: Option<String>,
    pub closing: String,
}

/// How a function's name and its arguments are written.
#[derive(Clone, Debug, PartialEq)]
pub enum CallBody {
    /// Both are in one JSON object, as in `{"name": "weather", "arguments": {"city": "Oslo"}}`.
    Object { name_key: String, arguments_key: String },
    /// The name is followed by a JSON object, as in `weather[ARGS]{"city": "Oslo"}`.
    NameAndJson { after_name: String },
    /// The name is followed by keys with their values, as in `weather(city='Oslo', days=2)`.
    NameAndPairs { after_name: String, pairs: Pairs },
}

/// Each argument is `before_key`, its key, `after_key`, its value and `after_value`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pairs {
    pub before_key: String,
    pub after_key: String,
    pub after_value: String,
    /// What stands between two arguments.
    pub separator: String,
    pub strings: Strings,
    /// Whether the keys are in alphabetical order.
    pub are_sorted: bool,
}

/// How an argument that is a string is written.
#[derive(Clone, Debug, PartialEq)]
pub enum Strings {
    /// As it is, so that only the tool's schema tells the string `7` from the number.
    Unquoted,
    /// As it is, between two of this mark.
    Between(String),
    /// With quotation marks and escapes, as in JSON or Python.
    Escaped,
}

impl CallFormat {
    /// Whether a call has no marker, and so looks like any other JSON.
    pub fn is_bare(&self) -> bool {
        self.opening.trim().is_empty()
    }

    /// The text at which a reply's calls are taken to begin.
    pub fn trigger(&self) -> String {
        match (&self.body, self.opening.split_whitespace().next()) {
            (_, Some(first_word)) => first_word.into(),
            (CallBody::Object { name_key, .. }, None) => format!("{{\"{name_key}\""),
            (_, None) => String::new(),
        }
    }

    /// What follows a function's name, unless that is inside an object.
    pub fn after_name(&self) -> &str {
        match &self.body {
            CallBody::Object { .. } => "",
            CallBody::NameAndJson { after_name } | CallBody::NameAndPairs { after_name, .. } => after_name,
        }
    }

    /// All its fixed texts.
    pub(super) fn markers(&self) -> Vec<&str> {
        let mut markers = vec![self.opening.as_str(), self.after_name(), &self.closing];
        markers.extend(self.between.as_deref());
        if let CallBody::NameAndPairs { pairs, .. } = &self.body {
            markers.extend(
                [&pairs.before_key, &pairs.after_key, &pairs.after_value, &pairs.separator].map(String::as_str),
            );
            if let Strings::Between(mark) = &pairs.strings {
                markers.push(mark);
            }
        }
        markers
    }
}
