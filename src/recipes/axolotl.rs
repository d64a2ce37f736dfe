//! Reads a recipe for Axolotl, by the rules of its version 0.21.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    axolotl_data,
    import::{Import, TEMPLATE_FILE, number},
    section::Given,
    trainer_arguments::{
        read_bitsandbytes, read_interval, read_shared, read_simpo, set_default_targets, set_preference_loss,
    },
};
use crate::{
    config::{Experiment, TemplateChoice},
    data::{self, Corpus},
    error::{ErrorKind, FileResult, Result, input_error},
    model::Model,
    report::Reporter,
    train::Schedule,
};

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    import.copy_model("base_model", "revision_of_model")?;
    read_objective(import)?;
    read_template(import);
    axolotl_data::read(import)?;
    import.copy_number("sequence_len", "max_seq_length", Some(512.0))?;
    read_tokens(import)?;
    read_adapter(import)?;
    read_shared(import, "optimizer", ("lr_scheduler", "cosine"), None)?;
    let epochs = import.copy_number("num_epochs", "num_epochs", Some(1.0))?.unwrap_or(1.0);
    let micro = import.copy_number("micro_batch_size", "train_batch_size", Some(1.0))?.unwrap_or(1.0);
    import.copy_number("gradient_accumulation_steps", "gradient_accumulation_steps", None)?;
    let given = import.take("batch_size");
    given
        .number()?
        .into_iter()
        .for_each(|rows| import.set(&given, "gradient_accumulation_steps", (rows / micro) as u64));
    import.copy_number("eval_batch_size", "eval_batch_size", None)?;
    import.copy_number("early_stopping_patience", "early_stopping_patience", None)?;
    for (key, strategy, per_epoch) in
        [("eval_steps", "eval_strategy", "evals_per_epoch"), ("save_steps", "save_strategy", "saves_per_epoch")]
    {
        let (strategy, per_epoch) = (import.take(strategy), import.take(per_epoch));
        import.put(key, if key == "save_steps" { json!("epoch") } else { Value::Null });
        read_interval(import, key, &strategy, None, 500.0)?;
        if let Some(share) = per_epoch.number()?.map(|times| (times * epochs).recip()) {
            import.set(&per_epoch, key, if share < 1.0 { share.into() } else { Value::Null });
        }
    }
    let given = import.take("plugins");
    match given.items().iter().all(|name| name.contains(".liger.") || name.contains(".cut_cross_entropy.")) {
        true => import.not_needed(&given, "loradeck has its own kernels"),
        false => import.not_supported(&given, "no plugin is run"),
    }
    read_run_length(import, reporter)
}

fn read_objective(import: &mut Import) -> Result<()> {
    let given = import.take("rl");
    let Some(name) = given.text() else {
        import.copy("train_on_inputs", "train_on_inputs");
        return Ok(());
    };
    match name {
        "dpo" => {
            import.set(&given, "objective", "dpo");
            let loss = import.take("dpo_loss_type");
            loss.value.iter().for_each(|_| set_preference_loss(import, &loss, &loss.items().join("+")));
        }
        "ipo" | "orpo" | "simpo" => set_preference_loss(import, &given, name),
        _ => {
            return Err(
                input_error!("only recipes for supervised training, DPO, IPO, ORPO and SimPO are read").at_key("rl")
            );
        }
    }
    let beta = import.recipe.take_any(&["rl_beta", "dpo_beta", "orpo_alpha"]);
    import.set(&beta, "beta", beta.number()?.unwrap_or(0.1));
    let given = import.take("train_on_inputs");
    import.not_needed(&given, "it is only for supervised training");
    if name == "simpo" { read_simpo(import) } else { Ok(()) }
}

