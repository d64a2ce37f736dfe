//! Tells whether two names mean the same base model. One model has many: its hub id, its folder in the hub's cache, and
//! any copy of that.

use std::path::Path;

use crate::files::{HubRepo, digest, digest_weights, entries, file_name};

/// Whether two hub ids or folders may be one model, at any revision. Where it cannot be told, their last names decide.
pub fn is_same_model(a: &str, b: &str) -> bool {
    match (hub_id_of(a), hub_id_of(b)) {
        (Some(a), Some(b)) => is_same_id(&a, &b),
        (Some(id), None) => is_named_after(b.as_ref(), &id),
        (None, Some(id)) => is_named_after(a.as_ref(), &id),
        (None, None) => is_same_folder(a.as_ref(), b.as_ref()),
    }
}

/// The hub id that a name is, or whose folder in the cache it is, in lower case and without a revision.
fn hub_id_of(name: &str) -> Option<String> {
    if HubRepo::parse(name).is_some() {
        return name.split('@').next().map(str::to_lowercase);
    }

    // A folder in the cache is `…/models--OWNER--NAME/snapshots/COMMIT`, and then any subfolders.
    let parts: Vec<_> = name.split('/').filter(|part| !part.is_empty()).collect();
    let start = parts.iter().position(|part| part.starts_with("models--"))?;
    let [repository, "snapshots", _commit, subfolders @ ..] = &parts[start..] else { return None };

    let mut id: Vec<_> = repository.split("--").skip(1).collect();
    id.extend(subfolders);
    Some(id.join("/").to_lowercase())
}

fn last_name(id: &str) -> &str {
    id.rsplit('/').next().unwrap_or(id)
}

/// The hub's oldest models, such as `gpt2`, are also known without their owners.
fn is_same_id(a: &str, b: &str) -> bool {
    a == b || a == last_name(b) || last_name(a) == b
}

/// Whether a folder has a name that a copy of the hub's model is given: `name`, `owner--name` or `owner_name`.
fn is_named_after(folder: &Path, id: &str) -> bool {
    let name = file_name(folder).to_lowercase();
    name == last_name(id) || name == id.replace('/', "--") || name == id.replace('/', "_")
}

/// Whether two folders are one, or are copies: those have the same name, config and weights.
fn is_same_folder(a: &Path, b: &Path) -> bool {
    let have_same_name = file_name(a).eq_ignore_ascii_case(&file_name(b));
    // A folder that has been moved, or is on another machine, has only its name.
    let Ok(real_a) = a.canonicalize() else { return have_same_name };
    let Ok(real_b) = b.canonicalize() else { return have_same_name };
    if real_a == real_b {
        return true;
    }
    have_same_name && digests_in(&real_a) == digests_in(&real_b)
}

/// The digests of a model's config and weights.
fn digests_in(folder: &Path) -> Vec<String> {
    let mut digests = Vec::new();
    for file in entries(folder).unwrap_or_default() {
        if file.ends_with("config.json") {
            digests.extend(digest([&file]).ok());
        } else if file.extension().is_some_and(|extension| extension == "safetensors") {
            digests.extend(digest_weights(&file).ok());
        }
    }
    digests.sort();
    digests
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_hub_id_is_its_cache_folder_and_its_copies_but_not_another_owners() {
        let cached = "/cache/hub/models--a--Model/snapshots/0123";
        for (other, is_same) in [
            ("A/model@v2", true),
            ("model", true),
            (cached, true),
            ("/copies/model", true),
            ("/copies/a--model/", true),
            ("b/model", false),
            ("a/other", false),
            ("/cache/hub/models--b--model/snapshots/0123", false),
            ("/cache/hub/models--a--model/snapshots/0123/small", false),
            ("/copies/other", false),
        ] {
            assert_eq!(is_same_model("a/model", other), is_same, "{other}");
            assert_eq!(is_same_model(other, cached), is_same, "{other}");
        }
    }

    #[test]
    fn two_folders_of_one_name_are_told_apart_by_their_weights() {
        let root = tempfile::tempdir().unwrap();
        let path = |owner: &str| root.path().join(owner).join("model").to_string_lossy().into_owned();
        for (owner, weights) in [("a", "one"), ("copy", "one"), ("b", "two")] {
            fs::create_dir_all(path(owner)).unwrap();
            fs::write(Path::new(&path(owner)).join("model.safetensors"), weights).unwrap();
        }

        assert!(is_same_model(&path("a"), &path("copy")));
        assert!(is_same_model(&path("a"), &path("gone")));
        assert!(!is_same_model(&path("a"), &path("b")));
    }
}
