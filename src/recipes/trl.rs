//! Reads the arguments of TRL's command line as YAML, by the rules of its version 1.21.
//!
//! Such a file does not say which trainer it is for, and what TRL trains depends on the data's columns. So the first row is
//! read too.
//!
//! `Import::set` sets one of our keys and reports the key of the recipe that it came from, while `put` reports nothing.
//! The numbers that stand in for absent keys are TRL's defaults.

use serde_json::{Value, json};

use super::{
    differences,
    import::Import,
    loaded::Loaded,
    other_kinds::{self, is_named_for},
    section::Given,
    targets::{ALL_LINEAR, Targets},
    trainer_arguments::{
        self, DEFAULT_TARGETS, read_bitsandbytes, read_simpo, set_default_targets, set_preference_loss,
    },
    trl_data::{Data, Shape},
};
use crate::{data::Record, error::Result, report::Reporter};

/// A length at which no row is cut.
const NO_LIMIT: u64 = 1_000_000;
/// The keys that only the trainer for supervised training has.
const SUPERVISED_KEYS: [&str; 4] = ["dataset_text_field", "packing", "assistant_only_loss", "completion_only_loss"];

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    other_kinds::refuse_for_trl(import)?;
    import.copy_model("model_name_or_path", "model_revision")?;

    let data = Data::read(import, reporter)?;
    let given = data.given.clone();
    other_kinds::refuse_trl_rows(&data.first_row, &given.key)?;

    let has_pairs = trains_on_pairs(import, &data.first_row);
    let shape = if has_pairs { Shape::Pairs } else { Shape::of_supervised(import, &data.first_row) };
    if has_pairs {
        read_preference_objective(import, &given)?;
    } else {
        let loss = import.take("loss_type");
        import.expect(&loss, &["nll".into(), "chunked_nll".into()], "the loss is the cross-entropy");
        read_loss_mask(import, shape);
    }
    read_template(import, &data, shape);
    data.set(import, shape)?;

    read_max_length(import)?;
    let targets = read_adapter(import)?;
    let default_learning_rate = if has_pairs { 1e-6 } else { 2e-5 };
    trainer_arguments::read(import, default_learning_rate)?;

    let Some(loaded) = Loaded::open(import, reporter)? else { return Ok(()) };
    targets.fit(import, &loaded)?;
    // `set_default_targets` has left out the default modules if the recipe names parameters. Gemma 4 is the one sparse
    // model for which PEFT keeps them even then.
    if !targets.given.is_present() && loaded.config.model_type.starts_with("gemma4") {
        import.put("lora.target_modules", DEFAULT_TARGETS);
    }
    differences::report(import, &loaded)
}

/// TRL applies the chat template only to rows that hold messages, and renders each of them once.
fn read_template(import: &mut Import, data: &Data, shape: Shape) {
    import.copy("eos_token", "eos_token");

    let given = import.take("chat_template_path");
    if !data.may_hold_messages(shape) {
        import.set(&data.given, "chat_template", "none");
        import.not_needed(&given, "the rows hold no messages");
        return;
    }
    import.put("conversations", "turns");

    let Some(path) = given.text() else { return };
    match import.find(path) {
        Some(file) if file.is_file() => import.set(&given, "chat_template", json!(import.written_path(&file))),
        _ => import.not_supported(&given, "the model's own template is used; `chat_template` takes a Jinja file"),
    }
}

/// Whether the recipe's keys or names show that it is for DPO, ORPO or SimPO.
fn is_for_preferences(import: &Import) -> bool {
    other_kinds::has_preference_keys(import) || is_named_for_preferences(import)
}

fn is_named_for_preferences(import: &Import) -> bool {
    ["dpo", "orpo", "simpo"].iter().any(|word| is_named_for(import, word))
}

/// Whether the rows are trained as pairs. If the first row could not be read, the recipe's keys and names decide.
fn trains_on_pairs(import: &Import, first_row: &Record) -> bool {
    let has_supervised_loss = matches!(import.recipe.peek("loss_type").as_str(), Some("nll" | "chunked_nll" | "dft"));
    if has_supervised_loss || SUPERVISED_KEYS.iter().any(|key| import.recipe.has(key)) {
        return false;
    }
    if first_row.is_empty() {
        // A reward model's recipe counts too, so that it comes to be refused with those for pairs.
        return is_for_preferences(import) || is_named_for(import, "reward");
    }

    // Some sets of pairs repeat the chosen side in a column for supervised training.
    let has_supervised_column = first_row.contains_key("messages") || first_row.contains_key("text");
    let is_for_that_column = has_supervised_column && is_named_for(import, "sft") && !is_for_preferences(import);
    first_row.contains_key("rejected") && !is_for_that_column
}

