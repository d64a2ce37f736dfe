//! The adapters that are to be fused, each with its run, and the checks that they fit together.

use std::path::PathBuf;

use crate::{
    config::{Experiment, Mix, MixEntry, TemplateChoice},
    error::{Result, bail, input_error},
    infer::{PromptFormat, is_same_model},
    model::Tokenizer,
    report::Reporter,
    runs::{self, Record, Status, run_of},
    session::prompt::with_task_of,
    text::{display_path, quote},
};

/// One of the adapters that are fused.
pub struct Part {
    pub name: String,
    /// Its path and its scales.
    pub entry: MixEntry,
    pub run: PathBuf,
    /// The run's experiment, as it can be loaded today.
    pub experiment: Experiment,
    /// The model's folder, or its id on the hub as the user gave it.
    pub base_model: String,
    revision: Option<String>,
    /// The sorted ids of the rows that it was trained on.
    pub trained_ids: Vec<u64>,
}

impl Part {
    /// The mix's active adapters, which must be at least two, and of one model.
    pub fn all_of(mix: &Mix, reporter: &dyn Reporter) -> Result<Vec<Self>> {
        // An adapter that another includes would count twice in the sum.
        let mut mix = mix.clone();
        runs::turn_off_included_adapters(&mut mix, reporter);

        let mut parts: Vec<Self> = Vec::new();
        for (name, entry) in mix.active() {
            let part = Self::of(name, entry, reporter)?;
            if let Some(same) = parts.iter().find(|other| other.run == part.run) {
                bail!("{} and {} are from the same run, so there is nothing to fuse", quote(&same.name), quote(name));
            }
            if let Some(first) = parts.first() {
                part.ensure_has_model_of(first)?;
            }
            parts.push(part);
        }

        if parts.len() < 2 {
            bail!("fusing needs at least two adapters that are turned on, at scales other than 0");
        }
        Ok(parts)
    }

    fn of(name: &str, entry: &MixEntry, reporter: &dyn Reporter) -> Result<Self> {
        let shown = quote(name);
        let Some(run) = run_of(entry.path.as_ref()) else {
            let error = input_error!("{shown} is not from a run, so the rows that it was trained on are not known");
            return Err(
                error.note("To fuse it all the same, write an experiment with `objective: distill` and your own rows.")
            );
        };
        let record = Record::read(&run)?;
        if record.status == Status::Running {
            bail!("{shown} is still being trained: stop its run, or let it finish");
        }
        let Some(trained_ids) = runs::trained_row_ids(&run, reporter) else {
            bail!("the rows that {shown} was trained on are not known, since {} has lost them", display_path(&run));
        };

        let experiment = runs::portable_experiment(&run)?;
        let (Some(model), None) = (&experiment.train.base_model, &experiment.graph) else {
            bail!("{shown} was trained on a graph.yaml, and only adapters of a plain base model can be fused");
        };
        // The sum records the model's commit, so a name on the hub need not be pinned to it.
        let as_given = record.setting("base_model").as_str().map(String::from);
        let base_model = match as_given {
            Some(id) if record.model_revision.is_some() => id,
            _ => model.clone(),
        };

        Ok(Self {
            name: name.into(),
            entry: MixEntry { muted: false, solo: false, ..entry.clone() },
            run,
            experiment,
            base_model,
            revision: record.model_revision,
            trained_ids,
        })
    }

    /// The most tokens that a row of its run could have, or else did have.
    pub fn longest_row(&self) -> Option<usize> {
        let limit = self.experiment.train.max_seq_length;
        limit.or_else(|| runs::training_stats(&self.run).map(|stats| stats.longest))
    }

    fn ensure_has_model_of(&self, other: &Self) -> Result<()> {
        let is_other_revision = self.revision.is_some() && other.revision.is_some() && self.revision != other.revision;
        if is_same_model(&self.base_model, &other.base_model) && !is_other_revision {
            return Ok(());
        }
        bail!("they have different base models: {}, and {}", other.describe_model(), self.describe_model())
    }

    fn describe_model(&self) -> String {
        let model = self.experiment.train.base_model.as_deref().unwrap_or_default();
        format!("{} was trained on {}", quote(&self.name), display_path(model.as_ref()))
    }
}

/// Fails unless all the adapters have one chat template with the same arguments, since an experiment has only one. Gives
/// its source if the first run has it in a file.
pub fn shared_template(parts: &[Part], tokenizer: &Tokenizer) -> Result<Option<String>> {
    let first = PromptFormat::of_config(&parts[0].experiment.train);
    for part in &parts[1..] {
        let format = PromptFormat::of_config(&part.experiment.train);
        // Each source of the new experiment has its own system prompt and `prompt_template`.
        if let Some(key) = with_task_of(format, &first).differences(&first, tokenizer).first() {
            bail!(
                "{} and {} were trained with another `{key}` each, and one adapter can have only one",
                quote(&parts[0].name),
                quote(&part.name)
            );
        }
    }

    let is_in_file = matches!(first.template(), TemplateChoice::File(_));
    Ok(if is_in_file { first.template_text(tokenizer) } else { None })
}
