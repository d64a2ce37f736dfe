//! Reads PEFT's LoRA, DoRA, LoHa, LoKr and IA³ adapters, and saves a LoRA. A LoRA's parameters have the names of its
//! tensors in the file, so saving needs no translation.

use std::{path::Path, sync::Arc};

use candle_core::Tensor;
use indexmap::IndexMap;

use super::{base_copies, expert_layouts, pending::PendingTensors};
use crate::{
    adapter::{
        Adapter, BaseModule, BaseModules, Kind, NativeScale, Part,
        delta::{Ia3, LoHa, LoKr},
        peft_config::{CONFIG, PeftConfig, RankedTarget},
        spellings,
    },
    config,
    error::{Result, bail},
    files::{write_json, write_tensors},
    graph::Parameter,
    nn::Delta,
    text::quote,
};

/// The name of a PEFT adapter's tensor file.
pub const WEIGHTS: &str = "adapter_model.safetensors";

/// The PEFT adapter types other than LoRA, which can be loaded but not trained.
#[derive(Clone, Copy)]
enum LoadOnlyType {
    LoHa,
    LoKr,
    Ia3,
}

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
    file.tensors =
        std::mem::take(&mut file.tensors).into_iter().try_fold(IndexMap::new(), |mut tensors, (name, tensor)| {
            match tensors.insert(standard_name(&name, base_modules), tensor) {
                Some(_) => bail!("it has {} under two names; does it hold several adapters?", quote(&name)),
                None => Ok(tensors),
            }
        })?;
    expert_layouts::standardize(&mut settings, base_modules, file)?;
    let is_adapter_tensor = |name: &str| {
        !["bias", "weight", "base_layer.bias", "base_layer.weight"].contains(&name)
            && !name.starts_with("token_adapter")
    };
    let adapted = base_modules
        .linears()
        .chain(base_modules.embedding())
        .filter(|module| has_tensor(file, module, &is_adapter_tensor));
    let mut config = PeftConfig::parse(settings, adapted.map(|module| module.path.to_string()).collect())?;
    config.add_suffix_matches(base_modules, |name| file.shape(name).is_some());
    // With `ensure_weight_tying`, the file repeats the embedding's LoRA for a tied head, which need not be a listed target.
    let tied_head = base_modules.head().filter(|head| config.ensure_weight_tying && head.is_tied_head());
    if let Some(head) = tied_head.filter(|head| file.shape(&PeftConfig::tensor(head, "lora_A.weight")).is_some()) {
        if file.trainable {
            bail!(
                "a LoRA that the embedding and the head share by `ensure_weight_tying` can be used, but not trained further"
            );
        }
        if let config::TargetModules::Names(names) = &mut config.target_modules {
            names.push(head.path.to_string());
        }
    }
    let copies = base_copies::take(&config, base_modules, file)?;
    // PEFT leaves the base's biases as they are if the file has none.
    if !base_modules
        .modules
        .iter()
        .any(|module| has_tensor(file, module, &|name| name == "bias" || name == "base_layer.bias"))
    {
        config.bias = config::Bias::None;
    }
    let lycoris_controls = &[Kind::ScaleLayer, Kind::ScalingDict];
    let feedforward = config.feedforward_modules.as_ref().map(|names| base_modules.matching(names)).transpose()?;
    let (adapter_type, method) = match config.peft_type.as_str() {
        "LOHA" => (LoadOnlyType::LoHa, "LoHa"),
        "LOKR" => (LoadOnlyType::LoKr, "LoKr"),
        "IA3" => (LoadOnlyType::Ia3, "IA³"),
        _ => {
            let mut adapter = config.build_lora(base_modules, &mut |name, shape| file.parameter(name, shape))?;
            adapter.parts.extend(copies);
            return Ok(adapter);
        }
    };
    let saved = config.saved_parts(base_modules, &mut |name, shape| file.parameter(name, shape))?;
    let part = |RankedTarget { module, rank, alpha }: RankedTarget| {
        let native_scale = NativeScale { controls: lycoris_controls, scale: (alpha / rank as f64) as f32 };
        let (delta, rank, native_scale): (Arc<dyn Delta>, _, _) = match adapter_type {
            LoadOnlyType::LoHa => (Arc::new(read_loha(module, rank, file)?), Some(rank), native_scale),
            LoadOnlyType::LoKr => (Arc::new(read_lokr(module, rank, file)?), Some(rank), native_scale),
            LoadOnlyType::Ia3 => {
                let (input, output) = module.widths();
                let is_stored_as_row = file.shape(&PeftConfig::tensor(module, "ia3_l")) == Some(&[1, input]);
                let on_input = feedforward.as_ref().map_or(is_stored_as_row, |all| module.is_among(all));
                let vector = file.parameter(
                    &PeftConfig::tensor(module, "ia3_l"),
                    &if on_input { [1, input] } else { [output, 1] },
                )?;
                (Arc::new(Ia3 { vector, on_input }), None, NativeScale { controls: &[Kind::ScaleLayer], scale: 1.0 })
            }
        };
        Ok(Part { module: module.clone(), delta, is_bias: false, rank, native_scale })
    };
    let parts = config.targets(base_modules)?.into_iter().map(part).collect::<Result<Vec<_>>>()?;
    Ok(Adapter { parts: [parts, saved, copies].concat(), method, ..Adapter::default() })
}

