//! The discrete Fourier transform, by RustFFT.

use std::sync::{Arc, Mutex, PoisonError};

use frit_ir::{CustomOp, DType, Element, Limits, Result, Tensor, byte_size};
use rustfft::num_complex::Complex64;
use rustfft::{Fft, FftDirection, FftPlanner};

const PURPOSE: &str = "a Fourier transform";

/// Takes signals in `f32` or `f64`, the transform's length, and the result's shape, which says how much of each transform is
/// kept. It computes in `f64`, and gives the signals' type.
pub struct Fourier {
    direction: FftDirection,
    /// Whether the input is the first half of a real signal's spectrum.
    mirrors: bool,
    /// That of the last run.
    plan: Mutex<Option<Arc<dyn Fft<f64>>>>,
}

impl Fourier {
    /// A forward or an inverse transform. A one-sided inverse takes the first half of a real signal's spectrum.
    pub fn new(inverse: bool, onesided: bool) -> Self {
        let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
        Self { direction, mirrors: inverse && onesided, plan: Mutex::default() }
    }

    fn plan(&self, length: usize, limits: &Limits) -> Result<Arc<dyn Fft<f64>>> {
        let mut plan = self.plan.lock().unwrap_or_else(PoisonError::into_inner);
        // An awkward length runs as a convolution of up to four times as many points, with tables and scratch space.
        let bytes = byte_size(DType::F64, &[length, 32])?;
        plan.take_if(|plan| plan.len() != length);
        if plan.is_some() {
            limits.check_memory(bytes, PURPOSE)?
        } else {
            limits.probe_memory(bytes, PURPOSE)?
        }
        Ok(Arc::clone(plan.get_or_insert_with(|| FftPlanner::new().plan_fft(length, self.direction))))
    }

    fn transform<T: Element + Into<f64>, const BYTES: usize>(
        &self,
        inputs: &[Tensor],
        limits: &Limits,
        encode: impl Fn(f64) -> [u8; BYTES],
    ) -> Result<Vec<Tensor>> {
        let (values, length) = (inputs[0].values::<T>()?, inputs[1].get(0).bits() as usize);
        let shape: Vec<_> = inputs[2].scalars().map(|length| length.bits() as usize).collect();
        let ([given, parts], [kept, kept_parts]) = (last_two(inputs[0].shape()), last_two(&shape));
        let mut result = Tensor::zeros(T::DTYPE, &shape, limits)?;
        let plan = self.plan(length, &limits.holding(result.bytes().len()))?;
        let mut points = limits.filled(Complex64::ZERO, length, PURPOSE)?;
        let mut scratch = limits.filled(Complex64::ZERO, plan.get_inplace_scratch_len(), PURPOSE)?;
        let scale = if self.direction == FftDirection::Inverse { 1.0 / length as f64 } else { 1.0 };
        let rows = result.bytes_mut()?.as_chunks_mut().0.chunks_exact_mut(kept * kept_parts);
        for (signal, row) in values.chunks_exact((given * parts).max(1)).zip(rows) {
            limits.check_time()?;
            points.fill(Complex64::ZERO);
            for (point, number) in points.iter_mut().zip(signal.chunks_exact(parts)) {
                *point = Complex64::new(number[0].into(), number.get(1).map_or(0.0, |&part| part.into()));
            }
            for at in (length / 2 + 1..length).filter(|_| self.mirrors) {
                points[at] = points[length - at].conj();
            }
            plan.process_with_scratch(&mut points, &mut scratch);
            for (number, point) in row.chunks_exact_mut(kept_parts).zip(&points) {
                number.iter_mut().zip([point.re, point.im]).for_each(|(bytes, part)| *bytes = encode(part * scale));
            }
        }
        Ok(vec![result])
    }
}

impl CustomOp for Fourier {
    fn name(&self) -> &str {
        "DFT"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        match inputs[0].dtype() {
            DType::F32 => self.transform::<f32, 4>(inputs, limits, |number| (number as f32).to_le_bytes()),
            _ => self.transform::<f64, 8>(inputs, limits, f64::to_le_bytes),
        }
    }
}

fn last_two(shape: &[usize]) -> [usize; 2] {
    [shape[shape.len() - 2], shape[shape.len() - 1]]
}
