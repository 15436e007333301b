use frit_ir::{DType, Op, PadMode, Reduction, Tensor};
use rand::Rng;

use super::*;
use crate::strided::{Random, Strided, assert_close, evaluate, launch};
use crate::{Fault, Isa, Kernel, Layout};

const SHAPES: [&[usize]; 8] = [&[1], &[999], &[7, 1], &[5, 17], &[40, 3], &[37, 600], &[2, 9, 33], &[3, 4, 2, 5]];
const DTYPES: [DType; 6] = [DType::F32, DType::F32, DType::F32, DType::U8, DType::F16, DType::I64];

/// Calls `test` with many tensors, and one axis of each.
fn for_each_table(dtypes: &[DType], mut test: impl FnMut(&mut Random, Tensor, usize)) {
    let mut random = Random::new();
    for shape in SHAPES.repeat(30) {
        let (dtype, axis) = (random.pick(dtypes), random.0.random_range(0..shape.len()));
        let table = random.tensor(dtype, shape);
        test(&mut random, table, axis);
    }
}

fn indices(random: &mut Random, shape: &[usize], bound: usize) -> Tensor {
    let (dtype, bound) = (random.pick(&[DType::I32, DType::I64]), bound as i64);
    random.tensor_of(dtype, shape, |random| random.0.random_range(-bound..bound).into())
}

/// Indices for slices or for elements of `table`.
fn indices_into(random: &mut Random, table: &Tensor, axis: usize, elements: bool) -> Tensor {
    let mut shape = random.pick(&[&[][..], &[0], &[1], &[41], &[3, 5]]).to_vec();
    if elements {
        shape = table.shape().iter().map(|&len| random.pick(&[len, len, len.div_ceil(2)])).collect();
        shape[axis] = random.pick(&[0, 1, 11]);
    }
    indices(random, &shape, table.shape()[axis])
}

/// Compares a kernel, built from the layouts of all its operands and the thread count, with `op`.
fn check(
    random: &mut Random,
    op: Op,
    inputs: &[Tensor],
    error: f64,
    build: impl Fn(Isa, &[Layout], usize) -> Box<dyn Kernel>,
) {
    let (expected, isa) = (evaluate(op.clone(), inputs).unwrap(), random.pick(&Isa::for_tests()));
    let (mut placed, output) =
        (inputs.iter().map(|input| random.place(input)).collect::<Vec<_>>(), random.room_for(&expected));
    let layouts: Vec<_> = placed.iter().chain([&output]).map(|operand| operand.layout.clone()).collect();
    let actual = launch(&mut placed, &output, |threads| build(isa, &layouts, threads)).unwrap();
    assert_close(&actual, &expected, 0.0, error, &(isa, op, inputs, layouts));
}

fn indexing<'a>(inputs: &[Tensor], layouts: &'a [Layout], axis: usize, elements: bool) -> Indexing<'a> {
    Indexing {
        dtype: inputs[0].dtype(),
        table: &layouts[0],
        axis,
        index_type: inputs[1].dtype(),
        indices: &layouts[1],
        elements,
    }
}

#[test]
fn gathers_match_the_reference() {
    for_each_table(&DTYPES, |random, table, axis| {
        let elements = random.0.random();
        let inputs = [table.clone(), indices_into(random, &table, axis, elements)];
        let op = if elements { Op::GatherElements(axis) } else { Op::Gather(axis) };
        check(random, op, &inputs, 0.0, |isa, layouts, threads| {
            Box::new(Gather::new(isa, &indexing(&inputs, layouts, axis, elements), &layouts[2], threads))
        });
    });
}

#[test]
fn scatters_match_the_reference() {
    for_each_table(&[DType::F32, DType::F32, DType::U8, DType::I64], |random, table, axis| {
        // Sums and products of these are exact, so the reference interpreter's wider totals make no difference.
        let exact = |random: &mut Random| random.pick(&[-2.0, -1.0, 1.0, 2.0, 4.0f64]).into();
        let table = random.tensor_of(table.dtype(), table.shape(), exact);
        let elements = random.0.random();
        let combine = random.pick(&[None, Some(Reduction::Sum), Some(Reduction::Product), Some(Reduction::Max)]);
        let at = indices_into(random, &table, axis, elements);
        let (gather, op) = match elements {
            true => (Op::GatherElements(axis), Op::ScatterElements { axis, combine }),
            false => (Op::Gather(axis), Op::Scatter { axis, combine }),
        };
        let updates =
            random.tensor_of(table.dtype(), evaluate(gather, &[table.clone(), at.clone()]).unwrap().shape(), exact);
        let inputs = [table, at, updates];
        check(random, op, &inputs, 0.0, |isa, layouts, threads| {
            scatter(isa, &indexing(&inputs, layouts, axis, elements), combine, &layouts[2], &layouts[3], threads)
                .unwrap()
        });
    });
}

