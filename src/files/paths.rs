//! Resolves and relates paths. A path need not exist, and links are followed only where `..` requires it.

use std::{
    env,
    path::{Component, Path, PathBuf},
};

use crate::error::{Error, Result};

/// The path of this program's file, which an upgrade may have replaced since the program started.
pub fn this_program() -> Result<PathBuf> {
    let path = env::current_exe().map_err(Error::failure)?;
    // That is how Linux names a file that has been replaced.
    if let Some(replaced) = path.to_str().and_then(|path| path.strip_suffix(" (deleted)"))
        && !path.exists()
    {
        return Ok(replaced.into());
    }
    Ok(path)
}

/// Makes `path` absolute, starting from `base`. A leading `~` is the home folder, and no `.` or `..` remains.
pub fn resolve(base: &Path, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    let joined = if let Ok(rest) = path.strip_prefix("~")
        && let Some(home) = env::home_dir()
    {
        home.join(rest)
    } else {
        base.join(path)
    };
    let from_root = std::path::absolute(&joined).unwrap_or(joined);

    let mut resolved = PathBuf::new();
    for part in from_root.components() {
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

/// Makes `path` absolute, starting from the current folder. See [`resolve`].
pub fn absolute(path: impl AsRef<Path>) -> PathBuf {
    resolve(Path::new("."), path)
}

/// The user's folder for caches: `$XDG_CACHE_HOME`, or else `~/.cache`.
pub fn cache_home() -> PathBuf {
    match env::var_os("XDG_CACHE_HOME") {
        Some(folder) if !folder.is_empty() => absolute(folder),
        _ => absolute("~/.cache"),
    }
}

/// The relative path that leads from the folder `from` to `to`. Both must be absolute.
pub fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();

    let mut path = PathBuf::new();
    for _ in from.components().skip(shared) {
        path.push(Component::ParentDir);
    }
    path.extend(to.components().skip(shared));
    path
}

/// The last component of a path as text, or an empty string if it has none.
pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
