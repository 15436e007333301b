use std::sync::Arc;

use frit_ir::{Binary, Expr, Unary};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::ThreadPool;
use crate::microkernel::Storage;
use crate::views::View;

/// A window over an input of this size. Each axis is `(length, taps, stride, dilation, before, after)`.
#[derive(Clone, Debug)]
struct Case {
    batch: usize,
    axes: Vec<(usize, usize, usize, usize, isize, isize)>,
    /// The inputs and outputs of one group.
    channels: [usize; 2],
    connections: Connections,
    planar: bool,
    /// Whether all values are bf16 numbers, and the packed filters are rounded.
    in_bf16: bool,
    /// The input, from its position, and the weight, from its position in `[outputs, taps.., inputs]`. Both also get a
    /// random value.
    values: [Values; 2],
    /// Whether no sum may be rounded.
    is_exact: bool,
}

type Values = fn(&[usize], f32) -> f32;
const RANDOM: Values = |_, value| value;

impl Case {
    fn new(axes: &[(usize, usize, usize, usize, isize, isize)], channels: [usize; 2]) -> Self {
        let connections = Connections { groups: 1, transposed: false };
        Self {
            batch: 1,
            axes: axes.to_vec(),
            channels,
            connections,
            planar: false,
            in_bf16: false,
            values: [RANDOM; 2],
            is_exact: false,
        }
    }

    fn grouped(mut self, groups: usize) -> Self {
        self.connections.groups = groups;
        self
    }

    fn transposed(mut self) -> Self {
        self.connections.transposed = true;
        self
    }

    fn random(random: &mut SmallRng, channels: [usize; 2]) -> Self {
        let rank = random.random_range(1..=3);
        let axes = Vec::from_iter((0..rank).map(|_| {
            let mut below = |limit: usize| random.random_range(0..limit);
            (below(18 / rank + 2), 1 + below(3), 1 + below(3), 1 + below(2), below(3) as isize, below(3) as isize)
        }));
        Self { batch: random.random_range(1..=2), planar: random.random_bool(0.3), ..Self::new(&axes, channels) }
    }

    fn slides(&self) -> Vec<Slide> {
        self.axes
            .iter()
            .map(|&(_, taps, stride, dilation, before, _)| Slide { taps, stride, dilation, before })
            .collect()
    }

    fn input(&self) -> View {
        let space = self.axes.iter().map(|axis| axis.0);
        let shape =
            Vec::from_iter([self.batch].into_iter().chain(space).chain([self.connections.groups * self.channels[0]]));
        let mut order = Vec::from_iter(0..shape.len());
        order[1..].rotate_right(usize::from(self.planar));
        View::random(1, &shape, &order, self.batch.saturating_sub(1))
    }

    /// An output whose pixels are wider than its channels.
    fn output(&self, seed: u64) -> View {
        let space = self.axes.iter().map(|&(length, taps, stride, dilation, before, after)| {
            let (length, stride, reach) = (length as isize, stride as isize, ((taps - 1) * dilation + 1) as isize);
            match self.connections.transposed {
                true => (length - 1) * stride + reach - before - after,
                false => (length + before + after - reach).div_euclid(stride) + 1,
            }
        });
        let space = space.map(|length| length.max(0) as usize);
        let channels = self.connections.groups * self.channels[1];
        let mut view = View::dense(seed, &Vec::from_iter([self.batch].into_iter().chain(space).chain([channels + 3])));
        *view.layout.shape.last_mut().unwrap() = channels;
        view
    }

    /// Filters that are stored with their taps last, as files have them.
    fn filters(&self) -> View {
        let [first, last] =
            if self.connections.transposed { self.channels } else { [self.channels[1], self.channels[0]] };
        let taps = self.axes.iter().map(|axis| axis.1);
        let shape = Vec::from_iter([self.connections.groups * first].into_iter().chain(taps).chain([last]));
        let mut order = Vec::from_iter(0..shape.len());
        order[1..].rotate_right(1);
        View::random(2, &shape, &order, 0)
    }

