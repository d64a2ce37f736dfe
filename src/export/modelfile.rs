//! Writes the Modelfile with which Ollama imports a GGUF file or a merged model's folder.
//!
//! Ollama does not run a GGUF file's Jinja template, and needs one in Go's syntax. That is made from what the Jinja
//! template writes around each turn, and is kept only if the two agree on a longer conversation.

use std::path::{Path, PathBuf};

use crate::{
    data::{Encoder, message},
    error::Result,
    files::{file_name, is_taken, read_text, write_new},
};

/// What a chat template writes around the turns of a conversation that ends in a user's turn.
struct TurnFormat {
    /// All that comes before the first user's text, if there is no system prompt.
    opening: String,
    /// What comes there if there is one, provided that the template takes it there.
    system_opening: Option<SystemOpening>,
    before_reply: String,
    after_reply: String,
    /// All that comes after the last user's text.
    ending: String,
}

/// What a chat template writes around a system prompt.
struct SystemOpening {
    before: String,
    /// All that comes between it and the first user's text.
    after: String,
}

/// Renders turns with these roles, and returns the text before, between and after their contents.
fn text_around(encoder: &Encoder, roles: &[&str]) -> Option<Vec<String>> {
    // Each content is a marker that no template would write by itself.
    let contents: Vec<_> = (0..roles.len()).map(|index| format!("Zq9Turn{index}StandsHere")).collect();
    let messages = roles.iter().zip(&contents).map(|(role, content)| message(role, content)).collect();
    let text = encoder.conversation_text(messages, None).ok()?;

    let mut pieces = Vec::new();
    let mut rest = text.as_str();
    for content in &contents {
        let (before, after) = rest.split_once(content)?;
        pieces.push(before.to_owned());
        rest = after;
    }
    pieces.push(rest.into());
    Some(pieces)
}

impl TurnFormat {
    /// The format of the encoder's template, if that writes every turn of a role in the same way.
    fn of(encoder: &Encoder) -> Option<Self> {
        let pieces = text_around(encoder, &["user", "assistant", "user", "assistant", "user"])?;
        let [opening, before_reply, after_reply, before_second_reply, after_second_reply, ending] = &pieces[..] else {
            return None;
        };
        let replies_are_alike = before_second_reply == before_reply && after_second_reply == after_reply;
        if !replies_are_alike {
            return None;
        }
        let around_single_turn = text_around(encoder, &["user"])?;
        if around_single_turn != [opening.as_str(), ending.as_str()] {
            return None;
        }

        let system_opening = SystemOpening::of(encoder, &pieces[1..]);
        if system_opening.is_none() && encoder.system_prompt.is_some() {
            return None;
        }
        Some(Self {
            opening: opening.clone(),
            system_opening,
            before_reply: before_reply.clone(),
            after_reply: after_reply.clone(),
            ending: ending.clone(),
        })
    }

    /// The template in Go's syntax. `bos` is a token that Ollama adds by itself.
    fn to_go(&self, bos: &str) -> String {
        let opening = self.opening_in_go(bos);
        let before_reply = print_in_go(&self.before_reply);
        let after_reply = print_in_go(&self.after_reply);
        let ending = print_in_go(&self.ending);

        let lines = [
            &opening,
            "{{- range $index, $turn := .Messages }}",
            "  {{- $last := eq (len (slice $.Messages $index)) 1 }}",
            "  {{- if eq .Role \"user\" }}{{ .Content }}",
            &format!("    {{{{- if $last }}}}{ending}{{{{ else }}}}{before_reply}{{{{ end }}}}"),
            "  {{- else if eq .Role \"assistant\" }}{{ .Content }}",
            &format!("    {{{{- if not $last }}}}{after_reply}{{{{ end }}}}"),
            "  {{- end }}",
            "{{- end }}",
        ];
        lines.join("\n")
    }

    /// The part of the template that writes all that comes before the first user's text.
    fn opening_in_go(&self, bos: &str) -> String {
        let opening = print_in_go(self.opening.strip_prefix(bos).unwrap_or(&self.opening));
        let Some(SystemOpening { before, after }) = &self.system_opening else {
            return opening;
        };

        let before = print_in_go(before.strip_prefix(bos).unwrap_or(before));
        let after = print_in_go(after);
        let lines = [
            "{{- if .System }}",
            &format!("  {before}{{{{ .System }}}}{after}"),
            "{{- else }}",
            &format!("  {opening}"),
            "{{- end }}",
        ];
        lines.join("\n")
    }
}

