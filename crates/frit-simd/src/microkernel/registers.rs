//! The micro-kernel's loop, compiled for each [`Step`] and each shape.

use super::step::{Step, Words};
use super::{BatchEntry, MacroKernel, Rescale, Rows, Storage, tile_vectors};
use crate::Simd;
use crate::cache::LINE_BYTES;
use crate::simd::{prefetch, prefetch_far, prefetch_to_write};

/// The most rows that the loop is compiled for.
pub(crate) const MR: usize = 6;
/// The steps along the depth between two bursts of prefetches.
const BURST_DEPTH: usize = 32;

/// How far the tiles of one strip have come.
pub(super) struct Progress {
    /// The first row that is not done.
    row: usize,
    /// The bytes from one panel to the next, for a tile that is wider than a panel.
    panel_stride: isize,
    /// The next line to prefetch.
    ahead: *const u8,
    ahead_end: *const u8,
    /// The bytes to prefetch at a time.
    burst: usize,
}

impl Progress {
    pub fn new(call: &MacroKernel<'_>, panel_stride: isize) -> Self {
        let (start, bytes) = (call.ahead.start, call.ahead.bytes);
        let bursts = call.rows.div_ceil(MR) * call.batch.len() * call.k.div_ceil(BURST_DEPTH);
        let burst = if bytes == 0 { 0 } else { bytes.div_ceil(bursts.max(1)) };
        Self { row: 0, panel_stride, ahead: start, ahead_end: start.wrapping_add(bytes), burst }
    }
}

/// # Safety
/// As for [`super::multiply`], with a panel and words as `step` takes them.
pub(super) unsafe fn one_panel<P: Step>(step: P, call: &MacroKernel<'_>) {
    let (vectors, progress) = (call.panel.columns.div_ceil(P::Token::LANES), &mut Progress::new(call, 0));
    // The `const` conditions keep shapes that a step never uses from being compiled for it.
    // SAFETY: all that the call describes is valid, and its panel has this many vectors.
    unsafe {
        if const { !P::WHOLE } && vectors == 1 {
            all_rows::<P, 1>(step, call, progress);
        } else if const { tile_vectors::<P::Token>() == 2 } {
            all_rows::<P, 2>(step, call, progress);
        } else if const { P::WHOLE } {
            all_rows::<P, 4>(step, call, progress);
        } else {
            [all_rows::<P, 2>, all_rows::<P, 3>, all_rows::<P, 4>][vectors - 2](step, call, progress);
        }
    }
}

/// Covers the call's rows with tiles.
///
/// # Safety
/// As for [`super::multiply`], with a panel of `VECTORS` vectors for `step`.
pub(super) unsafe fn all_rows<P: Step, const VECTORS: usize>(step: P, call: &MacroKernel<'_>, progress: &mut Progress) {
    while progress.row < call.rows {
        // Under four rows a tile waits for loads and for its own sums, so the last two share their rows evenly.
        let (height, count) = match call.rows - progress.row {
            left if left <= P::MR => (left, 1),
            left if left < P::MR + 4 => (left.div_ceil(2), 1),
            left => (P::MR, (left - 4) / P::MR),
        };
        // SAFETY: the panel has this many vectors, and these rows are the call's.
        unsafe {
            match height {
                1 => tiles::<P, 1, VECTORS>(step, call, progress, count),
                2 => tiles::<P, 2, VECTORS>(step, call, progress, count),
                3 => tiles::<P, 3, VECTORS>(step, call, progress, count),
                _ if const { P::MR == MR } && height == MR => tiles::<P, MR, VECTORS>(step, call, progress, count),
                _ if const { P::MR >= 5 } && height == 5 => tiles::<P, 5, VECTORS>(step, call, progress, count),
                _ => tiles::<P, 4, VECTORS>(step, call, progress, count),
            }
        }
    }
}

/// Computes the next `count` tiles of `ROWS` rows.
///
/// # Safety
/// As for [`all_rows`], and the call must have that many rows left.
#[inline(always)]
pub(super) unsafe fn tiles<P: Step, const ROWS: usize, const VECTORS: usize>(
    step: P,
    call: &MacroKernel<'_>,
    progress: &mut Progress,
    count: usize,
) {
    step.enter(
        #[inline(always)]
        move || {
            // No store can change a copy, so its fields are read once for all tiles.
            let call = if P::INTEGER { &{ *call } } else { call };
            for _ in 0..count {
                // SAFETY: the call has these rows left, and its panel has this many vectors.
                unsafe { tile::<P, ROWS, VECTORS>(step, call, progress) };
                progress.row += ROWS;
            }
        },
    );
}

