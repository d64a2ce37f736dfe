//! Names the fused kernels, and describes the result of checking one on a card. These types are stored as JSON.

use serde::{Deserialize, Serialize};

/// The operations that are checked, and trusted, together: a forward pass with its backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kernel {
    Matmul,
    Dequantize,
    /// Adding, selecting and copying rows.
    Rows,
    Dropout,
    Lora,
    Norm,
    Rope,
    /// Attention with heads of up to this size.
    Attention64,
    Attention96,
    Attention128,
    Attention256,
    Attention512,
    Activation,
    CrossEntropy,
    /// The loss against a teacher's logits.
    Divergence,
    /// AdamW, and the sums over its buffers.
    Optimizer,
    /// Element-wise products, soft-capping, and gated activations of one projection.
    Gating,
    Convolution,
    /// The recurrence of the gated delta net and of Mamba2.
    Scan,
    /// Routing, and the experts' grouped products.
    Experts,
    /// Writing to the cache, and attention for one new token of each row.
    Decoding,
    /// Picking each row's next token.
    Sampling,
}

impl Kernel {
    pub const ALL: [Self; 22] = [
        Self::Matmul,
        Self::Dequantize,
        Self::Rows,
        Self::Dropout,
        Self::Lora,
        Self::Norm,
        Self::Rope,
        Self::Attention64,
        Self::Attention96,
        Self::Attention128,
        Self::Attention256,
        Self::Attention512,
        Self::Activation,
        Self::CrossEntropy,
        Self::Divergence,
        Self::Optimizer,
        Self::Gating,
        Self::Convolution,
        Self::Scan,
        Self::Experts,
        Self::Decoding,
        Self::Sampling,
    ];
}

/// Its name, which is the same as in JSON.
impl std::fmt::Display for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A kernel, and the result of its check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelCheck {
    pub kernel: Kernel,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// The result of a kernel's check. A `difference` is the largest one from the composed form, relative to that form's
/// largest value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
pub enum Verdict {
    Agrees {
        difference: f32,
    },
    /// The difference is `None` if the kernel gave a value that is not finite.
    Disagrees {
        difference: Option<f32>,
    },
    /// It could not be loaded or launched.
    Fails {
        reason: String,
    },
    /// It faulted, and nothing more will run on the card in this process.
    Crashes {
        reason: String,
    },
    /// It needs more shared memory than this card has, which is no fault of the kernel's.
    Unsupported,
}

impl Verdict {
    /// Whether the kernel is used.
    pub fn agrees(&self) -> bool {
        matches!(self, Self::Agrees { .. })
    }

    /// Whether something is wrong with the kernel.
    pub fn is_fault(&self) -> bool {
        !self.agrees() && *self != Self::Unsupported
    }
}
