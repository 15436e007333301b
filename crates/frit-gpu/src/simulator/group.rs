//! The state of one workgroup, and what its threads each do by themselves.

use frit_ir::{Binary, DType, Result, Scalar, ensure, eval};
use rustc_hash::FxHashMap;

use super::bulk::Barrier;
use super::matrix::Pending;
use super::memory::{OFFSET_BITS, Shared, in_buffer};
use crate::driver::Command;
use crate::lang::{Atomic, Fragment, Function, Kernel, Place, Statement, Term, WARP};

pub struct Group<'a> {
    pub kernel: &'a Kernel,
    pub command: &'a Command,
    position: u32,
    /// Whether a float that is infinite or NaN is an error.
    is_fast_math: bool,
    /// For each local, its bits in each thread.
    registers: Vec<u64>,
    pub has_returned: Vec<bool>,
    pub shared: Shared,
    pub pending: Pending,
    /// Each warp's cooperative matrices.
    pub fragments: FxHashMap<(usize, Fragment), Vec<f32>>,
    /// The mbarriers, by their addresses.
    pub barriers: FxHashMap<u64, Barrier>,
}

pub fn run(kernel: &Kernel, command: &Command, position: u32, is_fast_math: bool) -> Result<()> {
    let threads = kernel.threads();
    let mut group = Group {
        kernel,
        command,
        position,
        is_fast_math,
        registers: vec![0; kernel.locals.len() * threads],
        has_returned: vec![false; threads],
        shared: Shared::new(kernel.interface.shared_words + kernel.interface.board_floats),
        pending: Pending::new(threads),
        fragments: FxHashMap::default(),
        barriers: FxHashMap::default(),
    };
    super::strand::run(&mut group)
}

impl Group<'_> {
    pub fn get(&self, term: Term, thread: usize) -> u64 {
        match term {
            Term::Constant(value) => value.bits(),
            Term::Local(local) => self.registers[local * self.has_returned.len() + thread],
            Term::Parameter(position) => self.command.parameters[position].into(),
            Term::Thread => thread as u64,
            Term::Group => self.position.into(),
        }
    }

    pub fn set(&mut self, local: usize, thread: usize, bits: u64) {
        self.registers[local * self.has_returned.len() + thread] = bits;
    }

    /// Runs a statement that does not change which threads are active.
    pub fn alone(&mut self, statement: &Statement, thread: usize) -> Result<()> {
        match statement {
            Statement::Let { result, function, args } => {
                let bits = self.call(*function, self.kernel.locals[*result], args, thread)?;
                self.set(*result, thread, bits);
            }
            Statement::Declare { variable, initial: value } | Statement::Assign { variable, value } => {
                self.set(*variable, thread, self.get(*value, thread));
            }
            Statement::Load { results, place } => {
                for (word, &result) in results.iter().enumerate() {
                    let value = self.exchange(*place, word, thread, None)?;
                    self.set(result, thread, value.into());
                }
            }
            Statement::ReadBoard { result, index } => {
                let word = self.kernel.interface.shared_words + self.get(*index, thread) as usize;
                let bits = self.shared.read(thread / WARP, word)?;
                self.set(*result, thread, bits.into());
            }
            Statement::Store { place, words } => {
                for (word, &value) in words.iter().enumerate() {
                    self.exchange(*place, word, thread, Some(self.get(value, thread) as u32))?;
                }
            }
            Statement::Atomic { result, operation, place, value } => {
                let (old, value) = (self.exchange(*place, 0, thread, None)?, self.get(*value, thread) as u32);
                let new = match operation {
                    Atomic::Add => old.wrapping_add(value),
                    Atomic::Max => old.max(value),
                };
                self.exchange(*place, 0, thread, Some(new))?;
                self.set(*result, thread, old.into());
            }
            _ => {}
        }
        Ok(())
    }

    fn address(&self, buffer: usize, index: u64) -> u64 {
        ((buffer as u64) << OFFSET_BITS) + index * self.kernel.interface.buffers[buffer].bytes as u64
    }

    /// Reads a word of an access, or writes it if there is a new value.
    fn exchange(&mut self, place: Place, word: usize, thread: usize, new: Option<u32>) -> Result<u32> {
        let index = self.get(place.index, thread);
        let Some(buffer) = place.buffer else {
            let (warp, index) = (thread / WARP, index as usize + word);
            return match new {
                Some(new) => self.shared.write(warp, index, new).map(|()| new),
                None => self.shared.read(warp, index),
            };
        };
        let size = self.kernel.interface.buffers[buffer].bytes.min(4);
        in_buffer(&self.command.buffers, self.address(buffer, index) + 4 * word as u64, size, |bytes| {
            if let Some(new) = new {
                bytes.copy_from_slice(&new.to_le_bytes()[..size]);
            }
            bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))
        })
    }

    fn call(&self, function: Function, to: DType, args: &[Term], thread: usize) -> Result<u64> {
        let bits = |position: usize| self.get(args[position], thread);
        let arg = |position: usize| Scalar::from_bits(self.kernel.dtype(args[position]), bits(position));
        let (float, rounded) = (|position| arg(position).to_f64(), |value| Scalar::from_f64(to, value).bits());
        let packed = |dtype| arg(0).cast(dtype).bits() | arg(1).cast(dtype).bits() << 16;
        let is_finite = |position| !arg(position).dtype().is_float() || float(position).is_finite();
        let is_allowed = !self.is_fast_math || (0..args.len()).all(is_finite);
        ensure!(is_allowed, Device, "{function:?} is given a float that is not finite");
        Ok(match function {
            Function::Unary(function) => eval::unary(function, arg(0))?.bits(),
            Function::Binary(Binary::Min) if to.is_float() => rounded(float(0).min(float(1))),
            Function::Binary(Binary::Max) if to.is_float() => rounded(float(0).max(float(1))),
            Function::Binary(shift @ (Binary::Shl | Binary::Shr)) => {
                eval::binary(shift, arg(0), arg(1).cast(to))?.bits()
            }
            Function::Binary(function) => eval::binary(function, arg(0), arg(1))?.bits(),
            Function::Select => bits(if bits(0) != 0 { 1 } else { 2 }),
            Function::Fma => rounded(float(0).mul_add(float(1), float(2))),
            Function::Quantize => {
                let steps = if args.len() > 3 { f64::from((float(0) / float(3)) as f32) } else { float(0) };
                rounded(steps.max(float(1)).min(float(2)).round_ties_even())
            }
            Function::Convert | Function::ConvertShort => arg(0).cast(to).bits(),
            Function::Bitcast | Function::Read | Function::TensorAddress => bits(0),
            Function::FastExp2 => rounded(float(0).exp2()),
            Function::OverOnePlusExp => rounded(float(0) / (1.0 + float(1).exp())),
            Function::Log1p => rounded(float(0).ln_1p()),
            Function::PackHalves => packed(DType::F16),
            Function::PackBrainFloats => packed(DType::BF16),
            Function::UnpackHalf => Scalar::from_bits(DType::F16, bits(0) & 0xffff).cast(to).bits(),
            Function::ShuffleXor => self.get(args[0], thread ^ bits(1) as usize),
            Function::Address(Some(buffer)) => self.address(buffer, bits(0)),
            Function::Address(None) => 4 * bits(0),
        })
    }
}
