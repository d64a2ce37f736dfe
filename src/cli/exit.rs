//! How a command ended, which decides the exit status of the process.

/// The exit status after an error that is not the input's fault, and after a failed check.
pub const FAILURE_STATUS: u8 = 1;
pub const BAD_INPUT_STATUS: u8 = 2;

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

impl Exit {
    pub fn status(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::CheckFailed => FAILURE_STATUS,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }
}
