//! Quantization by a tensor's own range. One launch finds the extremes of each workgroup's share. In a second, every workgroup
//! joins those for itself, and writes its codes.

use frit_compiler::View;
use frit_ir::{DType, Dim, Reduction, Result, Unary};

use super::context::Context;
use super::reducer::Reducer;
use super::team::Exchange;
use super::{Lowering, THREADS};
use crate::lang::{ORDINARY_SCALES, Value};

/// The workgroups that fill an SM.
const GROUPS: usize = 8;

/// The fewest accesses of a thread, where there are several workgroups.
const LEAST_STEPS: usize = 2;

/// The least and the greatest of zero and all that the workgroup's threads give to the function that `visit` gets, as the totals
/// of a maximum. A NaN is above every number there, and that is enough to make the scale NaN.
fn extremes<'k>(cx: &Context<'k>, visit: impl FnOnce(&dyn Fn([Value<'k>; 2]))) -> Vec<Value<'k>> {
    let [low, high] = [(); 2].map(|()| cx.k.variable(cx.k.constant(0i32)));
    visit(&|[least, greatest]| {
        low.set(low.get().min(least));
        high.set(high.get().max(greatest));
    });
    Exchange::new(cx, THREADS, 1)
        .reduce_jointly(vec![low.get(), high.get()], |a, b| vec![a[0].min(b[0]), a[1].max(b[1])])
}

/// The thread's number in the launch.
fn own<'k>(cx: &Context<'k>) -> Value<'k> {
    cx.k.group() * THREADS + cx.k.thread()
}

pub fn lower(l: &mut Lowering<'_>) -> Result<()> {
    let (step, order) = (l.step, Reducer::new(Reduction::Max, DType::F32));
    let count = Dim::product(&step.inputs[0].shape);
    let flat = |view: &View| View { shape: vec![count.clone()], strides: vec![Dim::ONE], ..view.clone() };
    let (x, codes) = (flat(&step.inputs[0]), flat(&step.outputs[0]));
    let lanes = l.row_lanes(&x);
    let groups =
        count.div_floor(THREADS * lanes * LEAST_STEPS).minimum(GROUPS * l.capabilities.multiprocessors).maximum(1);
    let found = l.scratch(order.dtype(), &[&groups * 2]);
    let stride = &groups * (THREADS * lanes);

    l.launch("extremes", THREADS, |cx| {
        let (source, target) = (cx.operand(&x, lanes), cx.operand(&found, 2));
        let extremes = extremes(cx, |add| {
            cx.k.repeat(own(cx) * lanes, cx.size(&count), cx.size(&stride), |at| {
                // The end was written last, and is the likeliest part to be in the cache.
                source.read_flat(cx.size(&count) - lanes - at).into_iter().for_each(|x| add([order.total_of(x); 2]));
            });
        });
        cx.k.when(cx.k.thread().eq(0), || target.write_flat(cx.k.group() * 2, &extremes));
        groups.clone()
    })?;
    l.launch("codes", THREADS, |cx| {
        let (k, found, source, target) =
            (cx.k, cx.operand(&found, 2), cx.operand(&x, lanes), cx.operand(&codes, lanes));
        let grid = [1, 2].map(|position| cx.operand(&step.outputs[position], 1));
        let extremes = extremes(cx, |add| {
            k.repeat(k.thread(), cx.size(&groups), THREADS, |group| {
                let pair = found.read_flat(group * 2);
                add([pair[0], pair[1]]);
            });
        });
        let [low, high] = [0, 1].map(|side| order.result(extremes[side]));
        let scale = low.eq(high).select(low.like(1.0), (high - low) / 255.0);
        let zero = (-(low / scale)).unary(Unary::Round).cast(DType::U8);
        k.when(own(cx).eq(0), || {
            grid.iter().zip([scale, zero]).for_each(|(target, value)| target.write(&[], &[value]))
        });

        let (zero, is_ordinary) =
            (zero.cast(DType::F32), scale.ge(ORDINARY_SCALES.start) & scale.lt(ORDINARY_SCALES.end));
        for (condition, is_quick) in [(is_ordinary, true), (!is_ordinary, false)] {
            let code = |x| match is_quick {
                true => Value::quantized(x, DType::U8, Some(scale), Some(zero)),
                false => ((x / scale).unary(Unary::Round) + zero).cast(DType::U8),
            };
            k.when(condition, || {
                k.repeat(own(cx) * lanes, cx.size(&count), cx.size(&stride), |at| {
                    target.write_flat(at, &Vec::from_iter(source.read_flat(at).into_iter().map(code)));
                });
            });
        }
        groups.clone()
    })
}
