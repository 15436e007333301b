use frit_ir::{Op, Tensor, Unary};

use super::*;
use crate::strided::{Random, Strided, assert_close, evaluate};

const SHAPE: [usize; 3] = [3, 13, 70];

type Body = fn(&mut ExprBuilder, &[Reg]) -> Result<Reg>;

/// The arguments are the matmul, a bias, a residual, and a scale for each batch and column.
fn expression(body: Body) -> Expr {
    Expr::build(&[DType::F32; 4], body).unwrap()
}

fn tensors() -> [Tensor; 4] {
    let mut random = Random::new();
    [SHAPE, [1, 1, 70], SHAPE, [3, 1, 70]].map(|shape| random.tensor(DType::F32, &shape))
}

fn operands() -> Vec<Strided> {
    tensors().iter().map(|tensor| Strided::holding(tensor, Layout::dense(tensor.shape()))).collect()
}

fn epilogue(isa: Isa, expr: &Expr) -> Epilogue {
    let layouts: Vec<_> = operands()[1..].iter().map(|operand| operand.broadcast(&SHAPE)).collect();
    Epilogue::new(isa, expr, &SHAPE, &layouts).unwrap()
}

const CASES: [(Body, Head, bool); 6] = [
    (|_, x| Ok(x[0]), Head { bias: None, residual: None, widens: false, clamp: None }, false),
    (
        |e, x| e.add(x[1], x[0]).and_then(|y| e.add(y, x[2])).and_then(|y| e.max(y, 0.0)).and_then(|y| e.min(y, 6.0)),
        Head { bias: Some(0), residual: Some((1, 70)), widens: false, clamp: Some((0.0, 6.0)) },
        false,
    ),
    (
        |e, x| e.add(x[0], x[1]).and_then(|y| e.unary(Unary::Gelu, y)).and_then(|y| e.mul(y, x[3])),
        Head { bias: Some(0), residual: None, widens: false, clamp: None },
        true,
    ),
    // The sum is read twice, so the head must end there.
    (
        |e, x| e.add(x[0], x[1]).and_then(|y| e.max(y, 0.0).and_then(|z| e.mul(y, z))),
        Head { bias: Some(0), residual: None, widens: false, clamp: None },
        true,
    ),
    // This operand's rows are not evenly spaced.
    (|e, x| e.add(x[0], x[3]), Head { bias: None, residual: None, widens: false, clamp: None }, true),
    (
        |e, x| e.min(x[0], -1.0).and_then(|y| e.max(y, 1.0)).map(|y| e.cast(y, DType::F16)),
        Head { bias: None, residual: None, widens: false, clamp: Some((1.0, 1.0)) },
        true,
    ),
];

#[test]
fn the_head_takes_what_a_tile_can_do() {
    for (body, head, has_tail) in CASES {
        let epilogue = epilogue(Isa::best(), &expression(body));
        assert_eq!((epilogue.head(), epilogue.has_tail()), (head, has_tail), "{}", epilogue.describe());
    }
}

/// The matmul after `head`, computed plainly.
fn through(head: Head) -> Strided {
    let tensors = tensors();
    let value = |operand: usize, at: usize| tensors[operand].get(at).to_f64() as f32;
    let (low, high) = head.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
    let finish = |at: usize| {
        let bias = head.bias.map_or(0.0, |bias| value(bias + 1, at % 70));
        let residual = head.residual.map_or(0.0, |(residual, _)| value(residual + 1, at));
        (value(0, at) + bias + residual).clamp(low, high)
    };
    Strided::holding(&Tensor::vector((0..39 * 70).map(finish).collect()), Layout::dense(&[39 * 70]))
}

#[test]
fn blocks_of_any_shape_match_the_reference() {
    for (isa, (body, ..)) in Isa::for_tests().into_iter().flat_map(|isa| CASES.map(|case| (isa, case))) {
        let (expr, mut operands) = (expression(body), operands());
        let (epilogue, pointers) = (epilogue(isa, &expr), operands.iter_mut().map(Strided::start).collect::<Vec<_>>());
        let expected = evaluate(Op::Map(expr.clone()), &tensors()).unwrap().reshaped(&[39, 70]).unwrap();
        for (height, width, tail_only, strides) in
            [(6, 64, true, [70, 1]), (39, 70, false, [70, 1]), (7, 3, false, [72, 1]), (20, 33, true, [1, 39])]
        {
            let mut product = through(if tail_only { epilogue.head() } else { Head::default() });
            let mut output = Strided::empty(expr.dtype(), Layout { shape: vec![39, 70], strides: strides.to_vec() });
            for ((row, rows), (column, columns)) in
                pieces(39, height).flat_map(|rows| pieces(70, width).map(move |columns| (rows, columns)))
            {
                let values = product.start().cast::<f32>().wrapping_add(row * 70 + column);
                let block = Block { values, stride: 70, row, column, rows, columns };
                let offset = (row as isize * strides[0] + column as isize * strides[1]) * expr.dtype().size() as isize;
                let start = output.start().wrapping_offset(offset);
                let target = Target { start, row_stride: strides[0], column_stride: strides[1] };
                // SAFETY: the block lies within every operand.
                unsafe {
                    match (expr.dtype() == DType::F32 && strides == [70, 1], tail_only) {
                        (true, true) => epilogue.apply_tail(&pointers[1..], block),
                        (true, false) => epilogue.apply(&pointers[1..], block),
                        (false, true) => epilogue.apply_tail_into(&pointers[1..], block, target),
                        (false, false) => epilogue.apply_into(&pointers[1..], block, target),
                    }
                }
            }
            let result = if expr.dtype() == DType::F32 && strides == [70, 1] { product } else { output };
            assert_close(&result.tensor().reshaped(&[39, 70]).unwrap(), &expected, 1e-6, 2e-6, &(isa, &expr, height));
        }
    }
}

#[test]
fn what_could_fault_is_refused() {
    let expr = Expr::build(&[DType::I32], |builder, args| builder.div(7.0, args[0])).unwrap();
    let error = Epilogue::new(Isa::best(), &expr, &SHAPE, &[]).unwrap_err();
    assert_eq!(error.to_string(), "an epilogue can't divide integers");
}
