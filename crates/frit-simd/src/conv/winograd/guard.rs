//! The check that keeps Winograd's method as accurate as a direct sum.
//!
//! The transforms mix all pixels of a tile, so each output's rounding error is in proportion to the tile's largest pixel,
//! whether its window holds that pixel or not. That is harmless only if all pixels have about the same magnitude, and if
//! the filters give every tap a part in every output. [`Gains::survey`] checks the filters when they are packed, and
//! [`Winograd::measure`] checks the pixels of each tile on every run. A tile that fails is summed directly.
//!
//! A pixel's magnitude is the sum of its channels' magnitudes, each weighted by how much the filters make of it. So a
//! large channel that an output ignores can't hide an outlier in another.

use std::sync::OnceLock;

use super::Winograd;
use crate::axes::pieces;
use crate::conv::geometry::{Axis, Geometry};
use crate::microkernel::Panel;
use crate::prepack::PackedMatrix;
use crate::{Simd, ThreadPool, dispatch};

/// The most that a tile's largest pixel may exceed its smallest. ResNet-50, DETR and VITS stay under this.
const MAX_SPREAD: f32 = 16.0;
/// How far an output's weights for one tap or one channel may be from the mean, and still count as ordinary.
const SLACK: f32 = 64.0;
/// A pixel's magnitude and a filter's total weight stay under these, so that no transform overflows.
const MAX_MAGNITUDE: f32 = 1e18;
const MAX_WEIGHT: f32 = 1e9;
/// Even a channel that the filters ignore goes through the transforms, so it has this gain.
const MIN_GAIN: f32 = 1e-12;

/// For each input channel, the share of an output's total weight that it has.
#[derive(Debug)]
pub(in crate::conv) struct Gains {
    /// What every output gives it, to within [`SLACK`].
    common: Vec<f32>,
    /// What some outputs give it beyond that.
    extra: Vec<f32>,
}

/// One channel's shares in some outputs.
#[derive(Clone, Copy)]
struct Shares {
    sum: f32,
    least: f32,
    most: f32,
}

impl Shares {
    const NONE: Self = Self { sum: 0.0, least: f32::INFINITY, most: 0.0 };

    #[inline(always)]
    fn add(&mut self, other: Self) {
        *self = Self { sum: self.sum + other.sum, least: self.least.min(other.least), most: self.most.max(other.most) };
    }
}

impl Gains {
    /// The gains of one `f32` matrix of `[taps × channels, outputs]`, or nothing if Winograd's method must not use it.
    ///
    /// That is so if a weight is huge or not finite, if some output's weights are small integers, whose sums are exact as
    /// written, or if some output all but ignores a tap or most of the channels, as a masked or pruned filter does.
    pub fn survey(matrix: &PackedMatrix, taps: usize, pool: &ThreadPool) -> Option<Self> {
        let channels = matrix.depth() / taps;
        let panels = Vec::from_iter((0..matrix.panels()).map(|_| OnceLock::new()));
        pool.for_each(panels.len(), &|index| {
            let panel = matrix.panel(0, index);
            // SAFETY: a packed panel has `taps * channels` rows of whole vectors.
            let shares = dispatch!(matrix.isa(), |s| unsafe { survey_panel(s, panel, taps, channels) });
            panels[index].get_or_init(|| shares);
        });
        let mut all = vec![Shares::NONE; channels];
        for shares in panels {
            all.iter_mut().zip(shares.into_inner().flatten()?).for_each(|(all, shares)| all.add(shares));
        }

        let outputs = all.iter().map(|shares| shares.sum).sum::<f32>().max(1.0);
        let gains = all.iter().map(|&Shares { sum, least, most }| {
            let mean = sum / outputs;
            let common = mean.min(least * SLACK);
            (common, mean.max(most / SLACK) - common + MIN_GAIN)
        });
        let (common, extra): (Vec<f32>, Vec<f32>) = gains.unzip();
        (common.iter().sum::<f32>() >= extra.iter().sum()).then_some(Self { common, extra })
    }
}

/// Each channel's shares in the outputs of one panel, or nothing if one of them rules the method out.
///
/// # Safety
/// The panel must have `taps * channels` readable rows of `f32`, which are padded with zeros to whole vectors.
#[inline(always)]
unsafe fn survey_panel<S: Simd>(s: S, panel: Panel, taps: usize, channels: usize) -> Option<Vec<Shares>> {
    let weight = |row: usize, column: usize| panel.skip(row).start.cast::<f32>().wrapping_add(column);
    let mut shares = vec![Shares::NONE; channels];
    for (first, lanes) in pieces(panel.columns, S::LANES) {
        let (mut total, mut lightest_tap) = (s.zero(), s.splat(f32::INFINITY));
        for tap in 0..taps {
            let mut sum = s.zero();
            for channel in 0..channels {
                // SAFETY: this is a vector of one of the panel's rows.
                sum = s.add(sum, s.abs(unsafe { s.load(weight(tap * channels + channel, first)) }));
            }
            (total, lightest_tap) = (s.add(total, sum), s.min(lightest_tap, sum));
        }
        let uses_all_taps = s.le(total, s.mul(lightest_tap, s.splat(SLACK * taps as f32)));
        if !s.all(s.mask_and(uses_all_taps, s.le(total, s.splat(MAX_WEIGHT)))) {
            return None;
        }
        for (lane, &total) in s.to_array(total)[..lanes].iter().enumerate() {
            // SAFETY: these are the rows of one of the panel's columns.
            let weights = (0..taps * channels).map(|row| unsafe { *weight(row, first + lane) });
            if total >= f32::MIN_POSITIVE && are_small_integers(weights, total / (taps * channels) as f32) {
                return None;
            }
        }

        // An output with no weights is exactly zero by any method.
        let has_weights = s.le(s.splat(f32::MIN_POSITIVE), total);
        let scale = s.select(has_weights, s.div(s.splat(1.0), total), s.zero());
        for (channel, shares) in shares.iter_mut().enumerate() {
            let mut sum = s.zero();
            for tap in 0..taps {
                // SAFETY: this is a vector of one of the panel's rows.
                sum = s.add(sum, s.abs(unsafe { s.load(weight(tap * channels + channel, first)) }));
            }
            let share = s.mul(sum, scale);
            let least = -s.max_lanes(s.select(has_weights, s.neg(share), s.splat(f32::NEG_INFINITY)));
            shares.add(Shares { sum: s.sum_lanes(share), least, most: s.max_lanes(share) });
        }
    }
    Some(shares)
}

