//! Writing a general kernel: the part of the kernel language that no use can make unsafe.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use frit_gpu::lang::{self, Atomic};
use frit_gpu::user::{Declared, General, Role};
use frit_ir::{Context, TensorType, error};

use super::scalar::Repr;
use super::trace::{Operation, STRANGER};
use super::{Body, Kernel, Number, Scalar};
use crate::{DType, Dim, Element, Result};

/// Writes a general kernel: see [`Kernel::new`].
///
/// Rust's own `for` and `if` run while the kernel is written, so they unroll or choose its code. [`Builder::repeat`] and
/// [`Builder::when`] run on the GPU. A [`Scalar`] cannot be used outside the one of those that made it: pass it out in
/// a [`Variable`].
pub struct Builder {
    k: lang::Builder,
    declared: RefCell<Declared>,
}

/// A tensor's elements in row-major order, or memory that a group shares.
///
/// An index is a `u32`. One that is out of range reads zero or writes nothing, and fails the run.
#[derive(Clone, Copy)]
pub struct Array<'k> {
    k: &'k lang::Builder,
    memory: lang::Memory<'k>,
    is_input: bool,
}

/// A value of one thread that changes as the kernel runs.
#[derive(Clone, Copy)]
pub struct Variable<'k> {
    k: &'k lang::Builder,
    variable: lang::Variable<'k>,
    dtype: DType,
}

impl Kernel {
    /// The kernel that runs what `body` writes in each thread of `groups` groups of `threads`. Every GPU allows 256.
    ///
    /// The shapes of its inputs and outputs may have names for lengths, which get their values from the tensors at each
    /// launch. `groups` and [`Builder::size`] may use those names, so one compiled kernel serves all sizes.
    ///
    /// Nothing in it can touch memory outside its tensors, or loop for ever. If threads write to one element with no
    /// barrier between them, or one reads what another writes, the element's value is arbitrary.
    ///
    /// ```
    /// use frit::{DType, Kernel};
    ///
    /// const THREADS: usize = 64;
    /// let row_sums = Kernel::new("row_sums", THREADS, "rows", |k| {
    ///     let x = k.input(DType::F32, ["rows".into(), "columns".into()]);
    ///     let sums = k.output(DType::F32, ["rows".into()]);
    ///     let (row, thread, columns) = (k.group(), k.thread(), k.size("columns"));
    ///
    ///     let sum = k.variable(k.constant(0f32));
    ///     k.repeat(thread, columns, THREADS, |column| sum.set(sum.get() + x.get(row * columns + column)));
    ///
    ///     let parts = k.shared(DType::F32, THREADS);
    ///     parts.set(thread, sum.get());
    ///     for half in [32, 16, 8, 4, 2, 1] {
    ///         k.barrier();
    ///         k.when(thread.lt(half), || parts.set(thread, parts.get(thread) + parts.get(thread + half)));
    ///     }
    ///     k.when(thread.eq(0), || sums.set(row, parts.get(0)));
    /// })?;
    /// assert!(row_sums.source(frit::gpu::Language::Cuda)?.contains("__syncthreads()"));
    /// # Ok::<(), frit::Error>(())
    /// ```
    ///
    /// # Errors
    /// The first mistake in `body`, such as operands of different types, a write to an input, or a barrier that only some
    /// threads may reach.
    pub fn new(name: &str, threads: usize, groups: impl Into<Dim>, body: impl FnOnce(&Builder)) -> Result<Self> {
        let builder = Builder { k: lang::Builder::checked(threads), declared: RefCell::default() };
        body(&builder);
        let code = builder.k.finish();
        let general = code.and_then(|code| General::new(name, code, builder.declared.take(), groups.into().0));
        Ok(Self { name: name.into(), body: Body::General(Arc::new(general.context(|| format!("kernel {name:?}"))?)) })
    }
}

