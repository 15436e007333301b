//! What every back end does alike when it binds and runs a program.

use frit_ir::{Context, Limits, Op, Result, Sizes, Tensor, byte_size, ensure, eval};

use crate::{Engine, Program, Step, View};

/// A view at given sizes. The offset and the strides count elements.
#[derive(Clone, Debug)]
pub struct Placement {
    /// Where the first element is.
    pub offset: usize,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The distance between neighbors along each axis.
    pub strides: Vec<isize>,
    /// The elements from the lowest to the highest that it touches.
    pub span: std::ops::Range<usize>,
}

impl Program {
    /// Gives symbols their values from the shapes of the inputs, and of the outputs that hold state. Then checks those
    /// shapes against the declared ones.
    pub fn learn_sizes<'a>(
        &self,
        sizes: &mut Sizes,
        input_shape: &dyn Fn(usize) -> &'a [usize],
        output_shape: &dyn Fn(usize) -> &'a [usize],
    ) -> Result<()> {
        let state = || self.cache_plan.iter().flat_map(|plan| plan.state_outputs());
        let inputs = || {
            let given = self.inputs.iter().enumerate().map(|(position, input)| (input, input_shape(position)));
            given.chain(state().map(|position| (&self.outputs[position], output_shape(position))))
        };
        for (input, shape) in inputs().filter(|(input, shape)| shape.len() == input.ty.rank()) {
            sizes.learn(&input.ty.shape, shape).context(|| format!("input {:?}", input.name))?;
        }
        inputs().try_for_each(|(input, shape)| {
            sizes.check(&input.ty.shape, shape).context(|| format!("input {:?}", input.name))
        })
    }

    /// Tests what must hold before `segment` starts.
    pub fn test_sizes(&self, segment: usize, sizes: &Sizes) -> Result<()> {
        // A check is never ready if the node that would define one of its symbols was dead.
        self.checks[segment].iter().filter(|check| check.is_ready(sizes)).try_for_each(|check| check.test(sizes))
    }

    /// The position and the shape of each output whose size becomes known in `segment`.
    pub fn output_shapes(&self, segment: usize, sizes: &Sizes) -> Result<Vec<(usize, Vec<usize>)>> {
        let known =
            self.outputs.iter().enumerate().filter(|(_, output)| self.buffers[output.buffer.0].segment == segment);
        known.map(|(position, output)| Ok((position, sizes.shape(&output.ty.shape)?))).collect()
    }

    /// Where a view lies at these sizes. Kernels trust it, so it is proved to stay inside its buffer.
    pub fn place(&self, view: &View, sizes: &Sizes) -> Result<Placement> {
        let shape = sizes.shape(&view.shape)?;
        if byte_size(view.dtype, &shape)? == 0 {
            return Ok(Placement { offset: 0, strides: vec![0; shape.len()], shape, span: 0..0 });
        }
        let offset = sizes.value(&view.offset)?;
        let (mut lowest, mut highest) = (i128::from(offset), i128::from(offset));
        let mut strides = Vec::with_capacity(shape.len());
        for (stride, &length) in view.strides.iter().zip(&shape) {
            let stride = sizes.value(stride)?;
            *if stride < 0 { &mut lowest } else { &mut highest } += i128::from(stride) * (length as i128 - 1);
            strides.push(stride as isize);
        }
        let count = sizes.value(&self.buffer(view).count)?;
        ensure!(lowest >= 0 && highest < count.into(), Internal, "the view {view} leaves its buffer, with {sizes}");
        Ok(Placement { offset: offset as usize, shape, strides, span: lowest as usize..highest as usize + 1 })
    }
}

impl Step {
    /// If it has no kernel, whether that is by design.
    pub fn host_engine(&self) -> Engine {
        match self.op {
            Op::ReadSizes(_) | Op::NonZero(_) | Op::If { .. } | Op::Loop { .. } | Op::Custom { .. } => Engine::Host,
            _ => Engine::Fallback,
        }
    }

    /// Logs a fallback that does enough work to show in a run's time.
    pub fn warn_if_costly(&self, device: &str, sizes: &Sizes) {
        const COSTLY: f64 = 4e6;
        let heard = tracing::event_enabled!(tracing::Level::WARN);
        if heard && self.host_engine() == Engine::Fallback && self.flops(sizes) + self.bytes(sizes) >= COSTLY {
            let types: Vec<_> = self.inputs.iter().map(|view| view.dtype.name()).collect();
            tracing::warn!("{device} has no kernel for {} of {}, so it runs slowly", self.op.name(), types.join(", "));
        }
    }

    /// Computes its results, and the symbols that it defines, from dense copies of [what it reads](Step::reads).
    ///
    /// `call` runs the subprogram at a position, on some inputs and within some sizes.
    pub fn run_on_host(
        &self,
        mut inputs: Vec<Tensor>,
        sizes: &mut Sizes,
        limits: &Limits,
        mut call: impl FnMut(usize, &[Tensor], &Sizes) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let operands = inputs.split_off(self.inputs.len());
        let mut results = match &self.op {
            Op::If { results, .. } => eval::run_if(results, &inputs, sizes, |taken, captures, outer| {
                call(usize::from(!taken), captures, outer)
            })?,
            Op::Loop { carried, results, .. } => {
                eval::run_loop(*carried, results, &inputs, sizes, limits, |args, outer| call(0, args, outer))?
            }
            op => eval::evaluate_op(op, &inputs, sizes, limits)?,
        };
        if let Some(epilogue) = &self.epilogue {
            results.extend(operands);
            results = eval::evaluate_op(&Op::Map(epilogue.expr.clone()), &results, sizes, limits)?;
        }
        Ok(results)
    }
}
