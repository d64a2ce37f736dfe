//! The metrics of a set's results, in the form in which they are printed and sent to viewers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::eval::Compared;

/// One of the things that are measured on a set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Measure {
    Loss,
    /// The share of pairs that their objective ranks correctly. This and the next are the figures that a run logs.
    RewardAccuracy,
    /// The mean over pairs of the chosen reply's implicit reward less the rejected one's.
    RewardMargin,
    /// The loss of the pairs' objective, or the divergence from a teacher, which a run logs as `eval_loss`.
    ObjectiveLoss,
    /// The mean weighted reward of the replies.
    Reward,
    /// The share of preference pairs whose chosen reply has the lower loss per token.
    PairAccuracy,
    /// The mean over pairs of the rejected reply's loss per token minus the chosen one's.
    PairMargin,
    /// Among the replies that call a tool or should, the share that make just the right calls.
    CallAccuracy,
    /// The same, whatever the arguments.
    ToolAccuracy,
    /// Among the replies that should call a tool, the share that call none.
    MissedCalls,
    /// Among the replies that should call no tool, the share that call one.
    UnwantedCalls,
    /// The share of replies that have the content and the calls of their reference.
    ExactMatch,
    Chrf,
    Wer,
    /// The mean number of tokens in a reply. One that is cut counts only as far as its limit.
    Length,
    Accuracy,
    /// The mean of each label's F1, over the labels that occur as a reference or a reply.
    MacroF1,
    /// The share of replies that are none of the labels.
    NoLabel,
    /// The share of replies that are a JSON object or array.
    ValidJson,
    /// The share of right values, among all the JSON fields of the references.
    FieldAccuracy,
    /// The share of right values, among the rows whose reference has the JSON field of this dotted name.
    Field(String),
}

/// One measure's value for a model, and for the one that it is compared with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    pub measure: Measure,
    /// `None` if it is not known or not finite.
    pub value: Option<f64>,
    pub other: Option<f64>,
    /// Half the width of the 95% confidence interval of the difference, if there are enough rows for one.
    pub margin: Option<f64>,
}

/// A confusion matrix.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Confusion {
    pub labels: Vec<String>,
    /// For each label as the reference, how often the reply was each label, and last how often it was none.
    pub counts: Vec<Vec<usize>>,
    /// The commonest replies that are no label, each with its count.
    pub other_replies: Vec<(String, usize)>,
}

/// How many of a model's replies came to a limit before their end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cuts {
    pub replies: usize,
    /// Those of them that were still reasoning, and so have no answer.
    pub in_reasoning: usize,
}

impl fmt::Display for Cuts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.replies)?;
        if self.in_reasoning > 0 {
            write!(f, " ({} while reasoning)", self.in_reasoning)?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The number of rows that the figures are of.
    pub rows: usize,
    /// The loss comes first, then the measures of this kind of task, and then those of any text.
    pub figures: Vec<Figure>,
    pub confusion: Option<Confusion>,
    pub cuts: Compared<Cuts>,
}

impl Summary {
    /// The value of a measure, if it is among the figures and is finite.
    pub fn value(&self, measure: &Measure) -> Option<f64> {
        let figure = self.figures.iter().find(|figure| figure.measure == *measure)?;
        figure.value
    }
}

impl Measure {
    /// Whether a higher value is better.
    pub fn rises(&self) -> bool {
        !matches!(
            self,
            Self::Loss | Self::ObjectiveLoss | Self::Wer | Self::NoLabel | Self::MissedCalls | Self::UnwantedCalls
        )
    }

    /// What a metric is divided by to be compared with others. chrF runs to 100, and the others to 1.
    pub fn full_score(&self) -> f64 {
        if *self == Self::Chrf { 100.0 } else { 1.0 }
    }

    /// The most by which two of its values can differ.
    fn range(&self) -> f64 {
        match self {
            Self::Loss | Self::PairMargin | Self::Wer | Self::Length => f64::INFINITY,
            Self::RewardMargin | Self::ObjectiveLoss | Self::Reward => f64::INFINITY,
            Self::Chrf => 100.0,
            _ => 1.0,
        }
    }

    /// A value with as many decimals as are useful.
    pub fn format(&self, value: f64) -> String {
        if matches!(self, Self::Chrf | Self::Length) { format!("{value:.1}") } else { format!("{value:.3}") }
    }

