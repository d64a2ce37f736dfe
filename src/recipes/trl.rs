//! Reads the arguments of TRL's command line as YAML, by the rules of its version 1.20.
//!
//! Such a file does not say which trainer it is for, and what TRL trains depends on the data's columns. So the first row is
//! read too.

use serde_json::{Value, json};

use super::{
    import::Import,
    section::Given,
    sources::{Place, locate, set_data, split_file},
    trainer_arguments::{self, read_bitsandbytes, read_simpo, read_val_size, set_default_targets, set_preference_loss},
};
use crate::{
    config::{Columns, DataSource},
    data::{Record, first_record},
    error::{ErrorKind, Result, input_error},
    files::file_name,
    report::Reporter,
};

/// A length at which no row is cut.
const NO_LIMIT: u64 = 1_000_000;

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    if let Some(key) = ["reward_funcs", "reward_model_name_or_path", "num_generations", "desirable_weight"]
        .into_iter()
        .find(|key| !import.recipe.peek(key).is_null())
    {
        return Err(input_error!("only recipes for supervised training, DPO, ORPO and SimPO are read").at_key(key));
    }
    import.copy_model("model_name_or_path", "model_revision")?;
    let (data, mut sources, held_out) = read_places(import)?;
    let text_field = import.take("dataset_text_field");
    let text = text_field.text().map(|text| Columns { text: Some(text.into()), ..Columns::default() });
    let first = match first_record(&DataSource { columns: text.clone(), ..sources[0].clone() }, reporter) {
        Err(error) if error.kind() != ErrorKind::Cancelled => {
            let why =
                format!("its first row could not be read, so see with `check` what is trained: {}", error.headline());
            import.not_supported(&data, why);
            Record::new()
        }
        first => first?,
    };
    let is_chat = ["messages", "conversations", "prompt", "chosen"]
        .iter()
        .any(|name| first.get(*name).is_some_and(Value::is_array));
    let usual = first.contains_key("text").then(|| Columns { text: Some("text".into()), ..Columns::default() });
    match text.or(usual).filter(|_| !is_chat && !first.contains_key("rejected") && !first.contains_key("prompt")) {
        Some(columns) => {
            import.carried(&text_field, "in columns");
            sources.iter_mut().for_each(|source| source.columns = Some(columns.clone()));
        }
        None => import.not_needed(&text_field, "the rows are not plain text"),
    }
    let held_out = held_out
        .into_iter()
        .map(|(given, own)| (given, DataSource { columns: sources[0].columns.clone(), ..own }))
        .collect();
    let has_val_size = read_val_size(import, "test_split_size")?;
    set_data(import, sources, held_out, has_val_size);
    read_template(import, &data, is_chat || first.is_empty());
    let has_pairs = read_objective(import, &data, &first)?;
    if !has_pairs {
        read_loss_mask(import, &first);
    }
    let given = import.recipe.take_any(&["max_length", "max_seq_length"]);
    match import.recipe.is_null("max_length") {
        true => import.set(&Given { value: Some(Value::Null), ..given }, "max_seq_length", NO_LIMIT),
        false => import.set(&given, "max_seq_length", given.number()?.unwrap_or(1024.0) as u64),
    }
    let given = import.take("truncation_mode");
    import.expect(&given, &["keep_start".into()], "a long row loses its end");
    read_adapter(import)?;
    trainer_arguments::read(import, if has_pairs { 1e-6 } else { 2e-5 })
}

/// The key that names the data, its sources, and any rows to evaluate on.
type Places = (Given, Vec<DataSource>, Vec<(Given, DataSource)>);

fn read_places(import: &mut Import) -> Result<Places> {
    let (mixture, mut sources) = (import.take("datasets"), Vec::new());
    for mut dataset in mixture.sections()? {
        let [path, subset, split, revision, data_files] =
            ["path", "name", "split", "revision", "data_files"].map(|name| dataset.take(name));
        sources.extend(locate(import, &Place { path, subset, split, revision, data_files })?);
        import.report_rest(dataset);
    }
    if !sources.is_empty() {
        return Ok((mixture, sources, Vec::new()));
    }
    let keys = ["dataset_name", "dataset_config", "dataset_train_split", "dataset_revision", "data_files"];
    let [path, subset, split, revision, data_files] = keys.map(|key| import.take(key));
    let sources = locate(import, &Place { path: path.clone(), subset, split, revision, data_files })?;
    let test = import.take("dataset_test_split");
    let evaluates = ["eval_strategy", "evaluation_strategy"]
        .iter()
        .any(|key| import.recipe.peek(key).as_str().is_some_and(|name| name != "no"));
    let (name, own) = (test.text().unwrap_or("test"), DataSource { rows: None, ..sources[0].clone() });
    let held_out = match own.hub_id() {
        _ if !evaluates => None,
        Some(_) => Some(DataSource { split: Some(name.into()), ..own }),
        None => split_file(&own.path, name).map(|path| DataSource { path, ..own }),
    };
    match (evaluates, &held_out) {
        (true, Some(_)) => import.carried(&test, "the validation rows"),
        (true, None) => import.not_supported(&test, "the data has no one file for this split, so nothing is evaluated"),
        (false, _) => import.not_needed(&test, "nothing is evaluated"),
    }
    Ok((path, sources, held_out.map(|source| (test, source)).into_iter().collect()))
}

