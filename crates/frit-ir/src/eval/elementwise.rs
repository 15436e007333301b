//! Runs an expression over broadcast operands, one instruction at a time on a block of elements.

use half::{bf16, f16};

use super::functions::{typed_binary, typed_unary};
use super::walk::{Clock, Rows, repeating_strides};
use super::wide::{Reader, Writer, scratch};
use crate::{Binary, DType, Expr, Instr, Reg, Result, Scalar, Tensor};

const BLOCK: usize = 256;

pub(super) fn map(expr: &Expr, inputs: &[Tensor], out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let views: Vec<_> = inputs.iter().map(|input| repeating_strides(input.shape())).collect();
    let rows = Rows::new(out.shape(), &views);
    let readers: Vec<_> = inputs.iter().map(Reader::new).collect();
    let mut writer = Writer::new(out)?;
    let width = rows.length.min(BLOCK);
    // Each instruction's results, as bits.
    let mut registers: Vec<u64> = scratch(expr.instrs().len() * width, clock.limits)?;

    rows.for_each(&mut |row, offsets| {
        for start in (0..rows.length).step_by(width) {
            let count = width.min(rows.length - start);
            for (at, &(instr, dtype)) in expr.instrs().iter().enumerate() {
                let (earlier, rest) = registers.split_at_mut(at * width);
                let results = &mut rest[..count];
                if let Instr::Arg(position) = instr {
                    let (reader, first, step) = (readers[position], offsets[position], rows.steps[position]);
                    for (result, column) in results.iter_mut().zip(start as isize..) {
                        *result = reader.bits((first + column * step) as usize);
                    }
                } else {
                    let read = |reg: Reg| (&earlier[reg.index() * width..][..count], expr.instrs()[reg.index()].1);
                    execute(instr, dtype, read, results)?;
                }
            }
            let results = &registers[expr.result().index() * width..][..count];
            results.iter().zip(row * rows.length + start..).for_each(|(&bits, at)| writer.set_bits(at, bits));
            clock.tick(registers.len())?;
        }
        Ok(())
    })
}

/// One instruction that reads no tensor.
fn execute<'a>(instr: Instr, dtype: DType, read: impl Fn(Reg) -> (&'a [u64], DType), out: &mut [u64]) -> Result<()> {
    match instr {
        Instr::Arg(_) => {}
        Instr::Const(value) => out.fill(value.bits()),
        Instr::Bitcast(a) => out.copy_from_slice(read(a).0),
        Instr::Unary(function, a) => {
            let (a, from) = read(a);
            each(a, out, |bits| typed_unary(function, Scalar::from_bits(from, bits)).bits());
        }
        Instr::Cast(a) => cast(read(a), dtype, out),
        Instr::Binary(function, a, b) => binary(function, read(a), read(b).0, out)?,
        Instr::Select(condition, yes, no) => {
            let choices = read(condition).0.iter().zip(read(yes).0).zip(read(no).0);
            out.iter_mut().zip(choices).for_each(|(out, ((&test, &yes), &no))| *out = if test != 0 { yes } else { no });
        }
    }
    Ok(())
}

fn each(a: &[u64], out: &mut [u64], function: impl Fn(u64) -> u64) {
    out.iter_mut().zip(a).for_each(|(out, &a)| *out = function(a));
}

/// The exact casts that large weights go through have loops of their own.
fn cast((a, from): (&[u64], DType), to: DType, out: &mut [u64]) {
    let bits = |value: f32| value.to_bits().into();
    match (from, to) {
        (DType::F16, DType::F32) => each(a, out, |a| bits(f16::from_bits(a as u16).to_f32_const())),
        (DType::BF16, DType::F32) => each(a, out, |a| bits(bf16::from_bits(a as u16).to_f32())),
        (DType::I8, DType::F32) => each(a, out, |a| bits((a as i8).into())),
        (DType::U8 | DType::U4, DType::F32) => each(a, out, |a| bits((a as u8).into())),
        _ => each(a, out, |a| Scalar::from_bits(from, a).cast(to).bits()),
    }
}

/// So has `f32` arithmetic, which rounds as it would through `f64`.
fn binary(function: Binary, (a, dtype): (&[u64], DType), b: &[u64], out: &mut [u64]) -> Result<()> {
    fn singles(a: &[u64], b: &[u64], out: &mut [u64], function: impl Fn(f32, f32) -> f32) {
        for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
            *out = function(f32::from_bits(a as u32), f32::from_bits(b as u32)).to_bits().into();
        }
    }
    match (dtype, function) {
        (DType::F32, Binary::Add) => singles(a, b, out, |a, b| a + b),
        (DType::F32, Binary::Sub) => singles(a, b, out, |a, b| a - b),
        (DType::F32, Binary::Mul) => singles(a, b, out, |a, b| a * b),
        (DType::F32, Binary::Div) => singles(a, b, out, |a, b| a / b),
        _ => {
            for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                *out = typed_binary(function, Scalar::from_bits(dtype, a), Scalar::from_bits(dtype, b))?.bits();
            }
        }
    }
    Ok(())
}
