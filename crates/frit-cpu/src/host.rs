//! Steps that run on the calling thread, on dense copies of their operands.

use frit_compiler::{Runner as _, View};
use frit_ir::{DType, Expr, Limits, Op, Result, Sizes, Tensor, byte_size, ensure, error, eval};
use frit_simd::{Launch, Layout, Map};

use crate::binding::resolve;
use crate::out_of_memory;
use crate::runner::Runner;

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
        let inputs: Vec<_> = step.reads().map(|view| self.read(view, limits)).collect::<Result<_>>()?;
        let (children, left) = (&mut self.children[position], &limits.holding(held));
        let call = |child: &mut Result<Self>, inputs: &[Tensor], outer: &Sizes| {
            let child = child.as_mut().map_err(|error| error.clone())?;
            child.enclosing_bytes = held;
            child.call(&|position| (&inputs[position]).into(), child.loaded.program.outputs.len(), outer, limits)
        };
        let Op::Loop { carried, results, .. } = &step.op else {
            return step.run_on_host(inputs, &mut self.sizes, left, |child, inputs, outer| {
                call(&mut children[child], inputs, outer)
            });
        };
        let mut looping = eval::Looping::start(*carried, results, &inputs, left)?;
        while looping.goes_on() {
            let mut spent = looping.iterate(|arguments| call(&mut children[0], arguments, &self.sizes))?;
            let is_steady = (1..=*carried).all(|at| {
                (spent[at].dtype(), spent[at].shape()) == (looping.arguments[at].dtype(), looping.arguments[at].shape())
            });
            if let (Ok(body), true) = (&mut children[0], is_steady && looping.goes_on()) {
                // SAFETY: the body's last run was that iteration, and its carried values have kept their types and shapes.
                unsafe { body.finish_loop(&mut looping, &mut spent, *carried, limits) }?;
            }
        }
        looping.finish(&mut self.sizes)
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
