//! Files that every layer reads and writes: text, whole-or-nothing writes, safetensors, and the model hub.

mod atomic;
mod hub;
mod repo;
mod tensors;

use std::{
    fs::File,
    io::Read,
    path::{Component, Path, PathBuf},
};

pub use atomic::{Staged, write_json, write_whole};
pub use repo::{Progress, Repo, Transfer};
use serde::de::DeserializeOwned;
pub use tensors::{Entry, TensorFile, write_tensors, write_tensors_by};

use crate::{
    error::{FileResult, Result, bail, input_error},
    text::{self, display_path},
};

/// A text file of at most `limit` bytes, in UTF-8 or what its byte-order mark says.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(limit.saturating_add(1)).read_to_end(&mut bytes)).reading(path)?;
    if bytes.len() as u64 > limit {
        bail!("{} is larger than the limit of {} MiB", display_path(path), limit >> 20);
    }
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = 1 + text.split('\u{fffd}').next().unwrap_or_default().matches('\n').count();
        bail!("{}:{line}: this is not {} text; save the file as UTF-8", display_path(path), encoding.name());
    }
    Ok(text.into_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path, 64 << 20)?;
    let parsed = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text));
    parsed.map_err(|error| input_error!("{}: {}", display_path(path), text::clip(&error.to_string(), 300)))
}

/// `path` from `base`, with a leading `~` as the home folder, and with no `.` or `..` left in it.
pub fn resolve(base: &Path, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    let from_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let joined = from_home.unwrap_or_else(|| base.join(path));
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(&joined).unwrap_or(joined).components() {
        if part != Component::ParentDir {
            resolved.push(part);
            continue;
        }
        // The parent of a link is the parent of what it points to.
        if resolved.is_symlink() {
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
        resolved.pop();
    }
    resolved
}

/// `path` from the current folder.
pub fn absolute(path: impl AsRef<Path>) -> PathBuf {
    resolve(Path::new("."), path)
}

/// The user's folder for caches.
pub fn cache_home() -> PathBuf {
    absolute(std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).unwrap_or("~/.cache".into()))
}

/// The way from one absolute path to another.
pub fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    from.components().skip(shared).map(|_| Component::ParentDir).chain(to.components().skip(shared)).collect()
}

/// The entries of a folder, by name.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.reading(folder)?;
    paths.sort();
    Ok(paths)
}

/// Copies a file's contents, and not its permissions.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = File::open(from).reading(from)?;
    File::create(to).and_then(|mut copy| std::io::copy(&mut source, &mut copy)).map(drop).writing(to)
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The SHA-256 of some files' contents, one after another, in hexadecimal.
pub fn digest<P: AsRef<Path>>(paths: impl IntoIterator<Item = P>) -> Result<String> {
    use sha2::Digest;
    let mut hash = sha2::Sha256::new();
    let mut buffer = vec![0; 1 << 16];
    for path in paths {
        let path = path.as_ref();
        let mut file = File::open(path).reading(path)?;
        while let count @ 1.. = file.read(&mut buffer).reading(path)? {
            hash.update(&buffer[..count]);
        }
    }
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
