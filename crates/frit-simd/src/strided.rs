//! Tensors laid out in awkward ways, for testing kernels against the reference interpreter.

use frit_ir::{DType, Limits, Op, Scalar, Sizes, Tensor, eval};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::{Fault, Kernel, Launch, Layout};

const GUARD: u8 = 0xa5;

/// A seeded source of tensors and layouts.
pub struct Random(pub SmallRng);

/// A tensor's elements in strided memory, with guard bytes everywhere else.
#[derive(Clone, PartialEq)]
pub struct Strided {
    pub dtype: DType,
    pub layout: Layout,
    bytes: Vec<u8>,
    origin: usize,
}

impl Random {
    pub fn new() -> Self {
        Self(SmallRng::seed_from_u64(7))
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.random_range(0..choices.len())]
    }

    pub fn tensor_of(&mut self, dtype: DType, shape: &[usize], mut value: impl FnMut(&mut Self) -> Scalar) -> Tensor {
        Tensor::from_fn(dtype, shape, &Limits::default(), |_| Ok(value(self))).unwrap()
    }

    /// Values between -4 and 4.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        self.tensor_of(dtype, shape, |random| match dtype {
            DType::Bool => random.0.random_bool(0.5).into(),
            _ => random.0.random_range(-4.0..4.0f64).into(),
        })
    }

    /// Small values, any bits at all, and the type's special values.
    pub fn wild_tensor(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        self.tensor_of(dtype, shape, |random| match random.0.random_range(0..5) {
            0 => Scalar::from_bits(dtype, random.0.random()),
            1 => random.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.0, 0.5, 2_147_483_648.0]).into(),
            2 => random.0.random_range(-70..70i64).into(),
            _ => random.0.random_range(-9.0..9.0f64).into(),
        })
    }

    /// Dense half of the time. Otherwise its axes are shuffled, and some have gaps or run backwards.
    pub fn layout(&mut self, shape: &[usize]) -> Layout {
        let mut layout = Layout::dense(shape);
        if self.0.random_bool(0.5) {
            let (mut order, mut span): (Vec<_>, _) = ((0..shape.len()).collect(), self.pick(&[1, 1, 1, 1, 2]));
            order.shuffle(&mut self.0);
            for axis in order {
                layout.strides[axis] = span * self.pick(&[1, 1, 1, 1, -1]);
                span = span * shape[axis].max(1) as isize + self.pick(&[0, 0, 3]);
            }
        }
        layout
    }

    pub fn place(&mut self, tensor: &Tensor) -> Strided {
        Strided::holding(tensor, self.layout(tensor.shape()))
    }

    /// Room for a tensor like this one.
    pub fn room_for(&mut self, tensor: &Tensor) -> Strided {
        Strided::empty(tensor.dtype(), self.layout(tensor.shape()))
    }
}

impl Strided {
    pub fn empty(dtype: DType, layout: Layout) -> Self {
        let reach = |backwards: bool| -> usize {
            let axes = layout.shape.iter().zip(&layout.strides).filter(|(_, stride)| (**stride < 0) == backwards);
            axes.map(|(len, stride)| len.saturating_sub(1) * stride.unsigned_abs() * dtype.size()).sum()
        };
        // The odd margin leaves every element unaligned.
        let origin = reach(true) + 129;
        Self { dtype, bytes: vec![GUARD; origin + reach(false) + 136], origin, layout }
    }

    pub fn holding(tensor: &Tensor, layout: Layout) -> Self {
        let mut strided = Self::empty(tensor.dtype(), layout);
        for (at, value) in strided.offsets().into_iter().zip(tensor.scalars()) {
            value.write(&mut strided.bytes[at..]);
        }
        strided
    }

    fn offsets(&self) -> Vec<usize> {
        let axes = self.layout.shape.iter().zip(&self.layout.strides);
        axes.fold(vec![self.origin], |starts, (&len, &stride)| {
            let step = stride * self.dtype.size() as isize;
            starts
                .iter()
                .flat_map(|start| (0..len as isize).map(move |at| start.strict_add_signed(at * step)))
                .collect()
        })
    }

    /// Its layout, with axes of length one repeated to `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Layout {
        let axes = self.layout.shape.iter().zip(&self.layout.strides);
        Layout {
            shape: shape.to_vec(),
            strides: axes.map(|(&len, &stride)| if len == 1 { 0 } else { stride }).collect(),
        }
    }

    pub fn start(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(self.origin)
    }

    /// Its elements, after checking that nothing else was written.
    pub fn tensor(&self) -> Tensor {
        let (mut rest, mut dense) = (self.bytes.clone(), Vec::new());
        for at in self.offsets() {
            dense.extend_from_slice(&self.bytes[at..at + self.dtype.size()]);
            rest[at..at + self.dtype.size()].fill(GUARD);
        }
        assert!(rest.iter().all(|&byte| byte == GUARD), "a write outside {:?}", self.layout);
        Tensor::from_bytes(self.dtype, &self.layout.shape, &dense).unwrap()
    }
}

/// What the reference interpreter gives.
pub fn evaluate(op: Op, inputs: &[Tensor]) -> frit_ir::Result<Tensor> {
    eval::evaluate_op(&op, inputs, &mut Sizes::default(), &Limits::default()).map(|mut outputs| outputs.remove(0))
}

/// Runs the kernel that `build` makes for one thread and for three, checks that they agree, and gives the output.
pub fn launch(
    inputs: &mut [Strided],
    output: &Strided,
    build: impl Fn(usize) -> Box<dyn Kernel>,
) -> Result<Tensor, Fault> {
    let [one, three] = [1, 3].map(|threads| {
        let (kernel, mut output) = (build(threads), output.clone());
        let operands: Vec<_> = inputs.iter_mut().chain([&mut output]).map(Strided::start).collect();
        // SAFETY: the operands have the layouts that the kernel was built for.
        unsafe { Launch::new(&*kernel, &operands, threads) }.unwrap().run().map(|()| output.tensor())
    });
    assert!(one == three, "the result depends on the number of threads");
    one
}

/// Asserts that integers are equal, and that floats differ by at most `relative` of their size plus `absolute`.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, relative: f64, absolute: f64, case: &dyn std::fmt::Debug) {
    assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{case:?}");
    for (at, (actual, expected)) in actual.scalars().zip(expected.scalars()).enumerate() {
        let (a, e) = (actual.to_f64(), expected.to_f64());
        let near =
            a == e || a.is_nan() && e.is_nan() || e.is_finite() && (a - e).abs() <= relative * e.abs() + absolute;
        assert!(
            actual == expected || actual.dtype().is_float() && near,
            "[{at}] is {actual}, not {expected}: {case:?}"
        );
    }
}
