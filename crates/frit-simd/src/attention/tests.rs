use super::*;
use crate::views::{View, assert_close};

struct Case {
    query: View,
    key: View,
    value: View,
    bias: Option<View>,
    out: View,
    zero_masked_rows: bool,
}

impl Case {
    const SCALE: f32 = 0.7;

    fn dense(batch: &[usize], [queries, keys, depth, width]: [usize; 4]) -> Self {
        let view = |seed, rows, columns| View::dense(seed, &[batch, &[rows, columns]].concat());
        let (query, key, value) = (view(1, queries, depth), view(2, keys, depth), view(3, keys, width));
        Self { query, key, value, bias: None, out: view(4, queries, width), zero_masked_rows: false }
    }

    /// Gives one head a bias, with a row for each query or else one for all.
    fn with_bias(mut self, per_query: bool, bias: impl Fn(usize, usize) -> f32) -> Self {
        let shape = [self.query.layout.shape[0], self.key.layout.shape[0]];
        let mut view = View::random(5, &shape, if per_query { &[0, 1] } else { &[1] }, 0);
        for (_, query, key) in view.cells() {
            let position = view.position(0, query, key);
            view.values[position] = bias(query, key);
        }
        self.bias = Some(view);
        self
    }

    fn expected(&self) -> Vec<f32> {
        let &[.., keys, depth] = &self.key.layout.shape[..] else { unreachable!() };
        let (mut out, mut weights) = (self.out.values.clone(), Vec::new());
        for (head, query, column) in self.out.cells() {
            if column == 0 {
                let score = |key| {
                    let product: f64 =
                        (0..depth).map(|i| self.query.get(head, query, i) * self.key.get(head, key, i)).sum();
                    product * f64::from(Self::SCALE) + self.bias.as_ref().map_or(0.0, |bias| bias.get(head, query, key))
                };
                let scores: Vec<f64> = (0..keys).map(score).collect();
                let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                let total: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
                let zeroed = self.zero_masked_rows && total.is_nan();
                weights =
                    scores.iter().map(|score| if zeroed { 0.0 } else { (score - largest).exp() / total }).collect();
            }
            let sum: f64 =
                weights.iter().enumerate().map(|(key, weight)| weight * self.value.get(head, key, column)).sum();
            out[self.out.position(head, query, column)] = sum as f32;
        }
        out
    }

    #[track_caller]
    fn check(&self) {
        let spec = AttentionSpec {
            query: &self.query.layout,
            key: &self.key.layout,
            value: &self.value.layout,
            bias: self.bias.as_ref().map(|bias| &bias.layout),
            out: &self.out.layout,
            scale: Self::SCALE,
            zero_masked_rows: self.zero_masked_rows,
            allows_bf16: false,
        };
        let inputs: Vec<&View> = [&self.query, &self.key, &self.value].into_iter().chain(&self.bias).collect();
        let expected = self.expected();
        for isa in Isa::for_tests() {
            let found = self.out.written_by(&inputs, |threads| Attention::new(isa, &spec, threads));
            assert_close(&found, &expected, 5e-6, &format!("{isa} {spec:?}"));

            let rounding = |threads| Attention::new(isa, &AttentionSpec { allows_bf16: true, ..spec }, threads);
            if rounding(1).describe().contains("bf16") {
                // Each score has the rounding of `depth` products of two numbers of eight bits.
                let tolerance = 6e-3 + 2e-3 * (*self.key.layout.shape.last().unwrap() as f32).sqrt();
                assert_close(&self.out.written_by(&inputs, rounding), &expected, tolerance, &format!("bf16 {spec:?}"));
            }
        }
    }
}

#[test]
fn awkward_sizes_match_a_plain_softmax() {
    let sizes = [[1, 1, 1, 1], [9, 9, 32, 32], [67, 301, 64, 64], [263, 23, 17, 5], [2, 601, 24, 80], [7, 40, 128, 33]];
    let empty = [[0, 3, 4, 4], [3, 3, 4, 0], [1, 0, 4, 4], [20, 0, 4, 4], [1, 5, 0, 4], [20, 5, 0, 4]];
    for size in sizes.into_iter().chain(empty) {
        Case::dense(&[2], size).check();
    }
    Case::dense(&[0], [20, 5, 4, 4]).check();
}

#[test]
fn bf16_is_used_only_when_allowed_and_for_many_queries() {
    for (queries, allows_bf16) in [(40, true), (40, false), (2, true)] {
        let Case { query, key, out, .. } = &Case::dense(&[], [queries, 9, 8, 8]);
        let (query, key, out) = (&query.layout, &key.layout, &out.layout);
        let spec =
            AttentionSpec { query, key, value: key, bias: None, out, scale: 1.0, zero_masked_rows: false, allows_bf16 };
        let description = Attention::new(Isa::Emulated(crate::simd::Emulated), &spec, 1).describe();
        assert_eq!(description.contains("bf16"), allows_bf16 && queries > 2);
    }
}

#[test]
fn any_strides_and_shared_heads() {
    let orders: [[&[usize]; 5]; 3] = [
        [&[0, 2, 1, 3], &[0, 2, 1, 3], &[0, 2, 1, 3], &[0, 3], &[0, 2, 1, 3]],
        [&[0, 1, 2, 3], &[0, 2, 3], &[0, 2, 3], &[1, 2, 3], &[0, 1, 2, 3]],
        [&[3, 2, 1, 0], &[1, 3, 2], &[1, 3, 2], &[3, 2], &[0, 3, 1, 2]],
    ];
    for [query, key, value, bias, out] in orders {
        for (queries, keys, heads) in [(1, 290, 3), (1, 19, 11), (2, 32, 2), (35, 50, 3)] {
            let view = |seed, rows, columns, order| View::random(seed, &[2, heads, rows, columns], order, 3);
            let (query, key, value) = (view(1, queries, 20, query), view(2, keys, 20, key), view(3, keys, 16, value));
            let (bias, out) = (Some(view(4, queries, keys, bias)), view(5, queries, 16, out));
            Case { query, key, value, bias, out, zero_masked_rows: false }.check();
        }
    }
}

#[test]
fn masks_behave_as_in_a_softmax() {
    type Allows = fn(usize, usize) -> bool;
    let masks: [(bool, Allows); 5] = [
        (true, |query, key| key <= 4 * query),
        (true, |query, key| query % 2 == 1 && key.abs_diff(280) < 9),
        (false, |_, key| key < 17),
        (false, |_, key| key > 290),
        (false, |_, _| false),
    ];
    for (per_query, allows) in masks {
        for (masked, zero_masked_rows) in [(f32::NEG_INFINITY, false), (f32::NEG_INFINITY, true), (f32::MIN, true)] {
            for queries in [2, 70] {
                let case = Case { zero_masked_rows, ..Case::dense(&[], [queries, 300, 8, 8]) };
                case.with_bias(per_query, |query, key| if allows(query, key) { 0.5 } else { masked }).check();
            }
        }
    }
}

#[test]
fn nan_and_infinite_scores_spoil_only_their_query() {
    for (odd, zero_masked_rows) in [(f32::NAN, false), (f32::NAN, true), (f32::INFINITY, false)] {
        for (queries, at) in [(2, 0), (2, 299), (20, 0), (20, 150), (20, 299)] {
            let case = Case { zero_masked_rows, ..Case::dense(&[], [queries, 300, 8, 8]) };
            case.with_bias(true, |query, key| if (query, key) == (1, at) { odd } else { 0.0 }).check();
        }
    }
}