impl Builder {
    /// The next input.
    pub fn input(&self, dtype: DType, shape: impl AsRef<[Dim]>) -> Array<'_> {
        self.tensor(Role::Input, dtype, shape.as_ref())
    }

    /// The next output, which may also be read. It starts with what a launch's tensor holds, and in a graph with zeros.
    pub fn output(&self, dtype: DType, shape: impl AsRef<[Dim]>) -> Array<'_> {
        self.tensor(Role::Output, dtype, shape.as_ref())
    }

    fn tensor(&self, role: Role, dtype: DType, shape: &[Dim]) -> Array<'_> {
        self.declared.borrow_mut().tensors.push((role, TensorType::new(dtype, shape.iter().map(|dim| &dim.0))));
        Array { k: &self.k, memory: self.k.buffer(dtype, 1), is_input: role == Role::Input }
    }

    /// `count` zeros that the threads of a group share, of a type of 32 or 64 bits. Every GPU allows 16 KiB in all.
    ///
    /// It includes a [barrier](Builder::barrier).
    pub fn shared(&self, dtype: DType, count: usize) -> Array<'_> {
        let k = &self.k;
        if dtype.bits() < 32 || count == 0 {
            k.fail(error!(
                Invalid,
                "shared memory holds one or more elements of 32 or 64 bits, not {count} of {dtype}"
            ));
        }
        let shared = Array { k, memory: k.shared(dtype, count), is_input: false };
        // In a loop, other threads may still be using what the round before left here.
        k.barrier();
        self.repeat(self.thread(), count, k.threads(), |index| shared.set(index, 0));
        k.barrier();
        shared
    }

    /// This thread's position in its group, as a `u32`.
    pub fn thread(&self) -> Scalar<'_> {
        wrap(self.k.thread())
    }

    /// This group's position in the launch, as a `u32`.
    pub fn group(&self) -> Scalar<'_> {
        wrap(self.k.group())
    }

    /// A length that follows from the shapes of the tensors, as a `u32`.
    pub fn size(&self, size: impl Into<Dim>) -> Scalar<'_> {
        let Dim(size) = size.into();
        if let Some(number) = size.as_usize() {
            return wrap(self.k.index(number));
        }
        self.declared.borrow_mut().arguments.push(size);
        wrap(self.k.parameter(DType::U32))
    }

    /// A number of this type.
    pub fn constant<T: Element>(&self, value: T) -> Scalar<'_> {
        wrap(self.k.constant(value))
    }

    /// A variable that starts with this value, and keeps its type.
    pub fn variable<'k>(&'k self, initial: Scalar<'k>) -> Variable<'k> {
        let initial = unwrap(&self.k, initial);
        Variable { k: &self.k, variable: self.k.variable(initial), dtype: initial.dtype() }
    }

    /// Runs `then` in the threads where the `bool` `condition` is true.
    pub fn when(&self, condition: Scalar<'_>, then: impl FnOnce()) {
        self.k.when(unwrap(&self.k, condition), then);
    }

    /// Runs `body` with the `u32`s `start`, `start + step` and so on, while they are below `end`.
    pub fn repeat<'k>(
        &'k self,
        start: impl Number<'k>,
        end: impl Number<'k>,
        step: usize,
        body: impl FnOnce(Scalar<'k>),
    ) {
        let k = &self.k;
        if step == 0 {
            k.fail(error!(Invalid, "a loop's step is zero"));
        }
        let (start, end, step) = (typed(k, start, DType::U32), typed(k, end, DType::U32), k.index(step.max(1)));
        // Rounds are counted, since a value that wrapped around would never reach the end.
        let rounds = start.lt(end).select((end - start - 1) / step + 1, 0);
        k.repeat(0, rounds, 1, |round| body(wrap(start + round * step)));
    }

    /// Leaves the innermost [`Builder::repeat`] in the threads where the `bool` `condition` is true.
    pub fn break_if(&self, condition: Scalar<'_>) {
        self.k.break_if(unwrap(&self.k, condition));
    }

    /// Waits until all threads of the group are here, and see each other's writes to shared memory.
    ///
    /// All must come, so the conditions and loops around it may depend on sizes, the group and the inputs, but not on the
    /// thread, shared memory or an output.
    pub fn barrier(&self) {
        self.k.barrier();
    }
}

