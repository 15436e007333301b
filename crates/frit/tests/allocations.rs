//! What runs and sessions take from the heap. The counts are the whole process's, so there is one test.

#[path = "support/decoders.rs"]
#[expect(dead_code, reason = "other tests use the rest")]
mod decoders;

use std::alloc::System;

use decoders::Decoder;
use frit::{DType, Device, Graph, Outputs, Profile, Program, Result, Tensor, TensorView, Window};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, Stats, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const WIDTH: usize = 64;

/// A convolution, attention and a normalization over `x [batch, WIDTH, length]`.
fn program() -> Result<Program> {
    let mut g = Graph::new();
    let x = g.input("x", DType::F32, ["batch".into(), WIDTH.into(), "length".into()])?;
    let filters = g.constant(Tensor::new(&[WIDTH, WIDTH, 3], vec![0.01f32; WIDTH * WIDTH * 3])?)?;
    let features = g.conv(x, filters, None, &Window::default().with_pads(&[(1, 1)]))?;
    let rows = g.gelu(features).and_then(|features| g.transpose(features, &[0, 2, 1]))?;
    let weights = g.constant(Tensor::new(&[WIDTH, WIDTH], vec![0.01f32; WIDTH * WIDTH])?)?;
    let mixed = g.matmul(rows, weights).and_then(|queries| g.attention(queries, rows, rows, None))?;
    g.normalize(mixed, &[-1], 1e-5).and_then(|y| g.output("y", y))?;
    g.compile(Device::Cpu, Profile::default().with_threads(2))
}

fn during(work: impl FnOnce()) -> Stats {
    let region = Region::new(HEAP);
    work();
    region.change()
}

fn allocations(work: impl FnOnce()) -> usize {
    let stats = during(work);
    stats.allocations + stats.reallocations
}

/// Only the first token at each capacity may allocate.
fn warm_tokens_allocate_nothing(name: &str) {
    let (mut decoder, mut outputs) = (Decoder::new(name, Device::Cpu, Profile::default(), 1), Outputs::default());
    for length in 1..=256usize {
        let inputs = decoder.next(1, 0);
        let count = allocations(|| decoder.session.run_into(&inputs, &mut outputs).unwrap());
        assert!(count == 0 || [1, 65, 129].contains(&length), "{name} allocates {count} times at {length} tokens");
    }
}

fn kept(stats: Stats) -> isize {
    stats.bytes_allocated as isize - stats.bytes_deallocated as isize
}

#[test]
fn warm_runs_allocate_nothing_and_memory_stays_flat() {
    let (program, values) = (program().unwrap(), vec![0.5f32; 4 * WIDTH * 200]);
    let (mut session, mut outputs) = (program.session(), Outputs::default());
    let mut run = |batch: usize, length: usize| {
        let shape = [batch, WIDTH, length];
        session
            .run_into([("x", TensorView::new(&shape, &values[..batch * WIDTH * length]).unwrap())], &mut outputs)
            .unwrap();
    };

    let mut alternate = || [(4, 200), (1, 7), (2, 33)].into_iter().for_each(|(batch, length)| run(batch, length));
    alternate();
    assert_eq!(allocations(|| (0..5).for_each(|_| alternate())), 0);

    let mut rng = SmallRng::seed_from_u64(0);
    let mut vary = |runs: usize| (0..runs).for_each(|_| run(rng.random_range(1..4), rng.random_range(1..40)));
    vary(300);
    let runs = std::env::var("FRIT_TEST_RUNS").map_or(2000, |runs| runs.parse().unwrap());
    let growth = kept(during(|| vary(runs)));
    assert!(growth < 64 << 10, "the heap grew by {growth} bytes");
    assert!(session.memory_bytes() < 4 << 20, "the arena grew to {} bytes", session.memory_bytes());

    decoders::PADDED.into_iter().for_each(warm_tokens_allocate_nothing);

    let mut sessions = Vec::with_capacity(8);
    let taken = kept(during(|| sessions.extend((0..8).map(|_| program.clone().session()))));
    assert!(taken < (WIDTH * WIDTH * 4) as isize, "eight sessions took {taken} bytes, as if they copied weights");
}
