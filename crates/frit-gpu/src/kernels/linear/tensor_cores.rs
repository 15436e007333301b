//! A linear layer on a few rows, on tensor cores. Eight rows then take little longer than one.
//!
//! A workgroup takes 32 columns, and each warp a share of the depth. Weights go from memory to the registers of the left
//! factor: a thread has eight neighbors in each column of one panel. The order of the depth is free, as long as the
//! activations, which are the right factor, have the same.

use frit_compiler::Precision;
use frit_ir::{DType, Dim, Result};

use super::Layer;
use super::stream::Walk;
use super::weights::COLUMNS;
use crate::kernels::Lowering;
use crate::kernels::packed::pairs;
use crate::kernels::team::Exchange;
use crate::lang::{Value, WARP};

/// The rows and the panels of a workgroup.
const ROWS: usize = 8;
const PANELS: usize = 8;

/// The threads of a warp that share a panel, and a row of activations.
const QUAD: usize = WARP / PANELS;

/// The `bf16` numbers that each activation becomes, if tensor cores can serve. Three hold an `f32` exactly.
pub fn terms(l: &Lowering<'_>, layer: &Layer<'_>) -> Option<usize> {
    (l.capabilities.has_matrix_units() && layer.sources[0].depth.is_multiple_of(8 * QUAD)).then_some(())?;
    let is_exact = layer.sources.iter().all(|source| l.storage(source.view()) == DType::BF16);
    if l.precision == Precision::Bf16 || layer.settings.allows_int8 { Some(1) } else { is_exact.then_some(3) }
}

/// Numbers whose sum is `x`. All but the last are exactly `bf16`.
fn split(x: Value<'_>, terms: usize) -> Vec<Value<'_>> {
    let mut parts = vec![x];
    for at in 0..terms - 1 {
        let (whole, leading) = (parts[at], (parts[at].bitcast(DType::U32) & 0xffff_0000u32).bitcast(DType::F32));
        parts[at] = leading;
        // An infinity less itself would be NaN.
        parts.push(whole.eq(leading).select(whole.like(0.0), whole - leading));
    }
    parts
}

pub fn lower(l: &mut Lowering<'_>, layer: &Layer<'_>, terms: usize) -> Result<()> {
    let is_small = layer.groups(PANELS) <= l.capabilities.multiprocessors;
    let warps = if is_small { [16, 8] } else { [8, 16] };
    l.candidates(warps.len(), |l, index| launch(l, layer, terms, warps[index]))
}

fn launch(l: &mut Lowering<'_>, layer: &Layer<'_>, terms: usize, warps: usize) -> Result<()> {
    const WIDTH: usize = PANELS * COLUMNS;
    let grid = [&Dim::from(layer.groups(PANELS)), &layer.rows().div_ceil(ROWS)];
    let description =
        format!("{} matrix-vector, {warps} warps for {ROWS} by {WIDTH} sums, on tensor cores", layer.name());
    l.launch(&description, warps * WARP, |cx| {
        let (k, [group, block], activations) = (cx.k, cx.split(cx.k.group(), grid), layer.activations(cx));
        let (warp, line, place) = (k.thread() / WARP, k.thread() % WARP / QUAD, k.thread() % QUAD);
        let zero = || k.variable(k.constant(0f32));
        // For each matrix and column, two neighboring rows.
        let sums = Vec::from_iter((0..layer.matrices() * COLUMNS * 2).map(|_| zero()));
        let squares = layer.gain.map(|_| zero());

        let columns = layer.with_own_panel((group, PANELS), line, |sources, panel| {
            let walk = Walk { panel, row: block, member: warp * QUAD + place, members: warps * QUAD, most_ahead: 4 };
            layer.stream(cx, sources, walk, |at, fetched| {
                let x = activations([block * ROWS + line, at], squares.as_ref());
                let x = Vec::from_iter(x.into_iter().map(|x| split(x, terms)));
                let weights = Vec::from_iter(fetched.iter().flat_map(|(reader, words)| reader.decode_pairs(at, words)));
                for term in (0..terms).rev() {
                    let x = pairs(&Vec::from_iter(x.iter().map(|parts| parts[term])), DType::BF16);
                    for (sums, two) in sums.chunks(4).zip(weights.chunks(2)) {
                        let add = |sums, at: usize| {
                            let left = [two[0][at], two[1][at], two[0][at + 1], two[1][at + 1]];
                            k.multiply(DType::BF16, left, [x[at], x[at + 1]], sums)
                        };
                        let new = [0, 2].into_iter().fold(std::array::from_fn(|at| sums[at].get()), add);
                        sums.iter().zip(new).for_each(|(sum, new)| sum.set(new));
                    }
                }
            });
        });

        // A board has each warp's sums, row by row. Its rows are padded, so that a warp writes to all banks.
        let mut boards = Vec::new();
        for sums in sums.chunks(COLUMNS * 2) {
            let board = k.shared(DType::F32, warps * ROWS * (WIDTH + 1));
            for (at, sum) in sums.iter().enumerate() {
                board.set((warp * ROWS + place * 2 + at % 2) * (WIDTH + 1) + line * COLUMNS + at / 2, sum.get());
            }
            boards.push((board, WIDTH + 1));
        }
        if let Some(squares) = squares {
            let board = k.shared(DType::F32, warps * ROWS);
            let total = Exchange::new(cx, QUAD, 1).reduce(vec![squares.get()], |a, b| a + b)[0];
            k.when(place.eq(0), || board.set(warp * ROWS + line, total));
            boards.push((board, 1));
        }
        k.barrier();
        let (down, across) = (k.thread() / WIDTH, k.thread() % WIDTH);
        let (row, column) = (block * ROWS + down, columns.first + across);
        k.when(down.lt(ROWS) & row.lt(cx.size(layer.rows())) & column.lt(columns.end), || {
            let totals = boards.iter().map(|&(board, pitch)| {
                let part = |warp: usize| board.get((down + warp * ROWS) * pitch + across % pitch);
                (1..warps).fold(part(0), |total, warp| total + part(warp))
            });
            layer.write(cx, [row, column], totals.collect());
        });
        Dim::product(grid)
    })
}
