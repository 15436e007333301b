//! Bulk copies and mbarriers. A copy spoils its target at once, and lands only when its barrier's phase ends.

use frit_ir::{Result, ensure, error};

use super::group::Group;
use super::memory::{OFFSET_BITS, in_buffer};
use crate::lang::{Instruction, LINE_BYTES, Layout, Sweep, TensorMap, Term, Tiling};

#[derive(Default)]
pub struct Barrier {
    arrivals: u64,
    arrived: u64,
    expected_bytes: u64,
    /// The words that this phase's copies will write, and where.
    copied: Vec<(usize, u32)>,
    phases: u64,
}

impl Group<'_> {
    /// The barrier at an address, after ending its phase if that is complete.
    fn barrier(&mut self, address: u64) -> Result<&mut Barrier> {
        let barrier = self.barriers.get_mut(&address).ok_or_else(|| error!(Device, "an mbarrier was never set up"))?;
        if barrier.arrived == barrier.arrivals && barrier.expected_bytes == 4 * barrier.copied.len() as u64 {
            barrier.copied.drain(..).try_for_each(|(index, word)| self.shared.land(index, word))?;
            (barrier.arrived, barrier.expected_bytes, barrier.phases) = (0, 0, barrier.phases + 1);
        }
        Ok(barrier)
    }

    /// Whether these threads may all pass [`Instruction::AwaitPhase`].
    pub fn is_phase_over(&mut self, args: &[Term], threads: &[usize]) -> Result<bool> {
        threads.iter().try_fold(true, |all, &thread| {
            let parity = self.get(args[1], thread);
            Ok(all & (self.barrier(self.get(args[0], thread))?.phases % 2 != parity))
        })
    }

    pub fn bulk(&mut self, instruction: Instruction, args: &[Term], thread: usize) -> Result<()> {
        let args: Vec<_> = args.iter().map(|&arg| self.get(arg, thread)).collect();
        match instruction {
            Instruction::InitBarrier => {
                self.barriers.insert(args[0], Barrier { arrivals: args[1], ..Barrier::default() });
            }
            Instruction::CopyTensor { .. } => {
                let place: Vec<_> = args[3..].iter().map(|&coordinate| i64::from(coordinate as i32)).collect();
                let words = self.read_tensor(&self.kernel.interface.tensors[args[1] as usize], &place)?;
                ensure!(args[0].is_multiple_of(1024), Device, "a bulk copy's target is off its swizzle's alignment");
                let swizzled = |at: usize| args[0] as usize / 4 + (at ^ (at / 32 % 8 * 4));
                let copied: Vec<_> = words.into_iter().enumerate().map(|(at, word)| (swizzled(at), word)).collect();
                copied.iter().try_for_each(|&(index, _)| self.shared.land(index, u32::MAX))?;
                self.barrier(args[2])?.copied.extend(copied);
            }
            _ => {
                let barrier = self.barrier(args[0])?;
                ensure!(barrier.arrived < barrier.arrivals, Device, "an mbarrier has too many arrivals");
                barrier.arrived += 1;
                barrier.expected_bytes += args.get(1).unwrap_or(&0);
            }
        }
        Ok(())
    }

    /// The words of a copy's lines.
    fn read_tensor(&self, map: &TensorMap, place: &[i64]) -> Result<Vec<u32>> {
        let (layout, size) =
            (map.layout(&self.command.parameters).map(|&number| number as i64), map.element_bytes as i64);
        let strides = layout.axes[1..].iter().map(|[_, stride]| stride);
        let is_aligned = strides.chain([&layout.offset, &place[0]]).all(|elements| elements * size % 16 == 0);
        let is_whole = layout.axes[0][1] == 1 && layout.axes.iter().all(|&[length, _]| length > 0);
        ensure!(is_aligned && is_whole, Device, "a tensor map's layout is {layout:?}");

        let mut words = vec![0u32; map.tiling.lines() * LINE_BYTES / 4];
        let count = (layout.axes[0][0] - place[0]).clamp(0, LINE_BYTES as i64 / size) * size;
        let lines = bytemuck::cast_slice_mut::<_, u8>(&mut words).chunks_mut(LINE_BYTES);
        for (line, start) in lines.zip(line_starts(&layout, &map.tiling, place)?) {
            let axes = || start.iter().zip(&layout.axes);
            if axes().all(|(at, [length, _])| (0..*length).contains(at)) {
                let offset = layout.offset + axes().map(|(at, [_, stride])| at * stride).sum::<i64>();
                let (address, line) =
                    (((map.buffer as u64) << OFFSET_BITS) + (offset * size) as u64, &mut line[..count as usize]);
                in_buffer(&self.command.buffers, address, line.len(), |bytes| line.copy_from_slice(bytes))?;
            }
        }
        Ok(words)
    }
}

/// The coordinates of each line's first element.
fn line_starts(layout: &Layout<i64>, tiling: &Tiling, place: &[i64]) -> Result<Vec<Vec<i64>>> {
    let (first, tap) = place.split_at(layout.axes.len());
    // Along each axis but the first: where the lines start over, their last position, and their step.
    let walks: Vec<[i64; 3]> = match tiling {
        Tiling::Box(lengths) => {
            lengths.iter().zip(&first[1..]).map(|(&count, &at)| [at, at + count as i64 - 1, 1]).collect()
        }
        Tiling::Im2col { sweeps, .. } => {
            let walk = |(&Sweep { lower, upper, stride }, [length, _]): (_, &[i64; 2])| {
                [lower.into(), length - 1 + i64::from(upper), stride.into()]
            };
            sweeps.iter().zip(&layout.axes[1..]).map(walk).chain([[0, i64::MAX, 1]]).collect()
        }
    };
    let is_inside = walks.iter().zip(&first[1..]).all(|(&[low, high, _], at)| (low..=high).contains(at));
    ensure!(is_inside, Device, "a bulk copy starts outside its bounding box");
    let (mut position, mut starts) = (first.to_vec(), Vec::new());
    for _ in 0..tiling.lines() {
        let mut start = position.clone();
        start[1..].iter_mut().zip(tap).for_each(|(at, distance)| *at += distance);
        starts.push(start);
        for (at, &[low, high, step]) in position[1..].iter_mut().zip(&walks) {
            *at += step;
            if *at <= high {
                break;
            }
            *at = low;
        }
    }
    Ok(starts)
}
