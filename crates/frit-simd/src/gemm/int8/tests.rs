use std::sync::Arc;

use frit_ir::{Binary, DType, Expr, Unary};

use super::*;
use crate::gemm::Rhs;
use crate::microkernel::Operands;
use crate::views::View;
use crate::{Epilogue, Isa, Launch, ThreadPool};

/// Every row of the table that takes any bytes. Those for small ones are reached through them.
fn kernels() -> impl Iterator<Item = (Isa, &'static MicroKernel)> {
    let rows = Isa::for_tests().into_iter().flat_map(|isa| MicroKernel::all(isa).map(move |kernel| (isa, kernel)));
    rows.filter(|(_, kernel)| kernel.operands == Operands::Int8)
}

/// Bytes over the whole range, half of them at its ends, where 16-bit sums would saturate.
fn bytes(view: &View) -> Vec<u8> {
    view.values
        .iter()
        .map(
            |value| {
                if *value > 0.0 { (value * 256.0) as u8 } else { [0x7f, 0x80, 0xff, 0xff][(value * -4.0) as usize % 4] }
            },
        )
        .collect()
}

struct Case {
    /// Rows, depth and columns.
    sizes: [usize; 3],
    signed: [bool; 2],
    /// The order in memory of the left side's axes, of the right side's and of the output's.
    orders: [&'static [usize]; 3],
    /// The axes that the left zero point varies along.
    left_zero: &'static [usize],
    /// The axes that the right one varies along, unless it is the middle of the range.
    right_zero: Option<&'static [usize]>,
    scaled: bool,
    /// The lowest and the highest weight, from the middle of their type's range.
    weights: [i8; 2],
    /// A zero point of A once it is unsigned, and how far nearly all its bytes are above and below that. Without, they are anywhere.
    bulk: Option<(u8, [u8; 2])>,
}

const PLAIN: Case = Case {
    sizes: [13, 37, 70],
    signed: [false, true],
    orders: [&[0, 1, 2], &[1, 2], &[0, 1, 2]],
    left_zero: &[],
    right_zero: None,
    scaled: false,
    weights: [i8::MIN, i8::MAX],
    bulk: None,
};

impl Case {
    #[track_caller]
    fn check(&self) {
        let [rows, depth, columns] = self.sizes;
        let shape = [2, rows, columns];
        let left = View::random(1, &[2, rows, depth], self.orders[0], 0);
        let right = View::random(2, &[2, depth, columns], self.orders[1], 0);
        let out = View::random(3, &shape, self.orders[2], 1);
        let (left_zero, right_zero) =
            (View::random(4, &shape, self.left_zero, 0), View::random(5, &shape, self.right_zero.unwrap_or(&[2]), 0));
        let (scale, bias) = (View::random(6, &shape, &[2], 0), View::random(7, &shape, &[2], 0));
        let ([low, high], flip) = (self.weights, if self.signed[1] { 0 } else { 0x80 });
        let bounded = |byte: u8| (byte ^ flip).cast_signed().clamp(low, high).cast_unsigned() ^ flip;
        let (mut left_bytes, right_bytes) = (bytes(&left), Vec::from_iter(bytes(&right).into_iter().map(bounded)));
        let number = |byte: u8, signed: bool| if signed { i32::from(byte.cast_signed()) } else { i32::from(byte) };
        let mut left_zeros: Vec<i32> = bytes(&left_zero).into_iter().map(|byte| number(byte, self.signed[0])).collect();
        if let Some((zero, [below, above])) = self.bulk {
            let flip = if self.signed[0] { 0x80 } else { 0 };
            left_zeros[0] = number(zero ^ flip, self.signed[0]);
            for (_, byte) in left_bytes.iter_mut().enumerate().filter(|(at, _)| at % 601 > 2) {
                *byte = (*byte).clamp(zero - below, zero + above) ^ flip;
            }
        }
        let middle = if self.signed[1] { 0 } else { 128 };
        let right_zeros: Vec<i32> = bytes(&right_zero)
            .into_iter()
            .map(|byte| self.right_zero.map_or(middle, |_| number(byte, self.signed[1])))
            .collect();

        let mut expected: Vec<u32> = bytemuck::cast_slice(&out.values).to_vec();
        for (batch, row, column) in out.cells() {
            let at = |view: &View| view.position(batch, row, column);
            let product = |k| {
                (number(left_bytes[left.position(batch, row, k)], self.signed[0]) - left_zeros[at(&left_zero)])
                    * (number(right_bytes[right.position(batch, k, column)], self.signed[1])
                        - right_zeros[at(&right_zero)])
            };
            let sum: i32 = (0..depth).map(product).sum();
            let scaled = (sum as f32 * scale.values[at(&scale)] + bias.values[at(&bias)]).abs();
            expected[at(&out)] = if self.scaled { scaled.to_bits() } else { sum.cast_unsigned() };
        }

        let biased = Expr::build(&[DType::F32; 2], |e, args| {
            let sum = e.binary(Binary::Add, args[0], args[1])?;
            e.unary(Unary::Abs, sum)
        });
        let (expr, extra) = if self.scaled {
            (biased.unwrap(), vec![bias.layout.clone()])
        } else {
            (Expr::identity(DType::I32), vec![])
        };
        for ((isa, kernel), packs, threads) in kernels().flat_map(|row| [(row, true, 3), (row, false, 1)]) {
            let mut operands = vec![left_bytes.as_ptr()];
            let b = if packs {
                let pool = ThreadPool::shared(2);
                let matrix = PackedInt8::new(isa, &right_bytes, 0, &right.layout, self.signed[1], pool);
                Rhs::PackedInt8(Arc::new(matrix.unwrap()), vec![right.layout.strides[0].signum()])
            } else {
                operands.push(right_bytes.as_ptr());
                Rhs::Operand(right.layout.clone())
            };
            operands.extend([left_zeros.as_ptr().cast::<u8>(), right_zeros.as_ptr().cast()]);
            if self.scaled {
                operands.extend([scale.values.as_ptr().cast::<u8>(), bias.values.as_ptr().cast()]);
            }
            let (a_zero, b_zero, scale) = (&left_zero.layout, &right_zero.layout, self.scaled.then_some(&scale.layout));
            let spec =
                Int8Spec { im2col: None, is_symmetric: false, kernel, signed: self.signed, a_zero, b_zero, scale };
            let epilogue = Epilogue::new(isa, &expr, &shape, &extra).unwrap();
            let gemm = Gemm::int8(isa, &left.layout, b, &out.layout, &spec, epilogue, threads);
            let mut found: Vec<u32> = bytemuck::cast_slice(&out.values).to_vec();
            let operands: Vec<_> =
                operands.into_iter().map(<*const u8>::cast_mut).chain([found.as_mut_ptr().cast()]).collect();
            // SAFETY: the kernel was built from the layouts of these operands.
            unsafe { Launch::new(&gemm, &operands, threads).unwrap().run().unwrap() };
            assert!(found == expected, "{kernel}, packed: {packs}, {:?} {:?}", self.sizes, self.signed);
        }
    }
}

#[test]
fn awkward_sizes_are_exact() {
    for sizes in [
        [1, 1, 1],
        [0, 3, 4],
        [3, 0, 70],
        [3, 4, 0],
        [1, 300, 200],
        [11, 64, 128],
        [170, 12, 150],
        [2, 1031, 17],
        [81, 650, 100],
    ] {
        for scaled in [false, true] {
            Case { sizes, scaled, ..PLAIN }.check();
        }
    }
}

#[test]
fn any_signs_and_zero_points_are_exact() {
    for signed in [[false, false], [false, true], [true, false], [true, true]] {
        for (left_zero, right_zero) in [(&[][..], None), (&[], Some(&[][..])), (&[0, 1], None), (&[1], Some(&[0, 2]))] {
            Case { signed, left_zero, right_zero, scaled: signed[0], ..PLAIN }.check();
        }
    }
}

#[test]
fn weights_at_the_edge_of_saturation_are_exact() {
    for weights in [[-64, 64], [-65, 64], [-64, 65]] {
        for signed in [[false, true], [true, false]] {
            Case { weights, signed, ..PLAIN }.check();
            Case { weights, signed, sizes: [7, 600, 33], orders: [&[0, 1, 2], &[0, 2, 1], &[0, 1, 2]], ..PLAIN }
                .check();
        }
    }
}

#[test]
fn small_bytes_with_outliers_are_exact() {
    // Each pair is at the limit of one micro-kernel and just beyond it, for 8-bit weights and then for 7-bit ones.
    let bulks = [
        (0, [0, 64]),
        (0, [0, 65]),
        (0, [0, 127]),
        (0, [0, 128]),
        (0, [0, 129]),
        (140, [48, 16]),
        (140, [72, 56]),
        (140, [73, 57]),
    ];
    for (bulk, weights) in bulks
        .into_iter()
        .flat_map(|bulk| [[-128, -128], [127, 127], [64, 64], [-128, 127]].map(|weights| (Some(bulk), weights)))
    {
        Case { sizes: [11, 600, 24], bulk, weights, ..PLAIN }.check();
    }
    for (bulk, sizes) in [(0, [0, 60]), (140, [70, 50])]
        .into_iter()
        .flat_map(|bulk| [[150, 24, 41], [70, 36, 7]].map(|sizes| (Some(bulk), sizes)))
    {
        Case { sizes, bulk, signed: [true, true], scaled: true, ..PLAIN }.check();
        Case { sizes, bulk, left_zero: &[1], right_zero: Some(&[2]), ..PLAIN }.check();
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn only_rare_outliers_are_listed() {
    let avx2 = Isa::available().into_iter().filter(|isa| matches!(isa, Isa::Avx2(_)));
    for kernel in avx2.flat_map(MicroKernel::all).filter(|kernel| kernel.operands == Operands::SmallInt8) {
        for (period, count) in [(usize::MAX, Some(1)), (400, Some(10)), (16, None)] {
            let bytes = Vec::from_iter((0..4000).map(|at| if at % period < 2 { 255u8 } else { 3 }));
            let block = prepack::Int8Block { start: bytes.as_ptr(), shape: [10, 400], strides: [400, 1], flip: 0 };
            let (mut words, mut list) = (vec![0; 10 * 104], vec![0u32; outliers::Split::list_words(1000)]);
            // SAFETY: the machine has AVX2, and all three have these sizes.
            let found = unsafe {
                outliers::Split::new(kernel, 0, 128).write(block, (words.as_mut_ptr(), 104), list.as_mut_ptr().cast())
            };
            assert_eq!(found, count.map(|count| (104, count)), "{kernel}");
        }
    }
}

#[test]
fn any_strides_are_exact() {
    let orders: [[&[usize]; 3]; 2] = [[&[2, 1], &[0, 2, 1], &[0, 2, 1]], [&[1, 0, 2], &[0, 1, 2], &[1, 0, 2]]];
    for orders in orders {
        Case { sizes: [9, 20, 70], orders, right_zero: Some(&[2]), scaled: true, ..PLAIN }.check();
        Case { sizes: [9, 20, 200], orders, ..PLAIN }.check();
    }
}
