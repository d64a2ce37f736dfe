//! Reads a grid's axes, each of which is written as `KEY=A,B,…`, and combines their values.

use std::collections::HashSet;

use crate::{
    config::Setting,
    error::{Result, bail},
    text::quote,
};

const MAX_POINTS: usize = 10_000;

/// The Cartesian product of the axes, with one setting from each axis in each combination.
pub fn combinations(axes: &[String]) -> Result<Vec<Vec<Setting>>> {
    let mut points: Vec<Vec<Setting>> = vec![Vec::new()];
    for axis in axes {
        let Some((key, values)) = axis.split_once('=') else {
            bail!("--grid: {} is not KEY=A,B", quote(axis));
        };
        let mut settings: Vec<Setting> = Vec::new();
        for value in split_outside_quotes(values, ',') {
            settings.push(format!("{key}={value}").parse()?);
        }

        if points.len() * settings.len() > MAX_POINTS {
            bail!("the grid has more than {MAX_POINTS} combinations: give it fewer values");
        }
        let distinct_settings: HashSet<_> = settings.iter().map(ToString::to_string).collect();
        let repeats_value = distinct_settings.len() < settings.len();
        // Every point so far has the same keys, so the first stands for all.
        let repeats_key = points[0].iter().any(|earlier| earlier.covers(key));
        if repeats_value || repeats_key {
            bail!("--grid: {} repeats a key or a value", quote(axis));
        }

        points = extended_by_each(&points, &settings);
    }
    Ok(points)
}

/// Each of the points with each of the settings appended.
fn extended_by_each(points: &[Vec<Setting>], settings: &[Setting]) -> Vec<Vec<Setting>> {
    let mut extended = Vec::new();
    for point in points {
        for setting in settings {
            let mut longer = point.clone();
            longer.push(setting.clone());
            extended.push(longer);
        }
    }
    extended
}

/// Splits the axes that are written on one line, such as `lora.r=8,32 seed=1,2`.
pub fn split_axes(line: &str) -> Vec<String> {
    let mut axes: Vec<String> = Vec::new();
    for word in split_outside_quotes(line, ' ') {
        if word.is_empty() {
            continue;
        }
        // A space after a comma, as in `seed=1, 2`, does not begin a new axis.
        match axes.last_mut() {
            Some(unfinished) if unfinished.ends_with(',') => *unfinished += word,
            _ => axes.push(word.into()),
        }
    }
    axes
}

/// Splits text at `separator`, except inside brackets or quotes. A quote counts only at the start of a value or
/// inside brackets, so the apostrophe in `it's` is plain text.
fn split_outside_quotes(text: &str, separator: char) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut part_start = 0;
    let mut depth = 0usize;
    let mut open_quote = None;
    let mut is_value_start = true;

    for (position, character) in text.char_indices() {
        if open_quote == Some(character) {
            open_quote = None;
        } else if open_quote.is_none() {
            match character {
                '"' | '\'' if is_value_start || depth > 0 => open_quote = Some(character),
                '[' | '{' => depth += 1,
                ']' | '}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }

        let is_outside = depth == 0 && open_quote.is_none();
        // Text that is split at commas is a list of values. It has no key, so an equals sign in it is plain text.
        let ends_key = character == '=' && separator != ',';
        is_value_start = is_outside && (character == ',' || ends_key);

        if is_outside && character == separator {
            parts.push(&text[part_start..position]);
            part_start = position + character.len_utf8();
        }
    }

    parts.push(&text[part_start..]);
    parts
}
