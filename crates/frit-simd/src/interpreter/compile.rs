//! Turns an expression into steps.
//!
//! Routines exist for four lane types only. A narrower value is widened to one of them before it is used, and each
//! result is narrowed again, which rounds or wraps it as its own type would.

use frit_ir::{Binary, DType, Expr, Instr, Reg, Result, Scalar, Unary, ensure};

use super::codes::Tables;
use super::idioms::{Idiom, Input, Matcher};
use super::routines::{self, Lane};
use super::{Action, CHUNK, MAX_REGISTERS, Program, REGISTER_FILE_BYTES, Repeated, Routine, Step};
use crate::Isa;

/// Enough lanes to hide the cost of a step, and few enough that a handful of registers share the cache with the data.
const MAX_LANES: usize = 1024;
/// The work for one element of a step that asks the reference interpreter, where a copy counts as one.
const EVALUATOR_COST: usize = 100;
/// The same for a routine that takes one element at a time.
const SCALAR_COST: usize = 30;

/// The steps that hold an instruction's result, in its own type and in its lane type.
#[derive(Clone, Copy, Default)]
struct Forms {
    stored: Option<usize>,
    wide: Option<usize>,
}

/// While it works, each step writes the register with its own number.
struct Compiler<'a> {
    instrs: &'a [(Instr, DType)],
    forms: Vec<Forms>,
    steps: Vec<Step>,
    constants: Vec<Repeated>,
    cost: usize,
}

/// With `tabulates`, a function from a byte to a byte becomes a table.
pub(super) fn compile(isa: Isa, expr: &Expr, tabulates: bool) -> Result<Program> {
    let instrs = expr.instrs();
    let forms = vec![Forms::default(); instrs.len()];
    let mut compiler = Compiler { instrs, forms, steps: Vec::with_capacity(8), constants: Vec::new(), cost: 0 };
    let (matcher, mut plans) = (Matcher::new(instrs), vec![None; instrs.len()]);
    let tables = tabulates.then(|| Tables::new(isa, instrs));
    // From the result up, so that what an idiom covers is never asked for.
    plans[expr.result().index()] = Some(None);
    for (at, &(instr, dtype)) in instrs.iter().enumerate().rev() {
        let Some(idiom) = &mut plans[at] else { continue };
        *idiom = tables.as_ref().and_then(|tables| tables.idiom(at)).or_else(|| matcher.idiom(instr, dtype));
        match idiom.clone() {
            Some(Idiom { inputs, .. }) => {
                for input in inputs {
                    if let Input::Wide(reg) | Input::Stored(reg) = input {
                        plans[reg.index()] = Some(None);
                    }
                }
            }
            None => instr.operands().for_each(|reg| plans[reg.index()] = Some(None)),
        }
    }
    for (at, (&(instr, dtype), plan)) in instrs.iter().zip(plans).enumerate() {
        compiler.forms[at] = match plan {
            Some(Some(Idiom { routine, inputs })) => {
                let inputs = Vec::from_iter(inputs.into_iter().map(|input| match input {
                    Input::Wide(reg) => compiler.wide(reg),
                    Input::Stored(reg) => compiler.stored(reg),
                    Input::Data(bytes) => compiler.data(&bytes),
                }));
                Forms { stored: Some(compiler.call(routine, &inputs, dtype.size())), wide: None }
            }
            Some(None) if instr.operands().next().is_some() => compiler.instruction(instr, dtype),
            // Arguments and numbers wait for their first use, so that they hold no register until then.
            _ => continue,
        };
    }
    let result = compiler.stored(expr.result());
    let Compiler { mut steps, constants, cost, .. } = compiler;
    steps.truncate(result + 1);

    let registers = allocate_registers(&mut steps);
    ensure!(registers <= MAX_REGISTERS, Unsupported, "an expression keeps {registers} values alive, which is too many");
    let widest = steps.iter().map(|step| step.size).max().unwrap_or(1);
    let lanes = 1 << (REGISTER_FILE_BYTES / (registers * widest)).min(MAX_LANES).ilog2();
    Ok(Program { isa, steps, constants, registers, widest, lanes, cost: cost.max(1) })
}

/// Renumbers the registers so that dead ones are used again, and returns how many there are.
fn allocate_registers(steps: &mut [Step]) -> usize {
    let mut last_read: Vec<_> = (0..steps.len()).collect();
    for (at, step) in steps.iter().enumerate() {
        step.inputs.iter().for_each(|&input| last_read[input] = at);
    }
    let mut busy_until: Vec<usize> = Vec::new();
    for at in 0..steps.len() {
        // An input's register is not free yet: the input may be one row, and the result many.
        let free = busy_until.iter().position(|&end| end < at).unwrap_or(busy_until.len());
        busy_until.resize(busy_until.len().max(free + 1), 0);
        busy_until[free] = last_read[at];
        steps[at].output = free;
        steps[at].inputs = steps[at].inputs.map(|input| steps[input].output);
    }
    busy_until.len()
}

