//! Builds a tensor from others one row at a time, with the rows shared among the threads.

use candle_core::{Result, Tensor, bail};

use super::{
    access::{read, tensor},
    parallel::fill_rows,
};

/// Builds a tensor with the inputs' common shape. `fill(row, input_rows, output_row)` writes each row of `width`
/// values.
pub fn map_rows<const N: usize>(
    inputs: [&Tensor; N],
    width: usize,
    fill: impl Fn(usize, [&[f32]; N], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let shape = inputs[0].shape();
    // An empty tensor may have a width of 0, which cannot be divided by.
    let width = width.max(1);
    if let Some(other) = inputs.iter().find(|input| input.shape() != shape) {
        bail!("the shapes {shape:?} and {:?} differ", other.shape());
    }
    if !shape.elem_count().is_multiple_of(width) {
        bail!("the shape {shape:?} is not made of runs of {width}");
    }

    let rows = shape.elem_count() / width;
    let [values] = read(inputs, |inputs| {
        fill_rows(rows, [width], |row, [y]| {
            let input_rows = inputs.map(|input| row_of(input, row, width));
            fill(row, input_rows, y);
        })
    })?;
    tensor(values, shape)
}

/// Builds `[rows, width]` from matrices that have those rows and any widths. `fill` writes each row.
pub fn remap_rows<const N: usize>(
    inputs: [&Tensor; N],
    width: usize,
    fill: impl Fn([&[f32]; N], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let rows = inputs[0].dim(0)?;
    let [values] = read(inputs, |inputs| {
        fill_rows(rows, [width], |row, [y]| {
            let input_rows = inputs.map(|input| row_of(input, row, input.len() / rows));
            fill(input_rows, y);
        })
    })?;
    tensor(values, (rows, width))
}

fn row_of(matrix: &[f32], row: usize, width: usize) -> &[f32] {
    &matrix[row * width..][..width]
}
