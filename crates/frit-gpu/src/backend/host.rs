//! Steps that run on the host, on dense copies of their operands.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use frit_compiler::{DeviceTensor as _, Placement, View};
use frit_ir::{DType, Limits, Result, Tensor, ensure};

use super::{DeviceTensor, Runner};
use crate::Buffer;
use crate::driver::ALIGNMENT;

/// A result of a step that has no kernel, on its way to its place.
pub enum Computed {
    Host(Tensor),
    Device(DeviceTensor),
}

impl Computed {
    /// The elements of `tensor`, where they are.
    pub fn sharing(tensor: &DeviceTensor) -> Result<Self> {
        DeviceTensor::in_buffer(tensor.buffer().clone(), tensor.dtype(), tensor.shape()).map(Self::Device)
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(tensor) => tensor.shape(),
        }
    }
}

/// A view, and the bytes of its buffer that hold it, from and to the edges of words.
struct Window {
    placement: Placement,
    buffer: Buffer,
    /// The type of the elements in the buffer.
    dtype: DType,
    bytes: Range<usize>,
}

impl Window {
    /// Whether its bytes are the view's elements in order, and nothing else.
    fn is_exact(&self) -> bool {
        let (size, count) = (self.dtype.size(), self.placement.shape.iter().product::<usize>());
        self.run() == (0, count) && self.bytes == (self.placement.span.start * size..self.placement.span.end * size)
    }

    /// Those bytes as a buffer, if a kernel could take them for a dense tensor of `dtype`.
    fn as_dense(&self, dtype: DType) -> Option<Buffer> {
        let is_dense = self.dtype == dtype && self.is_exact() && self.bytes.start.is_multiple_of(ALIGNMENT);
        is_dense.then(|| self.buffer.slice(self.bytes.start, self.bytes.len()).ok()).flatten()
    }

    /// The first of the last axes that are dense, and the elements that those hold.
    fn run(&self) -> (usize, usize) {
        let Placement { shape, strides, .. } = &self.placement;
        let (mut axis, mut count) = (shape.len(), 1);
        while axis > 0 && (shape[axis - 1] == 1 || strides[axis - 1] == count as isize) {
            (axis, count) = (axis - 1, count * shape[axis - 1]);
        }
        (axis, count)
    }

    fn fetch(&self, limits: &Limits) -> Result<Tensor> {
        let mut bytes = Tensor::zeros(DType::U8, &[self.bytes.len()], limits)?;
        self.buffer.read(self.bytes.start, bytes.bytes_mut()?).map(|()| bytes)
    }

    /// Calls `visit` with the bytes of each dense run: those in the window, and those in a dense copy.
    fn for_each_run(&self, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let (Placement { offset, shape, strides, .. }, (axes, count)) = (&self.placement, self.run());
        let (size, length) = (self.dtype.size(), count * self.dtype.size());
        for run in 0..shape[..axes].iter().product() {
            let (mut rest, mut start) = (run, *offset as isize);
            for axis in (0..axes).rev() {
                (start, rest) = (start + (rest % shape[axis]) as isize * strides[axis], rest / shape[axis]);
            }
            let start = start as usize * size - self.bytes.start;
            visit(start..start + length, run * length..(run + 1) * length);
        }
    }
}

impl Runner {
    /// Computes the results of the step at `position`, and the symbols that it defines.
    pub(super) fn run_on_host(&mut self, position: usize, limits: &Limits) -> Result<Vec<Computed>> {
        let start = Instant::now();
        let results = self.run_control(position, limits)?.map_or_else(|| self.evaluate(position, limits), Ok);
        self.times.iter_mut().for_each(|times| times[position] += start.elapsed().as_secs_f64());
        results
    }

