//! The detector's encoder as one would first write it: a loop over layers and heads, with each product handed to the
//! tuned kernel on all threads, and everything else in plain Rust.

use std::f32::consts::TAU;

use frit::{Checkpoint, DType, Device, Graph, Profile, Result, Session, TensorView};

use crate::{GRID, HEADS, LAYERS, WIDTH};

/// Row-major.
#[derive(Clone)]
pub struct Matrix {
    pub columns: usize,
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn shape(&self) -> [usize; 2] {
        [self.values.len() / self.columns, self.columns]
    }

    /// Adds a matrix of the same shape, or a row to each row.
    fn plus(mut self, other: &[f32]) -> Self {
        for part in self.values.chunks_exact_mut(other.len()) {
            part.iter_mut().zip(other).for_each(|(sum, term)| *sum += term);
        }
        self
    }

    /// The columns of one head.
    fn head(&self, head: usize) -> Self {
        let columns = self.columns / HEADS;
        Self {
            columns,
            values: self.values.chunks_exact(columns).skip(head).step_by(HEADS).flatten().copied().collect(),
        }
    }
}

/// A program that is one product of any two matrices.
struct Product {
    session: Session,
    outputs: frit::Outputs,
}

impl Product {
    fn new(transposed: bool) -> Result<Self> {
        let mut g = Graph::new();
        let a = g.input("a", DType::F32, ["rows".into(), "depth".into()])?;
        let b = g.input(
            "b",
            DType::F32,
            if transposed { ["columns", "depth"] } else { ["depth", "columns"] }.map(Into::into),
        )?;
        let product = if transposed { g.linear(a, b, None)? } else { g.matmul(a, b)? };
        g.output("product", product)?;
        Ok(Self { session: g.compile(Device::Cpu, Profile::default())?.session(), outputs: frit::Outputs::default() })
    }

    /// Reuses the memory of `result`.
    fn run_into(&mut self, a: &Matrix, b: TensorView<'_>, result: &mut Matrix) -> Result<()> {
        self.session.run_into([("a", TensorView::new(&a.shape(), &a.values)?), ("b", b)], &mut self.outputs)?;
        let product = self.outputs.get("product")?;
        result.columns = product.shape()[1];
        product.values::<f32>()?[..].clone_into(&mut result.values);
        Ok(())
    }

    fn run(&mut self, a: &Matrix, b: TensorView<'_>) -> Result<Matrix> {
        let mut result = Matrix { columns: 0, values: Vec::new() };
        self.run_into(a, b, &mut result).map(|()| result)
    }
}

pub struct HostEncoder {
    weights: Checkpoint,
    positions: Vec<f32>,
    times: Product,
    times_transposed: Product,
}

impl HostEncoder {
    pub fn new(weights: Checkpoint) -> Result<Self> {
        let waves = |index: usize| {
            (0..WIDTH / 4).flat_map(move |pair| {
                let angle = TAU * (index + 1) as f32 / GRID as f32 / 1e4f32.powf(pair as f32 / (WIDTH / 4) as f32);
                [angle.sin(), angle.cos()]
            })
        };
        let positions = (0..GRID * GRID).flat_map(|cell| waves(cell / GRID).chain(waves(cell % GRID))).collect();
        Ok(Self { weights, positions, times: Product::new(false)?, times_transposed: Product::new(true)? })
    }

    pub fn run(&mut self, features: &Matrix, text: &Matrix) -> Result<Matrix> {
        let mut x = features.clone();
        for index in 0..LAYERS {
            let name = |module: &str| format!("detr_encoder.layers.{index}.{module}");
            let normed = self.norm(&name("layer_norm1"), x.clone())?;
            let placed = normed.clone().plus(&self.positions);
            x = x.plus(&self.attend(&name("self_attn"), [&placed, &placed, &normed])?.values);
            let normed = self.norm(&name("layer_norm2"), x.clone())?;
            x = x.plus(&self.attend(&name("cross_attn"), [&normed, text, text])?.values);
            let normed = self.norm(&name("layer_norm3"), x.clone())?;
            let mut hidden = self.linear(&name("mlp.fc1"), &normed)?;
            hidden.values.iter_mut().for_each(|value| *value = value.max(0.0));
            x = x.plus(&self.linear(&name("mlp.fc2"), &hidden)?.values);
        }
        Ok(x)
    }

    fn linear(&mut self, module: &str, x: &Matrix) -> Result<Matrix> {
        let product = self.times_transposed.run(x, self.weights.get(&format!("{module}.weight"))?.view())?;
        Ok(product.plus(&self.weights.get(&format!("{module}.bias"))?.values()?))
    }

    fn norm(&self, module: &str, mut x: Matrix) -> Result<Matrix> {
        let scale = self.weights.get(&format!("{module}.weight"))?.values::<f32>()?;
        for row in x.values.chunks_exact_mut(WIDTH) {
            let mean = row.iter().sum::<f32>() / WIDTH as f32;
            let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / WIDTH as f32;
            let gain = (variance + 1e-5).sqrt().recip();
            row.iter_mut().zip(&*scale).for_each(|(value, scale)| *value = (*value - mean) * gain * scale);
        }
        Ok(x.plus(&self.weights.get(&format!("{module}.bias"))?.values()?))
    }

    fn attend(&mut self, module: &str, [queries, keys, values]: [&Matrix; 3]) -> Result<Matrix> {
        let mut project = |role: &str, x| self.linear(&format!("{module}.{role}_proj"), x);
        let (queries, keys, values) = (project("q", queries)?, project("k", keys)?, project("v", values)?);
        let (mut joined, mut scores) = (queries.clone(), Matrix { columns: 0, values: Vec::new() });
        for head in 0..HEADS {
            let (q, k, v) = (queries.head(head), keys.head(head), values.head(head));
            self.times_transposed.run_into(&q, TensorView::new(&k.shape(), &k.values)?, &mut scores)?;
            let scale = (q.columns as f32).sqrt().recip();
            scores.values.chunks_exact_mut(scores.columns).for_each(|row| softmax(row, scale));
            let mixed = self.times.run(&scores, TensorView::new(&v.shape(), &v.values)?)?;
            let places = joined.values.chunks_exact_mut(mixed.columns).skip(head).step_by(HEADS);
            places.zip(mixed.values.chunks_exact(mixed.columns)).for_each(|(place, row)| place.copy_from_slice(row));
        }
        self.linear(&format!("{module}.o_proj"), &joined)
    }
}

fn softmax(row: &mut [f32], scale: f32) {
    let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut total = 0.0;
    for score in row.iter_mut() {
        *score = ((*score - largest) * scale).exp();
        total += *score;
    }
    row.iter_mut().for_each(|weight| *weight /= total);
}
