//! Flash attention: scaled dot-matmul attention in `f32`, with an online softmax in place of the matrix of scores.
//!
//! See Dao, "FlashAttention-2" (2023). Blocks of keys outside the queries' key ranges are skipped.

mod amx;
mod exact;
mod few_queries;
mod many_queries;
#[cfg(test)]
mod tests;
mod tiles;
mod upcoming;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use frit_ir::AttentionOperands;
use half::bf16;

use crate::axes::Axes;
use crate::cache::LINE_WORDS;
use crate::kernel::carve;
use crate::math::exp2_nonpositive_each;
use crate::microkernel::{Bf16Dot, MicroKernel, Operands, Storage};
use crate::prepack::MatrixBlock;
use crate::{Fault, Isa, Kernel, Layout, Simd, Task};
use few_queries::FewQueries;
use many_queries::ManyQueries;

/// The operands that an attention may have, with its output.
const ROLES: usize = 7;

/// An attention at one set of sizes.
///
/// All views have the same batch axes and any strides. A stride of zero broadcasts, which is how groups of heads
/// share their keys and values.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec<'a> {
    /// What is computed.
    pub settings: frit_ir::Attention,
    /// The inputs that the settings announce, with no axis of length 1 left to broadcast.
    pub inputs: AttentionOperands<&'a Layout>,
    /// The types of the queries, the keys, the values and the output, which can't be `f16`. A bias is `f32`.
    pub storages: [Storage; 4],
    /// `[batch.., queries, width]`.
    pub out: &'a Layout,
    /// Whether the two matmuls may round their operands to bf16, where that is faster. All else stays in `f32`.
    pub allows_bf16: bool,
}

/// Flash attention, a block of keys at a time.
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
    /// The batch axes of the query, the key, the value, the bias, the starts, the ends and the output.
    heads: Axes,
    queries: usize,
    keys: usize,
    depth: usize,
    width: usize,
    /// The strides of the last two axes, in the same order.
    strides: [[isize; 2]; ROLES],
    storages: [Storage; ROLES],
    settings: frit_ir::Attention,
    scale: f32,
    mask_level: f32,
    /// What multiplies pairs of bf16 numbers, if they are allowed. Few queries wait for memory, and never use it.
    pairs: Option<Bf16Dot>,
    /// What multiplies whole tiles of those pairs, if anything does and a head is deep enough for one.
    tiles: Option<&'static MicroKernel>,
}

/// One matrix of one head.
#[derive(Clone, Copy)]
struct Matrix {
    start: *mut f32,
    storage: Storage,
    strides: [isize; 2],
}

impl Matrix {
    fn at(self, row: usize, column: usize) -> *mut f32 {
        let elements = row as isize * self.strides[0] + column as isize * self.strides[1];
        self.start.wrapping_byte_offset(elements * self.storage.size() as isize)
    }

    fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    fn block(self, [row, column]: [usize; 2], shape: [usize; 2]) -> MatrixBlock {
        MatrixBlock { storage: self.storage, ..MatrixBlock::of_f32(self.at(row, column), shape, self.strides) }
    }

    /// # Safety
    /// The element must be writable.
    unsafe fn write(self, row: usize, column: usize, value: f32) {
        // SAFETY: it is, in the matrix's type.
        unsafe {
            match self.storage {
                Storage::F32 => self.at(row, column).write(value),
                _ => self.at(row, column).cast::<bf16>().write(bf16::from_f32(value)),
            }
        }
    }
}

struct Head {
    query: Matrix,
    key: Matrix,
    value: Matrix,
    bias: Option<Matrix>,
    /// The starts and the ends of the key ranges, which are `i32`.
    bounds: [Option<Matrix>; 2],
    out: Matrix,
}

/// Computes a query of a head again, by [`exact::attend`].
type Redo<'a> = &'a dyn Fn(&Head, usize);

