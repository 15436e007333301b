//! The encoder of every format that has its own scales: round to nearest, after a short search for each group's scale.

use half::f16;

use super::decode::Block;
use super::{Affine, Factor, Integers, Plane, QuantFormat};

/// How far beyond the last level a group's extreme may be put, in shares of the levels' range. Clipping it makes the other
/// weights finer, and a least-squares fit then corrects the scale.
const STRETCHES: [f32; 3] = [1.0, 1.04, 0.96];

impl Plane {
    fn put(self, block: &mut [u8], field: usize, value: u32) {
        let (byte, shift) = self.locate(&Block(&[]), field);
        block[byte] |= ((value & self.mask()) << shift) as u8;
    }
}

impl Integers {
    fn bits(self) -> usize {
        self.planes.iter().map(|plane| plane.bits).sum()
    }

    /// The lowest and the highest that it holds.
    fn range(self) -> [f32; 2] {
        [0, (1 << self.bits()) - 1].map(|stored: i32| (stored - i32::from(self.zero)) as f32)
    }

    /// `stored` is the integer plus the zero point.
    fn put(self, block: &mut [u8], position: usize, stored: u32) {
        let mut rest = stored ^ if self.is_signed { 0x80 } else { 0 };
        for plane in self.planes {
            plane.put(block, position, rest);
            rest >>= plane.bits;
        }
    }
}

/// The one of `values` that is largest in size.
fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |most, &value| if value.abs() > most.abs() { value } else { most })
}

/// `a / b`, or zero where `b` is.
fn ratio(a: f32, b: f32) -> f32 {
    if b == 0.0 { 0.0 } else { a / b }
}

/// Writes `factors` so that their products come close to one of `wanted` for each group.
fn put_factors(factors: &[Factor], wanted: &[f32], block: &mut [u8]) {
    let [low, high] = factors.iter().fold([1.0; 2], |range, factor| match factor {
        Factor::Integer(integers) => integers.range(),
        Factor::SixBits(..) => [0.0, 63.0],
        _ => range,
    });
    let mut shared = extreme(wanted) / extreme(&[low, high]);
    let mut so_far = 1.0;
    for &factor in factors {
        let integers = wanted.iter().map(|&value| ratio(value, so_far).round().clamp(low, high) - low).enumerate();
        match factor {
            Factor::Negate => shared = -shared,
            Factor::F16(at) => block[at..at + 2].copy_from_slice(&f16::from_f32(shared).to_le_bytes()),
            Factor::F32(at) => block[at..at + 4].copy_from_slice(&shared.to_le_bytes()),
            Factor::E8M0(at) => block[at] = (shared.abs().log2().round() + 128.0) as u8,
            Factor::Integer(array) => integers.for_each(|(group, stored)| array.put(block, group, stored as u32)),
            Factor::SixBits(at, array) => integers.for_each(|(group, stored)| {
                let (own, stored) = (at + 4 * array + group % 4, stored as u8);
                if group < 4 {
                    block[own] |= stored;
                } else {
                    block[at + 4 + group] |= (stored & 15) << (4 * array);
                    block[own] |= stored >> 4 << 6;
                }
            }),
        }
        so_far *= factor.get(&Block(block), 0);
    }
}

impl QuantFormat {
    /// The quant whose level is nearest to `level`, and that level. Both count from the zero point.
    #[inline]
    fn nearest(&self, level: f32, [low, high]: [f32; 2]) -> (u32, f32) {
        let Some(levels) = self.levels else {
            let quant = (level.clamp(low, high) - low + 0.5) as u32;
            return (quant, quant as f32 + low);
        };
        let distance = |&(_, own): &(u32, f32)| (own - level).abs().to_bits();
        (0..).zip(*levels).min_by_key(distance).unwrap_or_default()
    }

    /// The scale and the offset that suit a group.
    fn fit(&self, weights: &[f32], range: [f32; 2]) -> [f32; 2] {
        let [least, most] = weights.iter().fold([0f32, f32::MIN], |[least, most], &x| [least.min(x), most.max(x)]);
        let (offset, plain) = match self.offset {
            [] => (0.0, extreme(weights) / self.levels.map_or(range[0], |levels| extreme(levels))),
            _ => (least, (most - least) / range[1]),
        };
        let trial = |stretch: f32| {
            let (inverse, mut product, mut square) = (ratio(stretch, plain), 0.0, 0.0);
            for weight in weights.iter().map(|weight| weight - offset) {
                let (_, level) = self.nearest(weight * inverse, range);
                (product, square) = (product + weight * level, square + level * level);
            }
            // The scale, and by how much it lowers the squared error.
            (ratio(product, square), ratio(product * product, square))
        };
        let best = STRETCHES.into_iter().map(trial).reduce(|best, next| if next.1 > best.1 { next } else { best });
        [best.map_or(plain, |(scale, _)| scale), offset]
    }

    /// Encodes finite `weights` as whole `blocks`, as many as both have.
    ///
    /// # Panics
    /// If the format is [bare](QuantFormat::is_bare).
    pub fn encode(&self, weights: &[f32], blocks: &mut [u8]) {
        assert!(!self.is_bare(), "a bare format has nowhere to keep a scale");
        let (range, mut scales, mut offsets) = (self.quants.range(), Vec::new(), Vec::new());
        for (block, weights) in blocks.chunks_exact_mut(self.bytes).zip(weights.chunks_exact(self.block)) {
            block.fill(0);
            scales.clear();
            offsets.clear();
            for [scale, offset] in weights.chunks_exact(self.group).map(|group| self.fit(group, range)) {
                scales.push(scale);
                offsets.push(offset);
            }
            put_factors(self.scale, &scales, block);
            put_factors(self.offset, &offsets, block);
            for (first, weights) in (0..).step_by(self.group).zip(weights.chunks_exact(self.group)) {
                let Affine { scale, offset, .. } = self.affine(&Block(block), first);
                let inverse = ratio(1.0, scale);
                for (position, weight) in (first..).zip(weights) {
                    self.quants.put(block, position, self.nearest((weight - offset) * inverse, range).0);
                }
            }
        }
    }
}
