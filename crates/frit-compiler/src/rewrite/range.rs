//! Value range analysis: what the graph and its constants show about the signs and magnitudes of a value's elements.

use std::borrow::Cow;
use std::cell::RefCell;

use frit_ir::{Binary, DType, Expr, Graph, Instr, Op, Reduction, Tensor, Unary, Value};
use rustc_hash::FxHashMap;

use super::elementwise::{Single, Term};

/// How many nodes back the analysis looks.
const MAX_DEPTH: usize = 32;
/// The most terms that a sum is taken to have.
const MAX_TERMS: f64 = (1u64 << 40) as f64;
/// A difference that is not zero is at least this share of its smaller operand.
const LEAST_DIFFERENCE: f64 = f32::EPSILON as f64 / 2.0;

/// What a tensor's elements may be. A NaN that is computed from them is left out, since it spreads in any order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    /// No magnitude but zero is smaller. It is infinite if all elements are zero.
    pub smallest: f64,
    /// No finite magnitude is larger.
    pub largest: f64,
    pub zero: bool,
    pub negative: bool,
    pub infinite: bool,
}

impl Range {
    pub const ANY: Self = Self { smallest: 0.0, largest: f32::MAX as f64, zero: true, negative: true, infinite: true };
    pub const ONE: Self = Self { smallest: 1.0, largest: 1.0, zero: false, negative: false, infinite: false };
    const ZERO_TO_ONE: Self = Self { smallest: 0.0, zero: true, ..Self::ONE };

    pub fn of_number(number: f64) -> Self {
        let infinity =
            Self { smallest: f64::INFINITY, largest: 0.0, zero: false, negative: number < 0.0, infinite: true };
        if number.is_infinite() { infinity } else { Self::of_floats(&[(number as f32).to_le_bytes()]) }
    }

    fn of_type(dtype: DType) -> Self {
        let (largest, negative) = (2f64.powi(dtype.bits() as i32), dtype.is_signed_integer());
        if dtype.is_float() { Self::ANY } else { Self { largest, negative, zero: true, ..Self::ONE } }
    }

    /// A subnormal element counts as zero, and a NaN as anything.
    fn of_floats(elements: &[[u8; 4]]) -> Self {
        const NORMAL: i32 = f32::MIN_POSITIVE.to_bits() as i32;
        // Magnitudes have the order of their bits, and this loop of integers is vectorized.
        let (mut signs, mut least, mut least_normal, mut most) = (0, i32::MAX, f32::INFINITY.to_bits() as i32, 0);
        for &element in elements {
            let bits = i32::from_le_bytes(element);
            let magnitude = bits & i32::MAX;
            (signs, least, most) = (signs | bits, least.min(magnitude), most.max(magnitude));
            least_normal = least_normal.min(if magnitude < NORMAL { i32::MAX } else { magnitude });
        }
        let [smallest, largest] = [least_normal, most].map(|bits| f64::from(f32::from_bits(bits as u32)));
        let finite = Self { smallest, largest, zero: least < NORMAL, negative: signs < 0, infinite: false };
        if largest.is_finite() { finite } else { Self::ANY }
    }

    /// Whether any product of an element of each is finite, and is a normal number unless a factor is zero.
    pub fn multiplies_safely(self, other: Self) -> bool {
        let underflows = self.smallest * other.smallest < f64::from(f32::MIN_POSITIVE);
        !self.times(other).infinite && !underflows
    }

    pub fn times(self, other: Self) -> Self {
        // Zero times infinity is NaN here, which `max` turns into the bound that always holds.
        let smallest = (self.smallest * other.smallest).max(0.0);
        Self { smallest, largest: self.largest * other.largest, ..self.union(other) }.rounded()
    }

    pub fn reciprocal(self) -> Self {
        let (smallest, largest) = (self.largest.recip(), self.smallest.recip());
        Self { smallest, largest, zero: self.infinite, infinite: self.zero, ..self }.rounded()
    }

    pub fn plus(self, other: Self) -> Self {
        let sum = Self { largest: self.largest + other.largest, ..self.union(other) };
        match sum.negative {
            true => Self { smallest: sum.smallest * LEAST_DIFFERENCE, zero: true, ..sum },
            false => Self { zero: self.zero && other.zero, ..sum },
        }
        .rounded()
    }

    /// A sum of up to `terms` elements.
    pub fn summed(self, terms: f64) -> Self {
        Self { largest: self.largest * terms, zero: true, ..self.plus(self) }.rounded()
    }

    fn negated(self) -> Self {
        Self { negative: true, ..self }
    }

    fn union(self, other: Self) -> Self {
        Self {
            smallest: self.smallest.min(other.smallest),
            largest: self.largest.max(other.largest),
            zero: self.zero || other.zero,
            negative: self.negative || other.negative,
            infinite: self.infinite || other.infinite,
        }
    }

