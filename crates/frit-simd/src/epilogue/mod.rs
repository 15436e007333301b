//! What a kernel does to a block of its results before it moves on.

mod rounding;
#[cfg(test)]
mod tests;

use frit_ir::{Binary, DType, Expr, ExprBuilder, Instr, Reg, Result, ensure};

use crate::axes::{Axes, Axis, pieces, runs};
use crate::interpreter::{Program, bounded};
use crate::plane::{self, Plane};
use crate::{Isa, Layout};
pub use rounding::Rounding;

/// An elementwise expression of a kernel's result and other operands.
///
/// The result is seen as a matrix: its last axis is the columns, and all the others, in order, are the rows. The
/// expression is split into a [`Head`], which a register tile can apply, and a tail that runs on the stored block.
#[derive(Clone, Debug)]
pub struct Epilogue {
    isa: Isa,
    input: DType,
    output: DType,
    head: Head,
    /// Nothing stands for a copy.
    whole: Option<Program>,
    tail: Option<Program>,
    /// A longer head, whose residual is `bf16`, and its tail.
    widening: Option<(Head, Option<Program>)>,
    /// Whether the tail only rounds to `bf16`; and the same for that of `widening`.
    only_narrows: [bool; 2],
    /// The rounding that the tail starts with, and the rest of it.
    codes: Option<(Rounding, Option<Program>)>,
    /// The axes above `rows`. Most epilogues have none.
    outer: Axes,
    rows: Axis,
    column_strides: Vec<isize>,
    expr: Option<Expr>,
}

/// The start of an epilogue: `clamp((x + bias) + residual)`, in `f32`. Positions count the epilogue's own operands.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Head {
    /// The position of a contiguous operand with one value for each column.
    pub bias: Option<usize>,
    /// The position of an operand with contiguous columns, and the number of elements between its rows.
    pub residual: Option<(usize, isize)>,
    /// Whether that operand is `bf16`, as it may be only for a micro-kernel of pairs.
    pub widens: bool,
    /// Bounds for [`math::clamp`](crate::math::clamp), which may be infinite.
    pub clamp: Option<(f32, f32)>,
}

/// Finished results with contiguous columns, and their place in the whole.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The block's first value. It is an `i32` if that is the type of the expression's first argument, and a byte once it is rounded.
    pub values: *mut f32,
    /// The number of elements between the block's rows.
    pub stride: isize,
    /// The row of the whole result that the block starts at.
    pub row: usize,
    /// The column that it starts at.
    pub column: usize,
    /// Its height.
    pub rows: usize,
    /// Its width.
    pub columns: usize,
}

/// Where a block goes. Strides count elements of [`Epilogue::output_type`].
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The place of the block's first element.
    pub start: *mut u8,
    /// The distance between rows.
    pub row_stride: isize,
    /// The distance between columns.
    pub column_stride: isize,
}

impl Block {
    fn itself(self) -> Target {
        Target { start: self.values.cast(), row_stride: self.stride, column_stride: 1 }
    }
}

impl Epilogue {
    /// The epilogue that leaves `f32` results as they are.
    pub fn none(isa: Isa) -> Self {
        let (input, output, head) = (DType::F32, DType::F32, Head::default());
        let (outer, rows, column_strides) =
            (Axes::default(), Axis { len: usize::MAX, strides: Vec::new() }, Vec::new());
        let (whole, tail, widening, only_narrows, codes) = (None, None, None, [false; 2], None);
        Self {
            isa,
            input,
            output,
            head,
            whole,
            tail,
            widening,
            only_narrows,
            codes,
            outer,
            rows,
            column_strides,
            expr: None,
        }
    }

