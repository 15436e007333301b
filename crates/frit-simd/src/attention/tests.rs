use frit_ir::{Graph, Limits, Op, Tensor, TensorType, ZeroRows, eval};

use super::*;
use crate::views::{View, assert_close, rounded};

struct Case {
    query: View,
    key: View,
    value: View,
    bias: Option<View>,
    /// The starts and the ends of the key ranges, as the bits of `i32`s.
    bounds: Vec<View>,
    out: View,
    settings: frit_ir::Attention,
}

fn tensor<T: frit_ir::Element>(view: &View, element: fn(f32) -> T) -> Tensor {
    let elements = view.cells().map(|(head, row, column)| element(view.values[view.position(head, row, column)]));
    Tensor::new(&view.layout.shape, elements.collect()).unwrap()
}

/// Sets the columns `columns` of a row of one head.
fn plant(view: &mut View, row: usize, columns: Range<usize>, value: f32) {
    for column in columns {
        let position = view.position(0, row, column);
        view.values[position] = value;
    }
}

impl Case {
    fn dense(batch: &[usize], [queries, keys, depth, width]: [usize; 4]) -> Self {
        let view = |seed, rows, columns| View::dense(seed, &[batch, &[rows, columns]].concat());
        let (query, key, value) = (view(1, queries, depth), view(2, keys, depth), view(3, keys, width));
        Self {
            query,
            key,
            value,
            bias: None,
            bounds: Vec::new(),
            out: view(4, queries, width),
            settings: frit_ir::Attention::new(0.7),
        }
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

    /// Gives each query of one head a range of keys.
    fn with_ranges(mut self, range: impl Fn(i32) -> [i32; 2]) -> Self {
        let queries = self.query.layout.shape[0];
        let side = |side: usize| View {
            values: (0..queries).map(|query| f32::from_bits(range(query as i32)[side] as u32)).collect(),
            layout: Layout::dense(&[queries, 1]),
        };
        self.bounds = vec![side(0), side(1)];
        self
    }

    fn expected(&self, settings: frit_ir::Attention) -> Vec<f32> {
        let floats =
            [&self.query, &self.key, &self.value].into_iter().chain(&self.bias).map(|view| tensor(view, |x| x));
        let inputs: Vec<_> =
            floats.chain(self.bounds.iter().map(|view| tensor(view, |x| x.to_bits() as i32))).collect();
        let mut graph = Graph::new();
        let declare = |(position, input)| graph.input(format!("x{position}"), TensorType::of(input)).unwrap();
        let operands: Vec<_> = inputs.iter().enumerate().map(declare).collect();
        let result = graph.apply(Op::Attention(settings), &operands).unwrap();
        graph.output("y", result);
        let (results, mut out) =
            (eval::evaluate(&graph, &inputs, &Limits::default()).unwrap(), self.out.values.clone());
        for ((head, query, column), result) in self.out.cells().zip(results[0].scalars()) {
            out[self.out.position(head, query, column)] = result.to_f64() as f32;
        }
        out
    }

    /// Checks it against the reference interpreter, and gives the number of NaNs in the result.
    #[track_caller]
    fn check(&self) -> usize {
        let (has_bias, has_ranges) = (self.bias.is_some(), !self.bounds.is_empty());
        let settings = frit_ir::Attention { has_bias, has_starts: has_ranges, has_ends: has_ranges, ..self.settings };
        let views: Vec<&View> =
            [&self.query, &self.key, &self.value].into_iter().chain(&self.bias).chain(&self.bounds).collect();
        let inputs = settings.operands(views.iter().map(|view| &view.layout)).unwrap();
        let spec =
            AttentionSpec { settings, inputs, storages: [Storage::F32; 4], out: &self.out.layout, allows_bf16: false };
        // Huge results are compared by their sign, and by whether they are finite.
        let tamed = |values: Vec<f32>| {
            Vec::from_iter(
                values.into_iter().map(|x| if x.is_finite() { x.clamp(-9.0, 9.0) } else { x.clamp(-99.0, 99.0) }),
            )
        };
        let expected = tamed(self.expected(settings));
        for isa in Isa::for_tests() {
            let found = self.out.written_by(&views, |threads| Attention::new(isa, &spec, threads));
            assert_close(&tamed(found), &expected, 5e-6, &format!("{isa} {spec:?}"));

            let rounding = |threads| Attention::new(isa, &AttentionSpec { allows_bf16: true, ..spec }, threads);
            if rounding(1).describe().contains("bf16") {
                // Each score has the rounding of `depth` products of two numbers of eight bits.
                let tolerance = 6e-3 + 2e-3 * (*self.key.layout.shape.last().unwrap() as f32).sqrt();
                assert_close(
                    &tamed(self.out.written_by(&views, rounding)),
                    &expected,
                    tolerance,
                    &format!("bf16 {spec:?}"),
                );
            }
        }
        expected.iter().filter(|result| result.is_nan()).count()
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
        let Case { query, key, out, settings, .. } = &Case::dense(&[], [queries, 9, 8, 8]);
        let (inputs, out) = (settings.operands([&query.layout, &key.layout, &key.layout]).unwrap(), &out.layout);
        let spec = AttentionSpec { settings: *settings, inputs, storages: [Storage::F32; 4], out, allows_bf16 };
        let description = Attention::new(Isa::Emulated(crate::simd::Emulated), &spec, 1).describe();
        assert_eq!(description.contains("bf16"), allows_bf16 && queries > 2);
    }
}

#[test]
fn operands_and_results_of_bf16_give_the_bits_of_rounded_ones() {
    for (size @ [queries, _, _, width], order) in [[1, 300, 20, 8], [2, 9, 64, 64], [70, 131, 64, 21], [19, 8, 7, 32]]
        .into_iter()
        .flat_map(|size| [(size, [1, 0, 2]), (size, [0, 2, 1])])
    {
        let Case { mut query, key, value, settings, .. } = Case::dense(&[2], size);
        // Its query is computed again.
        plant(&mut query, 0, 0..1, f32::INFINITY);
        let (views, out) = ([&query, &key, &value], View::random(4, &[2, queries, width], &order, 1));
        let inputs = settings.operands(views.map(|view| &view.layout)).unwrap();
        for isa in Isa::for_tests() {
            let spec = |storage| AttentionSpec {
                settings,
                inputs,
                storages: [storage; 4],
                out: &out.layout,
                allows_bf16: true,
            };
            let kernel = |storage| move |threads| Attention::new(isa, &spec(storage), threads);
            let wide = out.written_by(&views.map(View::rounded).each_ref(), kernel(Storage::F32));
            let found = out.narrowly_written_by(&views.map(View::narrowed).each_ref(), kernel(Storage::Bf16));
            assert_close(&found, &rounded(&wide), 0.0, &format!("{isa} {size:?}"));
        }
    }
}

#[test]
fn deep_heads_of_bf16_take_biases_and_ranges_on_tiles() {
    let case = || Case::dense(&[], [83, 230, 40, 37]);
    let Case { query, key, value, out, settings, .. } = &case();
    let (inputs, out) = (settings.operands([query, key, value].map(|view| &view.layout)).unwrap(), &out.layout);
    let spec = AttentionSpec { settings: *settings, inputs, storages: [Storage::F32; 4], out, allows_bf16: true };
    assert!(Attention::new(Isa::Emulated(crate::simd::Emulated), &spec, 1).describe().contains("tiles"));
    case()
        .with_bias(true, |query, key| if (37..3 * query + 40).contains(&key) { 0.01 * key as f32 } else { f32::MIN })
        .check();
    case().with_ranges(|query| [query + 5, 2 * query + 70]).check();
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
            Case { query, key, value, bias, out, ..Case::dense(&[], [1; 4]) }.check();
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
        let hidden = f32::NEG_INFINITY;
        for (masked, zero_rows) in [(hidden, ZeroRows::None), (hidden, ZeroRows::Masked), (f32::MIN, ZeroRows::Masked)]
        {
            for queries in [2, 70] {
                let mut case = Case::dense(&[], [queries, 300, 8, 8]);
                case.settings.zero_rows = zero_rows;
                case.with_bias(per_query, |query, key| if allows(query, key) { 0.5 } else { masked }).check();
            }
        }
    }
}

