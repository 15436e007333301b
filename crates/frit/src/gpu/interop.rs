//! Shares CUDA memory with other libraries in the process, as DLPack does.

#![expect(unsafe_code, reason = "only the caller can vouch for memory that is not Frit's")]

use std::any::Any;

use frit_cuda::Cuda;
use frit_gpu::Driver;
use frit_ir::{byte_size, error};

use super::{DeviceTensor, Gpu};
use crate::{DType, Result};

fn cuda(gpu: &frit_gpu::Gpu) -> Result<&Cuda> {
    (gpu.driver() as &dyn Any).downcast_ref().ok_or_else(|| error!(Device, "only a CUDA device shares its memory"))
}

/// The `CUstream` that all of the device's work is queued on. A tensor's producer makes it wait for what it has queued.
pub fn cuda_stream(gpu: &Gpu) -> Result<usize> {
    cuda(&gpu.inner)?.stream()
}

/// Waits for every stream on the device. A tensor that another library has given back may then be written again.
pub fn cuda_synchronize_all(gpu: &Gpu) -> Result<()> {
    cuda(&gpu.inner)?.synchronize_all()
}

/// Where a tensor's elements are. Those of a run's outputs are complete when the run returns.
pub fn cuda_address(tensor: &DeviceTensor) -> Result<u64> {
    let buffer = tensor.0.buffer();
    cuda(buffer.gpu()).and_then(|_| Cuda::address(&buffer.range()))
}

/// A dense tensor in another library's memory, to be a run's input. It is copied only if it does not start at a multiple
/// of 16 bytes. Nothing keeps that memory alive, and a recording serves again whenever the same address does.
///
/// # Safety
/// The memory must hold the elements, unchanged, until every run that is given the tensor has returned.
pub unsafe fn cuda_borrow(gpu: &Gpu, address: u64, dtype: DType, shape: &[usize]) -> Result<DeviceTensor> {
    let (driver, bytes) = (cuda(&gpu.inner)?, byte_size(dtype, shape)?);
    if bytes == 0 {
        return gpu.zeros(dtype, shape);
    }
    let memory = driver.foreign(address)?;
    if !address.is_multiple_of(16) {
        let copy = gpu.zeros(dtype, shape)?;
        return driver.copy((&memory, 0), (&copy.0.buffer().range().memory, 0), bytes).map(|()| copy);
    }
    // SAFETY: the memory is aligned, and the caller vouches for its size.
    let buffer = unsafe { gpu.inner.adopt(memory, bytes) };
    frit_gpu::backend::DeviceTensor::in_buffer(buffer, dtype, shape).map(DeviceTensor)
}
