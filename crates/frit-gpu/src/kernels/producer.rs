//! Warp specialization on Hopper: one warp, the *producer*, fills a multistage pipeline in shared memory by bulk copies, and
//! warpgroups of *consumers* empty it.

use frit_compiler::View;
use frit_ir::{DType, Dim};

use super::context::Context;
use super::{Lowering, is_multiple};
use crate::lang::{Barriers, Builder, Layout, Tensor, Tiling, Value, WARP, WARPGROUP};

/// What an SM has for one thread of each warpgroup together.
const REGISTERS: usize = 512;

/// The room that a kernel leaves for its mbarriers, beside its stages.
pub const BARRIER_BYTES: usize = 1024;

/// The threads of a workgroup with so many consumers.
pub fn threads(consumers: usize) -> usize {
    (1 + consumers) * WARPGROUP
}

/// The registers of a producer's thread, beside so many consumers.
fn few_registers(consumers: usize) -> usize {
    if consumers == 2 { 40 } else { 32 }
}

/// Those of a consumer's thread.
pub fn registers(consumers: usize) -> usize {
    let all = REGISTERS / (1 + consumers) / 8 * 8 * (1 + consumers);
    (all - few_registers(consumers)) / consumers / 8 * 8
}

/// Has the first warp `produce`, and gives each other warpgroup its number among the consumers, and the spare registers.
pub fn specialize<'k>(cx: &Context<'k>, produce: impl FnOnce()) -> Value<'k> {
    let (k, consumers) = (cx.k, cx.k.threads() / WARPGROUP - 1);
    k.leave_room_for(1);
    k.barrier();
    cx.await_earlier_launches();
    let warpgroup = k.warp_uniform(k.thread() / WARPGROUP);
    k.when(warpgroup.eq(0), || {
        k.set_registers(few_registers(consumers), false);
        k.when(k.thread().lt(WARP), produce);
        k.return_if(k.constant(true));
    });
    k.set_registers(registers(consumers), true);
    warpgroup - 1
}

/// The mbarriers of some stages. Both sides count the tiles that pass through, and name one by its number.
#[derive(Clone, Copy)]
pub struct Multistage<'k> {
    full: Barriers<'k>,
    empty: Barriers<'k>,
    stages: usize,
}

impl<'k> Multistage<'k> {
    /// So many warpgroups read each tile.
    pub fn new(k: &'k Builder, stages: usize, readers: usize) -> Self {
        Self { full: k.barriers(stages, 1), empty: k.barriers(stages, readers * WARPGROUP / WARP), stages }
    }

    /// Waits for a tile's stage to be free. One thread then gives `copy` that stage, and the barrier for its `bytes`.
    pub fn fill(self, number: Value<'k>, bytes: usize, copy: impl FnOnce(Value<'k>, (Barriers<'k>, Value<'k>))) {
        let (k, stage) = (number.builder(), number % self.stages);
        self.empty.wait(stage, number / self.stages);
        k.when(k.thread().eq(0), || {
            self.full.expect(stage, bytes);
            copy(stage, (self.full, stage));
        });
    }

    /// Waits for a tile, and gives its stage.
    pub fn take(self, number: Value<'k>) -> Value<'k> {
        self.full.wait(number % self.stages, number / self.stages + 1);
        number % self.stages
    }

    /// Says that this warp has finished with a tile.
    pub fn release(self, number: Value<'k>) {
        arrive_as_warp(self.empty, number % self.stages);
    }
}

/// Has consumers use the tensor cores in turn, so that one multiplies while the others do the rest of their work.
#[derive(Clone, Copy)]
pub struct Turns<'k> {
    barriers: Barriers<'k>,
    consumers: usize,
}

impl<'k> Turns<'k> {
    pub fn new(k: &'k Builder, consumers: usize, warpgroups: usize) -> Self {
        Self { barriers: k.barriers(consumers, warpgroups * WARPGROUP / WARP), consumers }
    }

    /// Calls `multiply` in a consumer's turn, after it has had so many.
    pub fn take(self, consumer: Value<'k>, earlier: Value<'k>, multiply: impl FnOnce()) {
        if self.consumers == 1 {
            return multiply();
        }
        self.barriers.wait(consumer, earlier + consumer.min(1));
        multiply();
        arrive_as_warp(self.barriers, (consumer + 1) % self.consumers);
    }
}

fn arrive_as_warp<'k>(barriers: Barriers<'k>, index: Value<'k>) {
    let k = index.builder();
    k.when((k.thread() % WARP).eq(0), || barriers.arrive(index));
}

/// A view that bulk copies can read, if none of its lengths is zero.
pub struct Source {
    view: View,
    dtype: DType,
}

impl Source {
    /// Nothing unless it is stored as `dtype`, with dense rows that each start at a multiple of 16 bytes.
    pub fn new(l: &Lowering<'_>, view: View, dtype: DType) -> Option<Self> {
        let is_aligned = |dim: &Dim| dim.is_non_negative() && is_multiple(dim, 16 / dtype.size());
        let (last, others) = view.strides.split_last()?;
        let suits = l.storage(&view) == dtype && *last == 1 && others.iter().chain([&view.offset]).all(is_aligned);
        suits.then_some(Self { view, dtype })
    }

    /// It in a kernel, where its axes are in reverse.
    pub fn tensor<'k>(&self, cx: &Context<'k>, tiling: Tiling) -> Tensor<'k> {
        let axes = self.view.shape.iter().zip(&self.view.strides).rev();
        let axes = axes.map(|(length, stride)| [cx.size(length), cx.size(stride)]).collect();
        let layout = Layout { offset: cx.parameter(&self.view.offset), axes };
        cx.k.tensor(cx.memory(&self.view, self.dtype, 1), &layout, tiling)
    }
}