fn read_template(import: &mut Import) {
    let (name, jinja) = (import.take("chat_template"), import.take("chat_template_jinja"));
    match (name.text(), jinja.text()) {
        (_, Some(text)) => {
            let file = import.find(text).map(|file| import.written_path(&file));
            import.template = file.is_none().then(|| text.into());
            import.set(&jinja, "chat_template", json!(file.unwrap_or(TEMPLATE_FILE.into())));
            import.not_needed(&name, "`chat_template_jinja` gives the template");
        }
        (Some("chatml"), _) => import.set(&name, "chat_template", "chatml"),
        (Some("tokenizer_default"), _) => import.set(&name, "chat_template", "auto"),
        (Some(_), _) => {
            import.not_supported(&name, "the model's own template is used, and `check` shows what it gives")
        }
        (None, None) => {}
    }
    import.copy("chat_template_kwargs", "template_args");
    import.copy("default_system_message", "system_prompt");
}

fn read_tokens(import: &mut Import) -> Result<()> {
    let given = import.take("tokenizer_config");
    given.text().into_iter().for_each(|name| import.set_repository(&given, "tokenizer", name, None));
    let mut named = import.take("special_tokens").section()?;
    let eos = named.take("eos_token");
    eos.value.iter().for_each(|token| import.set(&eos, "eos_token", token.clone()));
    // Axolotl adds the tokens in this order, which decides their ids.
    let mut tokens = Vec::new();
    for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
        let given = if name == "eos_token" { eos.clone() } else { named.take(name) };
        // A token that no row has matters only for the size of a table that is trained in full.
        if name == "pad_token" && import.recipe.peek("lora_modules_to_save").is_null() {
            import.not_needed(&given, "rows are never padded");
            continue;
        }
        tokens.extend(given.text().map(String::from));
        match name {
            "bos_token" if given.value.is_some() => {
                import.not_supported(&given, "it is in the vocabulary, but rows begin as the tokenizer has it")
            }
            "pad_token" | "unk_token" if given.value.is_some() => import.carried(&given, "in special_tokens"),
            _ => {}
        }
    }
    import.copy("tokens", "added_tokens");
    let given = named.take("additional_special_tokens");
    tokens.extend(given.items());
    given.value.iter().for_each(|_| import.carried(&given, "in special_tokens"));
    if !tokens.is_empty() {
        import.put("special_tokens", Vec::from_iter(indexmap::IndexSet::<_>::from_iter(tokens)));
    }
    import.report_rest(named);
    let given = import.take("eot_tokens");
    import.not_needed(&given, "the token that ends a turn is found in the template");
    Ok(())
}

fn read_adapter(import: &mut Import) -> Result<()> {
    let given = import.take("adapter");
    match given.text() {
        Some("lora" | "qlora") => import.not_needed(&given, "a LoRA is always trained"),
        _ => import.not_supported(&given, "a LoRA is trained, and not the whole model"),
    }
    read_bitsandbytes(import);
    import.copy_number("lora_r", "lora.r", None)?;
    import.copy_number("lora_alpha", "lora.alpha", None)?;
    import.copy_number("lora_dropout", "lora.dropout", Some(0.0))?;
    import.copy_number("loraplus_lr_ratio", "loraplus_lr_ratio", None)?;
    let (all, names) = (import.take("lora_target_linear"), import.take("lora_target_modules"));
    if all.is_true() {
        import.set(&all, "lora.target_modules", "all-linear");
        match names.items().iter().any(|name| name == "embed_tokens" || name == "lm_head") {
            true => import.not_supported(
                &names,
                "`all-linear` has no embedding or head; list every name in `lora.target_modules`",
            ),
            false => import.not_needed(&names, "`lora_target_linear` has them all"),
        }
    } else {
        import.not_needed(&all, "it is off");
        match &names.value {
            Some(value) => import.set(&names, "lora.target_modules", value.clone()),
            None if given.value.is_some() => set_default_targets(import, &names),
            None => {}
        }
    }
    import.copy("peft_use_dora", "lora.use_dora");
    import.copy("peft_use_rslora", "lora.use_rslora");
    import.copy("lora_modules_to_save", "lora.modules_to_save");
    import.copy("peft_layers_to_transform", "lora.layers_to_transform");
    if import.recipe.peek("peft_trainable_token_indices").is_array() {
        import.copy("peft_trainable_token_indices", "lora.trainable_token_indices");
    }
    let given = import.take("lora_target_parameters");
    given.value.iter().for_each(|_| import.set(&given, "lora.target_parameters", given.items()));
    let given = import.take("lora_model_dir");
    given.text().into_iter().for_each(|name| import.set_repository(&given, "init_adapter", name, None));
    Ok(())
}

