//! Formats text, numbers and paths for people to read.
//!
//! Text from a file or a flag may hold terminal control codes or be very long, so it is made printable and clipped
//! before it goes into a message.

use std::{
    borrow::Cow,
    fmt::Display,
    path::{Path, PathBuf},
    time::Duration,
};

/// Where a user's value is clipped.
const MAX_VALUE_CHARS: usize = 100;
const MAX_LISTED_ITEMS: usize = 12;
/// A choice is suggested only if its [`similarity`] is above this.
const MIN_SIMILARITY: f64 = 0.85;
/// The least [`similarity`] of a choice and the name that another tool has for it.
const SIMILARITY_OF_ALIAS: f64 = 0.9;

/// Replaces terminal control codes with visible characters, and tabs with spaces. Line breaks stay.
pub fn printable(text: &str) -> Cow<'_, str> {
    if text.chars().all(|c| printable_char(c) == c) {
        return text.into();
    }
    text.chars().map(printable_char).collect()
}

fn printable_char(c: char) -> char {
    match c {
        '\n' => c,
        '\t' => ' ',
        // Unicode has a picture of each of these codes, from U+2400 on.
        '\0'..='\x1f' => char::from_u32(0x2400 + c as u32).unwrap_or('\u{fffd}'),
        // C1 controls, and the marks that reorder a line.
        '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => '\u{fffd}',
        _ => c,
    }
}

/// Makes text [`printable`], and replaces each line break with `↵`.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', "↵")
}

/// The first `max_chars` characters, with an ellipsis if there were more.
pub fn clip(text: &str, max_chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// A user's value for a message: in backticks, on one line, and clipped to 100 characters.
pub fn quote(text: &str) -> String {
    format!("`{}`", one_line(&clip(text, MAX_VALUE_CHARS)))
}

/// The longest beginning that two texts have in common.
pub fn shared_start<'a>(text: &'a str, other: &str) -> &'a str {
    let shared_bytes = text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    &text[..text.floor_char_boundary(shared_bytes)]
}

/// Joins the first twelve items with commas, and says how many more there are. No items give `none`.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut shown = Vec::new();
    let mut more = 0;
    for item in items {
        if shown.len() < MAX_LISTED_ITEMS {
            shown.push(one_line(&clip(&item.to_string(), MAX_VALUE_CHARS)));
        } else {
            more += 1;
        }
    }

    if shown.is_empty() {
        return "none".into();
    }
    let joined = shown.join(", ");
    if more == 0 { joined } else { format!("{joined} and {more} more") }
}

/// The hint that follows an unknown name: "did you mean …?" if a choice is near it, and otherwise the list of choices.
pub fn suggest<T: AsRef<str>>(wrong: &str, choices: impl IntoIterator<Item = T>) -> String {
    let choices: Vec<T> = choices.into_iter().collect();
    match nearest(wrong, &choices) {
        Some(choice) => format!("did you mean {}?", quote(choice)),
        None => format!("the choices are {}", list(choices.iter().map(AsRef::as_ref))),
    }
}

/// The choice that is most like `wrong`, if it is near enough to be what was meant. The first of equals wins.
pub fn nearest<'a, T: AsRef<str>>(wrong: &str, choices: &'a [T]) -> Option<&'a str> {
    let wrong = clip(wrong, MAX_VALUE_CHARS).to_lowercase();

    let mut best = None;
    let mut best_score = MIN_SIMILARITY;
    for choice in choices {
        let choice = choice.as_ref();
        let score = similarity(&wrong, choice);
        if score > best_score {
            best = Some(choice);
            best_score = score;
        }
    }
    best
}

/// How much `wrong` is like `choice`, from 0 to 1.
fn similarity(wrong: &str, choice: &str) -> f64 {
    // Other tools put a word in front, as in `lora_alpha`, or keep the initials, as in `lr`.
    let has_word_in_front = wrong.ends_with(&format!("_{choice}"));
    let initials: String = choice.split('_').filter_map(|word| word.chars().next()).collect();
    let is_initials = initials.len() > 1 && wrong == initials && !choice.contains('.');

    let score = strsim::jaro_winkler(wrong, choice);
    if has_word_in_front || is_initials { score.max(SIMILARITY_OF_ALIAS) } else { score }
}