impl Compiler<'_> {
    fn dtype(&self, reg: Reg) -> DType {
        self.instrs[reg.index()].1
    }

    fn emit(&mut self, action: Action, inputs: &[usize], size: usize) -> usize {
        let output = self.steps.len();
        let inputs = [0, 1, 2].map(|at| *inputs.get(at).or(inputs.first()).unwrap_or(&output));
        self.steps.push(Step { action, inputs, output, size });
        output
    }

    fn call(&mut self, routine: Routine, inputs: &[usize], size: usize) -> usize {
        self.cost += 1;
        self.emit(Action::Routine(routine), inputs, size)
    }

    fn constant(&mut self, value: Scalar) -> usize {
        let (mut repeated, size) = (Repeated([0; CHUNK * 8]), value.dtype().size());
        repeated.0.chunks_exact_mut(size).take(CHUNK).for_each(|lane| value.write(lane));
        self.constants.push(repeated);
        self.emit(Action::Constant(self.constants.len() - 1), &[], size)
    }

    fn data(&mut self, bytes: &[u8]) -> usize {
        let first = self.constants.len();
        for piece in bytes.chunks(size_of::<Repeated>()) {
            self.constants.push(Repeated(std::array::from_fn(|at| piece.get(at).copied().unwrap_or(0))));
        }
        self.emit(Action::Constant(first), &[], 1)
    }

    /// The step that gives `reg` in its own type.
    fn stored(&mut self, reg: Reg) -> usize {
        let (instr, dtype) = self.instrs[reg.index()];
        let step = match (self.forms[reg.index()], instr) {
            (Forms { stored: Some(step), .. }, _) => step,
            (_, Instr::Const(value)) => return self.constant(value),
            (_, Instr::Arg(position)) => self.emit(Action::Load(position), &[], dtype.size()),
            _ => {
                let wide = self.wide(reg);
                self.narrowed(wide, dtype)
            }
        };
        *self.forms[reg.index()].stored.insert(step)
    }

    /// The step that gives `reg` in its lane type.
    fn wide(&mut self, reg: Reg) -> usize {
        let (instr, dtype) = self.instrs[reg.index()];
        let step = match (self.forms[reg.index()].wide, instr) {
            (Some(step), _) => step,
            (_, Instr::Const(value)) if dtype.has_arithmetic() => {
                return self.constant(value.cast(Lane::of(dtype).dtype()));
            }
            _ => {
                let stored = self.stored(reg);
                routines::widen(dtype).map_or(stored, |widen| self.call(widen, &[stored], Lane::of(dtype).size()))
            }
        };
        *self.forms[reg.index()].wide.insert(step)
    }

    fn narrowed(&mut self, wide: usize, dtype: DType) -> usize {
        routines::narrow(dtype).map_or(wide, |narrow| self.call(narrow, &[wide], dtype.size()))
    }

    fn instruction(&mut self, instr: Instr, dtype: DType) -> Forms {
        if let Instr::Bitcast(a) = instr {
            return Forms { stored: Some(self.stored(a)), wide: None };
        }
        match self.in_lanes(instr, dtype) {
            Some(wide) if dtype == DType::Bool => Forms { stored: None, wide: Some(wide) },
            Some(wide) => Forms { stored: Some(self.narrowed(wide, dtype)), wide: None },
            None => {
                let inputs: Vec<_> = instr.operands().map(|reg| self.stored(reg)).collect();
                let from = instr.operands().next().map_or(dtype, |reg| self.dtype(reg));
                self.cost += EVALUATOR_COST;
                Forms {
                    stored: Some(self.emit(Action::Evaluate(instr, from, dtype), &inputs, dtype.size())),
                    wide: None,
                }
            }
        }
    }

    /// The step that gives the result in its lane type, not yet rounded, unless there is no routine for it.
    fn in_lanes(&mut self, instr: Instr, dtype: DType) -> Option<usize> {
        if let (Instr::Binary(Binary::Pow, base, exponent), DType::F32) = (instr, dtype)
            && let Instr::Const(exponent) = self.instrs[exponent.index()].0
            && let Some(routine) = routines::small_power(exponent.to_f64())
        {
            let base = self.wide(base);
            return Some(self.call(routine, &[base], 4));
        }
        let routine = match instr {
            Instr::Unary(function, a) => {
                let cheap = matches!(function, Unary::Neg | Unary::Abs | Unary::Not | Unary::Round);
                self.cost += if cheap { 0 } else { 4 };
                routines::unary(function, self.dtype(a))?
            }
            Instr::Binary(function, a, _) => {
                self.cost += if matches!(function, Binary::Pow | Binary::Rem | Binary::Mod) { SCALAR_COST } else { 0 };
                routines::binary(function, self.dtype(a))?
            }
            Instr::Select(..) => routines::select(Lane::of(dtype)),
            Instr::Cast(a) => return self.cast(a, dtype),
            Instr::Arg(_) | Instr::Const(_) | Instr::Bitcast(_) => return None,
        };
        let inputs: Vec<_> = instr.operands().map(|reg| self.wide(reg)).collect();
        Some(self.call(routine, &inputs, Lane::of(dtype).size()))
    }

    fn cast(&mut self, a: Reg, to: DType) -> Option<usize> {
        use DType::{BF16, Bool, F16, F64, I32, I64, U64};
        let from = self.dtype(a);
        let (source, target) = (Lane::of(from), Lane::of(to));
        let is_common = |dtype: DType| dtype == Bool || dtype.has_arithmetic();
        let rounds_twice = matches!((from, to), (F64, F16 | BF16)) || to == BF16 && from.is_integer();
        if !is_common(from) || !is_common(to) || rounds_twice || from == U64 && to.is_float() {
            return None;
        }
        if source == Lane::F32 && target == Lane::I32 {
            let [low, high] = [Scalar::lowest(to), Scalar::highest(to)].map(|bound| bound.cast(DType::F32));
            let inputs = [self.wide(a), self.constant(low), self.constant(high)];
            return Some(self.call(routines::TRUNCATE, &inputs, 4));
        }
        // The conversions between lane types saturate only at those types' own bounds.
        if from.is_float() && to.is_integer() && !matches!(to, I32 | I64) {
            return None;
        }
        let wide = self.wide(a);
        let routine = if to == Bool { Some(routines::is_nonzero(source)) } else { routines::convert(source, target) };
        Some(routine.map_or(wide, |routine| self.call(routine, &[wide], target.size())))
    }
}
