//! Groups of `f32` instructions that one routine computes, with the same roundings, in one pass instead of several.

use frit_ir::{Binary, DType, Instr, Reg, Scalar, Unary};

use super::Routine;
use super::codes::{self, Grid};
use super::routines;

/// A routine that gives an instruction's result as it is stored, from values further up the expression.
#[derive(Clone)]
pub(super) struct Idiom {
    pub routine: Routine,
    pub inputs: Vec<Input>,
}

#[derive(Clone)]
pub(super) enum Input {
    /// A value in its lane type.
    Wide(Reg),
    /// A value in its own type.
    Stored(Reg),
    /// Settings or a table.
    Data(Vec<u8>),
}

pub(super) struct Matcher<'a> {
    instrs: &'a [(Instr, DType)],
    /// How often each result is read.
    reads: Vec<u32>,
}

/// The operands of a binary instruction as (value, number), if one is a number other than NaN.
pub(crate) fn bounded(instrs: &[(Instr, DType)], instr: Instr) -> Option<(Reg, Scalar)> {
    let Instr::Binary(_, a, b) = instr else { return None };
    [(a, b), (b, a)].into_iter().find_map(|(value, bound)| match instrs[bound.index()].0 {
        Instr::Const(number) if !number.to_f64().is_nan() => Some((value, number)),
        _ => None,
    })
}

impl<'a> Matcher<'a> {
    pub fn new(instrs: &'a [(Instr, DType)]) -> Self {
        let mut reads = vec![0; instrs.len()];
        instrs.iter().flat_map(|(instr, _)| instr.operands()).for_each(|reg| reads[reg.index()] += 1);
        Self { instrs, reads }
    }

    /// The idiom that ends with this instruction.
    pub fn idiom(&self, instr: Instr, dtype: DType) -> Option<Idiom> {
        if let Some(idiom) = self.on_codes(instr, dtype) {
            return Some(idiom);
        }
        let idiom = |routine, inputs: [Reg; 3]| Some(Idiom { routine, inputs: inputs.map(Input::Wide).to_vec() });
        match (instr, dtype) {
            (Instr::Cast(level), DType::U8 | DType::I8) => {
                let (x, scale, zero) = self.level(level)?;
                idiom(routines::quantize(dtype, zero.is_some()), [x, scale, zero.unwrap_or(scale)])
            }
            (Instr::Select(test, scaled, x), DType::F32) => {
                let (_, limit) = self.operands(test, Binary::Lt).find(|&(value, _)| value == x)?;
                let (_, slope) = self.operands(scaled, Binary::Mul).find(|&(value, _)| value == x)?;
                idiom(routines::SCALE_BELOW, [x, limit, slope])
            }
            (Instr::Binary(outer, a, b), DType::F32) if outer.commutes() => {
                [(a, b), (b, a)].into_iter().find_map(|(inner, other)| {
                    if let Some([x, slope, offset]) = self.hard_sigmoid(inner).filter(|_| outer == Binary::Mul)
                        && x == other
                    {
                        return idiom(routines::HARD_SWISH, [x, slope, offset]);
                    }
                    if outer == Binary::Min && self.number(other).is_some() {
                        let (x, low) =
                            self.operands(inner, Binary::Max).find(|&(_, low)| self.number(low).is_some())?;
                        return idiom(routines::CLAMP, [x, low, other]);
                    }
                    let Instr::Binary(function, a, b) = self.inner(inner)? else { return None };
                    idiom(routines::nested(outer, function)?, [a, b, other])
                })
            }
            _ => None,
        }
    }

