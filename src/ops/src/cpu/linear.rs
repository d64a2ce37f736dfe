//! The matmuls of linear layers and their LoRA branches on the CPU, from tensors to the kernels' operands.
//!
//! Dropout is applied inside the kernels, and all the products of a call are shared among the threads at once.
//!
//! `crate::lora` defines the jobs: a projection gives u = scale · dropout(x)·factor, and an expansion is a bias, plus
//! the base's products x·W, plus the adapters' terms u·factorᵀ. `matmul/operands.rs` defines the operands.

use candle_core::{DType, Result, Tensor, bail};

use super::{
    access::{ReadGuard, WeightGuard, read, tensor, write},
    matmul::{Left, Matmul, Mode, Product, Right, RoundedRows, Rounding, Size, Sum, compute_sums},
    parallel::fill_rows,
    rows::add_to,
};
use crate::{
    Mask, Matrix,
    lora::{LoraExpansion, LoraGradient, LoraProjection},
};

/// An f32 matrix with any strides, locked for reading.
struct Operand<'a> {
    tensor: &'a Tensor,
    guard: ReadGuard<'a>,
}

impl<'a> Operand<'a> {
    fn new(tensor: &'a Tensor) -> Self {
        Self { tensor, guard: ReadGuard::new(tensor) }
    }

    /// Describes `scale · self·right`, where `right` is `[depth, n]`. Nothing is computed yet.
    fn times<'b>(&'b self, right: Right<'b>, (depth, n): (usize, usize), scale: f32) -> Result<Matmul<'b>> {
        let (m, k) = self.tensor.dims2()?;
        if depth != k {
            bail!("cannot multiply [{m}, {k}] by [{depth}, {n}]");
        }

        let stride = self.tensor.stride();
        let left = Left { values: self.guard.floats()?, row_stride: stride[0], column_stride: stride[1] };
        Ok(Matmul { left, right, size: Size { m, k, n }, scale })
    }
}

/// `accumulator + scale·a·b`
pub fn matmul(a: &Tensor, b: &Matrix, scale: f32, accumulator: Option<Tensor>) -> Result<Tensor> {
    let (m, _) = a.dims2()?;
    if let Matrix::Dense(b) = b {
        // The kernels need a right operand that is stored by rows or by columns.
        if !b.stride().contains(&1) {
            return matmul(a, &Matrix::Dense(b.force_contiguous()?), scale, accumulator);
        }

        // The kernel reads the left operand in tiles of only a few rows, so a transposed `a` wastes most of each cache
        // line. Computing (bᵀ·aᵀ)ᵀ makes it the right operand, which is packed into panels.
        let a_is_transposed_and_larger = a.stride()[1] != 1 && b.dim(1)? < m;
        // A left operand must be in f32, and a transposed result cannot be added to the accumulator as it is computed.
        let can_swap_operands = b.dtype() == DType::F32 && accumulator.is_none();
        if a_is_transposed_and_larger && can_swap_operands {
            let transposed = matmul(&b.t()?, &Matrix::Dense(a.t()?), scale, None)?;
            return transpose(&transposed);
        }
    }

    let (k, n) = b.dims2()?;
    let a = Operand::new(a);
    let weight = WeightGuard::new(b)?;
    let product = Product::from(a.times(weight.right()?, (k, n), scale)?);

    let Some(accumulator) = accumulator else { return tensor(product.compute(), (m, n)) };
    if accumulator.dims() != [m, n] {
        bail!("cannot add a product of [{m}, {n}] to {:?}", accumulator.shape());
    }
    write(&accumulator, |result| product.add_to(result))?;
    Ok(accumulator)
}

fn transpose(matrix: &Tensor) -> Result<Tensor> {
    let (rows, columns) = matrix.dims2()?;
    let [transposed] = read([matrix], |[values]| {
        fill_rows(columns, [rows], |column, [new_row]| {
            for (row, value) in new_row.iter_mut().enumerate() {
                *value = values[row * columns + column];
            }
        })
    })?;
    tensor(transposed, (columns, rows))
}

/// Computes all the sums in one parallel pass.
fn compute_as_tensors(sums: &[Sum]) -> Result<Vec<Tensor>> {
    let mut results = Vec::with_capacity(sums.len());
    for (sum, values) in sums.iter().zip(compute_sums(sums)) {
        results.push(tensor(values, (sum.rows, sum.columns))?);
    }
    Ok(results)
}

