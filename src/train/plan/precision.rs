//! Decides whether a run on the CPU multiplies by its base's weights in bf16.
//!
//! That concerns only the passes that train, and the reference that they are compared with. Evaluation and generation
//! stay in f32.

use crate::{
    model::device::{Bf16Support, Placement, pretended_bf16},
    ops::{BackendKind, bf16_speedup},
};

/// A smaller gain is not worth the rounding. Processors lie far to either side of it.
const MIN_SPEEDUP: f64 = 1.25;

fn support_of_this_processor() -> Bf16Support {
    if let Some(pretended) = pretended_bf16() {
        return pretended;
    }
    match bf16_speedup() {
        None => Bf16Support::Missing,
        Some(speedup) if speedup < MIN_SPEEDUP => Bf16Support::Slow,
        Some(_) => Bf16Support::Fast,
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
        if bf16 == Some(false) {
            return Self { are_chosen: false, are_used: false, notice: None };
        }
        if placement.backend != BackendKind::Cpu {
            return Self { are_chosen: stored == Some(true), are_used: false, notice: None };
        }

        let mut products = Self::choose_with(support_of_this_processor(), stored);
        let are_expected = bf16 == Some(true) || stored == Some(true);
        if !are_expected {
            products.notice = None;
        }
        products
    }

    /// The choice for a run on the CPU that allows them.
    fn choose_with(support: Bf16Support, stored: Option<bool>) -> Self {
        let notice = match (stored, support) {
            (Some(true), Bf16Support::Missing) => {
                Some("this run began in bf16, and this processor has no AVX512-BF16, so it goes on in f32")
            }
            (Some(true), _) | (None, Bf16Support::Fast) => None,
            (_, Bf16Support::Missing) => Some("this processor has no AVX512-BF16, so it trains in f32"),
            (_, Bf16Support::Slow) => Some("this processor is no faster in bf16, so it trains in f32"),
            (Some(false), Bf16Support::Fast) => Some(
                "this run began without bf16 products, so it goes on in f32; `resume --set bf16=true` changes that",
            ),
        };

        let are_chosen = stored.unwrap_or(support == Bf16Support::Fast);
        Self { are_chosen, are_used: are_chosen && support != Bf16Support::Missing, notice }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_run_takes_bf16_only_where_it_is_faster_and_a_resumed_one_keeps_its_choice() {
        for (support, stored, are_chosen, are_used) in [
            (Bf16Support::Fast, None, true, true),
            (Bf16Support::Slow, None, false, false),
            (Bf16Support::Missing, None, false, false),
            (Bf16Support::Fast, Some(true), true, true),
            (Bf16Support::Slow, Some(true), true, true),
            (Bf16Support::Missing, Some(true), true, false),
            (Bf16Support::Fast, Some(false), false, false),
            (Bf16Support::Missing, Some(false), false, false),
        ] {
            let found = Bf16Products::choose_with(support, stored);
            assert_eq!((found.are_chosen, found.are_used), (are_chosen, are_used), "{support:?}, {stored:?}");
            assert_eq!(found.notice.is_none(), are_used, "{support:?}, {stored:?}");
        }
    }
}
