//! The operators that no composition of primitives expresses, such as decision trees, FFTs and those on strings.
//!
//! Each is a [`CustomOp`](frit_ir::CustomOp), which runs on the host whatever the device. They know no file format.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

pub mod distance;
pub mod fft;
pub mod forest;
pub mod linalg;
pub mod log_cum_sum_exp;
pub mod lookup;
pub mod ngrams;
pub mod nms;
pub mod numerals;
pub mod random;
pub mod regex;
pub mod sequence;
pub mod svm;
pub mod text;
pub mod tokenizer;
pub mod unique;

use frit_ir::{DType, Element, Limits, Result, Scalar, Tensor, error};

/// A tensor of the first of `values`, allocated under `limits`.
fn collect<T: Element>(
    shape: &[usize],
    limits: &Limits,
    mut values: impl Iterator<Item = Result<T>>,
) -> Result<Tensor> {
    let missing = || error!(Internal, "a kernel gives too few values");
    Tensor::from_fn(T::DTYPE, shape, limits, |_| values.next().ok_or_else(missing)?.map(Scalar::from))
}

/// Reads the elements from `start` on, of a tensor of `f32` or `f64`.
fn read_floats(tensor: &Tensor, start: usize, values: &mut [f64]) {
    let bytes = &tensor.bytes()[start * tensor.dtype().size()..];
    if tensor.dtype() == DType::F32 {
        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &x)| *value = f32::from_le_bytes(x).into());
    } else {
        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &x)| *value = f64::from_le_bytes(x));
    }
}

/// The inverse of [`read_floats`].
fn write_floats(tensor: &mut Tensor, start: usize, values: &[f64]) -> Result<()> {
    let dtype = tensor.dtype();
    let bytes = &mut tensor.bytes_mut()?[start * dtype.size()..];
    if dtype == DType::F32 {
        bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(x, &value)| *x = (value as f32).to_le_bytes());
    } else {
        bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(x, value)| *x = value.to_le_bytes());
    }
    Ok(())
}
