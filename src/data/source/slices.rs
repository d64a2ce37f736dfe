//! Parses a source's `split` or `val_split`, such as `train[:10%]+test`, and finds the rows that it means.
//!
//! The syntax and the rounding are those of the datasets library.

use std::ops::Range;

use crate::{
    error::{Error, Result, bail, input_error},
    text::quote,
};

/// A split's name, and which of its rows are taken.
pub struct Slice {
    pub split: String,
    /// A negative bound counts from the end.
    from: Option<i64>,
    to: Option<i64>,
    unit: Unit,
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Rows,
    /// A percentage, rounded to the closest row.
    Percent,
    /// A percentage in which each percent has the same number of rows, so that the last rows may be in none.
    EqualPercent,
}

impl Slice {
    /// All the rows of a split.
    pub fn whole(split: &str) -> Self {
        Self { split: split.into(), from: None, to: None, unit: Unit::Rows }
    }

    /// Parses one slice, or several with a `+` between them.
    pub fn parse_all(text: &str) -> Result<Vec<Self>> {
        text.split('+').map(|part| Self::parse(part.trim())).collect()
    }

    fn parse(text: &str) -> Result<Self> {
        let Some((split, after_name)) = text.split_once('[') else { return Ok(Self::whole(text)) };
        let (bounds, rounding) = after_name.split_once(']').ok_or_else(|| syntax_error(text))?;
        let (from, to) = bounds.split_once(':').ok_or_else(|| syntax_error(text))?;

        // One percent sign makes both bounds percentages.
        let unit = match (bounds.contains('%'), rounding) {
            (false, "") => Unit::Rows,
            (true, "" | "(closest)") => Unit::Percent,
            (true, "(pct1_dropremainder)") => Unit::EqualPercent,
            _ => return Err(syntax_error(text)),
        };
        let from = parse_bound(from, unit, text)?;
        let to = parse_bound(to, unit, text)?;
        Ok(Self { split: split.into(), from, to, unit })
    }

    pub fn is_whole(&self) -> bool {
        self.from.is_none() && self.to.is_none()
    }

    /// How many of the split's first rows decide the slice, if it does not depend on how many there are in all.
    pub fn rows_needed(&self) -> Option<usize> {
        if self.unit != Unit::Rows || self.from.is_some_and(i64::is_negative) {
            return None;
        }
        usize::try_from(self.to?).ok()
    }

    /// The indices that it takes of a split with `count` rows.
    pub fn rows(&self, count: usize) -> Result<Range<usize>> {
        if self.unit == Unit::EqualPercent && count < 100 {
            bail!("`pct1_dropremainder` needs 100 rows, and the split {} has {count}", quote(&self.split));
        }

        let start = self.from.map_or(0, |bound| self.index_of(bound, count));
        let end = self.to.map_or(count, |bound| self.index_of(bound, count));
        Ok(start..end)
    }

    fn index_of(&self, bound: i64, count: usize) -> usize {
        let count = count as i64;
        let offset = match self.unit {
            Unit::Rows => bound,
            // Python rounds a half to the even number.
            Unit::Percent => ((bound * count) as f64 / 100.0).round_ties_even() as i64,
            Unit::EqualPercent => bound * (count / 100),
        };

        let index = if offset < 0 { count + offset } else { offset };
        index.clamp(0, count) as usize
    }
}

/// Parses one of the two bounds of `slice`, which may be left out.
fn parse_bound(text: &str, unit: Unit, slice: &str) -> Result<Option<i64>> {
    if text.is_empty() {
        return Ok(None);
    }

    let digits = text.strip_suffix('%').unwrap_or(text).replace('_', "");
    let bound: i64 = digits.parse().map_err(|_| syntax_error(slice))?;
    if unit != Unit::Rows && bound.unsigned_abs() > 100 {
        bail!("{} goes past 100%", quote(slice));
    }
    Ok(Some(bound))
}

fn syntax_error(text: &str) -> Error {
    input_error!("{} is not a slice of a split", quote(text))
        .note("Write whole numbers, as in `train[100:200]`, `train[:10%]` or `train[-5%:]+test`.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_are_rounded_and_clamped_as_in_the_datasets_library() {
        for (text, count, expected) in [
            ("train[:10%]", 25, 0..2),
            ("train[:10%]", 35, 0..4),
            ("train[-5%:]", 50, 48..50),
            ("train[10:50%]", 999, 100..500),
            ("train[50%:52%](pct1_dropremainder)", 999, 450..468),
            ("train[1_0:-1]", 20, 10..19),
            ("train[-30:30]", 20, 0..20),
            ("train[:]", 20, 0..20),
        ] {
            assert_eq!(Slice::parse(text).unwrap().rows(count).unwrap(), expected, "{text}");
        }

        for text in ["train[5]", "train[:0.5%]", "train[:101%]", "train[:5](closest)", "train[::2]", "train[:5"] {
            assert!(Slice::parse(text).is_err(), "{text}");
        }
    }
}
