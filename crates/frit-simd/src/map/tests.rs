use frit_ir::{Binary, DType, ExprBuilder, Instr, Reg, Scalar, Tensor, Unary};
use rand::Rng;

use super::*;
use crate::Launch;
use crate::strided::{Random, Strided, assert_close, evaluate, launch};

const SHAPES: [&[usize]; 11] =
    [&[], &[0], &[3, 0, 2], &[1], &[1031], &[5, 17], &[97, 3], &[37, 41], &[2, 3, 520], &[9, 2, 2, 3], &[3, 19, 2, 33]];

fn run(isa: Isa, expr: &Expr, inputs: &[Tensor], like: &Tensor, random: &mut Random) -> Result<Tensor, Fault> {
    let mut placed: Vec<_> = inputs.iter().map(|input| random.place(input)).collect();
    let layouts: Vec<_> = placed.iter().map(|input| input.broadcast(like.shape())).collect();
    let output = random.room_for(like);
    launch(&mut placed, &output, |threads| Box::new(Map::new(isa, expr, &layouts, &output.layout, threads).unwrap()))
}

fn check(isa: Isa, expr: &Expr, inputs: &[Tensor], relative: f64, absolute: f64, random: &mut Random) {
    let expected = evaluate(frit_ir::Op::Map(expr.clone()), inputs).unwrap();
    let actual = run(isa, expr, inputs, &expected, random).unwrap();
    assert_close(&actual, &expected, relative, absolute, &(isa, expr, inputs));
}

/// A few units in the last place, or one where a wider result is rounded.
fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1.0 / 128.0,
        DType::F16 => 1.0 / 1024.0,
        DType::F32 => 5e-7,
        _ => 0.0,
    }
}

#[test]
fn unary_functions_match_the_reference() {
    let mut random = Random::new();
    for (&function, &dtype) in Unary::ALL.iter().flat_map(|function| DType::ALL.iter().map(move |to| (function, to))) {
        let Ok(expr) = Expr::build(&[dtype], |builder, args| builder.unary(function, args[0])) else { continue };
        let mut input = random.wild_tensor(dtype, &[203]);
        let absolute = match function {
            // These differ at negative infinity, where the limit is zero and the formula gives NaN.
            Unary::Gelu | Unary::GeluTanh | Unary::Silu => {
                input = random.tensor(dtype, &[203]);
                3e-7
            }
            _ => 2e-38,
        };
        let is_approximate =
            dtype == DType::F64 && matches!(function, Unary::Exp | Unary::Log | Unary::Tanh | Unary::Sigmoid);
        let relative = if is_approximate { 4.0 * f64::EPSILON } else { rounding(dtype) };
        for isa in Isa::for_tests() {
            check(isa, &expr, std::slice::from_ref(&input), relative, absolute, &mut random);
        }
    }
}

#[test]
fn binary_functions_match_the_reference() {
    let mut random = Random::new();
    for (&function, &dtype) in Binary::ALL.iter().flat_map(|function| DType::ALL.iter().map(move |to| (function, to))) {
        let Ok(expr) = Expr::build(&[dtype; 2], |builder, args| builder.binary(function, args[0], args[1])) else {
            continue;
        };
        let [a, mut b] = [(); 2].map(|()| random.wild_tensor(dtype, &[403]));
        if dtype.is_integer() && matches!(function, Binary::Div | Binary::Rem | Binary::Mod) {
            let inputs = [a.clone(), b.clone()];
            assert_eq!(run(Isa::best(), &expr, &inputs, &a, &mut random), Err(Fault::DivisionByZero));
            let mut divisors =
                inputs[1].scalars().map(|value| if value.bits() == 0 { Scalar::from(-1) } else { value });
            b = random.tensor_of(dtype, &[403], |_| divisors.next().unwrap());
        }
        let relative = if function == Binary::Pow { rounding(dtype) } else { 0.0 };
        for isa in Isa::for_tests() {
            check(isa, &expr, &[a.clone(), b.clone()], relative, 0.0, &mut random);
        }
    }
}