    /// Argument zero of `expr` is the kernel's result, which has this `shape`. The others are `operands`, each a view
    /// of that shape.
    ///
    /// # Errors
    /// When the expression could fail, keeps too many values alive, or does not fit the operands.
    pub fn new(isa: Isa, expr: &Expr, shape: &[usize], operands: &[Layout]) -> Result<Self> {
        ensure!(!divides_integers(expr), Unsupported, "an epilogue can't divide integers");
        let input = expr.args().find(|&(position, _)| position == 0).map_or(DType::F32, |(_, dtype)| dtype);
        ensure!(input.size() == 4, Unsupported, "an epilogue starts from four-byte values");
        let sized = crate::interpreter::sized_operands(expr, 1, shape, operands)?;

        let mut outer = Axes::new(shape, &sized, |axis| axis + 1 < shape.len());
        let rows = outer.take(None);
        let column_strides = Axes::new(shape, &sized, |axis| axis + 1 == shape.len()).take(None).strides;
        let program = |expr: &Expr| match expr.instrs() {
            [(Instr::Arg(0), _)] => Ok(None),
            _ => Program::new(isa, expr).map(Some),
        };
        let whole = program(expr)?;
        let tail_from = |end: Option<Reg>| match end {
            Some(end) if expr.instrs()[end.index()].0 != Instr::Arg(0) => program(&after(expr, end)?),
            _ => Ok(whole.clone()),
        };
        let [(head, end), (longer, later)] = [false, true].map(|widens| split(expr, shape, operands, widens));
        let (tail, widening) = (tail_from(end)?, if longer.widens { Some((longer, tail_from(later)?)) } else { None });
        let last = expr.instrs()[expr.result().index()];
        let only_narrows = [end, later].map(|end| end.is_some_and(|end| last == (Instr::Cast(end), DType::BF16)));
        let codes = match end.and_then(|end| Rounding::of(expr, end)) {
            Some((rounding, end)) => Some((rounding, program(&after(expr, end)?)?)),
            None => None,
        };
        let (output, expr) = (expr.dtype(), Some(expr.clone()));
        Ok(Self {
            isa,
            input,
            output,
            head,
            whole,
            tail,
            widening,
            only_narrows,
            codes,
            outer,
            rows,
            column_strides,
            expr,
        })
    }

    /// The same for a micro-kernel of pairs, whose head takes a residual of `bf16` too.
    pub(crate) fn for_pairs(mut self) -> Self {
        if let Some((head, tail)) = self.widening.take() {
            (self.head, self.tail, self.only_narrows[0]) = (head, tail, self.only_narrows[1]);
        }
        self
    }

    /// Whether the expression can neither fail nor keep too many values alive.
    pub fn accepts(expr: &Expr) -> bool {
        !divides_integers(expr) && Program::fits(expr)
    }

    /// The number of operands besides the kernel's result.
    pub fn operand_count(&self) -> usize {
        self.column_strides.len()
    }

    /// The type that it takes.
    pub fn input_type(&self) -> DType {
        self.input
    }

    /// The type that it gives.
    pub fn output_type(&self) -> DType {
        self.output
    }

    /// Whether it changes nothing.
    pub fn is_identity(&self) -> bool {
        self.whole.is_none()
    }

    /// The part that a register tile can apply.
    pub fn head(&self) -> Head {
        self.head
    }

    /// Whether anything is left after the head.
    pub fn has_tail(&self) -> bool {
        self.tail.is_some()
    }

    /// Whether all that is left after the head is to round to `bf16`.
    pub(crate) fn only_narrows(&self) -> bool {
        self.only_narrows[0]
    }

    /// The rounding to bytes that follows the head, which a register tile can apply too.
    pub fn codes(&self) -> Option<Rounding> {
        self.codes.as_ref().map(|codes| codes.0)
    }

    /// Whether there is such a rounding, and nothing after it.
    pub fn ends_with_codes(&self) -> bool {
        matches!(self.codes, Some((_, None)))
    }

    /// The work for one element, where a copy counts as one.
    pub fn cost(&self) -> usize {
        self.whole.as_ref().map_or(0, Program::cost)
    }

    /// The expression, or nothing for the identity.
    pub fn describe(&self) -> String {
        self.expr.as_ref().filter(|_| !self.is_identity()).map(Expr::to_string).unwrap_or_default()
    }

