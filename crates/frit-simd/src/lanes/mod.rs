//! Runs a scalar expression on a block of elements, one instruction at a time.
//!
//! Each instruction is a short loop over a few hundred lanes, so its dispatch costs little and its result stays in the
//! first-level cache. This gives most of what generated code would, with nothing to generate.

mod compile;
mod routines;

use std::mem::MaybeUninit;

use frit_ir::{DType, Expr, ExprBuilder, Instr, Reg, Result, Scalar, ensure, eval};

use crate::plane::{self, Plane};
use crate::{Fault, Isa, Layout};
pub(crate) use compile::bounded;

/// The lanes that a routine may read at once. A value that is the same along a row is stored this many times.
const CHUNK: usize = 16;
/// The most values that can be alive at once.
const MAX_REGISTERS: usize = 64;
/// The stack that holds them.
const REGISTER_FILE_BYTES: usize = 32 << 10;

#[repr(align(64))]
struct RegisterFile {
    _bytes: [u8; REGISTER_FILE_BYTES],
}

/// A number, repeated to fill a chunk of the widest type.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct Repeated([u8; CHUNK * 8]);

/// One instruction's operands. Each input's columns are contiguous, or else a chunk of copies with a stride of zero.
struct Call {
    isa: Isa,
    rows: usize,
    columns: usize,
    inputs: [Plane; 3],
    output: Plane,
}

type Routine = unsafe fn(&Call) -> Result<(), Fault>;

#[derive(Clone, Copy, Debug)]
enum Action {
    /// Makes the operand at this position readable by routines.
    Load(usize),
    /// Names the constant at this position.
    Constant(usize),
    Routine(Routine),
    /// Asks the evaluator about each lane, given the operands' type and the result's. For rare functions and types.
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
    register_bytes: usize,
    lanes: usize,
    cost: usize,
}

impl Program {
    pub fn new(isa: Isa, expr: &Expr) -> Result<Self> {
        compile::compile(isa, expr)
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
    pub unsafe fn run(
        &self,
        operand: &dyn Fn(usize) -> Plane,
        output: Plane,
        rows: usize,
        columns: usize,
    ) -> Result<(), Fault> {
        debug_assert!((1..=self.lanes).contains(&(rows * columns)));
        let isa = self.isa;
        let mut file = MaybeUninit::<RegisterFile>::uninit();
        let mut values = [MaybeUninit::<Plane>::uninit(); MAX_REGISTERS];
        for (position, step) in self.steps.iter().enumerate() {
            let (is_last, size) = (position + 1 == self.steps.len(), step.size);
            let register = file.as_mut_ptr().cast::<u8>().wrapping_add(step.output * self.register_bytes);
            let value = match step.action {
                Action::Load(position) if is_last => operand(position),
                // SAFETY: the caller vouches for the operand, and a register holds a block.
                Action::Load(position) => unsafe { stage(isa, size, operand(position), register, rows, columns) },
                Action::Constant(position) => {
                    Plane { start: self.constants[position].0.as_ptr().cast_mut(), row: 0, column: 0 }
                }
                action => {
                    // SAFETY: a step reads only registers that earlier steps have set.
                    let inputs = step.inputs.map(|input| unsafe { values[input].assume_init() });
                    let call = match is_last && suits_routines(output, size, rows, columns) {
                        true => Call { isa, rows, columns, inputs, output },
                        false => Call::without_repeats(isa, inputs, register, size, rows, columns),
                    };
                    let value = call.output;
                    // SAFETY: the inputs are staged, and have the types that the action was chosen for.
                    unsafe { call.flattened(size).perform(action)? };
                    value
                }
            };
            values[step.output].write(value);
            if is_last && value.start != output.start {
                // SAFETY: the caller vouches for the output, and the value is elsewhere.
                unsafe { plane::copy(isa, size, value, output, rows, columns) };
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
fn suits_routines(plane: Plane, size: usize, rows: usize, columns: usize) -> bool {
    plane.column == size as isize && (columns >= CHUNK || rows == 1 || plane.row == (columns * size) as isize)
}

/// `operand` in a form that routines can read, which is built in `register` if need be.
#[inline]
unsafe fn stage(isa: Isa, size: usize, operand: Plane, register: *mut u8, rows: usize, columns: usize) -> Plane {
    if suits_routines(operand, size, rows, columns) {
        return operand;
    }
    let same_rows = rows == 1 || operand.row == 0;
    let same_columns = operand.column == 0 && (same_rows || columns >= CHUNK);
    let one_row = same_rows && (same_columns || columns >= CHUNK);
    let (rows, columns) = (if one_row { 1 } else { rows }, if same_columns { CHUNK } else { columns });
    let staged = Plane::packed(register, columns, size);
    // SAFETY: this reads only the operand's elements, and writes no more than a block or a chunk.
    unsafe { plane::copy(isa, size, operand, staged, rows, columns) };
    staged.repeating(one_row, same_columns)
}

impl Call {
    /// A call that writes to `register`, and computes only once what is the same in every row or column.
    #[inline]
    fn without_repeats(
        isa: Isa,
        inputs: [Plane; 3],
        register: *mut u8,
        size: usize,
        rows: usize,
        columns: usize,
    ) -> Self {
        let same_rows = inputs.iter().all(|input| input.row == 0);
        let same_columns = inputs.iter().all(|input| input.column == 0);
        let (rows, columns) = (if same_rows { 1 } else { rows }, if same_columns { CHUNK } else { columns });
        let output = Plane::packed(register, columns, size).repeating(same_rows, same_columns);
        Self { isa, rows, columns, inputs, output }
    }

    /// The same call as one long row, if the rows of every plane join up.
    #[inline]
    fn flattened(mut self, size: usize) -> Self {
        let joins = |plane: &Plane| plane.row == plane.column * self.columns as isize;
        if self.rows > 1 && self.inputs.iter().all(joins) && joins(&self.output) {
            (self.rows, self.columns) = (1, self.rows * self.columns);
        }
        self.output.column = size as isize;
        self
    }

    #[inline]
    unsafe fn perform(&self, action: Action) -> Result<(), Fault> {
        // SAFETY: the caller vouches for the planes.
        unsafe {
            match action {
                Action::Routine(routine) => routine(self),
                Action::Evaluate(instr, from, to) => self.evaluate(instr, from, to),
                Action::Load(_) | Action::Constant(_) => Ok(()),
            }
        }
    }

    #[inline(never)]
    unsafe fn evaluate(&self, instr: Instr, from: DType, to: DType) -> Result<(), Fault> {
        for (row, column) in (0..self.rows).flat_map(|row| (0..self.columns).map(move |column| (row, column))) {
            let read = |input: usize| {
                // SAFETY: the caller vouches for the planes.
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
            // SAFETY: as above.
            unsafe { self.output.at(row, column).copy_from(result.bits().to_le_bytes().as_ptr(), to.size()) };
        }
        Ok(())
    }
}
