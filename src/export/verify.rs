//! Checks an export by loading it again and comparing its logits with those of the live mix.

use std::path::Path;

use candle_core::{DType, Device, Tensor};

use crate::{
    config::{Mix, MixEntry},
    data::{Content, Encoder},
    error::{Error, Result},
    graph::Pause,
    infer::{AdaptedModel, SharedDecoder},
    model::Model,
    ops::all_finite,
    report::Silent,
};

/// The text whose logits are compared. Any text would do.
const SAMPLE_TEXT: &str = "The night train to Lisbon leaves at nine, so please send the report before then.";

const MAX_SAMPLE_TOKENS: usize = 24;

/// Loads the merged model in the folder `exported`.
pub fn reload_model(exported: &Path) -> Result<AdaptedModel> {
    let model = Model::named(&exported.to_string_lossy())?;
    // The seed is only for new modules, and an exported model has none.
    let seed = 0;
    model.bind_on_demand(seed, &Silent)?;
    Ok(AdaptedModel::new(model))
}

/// The model of `adapted`, with the adapter at `exported` in place of its mix.
pub fn reload_adapter(adapted: &AdaptedModel, exported: &Path) -> Result<AdaptedModel> {
    let mut mix = Mix::default();
    mix.adapters.insert("mix".into(), MixEntry::new(exported.to_string_lossy()));

    let mut reloaded = AdaptedModel::new(adapted.model.clone());
    reloaded.apply(&mix, &Silent)?;
    Ok(reloaded)
}

/// A model's logits on a short fixed text, as `[tokens, vocabulary]` in f32 on the CPU.
pub fn sample_logits(adapted: &AdaptedModel, encoder: &Encoder, pause: Pause) -> Result<Tensor> {
    let encoded = encoder.encode(&Content::Text(SAMPLE_TEXT.into()))?;
    let ids: Vec<_> = encoded.sequences().flat_map(|sequence| sequence.ids()).take(MAX_SAMPLE_TOKENS).collect();

    let first_position = 0;
    let logits = SharedDecoder::default().logits(&adapted.runner(), &ids, first_position, pause)?;
    Ok(logits.to_device(&Device::Cpu)?.to_dtype(DType::F32)?)
}

/// The largest absolute difference between the logits of `adapted` and those of its export, leaving out any new tokens
/// that it has not trained. Fails if any difference is not finite.
pub fn max_logit_difference(adapted: &AdaptedModel, mix_logits: &Tensor, export_logits: &Tensor) -> Result<f32> {
    // The mix lowers the logits of untrained new tokens, and a merged model does not. `None` means none is lowered.
    let trained_vocabulary = adapted.model.trained_vocabulary(Some(&adapted.runner().attached));
    let vocabulary = trained_vocabulary.unwrap_or(adapted.model.vocabulary());
    let mix_logits = mix_logits.narrow(1, 0, vocabulary)?;
    let export_logits = export_logits.narrow(1, 0, vocabulary)?;

    let differences = (mix_logits - export_logits)?.abs()?;
    if !all_finite(&differences)? {
        return Err(Error::failure(
            "the export gives logits that are not finite, so it was not kept: try smaller scales or `--dtype f32`",
        ));
    }
    Ok(differences.max_all()?.to_scalar()?)
}
