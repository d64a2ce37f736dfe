//! Chooses how Ollama prompts Gemma 4, for which it ignores any template.
//!
//! It has a renderer for the small models and one for the large ones, and would choose by the model's name or size. It
//! also turns thinking on if the model's parser can read thoughts. So the Modelfile names both.

use super::{Modelfile, NO_PARSER, syntax::as_held};
use crate::{
    data::{Encoder, TemplateInput, message},
    export::built_in_format::frame_to_apply,
};

/// The conversation on which the prompts are compared, after any system prompt.
const TURNS: [(&str, &str); 3] = [("user", "Why?"), ("assistant", "Because."), ("user", "How?")];

/// One way in which Ollama can build the prompts.
struct Renderer {
    name: &'static str,
    parser_line: &'static str,
    /// What it puts before any system prompt. With this, there is always a system turn.
    thinking_switch: &'static str,
    /// What it puts after the opening of the reply.
    reply_start: &'static str,
}

const RENDERERS: [Renderer; 3] = [
    Renderer { name: "gemma4-small", parser_line: NO_PARSER, thinking_switch: "", reply_start: "" },
    Renderer {
        name: "gemma4-large",
        parser_line: NO_PARSER,
        thinking_switch: "",
        reply_start: "<|channel>thought\n<channel|>",
    },
    // With thinking, the two renderers agree.
    Renderer { name: "gemma4-small", parser_line: "PARSER gemma4\n", thinking_switch: "<|think|>\n", reply_start: "" },
];

impl Renderer {
    /// Its prompt for [`TURNS`].
    fn prompt(&self, system: Option<&str>) -> String {
        let mut text = String::from("<bos>");
        if system.is_some() || !self.thinking_switch.is_empty() {
            let system = system.unwrap_or_default().trim();
            text += &format!("<|turn>system\n{}{system}<turn|>\n", self.thinking_switch);
        }

        for (role, content) in TURNS {
            let role = if role == "assistant" { "model" } else { role };
            text += &format!("<|turn>{role}\n{content}<turn|>\n");
        }
        text + "<|turn>model\n" + self.reply_start
    }
}

/// The part of a Modelfile that names the renderer whose prompts are the encoder's.
pub fn renderer_lines(encoder: &Encoder) -> Modelfile {
    let messages = TURNS.iter().map(|(role, content)| message(role, content)).collect();
    let wanted = encoder.conversation_text(messages, &TemplateInput::default()).ok();
    let system = encoder.system_prompt.as_deref().map(as_held);

    for renderer in &RENDERERS {
        if Some(renderer.prompt(system.as_deref())) == wanted {
            let text = format!("RENDERER {}\n{}", renderer.name, renderer.parser_line);
            let cannot_frame =
                "Ollama cannot put a message into the form of `prompt_template` for Gemma 4, so its clients must.";
            let problem = frame_to_apply(&encoder.form).map(|_| cannot_frame);
            return Modelfile { text, problem };
        }
    }

    // A renderer that does not exist makes Ollama refuse a conversation, where any other would garble it.
    let text =
        format!("# Ollama cannot build this model's prompts, so only raw requests work.\nRENDERER none\n{NO_PARSER}");
    let problem = "Ollama ignores every template for Gemma 4, and its own prompts are not those that this model was \
                   trained on. So its Modelfile allows only requests with `raw: true`: use llama.cpp.";
    Modelfile { text, problem: Some(problem) }
}
