use std::sync::Arc;

use frit_ir::{Binary, DType, Expr, Unary};

use super::*;
use crate::gemm::Rhs;
use crate::microkernel::Operands;
use crate::views::View;
use crate::{Epilogue, Isa, Launch, ThreadPool};

/// Every row of the table that takes any bytes. Those for 7-bit weights are reached through them.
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
}

const PLAIN: Case = Case {
    sizes: [13, 37, 70],
    signed: [false, true],
    orders: [&[0, 1, 2], &[1, 2], &[0, 1, 2]],
    left_zero: &[],
    right_zero: None,
    scaled: false,
    weights: [i8::MIN, i8::MAX],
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
        let (left_bytes, right_bytes) = (bytes(&left), Vec::from_iter(bytes(&right).into_iter().map(bounded)));
        let number = |byte: u8, signed: bool| if signed { i32::from(byte.cast_signed()) } else { i32::from(byte) };
        let left_zeros: Vec<i32> = bytes(&left_zero).into_iter().map(|byte| number(byte, self.signed[0])).collect();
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
                let matrix = PackedInt8::new((isa, kernel), &right_bytes, 0, &right.layout, self.signed[1], pool);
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
            let spec = Int8Spec { im2col: None, kernel, signed: self.signed, a_zero, b_zero, scale };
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
    for sizes in
        [[1, 1, 1], [0, 3, 4], [3, 0, 70], [3, 4, 0], [1, 300, 200], [11, 64, 128], [170, 12, 150], [2, 1031, 17]]
    {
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
fn only_bounded_weights_get_the_faster_way() {
    for (isa, kernel) in kernels() {
        for (last, is_bounded) in [(64, true), (-64, true), (65, false), (-65i8, false)] {
            let mut weights = [3; 2 * 5 * 700];
            weights[weights.len() - 1] = last.cast_unsigned();
            let packed =
                PackedInt8::new((isa, kernel), &weights, 0, &Layout::dense(&[2, 5, 700]), true, ThreadPool::shared(1));
            assert_eq!(packed.unwrap().kernel, kernel.for_int7(isa).filter(|_| is_bounded).unwrap_or(kernel));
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
