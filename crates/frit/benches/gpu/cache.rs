//! What a lookup in the kernel cache costs as the cache grows, beside what it saves.
//!
//! Compiling 10,000 kernels would take minutes, so the entries are distinct kernels' keys that share one compiled kernel.

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::time::Instant;

use frit::__private::device_buffer;
use frit::gpu::Gpu;
use frit::{DType, Result};
use frit_gpu::Function;
use frit_gpu::cache::{CacheOptions, KernelCache, Recipe};
use frit_gpu::lang::{Builder, Kernel};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{ROUNDS, medians, microseconds};

const ENTRIES: [usize; 3] = [100, 1000, 10_000];

struct Compiled(Function);

impl Recipe<Function> for Compiled {
    fn source(&self) -> String {
        String::new()
    }

    fn compile(&self, _: &str) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn load(&self, _: &[u8]) -> Result<Function> {
        Ok(self.0.clone())
    }
}

fn kernel(addend: u32) -> Result<Kernel> {
    let k = Builder::checked(256);
    let x = k.buffer(DType::U32, 1);
    x.set(k.thread(), x.get(k.thread()) + addend);
    k.finish()
}

pub fn run(gpu: &Gpu, is_small: bool) -> Result<()> {
    let (device, lookups) =
        (device_buffer(&gpu.zeros(DType::F32, &[1])?).gpu().clone(), if is_small { 100 } else { 100_000 });
    // The first kernel starts the compiler. The second is one that no cache on disk has seen.
    device.function(&kernel(u32::MAX)?)?;
    let fresh = std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.subsec_nanos());
    let (fresh, clock) = (kernel(fresh)?, Instant::now());
    let (compiled, miss) = (Compiled(device.function(&fresh)?), clock.elapsed());

    let keys = (1..=ENTRIES[2] as u32).map(|addend| Ok(kernel(addend)?.signature())).collect::<Result<Vec<_>>>()?;
    let mut rng = SmallRng::seed_from_u64(0);
    let fill = |entries: usize| {
        let cache = KernelCache::new(CacheOptions { capacity: NonZeroUsize::MAX, disk: None }, None);
        keys[..entries].iter().try_for_each(|&key| cache.get_or_make(key, &compiled).map(drop))?;
        // Hits all over a large cache also miss the SM's own, which hits on a fixed number of entries do not.
        let mut wanted = |among: usize| -> Vec<_> {
            (0..lookups).map(|_| keys[rng.random_range(0..among) * (entries / among)]).collect()
        };
        Ok((cache, [wanted(ENTRIES[0]), wanted(entries)]))
    };
    let caches = ENTRIES.into_iter().map(fill).collect::<Result<Vec<_>>>()?;
    let times = medians::<{ 2 * ENTRIES.len() }>(|_| {
        Ok(std::array::from_fn(|column| {
            let ((cache, wanted), clock) = (&caches[column / 2], Instant::now());
            assert!(wanted[column % 2].iter().all(|key| black_box(cache.get(key)).is_some()));
            clock.elapsed()
        }))
    })?;

    println!("The kernel cache: ns for a hit, the median of {ROUNDS} interleaved rounds of {lookups} in random order");
    println!("entries  on {} of them  on all", ENTRIES[0]);
    let times = times.map(|time| 1e3 * microseconds(time) / lookups as f64);
    for (entries, times) in ENTRIES.into_iter().zip(times.chunks(2)) {
        println!("{entries:7}{:16.1}{:8.1}", times[0], times[1]);
    }
    println!("a miss, which compiles a small kernel, took {:.1} ms", miss.as_secs_f64() * 1e3);
    Ok(())
}
