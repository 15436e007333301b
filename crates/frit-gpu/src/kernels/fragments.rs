//! GEMM and implicit GEMM in `f16` on cooperative matrices, and the tiles in shared memory that feed those.

use frit_ir::{DType, Dim, Result};

use super::context::Context;
use super::gemm::{Gemm, narrowed};
use super::operand::Operand;
use super::packed::pairs;
use super::pipeline::held_inside;
use super::tile::Factor;
use super::{Lowering, dividing};
use crate::lang::{FRAGMENT, Fragment, Lines, Memory, Value, WARP};

/// The elements of an access of 16 bytes.
pub const CHUNK: usize = 8;

/// What is multiplied between two barriers.
const DEPTH: usize = 64;

/// The rows and the columns of a tile, and the warps that share each.
const TILES: [[[usize; 2]; 2]; 5] =
    [[[128, 128], [2, 4]], [[128, 128], [2, 2]], [[128, 64], [2, 2]], [[64, 64], [2, 2]], [[128, 32], [4, 1]]];

/// Some lines of `f16` in shared memory. Each has a spare chunk, which puts eight neighbors in different banks.
#[derive(Clone, Copy)]
pub struct Padded<'k> {
    memory: Memory<'k>,
    lines: usize,
    chunks: usize,
}

/// A thread's chunks of a tile, on their way to shared memory: each with its place, its words, and whether it is real.
pub type Fetched<'k> = Vec<([Value<'k>; 2], Vec<Value<'k>>, Value<'k>)>;

impl<'k> Padded<'k> {
    pub fn bytes(lines: usize, length: usize) -> usize {
        lines * (length + CHUNK) * 2
    }

    pub fn new(cx: &Context<'k>, lines: usize, length: usize) -> Self {
        let memory = cx.k.shared(DType::U32, Self::bytes(lines, length) / 4).with_lanes(4);
        Self { memory, lines, chunks: length / CHUNK }
    }