    /// The taps that reach the output at `at`, each with the input position that it reads.
    fn window(&self, at: &[usize]) -> Vec<(Vec<usize>, Vec<usize>)> {
        let source = |axis: usize, tap: usize| {
            let (length, _, stride, dilation, before, _) = self.axes[axis];
            let links = |from: usize, to: usize| (from * stride + tap * dilation) as isize - before == to as isize;
            (0..length).find(|&i| if self.connections.transposed { links(i, at[axis]) } else { links(at[axis], i) })
        };
        let sources =
            |taps: &[usize]| taps.iter().enumerate().map(|(axis, &tap)| source(axis, tap)).collect::<Option<_>>();
        let taps = positions(&Vec::from_iter(self.axes.iter().map(|axis| axis.1)));
        taps.filter_map(|taps| Some((sources(&taps)?, taps))).collect()
    }

    /// Checks both forms of filters, with every part of an epilogue, against sums in `f64`. Each result's error is bounded by
    /// the terms of its own sum. Returns the descriptions.
    #[track_caller]
    fn check(&self) -> String {
        let (mut input, mut filters, output, residual) = (self.input(), self.filters(), self.output(3), self.output(4));
        for (view, values) in [&mut input, &mut filters].into_iter().zip(self.values) {
            for position in positions(&view.layout.shape) {
                let at = offset(view, &position);
                view.values[at] = values(&position, view.values[at]);
            }
        }
        for value in input.values.iter_mut().chain(&mut filters.values).filter(|_| self.in_bf16) {
            *value = half::bf16::from_f32(*value).to_f32();
        }
        let (shape, [inputs, outputs]) = (&output.layout.shape, self.channels);
        let last = shape.len() - 1;
        let bias = View::random(5, shape, &[last], 0);
        let (x_step, w) = (input.layout.strides[last] as usize, &filters.layout.strides);
        let (w_first, w_last) = (w[0] as usize, w[last] as usize);

        let (mut expected, mut magnitudes) = (output.values.clone(), vec![0.0; output.values.len()]);
        for pixel in positions(&shape[..last]) {
            let window = self.window(&pixel[1..]).into_iter();
            let window = Vec::from_iter(window.map(|(from, taps)| {
                (offset(&input, &[&pixel[..1], &from].concat()), offset(&filters, &[&[0], &taps[..]].concat()))
            }));
            for channel in 0..shape[last] {
                let (mut sum, mut magnitude) = (0.0, 0.0);
                for (&(x, w), i) in window.iter().flat_map(|tap| (0..inputs).map(move |i| (tap, i))) {
                    let source = channel / outputs * inputs + i;
                    let (first, last) =
                        if self.connections.transposed { (source, channel % outputs) } else { (channel, i) };
                    let weight = filters.values[w + first * w_first + last * w_last];
                    let term = f64::from(input.values[x + source * x_step]) * f64::from(weight);
                    (sum, magnitude) = (sum + term, magnitude + term.abs());
                }
                let at = offset(&output, &pixel) + channel;
                expected[at] = -(sum as f32 + bias.values[channel] + residual.values[at]).clamp(-2.0, f32::INFINITY);
                magnitudes[at] = if self.is_exact { 0.0 } else { magnitude };
            }
        }

        let expr = Expr::build(&[DType::F32; 3], |e, args| {
            let sum = e.add(args[0], args[1])?;
            let sum = e.add(sum, args[2])?;
            let clamped = e.binary(Binary::Max, sum, -2.0)?;
            e.unary(Unary::Neg, clamped)
        });
        let sliding = Sliding { input: &input.layout, output: &output.layout, slides: &self.slides() };
        let (expr, mut descriptions) = (expr.unwrap(), String::new());
        for isa in Isa::for_tests() {
            let epilogue = Epilogue::new(isa, &expr, shape, &[bias.layout.clone(), residual.layout.clone()]).unwrap();
            let (bytes, layout) = (bytemuck::cast_slice(&filters.values), &filters.layout);
            let source = FilterSource { bytes, storage: Storage::F32, offset: 0, layout };
            let packed = PackedFilters::new(isa, source, self.connections, ThreadPool::shared(1)).unwrap();
            let packed = Filters::Packed(Arc::new(if self.in_bf16 {
                packed.rounded(ThreadPool::shared(2)).unwrap()
            } else {
                packed
            }));
            let operand = Filters::Operand(layout.clone(), self.connections);
            let kernel = |form: &Filters, threads| {
                Convolution::new(isa, sliding, form.clone(), epilogue.clone(), threads).unwrap()
            };
            let from_packed = output.written_by(&[&input, &bias, &residual], |threads| kernel(&packed, threads));
            let from_operand =
                output.written_by(&[&input, &filters, &bias, &residual], |threads| kernel(&operand, threads));

            let description = kernel(&packed, 1).describe();
            let direct = 4.0 + 2.0 * ((inputs * self.axes.iter().map(|axis| axis.1).product::<usize>()) as f64).sqrt();
            let roundings = if description.contains("Winograd") { 128.0 } else { direct };
            for (found, roundings) in [(from_packed, roundings), (from_operand, direct)] {
                for (at, ((a, &b), &magnitude)) in found.into_iter().zip(&expected).zip(&magnitudes).enumerate() {
                    let tolerance =
                        f64::from(f32::EPSILON) * (roundings * magnitude + if magnitude > 0.0 { 4.0 } else { 0.0 });
                    let is_close = b.is_finite() && f64::from(a - b).abs() <= tolerance;
                    assert!(
                        a == b || is_close || (a.is_nan() && b.is_nan()),
                        "{description}: {a} at {at}, not {b}: {self:?}"
                    );
                }
            }
            descriptions += &format!("{description}\n");
        }
        descriptions
    }

