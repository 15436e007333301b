//! The public API, as a user meets it.

mod builder;
#[path = "../support/decoders.rs"]
mod decoders;
mod errors;
#[cfg(feature = "checkpoint")]
mod files;
mod kv_cache;
mod profiles;
mod sessions;
mod strings;

use frit::{DType, Device, Graph, Profile, Program, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = SmallRng::seed_from_u64(seed);
    Tensor::new(shape, (0..shape.iter().product()).map(|_| rng.random_range(-1f32..1.0)).collect()).unwrap()
}

/// Embeds `ids [batch, tokens]` from a table of 50 words, and applies a transformer layer.
fn encoder() -> Graph {
    let build = |g: &mut Graph| {
        let ids = g.input("ids", DType::I64, ["batch".into(), "tokens".into()])?;
        let mut seed = 0;
        let mut weight = |g: &mut Graph, shape: &[usize]| {
            seed += 1;
            g.constant(random(seed, shape))
        };
        let table = weight(g, &[50, 48])?;
        let x = g.gather(table, ids, 0)?;
        let mut heads = Vec::new();
        for _ in 0..3 {
            let wide = weight(g, &[48, 48]).and_then(|weights| g.linear(x, weights, None))?;
            let split = g.reshape(wide, ["batch".into(), "tokens".into(), 4.into(), 12.into()])?;
            heads.push(g.transpose(split, &[0, 2, 1, 3])?);
        }
        let mixed =
            g.attention(heads[0], heads[1], heads[2], None).and_then(|mixed| g.transpose(mixed, &[0, 2, 1, 3]))?;
        let joined = g.reshape(mixed, g.shape(x)?).and_then(|joined| g.add(joined, x))?;
        let (scale, shift, up) = (weight(g, &[48])?, weight(g, &[48])?, weight(g, &[200, 48])?);
        let hidden = g.layer_norm(joined, scale, shift, 1e-5).and_then(|normal| g.linear(normal, up, None))?;
        g.gelu(hidden).and_then(|hidden| g.output("hidden", hidden))
    };
    let mut graph = Graph::new();
    build(&mut graph).unwrap();
    graph
}

fn ids(batch: usize, tokens: usize) -> Tensor {
    Tensor::new(&[batch, tokens], (0..batch * tokens).map(|at| (at * 7 % 50) as i64).collect()).unwrap()
}

fn on_cpu(graph: &Graph) -> Program {
    graph.compile(Device::Cpu, Profile::default()).unwrap()
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor) {
    assert_eq!(found.shape(), expected.shape());
    for (a, b) in found.values::<f32>().unwrap().iter().zip(expected.values::<f32>().unwrap().iter()) {
        assert!((a - b).abs() <= 1e-4 * b.abs().max(1.0), "{a} is not {b}");
    }
}
