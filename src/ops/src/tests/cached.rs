//! The CPU's recurrent layers for a batch of rows in generation, against the composed forms, which take a row at a
//! time.

use super::*;

/// Passes over four rows, as each row's number of new tokens. Those with one token come first, and one begins with one.
const PASSES: [[usize; 4]; 4] = [[1, 2, 5, 3], [1, 1, 1, 4], [1, 1, 1, 1], [1, 1, 1, 1]];

/// Runs the passes on both backends, and compares their results and the rows' states after each.
fn agree_over_passes(run: impl Fn(&dyn Backend, u64, &CacheSlots, &mut [Option<Tensor>]) -> Result<Tensor>) {
    let mut cpu_states = vec![None; 4];
    let mut composed_states = vec![None; 4];
    let mut lengths = [0; 4];
    for (seed, new_tokens) in (0..).step_by(10).zip(PASSES) {
        let mut rows = Vec::new();
        for (length, new) in lengths.iter_mut().zip(new_tokens) {
            rows.push((*length..*length + new, *length + new));
            *length += new;
        }
        let packing = Arc::new(Packing::continuing(&rows));
        let slots = CacheSlots::upload(&packing, &lengths.map(|length| vec![0; length]), &Device::Cpu).unwrap();

        let [cpu, composed] = both_backends();
        let found = run(&*cpu.backend, seed, &slots, &mut cpu_states).unwrap();
        let expected = run(&*composed.backend, seed, &slots, &mut composed_states).unwrap();
        assert!(difference(&expected, &found).unwrap() < 1e-5);

        for (found, expected) in cpu_states.iter().zip(&composed_states) {
            assert_eq!(found.as_ref().map(Tensor::shape), expected.as_ref().map(Tensor::shape));
            if let Some(found) = found
                && let Some(expected) = expected
            {
                assert!(difference(expected, found).unwrap() < 1e-5);
            }
        }
    }
}

fn tokens(slots: &CacheSlots) -> usize {
    slots.rows.iter().map(|(_, tokens)| tokens.len()).sum()
}

#[test]
fn rows_are_convolved_together_as_they_are_alone() {
    for size in [1, 2, 4] {
        let weights = random(1, &[size, 19]);
        let bias = random(2, &[19]);
        let bias = if size > 2 { Some(&bias) } else { None };
        let taps = Taps { weights: &weights, bias };
        agree_over_passes(|backend, seed, slots, windows| {
            backend.cached_convolution(&random(seed, &[tokens(slots), 19]), taps, slots, windows)
        });
    }
}

#[test]
fn rows_are_scanned_together_as_they_are_alone() {
    for is_delta_rule in [false, true] {
        let heads = ScanHeads { key: 2, value: 6, key_size: 5, value_size: 19, is_delta_rule };
        agree_over_passes(|backend, seed, slots, states| {
            let input = |offset: u64, width: usize| random(seed + offset, &[tokens(slots), width]);
            let q = input(0, 10);
            let k = input(1, 10);
            let v = input(2, 6 * 19);
            let g = input(3, 6).abs()?.neg()?;
            let beta = input(4, 6).abs()?;
            let skip = if is_delta_rule { None } else { Some(random(7, &[6])) };
            backend.cached_scan(&Scan { heads, inputs: [q, k, v, g, beta], skip }, slots, states)
        });
    }
}
