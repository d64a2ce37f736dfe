//! The keys of a model's rotary position embeddings, and of the ways in which they are scaled.

use serde::Deserialize;

use super::KeyWriter;
use crate::{
    error::Result,
    export::gguf::architecture::Constant,
    nn::{Cycles, QueryGrowth, Rope, RopeScaling},
};

/// The part of config.json that says how Qwen's M-RoPE divides a head among time, height and width.
#[derive(Deserialize)]
pub(super) struct SectionKeys {
    rope_parameters: Option<Sections>,
    rope_scaling: Option<Sections>,
}

#[derive(Deserialize)]
struct Sections {
    /// The number of pairs in each section.
    mrope_section: Option<[i32; 3]>,
}

/// Whether llama.cpp rotates all of a head's `pairs` if it has these `sections`. It deals the pairs out to the sections
/// in turn, and does not rotate one whose section is already full.
fn rotates_every_pair(sections: [i32; 3], pairs: i32) -> bool {
    let total: i32 = sections.iter().sum();
    if total != pairs {
        return false;
    }

    for pair in 0..pairs {
        let section_size = sections[pair as usize % 3];
        let place_in_section = pair / 3;
        if place_in_section >= section_size {
            return false;
        }
    }
    true
}

impl KeyWriter<'_> {
    pub(super) fn set_ropes(&mut self, sections: SectionKeys) -> Result<()> {
        self.set_layers_with_rope()?;
        let main = self.main_attention()?;
        let Some(rope) = main.rope() else {
            return Ok(());
        };

        self.set("rope.freq_base", rope.theta);
        self.set("rope.dimension_count", rope.rotary_dim());
        let supports_partial_rotary = self.is(&["phi3", "qwen35", "qwen35moe"]);
        if !supports_partial_rotary {
            self.require(rope.rotary_dim() == main.heads().size, "partial rotary positions")?;
        }
        if self.is(&["qwen3vl", "qwen35", "qwen35moe"]) {
            self.set_sections(rope, sections);
        }
        if self.is(&["gemma3", "gemma4", "olmo2"]) {
            self.set_sliding_rope(rope)?;
        }

        self.set_scaling(rope)?;
        self.set_amplitude(rope);
        self.set_query_growth(rope)
    }

    /// Deals with the families in which a layer may have no RoPE.
    fn set_layers_with_rope(&mut self) -> Result<()> {
        if self.is(&["smollm3"]) {
            for (index, layer) in self.attention_layers().enumerate() {
                let is_fourth = (index + 1).is_multiple_of(4);
                let lacks_rope = layer.rope().is_none();
                self.require(lacks_rope == is_fourth, "other layers than every fourth in `no_rope_layers`")?;
            }
        } else if self.architecture.is_granite() {
            // For Granite, llama.cpp reads this key as whether the model has RoPE.
            let has_rope = self.attention_layers().any(|layer| layer.rope().is_some());
            self.set("rope.scaling.finetuned", has_rope);
        }
        Ok(())
    }

    /// Describes M-RoPE, which divides the rotated pairs of a head among time, height and width.
    fn set_sections(&mut self, rope: &Rope, keys: SectionKeys) {
        let pairs = rope.rotary_dim() as i32 / 2;
        let given = keys.rope_parameters.or(keys.rope_scaling).and_then(|sections| sections.mrope_section);
        let [time, height, width] = match given {
            Some(sections) if rotates_every_pair(sections, pairs) => sections,
            // For text all three axes have the same position, so an even split, which rotates every pair, will do.
            _ => [(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3],
        };
        let unused_fourth_section = 0;
        self.set("rope.dimension_sections", vec![time, height, width, unused_fourth_section]);
    }

    /// Describes the RoPE of the sliding layers, given that of the `global` ones.
    fn set_sliding_rope(&mut self, global: &Rope) -> Result<()> {
        let Some(sliding) = self.first_sliding().and_then(|layer| layer.rope()) else {
            return Ok(());
        };
        self.require(matches!(sliding.scaling, RopeScaling::None), "RoPE scaling in its sliding layers")?;
        if self.is(&["olmo2"]) {
            self.require(sliding.theta == global.theta, "another `rope_theta` in its sliding layers")?;
        }
        self.set("rope.freq_base_swa", sliding.theta);
        Ok(())
    }

    fn set_scaling(&mut self, rope: &Rope) -> Result<()> {
        // Gemma 4 takes its scaling as a tensor with a divisor for each frequency.
        if self.is(&["gemma4"]) {
            self.require(rope.amplitude() == 1.0, "this RoPE scaling")?;
            self.add_constant("rope_freqs", rope.divisors());
            return Ok(());
        }

        match &rope.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear(factor) => {
                self.set("rope.scaling.type", "linear");
                self.set("rope.scaling.factor", *factor);
            }
            RopeScaling::ByFrequency => {
                let takes_divisors = self.is(&["llama", "mistral3"]) || self.architecture.is_granite();
                self.require(takes_divisors, "this RoPE scaling")?;
                self.add_constant("rope_freqs", rope.divisors());
            }
            RopeScaling::Yarn(yarn) => {
                let Cycles { slow: beta_slow, fast: beta_fast } = yarn.cycles;
                if !self.is(&["mistral3"]) {
                    // These are YaRN's defaults, in transformers too.
                    let has_default_betas = beta_slow == 1.0 && beta_fast == 32.0;
                    self.require(has_default_betas, "its own `beta_fast` or `beta_slow`")?;
                }
                if !yarn.truncates {
                    let difference =
                        "llama.cpp rounds the ends of YaRN's ramp, which changes the rotary frequencies a little.";
                    self.differences.push(difference.into());
                }

                self.set("rope.scaling.type", "yarn");
                self.set("rope.scaling.factor", yarn.factor);
                self.set("rope.scaling.original_context_length", yarn.original as usize);
                self.set("rope.scaling.yarn_beta_slow", beta_slow);
                self.set("rope.scaling.yarn_beta_fast", beta_fast);
            }
            RopeScaling::Long { short, long, original } => self.set_long_rope(short, long, *original)?,
        }
        Ok(())
    }

    /// Describes LongRoPE, which has `short` factors for up to `original` tokens, and `long` ones for more.
    fn set_long_rope(&mut self, short: &[f32], long: &[f32], original: usize) -> Result<()> {
        self.require(self.is(&["phi3", "llama"]), "LongRoPE")?;
        self.set("rope.scaling.original_context_length", original);
        if self.is(&["llama"]) {
            self.set("rope.scaling.type", "longrope");
        }

        self.add_constant("rope_factors_long", long.into());
        self.add_constant("rope_factors_short", short.into());
        self.limit_context(
            original,
            "llama.cpp picks LongRoPE's factors by its context size and not by the text's length",
        );
        Ok(())
    }

    fn add_constant(&mut self, stem: &'static str, values: Vec<f32>) {
        self.architecture.constants.push(Constant { stem, values });
    }

    /// Describes the factor on the sines and cosines.
    fn set_amplitude(&mut self, rope: &Rope) {
        let mut amplitude = rope.amplitude();
        // llama.cpp multiplies by YaRN's usual amplitude itself, except in Gemma 4, whose scaling it has as divisors.
        if let RopeScaling::Yarn(yarn) = &rope.scaling
            && !self.is(&["gemma4"])
        {
            let usual_amplitude = 1.0 + 0.1 * yarn.factor.ln();
            amplitude /= usual_amplitude;
        }
        if amplitude != 1.0 {
            self.set("rope.scaling.attn_factor", amplitude);
        }
    }

    /// Describes the factor by which queries grow with their position. Its period must be YaRN's original length.
    fn set_query_growth(&mut self, rope: &Rope) -> Result<()> {
        let Some(QueryGrowth { beta, period }) = self.main_attention()?.options().query_growth else {
            return Ok(());
        };
        let period_is_original_length =
            matches!(&rope.scaling, RopeScaling::Yarn(yarn) if yarn.original as usize == period);
        self.require(period_is_original_length, "`llama_4_scaling_beta` and no YaRN")?;
        self.set("attention.temperature_scale", beta);
        Ok(())
    }
}