/// Fails unless the mask is for a matrix of this size.
fn check_mask(mask: &Mask, tokens: usize, width: usize) -> Result<()> {
    if mask.packing.tokens() != tokens || mask.table.width != width {
        bail!("the dropout mask does not fit [{tokens}, {width}]");
    }
    Ok(())
}

/// Each job's u, `[tokens, rank]`.
pub fn lora_project(jobs: &[LoraProjection]) -> Result<Vec<Tensor>> {
    let inputs = jobs.iter().map(|job| job.x.contiguous()).collect::<Result<Vec<_>>>()?;
    let left_operands: Vec<_> = inputs.iter().map(Operand::new).collect();
    let factors: Vec<_> = jobs.iter().map(|job| ReadGuard::new(job.factor)).collect();

    let mut sums = Vec::with_capacity(jobs.len());
    for ((job, x), factor) in jobs.iter().zip(&left_operands).zip(&factors) {
        let matmul = x.times(factor.right()?, job.factor.dims2()?, job.scale)?;
        let mut mode = Mode::Plain;
        if let Some(mask) = job.mask {
            check_mask(mask, matmul.size.m, matmul.size.k)?;
            mode = Mode::DropsLeft(mask);
        }
        sums.push(Product { matmul, mode }.into());
    }
    compute_as_tensors(&sums)
}

/// An expansion's tensors, locked for reading.
struct LockedExpansion<'a> {
    bias: Option<ReadGuard<'a>>,
    products: Vec<LockedProduct<'a>>,
    terms: Vec<LockedTerm<'a>>,
    rounding: Rounding,
}

struct LockedProduct<'a> {
    x: Operand<'a>,
    /// `x` again, if it is multiplied in bf16.
    rounded: Option<RoundedRows>,
    weight: WeightGuard<'a>,
}

struct LockedTerm<'a> {
    u: Operand<'a>,
    factor: ReadGuard<'a>,
}

impl<'a> LockedExpansion<'a> {
    fn new(job: &'a LoraExpansion, rounding: Rounding) -> Result<Self> {
        let mut products = Vec::with_capacity(job.products.len());
        for (x, weight) in &job.products {
            let (rows, depth) = x.dims2()?;
            let mut rounded = None;
            if rounding == Rounding::Bf16 {
                rounded = Some(read([x], |[x]| RoundedRows::new(x, rows, depth))?);
            }
            products.push(LockedProduct { x: Operand::new(x), rounded, weight: WeightGuard::new(weight)? });
        }

        let mut terms = Vec::with_capacity(job.terms.len());
        for term in &job.terms {
            terms.push(LockedTerm { u: Operand::new(term.u), factor: ReadGuard::new(term.factor) });
        }
        Ok(Self { bias: job.bias.map(ReadGuard::new), products, terms, rounding })
    }

    /// The whole expansion as one sum. It fails unless it has parts, and they all have the same size.
    fn sum<'b>(&'b self, job: &'b LoraExpansion, tokens: usize) -> Result<Sum<'b>> {
        let products = self.all_products(job, tokens)?;
        // A guard's values go on to the end of the storage, so they are cut to the tensor's length.
        let mut bias: &[f32] = &[];
        if let Some(guard) = &self.bias
            && let Some(tensor) = job.bias
        {
            bias = &guard.floats()?[..tensor.elem_count()];
        }

        let width = products.first().map_or(bias.len(), |product| product.matmul.size.n);
        let products_fit =
            products.iter().all(|Product { matmul, .. }| matmul.size.m == tokens && matmul.size.n == width);
        let bias_fits = job.bias.is_none_or(|bias| bias.dims() == [width] && bias.is_contiguous());
        if !products_fit || !bias_fits {
            bail!("the parts of a linear layer do not all give [{tokens}, {width}]");
        }
        if products.is_empty() && job.bias.is_none() {
            bail!("a linear layer needs a weight, a bias or an adapter");
        }
        Ok(Sum { rows: tokens, columns: width, bias, products })
    }

