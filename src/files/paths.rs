//! Resolves and relates paths. A path need not exist, and links are followed only where `..` requires it.

use std::path::{Component, Path, PathBuf};

/// The path of this program's file, which an upgrade may have replaced since the program started.
pub fn this_program() -> crate::error::Result<PathBuf> {
    let path = std::env::current_exe().map_err(crate::error::Error::failure)?;
    // That is how Linux names a file that has been replaced.
    let replaced = path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).filter(|_| !path.exists());
    Ok(replaced.map_or_else(|| path.clone(), PathBuf::from))
}

/// Makes `path` absolute, starting from `base`. A leading `~` is the home folder, and no `.` or `..` remains.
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

/// Makes `path` absolute, starting from the current folder. See [`resolve`].
pub fn absolute(path: impl AsRef<Path>) -> PathBuf {
    resolve(Path::new("."), path)
}

/// The user's folder for caches: `$XDG_CACHE_HOME`, or else `~/.cache`.
pub fn cache_home() -> PathBuf {
    absolute(std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).unwrap_or("~/.cache".into()))
}

/// The relative path that leads from the folder `from` to `to`. Both must be absolute.
pub fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    from.components().skip(shared).map(|_| Component::ParentDir).chain(to.components().skip(shared)).collect()
}

/// The last component of a path as text, or an empty string if it has none.
pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
