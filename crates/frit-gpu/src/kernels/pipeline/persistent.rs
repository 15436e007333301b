//! GEMM and implicit GEMM in Hopper's own way: each SM keeps one workgroup, which goes through many tiles of the result. A
//! producer fetches the factors by bulk copies, and is well into the next tile when the consumers finish one.

use frit_compiler::View;
use frit_ir::{DType, Dim, Result};

use super::sums::{Stages, Sums};
use super::terms::{self, PRODUCTS, SCALE, TERMS};
use crate::kernels::context::Context;
use crate::kernels::gemm::{Gemm, narrowed};
use crate::kernels::producer::{self, BARRIER_BYTES, Multistage, Source, Turns};
use crate::kernels::{Lowering, is_multiple};
use crate::lang::{LINE_BYTES, STEP_BYTES, Sweep, Tiling, Value, WARPGROUP};

/// More stages than this hide no more latency.
const MOST_STAGES: usize = 8;

/// What a thread needs for its addresses and its epilogue.
const WORKING_REGISTERS: usize = 56;

/// The tiles that are under way at once come from this many rows of them, so that they share both factors.
const BAND: usize = 8;

/// A tile of the result, and who computes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// A multiple of 64 for each warpgroup.
    pub rows: usize,
    /// A multiple of 32 up to 256.
    pub columns: usize,
    /// Those that share a tile.
    pub warpgroups: usize,
    /// Each has its own tiles, and runs its epilogue while another multiplies ("ping-pong").
    pub consumers: usize,
}

/// A matmul whose factors bulk copies can read.
pub struct Persistent<'a> {
    gemm: &'a Gemm,
    /// The matmul in `f32`, if the factors are its [`terms`].
    whole: Option<&'a Gemm>,
    factors: [DType; 2],
    left: Source,
    /// `[columns, depth]`.
    right: View,
    /// For a convolution, along each spatial axis from the last to the first.
    sweeps: Option<Vec<Sweep>>,
    /// K is some stretches that are each dense: a convolution's taps, or else one.
    stretch: usize,
    stretches: usize,
}

/// What the producer and the consumers of a workgroup share.
struct Workgroup<'a, 'k> {
    cx: &'a Context<'k>,
    matmul: &'a Persistent<'a>,
    schedule: Schedule,
    /// The neighboring sums that a thread has.
    run: usize,
    buffers: [Stages<'k>; 2],
    pipeline: Multistage<'k>,
    /// The rows and the columns of tiles in the result.
    counts: [Dim; 2],
    groups: Value<'k>,
}

impl<'a> Persistent<'a> {
    pub fn new(l: &Lowering<'_>, gemm: &'a Gemm, factors: [DType; 2]) -> Option<Self> {
        let (depth, columns) = (gemm.depth.as_usize().filter(|&depth| depth > 0)?, gemm.right.lines());
        (l.capabilities.has_warpgroups() && gemm.batch == 1 && is_multiple(&columns, 32)).then_some(())?;
        let right = gemm.right.view.reshape(&[columns, gemm.depth.clone()])?;
        Source::new(l, right.clone(), factors[1])?;
        let (shape, sweeps) = match &gemm.left.window {
            None => (vec![gemm.left.lines(), gemm.depth.clone()], None),
            Some(window) => {
                let (pixels, channels) = gemm.left.view.shape.split_at(gemm.left.line_axes.end);
                ([pixels, &channels[1..]].concat(), Some(window.sweeps()?))
            }
        };
        let stretch = shape.last()?.as_usize()?;
        // The right side's last line of a tap may run on into the next tap, where it meets zeros.
        let unit = if l.has_finite_filters() { 16 } else { LINE_BYTES };
        (stretch == depth || (stretch * factors[0].size()).is_multiple_of(unit)).then_some(())?;
        let left = Source::new(l, gemm.left.view.reshape(&shape)?, factors[0])?;
        Some(Self { gemm, whole: None, factors, left, right, sweeps, stretch, stretches: depth / stretch })
    }

    /// For the [`terms::of`] a matmul.
    pub fn of_terms(l: &Lowering<'_>, terms: &'a Gemm, whole: &'a Gemm) -> Option<Self> {
        Some(Self { whole: Some(whole), ..Self::new(l, terms, [DType::BF16; 2])? })
    }

    /// Whether the sums leave the tensor cores after each line of K, to be added up in a second set.
    fn has_two_sets(&self) -> bool {
        self.whole.is_some() || self.gemm.is_fp8()
    }

    /// The depth of a line.
    fn step(&self) -> usize {
        LINE_BYTES / self.factors[0].size()
    }

    /// The lines of a stretch, or of one of its terms.
    fn lines(&self) -> usize {
        self.stretch.div_ceil(self.step()) / if self.whole.is_some() { TERMS } else { 1 }
    }

    /// The terms that are multiplied for each line.
    fn products(&self) -> &'static [[usize; 2]] {
        if self.whole.is_some() { &PRODUCTS } else { &[[0, 0]] }
    }

    /// The stages that a tile passes through.
    pub fn steps(&self) -> usize {
        self.stretches * self.lines() * self.products().len()
    }

