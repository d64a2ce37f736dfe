//! Creates a new LoRA for training. Its shapes are planned first and its values are set later, so that a config can be
//! checked before the model's weights are loaded.

use candle_core::{DType, Tensor};
use indexmap::{IndexMap, IndexSet};

use super::{
    Adapter, BaseModule, BaseModules, Part,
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
    ///
    /// `token_rows` are the ids of tokens that the base model has not learned. They get rows of their own in each table
    /// (the embedding and the head) that is not trained in another way.
    pub fn plan(base_modules: &BaseModules, lora: &Lora, token_rows: &[u32]) -> Result<Self> {
        let targets = select_targets(base_modules, lora)?;
        check_rank(lora, &targets)?;
        check_modules_to_save(lora, base_modules)?;

        let mut config = PeftConfig::new(lora, base_modules, &targets);
        // PEFT would also find a short name in a vision tower or a recurrent layer, and then miss its tensors.
        // So a model with either lists whole paths. Only a model with recurrent layers has `scan_heads`.
        if base_modules.has_towers() || base_modules.scan_heads.is_some() {
            let saved = base_modules.all().filter(|module| config.saves(module));
            config.modules_to_save = saved.map(|module| module.path.to_string()).collect();
        }
        config.trainable_token_indices = token_indices(&config, &targets, base_modules, lora, token_rows)?;

        config.build_lora(base_modules, &mut |name, shape| Ok(planned_parameter(name, shape)))
    }

    /// Gives a planned adapter initial values with which it does not change the model's output. Biases, whole weights and
    /// tokens' rows start as the base's, and DoRA's magnitude as the row norms of the base's weight.
    pub fn initialize(&self, seed: u64, base_modules: &BaseModules, compute: &Compute) -> Result<()> {
        // Only a part's last parameter may start from the base. One that two parts share is bound by the first.
        for part in &self.parts {
            let parameters = part.delta.parameters();
            let Some(last) = parameters.last() else { continue };
            if last.is_bound() {
                continue;
            }
            if let Some(values) = self.values_from_base(part, base_modules, compute)? {
                last.bind(Matrix::Dense(values))?;
            }
        }

        // This leaves alone those that have values by now.
        for parameter in self.parameters() {
            parameter.draw(Key(seed), &compute.device)?;
        }
        Ok(())
    }

    /// The initial values of a part's last parameter, if they come from the base model.
    fn values_from_base(&self, part: &Part, base_modules: &BaseModules, compute: &Compute) -> Result<Option<Tensor>> {
        let weight = &part.module.weight;
        let parameter_count = part.delta.parameters().len();
        let trained_tokens = self.lora.as_ref().and_then(|lora| lora.trained_tokens(&part.module, base_modules));

        if part.is_bias
            && let Some(bias) = &part.module.bias
        {
            return Ok(Some(bias.tensor()?.to_dtype(DType::F32)?));
        }
        if part.delta.replacement().is_some() {
            return Ok(Some(weight.matrix()?.to_dtype(DType::F32)?));
        }
        // Trained tokens have one parameter, their rows, which tells them from a LoRA on the same module.
        if parameter_count == 1
            && let Some(ids) = trained_tokens
        {
            return Ok(Some(TokenRows::of_base(&weight.values()?, ids)?));
        }
        // Only DoRA has a third parameter, which is its magnitude.
        if parameter_count == 3 {
            let squared_norms = compute.backend.squared_row_norms(&weight.matrix()?)?;
            return Ok(Some(squared_norms.sqrt()?));
        }
        Ok(None)
    }
}

/// A parameter without values, whose name decides how they will be drawn.
fn planned_parameter(name: &str, shape: &[usize]) -> Parameter {
    let init = if name.ends_with("lora_A.weight") {
        let input = shape[1] as f32;
        Init::Uniform(input.sqrt().recip())
    } else if name.ends_with("lora_embedding_B") {
        Init::Normal(1.0)
    } else {
        Init::Constant(0.0)
    };
    Parameter::new(name, shape, init)
}

