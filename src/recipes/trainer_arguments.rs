//! Translates the arguments of transformers' Trainer, which Axolotl, LLaMA-Factory and TRL all use, and the settings
//! that those three tools share besides.
//!
//! `set` gives one of our keys a value and reports the recipe's key as carried over, and `put` reports nothing. The
//! last argument of `copy_number` is the tool's default.

use serde_json::Value;

use super::{
    import::{Import, number},
    section::Given,
    sources::ValSize,
};
use crate::error::Result;

/// The steps between the Trainer's logs, and between its saves, if it is not told.
pub const DEFAULT_INTERVAL: f64 = 500.0;

/// The modules that PEFT adapts if it is given none.
pub const DEFAULT_TARGETS: &str = r".*\.(q_proj|v_proj|attn\.c_attn)";

/// The names and the defaults of the Trainer's arguments in which the tools differ.
pub struct Dialect {
    pub optimizer_key: &'static str,
    pub scheduler_key: &'static str,
    pub default_scheduler: &'static str,
    pub default_learning_rate: Option<f64>,
}

/// The arguments that all three tools have.
pub fn read_shared(import: &mut Import, dialect: &Dialect) -> Result<()> {
    let learning_rate = import.copy_number("learning_rate", "learning_rate", dialect.default_learning_rate)?;
    let numbers = [
        "weight_decay",
        "max_grad_norm",
        "adam_beta1",
        "adam_beta2",
        "adam_epsilon",
        "seed",
        "save_total_limit",
        "max_steps",
    ];
    for key in numbers {
        import.copy_number(key, key, None)?;
    }
    for key in ["fp16", "eval_on_start", "greater_is_better"] {
        import.copy_flag(key, key);
    }

    for key in ["bf16", "tf32"] {
        let given = import.take(key);
        match given.flag() {
            Some(is_on) => import.set(&given, key, is_on),
            None => import.expect(&given, &["auto".into()], "the device decides"),
        }
    }

    let checkpointing = import.recipe.take_any(&["gradient_checkpointing", "activation_checkpointing"]);
    // Axolotl also takes words such as `offload`, which turn it on.
    if checkpointing.is_present() {
        import.set(&checkpointing, "gradient_checkpointing", !checkpointing.is_false());
    }

    let metric = import.take("metric_for_best_model");
    import.expect(&metric, &["loss".into(), "eval_loss".into()], "the validation loss picks the best checkpoint");

    let logging = import.take("logging_steps");
    match logging.number()? {
        Some(steps) if steps >= 1.0 => import.set(&logging, "logging_steps", number(steps)),
        _ => import.not_needed(&logging, "every step is logged"),
    }

    let optimizer = import.take(dialect.optimizer_key);
    let plain_adamw = ["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"];
    import.expect(&optimizer, &plain_adamw.map(Value::from), "the optimiser is AdamW, in 32 bits");

    read_scheduler(import, dialect);
    read_min_learning_rate(import, learning_rate.unwrap_or(0.0))
}

fn read_scheduler(import: &mut Import, dialect: &Dialect) {
    const KNOWN: [&str; 7] =
        ["linear", "cosine", "cosine_with_restarts", "polynomial", "inverse_sqrt", "constant_with_warmup", "constant"];

    let given = import.take(dialect.scheduler_key);
    match given.text().unwrap_or(dialect.default_scheduler) {
        name if KNOWN.contains(&name) => import.set(&given, "lr_scheduler_type", name),
        "cosine_with_min_lr" => import.set(&given, "lr_scheduler_type", "cosine"),
        _ => {
            import.put("lr_scheduler_type", "cosine");
            import.not_supported(&given, "the schedule is `cosine`");
        }
    }
}

