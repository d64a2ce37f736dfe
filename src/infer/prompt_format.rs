//! Finds out on what prompts an adapter was trained, and compares those with others. An adapter does well only on prompts
//! like its own.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    adapter::file::{CHAT_TEMPLATE, EXPORT_MANIFEST, FilesBeside, PROMPT_FORMAT, files_beside, gguf},
    config::{TemplateChoice, TrainConfig},
    data::{CHATML, MessageForm},
    error::{Error, Result, bail},
    files::{Repo, cache_home, read_json, sha256, write_atomic},
    model::{Tokenizer, read_template},
    report::{Reporter, Silent},
    runs::{self, run_of},
    text::{display_path, list, quote},
};

/// The settings that shape a prompt, under the names and with the values of their config keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PromptFormat {
    /// `auto`, `chatml`, `none`, or a file.
    pub chat_template: String,
    pub template_args: Map<String, Value>,
    pub system_prompt: Option<String>,
    /// The system prompts of an adapter's sources, if they differ, as a fusion's do. It knows each of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub system_prompts: Vec<Option<String>>,
    #[serde(flatten)]
    pub form: MessageForm,
}

/// The part of an export's manifest, or of a GGUF file's provenance, that states its prompt.
#[derive(Deserialize)]
struct ExportedPrompt {
    prompt: PromptFormat,
}

impl PromptFormat {
    pub fn of_config(config: &TrainConfig) -> Self {
        Self {
            chat_template: config.chat_template.clone().into(),
            template_args: config.template_args.clone(),
            system_prompt: config.system_prompt.clone(),
            system_prompts: Vec::new(),
            form: MessageForm::of_config(config),
        }
    }

    /// The format in which a config trains, as it is stored beside the adapter. It names no local path.
    pub fn trained_by(config: &TrainConfig) -> Self {
        let mut format = Self::of_config(&config.with_settings_of_sources());
        if matches!(config.chat_template, TemplateChoice::File(_)) {
            format.chat_template = CHAT_TEMPLATE.into();
        }

        let system_prompts = config.system_prompts_of_sources();
        if system_prompts.len() > 1 {
            format.system_prompts = system_prompts;
        }
        format
    }

    /// This format with the system prompt of `other`, if that is one of the several that it knows.
    pub fn preferring(mut self, other: &Self) -> Self {
        if self.system_prompts.contains(&other.system_prompt) {
            self.system_prompt.clone_from(&other.system_prompt);
        }
        self
    }

    /// The format that a run has stored, or else that which its config gives.
    pub fn of_run(run: &Path) -> Result<Self> {
        let file = run.join(runs::CONFIG).join(PROMPT_FORMAT);
        if file.exists() {
            return read_json(&file);
        }
        Ok(Self::trained_by(&runs::experiment(run)?.train))
    }

    /// The format of the adapter at `source`, if it was trained or exported by us. A chat template that is a file has
    /// its whole path.
    pub fn of_adapter(source: &str) -> Result<Option<Self>> {
        let Some(mut format) = Self::recorded_for(source)? else {
            return Ok(None);
        };
        // The adapter's own template file comes before whichever template is recorded, unless that is `none`.
        if format.template() != TemplateChoice::None
            && let Some(file) = template_file_of(source)?
        {
            format.chat_template = file.to_string_lossy().into();
        } else if matches!(format.template(), TemplateChoice::File(_)) {
            format.chat_template = template_file_elsewhere(source)?.to_string_lossy().into();
        }
        Ok(Some(format))
    }

    /// The format as it is recorded: in a GGUF file, beside the adapter, in its run, or in an export's manifest.
    fn recorded_for(source: &str) -> Result<Option<Self>> {
        if let Some(provenance) = gguf::provenance(source.as_ref()) {
            return Ok(serde_json::from_str::<ExportedPrompt>(&provenance).ok().map(|exported| exported.prompt));
        }

        let beside = files_beside(source);
        let find = |name: &str| match &beside {
            Some(FilesBeside { repo, .. }) => repo.find(name, &Silent),
            None => Ok(None),
        };
        if let Some(file) = find(PROMPT_FORMAT)? {
            return read_json(&file).map(Some);
        }
        if let Some(run) = run_of(source.as_ref()) {
            // A run's adapter is of use even if its config is gone.
            return Ok(Self::of_run(&run).ok());
        }
        Ok(find(EXPORT_MANIFEST)?.and_then(|file| Self::in_manifest(&file)))
    }

    /// The format of the model in `folder`, if an export has merged adapters into it.
    pub fn of_merged_model(folder: &Path) -> Option<Self> {
        let format = Self::in_manifest(&folder.join(EXPORT_MANIFEST))?;
        // The chat template that was trained has become the model's own.
        Some(Self { chat_template: TemplateChoice::Auto.into(), ..format })
    }

    fn in_manifest(file: &Path) -> Option<Self> {
        Some(read_json::<ExportedPrompt>(file).ok()?.prompt)
    }

