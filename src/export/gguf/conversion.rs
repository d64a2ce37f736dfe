//! Turns one of a model's parameters into llama.cpp's tensors, and those back into the parameter.
//!
//! A parameter is seen as `[experts, rows, columns]`, where the first and the last may be 1. Each of its tensors is a
//! choice of its rows, with its columns in some order, and with one function applied to every value.

use candle_core::{
    DType, Device, Tensor,
    quantized::{GgmlDType, QTensor},
};
use rayon::prelude::*;

use super::file::{Reader, TensorEntry, Writer};
use crate::{error::Result, graph::Parameter};

/// About how many elements are converted at once by one thread.
const CHUNK_ELEMENTS: usize = 1 << 18;

/// The function from a parameter's values to a tensor's.
#[derive(Clone, Copy)]
pub enum Change {
    /// (x + shift) · factor. A norm's weight takes in a 1 or an attention scale that llama.cpp would not apply.
    Affine { shift: f64, factor: f64 },
    /// −exp(x), which turns a recurrent layer's `A_log` into the A that llama.cpp wants.
    NegatedExp,
}

pub const UNCHANGED: Change = Change::Affine { shift: 0.0, factor: 1.0 };

impl Change {
    fn apply(self, values: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Affine { shift, factor } => values.affine(factor, shift * factor)?,
            Self::NegatedExp => values.exp()?.neg()?,
        })
    }

    fn undo(self, changed: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Affine { shift, factor } => changed.affine(factor.recip(), -shift)?,
            Self::NegatedExp => changed.neg()?.log()?,
        })
    }
}

/// Where the values of a [`Conversion`] come from.
#[derive(Clone)]
pub enum Source {
    /// `name` is the parameter's own, except for an output head that is given a copy of the embedding.
    Parameter { parameter: Parameter, name: String },
    /// The values of a tensor that is no parameter of the model, such as RoPE's factors.
    Constant(Vec<f32>),
}

/// The sizes of a parameter that is seen as `[experts, rows, columns]`.
#[derive(Clone, Copy)]
pub struct View {
    pub experts: usize,
    pub rows: usize,
    pub columns: usize,
}

impl View {
    fn shape(self) -> [usize; 3] {
        [self.experts, self.rows, self.columns]
    }

    fn rows_in_a_chunk(self) -> usize {
        CHUNK_ELEMENTS.div_ceil(self.columns)
    }
}

/// One of llama.cpp's tensors.
#[derive(Clone)]
pub struct Part {
    pub entry: TensorEntry,
    /// For each of its rows within an expert, the index of the parameter's row.
    pub rows: Vec<u32>,
}

/// The rows of one expert that one thread converts at once.
struct Chunk<'a> {
    expert: usize,
    rows: &'a [u32],
}

/// The tensors that are made of one parameter. Together they have each of its rows once.
#[derive(Clone)]
pub struct Conversion {
    pub source: Source,
    pub view: View,
    /// For each column of the tensors, the index of the parameter's column.
    pub columns: Vec<u32>,
    pub change: Change,
    pub parts: Vec<Part>,
}

/// The indices of `count` rows or columns that stay where they are.
pub fn in_order(count: usize) -> Vec<u32> {
    (0..count as u32).collect()
}

/// The slices of `values` along `axis` at these indices. Where they follow one another, nothing is copied.
fn select(values: &Tensor, indices: &[u32], axis: usize) -> Result<Tensor> {
    let are_consecutive = indices.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    if are_consecutive {
        let first = indices.first().copied().unwrap_or(0);
        return Ok(values.narrow(axis, first as usize, indices.len())?);
    }
    Ok(values.contiguous()?.index_select(&Tensor::new(indices, &Device::Cpu)?, axis)?)
}

/// The permutation that undoes `order`.
fn inverse(order: &[u32]) -> Vec<u32> {
    let mut places = vec![0; order.len()];
    for (place, &index) in order.iter().enumerate() {
        places[index as usize] = place as u32;
    }
    places
}

impl Conversion {
    /// Writes its tensors, given the parameter's values.
    pub fn write(&self, values: &Tensor, writer: &mut Writer) -> Result<()> {
        let values = values.reshape(&self.view.shape())?;
        // A few chunks for each thread keep all of them busy, without the whole converted tensor being in memory.
        let chunks_at_once = 4 * rayon::current_num_threads();
        for part in &self.parts {
            let dtype = part.entry.dtype;
            for group in self.chunks_of(part).chunks(chunks_at_once) {
                let converted: Result<Vec<_>> =
                    group.par_iter().map(|chunk| self.convert(&values, chunk, dtype)).collect();
                for bytes in converted? {
                    writer.write(&bytes)?;
                }
            }
            writer.pad()?;
        }
        Ok(())
    }

    /// A tensor's chunks, in the order in which they are stored.
    fn chunks_of<'a>(&self, part: &'a Part) -> Vec<Chunk<'a>> {
        let mut chunks = Vec::new();
        for expert in 0..self.view.experts {
            for rows in part.rows.chunks(self.view.rows_in_a_chunk()) {
                chunks.push(Chunk { expert, rows });
            }
        }
        chunks
    }

    /// The stored bytes of one chunk of `values`, which are in the shape of the view.
    fn convert(&self, values: &Tensor, chunk: &Chunk, dtype: GgmlDType) -> Result<Vec<u8>> {
        let rows = select(&values.get(chunk.expert)?, chunk.rows, 0)?;
        let reordered = select(&rows, &self.columns, 1)?.to_dtype(DType::F32)?;
        let changed = self.change.apply(&reordered)?;
        Ok(QTensor::quantize(&changed, dtype)?.data()?.into_owned())
    }

    /// The parameter's values as the file holds them, in the shape of its view. Quantised ones are in f16.
    pub fn read(&self, reader: &Reader) -> Result<Tensor> {
        let View { experts, columns, .. } = self.view;
        let rows_in_a_chunk = self.view.rows_in_a_chunk();
        let column_places = inverse(&self.columns);
        let dtype = self.dtype_when_read();

        // Each expert is filled with its rows in the file's order, tensor after tensor. They are put right at the end.
        let whole = Tensor::zeros(&self.view.shape(), dtype, &Device::Cpu)?;
        for expert in 0..experts {
            let mut filled_rows = 0;
            for Part { entry, rows } in &self.parts {
                for start in (0..rows.len()).step_by(rows_in_a_chunk) {
                    let row_count = rows_in_a_chunk.min(rows.len() - start);
                    let first_row = expert * rows.len() + start;
                    let stored = reader.read(&entry.name, first_row * columns, row_count * columns)?;

                    let restored = self.change.undo(&stored)?.reshape((row_count, columns))?;
                    let chunk = select(&restored, &column_places, 1)?.to_dtype(dtype)?;
                    whole.get(expert)?.slice_set(&chunk, 0, filled_rows)?;
                    filled_rows += row_count;
                }
            }
        }

        let row_order: Vec<_> = self.parts.iter().flat_map(|part| &part.rows).copied().collect();
        select(&whole, &inverse(&row_order), 1)
    }

    /// A type that holds the values of all its tensors. Quantised ones take f16, to save memory.
    fn dtype_when_read(&self) -> DType {
        let has = |dtype| self.parts.iter().any(|part| part.entry.dtype == dtype);
        if has(GgmlDType::F32) {
            DType::F32
        } else if has(GgmlDType::BF16) {
            DType::BF16
        } else {
            DType::F16
        }
    }
}