/// Quotes text, if necessary, so that a POSIX shell reads it as one word.
pub fn shell_word(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,@+".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// The folder in which Linux has a link to each file that this process has open.
pub const OPEN_FILES: &str = "/proc/self/fd";

/// A path for a message: relative to the current folder if it is inside it, and otherwise as it is. A path through an
/// open folder is shown with that folder's present name.
pub fn display_path(path: &Path) -> String {
    let resolved = through_open_folder(path);
    let path = resolved.as_deref().unwrap_or(path);

    if let Ok(current_folder) = std::env::current_dir()
        && let Ok(relative) = path.strip_prefix(current_folder)
    {
        if relative.as_os_str().is_empty() {
            return ".".into();
        }
        return relative.display().to_string();
    }
    path.display().to_string()
}

/// If `path` leads through a link in [`OPEN_FILES`], the same path with that folder's present name.
fn through_open_folder(path: &Path) -> Option<PathBuf> {
    let mut parts = path.strip_prefix(OPEN_FILES).ok()?.components();
    let descriptor = parts.next()?;
    let folder = Path::new(OPEN_FILES).join(descriptor).read_link().ok()?;
    Some(folder.components().chain(parts).collect())
}

/// A count with its noun, such as `1 row` or `2 rows`.
pub fn plural(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{ending}")
}

/// A count in short form, such as `950` or `4.9M`.
pub fn count(value: usize) -> String {
    for (unit, letter) in [(1e9, "B"), (1e6, "M"), (1e3, "k")] {
        // 999.95 of the unit below would be rounded to 1000.0, so this unit begins there.
        let least = unit - unit / 2e4;
        if value as f64 >= least {
            return format!("{:.1}{letter}", value as f64 / unit);
        }
    }
    value.to_string()
}

/// A size in decimal units, such as `540 MB` or `1.2 GB`.
pub fn bytes(value: u64) -> String {
    let size = value as f64;
    // 999.5 of a unit would be rounded to 1000, so the next unit begins there.
    if size >= 999.5e6 {
        format!("{:.1} GB", size / 1e9)
    } else if size >= 999.5e3 {
        format!("{:.0} MB", size / 1e6)
    } else {
        format!("{:.0} kB", size / 1e3)
    }
}

/// A duration in at most two units, such as `45s`, `1m10s` or `2h05m`.
pub fn duration(time: Duration) -> String {
    let seconds = time.as_secs();
    if seconds < 60 {
        format!("{seconds}s")
    } else if seconds < 3600 {
        format!("{}m{:02}s", seconds / 60, seconds % 60)
    } else {
        format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60)
    }
}

/// A number with about three significant digits, in scientific notation if it is very small or large.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.01..10.0 => format!("{value:.3}"),
        10.0..1000.0 => format!("{value:.1}"),
        _ => format!("{value:.1e}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_become_visible() {
        assert_eq!(printable("a\x1b[2J\u{9b}\u{202e}\r\n東"), "a␛[2J\u{fffd}\u{fffd}␍\n東");
    }

    #[test]
    fn a_near_miss_is_named_and_a_far_one_lists_the_choices() {
        assert_eq!(suggest("lerning_rate", ["seed", "learning_rate"]), "did you mean `learning_rate`?");
        assert_eq!(suggest("lora_alpha", ["r", "alpha"]), "did you mean `alpha`?");
        assert_eq!(suggest("xyz", ["seed", "r"]), "the choices are seed, r");
    }

    #[test]
    fn a_figure_that_rounds_to_a_thousand_takes_the_next_unit() {
        assert_eq!([999, 1000, 999_949, 999_950, 999_960_000].map(count), ["999", "1.0k", "999.9k", "1.0M", "1.0B"]);
        assert_eq!([999_400, 999_600, 999_400_000, 999_600_000].map(bytes), ["999 kB", "1 MB", "999 MB", "1.0 GB"]);
    }

    #[test]
    fn a_shell_reads_a_word_back_unchanged() {
        for word in ["plain", "", "a b", "it's", "$HOME `id` \"x\"\n;*"] {
            let script = format!("printf %s {}", shell_word(word));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, word.as_bytes());
        }
    }
}