    /// An idiom of a statically quantized model, whose scales and zero points are numbers.
    fn on_codes(&self, instr: Instr, dtype: DType) -> Option<Idiom> {
        let data = |grids: &[Grid]| Input::Data(bytemuck::cast_slice(grids).to_vec());
        if let Some((codes, grid)) = self.dequantized(instr) {
            return Some(Idiom { routine: codes::DEQUANTIZE, inputs: vec![Input::Stored(codes), data(&[grid])] });
        }
        let Instr::Cast(level) = instr else { return None };
        let (whole, zero) = self.with_number(level, Binary::Add).unwrap_or((level, 0.0));
        let (Instr::Unary(Unary::Round, steps), DType::F32) = (self.inner(whole)?, self.instrs[whole.index()].1) else {
            return None;
        };
        // A scale that is no number is left to the general idiom.
        let is_divided = self.operands(steps, Binary::Div).next().is_some();
        let (x, scale) = if is_divided { self.with_number(steps, Binary::Div)? } else { (steps, 1.0) };
        let grid = Grid::new(dtype, zero, scale)?;
        let terms = self.operands(x, Binary::Add).next().and_then(|(a, b)| {
            Some([self.dequantized(self.instrs[a.index()].0)?, self.dequantized(self.instrs[b.index()].0)?])
        });
        Some(match terms {
            Some([(a, first), (b, second)]) => Idiom {
                routine: codes::ADD,
                inputs: vec![Input::Stored(a), Input::Stored(b), data(&[first, second, grid])],
            },
            None => Idiom { routine: codes::quantize(grid), inputs: vec![Input::Wide(x), data(&[grid])] },
        })
    }

    /// The codes and their grid, if `instr` is `(f32(codes) - zero) * scale`.
    fn dequantized(&self, instr: Instr) -> Option<(Reg, Grid)> {
        let (steps, scale) = bounded(self.instrs, instr).filter(|_| matches!(instr, Instr::Binary(Binary::Mul, ..)))?;
        let (wide, zero) = self.with_number(steps, Binary::Sub).unwrap_or((steps, 0.0));
        let (Instr::Cast(codes), DType::F32) = self.instrs[wide.index()] else { return None };
        Some((codes, Grid::new(self.instrs[codes.index()].1, zero, scale.to_f64())?))
    }

    /// The operand and the number, if `reg` is this function of them.
    fn with_number(&self, reg: Reg, function: Binary) -> Option<(Reg, f64)> {
        self.operands(reg, function).find_map(|(x, number)| Some((x, self.number(number)?)))
    }

    /// `x`, `scale` and any `zero`, if `reg` is `round(x / scale) + zero` in `f32`.
    fn level(&self, reg: Reg) -> Option<(Reg, Reg, Option<Reg>)> {
        (self.instrs[reg.index()].1 == DType::F32).then_some(())?;
        let sums = self.operands(reg, Binary::Add).map(|(whole, zero)| (whole, Some(zero)));
        sums.chain([(reg, None)]).find_map(|(whole, zero)| {
            let Instr::Unary(Unary::Round, quotient) = self.inner(whole)? else { return None };
            let (x, scale) = self.operands(quotient, Binary::Div).next()?;
            Some((x, scale, zero))
        })
    }

    /// `x`, `slope` and `offset`, if `reg` is `min(max(x * slope + offset, 0), 1)` for a number `slope`.
    fn hard_sigmoid(&self, reg: Reg) -> Option<[Reg; 3]> {
        let bounded =
            |reg, function, bound| self.operands(reg, function).find(|&(_, by)| self.number(by) == Some(bound));
        let (line, _) = bounded(bounded(reg, Binary::Min, 1.0)?.0, Binary::Max, 0.0)?;
        self.operands(line, Binary::Add).find_map(|(product, offset)| {
            let (x, slope) = self.operands(product, Binary::Mul).find(|&(_, slope)| self.number(slope).is_some())?;
            Some([x, slope, offset])
        })
    }

    /// The instruction that gives `reg`, if nothing else needs its result.
    fn inner(&self, reg: Reg) -> Option<Instr> {
        (self.reads[reg.index()] == 1).then_some(self.instrs[reg.index()].0)
    }

    /// The operands of such an instruction, if it is `function`, in each order that means the same.
    fn operands(&self, reg: Reg, function: Binary) -> impl Iterator<Item = (Reg, Reg)> + use<> {
        let orders = match self.inner(reg) {
            Some(Instr::Binary(found, a, b)) if found == function => {
                [Some((a, b)), function.commutes().then_some((b, a))]
            }
            _ => [None; 2],
        };
        orders.into_iter().flatten()
    }

    /// The value of `reg`, if it is a number other than NaN.
    fn number(&self, reg: Reg) -> Option<f64> {
        let Instr::Const(number) = self.instrs[reg.index()].0 else { return None };
        Some(number.to_f64()).filter(|number| !number.is_nan())
    }
}
