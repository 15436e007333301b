//! Attention's two matmuls on a micro-kernel with tiles, such as AMX's. What the vector loops do in registers is a pass here.

use super::tiles::{Mixture, Scores, TILE_KEYS};
use super::{LINE_WORDS, Matrix, Problem, biased};
use crate::microkernel::{MacroKernel, MicroKernel, Panel, Rows};
use crate::{Isa, Simd, dispatch};

/// The numbers that one product of tiles sums. What is left over goes to the far slower vectors.
pub(super) const DEPTH: usize = 32;

/// The micro-kernel, and its part of a task's scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Amx {
    isa: Isa,
    kernel: &'static MicroKernel,
    /// A row for each key of a block: the scores that wait for their bias.
    products: *mut f32,
    /// A row of pairs for each column of a block's values, since a tile's rows must be contiguous.
    values: *mut f32,
    value_stride: usize,
}

fn value_stride(block_keys: usize) -> usize {
    block_keys.div_ceil(2).next_multiple_of(LINE_WORDS)
}

impl Amx {
    /// The elements of its two parts.
    pub fn scratch(problem: &Problem, block_keys: usize) -> [usize; 2] {
        let products = usize::from(problem.settings.has_bias) * block_keys * problem.isa.nr();
        problem.tiles.map_or([0; 2], |_| [products, problem.width * value_stride(block_keys)])
    }

    pub fn new(problem: &Problem, block_keys: usize, [products, values]: [*mut f32; 2]) -> Option<Self> {
        let (isa, value_stride) = (problem.isa, value_stride(block_keys));
        problem.tiles.map(|kernel| Self { isa, kernel, products, values, value_stride })
    }

    /// Transposes a block's values, which are `rows` rows of `width` pairs.
    ///
    /// # Safety
    /// They must be readable, and of one block.
    pub unsafe fn take_values(self, pairs: Matrix, rows: usize, width: usize) {
        // SAFETY: the copy has a row for each column, with room for a block's pairs in whole vectors.
        unsafe { pairs.transposed().block([0, 0], [width, rows]).copy_to(self.isa, self.values, self.value_stride) }
    }

    /// # Safety
    /// As for [`OwnTile::run`](crate::microkernel::step::OwnTile::run), with at most a block of keys.
    pub unsafe fn score(self, product: Scores<'_>, vectors: usize) {
        let Scores { keys, key_stride, count, depth, queries, scores, mask_level, upcoming } = product;
        let (stride, columns) = (self.isa.nr(), vectors * self.isa.lanes());
        let (keys, queries) =
            (Rows::of_f32(keys, key_stride as isize), Panel::of_f32(queries, stride as isize, columns));
        let out = if mask_level.is_some() { self.products } else { scores };
        (0..count.div_ceil(TILE_KEYS)).for_each(|_| upcoming.prefetch_some());
        // SAFETY: each key has `depth` words and the queries as many rows. The scores and the products have a row for each key.
        unsafe {
            self.kernel.run(self.isa, &MacroKernel::new(count, depth, keys, queries, out, stride as isize));
            let Some(mask_level) = mask_level else { return };
            dispatch!(self.isa, |s| for row in (0..count * stride).step_by(stride) {
                for at in (row..row + columns).step_by(columns / vectors) {
                    s.store(scores.add(at), biased(s, s.load(out.add(at)), s.load(scores.add(at)), mask_level));
                }
            });
        }
    }

    /// The mixture's values are those that were [taken](Amx::take_values), from the `first` pair on.
    ///
    /// # Safety
    /// As for [`OwnTile::run`](crate::microkernel::step::OwnTile::run), with the values' own width.
    pub unsafe fn mix(
        self,
        &Mixture { width, depth, weights, shrink, sums, .. }: &Mixture,
        first: usize,
        vectors: usize,
    ) {
        let (stride, columns) = (self.isa.nr(), vectors * self.isa.lanes());
        let values = Rows::of_f32(self.values.wrapping_add(first), self.value_stride as isize);
        let call = MacroKernel::new(
            width,
            depth,
            values,
            Panel::of_f32(weights, stride as isize, columns),
            sums,
            stride as isize,
        );
        // SAFETY: the sums have a row for each of the values' columns, and the weights one for each of their pairs.
        unsafe {
            dispatch!(self.isa, |s| for lane in (0..columns).step_by(columns / vectors) {
                let factor = s.load(shrink.add(lane));
                for at in (lane..width * stride).step_by(stride) {
                    s.store(sums.add(at), s.mul(s.load(sums.add(at)), factor));
                }
            });
            self.kernel.run(self.isa, &MacroKernel { accumulate: true, ..call });
        }
    }
}