    /// Applies head and tail in place.
    ///
    /// # Safety
    /// As for [`Epilogue::apply_into`], and the output type must be four bytes wide.
    #[inline]
    pub unsafe fn apply(&self, operands: &[*mut u8], block: Block) {
        if self.whole.is_some() {
            // SAFETY: the block lies in the result, and is a writable target for outputs of four bytes.
            unsafe { self.apply_into(operands, block, block.itself()) }
        }
    }

    /// Applies the tail in place, to values that have been through the head.
    ///
    /// # Safety
    /// As for [`Epilogue::apply`].
    #[inline]
    pub unsafe fn apply_tail(&self, operands: &[*mut u8], block: Block) {
        if self.tail.is_some() {
            // SAFETY: the block lies in the result, and is a writable target for outputs of four bytes.
            unsafe { self.apply_tail_into(operands, block, block.itself()) }
        }
    }

    /// Applies head and tail, and writes the results to `target`.
    ///
    /// # Safety
    /// `operands` must point at element zero of the epilogue's operands, and the block must lie within the result. The
    /// target must be writable, and be either the block itself or apart from it. The same goes for each operand.
    pub unsafe fn apply_into(&self, operands: &[*mut u8], block: Block, target: Target) {
        // SAFETY: the block lies in the result and so in each operand, and the target is writable and is it or apart from it.
        unsafe { self.run(self.whole.as_ref(), operands, (block, 4), target) }
    }

    /// Applies the tail to values that have been through the head, and writes the results to `target`.
    ///
    /// # Safety
    /// As for [`Epilogue::apply_into`].
    pub unsafe fn apply_tail_into(&self, operands: &[*mut u8], block: Block, target: Target) {
        // SAFETY: the block lies in the result and so in each operand, and the target is writable and is it or apart from it.
        unsafe { self.run(self.tail.as_ref(), operands, (block, 4), target) }
    }

    /// Applies what follows [`Epilogue::codes`] to a block of those bytes, and writes the results to `target`.
    ///
    /// # Safety
    /// As for [`Epilogue::apply_into`], and there must be such a rounding.
    pub unsafe fn apply_after_codes(&self, operands: &[*mut u8], block: Block, target: Target) {
        // SAFETY: the block lies in the result and so in each operand, and the target is writable and is it or apart from it.
        unsafe { self.run(self.codes.as_ref().and_then(|codes| codes.1.as_ref()), operands, (block, 1), target) }
    }

    /// The block comes with the size of its elements.
    unsafe fn run(
        &self,
        program: Option<&Program>,
        operands: &[*mut u8],
        (block, bytes): (Block, isize),
        target: Target,
    ) {
        let size = self.output.size() as isize;
        let from = Plane { start: block.values.cast(), row: block.stride * bytes, column: bytes };
        let to = Plane { start: target.start, row: target.row_stride * size, column: target.column_stride * size };
        let Some(program) = program.filter(|_| block.columns > 0) else {
            if from.start != to.start {
                // SAFETY: the block is readable, and the target is writable and apart from it.
                unsafe { plane::copy(self.isa, size as usize, from, to, block.rows, block.columns) };
            }
            return;
        };
        let (height, width) = match to.row == size && to.column != size {
            // A transposed target wants whole vectors in both directions.
            true => (16, program.lanes() / 16),
            false => program.block_shape(block.rows, block.columns),
        };
        let mut done = 0;
        for (plane, first, count) in runs(block.row..block.row + block.rows, self.rows.len) {
            for (row, rows) in pieces(count, height) {
                for (column, columns) in pieces(block.columns, width) {
                    let operand = |position: usize| match position.checked_sub(1) {
                        None => from.shifted(done + row, column),
                        Some(at) => {
                            let start = operands[at].wrapping_offset(self.outer.offset(at, plane));
                            Plane { start, row: self.rows.strides[at], column: self.column_strides[at] }
                                .shifted(first + row, block.column + column)
                        }
                    };
                    // SAFETY: this is a part of the block, which lies in the result and in each operand.
                    let outcome = unsafe { program.run(operand, to.shifted(done + row, column), rows, columns) };
                    debug_assert!(outcome.is_ok(), "only integer division fails");
                }
            }
            done += count;
        }
    }
}

