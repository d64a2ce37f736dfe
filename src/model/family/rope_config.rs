//! Reads the settings of rotary positions from a config.json, in the spelling of transformers 4 or 5.

use serde::Deserialize;

use crate::{
    error::{Result, bail, input_error},
    nn::{Rope, Yarn},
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

fn need(name: &str, value: Option<f32>) -> Result<f32> {
    value.filter(|&value| value > 0.0).ok_or_else(|| input_error!("RoPE needs a `{name}` above 0"))
}

impl RopeKeys {
    pub fn validate(&self) -> Result<()> {
        if let (Some(new), Some(old)) = (&self.rope_parameters, &self.rope_scaling)
            && new.full_attention.as_deref().unwrap_or(new).factor != old.factor
        {
            bail!("its `rope_parameters` and `rope_scaling` disagree: put the scaling into `rope_parameters` alone");
        }
        Ok(())
    }

    fn given(&self) -> RopeConfig {
        self.rope_parameters.as_ref().or(self.rope_scaling.as_ref()).cloned().unwrap_or_default()
    }

    /// The context length from before the scaling.
    fn original(&self, rope: &RopeConfig) -> Result<f32> {
        let given = self.original_max_position_embeddings.or(rope.original_max_position_embeddings);
        need("original_max_position_embeddings", given.or(self.max_position_embeddings))
    }

    /// By how much the context is stretched.
    fn factor(&self, rope: &RopeConfig) -> Result<f32> {
        let original = self.original(rope)?;
        need("factor", rope.factor.or(self.max_position_embeddings.map(|length| length / original)))
    }

    /// Ministral 3's β and period for scaling its queries.
    pub fn query_growth(&self) -> Result<Option<(f32, usize)>> {
        let rope = self.given();
        rope.llama_4_scaling_beta.map(|beta| Ok((beta, self.original(&rope)?.ceil() as usize))).transpose()
    }

    /// The rotary embedding of a layer. Sliding-window layers may have their own. A `partial_rotary_factor` is
    /// refused unless `takes_partial` is set.
    pub fn rope(&self, head_size: usize, is_sliding: bool, takes_partial: bool) -> Result<Rope> {
        let given = self.given();
        let local = self.rope_local_base_freq.filter(|_| is_sliding);
        let truncates = given.truncate != Some(false);
        let rope = match if is_sliding { &given.sliding_attention } else { &given.full_attention } {
            Some(own) => (**own).clone(),
            None if local.is_some() => RopeConfig::default(),
            None => given,
        };
        let share = rope.partial_rotary_factor.or(self.partial_rotary_factor).unwrap_or(1.0);
        let kind = rope.rope_type.as_deref().or(rope.r#type.as_deref());
        let rotary_dim = (head_size as f64 * share) as usize;
        if share != 1.0 && kind != Some("proportional") {
            if !takes_partial {
                bail!("`partial_rotary_factor` is {share}, which is not implemented for this family");
            }
            if !(2..=head_size).contains(&rotary_dim) || rotary_dim % 2 == 1 {
                bail!(
                    "`partial_rotary_factor` is {share}, and must select an even number of a head's {head_size} values"
                );
            }
        }
        let theta = need("rope_theta", rope.rope_theta.or(local).or(self.rope_theta))?;
        let plain = || Rope::new(theta, rotary_dim);
        Ok(match kind {
            None | Some("default") => plain(),
            Some("linear") => plain().linear(need("factor", rope.factor)?),
            Some("proportional") => Rope::new(theta, head_size)
                .proportional(rotary_dim / 2)
                .linear(need("factor", rope.factor.or(Some(1.0)))?),
            Some("llama3") => {
                let turns =
                    (need("low_freq_factor", rope.low_freq_factor)?, need("high_freq_factor", rope.high_freq_factor)?);
                let original = need("original_max_position_embeddings", rope.original_max_position_embeddings)?;
                plain().llama3(need("factor", rope.factor)?, turns, original)
            }
            // Early Phi-3 models have other names for LongRoPE.
            Some("yarn") if rope.short_factor.is_none() => self.yarn(plain(), &rope, truncates)?,
            Some("longrope" | "su" | "yarn") => self.longrope(plain(), &rope, rotary_dim / 2)?,
            Some(other) => bail!(
                "the RoPE scaling {} is not implemented; the choices are default, linear, llama3, yarn, longrope, proportional",
                quote(other)
            ),
        })
    }

    fn yarn(&self, plain: Rope, rope: &RopeConfig, truncates: bool) -> Result<Rope> {
        let factor = self.factor(rope)?;
        let if_set = |value: Option<f32>| value.filter(|&value| value != 0.0);
        let amplitude = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let amplitude = rope.attention_factor.unwrap_or(match if_set(rope.mscale).zip(if_set(rope.mscale_all_dim)) {
            Some((own, all)) => amplitude(own) / amplitude(all),
            None => amplitude(1.0),
        });
        let cycles = (
            need("beta_slow", if_set(rope.beta_slow).or(Some(1.0)))?,
            need("beta_fast", if_set(rope.beta_fast).or(Some(32.0)))?,
        );
        Ok(plain.yarn(Yarn { factor, cycles, original: self.original(rope)?, truncates }).with_amplitude(amplitude))
    }

    fn longrope(&self, plain: Rope, rope: &RopeConfig, pairs: usize) -> Result<Rope> {
        let [short, long] =
            [("short_factor", &rope.short_factor), ("long_factor", &rope.long_factor)].map(|(name, factors)| {
                let fitting = factors
                    .as_deref()
                    .filter(|factors| factors.len() == pairs && factors.iter().all(|&factor| factor > 0.0));
                fitting.ok_or_else(|| input_error!("LongRoPE needs a `{name}` of {pairs} numbers above 0"))
            });
        let (factor, original) = (self.factor(rope)?, self.original(rope)?);
        let amplitude = rope.attention_factor.unwrap_or((1.0 + factor.max(1.0).ln() / original.ln()).sqrt());
        Ok(plain.longrope(short?, long?, original as usize).with_amplitude(amplitude))
    }
}