    /// Like [`Case::check`], and some instruction set must use this method. The cases are sized for vectors of up to sixteen lanes.
    #[track_caller]
    fn check_by(&self, method: &str) {
        let descriptions = self.check();
        let has_wide_vectors = Isa::for_tests().iter().any(|isa| isa.lanes() == 16);
        assert!(descriptions.contains(method) || !has_wide_vectors, "{self:?} did not use {method}:\n{descriptions}");
    }
}

/// Every position in a shape, in row-major order.
fn positions(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    let dense = Layout::dense(shape);
    (0..dense.count()).map(move |i| dense.shape.iter().zip(&dense.strides).map(|(n, &s)| i / s as usize % n).collect())
}

/// The offset of a position along the first axes of a view.
fn offset(view: &View, position: &[usize]) -> usize {
    position.iter().zip(&view.layout.strides).map(|(at, &stride)| at * stride as usize).sum()
}

#[test]
fn random_windows_match_plain_sums() {
    let random = &mut SmallRng::seed_from_u64(1);
    let channels = [[1, 1], [1, 3], [3, 17], [5, 2], [17, 1], [19, 3], [16, 33], [2, 67], [0, 2], [2, 0]];
    for round in 0..240 {
        let case = Case::random(random, channels[round % channels.len()]).grouped([1, 1, 2, 19][round / 10 % 4]);
        let case = if case.channels[0] * case.channels[1] > 60 { case.grouped(1 + round / 10 % 2) } else { case };
        if round < 120 { case } else { case.transposed() }.check();
    }
}

#[test]
fn deep_filters_are_summed_in_blocks() {
    Case::new(&[(7, 3, 2, 1, 1, 1); 2], [130, 70]).check_by("indirect");
    Case::new(&[(9, 2, 2, 1, 0, 1)], [1031, 20]).check_by("indirect");
    Case::new(&[(11, 1, 2, 1, 0, 0); 2], [40, 600]).check_by("indirect");
    Case::new(&[(5, 4, 2, 1, 1, 1)], [600, 9]).transposed().check_by("2 phases");
}

#[test]
fn taps_that_read_only_padding_are_skipped() {
    for dilation in [5, 11, 30] {
        let axes =
            [(23, 3, 1, dilation, dilation as isize, dilation as isize), (12, 3, 2, dilation, dilation as isize, 40)];
        Case { batch: 2, ..Case::new(&axes, [17, 9]) }.check_by("indirect");
        Case::new(&axes, [1, 1]).grouped(19).check_by("depthwise");
    }
    Case::new(&[(2, 3, 1, 1, 3, 1), (9, 1, 1, 1, 0, 0), (40, 2, 1, 1, 0, 0)], [5, 9]).check_by("indirect");
    Case::new(&[(300, 64, 2, 9, 400, 400)], [3, 9]).check_by("indirect");
}

#[test]
fn winograd_sums_the_planes_of_a_volume() {
    let image = [(12, 3, 1, 1, 1, 1), (15, 3, 1, 1, 1, 1)];
    for planes in [(4, 3, 1, 1, 1, 1), (3, 1, 1, 1, 0, 0), (6, 2, 2, 2, 0, 1)] {
        Case { batch: 2, ..Case::new(&[planes, image[0], image[1]], [16, 49]) }.check_by("F(4x4, 3x3)");
    }
    Case::new(&[(3, 2, 1, 1, 0, 0), (2, 1, 1, 1, 0, 0), (60, 7, 1, 1, 3, 3)], [32, 64]).check_by("4 x F(5, 4)");
}

