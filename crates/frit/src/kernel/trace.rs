//! What an elementwise kernel does, before the types of its inputs are known.

use std::cell::{Cell, RefCell};

use frit_ir::{Binary, ExprBuilder, Reg, Unary, ensure};

use super::Scalar;
use super::scalar::Repr;
use crate::{DType, Result};

/// A Rust number, which has no element type until it meets a [`Scalar`].
#[derive(Clone, Copy, Debug)]
pub enum Literal {
    Integer(i128),
    Float(f64),
}

impl Literal {
    /// Itself as a `dtype`. A float may round, but an integer type must hold it exactly.
    pub(super) fn typed(self, dtype: DType) -> Result<frit_ir::Scalar> {
        let (scalar, number) = match self {
            Self::Integer(number) => (frit_ir::Scalar::from_i128(dtype, number), number as f64),
            Self::Float(number) => (frit_ir::Scalar::from_f64(dtype, number), number),
        };
        ensure!(dtype.is_float() || scalar.to_f64() == number, Invalid, "{number} is not a value of type {dtype}");
        Ok(scalar)
    }
}

/// What makes a scalar from earlier ones.
#[derive(Clone, Copy)]
pub(super) enum Operation<T> {
    /// The number, in the type of the scalar.
    Like(T, Literal),
    Unary(Unary, T),
    Binary(Binary, T, T),
    Select(T, T, T),
    Cast(T, DType),
    Bitcast(T, DType),
}

impl<T> Operation<T> {
    pub fn map<U>(self, map: impl Fn(T) -> U) -> Operation<U> {
        match self {
            Self::Like(a, number) => Operation::Like(map(a), number),
            Self::Unary(function, a) => Operation::Unary(function, map(a)),
            Self::Binary(function, a, b) => Operation::Binary(function, map(a), map(b)),
            Self::Select(condition, yes, no) => Operation::Select(map(condition), map(yes), map(no)),
            Self::Cast(a, to) => Operation::Cast(map(a), to),
            Self::Bitcast(a, to) => Operation::Bitcast(map(a), to),
        }
    }
}

/// A [`Formula`] that is being written.
pub(super) struct Trace {
    inputs: usize,
    operations: RefCell<Vec<Operation<usize>>>,
    has_strangers: Cell<bool>,
}

/// Operations on positions, which count the inputs and then the operations.
pub(super) struct Formula {
    pub inputs: usize,
    operations: Vec<Operation<usize>>,
    /// Nothing if a scalar of another kernel was used.
    result: Option<usize>,
}

pub(super) const STRANGER: &str = "it uses a scalar of another kernel";

impl Trace {
    pub fn run<const N: usize>(body: impl for<'k> FnOnce([Scalar<'k>; N]) -> Scalar<'k>) -> Formula {
        let trace = Self { inputs: N, operations: RefCell::default(), has_strangers: Cell::new(false) };
        let result = trace.position(body(std::array::from_fn(|position| Scalar(Repr::Traced(&trace, position)))));
        Formula {
            inputs: N,
            operations: trace.operations.take(),
            result: (!trace.has_strangers.get()).then_some(result),
        }
    }

    fn position(&self, scalar: Scalar<'_>) -> usize {
        match scalar.0 {
            Repr::Traced(trace, position) if std::ptr::eq(trace, self) => position,
            _ => {
                self.has_strangers.set(true);
                0
            }
        }
    }

    pub fn push(&self, operation: Operation<Scalar<'_>>) -> Scalar<'_> {
        let mut operations = self.operations.borrow_mut();
        operations.push(operation.map(|scalar| self.position(scalar)));
        Scalar(Repr::Traced(self, self.inputs + operations.len() - 1))
    }
}

impl Formula {
    /// Adds it to an expression, which gives it types.
    pub fn write(&self, e: &mut ExprBuilder, args: &[Reg]) -> Result<Reg> {
        let (given, wanted) = (args.len(), self.inputs);
        ensure!(given == wanted, Invalid, "the number of inputs is {given}, but must be {wanted}");
        let result = self.result.ok_or_else(|| frit_ir::error!(Invalid, "{STRANGER}"))?;
        let mut regs = args.to_vec();
        for operation in &self.operations {
            regs.push(match operation.map(|position| regs[position]) {
                Operation::Like(a, number) => e.constant(number.typed(e.dtype(a))?),
                Operation::Unary(function, a) => e.unary(function, a)?,
                Operation::Binary(function, a, b) => e.binary(function, a, b)?,
                Operation::Select(condition, yes, no) => e.select(condition, yes, no)?,
                Operation::Cast(a, to) => e.cast(a, to),
                Operation::Bitcast(a, to) => e.bitcast(a, to)?,
            });
        }
        Ok(regs[result])
    }
}