#[test]
fn padding_matches_the_reference() {
    for_each_table(&DTYPES, |random, mut x, _| {
        let (dtype, mode) =
            (x.dtype(), random.pick(&[PadMode::Constant, PadMode::Reflect, PadMode::Edge, PadMode::Wrap]));
        if mode == PadMode::Constant && random.0.random_bool(0.1) {
            x = random.tensor(dtype, &[2, 0, 3]);
        }
        let [before, after] =
            [(); 2].map(|()| x.shape().iter().map(|_| random.pick(&[0, 0, 0, 1, 2, 9])).collect::<Vec<usize>>());
        let pads = before.iter().zip(after).map(|(&before, after)| (before.into(), after.into())).collect();
        let inputs: Vec<_> =
            [x].into_iter().chain((mode == PadMode::Constant).then(|| random.tensor(dtype, &[]))).collect();
        check(random, Op::Pad { pads, mode }, &inputs, 0.0, |isa, layouts, threads| {
            Box::new(Pad::new(isa, mode, &before, dtype, &layouts[0], &layouts[inputs.len()], threads))
        });
    });
}

#[test]
fn resampling_matches_the_reference() {
    for_each_table(&[DType::F32], |random, x, axis| {
        let shape = [random.pick(&[0, 1, 7, 23, 1030]), random.pick(&[0, 1, 2, 4, 11])];
        let (dtype, bound) = (random.pick(&[DType::I32, DType::I64]), x.shape()[axis] as i64);
        let indices = random.tensor_of(dtype, &shape, |random| random.0.random_range(-bound..=bound).into());
        let inputs = [x.clone(), indices, random.tensor(DType::F32, &shape)];
        check(random, Op::Resample(axis), &inputs, 2e-5, |isa, layouts, threads| {
            Box::new(Resample::new(isa, axis, inputs[1].dtype(), [0, 1, 2, 3].map(|at| &layouts[at]), threads))
        });
    });
}

#[test]
fn indices_are_made_and_checked() {
    for_each_table(&[DType::U8], |random, x, _| {
        check(random, Op::Iota(x.count().into()), &[], 0.0, |_, layouts, threads| {
            Box::new(Iota::new(&layouts[0], threads))
        });
        let at = indices(random, x.shape(), 9);
        check(random, Op::CheckIndices(9.into()), std::slice::from_ref(&at), 0.0, |_, layouts, threads| {
            Box::new(CheckIndices::new(at.dtype(), 9, &layouts[0], &layouts[1], threads))
        });
    });
}

#[test]
fn an_index_out_of_range_is_a_fault() {
    let (isa, mut random) = (Isa::best(), Random::new());
    for (index, width) in [6, -6, i64::MAX, i64::MIN].into_iter().flat_map(|index| [(index, 2), (index, 40)]) {
        let inputs = [
            random.tensor(DType::F32, &[5, width]),
            Tensor::vector(vec![0, index, 7]),
            random.tensor(DType::F32, &[3, width]),
        ];
        let layouts = inputs.each_ref().map(|input| Layout::dense(input.shape()));
        let mut placed = inputs.each_ref().map(|input| Strided::holding(input, Layout::dense(input.shape())));
        let ([table, _, picked], indexing) = (placed.clone(), indexing(&inputs, &layouts, 0, false));
        let (column, positions) = (Layout::dense(&[3, 1]), Strided::empty(DType::I64, layouts[1].clone()));
        let outcomes = [
            launch(&mut placed[..2], &picked, |threads| Box::new(Gather::new(isa, &indexing, &layouts[2], threads))),
            launch(&mut placed, &table, |threads| {
                scatter(isa, &indexing, None, &layouts[2], &layouts[0], threads).unwrap()
            }),
            launch(&mut placed, &picked, |threads| {
                Box::new(Resample::new(isa, 0, DType::I64, [&layouts[0], &column, &column, &layouts[2]], threads))
            }),
            launch(&mut placed[1..2], &positions, |threads| {
                Box::new(CheckIndices::new(DType::I64, 5, &layouts[1], &layouts[1], threads))
            }),
        ];
        assert_eq!(outcomes.map(Result::unwrap_err), [Fault::IndexOutOfRange { index, bound: 5 }; 4]);
    }
}

#[test]
fn cache_updates_match_the_reference() {
    for_each_table(&DTYPES, |random, cache, axis| {
        let (mut shape, truncates) = (cache.shape().to_vec(), random.pick(&[false, true]));
        let length = shape[axis] + random.pick(&[0, 1, 9]);
        shape[axis] = random.0.random_range(0..=length);
        let (sequences, last) =
            (if axis == 0 { 1 } else { random.pick(&[1, shape[0]]) }, (length - shape[axis]) as i64);
        let starts = random.tensor_of(DType::I64, &[sequences], |random| random.0.random_range(0..=last).into());
        let (dtype, op) = (cache.dtype(), Op::CacheUpdate { axis, length: length.into(), truncates });
        if axis + 2 >= shape.len() {
            let inputs = [cache, random.tensor(dtype, &shape), starts];
            check(random, op, &inputs, 0.0, |isa, layouts, threads| {
                let layouts = std::array::from_fn(|at| &layouts[at]);
                let spec = CacheUpdateSpec { dtype, axis, truncates, is_in_place: false, layouts };
                Box::new(CacheUpdate::new(isa, &spec, threads))
            });
        }
    });
}
