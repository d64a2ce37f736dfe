//! Reads a recipe for Axolotl, by the rules of its version 0.21.
//!
//! `copy` and `copy_number` take Axolotl's key and then ours. The latter also takes Axolotl's default, and
//! with `None` a key that the recipe lacks is left unset.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::{
    axolotl_data, axolotl_steps, differences,
    import::{Import, TEMPLATE_FILE},
    loaded::Loaded,
    other_kinds,
    section::{Given, Section},
    targets::{ALL_LINEAR, Targets},
    trainer_arguments::{
        DEFAULT_INTERVAL, Dialect, read_bitsandbytes, read_interval, read_shared, read_simpo, set_default_targets,
        set_preference_loss, settle_best_checkpoint,
    },
};
use crate::{
    error::{Result, input_error},
    report::Reporter,
};

const DIALECT: Dialect = Dialect {
    optimizer_key: "optimizer",
    scheduler_key: "lr_scheduler",
    default_scheduler: "cosine",
    default_learning_rate: None,
};

/// The modules of the plugins that only bring kernels or logging.
const HARMLESS_PLUGINS: [&str; 4] = [".liger.", ".cut_cross_entropy.", ".kernels.", ".swanlab."];

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    other_kinds::refuse_for_axolotl(import)?;
    import.copy_model("base_model", "revision_of_model")?;
    // The data's reader looks at the objective and the template, so those come before it.
    read_objective(import)?;
    read_template(import);
    axolotl_data::read(import, reporter)?;
    import.copy_number("sequence_len", "max_seq_length", Some(512.0))?;
    // `read_tokens` takes this key out of the recipe, and it can be judged only once the tokenizer is loaded.
    let bos = import.recipe.get("special_tokens").section()?.get("bos_token");
    read_tokens(import)?;
    let targets = read_adapter(import)?;

    read_shared(import, &DIALECT)?;
    let epochs = import.copy_number("num_epochs", "num_epochs", Some(1.0))?.unwrap_or(1.0);
    read_batch_sizes(import)?;
    read_intervals(import, epochs)?;
    read_best_checkpoint(import)?;
    read_plugins(import);

    // The experiment is loaded from here on, so all the other settings come before.
    let loaded = Loaded::open(import, reporter)?;
    if let Some(loaded) = &loaded {
        targets.fit(import, loaded)?;
        differences::report(import, loaded)?;
    }
    report_bos(import, &bos, loaded.as_ref());
    read_end_of_turn(import, loaded.as_ref());
    axolotl_steps::read(import, loaded.as_ref())
}

/// Axolotl ends with the best checkpoint only in supervised training, and only if each save follows an evaluation.
fn read_best_checkpoint(import: &mut Import) -> Result<()> {
    let is_supervised = axolotl_data::is_supervised(import);
    if is_supervised {
        import.copy_number("early_stopping_patience", "early_stopping_patience", None)?;
    } else {
        let patience = import.take("early_stopping_patience");
        import.not_needed(&patience, "it is only for supervised training");
    }

    let given = import.take("load_best_model_at_end");
    // Axolotl's default is false, but it takes an empty value for true.
    let is_asked_for = given.is_true()
        || import.recipe.is_null("load_best_model_at_end")
        || !import.setting("early_stopping_patience").is_null();
    // `val_rows: 0` turns validation off.
    let has_held_out_rows = import.setting("val_rows") != 0 || !import.setting("eval_sets").is_null();
    let saves_after_evaluations = match (import.setting("save_steps").as_f64(), import.setting("eval_steps").as_f64()) {
        (Some(save_steps), Some(eval_steps)) => save_steps % eval_steps == 0.0,
        _ => false,
    };

    let keeps_best = is_supervised && is_asked_for && has_held_out_rows && saves_after_evaluations;
    import.set(&given, "load_best_model_at_end", keeps_best);
    settle_best_checkpoint(import, &given);
    Ok(())
}

/// Reports the recipe's `bos_token`, which is used only if it is the tokenizer's.
fn report_bos(import: &mut Import, given: &Given, loaded: Option<&Loaded>) {
    let Some(token) = given.text() else { return };
    if loaded.is_some_and(|loaded| loaded.model.tokenizer.bos() == Some(token)) {
        import.not_needed(given, "it is the tokenizer's");
    } else {
        import.not_supported(given, "it is in the vocabulary, but rows begin as the tokenizer has it");
    }
}

/// Axolotl trains the token that ends a reply only if it is EOS, or is in `eot_tokens`. Here it is always trained,
/// which is reported where the two differ.
fn read_end_of_turn(import: &mut Import, loaded: Option<&Loaded>) {
    let given = import.take("eot_tokens");
    // `contents` has been set if the recipe trains supervised on conversations.
    if import.setting("conversations") == "contents"
        && let Some(loaded) = loaded
        && let Some(ends) = loaded.row_ends()
    {
        let tokenizer = &loaded.model.tokenizer;
        let mut trained_by_axolotl = given.items();
        trained_by_axolotl.extend(tokenizer.eos().map(String::from));

        let is_special = tokenizer.inner.get_added_tokens_decoder().contains_key(&ends.last);
        let is_trained = trained_by_axolotl.iter().any(|token| loaded.token_id(Some(token)) == Some(ends.last));
        if is_special && !is_trained {
            import.not_supported(&given, "the token that ends a reply is trained, though it is neither EOS nor listed");
            return;
        }
    }
    import.not_needed(&given, "the token that ends a turn is found in the template");
}

