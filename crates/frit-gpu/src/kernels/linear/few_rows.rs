//! A linear layer on a few rows, as in decoding, where reading the weights is all the work.
//!
//! A team of threads takes a panel of columns, and each member a share of the depth.

use frit_ir::{Dim, Result};

use super::stream::Walk;
use super::weights::COLUMNS;
use super::{Layer, tensor_cores};
use crate::kernels::team::Exchange;
use crate::kernels::{Lowering, THREADS};
use crate::lang::WARP;

/// The most rows that a team takes at once. With [`COLUMNS`], each thread of a warp then finishes one sum.
pub const MOST_ROWS: usize = WARP / COLUMNS;

pub fn lower(l: &mut Lowering<'_>, layer: &Layer<'_>) -> Result<()> {
    // Each row has its own expert.
    if layer.experts.is_some() {
        return in_teams(l, layer, 1);
    }
    l.choose(layer.rows(), 1, |l, is_one| match tensor_cores::terms(l, layer) {
        _ if is_one => in_teams(l, layer, 1),
        Some(terms) => tensor_cores::lower(l, layer, terms),
        None => l.choose(layer.rows(), 4, |l, are_few| in_teams(l, layer, if are_few { 4 } else { MOST_ROWS })),
    })
}

/// Each team takes this many rows.
fn in_teams(l: &mut Lowering<'_>, layer: &Layer<'_>, rows: usize) -> Result<()> {
    // Large teams fill the device, and small ones spend less on joining their sums.
    let wanted = (l.capabilities.multiprocessors * 1024 / rows.min(4)).div_ceil(layer.groups(1)).next_power_of_two();
    let most = (layer.sources[0].depth / layer.sources[0].lanes).next_power_of_two().clamp(WARP, THREADS);
    let mut sizes = vec![wanted.clamp(WARP, most)];
    sizes.extend([2 * sizes[0], sizes[0] / 2].into_iter().filter(|size| rows == 1 && (WARP..=most).contains(size)));
    l.candidates(sizes.len(), |l, index| launch(l, layer, rows, sizes[index]))
}

/// Teams of `size` threads.
fn launch(l: &mut Lowering<'_>, layer: &Layer<'_>, rows: usize, size: usize) -> Result<()> {
    let threads = size.max(128);
    let grid = [&Dim::from(layer.groups(threads / size)), &layer.rows().div_ceil(rows)];
    l.launch(&format!("{} matrix-vector, {size} threads for {rows} by {COLUMNS} sums", layer.name()), threads, |cx| {
        let (k, [group, block], activations) = (cx.k, cx.split(cx.k.group(), grid), layer.activations(cx));
        let (team, member, first_row) = (k.thread() / size, k.thread() % size, block * rows);
        let zeros = |count: usize| Vec::from_iter((0..count).map(|_| k.variable(k.constant(0f32))));
        // For each row and column, one for each matrix of a gate.
        let sums = Vec::from_iter((0..rows * COLUMNS).map(|_| zeros(layer.matrices())));
        let squares = zeros(if layer.gain.is_some() { rows } else { 0 });

        let columns = layer.with_own_panel((group, threads / size), team, |sources, panel| {
            let most_ahead = if rows == 1 { 4 } else { 1 };
            let walk = Walk { panel, row: first_row, member, members: size, most_ahead };
            layer.stream(
                cx,
                sources,
                walk,
                |_, _| (),
                |at, fetched, ()| {
                    let weights = Vec::from_iter(fetched.iter().map(|(reader, words)| reader.decode(at, words)));
                    for (row, sums) in sums.chunks(COLUMNS).enumerate() {
                        let x = activations([first_row + row, at], squares.get(row));
                        for (column, sums) in sums.iter().enumerate() {
                            for (sum, weights) in sums.iter().zip(&weights) {
                                sum.set(x.iter().zip(&weights[column]).fold(sum.get(), |sum, (x, &w)| x.fma(w, sum)));
                            }
                        }
                    }
                },
            );
        });

        let item = |at: usize| sums[at].iter().chain(squares.get(at / COLUMNS)).map(|sum| sum.get()).collect();
        let totals = Exchange::new(cx, size, 1).scatter_sums((0..sums.len()).map(item).collect());
        let (row, column) = (first_row + member / COLUMNS, columns.first + team * COLUMNS + member % COLUMNS);
        let is_inside = member.lt(sums.len()) & row.lt(cx.size(layer.rows())) & column.lt(columns.end);
        k.when(is_inside, || layer.write(cx, [row, column], totals));
        Dim::product(grid)
    })
}
