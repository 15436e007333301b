use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

/// Small whole numbers, whose sums are exact in any order and which fit every storage.
pub(crate) fn whole_numbers(seed: u64, count: usize) -> Vec<f32> {
    let mut random = SmallRng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-8..=8) as f32).collect()
}

#[test]
fn every_shape_sums_its_terms_and_finishes() {
    const DEPTH: usize = 19;
    let terms = [BatchEntry { a_offset: 3, panel_row: DEPTH }, BatchEntry { a_offset: 0, panel_row: 0 }];
    for isa in Isa::for_tests() {
        let (width, lanes) = (isa.nr(), isa.lanes());
        let stride = width + 3;
        for rows in (0..=10).chain([13, 17]) {
            for columns in [1, lanes, lanes + 1, width - lanes - 1, width - 1, width] {
                let (left, right) = (whole_numbers(1, rows * 50), whole_numbers(2, 2 * DEPTH * width));
                let (bias, residual) = (whole_numbers(3, columns), whole_numbers(4, rows * columns));
                let before = whole_numbers(5, rows * stride);
                let mut out = before.clone();
                let finish = Finish {
                    bias: bias.as_ptr(),
                    residual: residual.as_ptr(),
                    residual_stride: columns as isize,
                    clamp: Some((-100.0, 150.0)),
                    ..Finish::NONE
                };
                let panel = Panel::of_f32(right.as_ptr(), width as isize, columns);
                let left_rows = Rows::of_f32(left.as_ptr(), 50);
                let plain = MacroKernel::new(rows, DEPTH, left_rows, panel, out.as_mut_ptr(), stride as isize);
                let ahead = panel.region(DEPTH);
                // SAFETY: the vectors above have these sizes.
                unsafe {
                    multiply(isa, &MacroKernel { batch: &terms, a_step: 2, accumulate: true, finish, ahead, ..plain })
                };

                let mut expected = before;
                for (r, c) in (0..rows).flat_map(|r| (0..columns).map(move |c| (r, c))) {
                    let product = |term: &BatchEntry, k: usize| {
                        left[r * 50 + term.a_offset as usize + 2 * k] * right[(term.panel_row + k) * width + c]
                    };
                    let sum: f32 = terms.iter().flat_map(|term| (0..DEPTH).map(move |k| product(term, k))).sum();
                    let cell = &mut expected[r * stride + c];
                    *cell = (*cell + sum + bias[c] + residual[r * columns + c]).clamp(-100.0, 150.0);
                }
                assert_eq!(out, expected, "{isa}, {rows} by {columns}");
            }
        }
    }
}

#[test]
fn listed_rows_come_from_their_pointers() {
    let (rows, depth) = (11, 5);
    let terms = [BatchEntry::default(), BatchEntry { a_offset: 1, panel_row: depth }];
    let starts: Vec<usize> = (0..2 * rows).map(|entry| entry * 7 % 30).collect();
    for isa in Isa::for_tests() {
        let width = isa.nr();
        let (left, right) = (whole_numbers(1, 40), whole_numbers(2, 2 * depth * width));
        let table: Vec<*const f32> = starts.iter().map(|&start| left[start..].as_ptr()).collect();
        let mut out = vec![f32::NAN; rows * width];
        let listed = Rows::Indirect { table: table.as_ptr().cast(), entry_stride: rows };
        let panel = Panel::of_f32(right.as_ptr(), width as isize, width);
        let plain = MacroKernel::new(rows, depth, listed, panel, out.as_mut_ptr(), width as isize);
        // SAFETY: the vectors above have these sizes.
        unsafe { multiply(isa, &MacroKernel { batch: &terms, ..plain }) };
        for (cell, &found) in out.iter().enumerate() {
            let (r, c) = (cell / width, cell % width);
            let product = |t: usize, k: usize| left[starts[t * rows + r] + t + k] * right[(t * depth + k) * width + c];
            assert_eq!(found, (0..depth).map(|k| product(0, k) + product(1, k)).sum::<f32>(), "{isa}");
        }
    }
}

#[test]
fn an_empty_sum_is_zero_and_nan_survives_a_clamp() {
    for isa in Isa::for_tests() {
        let (bias, mut out) = ([f32::NAN, 9.0, -0.5], [7.0f32; 3]);
        let left = Rows::of_f32(ptr::null(), 0);
        let plain = MacroKernel::new(1, 0, left, Panel::of_f32(ptr::null(), 0, 3), out.as_mut_ptr(), 3);
        let finish = Finish { bias: bias.as_ptr(), clamp: Some((-1.0, 6.0)), ..Finish::NONE };
        // SAFETY: neither side is read, and the bias and the results have three columns.
        unsafe { multiply(isa, &MacroKernel { finish, ..plain }) };
        assert!(out[0].is_nan() && out[1..] == [6.0, -0.5], "{isa}: {out:?}");
    }
}

#[test]
fn pairs_are_summed_from_any_rows() {
    let depth = 150;
    let pairs = |seed, count: usize| {
        let numbers = whole_numbers(seed, 2 * count);
        let words = numbers.as_chunks().0.iter().map(|[a, b]| f32::from_bits(a.to_bits() >> 16 | b.to_bits()));
        (Vec::from_iter(words), numbers)
    };
    let batch = &[BatchEntry { a_offset: 3, panel_row: depth }, BatchEntry::default()];
    let kernels = Isa::for_tests().into_iter().flat_map(|isa| MicroKernel::all(isa).map(move |kernel| (isa, kernel)));
    for (isa, kernel) in kernels.filter(|(_, kernel)| kernel.operands == Operands::Bf16) {
        for (rows, is_listed, a_step) in [(1, false, 1), (48, false, 1), (37, false, 2), (53, true, 1)] {
            let (nr, stride) = (kernel.nr, 2 * depth + 5);
            let ((a, left), (b, right)) = (pairs(1, 2 * rows * stride), pairs(2, 2 * depth * nr));
            let start = |entry: usize, row: usize| if is_listed { 2 * row + entry } else { row } * stride;
            let table = Vec::from_iter((0..2 * rows).map(|at| a[start(at / rows, at % rows)..].as_ptr()));
            let a = match is_listed {
                true => Rows::Indirect { table: table.as_ptr().cast(), entry_stride: rows },
                false => Rows::of_f32(a.as_ptr(), stride as isize),
            };
            let before = whole_numbers(3, rows * nr);
            let (mut out, panel) = (before.clone(), Panel::of_f32(b.as_ptr(), nr as isize, nr));
            let plain = MacroKernel::new(rows, depth, a, panel, out.as_mut_ptr(), nr as isize);
            // The residual is the result's own memory.
            let finish = Finish { residual: plain.out, residual_stride: nr as isize, ..Finish::NONE };
            // SAFETY: the vectors above have these sizes.
            unsafe { kernel.run(isa, &MacroKernel { batch, a_step, accumulate: true, finish, ..plain }) };
            for (cell, &found) in out.iter().enumerate() {
                let product = |entry: usize, k: usize| {
                    let word = start(entry, cell / nr) + batch[entry].a_offset as usize + k / 2 * a_step as usize;
                    left[2 * word + k % 2] * right[2 * ((batch[entry].panel_row + k / 2) * nr + cell % nr) + k % 2]
                };
                let sum: f32 = (0..2 * depth).map(|k| product(0, k) + product(1, k)).sum();
                assert_eq!(found, sum + 2.0 * before[cell], "{kernel}, {rows} rows");
            }
        }
    }
}