/// Reads the rate at which the schedule ends, which may be given as a share of the `peak_rate`.
fn read_min_learning_rate(import: &mut Import, peak_rate: f64) -> Result<()> {
    let mut kwargs = import.take("lr_scheduler_kwargs");
    // The mapping may also be written as a text that holds JSON.
    if let Some(text) = kwargs.text()
        && let Ok(parsed) = serde_json::from_str(text)
    {
        kwargs.value = Some(parsed);
    }
    let mut arguments = kwargs.section()?;

    let least = arguments.take_any(&["min_lr", "lr_end"]);
    if let Some(rate) = least.number()? {
        import.set(&least, "min_learning_rate", rate);
    }
    let least_share = arguments.take("min_lr_rate");
    if let Some(share) = least_share.number()? {
        import.set(&least_share, "min_learning_rate", share * peak_rate);
    }

    let cosine_share = import.take("cosine_min_lr_ratio");
    match cosine_share.number()? {
        Some(share) if import.setting("lr_scheduler_type") == "cosine" => {
            import.set(&cosine_share, "min_learning_rate", share * peak_rate);
        }
        _ => import.not_needed(&cosine_share, "the schedule is not `cosine`"),
    }

    import.report_rest(arguments);
    Ok(())
}

/// The arguments that LLaMA-Factory and TRL pass on under the Trainer's own names, with its defaults.
pub fn read(import: &mut Import, default_learning_rate: f64) -> Result<()> {
    let dialect = Dialect {
        optimizer_key: "optim",
        scheduler_key: "lr_scheduler_type",
        default_scheduler: "linear",
        default_learning_rate: Some(default_learning_rate),
    };
    read_shared(import, &dialect)?;

    import.copy_number("num_train_epochs", "num_epochs", Some(3.0))?;
    import.copy_number("per_device_train_batch_size", "train_batch_size", Some(8.0))?;
    import.copy_number("per_device_eval_batch_size", "eval_batch_size", None)?;
    import.copy_number("gradient_accumulation_steps", "gradient_accumulation_steps", None)?;
    read_warmup(import)?;

    let eval_strategy = import.recipe.take_any(&["eval_strategy", "evaluation_strategy"]);
    // Without `eval_steps`, the Trainer evaluates as often as it logs.
    let logging_steps = import.setting("logging_steps").as_f64().unwrap_or(DEFAULT_INTERVAL);
    read_interval(import, "eval_steps", &eval_strategy, Some("no"), logging_steps)?;

    let save_strategy = import.take("save_strategy");
    read_interval(import, "save_steps", &save_strategy, None, DEFAULT_INTERVAL)?;

    let load_best = import.take("load_best_model_at_end");
    import.set(&load_best, "load_best_model_at_end", load_best.is_true());
    // The Trainer picks its best among the steps that it saves, so its default interval then matters.
    let saves_at_default_interval = !save_strategy.is_present() && import.setting("save_steps").is_null();
    if load_best.is_true() && saves_at_default_interval {
        import.put("save_steps", number(DEFAULT_INTERVAL));
    }
    settle_best_checkpoint(import, &load_best);
    Ok(())
}

/// Makes the evaluations that pick the best checkpoint, or stop the run early, those of the Trainer, or else says how
/// they differ. `load_best` is the key that asks for the best.
pub fn settle_best_checkpoint(import: &mut Import, load_best: &Given) {
    let keeps_best = import.setting("load_best_model_at_end") == true;
    let save_steps = import.setting("save_steps");
    if keeps_best && !save_steps.is_null() && save_steps != import.setting("eval_steps") {
        import.not_supported(load_best, "any evaluated step can be the best, and not only one at `save_steps`");
    }

    let Some(sets) = import.setting("eval_sets").as_object() else { return };
    if !keeps_best && import.setting("early_stopping_patience").is_null() {
        return;
    }
    // The Trainer takes one loss over all the held-out rows. A set's loss is that one only if there is no other set,
    // and `val_rows: 0` has turned the validation split off.
    if sets.len() == 1
        && let Some(only) = sets.keys().next().cloned()
        && import.setting("val_rows") == 0
    {
        import.put("metric_for_best_model", format!("{only}_loss"));
    } else {
        import.not_supported(load_best, "the rows in `eval_sets` do not count towards the validation loss");
    }
}

