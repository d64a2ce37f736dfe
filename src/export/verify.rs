//! Checks an export by loading it again and comparing its logits with those of the live mix.

use std::path::Path;

use candle_core::{DType, Device, Tensor};

use super::request::Format;
use crate::{
    config::{Mix, MixEntry},
    data::{Content, Encoder},
    error::{Error, Result},
    infer::{Deck, SingleRow},
    model::Model,
    ops::all_finite,
};

/// The text whose logits are compared. Any text would do.
const SAMPLE_TEXT: &str = "The night train to Lisbon leaves at nine, so please send the report before then.";

/// The largest absolute difference between the logits of `deck` and of the export at `exported`, on a short fixed text.
/// Fails if any difference is not finite.
pub fn max_logit_difference(deck: &Deck, encoder: &Encoder, format: Format, exported: &Path) -> Result<f32> {
    let path = exported.to_string_lossy();
    let no_progress = &mut |_| Ok(());
    let reloaded = if format == Format::Merged {
        let model = Model::named(&path)?;
        model.bind_on_demand(0, no_progress)?;
        Deck::new(model)
    } else {
        let mut reloaded = Deck::new(deck.model.clone());
        reloaded
            .apply(&Mix { model: None, adapters: [("mix".to_owned(), MixEntry::new(path))].into() }, no_progress)?;
        reloaded
    };
    let encoded = encoder.encode(&Content::Text(SAMPLE_TEXT.into()))?;
    let ids: Vec<_> = encoded.sequences().flat_map(|sequence| sequence.ids()).take(24).collect();
    let logits = |deck: &Deck| -> Result<Tensor> {
        Ok(SingleRow::new(deck.runner())
            .logits(&ids, 0, &mut || Ok(()))?
            .to_device(&Device::Cpu)?
            .to_dtype(DType::F32)?)
    };
    let differences = (logits(deck)? - logits(&reloaded)?)?.abs()?;
    if !all_finite(&differences)? {
        return Err(Error::failure(
            "the export gives logits that are not finite, so it was not kept: try smaller scales or `--dtype f32`",
        ));
    }
    Ok(differences.max_all()?.to_scalar()?)
}
