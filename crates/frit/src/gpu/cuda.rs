//! Shares CUDA memory with other libraries in the process, as DLPack does.

#![expect(unsafe_code, reason = "only the caller can vouch for memory that is not Frit's")]

use std::any::Any;

use frit_cuda::Cuda;
use frit_gpu::Driver;
use frit_ir::{byte_size, error};

use super::{DeviceTensor, Gpu};
use crate::{DType, Result};

fn driver_of(gpu: &frit_gpu::Gpu) -> Result<&Cuda> {
    (gpu.driver() as &dyn Any).downcast_ref().ok_or_else(|| error!(Device, "only a CUDA device shares its memory"))
}

/// The `CUstream` that all of the device's work is queued on. A tensor's producer makes it wait for what it has queued.
///
/// # Errors
/// When the GPU is not a CUDA device.
pub fn stream(gpu: &Gpu) -> Result<usize> {
    driver_of(&gpu.inner)?.stream()
}

/// Waits for every stream on the device. A tensor that another library has given back may then be written again.
///
/// # Errors
/// When the GPU is not a CUDA device, or has failed.
pub fn synchronize_all(gpu: &Gpu) -> Result<()> {
    driver_of(&gpu.inner)?.synchronize_all()
}

/// Where a tensor's elements are. Those of a run's outputs are complete when the run returns.
///
/// # Errors
/// When the tensor is not on a CUDA device.
pub fn address(tensor: &DeviceTensor) -> Result<u64> {
    let buffer = tensor.0.buffer();
    driver_of(buffer.gpu()).and_then(|_| Cuda::address(&buffer.range()))
}

/// A dense tensor in another library's memory, to be a run's input. It is copied only if it does not start at a multiple
/// of 16 bytes. Nothing keeps that memory alive, and a recording serves again whenever the same address does.
///
/// # Errors
/// When the GPU is not a CUDA device, or the address is not in its memory.
///
/// # Safety
/// The memory must hold the elements, unchanged, until every run that is given the tensor has returned.
pub unsafe fn borrow(gpu: &Gpu, address: u64, dtype: DType, shape: &[usize]) -> Result<DeviceTensor> {
    let (driver, bytes) = (driver_of(&gpu.inner)?, byte_size(dtype, shape)?);
    if bytes == 0 {
        return gpu.zeros(dtype, shape);
    }
    let memory = driver.foreign(address)?;
    if !address.is_multiple_of(16) {
        let copy = gpu.zeros(dtype, shape)?;
        return driver.copy((&memory, 0), (&copy.0.buffer().range().memory, 0), bytes).map(|()| copy);
    }
    // SAFETY: the memory is aligned, and holds the elements until the last run on them has returned.
    let buffer = unsafe { gpu.inner.adopt(memory, bytes) };
    frit_gpu::backend::DeviceTensor::in_buffer(buffer, dtype, shape).map(DeviceTensor)
}
