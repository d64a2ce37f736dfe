//! Decides whether a run on the CPU multiplies by its base's weights in bf16.
//!
//! That concerns only the passes that train, and the reference that they are compared with. Evaluation and generation
//! stay in f32.

use crate::{
    model::device::{Placement, forces_bf16_products},
    ops::{BackendKind, bf16_speedup},
};

/// A smaller gain is not worth the rounding. Processors lie far to either side of it.
const MIN_SPEEDUP: f64 = 1.25;

/// How a processor multiplies in bf16.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Support {
    Missing,
    Slow,
    Fast,
}

impl Support {
    fn of_this_processor() -> Self {
        if forces_bf16_products() {
            return Self::Fast;
        }
        match bf16_speedup() {
            None => Self::Missing,
            Some(speedup) if speedup < MIN_SPEEDUP => Self::Slow,
            Some(_) => Self::Fast,
        }
    }
}

/// A run's choice of bf16 products, and what this process makes of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bf16Products {
    /// Whether the run has them wherever it can. Its record keeps this.
    pub are_chosen: bool,
    pub are_used: bool,
    /// Why they are not used, if the user would expect them to be.
    pub notice: Option<&'static str>,
}

impl Bf16Products {
    /// `bf16` is the config's key. `stored` is the choice of a run that is resumed, which it keeps.
    pub fn choose(bf16: Option<bool>, placement: &Placement, stored: Option<bool>) -> Self {
        // Only `bf16: true` asks for them. The default, `null`, does not, because the kernel has not been timed on a
        // processor that has the instruction.
        let is_asked = bf16 == Some(true);
        if !is_asked || placement.backend != BackendKind::Cpu {
            return Self { are_chosen: is_asked && stored == Some(true), are_used: false, notice: None };
        }
        Self::choose_with(Support::of_this_processor(), stored)
    }

    /// The choice for a run on the CPU that asks for them.
    fn choose_with(support: Support, stored: Option<bool>) -> Self {
        let notice = match (stored, support) {
            (Some(true), Support::Missing) => {
                Some("this run began in bf16, and this processor has no AVX512-BF16, so it goes on in f32")
            }
            (Some(true), _) | (None, Support::Fast) => None,
            (_, Support::Missing) => Some("this processor has no AVX512-BF16, so it trains in f32"),
            (_, Support::Slow) => Some("this processor is no faster in bf16, so it trains in f32"),
            (Some(false), Support::Fast) => Some(
                "this run began without bf16 products, so it goes on in f32; `resume --set bf16=true` changes that",
            ),
        };

        let are_chosen = stored.unwrap_or(support == Support::Fast);
        Self { are_chosen, are_used: are_chosen && support != Support::Missing, notice }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_run_takes_bf16_only_where_it_is_faster_and_a_resumed_one_keeps_its_choice() {
        for (support, stored, are_chosen, are_used) in [
            (Support::Fast, None, true, true),
            (Support::Slow, None, false, false),
            (Support::Missing, None, false, false),
            (Support::Fast, Some(true), true, true),
            (Support::Slow, Some(true), true, true),
            (Support::Missing, Some(true), true, false),
            (Support::Fast, Some(false), false, false),
            (Support::Missing, Some(false), false, false),
        ] {
            let found = Bf16Products::choose_with(support, stored);
            assert_eq!((found.are_chosen, found.are_used), (are_chosen, are_used), "{support:?}, {stored:?}");
            assert_eq!(found.notice.is_none(), are_used, "{support:?}, {stored:?}");
        }
    }
}