    fn evaluate(&mut self, position: usize, limits: &Limits) -> Result<Vec<Computed>> {
        let loaded = Arc::clone(&self.loaded);
        let step = &loaded.program.steps[position];
        step.warn_if_costly("the GPU", &self.sizes);
        let inputs = step.reads().map(|view| self.read(view, limits)).collect::<Result<_>>()?;
        let children = &mut self.children[position];
        let results = step.run_on_host(inputs, &mut self.sizes, limits, |child, inputs, outer| {
            let outputs = children[child].loaded.program.outputs.len();
            frit_compiler::Runner::call(&mut children[child], &|at| (&inputs[at]).into(), outputs, outer, limits)
        });
        Ok(results?.into_iter().map(Computed::Host).collect())
    }

    fn window(&self, view: &View) -> Result<Window> {
        let (placement, buffer) = (self.loaded.program.place(view, &self.sizes)?, self.buffer(view.buffer.0)?);
        let (dtype, span) = (self.loaded.program.buffer(view).dtype, &placement.span);
        let bytes =
            span.start * dtype.size() / 4 * 4..(span.end * dtype.size()).next_multiple_of(4).min(buffer.bytes());
        Ok(Window { placement, buffer, dtype, bytes })
    }

    /// A view as a dense tensor on the device: where it is if it can be, and otherwise by way of the host.
    pub(super) fn operand(&self, view: &View, limits: &Limits) -> Result<DeviceTensor> {
        let window = self.window(view)?;
        let buffer = match window.as_dense(view.dtype) {
            Some(buffer) => buffer,
            None => self.loaded.gpu.upload(self.read(view, limits)?.bytes())?,
        };
        DeviceTensor::in_buffer(buffer, view.dtype, &window.placement.shape)
    }

    pub(super) fn read(&self, view: &View, limits: &Limits) -> Result<Tensor> {
        let window = self.window(view)?;
        if let Some(original) = self.loaded.weights[view.buffer.0].as_ref().and_then(|weight| weight.original.as_ref())
        {
            return Tensor::from_bytes(view.dtype, &window.placement.shape, &original.bytes()[window.placement.span]);
        }
        let mut tensor = Tensor::zeros(window.dtype, &window.placement.shape, limits)?;
        if window.is_exact() {
            window.buffer.read(window.bytes.start, tensor.bytes_mut()?)?;
        } else if tensor.count() > 0 {
            let (fetched, dense) = (window.fetch(limits)?, tensor.bytes_mut()?);
            window.for_each_run(|from, to| dense[to].copy_from_slice(&fetched.bytes()[from]));
        }
        if window.dtype == view.dtype { Ok(tensor) } else { tensor.cast(view.dtype, limits) }
    }

    /// Stores the results of the step at `position` in its outputs.
    pub(super) fn write_results(&self, position: usize, results: &[Computed], limits: &Limits) -> Result<()> {
        for (view, result) in self.loaded.program.steps[position].outputs.iter().zip(results) {
            let (window, mut fetched) = (self.window(view)?, Tensor::scalar(false));
            let tensor = match (result, window.as_dense(view.dtype)) {
                (Computed::Host(tensor), _) => tensor,
                (Computed::Device(tensor), Some(place)) => {
                    place.copy_from(tensor.buffer())?;
                    continue;
                }
                (Computed::Device(tensor), None) => tensor.read(&mut fetched, limits).map(|()| &fetched)?,
            };
            let fits = tensor.dtype() == view.dtype && tensor.shape() == window.placement.shape;
            ensure!(fits, Internal, "{tensor:?} does not fit {view}");
            let tensor = if window.dtype == view.dtype { tensor.clone() } else { tensor.cast(window.dtype, limits)? };
            if window.is_exact() {
                window.buffer.write(window.bytes.start, tensor.bytes())?;
            } else if tensor.count() > 0 {
                let mut fetched = window.fetch(limits)?;
                let bytes = fetched.bytes_mut()?;
                window.for_each_run(|to, from| bytes[to].copy_from_slice(&tensor.bytes()[from]));
                window.buffer.write(window.bytes.start, bytes)?;
            }
        }
        Ok(())
    }
}
