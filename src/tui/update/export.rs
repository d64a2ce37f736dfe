//! Handles the steps of an export: choosing a format, typing a path, and giving the worker the task.

use std::path::PathBuf;

use super::context::Update;
use crate::{
    engine::protocol::{Command, Task},
    error::{Result, input_error},
    export::{Format, Request},
    tui::{
        dialog::{Dialog, DialogAction, PickerItem},
        message::Effect,
        state::State,
    },
};

impl Update<'_> {
    /// Offers the formats that can hold the mix.
    pub(super) fn pick_export_format(&mut self) {
        let picker = if is_plain_lora(self.state) {
            let formats = [Format::Peft, Format::Merged, Format::GgufAdapter, Format::Gguf];
            format_picker("Export the mix as", &formats)
        } else {
            format_picker("This mix is not a plain LoRA, so it exports only as", &[Format::Merged, Format::Gguf])
        };
        self.show_dialog(picker);
    }

    pub(super) fn resolve_export_path(&mut self, format: Format, typed: &str) -> Result<()> {
        if typed.is_empty() {
            return Err(input_error!("type a path"));
        }
        self.effects.push(Effect::ResolveExportPath(format, typed.into()));
        Ok(())
    }

    /// Asks the worker to export the mix to `out`, which is an absolute path.
    pub(super) fn export(&mut self, format: Format, out: PathBuf) {
        let request = Request { format, out, dtype: None, quant: None, force: false };
        self.send(Command::Task(Task::Export(request)));
    }
}

/// Whether every loaded adapter that changes the model's output is a plain LoRA.
fn is_plain_lora(state: &State) -> bool {
    let changes_output = |adapter: &str| state.mixer_state.mix.active().any(|(name, _)| name == adapter);
    state.worker.adapters.iter().all(|adapter| adapter.is_plain || !changes_output(&adapter.name))
}

fn format_picker(title: &'static str, formats: &[Format]) -> Dialog {
    let items = formats.iter().copied().map(format_item).collect();
    Dialog::picker(title, items, None)
}

fn format_item(format: Format) -> PickerItem {
    let export = DialogAction::Export(format);
    match format {
        Format::Peft => PickerItem::new("peft", "one LoRA, for PEFT and vLLM", export),
        Format::Merged => PickerItem::new("merged", "a whole model, for transformers and vLLM", export),
        Format::GgufAdapter => {
            PickerItem::new("gguf-adapter", "one LoRA, for llama.cpp with the base's GGUF file", export)
        }
        Format::Gguf => PickerItem::new("gguf", "a whole model in one file (q8_0), for llama.cpp and Ollama", export),
    }
}