/// The keys that some queries see.
#[derive(Clone)]
struct Span {
    /// From the first to the last that any of them sees.
    any: Range<usize>,
    /// Those that all of them see. It may end before it starts.
    all: Range<usize>,
}

/// The part of `range` that lies in `block`, counted from the block's start.
fn within(range: &Range<usize>, block: &Range<usize>) -> Range<usize> {
    let [start, end] = [range.start, range.end].map(|key| key.clamp(block.start, block.end) - block.start);
    start..end.max(start)
}

impl Problem {
    fn head(&self, operands: &[*mut u8], index: usize) -> Head {
        let offsets: [isize; ROLES] = self.heads.offsets(index);
        let mut next = 0;
        let mut matrix = |role: usize| {
            let start = operands[next].wrapping_offset(offsets[role]).cast();
            next += 1;
            Matrix { start, storage: self.storages[role], strides: self.strides[role] }
        };
        Head {
            query: matrix(0),
            key: matrix(1),
            value: matrix(2),
            bias: self.settings.has_bias.then(|| matrix(3)),
            bounds: [self.settings.has_starts.then(|| matrix(4)), self.settings.has_ends.then(|| matrix(5))],
            out: matrix(6),
        }
    }

    /// A query whose largest score is no more than this is done again.
    fn least_score(&self) -> f32 {
        self.settings.outside_counts_below().unwrap_or(f32::NEG_INFINITY)
    }

    fn has_ranges(&self) -> bool {
        self.settings.has_starts || self.settings.has_ends
    }

    /// The keys that a query sees. Whatever its bounds hold, they are rows of the head.
    ///
    /// # Safety
    /// `head` must be this problem's, with `query` among its rows.
    #[inline]
    unsafe fn keys_of(&self, head: &Head, query: usize) -> Range<usize> {
        // SAFETY: the bounds have an `i32` for each query.
        let read = |bounds: Matrix| unsafe { bounds.at(query, 0).cast::<i32>().read_unaligned() }.max(0) as usize;
        let end = head.bounds[1].map_or(self.keys, read).min(self.keys);
        head.bounds[0].map_or(0, read).min(end)..end
    }

    /// # Safety
    /// `head` must be this problem's, with `queries` among its rows.
    unsafe fn span(&self, head: &Head, queries: Range<usize>) -> Span {
        let mut span = Span { any: 0..self.keys, all: 0..self.keys };
        if self.has_ranges() {
            span.any = self.keys..0;
            for query in queries {
                // SAFETY: it is a row of the head.
                let Range { start, end } = unsafe { self.keys_of(head, query) };
                span.any = span.any.start.min(start)..span.any.end.max(end);
                span.all = span.all.start.max(start)..span.all.end.min(end);
            }
        }
        span
    }
}

