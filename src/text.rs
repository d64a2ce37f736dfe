//! Formats text, numbers and paths for people to read.
//!
//! Text from a file or a flag may hold terminal control codes or be very long, so it is made printable and clipped
//! before it goes into a message.

use std::{borrow::Cow, fmt::Display, path::Path, time::Duration};

/// Replaces terminal control codes with visible characters, and tabs with spaces. Line breaks stay.
pub fn printable(text: &str) -> Cow<'_, str> {
    let replacement = |c: char| match c {
        '\n' => c,
        '\t' => ' ',
        '\0'..='\x1f' => char::from_u32(0x2400 + c as u32).unwrap_or('\u{fffd}'),
        // C1 controls, and the marks that reorder a line.
        '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => '\u{fffd}',
        _ => c,
    };
    if text.chars().all(|c| replacement(c) == c) { text.into() } else { text.chars().map(replacement).collect() }
}

/// Makes text [`printable`], and replaces each line break with `↵`.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', "↵")
}

/// The first `max_chars` characters, with an ellipsis if there were more.
pub fn clip(text: &str, max_chars: usize) -> Cow<'_, str> {
    text.char_indices().nth(max_chars).map_or(text.into(), |(end, _)| format!("{}…", &text[..end]).into())
}

/// A user's value for a message: in backticks, on one line, and clipped to 100 characters.
pub fn quote(text: &str) -> String {
    format!("`{}`", one_line(&clip(text, 100)))
}

/// Joins the first twelve items with commas, and says how many more there are. No items give `none`.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(12).map(|item| one_line(&clip(&item.to_string(), 100))).collect();
    match items.count() {
        0 if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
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
    let wrong = clip(wrong, 100).to_lowercase();
    // Other tools put a word in front, as in `lora_alpha`, or keep the initials, as in `lr`.
    let similarity = |choice: &str| {
        let initials: String = choice.split('_').filter_map(|word| word.chars().next()).collect();
        let is_alias =
            wrong.ends_with(&format!("_{choice}")) || initials.len() > 1 && wrong == initials && !choice.contains('.');
        strsim::jaro_winkler(&wrong, choice).max(if is_alias { 0.9 } else { 0.0 })
    };
    let scored = choices.iter().map(|choice| (similarity(choice.as_ref()), choice.as_ref()));
    scored.rev().max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.85).map(|(_, choice)| choice)
}

/// Quotes text, if necessary, so that a POSIX shell reads it as one word.
pub fn shell_word(word: &str) -> String {
    let plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,@+".contains(c));
    if plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// The folder in which Linux has a link to each file that this process has open.
pub const OPEN_FILES: &str = "/proc/self/fd";

/// A path for a message: relative to the current folder if it is inside it, and otherwise as it is. A path through an
/// open folder is shown with that folder's present name.
pub fn display_path(path: &Path) -> String {
    let named = path.strip_prefix(OPEN_FILES).ok().and_then(|rest| {
        let mut parts = rest.components();
        let folder = Path::new(OPEN_FILES).join(parts.next()?).read_link().ok()?;
        Some(folder.components().chain(parts).collect::<std::path::PathBuf>())
    });
    let path = named.as_deref().unwrap_or(path);
    let inside = std::env::current_dir().ok().and_then(|here| path.strip_prefix(here).ok());
    inside.map_or(path, |rest| if rest.as_os_str().is_empty() { Path::new(".") } else { rest }).display().to_string()
}

/// A count with its noun, such as `1 row` or `2 rows`.
pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A count in short form, such as `950` or `4.9M`.
pub fn count(value: usize) -> String {
    // What would be rounded to 1000.0 of one unit takes the next.
    let unit = [(1e9, "B"), (1e6, "M"), (1e3, "k")].into_iter().find(|(size, _)| value as f64 >= size - size / 2e4);
    unit.map_or(value.to_string(), |(size, letter)| format!("{:.1}{letter}", value as f64 / size))
}

/// A size in decimal units, such as `540 MB` or `1.2 GB`.
pub fn bytes(value: u64) -> String {
    match value as f64 {
        size if size >= 999.5e6 => format!("{:.1} GB", size / 1e9),
        size if size >= 999.5e3 => format!("{:.0} MB", size / 1e6),
        size => format!("{:.0} kB", size / 1e3),
    }
}

/// A duration in at most two units, such as `45s`, `1m10s` or `2h05m`.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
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
