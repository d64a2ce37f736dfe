//! Creates a new LoRA for training. Its shapes are planned first and its values are set later, so that a config can be
//! checked before the model's weights are loaded.

use candle_core::DType;

use super::{
    Adapter, BaseModule, BaseModules,
    delta::TokenRows,
    peft_config::{PeftConfig, TokenIndices},
    selection::restrict,
};
use crate::{
    config::Lora,
    error::{Result, input_error},
    graph::{Init, Parameter},
    ops::{Compute, Matrix},
    random::Key,
    text::{list, quote},
};

impl Adapter {
    /// Creates a LoRA whose parameters have shapes but no values. A `[r, in]` will start uniform in ±1/√in, and B
    /// `[out, r]` at zero. For an embedding A starts at zero and B is normal, as in PEFT.
    pub fn plan(base_modules: &BaseModules, lora: &Lora) -> Result<Self> {
        let targets = select_targets(base_modules, lora)?;
        let widest = targets.iter().map(|module| module.widths().0.max(module.widths().1)).max();
        if let Some(widest) = widest.filter(|&widest| lora.r.get() > widest) {
            return Err(input_error!(
                "`lora.r` is {}, and must be at most {widest}, the width of the widest target module",
                lora.r
            )
            .at_key("lora.r"));
        }
        let mut config = PeftConfig::new(lora, base_modules, &targets);
        let is_known = |name: &&String| base_modules.all().any(|module| module.matches_name(name));
        if let Some(name) = lora.modules_to_save.iter().find(|name| !is_known(name)) {
            let leaves: indexmap::IndexSet<_> =
                base_modules.tables().chain(base_modules.all()).map(BaseModule::leaf).collect();
            let error = input_error!(
                "no embedding, norm or linear layer matches {}; the choices are {}",
                quote(name),
                list(leaves)
            );
            return Err(error.at_key("lora.modules_to_save"));
        }
        // PEFT would also find a short name in a vision tower or a recurrent layer, and then miss its tensors.
        if base_modules.has_towers() || base_modules.scan_heads.is_some() {
            config.modules_to_save = base_modules
                .all()
                .filter(|module| config.saves(module))
                .map(|module| module.path.to_string())
                .collect();
        }
        config.trainable_token_indices = token_indices(&config, &targets, base_modules, lora)?;
        config.build_lora(base_modules, &mut |name, shape| {
            let init = match name {
                _ if name.ends_with("lora_A.weight") => Init::Uniform((shape[1] as f32).sqrt().recip()),
                _ if name.ends_with("lora_embedding_B") => Init::Normal(1.0),
                _ => Init::Constant(0.0),
            };
            Ok(Parameter::new(name, shape, init))
        })
    }

    /// Gives a planned adapter initial values with which it does not change the model's output. Biases, whole weights and
    /// tokens' rows start as the base's, and DoRA's magnitude as the row norms of the base's weight.
    pub fn initialize(&self, seed: u64, base_modules: &BaseModules, compute: &Compute) -> Result<()> {
        for part in &self.parts {
            let parameters = part.delta.parameters();
            let Some(last) = parameters.last().filter(|last| !last.is_bound()) else { continue };
            let (weight, lora) = (&part.module.weight, self.lora.as_ref());
            // The cases are a bias, a whole weight, some tokens' rows, and DoRA, whose third parameter is its magnitude.
            let values = match (
                parameters.len(),
                &part.module.bias,
                lora.and_then(|lora| lora.trained_tokens(&part.module, base_modules)),
            ) {
                (1, Some(bias), _) if part.is_bias => bias.tensor()?.to_dtype(DType::F32)?,
                _ if part.delta.replacement().is_some() => weight.matrix()?.to_dtype(DType::F32)?,
                (1, _, Some(ids)) => TokenRows::of_base(&weight.values()?, ids)?,
                (3, ..) => compute.backend.squared_row_norms(&weight.matrix()?)?.sqrt()?,
                _ => continue,
            };
            last.bind(Matrix::Dense(values))?;
        }
        self.parameters().iter().try_for_each(|parameter| parameter.draw(Key(seed), &compute.device))
    }
}

/// The modules that the `lora` settings pick, in the model's order. A setting that picks nothing is an error.
fn select_targets<'a>(base_modules: &'a BaseModules, lora: &Lora) -> Result<Vec<&'a BaseModule>> {
    let mut targets = base_modules.select(&lora.target_modules, "lora.target_modules")?;
    targets.extend(base_modules.select_parameters(&lora.target_parameters)?);
    let excluded = match &lora.exclude_modules {
        Some(names) => base_modules.select(names, "lora.exclude_modules")?,
        None => Vec::new(),
    };
    let layers = lora.layers_to_transform.as_deref().unwrap_or_default();
    let last = base_modules.modules.iter().filter_map(BaseModule::layer).max().unwrap_or(0);
    if let Some(layer) = layers.iter().find(|&&layer| layer > last) {
        return Err(
            input_error!("there is no layer {layer}: the model's are 0 to {last}").at_key("lora.layers_to_transform")
        );
    }
    restrict(&mut targets, &excluded, layers, |module| module.layer().is_none());
    targets.sort_by_key(|module| module.id);
    targets.dedup_by_key(|module| module.id);
    Ok(targets)
}

/// The tokens to train: those that the config lists, and any new ones unless the embedding or the head is trained in
/// another way. A new token needs its row in an untied head too, or it could never be generated.
fn token_indices(
    config: &PeftConfig,
    targets: &[&BaseModule],
    base_modules: &BaseModules,
    lora: &Lora,
) -> Result<Option<TokenIndices>> {
    let Some((embedding, head)) = base_modules.embedding().zip(base_modules.head()) else { return Ok(None) };
    let is_adapted = |module: &BaseModule| config.saves(module) || module.is_among(targets);
    let new = if is_adapted(embedding) || is_adapted(head) { &[] } else { &base_modules.new_tokens[..] };
    let listed = &lora.trainable_token_indices;
    let ids = Vec::from_iter(listed.iter().chain(new.iter().filter(|id| !listed.contains(id))).copied());
    if ids.is_empty() {
        return Ok(None);
    }
    if is_adapted(embedding) || is_adapted(head) && head.is_tied_head() {
        let error =
            input_error!("single tokens cannot be trained in an embedding that has a LoRA or is in `modules_to_save`");
        return Err(error.at_key("lora.trainable_token_indices"));
    }
    Ok(Some(match new.is_empty() || head.is_tied_head() {
        true => TokenIndices::OfEmbedding(ids),
        false => TokenIndices::ByModule([(embedding.leaf().into(), ids), (head.leaf().into(), new.into())].into()),
    }))
}