    fn maximum(self, other: Self) -> Self {
        let floors = [self, other].into_iter().filter(|side| !side.negative && !side.zero);
        let either = Self { negative: self.negative && other.negative, ..self.union(other) };
        floors.fold(either, |range, floor| Self { smallest: range.smallest.max(floor.smallest), zero: false, ..range })
    }

    fn square_root(self) -> Self {
        Self { smallest: self.smallest.sqrt(), largest: self.largest.sqrt(), negative: false, ..self }
    }

    /// The same after rounding to `f32`, which may overflow or underflow.
    fn rounded(self) -> Self {
        Self {
            largest: self.largest.min(Self::ANY.largest),
            zero: self.zero || self.smallest < f64::from(f32::MIN_POSITIVE),
            infinite: self.infinite || self.largest > Self::ANY.largest,
            ..self
        }
    }

    fn reduced(self, kind: Reduction) -> Self {
        match kind {
            Reduction::Sum => self.summed(MAX_TERMS),
            Reduction::Mean => Self { smallest: 0.0, zero: true, ..self },
            _ => Self::ANY,
        }
    }

    /// The range of `expr`, given that of the argument at each position.
    pub fn of_expr(expr: &Expr, arg: impl Fn(usize) -> Self) -> Self {
        let (instrs, mut ranges) = (expr.instrs(), Vec::<Self>::new());
        for &(instr, dtype) in instrs {
            let of = |reg: frit_ir::Reg| ranges[reg.index()];
            ranges.push(match instr {
                _ if dtype != DType::F32 => Self::of_type(dtype),
                Instr::Arg(position) => arg(position),
                Instr::Const(number) => Self::of_number(number.to_f64()),
                Instr::Cast(a) => match instrs[a.index()] {
                    (Instr::Arg(position), from) if from.is_float() => arg(position),
                    _ => of(a),
                },
                Instr::Unary(Unary::Neg, a) => of(a).negated(),
                Instr::Unary(Unary::Abs, a) => Self { negative: false, ..of(a) },
                Instr::Unary(Unary::Sqrt, a) => of(a).square_root(),
                Instr::Unary(Unary::Exp, _) => Self { negative: false, ..Self::ANY },
                Instr::Unary(Unary::Sigmoid, _) => Self::ZERO_TO_ONE,
                Instr::Unary(Unary::Tanh | Unary::Erf | Unary::Sin | Unary::Cos, _) => Self::ZERO_TO_ONE.negated(),
                Instr::Binary(Binary::Add, a, b) => of(a).plus(of(b)),
                Instr::Binary(Binary::Sub, a, b) => of(a).plus(of(b).negated()),
                Instr::Binary(Binary::Mul, a, b) => of(a).times(of(b)),
                Instr::Binary(Binary::Div, a, b) => of(a).times(of(b).reciprocal()),
                Instr::Binary(Binary::Max, a, b) => of(a).maximum(of(b)),
                Instr::Binary(Binary::Min, a, b) | Instr::Select(_, a, b) => of(a).union(of(b)),
                Instr::Binary(Binary::Pow, a, b) => match instrs[b.index()].0 {
                    Instr::Const(exponent) if exponent.to_f64() == -0.5 => of(a).square_root().reciprocal(),
                    Instr::Const(exponent) if exponent.to_f64() == -1.0 => of(a).reciprocal(),
                    _ => Self::ANY,
                },
                _ => Self::ANY,
            });
        }
        ranges[expr.result().index()]
    }
}

/// The ranges of one graph's values. Each is found when it is first asked for, so most weights are never read.
pub struct Ranges<'a> {
    graph: &'a Graph,
    known: RefCell<FxHashMap<Value, Range>>,
}

