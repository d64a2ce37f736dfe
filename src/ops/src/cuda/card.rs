//! Describes a card, and recognises its errors, in a way that needs no driver.

/// A card as CUDA describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its place among the visible cards.
    pub ordinal: usize,
    pub name: String,
    pub uuid: [u8; 16],
    /// Its compute capability, as major and minor version.
    pub capability: (u32, u32),
    pub total_bytes: u64,
}

/// The compute capability that bf16 and the fused kernels need.
pub const AMPERE: (u32, u32) = (8, 0);

/// Whether an error says that the card's memory is full. candle passes on the driver's and cuBLAS's codes as text.
pub fn is_out_of_memory(error: &candle_core::Error) -> bool {
    let message = error.to_string();
    ["OUT_OF_MEMORY", "ALLOC_FAILED"].iter().any(|code| message.contains(code))
}
