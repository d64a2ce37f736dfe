//! The one error type: a message for a person, and a kind that picks the exit status.

use std::{fmt, io, path::Path};

use serde::{Deserialize, Serialize};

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

/// An error whose first line stands alone, and whose further lines show the place and the remedy.
///
/// Its serde form passes between processes of one version, and is not for storing.
#[derive(Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// The dotted config key at fault, until whoever holds the file's text turns it into a line.
    key: Option<String>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), key: None }
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn failure(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failure, message)
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "cancelled")
    }

    pub(crate) fn headline(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }

    /// Says where it happened, in front of the message.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Adds a line after the message.
    pub(crate) fn note(self, line: impl fmt::Display) -> Self {
        Self { message: format!("{}\n{line}", self.message), ..self }
    }

    /// Blames a config key, unless a more exact one is blamed already.
    pub(crate) fn at_key(mut self, key: impl fmt::Display) -> Self {
        self.key.get_or_insert_with(|| key.to_string());
        self
    }

    /// Blames no key any more.
    pub(crate) fn located(self) -> Self {
        Self { key: None, ..self }
    }

    /// Takes `prefix` off the key that it blames.
    pub(crate) fn under(self, prefix: &str) -> Self {
        Self { key: self.key.as_deref().map(|key| key.trim_start_matches(prefix).into()), ..self }
    }

    pub(crate) fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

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
    /// A file that cannot be read is the user's to mend.
    fn reading(self, path: &Path) -> Result<T>;
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> FileResult<T> for Result<T, E> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            Error::new(ErrorKind::Input, format!("cannot read {}: {}", crate::text::near(path), cause(error)))
        })
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::failure(format!("cannot write {}: {}", crate::text::near(path), cause(error))))
    }
}

fn cause(error: impl Into<io::Error>) -> String {
    let text = error.into().to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

thread_local!(static CONTAINED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

/// Runs another crate's code that panics on bad input, and gives the panic's message as the error.
pub(crate) fn contain<T>(work: impl FnOnce() -> T + std::panic::UnwindSafe) -> Result<T, String> {
    static QUIET: std::sync::Once = std::sync::Once::new();
    QUIET.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !CONTAINED.get() {
                report(panic)
            }
        }));
    });
    CONTAINED.set(true);
    let result = std::panic::catch_unwind(work);
    CONTAINED.set(false);
    result.map_err(|panic| {
        panic
            .downcast_ref::<String>()
            .cloned()
            .or(panic.downcast_ref::<&str>().map(|text| text.to_string()))
            .unwrap_or_default()
    })
}

/// An [`ErrorKind::Input`] error, from `format!` arguments.
macro_rules! bad {
    ($($message:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::Input, format!($($message)*))
    };
}

/// Returns an [`ErrorKind::Input`] error.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::bad!($($message)*))
    };
}

pub(crate) use bad;
pub(crate) use refuse;
