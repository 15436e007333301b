use frit_ir::quant::FORMATS;
use frit_ir::{Binary, DType, Expr, Unary};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::ThreadPool;
use crate::prepack::MatrixSource;
use crate::views::{View, assert_close, rounded};

/// The right side as an operand, and packed with its broadcast axes left out.
fn both_forms(isa: Isa, right: &View) -> [Rhs; 2] {
    let Layout { mut shape, strides } = right.layout.clone();
    let batch_axes = shape.len() - 2;
    (0..batch_axes).filter(|&axis| strides[axis] == 0).for_each(|axis| shape[axis] = 1);
    let dense = Layout::dense(&shape[..batch_axes]).strides;
    let batch_strides =
        dense.iter().zip(&strides).map(|(&dense, &stride)| if stride == 0 { 0 } else { dense }).collect();
    let (bytes, layout) = (bytemuck::cast_slice(&right.values), &Layout { shape, strides });
    let source = MatrixSource { bytes, storage: Storage::F32, offset: 0, layout, batch_axes };
    let matrix = Arc::new(PackedMatrix::compact(isa, &source, ThreadPool::shared(1)).unwrap());
    [Rhs::Operand(right.layout.clone()), Rhs::Packed(matrix, batch_strides)]
}

/// Checks both forms of the right side against sums in `f64`, and against each other's bits.
#[track_caller]
fn check_fused(
    left: &View,
    right: &View,
    out: &View,
    expr: &Expr,
    extra: &[&View],
    plain: impl Fn(f64, &[f64]) -> f64,
) {
    let depth = *left.layout.shape.last().unwrap();
    let mut expected = out.values.clone();
    for (batch, row, column) in out.cells() {
        let sum = (0..depth).map(|k| left.get(batch, row, k) * right.get(batch, k, column)).sum();
        let extra: Vec<f64> = extra.iter().map(|view| view.get(batch, row, column)).collect();
        expected[out.position(batch, row, column)] = plain(sum, &extra) as f32;
    }
    let layouts: Vec<Layout> = extra.iter().map(|view| view.layout.clone()).collect();
    for isa in Isa::for_tests() {
        let epilogue = Epilogue::new(isa, expr, &out.layout.shape, &layouts).unwrap();
        let [from_operand, from_packed] = both_forms(isa, right).map(|form| {
            let sides = if matches!(form, Rhs::Operand(_)) { vec![left, right] } else { vec![left] };
            let kernel = |threads| Gemm::new(isa, &left.layout, form.clone(), &out.layout, epilogue.clone(), threads);
            out.written_by(&[&sides, extra].concat(), kernel)
        });
        let context = format!("{isa} {:?} {:?} {:?}", left.layout, right.layout, out.layout);
        assert_close(&from_operand, &expected, 1e-6 + 1e-7 * depth as f32, &context);
        assert_close(&from_packed, &from_operand, 0.0, &context);
    }
}

#[track_caller]
fn check(left: &View, right: &View, out: &View) {
    check_fused(left, right, out, &Expr::identity(DType::F32), &[], |sum, _| sum);
}

#[test]
fn awkward_sizes_match_plain_sums() {
    let small = [[1, 1, 1], [0, 3, 4], [3, 0, 70], [3, 4, 0], [7, 5, 3], [40, 33, 1]];
    let large = [[1, 600, 331], [9, 530, 65], [3, 70, 700], [61, 1031, 40], [601, 16, 130], [25, 7, 1100]];
    for [rows, depth, columns] in small.into_iter().chain(large) {
        check(&View::dense(1, &[rows, depth]), &View::dense(2, &[depth, columns]), &View::dense(3, &[rows, columns]));
    }
}

