//! Layer, RMS, instance and group normalization.
//!
//! The variance is the mean square of the distances from the mean. Where the mean is too large for that to be accurate
//! in `f32`, [`moments`](super::moments) takes both again.

use frit_ir::{Binary, DType, Expr, ExprBuilder, Instr, Reduction, Reg, Result, byte_size};

use super::fold::{fold_line, for_each_vector, load, store};
use super::lines::{Group, Lines};
use super::moments::{Moments, Refine, are_accurate};
use super::{Reduce, at_least_f32, statistic_layouts};
use crate::axes::Split;
use crate::plane::Plane;
use crate::sequence::{Sequence, Source};
use crate::simd::prefetch;
use crate::{Block, Epilogue, Fault, Isa, Kernel, Layout, Map, Simd, Target, Task, dispatch};

/// Each pass covers several rows, so that one row's sum need not be waited for before the next row is begun.
const MAX_HEIGHT: usize = 16;
/// The values of those rows, which should stay in the first-level cache.
const BLOCK: usize = 2048;

/// `epilogue((x - mean) / sqrt(variance + epsilon))`.
#[derive(Clone, Copy, Debug)]
pub struct Normalization<'a> {
    /// The type of `x`.
    pub dtype: DType,
    /// Where `x` is.
    pub input: &'a Layout,
    /// The axes that the statistics span.
    pub axes: &'a [usize],
    /// What is added to the variance.
    pub epsilon: f32,
    /// If false, the mean is taken as zero.
    pub center: bool,
    /// Its argument zero is the normalized value.
    pub epilogue: &'a Expr,
    /// Its other arguments, each with the shape of `x`.
    pub operands: &'a [Layout],
    /// Where the result goes. It may be exactly `x`, but no operand of the epilogue.
    pub output: &'a Layout,
}

/// The kernel for `job`. Its operands are the input, the epilogue's, and the output.
///
/// # Errors
/// When the type is not a float with arithmetic, or [`Map::new`] would refuse the epilogue.
pub fn normalize(isa: Isa, job: &Normalization<'_>, threads: usize) -> Result<Box<dyn Kernel>> {
    if let [axis] = *job.axes
        && axis + 1 == job.input.rank()
        && let (DType::F32, result @ (DType::F32 | DType::BF16)) = (job.dtype, job.epilogue.dtype())
        && let lines = Lines::new(axis, [(job.input, 4), (job.output, result.size())])
        && lines.are_contiguous()
    {
        let affine = affine(job.epilogue, job.operands);
        let epilogue = match affine {
            Some(_) if result == DType::F32 => Ok(Epilogue::none(isa)),
            Some(_) => Epilogue::new(isa, &super::cast(DType::F32, result)?, &job.input.shape, &[]),
            None => Epilogue::new(isa, job.epilogue, &job.input.shape, job.operands),
        };
        if let Ok(epilogue) = epilogue {
            let split = Split::new(lines.count(), lines.len.saturating_mul(3 + epilogue.cost()), threads);
            let (epsilon, center, operands) = (job.epsilon, job.center, job.operands.len());
            return Ok(Box::new(NormalizeRows { isa, epsilon, center, affine, epilogue, operands, lines, split }));
        }
    }
    Ok(Box::new(in_stages(isa, job, threads)?))
}

