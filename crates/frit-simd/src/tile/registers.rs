//! The tile's loop, compiled for each shape and each storage.

use super::steps::{BF16, F16, F32, Fetching, Floats, Step};
use super::{ROW_VECTORS, Rescale, Rows, Scattered, Storage, Strip, TILE_ROWS, tile_vectors, widens};
use crate::Simd;
use crate::simd::{prefetch, prefetch_far, prefetch_to_write};

/// The bytes of a cache line.
const LINE: usize = 64;
/// The steps along the depth between two bursts of prefetches.
const BURST_DEPTH: usize = 32;

/// How far the tiles of one strip have come.
struct Progress {
    /// The first row that is not done.
    row: usize,
    /// The bytes from one panel to the next, for a tile that is wider than a panel.
    panel_stride: isize,
    /// The next line to prefetch.
    ahead: *const u8,
    ahead_end: *const u8,
    /// The bytes to prefetch at a time.
    burst: usize,
    rescale: Rescale,
}

impl Progress {
    fn new(strip: &Strip<'_>, panel_stride: isize) -> Self {
        let (start, bytes) = (strip.ahead.start, strip.ahead.bytes);
        let bursts = strip.rows.div_ceil(TILE_ROWS) * strip.terms.len() * strip.depth.div_ceil(BURST_DEPTH);
        let burst = if bytes == 0 { 0 } else { bytes.div_ceil(bursts.max(1)) };
        Self { row: 0, panel_stride, ahead: start, ahead_end: start.wrapping_add(bytes), burst, rescale: Rescale::NONE }
    }
}

/// # Safety
/// As for [`super::multiply`].
pub(super) unsafe fn strip<S: Simd>(s: S, strip: &Strip<'_>) {
    let (vectors, progress) = (strip.panel.columns.div_ceil(S::LANES), &mut Progress::new(strip, 0));
    debug_assert!((1..=tile_vectors::<S>()).contains(&vectors));
    debug_assert!(strip.panel.storage == Storage::F32 || (widens::<S>() && vectors == tile_vectors::<S>()));
    // The `const` conditions keep shapes that an instruction set never uses from being compiled for it.
    // SAFETY: the caller's promise, and the shape matches the panel.
    unsafe {
        if const { tile_vectors::<S>() == 4 } {
            match (strip.panel.storage, vectors) {
                (Storage::F32, 3) => return all_rows::<_, 3>(Floats::<S, F32>(s), strip, progress),
                (Storage::F32, 4) => return all_rows::<_, 4>(Floats::<S, F32>(s), strip, progress),
                (Storage::Bf16, _) => return all_rows::<_, 4>(Floats::<S, BF16>(s), strip, progress),
                (Storage::F16, _) => return all_rows::<_, 4>(Floats::<S, F16>(s), strip, progress),
                (Storage::F32, _) => {}
            }
        } else if const { widens::<S>() } {
            match strip.panel.storage {
                Storage::Bf16 => return all_rows::<_, 2>(Floats::<S, BF16>(s), strip, progress),
                Storage::F16 => return all_rows::<_, 2>(Floats::<S, F16>(s), strip, progress),
                Storage::F32 => {}
            }
        }
        if vectors == 1 {
            all_rows::<_, 1>(Floats::<S, F32>(s), strip, progress)
        } else {
            all_rows::<_, 2>(Floats::<S, F32>(s), strip, progress)
        }
    }
}

/// # Safety
/// As for [`super::multiply_row`].
pub(super) unsafe fn row<S: Simd>(s: S, strip: &Strip<'_>, panel_stride: isize) {
    let progress = &mut Progress::new(strip, panel_stride);
    // SAFETY: the caller's promise.
    unsafe {
        if const { widens::<S>() } {
            match strip.panel.storage {
                Storage::Bf16 => return tiles::<_, 1, ROW_VECTORS>(Floats::<S, BF16>(s), strip, progress, 1),
                Storage::F16 => return tiles::<_, 1, ROW_VECTORS>(Floats::<S, F16>(s), strip, progress, 1),
                Storage::F32 => {}
            }
        }
        tiles::<_, 1, ROW_VECTORS>(Floats::<S, F32>(s), strip, progress, 1);
    }
}

/// # Safety
/// As for [`super::multiply`], with a whole panel, and words as `step` takes them. Integer steps also read `rescale`.
pub(crate) unsafe fn multiply_whole<P: Step>(step: P, strip: &Strip<'_>, rescale: Rescale) {
    let progress = &mut Progress { rescale, ..Progress::new(strip, 0) };
    // SAFETY: the caller's promise.
    unsafe {
        if const { tile_vectors::<P::Token>() == 4 } {
            all_rows::<P, 4>(step, strip, progress);
        } else {
            all_rows::<P, 2>(step, strip, progress);
        }
    }
}

