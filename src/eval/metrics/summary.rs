//! The metrics of a set's results, in the form in which they are printed and sent to viewers.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One of the things that are measured on a set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Measure {
    Loss,
    /// The share of preference pairs whose chosen reply has the lower loss per token.
    PairAccuracy,
    /// The mean over pairs of the rejected reply's loss per token minus the chosen one's.
    PairMargin,
    ExactMatch,
    Chrf,
    Wer,
    Accuracy,
    /// The mean of each label's F1, over the labels that occur as a reference or a reply.
    MacroF1,
    /// The share of replies that are none of the labels.
    NoLabel,
    /// The share of replies that are a JSON object or array.
    ValidJson,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The number of rows that the figures are of.
    pub rows: usize,
    /// The loss comes first, then the measures of this kind of task, and then those of any text.
    pub figures: Vec<Figure>,
    pub confusion: Option<Confusion>,
}

impl Summary {
    /// The value of a measure, if it is among the figures and is finite.
    pub fn value(&self, measure: &Measure) -> Option<f64> {
        self.figures.iter().find(|figure| figure.measure == *measure)?.value
    }
}

impl Measure {
    /// Whether a higher value is better.
    pub fn rises(&self) -> bool {
        !matches!(self, Self::Loss | Self::Wer | Self::NoLabel)
    }

    /// The most by which two of its values can differ.
    fn range(&self) -> f64 {
        match self {
            Self::Loss | Self::PairMargin | Self::Wer => f64::INFINITY,
            Self::Chrf => 100.0,
            _ => 1.0,
        }
    }

    /// A value with as many decimals as are useful.
    pub fn format(&self, value: f64) -> String {
        if *self == Self::Chrf { format!("{value:.1}") } else { format!("{value:.3}") }
    }
}

/// The measure's name, which is also its key in JSON.
impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Loss => "loss",
            Self::PairAccuracy => "pair_accuracy",
            Self::PairMargin => "pair_margin",
            Self::ExactMatch => "exact_match",
            Self::Chrf => "chrf",
            Self::Wer => "wer",
            Self::Accuracy => "accuracy",
            Self::MacroF1 => "macro_f1",
            Self::NoLabel => "no_label",
            Self::ValidJson => "valid_json",
            Self::Field(name) => return write!(f, "field {name}"),
        })
    }
}

impl Figure {
    pub fn difference(&self) -> Option<f64> {
        Some(self.value? - self.other?)
    }

    /// The 95% confidence interval of the difference, cut to what is possible.
    pub fn interval(&self) -> Option<[f64; 2]> {
        let (difference, margin, range) = (self.difference()?, self.margin?, self.measure.range());
        Some([difference - margin, difference + margin].map(|end| end.clamp(-range, range)))
    }

    /// Whether the model is better than the other, or `None` if chance could explain the difference.
    pub fn is_better(&self) -> Option<bool> {
        let [low, high] = self.interval()?;
        (low > 0.0 || high < 0.0).then(|| (low > 0.0) == self.measure.rises())
    }

    /// The cells of its line in a table: the name, the other's value, the value, the difference, its interval, and what
    /// that means.
    pub fn cells(&self) -> [String; 6] {
        let plain = |value: Option<f64>| value.map_or("-".into(), |value| self.measure.format(value));
        let signed = |value: f64| format!("{}{}", if value > 0.0 { "+" } else { "" }, self.measure.format(value));
        let interval = self.interval().map(|[low, high]| format!("{} to {}", signed(low), signed(high)));
        let verdict = match self.is_better() {
            Some(true) => "better",
            Some(false) => "worse",
            None if self.difference() == Some(0.0) => "same",
            None => "unclear",
        };
        let difference = self.difference().map(signed).unwrap_or_default();
        [
            self.measure.to_string(),
            plain(self.other),
            plain(self.value),
            difference,
            interval.or(self.difference().map(|_| "too few rows".into())).unwrap_or_default(),
            verdict.into(),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_ends_where_the_difference_must() {
        let interval = |measure| Figure { measure, value: Some(0.75), other: Some(0.0), margin: Some(0.5) }.interval();
        assert_eq!((interval(Measure::Accuracy), interval(Measure::Loss)), (Some([0.25, 1.0]), Some([0.25, 1.25])));
    }
}
