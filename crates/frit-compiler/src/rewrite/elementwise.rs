//! Rules for maps, and the view of a one-instruction map that patterns match on.

use frit_ir::{Binary, Dim, Expr, ExprBuilder, Graph, Instr, Op, Reduction, Reg, Result, Scalar, Tensor, Unary, Value};

use super::rewriter::Rewriter;
use super::views::unbroadcast;

/// What an instruction reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term {
    Value(Value),
    Number(f64),
}

impl Term {
    pub fn is_constant(self, graph: &Graph) -> bool {
        if let Self::Value(value) = self { graph.is_constant(value) } else { true }
    }
}

/// A map of one instruction. If its function commutes, a number is on the right.
#[derive(Clone, Copy, Debug)]
pub enum Single {
    Unary(Unary, Value),
    Binary(Binary, Term, Term),
    Select(Value, Term, Term),
}

impl Single {
    /// The instruction that gives `value`, if one does.
    pub fn of(graph: &Graph, value: Value) -> Option<Self> {
        let node = graph.producer(value);
        Self::from_node(&node.op, &node.inputs)
    }

    /// The instruction that `op` applies to `inputs`, if it is one.
    pub fn from_node(op: &Op, inputs: &[Value]) -> Option<Self> {
        let Op::Map(expr) = op else { return None };
        let term = |reg: Reg| match expr.instrs()[reg.index()].0 {
            Instr::Arg(position) => Some(Term::Value(inputs[position])),
            Instr::Const(number) => Some(Term::Number(number.to_f64())),
            _ => None,
        };
        let value = |reg| if let Term::Value(value) = term(reg)? { Some(value) } else { None };
        Some(match expr.instrs()[expr.result().index()].0 {
            Instr::Unary(function, a) => Self::Unary(function, value(a)?),
            Instr::Binary(function, a, b) if function.commutes() && value(a).is_none() => {
                Self::Binary(function, term(b)?, term(a)?)
            }
            Instr::Binary(function, a, b) => Self::Binary(function, term(a)?, term(b)?),
            Instr::Select(condition, yes, no) => Self::Select(value(condition)?, term(yes)?, term(no)?),
            _ => return None,
        })
    }

    /// The operand and the factor, if it multiplies or divides by a number.
    pub fn as_scaling(self) -> Option<(Value, f64)> {
        match self {
            Self::Binary(Binary::Mul, Term::Value(x), Term::Number(factor)) => Some((x, factor)),
            Self::Binary(Binary::Div, Term::Value(x), Term::Number(divisor)) => Some((x, divisor.recip())),
            _ => None,
        }
    }
}

/// Computes before broadcasting, moves constants of one element into the expression, and drops needless operands.
pub fn simplify(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let Op::Map(expr) = op else { return Ok(None) };
    let mut builder = ExprBuilder::default();
    let mut args = vec![Reg(0); inputs.len()];
    let mut operands: Vec<Value> = Vec::new();
    let mut read: Vec<usize> = expr.args().map(|(position, _)| position).collect();
    read.sort_unstable();
    for position in read {
        let operand = unbroadcast(r, inputs[position]).unwrap_or(inputs[position]);
        args[position] = match r.graph.as_constant(operand).filter(|tensor| tensor.count() == 1) {
            Some(number) => builder.constant(number.get(0)),
            None => {
                let known = operands.iter().position(|&other| other == operand);
                operands.extend(known.is_none().then_some(operand));
                builder.arg(known.unwrap_or(operands.len() - 1), r.graph.dtype(operand))
            }
        };
    }
    let result = builder.inline(expr, &args)?;
    let small = match builder.instr(result) {
        Instr::Arg(position) => operands[position],
        _ if operands == inputs => return Ok(None),
        // Folding takes a map of constants, so this one reads a constant that it ignores.
        _ if operands.is_empty() => {
            let ignored = number(r, false.into(), r.graph.rank(inputs[0]))?;
            if inputs == [ignored] {
                return Ok(None);
            }
            r.emit(Op::Map(builder.finish(result)), &[ignored])?
        }
        _ => r.emit(Op::Map(builder.finish(result)), &operands)?,
    };
    let shape = r.result_type(op, inputs)?.shape;
    stretch(r, small, &shape).map(Some)
}