#[test]
fn any_strides_and_broadcast_batches() {
    let orders: [[&[usize]; 3]; 6] = [
        [&[0, 1, 2, 3], &[2, 3], &[0, 1, 2, 3]],
        [&[0, 1, 2, 3], &[0, 3, 2], &[0, 1, 2, 3]],
        [&[0, 2, 1, 3], &[0, 1, 2, 3], &[0, 2, 1, 3]],
        [&[3, 2], &[1, 2, 3], &[0, 1, 3, 2]],
        [&[2, 3, 0, 1], &[3, 2, 1, 0], &[3, 2, 1, 0]],
        [&[0, 1, 3], &[2], &[0, 1, 2, 3]],
    ];
    for [left, right, out] in orders {
        for ([rows, depth, columns], gap) in [([1, 19, 140], 0), ([5, 16, 32], 0), ([29, 21, 135], 1)] {
            let view = |seed, rows, columns, order| View::random(seed, &[2, 3, rows, columns], order, gap);
            check(&view(1, rows, depth, left), &view(2, depth, columns, right), &view(3, rows, columns, out));
        }
    }
}

#[test]
fn sixteen_bit_weights_give_the_same_bits() {
    let (depth, columns) = (520, 150);
    for (kept_bits, storage) in [(0xffff_0000u32, Storage::Bf16), (0xffff_e000, Storage::F16)] {
        let mut right = View::dense(2, &[depth, columns]);
        right.values.iter_mut().for_each(|value| *value = f32::from_bits((*value + 2.0).to_bits() & kept_bits) / 4.0);
        let isa = Isa::for_tests().into_iter().max_by_key(|isa| isa.lanes()).unwrap();
        assert!(matches!(&both_forms(isa, &right)[1], Rhs::Packed(matrix, _) if matrix.storage() == storage));
        for rows in [1, 2, 9, 11, 25] {
            check(&View::dense(1, &[rows, depth]), &right, &View::dense(3, &[rows, columns]));
        }
    }
}

#[test]
fn epilogues_see_the_right_rows_and_columns() {
    let expr = Expr::build(&[DType::F32; 4], |e, args| {
        let biased = e.binary(Binary::Add, args[0], args[1])?;
        let sum = e.binary(Binary::Add, biased, args[2])?;
        let squashed = e.unary(Unary::Tanh, sum)?;
        e.binary(Binary::Mul, squashed, args[3])
    });
    let expr = expr.unwrap();
    for [rows, depth, columns] in [[1, 40, 300], [31, 530, 70], [160, 0, 150]] {
        for (right_order, out_order) in [(&[1, 2][..], [0, 1, 2]), (&[0, 1, 2], [0, 1, 2]), (&[1, 2], [0, 2, 1])] {
            let shape = [2, rows, columns];
            let (left, right) =
                (View::dense(1, &[2, rows, depth]), View::random(2, &[2, depth, columns], right_order, 0));
            let extra =
                [&View::random(4, &shape, &[2], 0), &View::dense(5, &shape), &View::random(6, &shape, &[0, 1], 0)];
            let out = View::random(3, &shape, &out_order, 0);
            check_fused(&left, &right, &out, &expr, &extra, |sum, extra| (sum + extra[0] + extra[1]).tanh() * extra[2]);
        }
    }
}

/// `max(sum + bias + residual, 0) * factor`, which has a head and a tail.
fn gated() -> Expr {
    let expr = Expr::build(&[DType::F32; 4], |e, args| {
        let sum = e.add(args[0], args[1]).and_then(|biased| e.add(biased, args[2]))?;
        e.binary(Binary::Max, sum, 0.0).and_then(|rectified| e.mul(rectified, args[3]))
    });
    expr.unwrap()
}

#[test]
fn few_columns_of_a_column_major_left_side_are_transposed() {
    for [rows, depth, columns] in [[5, 3, 2], [16, 24, 4], [67, 2, 1], [301, 33, 3], [1030, 24, 2], [590, 200, 7]] {
        for (right_order, out_order) in [(&[1, 2][..], [0, 1, 2]), (&[0, 2, 1], [0, 2, 1])] {
            let shape = [2, rows, columns];
            let (left, right) = (
                View::random(1, &[2, rows, depth], &[0, 2, 1], 0),
                View::random(2, &[2, depth, columns], right_order, 0),
            );
            let extra = [&View::random(4, &shape, &[2], 0), &View::dense(5, &shape), &View::dense(6, &shape)];
            let out = View::random(3, &shape, &out_order, 1);
            check(&left, &right, &out);
            check_fused(&left, &right, &out, &gated(), &extra, |sum, x| (sum + x[0] + x[1]).max(0.0) * x[2]);

            let (isa, form) = (Isa::best(), Rhs::Operand(right.layout.clone()));
            let method = Gemm::new(isa, &left.layout, form, &out.layout, Epilogue::none(isa), 1).describe();
            assert_eq!(method.contains("transposed"), 2 * columns <= isa.lanes(), "{method}");
        }
    }
}

