//! The environment variables of huggingface_hub that apply here, with the same defaults.

use std::{fs, path::PathBuf, time::Duration};

use crate::files::paths::{absolute, cache_home};

/// The value of the first of these variables that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| std::env::var(name).ok()).find(|value| !value.is_empty())
}

fn is_on(names: &[&str]) -> bool {
    let Some(value) = variable(names) else { return false };
    ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str())
}

const USUAL_TIMEOUT: Duration = Duration::from_secs(10);

/// The timeout that a variable gives in seconds.
fn timeout(name: &str, default: Duration) -> Duration {
    const SHORTEST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(86_400);

    let Some(value) = variable(&[name]) else { return default };
    let Ok(seconds) = value.parse() else { return default };
    Duration::try_from_secs_f64(seconds).unwrap_or(default).clamp(SHORTEST, LONGEST)
}

fn home() -> PathBuf {
    match variable(&["HF_HOME"]) {
        Some(folder) => absolute(folder),
        None => cache_home().join("huggingface"),
    }
}

pub fn cache() -> PathBuf {
    match variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]) {
        Some(folder) => absolute(folder),
        None => home().join("hub"),
    }
}

fn token_path() -> PathBuf {
    match variable(&["HF_TOKEN_PATH"]) {
        Some(path) => absolute(path),
        None => home().join("token"),
    }
}

pub fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

/// The hub's address without a final slash. A mirror's may have a path.
pub fn endpoint() -> String {
    match variable(&["HF_ENDPOINT"]) {
        Some(endpoint) => endpoint.trim_end_matches('/').into(),
        None => "https://huggingface.co".into(),
    }
}

/// The access token, unless the user has said that none is to be sent unasked.
pub fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }

    let text = match variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        Some(text) => text,
        None => fs::read_to_string(token_path()).ok()?,
    };
    let token = text.trim();
    if token.is_empty() { None } else { Some(token.to_owned()) }
}

/// How long to wait for the answer about a file.
pub fn metadata_timeout() -> Duration {
    timeout("HF_HUB_ETAG_TIMEOUT", USUAL_TIMEOUT)
}

/// How long to wait for an answer that the cache can stand in for.
pub fn brief_timeout() -> Duration {
    timeout("HF_HUB_ETAG_TIMEOUT", Duration::from_secs(3))
}

/// How long a download may go without receiving anything.
pub fn download_timeout() -> Duration {
    timeout("HF_HUB_DOWNLOAD_TIMEOUT", USUAL_TIMEOUT)
}
