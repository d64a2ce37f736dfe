//! Lazy initialisation that can fail, which the standard library's `OnceLock` does not offer on stable Rust.

/// The value of a cell, which `make` gives it the first time.
pub fn get_or_try_init<T>(
    cell: &std::sync::OnceLock<T>,
    make: impl FnOnce() -> candle_core::Result<T>,
) -> candle_core::Result<&T> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}
