//! Translates the arguments of transformers' Trainer, which all three tools use, and the settings that they share besides.

use serde_json::{Value, json};

use super::{
    import::{Import, number},
    section::Given,
};
use crate::error::Result;

/// The arguments that have the same names in all three tools. `scheduler` is the tool's key for that, and its default.
pub fn read_shared(
    import: &mut Import,
    optimizer: &str,
    scheduler: (&str, &str),
    learning_rate: Option<f64>,
) -> Result<()> {
    let rate = import.copy_number("learning_rate", "learning_rate", learning_rate)?;
    for key in [
        "weight_decay",
        "max_grad_norm",
        "adam_beta1",
        "adam_beta2",
        "adam_epsilon",
        "seed",
        "save_total_limit",
        "max_steps",
    ] {
        import.copy_number(key, key, None)?;
    }
    for key in ["fp16", "eval_on_start", "greater_is_better"] {
        import.copy(key, key);
    }
    for key in ["bf16", "tf32"] {
        let given = import.take(key);
        match given.value.as_ref().and_then(Value::as_bool) {
            Some(is_on) => import.set(&given, key, is_on),
            None => import.expect(&given, &["auto".into()], "the device decides"),
        }
    }
    let given = import.take("gradient_checkpointing");
    given.value.iter().for_each(|value| import.set(&given, "gradient_checkpointing", *value != false));
    let given = import.take("metric_for_best_model");
    import.expect(&given, &["loss".into(), "eval_loss".into()], "the validation loss picks the best checkpoint");
    let given = import.take("logging_steps");
    match given.number()?.filter(|steps| *steps >= 1.0) {
        Some(steps) => import.set(&given, "logging_steps", number(steps)),
        None => import.not_needed(&given, "every step is logged"),
    }
    let given = import.take(optimizer);
    let plain = ["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"];
    import.expect(&given, &plain.map(Value::from), "the optimiser is AdamW, in 32 bits");
    read_scheduler(import, scheduler, rate.unwrap_or(0.0))
}

fn read_scheduler(import: &mut Import, (key, default): (&str, &str), rate: f64) -> Result<()> {
    const KNOWN: [&str; 7] =
        ["linear", "cosine", "cosine_with_restarts", "polynomial", "inverse_sqrt", "constant_with_warmup", "constant"];
    let given = import.take(key);
    match given.text().unwrap_or(default) {
        name if KNOWN.contains(&name) => import.set(&given, "lr_scheduler_type", name),
        "cosine_with_min_lr" => import.set(&given, "lr_scheduler_type", "cosine"),
        _ => {
            import.put("lr_scheduler_type", "cosine");
            import.not_supported(&given, "the schedule is `cosine`");
        }
    }
    let mut given = import.take("lr_scheduler_kwargs");
    given.value = given.text().and_then(|text| serde_json::from_str(text).ok()).or(given.value.clone());
    let mut arguments = given.section()?;
    for (given, factor) in [
        (arguments.take_any(&["min_lr", "lr_end"]), 1.0),
        (arguments.take("min_lr_rate"), rate),
        (import.take("cosine_min_lr_ratio"), rate),
    ] {
        given.number()?.into_iter().for_each(|value| import.set(&given, "min_learning_rate", value * factor));
    }
    import.report_rest(arguments);
    Ok(())
}

/// The arguments that LLaMA-Factory and TRL pass on under the Trainer's own names, with its defaults.
pub fn read(import: &mut Import, learning_rate: f64) -> Result<()> {
    read_shared(import, "optim", ("lr_scheduler_type", "linear"), Some(learning_rate))?;
    import.copy_number("num_train_epochs", "num_epochs", Some(3.0))?;
    import.copy_number("per_device_train_batch_size", "train_batch_size", Some(8.0))?;
    import.copy_number("per_device_eval_batch_size", "eval_batch_size", None)?;
    import.copy_number("gradient_accumulation_steps", "gradient_accumulation_steps", None)?;
    let given = import.take("warmup_steps");
    let steps = given.number()?.filter(|steps| *steps > 0.0);
    import.copy_number("warmup_ratio", "warmup_ratio", Some(0.0).filter(|_| steps.is_none()))?;
    match steps {
        Some(share) if share < 1.0 => import.set(&given, "warmup_ratio", share),
        Some(steps) => import.set(&given, "warmup_steps", steps as u64),
        None => import.not_needed(&given, "it is off"),
    }
    let strategy = import.recipe.take_any(&["eval_strategy", "evaluation_strategy"]);
    let logged = import.setting("logging_steps").as_f64().unwrap_or(500.0);
    read_interval(import, "eval_steps", &strategy, Some("no"), logged)?;
    let strategy = import.take("save_strategy");
    read_interval(import, "save_steps", &strategy, None, 500.0)
}

