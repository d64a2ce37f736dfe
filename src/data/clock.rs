//! Reads the wall clock.

/// The local date and time, for chat templates, log lines and the names of runs.
pub fn now() -> jiff::civil::DateTime {
    jiff::ZonedDateTime::now().datetime()
}
