//! The pieces that views are drawn with: the painter, charts, sliders, and the measuring and wrapping of text.

pub mod chart;
mod painter;
pub mod slider;
pub mod text;

pub use painter::{PANE_FRAME_WIDTH, Painter, below, block_glyph, row};
pub use text::Spans;
