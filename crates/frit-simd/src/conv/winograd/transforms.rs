//! The three linear maps of Toom-Cook filtering, and the loops that apply them to vectors of channels.
//!
//! `N` values stand for a polynomial at zero, at pairs of opposite points, and at infinity, in that order. With `R`
//! taps, `N` inputs give `N + 1 - R` outputs for `N` products. A `SQUARE` tile applies each map along both axes.

use std::ops::Range;

use super::LINE_WORDS;
use crate::Simd;
use crate::axes::pieces;
use crate::conv::{Output, Run};
use crate::simd::prefetch_far;

/// The most points along one axis.
pub(super) const MAX_POINTS: usize = 8;
/// The most values of a tile.
pub(super) const MAX_VALUES: usize = 36;

/// The weights of each tap of a tile. Null stands for zeros.
pub(super) type Taps = [*const f32; 9];

/// The constants for `N` points.
struct Points {
    /// The positive point of each pair.
    pairs: [f32; 3],
    /// The polynomial in x² that is zero at all pairs, from its constant term up.
    vanishing: [f32; 4],
    /// For each pair, the same without that pair.
    others: [[f32; 4]; 3],
    /// The weight of the point zero in the first output.
    zero_weight: f32,
    /// The weight of each pair in each output. Dividing here leaves the filters, which cost most, with no factors.
    weights: [[f32; MAX_POINTS]; 3],
}

impl Points {
    const fn new(count: usize) -> Self {
        // Six points lose about a third as much precision at these as at the usual 1 and 2.
        let pairs: &[f64] = if count == 6 { &[0.625, 1.5] } else { &[0.5, 1.0, 2.0] };
        let vanishing = Self::polynomial(pairs, usize::MAX);
        let (others, weights) = ([[0.0; 4]; 3], [[0.0; MAX_POINTS]; 3]);
        let mut points = Self { pairs: [0.0; 3], vanishing, others, zero_weight: 1.0 / vanishing[0], weights };
        let mut pair = 0;
        while pair < pairs.len() {
            let (point, others) = (pairs[pair], Self::polynomial(pairs, pair));
            let square = point * point;
            let value = others[0] as f64 + square * (others[1] as f64 + square * others[2] as f64);
            (points.pairs[pair], points.others[pair]) = (point as f32, others);
            let (mut output, mut weight) = (0, 1.0 / (2.0 * square * value));
            while output < MAX_POINTS {
                points.weights[pair][output] = weight as f32;
                (output, weight) = (output + 1, weight * point);
            }
            pair += 1;
        }
        points
    }

    /// The product of `x² - point²` over all pairs but one. Its coefficients are exact.
    const fn polynomial(pairs: &[f64], skipped: usize) -> [f32; 4] {
        let (mut product, mut pair) = ([1.0, 0.0, 0.0, 0.0], 0);
        while pair < pairs.len() {
            let ([a, b, c, d], square) = (product, (pairs[pair] * pairs[pair]) as f32);
            if pair != skipped {
                product = [-square * a, a - square * b, b - square * c, c - square * d];
            }
            pair += 1;
        }
        product
    }
}

/// The maps for `N` points and `R` taps.
pub(super) struct Maps<const N: usize, const R: usize, const SQUARE: bool>;

#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the values in registers")]
impl<const N: usize, const R: usize, const SQUARE: bool> Maps<N, R, SQUARE> {
    const POINTS: Points = Points::new(N);
    const PAIRS: usize = N / 2 - 1;
    const OUTPUTS: usize = N + 1 - R;

    /// `Σ factors[j] * values[first + 2 j]` for `j` up to `degree`, where the last factor is one.
    #[inline(always)]
    fn alternate<S: Simd>(s: S, values: &[S::F32; N], first: usize, factors: [f32; 4], degree: usize) -> S::F32 {
        let mut sum = values[first + 2 * degree];
        for j in 0..degree {
            sum = s.mul_add(s.splat(factors[j]), values[first + 2 * j], sum);
        }
        sum
    }

    #[inline(always)]
    fn map_inputs<S: Simd>(s: S, inputs: &[S::F32; N]) -> [S::F32; N] {
        let mut values = *inputs;
        values[0] = Self::alternate(s, inputs, 0, Self::POINTS.vanishing, Self::PAIRS);
        values[N - 1] = Self::alternate(s, inputs, 1, Self::POINTS.vanishing, Self::PAIRS);
        for pair in 0..Self::PAIRS {
            let even = Self::alternate(s, inputs, 2, Self::POINTS.others[pair], Self::PAIRS - 1);
            let odd = Self::alternate(s, inputs, 1, Self::POINTS.others[pair], Self::PAIRS - 1);
            let point = s.splat(Self::POINTS.pairs[pair]);
            values[1 + 2 * pair] = s.mul_add(point, odd, even);
            values[2 + 2 * pair] = s.neg_mul_add(point, odd, even);
        }
        values
    }

