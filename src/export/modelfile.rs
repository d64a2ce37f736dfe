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
#[derive(PartialEq)]
struct TurnFormat {
    /// All that comes before the first user's text, if there is no system prompt.
    opening: String,
    /// What comes before a system prompt, and between it and the first user's text, if the template takes one there.
    around_system: Option<[String; 2]>,
    before_reply: String,
    after_reply: String,
    /// All that comes after the last user's text.
    ending: String,
}

/// Renders turns with these roles, and returns the text before, between and after their contents.
fn text_around(encoder: &Encoder, roles: &[&str]) -> Option<Vec<String>> {
    let contents: Vec<_> = (0..roles.len()).map(|index| format!("Zq9Turn{index}StandsHere")).collect();
    let messages = roles.iter().zip(&contents).map(|(role, content)| message(role, content)).collect();
    let text = encoder.conversation_text(messages, None).ok()?;
    let (mut pieces, mut rest) = (Vec::new(), text.as_str());
    for content in &contents {
        let (before, after) = rest.split_once(content)?;
        pieces.push(before.to_owned());
        rest = after;
    }
    pieces.push(rest.into());
    Some(pieces)
}

impl TurnFormat {
    fn of(encoder: &Encoder) -> Option<Self> {
        let turns = ["user", "assistant", "user", "assistant", "user"];
        let [opening, before_reply, after_reply, _, _, ending] = text_around(encoder, &turns)?.try_into().ok()?;
        let middle = [&before_reply, &after_reply, &before_reply, &after_reply, &ending];
        let with_system = text_around(encoder, &[&["system"][..], &turns].concat());
        let with_system = with_system.filter(|pieces| pieces[2..].iter().eq(middle));
        let is_regular = text_around(encoder, &turns)?[1..].iter().eq(middle)
            && text_around(encoder, &turns[..1])?.iter().eq([&opening, &ending])
            && (with_system.is_some() || encoder.system_prompt.is_none());
        let around_system = with_system.map(|pieces| [pieces[0].clone(), pieces[1].clone()]);
        is_regular.then_some(Self { opening, around_system, before_reply, after_reply, ending })
    }

    /// The template in Go's syntax. `bos` is a token that Ollama adds by itself.
    fn to_go(&self, bos: &str) -> String {
        // JSON's escapes are Go's too. Without quotes of its own, the text cannot end the Modelfile's string.
        let print = |text: &str| {
            let pieces = text.split('"').map(|piece| serde_json::json!(piece).to_string());
            let inner: Vec<_> = pieces.map(|piece| piece[1..piece.len() - 1].to_owned()).collect();
            format!("{{{{- \"{}\" }}}}", inner.join(r"\x22"))
        };
        let first = |text: &str| print(text.strip_prefix(bos).unwrap_or(text));
        let opening = match &self.around_system {
            Some([before, after]) => format!(
                "{{{{- if .System }}}}\n  {}{{{{ .System }}}}{}\n{{{{- else }}}}\n  {}\n{{{{- end }}}}",
                first(before),
                print(after),
                first(&self.opening)
            ),
            None => first(&self.opening),
        };
        let [before_reply, after_reply, ending] =
            [&self.before_reply, &self.after_reply, &self.ending].map(|text| print(text));
        [
            &opening,
            "{{- range $index, $turn := .Messages }}",
            "  {{- $last := eq (len (slice $.Messages $index)) 1 }}",
            "  {{- if eq .Role \"user\" }}{{ .Content }}",
            &format!("    {{{{- if $last }}}}{ending}{{{{ else }}}}{before_reply}{{{{ end }}}}"),
            "  {{- else if eq .Role \"assistant\" }}{{ .Content }}",
            &format!("    {{{{- if not $last }}}}{after_reply}{{{{ end }}}}"),
            "  {{- end }}",
            "{{- end }}",
        ]
        .join("\n")
    }
}

/// The text of a Modelfile.
pub struct Modelfile {
    text: String,
    /// Whether the model has a chat template that could not be put into Go's syntax.
    pub lacks_template: bool,
}

impl Modelfile {
    /// For the GGUF file at `gguf`. `adds_bos` says whether that file asks for a BOS token before every prompt.
    pub fn new(encoder: &Encoder, gguf: &Path, adds_bos: bool) -> Self {
        let bos = encoder.tokenizer.bos().filter(|_| adds_bos).unwrap_or_default();
        let template = match encoder.template_source() {
            Some(_) => TurnFormat::of(encoder).map(|format| format.to_go(bos)),
            None => Some("{{ .Prompt }}".into()),
        };
        let mut text = format!("FROM {}\n", quoted(&format!("./{}", file_name(gguf))));
        text.extend(template.iter().map(|template| format!("TEMPLATE {}\n", quoted(template))));
        text += &system_and_stops(encoder);
        // Ollama's default penalty would harm a model that was trained to copy from its prompt.
        text += "PARAMETER repeat_penalty 1\n";
        Self { text, lacks_template: template.is_none() }
    }

    /// Writes it beside `gguf`, as `Modelfile`, or else as `NAME.Modelfile`, `NAME.Modelfile-2` and so on. A file with other
    /// contents is never replaced.
    pub fn write_beside(&self, gguf: &Path) -> Result<PathBuf> {
        let endings = std::iter::once("Modelfile".into()).chain((2..).map(|number| format!("Modelfile-{number}")));
        let mut paths = std::iter::once(gguf.with_file_name("Modelfile"))
            .chain(endings.map(|ending: String| gguf.with_extension(ending)));
        loop {
            let path = paths.next().unwrap_or_default();
            // Another export may take the name at any moment.
            let written = if is_taken(&path) { Ok(()) } else { write_new(&path, &self.text) };
            if path.is_file() && read_text(&path, 1 << 24).is_ok_and(|text| text == self.text) {
                return Ok(path);
            }
            if !is_taken(&path) {
                return written.map(|()| path);
            }
        }
    }
}

/// The text of the Modelfile inside a merged model's folder.
pub fn for_folder(encoder: &Encoder) -> String {
    format!("FROM .\n{}", system_and_stops(encoder))
}

/// The lines that give the system prompt and the stop tokens.
fn system_and_stops(encoder: &Encoder) -> String {
    let system = encoder.system_prompt.iter().map(|system| format!("SYSTEM {}\n", quoted(system)));
    let stop = |&id: &u32| format!("PARAMETER stop {}\n", quoted(&encoder.tokenizer.decode_with_special_tokens(&[id])));
    system.chain(encoder.stops.iter().map(stop)).collect()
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
