//! Puts a chat template into Go's syntax, which is that of a Modelfile's `TEMPLATE`.
//!
//! The Go template is made from what the Jinja template writes around each turn, and is kept only if the two agree on a
//! longer conversation.

use super::syntax::{as_held, go_string};
use crate::{
    data::{Encoder, Frame, TemplateInput, message},
    export::built_in_format::frame_to_apply,
};

/// The encoder's template in Go's syntax, if it can be put into that. `bos` is a token that Ollama adds by itself.
pub fn go_template(encoder: &Encoder, bos: &str) -> Option<String> {
    if encoder.template_source().is_none() {
        // With no chat template, the prompt gets only its frame: the fixed texts that a `prompt_template` puts around
        // a user's message.
        let prompt = "{{ .Prompt }}";
        let Some(Frame(texts)) = frame_to_apply(&encoder.form) else { return Some(prompt.into()) };
        return Some(texts.iter().map(|text| print_in_go(text)).collect::<Vec<_>>().join(prompt));
    }
    Some(TurnFormat::of(encoder)?.to_go(bos, encoder.system_prompt.as_deref()))
}

/// What a chat template writes around the turns of a conversation that ends in a user's turn.
struct TurnFormat {
    /// All that comes before the first user's text, if the conversation brings no system prompt.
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

/// Renders turns with these roles, and returns the text before, between and after their contents. That includes
/// the fixed texts that a `prompt_template` puts around a user's message.
fn text_around(encoder: &Encoder, roles: &[&str]) -> Option<Vec<String>> {
    // Each content is a marker that no template would write by itself.
    let contents: Vec<_> = (0..roles.len()).map(|index| format!("Zq9Turn{index}StandsHere")).collect();
    let mut messages = Vec::new();
    for (&role, content) in roles.iter().zip(&contents) {
        match frame_to_apply(&encoder.form) {
            Some(Frame(texts)) if role == "user" => messages.push(message(role, &texts.join(content))),
            _ => messages.push(message(role, content)),
        }
    }
    let text = encoder.conversation_text(messages, &TemplateInput::default()).ok()?;

    let mut pieces = Vec::new();
    let mut rest = text.as_str();
    for content in &contents {
        let (before, after) = rest.split_once(content)?;
        // The Go template has only one place for each content.
        if after.contains(content) {
            return None;
        }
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

        let after_first_user_text = &pieces[1..];
        let system_opening = SystemOpening::of(encoder, after_first_user_text);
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

    /// The Go template. Go has no test for a list's last item, so `$last` asks whether one message is left from here.
    fn to_go(&self, bos: &str, system_prompt: Option<&str>) -> String {
        let opening = self.opening_in_go(bos, system_prompt);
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
    fn opening_in_go(&self, bos: &str, system_prompt: Option<&str>) -> String {
        let opening = print_in_go(self.opening.strip_prefix(bos).unwrap_or(&self.opening));
        let Some(SystemOpening { before, after }) = &self.system_opening else {
            return opening;
        };

        let before = print_in_go(before.strip_prefix(bos).unwrap_or(before));
        let after = print_in_go(after);

        // A Modelfile's string cannot hold every text, and `as_held` gives what becomes of one there.
        // The Modelfile's `SYSTEM` may lack a part of the system prompt. `opening` has all of it, and then takes its place.
        let condition = match system_prompt {
            Some(system) if as_held(system) != system => {
                format!("{{{{- if and .System (ne .System {}) }}}}", go_string(&as_held(system)))
            }
            _ => "{{- if .System }}".into(),
        };
        let lines = [
            &condition,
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
    format!("{{{{- {} }}}}", go_string(text))
}