/// Any axes, strides and types: a reduction for each statistic, and then a map.
fn in_stages(isa: Isa, job: &Normalization<'_>, threads: usize) -> Result<Sequence> {
    let (dtype, wide) = (job.dtype, at_least_f32(job.dtype));
    let (dense, repeated) = statistic_layouts(&job.input.shape, job.axes);
    let (mut stages, bytes) = (Sequence::default(), byte_size(wide, &dense.shape)?);
    let x = Source::Operand(0);
    let (mean, rest, scale) = (stages.temporary(bytes)?, stages.temporary(bytes)?, stages.temporary(bytes)?);
    let layouts = [&[job.input.clone(), repeated.clone(), repeated.clone(), repeated], job.operands].concat();
    let centered = |builder: &mut ExprBuilder, args: &[Reg]| {
        let x = builder.cast(args[0], wide);
        if job.center { builder.sub(x, args[1]) } else { Ok(x) }
    };
    let square = Expr::build(&[dtype, wide], |builder, args| centered(builder, args).and_then(|x| builder.mul(x, x)))?;
    let result = Expr::build(&[dtype, wide, wide, wide], |builder, args| {
        let x = centered(builder, args)?;
        let x = if job.center { builder.sub(x, args[2])? } else { x };
        let normalized = builder.mul(x, args[3])?;
        let mut inner = vec![builder.cast(normalized, dtype); 1 + job.operands.len()];
        for (position, dtype) in job.epilogue.args().filter(|&(position, _)| position > 0) {
            inner[position] = builder.arg(position + 3, dtype);
        }
        builder.inline(job.epilogue, &inner)
    })?;

    let average =
        |expr: &Expr, inputs| Reduce::new(isa, Reduction::Mean, job.axes, expr, &layouts[..inputs], &dense, threads);
    if job.center {
        stages.push(average(&super::cast(dtype, wide)?, 1)?, &[x, mean])?;
    }
    stages.push(average(&square, 2)?, &[x, mean, scale])?;
    stages.push(Refine::new(job, threads), &[x, mean, rest, scale])?;
    let sources: Vec<_> =
        [x, mean, rest, scale].into_iter().chain((1..=job.operands.len() + 1).map(Source::Operand)).collect();
    stages.push(Map::new(isa, &result, &layouts, job.output, threads)?, &sources)?;
    Ok(stages)
}

/// The operands that hold a scale and a bias for each column.
#[derive(Clone, Copy)]
struct Affine {
    scale: usize,
    bias: Option<usize>,
}

/// Recognizes the usual epilogues, `x * scale` and `x * scale + bias`, which cost nothing in the last pass. A cast may follow.
fn affine(expr: &Expr, operands: &[Layout]) -> Option<Affine> {
    let instr = |reg: Reg| expr.instrs()[reg.index()].0;
    let per_column = |reg: Reg| {
        let Instr::Arg(position @ 1..) = instr(reg) else { return None };
        let Layout { shape, strides } = operands.get(position - 1)?;
        let fits = |axis: usize| shape[axis] == 1 || strides[axis] == isize::from(axis + 1 == shape.len());
        (0..shape.len()).all(fits).then_some(position)
    };
    let undo = |function: Binary, reg: Reg| match instr(reg) {
        Instr::Binary(found, a, b) if found == function => {
            per_column(b).map(|b| (a, b)).or(per_column(a).map(|a| (b, a)))
        }
        _ => None,
    };
    let result = if let Instr::Cast(wide) = instr(expr.result()) { wide } else { expr.result() };
    let (product, bias) = undo(Binary::Add, result).unzip();
    let (x, scale) = undo(Binary::Mul, product.unwrap_or(result))?;
    (instr(x) == Instr::Arg(0)).then_some(Affine { scale, bias })
}

/// Normalization of contiguous rows of `f32`.
struct NormalizeRows {
    isa: Isa,
    epsilon: f32,
    center: bool,
    affine: Option<Affine>,
    epilogue: Epilogue,
    operands: usize,
    lines: Lines,
    split: Split,
}

// SAFETY: each task has rows of its own.
unsafe impl Kernel for NormalizeRows {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn scratch_bytes(&self) -> usize {
        usize::from(self.stages()) * BLOCK.max(self.lines.len) * size_of::<f32>()
    }

    fn describe(&self) -> String {
        "contiguous rows".into()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (len, ends) = (self.lines.len, [task.operands[0], task.operands[self.operands + 1]]);
        let vector = |position: Option<usize>| position.map(|position| task.operands[position].cast_const().cast());
        let (scale, bias) =
            (vector(self.affine.map(|affine| affine.scale)), vector(self.affine.and_then(|affine| affine.bias)));
        for group in self.lines.groups(ends, self.split.range(task.index), (BLOCK / len).clamp(1, MAX_HEIGHT)) {
            let Group { output: to, first: row, rows, .. } = group;
            let output = if self.stages() { Plane::packed(task.scratch, len, size_of::<f32>()) } else { to };
            let row_stride = to.row / self.epilogue.output_type().size() as isize;
            let block =
                Block { values: output.start.cast(), stride: output.row / 4, row, column: 0, rows, columns: len };
            // SAFETY: the rows lie within every operand.
            unsafe {
                dispatch!(self.isa, |s| self.normalize_rows(s, Group { output, ..group }, scale, bias));
                self.epilogue.apply_into(
                    &task.operands[1..],
                    block,
                    Target { start: to.start, row_stride, column_stride: 1 },
                );
            }
        }
        Ok(())
    }
}

