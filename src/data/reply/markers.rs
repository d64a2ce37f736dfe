//! Compares texts with markers, such as `<tool_call>` or `[ARGS]`.

/// The text after a `marker` with which it begins. White space is passed over, since a model is free with that.
pub fn after_marker<'a>(mut text: &'a str, marker: &str) -> Option<&'a str> {
    for letter in marker.chars().filter(|letter| !letter.is_whitespace()) {
        text = text.trim_start().strip_prefix(letter)?;
    }
    Some(text)
}

/// Cuts a text into pieces that no marker ends within: tags such as `<think>` and `[THINK]`, words, and other characters.
pub fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (piece, rest) = text.split_at(length_of_first_piece(text)?);
        text = rest;
        Some(piece)
    })
}

fn length_of_first_piece(text: &str) -> Option<usize> {
    let first = text.chars().next()?;
    let rest = &text[first.len_utf8()..];
    let after_piece = match first {
        '<' => {
            rest.trim_start_matches(|letter: char| !letter.is_whitespace() && !"<>".contains(letter)).strip_prefix('>')
        }
        '[' => rest.trim_start_matches(|letter: char| letter.is_uppercase() || "/_".contains(letter)).strip_prefix(']'),
        _ if first.is_alphanumeric() => Some(rest.trim_start_matches(char::is_alphanumeric)),
        _ => None,
    };
    Some(text.len() - after_piece.unwrap_or(rest).len())
}

/// The whole [`pieces`] with which both texts begin.
pub fn shared_pieces<'a>(text: &'a str, other: &str) -> &'a str {
    let mut length = 0;
    for (piece, other_piece) in pieces(text).zip(pieces(other)) {
        if piece != other_piece {
            break;
        }
        length += piece.len();
    }
    &text[..length]
}

/// Whether more text may follow.
#[derive(Clone, Copy, PartialEq)]
pub enum TextEnd {
    Open,
    Final,
}

/// How the start of a text compares with a marker.
#[derive(Clone, Copy, PartialEq)]
pub enum Match {
    Whole,
    /// The text is too short to tell.
    Undecided,
    None,
}

pub fn match_start(text: &str, marker: &str, end: TextEnd) -> Match {
    if marker.is_empty() {
        Match::None
    } else if text.starts_with(marker) {
        Match::Whole
    } else if end == TextEnd::Open && marker.starts_with(text) {
        Match::Undecided
    } else {
        Match::None
    }
}

/// Where a search for markers has stopped.
pub struct Found {
    /// How many bytes at the text's start are no part of a marker.
    pub plain_bytes: usize,
    /// The index of the marker that follows those, if one is sure to.
    pub marker: Option<usize>,
}

/// Looks for the first place at which one of the `markers` begins, or may begin. Earlier markers are tried first.
pub fn find_marker(text: &str, markers: &[&str], end: TextEnd) -> Found {
    for (plain_bytes, _) in text.char_indices() {
        for (index, marker) in markers.iter().enumerate() {
            match match_start(&text[plain_bytes..], marker, end) {
                Match::Whole => return Found { plain_bytes, marker: Some(index) },
                Match::Undecided => return Found { plain_bytes, marker: None },
                Match::None => {}
            }
        }
    }
    Found { plain_bytes: text.len(), marker: None }
}

/// The white space with which a text begins.
pub fn leading_space(text: &str) -> &str {
    &text[..text.len() - text.trim_start().len()]
}

/// The white space with which a text ends.
pub fn trailing_space(text: &str) -> &str {
    &text[text.trim_end().len()..]
}
