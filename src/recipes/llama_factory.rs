//! Reads a recipe for LLaMA-Factory, by the rules of its version 0.9.
//!
//! Each key that is taken from the recipe is reported to the user as carried over, not needed or not supported. `set`
//! gives one of our keys a value and reports the recipe's key as carried over, and `put` reports nothing. The last
//! argument of `copy_number` is LLaMA-Factory's default.

use super::{
    differences,
    import::Import,
    llama_factory_data::{self, Rows, Tools},
    llama_factory_template::Template,
    loaded::Loaded,
    other_kinds,
    section::Given,
    targets::{ALL_LINEAR, Targets},
    trainer_arguments::{self, read_quantization, set_preference_loss},
};
use crate::{
    config::ObjectiveName,
    error::{Result, input_error},
    report::Reporter,
};

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    other_kinds::refuse_for_llama_factory(import)?;
    let row_kind = read_stage(import)?;
    read_reference(import);
    import.copy_model("model_name_or_path", "model_revision")?;
    let tools = llama_factory_data::read(import, row_kind)?;

    import.copy_number("cutoff_len", "max_seq_length", Some(2048.0))?;
    let template = Template::take_from(import);
    match row_kind {
        Rows::PlainText => template.set_for_text(import),
        Rows::Prompted => read_prompts(import, &template, tools),
    }

    copy_negated(import, "disable_shuffling", "shuffle");
    import.copy_number("early_stopping_steps", "early_stopping_patience", None)?;
    copy_negated(import, "disable_gradient_checkpointing", "gradient_checkpointing");

    let targets = read_adapter(import)?;
    let default_learning_rate = 5e-5;
    trainer_arguments::read(import, default_learning_rate)?;

    let loaded = Loaded::open(import, reporter)?;
    read_trained_tables(import, loaded.as_ref());
    let Some(loaded) = loaded else { return Ok(()) };
    targets.fit(import, &loaded)?;
    if row_kind == Rows::Prompted {
        template.report_missing_stop(import, &loaded);
    }
    report_accumulation(import, &loaded);
    differences::report(import, &loaded)
}

/// LLaMA-Factory makes one sequence of a conversation, from prompts and replies that it has tokenised one by one.
fn read_prompts(import: &mut Import, template: &Template, tools: Tools) {
    // It cuts a long row in both its prompt and its reply, and trains each reply's whole turn.
    import.put("long_rows", "shorten");
    import.put("conversations", "turns");
    import.put("tokenize_apart", true);

    let objective = serde_json::from_value(import.setting("objective").clone()).unwrap_or(ObjectiveName::Sft);
    if objective == ObjectiveName::Sft {
        import.copy_flag("train_on_prompt", "train_on_inputs");
    } else {
        let train_on_prompt = import.take("train_on_prompt");
        import.not_needed(&train_on_prompt, "it is only for supervised training");
    }

    // Our copies of LLaMA-Factory's templates do not write tools, so rows with tools get the model's own template.
    match tools {
        Tools::Absent => template.set_for_prompts(import, objective),
        Tools::Present => template.set_models_own(import),
    }
}

/// DPO's reference is the base model, even for an adapter that is trained further, unless the recipe names another.
fn read_reference(import: &mut Import) {
    if import.setting("objective") != "dpo" {
        return;
    }
    let model = import.take("ref_model");
    let adapters = import.take("ref_model_adapters");
    let initial = import.recipe.get("adapter_name_or_path");

    // The base with the adapters that training starts from is what `reference_model: initial` means.
    let is_same_model = model.value.as_ref() == Some(import.recipe.peek("model_name_or_path"));
    if is_same_model && adapters.is_present() && adapters.items() == initial.items() {
        import.set(&adapters, "reference_model", "initial");
        import.carried(&model, "in reference_model");
        return;
    }

    import.set(&model, "reference_model", "base");
    if !model.is_present() {
        import.not_needed(&adapters, "there is no `ref_model`");
    } else if !is_same_model || adapters.is_present() {
        import.not_supported(&model, "the reference is the model that is trained, without any adapter");
        import.not_needed(&adapters, "see `ref_model`");
    }
}

/// With a model that takes images, LLaMA-Factory weighs each batch of a step alike, however many tokens it has.
fn report_accumulation(import: &mut Import, loaded: &Loaded) {
    let config = &loaded.experiment.train;
    let accumulates = config.gradient_accumulation_steps.get() > 1;
    if accumulates && config.objective == ObjectiveName::Sft && loaded.model.base_modules.has_towers() {
        let what_happens = "it is the mean over all its tokens, and not the mean of its batches' losses";
        import.not_supported(&Given::absent("a step's loss"), what_happens);
    }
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
            read_packing_of_text(import, &stage);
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

/// Plain texts are joined and cut into blocks, unless `packing` is turned off.
fn read_packing_of_text(import: &mut Import, stage: &Given) {
    let packing = import.take("packing");
    if packing.is_false() {
        import.carried(stage, "plain text");
        import.set(&packing, "long_rows", "cut");
        return;
    }

    import.put("long_rows", "split");
    import.not_needed(&packing, "see `stage`");
    import.not_supported(
        stage,
        "long texts are split into rows, but short ones are not joined, so an epoch has more steps",
    );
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

fn read_adapter(import: &mut Import) -> Result<Targets> {
    let finetuning_type = import.take("finetuning_type");
    import.expect(&finetuning_type, &["lora".into()], "a LoRA is always trained");

    let rank = import.copy_number("lora_rank", "lora.r", Some(8.0))?;
    import.copy_number("lora_alpha", "lora.alpha", rank.map(|rank| 2.0 * rank))?;
    import.copy_number("lora_dropout", "lora.dropout", Some(0.0))?;
    import.copy_number("loraplus_lr_ratio", "loraplus_lr_ratio", None)?;
    import.copy_flag("use_rslora", "lora.use_rslora");
    import.copy_flag("use_dora", "lora.use_dora");

    let targets = import.take("lora_target");
    if !targets.is_present() || targets.items() == ["all"] {
        import.set(&targets, "lora.target_modules", ALL_LINEAR);
    } else {
        import.set(&targets, "lora.target_modules", targets.items());
    }
    import.copy_items("add_tokens", "added_tokens");
    import.copy_items("add_special_tokens", "special_tokens");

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
    Ok(Targets::of(targets))
}

/// Reads the modules that are trained in full. `loaded` is `None` if the model could not be opened.
fn read_trained_tables(import: &mut Import, loaded: Option<&Loaded>) {
    let has_new_tokens = match loaded {
        Some(loaded) => !loaded.model.base_modules.new_tokens.is_empty(),
        None => !import.setting("added_tokens").is_null() || !import.setting("special_tokens").is_null(),
    };

    let resize = import.take("resize_vocab");
    if has_new_tokens {
        import.not_supported(&resize, "new tokens' rows start without noise, and are not padded to a multiple of 64");
    } else {
        import.not_needed(&resize, "no token is new");
    }

    // With new tokens, LLaMA-Factory trains the embeddings and the head in full, unless `additional_target` is given.
    let saved = import.take("additional_target");
    if saved.is_present() {
        import.set(&saved, "lora.modules_to_save", saved.items());
    } else if resize.is_true() || has_new_tokens {
        import.set(&saved, "lora.modules_to_save", ["embed_tokens", "lm_head"]);
    }
}