impl NormalizeRows {
    /// Whether the results wait in scratch memory for an epilogue that changes their type.
    fn stages(&self) -> bool {
        self.epilogue.output_type() != DType::F32
    }

    /// Normalizes one row whose `mean` is only roughly known.
    ///
    /// # Safety
    /// A row must be readable at `from` and writable at `to`, which are the same or apart.
    #[inline(never)]
    unsafe fn normalize_in_f64(&self, from: *const f32, to: *mut f32, mean: f32) {
        // SAFETY: each position is within the row, and its value is read before its result is written.
        dispatch!(self.isa, |_s| unsafe {
            let value = |at: usize| f64::from(from.add(at).read_unaligned());
            let mut moments = Moments::new(self.center, mean.into(), value(0));
            moments.add(self.lines.len, value);
            let ([pivot, shift], scale) = moments.finish(self.epsilon);
            for at in 0..self.lines.len {
                to.add(at).write_unaligned(((value(at) - pivot - shift) * scale) as f32);
            }
        });
    }

    #[inline(always)]
    unsafe fn normalize_rows<S: Simd>(&self, s: S, group: Group, scale: Option<*const f32>, bias: Option<*const f32>) {
        let (len, input) = (self.lines.len, |row| group.input.at(row, 0).cast::<f32>());
        let (mut statistics, share) = ([(0.0, 0.0); MAX_HEIGHT], (len as f64).recip());
        let statistics = &mut statistics[..group.rows];
        // SAFETY: every access lies within a row, and each value is read before its result is written.
        unsafe {
            for (row, (mean, _)) in statistics.iter_mut().enumerate().filter(|_| self.center) {
                let sum = fold_line::<S, 4>(
                    s,
                    Reduction::Sum,
                    len,
                    #[inline(always)]
                    |at, lanes| load(s, input(row).add(at), lanes),
                );
                *mean = (sum * share) as f32;
            }
            for (row, (mean, variance)) in statistics.iter_mut().enumerate() {
                let squares = fold_line::<S, 4>(
                    s,
                    Reduction::Sum,
                    len,
                    #[inline(always)]
                    |at, lanes| {
                        // This pass reads only what the first brought in, so memory is free to fetch what comes next.
                        prefetch(group.output.at(row, at));
                        prefetch(input(row + group.rows).wrapping_add(at));
                        let centered = s.sub(load(s, input(row).add(at), lanes), s.splat(*mean));
                        s.mul(centered, centered)
                    },
                );
                *variance = (squares * share) as f32;
            }
            for (row, &(mean, variance)) in statistics.iter().enumerate() {
                let (from, to) = (input(row), group.output.at(row, 0).cast::<f32>());
                let (from, mean, inverse_deviation) = if are_accurate(mean.into(), variance.into(), self.epsilon) {
                    (from, mean, (variance + self.epsilon).sqrt().recip())
                } else {
                    self.normalize_in_f64(from, to, mean);
                    (to, 0.0, 1.0)
                };
                macro_rules! write_row {
                    (|$x:ident, $at:ident, $lanes:ident| $result:expr) => {
                        for_each_vector(
                            s,
                            len,
                            #[inline(always)]
                            |$at, $lanes| {
                                let $x = s.mul(
                                    s.sub(load(s, from.add($at), $lanes), s.splat(mean)),
                                    s.splat(inverse_deviation),
                                );
                                store(s, to.add($at), $result, $lanes);
                            },
                        )
                    };
                }
                match (scale, bias) {
                    (Some(scale), Some(bias)) => {
                        write_row!(|x, at, n| s.mul_add(x, load(s, scale.add(at), n), load(s, bias.add(at), n)));
                    }
                    (Some(scale), None) => write_row!(|x, at, n| s.mul(x, load(s, scale.add(at), n))),
                    (None, _) => write_row!(|x, at, n| x),
                }
            }
        }
    }
}
