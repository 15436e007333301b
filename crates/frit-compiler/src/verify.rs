//! The program verifier. Kernels trust their operands, and anyone can build a [`Program`], so a back end proves here all
//! that they rely on. What depends on sizes is proved at each binding: bounds by [`Program::place`], and aliasing by
//! [`FusionPlanner::check`](crate::plan::MemoryPlanner::check).

use std::cell::LazyCell;

use frit_ir::{Assumptions, Check, Context, DType, Dim, Op, Result, Symbol, TensorType, bail, ensure, infer};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Buffer, Home, Program, Step, Target, Terminal, View};

impl Program {
    /// Fails unless this program and its subprograms are safe to run with `target`'s kernels.
    ///
    /// Every view must have its buffer's element type, no step may write to a weight or an input, and each step must
    /// follow its operator's type rule, in layouts that the target takes. A relation between sizes that a rule needs
    /// and the program does not test is added to its checks.
    pub fn verify(&mut self, target: &dyn Target) -> Result<()> {
        let defined = self.verify_segments()?;
        self.verify_buffers(&defined)?;
        self.verify_views(target)?;
        let key = |check: &Check| (check.left.clone(), check.relation, check.right.clone());
        let mut tested = FxHashSet::default();
        for (segment, steps) in self.segments.iter().enumerate() {
            let mut assumed = Assumptions::default();
            for step in &self.steps[steps.clone()] {
                self.verify_step(step, target, &mut assumed)
                    .map_err(|error| frit_ir::error!(Internal, "{error}"))
                    .context(|| step.label())?;
            }
            tested.extend(self.checks[segment].iter().map(key));
            self.checks[segment].extend(assumed.0.into_iter().filter(|check| tested.insert(key(check))));
        }
        self.steps.iter_mut().flat_map(|step| &mut step.subprograms).try_for_each(|inner| inner.verify(target))
    }

    /// Gives, for each symbol that a step defines, the first segment in which it has its value.
    fn verify_segments(&self) -> Result<FxHashMap<Symbol, usize>> {
        let ends = self
            .segments
            .iter()
            .try_fold(0, |start, steps| (steps.start == start && steps.start <= steps.end).then_some(steps.end));
        let is_whole = !self.segments.is_empty() && ends == Some(self.steps.len());
        ensure!(is_whole && self.checks.len() == self.segments.len(), Internal, "the segments don't cover the steps");
        let mut defined = FxHashMap::default();
        for (segment, steps) in self.segments.iter().enumerate() {
            for position in steps.clone() {
                let (step, is_last) = (&self.steps[position], position + 1 == steps.end);
                for symbol in step.op.defines() {
                    let ends_segment = is_last && segment + 1 < self.segments.len();
                    ensure!(ends_segment, Internal, "{} defines {symbol} inside a segment", step.label());
                    let is_new = defined.insert(symbol.clone(), segment + 1).is_none();
                    ensure!(is_new, Internal, "the size {symbol} is defined twice");
                }
            }
        }
        Ok(defined)
    }

    fn verify_buffers(&self, defined: &FxHashMap<Symbol, usize>) -> Result<()> {
        let holds = |buffer: &Buffer, ty: &TensorType| (buffer.dtype, &buffer.count) == (ty.dtype, &ty.count());
        for (id, buffer) in self.buffers.iter().enumerate() {
            let is_late = |symbol: &Symbol| defined.get(symbol).is_some_and(|&first| first > buffer.segment);
            let is_sized = buffer.segment < self.segments.len() && !buffer.count.any_symbol(is_late);
            ensure!(is_sized, Internal, "the size of #{id} is not known in its segment");
            let is_of = |terminal: Option<&Terminal>| {
                terminal.is_some_and(|terminal| terminal.buffer.0 == id && holds(buffer, &terminal.ty))
            };
            let fits = match &buffer.home {
                Home::Input(position) => buffer.segment == 0 && is_of(self.inputs.get(*position)),
                Home::Output(position) => is_of(self.outputs.get(*position)),
                Home::Weight(weight) => buffer.segment == 0 && buffer.count == weight.ty().count(),
                Home::Arena => true,
            };
            ensure!(fits, Internal, "#{id} differs from the tensor that it holds");
        }
        let home = |terminal: &Terminal| self.buffers.get(terminal.buffer.0).map(|buffer| &buffer.home);
        for (position, input) in self.inputs.iter().enumerate() {
            let is_own = matches!(home(input), Some(&Home::Input(own)) if own == position);
            ensure!(is_own, Internal, "input {:?} has no buffer of its own", input.name);
        }
        for (position, output) in self.outputs.iter().enumerate() {
            let is_own = matches!(home(output), Some(&Home::Output(own)) if own == position);
            ensure!(is_own, Internal, "output {:?} has no buffer of its own", output.name);
        }
        Ok(())
    }