#[test]
fn stems_read_planar_and_interleaved_images() {
    for planar in [false, true] {
        Case { planar, ..Case::new(&[(45, 7, 2, 1, 3, 3), (38, 7, 2, 1, 3, 2)], [3, 20]) }.check_by("staged");
        let patches = Case { planar, ..Case::new(&[(32, 16, 16, 1, 0, 0); 2], [3, 20]) };
        assert_eq!(patches.check().contains("staged"), planar);
    }
    Case::new(&[(3, 2, 1 << 40, 1, 1 << 40, 0)], [2, 5]).check_by("indirect");
    Case::new(&[(30, 3, 2, 1, -3, 2)], [2, 5]).check_by("staged");
}

#[test]
fn long_signals_cross_many_tasks() {
    Case::new(&[(700, 7, 1, 3, 9, 9)], [32, 1]).check_by("dot products");
    Case::new(&[(400, 3, 1, 9, 9, 9)], [1, 1]).grouped(70).check_by("depthwise, blocks");
    Case::new(&[(330, 8, 4, 1, 2, -3)], [9, 18]).transposed().check_by("4 phases");
    Case::new(&[(13, 4, 2, 1, 1, 1), (40, 3, 2, 1, -1, 0)], [6, 7]).transposed().check_by("4 phases");
    Case { batch: 2, ..Case::new(&[(3, 2, 2, 1, 0, 0), (53, 4, 3, 2, 1, 0)], [6, 7]) }
        .transposed()
        .check_by("6 phases");
    Case::new(&[(70, 4, 2, 1, 1, 1)], [1, 1]).grouped(21).transposed().check_by("depthwise");
    Case { batch: 0, ..Case::new(&[(9, 3, 1, 1, 1, 1)], [3, 4]) }.check();
}

#[test]
fn depthwise_loops_match_plain_sums() {
    for (taps, stride) in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)] {
        let axis = |length| (length, taps, stride, 1, taps as isize / 2, taps as isize / 2 + 1);
        let depthwise = |axes: &[_], outputs, groups| Case::new(axes, [1, outputs]).grouped(groups);
        Case { batch: 2, ..depthwise(&[axis(9), axis(31)], 1, 37) }.check_by("at a time");
        depthwise(&[axis(4), axis(2)], 1, 453).check_by("at a time");
        depthwise(&[(3, 2, 1, 2, 4, 1), axis(3), axis(8)], 3, 6).check_by("at a time, input staged");
    }
}

#[test]
fn wide_depthwise_filters_are_summed_in_chunks() {
    for (length, taps, pad) in [(20, 2, 1), (9, 4, 3), (31, 13, 6), (5, 31, 40), (50, 27, -2)] {
        let case = Case::new(&[(4, 3, 2, 1, 1, 1), (length, taps, 1, 1, pad, 7)], [1, 1]);
        case.grouped(19).check_by("depthwise, 7 pixels");
    }
}

/// A window over long lines, which may span several tasks.
fn long_lines(random: &mut SmallRng, channels: [usize; 2]) -> Case {
    let mut case = Case::random(random, channels);
    let mut below = |limit: usize| random.random_range(0..limit);
    let length = if case.axes.len() == 1 { 1030 + below(1200) } else { 110 + below(40) };
    case.axes.truncate(2);
    case.axes.iter_mut().for_each(|axis| axis.0 = 5 + axis.0 % 2);
    case.axes.rotate_left(1);
    *case.axes.last_mut().unwrap() =
        (length, 1 + below(6), 1 + below(3), 1 + below(2), below(9) as isize, below(9) as isize);
    case
}

#[test]
fn few_channels_are_filtered_along_their_lines() {
    let random = &mut SmallRng::seed_from_u64(3);
    for (channels, groups) in [([1, 1], 1), ([1, 1], 3), ([1, 2], 2), ([3, 2], 1), ([2, 3], 2)].repeat(4) {
        let values: [Values; 2] = [|at, value| if at.iter().sum::<usize>() == 77 { f32::NAN } else { value }, RANDOM];
        Case { values, ..long_lines(random, channels).grouped(groups) }.check_by("planar");
    }
}

