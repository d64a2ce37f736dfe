//! Reads a recipe for LLaMA-Factory with its `dataset_info.json`, by the rules of its version 0.9.

use std::{num::NonZeroUsize, path::Path};

use serde_json::{Map, Value, json};

use super::{
    import::Import,
    section::{Given, Section},
    sources::{Place, locate, set_data, templated},
    trainer_arguments::{self, read_quantization, read_val_size, set_preference_loss},
};
use crate::{
    config::{Columns, DataSource},
    error::{Result, input_error},
    files::read_json,
    text::{display_path, quote},
};

const DATASET_INFO: &str = "dataset_info.json";

pub fn read(import: &mut Import) -> Result<()> {
    import.copy_model("model_name_or_path", "model_revision")?;
    let is_text = read_stage(import)?;
    read_data(import, is_text)?;
    import.copy_number("cutoff_len", "max_seq_length", Some(2048.0))?;
    import.copy("train_on_prompt", "train_on_inputs");
    import.copy("default_system", "system_prompt");
    let given = import.take("template");
    match given.text() {
        Some("chatml") => import.set(&given, "chat_template", "chatml"),
        Some("empty") => import.set(&given, "chat_template", "none"),
        Some(_) if !is_text => {
            import.not_supported(&given, "the model's own template is used, and `check` shows what it gives")
        }
        _ => import.not_needed(&given, "plain text has no template"),
    }
    let given = import.take("enable_thinking");
    given.value.iter().for_each(|value| import.set(&given, "template_args", json!({"enable_thinking": value})));
    let given = import.take("disable_shuffling");
    given.value.iter().for_each(|_| import.set(&given, "shuffle", !given.is_true()));
    import.copy_number("early_stopping_steps", "early_stopping_patience", None)?;
    let given = import.take("disable_gradient_checkpointing");
    given.value.iter().for_each(|_| import.set(&given, "gradient_checkpointing", !given.is_true()));
    read_adapter(import)?;
    trainer_arguments::read(import, 5e-5)
}

/// Sets the objective, and says whether the rows are plain text.
fn read_stage(import: &mut Import) -> Result<bool> {
    let stage = import.take("stage");
    match stage.text().unwrap_or("sft") {
        "sft" => import.set(&stage, "objective", "sft"),
        "pt" => {
            import.put("long_rows", "split");
            import.not_supported(
                &stage,
                "long texts are split into rows, but short ones are not joined, so an epoch has more steps",
            );
        }
        "dpo" => {
            import.carried(&stage, "preference training");
            let loss = import.take("pref_loss");
            set_preference_loss(import, &loss, loss.text().unwrap_or("sigmoid"));
            import.copy_number("pref_beta", "beta", Some(0.1))?;
            match loss.text() {
                Some("simpo") => drop(import.copy_number("simpo_gamma", "simpo_gamma", Some(0.5))?),
                Some("orpo") => import.not_supported(&loss, "ORPO's supervised term counts the prompt too, as in TRL"),
                _ => {}
            }
        }
        _ => return Err(input_error!("only the stages sft, pt and dpo are read").at_key("stage")),
    }
    Ok(stage.text() == Some("pt"))
}

fn read_adapter(import: &mut Import) -> Result<()> {
    let given = import.take("finetuning_type");
    import.expect(&given, &["lora".into()], "a LoRA is always trained");
    let rank = import.copy_number("lora_rank", "lora.r", Some(8.0))?;
    import.copy_number("lora_alpha", "lora.alpha", rank.map(|rank| 2.0 * rank))?;
    import.copy_number("lora_dropout", "lora.dropout", Some(0.0))?;
    import.copy_number("loraplus_lr_ratio", "loraplus_lr_ratio", None)?;
    import.copy("use_rslora", "lora.use_rslora");
    import.copy("use_dora", "lora.use_dora");
    let given = import.take("lora_target");
    let is_all = given.value.is_none() || given.items() == ["all"];
    import.set(&given, "lora.target_modules", if is_all { json!("all-linear") } else { json!(given.items()) });
    let mut tokens = Vec::new();
    for (theirs, ours) in [("add_tokens", "added_tokens"), ("add_special_tokens", "special_tokens")] {
        let given = import.take(theirs);
        given.value.iter().for_each(|_| import.set(&given, ours, given.items()));
        tokens.extend(given.items());
    }
    // With new tokens, LLaMA-Factory trains both tables in full unless it is told what to.
    let (saved, resizes) = (import.take("additional_target"), import.take("resize_vocab"));
    import.not_needed(&resizes, "the vocabulary grows when it must");
    if saved.value.is_some() {
        import.set(&saved, "lora.modules_to_save", saved.items());
    } else if resizes.is_true() || !tokens.is_empty() {
        import.set(&saved, "lora.modules_to_save", ["embed_tokens", "lm_head"]);
    }
    let given = import.take("quantization_bit");
    read_quantization(import, &given, given.number()?.map(|bits| bits as u8));
    let given = import.take("adapter_name_or_path");
    match &given.items()[..] {
        [] => {}
        [only] => import.set_repository(&given, "init_adapter", only, None),
        _ => import
            .not_supported(&given, "training starts from a new adapter; merge the earlier ones into the model first"),
    }
    Ok(())
}

