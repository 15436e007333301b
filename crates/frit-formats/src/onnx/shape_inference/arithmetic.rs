//! Scalar arithmetic on sizes. Each rule gives exactly what a run would, or nothing.

use frit_ir::{Binary, Check, DType, Dim, Expr, Instr, Reduction, Relation, Scalar, Symbol, Unary, eval};

use super::Element;

/// An `f32` holds every integer up to this.
const EXACT_FLOATS: i64 = 1 << 24;
/// Larger expressions are left to the run.
const MAX_COMPLEXITY: u32 = 60;

/// A float that is computed from sizes, as exporters write `floor(height * scale)`.
#[derive(Clone, Debug)]
pub(in crate::onnx) struct Ratio {
    numerator: Dim,
    /// Positive. Unless it is a power of two the float is rounded, which only floor and ceiling are sure not to show.
    denominator: i64,
    /// The numerators on the way here. Nothing else was rounded as long as a float holds each of them.
    steps: Vec<Dim>,
}

impl Ratio {
    fn new(numerator: Dim, denominator: i64, from: &[&Self]) -> Option<Self> {
        let mut steps: Vec<_> = from.iter().flat_map(|ratio| ratio.steps.clone()).chain([numerator.clone()]).collect();
        steps.sort();
        steps.dedup();
        let is_modest = numerator.is_valid() && numerator.complexity() <= MAX_COMPLEXITY && steps.len() <= 16;
        (is_modest && (1..=EXACT_FLOATS).contains(&denominator)).then_some(Self { numerator, denominator, steps })
    }

    /// The element as a ratio that its float is exactly.
    fn exact(element: &Element) -> Option<Self> {
        match element {
            Element::Float(ratio) if ratio.denominator.count_ones() == 1 => Some(ratio.clone()),
            Element::Constant(value) if matches!(value.dtype(), DType::F32 | DType::F64) => {
                let scaled = (0..=8).map(|shift| (value.to_f64() * f64::from(1 << shift), 1 << shift));
                let (numerator, denominator) =
                    scaled.into_iter().find(|(n, _)| n.fract() == 0.0 && n.abs() <= 4096.0)?;
                Self::new((numerator as i64).into(), denominator, &[])
            }
            _ => None,
        }
    }

    fn binary(function: Binary, a: &Self, b: &Self) -> Option<Self> {
        let common = a.denominator.max(b.denominator);
        let [left, right] = [a, b].map(|ratio| &ratio.numerator * (common / ratio.denominator));
        let (numerator, denominator) = match function {
            Binary::Add => (left + right, common),
            Binary::Sub => (left - right, common),
            Binary::Min => (left.minimum(right), common),
            Binary::Max => (left.maximum(right), common),
            Binary::Mul => (&a.numerator * &b.numerator, a.denominator * b.denominator),
            Binary::Div => (&a.numerator * b.denominator, a.denominator.checked_mul(b.numerator.as_const()?)?),
            _ => return None,
        };
        Self::new(numerator, denominator, &[a, b])
    }
}

pub(super) struct Calculator<'a> {
    /// What must hold for the results to be right.
    pub assumed: &'a mut Vec<Check>,
    pub origin: &'a str,
    /// Whether to assume nothing about lengths that depend on data, where no pin could mend a failed check.
    pub is_cautious: bool,
}