fn read_batch_sizes(import: &mut Import) -> Result<()> {
    let micro_batch = import.copy_number("micro_batch_size", "train_batch_size", Some(1.0))?.unwrap_or(1.0);
    import.copy_number("gradient_accumulation_steps", "gradient_accumulation_steps", None)?;

    let whole_batch = import.take("batch_size");
    if let Some(rows) = whole_batch.number()? {
        import.set(&whole_batch, "gradient_accumulation_steps", (rows / micro_batch) as u64);
    }

    import.copy_number("eval_batch_size", "eval_batch_size", None)?;
    Ok(())
}

/// Reads how often a run of this many epochs evaluates and saves.
fn read_intervals(import: &mut Import, epochs: f64) -> Result<()> {
    // Each is set to Axolotl's default first, and a key that is read later replaces an earlier one.
    // There is no default strategy, so without one in the recipe its steps alone decide.
    import.put("eval_steps", Value::Null);
    let eval_strategy = import.recipe.take_any(&["eval_strategy", "evaluation_strategy"]);
    read_interval(import, "eval_steps", &eval_strategy, None, DEFAULT_INTERVAL)?;
    read_times_per_epoch(import, "evals_per_epoch", "eval_steps", epochs)?;

    import.put("save_steps", "epoch");
    let save_strategy = import.take("save_strategy");
    read_interval(import, "save_steps", &save_strategy, None, DEFAULT_INTERVAL)?;
    read_times_per_epoch(import, "saves_per_epoch", "save_steps", epochs)
}

/// Sets one of our intervals to a share of the run, if the recipe gives a number of times in each epoch.
fn read_times_per_epoch(import: &mut Import, theirs: &str, ours: &'static str, epochs: f64) -> Result<()> {
    let given = import.take(theirs);
    let Some(times) = given.number()? else { return Ok(()) };

    // An interval of the whole run or more is `null`, which means only at the end.
    let share = (times * epochs).recip();
    let interval = if share < 1.0 { Value::from(share) } else { Value::Null };
    import.set(&given, ours, interval);
    Ok(())
}

fn read_plugins(import: &mut Import) {
    let given = import.take("plugins");
    let is_harmless = |name: &String| HARMLESS_PLUGINS.iter().any(|module| name.contains(module));

    if given.items().iter().all(is_harmless) {
        import.not_needed(&given, "loradeck has its own kernels and logs");
    } else {
        import.not_supported(&given, "no plugin is run");
    }
}

/// Sets the objective of a recipe that trains on pairs. A supervised recipe leaves it unset.
fn read_objective(import: &mut Import) -> Result<()> {
    let rl = import.take("rl");
    let Some(name) = rl.text() else {
        import.copy_flag("train_on_inputs", "train_on_inputs");
        return Ok(());
    };

    match name {
        "dpo" => {
            import.set(&rl, "objective", "dpo");
            let loss = import.take("dpo_loss_type");
            if loss.is_present() {
                // Several losses are joined to a name that is not known, and so are reported as not supported.
                set_preference_loss(import, &loss, &loss.items().join("+"));
            }
        }
        "ipo" | "orpo" | "simpo" => set_preference_loss(import, &rl, name),
        _ => {
            let error = input_error!("only recipes for supervised training, DPO, IPO, ORPO and SimPO are read");
            return Err(error.at_key("rl"));
        }
    }

    let mut trl = import.take("trl").section()?;
    let beta =
        if trl.has("beta") { trl.take("beta") } else { import.recipe.take_any(&["rl_beta", "dpo_beta", "orpo_alpha"]) };
    import.report_rest(trl);
    import.set(&beta, "beta", beta.number()?.unwrap_or(0.1));

    let train_on_inputs = import.take("train_on_inputs");
    import.not_needed(&train_on_inputs, "it is only for supervised training");

    if name == "simpo" {
        read_simpo(import)?;
    }
    Ok(())
}

