//! Scaled dot-product attention in `f32`, without the matrix of scores.

mod few_queries;
mod many_queries;
mod products;
#[cfg(test)]
mod tests;
mod upcoming;

use std::f32::consts::LOG2_E;

use crate::axes::Axes;
use crate::math::exp2_nonpositive_each;
use crate::pack::MatrixBlock;
use crate::tile::PairDot;
use crate::{Fault, Isa, Kernel, Layout, Simd, Task};
use few_queries::FewQueries;
use many_queries::ManyQueries;

/// The elements of a cache line.
const LINE: usize = 16;

/// The operands of `softmax(scale * query × keyᵀ + bias) × value`.
///
/// All views have the same batch axes and any strides. A stride of zero broadcasts, which is how groups of heads
/// share their keys and values.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec<'a> {
    /// `[batch.., queries, depth]`.
    pub query: &'a Layout,
    /// `[batch.., keys, depth]`.
    pub key: &'a Layout,
    /// `[batch.., keys, width]`.
    pub value: &'a Layout,
    /// `[batch.., queries, keys]`. A key that it masks out may be skipped, along with any NaN that it holds.
    pub bias: Option<&'a Layout>,
    /// `[batch.., queries, width]`.
    pub out: &'a Layout,
    /// The factor on the products of queries and keys.
    pub scale: f32,
    /// Whether a query whose softmax is NaN, as when all its scores are minus infinity, gives zeros.
    pub zero_masked_rows: bool,
    /// Whether the two products may round their operands to bf16, where that is faster. All else stays in `f32`.
    pub allows_bf16: bool,
}

/// Attention, a block of keys at a time.
#[derive(Debug)]
pub struct Attention {
    problem: Problem,
    method: Method,
}

#[derive(Debug)]
enum Method {
    Few(FewQueries),
    Many(ManyQueries),
}

/// The sizes and strides that both methods work from.
#[derive(Debug)]
struct Problem {
    isa: Isa,
    /// The batch axes of the query, the key, the value, the bias and the output.
    heads: Axes,
    queries: usize,
    keys: usize,
    depth: usize,
    width: usize,
    /// The strides of the last two axes, in the same order.
    strides: [[isize; 2]; 5],
    has_bias: bool,
    scale: f32,
    /// What a query whose softmax is NaN gives.
    masked_result: f32,
    /// What multiplies pairs of bf16 numbers, if they are allowed. Few queries wait for memory, and never use it.
    pairs: Option<PairDot>,
}

/// One matrix of one head.
#[derive(Clone, Copy)]
struct Matrix {
    start: *mut f32,
    strides: [isize; 2],
}

impl Matrix {
    fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_offset(row as isize * self.strides[0] + column as isize * self.strides[1])
    }

    fn transposed(self) -> Self {
        Self { start: self.start, strides: [self.strides[1], self.strides[0]] }
    }

    fn block(self, [row, column]: [usize; 2], shape: [usize; 2]) -> MatrixBlock {
        MatrixBlock::of_f32(self.at(row, column), shape, self.strides)
    }
}

struct Head {
    query: Matrix,
    key: Matrix,
    value: Matrix,
    bias: Option<Matrix>,
    out: Matrix,
}

impl Problem {
    fn head(&self, operands: &[*mut u8], index: usize) -> Head {
        let offsets: [isize; 5] = self.heads.offsets(index);
        let matrix = |role: usize, operand: usize| Matrix {
            start: operands[operand].wrapping_offset(offsets[role]).cast(),
            strides: self.strides[role],
        };
        let (bias, out) = (self.has_bias.then(|| matrix(3, 3)), matrix(4, operands.len() - 1));
        Head { query: matrix(0, 0), key: matrix(1, 1), value: matrix(2, 2), bias, out }
    }
}

/// The weights of `N` vectors of scores, given by how far each lies below the largest score so far. `BINARY` scores
/// have been multiplied by log2(e) already.
///
/// The largest starts as `f32::MIN` rather than minus infinity, so a masked score always weighs zero and never NaN.
#[inline(always)]
fn weights<S: Simd, const N: usize, const BINARY: bool>(s: S, mut gaps: [S::F32; N]) -> [S::F32; N] {
    if !BINARY {
        for gap in &mut gaps {
            *gap = s.mul(*gap, s.splat(LOG2_E));
        }
    }
    exp2_nonpositive_each(s, gaps)
}