/// # Safety
/// As for [`super::multiply`], with a whole `f32` panel and rows that make whole tiles.
pub(super) unsafe fn fetching<S: Simd>(token: S, strip: &Strip<'_>, rows: &Scattered<'_>, burst_depth: usize) {
    let (count, progress) = (strip.rows / TILE_ROWS, &mut Progress::new(strip, 0));
    let step = Fetching { token, rows, burst_depth };
    // SAFETY: the caller's promise.
    unsafe {
        if const { tile_vectors::<S>() == 4 } {
            tiles::<_, TILE_ROWS, 4>(step, strip, progress, count);
        } else {
            tiles::<_, TILE_ROWS, 2>(step, strip, progress, count);
        }
    }
}

/// Covers the strip's rows with tiles.
///
/// # Safety
/// As for [`super::multiply`], with a panel of `VECTORS` vectors for `step`.
unsafe fn all_rows<P: Step, const VECTORS: usize>(step: P, strip: &Strip<'_>, progress: &mut Progress) {
    while progress.row < strip.rows {
        // Under four rows a tile waits for loads and for its own sums, so the last two share their rows evenly.
        let (height, count) = match strip.rows - progress.row {
            left if left <= P::MOST_ROWS => (left, 1),
            left if left < P::MOST_ROWS + 4 => (left.div_ceil(2), 1),
            left => (P::MOST_ROWS, (left - 4) / P::MOST_ROWS),
        };
        // SAFETY: the caller's promise, and these rows are the strip's.
        unsafe {
            match height {
                1 => tiles::<P, 1, VECTORS>(step, strip, progress, count),
                2 => tiles::<P, 2, VECTORS>(step, strip, progress, count),
                3 => tiles::<P, 3, VECTORS>(step, strip, progress, count),
                4 => tiles::<P, 4, VECTORS>(step, strip, progress, count),
                5 => tiles::<P, 5, VECTORS>(step, strip, progress, count),
                _ => tiles::<P, TILE_ROWS, VECTORS>(step, strip, progress, count),
            }
        }
    }
}

/// Computes the next `count` tiles of `ROWS` rows.
///
/// # Safety
/// As for [`all_rows`], and the strip must have that many rows left.
#[inline(always)]
unsafe fn tiles<P: Step, const ROWS: usize, const VECTORS: usize>(
    step: P,
    strip: &Strip<'_>,
    progress: &mut Progress,
    count: usize,
) {
    step.enter(
        #[inline(always)]
        move || {
            for _ in 0..count {
                // SAFETY: the caller's promise.
                unsafe { tile::<P, ROWS, VECTORS>(step, strip, progress) };
                progress.row += ROWS;
            }
        },
    );
}

