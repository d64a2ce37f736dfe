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
    fn difference(&self, site: &TargetModule, strength: AdapterScale, _: &mut Context) -> Result<Tensor> {
        let chosen = (self.0.a.tensor()?.index_select(site.x, 1)? * f64::from(strength.scale))?;
        Ok(self.0.b.tensor()?.matmul(&chosen)?.t()?.contiguous()?.to_dtype(site.base.dtype())?)
    }

    fn squared_change(&self, _: &Parameter, scale: f32, compute: &Compute) -> Result<Option<f32>> {
        Ok(Some(squared_product(&self.0, 1, compute)? * scale.powi(2)))
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let (a, b) = (values_beside(&self.0.a, weight)?, values_beside(&self.0.b, weight)?);
        Ok(Merged::weight(a.t()?.matmul(&(b * f64::from(scale))?.t()?)?))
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
        Ok(table.index_select(&Tensor::new(ids, table.device())?, 0)?.to_dtype(DType::F32)?)
    }
}

impl Delta for TokenRows {
    fn label(&self) -> Option<&'static str> {
        Some("tokens")
    }

    fn difference(&self, site: &TargetModule, strength: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let (ids, dtype) = (Tensor::new(&self.ids[..], site.x.device())?, site.base.dtype());
        let change = (self.rows.tensor()? - Self::of_base(&site.weight.values()?, &self.ids)?)?;
        let change = (change * f64::from(strength.scale))?;
        if let TargetKind::Embedding = site.kind {
            let is_token = site.x.to_dtype(DType::U32)?.unsqueeze(1)?.broadcast_eq(&ids.unsqueeze(0)?)?;
            return Ok(is_token.to_dtype(DType::F32)?.matmul(&change)?.to_dtype(dtype)?);
        }
        // In the head, only those tokens' columns of the logits change.
        let columns = cx.tape.linear(site.x, Some(&Matrix::Dense(change)), None, Vec::new())?;
        let (columns, to_columns) = cx.tape.input(&columns);
        let all = Tensor::zeros(site.base.shape(), dtype, columns.device())?.index_add(&ids, &columns, 1)?;
        cx.tape.output(all, to_columns.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_columns, || dy.index_select(&ids, 1))?)
        })
    }

    fn squared_change(&self, weight: &Parameter, scale: f32, compute: &Compute) -> Result<Option<f32>> {
        let change = (self.rows.values()? - Self::of_base(&weight.values()?, &self.ids)?)?;
        Ok(Some(to_host(&compute.backend.sum_of_squares(&change)?)?[0] * scale.powi(2)))
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let change = ((values_beside(&self.rows, weight)? - Self::of_base(weight, &self.ids)?)? * f64::from(scale))?;
        Ok(Merged::weight(weight.zeros_like()?.index_add(&Tensor::new(&self.ids[..], weight.device())?, &change, 0)?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.rows.clone()]
    }
}
