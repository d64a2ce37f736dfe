//! Reads a recipe for Axolotl, by the rules of its version 0.21.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::{
    axolotl_data, axolotl_steps,
    import::{Import, TEMPLATE_FILE},
    section::{Given, Section},
    trainer_arguments::{
        DEFAULT_INTERVAL, Dialect, read_bitsandbytes, read_interval, read_shared, read_simpo, set_default_targets,
        set_preference_loss,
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

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    import.copy_model("base_model", "revision_of_model")?;
    // The data's reader looks at the objective and the template, so those come before it.
    read_objective(import)?;
    read_template(import);
    axolotl_data::read(import)?;
    import.copy_number("sequence_len", "max_seq_length", Some(512.0))?;
    read_tokens(import)?;
    read_adapter(import)?;

    read_shared(import, &DIALECT)?;
    let epochs = import.copy_number("num_epochs", "num_epochs", Some(1.0))?.unwrap_or(1.0);
    read_batch_sizes(import)?;
    import.copy_number("early_stopping_patience", "early_stopping_patience", None)?;
    read_intervals(import, epochs)?;
    read_plugins(import);

    // This loads the experiment to count its rows, so it needs all the other settings.
    axolotl_steps::read(import, reporter)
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
    import.put("eval_steps", Value::Null);
    let eval_strategy = import.take("eval_strategy");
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
    let is_kernel = |name: &String| name.contains(".liger.") || name.contains(".cut_cross_entropy.");

    if given.items().iter().all(is_kernel) {
        import.not_needed(&given, "loradeck has its own kernels");
    } else {
        import.not_supported(&given, "no plugin is run");
    }
}

fn read_objective(import: &mut Import) -> Result<()> {
    let rl = import.take("rl");
    let Some(name) = rl.text() else {
        import.copy("train_on_inputs", "train_on_inputs");
        return Ok(());
    };

    match name {
        "dpo" => {
            import.set(&rl, "objective", "dpo");
            let loss = import.take("dpo_loss_type");
            if loss.is_present() {
                set_preference_loss(import, &loss, &loss.items().join("+"));
            }
        }
        "ipo" | "orpo" | "simpo" => set_preference_loss(import, &rl, name),
        _ => {
            let error = input_error!("only recipes for supervised training, DPO, IPO, ORPO and SimPO are read");
            return Err(error.at_key("rl"));
        }
    }

    let beta = import.recipe.take_any(&["rl_beta", "dpo_beta", "orpo_alpha"]);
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

    if let Some(path_or_text) = jinja.text() {
        if let Some(file) = import.find(path_or_text) {
            import.set(&jinja, "chat_template", json!(import.written_path(&file)));
        } else {
            import.template = Some(path_or_text.into());
            import.set(&jinja, "chat_template", TEMPLATE_FILE);
        }
        import.not_needed(&name, "`chat_template_jinja` gives the template");
    } else if let Some(text) = name.text() {
        match text {
            "chatml" => import.set(&name, "chat_template", "chatml"),
            "tokenizer_default" => import.set(&name, "chat_template", "auto"),
            _ => import.not_supported(&name, "the model's own template is used, and `check` shows what it gives"),
        }
    }

    import.copy("chat_template_kwargs", "template_args");
    import.copy("default_system_message", "system_prompt");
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

    let end_of_turn = import.take("eot_tokens");
    import.not_needed(&end_of_turn, "the token that ends a turn is found in the template");
    Ok(())
}

/// Reads the tokens that have a role in `special_tokens`, and returns those that must be in the vocabulary.
fn read_named_tokens(import: &mut Import, special: &mut Section) -> IndexSet<String> {
    let bos = special.take("bos_token");
    if bos.is_present() {
        import.not_supported(&bos, "it is in the vocabulary, but rows begin as the tokenizer has it");
    }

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

fn read_adapter(import: &mut Import) -> Result<()> {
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
    read_target_modules(import, &adapter);

    import.copy("peft_use_dora", "lora.use_dora");
    import.copy("peft_use_rslora", "lora.use_rslora");
    import.copy("lora_modules_to_save", "lora.modules_to_save");
    import.copy("peft_layers_to_transform", "lora.layers_to_transform");
    if import.recipe.peek("peft_trainable_token_indices").is_array() {
        import.copy("peft_trainable_token_indices", "lora.trainable_token_indices");
    }
    import.copy_items("lora_target_parameters", "lora.target_parameters");

    let initial = import.take("lora_model_dir");
    if let Some(name) = initial.text() {
        import.set_repository(&initial, "init_adapter", name, None);
    }
    Ok(())
}

fn read_target_modules(import: &mut Import, adapter: &Given) {
    let all_linear = import.take("lora_target_linear");
    let names = import.take("lora_target_modules");

    if all_linear.is_true() {
        import.set(&all_linear, "lora.target_modules", "all-linear");
        if names.items().iter().any(|name| name == "embed_tokens" || name == "lm_head") {
            let what_happens = "`all-linear` has no embedding or head; list every name in `lora.target_modules`";
            import.not_supported(&names, what_happens);
        } else {
            import.not_needed(&names, "`lora_target_linear` has them all");
        }
        return;
    }

    import.not_needed(&all_linear, "it is off");
    if let Some(value) = &names.value {
        import.set(&names, "lora.target_modules", value.clone());
    } else if adapter.is_present() {
        set_default_targets(import, &names);
    }
}
