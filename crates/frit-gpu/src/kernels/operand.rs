//! Reads and writes a view, several elements at a time, with the widest accesses that its strides allow.

use std::ops::Range;

use frit_compiler::View;
use frit_ir::{DType, Dim, Expr, Instr};

use super::context::Context;
use super::{dividing, fp8};
use crate::lang::{Memory, Value};

/// An element of a view: for some runs of axes, the row-major position in each. Other axes are at zero.
pub type Position<'a, 'k> = &'a [(Range<usize>, Value<'k>)];

/// A view in a kernel. Each access takes `lanes` neighbors along one axis, from a position that is a multiple of that.
pub struct Operand<'a, 'k> {
    cx: &'a Context<'k>,
    pub view: View,
    pub memory: Memory<'k>,
    /// The type that is read and written.
    dtype: DType,
    pub lanes: usize,
    /// The distance between lanes.
    step: Dim,
}

/// The type that kernels hold a `dtype` in. Floats of a byte or less have no arithmetic, and are held as their bits.
pub fn held_as(dtype: DType) -> DType {
    if dtype.is_float() && !dtype.has_arithmetic() { DType::U8 } else { dtype }
}

impl<'k> Context<'k> {
    /// A view that is accessed `lanes` at a time along `axis`.
    pub fn operand_along(&self, view: &View, axis: usize, lanes: usize) -> Operand<'_, 'k> {
        let (storage, dtype) = (held_as(self.lowering.storage(view)), held_as(view.dtype));
        let step = view.strides.get(axis).cloned().unwrap_or(Dim::ZERO);
        let others = view.strides.iter().enumerate().filter(|&(other, _)| other != axis).map(|(_, stride)| stride);
        let widest = if step == 1 { lanes.min(16 / storage.size()) } else { 1 };
        let width = others.chain([&view.offset]).fold(widest, |width, dim| dividing(dim, width));
        Operand { cx: self, view: view.clone(), memory: self.memory(view, storage, width), dtype, lanes, step }
    }

    /// A view that is accessed `lanes` at a time along its last axis.
    pub fn operand(&self, view: &View, lanes: usize) -> Operand<'_, 'k> {
        self.operand_along(view, view.rank().saturating_sub(1), lanes)
    }

    /// The step's result, with its epilogue, written `lanes` at a time along the last axis.
    pub fn output(&self, lanes: usize) -> Output<'_, 'k> {
        self.rearranged_output(lanes, View::clone)
    }

    /// [`Context::output`] with the axes that `rearrange` gives it.
    pub fn rearranged_output(&self, lanes: usize, rearrange: impl Fn(&View) -> View) -> Output<'_, 'k> {
        let step = self.lowering.step;
        let operands = step.epilogue.iter().flat_map(|epilogue| &epilogue.operands);
        Output {
            operands: operands.map(|view| self.operand(&rearrange(view), lanes)).collect(),
            expr: step.epilogue.as_ref().map(|epilogue| &epilogue.expr),
            target: self.operand(&rearrange(&step.outputs[0]), lanes),
        }
    }

    /// `expr` for each lane of its arguments.
    pub fn evaluate(&self, expr: &Expr, args: &[Vec<Value<'k>>], lanes: usize) -> Vec<Value<'k>> {
        if *expr == Expr::identity(expr.dtype()) {
            return args[0].clone();
        }
        if let Some(table) = self.lowering.table.filter(|table| table.whole == expr) {
            let entries = self.table.get_or_init(|| self.memory(&table.entries, held_as(expr.dtype()), 1));
            let keys = self.evaluate(&table.key, args, lanes).into_iter();
            return keys.map(|key| entries.get(key.cast(DType::U8).cast(DType::U32))).collect();
        }
        // Each layer of a quantized model has its own scales. As parameters, they let the layers share their kernels.
        let is_quantized = expr.instrs().iter().any(|(_, dtype)| dtype.bits() == 8);
        let special = |(instr, dtype), values: &[Value<'k>]| match instr {
            Instr::Const(number) if is_quantized && dtype == DType::F32 && number.to_f64() != 0.0 => {
                Some(self.parameter(&(number.bits() as i64).into()).bitcast(DType::F32))
            }
            _ => fp8::instruction(self, expr, (instr, dtype), values),
        };
        (0..lanes).map(|lane| self.k.expression_with(expr, |position| args[position][lane], special)).collect()
    }
}

impl<'k> Operand<'_, 'k> {
    /// Zero, in the type that is read.
    pub fn zero(&self) -> Value<'k> {
        self.cx.k.index(0).cast(self.dtype)
    }

