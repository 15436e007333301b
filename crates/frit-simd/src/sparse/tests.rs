use frit_ir::{DType, Expr, Limits, Message, Op, Reduction, Scalar, Sizes, Tensor, Unary, eval};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::aggregate::PIECE;
use super::*;
use crate::strided::{Random, Strided, assert_close, evaluate, launch};
use crate::{Epilogue, Fault, Isa, Launch, Layout};

const KINDS: [Reduction; 4] = [Reduction::Sum, Reduction::Mean, Reduction::Max, Reduction::Min];

fn dense(tensor: &Tensor) -> Strided {
    Strided::holding(tensor, Layout::dense(tensor.shape()))
}

fn offsets(dtype: DType, degrees: &[usize]) -> Tensor {
    let offset = |row: usize| Ok(Scalar::from_i128(dtype, degrees[..row].iter().sum::<usize>() as i128));
    Tensor::from_fn(dtype, &[degrees.len() + 1], &Limits::default(), offset).unwrap()
}

fn indices(seed: u64, count: usize, bound: i64) -> Tensor {
    let mut rng = SmallRng::seed_from_u64(seed);
    Tensor::vector((0..count).map(|_| rng.random_range(-bound..bound)).collect::<Vec<i64>>())
}

/// A gathered row; the same times a plain operand; and a function of two gathered rows and a plain operand.
fn message(form: usize) -> Message {
    let expr = Expr::build(&[DType::F32; 3], |e, args| match form {
        0 => Ok(args[0]),
        1 => e.mul(args[0], args[1]),
        _ => e.sub(args[0], args[2]).and_then(|gap| e.unary(Unary::Abs, gap)).and_then(|gap| e.mul(gap, args[1])),
    });
    Message { expr: expr.unwrap(), gathered: [true, false, true][..=form].to_vec() }
}

/// The inputs of [`message`], where the plain operand has the trailing axes `own`.
fn message_inputs(random: &mut Random, form: usize, entries: usize, trailing: &[usize], own: &[usize]) -> Vec<Tensor> {
    let mut tensor = |first: usize, rest: &[usize]| random.tensor(DType::F32, &[&[first], rest].concat());
    let (table, plain, other) = (tensor(11, trailing), tensor(entries, own), tensor(5, trailing));
    [table, indices(1, entries, 11), plain, other, indices(2, entries, 5)][..message(form).input_count()].to_vec()
}

/// Runs an aggregation of `placed`, which holds `inputs`: the offsets, then those of the message.
fn aggregate(
    isa: Isa,
    kind: Reduction,
    form: usize,
    inputs: &[Tensor],
    placed: &mut [Strided],
) -> Result<Tensor, Fault> {
    let dtypes: Vec<_> = inputs.iter().map(Tensor::dtype).collect();
    let layouts: Vec<_> = placed.iter().map(|input| input.layout.clone()).collect();
    let out = Layout::dense(&[&[inputs[0].count() - 1], &inputs[1].shape()[1..]].concat());
    launch(placed, &Strided::empty(DType::F32, out.clone()), |threads| {
        let spec = MessageSpec { message: &message(form), dtypes: &dtypes[1..], inputs: &layouts[1..] };
        Box::new(Aggregate::new(isa, kind, dtypes[0], spec, &out, Epilogue::none(isa), threads).unwrap())
    })
}

#[track_caller]
fn check_aggregate(random: &mut Random, kind: Reduction, form: usize, degrees: &[usize], trailing: &[usize]) {
    let own: Vec<_> =
        trailing.iter().enumerate().map(|(axis, &n)| if axis + 1 == trailing.len() { 1 } else { n }).collect();
    let mut inputs = message_inputs(random, form, degrees.iter().sum(), trailing, &own);
    inputs.insert(0, offsets(random.pick(&[DType::I32, DType::I64]), degrees));
    let expected = evaluate(Op::Aggregate { kind, message: message(form) }, &inputs).unwrap();
    for isa in Isa::for_tests() {
        let mut placed: Vec<_> = inputs.iter().map(dense).collect();
        if random.pick(&[false, false, true]) {
            placed[1..].iter_mut().zip(&inputs[1..]).for_each(|(place, input)| *place = random.place(input));
        }
        let found = aggregate(isa, kind, form, &inputs, &mut placed).unwrap();
        let longest = degrees.iter().max().map_or(0.0, |&degree| degree as f64);
        assert_close(&found, &expected, 1e-5, 1e-5 + 2e-6 * longest, &(isa, kind, form, trailing));
    }
}

#[test]
fn aggregates_match_at_every_width() {
    let mut random = Random::new();
    let widths = [1, 3, 7, 8, 16, 17, 33, 40, 63, 65, 71, 97, 112, 128, 131, 150, 1100].map(|width| vec![width]);
    for trailing in widths.into_iter().chain([vec![], vec![3, 5], vec![2, 3, 19], vec![4, 1]]) {
        for (form, kind) in (0..3).flat_map(|form| KINDS.map(|kind| (form, kind))) {
            check_aggregate(&mut random, kind, form, &[0, 3, 1, 0, 0, 7, 2, 0], &trailing);
        }
    }
}

