//! Reads PEFT's LoRA, DoRA, LoHa, LoKr and IA³ adapters, and saves a LoRA. A LoRA's parameters have the names of its
//! tensors in the file, so saving needs no translation.

use std::{path::Path, sync::Arc};

use candle_core::{DType, Device, Tensor};
use indexmap::IndexMap;

use super::{expert_layouts, pending::PendingTensors};
use crate::{
    adapter::{
        Adapter, BaseModule, BaseModules, Kind, NativeScale, Part,
        delta::{Bias, Dora, Ia3, LoHa, LoKr},
        peft_config::{CONFIG, MERGE_ADVICE, PeftConfig, RankedTarget},
        spellings,
    },
    config,
    error::{Result, bail},
    files::{write_json, write_tensors},
    graph::Parameter,
    nn::{Delta, Factors},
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

/// Gives the parameter with a name and shape, either from a file or newly created.
type ParameterSource<'a> = &'a mut dyn FnMut(&str, &[usize]) -> Result<Parameter>;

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
    // `modules_to_save` has no effect if it names nothing in this model, or if its copies equal the base's weights.
    let saved_names = settings["modules_to_save"].as_array().into_iter().flatten().filter_map(|name| name.as_str());
    for (path, _) in &base_modules.embeddings_and_head {
        if saved_names.clone().any(|name| path.ends_with(name))
            && file.shape(&format!("base_model.model.{path}.weight")).is_none()
        {
            bail!("it has no tensor for {}", quote(path));
        }
    }
    discard_base_weight_copies(base_modules, file)?;
    expert_layouts::standardize(&mut settings, base_modules, file)?;
    let has_tensor = |module: &BaseModule, is_wanted: &dyn Fn(&str) -> bool| {
        let prefix = PeftConfig::tensor(module, "");
        file.tensors.keys().any(|name| name.strip_prefix(&prefix).is_some_and(is_wanted))
    };
    let adapted = base_modules.linears().filter(|module| has_tensor(module, &|name| !name.ends_with("bias")));
    let mut config = PeftConfig::parse(settings, adapted.map(|module| module.path.to_string()).collect())?;
    // PEFT leaves the base's biases as they are if the file has none.
    if !base_modules
        .modules
        .iter()
        .any(|module| has_tensor(module, &|name| name == "bias" || name == "base_layer.bias"))
    {
        config.bias = config::Bias::None;
    }
    let lycoris_controls = &[Kind::ScaleLayer, Kind::ScalingDict];
    let feedforward = config.feedforward_modules.as_ref().map(|names| base_modules.matching(names)).transpose()?;
    let (adapter_type, method) = match config.peft_type.as_str() {
        "LOHA" => (LoadOnlyType::LoHa, "LoHa"),
        "LOKR" => (LoadOnlyType::LoKr, "LoKr"),
        "IA3" => (LoadOnlyType::Ia3, "IA³"),
        _ => return config.build_lora(base_modules, &mut |name, shape| file.parameter(name, shape)),
    };
    let part = |RankedTarget { module, rank, alpha }: RankedTarget| {
        let native_scale = NativeScale { controls: lycoris_controls, scale: (alpha / rank as f64) as f32 };
        let (delta, rank, native_scale): (Arc<dyn Delta>, _, _) = match adapter_type {
            LoadOnlyType::LoHa => (Arc::new(read_loha(module, rank, file)?), Some(rank), native_scale),
            LoadOnlyType::LoKr => (Arc::new(read_lokr(module, rank, file)?), Some(rank), native_scale),
            LoadOnlyType::Ia3 => {
                let (input, output) = module.widths();
                let is_stored_as_row = file.shape(&PeftConfig::tensor(module, "ia3_l")) == Some(&[1, input]);
                let on_input =
                    feedforward.as_ref().map_or(is_stored_as_row, |all| all.iter().any(|other| other.id == module.id));
                let vector = file.parameter(
                    &PeftConfig::tensor(module, "ia3_l"),
                    &if on_input { [1, input] } else { [output, 1] },
                )?;
                (Arc::new(Ia3 { vector, on_input }), None, NativeScale { controls: &[Kind::ScaleLayer], scale: 1.0 })
            }
        };
        Ok(Part { module: module.clone(), delta, is_bias: false, rank, native_scale })
    };
    Ok(Adapter {
        parts: config.targets(base_modules)?.into_iter().map(part).collect::<Result<_>>()?,
        method,
        ..Adapter::default()
    })
}

/// A tensor's name as PEFT saves it today. Other tools and older versions leave out or repeat its prefix, keep the
/// adapter's name or those of wrappers in it, spell the text tower's path otherwise, or end DoRA's magnitude with `.weight`.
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
    let is_module = |path: &String| {
        base_modules.get(path).or_else(|| base_modules.get(&format!("{path}.down_proj"))).is_some()
            || base_modules.embeddings_and_head.iter().any(|(known, _)| known == path)
    };
    let with_our_path = |parts: &[&str]| {
        let ours = |end: usize| {
            Some((spellings(&parts[..end].join(".")).into_iter().find(is_module)?, parts[end..].join(".")))
        };
        (1..parts.len()).rev().find_map(ours).map(|(path, rest)| format!("base_model.model.{path}.{rest}"))
    };
    let prefix_parts = parts.iter().take_while(|part| ["module", "base_model", "model"].contains(part)).count();
    (0..=prefix_parts).find_map(|start| with_our_path(&parts[start..])).unwrap_or_else(|| name.into())
}