/// The weight of one vector of scores.
#[inline(always)]
fn weight<S: Simd, const BINARY: bool>(s: S, score: S::F32, largest: S::F32) -> S::F32 {
    weights::<S, 1, BINARY>(s, [s.sub(score, largest)])[0]
}

impl Attention {
    /// The operands are the query, the key, the value, the bias if there is one, and the output.
    ///
    /// # Panics
    /// If the shapes do not agree.
    pub fn new(isa: Isa, spec: &AttentionSpec<'_>, threads: usize) -> Self {
        let rank = spec.out.rank();
        let (batch, last) = (&spec.out.shape[..rank - 2], rank - 1);
        let (mut queries, width) = (spec.out.shape[last - 1], spec.out.shape[last]);
        let (keys, depth) = (spec.key.shape[last - 1], spec.key.shape[last]);
        let no_bias = Layout { shape: [batch, &[queries, keys]].concat(), strides: vec![0; rank] };
        let layouts = [spec.query, spec.key, spec.value, spec.bias.unwrap_or(&no_bias), spec.out];
        let shapes = [[queries, depth], [keys, depth], [keys, width], [queries, keys], [queries, width]];
        for (layout, shape) in layouts.iter().zip(shapes) {
            assert!(layout.shape[..rank - 2] == *batch && layout.shape[rank - 2..] == shape);
        }

        let mut heads = Axes::new(batch, &layouts.map(|layout| (layout, size_of::<f32>())), |_| true);
        let mut strides = layouts.map(|layout| [layout.strides[last - 1], layout.strides[last]]);
        // In decoding, the heads that share keys and values become the queries of one head, which reads them once.
        let group = heads.as_slice().iter().rposition(|axis| axis.strides[1..3] == [0, 0]);
        if queries == 1 && group.is_some() {
            let axis = heads.take(group);
            queries = axis.len;
            for role in [0, 3, 4] {
                strides[role][0] = axis.strides[role] / size_of::<f32>() as isize;
            }
        }

        let masked_result = if spec.zero_masked_rows || keys == 0 { 0.0 } else { f32::NAN };
        let (has_bias, scale) = (spec.bias.is_some(), spec.scale);
        let pairs = PairDot::detect(isa).filter(|_| spec.allows_bf16);
        let problem =
            Problem { isa, heads, queries, keys, depth, width, strides, has_bias, scale, masked_result, pairs };
        let method = if 2 * queries <= isa.lanes() {
            Method::Few(FewQueries::new(&problem))
        } else {
            Method::Many(ManyQueries::new(&problem, threads))
        };
        Self { problem, method }
    }
}

impl Kernel for Attention {
    fn phases(&self) -> usize {
        match &self.method {
            Method::Few(method) if method.chunks > 1 => 2,
            _ => 1,
        }
    }

    fn tasks(&self, phase: usize) -> usize {
        let per_head = match &self.method {
            _ if self.problem.queries == 0 || self.problem.width == 0 => 0,
            Method::Few(method) if phase == 0 => method.chunks,
            Method::Few(_) => 1,
            Method::Many(method) => method.groups,
        };
        per_head * self.problem.heads.count()
    }

    fn scratch_bytes(&self) -> usize {
        let elements: usize = match &self.method {
            Method::Few(method) => method.scratch.iter().sum(),
            Method::Many(method) => method.scratch.iter().sum(),
        };
        elements * size_of::<f32>()
    }

    fn shared_bytes(&self) -> usize {
        match &self.method {
            Method::Few(method) if method.chunks > 1 => self.tasks(0) * method.partial_len * size_of::<f32>(),
            _ => 0,
        }
    }

    fn describe(&self) -> String {
        let isa = self.problem.isa;
        match &self.method {
            Method::Few(method) => format!("{isa} attention, keys across lanes, chunks of {} keys", method.chunk_keys),
            Method::Many(method) => {
                let queries = self.problem.queries.min(method.group_panels * isa.panel_columns());
                let rounding = if self.problem.pairs.is_some() { ", multiplied in bf16" } else { "" };
                format!("{isa} attention, queries across lanes, blocks of {queries}x{}{rounding}", method.block_keys)
            }
        }
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.method {
                Method::Few(method) => method.run(&self.problem, task),
                Method::Many(method) => method.run(&self.problem, task),
            }
        }
        Ok(())
    }
}