#[test]
fn narrow_groups_share_vectors() {
    for (width, groups) in [(2, 3), (4, 19), (8, 5), (16, 5)] {
        let case = Case::new(&[(9, 3, 2, 1, 1, 1), (13, 3, 1, 2, 2, 0)], [width; 2]);
        case.grouped(groups).check_by("whole groups");
    }
}

#[test]
fn winograd_matches_plain_sums() {
    let same = |length, taps: usize, dilation: usize| {
        let pad = ((taps - 1) * dilation / 2) as isize;
        (length, taps, 1, dilation, pad, pad)
    };
    Case::new(&[same(14, 3, 1), same(11, 3, 1)], [149, 70]).check_by("4x4");
    Case { batch: 2, ..Case::new(&[(37, 3, 1, 1, 0, 2), (43, 3, 1, 1, 2, 1)], [33, 35]) }.check_by("transformed once");
    Case { planar: true, ..Case::new(&[same(23, 3, 2), same(22, 3, 3)], [40, 33]) }.check_by("4x4");
    Case::new(&[same(1031, 3, 2)], [40, 33]).check_by("1 x F(4, 3)");
    assert!(!Case::new(&[same(101, 3, 1)], [70, 65]).check().contains("Winograd"));
    Case { batch: 3, ..Case::new(&[same(203, 5, 6)], [48, 33]) }.check_by("1 x F(4, 5)");
    Case::new(&[same(3, 1, 1), same(173, 7, 12)], [64, 40]).check_by("2 x F(5, 4)");
    Case::new(&[same(1200, 4, 1)], [530, 17]).check_by("transformed once");
}

/// A small layer for each variant of Winograd's method.
fn winograd_cases() -> [Case; 6] {
    let image = [(13, 3, 1, 1, 1, 1), (19, 3, 1, 1, 1, 1)];
    [
        Case::new(&image, [19, 33]),
        Case::new(&[(2, 2, 1, 1, 1, 0), (16, 3, 1, 2, 2, 2), (16, 3, 1, 2, 2, 2)], [16, 32]),
        Case { in_bf16: true, ..Case::new(&[(16, 3, 1, 1, 1, 1); 2], [50, 64]) },
        Case::new(&[(1030, 3, 1, 1, 2, 0)], [64, 32]),
        Case::new(&[(170, 5, 1, 2, 8, 0)], [40, 32]),
        Case::new(&[(130, 7, 1, 1, 6, 0)], [32, 32]),
    ]
}

/// A few pixels, which lie at every position of some tile.
fn is_marked(at: &[usize]) -> bool {
    at[1..at.len() - 1].iter().fold(0, |sum, at| sum * 20 + at) % 43 == 11
}

#[test]
fn winograd_keeps_awkward_inputs_in_their_windows() {
    let inputs: [Values; 6] = [
        |at, x| match (is_marked(at), at[at.len() - 1], at[at.len() - 2] % 5) {
            (true, 15, kind) => [-1e9, f32::NAN, f32::INFINITY, 3e38, 5e3][kind],
            _ => x,
        },
        // Just too small to be noticed.
        |at, x| if is_marked(at) && at[at.len() - 1] == 0 { 60.0 } else { x },
        // Every window holds a marker.
        |at, x| if at[at.len() - 2] % 3 == 0 && at[at.len() - 1] == 2 { 1e9 } else { x },
        // Holes.
        |at, x| if at[at.len() - 2] % 23 < 9 { 0.0 } else { x.max(0.0) },
        // A fade.
        |at, x| x * 0.1f32.powi((at[at.len() - 2] % 20) as i32),
        // Only the transforms would overflow.
        |_, x| x * 1e37,
    ];
    for case in winograd_cases() {
        for input in inputs {
            Case { values: [input, |_, w| w / 64.0], ..case.clone() }.check_by("Winograd");
        }
    }
}

