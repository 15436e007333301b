//! The vectorized elementwise interpreter: runs a scalar expression on a block of elements, one instruction at a time.
//!
//! Each instruction is a short loop over a few hundred lanes, so its dispatch costs little and its result stays in the
//! first-level cache. This gives most of what generated code would, with nothing to generate.

mod codes;
mod compile;
mod idioms;
mod routines;

use std::mem::MaybeUninit;

use frit_ir::{DType, Expr, ExprBuilder, Instr, Reg, Result, Scalar, ensure, eval};

use crate::plane::{self, Plane};
use crate::simd::Portable;
use crate::{Fault, Isa, Layout};
pub(crate) use idioms::bounded;

/// The lanes that a routine may read at once. A value that is the same along a row is stored this many times.
const CHUNK: usize = 16;
/// The most values that can be alive at once.
const MAX_REGISTERS: usize = 64;
/// The stack that holds them.
const REGISTER_FILE_BYTES: usize = 32 << 10;

/// A stack frame of less than a page, which small blocks get. A larger one is probed page by page on entry.
const SMALL_FILE_BYTES: usize = 2 << 10;

#[repr(align(64))]
struct RegisterFile<const BYTES: usize> {
    _bytes: [u8; BYTES],
}

/// A number, repeated to fill a chunk of the widest type.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct Repeated([u8; CHUNK * 8]);

/// One instruction's operands. Each input's columns are contiguous, or else a chunk of copies with a stride of zero.
struct Call<'a> {
    isa: Isa,
    rows: usize,
    columns: usize,
    inputs: [&'a Plane; 3],
    output: &'a Plane,
}

type Routine = unsafe fn(&Call<'_>) -> Result<(), Fault>;

#[derive(Clone, Copy, Debug)]
enum Action {
    /// Makes the operand at this position readable by routines.
    Load(usize),
    /// Names the constant at this position. A table goes on through the next ones.
    Constant(usize),
    Routine(Routine),
    /// Asks the reference interpreter about each lane, given the operands' type and the result's. For rare functions and types.
    Evaluate(Instr, DType, DType),
}

#[derive(Clone, Copy, Debug)]
struct Step {
    action: Action,
    /// Registers. An instruction with fewer than three inputs repeats its first.
    inputs: [usize; 3],
    output: usize,
    /// The bytes of one element of the result.
    size: usize,
}

/// A compiled expression. The last step gives its result.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    isa: Isa,
    steps: Vec<Step>,
    constants: Vec<Repeated>,
    registers: usize,
    /// The bytes of the widest element.
    widest: usize,
    lanes: usize,
    cost: usize,
}

impl Program {
    pub fn new(isa: Isa, expr: &Expr) -> Result<Self> {
        compile::compile(isa, expr, true)
    }

    /// Whether there are enough registers for `expr`, which is all that [`Program::new`] needs.
    pub fn fits(expr: &Expr) -> bool {
        // An instruction holds two at most: its result as stored, and in its lane type.
        expr.instrs().len() < MAX_REGISTERS / 4 || Self::new(Isa::Portable(Portable), expr).is_ok()
    }

    /// The program for `expr`, with its result cast to `dtype`.
    pub fn converted(isa: Isa, expr: &Expr, dtype: DType) -> Result<Self> {
        let mut builder = ExprBuilder::default();
        let mut regs: Vec<Reg> = Vec::new();
        for &(instr, dtype) in expr.instrs() {
            regs.push(builder.append(instr.map_operands(|reg| regs[reg.index()]), dtype)?);
        }
        let result = builder.cast(regs[expr.result().index()], dtype);
        Self::new(isa, &builder.finish(result))
    }

    /// The most elements in a block.
    pub fn lanes(&self) -> usize {
        self.lanes
    }

    /// The work for one element, where a copy counts as one.
    pub fn cost(&self) -> usize {
        self.cost
    }

    /// The operand that is the result, if there is nothing to compute.
    pub fn copied_operand(&self) -> Option<usize> {
        if let [Step { action: Action::Load(position), .. }] = self.steps[..] { Some(position) } else { None }
    }

