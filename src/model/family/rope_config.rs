//! Reads the settings of rotary positions from a config.json, in the spelling of transformers 4 or 5.

use serde::Deserialize;

use super::config::LayerType;
use crate::{
    error::{Result, bail, input_error},
    nn::{Cycles, QueryGrowth, Rope, Yarn},
    text::quote,
};

/// The keys of config.json that concern rotary positions.
#[derive(Clone, Deserialize)]
pub struct RopeKeys {
    rope_theta: Option<f32>,
    rope_local_base_freq: Option<f32>,
    rope_scaling: Option<RopeConfig>,
    rope_parameters: Option<RopeConfig>,
    partial_rotary_factor: Option<f64>,
    max_position_embeddings: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

/// `rope_parameters` or `rope_scaling`. It may hold separate settings for each type of layer.
#[derive(Clone, Default, Deserialize)]
struct RopeConfig {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    partial_rotary_factor: Option<f64>,
    attention_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    truncate: Option<bool>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
    llama_4_scaling_beta: Option<f32>,
    full_attention: Option<Box<Self>>,
    sliding_attention: Option<Box<Self>>,
}

fn need_positive(name: &str, value: Option<f32>) -> Result<f32> {
    value.filter(|&value| value > 0.0).ok_or_else(|| input_error!("RoPE needs a `{name}` above 0"))
}

impl RopeConfig {
    /// The name of its scaling, under either of its keys.
    fn kind(&self) -> Option<&str> {
        self.rope_type.as_deref().or(self.r#type.as_deref())
    }
}

impl RopeKeys {
    /// Refuses a config that has both `rope_parameters` and `rope_scaling`, with different factors.
    pub fn validate(&self) -> Result<()> {
        let Some(parameters) = &self.rope_parameters else { return Ok(()) };
        let Some(scaling) = &self.rope_scaling else { return Ok(()) };

        let of_full_layers = parameters.full_attention.as_deref().unwrap_or(parameters);
        if of_full_layers.factor != scaling.factor {
            bail!("its `rope_parameters` and `rope_scaling` disagree: put the scaling into `rope_parameters` alone");
        }
        Ok(())
    }

    /// The outer settings, under either of their keys. Those for each type of layer may be nested in them.
    fn given(&self) -> RopeConfig {
        self.rope_parameters.as_ref().or(self.rope_scaling.as_ref()).cloned().unwrap_or_default()
    }

    /// The context length from before the scaling.
    fn original_length(&self, settings: &RopeConfig) -> Result<f32> {
        let given = self.original_max_position_embeddings.or(settings.original_max_position_embeddings);
        need_positive("original_max_position_embeddings", given.or(self.max_position_embeddings))
    }

    /// By how much the context is stretched.
    fn factor(&self, settings: &RopeConfig) -> Result<f32> {
        let original = self.original_length(settings)?;
        need_positive("factor", settings.factor.or(self.max_position_embeddings.map(|length| length / original)))
    }

    /// Ministral 3's β and period for scaling its queries.
    pub fn query_growth(&self) -> Result<Option<QueryGrowth>> {
        let settings = self.given();
        let Some(beta) = settings.llama_4_scaling_beta else { return Ok(None) };

        let period = self.original_length(&settings)?.ceil() as usize;
        Ok(Some(QueryGrowth { beta, period }))
    }

    /// The settings for one type of layer. Sliding-window layers may have their own.
    fn settings_of(&self, layer_type: LayerType) -> RopeConfig {
        let given = self.given();
        let is_sliding = layer_type == LayerType::Sliding;
        let local_theta = if is_sliding { self.rope_local_base_freq } else { None };
        let separate = if is_sliding { &given.sliding_attention } else { &given.full_attention };

        let mut settings = match separate.as_deref() {
            Some(separate) => separate.clone(),
            // Sliding layers that have a base frequency of their own are left out of the scaling.
            None if local_theta.is_some() => RopeConfig::default(),
            None => given.clone(),
        };
        settings.rope_theta = settings.rope_theta.or(local_theta).or(self.rope_theta);
        settings.partial_rotary_factor = settings.partial_rotary_factor.or(self.partial_rotary_factor);
        // Only the outer settings say whether YaRN truncates.
        settings.truncate = given.truncate;
        settings
    }

