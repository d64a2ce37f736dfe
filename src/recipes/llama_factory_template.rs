//! Reads a recipe's `template`, which names one of LLaMA-Factory's own prompt formats.
//!
//! Those are not the models' chat templates: they have other system prompts, and treat thoughts in their own way. So the
//! markers of the usual ones are listed here, and are put before one Jinja template that writes any of them.

use std::fmt::Write;

use serde_json::json;

use super::{
    import::{Import, TEMPLATE_FILE},
    loaded::Loaded,
    section::Given,
};
use crate::{config::ObjectiveName, text::quote};

const TURNS: &str = include_str!("llama_factory_turns.jinja");

/// What is written before and after a text.
#[derive(Clone, Copy, PartialEq)]
struct Around(&'static str, &'static str);

const NOTHING: Around = Around("", "");

/// The markers with which a template writes a conversation.
#[derive(Clone, Copy, PartialEq)]
struct Format {
    has_bos: bool,
    system: Around,
    /// Whether the system prompt is the start of the first user message.
    is_system_in_user: bool,
    /// Its end also opens the reply.
    user: Around,
    /// The token that ends a reply, if that is not the tokenizer's EOS.
    stop: Option<&'static str>,
    /// What separates a reply's stop token from the next turn.
    after_stop: &'static str,
    /// If it has this, a reply without a thought gets an empty one.
    thought: Around,
}

const CHATML: Format = Format {
    has_bos: false,
    system: Around("<|im_start|>system\n", "<|im_end|>\n"),
    is_system_in_user: false,
    user: Around("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"),
    stop: Some("<|im_end|>"),
    after_stop: "\n",
    thought: NOTHING,
};
const EMPTY: Format = Format { system: NOTHING, user: NOTHING, stop: Some(""), after_stop: "", ..CHATML };
const THINK: Around = Around("<think>\n", "\n</think>\n\n");
const QWEN3: Format = Format { thought: THINK, ..CHATML };
const DEEPSEEK_R1: Format =
    Format { has_bos: true, user: Around("<｜User｜>", "<｜Assistant｜>"), stop: None, thought: THINK, ..EMPTY };
