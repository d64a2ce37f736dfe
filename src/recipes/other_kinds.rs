//! Refuses the recipes that are for another kind of training than supervised, DPO, ORPO or SimPO.
//!
//! Their other keys are those of a supervised recipe, so each would otherwise become an experiment with another meaning.

use super::import::Import;
use crate::{
    data::Record,
    error::{Error, Result, input_error},
    files::file_name,
};

/// A kind of training whose recipes are not read.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    RewardModel,
    Distillation,
    Online,
    Kto,
    Cpo,
    Diffusion,
    OwnTrainer,
}

/// The keys that only one kind of Axolotl's recipes turns on.
const AXOLOTL_KEYS: [(&str, Kind); 7] = [
    ("reward_model", Kind::RewardModel),
    ("process_reward_model", Kind::RewardModel),
    ("num_labels", Kind::RewardModel),
    ("kd_trainer", Kind::Distillation),
    ("diffusion", Kind::Diffusion),
    ("diffusion_lm", Kind::Diffusion),
    ("trainer_cls", Kind::OwnTrainer),
];

/// The keys that only TRL's other trainers have.
const TRL_KEYS: [(&str, Kind); 15] = [
    ("center_rewards_coefficient", Kind::RewardModel),
    ("num_labels", Kind::RewardModel),
    ("step_separator", Kind::RewardModel),
    ("reward_funcs", Kind::Online),
    ("reward_weights", Kind::Online),
    ("reward_model_name_or_path", Kind::Online),
    ("reward_model_path", Kind::Online),
    ("num_generations", Kind::Online),
    ("num_ppo_epochs", Kind::Online),
    ("use_vllm", Kind::Online),
    ("temperature", Kind::Online),
    ("desirable_weight", Kind::Kto),
    ("undesirable_weight", Kind::Kto),
    ("teacher_model_name_or_path", Kind::Distillation),
    ("lmbda", Kind::Distillation),
];

/// The words by which a recipe's names tell which other trainer its pairs are for.
const WORDS_FOR_PAIRS: [(&str, Kind); 6] = [
    ("reward", Kind::RewardModel),
    ("rm", Kind::RewardModel),
    ("kto", Kind::Kto),
    ("cpo", Kind::Cpo),
    ("grpo", Kind::Online),
    ("rloo", Kind::Online),
];

fn refusal(kind: Kind, key: &str) -> Error {
    let kind = match kind {
        Kind::RewardModel => "a reward model or another classifier",
        Kind::Distillation => "distillation",
        Kind::Online => "training on sampled replies",
        Kind::Kto => "KTO",
        Kind::Cpo => "CPO",
        Kind::Diffusion => "a diffusion model",
        Kind::OwnTrainer => "a trainer of its own",
    };
    input_error!("this recipe is for {kind}; only those for supervised training, DPO, ORPO and SimPO are read")
        .at_key(key)
}

pub fn refuse_for_axolotl(import: &Import) -> Result<()> {
    for (key, kind) in AXOLOTL_KEYS {
        let given = import.recipe.get(key);
        if given.is_present() && !given.is_false() {
            return Err(refusal(kind, key));
        }
    }

    for key in ["model_type", "type_of_model"] {
        if import.recipe.get(key).text().is_some_and(|class| class.ends_with("Classification")) {
            return Err(refusal(Kind::RewardModel, key));
        }
    }

    for dataset in import.recipe.get("datasets").sections()? {
        let kind = dataset.get("type");
        let name = kind.text().unwrap_or_default();
        if name.starts_with("bradley_terry") || name.starts_with("stepwise_supervised") {
            return Err(refusal(Kind::RewardModel, &kind.key));
        }
    }
    Ok(())
}

/// LLaMA-Factory trains only with `do_train`. A recipe that does not mention any task is still taken to mean training.
pub fn refuse_for_llama_factory(import: &Import) -> Result<()> {
    let do_train = import.recipe.get("do_train");
    if do_train.is_true() {
        return Ok(());
    }

    let has_other_task = ["do_eval", "do_predict"].iter().any(|key| import.recipe.get(key).is_true());
    if do_train.is_false() || has_other_task || import.recipe.has("export_dir") {
        return Err(input_error!("this recipe trains nothing, since it has no `do_train: true`").at_key("do_train"));
    }
    Ok(())
}

/// Refuses a recipe for TRL by its keys.
pub fn refuse_for_trl(import: &Import) -> Result<()> {
    for (key, kind) in TRL_KEYS {
        if import.recipe.has(key) {
            return Err(refusal(kind, key));
        }
    }

    if import.recipe.get("lora_task_type").text().is_some_and(|task| task != "CAUSAL_LM") {
        return Err(refusal(Kind::RewardModel, "lora_task_type"));
    }
    let loss = import.recipe.get("loss_type");
    match loss.text().unwrap_or_default() {
        "kto" | "apo_zero_unpaired" => Err(refusal(Kind::Kto, "loss_type")),
        "grpo" | "dapo" | "dr_grpo" | "bnpo" => Err(refusal(Kind::Online, "loss_type")),
        // TRL trains SimPO with its CPO trainer, so a recipe for SimPO may have that trainer's key too.
        name if name != "simpo" && import.recipe.has("cpo_alpha") => Err(refusal(Kind::Cpo, "cpo_alpha")),
        _ => Ok(()),
    }
}

/// Refuses a recipe for TRL whose rows, which `key` names, are of a type that only other trainers take.
pub fn refuse_trl_rows(first_row: &Record, key: &str) -> Result<()> {
    let has = |column: &str| first_row.contains_key(column);
    // These are the columns of a process reward model, of KTO, and of prompts with no replies.
    if has("completions") && has("labels") {
        return Err(refusal(Kind::RewardModel, key));
    }
    if has("completion") && first_row.get("label").is_some_and(|label| label.is_boolean()) {
        return Err(refusal(Kind::Kto, key));
    }
    if has("prompt") && !["completion", "chosen", "messages", "text"].into_iter().any(has) {
        return Err(refusal(Kind::Online, key));
    }
    Ok(())
}

/// Refuses a recipe for TRL that has pairs, which `key` names, if its names or its keys are those of another trainer.
pub fn refuse_trl_pairs(import: &Import, key: &str) -> Result<()> {
    for (word, kind) in WORDS_FOR_PAIRS {
        // A recipe with a key of a preference loss is not for a reward model, whatever it is called.
        let is_ruled_out = kind == Kind::RewardModel && has_preference_keys(import);
        if is_named_for(import, word) && !is_ruled_out {
            return Err(refusal(kind, key).note("That is what its file's name or its `output_dir` says."));
        }
    }

    // Of the trainers for pairs, only that for reward models has these.
    for key in ["chat_template_path", "eos_token"] {
        if import.recipe.has(key) && !has_preference_keys(import) {
            return Err(refusal(Kind::RewardModel, key));
        }
    }
    Ok(())
}

/// Whether a recipe for TRL has a key of the preference losses, which the trainer for reward models lacks.
pub fn has_preference_keys(import: &Import) -> bool {
    import.recipe.has("beta") || import.recipe.has("loss_type")
}

/// Whether the recipe's file name or its `output_dir` has this word, which is in lower case.
pub fn is_named_for(import: &Import, word: &str) -> bool {
    let names = format!("{} {}", file_name(&import.file), import.recipe.peek("output_dir")).to_lowercase();
    names.split(|character: char| !character.is_alphabetic()).any(|found| found == word)
}