#[test]
fn rows_may_be_empty_or_span_windows_and_pieces() {
    let mut random = Random::new();
    let many: Vec<_> = (0..700).map(|row| row * 7 % 11).collect();
    let graphs: [&[usize]; 5] = [&[0; 200], &[1], &[PIECE, 0, PIECE], &[5, 3 * PIECE + 9, 0, 300, PIECE + 1, 2], &many];
    for degrees in graphs {
        for (form, kind) in (0..3).flat_map(|form| KINDS.map(|kind| (form, kind))) {
            check_aggregate(&mut random, kind, form, degrees, &[19]);
        }
    }
    check_aggregate(&mut random, Reduction::Mean, 0, &[3, 70 * PIECE, 1], &[]);
}

#[test]
fn a_nan_anywhere_in_a_row_is_its_extreme() {
    let table = Tensor::vector(vec![1.0, f32::NAN, 2.0]);
    let inputs = [offsets(DType::I64, &[2, 2, 2]), table, Tensor::vector(vec![1i64, 0, 2, 1, 0, 2])];
    for isa in Isa::for_tests() {
        for (kind, last) in [(Reduction::Max, 2.0), (Reduction::Min, 1.0)] {
            let found = aggregate(isa, kind, 0, &inputs, &mut inputs.each_ref().map(dense)).unwrap();
            let found = found.values::<f32>().unwrap();
            assert!(found[0].is_nan() && found[1].is_nan() && found[2] == last, "{isa} {kind:?}: {found:?}");
        }
    }
}

#[test]
fn broken_offsets_and_indices_are_faults() {
    let fault = |offsets: &[i64], indices: &[i64]| {
        let inputs =
            [Tensor::vector(offsets.to_vec()), Tensor::vector(vec![1f32; 4]), Tensor::vector(indices.to_vec())];
        aggregate(Isa::best(), Reduction::Sum, 0, &inputs, &mut inputs.each_ref().map(dense)).unwrap_err()
    };
    assert_eq!(fault(&[0, 1, 3], &[0, 4, 1]), Fault::IndexOutOfRange { index: 4, bound: 4 });
    assert_eq!(fault(&[0, 1, 3], &[0, 1, -5]), Fault::IndexOutOfRange { index: -5, bound: 4 });
    for (offsets, position) in
        [([1, 1, 3, 3], 0), ([0, 2, 1, 3], 2), ([0, -1, 1, 3], 1), ([0, 1 << 40, 3, 3], 1), ([0, 1, 2, 2], 3)]
    {
        assert_eq!(fault(&offsets, &[0; 3]), Fault::BrokenOffsets { position, offset: offsets[position], entries: 3 });
    }
}

#[test]
fn message_sums_match() {
    let mut random = Random::new();
    for (entries, trailing) in [(1, &[1][..]), (300, &[7]), (5, &[0]), (31, &[3, 16]), (1000, &[37]), (9, &[2, 1, 700])]
    {
        for (form, isa) in Isa::for_tests().into_iter().flat_map(|isa| (0..3).map(move |form| (form, isa))) {
            let (message, inputs) = (message(form), message_inputs(&mut random, form, entries, trailing, trailing));
            let expected = evaluate(Op::MessageSums(message.clone()), &inputs).unwrap();
            let mut placed: Vec<_> = inputs.iter().map(|input| random.place(input)).collect();
            let dtypes: Vec<_> = inputs.iter().map(Tensor::dtype).collect();
            let layouts: Vec<_> = placed.iter().map(|input| input.layout.clone()).collect();
            let spec = MessageSpec { message: &message, dtypes: &dtypes, inputs: &layouts };
            let found = launch(&mut placed, &Strided::empty(DType::F32, Layout::dense(expected.shape())), |threads| {
                Box::new(MessageSums::new(isa, spec, threads).unwrap())
            });
            assert_close(&found.unwrap(), &expected, 1e-5, 1e-3, &(isa, form, trailing));
        }
    }
}

#[test]
fn sorting_is_stable_and_entry_rows_undo_it() {
    for (rows, edges) in [(0, 0), (5, 0), (1, 9), (13, 101), (1000, 60_001), (2, 60_001)] {
        let targets = indices(3, edges, rows as i64);
        let op = Op::SortEdges(rows.into());
        let expected =
            eval::evaluate_op(&op, std::slice::from_ref(&targets), &mut Sizes::default(), &Limits::default()).unwrap();
        let room = |length: usize| Strided::empty(DType::I64, Layout::dense(&[length]));
        for threads in [1, 3] {
            let mut operands = [Random::new().place(&targets), room(rows + 1), room(edges)];
            let kernel = SortEdges::new(DType::I64, &operands[0].layout, rows, threads);
            let starts = operands.each_mut().map(Strided::start);
            // SAFETY: the operands have the layouts that the kernel was built for.
            unsafe { Launch::new(&kernel, &starts, threads) }.unwrap().run().unwrap();
            assert!(
                operands[1].tensor() == expected[0] && operands[2].tensor() == expected[1],
                "{rows} rows, {edges} edges"
            );
        }
        let found = launch(&mut [dense(&expected[0])], &room(edges), |threads| {
            Box::new(EntryRows::new(DType::I64, rows, edges, threads))
        });
        assert!(found.unwrap() == evaluate(Op::EntryRows(edges.into()), &expected[..1]).unwrap());
    }
}
