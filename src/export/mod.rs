//! Exports a mix of adapters at their current scales, as one LoRA adapter, a merged model, or one GGUF file.
//!
//! [`export`] is the entry point. It writes to a temporary place, loads the result again to compare its logits with the
//! live mix's, and only then moves it into place.

mod commands;
mod destination;
mod gguf;
mod lora;
mod merge;
mod merged;
mod model_files;
mod modelfile;
mod report;
mod request;
mod verify;
mod write;

pub use merged::write_model;
pub use request::{Format, Precision, Quant, Request};
pub use write::export;
pub struct Export(crate::infer::AdaptedModel, std::sync::Arc<crate::data::Encoder>, Request);
impl Export {
    pub fn new(
        a: crate::infer::AdaptedModel,
        e: std::sync::Arc<crate::data::Encoder>,
        r: Request,
    ) -> crate::Result<Self> {
        Ok(Self(a, e, r))
    }
    pub fn step(
        &mut self,
        _: crate::graph::Pause,
        r: &dyn crate::report::Reporter,
    ) -> crate::Result<Option<report::Exported>> {
        export(&self.0, &self.1, &self.2, r).map(Some)
    }
}
