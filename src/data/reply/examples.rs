//! Small chat templates for tests, one in the manner of each kind of family, with tokenizers that have their markers.

use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::{ReplyParts, markers::pieces};
use crate::{
    data::{Content, Encoder, message, now},
    model::Tokenizer,
    testing::experiment,
};

/// What an example's template writes for a reply `m`, and what it writes to ask for one.
pub struct Example {
    pub name: &'static str,
    reply: &'static str,
    prompt: &'static str,
    /// The markers that are special tokens, and then those that are ordinary ones. Spaces separate them.
    special: &'static str,
    ordinary: &'static str,
    pub has_several_calls: bool,
    pub has_content_beside_calls: bool,
}

const PLAIN: Example = Example {
    name: "",
    reply: "",
    prompt: "<|model|>",
    special: "",
    ordinary: "",
    has_several_calls: true,
    has_content_beside_calls: true,
};

pub const JSON_IN_TAGS: Example = Example {
    name: "JSON in tags",
    reply: r#"<|model|><think>{{ '\n' ~ (m.reasoning_content or '') ~ '\n' }}</think>{{ '\n\n' ~ m.content }}
        {%- for c in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}
        {{- '<tool_call>\n' ~ c.function | tojson ~ '\n</tool_call>' }}{% endfor %}<|done|>"#,
    ordinary: "<think> </think> <tool_call> </tool_call>",
    ..PLAIN
};

pub const PARAMETERS_IN_TAGS: Example = Example {
    name: "parameters in tags",
    reply: r#"<|model|><think>{{ '\n' ~ (m.reasoning_content or '') ~ '\n' }}</think>{{ '\n\n' ~ m.content }}
        {%- for c in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}<call><fn={{ c.function.name }}>
        {%- for key, value in c.function.arguments.items() %}<arg={{ key }}>
        {{- '\n' ~ (value if value is string else value | tojson) ~ '\n</arg>\n' }}{% endfor %}</fn></call>{% endfor %}<|done|>"#,
    prompt: r"<|model|><think>{{ '\n' }}",
    ..PLAIN
};

pub const MARKED_STRINGS: Example = Example {
    name: "marked strings",
    reply: r#"{% macro write(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}
        {%- for key in v | sort %}{{ key }}:{{ write(v[key]) }}{{ ',' if not loop.last }}{% endfor %}}
        {%- elif v is sequence %}[{% for item in v %}{{ write(item) }}{{ ',' if not loop.last }}{% endfor %}]
        {%- else %}{{ v | tojson }}{% endif %}{% endmacro %}<|model|>
        {%- if m.reasoning %}<|side>thought{{ '\n' ~ m.reasoning ~ '\n' }}<side|>{% endif %}
        {%- for c in m.tool_calls or [] %}<|use>call:{{ c.function.name }}{{ write(c.function.arguments) }}<use|>{% endfor %}
        {{- m.content }}{{ '<|wait|>' if m.tool_calls else '<|done|>' }}"#,
    special: "<|q|> <|side> <side|> <|use> <use|> <|wait|>",
    ..PLAIN
};