impl SystemOpening {
    /// `None` unless the template still writes `later_pieces` after the first user's text when there is a system prompt.
    fn of(encoder: &Encoder, later_pieces: &[String]) -> Option<Self> {
        let pieces = text_around(encoder, &["system", "user", "assistant", "user", "assistant", "user"])?;
        match &pieces[..] {
            [before, after, later @ ..] if later == later_pieces => {
                Some(Self { before: before.clone(), after: after.clone() })
            }
            _ => None,
        }
    }
}

/// The action of a Go template that prints `text`.
fn print_in_go(text: &str) -> String {
    // JSON's escapes are Go's too. Each quote is written as `\x22`, so that the text cannot end the Modelfile's string.
    let mut escaped = Vec::new();
    for piece in text.split('"') {
        let json = serde_json::json!(piece).to_string();
        let without_quotes = &json[1..json.len() - 1];
        escaped.push(without_quotes.to_owned());
    }
    format!("{{{{- \"{}\" }}}}", escaped.join(r"\x22"))
}

/// The text of a Modelfile.
#[derive(Clone)]
pub struct Modelfile {
    text: String,
    /// Whether the model has a chat template that could not be put into Go's syntax.
    pub lacks_template: bool,
}

impl Modelfile {
    /// For the GGUF file at `gguf`. `adds_bos` says whether that file asks for a BOS token before every prompt.
    pub fn new(encoder: &Encoder, gguf: &Path, adds_bos: bool) -> Self {
        let bos = if adds_bos { encoder.tokenizer.bos().unwrap_or_default() } else { "" };
        let template = match encoder.template_source() {
            Some(_) => TurnFormat::of(encoder).map(|format| format.to_go(bos)),
            None => Some("{{ .Prompt }}".into()),
        };

        let source = format!("./{}", file_name(gguf));
        let mut text = format!("FROM {}\n", quoted(&source));
        if let Some(template) = &template {
            text += &format!("TEMPLATE {}\n", quoted(template));
        }
        text += &system_and_stops(encoder);
        // Ollama's default penalty would harm a model that was trained to copy from its prompt.
        text += "PARAMETER repeat_penalty 1\n";
        Self { text, lacks_template: template.is_none() }
    }

    /// Writes it beside `gguf`, as `Modelfile`, or else as `NAME.Modelfile`, `NAME.Modelfile-2` and so on. A file with other
    /// contents is never replaced.
    pub fn write_beside(&self, gguf: &Path) -> Result<PathBuf> {
        let mut attempt = 0;
        loop {
            let path = match attempt {
                0 => gguf.with_file_name("Modelfile"),
                1 => gguf.with_extension("Modelfile"),
                _ => gguf.with_extension(format!("Modelfile-{attempt}")),
            };

            // Another export may take the name at any moment. So what is at the path afterwards decides, and a failure
            // to write counts only if the name is still free.
            let write_result = if is_taken(&path) { Ok(()) } else { write_new(&path, &self.text) };
            if self.is_at(&path) {
                return Ok(path);
            }
            if !is_taken(&path) {
                write_result?;
                return Ok(path);
            }
            attempt += 1;
        }
    }

    /// Whether the file at `path` has exactly this text.
    fn is_at(&self, path: &Path) -> bool {
        const MAX_BYTES: u64 = 1 << 24;
        path.is_file() && read_text(path, MAX_BYTES).is_ok_and(|text| text == self.text)
    }
}

/// The text of the Modelfile inside a merged model's folder.
pub fn for_folder(encoder: &Encoder) -> String {
    format!("FROM .\n{}", system_and_stops(encoder))
}

/// The lines that give the system prompt and the stop tokens.
fn system_and_stops(encoder: &Encoder) -> String {
    let mut lines = String::new();
    if let Some(system) = &encoder.system_prompt {
        lines += &format!("SYSTEM {}\n", quoted(system));
    }
    for &id in &encoder.stops {
        let stop = encoder.tokenizer.decode_with_special_tokens(&[id]);
        lines += &format!("PARAMETER stop {}\n", quoted(&stop));
    }
    lines
}

/// Text as a Modelfile's string. That has no escape for three quotes in a row, so a space goes after every second one.
fn quoted(text: &str) -> String {
    let mut inner = String::new();
    for character in text.chars() {
        if character == '"' && inner.ends_with("\"\"") {
            inner.push(' ');
        }
        inner.push(character);
    }
    format!("\"\"\"{inner}\"\"\"")
}
