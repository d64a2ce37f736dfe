//! The trials of the kernels that multiply matrices. `trials` says what a trial is.
//!
//! Sizes are drawn from ranges, so as to take a kernel's loops round more than once and end in a part of a tile. With
//! `is_aligned` a width is a multiple of 8, and otherwise it is odd.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::inputs::Trial;
use crate::{
    Mask, Matrix, Noise, Packing, Quantization,
    lora::{LoraExpansion, LoraGradient, LoraProjection, LoraTerm},
    random::Key,
};

/// A factor of `[width, rank]`, with the other operands of its three products.
struct LoraOperands {
    x: Tensor,
    /// `[tokens, rank]`, whereas `x` is `[tokens, width]`.
    u: Tensor,
    factor: Tensor,
    mask: Option<Mask>,
    /// What the factor's gradient is added to.
    sum: Tensor,
}

impl LoraOperands {
    fn projection(&self) -> LoraProjection<'_> {
        LoraProjection { x: &self.x, mask: self.mask.as_ref(), factor: &self.factor, scale: 0.5 }
    }

    fn term(&self) -> LoraTerm<'_> {
        LoraTerm { u: &self.u, factor: &self.factor, mask: self.mask.as_ref() }
    }

    fn gradient(&self) -> LoraGradient<'_> {
        LoraGradient { x: &self.x, mask: self.mask.as_ref(), u: &self.u, sum: self.sum.clone() }
    }
}

