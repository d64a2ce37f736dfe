//! What each ready module computes, as data.
//!
//! A module's kind and detail are text for people, and may be reworded. Code that must know what a module does, such
//! as the hashes that checkpoints store, reads its [`Operation`] instead.

use crate::{
    ops::{Activation, Heads, NormSpec},
    random::Key,
};

/// A module's function, with every setting that changes its result. Its parameters and children are not repeated here.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    /// A graph, which is known by its steps, or a library user's module, which is known by its description.
    Other,
    Identity,
    StateAdd,
    Activation(Activation),
    Dropout {
        rate: f32,
    },
    Linear {
        /// A hash of what an output head does to its logits, if anything.
        options: Option<Key>,
    },
    Embedding {
        scale: Option<f64>,
    },
    Positions,
    Norm(NormSpec),
    Attention {
        heads: Heads,
        /// A hash of the settings that the rotary frequencies come from.
        rope: Option<Key>,
        /// A hash of its other options, if it has any.
        options: Option<Key>,
    },
    Mlp {
        activation: Activation,
        is_gated: bool,
    },
    /// A module that only the hashes need to know: its name in them, which never changes, and a hash of its settings.
    Named(&'static str, Key),
    SoftmaxRouter,
    SigmoidRouter,
    ArgmaxRouter,
    FixedRouter {
        branch: usize,
    },
    LearnedHalt,
    ThresholdHalt {
        threshold: f64,
    },
}

/// A hash of numbers that are settings of a module.
pub(crate) fn hash_of(numbers: impl IntoIterator<Item = f32>) -> Key {
    let mut hash = Key::default();
    for number in numbers {
        hash = hash.with(number.to_bits().into());
    }
    hash
}
