//! Tensors on a GPU: Frit's own, and those that other frameworks lend.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use frit::__private::device_buffer;
use frit::gpu::cuda;
use frit::gpu::{DeviceTensor, Gpu};
use frit::{DType, Device, Result, Session};
use frit_ir::{bail, ensure, error};
use pyo3::prelude::*;

use crate::arrays::{self, Dense};
use crate::call::released;
use crate::dlpack::{CUDA, Layout, Loan};
use crate::errors::Raise;
use crate::fork;

/// How many freed tensors a program keeps for each output.
const SPARES: usize = 2;

/// For each output, tensors that Python has freed, and whether another framework had each.
type Freed = Mutex<Vec<Vec<(DeviceTensor, bool)>>>;

/// Outputs to write again. That saves allocating, and a run whose tensors are an earlier one's replays its recording.
#[derive(Default)]
pub struct Spares(Arc<Freed>);

fn lock(freed: &Freed) -> MutexGuard<'_, Vec<Vec<(DeviceTensor, bool)>>> {
    freed.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Spares {
    pub fn run(&self, session: &mut Session, inputs: &[(&str, &DeviceArray)]) -> Result<Vec<DeviceArray>> {
        let (gpu, count) = (Gpu::open(session.program().device())?, session.program().model().outputs().len());
        let mut freed = lock(&self.0);
        freed.resize_with(count, Vec::new);
        let spares: Vec<_> = freed.iter_mut().map(Vec::pop).collect();
        drop(freed);
        // A framework gives a tensor back, or takes one to be written, while its own kernels are still queued.
        if spares.iter().flatten().any(|spare| spare.1) || inputs.iter().any(|(_, array)| array.is_shared()) {
            cuda::synchronize_all(&gpu)?;
        }
        let or_empty = |spare: Option<(_, _)>| spare.map_or_else(|| gpu.zeros(DType::Bool, &[0]), |spare| Ok(spare.0));
        let mut outputs = spares.into_iter().map(or_empty).collect::<Result<_>>()?;

        let name = |name: &str, error: frit::Error| error.context(format_args!("input {name:?}"));
        let held = inputs.iter().map(|(input, array)| array.tensor().map_err(|error| name(input, error)));
        let held = held.collect::<Result<Vec<_>>>()?;
        let inputs: Vec<_> = inputs.iter().zip(&held).map(|((name, _), tensor)| (name, tensor.get())).collect();
        session.run_on_device(inputs, &mut outputs)?;
        let wrap = |(position, tensor)| DeviceArray::own(&gpu, tensor, Some((Arc::downgrade(&self.0), position)));
        Ok(outputs.into_iter().enumerate().map(wrap).collect())
    }

    pub fn clear(&self) {
        let freed = std::mem::take(&mut *lock(&self.0));
        drop(freed);
    }
}

enum Memory {
    /// With the spares that it joins when it is freed, and its position there.
    Own(DeviceTensor, Option<(Weak<Freed>, usize)>),
    /// Another framework's. Without a loan, the caller keeps it alive.
    Foreign { address: u64, _loan: Option<Loan> },
}

/// A tensor for the length of one use.
enum Held<'a> {
    Own(&'a DeviceTensor),
    Foreign(DeviceTensor),
}

impl Held<'_> {
    fn get(&self) -> &DeviceTensor {
        match self {
            Self::Own(tensor) => tensor,
            Self::Foreign(tensor) => tensor,
        }
    }
}

#[pyclass(frozen, module = "frit._native")]
pub struct DeviceArray {
    gpu: Gpu,
    dtype: DType,
    shape: Vec<usize>,
    memory: Memory,
    /// Whether another framework knows its address.
    is_shared: AtomicBool,
}

fn open(device: Device) -> Result<Gpu> {
    fork::claim(device).and_then(|()| Gpu::open(device))
}

impl DeviceArray {
    fn own(gpu: &Gpu, tensor: DeviceTensor, home: Option<(Weak<Freed>, usize)>) -> Self {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        Self { gpu: gpu.clone(), dtype, shape, memory: Memory::Own(tensor, home), is_shared: false.into() }
    }

    fn foreign(device: Device, address: u64, dtype: DType, shape: Vec<usize>, loan: Option<Loan>) -> Result<Self> {
        ensure!(matches!(device, Device::Cuda(_)), Unsupported, "device {device} has no addresses");
        let memory = Memory::Foreign { address, _loan: loan };
        Ok(Self { gpu: open(device)?, dtype, shape, memory, is_shared: true.into() })
    }

    pub fn borrow(layout: Layout, loan: Loan) -> Result<Self> {
        ensure!(layout.strides.is_none(), Input, "a tensor on a GPU must be contiguous and row-major");
        let device = Device::Cuda(layout.device.1 as usize);
        Self::foreign(device, layout.start.addr() as u64, layout.dtype, layout.shape, Some(loan))
    }