/// Sets `eval_steps` or `save_steps` from the key of that name and its `strategy`. With no strategy, `unset` is the tool's,
/// or `None` if the steps alone decide. `usual` is the number of steps if only the strategy is given.
pub fn read_interval(
    import: &mut Import,
    key: &'static str,
    strategy: &Given,
    unset: Option<&str>,
    usual: f64,
) -> Result<()> {
    let steps = import.take(key);
    // YAML 1.1 reads `no` as false.
    let name = if strategy.value == Some(false.into()) { Some("no") } else { strategy.text().or(unset) };
    match (name, steps.number()?) {
        (Some("steps") | None, Some(count)) => {
            import.set(&steps, key, number(count));
            strategy.value.iter().for_each(|_| import.carried(strategy, format!("in {key}")));
        }
        (Some("steps"), None) => import.set(strategy, key, number(usual)),
        (Some(other), _) => {
            import.set(strategy, key, if other == "epoch" { json!("epoch") } else { Value::Null });
            import.not_needed(&steps, "the strategy is not `steps`");
        }
        (None, None) => {}
    }
    Ok(())
}

/// Sets `val_size` from a share or a number of rows, and says whether that sets any aside.
pub fn read_val_size(import: &mut Import, key: &str) -> Result<bool> {
    let given = import.take(key);
    let size = given.number()?.filter(|size| *size > 0.0);
    match size {
        Some(size) => import.set(&given, "val_size", number(if size < 1.0 { size } else { size.floor() })),
        None => import.not_needed(&given, "it is off"),
    }
    Ok(size.is_some())
}

/// Holds the base weights in this many bits, or as they are if `bits` is `None`.
pub fn read_quantization(import: &mut Import, given: &Given, bits: Option<u8>) {
    let Some(bits) = bits else { return import.not_needed(given, "it is off") };
    let format = if bits == 8 { "q8" } else { "q4" };
    import.put("quantize", format);
    import.not_supported(
        given,
        format!("`quantize: {format}` is used, which saves as much memory but rounds the weights differently"),
    );
}

/// The `load_in_8bit` and `load_in_4bit` of Axolotl and TRL.
pub fn read_bitsandbytes(import: &mut Import) {
    for (key, bits) in [("load_in_8bit", 8), ("load_in_4bit", 4)] {
        let given = import.take(key);
        read_quantization(import, &given, given.is_true().then_some(bits));
    }
}

/// Sets the objective from one of the names that TRL has for a preference loss.
pub fn set_preference_loss(import: &mut Import, given: &Given, name: &str) {
    match name {
        "orpo" | "simpo" => import.set(given, "objective", name),
        "ipo" | "sigmoid" => {
            import.put("objective", "dpo");
            import.set(given, "loss_type", name);
        }
        _ => {
            import.put("objective", "dpo");
            import.not_supported(given, "DPO's sigmoid loss is used");
        }
    }
}

/// The keys of TRL's CPOTrainer, with which TRL and Axolotl train SimPO.
pub fn read_simpo(import: &mut Import) -> Result<()> {
    import.copy_number("simpo_gamma", "simpo_gamma", None)?;
    let given = import.take("cpo_alpha");
    match given.number()?.unwrap_or(1.0) {
        0.0 => import.not_needed(&given, "it is off"),
        _ => import.not_supported(&given, "SimPO has no supervised term here, as with `cpo_alpha: 0`"),
    }
    Ok(())
}

/// Sets the modules that PEFT adapts if it is given none.
pub fn set_default_targets(import: &mut Import, given: &Given) {
    import.set(given, "lora.target_modules", r".*\.(q_proj|v_proj|attn\.c_attn)");
}
