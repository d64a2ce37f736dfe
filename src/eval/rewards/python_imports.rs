//! Finds the modules of the user's own that a Python program imports. Installed packages are not among them.
//!
//! Every path here is written as a command that runs in `directory` would write it.

use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use crate::files::read_text;

const MAX_SOURCE_BYTES: u64 = 16 << 20;

/// The files that those of `scripts` that are Python import, directly or through each other.
pub fn imported_files(scripts: &[PathBuf], directory: &Path) -> IndexSet<PathBuf> {
    let mut found = IndexSet::new();
    for script in scripts {
        // Python looks beside a script, and in the current folder for a module that `-m` has started.
        let roots = [script.parent().unwrap_or(Path::new("")), Path::new("")];

        let mut unread = vec![script.clone()];
        while let Some(file) = unread.pop() {
            for imported in imports_of(&file, &roots, directory) {
                if found.insert(imported.clone()) {
                    unread.push(imported);
                }
            }
        }
    }
    found
}

/// The files under `root` that may run when the module with this dotted name is imported or started.
pub fn module_files(module: &str, root: &Path, directory: &Path) -> Vec<PathBuf> {
    let mut candidates = Vec::new();
    let mut package = root.to_path_buf();
    for part in module.split('.').filter(|part| !part.is_empty()) {
        candidates.push(package.join(format!("{part}.py")));
        package.push(part);
        candidates.push(package.join("__init__.py"));
    }
    candidates.push(package.join("__main__.py"));

    candidates.retain(|file| directory.join(file).is_file());
    candidates
}

/// The files that `file` itself imports. A module is looked for under each of `roots`, unless its name is relative.
fn imports_of(file: &Path, roots: &[&Path], directory: &Path) -> Vec<PathBuf> {
    if file.extension().is_none_or(|extension| extension != "py") {
        return Vec::new();
    }
    let source = read_text(&directory.join(file), MAX_SOURCE_BYTES).unwrap_or_default();

    let mut files = Vec::new();
    for module in source.lines().flat_map(modules_on) {
        let dots = module.chars().take_while(|&letter| letter == '.').count();
        if dots == 0 {
            for root in roots {
                files.extend(module_files(&module, root, directory));
            }
        } else if let Some(package) = file.ancestors().nth(dots) {
            files.extend(module_files(&module, package, directory));
        }
    }
    files
}

/// The dotted names that a line imports. In `from a import b`, `b` may be a module too, so that gives `a.b`.
fn modules_on(line: &str) -> Vec<String> {
    let code = line.split(['#', ';']).next().unwrap_or_default().trim();
    let (prefix, names) = if let Some(names) = code.strip_prefix("import ") {
        (String::new(), names)
    } else if let Some((package, names)) = code.strip_prefix("from ").and_then(|rest| rest.split_once(" import ")) {
        let package = package.trim();
        let separator = if package.ends_with('.') { "" } else { "." };
        (format!("{package}{separator}"), names)
    } else {
        return Vec::new();
    };

    let mut modules = Vec::new();
    for item in names.split(',') {
        let name = item.trim_matches(['(', ')', ' ']).split(' ').next().unwrap_or_default();
        modules.push(format!("{prefix}{name}"));
    }
    modules
}