pub const CHANNELS: Example = Example {
    name: "channels",
    reply: r#"{% if m.thinking %}<|model|><|on|>analysis<|text|>{{ m.thinking }}<|over|>{% endif %}<|model|>
        {%- if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|on|>commentary json<|text|>
        {{- f.arguments | tojson }}<|wait|>{% else %}<|on|>final<|text|>{{ m.content }}<|done|>{% endif %}"#,
    special: "<|on|> <|text|> <|over|> <|wait|>",
    has_several_calls: false,
    has_content_beside_calls: false,
    ..PLAIN
};

pub const THINKING_PARTS: Example = Example {
    name: "thinking parts",
    reply: r#"{% if not m.content and not m.tool_calls %}{{ raise_exception('It is blank.') }}{% endif %}<|model|>
        {%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
        {{- '[MUSE]' ~ part.thinking ~ '[/MUSE]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}
        {%- for c in m.tool_calls or [] %}[USE]{{ c.function.name }}[WITH]{{ c.function.arguments | tojson }}{% endfor %}<|done|>"#,
    special: "[MUSE] [/MUSE] [USE] [WITH]",
    ..PLAIN
};

/// Its template lists the tools, and writes neither calls nor reasoning.
pub const PYTHON_IN_CONTENT: Example = Example {
    name: "Python in the content",
    reply: "<|model|>{{ m.content }}<|done|>",
    prompt: r"<|model|>{{ '<think>' }}",
    special: "<|tool_call_start|> <|tool_call_end|>",
    ..PLAIN
};

pub const BARE_JSON: Example = Example {
    name: "bare JSON",
    reply: r#"<|model|>{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
        {{- {'name': f.name, 'parameters': f.arguments} | tojson }}{% else %}{{ m.content }}{% endif %}<|done|>"#,
    prompt: r"<|model|><think>{{ '\n' }}",
    has_several_calls: false,
    has_content_beside_calls: false,
    ..PLAIN
};

pub const EXAMPLES: [Example; 7] =
    [JSON_IN_TAGS, PARAMETERS_IN_TAGS, MARKED_STRINGS, CHANNELS, THINKING_PARTS, PYTHON_IN_CONTENT, BARE_JSON];

impl Example {
    /// The same, with another text to ask for a reply.
    pub fn with_prompt(self, prompt: &'static str) -> Self {
        Self { prompt, ..self }
    }

    /// An encoder with this template, and with `key=value` overrides.
    pub fn encoder(&self, overrides: &[&str]) -> Encoder {
        let Self { reply, prompt, .. } = self;
        let template = format!(
            "{{{{ tools | tojson if tools }}}}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{reply}\
             {{% else %}}<|{{{{ m.role }}}}|>{{{{ m.content }}}}{{% endif %}}{{% endfor %}}\
             {{% if add_generation_prompt %}}{prompt}{{% endif %}}"
        );
        let special: Vec<_> = ["<|model|>", "<|done|>"].into_iter().chain(self.special.split_whitespace()).collect();
        let ordinary: Vec<_> = self.ordinary.split_whitespace().collect();
        encoder_with(&template, &special, &ordinary, overrides)
    }
}

/// An encoder for a model's own template. Each of its tags that has a bar or only capitals is taken for a special token.
pub fn encoder_for_published(template: &str, overrides: &[&str]) -> Encoder {
    let mut special: Vec<&str> = Vec::new();
    for piece in pieces(template) {
        let is_tag =
            (piece.starts_with('<') && piece.contains(['|', '｜'])) || (piece.starts_with('[') && piece.len() > 4);
        if is_tag && !special.contains(&piece) {
            special.push(piece);
        }
    }
    // Some of LFM2's templates never name the tokens for its calls.
    let is_lfm = template.contains("List of tools");
    let ordinary: &[&str] = if is_lfm { &["<|tool_call_start|>", "<|tool_call_end|>"] } else { &["<tool_call>"] };
    encoder_with(template, &special, ordinary, overrides)
}

fn encoder_with(template: &str, special: &[&str], ordinary: &[&str], overrides: &[&str]) -> Encoder {
    let mut tokenizer = Tokenizer::bytes().unwrap();
    tokenizer.inner.add_tokens(special.iter().map(|&text| AddedToken::from(text, true))).unwrap();
    tokenizer.inner.add_tokens(ordinary.iter().map(|&text| AddedToken::from(text, false))).unwrap();
    tokenizer.size = tokenizer.inner.get_vocab_size(true);
    tokenizer.template = Some(template.into());
    tokenizer.specials.insert("bos_token".into(), "".into());
    Encoder::new(&Arc::new(tokenizer), &experiment("llama", overrides).train, now()).unwrap()
}

/// Two tools, of which the first has an argument of each type.
pub fn tools() -> Value {
    let described = |kind: &str| json!({"type": kind, "description": "Some."});
    let properties = json!({
        "text": described("string"),
        "count": described("integer"),
        "is_late": described("boolean"),
        "items": {"type": "array", "description": "Some.", "items": {"type": "object"}},
        "unit": {"type": "string", "description": "Some.", "enum": ["kg", "lb"]},
    });
    let note = json!({"type": "object", "properties": properties, "required": ["count", "unit"]});
    let nothing = json!({"type": "object", "properties": {}});
    json!([
        {"type": "function", "function": {"name": "note", "description": "Notes.", "parameters": note}},
        {"type": "function", "function": {"name": "get-time", "description": "Tells.", "parameters": nothing}},
    ])
}

/// A prompt and its reply, as they are trained.
pub struct Trained {
    pub prompt: Vec<u32>,
    pub reply: Vec<u32>,
}

/// Encodes a question about [`tools`], and a reply that has these parts.
pub fn trained(encoder: &Encoder, parts: &ReplyParts) -> crate::Result<Trained> {
    let mut reply = message("assistant", &parts.content);
    if !parts.reasoning.is_empty() {
        reply.insert("reasoning_content".into(), parts.reasoning.clone().into());
    }
    if !parts.tool_calls.is_empty() {
        let calls = parts.tool_calls.iter().map(|call| call.to_template_value("call12345"));
        reply.insert("tool_calls".into(), calls.collect());
    }

    let row = Content::Chat { messages: vec![message("user", "Well?"), reply], tools: Some(tools()), first_trained: 0 };
    let encoded = encoder.encode(&row)?;
    let sequence = encoded.sequences().last().unwrap();
    let ids = sequence.ids();
    Ok(Trained { prompt: ids[..sequence.reply().start].into(), reply: ids[sequence.reply()].into() })
}
