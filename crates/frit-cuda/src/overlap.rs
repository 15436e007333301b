//! How a launch that starts before the last one ends should use the SMs' shared memory.

use frit_gpu::Capabilities;

/// What the driver keeps of the shared memory for each workgroup.
const RESERVED_BYTES: u32 = 1024;

/// A kernel with this much shared memory works in tiles, and each of its workgroups keeps an SM busy.
const TILED_BYTES: u32 = 4096;

/// With more workgroups than this for each SM, the ones that start late even the work out.
const FEW_GROUPS: u32 = 6;

/// A launch with no more workgroups than this for each SM is over too soon to miss the first-level cache.
const BRIEF_GROUPS: u32 = 4;

/// The share of the most shared memory that kernels which stream all ask for. The rest stays first-level cache.
pub const STREAMING_PERCENT: i32 = 72;

/// A GPU's SMs.
#[derive(Clone, Copy)]
pub struct Multiprocessors {
    count: u32,
    /// The shared memory of each.
    bytes: u32,
}

impl Multiprocessors {
    pub fn of(capabilities: &Capabilities) -> Self {
        Self { count: capabilities.multiprocessors as u32, bytes: capabilities.shared_bytes as u32 + RESERVED_BYTES }
    }

    /// The shared memory to ask for, for each of `groups` that need `needed`. It is greatest for one workgroup.
    ///
    /// Early groups go wherever there is room, and would crowd onto the SMs that the last launch has left. Asking
    /// for more than they need lets no SM take more than its share.
    pub fn shared_bytes(self, groups: u32, needed: u32) -> u32 {
        let (share, excluding) =
            (groups.div_ceil(self.count), |groups: u32| self.bytes / groups - RESERVED_BYTES + 256);
        // Where only two fit as it is, the second place is better left to the next launch.
        let may_crowd = share <= FEW_GROUPS && (TILED_BYTES..excluding(3)).contains(&needed);
        if may_crowd { needed.max(excluding(share + 1) / 128 * 128) } else { needed }
    }

    /// Whether a launch should have as little first-level cache as can be. A SM must be idle to divide its memory
    /// anew between that and shared memory, so launches only overlap where they agree.
    pub fn gives_up_cache(self, groups: u32) -> bool {
        groups <= BRIEF_GROUPS * self.count
    }
}

#[cfg(test)]
mod tests {
    use frit_gpu::Language;

    use super::*;

    #[test]
    fn a_processor_fits_its_share_of_the_groups_and_no_more() {
        let multiprocessors = Multiprocessors::of(&Capabilities::typical(Language::Cuda));
        let fitting =
            |groups, needed| multiprocessors.bytes / (multiprocessors.shared_bytes(groups, needed) + RESERVED_BYTES);
        assert_eq!([1, 132, 133, 264, 265, 792].map(|groups| fitting(groups, 16 << 10)), [1, 1, 2, 2, 3, 6]);
        for (groups, needed) in [(793, 16 << 10), (100, 0), (100, 96 << 10), (600, 60 << 10)] {
            assert_eq!(multiprocessors.shared_bytes(groups, needed), needed);
        }
    }
}
