//! Building, hashing and analysing graphs, and what each kind of fusion gains when they run.

use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use frit::{DType, Device, FusionKind, Graph, Profile, Reduce, Result, Sparse, Tensor, Value};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// What a chain is made of: features, a square weight, and weighted edges.
struct Parts {
    g: Graph,
    x: Value,
    weights: Value,
    weighted: Sparse,
    edges: Sparse,
}

/// Adds one link to a chain that ends in a value.
type Link = fn(&mut Parts, Value) -> Result<Value>;

const MATMUL: Link = |p, x| p.g.matmul(x, p.weights);
const SPARSE: Link = |p, x| p.g.sparse_matmul(&p.weighted, x);
const GRAPH: Link = |p, x| p.g.aggregate(x, &p.edges, Reduce::Mean);
const ELEMENTWISE: Link = |p, x| p.g.affine(x, 0.5, 0.25).and_then(|scaled| p.g.abs(scaled));
const NODE_KINDS: [(&str, Link); 3] = [("matmul", MATMUL), ("sparse", SPARSE), ("graph", GRAPH)];

const WIDTH: usize = 64;

fn floats(rng: &mut SmallRng, shape: &[usize]) -> Result<Tensor> {
    Tensor::new(shape, (0..shape.iter().product()).map(|_| rng.random_range(-0.2..0.2f32)).collect())
}

/// `count` links, which take turns.
fn chain(links: &[Link], count: usize) -> Result<Graph> {
    let mut g = Graph::new();
    let x = g.input("x", DType::F32, ["nodes".into(), WIDTH.into()])?;
    let (list, values) =
        (g.input("list", DType::I64, [2.into(), "edges".into()])?, g.input("values", DType::F32, ["edges".into()])?);
    let (weights, edges) =
        (g.constant(floats(&mut SmallRng::seed_from_u64(0), &[WIDTH, WIDTH])?)?, g.edge_list(list, "nodes")?);
    let mut parts = Parts { weighted: g.replace_values(&edges, Some(values))?, g, x, weights, edges };
    let first = parts.x;
    let last = links.iter().cycle().take(count).try_fold(first, |x, link| link(&mut parts, x))?;
    parts.g.output("y", last)?;
    Ok(parts.g)
}

fn building(c: &mut Criterion) {
    for (name, link) in NODE_KINDS {
        c.bench_function(&format!("build 1000/{name}"), |b| b.iter(|| chain(&[link], 1000).unwrap()));
        let graph = chain(&[link], 1000).unwrap();
        c.bench_function(&format!("signature of 1000/{name}"), |b| b.iter(|| black_box(&graph).signature()));
    }
}

/// The rate in nodes per second stays level if the analysis is linear.
fn analysis(c: &mut Criterion) {
    let mut group = c.benchmark_group("analysis");
    group.sampling_mode(SamplingMode::Flat);
    for (name, links) in [("dense-dense", &[MATMUL][..]), ("graph-dense", &[GRAPH, MATMUL])] {
        for nodes in [10, 100, 1_000, 10_000, 100_000] {
            group.throughput(Throughput::Elements(nodes as u64));
            group.bench_function(BenchmarkId::new(name, nodes), |b| {
                let model = chain(links, nodes).and_then(|graph| graph.model()).unwrap();
                b.iter(|| model.fusions(Device::Cpu, Profile::default()).unwrap());
            });
        }
    }
}

fn gains(c: &mut Criterion) {
    let (nodes, edges, mut rng) = (20_000, 200_000, SmallRng::seed_from_u64(1));
    let list = Tensor::new(&[2, edges], (0..2 * edges).map(|_| rng.random_range(0..nodes as i64)).collect());
    let inputs = [("x", floats(&mut rng, &[nodes, WIDTH])), ("list", list), ("values", floats(&mut rng, &[edges]))];
    let inputs = inputs.map(|(name, tensor)| (name, tensor.unwrap()));
    let kinds: [(FusionKind, &[Link]); 4] = [
        (FusionKind::DenseDense, &[MATMUL]),
        (FusionKind::GraphDense, &[GRAPH, MATMUL]),
        (FusionKind::SparseDense, &[SPARSE, MATMUL]),
        (FusionKind::Elementwise, &[ELEMENTWISE]),
    ];
    let mut group = c.benchmark_group("run");
    for (kind, links) in kinds {
        let model = chain(links, 4).and_then(|graph| graph.model()).unwrap();
        let fusions = model.fusions(Device::Cpu, Profile::default()).unwrap();
        assert!(fusions.iter().any(|fusion| fusion.kind == kind && fusion.is_taken()), "nothing {kind} is fused");
        for (name, fusion) in [("fused", true), ("unfused", false)] {
            let mut session = model.compile(Device::Cpu, Profile::default().with_fusion(fusion)).unwrap().session();
            let mut outputs = session.run(&inputs).unwrap();
            group.bench_function(BenchmarkId::new(kind.to_string(), name), |b| {
                b.iter(|| session.run_into(&inputs, &mut outputs).unwrap())
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = building, analysis, gains
}
criterion_main!(benches);
