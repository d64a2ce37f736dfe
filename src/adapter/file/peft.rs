//! Reads PEFT's LoRA, DoRA, LoHa, LoKr and IA³ adapters, and saves a LoRA. A LoRA's parameters have the names of its
//! tensors in the file, so saving needs no translation.

use std::path::Path;

use candle_core::Tensor;
use indexmap::IndexMap;

use super::{base_copies, expert_layouts, load_only::LoadOnlyType, pending::PendingTensors};
use crate::{
    adapter::{
        Adapter, BaseModule, BaseModules,
        peft_config::{CONFIG, PeftConfig},
        spellings,
    },
    config::{Bias, TargetModules},
    error::{Result, bail},
    files::{write_json, write_tensors},
    text::quote,
};

/// The name of a PEFT adapter's tensor file.
pub const WEIGHTS: &str = "adapter_model.safetensors";

/// Writes an adapter's tensors and config into a folder, in PEFT's format.
pub fn save(folder: &Path, config: &PeftConfig, tensors: &[(String, Tensor)]) -> Result<()> {
    write_tensors(&folder.join(WEIGHTS), tensors)?;
    write_json(&folder.join(CONFIG), config)
}

/// Builds an adapter from the JSON of its config, taking its tensors from `file`.
pub(super) fn read(
    mut settings: serde_json::Value,
    base_modules: &BaseModules,
    file: &mut PendingTensors,
) -> Result<Adapter> {
    // Every later step looks tensors up by their standard names.
    standardize_names(base_modules, file)?;
    // This adds targets to `settings`, so it comes before they are parsed.
    expert_layouts::join_expert_factors(&mut settings, base_modules, file)?;

    let mut config = PeftConfig::parse(settings, adapted_paths(base_modules, file))?;
    // An older PEFT has saved more modules than its `modules_to_save` would name today.
    config.extend_modules_to_save(base_modules, |name| file.has(name));
    target_tied_head(&mut config, base_modules, file)?;
    // The file may have copies of the base's embedding and head. One that differs from the base's becomes a part of
    // the adapter, which is its change to one weight.
    let replaced_tables = base_copies::take(&config, base_modules, file)?;

    // PEFT leaves the base's biases as they are if the file has none.
    let has_biases = base_modules.modules.iter().any(|module| has_tensor(file, module, is_bias_name));
    if !has_biases {
        config.bias = Bias::None;
    }

    // Only IA³ uses these: it scales their inputs, and the outputs of its other targets.
    let feedforward = match &config.feedforward_modules {
        Some(names) => Some(base_modules.matching(names)?),
        None => None,
    };
    let mut adapter = match LoadOnlyType::named(&config.peft_type) {
        Some(adapter_type) => adapter_type.read(&config, base_modules, feedforward.as_deref(), file)?,
        None => config.build_lora(base_modules, &mut |name, shape| file.parameter(name, shape))?,
    };
    adapter.parts.extend(replaced_tables);
    Ok(adapter)
}

/// The paths of the modules for which the file has an adapter's tensors.
fn adapted_paths(base_modules: &BaseModules, file: &PendingTensors) -> Vec<String> {
    let mut paths = Vec::new();
    for module in base_modules.lora_candidates() {
        if has_tensor(file, module, is_adapter_tensor_name) {
            paths.push(module.path.to_string());
        }
    }
    paths
}

/// With `ensure_weight_tying`, the file repeats the embedding's LoRA for a tied head, which need not be a listed target.
/// This adds the head to `target_modules`, which becomes a list if it is a pattern.
fn target_tied_head(config: &mut PeftConfig, base_modules: &BaseModules, file: &PendingTensors) -> Result<()> {
    let Some(head) = base_modules.head() else { return Ok(()) };
    let is_tied = config.ensure_weight_tying && head.is_tied_head();
    if !is_tied || !file.has(&PeftConfig::tensor(head, "lora_A.weight")) {
        return Ok(());
    }

    // The file is `trainable` when it is being loaded for a run to go on training it.
    if file.trainable {
        bail!(
            "a LoRA that the embedding and the head share by `ensure_weight_tying` can be used, but not trained further"
        );
    }
    let mut names = match &config.target_modules {
        TargetModules::Names(names) => names.clone(),
        pattern => base_modules.matching(pattern)?.iter().map(|module| module.path.to_string()).collect(),
    };
    names.push(head.path.to_string());
    config.target_modules = TargetModules::Names(names);
    Ok(())
}

