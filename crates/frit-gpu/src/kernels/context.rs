//! What a template writes one kernel with: sizes, indices, and the list of its arguments.

use std::cell::{OnceCell, RefCell};

use frit_compiler::{BufferId, View};
use frit_ir::{DType, Dim};

use super::{Lowering, is_multiple};
use crate::lang::{Builder, Fault, Memory, Value};

pub struct Context<'k> {
    pub k: &'k Builder,
    pub lowering: &'k Lowering<'k>,
    buffers: RefCell<Vec<BufferId>>,
    arguments: RefCell<Vec<Dim>>,
    /// The parameter for each argument.
    parameters: RefCell<Vec<Value<'k>>>,
    /// The step's table, once the kernel has read it.
    pub table: OnceCell<Memory<'k>>,
}

impl<'k> Context<'k> {
    pub fn new(k: &'k Builder, lowering: &'k Lowering<'k>) -> Self {
        let (buffers, arguments, parameters, table) = Default::default();
        Self { k, lowering, buffers, arguments, parameters, table }
    }

    pub fn arguments(&self) -> (Vec<BufferId>, Vec<Dim>) {
        (self.buffers.take(), self.arguments.take())
    }

    /// A size as a `u32`. A negative one wraps, which makes it right in sums and products.
    pub fn size(&self, dim: &Dim) -> Value<'k> {
        match dim.as_const().and_then(|value| i32::try_from(value).ok()) {
            Some(value) => self.k.constant(value as u32),
            None => self.parameter(dim),
        }
    }

    /// A size as a parameter, even if it is a number, so that kernels which differ only in it are one kernel.
    pub fn parameter(&self, dim: &Dim) -> Value<'k> {
        let (mut arguments, mut parameters) = (self.arguments.borrow_mut(), self.parameters.borrow_mut());
        let position = arguments.iter().position(|other| other == dim).unwrap_or_else(|| {
            arguments.push(dim.clone());
            parameters.push(self.k.parameter(DType::U32));
            parameters.len() - 1
        });
        parameters[position]
    }

    /// A length to divide by, which is 1 where it would be 0.
    pub fn divisor(&self, dim: &Dim) -> Value<'k> {
        self.size(&dim.maximum(1))
    }

    /// Waits for the launches before this one, which may overlap it up to here. Every thread must pass this before it
    /// touches any buffer but a weight. A kernel that does not call it waits at its start.
    pub fn await_earlier_launches(&self) {
        if self.lowering.capabilities.architecture >= 90 {
            self.k.await_earlier_launches();
        }
    }

    /// The buffer that `view` points into, as elements of `dtype`.
    pub fn memory(&self, view: &View, dtype: DType, lanes: usize) -> Memory<'k> {
        self.buffers.borrow_mut().push(view.buffer);
        self.k.buffer(dtype, lanes)
    }

    /// The coordinates of the row-major position `flat` in `shape`. The first is not wrapped.
    pub fn unravel(&self, mut flat: Value<'k>, shape: &[Dim]) -> Vec<Value<'k>> {
        let mut coordinates = vec![flat; shape.len()];
        for axis in (1..shape.len()).rev() {
            let length = self.divisor(&shape[axis]);
            (coordinates[axis], flat) = (flat % length, flat / length);
            coordinates[0] = flat;
        }
        coordinates
    }

    /// [`Context::unravel`] for a rank that is known.
    pub fn split<const N: usize>(&self, flat: Value<'k>, shape: [&Dim; N]) -> [Value<'k>; N] {
        let coordinates = self.unravel(flat, &shape.map(Dim::clone));
        std::array::from_fn(|axis| if *shape[axis] == 1 { self.k.index(0) } else { coordinates[axis] })
    }

    /// Whether `position` is below `length`, given that it lies in one of the tiles of this size that cover `length`.
    pub fn is_inside(&self, position: Value<'k>, length: &Dim, tile: usize) -> Value<'k> {
        if is_multiple(length, tile) { self.k.constant(true) } else { position.lt(self.size(length)) }
    }

    /// The place on an axis that an index from the data means. If it has none, the thread records a fault and ends.
    pub fn checked_index(&self, index: Value<'k>, length: &Dim) -> Value<'k> {
        let (position, is_valid) = self.wrapped_index(index, length);
        self.require(is_valid, Fault::Index, index, self.size(length));
        position
    }

    /// The place on an axis that an index from the data means, and whether it has one.
    pub fn wrapped_index(&self, index: Value<'k>, length: &Dim) -> (Value<'k>, Value<'k>) {
        let bound = self.size(length).cast(index.dtype());
        let position = index.lt(0).select(index + bound, index);
        (position.cast(DType::U32), position.ge(0) & position.lt(bound))
    }

    /// Records a fault and ends the thread, unless `condition` holds.
    pub fn require(&self, condition: Value<'k>, fault: Fault, value: Value<'k>, bound: Value<'k>) {
        self.k.when(!condition, || {
            self.k.fault(fault, value, bound);
            self.k.return_if(self.k.constant(true));
        });
    }
}