    /// The shape of the blocks that suit rows of `columns`, which must not be zero.
    #[inline]
    pub fn block_shape(&self, rows: usize, columns: usize) -> (usize, usize) {
        match columns {
            _ if rows * columns <= self.lanes => (rows.max(1), columns),
            _ if columns >= self.lanes => (1, self.lanes),
            _ => (self.lanes / columns, columns),
        }
    }

    /// Computes a block of at least one element and at most [`Program::lanes`]. `operand` says where an argument is.
    ///
    /// # Safety
    /// Every plane must be valid for the block. The output may be exactly one of the operands, and overlap no other.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        operand: impl Fn(usize) -> Plane,
        output: Plane,
        rows: usize,
        columns: usize,
    ) -> Result<(), Fault> {
        // Planes are written field by field where they are needed. A copy would stall on those stores.
        let locate = |position: usize, plane: &mut MaybeUninit<Plane>| _ = plane.write(operand(position));
        let register_bytes = (rows * columns).next_multiple_of(CHUNK) * self.widest;
        // SAFETY: the planes have these rows and columns, and the file holds all the registers.
        unsafe {
            match self.registers * register_bytes <= SMALL_FILE_BYTES {
                true if rows == 1 => {
                    self.run_steps::<SMALL_FILE_BYTES, true>(register_bytes, &locate, &output, 1, columns)
                }
                true => self.run_steps::<SMALL_FILE_BYTES, false>(register_bytes, &locate, &output, rows, columns),
                false => self.run_steps::<REGISTER_FILE_BYTES, false>(register_bytes, &locate, &output, rows, columns),
            }
        }
    }

    /// With a register file of `BYTES`. One short row is what a recurrent layer has, where the steps' dispatch shows.
    #[inline(never)]
    unsafe fn run_steps<const BYTES: usize, const IS_ONE_ROW: bool>(
        &self,
        register_bytes: usize,
        locate: &dyn Fn(usize, &mut MaybeUninit<Plane>),
        output: &Plane,
        rows: usize,
        columns: usize,
    ) -> Result<(), Fault> {
        debug_assert!((1..=self.lanes).contains(&(rows * columns)));
        let (isa, last, rows) = (self.isa, self.steps.len() - 1, if IS_ONE_ROW { 1 } else { rows });
        let mut file = MaybeUninit::<RegisterFile<BYTES>>::uninit();
        let file = file.as_mut_ptr().cast::<u8>();
        let mut values = [MaybeUninit::<Plane>::uninit(); MAX_REGISTERS];
        // SAFETY: the operands and the output have this block, and a register holds one. A step reads only
        // registers that earlier steps have set, in the types that its action was chosen for.
        unsafe {
            for (position, step) in self.steps.iter().enumerate() {
                let (register, size) = (file.add(step.output * register_bytes), step.size);
                match step.action {
                    Action::Load(operand) => {
                        locate(operand, &mut values[step.output]);
                        let value = values[step.output].assume_init_mut();
                        if position < last && !suits_routines(value, size, rows, columns) {
                            stage(isa, size, value, register, rows, columns);
                        }
                    }
                    Action::Constant(at) => {
                        values[step.output].write(Plane {
                            start: self.constants[at..].as_ptr().cast_mut().cast(),
                            row: 0,
                            column: 0,
                        });
                    }
                    Action::Routine(_) | Action::Evaluate(..) => {
                        let [a, b, c] = step.inputs;
                        let inputs =
                            [values[a].assume_init_ref(), values[b].assume_init_ref(), values[c].assume_init_ref()];
                        if position == last && suits_routines(output, size, rows, columns) {
                            return Call { isa, rows, columns, inputs, output }.perform(&step.action);
                        }
                        // What is the same in every row or column is computed only once.
                        let [a, b, c] = inputs;
                        let (one_row, one_column) =
                            (IS_ONE_ROW || a.row | b.row | c.row == 0, a.column | b.column | c.column == 0);
                        let (rows, columns) =
                            (if one_row { 1 } else { rows }, if one_column { CHUNK } else { columns });
                        let result = Plane::packed(register, columns, size);
                        Call { isa, rows, columns, inputs, output: &result }.perform(&step.action)?;
                        values[step.output].write(result.repeating(one_row, one_column));
                    }
                }
            }
            let result = values[self.steps[last].output].assume_init_ref();
            if result.start != output.start {
                plane::copy(isa, self.steps[last].size, *result, *output, rows, columns);
            }
        }
        Ok(())
    }
}

