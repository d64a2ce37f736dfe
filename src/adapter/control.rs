//! The five ways in which adapter libraries let a scale be set, and the setter for each.

use serde::{Deserialize, Serialize};

/// A scale control. Of several that a module offers, the first here is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// A factor on the module's own α/r: PEFT's LoRA, rsLoRA and DoRA.
    SetScaleFactor,
    /// An entry in a table of scales by adapter name: PEFT's LoHa and LoKr.
    ScalingDict,
    /// An absolute scale, where α may be unknown: llama.cpp's GGUF adapters.
    SetScaleUnknown,
    /// A multiplier of the present strength, which can be reset: PEFT's IA³.
    ScaleLayer,
    /// One plain number: mlx-lm's adapters.
    ScalingScalar,
}

impl Kind {
    /// As reports and the Targets view name it.
    pub fn name(self) -> &'static str {
        match self {
            Self::SetScaleFactor => "set_scale_factor",
            Self::ScalingDict => "scaling_dict",
            Self::SetScaleUnknown => "set_scale_unknown",
            Self::ScaleLayer => "scale_layer",
            Self::ScalingScalar => "scaling_scalar",
        }
    }
}

/// An adapted module as its own library leaves it after loading.
#[derive(Clone, Copy)]
pub(super) struct Native {
    pub offers: &'static [Kind],
    pub scale: f32,
}

impl Native {
    pub fn lora(scale: f32) -> Self {
        Self { offers: &[Kind::ScaleLayer, Kind::ScalingDict, Kind::SetScaleFactor], scale }
    }

    pub fn kind(self) -> Kind {
        self.offers.iter().copied().min().unwrap_or(Kind::ScalingScalar)
    }

    pub fn control(self) -> Control {
        match self.kind() {
            Kind::SetScaleFactor => Control::Factor { initial: self.scale, factor: 1.0 },
            Kind::ScaleLayer => Control::Multiplier { initial: self.scale, strength: self.scale },
            Kind::ScalingDict | Kind::SetScaleUnknown | Kind::ScalingScalar => Control::Absolute(self.scale),
        }
    }
}

/// One target's scale. Each adapter has a control of its own on a module, so a table's entry, an absolute scale and
/// a plain number are all one number here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Control {
    Factor { initial: f32, factor: f32 },
    Absolute(f32),
    Multiplier { initial: f32, strength: f32 },
}

impl Control {
    /// What the module's difference is multiplied by.
    pub fn scale(self) -> f32 {
        match self {
            Self::Factor { initial, factor } => initial * factor,
            Self::Absolute(scale) | Self::Multiplier { strength: scale, .. } => scale,
        }
    }

    /// Its present setting in its own units, or `None` if the scale is 0, which no slider can multiply.
    pub fn anchor(self) -> Option<f32> {
        (self.scale() != 0.0).then_some(if let Self::Factor { factor, .. } = self { factor } else { self.scale() })
    }

    /// The setter. What it writes depends on the anchor and the slider alone, so history never matters.
    pub fn set(&mut self, anchor: f32, slider: f32) {
        match self {
            Self::Factor { factor: setting, .. } | Self::Absolute(setting) => *setting = anchor * slider,
            Self::Multiplier { initial, strength } => *strength = *initial * slider,
        }
    }
}
