//! The environment variables of huggingface_hub that apply here, with the same defaults.

use std::{fs, path::PathBuf, time::Duration};

use crate::files::paths::{absolute, cache_home};

/// The value of the first of these variables that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn seconds(name: &str) -> Duration {
    let given = variable(&[name]).and_then(|value| Duration::try_from_secs_f64(value.parse().ok()?).ok());
    given.unwrap_or(Duration::from_secs(10)).clamp(Duration::from_millis(100), Duration::from_secs(86_400))
}

fn home() -> PathBuf {
    variable(&["HF_HOME"]).map_or_else(|| cache_home().join("huggingface"), absolute)
}

pub fn cache() -> PathBuf {
    variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).map_or_else(|| home().join("hub"), absolute)
}

pub fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

/// The hub's address without a final slash. A mirror's may have a path.
pub fn endpoint() -> String {
    variable(&["HF_ENDPOINT"]).map_or("https://huggingface.co".into(), |endpoint| endpoint.trim_end_matches('/').into())
}

/// The access token, unless the user has said that none is to be sent unasked.
pub fn token() -> Option<String> {
    let stored =
        || fs::read_to_string(variable(&["HF_TOKEN_PATH"]).map_or_else(|| home().join("token"), absolute)).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(stored)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]))
}

/// How long to wait for the answer about a file.
pub fn metadata_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT")
}

/// How long a download may go without receiving anything.
pub fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT")
}