impl Trial<'_> {
    pub fn matmul(&mut self, is_aligned: bool) -> Result<()> {
        let m = if is_aligned { self.between(5, 40) } else { self.between(1, 4) };
        let k = self.width(1, 900, is_aligned);
        let n = self.width(1, 150, is_aligned);
        let by_rows = self.matrix(m, k)?;
        let by_columns = self.matrix(k, m)?.t()?;
        self.products_with(&by_rows, n, DType::BF16)?;
        self.products_with(&by_columns, n, DType::F32)?;

        self.head_products(is_aligned)
    }

    /// Multiplies `a` by two matrices of `n` columns: one that is `stored` by rows, and one in f16 by columns.
    fn products_with(&mut self, a: &Tensor, n: usize, stored: DType) -> Result<()> {
        let (m, k) = a.dims2()?;
        let by_rows = self.floats(k, n)?.to_dtype(stored)?;
        let by_columns = self.floats(n, k)?.to_dtype(DType::F16)?.t()?;

        for b in [Matrix::Dense(by_rows), Matrix::Dense(by_columns)] {
            let accumulator = self.matrix(m, n)?;
            let product = self.backend.matmul(a, &b, 1.0, None)?;
            let added = self.backend.matmul(a, &b, -0.5, Some(accumulator))?;
            self.keep("product", [product, added])?;
        }
        Ok(())
    }

    /// A head's products, which for a vocabulary of odd size pass through padded copies.
    fn head_products(&mut self, is_aligned: bool) -> Result<()> {
        // A GPU pads only from 32 rows and a length of 1024 on.
        let tokens = self.between(32, 35);
        let width = self.width(1030, 1300, is_aligned);
        let head = Matrix::Dense(self.matrix(width, 8)?);
        let features = self.matrix(tokens, 8)?;
        let d_logits = self.matrix(tokens, width)?;

        let logits = self.backend.matmul(&features, &head.t()?, 1.0, None)?;
        let d_features = self.backend.matmul(&d_logits, &head, 1.0, None)?;
        let added = self.backend.matmul(&features, &head.t()?, 0.5, Some(d_logits))?;
        self.keep("product", [logits, d_features, added])
    }

    pub fn dequantize(&mut self, is_aligned: bool) -> Result<()> {
        let m = if is_aligned { self.between(9, 32) } else { self.between(1, 4) };
        let blocks = if is_aligned { self.between(2, 7) } else { self.between(33, 39) };
        let k = Quantization::BLOCK * blocks;
        let n = self.width(20, 70, is_aligned);

        for weight in self.quantized(n, k)? {
            let x = self.matrix(m, k)?;
            let dy = self.matrix(m, n)?;
            let accumulator = self.matrix(m, n)?;
            let other_x = self.matrix(m, k)?;

            let y = self.backend.matmul(&x, &weight.t()?, 1.0, None)?;
            let dx = self.backend.matmul(&dy, &weight, 1.0, None)?;
            let added = self.backend.matmul(&other_x, &weight.t()?, -0.5, Some(accumulator))?;
            self.keep("quantised product", [y, dx, added])?;
            self.keep("row norms", [self.backend.squared_row_norms(&weight)?])?;
        }

        let dense = Matrix::Dense(self.matrix(k, n)?);
        self.keep("row norms", [self.backend.squared_row_norms(&dense)?])
    }

    /// Three factors of two widths, stored both ways round, of which two have a mask.
    pub fn lora(&mut self, is_aligned: bool) -> Result<()> {
        let tokens = if is_aligned { self.between(130, 150) } else { self.between(1, 70) };
        let wide = self.width(520, 1100, is_aligned);
        let narrow = self.width(1, 90, is_aligned);
        // The keys are arbitrary, and 0.25 is the masks' dropout rate.
        let noise = Noise::new(Key(5));
        let packing = Arc::new(Packing::single(0, tokens));
        let wide_a = self.operands_of_a(tokens, wide, noise.mask(Key(0), &packing, wide, 0.25), is_aligned)?;
        let wide_b = self.operands_of_b(tokens, wide, is_aligned)?;
        let narrow_a = self.operands_of_a(tokens, narrow, noise.mask(Key(2), &packing, narrow, 0.25), is_aligned)?;

        let jobs = [wide_a.projection(), wide_b.projection(), narrow_a.projection()];
        self.keep("lora", self.backend.lora_project(&jobs)?)?;

        let bias = self.vector(narrow)?;
        let jobs = [
            LoraExpansion { bias: None, products: Vec::new(), terms: vec![wide_a.term(), wide_b.term()] },
            LoraExpansion { bias: Some(&bias), products: Vec::new(), terms: vec![narrow_a.term()] },
            LoraExpansion { bias: Some(&bias), products: Vec::new(), terms: Vec::new() },
        ];
        self.keep("lora", self.backend.lora_expand(tokens, self.compute.dtype, &jobs)?)?;

        self.backend.lora_gradients(&[wide_a.gradient(), wide_b.gradient(), narrow_a.gradient()])?;
        self.keep("lora backward", [wide_a.sum, wide_b.sum, narrow_a.sum])?;

        self.long_lora_gradient(is_aligned)
    }

    /// A factor that is stored by columns, as A is.
    fn operands_of_a(&mut self, tokens: usize, width: usize, mask: Mask, is_aligned: bool) -> Result<LoraOperands> {
        let rank = self.width(1, 15, is_aligned);
        let factor = self.floats(rank, width)?.t()?;
        let sum = self.floats(rank, width)?.t()?;
        let x = self.matrix(tokens, width)?;
        let u = self.matrix(tokens, rank)?;
        Ok(LoraOperands { x, u, factor, mask: Some(mask), sum })
    }

    /// A factor of a higher rank that is stored by rows, as B is.
    fn operands_of_b(&mut self, tokens: usize, width: usize, is_aligned: bool) -> Result<LoraOperands> {
        let rank = self.width(25, 39, is_aligned);
        let factor = self.floats(width, rank)?;
        let sum = self.floats(width, rank)?;
        let x = self.matrix(tokens, width)?;
        let u = self.matrix(tokens, rank)?;
        Ok(LoraOperands { x, u, factor, mask: None, sum })
    }

    /// A narrow gradient over so many tokens that they are split into parts.
    fn long_lora_gradient(&mut self, is_aligned: bool) -> Result<()> {
        // On a GPU a part has at least 2048 tokens, so this makes two.
        let tokens = self.between(4097, 4200);
        let width = self.width(5, 8, is_aligned);
        let x = self.matrix(tokens, width)?;
        let u = self.matrix(tokens, 2)?;
        let sum = self.floats(width, 2)?;

        self.backend.lora_gradients(&[LoraGradient { x: &x, mask: None, u: &u, sum: sum.clone() }])?;
        self.keep("lora backward", [sum])
    }
}