#[test]
fn casts_and_selections_match_the_reference() {
    let mut random = Random::new();
    for (&from, &to) in DType::ALL.iter().flat_map(|from| DType::ALL.iter().map(move |to| (from, to))) {
        let expr = Expr::build(&[from, DType::Bool, to], |builder, args| {
            let value = builder.cast(args[0], to);
            builder.select(args[1], value, args[2])
        });
        let inputs = [from, DType::Bool, to].map(|dtype| random.wild_tensor(dtype, &[211]));
        for isa in Isa::for_tests() {
            check(isa, expr.as_ref().unwrap(), &inputs, 0.0, 0.0, &mut random);
        }
    }
}

#[test]
fn a_cast_of_a_broadcast_column_fills_whole_rows() {
    let mut random = Random::new();
    for (&from, &to) in DType::ALL.iter().flat_map(|from| DType::ALL.iter().map(move |to| (from, to))) {
        // The second argument only gives the result its shape.
        let expr = Expr::build(&[from, DType::Bool], |builder, args| Ok(builder.cast(args[0], to))).unwrap();
        let inputs = [random.wild_tensor(from, &[2, 1]), random.tensor(DType::Bool, &[2, 75])];
        for isa in Isa::for_tests() {
            check(isa, &expr, &inputs, 0.0, 0.0, &mut random);
        }
    }
}

/// Exact operations on whichever earlier results have fitting types.
fn random_expression(builder: &mut ExprBuilder, args: &[Reg], random: &mut Random) -> Reg {
    use Binary::{Add, Le, Max, Min, Mul, Sub, Xor};
    let mut regs = args.to_vec();
    for _ in 0..random.0.random_range(0..14) {
        let (a, b, c) = (regs[regs.len() - 1], random.pick(&regs), random.pick(&regs));
        let dtype = builder.dtype(a);
        let b = match random.0.random_bool(0.3) {
            true => builder.constant(Scalar::from_f64(dtype, random.0.random_range(-3.0..3.0))),
            false => builder.cast(b, dtype),
        };
        let (instr, dtype) = match random.0.random_range(0..12) {
            0 => (Instr::Cast(a), random.pick(&[DType::F32, DType::F32, DType::I64, DType::F16, DType::U8])),
            1 => (Instr::Select(builder.cast(c, DType::Bool), a, b), dtype),
            2 => (Instr::Unary(Unary::Abs, c), dtype),
            3 => (Instr::Bitcast(builder.cast(a, DType::U8)), DType::I8),
            _ => (Instr::Binary(random.pick(&[Add, Add, Sub, Mul, Mul, Min, Max, Le, Xor]), a, b), dtype),
        };
        regs.extend(builder.append(instr, dtype));
    }
    regs[regs.len() - 1]
}

#[test]
fn expressions_over_any_layouts_match_the_reference() {
    let mut random = Random::new();
    for case in 0..900 {
        let (shape, isa) = (SHAPES[case % SHAPES.len()], random.pick(&Isa::for_tests()));
        let dtypes = [random.pick(&[DType::Bool, DType::I64, DType::F32]), DType::F32, DType::F32];
        let inputs = dtypes.map(|dtype| {
            let shape: Vec<_> = shape.iter().map(|&len| random.pick(&[len, len, 1])).collect();
            random.tensor(dtype, &shape)
        });
        let expr = Expr::build(&dtypes, |builder, args| Ok(random_expression(builder, args, &mut random))).unwrap();
        check(isa, &expr, &inputs, 0.0, 0.0, &mut random);
    }
}