    /// The bytes of a line that may be other than zero.
    pub fn used_bytes(&self) -> usize {
        (self.stretch * self.factors[0].size()).next_multiple_of(STEP_BYTES).min(LINE_BYTES)
    }

    /// Adds launches for the sizes where the result holds a whole tile.
    pub fn lower(&self, l: &mut Lowering<'_>, schedule: Schedule) -> Result<()> {
        let spare = (self.gemm.left.lines() - schedule.rows).minimum(self.gemm.right.lines() - schedule.columns);
        // An image may be empty, and still have padding.
        let spare = spare.minimum(Dim::product(&self.gemm.left.view.shape) - 1);
        l.choose(&Dim::ZERO, spare, |l, fits| if fits { self.launch(l, schedule) } else { Ok(()) })
    }

    fn launch(&self, l: &mut Lowering<'_>, schedule: Schedule) -> Result<()> {
        let Schedule { rows, columns, warpgroups, consumers } = schedule;
        let stages = ((l.capabilities.shared_bytes - BARRIER_BYTES) / ((rows + columns) * LINE_BYTES)).min(MOST_STAGES);
        let counts = [self.gemm.left.lines().div_ceil(rows), self.gemm.right.lines().div_ceil(columns)];
        let groups = Dim::product(&counts).minimum(l.capabilities.multiprocessors);
        let is_wide = columns.is_multiple_of(64) && is_multiple(&self.gemm.right.lines(), 64);
        let run = (16 / l.storage(&l.step.outputs[0]).size()).clamp(4, if is_wide { 16 } else { 8 });
        let Some(right) = Source::new(l, in_runs(&self.right, run), self.factors[1]) else { return Ok(()) };
        if let Some(whole) = self.whole {
            terms::split(l, &whole.right, &self.gemm.right.view)?;
            terms::split(l, &whole.left, &self.gemm.left.view)?;
        }

        let name = format!("{rows} x {columns} tiles by bulk copies, for {consumers} x {warpgroups} warpgroups");
        l.launch(&name, producer::threads(consumers * warpgroups), |cx| {
            let k = cx.k;
            let buffers = [(self.factors[0], rows), (self.factors[1], columns)]
                .map(|(dtype, lines)| Stages { buffer: k.swizzled(dtype, stages * lines, LINE_BYTES), lines });
            let (pipeline, turns) = (Multistage::new(k, stages, warpgroups), Turns::new(k, consumers, warpgroups));
            let own = (cx.size(&Dim::product(&counts)) - 1 - k.group()) / cx.size(&groups) + 1;
            let group =
                Workgroup { cx, matmul: self, schedule, run, buffers, pipeline, counts, groups: cx.size(&groups) };

            let warpgroup = producer::specialize(cx, || group.produce(own, &right));
            let consumer = if consumers == 1 { k.index(0) } else { warpgroup / warpgroups };
            k.repeat(consumer, own, consumers, |tile| {
                let new = || Sums::of_warpgroup(k, self.factors, warpgroup % warpgroups, [rows / warpgroups, columns]);
                let sums = new();
                let write = group.writer(tile, &sums);
                if self.has_two_sets() {
                    turns.take(consumer, tile / consumers, || group.multiply_by_lines(tile, &sums, &new()));
                } else {
                    turns.take(consumer, tile / consumers, || group.multiply(tile, &sums));
                    sums.wait(0);
                    pipeline.release((tile + 1) * self.steps() - 1);
                }
                write();
            });
            groups.clone()
        })
    }
}

