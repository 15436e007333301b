//! Looks up what an expression makes of a byte.
//!
//! A model that quantizes around every operator rounds to a byte between all parts of an activation. From the first of those
//! bytes on, there are only 256 cases. A small launch works them out, and the step's kernels read them.

use frit_compiler::View;
use frit_ir::{Binary, DType, Dim, Expr, ExprBuilder, Instr, Op, Reg, Result, Unary};

use super::Lowering;

const ENTRIES: usize = 256;

/// Fewer instructions than this take no longer than a load.
const LEAST_COST: usize = 16;

/// For fewer results than this, the table's launch takes longer than it saves.
const LEAST_RESULTS: usize = 1 << 18;

/// The buffers that a step's kernels may need besides its own and the table.
const SPARE_BUFFERS: usize = 4;

pub struct Table<'a> {
    /// The expression that it stands in.
    pub whole: &'a Expr,
    /// What gives the byte.
    pub key: Expr,
    /// The result for each pattern of the byte's bits.
    pub entries: View,
}

/// What an instruction's value depends on.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Nothing,
    Byte(Reg),
    More,
}

impl<'a> Table<'a> {
    /// Adds the launch that fills a table, if the step's expression gains by one.
    pub fn of(l: &mut Lowering<'a>) -> Result<Option<Self>> {
        let step = l.step;
        let whole = match (&step.op, &step.epilogue) {
            (Op::Map(expr), _) => expr,
            (_, Some(epilogue)) => &epilogue.expr,
            _ => return Ok(None),
        };
        let is_small = Dim::product(&step.outputs[0].shape).is_at_most(&(LEAST_RESULTS - 1).into());
        let has_room = step.views().count() + SPARE_BUFFERS < l.capabilities.buffers;
        let Some(byte) = deciding_byte(whole).filter(|_| has_room && !is_small) else { return Ok(None) };
        let (key, rest) = (part(whole, None, byte)?, part(whole, Some(byte), whole.result())?);
        if cost(&rest).is_none_or(|cost| cost < LEAST_COST) {
            return Ok(None);
        }
        let entries = l.scratch(whole.dtype(), &[ENTRIES.into()]);
        l.for_each("table of a byte's results", (&ENTRIES.into(), 1), |cx, at| {
            let byte = at.cast(DType::U8).bitcast(key.dtype());
            cx.operand(&entries, 1).write_flat(at, &cx.evaluate(&rest, &[vec![byte]], 1));
        })?;
        Ok(Some(Self { whole, key, entries }))
    }
}

/// The earliest byte that alone decides the result.
fn deciding_byte(expr: &Expr) -> Option<Reg> {
    let mut sources = Vec::<Source>::new();
    for (&(instr, dtype), at) in expr.instrs().iter().zip(0..) {
        let own = if matches!(instr, Instr::Arg(_)) { Source::More } else { Source::Nothing };
        let source = instr.operands().map(|reg| sources[reg.index()]).fold(own, |a, b| match (a, b) {
            (Source::Nothing, other) | (other, Source::Nothing) => other,
            _ if a == b => a,
            _ => Source::More,
        });
        let is_new = source == Source::More && matches!(dtype, DType::U8 | DType::I8);
        sources.push(if is_new { Source::Byte(Reg(at)) } else { source });
    }
    if let Source::Byte(byte) = sources[expr.result().index()] { Some(byte) } else { None }
}

/// The instructions that give `result`, with `argument` as the first argument if there is one.
fn part(expr: &Expr, argument: Option<Reg>, result: Reg) -> Result<Expr> {
    let (mut builder, mut regs) = (ExprBuilder::default(), Vec::<Reg>::new());
    for (&(instr, dtype), at) in expr.instrs().iter().zip(0..) {
        let instr = if argument == Some(Reg(at)) { Instr::Arg(0) } else { instr.map_operands(|reg| regs[reg.index()]) };
        regs.push(builder.append(instr, dtype)?);
    }
    Ok(builder.finish(regs[result.index()]))
}

/// About how many instructions it takes. Nothing if it could fail the run for a byte that never occurs.
fn cost(expr: &Expr) -> Option<usize> {
    let own = |&(instr, dtype): &(Instr, DType)| match instr {
        Instr::Binary(Binary::Div | Binary::Rem | Binary::Mod, ..) if dtype.is_integer() => None,
        Instr::Arg(_) | Instr::Const(_) => Some(0),
        Instr::Unary(Unary::Neg | Unary::Abs | Unary::Not | Unary::IsNan | Unary::Round, _) => Some(1),
        Instr::Unary(..) | Instr::Binary(Binary::Pow, ..) => Some(8),
        _ => Some(1),
    };
    expr.instrs().iter().map(own).sum()
}