/// Whether the file has a tensor of this module that `is_wanted`, which is given the name without the module's path.
fn has_tensor(file: &PendingTensors, module: &BaseModule, is_wanted: fn(&str) -> bool) -> bool {
    let prefix = PeftConfig::tensor(module, "");
    file.tensors.keys().any(|name| name.strip_prefix(&prefix).is_some_and(is_wanted))
}

fn is_bias_name(name: &str) -> bool {
    name == "bias" || name == "base_layer.bias"
}

/// Whether a module's tensor is something other than its weight, its bias or its trained tokens.
fn is_adapter_tensor_name(name: &str) -> bool {
    let is_weight = name == "weight" || name == "base_layer.weight";
    !is_weight && !is_bias_name(name) && !name.starts_with("token_adapter")
}

/// Gives every tensor of the file its [`standard_name`].
fn standardize_names(base_modules: &BaseModules, file: &mut PendingTensors) -> Result<()> {
    let mut renamed = IndexMap::new();
    for (name, tensor) in file.tensors.drain(..) {
        let earlier = renamed.insert(standard_name(&name, base_modules), tensor);
        if earlier.is_some() {
            bail!("it has {} under two names; does it hold several adapters?", quote(&name));
        }
    }
    file.tensors = renamed;
    Ok(())
}

/// A tensor's name as PEFT saves it today. Other tools and older versions may drop or repeat the prefix, keep the
/// adapter's name or a wrapper's, spell the text tower's path differently, or add `.weight` to DoRA's magnitude.
/// A name that has no module's path in it stays as it is.
fn standard_name(name: &str, base_modules: &BaseModules) -> String {
    const WRAPPERS: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
    const PREFIX_PARTS: [&str; 3] = ["module", "base_model", "model"];

    let mut parts: Vec<_> = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
    drop_adapter_name(&mut parts);

    // A module's path may itself begin with `model`, so each length of the prefix is tried.
    let longest_prefix = parts.iter().take_while(|part| PREFIX_PARTS.contains(part)).count();
    for prefix_length in 0..=longest_prefix {
        if let Some(standard) = name_by_module(&parts[prefix_length..], base_modules) {
            return standard;
        }
    }
    name.into()
}

/// Cuts a tensor's name after its role, such as `lora_A`, to drop the adapter's name that may follow. Only LoRA's A and
/// B keep a final `weight` or `bias`. So `lora_A.default.weight` becomes `lora_A.weight`, and
/// `lora_magnitude_vector.default.weight` becomes `lora_magnitude_vector`. A name with no role stays whole.
fn drop_adapter_name(parts: &mut Vec<&str>) {
    const ROLE_PREFIXES: [&str; 4] = ["lora_", "hada_", "lokr_", "ia3_"];

    let is_role = |part: &&str| ROLE_PREFIXES.iter().any(|prefix| part.starts_with(prefix));
    let Some(role_at) = parts.iter().position(is_role) else { return };
    let is_lora_factor = ["lora_A", "lora_B"].contains(&parts[role_at]);
    let last = parts[parts.len() - 1];

    parts.truncate(role_at + 1);
    if is_lora_factor && ["weight", "bias"].contains(&last) {
        parts.push(last);
    }
}

/// The standard name of a tensor whose `parts` begin with a module's path in some spelling. The longest path wins.
fn name_by_module(parts: &[&str], base_modules: &BaseModules) -> Option<String> {
    for end in (1..parts.len()).rev() {
        for path in spellings(&parts[..end].join(".")) {
            // The tensors of experts are named after the module that holds their weights.
            let holds_experts = || base_modules.get(&format!("{path}.down_proj")).is_some();
            if base_modules.find(&path).is_some() || holds_experts() {
                let rest = parts[end..].join(".");
                return Some(format!("base_model.model.{path}.{rest}"));
            }
        }
    }
    None
}
