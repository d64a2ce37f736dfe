//! Holds each instruction set that this processor has to plain arithmetic.

use bytemuck::{cast, cast_slice, pod_read_unaligned};
use half::{bf16, f16};

use super::*;
use crate::random::{Draws, Key};

/// Runs a test with the portable forms on single values and on the widths of NEON and AVX-512, and with each
/// instruction set of this processor.
pub fn with_every_instruction_set(test: impl WithInstructions<Output = ()> + Copy) {
    test.with(Portable(pulp::Scalar));
    test.with(Portable(pulp::Scalar128b));
    test.with(Portable(pulp::Scalar512b));
    #[cfg(target_arch = "x86_64")]
    if let Some(isa) = avx2::Avx2::detect() {
        test.with(isa);
    }
    dispatch(test);
    if has_bf16_instruction() {
        dispatch_with_bf16(test);
    }
}

#[track_caller]
fn assert_same(found: Block, expected: impl Fn(usize) -> f32) {
    for (i, value) in found.into_iter().enumerate() {
        let expected = expected(i);
        let both_are_nan = value.is_nan() && expected.is_nan();
        assert!(value == expected || both_are_nan, "{value} at {i} is not {expected}");
    }
}

#[derive(Clone, Copy)]
struct Decoders;

impl WithInstructions for Decoders {
    type Output = ();

    fn with<I: Instructions>(self, isa: I) {
        let all: Vec<u16> = (0..=u16::MAX).collect();
        for bits in all.as_chunks::<BLOCK>().0 {
            assert_same(isa.decode_bf16(&cast(*bits)), |i| bf16::from_bits(bits[i]).to_f32());
            assert_same(isa.decode_f16(&cast(*bits)), |i| f16::from_bits(bits[i]).to_f32());
        }

        let mut draws = Key(1).draws();
        let mut bytes: Vec<u8> = (0..=u8::MAX).collect();
        draws.shuffle(&mut bytes);
        let table = NibbleTable::new(std::array::from_fn(|_| draws.within(1.0)));

        // The last is subnormal in f16.
        for scale in [0.37, -2e-3, 1e-6].map(f16::from_f32) {
            let d = scale.to_f32();
            let minimum = f16::from_f32(-7.3 * d);

            for codes in bytes.as_chunks::<BLOCK>().0 {
                let stored = [&scale.to_le_bytes(), &codes[..]].concat();
                assert_same(isa.decode_q8(&stored.as_chunks().0[0]), |i| d * f32::from(codes[i] as i8));
                assert_same(isa.decode_fp8(codes), |i| FP8_VALUES[usize::from(codes[i])] / FP8_SHRINKAGE);
            }

            for codes in bytes.as_chunks::<16>().0 {
                let stored = [&scale.to_le_bytes(), &minimum.to_le_bytes(), &codes[..]].concat();
                let q4 = |i: usize| d * f32::from(codes[i % 16] >> (i / 16 * 4) & 15) + minimum.to_f32();
                assert_same(isa.decode_q4(&stored.as_chunks().0[0]), q4);

                let nibble = |i: usize| table.values[usize::from(codes[i / 2] >> (i % 2 * 4) & 15)];
                assert_same(isa.decode_nibbles(codes, &table), nibble);
            }
        }
    }
}

#[test]
fn every_code_of_every_format_is_decoded_exactly() {
    with_every_instruction_set(Decoders);
}

fn random_bf16(draws: &mut Draws, count: usize) -> Vec<bf16> {
    (0..count).map(|_| bf16::from_f32(draws.within(9.0))).collect()
}

#[derive(Clone, Copy)]
struct Sums;

impl WithInstructions for Sums {
    type Output = ();

    fn with<I: Instructions>(self, isa: I) {
        let values: Vec<f32> = (0..4 * I::LANES).map(|i| (i * i) as f32).collect();
        let expected: Vec<f32> = values.chunks(I::LANES).map(|lanes| lanes.iter().sum()).collect();
        let vectors = <I::Simd>::as_simd_f32s(&values).0;
        assert_eq!(isa.sum_each([vectors[0], vectors[1], vectors[2], vectors[3]])[..], expected);

        let mut draws = Key(2).draws();
        for _ in 0..100 {
            let a = random_bf16(&mut draws, 2 * I::LANES);
            let b = random_bf16(&mut draws, 2 * I::LANES);
            let sums: Vec<f32> = (0..I::LANES).map(|_| draws.within(1.0)).collect();

            let pairs_of_a = pod_read_unaligned(cast_slice(&a));
            let pairs_of_b = pod_read_unaligned(cast_slice(&b));
            let found = [isa.multiply_add_pairs(pairs_of_a, pairs_of_b, pod_read_unaligned(cast_slice(&sums)))];
            for (lane, &sum) in cast_slice::<_, f32>(&found).iter().enumerate() {
                let product = |i: usize| a[i].to_f32() * b[i].to_f32();
                assert_eq!(sum, sums[lane] + product(2 * lane + 1) + product(2 * lane));
            }
        }
    }
}

#[test]
fn lanes_are_summed_and_pairs_of_bf16_are_added_in_f32_with_the_second_first() {
    with_every_instruction_set(Sums);
}