/// Removes the file's copies of the base model's embeddings and head. PEFT saves those with an adapter on the head, in
/// case the vocabulary has grown. A copy that differs from the base's weight is an error.
fn discard_base_weight_copies(base_modules: &BaseModules, file: &mut PendingTensors) -> Result<()> {
    for (path, weight) in &base_modules.embeddings_and_head {
        let name = |suffix: &str| format!("base_model.model.{path}.{suffix}");
        if file.shape(&name("lora_embedding_A")).is_some() {
            bail!("it adapts the embedding {}, which is not implemented; {MERGE_ADVICE}", quote(path));
        }
        for copy in
            ["weight", "base_layer.weight"].into_iter().filter_map(|suffix| file.tensors.swap_remove(&name(suffix)))
        {
            // Before the model has its weights, only shapes can be compared. The adapter is loaded again once it has
            // them.
            if copy.dims() != weight.shape() || weight.is_bound() && !equal_within_rounding(&copy, &weight.tensor()?)? {
                bail!("it has a {} of its own, which is not implemented; {MERGE_ADVICE}", quote(path));
            }
        }
    }
    Ok(())
}

/// Whether two matrices of the same shape are equal except for rounding to 16 bits.
fn equal_within_rounding(a: &Tensor, b: &Tensor) -> Result<bool> {
    const ROWS_PER_CHUNK: usize = 1024;
    let rows = a.dim(0)?;
    for start in (0..rows).step_by(ROWS_PER_CHUNK) {
        let values = |x: &Tensor| {
            x.narrow(0, start, ROWS_PER_CHUNK.min(rows - start))?
                .to_dtype(DType::F32)?
                .flatten_all()?
                .to_device(&Device::Cpu)?
                .to_vec1::<f32>()
        };
        if values(a)?.iter().zip(values(b)?).any(|(a, b)| (a - b).abs() > b.abs() / 128.0 + 1e-7) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl PeftConfig {
    /// The full name in a PEFT file of a module's tensor, such as `lora_A.weight`.
    pub fn tensor(module: &BaseModule, name: &str) -> String {
        format!("base_model.model.{}.{name}", module.path)
    }

    /// The names of the A and the B of one of an adapter's `targets`. PEFT wraps a layer of experts once for each of its
    /// weights that is a target, and gives no name but that of the wrapper.
    pub fn factor_tensors<'a>(module: &BaseModule, mut targets: impl Iterator<Item = &'a BaseModule>) -> [String; 2] {
        let parent = |module: &BaseModule| {
            module.experts().and(module.path.rsplit_once('.')).map(|(parent, _)| parent.to_owned())
        };
        let path = match parent(module) {
            Some(own) if targets.any(|other| other.id > module.id && parent(other).as_ref() == Some(&own)) => {
                own + ".base_layer"
            }
            Some(own) => own,
            None => module.path.to_string(),
        };
        ["A", "B"].map(|factor| format!("base_model.model.{path}.lora_{factor}.weight"))
    }

    /// The name of a trained bias, which depends on whether PEFT has wrapped its module.
    pub fn bias_tensor(module: &BaseModule, wrapped: bool) -> String {
        Self::tensor(module, if wrapped { "base_layer.bias" } else { "bias" })
    }

    /// Builds the LoRA or DoRA that this config describes, with any trained biases. Both loading a file and creating a
    /// new adapter use this, with different sources of parameters.
    pub(in crate::adapter) fn build_lora(
        self,
        base_modules: &BaseModules,
        get_parameter: ParameterSource,
    ) -> Result<Adapter> {
        let targets = self.targets(base_modules)?;
        let mut parts = Vec::new();
        for &RankedTarget { module, rank, alpha } in &targets {
            let (input, output) = module.widths();
            let scale = (alpha / if self.use_rslora { (rank as f64).sqrt() } else { rank as f64 }) as f32;
            let [a, b] = Self::factor_tensors(module, targets.iter().map(|target| target.module));
            let ranks = rank.saturating_mul(module.experts().unwrap_or(1));
            let factors = Factors { a: get_parameter(&a, &[ranks, input])?, b: get_parameter(&b, &[output, ranks])? };
            let delta: Arc<dyn Delta> = match self.use_dora {
                true => Arc::new(Dora::new(
                    factors,
                    get_parameter(&Self::tensor(module, "lora_magnitude_vector"), &[output])?,
                    scale,
                )),
                false => Arc::new(factors),
            };
            parts.push(Part {
                module: module.clone(),
                delta,
                is_bias: false,
                rank: Some(rank),
                native_scale: NativeScale::lora(scale),
            });
        }
        for (module, base) in base_modules.modules.iter().filter_map(|module| Some((module, module.bias.as_ref()?))) {
            let wrapped = targets.iter().any(|target| target.module.id == module.id);
            if self.bias == config::Bias::All || self.bias == config::Bias::LoraOnly && wrapped {
                let delta = Arc::new(Bias(get_parameter(&Self::bias_tensor(module, wrapped), base.shape())?));
                parts.push(Part {
                    module: module.clone(),
                    delta,
                    is_bias: true,
                    rank: None,
                    native_scale: NativeScale::lora(1.0),
                });
            }
        }
        let method = if self.use_dora {
            "DoRA"
        } else if self.use_rslora {
            "rsLoRA"
        } else {
            "LoRA"
        };
        Ok(Adapter { parts, method, lora: Some(self), ..Adapter::default() }.sorted())
    }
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
            "its factors for {} make a layer of {widths:?}, not {:?}: it was made for another model",
            module.path,
            module.widths()
        );
    }
    Ok(LoKr { outer, inner })
}
