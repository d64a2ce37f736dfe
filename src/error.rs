//! The crate's one error type, and the ways to make one from a failed read or write, or from a panic.
//!
//! An error is data: its kind, the file, line and config key at fault, what would have been right, and the sentences
//! that say so. It becomes text only where it is shown, so code that needs one of those parts never reads the message.

use std::{
    any::Any,
    fmt, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::text::{display_path, nearest, suggest};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A config, flag, data file, model or adapter is wrong, and the message says how.
    Input,
    /// The model hub could not be reached.
    Network,
    /// The device ran out of memory.
    OutOfMemory,
    /// The work was abandoned on request.
    Cancelled,
    /// Anything else: a full disk, a run that diverged.
    Failure,
}

/// An error. As text, its first line stands alone, and further lines show the place and the remedy.
///
/// Its serde form passes between processes of one version, and is not for storing.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    /// Where it happened, innermost first.
    places: Vec<Place>,
    message: String,
    candidates: Option<Candidates>,
    /// The lines after the first.
    notes: Vec<String>,
    /// The dotted config key at fault.
    key: Option<String>,
    /// Whether that key's file and line have been looked up.
    is_located: bool,
    /// A config key, and a value for it that would probably fix the error.
    suggested_setting: Option<(String, serde_json::Value)>,
    /// Whether a write has failed for lack of room, and so may succeed later.
    #[serde(default)]
    is_disk_full: bool,
    /// Further errors that were found together with this one.
    others: Vec<Error>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Place {
    File {
        path: PathBuf,
        line: Option<usize>,
    },
    /// Any other place, such as a flag or a step of a graph.
    Described(String),
}

impl Place {
    fn text(&self, show_path: impl Fn(&Path) -> String) -> String {
        match self {
            Self::File { path, line: Some(line) } => format!("{}:{line}", show_path(path)),
            Self::File { path, line: None } => show_path(path),
            Self::Described(place) => place.clone(),
        }
    }
}

/// The file that an error is in, and the line there if that is known.
pub(crate) struct ErrorLocation<'a> {
    pub path: &'a Path,
    pub line: Option<usize>,
}

/// A name that was not found, and the names that there are.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Candidates {
    given: String,
    known: Vec<String>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            places: Vec::new(),
            message: message.to_string(),
            candidates: None,
            notes: Vec::new(),
            key: None,
            is_located: false,
            suggested_setting: None,
            is_disk_full: false,
            others: Vec::new(),
        }))
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether it is a write that has failed because the disk, or the user's quota on it, is full.
    pub(crate) fn is_disk_full(&self) -> bool {
        self.0.is_disk_full
    }

    /// An [`ErrorKind::Failure`] error.
    pub(crate) fn failure(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failure, message)
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "cancelled")
    }

    /// Fails with all of `errors` as one, unless there are none. The first gives the kind and the headline.
    pub(crate) fn all(errors: impl IntoIterator<Item = Self>) -> Result<()> {
        let mut errors = errors.into_iter().flat_map(Self::into_each);
        let Some(mut first) = errors.next() else { return Ok(()) };
        first.0.others = errors.collect();
        Err(first)
    }

    /// This error and each that was found together with it, one by one.
    pub(crate) fn into_each(mut self) -> impl Iterator<Item = Self> {
        let others = std::mem::take(&mut self.0.others);
        std::iter::once(self).chain(others)
    }

    /// Changes this error and each that was found together with it.
    pub(crate) fn map_each(mut self, mut change: impl FnMut(Self) -> Self) -> Self {
        let others = std::mem::take(&mut self.0.others);
        let mut first = change(self);
        for other in others {
            first.0.others.push(change(other));
        }
        first
    }

    /// Keeps at most `limit` of the errors that were found together. If any are dropped, `note` follows the last.
    pub(crate) fn truncated(mut self, limit: usize, note: impl fmt::Display) -> Self {
        // This error is one of the `limit`.
        if self.0.others.len() < limit {
            return self;
        }

        self.0.others.truncate(limit.saturating_sub(1));
        match self.0.others.last_mut() {
            Some(last) => last.0.notes.push(note.to_string()),
            None => self.0.notes.push(note.to_string()),
        }
        self
    }

    /// Says in which file it happened, and on which line, counting from 1. That is shown in front of the message.
    pub(crate) fn in_file(mut self, path: &Path, line: Option<usize>) -> Self {
        self.0.places.push(Place::File { path: path.into(), line });
        self
    }

    /// Says where it happened, when that is not a file. That is shown in front of the message.
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        self.0.places.push(Place::Described(place.to_string()));
        self
    }

    /// Says that the name `given` is not among those that are `known`. The nearest, or all, follow the message.
    pub(crate) fn with_candidates<T: AsRef<str>>(mut self, given: &str, known: impl IntoIterator<Item = T>) -> Self {
        let known = known.into_iter().map(|name| name.as_ref().into()).collect();
        self.0.candidates = Some(Candidates { given: given.into(), known });
        self
    }

    /// Adds a line after the message.
    pub(crate) fn note(mut self, line: impl fmt::Display) -> Self {
        self.0.notes.push(line.to_string());
        self
    }

    /// Records a setting that would probably fix the error, for code that can try it. This changes no text.
    pub(crate) fn suggesting(mut self, key: &str, value: serde_json::Value) -> Self {
        self.0.suggested_setting = Some((key.into(), value));
        self
    }

    /// Blames a config key, unless a more exact one is still waiting to be located.
    pub(crate) fn at_key(mut self, key: impl fmt::Display) -> Self {
        if self.key().is_none() {
            self.0.key = Some(key.to_string());
            self.0.is_located = false;
        }
        self
    }

    /// Notes that the blamed key's file and line have been looked up, so that nothing does it again.
    pub(crate) fn located(mut self) -> Self {
        self.0.is_located = true;
        self
    }

    /// Takes `prefix` off the key that it blames.
    pub(crate) fn strip_key_prefix(mut self, prefix: &str) -> Self {
        if let Some(key) = &mut self.0.key {
            *key = key.trim_start_matches(prefix).into();
        }
        self
    }

    /// The config key that it blames, as long as that has not been located.
    pub(crate) fn key(&self) -> Option<&str> {
        if self.0.is_located {
            return None;
        }
        self.0.key.as_deref()
    }

    /// The outermost file that it names, and the line there. That is the one for a user to open.
    pub(crate) fn location(&self) -> Option<ErrorLocation<'_>> {
        for place in self.0.places.iter().rev() {
            if let Place::File { path, line } = place {
                return Some(ErrorLocation { path, line: *line });
            }
        }
        None
    }

    /// The value that [`Self::suggesting`] recorded for this key.
    pub(crate) fn suggested_value(&self, key: &str) -> Option<&serde_json::Value> {
        let (suggested_key, value) = self.0.suggested_setting.as_ref()?;
        if suggested_key == key { Some(value) } else { None }
    }

    /// The known name that was probably meant, if [`Self::with_candidates`] was given one that is near enough.
    pub(crate) fn nearest_candidate(&self) -> Option<&str> {
        let candidates = self.0.candidates.as_ref()?;
        nearest(&candidates.given, &candidates.known)
    }

    /// The first line of its text.
    pub(crate) fn headline(&self) -> String {
        self.headline_with(display_path)
    }

    /// The first line of its text, with each file shown as `show_path` gives it.
    pub(crate) fn headline_with(&self, show_path: impl Fn(&Path) -> String) -> String {
        self.sentence(show_path).lines().next().unwrap_or_default().into()
    }

    /// The places, the message and the candidates.
    fn sentence(&self, show_path: impl Fn(&Path) -> String) -> String {
        let mut sentence = String::new();
        for place in self.0.places.iter().rev() {
            sentence.push_str(&place.text(&show_path));
            sentence.push_str(": ");
        }

        sentence.push_str(&self.0.message);
        if let Some(Candidates { given, known }) = &self.0.candidates {
            sentence.push_str("; ");
            sentence.push_str(&suggest(given, known));
        }
        sentence
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sentence(display_path))?;
        for note in &self.0.notes {
            write!(f, "\n{note}")?;
        }
        for other in &self.0.others {
            write!(f, "\n{other}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        if let candle_core::Error::WithBacktrace { inner, .. } = error {
            return Self::from(*inner);
        }
        if loradeck_ops::cuda::is_out_of_memory(&error) {
            return Self::new(ErrorKind::OutOfMemory, "the GPU is out of memory");
        }
        Self::failure(error)
    }
}