/// Repeats the axes of `x` whose length is the number 1. Its other axes are known to have the lengths in `shape`.
fn stretch(r: &mut Rewriter<'_>, x: Value, shape: &[Dim]) -> Result<Value> {
    let respelled =
        r.graph.shape(x).iter().zip(shape).map(|(own, wanted)| if *own == 1 { own } else { wanted }.clone());
    let respelled = r.reshape(x, &respelled.collect::<Vec<_>>())?;
    r.broadcast(respelled, shape)
}

/// A constant of one element and `rank` axes.
pub fn number(r: &mut Rewriter<'_>, value: Scalar, rank: usize) -> Result<Value> {
    r.constant(Tensor::scalar(value).reshaped(&vec![1; rank])?)
}

/// Makes a map of each instruction. Patterns then see one spelling, and work on small operands is done at their size.
pub fn split(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let Op::Map(expr) = op else { return Ok(None) };
    if expr.instrs().iter().filter(|(instr, _)| instr.operands().next().is_some()).count() <= 1 {
        return Ok(None);
    }
    let mut values: Vec<Value> = Vec::new();
    for &(instr, dtype) in expr.instrs() {
        values.push(match instr {
            Instr::Arg(position) => inputs[position],
            Instr::Const(value) => number(r, value, r.graph.rank(inputs[0]))?,
            _ => {
                let regs: Vec<_> = instr.operands().collect();
                let operands: Vec<_> = regs.iter().map(|reg| values[reg.index()]).collect();
                let dtypes: Vec<_> = operands.iter().map(|&operand| r.graph.dtype(operand)).collect();
                let single = Expr::build(&dtypes, |builder, args| {
                    let arg =
                        |reg| regs.iter().zip(args).find(|(other, _)| **other == reg).map_or(reg, |(_, arg)| *arg);
                    builder.append(instr.map_operands(arg), dtype)
                })?;
                r.emit(Op::Map(single), &operands)?
            }
        });
    }
    Ok(values.pop())
}

/// Whether `value` is a sum of any number of terms, perhaps scaled. That starts from a positive zero, and so has no
/// negative one.
fn is_sum(graph: &Graph, value: Value) -> bool {
    let source = |&value: &Value| match Single::of(graph, value).and_then(Single::as_scaling) {
        Some((x, factor)) => (factor > 0.0).then_some(x),
        None => graph.producer(value).op.is_view().then(|| graph.producer(value).inputs[0]),
    };
    std::iter::successors(Some(value), source).take(6).any(|value| match graph.producer(value).op {
        Op::MatMul | Op::Linear(_) | Op::Conv { .. } | Op::ConvTranspose { .. } => true,
        Op::Reduce { kind, .. } | Op::SegmentReduce(kind) => kind == Reduction::Sum,
        _ => false,
    })
}

/// Drops arithmetic that changes nothing, and replaces costly functions by cheap ones that give the same.
pub fn identities(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let Some(Single::Binary(function, Term::Value(x), Term::Number(number))) = Single::from_node(op, inputs) else {
        return Ok(None);
    };
    let is_float = r.graph.dtype(x).is_float();
    let is_power_of_two = number.to_bits() << 12 == 0 && (1e-4..1e4).contains(&number.abs());
    Ok(Some(match (function, number) {
        // Adding a positive zero turns a negative zero positive, which a later division would show.
        (Binary::Add | Binary::Sub, 0.0) if (function == Binary::Add) == number.is_sign_negative() => x,
        (Binary::Add | Binary::Sub, 0.0) if !is_float || is_sum(&r.graph, x) => x,
        (Binary::Mul | Binary::Div | Binary::Pow, 1.0) => x,
        (Binary::Pow, 2.0) => r.binary(Binary::Mul, x, x)?,
        (Binary::Pow, 3.0) => {
            let square = r.binary(Binary::Mul, x, x)?;
            r.binary(Binary::Mul, square, x)?
        }
        (Binary::Div, _) if is_float && is_power_of_two => r.with_number(Binary::Mul, x, number.recip())?,
        _ => return Ok(None),
    }))
}
