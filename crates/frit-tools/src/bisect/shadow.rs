//! Runs a compiled program's steps on the plain evaluator.

use frit_compiler::{Home, Placement, Program, Step, View};
use frit_ir::{Limits, Result, Sizes, Tensor, error, eval};

/// The contents of a program's buffers, in their declared types.
#[derive(Clone)]
pub struct Shadow<'a> {
    program: &'a Program,
    buffers: Vec<Option<Tensor>>,
}

impl<'a> Shadow<'a> {
    pub fn new(program: &'a Program, inputs: &[Tensor]) -> Self {
        let input = |home: &Home| if let Home::Input(position) = home { Some(inputs[*position].clone()) } else { None };
        Self { program, buffers: program.buffers.iter().map(|buffer| input(&buffer.home)).collect() }
    }

    /// Computes the weights that `step` is the first to read, and shares them with `twin`.
    pub fn load_weights(&mut self, twin: &mut Self, step: &Step, limits: &Limits) -> Result<()> {
        for view in step.reads() {
            if let (Some(weight), None) = (self.program.weight(view), &self.buffers[view.buffer.0]) {
                self.buffers[view.buffer.0] = eval::evaluate(&weight.graph()?, &[], limits)?.pop();
                twin.buffers[view.buffer.0].clone_from(&self.buffers[view.buffer.0]);
            }
        }
        Ok(())
    }

    pub fn forget(&mut self, view: &View) {
        self.buffers[view.buffer.0] = None;
    }

    /// Dense copies of what `step` reads.
    pub fn operands(&self, step: &Step, sizes: &Sizes, limits: &Limits) -> Result<Vec<Tensor>> {
        step.reads().map(|view| self.read(view, sizes, limits)).collect()
    }

    fn read(&self, view: &View, sizes: &Sizes, limits: &Limits) -> Result<Tensor> {
        let placement = self.program.place(view, sizes)?;
        let Some(buffer) = self.buffers[view.buffer.0].as_ref().filter(|_| !placement.span.is_empty()) else {
            return Tensor::zeros(view.dtype, &placement.shape, limits);
        };
        if view.is_dense() && placement.span.len() == buffer.count() {
            return buffer.reshaped(&placement.shape);
        }
        let mut dense = Tensor::zeros(view.dtype, &placement.shape, limits)?;
        let size = view.dtype.size();
        for (element, at) in dense.bytes_mut()?.chunks_exact_mut(size).zip(positions(&placement)) {
            element.copy_from_slice(&buffer.bytes()[at * size..][..size]);
        }
        Ok(dense)
    }

    /// Stores the results of `step`, which have the types of its outputs.
    pub fn store(&mut self, step: &Step, results: &[Tensor], sizes: &Sizes, limits: &Limits) -> Result<()> {
        for (view, result) in step.outputs.iter().zip(results) {
            let (placement, count) =
                (self.program.place(view, sizes)?, sizes.length(&self.program.buffer(view).count)?);
            let slot = &mut self.buffers[view.buffer.0];
            if view.is_dense() && result.count() == count {
                *slot = Some(result.clone());
                continue;
            }
            let buffer = slot.take().map_or_else(|| Tensor::zeros(view.dtype, &[count], limits), Ok)?;
            let (bytes, size) = (slot.insert(buffer).bytes_mut()?, view.dtype.size());
            for (element, at) in result.bytes().chunks_exact(size).zip(positions(&placement)) {
                bytes[at * size..][..size].copy_from_slice(element);
            }
        }
        Ok(())
    }
}

/// The results of `step`. The symbols that it defines get their values in `sizes`.
pub fn evaluate(step: &Step, operands: Vec<Tensor>, sizes: &mut Sizes, limits: &Limits) -> Result<Vec<Tensor>> {
    step.run_on_host(operands, sizes, limits, |position, inputs, outer| {
        let graph = step.op.subgraphs().nth(position).ok_or_else(|| error!(Internal, "a subgraph is missing"))?;
        eval::evaluate_nested(graph, inputs, outer, limits)
    })
}

/// Where a view's elements lie in its buffer, in row-major order and without end.
fn positions(Placement { offset, shape, strides, .. }: &Placement) -> impl Iterator<Item = usize> {
    let (mut index, mut at) = (vec![0; shape.len()], *offset as isize);
    std::iter::repeat_with(move || {
        let current = at as usize;
        for axis in (0..shape.len()).rev() {
            (index[axis], at) = (index[axis] + 1, at + strides[axis]);
            if index[axis] < shape[axis] {
                break;
            }
            (index[axis], at) = (0, at - strides[axis] * shape[axis] as isize);
        }
        current
    })
}