/// Whether weights of this mean magnitude are integers, or integers of about ten bits over a power of two.
fn are_small_integers(mut weights: impl Iterator<Item = f32>, mean: f32) -> bool {
    let unit = (f64::from(mean).log2().floor() - 9.0).exp2().min(1.0);
    weights.all(|weight| (f64::from(weight) / unit).fract() == 0.0)
}

/// Bounds on the magnitudes of some pixels.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    least: f32,
    /// Infinite if a value is NaN.
    most: f32,
}

impl Spread {
    pub const NONE: Self = Self { least: f32::INFINITY, most: 0.0 };

    /// That of the pixels of both.
    #[inline(always)]
    pub fn with(self, other: Self) -> Self {
        let least = if other.least < self.least { other.least } else { self.least };
        Self { least, most: if other.most > self.most { other.most } else { self.most } }
    }

    /// Whether the transforms may mix these pixels.
    pub fn is_even(self) -> bool {
        self.most <= MAX_SPREAD * self.least && self.most <= MAX_MAGNITUDE
    }
}

impl Winograd {
    /// Measures the pixels under a line of cells, from the cell `first` on, whose outputs start at `[plane, row]`.
    ///
    /// Neighboring tiles overlap, so an entry of `spreads` covers only a tile's first `N` columns, where `N` is the number
    /// of its outputs. The tile's other columns are in the entries of the cells after it.
    ///
    /// # Safety
    /// `image` must be one image of the input that the geometry describes.
    pub(super) unsafe fn measure<S: Simd, const N: usize>(
        &self,
        s: S,
        image: *const f32,
        [plane, row, first]: [usize; 3],
        spreads: &mut [Spread],
    ) {
        let Geometry { axes: [z, y, x], channels, .. } = self.geometry;
        let (common, extra, lines) = (self.gains.common.as_ptr(), self.gains.extra.as_ptr(), self.sides[0].points);
        let (planes, rows) = (z.inside(plane), Axis { taps: lines, ..y }.inside(row));
        s.enter(
            #[inline(always)]
            move || {
                let (mut cell, mut tile) = (first, 0);
                for entry in spreads {
                    let start = (cell * N * x.dilation + tile) as isize - x.before;
                    (cell, tile) = if tile + 1 < x.dilation { (cell, tile + 1) } else { (cell + 1, 0) };
                    let columns: [isize; N] = std::array::from_fn(|at| start + (at * x.dilation) as isize);
                    *entry = Spread::NONE;
                    // A pixel inside the input stands in for those in the padding.
                    let Some(inside) = columns.into_iter().find(|&column| x.holds(column)) else { continue };
                    let offsets = columns.map(|column| if x.holds(column) { column } else { inside } * x.pitch);

                    let (mut spread, mut most_extra, mut total) = (Spread::NONE, s.zero(), 0.0);
                    for (_, plane) in planes.clone() {
                        for (_, row) in rows.clone() {
                            let line = image.wrapping_offset(plane * z.pitch + row * y.pitch);
                            let mut sums = [[s.zero(); 2]; N];
                            // The last vector overlaps the one before, instead of being partial.
                            for at in (0..channels).step_by(S::LANES).map(|at| at.min(channels - S::LANES)) {
                                // SAFETY: the pixels are inside the image. They and the gains have `channels` values, which
                                // are at least a vector.
                                unsafe {
                                    let (common, extra) = (s.load(common.add(at)), s.load(extra.add(at)));
                                    for (sums, offset) in sums.iter_mut().zip(offsets) {
                                        let value = s.abs(s.load(line.offset(offset).add(at)));
                                        *sums = [s.mul_add(value, common, sums[0]), s.mul_add(value, extra, sums[1])];
                                    }
                                }
                            }
                            for [common, extra] in sums {
                                let magnitude = s.sum_lanes(common);
                                spread = spread.with(Spread { least: magnitude, most: magnitude });
                                (most_extra, total) = (s.max(most_extra, extra), total + magnitude);
                            }
                        }
                    }
                    spread.most = if total.is_nan() { f32::INFINITY } else { spread.most + s.sum_lanes(most_extra) };
                    *entry = spread;
                }
            },
        );
    }
}
