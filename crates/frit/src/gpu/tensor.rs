//! Tensors in a GPU's memory.

use std::fmt;

use frit_compiler::DeviceTensor as _;
use frit_gpu::user::refuse_while_recording;
use frit_ir::{Limits, List};

use super::Gpu;
use crate::{DType, Result, Tensor, TensorView};

/// A dense tensor in a GPU's memory, for [`Gpu::launch`] and [`Session::run_on_device`](crate::Session::run_on_device).
pub struct DeviceTensor(pub(crate) frit_gpu::backend::DeviceTensor);

impl Gpu {
    /// A copy of `tensor` on this GPU.
    ///
    /// # Errors
    /// When the GPU is out of memory.
    pub fn upload(&self, tensor: TensorView<'_>) -> Result<DeviceTensor> {
        let mut copy = self.zeros(tensor.dtype(), tensor.shape())?;
        copy.0.write(tensor.0).map(|_| copy)
    }

    /// A tensor of zeros on this GPU.
    ///
    /// # Errors
    /// When the GPU is out of memory.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<DeviceTensor> {
        frit_gpu::backend::DeviceTensor::zeros(&self.inner, dtype, shape).map(DeviceTensor)
    }
}

impl DeviceTensor {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Makes it a copy of `tensor`. It stays in the same memory if that is large enough.
    ///
    /// # Errors
    /// When the GPU is out of memory or has failed, and while this thread is [recording](Gpu::record).
    pub fn write(&mut self, tensor: TensorView<'_>) -> Result<()> {
        refuse_while_recording("write to a tensor")?;
        self.0.write(tensor.0).map(drop)
    }

    /// A copy on the host, once the work that is queued has run.
    ///
    /// # Errors
    /// As [`Gpu::synchronize`], when the host is out of memory, and while this thread is [recording](Gpu::record).
    pub fn download(&self) -> Result<Tensor> {
        refuse_while_recording("read a tensor")?;
        Gpu::find(self.0.buffer().gpu()).map_or(Ok(()), |gpu| gpu.queue.report_fault())?;
        let mut tensor = Tensor::scalar(false);
        self.0.read(&mut tensor.0, &Limits::default()).map(|()| tensor)
    }
}

/// The memory that holds a tensor's elements.
pub fn device_buffer(tensor: &DeviceTensor) -> &frit_gpu::Buffer {
    tensor.0.buffer()
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} on {}", self.dtype(), List(self.shape()), self.0.buffer().gpu().info().name)
    }
}