/// Each layout with the element size of the argument that it is, counting from the argument at `first`.
pub(crate) fn sized_operands<'a>(
    expr: &Expr,
    first: usize,
    shape: &[usize],
    layouts: &'a [Layout],
) -> Result<Vec<(&'a Layout, usize)>> {
    let fits = expr.args().all(|(position, _)| position < first + layouts.len())
        && layouts.iter().all(|layout| layout.shape == shape && layout.strides.len() == shape.len());
    ensure!(fits, Internal, "an expression needs one operand of the result's shape for each argument");
    let mut sized = Vec::with_capacity(layouts.len() + 1);
    sized.extend(layouts.iter().map(|layout| (layout, 0)));
    expr.args().filter(|&(at, _)| at >= first).for_each(|(at, dtype)| sized[at - first].1 = dtype.size());
    Ok(sized)
}

/// Whether routines can work on `plane` where it lies. Short rows must join up, or most lanes would be idle.
#[inline]
fn suits_routines(plane: &Plane, size: usize, rows: usize, columns: usize) -> bool {
    plane.column == size as isize && (columns >= CHUNK || rows == 1 || plane.row == (columns * size) as isize)
}

/// Replaces `operand` by a copy in `register` that routines can read.
#[inline(never)]
unsafe fn stage(isa: Isa, size: usize, operand: &mut Plane, register: *mut u8, rows: usize, columns: usize) {
    let same_rows = rows == 1 || operand.row == 0;
    let one_column = operand.column == 0 && (same_rows || columns >= CHUNK);
    let one_row = same_rows && (one_column || columns >= CHUNK);
    let (rows, columns) = (if one_row { 1 } else { rows }, if one_column { CHUNK } else { columns });
    let staged = Plane::packed(register, columns, size);
    // SAFETY: this reads only the operand's elements, and writes no more than a block or a chunk.
    unsafe {
        match one_column {
            true => plane::with_word!(size, |Word| plane::fill_rows::<Word>(*operand, staged, rows, CHUNK)),
            false => plane::copy(isa, size, *operand, staged, rows, columns),
        }
    }
    *operand = staged.repeating(one_row, one_column);
}

impl Call<'_> {
    #[inline(always)]
    unsafe fn perform(mut self, action: &Action) -> Result<(), Fault> {
        let joins = |plane: &Plane| plane.row == plane.column * self.columns as isize;
        if self.rows > 1 && joins(self.output) && self.inputs.into_iter().all(joins) {
            (self.rows, self.columns) = (1, self.rows * self.columns);
        }
        // SAFETY: each plane has these rows and columns.
        unsafe {
            match *action {
                Action::Routine(routine) => routine(&self),
                Action::Evaluate(instr, from, to) => self.evaluate(instr, from, to),
                Action::Load(_) | Action::Constant(_) => Ok(()),
            }
        }
    }

    #[inline(never)]
    unsafe fn evaluate(&self, instr: Instr, from: DType, to: DType) -> Result<(), Fault> {
        for (row, column) in (0..self.rows).flat_map(|row| (0..self.columns).map(move |column| (row, column))) {
            let read = |input: usize| {
                // SAFETY: each plane has this row and column.
                Scalar::read(from, unsafe {
                    std::slice::from_raw_parts(self.inputs[input].at(row, column), from.size())
                })
            };
            let result = match instr {
                Instr::Unary(function, _) => eval::unary(function, read(0)),
                Instr::Binary(function, ..) => eval::binary(function, read(0), read(1)),
                _ => Ok(read(0).cast(to)),
            };
            // The expression is well typed, so nothing else can go wrong.
            let result = result.map_err(|_| Fault::DivisionByZero)?;
            // SAFETY: the output has this row and column, and its elements have this size.
            unsafe { self.output.at(row, column).copy_from(result.bits().to_le_bytes().as_ptr(), to.size()) };
        }
        Ok(())
    }
}
