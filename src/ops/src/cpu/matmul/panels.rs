//! Packs a block of the right operand into f32 panels, in the order in which the tiled kernel reads them.

use std::ops::Range;

use super::{operands::Right, plan::MAX_BLOCK_DEPTH};

impl Right<'_> {
    /// Lays a block out as panels `[depth, width]`, one after another. What lies beyond the last column is zero.
    #[inline(always)]
    pub(super) fn pack(
        self,
        depth: &Range<usize>,
        columns: &Range<usize>,
        width: usize,
        panels: &mut [f32],
        scratch: &mut [f32],
    ) {
        let size = width * depth.len();
        if !columns.len().is_multiple_of(width) {
            panels[columns.len() / width * size..].fill(0.0);
        }
        if !self.transposed {
            for (k, row) in depth.clone().enumerate() {
                self.values.prefetch((row + 8) * self.stride + columns.start, columns.len());
                let values = self.values.upcast(row * self.stride + columns.start, &mut scratch[..columns.len()]);
                let whole = values.chunks_exact(width);
                let count = whole.len();
                let rest = whole.remainder();
                for (panel, values) in whole.enumerate() {
                    panels[panel * size + k * width..][..width].copy_from_slice(values);
                }
                if !rest.is_empty() {
                    panels[count * size + k * width..][..rest.len()].copy_from_slice(rest);
                }
            }
            return;
        }
        for offset in (0..columns.len()).step_by(4) {
            let mut four: [&[f32]; 4] = [&[]; 4];
            for (i, scratch) in scratch.chunks_exact_mut(depth.len()).take(4).enumerate() {
                let start = (columns.start + offset + i) * self.stride + depth.start;
                self.values.prefetch(start + 4 * self.stride, depth.len());
                four[i] =
                    if offset + i < columns.len() { self.values.upcast(start, scratch) } else { &ZEROS[..depth.len()] };
            }
            interleave(four, &mut panels[offset / width * size + offset % width..], width);
        }
    }
}

/// Stands in for the columns beyond the last.
static ZEROS: [f32; MAX_BLOCK_DEPTH] = [0.0; MAX_BLOCK_DEPTH];

/// Writes the k-th values of four rows side by side at `k·stride`.
#[inline(always)]
fn interleave(rows: [&[f32]; 4], out: &mut [f32], stride: usize) {
    let mut done = 0;
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__m128, _MM_TRANSPOSE4_PS};
        let [a, b, c, d] = rows.map(|row| row.as_chunks::<4>().0);
        for (((&a, &b), &c), &d) in a.iter().zip(b).zip(c).zip(d) {
            let [mut a, mut b, mut c, mut d]: [__m128; 4] = bytemuck::cast([a, b, c, d]);
            // SAFETY: every x86-64 processor has SSE.
            unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
            let out = &mut out[done * stride..][..3 * stride + 4];
            for (k, transposed) in [a, b, c, d].into_iter().enumerate() {
                out[k * stride..][..4].copy_from_slice(&bytemuck::cast::<_, [f32; 4]>(transposed));
            }
            done += 4;
        }
    }
    while done < rows[0].len() {
        out[done * stride..][..4].copy_from_slice(&[rows[0][done], rows[1][done], rows[2][done], rows[3][done]]);
        done += 1;
    }
}
