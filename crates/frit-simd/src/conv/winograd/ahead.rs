//! Prefetching a long signal, which streams from memory while its few filters stay in the cache.

use std::ops::Range;

use crate::microkernel::Region;

/// Memory that a task's products bring in between them, so that the transforms don't wait for it.
pub(super) struct Lookahead {
    regions: [Region; 3],
    /// The bytes of one product's turn.
    share: usize,
}

impl Lookahead {
    /// Deals out `regions`, in order, over `turns` products.
    pub fn new(regions: [Region; 3], turns: usize) -> Self {
        let used = regions.iter().filter(|region| region.bytes > 0).count();
        let longest = regions.iter().map(|region| region.bytes).max().unwrap_or(0);
        Self { regions, share: longest.div_ceil((turns / used.max(1)).max(1)) }
    }

    /// Some pixels of a tensor, or nothing if there is no tensor or if there are gaps between its pixels.
    pub fn region(start: *const f32, pitch: isize, channels: usize, pixels: Range<usize>) -> Region {
        if start.is_null() || pitch != channels as isize {
            return Region::NONE;
        }
        Region {
            start: start.wrapping_add(pixels.start * channels).cast(),
            bytes: pixels.len() * channels * size_of::<f32>(),
        }
    }

    pub fn next_turn(&mut self) -> Region {
        let Some(region) = self.regions.iter_mut().find(|region| region.bytes > 0) else { return Region::NONE };
        let turn = Region { start: region.start, bytes: region.bytes.min(self.share) };
        *region = Region { start: turn.start.wrapping_add(turn.bytes), bytes: region.bytes - turn.bytes };
        turn
    }
}
