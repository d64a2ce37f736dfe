//! Compares the tool calls of replies with those of their references.
//!
//! The calls of one reply are made together, so their order does not count. Each must be made as often as it is wanted.

use super::{counts::Measured, json::have_equal_fields, summary::Measure};
use crate::data::ToolCall;

/// Numbers of replies. Those of two sets of rows add up to those of both.
#[derive(Clone, Copy, Default)]
pub struct CallCounts {
    /// The replies that should call a tool.
    wanted: f64,
    /// Those of them that call the right tools, those that also give the right arguments, and those that call none.
    right_tools: f64,
    right_calls: f64,
    missed: f64,
    /// The replies that should call none, and those of them that do.
    not_wanted: f64,
    unwanted: f64,
}

/// Whether the same calls are in both lists, with arguments that are equal as JSON values.
pub fn are_same_calls(given: &[ToolCall], wanted: &[ToolCall]) -> bool {
    can_be_paired(given, wanted, |a, b| a.name == b.name && have_equal_fields(&a.arguments, &b.arguments))
}

/// Whether each call has a partner of its own in the other list.
fn can_be_paired(given: &[ToolCall], wanted: &[ToolCall], are_alike: fn(&ToolCall, &ToolCall) -> bool) -> bool {
    let mut unpaired: Vec<_> = wanted.iter().collect();
    for call in given {
        let Some(partner) = unpaired.iter().position(|other| are_alike(call, other)) else {
            return false;
        };
        unpaired.swap_remove(partner);
    }
    unpaired.is_empty()
}

impl CallCounts {
    /// Adds one reply.
    pub fn count(&mut self, given: &[ToolCall], wanted: &[ToolCall]) {
        if wanted.is_empty() {
            self.not_wanted += 1.0;
            self.unwanted += f64::from(!given.is_empty());
            return;
        }

        self.wanted += 1.0;
        self.right_tools += f64::from(can_be_paired(given, wanted, |a, b| a.name == b.name));
        self.right_calls += f64::from(are_same_calls(given, wanted));
        self.missed += f64::from(given.is_empty());
    }

    /// Adds `factor` times the other counts to these.
    pub fn add(&mut self, other: &Self, factor: f64) {
        self.wanted += factor * other.wanted;
        self.right_tools += factor * other.right_tools;
        self.right_calls += factor * other.right_calls;
        self.missed += factor * other.missed;
        self.not_wanted += factor * other.not_wanted;
        self.unwanted += factor * other.unwanted;
    }

    /// The value of each measure that applies to a set with the counts `total`.
    pub fn measures(&self, total: &Self) -> Vec<Measured> {
        let mut measures = Vec::new();
        if total.wanted > 0.0 {
            // An unwanted call is a wrong one, or a model could do no better than to call a tool every time.
            let judged = self.wanted + self.unwanted;
            measures.push(Measured { measure: Measure::CallAccuracy, value: self.right_calls / judged });
            measures.push(Measured { measure: Measure::ToolAccuracy, value: self.right_tools / judged });
            measures.push(Measured { measure: Measure::MissedCalls, value: self.missed / self.wanted });
        }

        let has_any_call = total.wanted + total.unwanted > 0.0;
        if has_any_call && total.not_wanted > 0.0 {
            measures.push(Measured { measure: Measure::UnwantedCalls, value: self.unwanted / self.not_wanted });
        }
        measures
    }
}
