//! Runs a depthwise convolution and the pointwise ones around it a line of the image at a time.
//!
//! The tensors between them are the widest of a mobile network, and this way they never leave a thread's cache. A task takes
//! consecutive lines of the result. It keeps the lines that its next window shares with the last, so only those at the border
//! between two tasks are computed twice.

use std::ops::Range;

use frit_compiler::{Home, Program, Step, View};
use frit_ir::{Dim, Op, Result};
use frit_simd::cache::l2_bytes;
use frit_simd::{Buffer, Fault, Kernel, Layout, Task, ThreadPool};

use super::members::{Members, Tiling};
use super::memory::Operands;
use super::{Finder, row_stride};
use crate::Machine;
use crate::binding::Resolved;
use crate::loaded::Method;
use crate::ops::Bound;

/// With fewer channels, or fewer pixels in a line, a line is too little work for a call of each kernel.
const LEAST_CHANNELS: usize = 16;
const LEAST_WIDTH: usize = 24;
/// Up to so many bytes for each thread, the tensors would stay in the last-level cache, and whole steps are as fast.
const CACHED_BYTES: usize = 4 << 20;
/// Spare tasks let the other threads help one that is late.
const TASKS_PER_THREAD: usize = 4;
/// The fewest lines of a task for each that it shares with the one before.
const LINES_PER_SHARED: usize = 6;

/// A depthwise step, with one neighbor or both.
#[derive(Clone, Debug)]
pub struct Block {
    pub steps: Range<usize>,
    /// The position of the depthwise one.
    window: usize,
}

/// The blocks that a program has at any sizes, in order.
pub fn blocks(program: &Program, methods: &[Method]) -> Vec<Block> {
    let (steps, lifetimes) = (&program.steps, frit_compiler::plan::lifetimes(program));
    let holds_weights = |at: usize| matches!(methods.get(at), Some(Method::Kernel(kernel)) if kernel.holds(1));
    let is_pointwise = |at: usize| {
        holds_weights(at) && matches!(steps[at].op, Op::MatMul | Op::Int8MatMul) && steps[at].outputs[0].rank() == 2
    };
    // Whether a step's result is the next one's input, pixel for pixel, and nothing else.
    let passes_on = |at: usize| {
        let (made, taken) = (&steps[at].outputs[0], &steps[at + 1].inputs[0]);
        let uses = steps[at..at + 2].iter().flat_map(Step::views).filter(|view| view.buffer == made.buffer);
        let pixels =
            |view: &View| (view.buffer, view.offset.clone(), Dim::product(&view.shape), view.shape.last().cloned());
        matches!(program.buffer(made).home, Home::Arena)
            && (lifetimes[made.buffer.0].clone(), uses.count()) == (at..at + 2, 2)
            && [made, taken].iter().all(|view| view.is_dense())
            && pixels(made) == pixels(taken)
    };
    let mut blocks = Vec::<Block>::new();
    for (window, step) in steps.iter().enumerate() {
        let (Op::Conv { groups, .. } | Op::Int8Conv { groups, .. }) = step.op else { continue };
        let is_image = |view: &View| matches!(&view.shape[..], [_, _, _, channels] if *channels == Dim::from(groups));
        let (input, output) = (&step.inputs[0], &step.outputs[0]);
        if groups < LEAST_CHANNELS
            || !holds_weights(window)
            || !is_image(input)
            || !is_image(output)
            || !input.is_dense()
        {
            continue;
        }
        let is_free = window > blocks.last().map_or(0, |block| block.steps.end);
        let start = window - usize::from(is_free && is_pointwise(window - 1) && passes_on(window - 1));
        let end = window + 1 + usize::from(is_pointwise(window + 1) && passes_on(window));
        blocks.extend((end - start > 1).then_some(Block { steps: start..end, window }));
    }
    blocks
}

/// How the depthwise step's window moves down an image.
#[derive(Clone, Copy)]
struct Descent {
    /// The lines of the input, and of the output.
    heights: [usize; 2],
    /// The lines from a window's first to its last.
    span: usize,
    stride: usize,
    top: isize,
}

impl Descent {
    /// The input lines that an output line reads, counting through all images, and the padding above them.
    fn reach(self, line: usize) -> (Range<usize>, isize) {
        let (image, first) = (line / self.heights[1], (line % self.heights[1] * self.stride) as isize - self.top);
        let inside = |line: isize| image * self.heights[0] + line.clamp(0, self.heights[0] as isize) as usize;
        (inside(first)..inside(first + self.span as isize), (-first).max(0))
    }

    /// All that a kernel for one output line depends on: how many lines it reads, and the padding above them.
    fn shape(self, line: usize) -> (usize, isize) {
        let (lines, top) = self.reach(line);
        (lines.len(), top)
    }
}

/// Where a member finds an operand of a line.
#[derive(Clone, Copy)]
enum Place {
    /// Among the latest lines of the window's input.
    Input,
    /// In the one line of its output.
    Output,
    /// In the run's operand at this position, with so many bytes between lines.
    Outside(usize, isize),
}