#[test]
fn a_product_of_one_row_has_the_bits_of_a_gemm() {
    let columns = [2, 7, 16, 32, 41, 64, 96, 128, 139, 200, 333];
    for (columns, depth) in columns.into_iter().flat_map(|columns| [(columns, 1), (columns, 2), (columns, 37)]) {
        let (left, mut right) = (View::dense(1, &[1, depth]), View::dense(2, &[depth, columns]));
        let last = right.position(0, depth - 1, columns - 1);
        (right.values[0], right.values[last]) = (f32::NAN, f32::INFINITY);
        let [out, bias, residual, factor] = [3, 4, 5, 6].map(|seed| View::dense(seed, &[1, columns]));
        for isa in Isa::for_tests() {
            let [_, Rhs::Packed(matrix, _)] = both_forms(isa, &right) else { panic!("the second form is packed") };
            let fused = Epilogue::new(isa, &gated(), &out.layout.shape, &vec![out.layout.clone(); 3]).unwrap();
            for (epilogue, operands) in
                [(Epilogue::none(isa), &[&left][..]), (fused, &[&left, &bias, &residual, &factor])]
            {
                let ([a, c], b) = ([&left.layout, &out.layout], Rhs::Packed(matrix.clone(), Vec::new()));
                let expected =
                    out.written_by(operands, |threads| Gemm::new(isa, a, b.clone(), c, epilogue.clone(), threads));
                let found = out.written_by(operands, |_| RowProduct::new([a, c], matrix.clone(), epilogue.clone()));
                let is_same = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
                assert!(found.iter().zip(&expected).all(is_same), "{isa}: {depth} by {columns}");
            }
        }
    }
}

#[test]
fn a_grid_covers_every_result_once() {
    let isa = Isa::best();
    for (rows, columns, threads) in [(1, 5000, 2), (128, 768, 2), (1500, 384, 7), (197, 40, 64), (7, 1, 3)] {
        let sizes = Sizes { batches: 2, m: rows, k: 300, n: columns };
        let grid = Grid::new(isa, isa.mr(), sizes, 100, Overheads { rows: 4, columns: 4 }, threads);
        let mut counts = vec![vec![0; columns.div_ceil(isa.nr())]; 2 * rows];
        for cell in (0..grid.tasks()).map(|index| grid.cell(index)) {
            assert!(cell.rows.len() <= grid.block_rows && cell.panels.len() <= grid.group_panels);
            for row in cell.rows {
                counts[cell.batch * rows + row][cell.panels.clone()].iter_mut().for_each(|count| *count += 1);
            }
        }
        assert!(counts.iter().flatten().all(|&count| count == 1), "{grid:?}");
    }
}

#[test]
fn rounded_weights_meet_a_rounded_left_side_only_in_pairs() {
    let round = |value: f64| half::bf16::from_f32(value as f32).to_f64();
    let cases = [([13, 2210, 70], [0, 1]), ([1, 530, 128], [0, 1]), ([31, 34, 130], [1, 0]), ([7, 515, 128], [0, 1])];
    for ([rows, depth, columns], order) in cases.into_iter().chain([17, 40, 49].map(|n| ([35, 70, n], [0, 1]))) {
        let (left, right) = (View::random(1, &[rows, depth], &order, 1), View::random(2, &[depth, columns], &order, 0));
        let (out, bytes) = (View::dense(3, &[rows, columns]), bytemuck::cast_slice(&right.values));
        let source = MatrixSource { bytes, storage: Storage::F32, offset: 0, layout: &right.layout, batch_axes: 0 };
        for isa in Isa::for_tests() {
            let matrix = Arc::new(PackedMatrix::rounded(isa, &source, ThreadPool::shared(2)).unwrap());
            assert_eq!(matrix.pairs().is_some(), Bf16Dot::detect(isa).is_some() && depth % 2 == 0);
            let sum = |(_, row, column): (usize, usize, usize)| {
                let rounds = matrix.panel(0, column / isa.nr()).storage == Storage::Bf16;
                let product = |k| match (left.get(0, row, k), right.get(0, k, column)) {
                    (a, b) if rounds && matrix.pairs().is_some() => round(a) * round(b),
                    (a, b) if rounds => a * round(b),
                    (a, b) => a * b,
                };
                (0..depth).map(product).sum::<f64>() as f32
            };
            let side = || Rhs::Packed(matrix.clone(), Vec::new());
            let kernel = |threads| Gemm::new(isa, &left.layout, side(), &out.layout, Epilogue::none(isa), threads);
            let expected: Vec<f32> = out.cells().map(sum).collect();
            assert_close(&out.written_by(&[&left], kernel), &expected, 1e-7 * depth as f32, &format!("{isa} {depth}"));
        }
    }
}