fn read_warmup(import: &mut Import) -> Result<()> {
    let given = import.take("warmup_steps");
    let steps = given.number()?.filter(|steps| *steps > 0.0);

    // The Trainer has no warm-up unless it is told, so a recipe with neither key gets a ratio of 0.
    let default_ratio = if steps.is_none() { Some(0.0) } else { None };
    import.copy_number("warmup_ratio", "warmup_ratio", default_ratio)?;

    match steps {
        // The Trainer reads a `warmup_steps` below 1 as a share of the run.
        Some(share) if share < 1.0 => import.set(&given, "warmup_ratio", share),
        Some(steps) => import.set(&given, "warmup_steps", steps as u64),
        None => import.not_needed(&given, "it is off"),
    }
    Ok(())
}

/// Sets `eval_steps` or `save_steps` from the key of that name and its `strategy`.
///
/// `default_strategy` applies if the recipe has no strategy. If it is `None`, the steps alone decide. `default_steps`
/// applies if the strategy is `steps` and the recipe gives no number.
pub fn read_interval(
    import: &mut Import,
    key: &'static str,
    strategy: &Given,
    default_strategy: Option<&str>,
    default_steps: f64,
) -> Result<()> {
    let steps = import.take(key);
    let count = steps.number()?;
    // YAML 1.1 reads a plain `no` as false.
    let name = if strategy.is_false() { Some("no") } else { strategy.text().or(default_strategy) };

    if let Some(name) = name
        && name != "steps"
    {
        let interval = if name == "epoch" { Value::from("epoch") } else { Value::Null };
        import.set(strategy, key, interval);
        import.not_needed(&steps, "the strategy is not `steps`");
    } else if let Some(count) = count {
        import.set(&steps, key, number(count));
        import.carried_if_present(strategy, format!("in {key}"));
    } else if name == Some("steps") {
        import.set(strategy, key, number(default_steps));
    }
    Ok(())
}

/// Sets `val_size` from a share or a number of rows, and says whether that sets any aside.
pub fn read_val_size(import: &mut Import, key: &str) -> Result<ValSize> {
    let given = import.take(key);
    let Some(size) = given.number()?.filter(|size| *size > 0.0) else {
        import.not_needed(&given, "it is off");
        return Ok(ValSize::Unset);
    };

    // A size below 1 is a share, and any other is a number of rows.
    let size = if size < 1.0 { size } else { size.floor() };
    import.set(&given, "val_size", number(size));
    Ok(ValSize::Set)
}

/// Holds the base weights in this many bits, or as they are if `bits` is `None`.
pub fn read_quantization(import: &mut Import, given: &Given, bits: Option<u8>) {
    let Some(bits) = bits else {
        import.not_needed(given, "it is off");
        return;
    };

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
        let bits = if given.is_true() { Some(bits) } else { None };
        read_quantization(import, &given, bits);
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
    // This is the weight of CPOTrainer's supervised term, which is 1 by default.
    let alpha = given.number()?.unwrap_or(1.0);
    if alpha == 0.0 {
        import.not_needed(&given, "it is off");
    } else {
        import.not_supported(&given, "SimPO has no supervised term here, as with `cpo_alpha: 0`");
    }
    Ok(())
}

/// Sets the modules of a recipe that names none. If it names parameters, PEFT adapts only those in most sparse models.
pub fn set_default_targets(import: &mut Import, given: &Given) {
    if import.recipe.get("lora_target_parameters").items().is_empty() {
        import.set(given, "lora.target_modules", DEFAULT_TARGETS);
    } else {
        import.set(given, "lora.target_modules", Value::Array(Vec::new()));
    }
}