/// TRL applies the chat template only to rows that hold messages.
fn read_template(import: &mut Import, data: &Given, is_chat: bool) {
    import.copy("eos_token", "eos_token");
    let given = import.take("chat_template_path");
    match given.text().map(|path| import.find(path).filter(|file| file.is_file())) {
        _ if !is_chat => {
            import.set(data, "chat_template", "none");
            import.not_needed(&given, "the rows hold no messages");
        }
        Some(Some(file)) => import.set(&given, "chat_template", json!(import.written_path(&file))),
        Some(None) => {
            import.not_supported(&given, "the model's own template is used; `chat_template` takes a Jinja file")
        }
        None => {}
    }
}

/// Sets the objective, and says whether it is one for pairs.
fn read_objective(import: &mut Import, data: &Given, first: &Record) -> Result<bool> {
    let loss = import.take("loss_type");
    let names = format!("{} {}", file_name(&import.file), import.recipe.peek("output_dir")).to_lowercase();
    let has_pairs = match first.is_empty() {
        true => {
            !import.recipe.peek("beta").is_null() || ["dpo", "orpo", "simpo"].iter().any(|name| names.contains(name))
        }
        false => first.contains_key("rejected"),
    };
    if !has_pairs {
        import.expect(&loss, &["nll".into(), "chunked_nll".into()], "the loss is the cross-entropy");
        return Ok(false);
    }
    if loss.value.is_some() {
        set_preference_loss(import, &loss, &loss.items().join("+"));
    } else if names.contains("orpo") {
        import.put("objective", "orpo");
        import.carried(data, "objective: orpo, since the recipe's name or `output_dir` says so");
    } else {
        import.put("objective", "dpo");
        import.carried(data, "objective: dpo, since the rows are pairs; change that if it is for ORPOTrainer");
    }
    import.copy_number("beta", "beta", Some(0.1))?;
    import.copy("disable_dropout", "disable_dropout");
    if loss.text() == Some("simpo") { read_simpo(import).map(|()| true) } else { Ok(true) }
}

/// TRL trains on all of a conversation, and on only the completion of a prompt, unless it is told otherwise.
fn read_loss_mask(import: &mut Import, first: &Record) {
    let [completion_only, assistant_only] = ["completion_only_loss", "assistant_only_loss"].map(|key| import.take(key));
    if first.contains_key("prompt") && !assistant_only.is_true() {
        import.set(&completion_only, "train_on_inputs", completion_only.value == Some(false.into()));
        import.not_needed(&assistant_only, "it is off");
    } else {
        import.set(&assistant_only, "train_on_inputs", !assistant_only.is_true());
        import.not_needed(&completion_only, "`assistant_only_loss` decides for these rows");
    }
}

fn read_adapter(import: &mut Import) -> Result<()> {
    let given = import.take("use_peft");
    match given.is_true() {
        true => import.not_needed(&given, "a LoRA is always trained"),
        false => import.not_supported(&given, "a LoRA is trained, and not the whole model"),
    }
    import.copy_number("lora_r", "lora.r", Some(16.0))?;
    import.copy_number("lora_alpha", "lora.alpha", Some(32.0))?;
    import.copy_number("lora_dropout", "lora.dropout", Some(0.05))?;
    import.copy("use_rslora", "lora.use_rslora");
    import.copy("use_dora", "lora.use_dora");
    let given = import.take("lora_target_modules");
    match (given.items(), given.text()) {
        (names, _) if names.is_empty() => set_default_targets(import, &given),
        (names, _) if names == ["all-linear"] => import.set(&given, "lora.target_modules", "all-linear"),
        (_, Some(pattern)) if pattern.contains(['*', '|', '\\']) => import.set(&given, "lora.target_modules", pattern),
        (names, _) => {
            import.set(&given, "lora.target_modules", Vec::from_iter(names.iter().flat_map(|names| names.split(' '))))
        }
    }
    for (theirs, ours) in
        [("lora_modules_to_save", "lora.modules_to_save"), ("lora_target_parameters", "lora.target_parameters")]
    {
        let given = import.take(theirs);
        given.value.iter().for_each(|_| import.set(&given, ours, given.items()));
    }
    read_bitsandbytes(import);
    let given = import.recipe.take_any(&["dtype", "torch_dtype"]);
    import.not_needed(&given, "weights are read as they are stored, and `bf16` sets the precision");
    Ok(())
}
