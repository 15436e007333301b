//! Counts n-grams of integer tokens.

use std::sync::Arc;

use frit_ir::{Binary, CustomOp, DType, Dim, Limits, Result, Tensor, Value, bail, ensure};
use rustc_hash::FxHashMap;

use super::{refuse_strings, vector};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] =
    &[Operator::one("TfIdfVectorizer", tf_idf_vectorizer).note("integer tokens; runs on the host")];

/// Takes `i64[rows, tokens]`, and gives `f32[rows, columns]`.
struct Counter {
    /// The column of each n-gram that is counted.
    columns: FxHashMap<Vec<i64>, usize>,
    width: usize,
    /// The lengths that those n-grams have.
    lengths: Vec<usize>,
    /// The most tokens that may lie between two of an n-gram.
    skip: usize,
}

impl Counter {
    fn read(cx: &Context) -> Result<Self> {
        refuse_strings(cx, "pool_strings")?;
        let (pool, starts) = (cx.required::<&[i64]>("pool_int64s")?, cx.required::<Vec<usize>>("ngram_counts")?);
        let wanted = cx.required::<usize>("min_gram_length")?..=cx.required("max_gram_length")?;
        let indices = cx.required::<Vec<usize>>("ngram_indexes")?;
        let width = indices.iter().max().map_or(0, |last| last + 1);
        let mut counter =
            Self { columns: FxHashMap::default(), width, lengths: Vec::new(), skip: cx.required("max_skip_count")? };
        let mut indices = indices.into_iter();
        for (length, &start) in (1..).zip(&starts) {
            let part = pool.get(start..starts.get(length).copied().unwrap_or(pool.len()));
            let Some(part) = part.filter(|part| part.len() % length == 0 && part.len() / length <= indices.len())
            else {
                bail!(Invalid, "the {length}-grams don't fit the pool or the indices");
            };
            let entries: Vec<_> = part.chunks(length).map(<[i64]>::to_vec).zip(&mut indices).collect();
            if wanted.contains(&length) && !entries.is_empty() {
                counter.columns.extend(entries);
                counter.lengths.push(length);
            }
        }
        Ok(counter)
    }
}

impl CustomOp for Counter {
    fn name(&self) -> &str {
        "TfIdfVectorizer"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (tokens, rows, count) = (inputs[0].values::<i64>()?, inputs[0].shape()[0], inputs[0].shape()[1]);
        let (mut result, mut gram) = (Tensor::zeros(DType::F32, &[rows, self.width], limits)?, Vec::new());
        let counts = result.bytes_mut()?.as_chunks_mut().0;
        for (row, tokens) in tokens.chunks_exact(count.max(1)).enumerate() {
            for &length in &self.lengths {
                for step in 1..=if length == 1 { 1 } else { self.skip.min(count) + 1 } {
                    limits.check_time()?;
                    for span in tokens.windows((length - 1) * step + 1) {
                        gram.clear();
                        gram.extend(span.iter().step_by(step));
                        if let Some(column) = self.columns.get(&gram) {
                            let bytes = &mut counts[row * self.width + column];
                            *bytes = (f32::from_le_bytes(*bytes) + 1.0).to_le_bytes();
                        }
                    }
                }
            }
        }
        Ok(vec![result])
    }
}

fn tf_idf_vectorizer(cx: &mut Context) -> Result<Value> {
    let (x, counter) = (cx.input(0)?, Counter::read(cx)?);
    let (is_counted, is_weighted) =
        cx.choice("mode", &[("TF", (true, false)), ("IDF", (false, true)), ("TFIDF", (true, true))])?;
    ensure!(matches!(cx.graph.rank(x), 1 | 2), Invalid, "the input must have rank 1 or 2");
    let tokens = cx.graph.raise_rank(x, 2).and_then(|tokens| cx.graph.cast(tokens, DType::I64))?;
    let (rows, width) = (cx.graph.shape(tokens)[0].clone(), Dim::from(counter.width));
    let mut y = cx.host(Arc::new(counter), &[tokens], vec![(DType::F32, vec![Some(rows), Some(width.clone())])])?[0];
    if !is_counted {
        y = cx.graph.with_number(Binary::Min, y, 1.0)?;
    }
    if let Some(weights) = cx.attribute::<&[f32]>("weights")?.filter(|_| is_weighted) {
        let weights = vector(cx, weights)?;
        cx.graph.require_shape(weights, &[width], "the weights")?;
        y = cx.graph.binary(Binary::Mul, y, weights)?;
    }
    if cx.graph.rank(x) == 1 { cx.graph.squeeze(y, &[0]) } else { Ok(y) }
}