    #[inline(always)]
    fn map_taps<S: Simd>(s: S, taps: &[S::F32; R]) -> [S::F32; N] {
        let mut values = [taps[0]; N];
        values[N - 1] = taps[R - 1];
        for pair in 0..Self::PAIRS {
            let point = Self::POINTS.pairs[pair];
            let (mut halves, mut power) = ([taps[0], taps[1]], 1.0);
            for tap in 2..R {
                power *= if tap % 2 == 0 { point * point } else { 1.0 };
                halves[tap % 2] = s.mul_add(s.splat(power), taps[tap], halves[tap % 2]);
            }
            values[1 + 2 * pair] = s.mul_add(s.splat(point), halves[1], halves[0]);
            values[2 + 2 * pair] = s.neg_mul_add(s.splat(point), halves[1], halves[0]);
        }
        values
    }

    /// The outputs, followed by zeros.
    #[inline(always)]
    fn map_products<S: Simd>(s: S, products: &[S::F32; N]) -> [S::F32; N] {
        let mut outputs = [s.zero(); N];
        outputs[0] = s.mul(s.splat(Self::POINTS.zero_weight), products[0]);
        outputs[Self::OUTPUTS - 1] = products[N - 1];
        for pair in 0..Self::PAIRS {
            let (plus, minus) = (products[1 + 2 * pair], products[2 + 2 * pair]);
            let halves = [s.add(plus, minus), s.sub(plus, minus)];
            for at in 0..Self::OUTPUTS {
                outputs[at] = s.mul_add(s.splat(Self::POINTS.weights[pair][at]), halves[at % 2], outputs[at]);
            }
        }
        outputs
    }

    /// Transforms `count` channels of one tile, from `first` on. Value `v` goes to `to + v * stride`.
    ///
    /// # Safety
    /// The channels must be at least a vector, readable in each of the tile's `pixels`, and writable in each value.
    unsafe fn inputs<S: Simd>(s: S, pixels: &[*const f32; MAX_VALUES], first: usize, count: usize, to: Values) {
        s.enter(
            #[inline(always)]
            move || {
                // The last vector overlaps the one before, instead of being partial.
                for at in (0..count).step_by(S::LANES).map(|at| at.min(count - S::LANES)) {
                    let mut tile = [[s.zero(); N]; N];
                    // SAFETY: there is at least a vector of channels, readable in each pixel and writable in each value.
                    unsafe {
                        for row in 0..if SQUARE { N } else { 1 } {
                            let mut line = [s.zero(); N];
                            for column in 0..N {
                                line[column] = s.load(pixels[row * N + column].add(first + at));
                            }
                            tile[row] = Self::map_inputs(s, &line);
                        }
                        for column in 0..N {
                            if SQUARE {
                                let mut line = [s.zero(); N];
                                for row in 0..N {
                                    line[row] = tile[row][column];
                                }
                                to.store_all(s, column * N, at, Self::map_inputs(s, &line));
                            } else {
                                s.store(to.at(column, at), tile[0][column]);
                            }
                        }
                    }
                }
            },
        );
    }

    /// Transforms `count` weights of each tap, and prefetches half as many of each of `ahead`.
    ///
    /// # Safety
    /// The weights must be whole vectors, readable in each tap, and writable in each value.
    unsafe fn filters<S: Simd>(s: S, taps: &Taps, ahead: &Taps, count: usize, to: Values) {
        s.enter(
            #[inline(always)]
            move || {
                for at in (0..count).step_by(S::LANES) {
                    if at % (2 * LINE_WORDS) == 0 {
                        for tap in 0..if SQUARE { R * R } else { R } {
                            prefetch_far(ahead[tap].wrapping_add(at / 2));
                        }
                    }
                    let mut tile = [[s.zero(); N]; R];
                    // SAFETY: the weights are whole vectors, readable in each tap and writable in each value.
                    unsafe {
                        for row in 0..if SQUARE { R } else { 1 } {
                            let mut line = [s.zero(); R];
                            for column in 0..R {
                                let tap = taps[row * R + column];
                                if SQUARE || !tap.is_null() {
                                    line[column] = s.load(tap.add(at));
                                }
                            }
                            tile[row] = Self::map_taps(s, &line);
                        }
                        if SQUARE {
                            for column in 0..N {
                                let mut line = [s.zero(); R];
                                for row in 0..R {
                                    line[row] = tile[row][column];
                                }
                                to.store_all(s, column * N, at, Self::map_taps(s, &line));
                            }
                        } else {
                            to.store_all(s, 0, at, tile[0]);
                        }
                    }
                }
            },
        );
    }

