//! Checks an export by loading it again and comparing its logits with those of the live mix.

use std::path::Path;

use candle_core::{DType, Device, Tensor};

use crate::{
    config::{Mix, MixEntry},
    data::{Content, Encoder},
    error::{Error, Result},
    infer::{AdaptedModel, SingleRow},
    model::Model,
    ops::all_finite,
    report::Silent,
};

/// The text whose logits are compared. Any text would do.
const SAMPLE_TEXT: &str = "The night train to Lisbon leaves at nine, so please send the report before then.";

/// Loads the merged model in the folder `exported`.
pub fn reload_model(exported: &Path) -> Result<AdaptedModel> {
    let model = Model::named(&exported.to_string_lossy())?;
    model.bind_on_demand(0, &Silent)?;
    Ok(AdaptedModel::new(model))
}

/// Loads the adapter at `exported` onto the adapted model's model.
pub fn reload_adapter(adapted: &AdaptedModel, exported: &Path) -> Result<AdaptedModel> {
    let mut reloaded = AdaptedModel::new(adapted.model.clone());
    let adapters = [("mix".to_owned(), MixEntry::new(exported.to_string_lossy()))].into();
    reloaded.apply(&Mix { adapters, ..Mix::default() }, &Silent)?;
    Ok(reloaded)
}

/// The largest absolute difference between the logits of `adapted` and of its export, `reloaded`, on a short fixed text.
/// Fails if any difference is not finite.
pub fn max_logit_difference(adapted: &AdaptedModel, encoder: &Encoder, reloaded: &AdaptedModel) -> Result<f32> {
    let encoded = encoder.encode(&Content::Text(SAMPLE_TEXT.into()))?;
    let ids: Vec<_> = encoded.sequences().flat_map(|sequence| sequence.ids()).take(24).collect();
    let vocabulary =
        adapted.model.trained_vocabulary(Some(&adapted.runner().attached)).unwrap_or(adapted.model.vocabulary());
    let logits = |adapted: &AdaptedModel| -> Result<Tensor> {
        Ok(SingleRow::new(adapted.runner())
            .logits(&ids, 0, &mut || Ok(()))?
            .narrow(1, 0, vocabulary)?
            .to_device(&Device::Cpu)?
            .to_dtype(DType::F32)?)
    };
    let differences = (logits(adapted)? - logits(reloaded)?)?.abs()?;
    if !all_finite(&differences)? {
        return Err(Error::failure(
            "the export gives logits that are not finite, so it was not kept: try smaller scales or `--dtype f32`",
        ));
    }
    Ok(differences.max_all()?.to_scalar()?)
}