impl<'k> Workgroup<'_, 'k> {
    /// The first row and column of one of its tiles.
    ///
    /// One at an edge is moved back inside, and repeats some of its neighbor's work. Nothing needs a branch then.
    fn corner(&self, tile: Value<'k>) -> [Value<'k>; 2] {
        let (cx, Gemm { left, right, .. }, Schedule { rows, columns, .. }) = (self.cx, self.matmul.gemm, self.schedule);
        let [down, across] = in_bands(cx, tile * self.groups + cx.k.group(), &self.counts);
        [(down, left, rows), (across, right, columns)]
            .map(|(at, factor, lines)| (at * lines).min(cx.size(&(factor.lines() - lines))))
    }

    fn produce(&self, tiles: Value<'k>, right: &Source) {
        let (&Self { cx, matmul, run, .. }, Schedule { rows, columns, .. }) = (self, self.schedule);
        let (k, zero, window, products) = (cx.k, cx.k.index(0), matmul.gemm.left.window.as_ref(), matmul.products());
        let tiling =
            matmul.sweeps.clone().map_or(Tiling::Box(vec![rows]), |sweeps| Tiling::Im2col { pixels: rows, sweeps });
        let (left, right) =
            (matmul.left.tensor(cx, tiling), right.tensor(cx, Tiling::Box(vec![2, 4, run / 2, columns / (4 * run)])));
        k.repeat(0, tiles, 1, |tile| {
            let [row, column] = self.corner(tile);
            let origin = window.map_or(vec![row], |window| window.first_tap(cx, row));
            k.repeat(0, matmul.steps() / products.len(), 1, |step| {
                let [tap, line] = cx.split(step, [&matmul.stretches.into(), &matmul.lines().into()]);
                let reach = window.map_or(Vec::new(), |window| window.reach(cx, tap));
                for (at, terms) in products.iter().enumerate() {
                    let [a, b] = terms.map(|term| (line + term * matmul.lines()) * matmul.step());
                    let number = tile * matmul.steps() + step * products.len() + at;
                    self.pipeline.fill(number, left.bytes + right.bytes, |stage, barrier| {
                        let [to_left, to_right] = self.buffers.map(|Stages { buffer, lines }| (buffer, stage * lines));
                        left.copy(&[&[a], &origin[..], &reach].concat(), to_left, barrier);
                        right.copy(
                            &[tap * matmul.stretch + b, zero, zero, zero, column / (4 * run)],
                            to_right,
                            barrier,
                        );
                    });
                }
            });
        });
    }

    /// Starts all of a tile's matmuls, and releases all of its stages but the last.
    fn multiply(&self, tile: Value<'k>, sums: &Sums<'k>) {
        let (k, first) = (self.cx.k, tile * self.matmul.steps());
        k.repeat(0, self.matmul.steps(), 1, |step| {
            sums.add(self.buffers, self.pipeline.take(first + step), self.matmul.used_bytes());
            sums.wait(1);
            k.when(step.gt(0), || self.pipeline.release(first + step - 1));
        });
    }

    fn multiply_by_lines(&self, tile: Value<'k>, totals: &Sums<'k>, sums: &Sums<'k>) {
        let (steps, products) = (self.matmul.steps(), self.matmul.products().len());
        self.cx.k.repeat(tile * steps, (tile + 1) * steps, products, |first| {
            sums.replace(self.buffers, self.pipeline.take(first));
            for at in 1..products {
                sums.add(self.buffers, self.pipeline.take(first + at), LINE_BYTES);
                sums.wait(1);
                self.pipeline.release(first + (at - 1));
            }
            sums.wait(0);
            self.pipeline.release(first + (products - 1));
            totals.add_scaled(sums, if self.matmul.whole.is_some() { 1.0 / (SCALE * SCALE) } else { 1.0 });
        });
    }

    /// What writes a tile's sums. If there are registers to spare, a residual is on its way while those are multiplied.
    fn writer<'w>(&'w self, tile: Value<'k>, sums: &'w Sums<'k>) -> impl FnOnce() + 'w {
        let (cx, zero, Schedule { rows, columns, warpgroups, consumers }) =
            (self.cx, self.cx.k.index(0), self.schedule);
        let (output, [row, column], count) =
            (cx.output(self.run), self.corner(tile), rows * columns / (warpgroups * WARPGROUP));
        let position =
            move |[down, across]: [Value<'k>; 2]| self.matmul.gemm.position(cx, [zero, row + down, column + across]);
        let spare = producer::registers(consumers * warpgroups).saturating_sub(count + WORKING_REGISTERS);
        let fits = |&(_, words): &(usize, usize)| !self.matmul.has_two_sets() && count / self.run * words <= spare;
        let residual = output.residual().filter(fits);
        let fetch =
            |at| residual.map(|(residual, _)| output.fetch(residual, &position(sums.place(cx.k.index(at), self.run))));
        let fetched = Vec::from_iter((0..count / self.run).map(fetch));
        move || {
            for ((place, values), fetched) in sums.runs(self.run).into_iter().zip(fetched) {
                output.write_with(
                    &position(place),
                    &narrowed(cx, &values),
                    &fetched.map_or(Vec::new(), |widen| widen()),
                );
            }
            if let Some(whole) = self.matmul.whole {
                let depth = [zero, cx.size(&whole.depth)];
                sums.for_each_spoiled(self.run, |[down, across]| {
                    output.write(
                        &position([down, across]),
                        &terms::plain_sums(cx, whole, [zero, row + down, column + across], depth, self.run),
                    );
                });
            }
        }
    }
}

/// The right side `[columns, depth]`, with its columns in the order of [`Sums::column_of`].
fn in_runs(right: &View, run: usize) -> View {
    let shape = [right.shape[0].div_floor(4 * run), (run / 2).into(), 4.into(), 2.into(), right.shape[1].clone()];
    let strides = [4 * run, 2, run, 1].map(|columns| &right.strides[0] * columns);
    View { shape: shape.into(), strides: [&strides[..], &right.strides[1..]].concat(), ..right.clone() }
}

/// The row and the column of a tile, where so many rows and columns of them are gone through in [`BAND`]s.
fn in_bands<'k>(cx: &Context<'k>, tile: Value<'k>, [down, across]: &[Dim; 2]) -> [Value<'k>; 2] {
    if across.is_at_most(&(2 * BAND).into()) {
        return cx.split(tile, [down, across]);
    }
    let (first, inside) = (tile / cx.size(&(across * BAND)) * BAND, tile % cx.size(&(across * BAND)));
    let height = (cx.size(down) - first).min(BAND);
    [first + inside % height, inside / height]
}
