//! What `loradeck eval --drift` measures on the general prompts, and how it prints that.

use serde_json::{Value, json};

use super::{eval_report::Report, output::Output};
use crate::{
    error::{Error, Result},
    eval::{GeneralPrompts, OPEN_REPLY_TOKENS, Observations, Observed, Quantity, SetList},
    infer::AdaptedModel,
    text::plural,
};

/// The mix's drift, and the general replies of the mix and of the base model. `wanted` is what is measured of each.
pub fn general_report(adapted: &AdaptedModel, list: &SetList, wanted: &[Quantity], output: &Output) -> Result<Report> {
    let base = adapted.without_training(list.experiment())?.base_runner();
    let set = list.general_set(base.clone(), 0..GeneralPrompts::available())?;

    let of_mix = set.measure(adapted.runner(), wanted).run_to_end(output)?;
    let of_base = set.measure(base, wanted).run_to_end(output)?;
    set.finish(&mut || Ok(()))?;
    let Some(drift) = of_mix.value(Quantity::Drift) else {
        return Err(Error::failure("the drift is not finite: at these scales the model's output is not"));
    };

    let mut general = to_json(&of_mix);
    general["prompts"] = set.rows().into();
    general["base"] = to_json(&of_base);

    let mut text = format!("drift {drift:.4} on {}", plural(set.rows(), "general prompt"));
    if let [Some(mix), Some(base)] = [&of_mix, &of_base].map(|of_model| of_model.get(Quantity::Length)) {
        text += &format!("\ntokens in a general reply: {}; base {}", length_text(mix), length_text(base));
    }
    if let [Some(mix), Some(base)] = [&of_mix, &of_base].map(|of_model| of_model.value(Quantity::Reward)) {
        text += &format!("\nreward of a general reply: {mix:.3}; base {base:.3}");
    }
    Ok(Report { json: json!({"drift": drift, "general": general}), text })
}

fn to_json(observations: &Observations) -> Value {
    let mut json = json!({});
    if let Some(length) = observations.get(Quantity::Length) {
        json["length"] = length.value.into();
        json["cut_replies"] = length.cut_replies.into();
    }
    if let Some(reward) = observations.value(Quantity::Reward) {
        json["reward"] = reward.into();
    }
    json
}

fn length_text(Observed { value, cut_replies, .. }: Observed) -> String {
    if cut_replies == 0 {
        return format!("{value:.1}");
    }
    format!("at least {value:.1} ({cut_replies} cut at {OPEN_REPLY_TOKENS})")
}
