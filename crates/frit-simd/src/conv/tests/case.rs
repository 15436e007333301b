//! A window over random data, and its check against plain sums.

use std::sync::Arc;

use frit_ir::{Binary, DType, Expr, Unary};
use rand::Rng;
use rand::rngs::SmallRng;

use crate::conv::{Connections, Convolution, FilterSource, Filters, PackedFilters, Slide, Sliding};
use crate::microkernel::Storage;
use crate::views::View;
use crate::{Epilogue, Isa, Kernel, Layout, ThreadPool};

/// A window over an input of this size. Each axis is `(length, taps, stride, dilation, before, after)`.
#[derive(Clone, Debug)]
pub struct Case {
    pub batch: usize,
    pub axes: Vec<(usize, usize, usize, usize, isize, isize)>,
    /// The inputs and outputs of one group.
    pub channels: [usize; 2],
    pub connections: Connections,
    pub planar: bool,
    /// Whether all values are bf16 numbers, and the packed filters are rounded.
    pub in_bf16: bool,
    /// The input, from its position, and the weight, from its position in `[outputs, taps.., inputs]`. Both also get a
    /// random value.
    pub values: [Values; 2],
    /// Whether no sum may be rounded.
    pub is_exact: bool,
}

pub type Values = fn(&[usize], f32) -> f32;
pub const RANDOM: Values = |_, value| value;

impl Case {
    pub fn new(axes: &[(usize, usize, usize, usize, isize, isize)], channels: [usize; 2]) -> Self {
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

    pub fn grouped(mut self, groups: usize) -> Self {
        self.connections.groups = groups;
        self
    }

    pub fn transposed(mut self) -> Self {
        self.connections.transposed = true;
        self
    }

    pub fn random(random: &mut SmallRng, channels: [usize; 2]) -> Self {
        let rank = random.random_range(1..=3);
        let axes = Vec::from_iter((0..rank).map(|_| {
            let mut below = |limit: usize| random.random_range(0..limit);
            (below(18 / rank + 2), 1 + below(3), 1 + below(3), 1 + below(2), below(3) as isize, below(3) as isize)
        }));
        Self { batch: random.random_range(1..=2), planar: random.random_bool(0.3), ..Self::new(&axes, channels) }
    }

    pub fn slides(&self) -> Vec<Slide> {
        self.axes
            .iter()
            .map(|&(_, taps, stride, dilation, before, _)| Slide { taps, stride, dilation, before })
            .collect()
    }

    pub fn input(&self) -> View {
        let space = self.axes.iter().map(|axis| axis.0);
        let shape =
            Vec::from_iter([self.batch].into_iter().chain(space).chain([self.connections.groups * self.channels[0]]));
        let mut order = Vec::from_iter(0..shape.len());
        order[1..].rotate_right(usize::from(self.planar));
        View::random(1, &shape, &order, self.batch.saturating_sub(1))
    }

    /// An output whose pixels are wider than its channels.
    pub fn output(&self, seed: u64) -> View {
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
    pub fn filters(&self) -> View {
        let [first, last] =
            if self.connections.transposed { self.channels } else { [self.channels[1], self.channels[0]] };
        let taps = self.axes.iter().map(|axis| axis.1);
        let shape = Vec::from_iter([self.connections.groups * first].into_iter().chain(taps).chain([last]));
        let mut order = Vec::from_iter(0..shape.len());
        order[1..].rotate_right(1);
        View::random(2, &shape, &order, 0)
    }

    /// The taps that reach the output at `at`, each with the input position that it reads.
    pub fn window(&self, at: &[usize]) -> Vec<(Vec<usize>, Vec<usize>)> {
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
    pub fn check(&self) -> String {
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
    pub fn check_by(&self, method: &str) {
        let descriptions = self.check();
        let has_wide_vectors = Isa::for_tests().iter().any(|isa| isa.lanes() == 16);
        assert!(descriptions.contains(method) || !has_wide_vectors, "{self:?} did not use {method}:\n{descriptions}");
    }
}

/// Every position in a shape, in row-major order.
pub fn positions(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    let dense = Layout::dense(shape);
    (0..dense.count()).map(move |i| dense.shape.iter().zip(&dense.strides).map(|(n, &s)| i / s as usize % n).collect())
}

/// The offset of a position along the first axes of a view.
pub fn offset(view: &View, position: &[usize]) -> usize {
    position.iter().zip(&view.layout.strides).map(|(at, &stride)| at * stride as usize).sum()
}

/// A window over long lines, which may span several tasks.
pub fn long_lines(random: &mut SmallRng, channels: [usize; 2]) -> Case {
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
