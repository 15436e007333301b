//! Direct sums, for the tiles that Winograd's transforms must not mix.

use super::transforms::{MAX_POINTS, Place, widen_pairs};
use super::{WIDENED, Winograd};
use crate::Simd;
use crate::axes::{divide, pieces};
use crate::conv::geometry::Geometry;
use crate::conv::{Job, Run};
use crate::microkernel::{self, Finish, MacroKernel, Panel, Rows};

impl Winograd {
    /// Computes the channels of panel `index` of some tiles' outputs, through the epilogue's head.
    ///
    /// # Safety
    /// `job` must hold the tensors that the geometry describes, and scratch memory that starts with a pixel of zeros. The
    /// places must be the task's to write.
    pub(super) unsafe fn sum_directly<S: Simd>(&self, s: S, job: &Job<'_>, places: &[Place], index: usize) {
        let Geometry { axes: [z, y, x], batch_pitch, channels, .. } = self.geometry;
        let (panel, width, taps) = (job.filters.panel(0, index), self.isa.nr(), self.geometry.taps());
        let widened = job.scratch.wrapping_add(self.scratch.0[5]).cast::<f32>();
        let block_depth = if self.is_paired { self.sides[1].taps * WIDENED } else { channels };

        let lines = |place: &Place| {
            let Place { run, row_step, rows } = *place;
            (0..rows).map(move |row| Run { first: run.first + row * row_step, ..run })
        };
        for run in places.iter().flat_map(lines) {
            let (line, column) = divide(run.first, x.output);
            let (image, [plane, row]) = self.geometry.locate(line);
            let (out, head) = (job.output.at(run.first, index * width), job.output.head.at(run.first, index * width));
            let head = Finish { residual_stride: head.residual_stride * run.step as isize, ..head };
            for tap in 0..taps {
                let (outer, x_tap) = divide(tap, x.taps);
                let (z_tap, y_tap) = divide(outer, y.taps);
                let (plane, row) = (z.source(plane, z_tap), y.source(row, y_tap));
                for (first, depth) in pieces(channels, block_depth) {
                    let mut pixels = [job.scratch.cast_const().cast::<f32>(); MAX_POINTS];
                    for (at, pixel) in pixels[..run.count].iter_mut().enumerate() {
                        let column = x.source(column + at * run.step, x_tap);
                        if z.holds(plane) && y.holds(row) && x.holds(column) {
                            let offset = image as isize * batch_pitch + plane * z.pitch + row * y.pitch;
                            *pixel = job.input.wrapping_offset(offset + column * x.pitch).wrapping_add(first);
                        }
                    }
                    let mut weights = panel.skip((tap * channels + first) >> u32::from(self.is_paired));
                    if self.is_paired {
                        let row = panel.columns.next_multiple_of(S::LANES);
                        // SAFETY: these rows are the panel's, and scratch memory has room for `block_depth` widened ones.
                        unsafe { widen_pairs(s, weights.start.cast(), [depth / 2, row], widened) };
                        weights = Panel::of_f32(widened, row as isize, panel.columns);
                    }
                    let left = Rows::Indirect { table: pixels.as_ptr().cast(), entry_stride: 0 };
                    let call = MacroKernel {
                        accumulate: tap > 0 || first > 0,
                        finish: if tap + 1 == taps && first + depth == channels { head } else { Finish::NONE },
                        ..MacroKernel::new(run.count, depth, left, weights, out, job.output.pitch * run.step as isize)
                    };
                    // SAFETY: each pixel is inside the input or is the zeros, and the run's outputs are the task's.
                    unsafe { microkernel::multiply(self.isa, &call) };
                }
            }
        }
    }
}