#[test]
fn a_left_side_a_residual_and_a_result_of_bf16_give_the_bits_of_rounded_ones() {
    // Read in place, at odd strides, by columns, in several blocks of K, and by weights that make no pairs.
    let cases: [([usize; 3], &[usize], usize); 7] = [
        ([48, 64, 128], &[0, 1], 0),
        ([37, 38, 23], &[0, 1], 2),
        ([1, 32, 109], &[0, 1], 0),
        ([9, 16, 40], &[0, 1], 1),
        ([20, 34, 70], &[1, 0], 0),
        ([7, 2210, 50], &[0, 1], 0),
        ([30, 19, 3], &[1, 0], 0),
    ];
    let epilogue = |dtype: DType, has_tail: bool| {
        Expr::build(&[DType::F32, DType::F32, dtype], |e, args| {
            let residual = e.cast(args[2], DType::F32);
            let sum = e.add(args[0], args[1]).and_then(|biased| e.add(biased, residual))?;
            let clamped = e.binary(Binary::Max, sum, -1.0)?;
            let result = if has_tail { e.unary(Unary::Neg, clamped)? } else { clamped };
            Ok(e.cast(result, dtype))
        })
    };
    for (([rows, depth, columns], order, gap), has_tail) in cases.into_iter().flat_map(|x| [(x, false), (x, true)]) {
        let (left, right) = (View::random(1, &[rows, depth], order, gap), View::dense(2, &[depth, columns]));
        let [out, mut residual] = [3, 4].map(|seed| View::random(seed, &[rows, columns], &[0, 1], gap));
        let (bias, bytes) = (View::random(5, &[rows, columns], &[1], 0), bytemuck::cast_slice(&right.values));
        residual.values[..2].copy_from_slice(&[f32::NAN, f32::INFINITY]);
        let source = MatrixSource { bytes, storage: Storage::F32, offset: 0, layout: &right.layout, batch_axes: 0 };
        for isa in Isa::for_tests() {
            let matrix = Arc::new(PackedMatrix::rounded(isa, &source, ThreadPool::shared(1)).unwrap());
            let kernel = |dtype: DType, threads| {
                let (expr, operands) =
                    (epilogue(dtype, has_tail).unwrap(), [&bias, &residual].map(|x| x.layout.clone()));
                let epilogue = Epilogue::new(isa, &expr, &out.layout.shape, &operands).unwrap();
                let gemm = if dtype == DType::BF16 { Gemm::of_bf16 } else { Gemm::new };
                gemm(isa, &left.layout, Rhs::Packed(matrix.clone(), Vec::new()), &out.layout, epilogue, threads)
            };
            let wide = out.written_by(&[&left.rounded(), &bias, &residual.rounded()], |n| kernel(DType::F32, n));
            let narrow = [&left.narrowed(), &bias, &residual.narrowed()];
            let found = out.narrowly_written_by(&narrow, |threads| kernel(DType::BF16, threads));
            assert_close(&found, &rounded(&wide), 0.0, &format!("{isa}: {rows} by {depth} by {columns}"));
            assert_eq!(kernel(DType::BF16, 1).narrows, matrix.pairs().is_some() && !has_tail && depth < 100);
        }
    }
}

