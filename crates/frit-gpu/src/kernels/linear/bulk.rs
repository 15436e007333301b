//! Brings plain 16-bit weights to the kernel for a few rows by bulk copies, which an SM takes in faster than it does loads.
//!
//! Each warp has its own share of the depth, and its own few stages, which it refills itself.

use frit_ir::DType;

use super::Layer;
use super::weights::{COLUMNS, Reader, Source};
use crate::kernels::Lowering;
use crate::kernels::context::Context;
use crate::kernels::producer;
use crate::lang::{Barriers, LINE_BYTES, Swizzled, Tiling, Value, WARP};

/// The columns of a workgroup.
const LINES: usize = 32;

/// The depth of a stage, and the part of it that a thread has in each of two steps.
const DEPTH: usize = LINE_BYTES / 2;
const LANES: usize = 8;

/// The stages of a warp, for all matrices together.
const STAGES: usize = 3;

pub struct Stages<'k> {
    buffer: Swizzled<'k>,
    barriers: Barriers<'k>,
    /// Those of each warp, for each matrix.
    count: usize,
}

fn source(l: &Lowering<'_>, source: &Source<'_>) -> Option<producer::Source> {
    let dtype = Some(l.storage(source.view())).filter(|dtype| dtype.size() == 2 && !source.is_quantized())?;
    producer::Source::new(l, source.view().clone(), dtype).filter(|_| source.depth.is_multiple_of(DEPTH))
}

pub fn suits(l: &Lowering<'_>, layer: &Layer<'_>) -> bool {
    l.capabilities.has_warpgroups() && layer.sources.iter().all(|own| own.depth > 0 && source(l, own).is_some())
}

impl<'k> Stages<'k> {
    pub fn new(cx: &Context<'k>, layer: &Layer<'_>) -> Self {
        let (k, warps) = (cx.k, cx.k.threads() / WARP);
        let count = (STAGES / layer.matrices()).min((layer.sources[0].depth / DEPTH).div_ceil(warps));
        let buffer = k.swizzled(DType::U32, warps * count * layer.matrices() * LINES, LINE_BYTES);
        let barriers = k.barriers(warps * count, 1);
        k.barrier();
        Self { buffer, barriers, count }
    }

    /// As [`Layer::stream`], for the workgroup whose columns start at `column`.
    pub fn stream<T>(
        &self,
        cx: &Context<'k>,
        (sources, column): (&[Source<'_>], Value<'k>),
        prepare: impl Fn(Value<'k>, Value<'k>) -> T,
        add: impl Fn(Value<'k>, &[(&Reader<'_, 'k>, Vec<Value<'k>>)], T),
    ) {
        let (k, depth, readers) = (cx.k, sources[0].depth, Vec::from_iter(sources.iter().map(|own| own.reader(cx))));
        let tensors = sources.iter().filter_map(|own| source(cx.lowering, own));
        let tensors = Vec::from_iter(tensors.map(|source| source.tensor(cx, Tiling::Box(vec![LINES]))));
        let (warp, lane, stride) = (k.warp_uniform(k.thread() / WARP), k.thread() % WARP, k.threads() / WARP * DEPTH);
        let length = self.count * stride;
        let number = |stage: usize| warp * self.count + stage;
        let first_line = |stage, matrix: usize| (number(stage) * sources.len() + matrix) * LINES;
        let fill = |stage: usize, at: Value<'k>| {
            k.when(lane.eq(0) & at.lt(depth), || {
                self.barriers.expect(number(stage), tensors.iter().map(|tensor| tensor.bytes).sum());
                for (matrix, tensor) in tensors.iter().enumerate() {
                    tensor.copy(
                        &[at, column],
                        (self.buffer, first_line(stage, matrix)),
                        (self.barriers, number(stage)),
                    );
                }
            });
        };

        (0..self.count).for_each(|stage| fill(stage, warp * DEPTH + stage * stride));
        cx.await_earlier_launches();
        k.repeat(warp * DEPTH, depth, length, |start| {
            let is_inside = |stage: usize| {
                if depth.is_multiple_of(length) { k.constant(true) } else { (start + stage * stride).lt(depth) }
            };
            let chunks = [lane % 4, lane % 4 + 4];
            let steps = |stage: usize| {
                let depths = chunks.map(|chunk| start + stage * stride + chunk * LANES);
                depths.map(|at| (at, prepare(is_inside(stage).select(at, 0), is_inside(stage))))
            };
            for (stage, steps) in Vec::from_iter((0..self.count).map(steps)).into_iter().enumerate() {
                k.when(is_inside(stage), || {
                    self.barriers.wait(number(stage), start / length + 1);
                    for ((at, prepared), chunk) in steps.into_iter().zip(chunks) {
                        let words = |matrix| {
                            let lines = (0..COLUMNS).map(|own| first_line(stage, matrix) + lane / 4 * COLUMNS + own);
                            lines.flat_map(|line| self.buffer.memory.load(self.buffer.index(line, chunk))).collect()
                        };
                        add(at, &Vec::from_iter(readers.iter().zip((0..sources.len()).map(words))), prepared);
                    }
                    k.sync_warp();
                    fill(stage, start + stage * stride + length);
                });
            }
        });
    }
}
