//! The size of the cache that kernels block for.

use std::sync::OnceLock;

/// The bytes of a cache line.
pub(crate) const LINE_BYTES: usize = 64;
/// The 32-bit words of one.
pub(crate) const LINE_WORDS: usize = LINE_BYTES / size_of::<f32>();

/// What is assumed where the processor does not say: no more than any recent core has.
const ASSUMED_L2: usize = 512 << 10;

/// The bytes of one core's second-level cache.
pub fn l2_bytes() -> usize {
    static BYTES: OnceLock<usize> = OnceLock::new();
    // Hypervisors report what they like, so the answer is held to a plausible range.
    *BYTES.get_or_init(|| detect_l2().map_or(ASSUMED_L2, |bytes| bytes.clamp(256 << 10, 2 << 20)))
}

/// Reads the cache descriptions that Intel lists under leaf 4 of `cpuid`, and AMD in the same form under its own.
#[cfg(target_arch = "x86_64")]
fn detect_l2() -> Option<usize> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};

    let field = |word: u32, first: u32, bits: u32| (word >> first) as usize & ((1 << bits) - 1);
    let leaves = [4, 0x8000_001d].into_iter().filter(|&leaf| __cpuid(leaf & 0x8000_0000).eax >= leaf);
    let caches = leaves.flat_map(|leaf| {
        (0..8).map(move |index| __cpuid_count(leaf, index)).take_while(move |cache| field(cache.eax, 0, 5) != 0)
    });
    let cache = caches.into_iter().find(|cache| field(cache.eax, 5, 3) == 2)?;
    let (ways, partitions, line) = (field(cache.ebx, 22, 10), field(cache.ebx, 12, 10), field(cache.ebx, 0, 12));
    ((ways + 1) * (partitions + 1) * (line + 1)).checked_mul(cache.ecx as usize + 1)
}

#[cfg(not(target_arch = "x86_64"))]
fn detect_l2() -> Option<usize> {
    None
}