/// Sets the objective of a recipe whose rows, which `data` names, are pairs. It refuses one for another trainer.
fn read_preference_objective(import: &mut Import, data: &Given) -> Result<()> {
    // This is asked first, since `loss_type` is about to be taken out of the recipe.
    let has_sign_of_trainer = is_for_preferences(import);
    if !is_named_for_preferences(import) && import.recipe.peek("loss_type") != "simpo" {
        other_kinds::refuse_trl_pairs(import, &data.key)?;
    }

    let loss = import.take("loss_type");
    if loss.is_present() {
        // Several losses are joined to a name that is not known, and so are reported as not supported.
        set_preference_loss(import, &loss, &loss.items().join("+"));
    } else if is_named_for(import, "orpo") {
        import.put("objective", "orpo");
        import.carried(data, "objective: orpo, since the recipe's name or `output_dir` says so");
    } else if has_sign_of_trainer {
        import.put("objective", "dpo");
        import.carried(data, "objective: dpo, since the rows are pairs; change that if it is for ORPOTrainer");
    } else {
        import.put("objective", "dpo");
        let what_happens = "DPO is a guess: a recipe for ORPO, KTO or a reward model could look the same";
        import.not_supported(&Given::absent("the trainer"), what_happens);
    }

    import.copy_number("beta", "beta", Some(0.1))?;
    import.copy_flag("disable_dropout", "disable_dropout");
    if loss.text() == Some("simpo") {
        read_simpo(import)?;
    }
    Ok(())
}

/// TRL trains on all of a conversation, and on only the completion of a prompt, unless it is told otherwise.
fn read_loss_mask(import: &mut Import, shape: Shape) {
    let completion_only = import.take("completion_only_loss");
    let assistant_only = import.take("assistant_only_loss");

    if assistant_only.is_true() {
        let what_happens =
            "each reply's whole turn is trained, whatever the `generation` marks of TRL's template cover";
        import.not_supported(&assistant_only, what_happens);
    }

    if shape == Shape::PromptAndCompletion && !assistant_only.is_true() {
        import.set(&completion_only, "train_on_inputs", completion_only.is_false());
        import.not_needed(&assistant_only, "it is off");
    } else {
        import.set(&assistant_only, "train_on_inputs", !assistant_only.is_true());
        import.not_needed(&completion_only, "`assistant_only_loss` decides for these rows");
    }
}

fn read_max_length(import: &mut Import) -> Result<()> {
    let mut length = import.recipe.take_any(&["max_length", "max_seq_length"]);
    if import.recipe.is_null("max_length") {
        // Here a null means no limit. It is put back so that the report shows it, and not the key as absent.
        length.value = Some(Value::Null);
        import.set(&length, "max_seq_length", NO_LIMIT);
    } else {
        let tokens = length.number()?.unwrap_or(1024.0);
        import.set(&length, "max_seq_length", tokens as u64);
    }

    import.put("long_rows", "cut");
    let truncation = import.take("truncation_mode");
    import.expect(&truncation, &["keep_start".into()], "a long row loses its end");
    Ok(())
}

fn read_adapter(import: &mut Import) -> Result<Targets> {
    let use_peft = import.take("use_peft");
    if use_peft.is_true() {
        import.not_needed(&use_peft, "a LoRA is always trained");
    } else {
        import.not_supported(&use_peft, "a LoRA is trained, and not the whole model");
    }

    import.copy_number("lora_r", "lora.r", Some(16.0))?;
    import.copy_number("lora_alpha", "lora.alpha", Some(32.0))?;
    import.copy_number("lora_dropout", "lora.dropout", Some(0.05))?;
    import.copy_flag("use_rslora", "lora.use_rslora");
    import.copy_flag("use_dora", "lora.use_dora");
    let targets = read_target_modules(import);
    import.copy_items("lora_modules_to_save", "lora.modules_to_save");
    import.copy_items("lora_target_parameters", "lora.target_parameters");

    read_bitsandbytes(import);
    let dtype = import.recipe.take_any(&["dtype", "torch_dtype"]);
    import.not_needed(&dtype, "weights are read as they are stored, and `bf16` sets the precision");
    Ok(targets)
}

fn read_target_modules(import: &mut Import) -> Targets {
    let given = import.take("lora_target_modules");
    let items = given.items();

    if items.is_empty() {
        set_default_targets(import, &given);
    } else if items == [ALL_LINEAR] {
        import.set(&given, "lora.target_modules", ALL_LINEAR);
    } else if let Some(pattern) = given.text()
        && pattern.contains(['*', '|', '\\'])
    {
        // Only a regular expression has these characters.
        import.set(&given, "lora.target_modules", pattern);
    } else {
        let names: Vec<_> = items.iter().flat_map(|item| item.split(' ')).collect();
        import.set(&given, "lora.target_modules", names);
    }
    Targets::of(given)
}