/// # Safety
/// As for [`tiles`].
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn tile<P: Step, const ROWS: usize, const VECTORS: usize>(step: P, strip: &Strip<'_>, progress: &mut Progress) {
    let (s, first, lanes, panel_vectors) = (step.token(), progress.row, P::Token::LANES, tile_vectors::<P::Token>());
    let whole = P::WHOLE || VECTORS > panel_vectors;
    let edge = Edge::<VECTORS>(if whole { lanes } else { strip.panel.columns - (VECTORS - 1) * lanes });
    let (out_stride, finish) = (strip.out_stride, &strip.finish);
    let out = strip.out.wrapping_offset(first as isize * out_stride);
    let residual = finish.residual.wrapping_offset(first as isize * finish.residual_stride);
    let mut sums = [[s.zero(); VECTORS]; ROWS];

    // SAFETY: every access is to a row and a column of the strip, or to the padding of a panel's last vector.
    unsafe {
        if strip.accumulate {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    sums[r][v] = edge.load(s, out.wrapping_offset((r as isize).wrapping_mul(out_stride)), v);
                }
            }
        }
        if !finish.residual.is_null() {
            for r in 0..ROWS {
                for column in (0..VECTORS * lanes).step_by(LINE / size_of::<f32>()) {
                    prefetch(residual.wrapping_offset(r as isize * finish.residual_stride + column as isize));
                }
            }
        }
        // The arena's lines were often last used on another core, which takes as long as memory to give them up.
        for r in 0..ROWS {
            for column in (0..VECTORS * lanes).step_by(LINE / size_of::<f32>()) {
                prefetch_to_write(out.wrapping_offset((r as isize).wrapping_mul(out_stride) + column as isize));
            }
        }

        let (left_step, panel_step, panel_stride) = (strip.left_step, strip.panel.step, progress.panel_stride);
        let mut ahead = progress.ahead;
        for (index, term) in strip.terms.iter().enumerate() {
            let mut left = [std::ptr::null::<f32>(); ROWS];
            for r in 0..ROWS {
                left[r] = match strip.left {
                    Rows::Strided { start, stride } => start.wrapping_offset((first + r) as isize * stride),
                    Rows::Listed { table, term_stride } => *table.add(index * term_stride + first + r),
                };
            }
            let mut position = term.left_offset;
            let mut right = strip.panel.skip(term.panel_row).start;
            let mut remaining = strip.depth;
            while remaining > 0 {
                step.between_bursts();
                let steps = remaining.min(match step.burst_depth() {
                    Some(depth) => depth,
                    None if ahead >= progress.ahead_end => usize::MAX,
                    None => {
                        let stop = progress.ahead_end.min(ahead.wrapping_add(progress.burst));
                        while ahead < stop {
                            prefetch_far(ahead);
                            ahead = ahead.wrapping_add(LINE);
                        }
                        BURST_DEPTH
                    }
                });
                remaining -= steps;
                for _ in 0..steps {
                    let mut columns = [s.zero(); VECTORS];
                    for v in 0..VECTORS {
                        let panel = right.wrapping_offset((v / panel_vectors) as isize * panel_stride);
                        columns[v] = step.right(panel, v % panel_vectors * lanes);
                    }
                    for r in 0..ROWS {
                        let factor = s.splat(left[r].wrapping_offset(position).read_unaligned());
                        for v in 0..VECTORS {
                            sums[r][v] = step.mul_add(factor, columns[v], sums[r][v]);
                        }
                    }
                    position += left_step;
                    right = right.wrapping_offset(panel_step);
                }
            }
        }
        progress.ahead = ahead;

        if P::INTEGER {
            let Rescale { offsets, scales } = progress.rescale;
            for v in 0..VECTORS {
                let offset = s.to_bits(s.load(offsets.wrapping_add(v * lanes).cast()));
                for r in 0..ROWS {
                    sums[r][v] = s.with_bits(s.add_i32(s.to_bits(sums[r][v]), offset));
                }
            }
            if !scales.is_null() {
                for v in 0..VECTORS {
                    let scale = s.load(scales.wrapping_add(v * lanes));
                    for r in 0..ROWS {
                        sums[r][v] = s.mul(s.to_f32(s.to_bits(sums[r][v])), scale);
                    }
                }
            }
        }
        if !finish.bias.is_null() {
            for v in 0..VECTORS {
                let bias = edge.load(s, finish.bias, v);
                for r in 0..ROWS {
                    sums[r][v] = s.add(sums[r][v], bias);
                }
            }
        }
        if !finish.residual.is_null() {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    let addend =
                        edge.load(s, residual.wrapping_offset((r as isize).wrapping_mul(finish.residual_stride)), v);
                    sums[r][v] = s.add(sums[r][v], addend);
                }
            }
        }
        if let Some((low, high)) = finish.clamp {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    sums[r][v] = s.max(s.splat(low), sums[r][v]);
                }
            }
            // A ReLU has no upper bound, and a shallow tile notices the difference.
            if high < f32::INFINITY {
                for r in 0..ROWS {
                    for v in 0..VECTORS {
                        sums[r][v] = s.min(s.splat(high), sums[r][v]);
                    }
                }
            }
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                edge.store(s, out.wrapping_offset((r as isize).wrapping_mul(out_stride)), v, sums[r][v]);
            }
        }
    }
}

/// The number of lanes that are columns in the last of a row's `VECTORS` vectors.
#[derive(Clone, Copy)]
struct Edge<const VECTORS: usize>(usize);

impl<const VECTORS: usize> Edge<VECTORS> {
    /// # Safety
    /// The row's columns must be readable.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, row: *const f32, vector: usize) -> S::F32 {
        // SAFETY: the caller's promise.
        unsafe {
            let from = row.wrapping_add(vector * S::LANES);
            if self.is_masked::<S>(vector) { s.load_partial(from, self.0) } else { s.load(from) }
        }
    }

    /// # Safety
    /// The row's columns must be writable.
    #[inline(always)]
    unsafe fn store<S: Simd>(self, s: S, row: *mut f32, vector: usize, value: S::F32) {
        // SAFETY: the caller's promise.
        unsafe {
            let to = row.wrapping_add(vector * S::LANES);
            if self.is_masked::<S>(vector) { s.store_partial(to, value, self.0) } else { s.store(to, value) }
        }
    }

    #[inline(always)]
    fn is_masked<S: Simd>(self, vector: usize) -> bool {
        vector == VECTORS - 1 && self.0 < S::LANES
    }
}
