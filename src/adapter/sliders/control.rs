//! Models the five ways in which adapter libraries let a scale be set.
//!
//! Each target has a control, whose setting at load time is its *anchor*. A slider always multiplies the anchor and
//! never the current setting, so the result does not depend on earlier slider moves.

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
    /// What a slider does to a target of this kind, for showing beside its name.
    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Self::SetScaleFactor => "the slider multiplies alpha / r",
            Self::ScalingDict => "the slider multiplies the adapter's stored scale",
            Self::SetScaleUnknown => "the slider multiplies the GGUF file's scale",
            Self::ScaleLayer => "the slider multiplies the change to the layer",
            Self::ScalingScalar => "the slider multiplies mlx-lm's scale",
        }
    }

    /// Its name in reports and in the Targets view.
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

/// How an adapter's own library scales one module after loading it.
#[derive(Clone, Copy)]
pub(in crate::adapter) struct NativeScale {
    /// The kinds of control that the library offers on this module. There is at least one.
    controls: &'static [Kind],
    /// The scale after loading, such as α/r.
    pub scale: f32,
}

impl NativeScale {
    /// The controls of a PEFT LoRA layer, at this scale.
    pub fn lora(scale: f32) -> Self {
        Self { controls: &[Kind::ScaleLayer, Kind::ScalingDict, Kind::SetScaleFactor], scale }
    }

    /// The controls of a PEFT LoHa or LoKr layer, at this scale.
    pub fn lycoris(scale: f32) -> Self {
        Self { controls: &[Kind::ScaleLayer, Kind::ScalingDict], scale }
    }

    /// The control of an IA³ layer, whose vector is applied as it is stored.
    pub fn ia3() -> Self {
        Self { controls: &[Kind::ScaleLayer], scale: 1.0 }
    }

    /// The control of a LoRA in llama.cpp, at this scale.
    pub fn gguf(scale: f32) -> Self {
        Self { controls: &[Kind::SetScaleUnknown], scale }
    }

    /// The control of a LoRA in mlx-lm, at this scale.
    pub fn mlx(scale: f32) -> Self {
        Self { controls: &[Kind::ScalingScalar], scale }
    }

    /// The kind of control to use: of those offered, the first in the order of [`Kind`].
    pub fn kind(self) -> Kind {
        self.controls.iter().copied().fold(self.controls[0], Kind::min)
    }

    /// The control as it is after loading.
    pub(super) fn control(self) -> Control {
        match self.kind() {
            Kind::SetScaleFactor => Control::Factor { initial: self.scale, factor: 1.0 },
            Kind::ScaleLayer => Control::Multiplier { initial: self.scale, strength: self.scale },
            Kind::ScalingDict | Kind::SetScaleUnknown | Kind::ScalingScalar => Control::Absolute(self.scale),
        }
    }
}

/// The state of one target's scale. Each adapter has its own control on a module, so a table's entry, an absolute scale
/// and a plain number are all `Absolute` here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Control {
    /// The scale is `initial * factor`.
    Factor { initial: f32, factor: f32 },
    /// The scale is set directly.
    Absolute(f32),
    /// The scale is `strength`, which is reset to `initial` before it is multiplied.
    Multiplier { initial: f32, strength: f32 },
}

impl Control {
    /// The number that the adapter's change to the module's output is multiplied by.
    pub fn scale(self) -> f32 {
        match self {
            Self::Factor { initial, factor } => initial * factor,
            Self::Absolute(scale) | Self::Multiplier { strength: scale, .. } => scale,
        }
    }

    /// The current setting in the control's own units, to be kept as the anchor. `None` if the scale is 0, which no
    /// slider can change by multiplying.
    pub fn anchor(self) -> Option<f32> {
        if self.scale() == 0.0 {
            return None;
        }
        match self {
            Self::Factor { factor, .. } => Some(factor),
            Self::Absolute(_) | Self::Multiplier { .. } => Some(self.scale()),
        }
    }

    /// Sets the control to `slider` times its value at load time, whatever it was set to before.
    pub fn set(&mut self, anchor: f32, slider: f32) {
        match self {
            Self::Factor { factor: setting, .. } | Self::Absolute(setting) => *setting = anchor * slider,
            Self::Multiplier { initial, strength } => *strength = *initial * slider,
        }
    }
}
