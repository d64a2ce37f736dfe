//! Finds out on what prompts an adapter was trained: from a chat template in its folder, from the run that it is in, or
//! from the manifest of an export.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    gguf,
    run::{RECORD, adapter_path, run_of},
};
use crate::{
    error::Result,
    files::{Repo, read_json},
};

/// The name of a chat template's file in a model's or an adapter's folder.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The file that describes an exported folder.
pub const EXPORT_MANIFEST: &str = "loradeck-export.json";

/// The settings that shape a prompt, under the names and with the values of their config keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PromptFormat {
    /// `auto`, `none`, or a file.
    pub chat_template: String,
    pub template_args: Map<String, Value>,
    pub system_prompt: Option<String>,
}

impl PromptFormat {
    /// The format of the adapter at `source`, if it is in a run or is one of our exports.
    pub fn of_adapter(source: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Described {
            #[serde(alias = "settings")]
            prompt: PromptFormat,
        }
        if let Some(provenance) = gguf::provenance(source.as_ref()) {
            return serde_json::from_str::<Described>(&provenance).ok().map(|described| described.prompt);
        }
        let file =
            run_of(source.as_ref()).map_or_else(|| Path::new(source).join(EXPORT_MANIFEST), |run| run.join(RECORD));
        read_json::<Described>(&file).ok().map(|described| described.prompt)
    }
}

/// The path of the adapter that `source` means, and the folder or repository that it is in. It is `None` for a GGUF file,
/// which has no other files, and for an adapter that cannot be found, which is reported when it is loaded.
pub fn files_beside(source: &str) -> Option<(String, Repo)> {
    let place = adapter_path(source).ok()?;
    let path = Path::new(&place);
    let is_one_file = path.is_absolute() && path.is_file();
    if is_one_file && path.extension().is_some_and(|extension| extension == "gguf") {
        return None;
    }
    let repo = Repo::open(&if is_one_file { path.with_file_name("").to_string_lossy().into() } else { place.clone() });
    Some((place, repo.ok()?))
}

/// The file that holds the adapter's own chat template, if it has one. That may be a tokenizer_config.json.
pub fn own_template(source: &str) -> Result<Option<PathBuf>> {
    let Some((place, repo)) = files_beside(source) else { return Ok(None) };
    let path = Path::new(&place);
    let in_run = || Some(run_of(path)?.join("config").join(CHAT_TEMPLATE)).filter(|file| file.exists());
    if let Some(file) = repo.find(CHAT_TEMPLATE, &mut |_| Ok(()))?.or_else(in_run) {
        return Ok(Some(file));
    }
    let has_template = |file: &PathBuf| read_json::<Value>(file).is_ok_and(|config| !config["chat_template"].is_null());
    Ok(repo.find("tokenizer_config.json", &mut |_| Ok(()))?.filter(has_template))
}

/// For an adapter on the hub, the error that says why it is not known whether it has a chat template.
pub fn why_template_is_unknown(source: &str) -> Option<crate::Error> {
    let repo = Repo::open(source).ok()?;
    repo.find(CHAT_TEMPLATE, &mut |_| Ok(())).ok()?;
    repo.why_unknown(CHAT_TEMPLATE)
}
