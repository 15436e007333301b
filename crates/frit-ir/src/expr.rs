//! Scalar expressions: what an elementwise region computes for one element, on every device.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::{DType, Result, Scalar, ensure};

macro_rules! functions {
    ($(#[$doc:meta])* $enum:ident { $($(#[$variant_doc:meta])* $variant:ident $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $enum { $(#[doc = concat!("`", $name, "`.")] $(#[$variant_doc])* $variant,)* }

        impl $enum {
            /// Every one of them.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The name that it prints as.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

functions! {
    /// A function of one value. All take floats only, unless they say otherwise.
    Unary {
        /// Integers too, which wrap.
        Neg "neg",
        /// Integers too, which wrap.
        Abs "abs",
        /// -1, 0 or 1, and NaN for NaN. Integers too.
        Sign "sign",
        /// Flips a `bool`, or every bit of an integer.
        Not "not",
        /// Gives a `bool`.
        IsNan "is_nan",
        Floor "floor",
        Ceil "ceil",
        /// To nearest, with ties to even.
        Round "round",
        Sqrt "sqrt",
        Exp "exp",
        Log "log",
        Sin "sin",
        Cos "cos",
        Tan "tan",
        Asin "asin",
        Acos "acos",
        Atan "atan",
        Sinh "sinh",
        Cosh "cosh",
        Tanh "tanh",
        Asinh "asinh",
        Acosh "acosh",
        Atanh "atanh",
        Erf "erf",
        Sigmoid "sigmoid",
        /// `log(1 + exp(x))`, without overflow.
        Softplus "softplus",
        /// `x * sigmoid(x)`.
        Silu "silu",
        /// `x * (1 + erf(x / sqrt(2))) / 2`.
        Gelu "gelu",
        /// GELU by its approximation through `tanh`.
        GeluTanh "gelu_tanh",
    }
}

functions! {
    /// A function of two values of one type. Integers wrap, and an integer divisor of zero fails the run.
    Binary {
        Add "add",
        Sub "sub",
        Mul "mul",
        /// Integers truncate.
        Div "div",
        /// The remainder with the sign of the dividend.
        Rem "rem",
        /// The remainder with the sign of the divisor.
        Mod "mod",
        /// For integers, a negative exponent gives the truncated result, and zero for a base of zero.
        Pow "pow",
        /// NaN if either is.
        Min "min",
        /// NaN if either is.
        Max "max",
        /// Of `bool`s, or of the bits of integers.
        And "and",
        /// Of `bool`s, or of the bits of integers.
        Or "or",
        /// Of `bool`s, or of the bits of integers.
        Xor "xor",
        /// Of integers. A count that is negative, or the width or more, shifts everything out.
        Shl "shl",
        /// Of integers, copying a sign. A count that is negative, or the width or more, shifts everything out.
        Shr "shr",
        /// Gives a `bool`, which is false for NaN.
        Eq "eq",
        /// Gives a `bool`, which is false for NaN.
        Lt "lt",
        /// Gives a `bool`, which is false for NaN.
        Le "le",
    }
}

impl Unary {
    /// The type that it gives for an operand of type `dtype`.
    pub fn result(self, dtype: DType) -> Result<DType> {
        let fits = match self {
            Self::Neg | Self::Abs | Self::Sign => dtype.has_arithmetic(),
            Self::Not => dtype == DType::Bool || dtype.has_arithmetic() && dtype.is_integer(),
            _ => dtype.has_arithmetic() && dtype.is_float(),
        };
        ensure!(fits, Invalid, "{} does not take {dtype}", self.name());
        Ok(if self == Self::IsNan { DType::Bool } else { dtype })
    }
}

impl Binary {
    /// The type that it gives for operands of types `a` and `b`.
    pub fn result(self, a: DType, b: DType) -> Result<DType> {
        ensure!(a == b, Invalid, "{} needs operands of one type, not {a} and {b}", self.name());
        let fits = match self {
            Self::And | Self::Or | Self::Xor => a == DType::Bool || a.has_arithmetic() && a.is_integer(),
            Self::Shl | Self::Shr => a.has_arithmetic() && a.is_integer(),
            Self::Eq | Self::Lt | Self::Le | Self::Min | Self::Max => a == DType::Bool || a.has_arithmetic(),
            _ => a.has_arithmetic(),
        };
        ensure!(fits, Invalid, "{} does not take {a}", self.name());
        Ok(if matches!(self, Self::Eq | Self::Lt | Self::Le) { DType::Bool } else { a })
    }

    /// Whether the operands may change places.
    pub fn commutes(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Min | Self::Max | Self::And | Self::Or | Self::Xor | Self::Eq)
    }
}

/// The result of an instruction: its position in the expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Reg(pub u32);

impl Reg {
    /// The position, for indexing.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One step of an [`Expr`]. It reads only earlier steps, and its result is rounded to its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instr {
    /// The element of the operand at this position.
    Arg(usize),
    /// A number.
    Const(Scalar),
    /// A function of one value.
    Unary(Unary, Reg),
    /// A function of two values.
    Binary(Binary, Reg, Reg),
    /// The second if the first is true, and otherwise the third.
    Select(Reg, Reg, Reg),
    /// The value in the instruction's type, as [`Scalar::cast`] converts it.
    Cast(Reg),
    /// The same bits in the instruction's type, which is as wide.
    Bitcast(Reg),
}

impl Instr {
    /// The earlier results that it reads.
    pub fn operands(self) -> impl Iterator<Item = Reg> {
        let operands = match self {
            Self::Arg(_) | Self::Const(_) => [None; 3],
            Self::Unary(_, a) | Self::Cast(a) | Self::Bitcast(a) => [Some(a), None, None],
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Select(a, b, c) => [Some(a), Some(b), Some(c)],
        };
        operands.into_iter().flatten()
    }

    /// The same instruction on other operands.
    #[must_use]
    pub fn map_operands(self, map: impl Fn(Reg) -> Reg) -> Self {
        match self {
            Self::Arg(_) | Self::Const(_) => self,
            Self::Unary(function, a) => Self::Unary(function, map(a)),
            Self::Binary(function, a, b) => Self::Binary(function, map(a), map(b)),
            Self::Select(a, b, c) => Self::Select(map(a), map(b), map(c)),
            Self::Cast(a) => Self::Cast(map(a)),
            Self::Bitcast(a) => Self::Bitcast(map(a)),
        }
    }
}

/// A well-typed list of instructions, none dead and none repeated. The last one is the result.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Expr(Vec<(Instr, DType)>);

/// Builds an expression from the registers of its arguments.
pub(crate) type Body<'a> = Box<dyn FnOnce(&mut ExprBuilder, &[Reg]) -> Result<Reg> + 'a>;

impl Expr {
    /// The expression that `body` builds from one argument of each of these types.
    pub fn build(args: &[DType], body: impl FnOnce(&mut ExprBuilder, &[Reg]) -> Result<Reg>) -> Result<Self> {
        Self::build_boxed(args, Box::new(body))
    }

    /// [`Expr::build`], compiled once for its hundreds of callers.
    pub(crate) fn build_boxed(args: &[DType], body: Body<'_>) -> Result<Self> {
        let mut builder = ExprBuilder::default();
        let args: Vec<_> = args.iter().enumerate().map(|(position, &dtype)| builder.arg(position, dtype)).collect();
        let result = body(&mut builder, &args)?;
        Ok(builder.finish(result))
    }

    /// The expression that copies its one argument.
    pub fn identity(dtype: DType) -> Self {
        Self(vec![(Instr::Arg(0), dtype)])
    }

    /// Each instruction and the type of its result.
    pub fn instrs(&self) -> &[(Instr, DType)] {
        &self.0
    }

    /// The last instruction.
    pub fn result(&self) -> Reg {
        Reg(self.0.len() as u32 - 1)
    }

    /// The type of the result.
    pub fn dtype(&self) -> DType {
        self.0[self.result().index()].1
    }

    /// The position and type of each argument that it reads.
    pub fn args(&self) -> impl Iterator<Item = (usize, DType)> {
        self.0.iter().filter_map(|&(instr, dtype)| if let Instr::Arg(at) = instr { Some((at, dtype)) } else { None })
    }

    /// Writes `reg` as nested calls. A result that is read twice is written once, and named.
    fn write(&self, f: &mut fmt::Formatter<'_>, reg: Reg, named: &[bool], define: bool) -> fmt::Result {
        let (instr, dtype) = self.0[reg.index()];
        match instr {
            Instr::Arg(position) => return write!(f, "${position}"),
            Instr::Const(value) => return write!(f, "{value}"),
            _ if named[reg.index()] && !define => return write!(f, "t{}", reg.0),
            Instr::Unary(function, _) => f.write_str(function.name())?,
            Instr::Binary(function, ..) => f.write_str(function.name())?,
            Instr::Select(..) => f.write_str("select")?,
            Instr::Cast(_) => f.write_str(dtype.name())?,
            Instr::Bitcast(_) => write!(f, "{dtype}_from_bits")?,
        }
        for (position, operand) in instr.operands().enumerate() {
            f.write_str(if position == 0 { "(" } else { ", " })?;
            self.write(f, operand, named, false)?;
        }
        f.write_str(")")
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut reads = vec![0; self.0.len()];
        self.0.iter().flat_map(|(instr, _)| instr.operands()).for_each(|reg| reads[reg.index()] += 1);
        let is_leaf = |at: usize| self.0[at].0.operands().next().is_none();
        let named: Vec<_> = (0..self.0.len()).map(|at| reads[at] > 1 && !is_leaf(at)).collect();
        for at in (0..self.0.len()).filter(|&at| named[at]) {
            write!(f, "t{at} = ")?;
            self.write(f, Reg(at as u32), &named, true)?;
            f.write_str("; ")?;
        }
        self.write(f, self.result(), &named, true)
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An operand for an [`ExprBuilder`]: an earlier result, or a number that takes the other operand's type.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// An earlier result.
    Reg(Reg),
    /// A number.
    Number(f64),
}

impl From<Reg> for Operand {
    fn from(reg: Reg) -> Self {
        Self::Reg(reg)
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

/// Builds an [`Expr`], checking types as it goes.
#[derive(Debug, Default)]
pub struct ExprBuilder {
    instrs: Vec<(Instr, DType)>,
    known: FxHashMap<(Instr, DType), Reg>,
}

macro_rules! shorthands {
    ($($method:ident $function:ident),*) => {$(
        #[doc = concat!("[`Binary::", stringify!($function), "`].")]
        pub fn $method(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Reg> {
            self.binary(Binary::$function, a, b)
        }
    )*};
}

impl ExprBuilder {
    fn push(&mut self, instr: Instr, dtype: DType) -> Reg {
        *self.known.entry((instr, dtype)).or_insert_with(|| {
            self.instrs.push((instr, dtype));
            Reg(self.instrs.len() as u32 - 1)
        })
    }

    /// The instruction that gives `reg`.
    pub fn instr(&self, reg: Reg) -> Instr {
        self.instrs[reg.index()].0
    }

    /// The type of `reg`.
    pub fn dtype(&self, reg: Reg) -> DType {
        self.instrs[reg.index()].1
    }

    /// The element of the operand at `position`.
    pub fn arg(&mut self, position: usize, dtype: DType) -> Reg {
        self.push(Instr::Arg(position), dtype)
    }

    /// A number.
    pub fn constant(&mut self, value: impl Into<Scalar>) -> Reg {
        let value = value.into();
        self.push(Instr::Const(value), value.dtype())
    }

    /// A function of one value.
    pub fn unary(&mut self, function: Unary, a: Reg) -> Result<Reg> {
        Ok(self.push(Instr::Unary(function, a), function.result(self.dtype(a))?))
    }

    /// A function of two values.
    pub fn binary(&mut self, function: Binary, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Reg> {
        let (a, b) = self.pair(a.into(), b.into());
        Ok(self.push(Instr::Binary(function, a, b), function.result(self.dtype(a), self.dtype(b))?))
    }

    shorthands!(add Add, sub Sub, mul Mul, div Div, min Min, max Max, eq Eq, lt Lt, le Le);

    /// `yes` if `condition` is true, and otherwise `no`. Two numbers are taken as `f32`.
    pub fn select(&mut self, condition: Reg, yes: impl Into<Operand>, no: impl Into<Operand>) -> Result<Reg> {
        let (yes, no) = self.pair(yes.into(), no.into());
        let [test, a, b] = [condition, yes, no].map(|reg| self.dtype(reg));
        ensure!(test == DType::Bool && a == b, Invalid, "select takes a bool and two of a type, not {test}, {a}, {b}");
        Ok(self.push(Instr::Select(condition, yes, no), a))
    }

    /// The value in another type.
    pub fn cast(&mut self, a: Reg, to: DType) -> Reg {
        if self.dtype(a) == to { a } else { self.push(Instr::Cast(a), to) }
    }

    /// The same bits in another type of the same width.
    pub fn bitcast(&mut self, a: Reg, to: DType) -> Result<Reg> {
        let from = self.dtype(a);
        ensure!(from.bits() == to.bits(), Invalid, "the bits of {from} are not as many as those of {to}");
        Ok(if from == to { a } else { self.push(Instr::Bitcast(a), to) })
    }

    /// Adds any instruction. `dtype` is only read where the operands do not settle the type.
    pub fn append(&mut self, instr: Instr, dtype: DType) -> Result<Reg> {
        match instr {
            Instr::Arg(position) => Ok(self.arg(position, dtype)),
            Instr::Const(value) => Ok(self.constant(value)),
            Instr::Unary(function, a) => self.unary(function, a),
            Instr::Binary(function, a, b) => self.binary(function, a, b),
            Instr::Select(condition, yes, no) => self.select(condition, yes, no),
            Instr::Cast(a) => Ok(self.cast(a, dtype)),
            Instr::Bitcast(a) => self.bitcast(a, dtype),
        }
    }

    /// Adds all of `expr`, with `args` in place of its arguments.
    pub fn inline(&mut self, expr: &Expr, args: &[Reg]) -> Result<Reg> {
        let mut regs: Vec<Reg> = Vec::with_capacity(expr.0.len());
        for &(instr, dtype) in &expr.0 {
            regs.push(match instr {
                Instr::Arg(position) => args[position],
                _ => self.append(instr.map_operands(|reg| regs[reg.index()]), dtype)?,
            });
        }
        Ok(regs[expr.result().index()])
    }

    /// The expression that gives `result`, without the instructions that it does not need.
    pub fn finish(&self, result: Reg) -> Expr {
        let mut live = vec![false; result.index() + 1];
        live[result.index()] = true;
        for at in (0..live.len()).rev() {
            if live[at] {
                self.instrs[at].0.operands().for_each(|reg| live[reg.index()] = true);
            }
        }
        let (mut kept, mut moved) = (Vec::new(), Vec::with_capacity(live.len()));
        for (&(instr, dtype), live) in self.instrs.iter().zip(live) {
            moved.push(Reg(kept.len() as u32));
            if live {
                kept.push((instr.map_operands(|reg| moved[reg.index()]), dtype));
            }
        }
        Expr(kept)
    }

    fn pair(&mut self, a: Operand, b: Operand) -> (Reg, Reg) {
        let dtype = match (a, b) {
            (Operand::Reg(reg), _) | (_, Operand::Reg(reg)) => self.dtype(reg),
            _ => DType::F32,
        };
        let mut resolve = |operand| match operand {
            Operand::Reg(reg) => reg,
            Operand::Number(number) => self.constant(Scalar::from_f64(dtype, number)),
        };
        (resolve(a), resolve(b))
    }
}