    pub fn layout(&self) -> Result<Layout> {
        let Device::Cuda(number) = self.gpu.device() else { bail!(Unsupported, "only a CUDA device has addresses") };
        let address = match &self.memory {
            Memory::Own(tensor, _) => cuda::address(tensor)?,
            Memory::Foreign { address, .. } => *address,
        };
        self.is_shared.store(true, Ordering::Relaxed);
        let start = std::ptr::without_provenance_mut(address as usize);
        Ok(Layout { device: (CUDA, number as i32), start, dtype: self.dtype, shape: self.shape.clone(), strides: None })
    }

    fn is_shared(&self) -> bool {
        self.is_shared.load(Ordering::Relaxed)
    }

    fn tensor(&self) -> Result<Held<'_>> {
        match &self.memory {
            Memory::Own(tensor, _) => Ok(Held::Own(tensor)),
            // SAFETY: the loan, or else the caller who gave the address, keeps the memory alive as long as `self`, which
            // outlives the result. That nothing writes an input during a run is a documented condition.
            Memory::Foreign { address, .. } => unsafe {
                cuda::borrow(&self.gpu, *address, self.dtype, &self.shape).map(Held::Foreign)
            },
        }
    }

    /// Its tensor, once whatever another framework has queued for it is done.
    fn settled(&self) -> Result<Held<'_>> {
        fork::claim(self.gpu.device())?;
        if self.is_shared() {
            cuda::synchronize_all(&self.gpu)?;
        }
        self.tensor()
    }

    /// As [`DeviceArray::settled`], for writing `bytes`.
    fn target(&self, bytes: usize) -> Result<Held<'_>> {
        // Frit would borrow such memory as a copy.
        let is_unaligned = matches!(self.memory, Memory::Foreign { address, .. } if !address.is_multiple_of(16));
        ensure!(!is_unaligned, Input, "memory that Frit writes on a GPU must start at a multiple of 16 bytes");
        ensure!(frit_ir::byte_size(self.dtype, &self.shape)? == bytes, Input, "the tensors differ in size");
        self.settled()
    }
}

#[pymethods]
impl DeviceArray {
    #[staticmethod]
    fn upload(device: &str, array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let dense = Dense::require(array)?;
        let view = dense.view().raise()?;
        let upload = || open(device.parse()?).and_then(|gpu| Ok(Self::own(&gpu, gpu.upload(view)?, None)));
        released(array.py(), upload)?.raise()
    }

    #[staticmethod]
    fn at_address(device: &str, address: u64, dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        let dtype = arrays::named(dtype).ok_or_else(|| error!(Input, "Frit has no element type {dtype}")).raise()?;
        Self::foreign(device.parse().raise()?, address, dtype, shape, None).raise()
    }

    #[getter]
    fn device(&self) -> String {
        self.gpu.device().to_string()
    }

    #[getter]
    fn dtype(&self) -> PyResult<&'static str> {
        arrays::name_of(self.dtype)
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.shape.clone()
    }

    fn address(&self) -> PyResult<usize> {
        Ok(self.layout().raise()?.start.addr())
    }

    fn download<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arrays::from_tensor(py, released(py, || self.settled()?.get().download())?.raise()?)
    }

    /// Overwrites its elements with those of a row-major array, or of a tensor on the same GPU.
    fn assign(&self, source: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = source.py();
        if let Ok(source) = source.cast::<Self>().map(Bound::get) {
            let copy = || {
                let held = source.settled()?;
                let from = device_buffer(held.get());
                device_buffer(self.target(from.bytes())?.get()).copy_from(from)?;
                self.gpu.synchronize()
            };
            return released(py, copy)?.raise();
        }
        let dense = Dense::require(source)?;
        let bytes = dense.view().raise()?.bytes();
        let write = || {
            device_buffer(self.target(bytes.len())?.get()).write(0, bytes)?;
            self.gpu.synchronize()
        };
        released(py, write)?.raise()
    }
}

impl Drop for DeviceArray {
    fn drop(&mut self) {
        let memory = std::mem::replace(&mut self.memory, Memory::Foreign { address: 0, _loan: None });
        if fork::is_lost(self.gpu.device()) {
            return std::mem::forget(memory);
        }
        let Memory::Own(tensor, home) = memory else { return };
        if let Some((freed, position)) = home.and_then(|(freed, position)| Some((freed.upgrade()?, position)))
            && let Some(spares) = lock(&freed).get_mut(position).filter(|spares| spares.len() < SPARES)
        {
            spares.push((tensor, self.is_shared()));
        } else if self.is_shared() {
            // If the device has failed, nothing is left to use the memory.
            let _ = cuda::synchronize_all(&self.gpu);
        }
    }
}

/// The stream that a tensor's producer is to make wait for it.
#[pyfunction]
pub fn cuda_stream(py: Python<'_>, device: &str) -> PyResult<usize> {
    released(py, || cuda::stream(&open(device.parse()?)?))?.raise()
}