    /// Turns the products of some tiles, `pitch` elements apart, into these channels of their outputs, through the
    /// epilogue's head.
    ///
    /// # Safety
    /// The products must be readable in whole vectors, and the places' pixels must be the task's to write.
    unsafe fn outputs<S: Simd>(
        s: S,
        from: Values,
        pitch: usize,
        places: &[Place],
        output: &Output<'_>,
        channels: Range<usize>,
    ) {
        let output = *output;
        s.enter(
            #[inline(always)]
            move || {
                for (index, place) in places.iter().enumerate() {
                    let run = Run { count: place.run.count.min(Self::OUTPUTS), ..place.run };
                    for (at, lanes) in pieces(channels.len(), S::LANES) {
                        let (from, mut tile) = (from.skip(index * pitch + at), [[s.zero(); N]; N]);
                        // SAFETY: the products are readable in whole vectors, and the places' pixels are this task's to write.
                        unsafe {
                            for column in 0..N {
                                if SQUARE {
                                    let mut line = [s.zero(); N];
                                    for row in 0..N {
                                        line[row] = s.load(from.at(column * N + row, 0));
                                    }
                                    let line = Self::map_products(s, &line);
                                    for row in 0..Self::OUTPUTS {
                                        tile[row][column] = line[row];
                                    }
                                } else {
                                    tile[0][column] = s.load(from.at(column, 0));
                                }
                            }
                            for row in 0..if SQUARE { place.rows.min(Self::OUTPUTS) } else { 1 } {
                                let run = Run { first: run.first + row * place.row_step, ..run };
                                let line = Self::map_products(s, &tile[row]);
                                if lanes == S::LANES {
                                    output.finish(s, run, channels.start + at, S::LANES, line);
                                } else {
                                    output.finish(s, run, channels.start + at, lanes, line);
                                }
                            }
                        }
                    }
                }
            },
        );
    }

    pub fn loops<S: Simd>() -> Loops<S> {
        Loops { inputs: Self::inputs, filters: Self::filters, outputs: Self::outputs }
    }
}

/// The loops of one [`Maps`], which documents them.
pub(super) struct Loops<S> {
    pub inputs: unsafe fn(S, &[*const f32; MAX_VALUES], usize, usize, Values),
    pub filters: unsafe fn(S, &Taps, &Taps, usize, Values),
    pub outputs: unsafe fn(S, Values, usize, &[Place], &Output<'_>, Range<usize>),
}

/// An array for each of a tile's values.
#[derive(Clone, Copy)]
pub(super) struct Values {
    pub start: *mut f32,
    /// The elements from one value's array to the next.
    pub stride: usize,
}

impl Values {
    #[inline(always)]
    pub fn at(self, value: usize, index: usize) -> *mut f32 {
        self.start.wrapping_add(value * self.stride + index)
    }

    /// The same arrays without their first `count` elements.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self { start: self.at(0, count), ..self }
    }

    /// # Safety
    /// A vector at `index` must be writable in `N` arrays from `first` on.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the values in registers")]
    unsafe fn store_all<S: Simd, const N: usize>(self, s: S, first: usize, index: usize, vectors: [S::F32; N]) {
        for value in 0..N {
            // SAFETY: a vector at `index` is writable in each of these arrays.
            unsafe { s.store(self.at(first + value, index), vectors[value]) };
        }
    }
}

/// The output pixels of one tile.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// Those of its first row that lie inside the output.
    pub run: Run,
    /// The pixels from one row to the next.
    pub row_step: usize,
    /// The rows that lie inside the output.
    pub rows: usize,
}

/// Makes two rows of `f32` from each of `rows` rows of pairs of bf16 numbers.
///
/// # Safety
/// The rows, whose `columns` are whole vectors, must be readable, and twice as many writable.
pub(super) unsafe fn widen_pairs<S: Simd>(s: S, from: *const f32, [rows, columns]: [usize; 2], to: *mut f32) {
    s.enter(
        #[inline(always)]
        move || {
            for row in 0..rows {
                for column in (0..columns).step_by(S::LANES) {
                    // SAFETY: the rows are readable in whole vectors, and twice as many are writable.
                    unsafe {
                        let (pairs, to) =
                            (s.load(from.add(row * columns + column)), to.add(2 * row * columns + column));
                        s.store(to, s.with_bits(s.shl_i32(s.to_bits(pairs), 16)));
                        s.store(to.add(columns), s.and(pairs, s.with_bits(s.splat_i32(!0xffff))));
                    }
                }
            }
        },
    );
}
