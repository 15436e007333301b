//! Bilinear resampling, as weights along one axis.

/// How transformers resizes each kind of grid.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Shrinking widens the filter, and levels are rounded to whole numbers after each axis.
    Picture,
    /// Neither.
    Mask,
}

impl Kind {
    fn round(self, values: &mut [f32]) {
        if self == Self::Picture {
            values.iter_mut().for_each(|level| *level = f32::from((*level + 0.5) as u8));
        }
    }
}

/// For each output position, the first input position that it reads and the weights from there on.
struct Taps(Vec<(usize, Vec<f32>)>);

impl Taps {
    /// Stretches `from` positions to `to`, with centers at half pixels.
    fn new(from: usize, to: usize, kind: Kind) -> Self {
        let scale = from as f64 / to as f64;
        let reach = if kind == Kind::Picture { scale.max(1.0) } else { 1.0 };
        let taps = |position: usize| {
            let center = (position as f64 + 0.5) * scale;
            let (first, end) = ((center - reach + 0.5) as usize, ((center + reach + 0.5) as usize).min(from));
            let weights: Vec<_> =
                (first..end).map(|at| (1.0 - (at as f64 + 0.5 - center).abs() / reach).max(0.0)).collect();
            let total: f64 = weights.iter().sum();
            (first, weights.iter().map(|weight| (weight / total) as f32).collect())
        };
        Self((0..to).map(taps).collect())
    }

    /// Resamples one line of pixels.
    fn along<T: Copy + Into<f32>, const CHANNELS: usize>(&self, line: &[[T; CHANNELS]], out: &mut Vec<f32>) {
        out.extend(self.0.iter().flat_map(|(first, weights)| {
            let add = |sums: [f32; CHANNELS], (pixel, weight): (&[T; CHANNELS], &f32)| {
                std::array::from_fn(|channel| sums[channel] + weight * pixel[channel].into())
            };
            line[*first..].iter().zip(weights).fold([0.0; CHANNELS], add)
        }));
    }
}

/// Resizes a row-major picture, and gives each line of the result to `visit`.
///
/// Sizes are a width and a height, and none is zero.
pub fn resize<T: Copy + Into<f32>, const CHANNELS: usize>(
    pixels: &[[T; CHANNELS]],
    from: [usize; 2],
    to: [usize; 2],
    kind: Kind,
    mut visit: impl FnMut(&[f32]),
) {
    let (across, length) = (Taps::new(from[0], to[0], kind), to[0] * CHANNELS);
    let (mut line, mut narrowed) = (vec![0.0; length], Vec::new());
    // Only the lines in use are held at their new width, from this one on.
    let mut held = 0;
    for (first, weights) in Taps::new(from[1], to[1], kind).0 {
        narrowed.drain(..((first - held) * length).min(narrowed.len()));
        held = first;
        for source in first + narrowed.len() / length..first + weights.len() {
            across.along(&pixels[source * from[0]..][..from[0]], &mut narrowed);
            kind.round(&mut narrowed[(source - first) * length..]);
        }
        line.fill(0.0);
        for (source, weight) in narrowed.chunks_exact(length).zip(weights) {
            line.iter_mut().zip(source).for_each(|(sum, value)| *sum += weight * value);
        }
        kind.round(&mut line);
        visit(&line);
    }
}

/// One axis of RoIAlign with `aligned` off: for each of `bins` parts of `start..end`, its weights on all `side` cells.
pub fn roi_weights(start: f32, end: f32, bins: usize, side: usize) -> Vec<f32> {
    let bin = (end - start).max(1.0) / bins as f32;
    let samples = bin.ceil() as usize;
    let mut weights = vec![0.0; bins * side];
    for (index, weights) in weights.chunks_exact_mut(side).enumerate() {
        let places =
            (0..samples).map(|sample| start + index as f32 * bin + (sample as f32 + 0.5) * bin / samples as f32);
        for place in places.filter(|place| (-1.0..=side as f32).contains(place)) {
            let place = place.clamp(0.0, (side - 1) as f32);
            weights[place as usize] += (1.0 - place.fract()) / samples as f32;
            weights[(place as usize + 1).min(side - 1)] += place.fract() / samples as f32;
        }
    }
    weights
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_interpolates_and_shrinking_averages() {
        let resized = |levels: &[u8], from, to, kind| {
            let mut lines = Vec::new();
            resize(levels.as_chunks::<1>().0, from, to, kind, |line| lines.extend_from_slice(line));
            lines
        };
        assert_eq!(resized(&[0, 8], [2, 1], [4, 1], Kind::Mask), [0.0, 2.0, 6.0, 8.0]);
        assert_eq!(resized(&[0, 8], [1, 2], [1, 4], Kind::Picture), [0.0, 2.0, 6.0, 8.0]);
        let stripe = [0, 0, 0, 0, 0, 4, 0, 64];
        assert_eq!(resized(&stripe, [1, 8], [1, 2], Kind::Mask), [0.0, 2.0]);
        assert_eq!(resized(&stripe, [1, 8], [1, 2], Kind::Picture)[1], ((4.0 * 0.875 + 64.0 * 0.625) / 3.5f32).round());
    }

    #[test]
    fn a_bin_averages_its_samples_and_drops_those_outside() {
        assert_eq!(roi_weights(0.0, 2.0, 1, 4), [0.25, 0.5, 0.25, 0.0]);
        assert_eq!(roi_weights(3.0, 5.0, 2, 4), [0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    }
}