    /// A difference of two values, with a plus sign if it is above 0.
    fn format_difference(&self, difference: f64) -> String {
        let sign = if difference > 0.0 { "+" } else { "" };
        format!("{sign}{}", self.format(difference))
    }
}

/// The measure's name, which is also its key in JSON.
impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Loss => "loss",
            Self::RewardAccuracy => "reward_accuracy",
            Self::RewardMargin => "reward_margin",
            Self::ObjectiveLoss => "objective_loss",
            Self::Reward => "reward",
            Self::PairAccuracy => "pair_accuracy",
            Self::PairMargin => "pair_margin",
            Self::CallAccuracy => "call_accuracy",
            Self::ToolAccuracy => "tool_accuracy",
            Self::MissedCalls => "missed_calls",
            Self::UnwantedCalls => "unwanted_calls",
            Self::ExactMatch => "exact_match",
            Self::Chrf => "chrf",
            Self::Wer => "wer",
            Self::Length => "length",
            Self::Accuracy => "accuracy",
            Self::MacroF1 => "macro_f1",
            Self::NoLabel => "no_label",
            Self::ValidJson => "valid_json",
            Self::FieldAccuracy => "field_accuracy",
            Self::Field(name) => return write!(f, "field {name}"),
        })
    }
}

/// The cells of a [`Figure`]'s line in a table.
pub struct FigureCells {
    pub name: String,
    /// The other model's value.
    pub other: String,
    pub value: String,
    pub difference: String,
    /// The difference's confidence interval.
    pub interval: String,
    /// What that interval means.
    pub verdict: String,
}

impl Figure {
    pub fn difference(&self) -> Option<f64> {
        Some(self.value? - self.other?)
    }

    /// The 95% confidence interval of the difference, cut to what is possible.
    pub fn interval(&self) -> Option<[f64; 2]> {
        let difference = self.difference()?;
        let margin = self.margin?;
        let range = self.measure.range();

        let low = (difference - margin).clamp(-range, range);
        let high = (difference + margin).clamp(-range, range);
        Some([low, high])
    }

    /// Whether its value is above the other's, or `None` if chance could explain the difference.
    fn is_higher(&self) -> Option<bool> {
        let [low, high] = self.interval()?;
        if low > 0.0 {
            Some(true)
        } else if high < 0.0 {
            Some(false)
        } else {
            None
        }
    }

    /// Whether the model is better than the other, or `None` if chance could explain the difference. No length is better.
    pub fn is_better(&self) -> Option<bool> {
        if self.measure == Measure::Length {
            return None;
        }
        Some(self.is_higher()? == self.measure.rises())
    }

    pub fn cells(&self) -> FigureCells {
        FigureCells {
            name: self.measure.to_string(),
            other: self.value_cell(self.other),
            value: self.value_cell(self.value),
            difference: self.difference_cell(),
            interval: self.interval_cell(),
            verdict: self.verdict().into(),
        }
    }

    fn value_cell(&self, value: Option<f64>) -> String {
        match value {
            Some(value) => self.measure.format(value),
            None => "-".into(),
        }
    }

    fn difference_cell(&self) -> String {
        match self.difference() {
            Some(difference) => self.measure.format_difference(difference),
            None => String::new(),
        }
    }

    fn interval_cell(&self) -> String {
        if self.difference().is_none() {
            return String::new();
        }
        let Some([low, high]) = self.interval() else {
            return "too few rows".into();
        };
        format!("{} to {}", self.measure.format_difference(low), self.measure.format_difference(high))
    }

    fn verdict(&self) -> &'static str {
        if self.measure == Measure::Length
            && let Some(is_longer) = self.is_higher()
        {
            return if is_longer { "longer" } else { "shorter" };
        }

        match self.is_better() {
            Some(true) => "better",
            Some(false) => "worse",
            None if self.difference() == Some(0.0) => "same",
            None => "unclear",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_ends_where_the_difference_must() {
        let figure = |measure| Figure { measure, value: Some(0.75), other: Some(0.0), margin: Some(0.5) };
        assert_eq!(figure(Measure::Accuracy).interval(), Some([0.25, 1.0]));
        assert_eq!(figure(Measure::Loss).interval(), Some([0.25, 1.25]));
    }
}