#[test]
fn idioms_match_the_reference() {
    fn quantized(e: &mut ExprBuilder, x: &[Reg], dtype: DType) -> Result<Reg> {
        let whole = e.div(x[0], x[1]).and_then(|y| e.unary(Unary::Round, y))?;
        e.add(x[2], whole).map(|y| e.cast(y, dtype))
    }
    fn centered(e: &mut ExprBuilder, x: &[Reg], dtype: DType) -> Result<Reg> {
        e.div(x[0], x[1]).and_then(|y| e.unary(Unary::Round, y)).map(|y| e.cast(y, dtype))
    }
    fn hard_sigmoid(e: &mut ExprBuilder, x: &[Reg]) -> Result<Reg> {
        e.mul(x[0], 0.2).and_then(|y| e.add(y, x[1])).and_then(|y| e.max(y, 0.0)).and_then(|y| e.min(1.0, y))
    }
    type Body = fn(&mut ExprBuilder, &[Reg]) -> Result<Reg>;
    // Each has the number of passes that it should take.
    let cases: [(Body, usize); 10] = [
        (|e, x| centered(e, x, DType::U8), 1),
        (|e, x| centered(e, x, DType::I8), 1),
        (|e, x| quantized(e, x, DType::U8), 1),
        (|e, x| quantized(e, x, DType::I8), 1),
        (|e, x| hard_sigmoid(e, x).and_then(|y| e.mul(x[0], y)), 1),
        (|e, x| hard_sigmoid(e, x).and_then(|y| e.mul(x[2], y)), 3),
        (|e, x| e.lt(x[0], x[1]).and_then(|test| e.mul(x[2], x[0]).and_then(|y| e.select(test, y, x[0]))), 1),
        (|e, x| e.lt(x[1], x[0]).and_then(|test| e.mul(x[2], x[0]).and_then(|y| e.select(test, y, x[0]))), 3),
        (|e, x| e.sub(x[0], x[1]).and_then(|y| e.mul(x[2], y)), 1),
        (|e, x| e.mul(x[0], x[1]).and_then(|y| e.add(y, y)), 2),
    ];
    let mut random = Random::new();
    for (isa, (body, passes)) in Isa::for_tests().into_iter().flat_map(|isa| cases.map(|case| (isa, case))) {
        let expr = Expr::build(&[DType::F32; 3], body).unwrap();
        assert_eq!(Program::new(isa, &expr).unwrap().cost(), passes, "{expr}");
        check(isa, &expr, &[(); 3].map(|()| random.wild_tensor(DType::F32, &[2003])), 0.0, 0.0, &mut random);
    }
}

#[test]
fn copies_of_every_width_keep_their_bits() {
    let mut random = Random::new();
    for (shape, dtype) in
        SHAPES.iter().flat_map(|shape| [DType::U8, DType::F16, DType::F32, DType::I64].map(|to| (shape, to)))
    {
        let input = [random.wild_tensor(dtype, shape)];
        for isa in Isa::for_tests().repeat(5) {
            assert_eq!(run(isa, &Expr::identity(dtype), &input, &input[0], &mut random).as_ref(), Ok(&input[0]));
        }
    }
}

#[test]
fn the_output_may_be_an_input() {
    let mut random = Random::new();
    let expr = Expr::build(&[DType::F32], |e, x| e.mul(x[0], 3.0).and_then(|y| e.sub(y, x[0]))).unwrap();
    for (shape, expr) in SHAPES.repeat(3).into_iter().zip([expr, Expr::identity(DType::F32)].iter().cycle()) {
        let input = random.tensor(DType::F32, shape);
        let mut placed = random.place(&input);
        let map = Map::new(Isa::best(), expr, &[placed.layout.clone()], &placed.layout, 2).unwrap();
        let operands = [placed.start(); 2];
        // SAFETY: the output is exactly the input.
        unsafe { Launch::new(&map, &operands, 2) }.unwrap().run().unwrap();
        assert_eq!(Strided::tensor(&placed), evaluate(frit_ir::Op::Map(expr.clone()), &[input]).unwrap());
    }
}

#[test]
fn many_live_values_shrink_the_blocks_until_they_are_refused() {
    let sum_of = |terms: u32| {
        Expr::build(&[DType::F64], |e, x| {
            let terms: Vec<_> = (0..terms).map(|term| e.mul(x[0], f64::from(term))).collect::<Result<_>>()?;
            terms.into_iter().try_fold(x[0], |sum, term| e.add(sum, term))
        })
        .unwrap()
    };
    let (mut random, layout) = (Random::new(), Layout::dense(&[7, 45]));
    check(Isa::best(), &sum_of(60), &[random.tensor(DType::F64, &[7, 45])], 0.0, 0.0, &mut random);
    let error = Map::new(Isa::best(), &sum_of(99), std::slice::from_ref(&layout), &layout, 1).unwrap_err();
    assert_eq!(error.kind(), frit_ir::ErrorKind::Unsupported);
}