/// # Safety
/// As for [`tiles`].
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn tile<P: Step, const ROWS: usize, const VECTORS: usize>(
    step: P,
    call: &MacroKernel<'_>,
    progress: &mut Progress,
) {
    let (s, first, lanes, panel_vectors) = (step.token(), progress.row, P::Token::LANES, tile_vectors::<P::Token>());
    let whole = P::WHOLE || VECTORS > panel_vectors;
    let edge = Edge::<VECTORS>(if whole { lanes } else { call.panel.columns - (VECTORS - 1) * lanes });
    let (out_stride, finish) = (call.out_stride, &call.finish);
    let Rescale { offsets, scales, codes } = if P::INTEGER { call.rescale } else { Rescale::NONE };
    let (narrows, widens) = (P::PAIRS && call.narrows, P::PAIRS && finish.residual_storage == Storage::Bf16);
    let size_if = |is_bf16: bool| if is_bf16 { size_of::<u16>() } else { size_of::<f32>() };
    let (out_size, residual_size) = (if codes.is_some() { 1 } else { size_if(narrows) }, size_if(widens));
    let out_step = out_stride.wrapping_mul(out_size as isize);
    let out = |r: usize| call.out.wrapping_byte_offset(((first + r) as isize).wrapping_mul(out_step));
    let residual_step = finish.residual_stride.wrapping_mul(residual_size as isize);
    let residual = |r: usize| finish.residual.wrapping_byte_offset(((first + r) as isize).wrapping_mul(residual_step));
    let mut sums = [[s.zero(); VECTORS]; ROWS];

    // SAFETY: every access is to a row and a column of the call, or to the padding of a panel's last vector.
    unsafe {
        if P::INTEGER {
            for v in 0..VECTORS {
                let offset = s.load(offsets.add(v * lanes).cast());
                for r in 0..ROWS {
                    sums[r][v] = offset;
                }
            }
        } else if call.accumulate {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    sums[r][v] = edge.load(s, out(r), v);
                }
            }
        }
        if P::RESUMES && !call.partial_sums.is_null() {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    let partial = s.load(call.partial_sums.add(((first + r) * panel_vectors + v) * lanes));
                    let total = s.with_bits(s.add_i32(s.to_bits(sums[r][v]), s.to_bits(partial)));
                    sums[r][v] = if P::INTEGER { total } else { partial };
                }
            }
        }
        if !finish.residual.is_null() {
            for r in 0..ROWS {
                for column in (0..VECTORS * lanes).step_by(LINE_BYTES / size_of::<f32>()) {
                    prefetch(residual(r).wrapping_byte_add(column * residual_size));
                }
            }
        }
        // The arena's lines were often last used on another core, which takes as long as memory to give them up.
        for r in 0..ROWS {
            for column in (0..VECTORS * lanes).step_by(LINE_BYTES / size_of::<f32>()) {
                prefetch_to_write(out(r).wrapping_byte_add(if codes.is_some() { 0 } else { column * out_size }));
            }
        }

        let (a_step, panel_step, panel_stride) = (call.a_step, call.panel.step, progress.panel_stride);
        let mut ahead = progress.ahead;
        // Bytes come in plain rows, and their tiles are often so shallow that asking would show.
        let batch = if P::INTEGER { &[BatchEntry { a_offset: 0, panel_row: 0 }] } else { call.batch };
        for (index, entry) in batch.iter().enumerate() {
            let mut a = [std::ptr::null(); ROWS];
            for r in 0..ROWS {
                a[r] = match call.a {
                    Rows::Strided { start, stride } => start.wrapping_offset((first + r) as isize * stride),
                    Rows::Indirect { .. } if P::INTEGER => unreachable!("bytes come in plain rows"),
                    Rows::Indirect { table, entry_stride } => *table.add(index * entry_stride + first + r),
                };
            }
            let mut position = entry.a_offset;
            let mut b = call.panel.skip(entry.panel_row).start;
            let mut remaining = call.k;
            while remaining > 0 {
                step.between_bursts();
                let steps = remaining.min(match step.burst_depth() {
                    Some(depth) => depth,
                    None if ahead >= progress.ahead_end => usize::MAX,
                    None => {
                        let stop = progress.ahead_end.min(ahead.wrapping_add(progress.burst));
                        while ahead < stop {
                            prefetch_far(ahead);
                            ahead = ahead.wrapping_add(LINE_BYTES);
                        }
                        BURST_DEPTH
                    }
                });
                remaining -= steps;
                for _ in 0..steps {
                    step.advance(&mut sums, Words(&a, position), (b, panel_stride));
                    position += a_step;
                    b = b.wrapping_offset(panel_step);
                }
            }
        }
        progress.ahead = ahead;

        if !scales.is_null() {
            for v in 0..VECTORS {
                let scale = s.load(scales.add(v * lanes));
                for r in 0..ROWS {
                    sums[r][v] = s.mul(s.to_f32(s.to_bits(sums[r][v])), scale);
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
        if widens {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    let addend = s.load_some_bf16(residual(r).cast::<u16>().add(v * lanes), edge.lanes(s, v));
                    sums[r][v] = s.add(sums[r][v], addend);
                }
            }
        } else if !finish.residual.is_null() {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    sums[r][v] = s.add(sums[r][v], edge.load(s, residual(r), v));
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
        if let Some(codes) = codes {
            return codes.store(s, sums, edge.0, |r| out(r).cast());
        }
        if narrows {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    step.store_nearest_bf16(out(r).cast::<u16>().add(v * lanes), sums[r][v], edge.lanes(s, v));
                }
            }
            return;
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                edge.store(s, out(r), v, sums[r][v]);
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
        // SAFETY: the row's columns are readable, and a masked load touches no others.
        unsafe {
            let from = row.wrapping_add(vector * S::LANES);
            if self.is_masked::<S>(vector) { s.load_partial(from, self.0) } else { s.load(from) }
        }
    }

    /// # Safety
    /// The row's columns must be writable.
    #[inline(always)]
    unsafe fn store<S: Simd>(self, s: S, row: *mut f32, vector: usize, value: S::F32) {
        // SAFETY: the row's columns are writable, and a masked store touches no others.
        unsafe {
            let to = row.wrapping_add(vector * S::LANES);
            if self.is_masked::<S>(vector) { s.store_partial(to, value, self.0) } else { s.store(to, value) }
        }
    }

    /// The lanes of a vector that are columns.
    #[inline(always)]
    fn lanes<S: Simd>(self, _: S, vector: usize) -> usize {
        if vector == VECTORS - 1 { self.0 } else { S::LANES }
    }

    #[inline(always)]
    fn is_masked<S: Simd>(self, vector: usize) -> bool {
        vector == VECTORS - 1 && self.0 < S::LANES
    }
}
