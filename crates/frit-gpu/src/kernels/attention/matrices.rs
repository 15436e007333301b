//! The two matmuls of attention on tensor cores: queries by keys, and weights by values.
//!
//! A warp has some *blocks* of 16 queries. Its scores come out in the layout that the second matmul wants for its left
//! side, so they never leave its registers.

use frit_ir::DType;

use super::panels::Panel;
use crate::lang::{Builder, STEP_BYTES, Value, Variable, WARP, WideLeft, WideProduct};

/// What multiplies.
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// Warpgroups, in the background. The factors have 16 bits.
    Warpgroups,
    /// Warps, on factors that are rounded to the matrices' type.
    Warps,
    /// Warps, on `f32`s that are each the sum of two TF32 numbers. Three matmuls give all but the last two bits.
    Exact,
}

/// One warp's matrices. Each list has an entry for each block.
pub struct Matrices<'k> {
    pub k: &'k Builder,
    pub method: Method,
    pub dtype: DType,
    /// The keys of a tile.
    pub tile: usize,
    pub keys: Vec<Panel<'k>>,
    pub values: Vec<Panel<'k>>,
    /// One for each step of depth. Only warpgroups can leave them in shared memory.
    pub queries: Vec<Vec<WideLeft<'k>>>,
    pub scores: Vec<Vec<Variable<'k>>>,
    /// Four words for each step of keys.
    pub weights: Vec<Vec<Variable<'k>>>,
    pub sums: Vec<Vec<Variable<'k>>>,
}

fn quad<T: Copy>(items: &[T], position: usize) -> [T; 4] {
    std::array::from_fn(|word| items[4 * position + word])
}

impl<'k> Matrices<'k> {
    /// The elements of depth that one multiplication takes.
    fn step(&self) -> usize {
        STEP_BYTES / self.dtype.size()
    }

    /// Starts the matmuls that are asked for: new scores from one stage's keys, and the weights times another's values.
    pub fn start(&self, stages: [Value<'k>; 2], scores: bool, sums: bool) {
        let (k, [first_key, first_value]) = (self.k, stages.map(|stage| stage * self.tile));
        if self.method != Method::Warpgroups {
            sums.then(|| self.add_values(first_value));
            scores.then(|| self.score(first_key));
            return;
        }
        let weights: Vec<Vec<_>> =
            self.weights.iter().map(|words| words.iter().map(|word| word.get()).collect()).collect();
        k.begin_mma(&if sums { self.sums.concat() } else { Vec::new() });
        if scores {
            for (panel, step, chunk) in self.key_steps() {
                let product = WideProduct { factors: [self.dtype; 2], is_transposed: false, adds: step > 0 };
                for (queries, scores) in self.queries.iter().zip(&self.scores) {
                    k.wide_multiply(product, queries[step], panel.lines.describe(first_key, chunk, 0), scores);
                }
            }
            k.commit_mma();
        }
        if sums {
            let product = WideProduct { factors: [self.dtype; 2], is_transposed: true, adds: true };
            for step in 0..self.tile / self.step() {
                // Panels of one width follow each other in memory, and so make one matrix.
                for alike in self.values.chunk_by(|a, b| a.lines.width == b.lines.width) {
                    let (lines, columns) = (alike[0].lines, alike[0].columns.start..alike[alike.len() - 1].columns.end);
                    let right = lines.describe(
                        first_value + step * self.step(),
                        0,
                        if alike.len() > 1 { lines.count } else { 0 },
                    );
                    for (weights, sums) in weights.iter().zip(&self.sums) {
                        let sums = &sums[columns.start / 2..columns.end / 2];
                        k.wide_multiply(product, WideLeft::Registers(quad(weights, step)), right, sums);
                    }
                }
            }
            k.commit_mma();
        }
    }

    /// The scores, once they are there. The sums, if they were started too, may still be under way.
    pub fn await_scores(&self, has_sums: bool) -> Vec<Vec<Value<'k>>> {
        if self.method == Method::Warpgroups {
            self.k.await_mma(has_sums.into(), &self.scores.concat());
        }
        self.scores.iter().map(|scores| scores.iter().map(|score| score.get()).collect()).collect()
    }

    /// After this the sums and the weights may be touched.
    pub fn await_sums(&self) {
        if self.method == Method::Warpgroups {
            self.k.await_mma(0, &self.sums.concat());
        }
    }

