//! What sessions cost each other on the CPU, and what an idle one costs: 6 feed-forward blocks on 128 rows of 384.

use std::thread;
use std::time::{Duration, Instant};

use frit::{DType, Device, Graph, Outputs, Profile, Program, Result, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const ROWS: usize = 128;
const WIDTHS: [usize; 2] = [384, 1536];
const WINDOW: Duration = Duration::from_secs(1);

fn uniform(rng: &mut SmallRng, rows: usize, columns: usize) -> Result<Tensor> {
    let bound = (3.0 / rows as f32).sqrt();
    Tensor::new(&[rows, columns], (0..rows * columns).map(|_| rng.random_range(-bound..bound)).collect())
}

fn blocks(rng: &mut SmallRng) -> Result<Graph> {
    let (mut g, [narrow, wide]) = (Graph::new(), WIDTHS);
    let mut x = g.input("x", DType::F32, [ROWS.into(), narrow.into()])?;
    for _ in 0..6 {
        let (up, down) = (g.constant(uniform(rng, narrow, wide)?)?, g.constant(uniform(rng, wide, narrow)?)?);
        let hidden = g.matmul(x, up).and_then(|hidden| g.relu(hidden))?;
        x = g.matmul(hidden, down).and_then(|change| g.add(x, change))?;
    }
    g.output("y", x).map(|()| g)
}

/// The runs in a second of this many sessions together, each on a thread of its own.
fn throughput(program: &Program, inputs: &[(&str, Tensor)], sessions: usize) -> Result<f64> {
    let start = Instant::now();
    let serve = || {
        let (mut session, mut outputs, mut runs) = (program.session(), Outputs::default(), 0.0);
        while start.elapsed() < WINDOW {
            session.run_into(inputs, &mut outputs)?;
            runs += 1.0;
        }
        Ok(runs)
    };
    let runs = thread::scope(|scope| {
        let servers: Vec<_> = (0..sessions).map(|_| scope.spawn(serve)).collect();
        servers.into_iter().map(|server| server.join().expect("no panic")).sum::<Result<f64>>()
    })?;
    Ok(runs / start.elapsed().as_secs_f64())
}

/// The time that the threads other than this, the first, have spent on a core, where Linux tells it.
fn processor_time() -> Option<Duration> {
    let of_thread = |entry: std::io::Result<std::fs::DirEntry>| {
        let statistics = std::fs::read_to_string(entry.ok()?.path().join("schedstat")).ok()?;
        statistics.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    };
    std::fs::read_dir("/proc/self/task").ok()?.skip(1).map(of_thread).sum()
}

fn main() -> Result<()> {
    let rng = &mut SmallRng::seed_from_u64(0);
    let program = blocks(rng)?.compile(Device::Cpu, Profile::default())?;
    let inputs = [("x", uniform(rng, ROWS, WIDTHS[0])?)];

    let mut best = [0f64; 2];
    for (side, sessions) in [(0, 1), (1, 8), (0, 1), (1, 8)] {
        best[side] = best[side].max(throughput(&program, &inputs, sessions)?);
    }
    println!("one session:    {:.1} runs a second", best[0]);
    println!("eight sessions: {:.1} runs a second, {:.0}% of that", best[1], 100.0 * best[1] / best[0]);

    let mut session = program.session();
    session.run(&inputs[..])?;
    for second in ["first", "second"] {
        let before = processor_time();
        thread::sleep(WINDOW);
        if let Some((before, after)) = before.zip(processor_time()) {
            println!("an idle session's {second} second: {:.1?} on a core", after.saturating_sub(before));
        }
    }
    Ok(())
}
