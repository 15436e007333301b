//! Cooperative matrices. Each warp's fragment is kept whole, row by row.

use frit_ir::{DType, Result, Scalar, ensure};

use super::group::Group;
use crate::lang::{Cooperation, FRAGMENT, Fragment, Lines, Term, WARP};

impl Group<'_> {
    pub fn cooperate(&mut self, fragment: Fragment, operation: Cooperation, active: &[usize]) -> Result<()> {
        ensure!(active.len() == self.kernel.threads(), Device, "some threads miss {operation:?}");
        let places = || (0..FRAGMENT).flat_map(|row| (0..FRAGMENT).map(move |column| (row, column)));
        for warp in 0..active.len() / WARP {
            let elements = match operation {
                Cooperation::Zero | Cooperation::Clear => vec![0.0; FRAGMENT * FRAGMENT],
                Cooperation::Load { lines, pitch, start } => {
                    let start = self.aligned(warp, start, pitch)?;
                    let element = |(row, column)| {
                        let (line, at) = if lines == Lines::RightColumns { (column, row) } else { (row, column) };
                        let bits = self.half(warp, 4 * (start + line * pitch) + 2 * at)?;
                        Ok(Scalar::from_bits(DType::F16, bits.into()).to_f64() as f32)
                    };
                    places().map(element).collect::<Result<_>>()?
                }
                Cooperation::MultiplyAdd([left, right]) => {
                    let [sums, left, right] = [fragment, left, right].map(|own| &self.fragments[&(warp, own)]);
                    let element = |(row, column)| {
                        let products =
                            (0..FRAGMENT).map(|at| left[row * FRAGMENT + at] * right[at * FRAGMENT + column]);
                        sums[row * FRAGMENT + column] + products.sum::<f32>()
                    };
                    places().map(element).collect()
                }
                Cooperation::Post { pitch, start } => {
                    let start = self.kernel.interface.shared_words + self.aligned(warp, start, pitch)?;
                    for ((row, column), sum) in places().zip(&self.fragments[&(warp, fragment)]) {
                        self.shared.write(warp, start + row * pitch + column, sum.to_bits())?;
                    }
                    continue;
                }
            };
            self.fragments.insert((warp, fragment), elements);
        }
        Ok(())
    }

    /// The word where a warp's fragment starts.
    fn aligned(&self, warp: usize, start: Term, pitch: usize) -> Result<usize> {
        let first = self.get(start, warp * WARP);
        let is_uniform = (0..WARP).all(|lane| self.get(start, warp * WARP + lane) == first);
        ensure!(
            is_uniform && (first as usize | pitch).is_multiple_of(4),
            Device,
            "a fragment has no one aligned place"
        );
        Ok(first as usize)
    }
}