fn read_data(import: &mut Import, is_text: bool) -> Result<()> {
    let folder = import.take("dataset_dir");
    let name = Path::new(folder.text().unwrap_or("data")).join(DATASET_INFO);
    let file = import.find(&name).or_else(|| import.find(DATASET_INFO).filter(|_| folder.value.is_none())).ok_or_else(
        || {
            input_error!(
                "there is no {} in the current folder, the recipe's folder or the three above it",
                name.display()
            )
            .at_key("dataset_dir")
        },
    )?;
    import.carried(&folder, format!("{} is read", display_path(&file)));
    let info: Map<String, Value> = read_json(&file)?;
    let most = import.take("max_samples");
    most.value.iter().for_each(|_| import.carried(&most, "`rows` in data_dir"));
    let most = most.number()?.and_then(|rows| NonZeroUsize::new(rows as usize));
    let [train, eval] = ["dataset", "eval_dataset"].map(|key| import.take(key));
    let mut read_all = |given: &Given| {
        let mut sources = Vec::new();
        for name in given.items() {
            let entry = info.get(&name).ok_or_else(|| {
                input_error!("{} has no {}", display_path(&file), quote(&name))
                    .with_candidates(&name, info.keys())
                    .at_key(&given.key)
            })?;
            let entry = Given { key: format!("{DATASET_INFO}.{name}"), value: Some(entry.clone()) };
            sources.extend(read_dataset(import, entry.section()?, &file.with_file_name(""), is_text)?);
        }
        given.value.iter().for_each(|_| import.carried(given, "in data_dir"));
        Ok::<_, crate::Error>(sources)
    };
    let (mut sources, held_out) = (read_all(&train)?, read_all(&eval)?);
    if sources.is_empty() {
        return Err(input_error!("the recipe names no `dataset`").at_key("dataset"));
    }
    sources.iter_mut().for_each(|source| source.rows = source.rows.into_iter().chain(most).min());
    let given = import.take("mix_strategy");
    import.expect(&given, &["concat".into()], "the data sets are joined, and each may have a `weight`");
    let has_val_size = read_val_size(import, "val_size")?;
    set_data(import, sources, held_out.into_iter().map(|source| (eval.clone(), source)).collect(), has_val_size);
    Ok(())
}

/// Reads an entry of dataset_info.json, which is in `folder`.
fn read_dataset(import: &mut Import, mut entry: Section, folder: &Path, is_text: bool) -> Result<Vec<DataSource>> {
    let mut path = entry.take_any(&["hf_hub_url", "file_name"]);
    if path.key.ends_with("file_name") {
        path.value = Some(json!(folder.join(path.required_text()?)));
    }
    for mirror in ["ms_hub_url", "om_hub_url"] {
        import.not_needed(&entry.take(mirror), "Hugging Face's hub is used");
    }
    let [subset, split, revision, mut data_files] =
        ["subset", "split", "revision", "folder"].map(|name| entry.take(name));
    data_files.value = data_files.text().map(|folder| format!("{folder}/**/*").into());
    let mut sources = locate(import, &Place { path, subset, split, revision, data_files })?;
    let columns = read_columns(import, &mut entry, is_text)?;
    let samples = entry.take("num_samples");
    samples.value.iter().for_each(|_| {
        import.not_supported(&samples, "at most that many of the first rows are taken, and not a random sample")
    });
    for source in &mut sources {
        source.columns = Some(columns.clone());
        source.rows = samples.number()?.and_then(|rows| NonZeroUsize::new(rows as usize)).or(source.rows);
    }
    import.report_rest(entry);
    Ok(sources)
}

fn read_columns(import: &mut Import, entry: &mut Section, is_text: bool) -> Result<Columns> {
    let [formatting, ranking] = ["formatting", "ranking"].map(|name| entry.take(name));
    [&formatting, &ranking]
        .into_iter()
        .filter(|given| given.value.is_some())
        .for_each(|given| import.carried(given, "in columns"));
    // An entry that names any columns has no others.
    let usual_query = entry.peek("columns").is_null().then_some("input");
    let (mut names, mut tags) = (entry.take("columns").section()?, entry.take("tags").section()?);
    let mut column = |key: &str, usual: Option<&str>| {
        let given = names.take(key);
        given.value.iter().for_each(|_| import.carried(&given, "in columns"));
        given.text().or(usual).map(String::from)
    };
    let [chosen, rejected, system, history] = ["chosen", "rejected", "system", "history"].map(|key| column(key, None));
    let mut columns = match formatting.text() {
        Some("sharegpt" | "openai") if ranking.is_true() => {
            Columns { prompt: column("messages", Some("conversations")), ..Columns::default() }
        }
        Some("sharegpt" | "openai") => {
            Columns { messages: column("messages", Some("conversations")), ..Columns::default() }
        }
        _ if is_text => Columns { text: column("prompt", Some("instruction")), ..Columns::default() },
        _ => {
            let prompt = format!("{{{}}}", column("prompt", Some("instruction")).unwrap_or_default());
            let with_query = column("query", usual_query).map(|query| format!("{prompt}\n{{{query}}}"));
            let completion = column("response", Some("output")).filter(|_| !ranking.is_true());
            Columns { completion, ..templated(with_query.into_iter().chain([prompt]).collect()) }
        }
    };
    (columns.chosen, columns.rejected, columns.system, columns.history) = (chosen, rejected, system, history);
    import.expect(&names.take("tools"), &["tools".into()], "a column named `tools` is read");
    let usual: [(&str, &[&str]); 7] = [
        ("role_tag", &["from", "role"]),
        ("content_tag", &["value", "content"]),
        ("user_tag", &["human", "user"]),
        ("assistant_tag", &["gpt", "assistant"]),
        ("system_tag", &["system"]),
        ("observation_tag", &["observation", "tool"]),
        ("function_tag", &["function_call"]),
    ];
    for (key, values) in usual {
        import.expect(
            &tags.take(key),
            &Vec::from_iter(values.iter().map(|&value| value.into())),
            "ShareGPT's and OpenAI's names are read",
        );
    }
    [names, tags].into_iter().for_each(|rest| import.report_rest(rest));
    Ok(columns)
}