/// A [`Block`], as a kernel whose tasks are consecutive lines.
pub struct LineTiling {
    members: Members,
    places: Vec<Vec<Place>>,
    /// Which member is the depthwise step, and the [shape](Descent::shape) that each of its kernels is for.
    window: usize,
    shapes: Vec<(usize, isize)>,
    descent: Descent,
    /// The output lines of all images.
    lines: usize,
    tasks: usize,
    /// The bytes of a line of the window's input and of its output, where they are in scratch memory.
    line_bytes: [usize; 2],
    /// The input lines that there is room for.
    kept: usize,
}

impl Finder<'_> {
    /// The block as one kernel with its operands, if that is safe and worthwhile at these sizes.
    pub fn in_lines(&self, block: &Block) -> Result<Option<(LineTiling, Operands)>> {
        let (steps, window) = (&self.loaded.program.steps[block.steps.clone()], block.window - block.steps.start);
        let resolved = block.steps.clone().map(|position| self.resolved.get(position - self.first)?.as_deref());
        let Some(resolved) = resolved.collect::<Option<Vec<&Resolved>>>() else { return Ok(None) };
        let (Op::Conv { window: sliding, .. } | Op::Int8Conv { window: sliding, .. }) = &steps[window].op else {
            return Ok(None);
        };
        let [input, filters, .., output] = &resolved[window].layouts[..] else { return Ok(None) };
        let descent = Descent {
            heights: [input.shape[1], output.shape[1]],
            span: (filters.shape[1] - 1).saturating_mul(sliding.dilations[0]).saturating_add(1),
            stride: sliding.strides[0],
            top: self.sizes.value(&sliding.pads[0].0)? as isize,
        };
        let line = |layout: &Layout, view: &View| layout.shape[2] * layout.shape[3] * view.dtype.size();
        let line_bytes = [
            usize::from(window > 0) * line(input, &steps[window].inputs[0]),
            usize::from(window + 1 < steps.len()) * line(output, &steps[window].outputs[0]),
        ];

        let (threads, lines) = (self.loaded.machine.threads(), output.shape[0] * output.shape[1]);
        let tasks = if threads > 1 { TASKS_PER_THREAD * threads } else { 1 };
        let saved = output.shape[0] * (line_bytes[0] * descent.heights[0] + line_bytes[1] * descent.heights[1]);
        let weights: usize = steps
            .iter()
            .zip(&resolved)
            .map(|(step, views)| views.layouts[1].count() * step.inputs[1].dtype.size())
            .sum();
        let shared = descent.span.saturating_sub(descent.stride).div_ceil(descent.stride).max(1);
        let pays = saved / threads > CACHED_BYTES && weights <= l2_bytes() / 2 && output.shape[2] >= LEAST_WIDTH;
        let is_plain = descent.span <= descent.heights[0]
            && descent.stride <= descent.span
            && descent.top.unsigned_abs() < descent.span;
        if !pays || !is_plain || lines / tasks / shared < LINES_PER_SHARED || descent.shape(lines - 1).0 == 0 {
            return Ok(None);
        }

        let Some((places, operands)) = self.line_places(block, &resolved, [input.shape[2], output.shape[2]]) else {
            return Ok(None);
        };
        let mut shapes = Vec::from_iter((0..descent.heights[1]).map(|line| descent.shape(line)));
        shapes.dedup();
        let mut kernels = Vec::new();
        for (member, (position, resolved)) in block.steps.clone().zip(&resolved).enumerate() {
            let width = if member < window { input.shape[2] } else { output.shape[2] };
            let shapes = if member == window { &shapes[..] } else { &[(1, 0)] };
            kernels.push(
                shapes.iter().map(|&shape| self.bind_line(position, resolved, width, shape)).collect::<Result<_>>()?,
            );
        }
        let members =
            Members::new(kernels, places.iter().map(Vec::len).max().unwrap_or(0), "lines of the image".into());
        let kept = (l2_bytes() / 2 / line_bytes[0].max(1)).min(descent.heights[0]).max(2 * descent.span);
        Ok(Some((LineTiling { members, places, window, shapes, descent, lines, tasks, line_bytes, kept }, operands)))
    }

    /// The place of each member's operands, and those that are outside. Nothing unless they come in lines, apart from the result.
    fn line_places(
        &self,
        block: &Block,
        resolved: &[&Resolved],
        widths: [usize; 2],
    ) -> Option<(Vec<Vec<Place>>, Operands)> {
        let (mut places, mut outside) = (Vec::new(), Operands::new());
        for (position, Resolved { offsets, layouts }) in block.steps.clone().zip(resolved) {
            let step = &self.loaded.program.steps[position];
            let place = |(at, view): (usize, &View)| {
                let (layout, size, is_before) = (&layouts[at], view.dtype.size(), position < block.window);
                let pixel_stride = match at {
                    0 if position > block.steps.start => {
                        return Some(if position == block.window { Place::Input } else { Place::Output });
                    }
                    _ if at + 1 == layouts.len() && position + 1 < block.steps.end => {
                        return Some(if is_before { Place::Input } else { Place::Output });
                    }
                    _ if has_pixels(step, at) => row_stride(layout)?,
                    _ => (layout.count() == layout.shape[layout.rank() - 1]).then_some(0)?,
                };
                let width = widths[usize::from(!is_before && (at > 0 || position > block.window))];
                outside.push((view.buffer, offsets[at] * size));
                Some(Place::Outside(outside.len() - 1, pixel_stride * (width * size) as isize))
            };
            places.push(self.loaded.methods[position].operands(step).map(place).collect::<Option<_>>()?);
        }
        let (&(result, _), read) = outside.split_last()?;
        read.iter().all(|&(buffer, _)| self.memory.are_apart(buffer, result, self.sizes)).then_some((places, outside))
    }

    /// A step's kernel for one line of `width` pixels, on one thread. A window has that [shape](Descent::shape).
    fn bind_line(
        &self,
        position: usize,
        resolved: &Resolved,
        width: usize,
        (lines, top): (usize, isize),
    ) -> Result<Box<dyn Kernel>> {
        let (step, Method::Kernel(prepared)) = (&self.loaded.program.steps[position], &self.loaded.methods[position])
        else {
            frit_ir::bail!(Internal, "a step of a block has no kernel");
        };
        let mut layouts = resolved.layouts.clone();
        for (at, layout) in layouts.iter_mut().enumerate().filter(|&(at, _)| has_pixels(step, at)) {
            match layout.shape[..] {
                [_, _] => layout.shape[0] = width,
                _ => (layout.shape[0], layout.shape[1]) = (1, if at == 0 { lines } else { 1 }),
            }
        }
        let machine = Machine { pool: ThreadPool::shared(1), ..self.loaded.machine };
        prepared.bind(&Bound { top: Some(top), ..Bound::new(machine, step, self.sizes, &layouts) })
    }
}