impl Calculator<'_> {
    /// The value of `expr`, whose arguments are given by position.
    pub fn expression(&mut self, expr: &Expr, argument: &dyn Fn(usize) -> Element) -> Option<Element> {
        let mut results: Vec<Option<Element>> = Vec::new();
        for &(instr, dtype) in expr.instrs() {
            let operands: Vec<_> = instr.operands().map(|reg| results[reg.index()].clone()).collect();
            let from = instr.operands().next().map_or(dtype, |reg| expr.instrs()[reg.index()].1);
            results.push(match (instr, &operands[..]) {
                (Instr::Arg(position), _) => Some(argument(position)),
                (Instr::Const(value), _) => Some(Element::Constant(value)),
                (Instr::Select(..), [Some(Element::Constant(test)), yes, no]) => {
                    if test.bits() != 0 { yes } else { no }.clone()
                }
                _ => {
                    operands.into_iter().collect::<Option<Vec<_>>>().and_then(|all| self.step(instr, from, dtype, &all))
                }
            });
        }
        results.pop()?
    }

    /// The sum, product or extreme of `elements`.
    pub fn combine<'e>(
        &mut self,
        kind: Reduction,
        dtype: DType,
        mut elements: impl Iterator<Item = &'e Element>,
    ) -> Option<Element> {
        let first = elements.next().filter(|_| !dtype.is_float())?.dim()?;
        let total =
            elements.try_fold(first, |total, element| self.binary(kind.binary(), dtype, &total, &element.dim()?))?;
        self.integer(dtype, total)
    }

    fn step(&mut self, instr: Instr, from: DType, to: DType, operands: &[Element]) -> Option<Element> {
        let constants = operands.iter().map(|e| if let Element::Constant(value) = e { Some(*value) } else { None });
        if let Some(values) = constants.collect::<Option<Vec<_>>>() {
            return Some(Element::Constant(match instr {
                Instr::Unary(function, _) => eval::unary(function, values[0]).ok()?,
                Instr::Binary(function, ..) => eval::binary(function, values[0], values[1]).ok()?,
                Instr::Cast(_) => values[0].cast(to),
                Instr::Bitcast(_) => Scalar::from_bits(to, values[0].bits()),
                _ => return None,
            }));
        }
        let is_wide_float = |dtype| matches!(dtype, DType::F32 | DType::F64);
        let dim = match (instr, operands) {
            (Instr::Cast(_), [Element::Integer(dim)]) if is_wide_float(to) => {
                return Ratio::new(dim.clone(), 1, &[]).map(Element::Float);
            }
            (Instr::Cast(_), [a @ Element::Float(_)]) if is_wide_float(to) => {
                return Ratio::exact(a).map(Element::Float);
            }
            (Instr::Cast(_), [Element::Float(ratio)]) if to.is_integer() => {
                let truncated = self.quotient(&ratio.numerator, &ratio.denominator.into())?;
                for step in &ratio.steps {
                    self.assume_within(step, -EXACT_FLOATS, EXACT_FLOATS)?;
                }
                truncated
            }
            (Instr::Unary(function, _), [Element::Float(ratio)]) => {
                let whole = match function {
                    Unary::Floor => ratio.numerator.div_floor(ratio.denominator),
                    Unary::Ceil => ratio.numerator.div_ceil(ratio.denominator),
                    _ => return None,
                };
                return Ratio::new(whole, 1, &[ratio]).map(Element::Float);
            }
            (Instr::Binary(function, ..), [a, b]) if from.is_float() => {
                return Ratio::binary(function, &Ratio::exact(a)?, &Ratio::exact(b)?).map(Element::Float);
            }
            _ if to.is_float() => return None,
            // This lets a slice see that its end is one more than its start.
            (Instr::Binary(Binary::Add, ..), [Element::Constant(step), opaque @ Element::Opaque { .. }]) => {
                return shifted(opaque, Binary::Add, *step);
            }
            (Instr::Binary(function, ..), [opaque @ Element::Opaque { .. }, Element::Constant(step)]) => {
                return shifted(opaque, function, *step);
            }
            (Instr::Cast(_), [Element::Integer(dim)]) if to == DType::Bool => magnitude(dim).minimum(1),
            (Instr::Cast(_), [Element::Integer(dim)]) => dim.clone(),
            (Instr::Unary(Unary::Neg, _), [Element::Integer(dim)]) => -dim,
            (Instr::Unary(Unary::Abs, _), [Element::Integer(dim)]) => magnitude(dim),
            (Instr::Unary(Unary::Sign, _), [Element::Integer(dim)]) => dim.minimum(1).maximum(-1),
            (Instr::Unary(Unary::Not, _), [Element::Integer(dim)]) if to == DType::Bool => Dim::ONE - dim,
            (Instr::Binary(function, ..), [a, b]) => self.binary(function, from, &a.dim()?, &b.dim()?)?,
            (Instr::Select(..), [test, yes, no]) => {
                let (test, yes, no) = (test.dim()?, yes.dim()?, no.dim()?);
                // Sentinels such as i64::MAX would overflow on the way.
                let is_modest = |dim: &Dim| dim.as_const().is_none_or(|number| i32::try_from(number).is_ok());
                (is_modest(&yes) && is_modest(&no)).then(|| test * (yes - &no) + no)?
            }
            _ => return None,
        };
        self.integer(to, dim)
    }

    fn binary(&mut self, function: Binary, dtype: DType, a: &Dim, b: &Dim) -> Option<Dim> {
        let is_truth = dtype == DType::Bool;
        Some(match function {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => self.quotient(a, b)?,
            Binary::Rem => a - self.quotient(a, b)? * b,
            Binary::Mod => a - a.div_floor(b) * b,
            Binary::Pow => Dim::product(std::iter::repeat_n(a, b.as_usize().filter(|&exponent| exponent <= 4)?)),
            Binary::Min => a.minimum(b),
            Binary::Max => a.maximum(b),
            Binary::And if is_truth => a.minimum(b),
            Binary::Or if is_truth => a.maximum(b),
            Binary::Xor if is_truth => magnitude(&(a - b)),
            Binary::Eq => Dim::ONE - magnitude(&(a - b)).minimum(1),
            Binary::Lt => (b - a).minimum(1).maximum(0),
            Binary::Le => (b - a + 1).minimum(1).maximum(0),
            _ => return None,
        })
    }

    /// The quotient, truncated.
    fn quotient(&self, a: &Dim, b: &Dim) -> Option<Dim> {
        let positive = |b: &Dim| a.maximum(0).div_floor(b) - (-a).maximum(0).div_floor(b);
        match a.div_exact(b) {
            Some(exact) => Some(exact),
            None if b.is_non_negative() => Some(if a.is_non_negative() { a.div_floor(b) } else { positive(b) }),
            None => b.is_at_most(&Dim::ZERO).then(|| -positive(&-b)),
        }
    }

    /// `dim` as an element of an integer type, in which it must not have wrapped.
    fn integer(&mut self, dtype: DType, dim: Dim) -> Option<Element> {
        if !dim.is_valid() || dim.complexity() > MAX_COMPLEXITY {
            return None;
        }
        match dtype {
            _ if dim.as_const().is_some() => {}
            DType::Bool | DType::I64 => {}
            DType::I32 => self.assume_within(&dim, i32::MIN.into(), i32::MAX.into())?,
            _ => return None,
        }
        Some(Element::from_dim(dtype, dim))
    }

    /// Lengths stay far inside these bounds in practice, but an integer that is read from a tensor may be anything.
    fn assume_within(&mut self, dim: &Dim, low: i64, high: i64) -> Option<()> {
        for (left, right) in [(low.into(), dim.clone()), (dim.clone(), high.into())] {
            if Check::decide(&left, Relation::AtMost, &right) != Some(true) {
                let is_beyond_pins = self.is_cautious && dim.depends_on_data();
                if is_beyond_pins
                    || dim.as_const().is_some()
                    || dim.any_symbol(|symbol| matches!(symbol, Symbol::Integer(_)))
                {
                    return None;
                }
                let message = format!("{}: a size is too large for its number type", self.origin).into();
                self.assumed.push(Check { left, relation: Relation::AtMost, right, message });
            }
        }
        Some(())
    }
}

fn shifted(opaque: &Element, function: Binary, step: Scalar) -> Option<Element> {
    let &Element::Opaque { source, index, offset } = opaque else { return None };
    let step = i64::from(i32::try_from(step.to_i128()).ok().filter(|_| step.dtype() == DType::I64)?);
    let offset = match function {
        Binary::Add => offset.checked_add(step)?,
        Binary::Sub => offset.checked_sub(step)?,
        _ => return None,
    };
    Some(Element::Opaque { source, index, offset })
}

fn magnitude(dim: &Dim) -> Dim {
    dim.maximum(-dim)
}
