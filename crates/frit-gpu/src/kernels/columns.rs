//! Sums and means over the axes before the last, as of each channel over an image. A thread takes neighboring columns.

use frit_compiler::View;
use frit_ir::{DType, Dim, Reduction, Result};

use super::team::Exchange;
use super::{Lowering, THREADS, dividing};
use crate::lang::{Builder, Value};

const LANES: usize = 4;

/// The rows that a thread loads at once.
pub const BURST: usize = 8;

/// With more bursts than this for each thread, too few threads would take too long, and the rows are cut into parts.
const MOST_BURSTS: usize = 4;

/// How a workgroup's threads lie over a block of neighboring columns.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub down: usize,
    pub across: usize,
    lanes: usize,
}

impl Blocks {
    /// For so many rows, where each thread takes `lanes` columns.
    pub fn new(rows: &Dim, lanes: usize) -> Self {
        let down = rows.as_usize().map_or(THREADS, |rows| rows.div_ceil(BURST).next_power_of_two()).min(THREADS / 8);
        Self { down, across: THREADS / down, lanes }
    }

    pub fn width(self) -> usize {
        self.across * self.lanes
    }

    /// This thread's first row and column in a block.
    pub fn place<'k>(self, k: &'k Builder, block: Value<'k>) -> (Value<'k>, Value<'k>) {
        (k.thread() / self.across, (block * self.across + k.thread() % self.across) * self.lanes)
    }
}

pub fn suits(l: &Lowering<'_>, kind: Reduction, axes: &[usize]) -> bool {
    let x = &l.step.inputs[0];
    let is_before_last = axes.first().is_some_and(|&first| axes.iter().copied().eq(first..x.rank() - 1));
    let is_sum = matches!(kind, Reduction::Sum | Reduction::Mean) && x.dtype == DType::F32;
    is_sum && is_before_last && x.has_dense_rows() && dividing(&x.shape[x.rank() - 1], LANES) == LANES
}

pub fn sum(l: &mut Lowering<'_>, kind: Reduction, axes: &[usize]) -> Result<()> {
    let (x, first) = (&l.step.inputs[0], axes[0]);
    let (last, columns) = (x.rank() - 1, &x.shape[x.rank() - 1]);
    let (batch, rows) = (Dim::product(&x.shape[..first]), Dim::product(&x.shape[first..last]));
    let divisor = if kind == Reduction::Mean { &rows } else { &Dim::ONE };
    let blocks = Blocks::new(&rows, LANES);
    let groups = &batch * columns.div_ceil(blocks.width());
    let to_fill = Dim::from(4 * l.capabilities.multiprocessors).div_floor(groups.maximum(1));
    let parts = to_fill.minimum(rows.div_ceil(blocks.down * BURST)).maximum(1);
    let bursts = rows.div_ceil(blocks.down * BURST).minimum(&parts * MOST_BURSTS);
    l.choose(&bursts, MOST_BURSTS, |l, is_whole| {
        if is_whole {
            return launch(l, (x, first), None, divisor);
        }
        let partial = l.scratch(DType::F32, &[batch.clone(), parts.clone(), columns.clone()]);
        launch(l, (x, first), Some(&partial), &Dim::ONE)?;
        launch(l, (&partial, 1), None, divisor)
    })
}

/// Sums `x` from its axis `first` on, into `partial [batch, parts, columns]` or else into the step's result.
fn launch(l: &mut Lowering<'_>, (x, first): (&View, usize), partial: Option<&View>, divisor: &Dim) -> Result<()> {
    let (last, columns) = (x.rank() - 1, &x.shape[x.rank() - 1]);
    let (batch, rows) = (Dim::product(&x.shape[..first]), Dim::product(&x.shape[first..last]));
    let (blocks, parts) = (Blocks::new(&rows, LANES), partial.map_or(&Dim::ONE, |partial| &partial.shape[1]));
    let (down, grid) = (blocks.down, [&batch, parts, &columns.div_ceil(blocks.width())]);
    l.launch(&format!("sums of columns, {down} threads for each"), THREADS, |cx| {
        let (k, [image, part, block], source) = (cx.k, cx.split(cx.k.group(), grid), cx.operand(x, LANES));
        let (member, column) = blocks.place(k, block);
        let (is_needed, end) = (cx.is_inside(column, columns, blocks.width()), cx.size(&rows));
        let sums = [0; LANES].map(|_| k.variable(k.constant(0f32)));
        k.repeat(part * (down * BURST) + member, end, cx.size(parts) * (down * BURST), |start| {
            let burst = (0..BURST).map(|at| {
                let (row, position) =
                    (start + at * down, |row| [(0..first, image), (first..last, row), (last..last + 1, column)]);
                (row.lt(end), source.load_or_first(source.locate(&position(row)), row.lt(end) & is_needed))
            });
            for (is_inside, values) in Vec::from_iter(burst) {
                sums.iter().zip(values).for_each(|(sum, value)| sum.set(sum.get() + is_inside.select(value, 0.0)));
            }
        });
        let totals = Exchange::new(cx, down, blocks.across).reduce(sums.map(|sum| sum.get()).to_vec(), |a, b| a + b);
        k.when(member.eq(0) & is_needed, || {
            let results = Vec::from_iter(totals.iter().map(|&total| total / cx.size(divisor).cast(DType::F32)));
            let at = (image * cx.size(parts) + part) * cx.size(columns) + column;
            match partial {
                Some(partial) => cx.operand(partial, LANES).write_flat(at, &results),
                None => cx.output(LANES).write_flat(at, &results),
            }
        });
        Dim::product(grid)
    })
}