/// Whether the file has a tensor of this module that `is_wanted`, which is given the name without the module's path.
fn has_tensor(file: &PendingTensors, module: &BaseModule, is_wanted: &dyn Fn(&str) -> bool) -> bool {
    let prefix = PeftConfig::tensor(module, "");
    file.tensors.keys().any(|name| name.strip_prefix(&prefix).is_some_and(is_wanted))
}

/// A tensor's name as PEFT saves it today. Other tools and older versions may drop or repeat the prefix, keep the
/// adapter's name or a wrapper's, spell the text tower's path differently, or add `.weight` to DoRA's magnitude.
fn standard_name(name: &str, base_modules: &BaseModules) -> String {
    const WRAPPERS: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
    let mut parts: Vec<_> = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
    let is_adapter_tensor =
        |part: &&str| ["lora_", "hada_", "lokr_", "ia3_"].iter().any(|start| part.starts_with(start));
    if let Some(at) = parts.iter().position(is_adapter_tensor) {
        let ending = parts
            .last()
            .copied()
            .filter(|last| ["weight", "bias"].contains(last) && ["lora_A", "lora_B"].contains(&parts[at]));
        parts.truncate(at + 1);
        parts.extend(ending);
    }
    // The tensors of experts are named after the module that holds their weights.
    let is_module =
        |path: &String| base_modules.find(path).or_else(|| base_modules.get(&format!("{path}.down_proj"))).is_some();
    let with_our_path = |parts: &[&str]| {
        let ours = |end: usize| {
            Some((spellings(&parts[..end].join(".")).into_iter().find(is_module)?, parts[end..].join(".")))
        };
        (1..parts.len()).rev().find_map(ours).map(|(path, rest)| format!("base_model.model.{path}.{rest}"))
    };
    let prefix_parts = parts.iter().take_while(|part| ["module", "base_model", "model"].contains(part)).count();
    (0..=prefix_parts).find_map(|start| with_our_path(&parts[start..])).unwrap_or_else(|| name.into())
}

/// Takes a module's four LoHa factors from the file.
fn read_loha(module: &BaseModule, rank: usize, file: &mut PendingTensors) -> Result<LoHa> {
    let tall = [module.widths().1, rank];
    let wide = [rank, module.widths().0];
    let mut take = |name, shape: [usize; 2]| file.take(&PeftConfig::tensor(module, name), &shape);
    LoHa::new([take("hada_w1_a", tall)?, take("hada_w1_b", wide)?, take("hada_w2_a", tall)?, take("hada_w2_b", wide)?])
}

/// Takes a module's two LoKr factors from the file, and checks that their Kronecker product has the module's shape.
fn read_lokr(module: &BaseModule, rank: usize, file: &mut PendingTensors) -> Result<LoKr> {
    // Each factor is stored whole, or as a low-rank pair.
    let mut factor = |name: &str| {
        let [whole, tall, wide] = ["", "_a", "_b"].map(|suffix| PeftConfig::tensor(module, &format!("{name}{suffix}")));
        let values = match (file.shape(&whole), file.shape(&tall), file.shape(&wide)) {
            (None, Some(&[rows, _]), Some(&[_, columns])) => {
                file.take(&tall, &[rows, rank])?.matmul(&file.take(&wide, &[rank, columns])?)?
            }
            (Some(&[rows, columns]), ..) => file.take(&whole, &[rows, columns])?,
            _ => bail!("it has no matrix {}: it is incomplete, or was made for another model", quote(&whole)),
        };
        Parameter::holding(whole, &values, false)
    };
    let outer = factor("lokr_w1")?;
    let inner = factor("lokr_w2")?;
    let widths = (outer.shape()[1] * inner.shape()[1], outer.shape()[0] * inner.shape()[0]);
    if widths != module.widths() {
        bail!(
            "its factors for {} give the input and output sizes {widths:?}, not {:?}: it was made for another model",
            module.path,
            module.widths()
        );
    }
    Ok(LoKr { outer, inner })
}