/// Refuses a rank that is larger than every width of every target.
fn check_rank(lora: &Lora, targets: &[&BaseModule]) -> Result<()> {
    let widths = targets.iter().map(|module| module.widths());
    let Some(widest) = widths.map(|widths| widths.input.max(widths.output)).max() else { return Ok(()) };
    if lora.r.get() > widest {
        let error =
            input_error!("`lora.r` is {}, and must be at most {widest}, the width of the widest target module", lora.r);
        return Err(error.at_key("lora.r"));
    }
    if let Some(rank) = lora.rank_pattern.values().find(|rank| rank.get() > widest) {
        let error =
            input_error!("a rank is {rank}, and must be at most {widest}, the width of the widest target module");
        return Err(error.at_key("lora.rank_pattern"));
    }
    Ok(())
}

/// Refuses a name in `modules_to_save` that matches no module.
fn check_modules_to_save(lora: &Lora, base_modules: &BaseModules) -> Result<()> {
    for name in &lora.modules_to_save {
        if base_modules.all().any(|module| module.matches_name(name)) {
            continue;
        }

        // `all` has the embeddings and the head too. They are put first, as the likeliest choices.
        let leaves: IndexSet<_> = base_modules.tables().chain(base_modules.all()).map(BaseModule::leaf).collect();
        let error = input_error!(
            "no embedding, norm or linear layer matches {}; the choices are {}",
            quote(name),
            list(leaves)
        );
        return Err(error.at_key("lora.modules_to_save"));
    }
    Ok(())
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
    let last_layer = base_modules.modules.iter().filter_map(BaseModule::layer).max().unwrap_or(0);
    if let Some(layer) = layers.iter().find(|&&layer| layer > last_layer) {
        let error = input_error!("there is no layer {layer}: the model's are 0 to {last_layer}");
        return Err(error.at_key("lora.layers_to_transform"));
    }

    // `layers_to_transform` does not rule out a target that is outside the layers, such as the head.
    let is_in_no_layer = |module: &BaseModule| module.layer().is_none();
    restrict(&mut targets, &excluded, layers, is_in_no_layer);
    targets.sort_by_key(|module| module.id);
    targets.dedup_by_key(|module| module.id);
    Ok(targets)
}

/// The tokens to train: those that the config lists, those in `token_rows`, and any new ones unless the embedding or the
/// head is trained in another way. All but the listed ones need rows in an untied head too, or they could never be
/// generated.
fn token_indices(
    config: &PeftConfig,
    targets: &[&BaseModule],
    base_modules: &BaseModules,
    lora: &Lora,
    token_rows: &[u32],
) -> Result<Option<TokenIndices>> {
    let Some(embedding) = base_modules.embedding() else { return Ok(None) };
    let Some(head) = base_modules.head() else { return Ok(None) };
    let adapts_embedding = config.saves(embedding) || embedding.is_among(targets);
    let adapts_head = config.saves(head) || head.is_among(targets);

    let mut unlearned = IndexSet::<u32>::new();
    if !adapts_embedding && !adapts_head {
        unlearned.extend(&base_modules.new_tokens);
    }
    unlearned.extend(token_rows);

    let mut of_embedding = lora.trainable_token_indices.clone();
    // A tied head has the embedding's weight, so adapting that head adapts the embedding too.
    let adapts_embedding_weight = adapts_embedding || (adapts_head && head.is_tied_head());
    if !adapts_embedding_weight {
        of_embedding.extend(unlearned.iter().filter(|id| !lora.trainable_token_indices.contains(id)));
    } else if !of_embedding.is_empty() {
        let error =
            input_error!("single tokens cannot be trained in an embedding that has a LoRA or is in `modules_to_save`");
        return Err(error.at_key("lora.trainable_token_indices"));
    }

    let head_needs_rows = !unlearned.is_empty() && !adapts_head && !head.is_tied_head();
    if !head_needs_rows {
        return Ok(if of_embedding.is_empty() { None } else { Some(TokenIndices::OfEmbedding(of_embedding)) });
    }

    let mut by_module = IndexMap::new();
    if !of_embedding.is_empty() {
        by_module.insert(embedding.leaf().to_owned(), of_embedding);
    }
    by_module.insert(head.leaf().to_owned(), unlearned.into_iter().collect());
    Ok(Some(TokenIndices::ByModule(by_module)))
}
