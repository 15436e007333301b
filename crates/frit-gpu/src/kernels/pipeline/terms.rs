//! A matmul in full `f32` on tensor cores, with each operand split into three `bf16` terms that hold it exactly.
//!
//! Six of the terms' nine products count. The other three are below a product's last bit, and are zero where `f32` holds the
//! product exactly. Tensor cores truncate as they add, so the sums leave them after at most 64 of K. A result that is not finite
//! is computed again in plain `f32`, since splitting turns an infinity into NaN.
//!
//! A launch of its own [splits](split) the operands for warpgroups, which read them from shared memory. Warps split them [in
//! registers](in_registers), which suits a matmul that uses each element too few times to pay for that launch.

use frit_compiler::View;
use frit_ir::{DType, Dim, Result};

use crate::kernels::context::Context;
use crate::kernels::gemm::Gemm;
use crate::kernels::packed::{bf16_terms, pairs};
use crate::kernels::tile::Factor;
use crate::kernels::{Lowering, dividing};
use crate::lang::{LINE_BYTES, Value};

pub const TERMS: usize = 3;

/// Which terms of the left and the right side are multiplied, the smallest products first.
pub const PRODUCTS: [[usize; 2]; 6] = [[2, 0], [0, 2], [1, 1], [1, 0], [0, 1], [0, 0]];

/// Both operands are multiplied by this first, which brings the last bit of a subnormal within the range of `bf16`.
pub const SCALE: f64 = 65536.0;

/// The terms are padded to whole lines.
const LINE: usize = LINE_BYTES / 2;

/// The same matmul on scratch buffers, where each dense stretch of K is followed by those of its second and third terms.
pub fn of(l: &mut Lowering<'_>, gemm: &Gemm) -> Option<Gemm> {
    let stretch = gemm.left.view.shape.last()?.as_usize().filter(|&length| length >= LINE / 2)?;
    let width = Dim::from(TERMS * stretch.next_multiple_of(LINE));
    let [left, right] = [&gemm.left, &gemm.right].map(|factor| {
        let shape = [&factor.view.shape[..factor.view.rank() - 1], std::slice::from_ref(&width)].concat();
        Factor { view: l.scratch(DType::BF16, &shape), ..factor.clone() }
    });
    Some(Gemm { left, right, batch: gemm.batch.clone(), depth: gemm.depth.div_floor(stretch) * width, ..*gemm })
}

/// Fills a factor's terms.
pub fn split(l: &mut Lowering<'_>, factor: &Factor, terms: &View) -> Result<()> {
    const LANES: usize = 8;
    let (source, last) = (&factor.view, terms.rank() - 1);
    let (lines, chunks) = (Dim::product(&terms.shape[..last]), terms.shape[last].div_floor(TERMS * LANES));
    l.for_each("splitting into terms", (&(&lines * &chunks), 1), |cx, at| {
        // Neighboring threads read neighbors in memory.
        let (line, chunk) = match factor.runs_along_depth() {
            true => (at / cx.size(&chunks), at % cx.size(&chunks)),
            false => (at % cx.divisor(&lines), at / cx.divisor(&lines)),
        };
        let (from, to) = (cx.operand(source, dividing(&source.shape[last], LANES)), cx.memory(terms, DType::U32, 4));
        let read = |lane: usize| {
            let place = chunk * LANES + lane;
            let is_real = cx.is_inside(place, &source.shape[last], LINE);
            let values = from.load_or_first(from.locate(&[(0..last, line), (last..last + 1, place)]), is_real);
            values.into_iter().map(move |value| bf16_terms(is_real.select(value.cast(DType::F32), 0.0) * SCALE, TERMS))
        };
        let parts: Vec<_> = (0..LANES).step_by(from.lanes).flat_map(read).collect();
        for term in 0..TERMS {
            let words = pairs(&Vec::from_iter(parts.iter().map(|parts| parts[term])), DType::BF16);
            to.store((line * TERMS + term) * cx.size(&chunks) + chunk, &words);
        }
    })
}

/// For each term, the word that holds it of both numbers.
pub fn in_registers<'k>(pair: &[Value<'k>]) -> [Value<'k>; TERMS] {
    let mut rests = [pair[0] * SCALE, pair[1] * SCALE];
    let [first, second] = [(); 2].map(|()| {
        let leading = rests.map(|rest| rest.bitcast(DType::U32) & 0xffff_0000u32);
        rests = [0, 1].map(|at| rests[at] - leading[at].bitcast(DType::F32));
        leading[0] >> 16 | leading[1]
    });
    [first, second, rests[0].pack(rests[1], DType::BF16)]
}

/// So many neighboring sums of a row over a part of K, in plain `f32`.
pub fn plain_sums<'k>(
    cx: &Context<'k>,
    gemm: &Gemm,
    [batch, row, column]: [Value<'k>; 3],
    [start, end]: [Value<'k>; 2],
    count: usize,
) -> Vec<Value<'k>> {
    let (k, [left, right]) = (cx.k, [&gemm.left, &gemm.right].map(|factor| cx.operand(&factor.view, 1)));
    let sums = Vec::from_iter((0..count).map(|_| k.variable(k.constant(0f32))));
    k.repeat(start, end, 1, |depth| {
        let (offset, is_real) = gemm.left.locate(cx, &left, [batch, row, depth]);
        k.when(is_real, || {
            let x = left.load(offset)[0].cast(DType::F32);
            for (lane, sum) in sums.iter().enumerate() {
                let weight = right.load(gemm.right.locate(cx, &right, [batch, column + lane, depth]).0)[0];
                sum.set(x.fma(weight.cast(DType::F32), sum.get()));
            }
        });
    });
    sums.iter().map(|sum| sum.get()).collect()
}
