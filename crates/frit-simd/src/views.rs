//! Random tensors behind strided views, for the tests of matmuls and attention.

use half::bf16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{Kernel, Launch, Layout};

/// A tensor, and the memory that it lies in.
#[derive(Clone)]
pub struct View {
    pub values: Vec<f32>,
    pub layout: Layout,
}

impl View {
    /// Values within ±1. `order` lists the axes from the outermost in memory to the innermost, and the axes that it
    /// leaves out are broadcast. `gap` elements follow each run along an axis.
    pub fn random(seed: u64, shape: &[usize], order: &[usize], gap: usize) -> Self {
        let (mut strides, mut count) = (vec![0; shape.len()], 1);
        for &axis in order.iter().rev() {
            strides[axis] = count as isize;
            count = count * shape[axis] + gap;
        }
        let mut random = SmallRng::seed_from_u64(seed);
        let values = (0..count).map(|_| random.random_range(-1.0..1.0)).collect();
        Self { values, layout: Layout { shape: shape.to_vec(), strides } }
    }

    /// Row-major, with no gaps.
    pub fn dense(seed: u64, shape: &[usize]) -> Self {
        Self::random(seed, shape, &Vec::from_iter(0..shape.len()), 0)
    }

    /// The position of an element, with all but the last two axes flattened into `batch`.
    pub fn position(&self, mut batch: usize, row: usize, column: usize) -> usize {
        let Layout { shape, strides } = &self.layout;
        let rank = shape.len();
        let mut position = row * strides[rank - 2] as usize + column * strides[rank - 1] as usize;
        for axis in (0..rank - 2).rev() {
            position += batch % shape[axis] * strides[axis] as usize;
            batch /= shape[axis];
        }
        position
    }

    pub fn get(&self, batch: usize, row: usize, column: usize) -> f64 {
        self.values[self.position(batch, row, column)].into()
    }

    /// Every batch, row and column.
    pub fn cells(&self) -> impl Iterator<Item = (usize, usize, usize)> + use<> {
        let &[.., rows, columns] = &self.layout.shape[..] else { panic!("a view needs two axes") };
        (0..self.layout.count()).map(move |i| (i / columns / rows, i / columns % rows, i % columns))
    }

    /// The same with each value rounded to `bf16`.
    pub fn rounded(&self) -> Self {
        Self { values: rounded(&self.values), layout: self.layout.clone() }
    }

    /// The same stored as `bf16`, two to each of its `values`.
    pub fn narrowed(&self) -> Self {
        let word = |pair: &[f32]| bytemuck::cast([pair[0], pair[pair.len() - 1]].map(bf16::from_f32));
        Self { values: self.values.chunks(2).map(word).collect(), layout: self.layout.clone() }
    }

    /// As [`View::written_by`], for a kernel that writes `bf16`.
    pub fn narrowly_written_by<K: Kernel>(&self, inputs: &[&Self], kernel: impl Fn(usize) -> K) -> Vec<f32> {
        let words = self.narrowed().written_by(inputs, kernel);
        bytemuck::cast_slice::<_, bf16>(&words)[..self.values.len()].iter().map(|x| x.to_f32()).collect()
    }

    /// This view's memory after `kernel` wrote it, which must be the same on one thread and on three.
    pub fn written_by<K: Kernel>(&self, inputs: &[&Self], kernel: impl Fn(usize) -> K) -> Vec<f32> {
        let [alone, shared] = [1, 3].map(|threads| {
            let mut out = self.values.clone();
            let inputs = inputs.iter().map(|input| input.values.as_ptr().cast_mut());
            let operands: Vec<*mut u8> = inputs.chain([out.as_mut_ptr()]).map(<*mut f32>::cast).collect();
            // SAFETY: each test builds its kernel from the layouts of these views.
            unsafe { Launch::new(&kernel(threads), &operands, threads).unwrap().run().unwrap() };
            out
        });
        assert!(alone.iter().zip(&shared).all(|(a, b)| a.to_bits() == b.to_bits()), "the threads changed a result");
        alone
    }
}

/// The nearest `bf16` numbers.
pub fn rounded(values: &[f32]) -> Vec<f32> {
    values.iter().map(|&x| bf16::from_f32(x).to_f32()).collect()
}

/// Panics unless the values are within `tolerance` of each other, or both NaN.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, context: &str) {
    assert_eq!(found.len(), expected.len());
    for (position, (a, b)) in found.iter().zip(expected).enumerate() {
        assert!(
            a == b || (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan()),
            "{context}: {a} at {position}, not {b}"
        );
    }
}
