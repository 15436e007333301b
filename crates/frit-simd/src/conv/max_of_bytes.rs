//! A maximum pool of bytes. It is a plain loop, which the compiler vectorizes.

use frit_ir::{Result, ensure};

use super::Sliding;
use super::geometry::Geometry;
use crate::axes::Split;
use crate::{Fault, Isa, Kernel, Task, dispatch};

/// The operands are the input and the output.
#[derive(Debug)]
pub struct MaxOfBytes {
    isa: Isa,
    geometry: Geometry,
    /// What makes the bytes unsigned.
    flip: u8,
    lines: Split,
}

impl MaxOfBytes {
    /// The fewest channels that it takes.
    pub const CHANNELS: usize = 16;

    /// # Errors
    /// As for [`Convolution::new`](super::Convolution::new), and when the channels are too few or apart.
    pub fn new(isa: Isa, sliding: Sliding<'_>, are_signed: bool, threads: usize) -> Result<Self> {
        let geometry = Geometry::new(sliding, false)?;
        assert_eq!(geometry.channels, geometry.output_channels);
        let fits = geometry.channel_pitch == 1 && geometry.channels >= Self::CHANNELS;
        ensure!(fits, Unsupported, "a pool of bytes needs {} neighboring channels", Self::CHANNELS);
        let cost =
            geometry.axes[2].output.saturating_mul(geometry.channels).saturating_mul(geometry.taps().div_ceil(4));
        Ok(Self {
            isa,
            geometry,
            flip: if are_signed { 0x80 } else { 0 },
            lines: Split::new(geometry.lines(), cost, threads),
        })
    }

    /// Takes `N` channels at a time, of which there must be so many.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
    #[inline(always)]
    unsafe fn pool<const N: usize>(&self, task: Task<'_>) {
        let (geometry @ Geometry { axes: [z, y, x], channels, .. }, flip) = (&self.geometry, self.flip);
        for line in self.lines.range(task.index) {
            let (image, [plane, row]) = geometry.locate(line);
            let (planes, rows) = (z.inside(plane), y.inside(row));
            for output in 0..x.output {
                let columns = x.inside(output);
                let to = task.operands[1].wrapping_offset((line * x.output + output) as isize * geometry.output_pitch);
                // The last piece overlaps the one before, instead of being partial.
                for channel in (0..*channels).step_by(N).map(|channel| channel.min(channels - N)) {
                    let (mut largest, start) = ([0; N], image as isize * geometry.batch_pitch + channel as isize);
                    for (_, plane) in planes.clone() {
                        for (_, row) in rows.clone() {
                            for (_, column) in columns.clone() {
                                let offset = start + plane * z.pitch + row * y.pitch + column * x.pitch;
                                // SAFETY: the pixel is inside the input, which has these channels.
                                let bytes = unsafe { task.operands[0].offset(offset).cast::<[u8; N]>().read() };
                                largest.iter_mut().zip(bytes).for_each(|(most, byte)| *most = (byte ^ flip).max(*most));
                            }
                        }
                    }
                    largest.iter_mut().for_each(|byte| *byte ^= flip);
                    // SAFETY: the pixel is this task's.
                    unsafe { to.add(channel).cast::<[u8; N]>().write(largest) };
                }
            }
        }
    }
}

// SAFETY: each task has lines of its own.
unsafe impl Kernel for MaxOfBytes {
    fn tasks(&self, _: usize) -> usize {
        self.lines.tasks
    }

    fn describe(&self) -> String {
        format!("{} pool, on bytes", self.isa)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the operands have the geometry, which has at least so many channels.
        dispatch!(self.isa, |_s| unsafe {
            if self.geometry.channels >= 64 { self.pool::<64>(task) } else { self.pool::<{ Self::CHANNELS }>(task) }
        });
        Ok(())
    }
}
