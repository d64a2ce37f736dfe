//! Reads a goal as the user writes it, such as `min length, keep 95% of accuracy` or `max accuracy, drift <= 0.1`.

use std::{fmt, str::FromStr};

use crate::{
    error::{Error, Result, bail, input_error},
    text::quote,
};

/// What tuning is to make best, and the limits that it must keep to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Goal {
    /// With none, the loss is lowered.
    pub(super) aim: Option<Aim>,
    pub(super) limits: Vec<Limit>,
}

/// The figure that is made as high or as low as possible.
#[derive(Clone, Debug, PartialEq)]
pub struct Aim {
    pub term: Term,
    pub is_maximised: bool,
}

/// A figure that must stay within a bound.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    pub term: Term,
    pub bound: Bound,
}

/// The values that a limit allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    /// At least this percentage of the best value that the starting mix or any adapter alone has.
    Keep(f64),
}

/// `[SET.]NAME`. Which names there are depends on the sets, so they are checked later.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub set: Option<String>,
    pub name: String,
}

impl FromStr for Goal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut goal = Self::default();
        for clause in text.split(',').map(str::trim) {
            let (first_word, rest) = clause.split_once(' ').unwrap_or((clause, ""));
            if let Some((term, value)) = clause.split_once(">=") {
                goal.limits.push(Limit { term: Term::parse(term)?, bound: Bound::AtLeast(parse_bound(value)?) });
            } else if let Some((term, value)) = clause.split_once("<=") {
                goal.limits.push(Limit { term: Term::parse(term)?, bound: Bound::AtMost(parse_bound(value)?) });
            } else if first_word == "keep" {
                goal.limits.push(parse_kept_share(rest)?);
            } else if first_word != "min" && first_word != "max" {
                bail!("write `min X`, `max X`, `X <= N`, `X >= N` or `keep N% of X`, not {}", quote(clause));
            } else if goal.aim.is_some() {
                bail!("a goal has only one `min` or `max`: make the other a limit");
            } else {
                goal.aim = Some(Aim { term: Term::parse(rest)?, is_maximised: first_word == "max" });
            }
        }
        Ok(goal)
    }
}

fn parse_bound(text: &str) -> Result<f64> {
    let text = text.trim();
    if text.ends_with('%') {
        bail!("{} may mean two things: write a number, or `keep 95% of X`", quote(text));
    }
    match text.parse::<f64>() {
        Ok(value) if value.is_finite() => Ok(value),
        _ => Err(input_error!("{} is not a number", quote(text))),
    }
}

/// Reads what follows `keep`.
fn parse_kept_share(text: &str) -> Result<Limit> {
    if let Some((percentage, term)) = text.split_once("% of ")
        && let Ok(percentage) = percentage.trim().parse()
        && (1.0..=100.0).contains(&percentage)
    {
        return Ok(Limit { term: Term::parse(term)?, bound: Bound::Keep(percentage) });
    }
    bail!("`keep` takes from 1% to 100% of a score, as in `keep 95% of metric`");
}

impl Term {
    fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let term = match text.rsplit_once('.') {
            Some((set, name)) => Self { set: Some(set.into()), name: name.into() },
            None => Self { set: None, name: text.into() },
        };

        if term.name.is_empty() || term.name.contains(' ') {
            bail!("{} is not one figure, such as `length` or `val.metric`", quote(text));
        }
        Ok(term)
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(value) => write!(f, "at least {value}"),
            Self::AtMost(value) => write!(f, "at most {value}"),
            Self::Keep(percentage) => write!(f, "at least {percentage}% of the best"),
        }
    }
}
