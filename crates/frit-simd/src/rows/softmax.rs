//! Softmax and its logarithm.

use frit_ir::{DType, Expr, ExprBuilder, Reduction, Reg, Result, Unary, byte_size};

use super::fold::{fold_line, for_each_vector, load, store};
use super::lines::{Group, Lines};
use super::{Reduce, at_least_f32, statistic_layouts};
use crate::axes::Split;
use crate::sequence::{Sequence, Source};
use crate::{Fault, Isa, Kernel, Layout, Map, Simd, Task, dispatch, math};

/// Each pass covers several rows, so that one row's sum need not be waited for before the next row is begun.
const MAX_HEIGHT: usize = 16;
/// The values of those rows, which should stay in the first-level cache.
const BLOCK: usize = 2048;

/// The softmax along `axis`, or its logarithm. The operands are the input and the output, which may be exactly the same.
///
/// # Errors
/// When `dtype` is not a float with arithmetic.
pub fn softmax(
    isa: Isa,
    axis: usize,
    log: bool,
    dtype: DType,
    input: &Layout,
    output: &Layout,
    threads: usize,
) -> Result<Box<dyn Kernel>> {
    let lines = Lines::new(axis, [(input, dtype.size()), (output, dtype.size())]);
    if dtype == DType::F32 && lines.are_contiguous() {
        let split = Split::new(lines.count(), lines.len.saturating_mul(6).saturating_add(64), threads);
        return Ok(Box::new(SoftmaxRows { isa, log, lines, split }));
    }

    let wide = at_least_f32(dtype);
    let (dense, repeated) = statistic_layouts(&input.shape, &[axis]);
    let (mut stages, bytes) = (Sequence::default(), byte_size(wide, &dense.shape)?);
    let (x, max, sum) = (Source::Operand(0), stages.temporary(bytes)?, stages.temporary(bytes)?);
    let layouts = [input.clone(), repeated.clone(), repeated];
    let shifted = |builder: &mut ExprBuilder, args: &[Reg]| {
        let x = builder.cast(args[0], wide);
        builder.sub(x, args[1])
    };
    let exponential = Expr::build(&[dtype, wide], |builder, args| {
        let shifted = shifted(builder, args)?;
        builder.unary(Unary::Exp, shifted)
    })?;
    let result = Expr::build(&[dtype, wide, wide], |builder, args| {
        let result = if log {
            let (shifted, log_of_sum) = (shifted(builder, args)?, builder.unary(Unary::Log, args[2])?);
            builder.sub(shifted, log_of_sum)?
        } else {
            let exponential = builder.inline(&exponential, args)?;
            builder.div(exponential, args[2])?
        };
        Ok(builder.cast(result, dtype))
    })?;
    let reduce = |kind, expr: &Expr, inputs| Reduce::new(isa, kind, &[axis], expr, &layouts[..inputs], &dense, threads);
    stages.push(reduce(Reduction::Max, &super::cast(dtype, wide)?, 1)?, &[x, max])?;
    stages.push(reduce(Reduction::Sum, &exponential, 2)?, &[x, max, sum])?;
    stages.push(Map::new(isa, &result, &layouts, output, threads)?, &[x, max, sum, Source::Operand(1)])?;
    Ok(Box::new(stages))
}

/// Softmax over contiguous rows of `f32`.
struct SoftmaxRows {
    isa: Isa,
    log: bool,
    lines: Lines,
    split: Split,
}

// SAFETY: each task has rows of its own.
unsafe impl Kernel for SoftmaxRows {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        "contiguous rows".into()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (len, operands) = (self.lines.len, [task.operands[0], task.operands[1]]);
        for group in self.lines.groups(operands, self.split.range(task.index), (BLOCK / len).clamp(1, MAX_HEIGHT)) {
            // SAFETY: the rows lie within both operands.
            dispatch!(self.isa, |s| unsafe { softmax_rows(s, group, len, self.log) });
        }
        Ok(())
    }
}

#[inline(always)]
unsafe fn softmax_rows<S: Simd>(s: S, group: Group, len: usize, log: bool) {
    let ends = |row| (group.input.at(row, 0).cast::<f32>(), group.output.at(row, 0).cast::<f32>());
    let mut statistics = [(0.0, 0.0); MAX_HEIGHT];
    let statistics = &mut statistics[..group.rows];
    // SAFETY: every access lies within a row, and each value is read before its result is written.
    unsafe {
        for (row, (max, _)) in statistics.iter_mut().enumerate() {
            *max = fold_line::<S, 4>(
                s,
                Reduction::Max,
                len,
                #[inline(always)]
                |at, lanes| load(s, ends(row).0.add(at), lanes),
            ) as f32;
        }
        for (row, (max, sum)) in statistics.iter_mut().enumerate() {
            let ((from, to), max) = (ends(row), s.splat(*max));
            *sum = fold_line::<S, 1>(
                s,
                Reduction::Sum,
                len,
                #[inline(always)]
                |at, lanes| {
                    let shifted = s.sub(load(s, from.add(at), lanes), max);
                    let exponential = math::exp_nonpositive(s, shifted);
                    store(s, to.add(at), if log { shifted } else { exponential }, lanes);
                    exponential
                },
            ) as f32;
        }
        for (row, &(_, sum)) in statistics.iter().enumerate() {
            let (scale, shift) = if log { (1.0, -sum.ln()) } else { (sum.recip(), 0.0) };
            let (to, scale, shift) = (ends(row).1, s.splat(scale), s.splat(shift));
            for_each_vector(
                s,
                len,
                #[inline(always)]
                |at, lanes| {
                    store(s, to.add(at), s.mul_add(load(s, to.add(at), lanes), scale, shift), lanes);
                },
            );
        }
    }
}