impl<'a> Ranges<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, known: RefCell::default() }
    }

    pub fn of(&self, value: Value) -> Range {
        self.within(value, MAX_DEPTH)
    }

    pub fn of_term(&self, term: Term) -> Range {
        match term {
            Term::Value(value) => self.of(value),
            Term::Number(number) => Range::of_number(number),
        }
    }

    fn within(&self, value: Value, depth: usize) -> Range {
        if let Some(&range) = self.known.borrow().get(&value) {
            return range;
        }
        let (node, dtype) = (self.graph.producer(value), self.graph.dtype(value));
        if depth == 0 || !dtype.is_float() {
            return Range::of_type(dtype);
        }
        let input = |position: usize| self.within(node.inputs[position], depth - 1);
        let range = match &node.op {
            Op::Constant(literal) => Range::of_floats(&floats(&literal.0)),
            Op::Map(expr) => match self.without_infinity(value) {
                Some((replacement, kept)) => {
                    let kept = self.within(kept, depth - 1);
                    Range { infinite: kept.infinite && kept.negative, ..kept }.union(Range::of_number(replacement))
                }
                None => Range::of_expr(expr, input),
            },
            Op::Gather(_) | Op::GatherElements(_) => input(0),
            op if op.is_view() => input(0),
            Op::Concat(_) => (0..node.inputs.len()).map(input).reduce(Range::union).unwrap_or(Range::ANY),
            Op::Softmax { log: false, .. } => Range::ZERO_TO_ONE,
            &(Op::Reduce { kind, .. } | Op::SegmentReduce(kind)) => input(0).reduced(kind),
            Op::Scatter { combine: Some(Reduction::Sum), .. }
            | Op::ScatterElements { combine: Some(Reduction::Sum), .. } => input(0).plus(input(2).summed(MAX_TERMS)),
            Op::Aggregate { kind, message } => {
                let operands: Vec<_> = message.operands().map(|(position, _)| 1 + position).collect();
                Range::of_expr(&message.expr, |operand| input(operands[operand])).reduced(*kind)
            }
            _ => Range::ANY,
        };
        self.known.borrow_mut().insert(value, range);
        range
    }

    /// `c` and `x`, if `value` is `x` with `c` in place of positive infinity. Graph layers so mend `1 / degree`.
    fn without_infinity(&self, value: Value) -> Option<(f64, Value)> {
        let Single::Select(test, Term::Number(replacement), Term::Value(x)) = Single::of(self.graph, value)? else {
            return None;
        };
        let Single::Binary(Binary::Eq, Term::Value(tested), Term::Number(f64::INFINITY)) =
            Single::of(self.graph, test)?
        else {
            return None;
        };
        let is_magnitude = matches!(Single::of(self.graph, tested), Some(Single::Unary(Unary::Abs, of)) if of == x);
        (tested == x || is_magnitude).then_some((replacement, x))
    }
}

/// A tensor's elements as the bytes of `f32`s. Those of a weight in that type are read where they lie.
pub fn floats(tensor: &Tensor) -> Cow<'_, [[u8; 4]]> {
    let halves = || tensor.bytes().as_chunks().0.iter().map(|&bytes| u32::from(u16::from_le_bytes(bytes)));
    let from_f16 = |bits: u32| match bits & 0x7fff {
        0x7c00.. => f32::INFINITY.to_bits(),
        magnitude => (f32::from_bits(magnitude << 13) * 2f32.powi(112)).to_bits() | (bits >> 15) << 31,
    };
    match tensor.dtype() {
        DType::F32 => Cow::Borrowed(tensor.bytes().as_chunks().0),
        DType::BF16 => halves().map(|bits| (bits << 16).to_le_bytes()).collect(),
        DType::F16 => halves().map(|bits| from_f16(bits).to_le_bytes()).collect(),
        _ => tensor.scalars().map(|element| (element.to_f64() as f32).to_le_bytes()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use frit_ir::{Limits, eval};
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn every_computed_element_lies_in_its_range() {
        let numbers = [0.0, 1.0, -1.0, 3.0, 0.1, 1e-30, -1e-20, 1e20, 3e38, f32::INFINITY];
        let functions = [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max, Binary::Min];
        for seed in 0..2000 {
            let (mut rng, mut graph, mut values) = (SmallRng::seed_from_u64(seed), Graph::new(), Vec::new());
            for _ in 0..3 {
                let elements: Vec<f32> = (0..2).map(|_| *numbers.choose(&mut rng).unwrap()).collect();
                values.push(graph.constant(Tensor::vector(elements)).unwrap());
            }
            for _ in 0..3 {
                let [a, b] = [(); 2].map(|()| *values.choose(&mut rng).unwrap());
                let value = match rng.random_bool(0.2) {
                    true => graph.unary(*[Unary::Sqrt, Unary::Abs, Unary::Neg].choose(&mut rng).unwrap(), a),
                    false => graph.binary(*functions.choose(&mut rng).unwrap(), a, b),
                };
                values.push(value.unwrap());
            }
            graph.output("y", values[5]);
            let range = Ranges::new(&graph).of(values[5]);
            for element in eval::evaluate(&graph, &[], &Limits::default()).unwrap()[0].scalars().map(|y| y.to_f64()) {
                let fits = match element.abs() {
                    0.0 => range.zero,
                    f64::INFINITY => range.infinite,
                    size if size < f64::from(f32::MIN_POSITIVE) => range.zero,
                    size => size.is_nan() || (range.smallest * 0.999..=range.largest * 1.001).contains(&size),
                };
                assert!(
                    fits && (range.negative || element >= 0.0 || element.is_nan()),
                    "{element}: {range:?}\n{graph}"
                );
            }
        }
    }

    #[test]
    fn sixteen_bit_floats_are_read_exactly() {
        for dtype in [DType::F16, DType::BF16] {
            let tensor = Tensor::vector(vec![0.0f32, -1.0, 0.375, 2f32.powi(-20), 1024.0, f32::INFINITY]);
            assert_eq!(floats(&tensor.cast(dtype, &Limits::default()).unwrap()), floats(&tensor));
        }
    }
}
