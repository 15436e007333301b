//! Launching kernels, one by one or as a recording.

use std::fmt;

use super::{DeviceTensor, Gpu};
use crate::{Kernel, Result};

/// The inputs or the outputs of a launch: a reference to a [`DeviceTensor`], or an array or a slice of such references.
pub trait Operands<'a>: sealed::Operands<'a> {}

mod sealed {
    pub trait Operands<'a> {
        fn tensors(&self) -> &[&'a super::DeviceTensor];
    }
}

impl<'a> Operands<'a> for &'a DeviceTensor {}
impl<'a> sealed::Operands<'a> for &'a DeviceTensor {
    fn tensors(&self) -> &[&'a DeviceTensor] {
        std::slice::from_ref(self)
    }
}

impl<'a, const N: usize> Operands<'a> for [&'a DeviceTensor; N] {}
impl<'a, const N: usize> sealed::Operands<'a> for [&'a DeviceTensor; N] {
    fn tensors(&self) -> &[&'a DeviceTensor] {
        self
    }
}

impl<'a> Operands<'a> for &[&'a DeviceTensor] {}
impl<'a> sealed::Operands<'a> for &[&'a DeviceTensor] {
    fn tensors(&self) -> &[&'a DeviceTensor] {
        self
    }
}

/// Collects the launches of a [recording](Gpu::record).
pub struct Pass<'a>(&'a mut frit_gpu::user::Recorder);

/// Launches that are queued together, at far less cost to the host: a CUDA graph, or wgpu's pipelines and bind groups.
///
/// It keeps its kernels and its tensors' memory alive, and sees whatever is written to those tensors.
pub struct Recording(frit_gpu::user::Recording);

impl Gpu {
    /// Queues `kernel`, and compiles it first unless the cache has it. It sees all work that was queued before.
    ///
    /// The output of an elementwise kernel may also be one of its inputs.
    ///
    /// # Errors
    /// When the tensors do not fit the kernel or are on another GPU, or the GPU lacks what the kernel needs. A bad index
    /// or a division by zero is reported later, by [`Gpu::synchronize`] or [`DeviceTensor::download`].
    pub fn launch<'a>(&self, kernel: &Kernel, inputs: impl Operands<'a>, outputs: impl Operands<'a>) -> Result<()> {
        self.queue.launch(|queue| kernel.prepare(queue, inputs.tensors(), outputs.tensors()))
    }

    /// Waits for all work that has been queued.
    ///
    /// # Errors
    /// When a launched kernel has met a bad index or divided an integer by zero. Only the first such fault is reported,
    /// and only once, to whichever thread asks first. The GPU stays usable.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    /// Records the launches that `body` adds to its [`Pass`], and runs none of them.
    ///
    /// ```
    /// use frit::{Device, Kernel, Tensor, gpu::Gpu};
    ///
    /// # if Gpu::open(Device::Wgpu(0)).is_err() { return Ok(()) }
    /// let gpu = Gpu::open(Device::Wgpu(0))?;
    /// let add = Kernel::map("add", |[a, b]| a + b);
    /// let total = gpu.zeros(frit::DType::F32, &[2])?;
    /// let mut step = gpu.upload(Tensor::scalar(1f32).view())?;
    /// let ten_steps = gpu.record(|pass| (0..10).try_for_each(|_| pass.launch(&add, [&total, &step], &total)))?;
    ///
    /// ten_steps.replay()?;
    /// step.write(Tensor::scalar(0.5f32).view())?;
    /// drop(step);
    /// ten_steps.replay()?;
    /// assert_eq!(*total.download()?.values::<f32>()?, [15.0, 15.0]);
    /// # Ok::<(), frit::Error>(())
    /// ```
    ///
    /// # Errors
    /// What `body` gives. While it runs, this thread may make new tensors, but is refused all that would seem to come after
    /// the recorded launches: reading or writing a tensor, waiting, launching, replaying, and running a session on the
    /// device. Other threads may use the GPU as usual.
    pub fn record(&self, body: impl FnOnce(&mut Pass<'_>) -> Result<()>) -> Result<Recording> {
        self.queue.record(|recorder| body(&mut Pass(recorder))).map(Recording)
    }
}

impl Pass<'_> {
    /// Adds a launch, after those so far.
    ///
    /// # Errors
    /// As [`Gpu::launch`].
    pub fn launch<'a>(&mut self, kernel: &Kernel, inputs: impl Operands<'a>, outputs: impl Operands<'a>) -> Result<()> {
        let (inputs, outputs) = (inputs.tensors(), outputs.tensors());
        let tensors = inputs.iter().chain(outputs).map(|tensor| &tensor.0);
        self.0.add(tensors, |queue| kernel.prepare(queue, inputs, outputs))
    }
}

impl Recording {
    /// Queues its launches.
    ///
    /// # Errors
    /// When one of its tensors has been given another type or shape since it was recorded, or the GPU has failed.
    pub fn replay(&self) -> Result<()> {
        self.0.replay()
    }
}

/// Runs a recording on the idle GPU, and gives the time that it took.
pub fn time_recording(recording: &Recording) -> Result<std::time::Duration> {
    recording.0.time()
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").finish_non_exhaustive()
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").field("launches", &self.0.launch_count()).finish_non_exhaustive()
    }
}