    pub fn template(&self) -> TemplateChoice {
        self.chat_template.clone().into()
    }

    /// The source of its chat template, if it has one that can be read.
    pub fn template_text(&self, tokenizer: &Tokenizer) -> Option<String> {
        match self.template() {
            TemplateChoice::Auto => tokenizer.template.clone(),
            TemplateChoice::ChatMl => Some(CHATML.into()),
            TemplateChoice::None => None,
            TemplateChoice::File(file) => read_template(&file).ok(),
        }
    }

    /// The keys in which it gives other prompts than `other` does.
    pub fn differences(&self, other: &Self, tokenizer: &Tokenizer) -> Vec<&'static str> {
        let mut keys = Vec::new();
        if self.system_prompt != other.system_prompt {
            keys.push("system_prompt");
        }
        if self.template_text(tokenizer) != other.template_text(tokenizer) {
            keys.push("chat_template");
        }
        if self.template_args != other.template_args {
            keys.push("template_args");
        }
        if self.form.prompt_template != other.form.prompt_template {
            keys.push("prompt_template");
        }
        keys
    }

    /// Warns if the adapter at `source` was trained in another format than this, in which it is going to be used.
    pub fn warn_if_other_for(&self, name: &str, source: &str, tokenizer: &Tokenizer, reporter: &dyn Reporter) {
        let name = quote(name);
        if let Some(trained) = self.trained_format_of(source) {
            self.compare_with(&trained.preferring(self), &name, tokenizer, reporter);
        }
        if let Some(error) = why_template_is_unknown(source) {
            reporter.warn(&format!("{name} may have a chat template of its own: {}", error.headline()));
        }
    }

    fn compare_with(&self, trained: &Self, name: &str, tokenizer: &Tokenizer, reporter: &dyn Reporter) {
        let keys = trained.differences(self, tokenizer);
        if !keys.is_empty() {
            let mut warning = format!("{name} was trained with another {}, so it may do badly here", list(keys));
            if let Some(system_prompt) = &trained.system_prompt
                && trained.system_prompt != self.system_prompt
            {
                warning += &format!("; its system prompt was {}", quote(system_prompt));
            }
            reporter.warn(&warning);
        }

        if !trained.system_prompts.is_empty() && !trained.system_prompts.contains(&self.system_prompt) {
            let known = list(trained.system_prompts.iter().flatten().map(|text| quote(text)));
            reporter.note(&format!(
                "{name} tells its tasks apart by the system prompts {known}; `--set system_prompt=…` gives one to new messages"
            ));
        }
    }

    /// The format of the adapter at `source`. If only its chat template is known, the rest is taken to be as here.
    fn trained_format_of(&self, source: &str) -> Option<Self> {
        if let Some(format) = Self::of_adapter(source).ok()? {
            return Some(format);
        }
        let file = template_file_of(source).ok()??;
        Some(Self { chat_template: file.to_string_lossy().into(), ..self.clone() })
    }
}

/// The file that holds the adapter's own chat template, if it has one. That may be a tokenizer_config.json.
pub fn template_file_of(source: &str) -> Result<Option<PathBuf>> {
    let Some(FilesBeside { place, repo }) = files_beside(source) else {
        return Ok(None);
    };
    if let Some(file) = repo.find(CHAT_TEMPLATE, &Silent)? {
        return Ok(Some(file));
    }
    if let Some(run) = run_of(place.as_ref())
        && run.join(runs::TEMPLATE).exists()
    {
        return Ok(Some(run.join(runs::TEMPLATE)));
    }

    let has_template = |file: &PathBuf| read_json::<Value>(file).is_ok_and(|config| !config["chat_template"].is_null());
    Ok(repo.find("tokenizer_config.json", &Silent)?.filter(has_template))
}

/// The file for a chat template that an adapter has recorded, and that is not beside it.
fn template_file_elsewhere(source: &str) -> Result<PathBuf> {
    // A run has its template before it has an adapter.
    if let Some(run) = run_of(source.as_ref()) {
        return Ok(run.join(runs::TEMPLATE));
    }
    let Some(template) = gguf::chat_template(source.as_ref()) else {
        bail!("{} was trained with a {CHAT_TEMPLATE}, which is not beside it", display_path(source.as_ref()));
    };

    // A GGUF file has it inside, and a config can name only a file.
    let file = cache_home().join("loradeck/templates").join(sha256(template.as_bytes())).with_extension("jinja");
    if !file.exists() {
        write_atomic(&file, template)?;
    }
    Ok(file)
}

/// For an adapter on the hub, the error that says why it is not known whether it has a chat template.
fn why_template_is_unknown(source: &str) -> Option<Error> {
    let repo = Repo::open(source).ok()?;
    // The repo knows the reason only once it has looked for the file.
    repo.find(CHAT_TEMPLATE, &Silent).ok()?;
    repo.why_unknown(CHAT_TEMPLATE)
}