/// Axolotl trains for ⌈rows · epochs / batch⌉ steps, where the Trainer would round up each epoch, and it rounds the warm-up
/// down. So the rows are counted, and the steps are written as numbers.
fn read_run_length(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    let (steps, ratio) = (import.take("warmup_steps"), import.take("warmup_ratio"));
    // Axolotl turns a warm-up of one step into two.
    let adjusted = |steps: f64| if steps as u64 == 1 { 2 } else { steps as u64 };
    let (fixed, share) = (steps.number()?, ratio.number()?);
    if fixed.is_some_and(|count| count.fract() != 0.0) {
        return Err(input_error!("`warmup_steps` must be a whole number").at_key("warmup_steps"));
    }
    if let Some(count) = fixed {
        import.set(&steps, "warmup_steps", adjusted(count));
        import.not_needed(&ratio, "`warmup_steps` is set");
    }
    // A mistake in the recipe is reported with the finished file.
    let Ok(experiment) = import.experiment() else { return Ok(()) };
    let (rows, own_total) = match count_rows(experiment.clone(), import.template.as_deref(), reporter) {
        Err(error) if error.kind() != ErrorKind::Cancelled => {
            fixed.is_none().then(|| import.set(&ratio, "warmup_ratio", share.unwrap_or(0.03)));
            let why = format!(
                "the rows could not be counted, so each epoch and the warm-up are rounded up: {}",
                error.headline()
            );
            import.not_supported(&Given { key: "the number of steps".into(), value: None }, why);
            return Ok(());
        }
        counted => counted?,
    };
    let config = &experiment.train;
    let total = (rows as f64 * config.num_epochs / config.rows_in_a_step() as f64).ceil();
    if config.max_steps.is_none() && total != own_total as f64 {
        let given = Given { key: "max_steps".into(), value: None };
        import.set(&given, "max_steps", number(total));
    }
    let is_capped = |_: &_| !config.objective.takes_pairs();
    let total = config.max_steps.filter(is_capped).map_or(total, |most| total.min(most.get() as f64));
    if fixed.is_none() {
        import.set(&ratio, "warmup_steps", adjusted(share.map_or((0.03 * total).min(100.0), |share| share * total)));
    }
    Ok(())
}

/// The number of rows that Axolotl would train on, and the number of steps that the experiment has as it is.
fn count_rows(mut experiment: Experiment, template: Option<&str>, reporter: &dyn Reporter) -> Result<(usize, usize)> {
    let folder = tempfile::tempdir().writing(&std::env::temp_dir())?;
    if let Some(template) = template {
        let file = folder.path().join(TEMPLATE_FILE);
        std::fs::write(&file, template).writing(&file)?;
        experiment.train.chat_template = TemplateChoice::File(file);
    }
    let tokenizer = Arc::clone(&Model::plan(&experiment, reporter)?.tokenizer);
    let corpus = Corpus::load(&experiment, &tokenizer, data::now(), reporter)?;
    // Axolotl drops long rows before it sets any aside.
    let all = corpus.train.len() + corpus.val.as_ref().map_or(0, |val| val.len());
    let rows = experiment.train.val_size.map_or(corpus.train.len(), |size| all.saturating_sub(size.of(all)));
    Ok((rows.max(1), Schedule::new(&experiment.train, corpus.train.len()).total))
}
