//! Implements the adapters for an embedding or an output head: LoRA on an embedding, and PEFT's trainable tokens.
//!
//! Their tensors are small, so they are computed by plain candle operations, whose gradients the tape passes on.

use candle_core::{DType, Tensor};

use super::{lora::squared_product, tensors::values_beside};
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{AdapterScale, Delta, Factors, Merged, TargetKind, TargetModule},
    ops::{Compute, Matrix, to_host},
};

/// ΔW = scale · (B·A)ᵀ, with A `[rank, tokens in the vocabulary]` and B `[width, rank]`. As in PEFT, it has no dropout.
pub struct EmbeddingLora(pub Factors);

impl Delta for EmbeddingLora {
    fn difference(&self, target: &TargetModule, scaling: AdapterScale, _: &mut Context) -> Result<Tensor> {
        let Self(factors) = self;
        // An embedding's input is the tokens' ids, and each id picks its column of A.
        let columns = factors.a.tensor()?.index_select(target.x, 1)?;
        let scaled_columns = (columns * f64::from(scaling.scale))?;
        let change = factors.b.tensor()?.matmul(&scaled_columns)?;
        Ok(change.t()?.contiguous()?.to_dtype(target.base.dtype())?)
    }

    fn squared_change(&self, _: &Parameter, scale: f32, compute: &Compute) -> Result<Option<f32>> {
        let experts = 1;
        Ok(Some(squared_product(&self.0, experts, compute)? * scale.powi(2)))
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let Self(factors) = self;
        let a = values_beside(&factors.a, weight)?;
        let scaled_b = (values_beside(&factors.b, weight)? * f64::from(scale))?;
        Ok(Merged::of_weight_change(a.t()?.matmul(&scaled_b.t()?)?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.0.parameters()
    }
}

/// New rows, `[ids, width]`, for some tokens of an embedding or of the output head. A slider scales their difference from
/// the base's rows.
pub struct TokenRows {
    /// No id is there twice.
    pub ids: Vec<u32>,
    pub rows: Parameter,
}

impl TokenRows {
    /// The base's own rows for some tokens, in f32.
    pub fn of_base(table: &Tensor, ids: &[u32]) -> Result<Tensor> {
        let ids = Tensor::new(ids, table.device())?;
        Ok(table.index_select(&ids, 0)?.to_dtype(DType::F32)?)
    }
}

impl Delta for TokenRows {
    fn label(&self) -> Option<&'static str> {
        Some("tokens")
    }

    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let ids = Tensor::new(self.ids.as_slice(), target.x.device())?;
        let dtype = target.base.dtype();
        let change = (self.rows.tensor()? - Self::of_base(&target.weight.values()?, &self.ids)?)?;
        let change = (change * f64::from(scaling.scale))?;

        if let TargetKind::Embedding = target.kind {
            // `[tokens, ids]`, with at most one 1 in a row, so the product picks each token's change or gives zeros.
            let is_token = target.x.to_dtype(DType::U32)?.unsqueeze(1)?.broadcast_eq(&ids.unsqueeze(0)?)?;
            return Ok(is_token.to_dtype(DType::F32)?.matmul(&change)?.to_dtype(dtype)?);
        }

        // In the head, only those tokens' columns of the logits change.
        let no_bias = None;
        let no_adapters = Vec::new();
        let columns = cx.tape.linear(target.x, Some(&Matrix::Dense(change)), no_bias, no_adapters)?;
        // They are scattered into zeros as one operation on the tape, whose backward pass gathers the same columns.
        let (columns, columns_gradient) = cx.tape.input(&columns);
        let logits = Tensor::zeros(target.base.shape(), dtype, columns.device())?.index_add(&ids, &columns, 1)?;
        cx.tape.output(logits, columns_gradient.wanted(), move |dy, gradients| {
            Ok(gradients.add(columns_gradient, || dy.index_select(&ids, 1))?)
        })
    }

    fn squared_change(&self, weight: &Parameter, scale: f32, compute: &Compute) -> Result<Option<f32>> {
        let change = (self.rows.values()? - Self::of_base(&weight.values()?, &self.ids)?)?;
        let sum_of_squares = to_host(&compute.backend.sum_of_squares(&change)?)?[0];
        Ok(Some(sum_of_squares * scale.powi(2)))
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let change = (values_beside(&self.rows, weight)? - Self::of_base(weight, &self.ids)?)?;
        let change = (change * f64::from(scale))?;
        let ids = Tensor::new(self.ids.as_slice(), weight.device())?;
        Ok(Merged::of_weight_change(weight.zeros_like()?.index_add(&ids, &change, 0)?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.rows.clone()]
    }
}
