//! Writes text as the strings of a Modelfile, which have no escapes, and as those of a Go template inside one.

use std::sync::LazyLock;

use fancy_regex::Regex;

/// Whether Ollama's parser keeps a character. It drops all that Go calls unprintable, such as a no-break space.
fn is_kept(character: char) -> bool {
    static KEPT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{L}\p{M}\p{N}\p{P}\p{S} \t\r\n]").expect("the pattern is valid"));
    KEPT.is_match(&character.to_string()).unwrap_or(false)
}

/// As much of a text as a Modelfile's string can hold. Three quotes in a row could end the string, so a space goes
/// after every second one.
pub fn as_held(text: &str) -> String {
    let mut held = String::new();
    for character in text.chars().filter(|&character| is_kept(character)) {
        if character == '"' && held.ends_with("\"\"") {
            held.push(' ');
        }
        held.push(character);
    }
    held
}

/// Text as a Modelfile's string.
pub fn quoted(text: &str) -> String {
    format!("\"\"\"{}\"\"\"", as_held(text))
}

/// Text as a string in Go, which a Modelfile's string holds without loss.
pub fn go_string(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            // An escaped quote could still be one of three in a row.
            '"' => escaped += r"\x22",
            '\\' | '\t' | '\r' | '\n' => escaped.extend(character.escape_default()),
            _ if is_kept(character) => escaped.push(character),
            _ => escaped += &format!(r"\U{:08x}", u32::from(character)),
        }
    }
    format!("\"{escaped}\"")
}