/// `product` with its bias added, or replaced by it if that is a mask.
#[inline(always)]
fn biased<S: Simd>(s: S, product: S::F32, bias: S::F32, mask_level: f32) -> S::F32 {
    s.select(s.le(bias, s.splat(mask_level)), bias, s.add(product, bias))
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
    /// The operands are the query, the key, the value, the other inputs that the settings announce, and the output.
    ///
    /// # Panics
    /// If the shapes do not agree, or the inputs are not those that the settings announce.
    pub fn new(isa: Isa, spec: &AttentionSpec<'_>, threads: usize) -> Self {
        let rank = spec.out.rank();
        let (batch, last) = (&spec.out.shape[..rank - 2], rank - 1);
        let (mut queries, width) = (spec.out.shape[last - 1], spec.out.shape[last]);
        let (settings, AttentionOperands { q, k, v, bias, starts, ends }) = (spec.settings, spec.inputs);
        let announced = [settings.has_bias, settings.has_starts, settings.has_ends];
        assert_eq!([bias, starts, ends].map(|input| input.is_some()), announced);
        let (keys, depth) = (k.shape[last - 1], k.shape[last]);
        let absent = |columns| Layout { shape: [batch, &[queries, columns]].concat(), strides: vec![0; rank] };
        let (no_bias, no_bounds) = (absent(keys), absent(1));
        let [starts, ends] = [starts, ends].map(|bounds| bounds.unwrap_or(&no_bounds));
        let layouts = [q, k, v, bias.unwrap_or(&no_bias), starts, ends, spec.out];
        let rows = [queries, keys, keys, queries, queries, queries, queries];
        let columns = [depth, depth, width, keys, 1, 1, width];
        for (role, layout) in layouts.iter().enumerate() {
            assert!(layout.shape[..rank - 2] == *batch && layout.shape[rank - 2..] == [rows[role], columns[role]]);
        }

        let [query, key, value, out] = spec.storages;
        assert_ne!(out, Storage::F16);
        let storages = [query, key, value, Storage::F32, Storage::F32, Storage::F32, out];
        let sized: [_; ROLES] = std::array::from_fn(|role| (layouts[role], storages[role].size()));
        let mut heads = Axes::new(batch, &sized, |_| true);
        let mut strides = layouts.map(|layout| [layout.strides[last - 1], layout.strides[last]]);
        // In decoding, the heads that share keys and values become the queries of one head, which reads them once.
        let group = heads.as_slice().iter().rposition(|axis| axis.strides[1..3] == [0, 0]);
        if queries == 1 && group.is_some() {
            let axis = heads.take(group);
            queries = axis.len;
            for role in [0, 3, 4, 5, 6] {
                strides[role][0] = axis.strides[role] / storages[role].size() as isize;
            }
        }

        let [scale, mask_level] = [settings.scale, settings.mask_level].map(|x| x.to_f64() as f32);
        let pairs = Bf16Dot::detect(isa).filter(|_| spec.allows_bf16);
        let tiles =
            pairs.and(MicroKernel::find(isa, Operands::Bf16)).filter(|kernel| kernel.has_tiles && depth >= amx::DEPTH);
        let problem = Problem {
            isa,
            heads,
            queries,
            keys,
            depth,
            width,
            strides,
            storages,
            settings,
            scale,
            mask_level,
            pairs,
            tiles,
        };
        let method = if 2 * queries <= isa.lanes() {
            Method::Few(FewQueries::new(&problem))
        } else {
            Method::Many(ManyQueries::new(&problem, threads))
        };
        Self { problem, method }
    }
}

impl Method {
    fn scratch(&self) -> usize {
        match self {
            Self::Few(method) => method.scratch.iter().sum(),
            Self::Many(method) => method.scratch.iter().sum(),
        }
    }
}

// SAFETY: each task has queries, or a chunk of keys, of its own.
unsafe impl Kernel for Attention {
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
        (self.method.scratch() + exact::scratch(&self.problem).iter().sum::<usize>()) * size_of::<f32>()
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
            Method::Few(method) => {
                format!("{isa} flash attention, keys across lanes, chunks of {} keys", method.chunk_keys)
            }
            Method::Many(method) => {
                let queries = self.problem.queries.min(method.group_panels * isa.nr());
                let rounding = match self.problem {
                    Problem { tiles: Some(_), .. } => ", multiplied in bf16 tiles",
                    Problem { pairs: Some(_), .. } => ", multiplied in bf16",
                    _ => "",
                };
                format!(
                    "{isa} flash attention, queries across lanes, blocks of {queries}x{}{rounding}",
                    method.block_keys
                )
            }
        }
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let [_, rest] = carve(task.scratch, [self.method.scratch(), 0]);
        // SAFETY: the operands have the layouts of the spec, and the scratch memory has room for the method and then
        // for the exact path. A method names only queries of its own task.
        unsafe {
            let redo = |head: &Head, query| {
                exact::attend(&self.problem, head, query, carve(rest.cast(), exact::scratch(&self.problem)));
            };
            match &self.method {
                Method::Few(method) => method.run(&self.problem, task, &redo),
                Method::Many(method) => method.run(&self.problem, task, &redo),
            }
        }
        Ok(())
    }
}
