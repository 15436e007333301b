//! Classifies the papers of a citation graph with a two-layer graph convolutional network.
//!
//! `cargo run --release --example cora -- FOLDER`, where the folder holds:
//!
//! - `links.mtx`: the adjacency matrix A of the papers;
//! - `words.mtx`: the words in each paper;
//! - `gcn.safetensors`: the weights `w0` and `w1`, the expected `logits`, the `labels` and the `test_nodes`.
//!
//! With X the words divided by their row sums, and N = D^-1/2 (A + I) D^-1/2, the logits are N relu(N X w0) w1.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use frit::{DType, Device, Graph, MatrixMarket, Profile, Reduce, Tensor};
use safetensors::{Dtype, SafeTensors};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// How far a logit may be from the expected one.
const TOLERANCE: f32 = 1e-4;

/// The links are a constant, so they are normalized and sorted once. The words are inputs, as a list of entries.
fn network(links: &MatrixMarket, vocabulary: usize, [w0, w1]: [Tensor; 2]) -> frit::Result<Graph> {
    let mut g = Graph::new();
    let (links, w0, w1) = (g.sparse_constant(links)?, g.constant(w0)?, g.constant(w1)?);
    let normalized = g.gcn_normalize(&links)?;

    let papers = g.input("papers", DType::I64, ["entries".into()])?;
    let words = g.input("words", DType::I64, ["entries".into()])?;
    let counts = g.input("counts", DType::F32, ["entries".into()])?;
    let features = g.coo(papers, words, None, [links.shape()[0].clone(), vocabulary.into()])?;
    let totals = g.reduce_messages(counts, &features, Reduce::Sum)?;
    let totals = g.gather(totals, papers, 0)?;
    let shares = g.div(counts, totals)?;
    let features = g.replace_values(&features, Some(shares))?;

    let projected = g.sparse_matmul(&features, w0)?;
    let mixed = g.sparse_matmul(&normalized, projected)?;
    let hidden = g.relu(mixed)?;
    let mixed = g.sparse_matmul(&normalized, hidden)?;
    let logits = g.matmul(mixed, w1)?;
    let classes = g.argmax(logits, 1)?;
    g.output("logits", logits)?;
    g.output("classes", classes)?;
    Ok(g)
}

fn tensor(file: &SafeTensors<'_>, name: &str) -> Result<Tensor> {
    let view = file.tensor(name)?;
    let dtype = match view.dtype() {
        Dtype::F32 => DType::F32,
        Dtype::I64 => DType::I64,
        other => return Err(format!("{name} is {other:?}, but must be F32 or I64").into()),
    };
    Ok(Tensor::from_bytes(dtype, view.shape(), view.data())?)
}

fn run(folder: &Path) -> Result<()> {
    let (links, words) = (MatrixMarket::open(folder.join("links.mtx"))?, MatrixMarket::open(folder.join("words.mtx"))?);
    let path = folder.join("gcn.safetensors");
    let bytes = std::fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let file = SafeTensors::deserialize(&bytes)?;

    let graph = network(&links, words.shape()[1], [tensor(&file, "w0")?, tensor(&file, "w1")?])?;
    let mut session = graph.compile(Device::Cpu, Profile::default())?.session();
    let list = words.edge_list()?;
    let (entries, list) = (list.shape()[1], list.values::<i64>()?);
    let inputs = [
        ("words", Tensor::new(&[entries], list[..entries].to_vec())?),
        ("papers", Tensor::new(&[entries], list[entries..].to_vec())?),
        ("counts", words.values(DType::F32)?),
    ];
    let start = Instant::now();
    let outputs = session.run(&inputs)?;
    println!("{} papers classified in {:.2?}", links.shape()[0], start.elapsed());

    let (classes, labels, tested) =
        (outputs["classes"].values::<i64>()?, tensor(&file, "labels")?, tensor(&file, "test_nodes")?);
    let (labels, tested) = (labels.values::<i64>()?, tested.values::<i64>()?);
    let mut right = 0;
    for &node in tested.iter() {
        let pair = usize::try_from(node).ok().and_then(|node| classes.get(node).zip(labels.get(node)));
        let (class, label) = pair.ok_or_else(|| format!("test node {node} is out of range"))?;
        right += usize::from(class == label);
    }
    println!("{right} of {} test nodes are right", tested.len());

    let (found, expected) = (&outputs["logits"], tensor(&file, "logits")?);
    if found.shape() != expected.shape() {
        return Err(format!("the logits are {:?}, but {:?} were expected", found.shape(), expected.shape()).into());
    }
    let (found, expected) = (found.values::<f32>()?, expected.values::<f32>()?);
    let gap = found.iter().zip(expected.iter()).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(0.0);
    println!("the logits are within {gap:.1e} of the expected ones");
    if gap <= TOLERANCE { Ok(()) } else { Err(format!("that is more than {TOLERANCE:e}").into()) }
}

fn main() -> ExitCode {
    let Some(folder) = std::env::args_os().nth(1).map(PathBuf::from) else {
        eprintln!("usage: cora FOLDER");
        return ExitCode::from(2);
    };
    run(&folder).inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