/// Names the file in a failed read or write.
pub(crate) trait FileResult<T> {
    /// Turns a failed read into "cannot read PATH". It is an [`ErrorKind::Input`] error, since the user can fix it.
    fn reading(self, path: &Path) -> Result<T>;
    /// Turns a failed write into "cannot write PATH", which is an [`ErrorKind::Failure`].
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> FileResult<T> for Result<T, E> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|error| input_error!("cannot read {}: {}", display_path(path), cause(error)))
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let error: io::Error = error.into();
            let is_disk_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);

            let mut failure = Error::failure(format!("cannot write {}: {}", display_path(path), cause(error)));
            failure.0.is_disk_full = is_disk_full;
            failure
        })
    }
}

/// The text of an I/O error, without its `(os error N)` ending.
fn cause(error: impl Into<io::Error>) -> String {
    let text = error.into().to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

thread_local!(static IS_CATCHING_PANIC: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

/// Whether a panic on this thread will be caught by [`catch_panic`], and so needs no report.
pub(crate) fn is_catching_panic() -> bool {
    IS_CATCHING_PANIC.get()
}

/// Runs work whose failure must not end the process, such as a preview beside a run. A panic becomes an error.
pub(crate) fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_panic(work) {
        Ok(result) => result,
        Err(message) => Err(Error::failure(format!("an internal error occurred: {message}"))),
    }
}

/// Runs code that may panic on bad input. A panic is not printed, and its message is the error.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static INSTALL_HOOK: std::sync::Once = std::sync::Once::new();
    INSTALL_HOOK.call_once(silence_caught_panics);

    let was_catching = IS_CATCHING_PANIC.replace(true);
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    IS_CATCHING_PANIC.set(was_catching);

    result.map_err(|payload| panic_message(payload.as_ref()))
}

/// Wraps the panic hook, so that it reports only the panics that [`catch_panic`] will not catch.
fn silence_caught_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !is_catching_panic() {
            report(panic);
        }
    }));
}

/// The text that a panic was given. It is empty if the payload is not text.
fn panic_message(payload: &(dyn Any + Send)) -> String {
    if let Some(message) = payload.downcast_ref::<String>() {
        return message.clone();
    }
    if let Some(message) = payload.downcast_ref::<&str>() {
        return message.to_string();
    }
    String::new()
}

/// An [`ErrorKind::Input`] error, from `format!` arguments.
macro_rules! input_error {
    ($($message:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::Input, format!($($message)*))
    };
}

/// Returns an [`ErrorKind::Input`] error.
macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::error::input_error!($($message)*))
    };
}

pub(crate) use bail;
pub(crate) use input_error;
