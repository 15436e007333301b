//! Starts the CUDA driver, lists its devices, and holds one's context and queue.

use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};
use frit_gpu::{Capabilities, DeviceInfo, Language};
use frit_ir::{Error, Result, ensure, error};

/// Turns the status of a call into a result.
pub fn check(status: CUresult, action: &str) -> Result<()> {
    status.result().map_err(|error| explain(error, action))
}

pub fn explain(error: DriverError, action: &str) -> Error {
    let cause = error.error_string().map_or("an unknown error".into(), |text| text.to_string_lossy());
    match error.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => error!(
            Memory,
            "the GPU has too little free memory to {action}: use smaller inputs or f16 precision, or stop what else uses it"
        ),
        CUresult::CUDA_ERROR_NO_DEVICE => {
            error!(Device, "the NVIDIA driver sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
        }
        status => error!(Device, "CUDA could not {action}: {cause} ({status:?})"),
    }
}

/// Loads the driver, and gives the CUDA version that it supports, such as 13000. This does not start it.
pub fn driver_version() -> Result<i32> {
    // SAFETY: loading runs the initializers of NVIDIA's driver. Every other call would panic without it.
    let is_present = unsafe { sys::is_culib_present() };
    ensure!(is_present, Device, "the NVIDIA driver (libcuda) was not found: install it, or use the wgpu or cpu device");
    let mut version = 0;
    // SAFETY: it writes one integer, and may be called before the driver starts.
    check(unsafe { sys::cuDriverGetVersion(&mut version) }, "give its version")?;
    ensure!(version >= 12000, Device, "the NVIDIA driver is for CUDA {}, and 12 is needed: update it", version / 1000);
    Ok(version)
}

/// The devices, in the order of their numbers.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let version = driver_version()?;
    result::init().map_err(|error| explain(error, "start"))?;
    let devices = result::device::get_count().and_then(|count| (0..count).map(|at| describe(at, version)).collect());
    devices.map_err(|error| explain(error, "list its devices"))
}

fn describe(ordinal: i32, version: i32) -> Result<DeviceInfo, DriverError> {
    let device = result::device::get(ordinal)?;
    // SAFETY: the driver has just given this device.
    let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) }.map(|value| value as usize);
    let capabilities = Capabilities {
        architecture: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        ..Capabilities::typical(Language::Cuda)
    };
    Ok(DeviceInfo {
        name: result::device::get_name(device)?,
        api: format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
        // SAFETY: the driver has just given this device.
        memory_bytes: Some(unsafe { result::device::total_mem(device) }?),
        identity: None,
        capabilities,
    })
}

/// A device's primary context, which other libraries in the process share, and a stream of Frit's own.
pub struct Context {
    device: sys::CUdevice,
    context: sys::CUcontext,
    pub stream: sys::CUstream,
}

// SAFETY: the driver's API is thread-safe, and every use makes the context current first.
unsafe impl Send for Context {}
// SAFETY: the driver's API is thread-safe, so threads may use the context at once.
unsafe impl Sync for Context {}

/// Keeps a context current, and then gives the thread back the one that it had.
pub struct Current(std::marker::PhantomData<*const ()>);

impl Context {
    pub fn new(ordinal: i32) -> Result<Self> {
        let device = result::device::get(ordinal).map_err(|error| explain(error, "find the device"))?;
        let (mut context, mut stream) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the device exists, and `drop` releases the context.
        check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, device) }, "open the device")?;
        let mut opened = Self { device, context, stream };
        stream = opened.enter()?.new_stream()?;
        opened.stream = stream;
        Ok(opened)
    }

    pub fn enter(&self) -> Result<Current> {
        // SAFETY: the context lives as long as `self`.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.context) }, "use the device")?;
        Ok(Current(std::marker::PhantomData))
    }

    /// Waits until the stream is empty.
    pub fn wait(&self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the stream lives as long as `self`.
        check(unsafe { sys::cuStreamSynchronize(self.stream) }, "finish its work")
    }

    /// Frees something once no queued work can use it. If the device has failed, it goes with the context instead.
    pub fn release(&self, free: impl FnOnce() -> CUresult) {
        if let Err(error) = self.wait().and_then(|()| self.enter()).and_then(|_current| check(free(), "free memory")) {
            tracing::debug!("{error}");
        }
    }
}

impl Current {
    /// A stream that never waits for another. The caller destroys it.
    pub fn new_stream(&self) -> Result<sys::CUstream> {
        result::stream::create(result::stream::StreamKind::NonBlocking).map_err(|error| explain(error, "make a stream"))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context when it made `self`.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything that was made in the context holds `self`, so it is gone by now.
        unsafe {
            if !self.stream.is_null() {
                self.release(|| sys::cuStreamDestroy_v2(self.stream));
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}