fn divides_integers(expr: &Expr) -> bool {
    expr.instrs().iter().any(|&(instr, dtype)| {
        dtype.is_integer() && matches!(instr, Instr::Binary(Binary::Div | Binary::Rem | Binary::Mod, ..))
    })
}

/// The instruction that reads `value`, if only one does.
fn only_reader(expr: &Expr, value: Reg) -> Option<Reg> {
    let instrs = expr.instrs();
    let mut readers = (0..instrs.len()).filter(|&at| instrs[at].0.operands().any(|reg| reg == value));
    readers.next().filter(|_| readers.next().is_none()).map(|at| Reg(at as u32))
}

/// The longest head that `expr` starts with, and the instruction that gives its result, if it starts from an `f32`. Its
/// residual may be `bf16` if it `may_widen`.
fn split(expr: &Expr, shape: &[usize], operands: &[Layout], may_widen: bool) -> (Head, Option<Reg>) {
    let instrs = expr.instrs();
    // The only instruction that reads `value`, if it is this function of `value` and something else.
    let next = |value: Reg, function: Binary| {
        let reader = only_reader(expr, value)?;
        let Instr::Binary(found, a, b) = instrs[reader.index()].0 else { return None };
        (found == function && a != b).then_some((reader, if a == value { b } else { a }))
    };
    // A sum with an operand whose columns are contiguous and whose rows are evenly spaced.
    let addend = |value: Reg| {
        let (sum, other) = next(value, Binary::Add)?;
        let (other, widens) = match instrs[other.index()].0 {
            Instr::Cast(narrow) if may_widen && instrs[narrow.index()].1 == DType::BF16 => (narrow, true),
            _ => (other, false),
        };
        let Instr::Arg(position @ 1..) = instrs[other.index()].0 else { return None };
        let operand = [(&operands[position - 1], 1)];
        let columns = Axes::new(shape, &operand, |axis| axis + 1 == shape.len()).take(None);
        let mut axes = Axes::new(shape, &operand, |axis| axis + 1 < shape.len());
        let row_stride = axes.take(None).strides[0];
        let fits = axes.as_slice().is_empty() && (columns.len == 1 || columns.strides[0] == 1);
        fits.then_some((sum, position - 1, row_stride, widens))
    };

    let mut head = Head::default();
    let Some(start) = instrs.iter().position(|&instr| instr == (Instr::Arg(0), DType::F32)) else {
        return (head, None);
    };
    let mut end = Reg(start as u32);
    if let Some((sum, position, 0, false)) = addend(end) {
        (end, head.bias) = (sum, Some(position));
    }
    if let Some((sum, position, row_stride, widens)) = addend(end) {
        (end, head.residual, head.widens) = (sum, Some((position, row_stride)), widens);
    }
    for function in [Binary::Max, Binary::Min, Binary::Max] {
        let Some((result, _)) = next(end, function) else { continue };
        let Some((_, bound)) = bounded(instrs, instrs[result.index()].0) else { break };
        let ((low, high), bound) = (head.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY)), bound.to_f64() as f32);
        let bounds = if function == Binary::Max { (low.max(bound), high.max(bound)) } else { (low, high.min(bound)) };
        (end, head.clamp) = (result, Some(bounds));
    }
    (head, Some(end))
}

/// What `expr` does after `end`, whose result becomes argument zero.
fn after(expr: &Expr, end: Reg) -> Result<Expr> {
    let (mut builder, mut regs) = (ExprBuilder::default(), Vec::<Reg>::new());
    for (at, &(instr, dtype)) in expr.instrs().iter().enumerate() {
        let instr = if at == end.index() { Instr::Arg(0) } else { instr.map_operands(|reg| regs[reg.index()]) };
        regs.push(builder.append(instr, dtype)?);
    }
    Ok(builder.finish(regs[expr.result().index()]))
}