    /// Keeps a block's weights, which lie as its scores did, for the next matmul with the values.
    pub fn keep_weights(&self, block: usize, weights: &[Value<'k>]) {
        let words: Vec<_> = match self.dtype {
            // A thread has neighboring keys, where a left side has keys 4 apart. The values are read to match.
            DType::F32 => {
                weights.chunks(4).flat_map(|own| [0, 2, 1, 3].map(|at| own[at].bitcast(DType::U32))).collect()
            }
            _ => weights.chunks(2).map(|pair| pair[0].pack(pair[1], self.dtype)).collect(),
        };
        self.weights[block].iter().zip(words).for_each(|(variable, word)| variable.set(word));
    }

    /// Each step of depth, with its panel and its first chunk there.
    fn key_steps(&self) -> impl Iterator<Item = (&Panel<'k>, usize, usize)> {
        self.keys.iter().flat_map(move |panel| {
            (0..panel.columns.len() / self.step())
                .map(move |own| (panel, panel.columns.start / self.step() + own, 2 * own))
        })
    }

    fn score(&self, first_line: Value<'k>) {
        let (k, lane) = (self.k, self.k.thread() % WARP);
        let mut scores = vec![vec![[k.constant(0f32); 4]; self.tile / 8]; self.queries.len()];
        for (Panel { lines, .. }, step, chunk) in self.key_steps() {
            let own = lines.index(lane / 16 * 8 + lane % 8, lane / 8 % 2 + chunk) + first_line * lines.width;
            for pair in 0..self.tile / 16 {
                let [a, b, c, d] = k.load_blocks(lines.memory, own + 16 * pair * lines.width, false);
                for (queries, scores) in self.queries.iter().zip(&mut scores) {
                    let WideLeft::Registers(left) = queries[step] else { unreachable!("warps hold their queries") };
                    for (scores, right) in scores[2 * pair..].iter_mut().zip([[a, b], [c, d]]) {
                        *scores = self.multiply(left, right, *scores);
                    }
                }
            }
        }
        let scores = scores.into_iter().flatten().flatten();
        self.scores.iter().flatten().zip(scores).for_each(|(variable, score)| variable.set(score));
    }

    fn add_values(&self, first_line: Value<'k>) {
        let (k, is_exact) = (self.k, self.method == Method::Exact);
        let weights: Vec<Vec<_>> =
            self.weights.iter().map(|words| words.iter().map(|word| word.get()).collect()).collect();
        for panel in &self.values {
            for column in (0..panel.columns.len()).step_by(self.step()) {
                let steps = (0..self.tile).step_by(self.step());
                let rights: Vec<_> = steps.map(|key| self.read_values(panel, (first_line, key), column)).collect();
                for (weights, sums) in weights.iter().zip(&self.sums) {
                    for eighth in 0..self.step() / 8 {
                        let sums = quad(sums, (panel.columns.start + column) / 8 + eighth);
                        let old = sums.map(Variable::get);
                        // Tensor cores truncate as they add. That must not build up over all the keys.
                        let start = if is_exact { [k.constant(0f32); 4] } else { old };
                        let new = rights.iter().enumerate().fold(start, |sums, (step, rights)| {
                            self.multiply(quad(weights, step), rights[eighth], sums)
                        });
                        (0..4).for_each(|at| sums[at].set(if is_exact { old[at] + new[at] } else { new[at] }));
                    }
                }
            }
        }
    }

    /// The right sides for one step of keys and as many columns.
    fn read_values(
        &self,
        panel: &Panel<'k>,
        (first_line, key): (Value<'k>, usize),
        column: usize,
    ) -> Vec<[Value<'k>; 2]> {
        let (k, lines, lane) = (self.k, panel.lines, self.k.thread() % WARP);
        let place = |line, chunk| lines.index(line, chunk) + first_line * lines.width + key * lines.width;
        if self.dtype != DType::F32 {
            let [a, b, c, d] = k.load_blocks(lines.memory, place(lane % 16, lane / 16 + column / 8), true);
            return vec![[a, b], [c, d]];
        }
        let word = |odd: usize| place(lane % 4 * 2 + odd, lane / 16 + column / 4) * 4 + lane / 4 % 4;
        vec![[0, 1].map(|odd| lines.memory.with_lanes(1).get(word(odd)).bitcast(DType::U32))]
    }

    fn multiply(&self, left: [Value<'k>; 4], right: [Value<'k>; 2], sums: [Value<'k>; 4]) -> [Value<'k>; 4] {
        let (k, dtype) = (self.k, self.dtype);
        if dtype != DType::F32 {
            return k.multiply([dtype; 2], left, right, sums);
        }
        if self.method != Method::Exact {
            let round = |word| k.round_to_tf32(word);
            return k.multiply([dtype; 2], left.map(round), right.map(round), sums);
        }
        let high = |word: Value<'k>| (word + 0x1000) & 0xffff_e000u32;
        let low = |word: Value<'k>| (word.bitcast(dtype) - high(word).bitcast(dtype)).bitcast(DType::U32);
        let terms =
            [(left.map(low), right.map(high)), (left.map(high), right.map(low)), (left.map(high), right.map(high))];
        terms.into_iter().fold(sums, |sums, (left, right)| k.multiply([dtype; 2], left, right, sums))
    }
}
