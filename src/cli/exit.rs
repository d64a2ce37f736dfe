//! How a command ended, which decides the exit status of the process.

/// The outcome of a command that returned no error.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Exit {
    /// Exit status 0.
    #[default]
    Success,
    /// The command printed its result, which reports a failure such as a faulty kernel. Exit status 1.
    CheckFailed,
    /// A signal stopped the command. The exit status is 128 plus the signal's number.
    Signal(i32),
}
