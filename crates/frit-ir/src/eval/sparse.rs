//! The fused sparse operators, as the primitives that they stand for.

use super::evaluate_op;
use super::wide::Writer;
use crate::{Limits, Message, Op, Reduction, Result, Sizes, Tensor, bail, ensure};

pub(super) fn apply(op: Op, inputs: &[Tensor], limits: &Limits) -> Result<Tensor> {
    Ok(evaluate_op(&op, inputs, &mut Sizes::default(), limits)?.swap_remove(0))
}

fn messages(message: &Message, inputs: &[Tensor], limits: &Limits) -> Result<Tensor> {
    let operand = |(position, indices): (usize, Option<usize>)| match indices {
        Some(indices) => apply(Op::Gather(0), &[inputs[position].clone(), inputs[indices].clone()], limits),
        None => Ok(inputs[position].clone()),
    };
    apply(Op::Map(message.expr.clone()), &message.operands().map(operand).collect::<Result<Vec<_>>>()?, limits)
}

/// The result of an operator that has a [`Message`], and whose type rule holds.
pub(super) fn fused(op: &Op, inputs: &[Tensor], limits: &Limits) -> Result<Tensor> {
    let aggregate = |kind, message, offsets: &Tensor, inputs| {
        apply(Op::SegmentReduce(kind), &[messages(message, inputs, limits)?, offsets.clone()], limits)
    };
    match (op, inputs) {
        (Op::Aggregate { kind, message }, [offsets, rest @ ..]) => aggregate(*kind, message, offsets, rest),
        (Op::AggregateMatMul { kind, message, finish, widened }, [weights, offsets, rest @ ..]) => {
            let (rest, beside) = rest.split_at(rest.len() - usize::from(*widened));
            let operands = [&[aggregate(*kind, message, offsets, rest)?], &rest[message.input_count()..]].concat();
            let parts = [&[apply(Op::Map(finish.clone()), &operands, limits)?], beside].concat();
            apply(Op::MatMul, &[apply(Op::Concat(1), &parts, limits)?, weights.clone()], limits)
        }
        (Op::MessageSums(message), _) => {
            let messages = messages(message, inputs, limits)?;
            apply(Op::Reduce { kind: Reduction::Sum, axes: vec![messages.rank() - 1] }, &[messages], limits)
        }
        _ => bail!(Internal, "{op} has no message"),
    }
}

/// Fails unless `offsets`, which is not empty, rises from zero to `entries`.
pub(super) fn check_offsets(offsets: &Tensor, entries: usize) -> Result<()> {
    let (last, mut previous) = (offsets.count() - 1, 0);
    for (position, offset) in offsets.scalars().map(|offset| offset.to_i128()).enumerate() {
        let lowest = if position == last { entries as i128 } else { previous };
        let highest = if position == 0 { 0 } else { entries as i128 };
        ensure!(
            (lowest..=highest).contains(&offset),
            Input,
            "row offset {position} is {offset}, but the offsets must rise from 0 to {entries}"
        );
        previous = offset;
    }
    Ok(())
}

pub(super) fn entry_rows(offsets: &Tensor, out: &mut Tensor) -> Result<()> {
    check_offsets(offsets, out.count())?;
    let (offset, mut writer) = (|row: usize| offsets.get(row).to_i128() as usize, Writer::new(out)?);
    for row in 0..offsets.count() - 1 {
        (offset(row)..offset(row + 1)).for_each(|entry| writer.set_bits(entry, row as u64));
    }
    Ok(())
}