    fn index(self, [line, chunk]: [Value<'k>; 2]) -> Value<'k> {
        line * (self.chunks + 1) + chunk
    }

    pub fn store(self, place: [Value<'k>; 2], words: &[Value<'k>]) {
        self.memory.store(self.index(place), words);
    }

    /// The fragment that starts at this element of a line.
    pub fn fragment(self, line: Value<'k>, at: usize, lines: Lines) -> Fragment {
        let k = line.builder();
        k.load_fragment((self.memory, self.index([line, k.index(at / CHUNK)])), lines, self.chunks + 1)
    }

    /// Starts reading a tile. `locate` gives the offset in `source` of an element of a line, and whether it is real or zero.
    pub fn fetch(
        self,
        source: &Operand<'_, 'k>,
        locate: impl Fn([Value<'k>; 2]) -> (Value<'k>, Value<'k>),
    ) -> Fetched<'k> {
        let k = source.zero().builder();
        let chunk = |first: usize| {
            let number = k.thread() + first;
            let (line, chunk) = (number / self.chunks, number % self.chunks);
            if (source.memory.dtype(), source.memory.lanes()) == (DType::F16, CHUNK) {
                let (offset, is_real) = locate([line, chunk * CHUNK]);
                return ([line, chunk], source.memory.load_words(is_real.select(offset / CHUNK, 0)), is_real);
            }
            let read = |lane: usize| {
                let (offset, is_real) = locate([line, chunk * CHUNK + lane]);
                source
                    .load_or_first(offset, is_real)
                    .into_iter()
                    .map(move |value| is_real.select(value.cast(DType::F32), 0))
            };
            let values: Vec<_> = (0..CHUNK).step_by(source.lanes).flat_map(read).collect();
            ([line, chunk], pairs(&values, DType::F16), k.constant(true))
        };
        (0..self.lines * self.chunks).step_by(k.threads()).map(chunk).collect()
    }

    pub fn put(self, fetched: Fetched<'k>) {
        for (place, words, is_real) in fetched {
            self.store(place, &Vec::from_iter(words.into_iter().map(|word| is_real.select(word, 0))));
        }
    }
}

/// Offers the tiles whose width suits the matmul.
pub fn lower(l: &mut Lowering<'_>, gemm: &Gemm) -> Result<()> {
    let columns = gemm.right.lines().as_usize().unwrap_or(usize::MAX);
    let suits = |[[_, own], _]: &[[usize; 2]; 2]| {
        (columns.min(128).next_multiple_of(32) / 2..columns.max(32).saturating_add(64)).contains(own)
    };
    let tiles: Vec<_> = TILES.into_iter().filter(suits).collect();
    l.candidates(tiles.len(), |l, index| launch(l, gemm, tiles[index]))
}

fn launch(l: &mut Lowering<'_>, gemm: &Gemm, [tile, warps]: [[usize; 2]; 2]) -> Result<()> {
    const PITCH: usize = FRAGMENT + 4;
    let (factors, lengths) = ([&gemm.left, &gemm.right], [gemm.left.lines(), gemm.right.lines()]);
    let (grid, lanes) =
        ([&gemm.batch, &lengths[0].div_ceil(tile[0]), &lengths[1].div_ceil(tile[1])], dividing(&lengths[1], CHUNK));
    let name =
        format!("{} x {} tiles on cooperative matrices, for {} subgroups", tile[0], tile[1], warps[0] * warps[1]);
    l.launch(&name, warps[0] * warps[1] * WARP, |cx| {
        let (k, [batch, down, across]) = (cx.k, cx.split(cx.k.group(), grid));
        let (warp, lane) = (k.thread() / WARP, k.thread() % WARP);
        let line = |side: usize, at| {
            held_inside(cx, [down, across][side] * tile[side] + at, (&lengths[side], tile[side]), [1, lanes][side])
        };
        let operand = |factor: &Factor| {
            let (axis, lanes) = factor.run(true, if factor.runs_along_depth() { CHUNK } else { 1 });
            cx.operand_along(&factor.view, axis, lanes)
        };
        let (operands, shared) = (factors.map(operand), tile.map(|lines| Padded::new(cx, lines, DEPTH)));
        let fetch = |start| {
            [0, 1].map(|side| {
                shared[side].fetch(&operands[side], |[own, at]| {
                    let (offset, is_real) =
                        factors[side].locate(cx, &operands[side], [batch, line(side, own), at + start]);
                    (offset, is_real & (at + start).lt(cx.size(&gemm.depth)))
                })
            })
        };
        let put = |fetched: [_; 2]| {
            shared.iter().zip(fetched).for_each(|(shared, fetched)| shared.put(fetched));
            k.barrier();
        };

        // The first line of each of the warp's fragments, on each side.
        let firsts = [(0, warp / warps[1]), (1, warp % warps[1])].map(|(side, number)| {
            let own = tile[side] / warps[side];
            Vec::from_iter((0..own).step_by(FRAGMENT).map(|at| number * own + at))
        });
        let sums = Vec::from_iter((0..firsts[0].len() * firsts[1].len()).map(|_| k.zero_fragment()));
        put(fetch(k.index(0)));
        k.repeat(0, cx.size(&gemm.depth), DEPTH, |start| {
            let next = fetch(start + DEPTH);
            for at in (0..DEPTH).step_by(FRAGMENT) {
                let [rows, columns] = [(0, Lines::LeftRows), (1, Lines::RightColumns)].map(|(side, lines)| {
                    Vec::from_iter(firsts[side].iter().map(|&first| shared[side].fragment(first, at, lines)))
                });
                for (number, &sums) in sums.iter().enumerate() {
                    k.multiply_fragments(sums, [rows[number / columns.len()], columns[number % columns.len()]]);
                }
            }
            k.barrier();
            put(next);
        });

        k.reserve_board(warps[0] * warps[1] * FRAGMENT * PITCH);
        let (output, board) = (cx.output(lanes), warp * (FRAGMENT * PITCH));
        let (row, column) = (lane % FRAGMENT, lane / FRAGMENT * CHUNK);
        let positions = |number: usize| {
            let first = [firsts[0][number / firsts[1].len()] + row, firsts[1][number % firsts[1].len()] + column];
            (0..CHUNK)
                .step_by(lanes)
                .map(move |start| gemm.position(cx, [batch, line(0, first[0]), line(1, first[1] + start)]))
        };
        // WGSL's buffers may alias, so no load moves above a store by itself.
        let read_ahead =
            |number| Vec::from_iter(positions(number).map(|position| output.read_ahead(&position, |_| true)));
        let mut next = read_ahead(0);
        for (number, &own) in sums.iter().enumerate() {
            let ahead =
                std::mem::replace(&mut next, if number + 1 < sums.len() { read_ahead(number + 1) } else { Vec::new() });
            k.post(own, board, PITCH);
            k.barrier();
            let values = Vec::from_iter((0..CHUNK).map(|at| k.read_board(board + row * PITCH + column + at)));
            k.barrier();
            for ((position, values), ahead) in positions(number).zip(values.chunks(lanes)).zip(ahead) {
                output.write_with(&position, &narrowed(cx, values), &ahead);
            }
        }
        Dim::product(grid)
    })
}
