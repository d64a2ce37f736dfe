//! Lazy initialisation that can fail, which the standard library's `OnceLock` does not offer on stable Rust.

use std::sync::OnceLock;

/// Returns the cell's value, and calls `make` for it if the cell is empty. After an error, the cell stays empty.
pub fn get_or_try_init<T, E>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let made = make()?;
    Ok(cell.get_or_init(|| made))
}
