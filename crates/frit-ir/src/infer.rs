//! Shape inference: the type rule of each primitive.

use crate::text::List;
use crate::{
    Assumptions, Attention, AttentionOperands, DType, Dim, Expr, Graph, Layer, MAX_RANK, Message, Op, PadMode,
    Reduction, Result, Results, TensorType, Window, bail, ensure,
};

/// The types of `op`'s outputs. Relations between sizes that can't be proved are added to `assume`.
pub fn infer(op: &Op, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<Vec<TensorType>> {
    let outputs = match (op, inputs) {
        (Op::ReadSizes(symbols), [values]) => {
            ensure!(values.dtype == DType::I64 && values.rank() == 1, Invalid, "sizes must be an i64 vector");
            assume.equal(&values.shape[0], &symbols.len().into(), "the number of sizes is wrong")?;
            Vec::new()
        }
        (Op::SortEdges(rows), [targets]) => {
            indices(targets)?;
            ensure!(targets.rank() == 1, Invalid, "the edges' targets must be a vector");
            vec![TensorType::new(DType::I64, [rows + 1]), targets.with_dtype(DType::I64)]
        }
        (Op::DynamicQuantize, [x]) => {
            ensure!(x.dtype == DType::F32, Invalid, "only f32 is quantized by its own range, and this is {x}");
            let scale = x.with_shape(&x.shape[..0]);
            vec![x.with_dtype(DType::U8), scale.clone(), scale.with_dtype(DType::U8)]
        }
        (Op::If { then, otherwise, results }, [condition, captures @ ..]) => {
            scalar(condition, DType::Bool, "the condition")?;
            for branch in [then, otherwise] {
                same_kinds("a branch's inputs", &ports(branch).0, captures.iter().copied())?;
                same_kinds("a branch's outputs", &ports(branch).1, &results.types)?;
            }
            declared(results)?
        }
        (Op::Loop { body, carried, results }, [trips, condition, rest @ ..]) => {
            scalar(trips, DType::I64, "the trip count")?;
            scalar(condition, DType::Bool, "the condition")?;
            ensure!(*carried <= rest.len().min(results.types.len()), Invalid, "carried values are missing");
            let (takes, gives) = ports(body);
            same_kinds("the body's inputs", &takes, [*trips].into_iter().chain(rest.iter().copied()))?;
            let (last, stacks) = results.types.split_at(*carried);
            same_kinds("the carried values", last, rest[..*carried].iter().copied())?;
            ensure!(stacks.iter().all(|stack| stack.rank() > 0), Invalid, "stacked rows need an axis");
            let rows: Vec<_> = stacks.iter().map(|stack| stack.with_shape(&stack.shape[1..])).collect();
            same_kinds("the body's outputs", &gives, [*condition].into_iter().chain(last).chain(&rows))?;
            declared(results)?
        }
        (Op::Custom { results, .. }, _) => declared(results)?,
        _ => vec![single(op, inputs, assume)?],
    };
    for ty in &outputs {
        ensure!(ty.rank() <= MAX_RANK, Unsupported, "a tensor has rank {}, over the limit of {MAX_RANK}", ty.rank());
        ensure!(ty.count().is_valid(), Shape, "the size of {ty} overflows");
        ensure!(ty.shape.iter().all(|dim| dim.as_const().is_none_or(|n| n >= 0)), Shape, "{ty} has a negative length");
    }
    Ok(outputs)
}

/// The rules of the primitives that have one output.
fn single(op: &Op, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<TensorType> {
    Ok(match (op, inputs) {
        (Op::Input(ty), []) => ty.clone(),
        (Op::Constant(literal), []) => TensorType::of(&literal.0),
        (Op::Iota(length), []) => TensorType::new(DType::I64, [length]),
        (Op::Sizes(dims), []) => {
            ensure!(dims.iter().all(Dim::is_valid), Shape, "a size overflows");
            TensorType::new(DType::I64, [dims.len()])
        }
        (Op::Map(expr), [_, ..]) => map(expr, inputs, assume)?,
        (Op::Reshape(shape), [x]) => {
            let wrong = format_args!("cannot reshape {} to {}", List(&x.shape), List(shape));
            assume.equal(&x.count(), &Dim::product(shape), wrong)?;
            x.with_shape(shape)
        }
        (Op::Transpose(order), [x]) => {
            let valid = order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
            ensure!(valid, Invalid, "{} is not an order of {} axes", List(order), x.rank());
            x.with_shape(order.iter().map(|&axis| &x.shape[axis]))
        }
        (Op::Broadcast(shape), [x]) => {
            let wrong = format_args!("cannot broadcast {} to {}", List(&x.shape), List(shape));
            ensure!(shape.len() == x.rank(), Invalid, "{wrong}");
            for (from, to) in x.shape.iter().zip(shape).filter(|(from, to)| **from != 1 && from != to) {
                match from.as_const() {
                    Some(_) => assume.equal(from, to, wrong)?,
                    None => assume.equal(&((from - 1) * (from - to)), &Dim::ZERO, wrong)?,
                };
            }
            x.with_shape(shape)
        }
        (Op::Slice { axis, start, len, step }, [x]) => {
            let length = x.axis(*axis)?;
            ensure!(*step != 0, Invalid, "a slice's step is zero");
            if *len != 0 {
                let last = start + (len - 1) * *step;
                let (low, high) = if *step > 0 { (start, &last) } else { (&last, start) };
                let wrong = format_args!("a slice leaves axis {axis} of {}", List(&x.shape));
                assume.at_most(&Dim::ZERO, low, wrong)?;
                assume.at_most(&(high + 1), length, wrong)?;
            }
            x.with_axis(*axis, len)
        }
        (Op::Concat(axis), [first, rest @ ..]) => {
            first.axis(*axis)?;
            let mut joined = (*first).clone();
            for part in rest {
                let wrong = format_args!("cannot join {first} and {part} along axis {axis}");
                ensure!(part.dtype == first.dtype && part.rank() == first.rank(), Invalid, "{wrong}");
                for (at, (sum, dim)) in joined.shape.iter_mut().zip(&part.shape).enumerate() {
                    *sum = if at == *axis { &*sum + dim } else { assume.equal(sum, dim, wrong)? };
                }
            }
            joined
        }
        (Op::Pad { pads, mode }, [x, fill @ ..]) if fill.len() == usize::from(*mode == PadMode::Constant) => {
            fill.iter().try_for_each(|fill| scalar(fill, x.dtype, "the fill value"))?;
            ensure!(pads.len() == x.rank(), Invalid, "there are pads for {} axes, not {}", pads.len(), x.rank());
            non_negative(pads, assume)?;
            for (length, (before, after)) in x.shape.iter().zip(pads).filter(|_| fill.is_empty()) {
                assume.at_most(&(before + after).minimum(1), length, "an empty axis has nothing to pad with")?;
            }
            x.with_shape(x.shape.iter().zip(pads).map(|(length, (before, after))| length + before + after))
        }
        (Op::Reduce { kind, axes }, [x]) => {
            reducible(*kind, x)?;
            rising(axes, x)?;
            axes.iter().fold((*x).clone(), |ty, &axis| ty.with_axis(axis, 1))
        }
        (Op::ArgReduce { axis, .. }, [x]) => {
            reducible(Reduction::Max, x)?;
            assume.at_most(&Dim::ONE, x.axis(*axis)?, "an empty axis has no extreme")?;
            x.with_axis(*axis, 1).with_dtype(DType::I64)
        }
        (Op::Scan { kind, axis }, [x]) => {
            combinable(Some(*kind), x)?;
            x.axis(*axis)?;
            (*x).clone()
        }
        (Op::Normalize { axes, .. }, [x]) => rising(axes, x).and(floats(inputs)).map(|()| (*x).clone())?,
        (Op::Softmax { axis, .. }, [x]) => x.axis(*axis).and(floats(inputs)).map(|()| (*x).clone())?,
        (Op::Gather(axis), [x, at]) => gathered(x, at, *axis)?,
        (Op::GatherElements(axis), [x, at]) => gathered_elements(x, at, *axis, assume)?,
        (Op::CheckIndices(_), [at]) => indices(at).map(|()| at.with_dtype(DType::I64))?,
        (Op::Scatter { axis, combine } | Op::ScatterElements { axis, combine }, [x, at, updates]) => {
            combinable(*combine, x)?;
            let wanted = match op {
                Op::Scatter { .. } => gathered(x, at, *axis)?,
                _ => gathered_elements(x, at, *axis, assume)?,
            };
            let wrong = format_args!("the updates are {updates}, but must be {wanted}");
            ensure!(updates.dtype == x.dtype && updates.rank() == wanted.rank(), Invalid, "{wrong}");
            updates.shape.iter().zip(&wanted.shape).try_for_each(|(a, b)| assume.equal(a, b, wrong).map(drop))?;
            (*x).clone()
        }
        (Op::CacheUpdate { axis, length, .. }, [cache, rows, starts]) => {
            let wanted = cache.axis(*axis).and(rows.axis(*axis)).map(|count| cache.with_axis(*axis, count))?;
            let wrong = format_args!("the new rows are {rows}, but must be {wanted}");
            ensure!(rows.dtype == cache.dtype && rows.rank() == cache.rank(), Invalid, "{wrong}");
            rows.shape.iter().zip(&wanted.shape).try_for_each(|(a, b)| assume.equal(a, b, wrong).map(drop))?;
            ensure!(starts.dtype == DType::I64 && starts.rank() == 1, Invalid, "the starts must be a vector of i64");
            if starts.shape[0] != 1 {
                ensure!(*axis > 0, Invalid, "the first axis takes only one start");
                assume.equal(&starts.shape[0], &cache.shape[0], "the starts and the sequences differ in number")?;
            }
            assume.at_most(&cache.shape[*axis], length, "a cache would shrink")?;
            cache.with_axis(*axis, length)
        }
        (Op::Resample(axis), [x, at, weights]) => {
            x.axis(*axis).and(indices(at)).and(floats(&[x, weights]))?;
            ensure!(at.rank() == 2 && weights.rank() == 2, Invalid, "the indices and the weights must be matrices");
            assume.equal(&at.shape[1], &weights.shape[1], "the indices and the weights differ in taps")?;
            x.with_axis(
                *axis,
                assume.equal(&at.shape[0], &weights.shape[0], "the indices and the weights differ in rows")?,
            )
        }
        (Op::MatMul, [a, b]) => {
            let mut shape = batch_axes(inputs, assume)?;
            let row = shape.len();
            let wrong = format_args!("cannot multiply {} by {}", List(&a.shape), List(&b.shape));
            assume.equal(&a.shape[row + 1], &b.shape[row], wrong)?;
            shape.extend([a.shape[row].clone(), b.shape[row + 1].clone()]);
            a.with_shape(shape)
        }
        (Op::Fp8MatMul, [a, b]) => {
            ensure!(a.dtype.is_fp8() && b.dtype.is_fp8(), Invalid, "{a} and {b} are not both 8-bit floats");
            single(&Op::MatMul, &[&a.with_dtype(DType::F32), &b.with_dtype(DType::F32)], assume)?
        }
        (Op::Int8MatMul, [_, _]) => sums_of_bytes(&Op::MatMul, inputs, assume)?,
        (Op::Int8Conv { window, groups }, [_, _]) => {
            sums_of_bytes(&Op::Conv { window: window.clone(), groups: *groups }, inputs, assume)?
        }
        (Op::Int8MatMul, [a, _, _, _, scale @ ..]) if scale.len() <= 1 => {
            let product = sums_of_bytes(&Op::MatMul, inputs, assume)?;
            for (parameter, even_axis) in inputs[2..].iter().zip([a.rank() - 1, a.rank() - 2, a.rank() - 2]) {
                let wrong = format_args!("{parameter} is no zero point or scale for {product}");
                ensure!(parameter.rank() == a.rank() && parameter.shape[even_axis] == 1, Invalid, "{wrong}");
                for (dim, wanted) in parameter.shape.iter().zip(&product.shape).filter(|(dim, _)| **dim != 1) {
                    assume.equal(dim, wanted, wrong)?;
                }
            }
            if scale.is_empty() { product } else { product.with_dtype(DType::F32) }
        }
        (Op::Int8Conv { window, groups }, [x, _, x_zero, _, scale @ ..]) if scale.len() <= 1 => {
            let sums = sums_of_bytes(&Op::Conv { window: window.clone(), groups: *groups }, inputs, assume)?;
            for parameter in &inputs[2..] {
                let wrong = format_args!("{parameter} is no zero point or scale for {sums}");
                ensure!(parameter.rank() == x.rank() && x_zero.count() == 1, Invalid, "{wrong}");
                ensure!(parameter.shape[..x.rank() - 1].iter().all(|dim| *dim == 1), Invalid, "{wrong}");
                if parameter.count() != 1 {
                    assume.equal(&parameter.count(), &sums.shape[x.rank() - 1], wrong)?;
                }
            }
            if scale.is_empty() { sums } else { sums.with_dtype(DType::F32) }
        }
        (Op::Linear(settings), _) => settings.result(inputs, assume)?,
        (Op::WritePages(transform), _) => transform.written(inputs, assume)?,
        (Op::PagedAttention { transform, .. }, _) => transform.attended(inputs, assume)?,
        (Op::Dequantize(format), [blocks]) => format.decoded_type(blocks)?,
        (Op::Attention(settings), _) => attention(settings, inputs, assume)?,
        (Op::Conv { window, groups }, [x, w]) => {
            let taps = filter_taps(x, w, window, *groups)?;
            let wrong = format_args!("filters {} in {groups} groups don't fit {}", List(&w.shape), List(&x.shape));
            assume.equal(&x.shape[x.rank() - 1], &(&w.shape[x.rank() - 1] * *groups), wrong)?;
            assume.equal(&w.shape[0], &(w.shape[0].div_floor(*groups) * *groups), wrong)?;
            windows(x, taps, window, &w.shape[0], assume)?
        }
        (Op::ConvTranspose { window, groups }, [x, w]) => {
            let taps = filter_taps(x, w, window, *groups)?;
            let wrong = format_args!("filters {} in {groups} groups don't fit {}", List(&w.shape), List(&x.shape));
            assume.equal(&x.shape[x.rank() - 1], &w.shape[0], wrong)?;
            assume.equal(&w.shape[0], &(w.shape[0].div_floor(*groups) * *groups), wrong)?;
            let space = taps.iter().enumerate().map(|(axis, taps)| {
                let (before, after) = &window.pads[axis];
                (&x.shape[axis + 1] - 1) * window.strides[axis] + (taps - 1) * window.dilations[axis] + 1
                    - before
                    - after
            });
            x.with_shape([x.shape[0].clone()].into_iter().chain(space).chain([&w.shape[x.rank() - 1] * *groups]))
        }
        (Op::Pool { kind, taps, window }, [x]) => {
            ensure!(matches!(kind, Reduction::Sum | Reduction::Max), Invalid, "a pool takes the sum or the maximum");
            let taps: Vec<Dim> = taps.iter().map(|&taps| taps.into()).collect();
            reducible(*kind, x).and(valid_window(x, &taps, window))?;
            windows(x, &taps, window, &x.shape[x.rank() - 1], assume)?
        }
        (Op::TopK { axis, k, .. }, [x]) => {
            reducible(Reduction::Max, x)?;
            assume.at_most(k, x.axis(*axis)?, "k is more than the axis holds")?;
            x.with_axis(*axis, k).with_dtype(DType::I64)
        }
        (Op::NonZero(count), [mask]) => {
            ensure!(mask.dtype == DType::Bool && mask.rank() == 1, Invalid, "the mask must be a bool vector");
            TensorType::new(DType::I64, [count.clone()])
        }
        (Op::SegmentReduce(kind), [x, offsets]) => {
            x.axis(0).and(reducible(*kind, x))?;
            x.with_axis(0, rows_of(offsets, assume)?)
        }
        (Op::EntryRows(entries), [offsets]) => {
            rows_of(offsets, assume).map(|_| TensorType::new(DType::I64, [entries]))?
        }
        (Op::Aggregate { message, .. }, [offsets, rest @ ..]) => {
            messages(message, rest, assume)?.with_axis(0, rows_of(offsets, assume)?)
        }
        (Op::AggregateMatMul { message, finish, widened, .. }, [w, offsets, rest @ ..]) => {
            let (rest, beside) = rest.split_at(rest.len().saturating_sub(usize::from(*widened)));
            let (own, operands) = rest.split_at(message.input_count().min(rest.len()));
            let aggregate = messages(message, own, assume)?.with_axis(0, rows_of(offsets, assume)?);
            let left = map(finish, &[&[&aggregate], operands].concat(), assume)?;
            ensure!(
                left == aggregate && left.rank() == 2,
                Invalid,
                "the finished aggregate must be a matrix of its own type"
            );
            let left = single(&Op::Concat(1), &[&[&left], beside].concat(), assume)?;
            single(&Op::MatMul, &[&left, w], assume)?
        }
        (Op::Layers(layers), [x, rest @ ..]) => {
            let expected = layers.iter().try_fold(layers.len(), |count, layer| count.checked_add(layer.operands));
            ensure!(x.rank() == 2 && expected == Some(rest.len()), Invalid, "the layers have other inputs");
            Layer::with_inputs(layers, rest).try_fold((*x).clone(), |rows, inputs| layer(&rows, inputs, assume))?
        }
        (Op::MessageSums(message), _) => {
            let messages = messages(message, inputs, assume)?;
            ensure!(messages.rank() > 1, Invalid, "the messages have no axis to sum");
            messages.with_axis(messages.rank() - 1, 1)
        }
        _ => bail!(Invalid, "{} does not take {} inputs", op.name(), inputs.len()),
    })
}

/// The type of `rows` after all repeats of one layer.
fn layer(
    rows: &TensorType,
    (layer, weights, operands): (&Layer, &&TensorType, &[&TensorType]),
    assume: &mut Assumptions,
) -> Result<TensorType> {
    let Some(&[repeats @ (1..), depth, width]) = weights.static_shape().as_deref() else {
        bail!(Invalid, "a layer's weights must be a stack of matrices of fixed sizes");
    };
    ensure!(depth == width || repeats == 1 && !layer.skips(), Invalid, "a layer that repeats or skips must be square");
    let product = single(&Op::MatMul, &[rows, &weights.with_shape([depth, width])], assume)?;
    let stacked = product.with_shape([repeats.into(), product.shape[0].clone(), width.into()]);
    let finished = map(&layer.finish, &[&[&stacked, &stacked], operands].concat(), assume)?;
    ensure!(finished == stacked, Invalid, "a layer's map must keep the type of its product");
    Ok(product)
}

/// The number of rows that `offsets` delimits.
fn rows_of(offsets: &TensorType, assume: &mut Assumptions) -> Result<Dim> {
    indices(offsets)?;
    ensure!(offsets.rank() == 1, Invalid, "the row offsets must be a vector");
    assume.at_most(&Dim::ONE, &offsets.shape[0], "the row offsets are empty")?;
    Ok(&offsets.shape[0] - 1)
}

/// The type of all entries' messages together.
fn messages(message: &Message, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<TensorType> {
    ensure!(!inputs.is_empty() && inputs.len() == message.input_count(), Invalid, "the message has other inputs");
    let operand = |(position, at): (usize, Option<usize>)| match at.map(|at| inputs[at]) {
        Some(at) if at.rank() != 1 => bail!(Invalid, "a gathered operand's indices must be a vector"),
        Some(at) => gathered(inputs[position], at, 0),
        None => Ok(inputs[position].clone()),
    };
    let operands: Vec<_> = message.operands().map(operand).collect::<Result<_>>()?;
    let messages = map(&message.expr, &operands.iter().collect::<Vec<_>>(), assume)?;
    messages.axis(0).and(floats(&[&messages]))?;
    Ok(messages)
}

fn map(expr: &Expr, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<TensorType> {
    for (position, dtype) in expr.args() {
        let fits = inputs.get(position).is_some_and(|input| input.dtype == dtype);
        ensure!(fits, Invalid, "operand {position} must be {dtype}");
    }
    for &(instr, to) in expr.instrs() {
        let from = if let crate::Instr::Cast(operand) = instr { expr.instrs()[operand.index()].1 } else { to };
        ensure!((from == DType::String) == (to == DType::String), Invalid, "{from} can't be used as {to}");
    }
    Ok(TensorType { dtype: expr.dtype(), shape: broadcast(inputs, inputs[0].rank(), assume)? })
}

/// The first `axes` axes of the operands, broadcast together.
fn broadcast(operands: &[&TensorType], axes: usize, assume: &mut Assumptions) -> Result<Vec<Dim>> {
    let mut shape = operands[0].shape[..axes].to_vec();
    for operand in &operands[1..] {
        let wrong = format_args!("cannot broadcast {} with {}", List(&operands[0].shape), List(&operand.shape));
        ensure!(operand.rank() == operands[0].rank(), Invalid, "{wrong}: their ranks differ");
        for (joint, dim) in shape.iter_mut().zip(&operand.shape).filter(|(_, dim)| **dim != 1) {
            *joint = if *joint == 1 { dim.clone() } else { assume.equal(joint, dim, wrong)? };
        }
    }
    Ok(shape)
}

/// What `product` gives in `i32` for two tensors of bytes, which their zero points and perhaps a scale follow.
fn sums_of_bytes(product: &Op, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<TensorType> {
    let bytes = inputs[..2].iter().all(|side| matches!(side.dtype, DType::U8 | DType::I8));
    let kinds = inputs[2..].iter().zip([DType::I32, DType::I32, DType::F32]).all(|(x, dtype)| x.dtype == dtype);
    ensure!(bytes && kinds, Invalid, "a product of bytes takes two of them, two i32 zero points and an f32 scale");
    single(product, &[&inputs[0].with_dtype(DType::I32), &inputs[1].with_dtype(DType::I32)], assume)
}

/// The axes in front of the operands' matrices.
fn batch_axes(operands: &[&TensorType], assume: &mut Assumptions) -> Result<Vec<Dim>> {
    numbers(operands)?;
    ensure!(operands[0].rank() >= 2, Invalid, "{} is not a matrix", operands[0]);
    broadcast(operands, operands[0].rank() - 2, assume)
}

fn attention(settings: &Attention, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<TensorType> {
    let AttentionOperands { q, k, v, bias, starts, ends } = settings.operands(inputs.iter().copied())?;
    let is_compact = |x: &&TensorType| q.dtype == DType::F32 && matches!(x.dtype, DType::F16 | DType::BF16);
    floats(&Vec::from_iter([q].into_iter().chain(bias).chain([k, v].into_iter().filter(|x| !is_compact(x)))))?;
    ensure!(q.rank() >= 2, Invalid, "{q} is not a matrix");
    let [outside, mask_level] = [settings.outside, settings.mask_level].map(|number| number.to_f64());
    ensure!(outside <= mask_level && mask_level < 0.0, Invalid, "the bias outside the key ranges is no mask");

    let row = q.rank() - 2;
    let mut shape = broadcast(inputs, row, assume)?;
    assume.equal(&q.shape[row + 1], &k.shape[row + 1], "the queries and the keys differ in width")?;
    let keys = assume.equal(&k.shape[row], &v.shape[row], "the keys and the values differ in number")?;
    let scores = bias.iter().flat_map(|bias| bias.shape[row..].iter().zip([&q.shape[row], &keys]));
    for (dim, wanted) in scores.filter(|(dim, _)| **dim != 1) {
        assume.equal(dim, wanted, "the bias does not fit the scores")?;
    }
    for bounds in starts.into_iter().chain(ends) {
        ensure!(bounds.dtype == DType::I32 && bounds.shape[row + 1] == 1, Invalid, "{bounds} is no column of i32");
        if bounds.shape[row] != 1 {
            assume.equal(&bounds.shape[row], &q.shape[row], "the key ranges do not fit the queries")?;
        }
    }
    shape.extend([q.shape[row].clone(), v.shape[row + 1].clone()]);
    Ok(q.with_shape(shape))
}

fn gathered(x: &TensorType, at: &TensorType, axis: usize) -> Result<TensorType> {
    x.axis(axis).and(indices(at))?;
    Ok(x.with_shape(x.shape[..axis].iter().chain(&at.shape).chain(&x.shape[axis + 1..])))
}

fn gathered_elements(x: &TensorType, at: &TensorType, axis: usize, assume: &mut Assumptions) -> Result<TensorType> {
    x.axis(axis).and(indices(at))?;
    let wrong = format_args!("indices {} don't fit {}", List(&at.shape), List(&x.shape));
    ensure!(at.rank() == x.rank(), Invalid, "{wrong}");
    for other in (0..x.rank()).filter(|&other| other != axis) {
        assume.at_most(&at.shape[other], &x.shape[other], wrong)?;
    }
    Ok(at.with_dtype(x.dtype))
}

fn filter_taps<'a>(x: &TensorType, w: &'a TensorType, window: &Window, groups: usize) -> Result<&'a [Dim]> {
    numbers(&[x, w])?;
    ensure!(x.rank() >= 3 && w.rank() == x.rank(), Invalid, "the input and the filters need one rank, of 3 or more");
    ensure!(groups > 0, Invalid, "there are no groups");
    let taps = &w.shape[1..w.rank() - 1];
    valid_window(x, taps, window).map(|()| taps)
}

fn valid_window(x: &TensorType, taps: &[Dim], Window { strides, dilations, pads }: &Window) -> Result<()> {
    let complete = [taps.len(), strides.len(), dilations.len(), pads.len()].iter().all(|axes| axes + 2 == x.rank());
    ensure!(complete && x.rank() >= 3, Invalid, "the window needs one entry for each spatial axis of {x}");
    let in_range = |step: &usize| (1..=i32::MAX as usize).contains(step);
    ensure!(strides.iter().chain(dilations).all(in_range), Invalid, "a stride or a dilation is zero, or too large");
    ensure!(taps.iter().all(|taps| *taps != 0), Invalid, "the window is empty");
    Ok(())
}

/// One position for each place of the window on `x`.
fn windows(
    x: &TensorType,
    taps: &[Dim],
    window: &Window,
    channels: &Dim,
    assume: &mut Assumptions,
) -> Result<TensorType> {
    non_negative(&window.pads, assume)?;
    let mut shape = vec![x.shape[0].clone()];
    for (axis, (before, after)) in window.pads.iter().enumerate() {
        let (padded, span) = (&x.shape[axis + 1] + before + after, (&taps[axis] - 1) * window.dilations[axis] + 1);
        let stride = window.strides[axis];
        assume.at_most(&(&span - stride), &padded, "the window is larger than the padded input")?;
        shape.push((padded - span).div_floor(stride) + 1);
    }
    shape.push(channels.clone());
    Ok(x.with_shape(shape))
}

fn non_negative(pads: &[(Dim, Dim)], assume: &mut Assumptions) -> Result<()> {
    pads.iter().flat_map(|(a, b)| [a, b]).try_for_each(|pad| assume.at_most(&Dim::ZERO, pad, "a pad is negative"))
}

fn rising(axes: &[usize], x: &TensorType) -> Result<()> {
    ensure!(axes.is_sorted_by(|a, b| a < b), Invalid, "the axes {} repeat, or are out of order", List(axes));
    axes.iter().try_for_each(|&axis| x.axis(axis).map(drop))
}

fn indices(ty: &TensorType) -> Result<()> {
    ensure!(matches!(ty.dtype, DType::I32 | DType::I64), Invalid, "indices must be i32 or i64, not {}", ty.dtype);
    Ok(())
}

fn numbers(operands: &[&TensorType]) -> Result<()> {
    let dtype = operands[0].dtype;
    ensure!(dtype.has_arithmetic(), Invalid, "there is no arithmetic on {dtype}");
    ensure!(operands.iter().all(|operand| operand.dtype == dtype), Invalid, "the operands' element types differ");
    Ok(())
}

fn floats(operands: &[&TensorType]) -> Result<()> {
    ensure!(operands[0].dtype.is_float(), Invalid, "floats are needed, not {}", operands[0].dtype);
    numbers(operands)
}

fn reducible(kind: Reduction, x: &TensorType) -> Result<()> {
    kind.binary().result(x.dtype, x.dtype).map(drop)
}

fn combinable(kind: Option<Reduction>, x: &TensorType) -> Result<()> {
    ensure!(kind != Some(Reduction::Mean), Invalid, "a mean can't be taken one element at a time");
    kind.map_or(Ok(()), |kind| reducible(kind, x))
}

fn scalar(ty: &TensorType, dtype: DType, role: &str) -> Result<()> {
    ensure!(ty.dtype == dtype && ty.rank() == 0, Invalid, "{role} must be {dtype}[], not {ty}");
    Ok(())
}

/// The types of a graph's inputs and outputs.
fn ports(graph: &Graph) -> (Vec<TensorType>, Vec<TensorType>) {
    let types = |ports: &[crate::Port]| ports.iter().map(|port| graph.ty(port.value).clone()).collect();
    (types(graph.inputs()), types(graph.outputs()))
}

/// Compares element types and ranks. Lengths are compared as the subgraph runs.
fn same_kinds<'a>(role: &str, found: &[TensorType], wanted: impl IntoIterator<Item = &'a TensorType>) -> Result<()> {
    let wanted: Vec<_> = wanted.into_iter().collect();
    let alike = |(a, b): (&TensorType, &&TensorType)| a.dtype == b.dtype && a.rank() == b.rank();
    let fits = found.len() == wanted.len() && found.iter().zip(&wanted).all(alike);
    ensure!(fits, Invalid, "{role} are {}, which does not fit {}", List(found), List(&wanted));
    Ok(())
}

fn declared(Results { types, defines }: &Results) -> Result<Vec<TensorType>> {
    for symbol in defines {
        let found = types.iter().flat_map(|ty| &ty.shape).any(|dim| dim.as_symbol() == Some(symbol));
        ensure!(found, Invalid, "no output has an axis of length {symbol}");
    }
    Ok(types.clone())
}
