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
    /// (x + first) · second.
    Affine(f64, f64),
    /// −exp(x).
    NegatedExp,
}

pub const UNCHANGED: Change = Change::Affine(0.0, 1.0);

#[derive(Clone)]
pub enum Source {
    /// `name` is the parameter's own, except for an output head that is given a copy of the embedding.
    Parameter {
        parameter: Parameter,
        name: String,
    },
    Constant(Vec<f32>),
}

/// One of llama.cpp's tensors.
#[derive(Clone)]
pub struct Part {
    pub entry: TensorEntry,
    /// For each of its rows within an expert, the index of the parameter's row.
    pub rows: Vec<u32>,
}

/// The tensors that are made of one parameter. Together they have each of its rows once.
#[derive(Clone)]
pub struct Conversion {
    pub source: Source,
    /// The parameter as `[experts, rows, columns]`.
    pub view: [usize; 3],
    /// For each column of the tensors, the index of the parameter's column.
    pub columns: Vec<u32>,
    pub change: Change,
    pub parts: Vec<Part>,
}

pub fn in_order(count: usize) -> Vec<u32> {
    (0..count as u32).collect()
}

/// The slices of `values` along `axis` at these indices. Where they follow one another, nothing is copied.
fn select(values: &Tensor, indices: &[u32], axis: usize) -> candle_core::Result<Tensor> {
    match indices.windows(2).all(|pair| pair[0] + 1 == pair[1]) {
        true => values.narrow(axis, indices.first().map_or(0, |&first| first as usize), indices.len()),
        false => values.contiguous()?.index_select(&Tensor::new(indices, &Device::Cpu)?, axis),
    }
}

/// The permutation that undoes `order`.
fn inverse(order: &[u32]) -> Vec<u32> {
    let mut places = vec![0; order.len()];
    (0..).zip(order).for_each(|(place, &index)| places[index as usize] = place);
    places
}

impl Conversion {
    /// One tensor in f32 with all the values as they are.
    pub fn plain(source: Source, name: String, view: [usize; 3], shape: Vec<usize>) -> Self {
        let part = Part { entry: TensorEntry { name, shape, dtype: GgmlDType::F32 }, rows: in_order(view[1]) };
        Self { source, view, columns: in_order(view[2]), change: UNCHANGED, parts: vec![part] }
    }

    fn rows_in_a_chunk(&self) -> usize {
        CHUNK_ELEMENTS.div_ceil(self.view[2])
    }

    /// Writes its tensors, given the parameter's values. `report` is called every so often, and may cancel the work.
    pub fn write(&self, values: &Tensor, writer: &mut Writer, report: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let values = values.reshape(&self.view)?;
        for Part { entry, rows } in &self.parts {
            let convert = |&(expert, rows): &(usize, &[u32])| {
                let chunk = select(&select(&values.get(expert)?, rows, 0)?, &self.columns, 1)?.to_dtype(DType::F32)?;
                let changed = match self.change {
                    Change::Affine(shift, factor) => chunk.affine(factor, shift * factor)?,
                    Change::NegatedExp => chunk.exp()?.neg()?,
                };
                Ok(QTensor::quantize(&changed, entry.dtype)?.data()?.into_owned())
            };
            let of_expert = |expert| rows.chunks(self.rows_in_a_chunk()).map(move |rows| (expert, rows));
            let chunks: Vec<_> = (0..self.view[0]).flat_map(of_expert).collect();
            for group in chunks.chunks(4 * rayon::current_num_threads()) {
                report()?;
                let converted = group.par_iter().map(convert).collect::<Result<Vec<_>>>()?;
                converted.iter().try_for_each(|bytes| writer.write(bytes))?;
            }
            writer.pad()?;
        }
        Ok(())
    }

    /// The parameter's values as the file holds them, in the shape of its view. Quantised ones are in f16.
    pub fn read(&self, reader: &Reader) -> Result<Tensor> {
        let [experts, _, columns] = self.view;
        let has = |dtype| self.parts.iter().any(|part| part.entry.dtype == dtype);
        let dtype = [(GgmlDType::F32, DType::F32), (GgmlDType::BF16, DType::BF16)]
            .into_iter()
            .find_map(|(stored, dtype)| has(stored).then_some(dtype))
            .unwrap_or(DType::F16);
        let (whole, column_places) = (Tensor::zeros(&self.view, dtype, &Device::Cpu)?, inverse(&self.columns));
        for expert in 0..experts {
            let mut filled = 0;
            for Part { entry, rows } in &self.parts {
                for start in (0..rows.len()).step_by(self.rows_in_a_chunk()) {
                    let count = self.rows_in_a_chunk().min(rows.len() - start);
                    let stored = reader.read(&entry.name, (expert * rows.len() + start) * columns, count * columns)?;
                    let restored = match self.change {
                        Change::Affine(shift, factor) => stored.affine(factor.recip(), -shift)?,
                        Change::NegatedExp => stored.neg()?.log()?,
                    };
                    let chunk = select(&restored.reshape((count, columns))?, &column_places, 1)?.to_dtype(dtype)?;
                    whole.get(expert)?.slice_set(&chunk, 0, filled)?;
                    filled += count;
                }
            }
        }
        let order: Vec<_> = self.parts.iter().flat_map(|part| part.rows.iter().copied()).collect();
        Ok(select(&whole, &inverse(&order), 1)?)
    }
}