#[test]
fn nan_and_infinite_scores_spoil_only_their_query() {
    for (odd, zero_rows) in [(f32::NAN, ZeroRows::Masked), (f32::NAN, ZeroRows::Nan), (f32::INFINITY, ZeroRows::None)] {
        for (queries, at) in [(2, 0), (2, 299), (20, 0), (20, 150), (20, 299)] {
            let mut case = Case::dense(&[], [queries, 300, 8, 8]);
            case.settings.zero_rows = zero_rows;
            let nans = case.with_bias(true, |query, key| if (query, key) == (1, at) { odd } else { 0.0 }).check();
            assert_eq!(nans, if zero_rows == ZeroRows::Nan { 0 } else { 8 });
        }
    }
}

#[test]
fn queries_see_only_their_key_ranges() {
    let ranges: [fn(i32) -> [i32; 2]; 5] = [
        |query| [0, query + 1],
        |query| [query * 4 - 30, query * 4 + 201],
        |query| [query / 50 * 111, query / 50 * 111 + 111],
        |query| [query * 37 % 600, query * 53 % 700],
        |_| [i32::MIN, 263],
    ];
    for range in ranges {
        for queries in [1, 3, 150] {
            let mut case = Case::dense(&[], [queries, 531, 8, 8]).with_ranges(range);
            let plain = case.settings;
            case.check();
            // The keys outside count where the range is empty, and also where its scores are low.
            for fill in [f32::MIN, -3.0] {
                case.settings = frit_ir::Attention { outside: fill.into(), mask_level: fill.into(), ..plain };
                assert_eq!(case.check(), 0);
            }
            case.settings = frit_ir::Attention { zero_rows: ZeroRows::Masked, ..plain };
            assert_eq!(case.check(), 0);
            case.with_bias(queries > 3, |query, key| ((query + key) % 3) as f32).check();
        }
    }
}