    /// The rotary embedding of a layer. A `partial_rotary_factor` is refused unless `takes_partial` is set.
    pub fn rope(&self, head_size: usize, layer_type: LayerType, takes_partial: bool) -> Result<Rope> {
        let settings = self.settings_of(layer_type);

        let share = settings.partial_rotary_factor.unwrap_or(1.0);
        let rotary_dim = (head_size as f64 * share) as usize;
        // In the proportional kind, the share says how many pairs of a whole head turn, and any family can do that.
        if share != 1.0 && settings.kind() != Some("proportional") {
            if !takes_partial {
                bail!("`partial_rotary_factor` is {share}, which is not implemented for this family");
            }
            if !(2..=head_size).contains(&rotary_dim) || rotary_dim % 2 == 1 {
                bail!(
                    "`partial_rotary_factor` is {share}, and must select an even number of a head's {head_size} values"
                );
            }
        }

        let theta = need_positive("rope_theta", settings.rope_theta)?;
        let plain = || Rope::new(theta, rotary_dim);
        match settings.kind() {
            None | Some("default") => Ok(plain()),
            Some("linear") => Ok(plain().linear(need_positive("factor", settings.factor)?)),
            Some("proportional") => {
                let factor = need_positive("factor", settings.factor.or(Some(1.0)))?;
                Ok(Rope::new(theta, head_size).proportional(rotary_dim / 2).linear(factor))
            }
            Some("llama3") => llama3(plain(), &settings, self.original_length(&settings)?),
            // Early Phi-3 models call LongRoPE `su` or `yarn`. Only its `short_factor` tells it from the real YaRN.
            Some("yarn") if settings.short_factor.is_none() => self.yarn(plain(), &settings),
            Some("longrope" | "su" | "yarn") => self.longrope(plain(), &settings, rotary_dim / 2),
            Some(other) => bail!(
                "the RoPE scaling {} is not implemented; the choices are default, linear, llama3, yarn, longrope, proportional",
                quote(other)
            ),
        }
    }

    fn yarn(&self, plain: Rope, settings: &RopeConfig) -> Result<Rope> {
        let factor = self.factor(settings)?;
        // The defaults are transformers'.
        let slow = need_positive("beta_slow", non_zero(settings.beta_slow).or(Some(1.0)))?;
        let fast = need_positive("beta_fast", non_zero(settings.beta_fast).or(Some(32.0)))?;
        let original = self.original_length(settings)?;
        let truncates = settings.truncate.unwrap_or(true);

        let yarn = Yarn { factor, cycles: Cycles { slow, fast }, original, truncates };
        Ok(plain.yarn(yarn).with_amplitude(yarn_amplitude(settings, factor)))
    }

    fn longrope(&self, plain: Rope, settings: &RopeConfig, pairs: usize) -> Result<Rope> {
        let factor = self.factor(settings)?;
        let original = self.original_length(settings)?;
        let short = need_factors("short_factor", settings.short_factor.as_deref(), pairs)?;
        let long = need_factors("long_factor", settings.long_factor.as_deref(), pairs)?;

        // LongRoPE's factor on the sines and cosines is √(1 + ln factor / ln original).
        let default_amplitude = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
        let amplitude = settings.attention_factor.unwrap_or(default_amplitude);
        Ok(plain.longrope(short, long, original as usize).with_amplitude(amplitude))
    }
}

fn llama3(plain: Rope, settings: &RopeConfig, original: f32) -> Result<Rope> {
    let low = need_positive("low_freq_factor", settings.low_freq_factor)?;
    let high = need_positive("high_freq_factor", settings.high_freq_factor)?;
    let factor = need_positive("factor", settings.factor)?;
    Ok(plain.llama3(factor, Cycles { slow: low, fast: high }, original))
}

/// YaRN's factor on the sines and cosines, for a context that is stretched by `factor`.
fn yarn_amplitude(settings: &RopeConfig, factor: f32) -> f32 {
    if let Some(given) = settings.attention_factor {
        return given;
    }

    // YaRN's formula is 1 + 0.1·ln factor. A config may give the ratio of two of those, each with its own weight.
    let amplitude = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    if let Some(mscale) = non_zero(settings.mscale)
        && let Some(mscale_all_dim) = non_zero(settings.mscale_all_dim)
    {
        return amplitude(mscale) / amplitude(mscale_all_dim);
    }
    amplitude(1.0)
}

/// A setting, unless it is 0, which counts as not set.
fn non_zero(value: Option<f32>) -> Option<f32> {
    value.filter(|&value| value != 0.0)
}

/// Checks that LongRoPE has a factor above 0 for each pair of rotated values.
fn need_factors<'a>(name: &str, factors: Option<&'a [f32]>, pairs: usize) -> Result<&'a [f32]> {
    if let Some(factors) = factors
        && factors.len() == pairs
        && factors.iter().all(|&factor| factor > 0.0)
    {
        return Ok(factors);
    }
    bail!("LongRoPE needs a `{name}` of {pairs} numbers above 0")
}
