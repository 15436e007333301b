//! Tensors in a CUDA device's memory.

use std::ffi::c_void;
use std::ptr;

use frit::gpu::{DeviceTensor, Gpu, cuda};
use frit::{DType, Device, Tensor, TensorView};
use frit_ort_core::{Error, Result, RunOptions, Session};

use crate::memory_info::MemoryInfo;
use crate::tensor::Numbers;

fn open(number: usize) -> Result<Gpu> {
    Ok(Gpu::open(Device::Cuda(number))?)
}

pub fn address(tensor: &DeviceTensor) -> Result<*mut c_void> {
    Ok(ptr::without_provenance_mut(cuda::address(tensor)? as usize))
}

pub fn allocate(number: usize, bytes: usize) -> Result<(DeviceTensor, *mut c_void)> {
    let gpu = open(number)?;
    let tensor = gpu.zeros(DType::U8, &[bytes])?;
    // The caller's streams must not overtake the zeros.
    gpu.synchronize()?;
    address(&tensor).map(|address| (tensor, address))
}

/// Frees memory whose address the caller has had, and may still have work queued on.
pub fn free(tensor: Option<DeviceTensor>, info: &MemoryInfo) -> Result<()> {
    if let (Some(number), Some(_)) = (info.gpu(), &tensor) {
        cuda::synchronize_all(&open(number)?)?;
    }
    Ok(())
}

pub fn check_session(session: &Session, number: usize) -> Result<()> {
    match session.program().device() {
        Device::Cuda(own) if own == number => Ok(()),
        device => Err(Error::invalid(format!("the memory is on cuda:{number}, but the session is on {device}"))),
    }
}

/// The memory of a tensor on device `number`, once all that the caller has queued is done.
fn borrow(numbers: &Numbers, number: usize) -> Result<DeviceTensor> {
    let gpu = open(number)?;
    cuda::synchronize_all(&gpu)?;
    // SAFETY: every user of the result holds `numbers` for longer, and the interface has nothing write an input during a run.
    Ok(unsafe { cuda::borrow(&gpu, numbers.start().addr() as u64, numbers.dtype(), numbers.shape()) }?)
}

pub fn download(numbers: &Numbers, number: usize) -> Result<Tensor> {
    Ok(borrow(numbers, number)?.download()?)
}

pub fn upload(view: TensorView<'_>, number: usize) -> Result<DeviceTensor> {
    let gpu = open(number)?;
    let tensor = gpu.upload(view)?;
    Ok(gpu.synchronize().map(|()| tensor)?)
}

/// Overwrites a tensor on device `number` with one of the same type and shape.
pub fn write(target: &Numbers, number: usize, source: TensorView<'_>) -> Result<()> {
    // Frit would borrow such memory as a copy.
    if !target.start().addr().is_multiple_of(16) {
        return Err(Error::invalid("memory that Frit writes on a GPU must start at a multiple of 16 bytes"));
    }
    borrow(target, number)?.write(source)?;
    Ok(open(number)?.synchronize()?)
}

/// Every output of a session on device `number`, left there.
pub fn run(
    session: &Session,
    number: usize,
    inputs: &[(&str, &Numbers)],
    options: Option<&RunOptions>,
) -> Result<Vec<DeviceTensor>> {
    let place = |&(name, numbers): &(&str, &Numbers)| match numbers.info().gpu() {
        Some(own) => check_session(session, own).and_then(|()| borrow(numbers, own)),
        None => upload(session.as_declared(name, numbers.view()?)?, number),
    };
    let tensors = inputs.iter().map(place).collect::<Result<Vec<_>>>()?;
    let named: Vec<_> = inputs.iter().map(|input| input.0).zip(&tensors).collect();
    let mut outputs = Vec::new();
    session.run_with(options, |session| session.run_on_device(named, &mut outputs)).map(|()| outputs)
}
