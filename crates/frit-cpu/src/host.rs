//! Steps that run on the calling thread, on dense copies of their operands.

use frit_compiler::{Inputs, Runner as _, TensorRef, View};
use frit_ir::{DType, Expr, Limits, Op, Result, Sizes, Tensor, byte_size, ensure, error, eval};
use frit_simd::{Launch, Layout, Map};

use crate::binding::resolve;
use crate::out_of_memory;
use crate::runner::Runner;

/// A value that a loop's body only reads. A recurrent layer has all of its projected inputs as one.
enum Capture {
    /// A dense one, where it lies.
    Lent {
        dtype: DType,
        shape: Vec<usize>,
        bytes: *const [u8],
    },
    Copied(Tensor),
}

impl Capture {
    /// # Safety
    /// The buffer that lends it must be alive and unchanged for as long as the result is.
    unsafe fn tensor(&self) -> TensorRef<'_> {
        match self {
            // SAFETY: the bytes lie in that buffer.
            Self::Lent { dtype, shape, bytes } => TensorRef { dtype: *dtype, shape, bytes: unsafe { &**bytes } },
            Self::Copied(tensor) => tensor.into(),
        }
    }
}

/// Runs a subprogram, beside the `held` bytes of the programs around it.
fn call(
    child: &mut Result<Runner>,
    inputs: Inputs<'_, '_>,
    outer: &Sizes,
    held: usize,
    limits: &Limits,
) -> Result<Vec<Tensor>> {
    let child = child.as_mut().map_err(|error| error.clone())?;
    child.enclosing_bytes = held;
    child.call(inputs, child.loaded.program.outputs.len(), outer, limits)
}

impl Runner {
    /// Computes the results of the step at `position`, and the symbols that it defines.
    ///
    /// The run already has `held` bytes, which count toward the memory limit with the copies and the subprograms.
    pub(crate) fn run_on_host(&mut self, position: usize, held: usize, limits: &Limits) -> Result<Vec<Tensor>> {
        let loaded = std::sync::Arc::clone(&self.loaded);
        let step = &loaded.program.steps[position];
        step.warn_if_costly("the CPU", &self.sizes);
        let held = step.reads().try_fold(held, |held, view| {
            byte_size(view.dtype, &self.sizes.shape(&view.shape)?).map(|bytes| held.saturating_add(bytes))
        })?;
        limits.check_memory(held, "the run")?;
        let &Op::Loop { carried, ref results, .. } = &step.op else {
            let inputs: Vec<_> = step.reads().map(|view| self.read(view, limits)).collect::<Result<_>>()?;
            let children = &mut self.children[position];
            return step.run_on_host(inputs, &mut self.sizes, &limits.holding(held), |child, inputs, outer| {
                call(&mut children[child], &|position| (&inputs[position]).into(), outer, held, limits)
            });
        };
        let own = step.inputs.iter().take(2 + carried).map(|view| self.read(view, limits));
        let captures = step.inputs.iter().skip(2 + carried).map(|view| self.capture(view, limits));
        let (own, captures) = (own.collect::<Result<Vec<_>>>()?, captures.collect::<Result<Vec<_>>>()?);
        let (body, left) = (&mut self.children[position][0], &limits.holding(held));
        let mut looping = eval::Looping::start(carried, results, &own, left)?;
        while looping.goes_on() {
            let mut spent = looping.iterate(|arguments| {
                let input = |position: usize| match position.checked_sub(arguments.len()) {
                    None => (&arguments[position]).into(),
                    // SAFETY: this runner's buffers stay as they are while its child runs in memory of its own.
                    Some(capture) => unsafe { captures[capture].tensor() },
                };
                call(body, &input, &self.sizes, held, limits)
            })?;
            let is_steady = (1..=carried).all(|at| {
                (spent[at].dtype(), spent[at].shape()) == (looping.arguments[at].dtype(), looping.arguments[at].shape())
            });
            if let (Ok(body), true) = (&mut *body, is_steady && looping.goes_on()) {
                // SAFETY: the body's last run was that iteration, and its carried values have kept their types and shapes.
                unsafe { body.finish_loop(&mut looping, &mut spent, carried, limits) }?;
            }
        }
        looping.finish(&mut self.sizes)
    }

    fn capture(&self, view: &View, limits: &Limits) -> Result<Capture> {
        let (start, Layout { shape, .. }) = self.locate(view)?;
        let len = byte_size(view.dtype, &shape)?;
        if len == 0 || !view.is_dense() {
            return self.read(view, limits).map(Capture::Copied);
        }
        Ok(Capture::Lent { dtype: view.dtype, shape, bytes: std::ptr::slice_from_raw_parts(start, len) })
    }

    /// Stores the results of the step at `position` in its outputs.
    pub(crate) fn write_results(&self, position: usize, results: &[Tensor]) -> Result<()> {
        for (view, tensor) in self.loaded.program.steps[position].outputs.iter().zip(results) {
            let (start, layout) = self.locate(view)?;
            ensure!(
                tensor.dtype() == view.dtype && tensor.shape() == layout.shape,
                Internal,
                "{tensor:?} does not fit {view}"
            );
            // SAFETY: the tensor is dense and has the view's type and shape, and the view lies in a buffer of this run.
            unsafe {
                self.copy(view.dtype, (tensor.bytes().as_ptr(), &Layout::dense(tensor.shape())), (start, &layout))?
            };
        }
        Ok(())
    }

    fn read(&self, view: &View, limits: &Limits) -> Result<Tensor> {
        let (start, layout) = self.locate(view)?;
        let mut tensor = Tensor::zeros(view.dtype, &layout.shape, limits)?;
        // SAFETY: the view lies in a buffer of this run, and the new tensor is dense and has its type and shape.
        unsafe {
            self.copy(view.dtype, (start, &layout), (tensor.bytes_mut()?.as_mut_ptr(), &Layout::dense(&layout.shape)))?
        };
        Ok(tensor)
    }

    fn locate(&self, view: &View) -> Result<(*mut u8, Layout)> {
        let (offset, layout) = resolve(&self.loaded.program, view, &self.sizes)?;
        Ok((self.bases[view.buffer.0].wrapping_add(offset * view.dtype.size()), layout))
    }

    /// # Safety
    /// Both sides must be tensors of `dtype` with these layouts and one shape, and must not overlap.
    unsafe fn copy(&self, dtype: DType, from: (*const u8, &Layout), to: (*mut u8, &Layout)) -> Result<()> {
        let (count, machine) = (to.1.count(), self.loaded.machine);
        if count == 0 {
            return Ok(());
        }
        if count == 1 || from.1 == to.1 {
            // SAFETY: one side is always dense, so here both are.
            unsafe { to.0.copy_from_nonoverlapping(from.0, count * dtype.size()) };
            return Ok(());
        }
        let kernel =
            Map::new(machine.isa, &Expr::identity(dtype), std::slice::from_ref(from.1), to.1, machine.threads())?;
        let operands = [from.0.cast_mut(), to.0];
        // SAFETY: both operands have the layouts that the kernel was just built for, and are apart.
        let mut launch = unsafe { Launch::new(&kernel, &operands, machine.threads()) }.map_err(out_of_memory)?;
        launch.run().map_err(|fault| error!(Internal, "a copy failed: {fault:?}"))
    }
}
