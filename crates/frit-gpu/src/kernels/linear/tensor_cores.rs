//! A linear layer on a few rows, on tensor cores. Eight rows then take little longer than one.
//!
//! A workgroup takes 32 columns, and each warp a share of the depth. Weights go from memory to the registers of the left
//! factor: a thread has eight neighbors in each column of one panel. The order of the depth is free, as long as the
//! activations, which are the right factor, have the same.

use frit_compiler::Precision;
use frit_ir::{DType, Dim, Result};

use super::stream::Walk;
use super::weights::{COLUMNS, Reader};
use super::{Layer, bulk};
use crate::kernels::Lowering;
use crate::kernels::packed::{bf16_terms, pairs};
use crate::kernels::team::Exchange;
use crate::lang::{Value, Variable, WARP};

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

pub fn lower(l: &mut Lowering<'_>, layer: &Layer<'_>, terms: usize) -> Result<()> {
    // Autotuning times a step alone, and would miss what bulk copies gain by starting during the launch before.
    if bulk::suits(l, layer) {
        return launch(l, layer, terms, 8);
    }
    let is_small = layer.groups(PANELS) <= l.capabilities.multiprocessors;
    let warps = if is_small { [16, 8] } else { [8, 16] };
    l.candidates(warps.len(), |l, index| launch(l, layer, terms, warps[index]))
}

fn launch(l: &mut Lowering<'_>, layer: &Layer<'_>, terms: usize, warps: usize) -> Result<()> {
    const WIDTH: usize = PANELS * COLUMNS;
    let is_bulk = bulk::suits(l, layer);
    let way = if is_bulk { " by bulk copies" } else { "" };
    let grid = [&Dim::from(layer.groups(PANELS)), &layer.rows().div_ceil(ROWS)];
    let description =
        format!("{} matrix-vector{way}, {warps} warps for {ROWS} by {WIDTH} sums, on tensor cores", layer.name());
    l.launch(&description, warps * WARP, |cx| {
        let (k, [group, block], activations) = (cx.k, cx.split(cx.k.group(), grid), layer.activations(cx));
        let (warp, line, place) = (k.thread() / WARP, k.thread() % WARP / QUAD, k.thread() % QUAD);
        let zero = || k.variable(k.constant(0f32));
        // For each matrix and column, two neighboring rows.
        let sums = Vec::from_iter((0..layer.matrices() * COLUMNS * 2).map(|_| zero()));
        let squares = layer.gain.map(|_| zero());

        k.keep_cache();
        let stages = is_bulk.then(|| bulk::Stages::new(cx, layer));
        let columns = layer.with_own_panel((group, PANELS), line, |sources, panel| {
            let walk = Walk { panel, row: block, member: warp * QUAD + place, members: warps * QUAD, most_ahead: 4 };
            let prepare = |at, is_inside| {
                let own = squares.map(|_| zero());
                let x = activations([block * ROWS + line, at], own.as_ref());
                if let Some((squares, own)) = squares.zip(own) {
                    squares.set(squares.get() + Value::select(is_inside, own.get(), 0.0));
                }
                let x = Vec::from_iter(x.into_iter().map(|x| bf16_terms(x, terms)));
                Vec::from_iter(
                    (0..terms).map(|term| pairs(&Vec::from_iter(x.iter().map(|parts| parts[term])), DType::BF16)),
                )
            };
            match &stages {
                Some(stages) => stages.stream(cx, (sources, panel / PANELS * WIDTH), prepare, |at, fetched, x| {
                    multiply(&sums, at, fetched, &x)
                }),
                None => layer.stream(cx, sources, walk, prepare, |at, fetched, x| multiply(&sums, at, fetched, &x)),
            }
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

/// Adds the products of the weights at a depth with each term of the activations, the smallest first.
fn multiply<'k>(
    sums: &[Variable<'k>],
    at: Value<'k>,
    fetched: &[(&Reader<'_, 'k>, Vec<Value<'k>>)],
    terms: &[Vec<Value<'k>>],
) {
    let weights = Vec::from_iter(fetched.iter().flat_map(|(reader, words)| reader.decode_pairs(at, words)));
    for x in terms.iter().rev() {
        for (sums, two) in sums.chunks(4).zip(weights.chunks(2)) {
            let add = |sums, word: usize| {
                let left = [two[0][word], two[1][word], two[0][word + 1], two[1][word + 1]];
                at.builder().multiply([DType::BF16; 2], left, [x[word], x[word + 1]], sums)
            };
            let new = [0, 2].into_iter().fold(std::array::from_fn(|at| sums[at].get()), add);
            sums.iter().zip(new).for_each(|(sum, new)| sum.set(new));
        }
    }
}