    /// Where the element at `position` is in the buffer.
    pub fn locate(&self, position: Position<'_, 'k>) -> Value<'k> {
        // Slices of one tensor, and parts of one concatenation, then share a kernel.
        let start = if self.view.offset == 0 { self.cx.k.index(0) } else { self.cx.parameter(&self.view.offset) };
        position.iter().fold(start, |offset, (axes, flat)| offset + self.distance(axes.clone(), *flat))
    }

    /// How far the row-major position `flat` in `axes` is from their start. Axes that follow on in memory count as one.
    pub fn distance(&self, axes: Range<usize>, flat: Value<'k>) -> Value<'k> {
        let (mut lengths, mut strides) = (Vec::<Dim>::new(), Vec::<&Dim>::new());
        for axis in axes.filter(|&axis| self.view.shape[axis] != 1) {
            let (length, stride) = (&self.view.shape[axis], &self.view.strides[axis]);
            match lengths.last_mut().zip(strides.last_mut()) {
                Some((outer, spacing)) if **spacing == stride * length => {
                    (*outer, *spacing) = (&*outer * length, stride)
                }
                _ => {
                    lengths.push(length.clone());
                    strides.push(stride);
                }
            }
        }
        let terms = self.cx.unravel(flat, &lengths).into_iter().zip(strides);
        terms.fold(self.cx.k.index(0), |sum, (coordinate, stride)| sum + coordinate * self.cx.size(stride))
    }

    /// The lanes that start at this place in the buffer.
    pub fn load(&self, offset: Value<'k>) -> Vec<Value<'k>> {
        self.load_or_first(offset, self.cx.k.constant(true))
    }

    /// [`Operand::load`] where `is_inside`, and elsewhere whatever the buffer starts with, which needs no branch.
    pub fn load_or_first(&self, offset: Value<'k>, is_inside: Value<'k>) -> Vec<Value<'k>> {
        let (width, step) = (self.memory.lanes(), self.cx.size(&self.step));
        let accesses = if self.step == 0 { 1 } else { self.lanes / width };
        let values = (0..accesses).flat_map(|at| self.memory.load(is_inside.select(offset / width + step * at, 0)));
        values.map(|value| value.cast(self.dtype)).collect::<Vec<_>>().repeat(self.lanes / (accesses * width))
    }

    /// The registers that [`Operand::fetch`] fills, if one access holds all lanes.
    fn words(&self) -> Option<usize> {
        (self.step == 1 && self.memory.lanes() == self.lanes)
            .then(|| (self.lanes * self.memory.dtype().size()).div_ceil(4))
    }

    /// The lanes that start at `position`, as they are stored.
    fn fetch(&self, position: Position<'_, 'k>) -> Vec<Value<'k>> {
        self.memory.load_words(self.locate(position) / self.lanes)
    }

    /// Writes the lanes that start at this place in the buffer, cast to the view's type.
    pub fn store(&self, offset: Value<'k>, values: &[Value<'k>]) {
        let (width, step) = (self.memory.lanes(), self.cx.size(&self.step));
        let values: Vec<_> = values.iter().map(|value| value.cast(self.dtype)).collect();
        values.chunks(width).enumerate().for_each(|(at, lanes)| self.memory.store(offset / width + step * at, lanes));
    }

    /// The lanes that start at `position`.
    pub fn read(&self, position: Position<'_, 'k>) -> Vec<Value<'k>> {
        self.load(self.locate(position))
    }

    /// Writes the lanes that start at `position`.
    pub fn write(&self, position: Position<'_, 'k>, values: &[Value<'k>]) {
        self.store(self.locate(position), values);
    }

    /// The lanes that start at a row-major position in the whole view.
    pub fn read_flat(&self, flat: Value<'k>) -> Vec<Value<'k>> {
        self.read(&[(0..self.view.rank(), flat)])
    }

    /// The element at a row-major position in the whole view.
    pub fn get(&self, flat: Value<'k>) -> Value<'k> {
        self.read_flat(flat)[0]
    }

    /// Writes the lanes that start at a row-major position in the whole view.
    pub fn write_flat(&self, flat: Value<'k>, values: &[Value<'k>]) {
        self.write(&[(0..self.view.rank(), flat)], values);
    }
}

/// For each of an epilogue's operands, its lanes if they have been read.
pub type Ahead<'k> = Vec<Option<Vec<Value<'k>>>>;

/// A step's result, and what happens to it on its way to memory.
pub struct Output<'a, 'k> {
    expr: Option<&'k Expr>,
    operands: Vec<Operand<'a, 'k>>,
    target: Operand<'a, 'k>,
}

impl<'k> Output<'_, 'k> {
    /// Applies the epilogue to the lanes that start at `position`, and writes them.
    pub fn write(&self, position: Position<'_, 'k>, values: &[Value<'k>]) {
        self.write_with(position, values, &[]);
    }

    /// For each of the epilogue's operands that `is_wanted`, the lanes that start at `position`.
    pub fn read_ahead(&self, position: Position<'_, 'k>, is_wanted: impl Fn(&View) -> bool) -> Ahead<'k> {
        self.operands.iter().map(|operand| is_wanted(&operand.view).then(|| operand.read(position))).collect()
    }

    /// The position of an operand that is no smaller than the result, and the registers that its lanes take as they are stored.
    pub fn residual(&self) -> Option<(usize, usize)> {
        let is_whole =
            |view: &View| view.shape.iter().zip(&view.strides).all(|(length, stride)| *length == 1 || *stride != 0);
        self.operands
            .iter()
            .enumerate()
            .find_map(|(at, operand)| Some((at, operand.words().filter(|_| is_whole(&operand.view))?)))
    }

    /// Starts reading the lanes of a [`Output::residual`]. They are only widened by the function that this gives.
    pub fn fetch(&self, residual: usize, position: Position<'_, 'k>) -> impl FnOnce() -> Ahead<'k> + use<'k> {
        let (memory, dtype, words) =
            (self.operands[residual].memory, self.operands[residual].dtype, self.operands[residual].fetch(position));
        move || {
            let mut ahead = vec![None; residual];
            ahead.push(Some(memory.unpack(&words).into_iter().map(|value| value.cast(dtype)).collect()));
            ahead
        }
    }

    /// [`Output::write`], where some operands have been read already.
    pub fn write_with(&self, position: Position<'_, 'k>, values: &[Value<'k>], ahead: &[Option<Vec<Value<'k>>>]) {
        let Some(expr) = self.expr else { return self.target.write(position, values) };
        let read = |at: usize| ahead.get(at).cloned().flatten().unwrap_or_else(|| self.operands[at].read(position));
        let args: Vec<_> = [values.to_vec()].into_iter().chain((0..self.operands.len()).map(read)).collect();
        self.target.write(position, &self.target.cx.evaluate(expr, &args, values.len()));
    }

    /// [`Output::write`] at a row-major position in the whole result.
    pub fn write_flat(&self, flat: Value<'k>, values: &[Value<'k>]) {
        self.write(&[(0..self.target.view.rank(), flat)], values);
    }
}