    /// The terms with dropout come first, then the base's products, and then the other terms. The order of a sum
    /// decides how it is rounded, and this is the order in which the backend of plain candle calls adds them.
    fn all_products<'b>(&'b self, job: &'b LoraExpansion, tokens: usize) -> Result<Vec<Product<'b>>> {
        let mut products = Vec::with_capacity(self.products.len() + self.terms.len());
        for (locked, (_, weight)) in self.products.iter().zip(&job.products) {
            let matmul = locked.x.times(locked.weight.right()?, weight.dims2()?, 1.0)?;
            let product = match &locked.rounded {
                Some(rounded) => {
                    let first_row = 0;
                    rounded.multiply(first_row, matmul)
                }
                None => Product { matmul, mode: self.rounding.mode() },
            };
            products.push(product);
        }

        let mut terms_with_dropout = 0;
        for (locked, term) in self.terms.iter().zip(&job.terms) {
            let (width, rank) = term.factor.dims2()?;
            let matmul = locked.u.times(locked.factor.right()?.t(), (rank, width), 1.0)?;
            // Only the backward pass has a mask here. The term is then part of x's gradient, so x's mask applies to it.
            if let Some(mask) = term.mask {
                check_mask(mask, tokens, width)?;
                products.insert(terms_with_dropout, Product { matmul, mode: Mode::DropsResult(mask) });
                terms_with_dropout += 1;
            } else {
                products.push(matmul.into());
            }
        }
        Ok(products)
    }
}

/// Each job's `[tokens, width]` result.
///
/// The `rounding` is for the products with whole weights, and not for the adapters' terms. A trained copy of a weight
/// is rounded as the original is, so that the two give the same result before the first step.
pub fn lora_expand(tokens: usize, jobs: &[LoraExpansion], rounding: Rounding) -> Result<Vec<Tensor>> {
    let locked = jobs.iter().map(|job| LockedExpansion::new(job, rounding)).collect::<Result<Vec<_>>>()?;
    let mut sums = Vec::with_capacity(jobs.len());
    for (locked, job) in locked.iter().zip(jobs) {
        sums.push(locked.sum(job, tokens)?);
    }
    compute_as_tensors(&sums)
}

/// Adds dropout(x)ᵀ·u to each job's sum.
pub fn lora_gradients(jobs: &[LoraGradient]) -> Result<()> {
    // Each is computed as uᵀ·x, so that the wide operand is the one that is packed.
    let u_transposed = jobs.iter().map(|job| job.u.t()).collect::<Result<Vec<_>>>()?;
    let left_operands: Vec<_> = u_transposed.iter().map(Operand::new).collect();
    let inputs = jobs.iter().map(|job| job.x.contiguous()).collect::<Result<Vec<_>>>()?;
    let guards: Vec<_> = inputs.iter().map(ReadGuard::new).collect();

    let mut sums = Vec::with_capacity(jobs.len());
    for ((job, u), x) in jobs.iter().zip(&left_operands).zip(&guards) {
        let (tokens, width) = job.x.dims2()?;
        let matmul = u.times(Right::rows(x.floats()?, width), (tokens, width), 1.0)?;
        let rank = matmul.size.m;
        if job.sum.dims() != [width, rank] {
            bail!("a gradient of [{width}, {rank}] does not fit {:?}", job.sum.shape());
        }

        let mut mode = Mode::Plain;
        if let Some(mask) = job.mask {
            check_mask(mask, tokens, width)?;
            mode = Mode::DropsRight(mask);
        }
        sums.push(Product { matmul, mode }.into());
    }

    for (job, product) in jobs.iter().zip(compute_sums(&sums)) {
        add_transposed(&job.sum, &product)?;
    }
    Ok(())
}

/// Adds the transpose of `product: [rank, width]` to `gradient: [width, rank]`, which is stored by rows or by columns.
fn add_transposed(gradient: &Tensor, product: &[f32]) -> Result<()> {
    let (width, rank) = gradient.dims2()?;
    if !gradient.is_contiguous() {
        // Stored by columns, its values are in the same order as the product's.
        return write(&gradient.t()?, |values| add_to(values, product));
    }

    write(gradient, |values| {
        for (row, row_values) in values.chunks_exact_mut(rank.max(1)).enumerate() {
            for (column, value) in row_values.iter_mut().enumerate() {
                *value += product[column * width + row];
            }
        }
    })
}