/// Whether a step's view is its input, an operand of its epilogue or its output, and not a weight, a zero point or a scale.
fn has_pixels(step: &Step, view: usize) -> bool {
    view == 0 || view >= step.inputs.len()
}

impl LineTiling {
    /// Where the line of the window's output is in a task's scratch memory. The input's lines come before it.
    fn output_start(&self) -> usize {
        self.members.tiles_start + (self.kept * self.line_bytes[0]).next_multiple_of(Buffer::ALIGN)
    }
}

impl Tiling for LineTiling {
    fn members(&self) -> &Members {
        &self.members
    }
}

// SAFETY: each task writes lines of its own of a result that no member reads, and otherwise only its scratch memory.
unsafe impl Kernel for LineTiling {
    fn tasks(&self, _: usize) -> usize {
        self.tasks
    }

    fn scratch_bytes(&self) -> usize {
        self.output_start() + self.line_bytes[1]
    }

    fn describe(&self) -> String {
        self.members.describe()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let Task { operands, scratch, index, .. } = task;
        let [inputs, output] = [self.members.tiles_start, self.output_start()].map(|start| scratch.wrapping_add(start));
        let input = |slot: usize| inputs.wrapping_add(slot * self.line_bytes[0]);
        // The first operand is at line `from`, the others at `line`, and the window's input at `slot` of those that are kept.
        let run = |(member, shape): (usize, usize), [from, line, slot]: [usize; 3]| {
            let places = self.places[member].iter().enumerate().map(|(at, &place)| match place {
                Place::Input => input(slot),
                Place::Output => output,
                Place::Outside(operand, stride) => {
                    operands[operand].wrapping_offset(if at == 0 { from } else { line } as isize * stride)
                }
            });
            // SAFETY: each kernel was bound for one line of its operands, and the window's for the lines that it gets.
            unsafe { self.members.run((member, shape), places, scratch) }
        };

        let mut kept = 0..0;
        for line in index * self.lines / self.tasks..(index + 1) * self.lines / self.tasks {
            let (read, top) = self.descent.reach(line);
            if self.window > 0 {
                if read.start >= kept.end {
                    kept = read.start..read.start;
                } else if read.end - kept.start > self.kept {
                    // SAFETY: both are among the lines that there is room for.
                    unsafe {
                        input(0).copy_from(input(read.start - kept.start), (kept.end - read.start) * self.line_bytes[0])
                    };
                    kept.start = read.start;
                }
                (kept.end..read.end).try_for_each(|line| run((0, 0), [line, line, line - kept.start]))?;
                kept.end = read.end;
            }
            let shape =
                self.shapes.iter().position(|&shape| shape == (read.len(), top)).expect("every line's shape is bound");
            run((self.window, shape), [read.start, line, read.start - kept.start])?;
            if self.window + 1 < self.members.steps() {
                run((self.window + 1, 0), [line, line, 0])?;
            }
        }
        Ok(())
    }
}