fn read_template(import: &mut Import) {
    let name = import.take("chat_template");
    let jinja = import.take("chat_template_jinja");

    if let Some(path_or_text) = jinja.text()
        && name.text().is_none_or(|name| name == "jinja")
    {
        if let Some(file) = import.find(path_or_text) {
            import.set(&jinja, "chat_template", json!(import.written_path(&file)));
        } else {
            import.template = Some(path_or_text.into());
            import.set(&jinja, "chat_template", TEMPLATE_FILE);
        }
        import.not_needed(&name, "`chat_template_jinja` gives the template");
    } else if let Some(text) = name.text() {
        import.not_needed(&jinja, "`chat_template` is not `jinja`");
        match text {
            "chatml" => import.set(&name, "chat_template", "chatml"),
            "tokenizer_default" => import.set(&name, "chat_template", "auto"),
            _ => import.not_supported(&name, "the model's own template is used, and `check` shows what it gives"),
        }
    }

    if axolotl_data::is_supervised(import) {
        import.copy("chat_template_kwargs", "template_args");
    } else {
        let arguments = import.take("chat_template_kwargs");
        import.not_needed(&arguments, "Axolotl does not pass them on for pairs");
    }

    // It replaces a sentence in Axolotl's ChatML, which no longer has that sentence.
    let system = import.take("default_system_message");
    import.not_needed(&system, "Axolotl adds it to no row; `system_prompt` would");
}

fn read_tokens(import: &mut Import) -> Result<()> {
    let tokenizer = import.take("tokenizer_config");
    if let Some(name) = tokenizer.text() {
        import.set_repository(&tokenizer, "tokenizer", name, None);
    }

    let mut special = import.take("special_tokens").section()?;
    let mut tokens = read_named_tokens(import, &mut special);
    import.copy("tokens", "added_tokens");

    let additional = special.take("additional_special_tokens");
    tokens.extend(additional.items());
    import.carried_if_present(&additional, "in special_tokens");

    if !tokens.is_empty() {
        let tokens: Vec<_> = tokens.into_iter().collect();
        import.put("special_tokens", tokens);
    }
    import.report_rest(special);
    Ok(())
}

/// Reads the tokens that have a role in `special_tokens`, and returns those that must be in the vocabulary.
fn read_named_tokens(import: &mut Import, special: &mut Section) -> IndexSet<String> {
    // `report_bos` reports this one.
    let bos = special.take("bos_token");
    let eos = special.take("eos_token");
    if let Some(token) = &eos.value {
        import.set(&eos, "eos_token", token.clone());
    }

    // Axolotl adds the tokens in this order, which decides their ids.
    let mut added = vec![bos, eos];

    // No row has the pad token. It matters only for the size of an embedding table that is trained in full.
    let pad = special.take("pad_token");
    if import.recipe.has("lora_modules_to_save") {
        import.carried_if_present(&pad, "in special_tokens");
        added.push(pad);
    } else {
        import.not_needed(&pad, "rows are never padded");
    }

    let unknown = special.take("unk_token");
    import.carried_if_present(&unknown, "in special_tokens");
    added.push(unknown);

    added.iter().filter_map(Given::text).map(String::from).collect()
}

fn read_adapter(import: &mut Import) -> Result<Targets> {
    let adapter = import.take("adapter");
    match adapter.text() {
        Some("lora" | "qlora") => import.not_needed(&adapter, "a LoRA is always trained"),
        _ => import.not_supported(&adapter, "a LoRA is trained, and not the whole model"),
    }
    read_bitsandbytes(import);

    import.copy_number("lora_r", "lora.r", None)?;
    import.copy_number("lora_alpha", "lora.alpha", None)?;
    import.copy_number("lora_dropout", "lora.dropout", Some(0.0))?;
    import.copy_number("loraplus_lr_ratio", "loraplus_lr_ratio", None)?;
    import.copy("lora_rank_pattern", "lora.rank_pattern");
    import.copy("lora_alpha_pattern", "lora.alpha_pattern");
    let targets = read_target_modules(import, &adapter);

    import.copy_flag("peft_use_dora", "lora.use_dora");
    import.copy_flag("peft_use_rslora", "lora.use_rslora");
    import.copy("lora_modules_to_save", "lora.modules_to_save");
    import.copy("peft_layers_to_transform", "lora.layers_to_transform");
    if import.recipe.peek("peft_trainable_token_indices").is_array() {
        import.copy("peft_trainable_token_indices", "lora.trainable_token_indices");
    }
    import.copy_items("lora_target_parameters", "lora.target_parameters");

    let initial = import.take("lora_model_dir");
    if let Some(name) = initial.text() {
        import.set_repository(&initial, "init_adapter", name, None);
        if import.setting("objective") == "dpo" {
            import.not_supported(&initial, "Axolotl does not load it for DPO; remove `init_adapter` to do the same");
        }
    }
    Ok(targets)
}

fn read_target_modules(import: &mut Import, adapter: &Given) -> Targets {
    let all_linear = import.take("lora_target_linear");
    let names = import.take("lora_target_modules");

    if all_linear.is_true() {
        import.set(&all_linear, "lora.target_modules", ALL_LINEAR);
        import.carried_if_present(&names, "with the linear layers");
        return Targets { given: all_linear, besides_linear: names.items() };
    }

    import.not_needed(&all_linear, "it is off");
    if let Some(value) = &names.value {
        import.set(&names, "lora.target_modules", value.clone());
    } else if adapter.is_present() {
        set_default_targets(import, &names);
    }
    Targets::of(names)
}