const LLAMA3: Format = Format {
    has_bos: true,
    system: Around("<|start_header_id|>system<|end_header_id|>\n\n", "<|eot_id|>"),
    user: Around(
        "<|start_header_id|>user<|end_header_id|>\n\n",
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    stop: Some("<|eot_id|>"),
    ..EMPTY
};
const GEMMA: Format = Format {
    has_bos: true,
    system: Around("", "\n\n"),
    is_system_in_user: true,
    user: Around("<start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n"),
    stop: Some("<end_of_turn>"),
    ..CHATML
};
const GEMMA4: Format = Format {
    has_bos: true,
    system: Around("<|turn>system\n<|think|>", "<turn|>\n"),
    user: Around("<|turn>user\n", "<turn|>\n<|turn>model\n"),
    stop: Some("<turn|>"),
    thought: Around("<|channel>thought\n", "<channel|>"),
    ..CHATML
};
const GRANITE: Format = Format {
    system: Around("<|start_of_role|>system<|end_of_role|>", "<|end_of_text|>\n"),
    user: Around("<|start_of_role|>user<|end_of_role|>", "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"),
    stop: Some("<|end_of_text|>"),
    ..CHATML
};
const MINISTRAL: Format = Format { user: Around("[INST]", "[/INST]"), stop: None, after_stop: "", ..GEMMA };
const MISTRAL_SMALL: Format =
    Format { system: Around("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"), is_system_in_user: false, ..MINISTRAL };
const PHI: Format = Format {
    system: Around("<|system|>\n", "<|end|>\n"),
    user: Around("<|user|>\n", "<|end|>\n<|assistant|>\n"),
    stop: Some("<|end|>"),
    ..CHATML
};
const PHI4: Format = Format {
    system: Around("<|im_start|>system<|im_sep|>", "<|im_end|>"),
    user: Around("<|im_start|>user<|im_sep|>", "<|im_end|><|im_start|>assistant<|im_sep|>"),
    after_stop: "",
    ..CHATML
};
const PHI4_MINI: Format = Format {
    system: Around("<|system|>", "<|end|>"),
    user: Around("<|user|>", "<|end|><|assistant|>"),
    after_stop: "",
    ..PHI
};

/// The names of templates, separated by spaces, with their format and their default system prompt.
const TEMPLATES: [(&str, Format, &str); 18] = [
    ("chatml qwen3_nothink qwen3_vl_nothink qwen3_5_nothink smollm", CHATML, ""),
    ("qwen", CHATML, "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    ("qwen2_vl", CHATML, "You are a helpful assistant."),
    ("lfm2", CHATML, "You are a helpful AI assistant."),
    ("smollm2", CHATML, "You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
    ("qwen3 qwen3_vl qwen3_5 qwen3_6", QWEN3, ""),
    ("deepseekr1", DEEPSEEK_R1, ""),
    ("llama3", LLAMA3, ""),
    ("gemma gemma3", GEMMA, ""),
    ("gemma4 gemma4n", GEMMA4, "You are a helpful assistant."),
    ("granite3", GRANITE, ""),
    ("granite4", GRANITE, "You are Granite, developed by IBM. You are a helpful AI assistant."),
    ("ministral ministral3", MINISTRAL, ""),
    ("mistral_small", MISTRAL_SMALL, ""),
    ("phi", PHI, ""),
    ("phi4", PHI4, ""),
    ("phi4_mini", PHI4_MINI, ""),
    ("empty", EMPTY, ""),
];

/// A recipe's `template`.
pub struct Template {
    given: Given,
    /// `None` if it is not listed here.
    format: Option<Format>,
    default_system: &'static str,
}

impl Template {
    pub fn take_from(import: &mut Import) -> Self {
        let given = import.take("template");
        for (names, format, default_system) in TEMPLATES {
            if names.split(' ').any(|name| given.text() == Some(name)) {
                return Self { given, format: Some(format), default_system };
            }
        }
        Self { given, format: None, default_system: "" }
    }

    /// Plain text takes only its last token from the template.
    pub fn set_for_text(&self, import: &mut Import) {
        let stop = match self.format {
            // LLaMA-Factory makes this one exception: a text does not end with Llama 3's end of a turn.
            Some(LLAMA3) => Some("<|end_of_text|>"),
            Some(EMPTY) | None => None,
            Some(format) => format.stop,
        };
        match stop {
            Some(token) => import.set(&self.given, "eos_token", token),
            None => import.not_needed(&self.given, "plain text has no template"),
        }
    }

    /// Sets the chat template and the system prompt of rows that have no tools.
    pub fn set_for_prompts(&self, import: &mut Import, objective: ObjectiveName) {
        let Some(format) = self.format else {
            self.set_models_own(import);
            return;
        };
        self.set_system_prompt(import);

        // ChatML is built in, so it needs no template file.
        if format == CHATML {
            import.set(&self.given, "chat_template", "chatml");
        } else {
            import.template = Some(format.jinja(objective));
            import.set(&self.given, "chat_template", TEMPLATE_FILE);
        }

        let thinking = import.take("enable_thinking");
        if format.thought == NOTHING {
            import.not_needed(&thinking, "the template has no thoughts");
        } else if import.recipe.is_null("enable_thinking") {
            // A null is a third setting, apart from true and false. Our template has only those two.
            import.not_supported(&thinking, "the empty thought of a reply that has none is trained too");
        } else if thinking.is_present() {
            import.set(&thinking, "template_args", json!({"enable_thinking": thinking.is_true()}));
        }
    }

    /// Leaves the rows to the model's own chat template.
    pub fn set_models_own(&self, import: &mut Import) {
        self.set_system_prompt(import);
        let what_happens = "the model's own template is used, whose markers, tools and system prompt may be others";
        import.not_supported(&self.given, what_happens);

        let thinking = import.take("enable_thinking");
        if let Some(value) = &thinking.value {
            import.set(&thinking, "template_args", json!({"enable_thinking": value}));
        }
    }

    fn set_system_prompt(&self, import: &mut Import) {
        let given = import.take("default_system");
        match given.text().unwrap_or(self.default_system) {
            "" => import.not_needed(&given, "it is empty"),
            prompt => import.set(&given, "system_prompt", prompt),
        }
    }

    /// Reports a stop token that LLaMA-Factory would add to the tokenizer.
    pub fn report_missing_stop(&self, import: &mut Import, loaded: &Loaded) {
        let Some(stop) = self.format.and_then(|format| format.stop) else { return };
        if !stop.is_empty() && loaded.token_id(Some(stop)).is_none() {
            let what_happens = format!("the tokenizer lacks {}; list the markers in `special_tokens`", quote(stop));
            import.not_supported(&self.given, what_happens);
        }
    }
}

impl Format {
    /// The source of a chat template that writes this format.
    fn jinja(self, objective: ObjectiveName) -> String {
        let Around(system_start, system_end) = self.system;
        let Around(user_start, user_end) = self.user;
        let Around(thought_start, thought_end) = self.thought;
        let variables = [
            ("has_bos", json!(self.has_bos)),
            ("system_start", json!(system_start)),
            ("system_end", json!(system_end)),
            ("is_system_in_user", json!(self.is_system_in_user)),
            ("user_start", json!(user_start)),
            ("user_end", json!(user_end)),
            ("thought_start", json!(thought_start)),
            ("thought_end", json!(thought_end)),
            // The turns before a pair lose their thoughts, and get no empty ones.
            ("is_for_pairs", json!(objective.takes_pairs())),
        ];

        // Writing to a string cannot fail.
        let mut source = String::new();
        for (name, value) in variables {
            let _ = writeln!(source, "{{%- set {name} = {value} -%}}");
        }
        let stop = self.stop.map_or("eos_token".into(), |stop| json!(stop).to_string());
        let _ = writeln!(source, "{{%- set reply_end = {stop} ~ {} -%}}", json!(self.after_stop));
        source + "\n" + TURNS
    }
}
