//! Reads a recipe for LLaMA-Factory, by the rules of its version 0.9.

use serde_json::json;

use super::{
    import::Import,
    llama_factory_data::{self, Rows},
    trainer_arguments::{self, read_quantization, set_preference_loss},
};
use crate::error::{Result, input_error};

pub fn read(import: &mut Import) -> Result<()> {
    import.copy_model("model_name_or_path", "model_revision")?;
    let row_kind = read_stage(import)?;
    llama_factory_data::read(import, row_kind)?;

    import.copy_number("cutoff_len", "max_seq_length", Some(2048.0))?;
    import.copy("train_on_prompt", "train_on_inputs");
    import.copy("default_system", "system_prompt");
    read_template(import, row_kind);

    copy_negated(import, "disable_shuffling", "shuffle");
    import.copy_number("early_stopping_steps", "early_stopping_patience", None)?;
    copy_negated(import, "disable_gradient_checkpointing", "gradient_checkpointing");

    read_adapter(import)?;
    let default_learning_rate = 5e-5;
    trainer_arguments::read(import, default_learning_rate)
}

/// Gives one of our flags the opposite of one of the recipe's, if it has that.
fn copy_negated(import: &mut Import, theirs: &str, ours: &'static str) {
    let given = import.take(theirs);
    if given.is_present() {
        import.set(&given, ours, !given.is_true());
    }
}

/// Sets the objective, and says what rows it trains on.
fn read_stage(import: &mut Import) -> Result<Rows> {
    let stage = import.take("stage");
    match stage.text().unwrap_or("sft") {
        "sft" => {
            import.set(&stage, "objective", "sft");
            Ok(Rows::Prompted)
        }
        "pt" => {
            import.put("long_rows", "split");
            import.not_supported(
                &stage,
                "long texts are split into rows, but short ones are not joined, so an epoch has more steps",
            );
            Ok(Rows::PlainText)
        }
        "dpo" => {
            import.carried(&stage, "preference training");
            read_preference_loss(import)?;
            Ok(Rows::Prompted)
        }
        _ => Err(input_error!("only the stages sft, pt and dpo are read").at_key("stage")),
    }
}

fn read_preference_loss(import: &mut Import) -> Result<()> {
    let loss = import.take("pref_loss");
    let name = loss.text().unwrap_or("sigmoid");
    set_preference_loss(import, &loss, name);
    import.copy_number("pref_beta", "beta", Some(0.1))?;

    if name == "simpo" {
        import.copy_number("simpo_gamma", "simpo_gamma", Some(0.5))?;
    } else if name == "orpo" {
        import.not_supported(&loss, "ORPO's supervised term counts the prompt too, as in TRL");
    }
    Ok(())
}

fn read_template(import: &mut Import, row_kind: Rows) {
    let template = import.take("template");
    match template.text() {
        Some("chatml") => import.set(&template, "chat_template", "chatml"),
        Some("empty") => import.set(&template, "chat_template", "none"),
        Some(_) if row_kind == Rows::Prompted => {
            import.not_supported(&template, "the model's own template is used, and `check` shows what it gives");
        }
        _ => import.not_needed(&template, "plain text has no template"),
    }

    let thinking = import.take("enable_thinking");
    if let Some(value) = &thinking.value {
        import.set(&thinking, "template_args", json!({"enable_thinking": value}));
    }
}

fn read_adapter(import: &mut Import) -> Result<()> {
    let finetuning_type = import.take("finetuning_type");
    import.expect(&finetuning_type, &["lora".into()], "a LoRA is always trained");

    let rank = import.copy_number("lora_rank", "lora.r", Some(8.0))?;
    import.copy_number("lora_alpha", "lora.alpha", rank.map(|rank| 2.0 * rank))?;
    import.copy_number("lora_dropout", "lora.dropout", Some(0.0))?;
    import.copy_number("loraplus_lr_ratio", "loraplus_lr_ratio", None)?;
    import.copy("use_rslora", "lora.use_rslora");
    import.copy("use_dora", "lora.use_dora");

    let targets = import.take("lora_target");
    if !targets.is_present() || targets.items() == ["all"] {
        import.set(&targets, "lora.target_modules", "all-linear");
    } else {
        import.set(&targets, "lora.target_modules", targets.items());
    }
    read_vocabulary(import);

    let quantization = import.take("quantization_bit");
    let bits = quantization.number()?.map(|bits| bits as u8);
    read_quantization(import, &quantization, bits);

    let initial = import.take("adapter_name_or_path");
    match &initial.items()[..] {
        [] => {}
        [only] => import.set_repository(&initial, "init_adapter", only, None),
        _ => {
            let what_happens = "training starts from a new adapter; merge the earlier ones into the model first";
            import.not_supported(&initial, what_happens);
        }
    }
    Ok(())
}

/// Reads the tokens to add, and the modules that are trained in full.
fn read_vocabulary(import: &mut Import) {
    let lists_tokens = |key: &str| !import.recipe.get(key).items().is_empty();
    let adds_tokens = lists_tokens("add_tokens") || lists_tokens("add_special_tokens");
    import.copy_items("add_tokens", "added_tokens");
    import.copy_items("add_special_tokens", "special_tokens");

    let resize = import.take("resize_vocab");
    import.not_needed(&resize, "the vocabulary grows when it must");

    // With new tokens, LLaMA-Factory trains the embeddings and the head in full, unless `additional_target` is given.
    let saved = import.take("additional_target");
    if saved.is_present() {
        import.set(&saved, "lora.modules_to_save", saved.items());
    } else if resize.is_true() || adds_tokens {
        import.set(&saved, "lora.modules_to_save", ["embed_tokens", "lm_head"]);
    }
}