    fn verify_step(&self, step: &Step, target: &dyn Target, assumed: &mut Assumptions) -> Result<()> {
        for view in &step.outputs {
            match self.buffer(view).home {
                Home::Input(_) => bail!(Internal, "it writes to the input {view}"),
                Home::Weight(_) => bail!(Internal, "it writes to the weight {view}"),
                _ => {}
            }
        }
        ensure!(step.subprograms.len() == step.op.subgraphs().count(), Internal, "it has other subprograms");
        verify_types(step, target, assumed)?;

        // Every target takes dense views, and any view in a map.
        let is_plain = |view: &View| matches!(step.op, Op::Map(_)) || *view == View::dense(view.buffer, &view.ty());
        for (position, view) in step.inputs.iter().enumerate() {
            let is_taken = target.reads(&step.op, position, view, self.weight(view).is_some());
            ensure!(is_taken || is_plain(view), Internal, "its kernel can't read {view}");
        }
        for view in &step.outputs {
            ensure!(target.writes(&step.op, view) || is_plain(view), Internal, "its kernel can't write {view}");
        }
        let may_overwrite = |position| self.can_run_in_place(step, position, target);
        ensure!(step.overwrites.is_none_or(may_overwrite), Internal, "it can't run in place");
        Ok(())
    }

    fn verify_views(&self, target: &dyn Target) -> Result<()> {
        for (segment, steps) in self.segments.iter().enumerate() {
            for step in &self.steps[steps.clone()] {
                // The results of a step that defines sizes are stored when the next segment starts.
                let stored_in = segment + usize::from(!step.op.defines().is_empty());
                let mut views =
                    step.reads().map(|view| (view, segment)).chain(step.outputs.iter().map(|view| (view, stored_in)));
                views.try_for_each(|(view, segment)| self.verify_view(view, segment)).context(|| step.label())?;
            }
        }
        // The target may be asked only about views that have buffers.
        let converts = LazyCell::new(|| target.converts_on_access(self));
        for step in &self.steps {
            for view in step.views() {
                let held = self.buffer(view).dtype;
                let wrong =
                    format_args!("{}: {view} is a view of {}, but its buffer holds {held}", step.label(), view.dtype);
                ensure!(held == view.dtype || converts[view.buffer.0], Internal, "{wrong}");
            }
        }
        Ok(())
    }

    fn verify_view(&self, view: &View, segment: usize) -> Result<()> {
        let Some(buffer) = self.buffers.get(view.buffer.0) else { bail!(Internal, "{} is no buffer", view.buffer) };
        ensure!(view.strides.len() == view.rank(), Internal, "a view of {} lacks a stride for each axis", view.buffer);
        ensure!(buffer.segment <= segment, Internal, "{view} has no memory yet");
        let is_mixed = view.dtype == DType::F32 && matches!(buffer.dtype, DType::F16 | DType::BF16);
        let held = match self.weight(view).map(|weight| weight.ty().dtype) {
            Some(dtype) if dtype != view.dtype => dtype,
            _ if is_mixed => view.dtype,
            _ => buffer.dtype,
        };
        ensure!(held == view.dtype, Internal, "{view} is a view of {}, but its buffer holds {held}", view.dtype);
        Ok(())
    }

    /// Whether the one output of `step` can take over the memory of its input at `position`, once that is dead.
    pub(crate) fn can_run_in_place(&self, step: &Step, position: usize, target: &dyn Target) -> bool {
        let (Some(input), [output]) = (step.inputs.get(position), &step.outputs[..]) else { return false };
        let (read, written) = (self.buffer(input), self.buffer(output));
        matches!((&read.home, &written.home), (Home::Arena, Home::Arena))
            && (read.dtype.size(), &read.count, read.segment) == (written.dtype.size(), &written.count, written.segment)
            && (&input.offset, &input.shape, &input.strides) == (&output.offset, &output.shape, &output.strides)
            && step.reads().filter(|view| view.buffer == input.buffer).count() == 1
            && target.overwrites(step, position)
    }
}

/// Runs shape inference on the step's inputs, and compares the result with its outputs.
fn verify_types(step: &Step, target: &dyn Target, assumed: &mut Assumptions) -> Result<()> {
    let types = |views: &[View]| views.iter().map(View::ty).collect::<Vec<_>>();
    let mut results = infer(&step.op, &types(&step.inputs).iter().collect::<Vec<_>>(), assumed)?;
    let mut elementwise = if matches!(step.op, Op::Map(_)) { &step.inputs[..] } else { &[] };
    if let Some(epilogue) = &step.epilogue {
        let is_taken =
            matches!(&results[..], [result] if target.takes_epilogue(&step.op, result.dtype, epilogue.expr.dtype()));
        ensure!(is_taken && target.runs_as_epilogue(&epilogue.expr), Internal, "its kernel can't run its epilogue");
        results.extend(types(&epilogue.operands));
        results = infer(&Op::Map(epilogue.expr.clone()), &results.iter().collect::<Vec<_>>(), assumed)?;
        elementwise = &epilogue.operands;
    }
    ensure!(results.len() == step.outputs.len(), Internal, "it has {} outputs", step.outputs.len());
    for (result, output) in results.iter().zip(&step.outputs) {
        let wrong = format_args!("it gives {result}, which does not fit {output}");
        ensure!(result.dtype == output.dtype && result.rank() == output.rank(), Internal, "{wrong}");
        let equal = |(a, b): (&Dim, &Dim)| assumed.equal(a, b, wrong).map(drop);
        result.shape.iter().zip(&output.shape).try_for_each(equal)?;
        let is_full = elementwise.iter().all(|operand| operand.shape == output.shape);
        ensure!(is_full, Internal, "an elementwise operand differs in shape from {output}");
    }
    Ok(())
}