#[test]
fn a_large_channel_hides_no_outlier_from_winograd() {
    let input: Values = |at, x| match at[at.len() - 1] {
        3 => 1e9,
        4 if is_marked(at) => 1e7,
        _ => x,
    };
    let filters: [Values; 3] = [
        |at, w| if at[at.len() - 1] == 3 { w * 1e-9 } else { w },
        |at, w| if at[at.len() - 1] == 3 { 0.0 } else { w },
        |at, w| if at[at.len() - 1] == 3 && at[0] == 17 { 0.0 } else { w },
    ];
    for case in winograd_cases() {
        filters.into_iter().for_each(|filters| Case { values: [input, filters], ..case.clone() }.check_by("Winograd"));
    }
}

#[test]
fn awkward_filters_are_summed_directly() {
    let count: Values = |_, x| (x * 4.0).floor().max(0.0);
    let cases: [(Values, bool); 7] = [
        (|_, _| 1.0, true),
        (|_, w| (w * 300.0).round() / 256.0, true),
        (|at, w| if at[at.len() - 2] == 2 { 0.0 } else { w }, false),
        (|at, w| if at[0] % 2 == at[at.len() - 1] % 2 { w } else { 0.0 }, false),
        (|at, w| if at[0] == 5 && at[at.len() - 2] == 0 { w * 1e12 } else { w }, false),
        (|at, w| if at[0] == 5 && at[at.len() - 1] == 1 { f32::INFINITY } else { w }, false),
        (|_, w| w * 1e35, false),
    ];
    for (filters, is_exact) in cases {
        for case in winograd_cases().into_iter().step_by(5) {
            assert!(!Case { values: [count, filters], is_exact, ..case }.check().contains("Winograd"));
        }
    }
    Case::new(&[(13, 3, 1, 1, 3, 1), (19, 3, 1, 1, 1, 4)], [19, 33]).check_by("indirect");
}

#[test]
fn weights_that_are_not_finite_never_meet_the_padding() {
    let filters: Values = |at, w| match (at[0] % 3, at[1..].iter().sum::<usize>()) {
        (0, 0) => f32::INFINITY,
        (1, 2) => f32::NAN,
        _ => w,
    };
    let random = &mut SmallRng::seed_from_u64(3);
    let layers = [([3, 17], 1), ([17, 20], 1), ([19, 1], 1), ([1, 1], 19), ([4, 4], 5), ([1, 3], 2)];
    for (round, (channels, groups)) in layers.repeat(16).into_iter().enumerate() {
        let case = Case { values: [RANDOM, filters], ..Case::random(random, channels).grouped(groups) };
        if round < 60 { case } else { case.transposed() }.check();
    }
}

/// Work that grew with the product of any two of these sizes would take hours.
#[test]
fn huge_strides_and_windows_cost_no_more_than_their_sums() {
    let isa = Isa::best();
    let run = |case: Case, is_pool: bool| {
        let (mut input, output) = (case.input(), case.output(3));
        input.values.fill(1.0);
        let sliding = Sliding { input: &input.layout, output: &output.layout, slides: &case.slides() };
        let mut filters = case.filters();
        filters.values.fill(1.0);
        let operand = Filters::Operand(filters.layout.clone(), case.connections);
        let found = output.written_by(&[&input, &filters][..2 - usize::from(is_pool)], |threads| match is_pool {
            true => Convolution::pool(isa, sliding, Pool::Sum, Epilogue::none(isa), threads).unwrap(),
            false => Convolution::new(isa, sliding, operand.clone(), Epilogue::none(isa), threads).unwrap(),
        });
        // Each input meets each tap once.
        let sum: f64 = found.chunks_exact(4).map(|pixel| f64::from(pixel[0])).sum();
        assert_eq!(sum as usize, input.layout.count() * filters.layout.count(), "{case:?}");
    };
    let long = 299_999;
    for axis in [(2, 2, 1500, 1, 0, 0), (2, 500, 500, 1, 0, 0), (2, 500, 1, 1, 0, 0), (2, 3, 1, 400, 0, 0)] {
        run(Case::new(&[axis; 2], [1, 1]).transposed(), false);
    }
    for is_pool in [false, true] {
        run(Case::new(&[(2, 300_000, 1, 1, long, long)], [1, 1]), is_pool);
        run(Case::new(&[(2, 500, 1, 1, 499, 499); 2], [1, 1]), is_pool);
    }
}

#[test]
fn strides_beyond_the_filter_leave_gaps() {
    Case::new(&[(3, 2, 170, 1, 1, 0), (2, 3, 300, 2, 0, -7)], [2, 3]).transposed().check();
    Case { batch: 2, ..Case::new(&[(60, 4, 6, 4, 3, 0)], [5, 70]) }.transposed().check();
}