#[test]
fn what_is_hidden_has_no_effect() {
    for queries in [2, 70] {
        for odd in [f32::NAN, f32::INFINITY, 3e38] {
            let spoiled = || {
                let mut case = Case::dense(&[], [queries, 300, 8, 8]);
                plant(&mut case.key, 7, 0..8, odd);
                plant(&mut case.value, 8, 0..8, odd);
                case
            };
            assert_eq!(spoiled().with_ranges(|query| [[0, 7], [9, 290]][query as usize % 2]).check(), 0);
            for fill in [f32::NEG_INFINITY, f32::MIN, -1e4] {
                let mut case = spoiled().with_bias(true, |_, key| if matches!(key, 7 | 8) { fill } else { 0.0 });
                case.settings.mask_level = fill.into();
                assert_eq!(case.check(), 0);
            }
        }
    }
}

#[test]
fn overflow_is_where_the_model_has_it() {
    for queries in [2, 20] {
        for (scale, scales_first, nans) in [(1e-3, true, 0), (1e-3, false, 8), (1e20, false, 8)] {
            let mut case = Case::dense(&[], [queries, 40, 8, 8]);
            case.settings = frit_ir::Attention { scales_first, ..frit_ir::Attention::new(scale) };
            let size = if scale < 1.0 { 1e20 } else { 1e10 };
            plant(&mut case.query, 1, 0..1, size);
            plant(&mut case.key, 5, 0..1, size);
            assert_eq!(case.check(), nans);
        }
        // The weighted sum of these overflows unless the weights are divided by their total first.
        let mut case = Case::dense(&[], [queries, 40, 8, 8]);
        (0..40).for_each(|key| plant(&mut case.value, key, 2..3, 3e38));
        plant(&mut case.value, 3, 4..5, f32::NEG_INFINITY);
        assert_eq!(case.check(), 0);
    }
}