impl<'k> Array<'k> {
    /// The element at `index`.
    pub fn get(self, index: impl Number<'k>) -> Scalar<'k> {
        wrap(self.memory.get(typed(self.k, index, DType::U32)))
    }

    /// Writes the element at `index`. An `f32` is rounded to fit an array of 16-bit floats.
    pub fn set(self, index: impl Number<'k>, value: impl Number<'k>) {
        let (dtype, value) = (self.memory.dtype(), typed(self.k, value, self.memory.dtype()));
        if value.dtype() != dtype && (value.dtype(), dtype.is_float(), dtype.bits()) != (DType::F32, true, 16) {
            self.k.fail(error!(Invalid, "it writes {} to an array of {dtype}", value.dtype()));
        }
        self.written().set(typed(self.k, index, DType::U32), value);
    }

    /// Adds to an element of an output of `u32`s, even while other threads do, and gives what it held.
    pub fn atomic_add(self, index: impl Number<'k>, value: impl Number<'k>) -> Scalar<'k> {
        self.atomic(Atomic::Add, index, value)
    }

    /// Raises an element of an output of `u32`s to `value`, even while other threads do, and gives what it held.
    pub fn atomic_max(self, index: impl Number<'k>, value: impl Number<'k>) -> Scalar<'k> {
        self.atomic(Atomic::Max, index, value)
    }

    fn atomic(self, operation: Atomic, index: impl Number<'k>, value: impl Number<'k>) -> Scalar<'k> {
        wrap(self.written().atomic(operation, typed(self.k, index, DType::U32), typed(self.k, value, DType::U32)))
    }

    fn written(self) -> lang::Memory<'k> {
        if self.is_input {
            self.k.fail(error!(Invalid, "it writes to an input: declare that tensor as an output"));
        }
        self.memory
    }
}

impl<'k> Variable<'k> {
    /// The value that it has now.
    pub fn get(self) -> Scalar<'k> {
        wrap(self.variable.get())
    }

    /// Gives it a new value.
    pub fn set(self, value: impl Number<'k>) {
        self.variable.set(typed(self.k, value, self.dtype));
    }
}

fn wrap(value: lang::Value<'_>) -> Scalar<'_> {
    Scalar(Repr::Typed(value))
}

fn unwrap<'k>(k: &'k lang::Builder, scalar: Scalar<'k>) -> lang::Value<'k> {
    match scalar.0 {
        Repr::Typed(value) if std::ptr::eq(value.builder(), k) => value,
        _ => mistake(k, error!(Invalid, "{STRANGER}")),
    }
}

/// A scalar as it is, or a Rust number as a `dtype`.
fn typed<'k>(k: &'k lang::Builder, number: impl Number<'k>, dtype: DType) -> lang::Value<'k> {
    match number.into_scalar() {
        Ok(scalar) => unwrap(k, scalar),
        Err(literal) => constant(k, literal.typed(dtype)),
    }
}

fn constant(k: &lang::Builder, value: Result<frit_ir::Scalar>) -> lang::Value<'_> {
    value.map_or_else(|error| mistake(k, error), |value| k.constant(value))
}

/// Fails the kernel, and gives a value to go on with.
fn mistake(k: &lang::Builder, error: crate::Error) -> lang::Value<'_> {
    k.fail(error);
    k.index(0)
}

pub(super) fn apply<'k>(k: &'k lang::Builder, operation: Operation<Scalar<'k>>) -> Scalar<'k> {
    wrap(match operation.map(|scalar| unwrap(k, scalar)) {
        Operation::Like(a, literal) => constant(k, literal.typed(a.dtype())),
        Operation::Unary(function, a) => a.unary(function),
        Operation::Binary(function, a, b) => a.binary(function, b),
        Operation::Select(condition, yes, no) => condition.select(yes, no),
        Operation::Cast(a, to) => a.cast(to),
        Operation::Bitcast(a, to) => a.bitcast(to),
    })
}

macro_rules! opaque {
    ($($type:ty => $name:literal),*) => {$(
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct($name).finish_non_exhaustive()
            }
        }
    )*};
}

opaque!(Builder => "Builder", Array<'_> => "Array", Variable<'_> => "Variable");