#[test]
fn pairs_of_bf16_numbers_are_multiplied_exactly() {
    let paired = |axes: &[_], channels| Case { in_bf16: true, ..Case::new(axes, channels) };
    // Only AMD's processors with AVX-512 and the emulated token have pairs.
    if Isa::for_tests().into_iter().all(|isa| crate::microkernel::Bf16Dot::detect(isa).is_none()) {
        return;
    }
    paired(&[(7, 3, 2, 1, 1, 1); 2], [130, 128]).check_by("in bf16");
    Case { planar: true, batch: 2, ..paired(&[(9, 2, 2, 1, 0, 1), (5, 1, 1, 1, 0, 0)], [18, 64]) }.check_by("in bf16");
    paired(&[(5, 4, 2, 1, 1, 1)], [1200, 64]).transposed().check_by("2 phases, multiplied in bf16");
    paired(&[(3, 3, 1, 1, 1, 1); 2], [34, 64]).check_by("in bf16");
    for (side, inputs) in [(16, 134), (36, 70)] {
        let descriptions = paired(&[(side, 3, 1, 1, 1, 1); 2], [inputs, 128]).check();
        assert!(descriptions.lines().all(|line| line.contains("Winograd")), "{descriptions}");
    }
    for channels in [[17, 64], [18, 70], [8, 64]] {
        assert!(!paired(&[(5, 3, 2, 1, 1, 1)], channels).check().contains("bf16"));
    }
}

#[test]
fn pools_leave_out_padding_and_keep_nan() {
    let random = &mut SmallRng::seed_from_u64(2);
    for round in 0..80 {
        let (channels, pool) = ([1, 7, 16, 83, 130][round % 5], [Pool::Sum, Pool::Max][round % 2]);
        let case =
            if round < 60 { Case::random(random, [channels; 2]) } else { long_lines(random, [1 + round % 3; 2]) };
        let (mut input, output) = (case.input(), case.output(3));
        // Sums of these are exact in any order.
        input.values.iter_mut().for_each(|value| *value = (*value * 1024.0).round());
        input.values.iter_mut().step_by(41).for_each(|value| *value = f32::NAN);
        let (last, mut expected) = (case.axes.len() + 1, output.values.clone());
        for at in positions(&output.layout.shape) {
            let window = case.window(&at[1..last]).into_iter();
            let values = window.map(|(from, _)| input.values[offset(&input, &[&at[..1], &from, &at[last..]].concat())]);
            expected[offset(&output, &at)] = match pool {
                Pool::Sum => values.fold(0.0, |a, b| a + b),
                Pool::Max => values.fold(f32::NEG_INFINITY, |a, b| if b > a || b.is_nan() { b } else { a }),
            };
        }
        let sliding = Sliding { input: &input.layout, output: &output.layout, slides: &case.slides() };
        for isa in Isa::for_tests() {
            let kernel = |threads| Convolution::pool(isa, sliding, pool, Epilogue::none(isa), threads).unwrap();
            let found = output.written_by(&[&input], kernel);
            let same = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan());
            assert!(found.iter().zip(&expected).all(same), "{isa} {pool:?} {case:?}");
        }
    }
}

#[test]
fn what_no_method_serves_is_refused() {
    let isa = Isa::best();
    let refuses = |shape: &[usize], output: &Layout, slide: Slide| {
        let sliding = Sliding { input: &Layout::dense(shape), output, slides: &vec![slide; shape.len() - 2] };
        Convolution::pool(isa, sliding, Pool::Sum, Epilogue::none(isa), 1).is_err()
    };
    let (slide, shape) = (Slide { taps: 1, stride: 1, dilation: 1, before: 0 }, [1, 4, 3]);
    assert!(!refuses(&shape, &Layout::dense(&shape), slide));
    assert!(refuses(&[2; 6], &Layout::dense(&[2; 6]), slide));
    assert!(refuses(&shape, &Layout { shape: shape.to_vec(), strides: vec![12, 1, 4] }, slide));
    assert!(refuses(&shape, &Layout::dense(&shape), Slide { stride: usize::MAX, ..slide }));
    assert!(refuses(&shape, &Layout::dense(&shape), Slide { taps: 1 << 30, ..slide }));
}
