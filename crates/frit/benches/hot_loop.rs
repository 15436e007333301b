//! What a pass costs when its kernels are small: 64 layers of a [16, 128] × [128, 128] product and ReLU.

use std::time::{Duration, Instant};

use frit::{DType, Device, Graph, Outputs, Profile, Result, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const LAYERS: usize = 64;
const ROWS: usize = 16;
const WIDTH: usize = 128;

/// The first tensor is the input, and the others are the weights.
fn chain(tensors: &[(String, Tensor)], weights_are_inputs: bool) -> Result<Graph> {
    let mut g = Graph::new();
    let mut x = g.input(&tensors[0].0, DType::F32, [ROWS.into(), WIDTH.into()])?;
    for (name, tensor) in &tensors[1..] {
        let weights = match weights_are_inputs {
            true => g.input(name, DType::F32, [WIDTH.into(), WIDTH.into()])?,
            false => g.constant(tensor.clone())?,
        };
        x = g.matmul(x, weights).and_then(|product| g.relu(product))?;
    }
    g.output("y", x).map(|()| g)
}

fn norm(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum::<f32>().sqrt()
}

fn main() -> Result<()> {
    let mut rng = SmallRng::seed_from_u64(0);
    // A variance of 2 / WIDTH makes up for the half of the energy that ReLU removes.
    let bound = (6.0 / WIDTH as f32).sqrt();
    let mut uniform = |rows: usize, bound: f32| {
        Tensor::new(&[rows, WIDTH], (0..rows * WIDTH).map(|_| rng.random_range(-bound..bound)).collect())
    };
    let mut tensors = vec![("x".to_owned(), uniform(ROWS, 1.0)?)];
    for layer in 0..LAYERS {
        tensors.push((format!("w{layer}"), uniform(WIDTH, bound)?));
    }
    let expected = chain(&tensors, true)?.compile(Device::Reference, Profile::default())?.session().run(&tensors)?;
    let expected = expected.get("y")?.values::<f32>()?;
    let size = norm(expected.iter().copied());
    assert!((1e-2..1e4).contains(&size), "the values vanished or overflowed: their norm is {size}");

    println!("weights    threads  thunks  ns per pass  GFLOP/s    error");
    for (weights_are_inputs, threads) in [(false, 1), (false, 2), (true, 1), (true, 2)] {
        let inputs = if weights_are_inputs { &tensors[..] } else { &tensors[..1] };
        let program =
            chain(&tensors, weights_are_inputs)?.compile(Device::Cpu, Profile::default().with_threads(threads))?;
        let (mut session, mut outputs) = (program.session(), Outputs::default());
        let thunks = session.explain(inputs, 0)?.steps.len();

        let (mut times, start) = (Vec::new(), Instant::now());
        while start.elapsed() < Duration::from_secs(1) {
            let pass = Instant::now();
            session.run_into(inputs, &mut outputs)?;
            times.push(pass.elapsed().as_nanos());
        }
        times.sort_unstable();
        let median = times[times.len() / 2];

        let error = norm(outputs.get("y")?.values::<f32>()?.iter().zip(expected.iter()).map(|(a, b)| a - b)) / size;
        assert!(error < 1e-4, "the result is off by {error}");
        let (kind, rate) =
            (if weights_are_inputs { "inputs" } else { "constants" }, (2 * LAYERS * ROWS * WIDTH * WIDTH) as f64);
        println!("{kind:<10} {threads:>7} {thunks:>7} {median:>12} {:>8.1} {error:>8.1e}", rate / median as f64);
    }
    Ok(())
}