#[test]
fn quantized_weights_give_the_bits_of_decoded_ones() {
    let (mut rng, pool, columns) = (SmallRng::seed_from_u64(1), ThreadPool::shared(2), 140);
    let grids = [Some([1, 33]), Some([11, 11]), Some([44, 1]), Some([1, 1])];
    let cases = FORMATS.iter().map(|format| (format, None));
    let with_grids =
        FORMATS.iter().filter(|format| format.is_bare()).flat_map(|format| grids.map(|grid| (format, grid)));
    for (format, grid) in cases.chain(with_grids) {
        // Deeper than one block of the GEMM, which then starts inside a block of the format.
        let depth = if grid.is_some() { 1056 } else { 1280 };
        let (mut bytes, mut weights, mut block_weights) = (Vec::new(), Vec::<f32>::new(), vec![0.0f32; format.block()]);
        while weights.len() < columns * depth {
            let block: Vec<u8> = (0..format.bytes()).map(|_| rng.random()).collect();
            format.decode(&block, &mut block_weights);
            // One column may have any scales.
            if weights.len() < depth || block_weights.iter().all(|weight| weight.abs() < 256.0) {
                bytes.extend(block);
                weights.extend(&block_weights);
            }
        }
        let grid = grid.map(|groups| groups.map(|groups| View::dense(groups as u64, &[columns, groups]).values));
        if let Some([zeros, scales]) = &grid {
            let count = weights.len();
            for (at, weight) in weights.iter_mut().enumerate() {
                *weight = (*weight - zeros[at * zeros.len() / count]) * scales[at * scales.len() / count];
            }
        }
        for (isa, rows) in Isa::for_tests().into_iter().flat_map(|isa| [(isa, 1), (isa, 7)]) {
            let blocks = Arc::new(InterleavedWords::of_blocks(isa, &bytes, columns, format, pool).unwrap());
            let pack =
                |values: &Vec<f32>| InterleavedWords::of_floats(isa, bytemuck::cast_slice(values), columns, pool);
            let grid = grid.as_ref().map(|grid| grid.each_ref().map(|values| Arc::new(pack(values).unwrap())));
            let quantized = Rhs::Quantized(QuantizedMatrix::new(isa, format, blocks, grid));

            let layout = &Layout { shape: vec![depth, columns], strides: vec![1, depth as isize] };
            let bytes = bytemuck::cast_slice(&weights);
            let source = MatrixSource { bytes, storage: Storage::F32, offset: 0, layout, batch_axes: 0 };
            let matrix = Arc::new(PackedMatrix::new(isa, &source, pool).unwrap());
            let (left, out) = (View::random(5, &[rows, depth], &[1, 0], 1), View::dense(6, &[rows, columns]));
            let product = |side: Rhs| {
                let kernel =
                    |threads| Gemm::new(isa, &left.layout, side.clone(), &out.layout, Epilogue::none(isa), threads);
                out.written_by(&[&left], kernel)
            };
            let plain = Rhs::Packed(matrix, Vec::new());
            let is_same = |(a, b): (&f32, f32)| *a == b || a.is_nan() && b.is_nan();
            assert!(product(quantized).iter().zip(product(plain)).all(is_same), "{isa} {rows} {format}");
        }
    }
}

#[test]
fn each_thread_hands_over_once_at_the_end_of_its_share() {
    let next = [10..11, 20..21, 30..31];
    for (batches, expected) in [(7, vec![(2, 10), (4, 20), (6, 30)]), (2, vec![(0, 10), (1, 20)]), (1, vec![(0, 10)])] {
        let sizes = Sizes { batches, m: 1, k: 1, n: 1 };
        let grid = Grid::new(Isa::best(), 6, sizes, 6, Overheads { rows: 0, columns: 0 }, 3);
        let handover = |index| grid.handover(index, &next).map(|region| (index, region.start.addr()));
        assert_eq!((0..grid.tasks()).filter_map(handover).collect::<Vec<_>>(), expected);
        assert_eq!(grid.first_cell(1, 3).batch, expected.get(1).map_or(0, |_| expected[0].0 + 1));
    }
}
