//! The recurrence that the gated delta net and Mamba2 share, and the formulas by which every backend takes it in chunks.
//!
//! Each value head has an f32 state S of `[key size, value size]`. A token has a query q, a key k, a value v, a
//! log-decay g ≤ 0 and a strength β, and gives the output y:
//!
//! ```text
//! S ← eᵍ·S      r = v − Sᵀk (the delta rule), or r = v (Mamba2)      S ← S + β·k·rᵀ      y = Sᵀq + skip·v
//! ```
//!
//! A chunk is some neighbouring tokens, which take the state from S₀ to S₁. Q, K, V, R and Y have a row for each of
//! them, and a vector such as β times a matrix scales its rows. ⊙ multiplies element by element, and dZ is the gradient
//! of Z.
//!
//! Let G be the running sum of g within the chunk, γ = eᴳ, Γᵢⱼ = e^(Gᵢ − Gⱼ) and eⱼ = e^(G_last − Gⱼ). Let M be the
//! lower triangle of Q·Kᵀ ⊙ Γ, and N that of K·Kᵀ ⊙ Γ without its diagonal. Mamba2 has none of the terms in [ ].
//!
//! ```text
//! R = V [− γ·K·S₀ − N·U], U = β·R      Y = γ·Q·S₀ + M·U      S₁ = γ_last·S₀ + Kᵀ·e·U
//! ```
//!
//! The queries, and under the delta rule the keys below them, read the state in the same way. They are called the
//! readers X, and M with N below it the scores. With the gradients dY and dS₁, the backward pass is
//!
//! ```text
//! T = e·K·dS₁      W = Mᵀ·dY + T [− Nᵀ·β·W]      dV = β·W + skip·dY      dβ = Σ W ⊙ R
//! D = dY [with −β·W below it]      P = D·Uᵀ ⊙ Γ, on the scores' triangles
//! dX = γ·D·S₀ᵀ + P·K      dK += Pᵀ·X + e·U·dS₁ᵀ      dS₀ = γ_last·dS₁ + Xᵀ·γ·D
//! dGᵢ = Σ row i of (D ⊙ γ·X·S₀) + Σ row i − Σ column i of (D·Uᵀ ⊙ scores)
//! dgₜ = Σ_{i ≥ t} dGᵢ + Σ_{j < t} Uⱼ·Tⱼ + γ_last·⟨dS₁, S₀⟩
//! ```
//!
//! The forward pass keeps no state. The backward pass computes one for each chunk again. Each row of a packed batch
//! begins with the state that its stem or the shared prefix ends with, which `crate::packing` describes.

use candle_core::Tensor;

/// The heads of a recurrent layer, and its rule.
#[derive(Clone, Copy, Debug)]
pub struct ScanHeads {
    /// The number of query and key heads. Each serves `value / key` neighbouring value heads.
    pub key: usize,
    /// The number of value heads.
    pub value: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Whether a token writes only what the state does not already give for its key.
    pub is_delta_rule: bool,
}

impl ScanHeads {
    /// How many value heads share each key head.
    pub(crate) fn group(self) -> usize {
        self.value / self.key
    }

    /// The shape of the state of one row.
    pub fn state_shape(self) -> (usize, usize, usize) {
        (self.value, self.key_size, self.value_size)
    }
}

/// What a scan reads.
#[derive(Clone)]
pub struct Scan {
    pub heads: ScanHeads,
    /// q and k as `[tokens, key heads · key size]`, v as `[tokens, value heads · value size]`, and then g and β as
    /// `[tokens, value heads]` in f32. The gradients come in the same order.
    pub inputs: [Tensor; 5],
    /// For each value head, the frozen f32 factor by which v is added to y.
    pub skip: Option<Tensor>,
}

/// The frozen weights that turn a projection a into a step Δ = clamp(softplus(a + bias)) and a log-decay g = −e^log_rate·Δ.
#[derive(Clone)]
pub struct StepWeights {
    /// `[value heads]` in f32, as is the bias.
    pub log_rate: Tensor,
    pub bias: Tensor,
    /// The least and the greatest step.
    pub limits: (f32, f32),
}
