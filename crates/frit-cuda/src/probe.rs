//! Tells whether CUDA can be used, without starting it: a process that has called `cuInit` leaves its forked children
//! with no GPU. NVML, the driver's management library, has no such effect.

use std::ffi::{c_int, c_uint, c_void};

use libloading::Library;

use crate::{Nvrtc, context};

const NVML: &str = if cfg!(windows) { "nvml.dll" } else { "libnvidia-ml.so.1" };

/// What is assumed where the driver comes without NVML. Every NVRTC that Frit takes compiles for it.
const TURING: i32 = 75;

/// Whether there is a GPU, and an NVRTC that suits it and its driver.
pub fn is_usable() -> bool {
    let Ok(version) = context::driver_version() else { return false };
    // SAFETY: loading runs the initializers of NVIDIA's library. It is never unloaded, as it may leave a thread behind.
    let nvml = unsafe { Library::new(NVML) }.map(std::mem::ManuallyDrop::new);
    let installed = nvml.map_or(vec![TURING], |nvml| architectures(&nvml).unwrap_or_default());
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    candidates(&installed, visible.as_deref()).iter().any(|&gpu| Nvrtc::find(version / 1000, gpu).is_ok())
}

/// The compute capability of each GPU that answers.
fn architectures(nvml: &Library) -> Result<Vec<i32>, libloading::Error> {
    type Device = *mut c_void;
    // SAFETY: these are the functions' types in nvml.h. Each writes only through the pointers that it is given, and is
    // called between a successful start of the library and its shutdown.
    unsafe {
        let start = nvml.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2")?;
        let shut_down = nvml.get::<unsafe extern "C" fn() -> c_int>("nvmlShutdown")?;
        let get_count = nvml.get::<unsafe extern "C" fn(*mut c_uint) -> c_int>("nvmlDeviceGetCount_v2")?;
        let get_device =
            nvml.get::<unsafe extern "C" fn(c_uint, *mut Device) -> c_int>("nvmlDeviceGetHandleByIndex_v2")?;
        let get_capability = nvml.get::<unsafe extern "C" fn(Device, *mut c_int, *mut c_int) -> c_int>(
            "nvmlDeviceGetCudaComputeCapability",
        )?;
        if start() != 0 {
            return Ok(Vec::new());
        }
        let mut count = 0;
        get_count(&mut count);
        let architecture = |index| {
            let (mut device, mut major, mut minor) = (std::ptr::null_mut(), 0, 0);
            let answers = get_device(index, &mut device) == 0 && get_capability(device, &mut major, &mut minor) == 0;
            answers.then_some(10 * major + minor)
        };
        let found = (0..count).filter_map(architecture).collect();
        shut_down();
        Ok(found)
    }
}

/// The GPUs that may be CUDA's first, given `CUDA_VISIBLE_DEVICES`. CUDA and NVML number them differently, so it is all or
/// none. CUDA reads that list up to the first entry that names no GPU.
fn candidates<'a>(installed: &'a [i32], visible: Option<&str>) -> &'a [i32] {
    let names_a_gpu = |entry: &str| {
        entry.starts_with("GPU-")
            || entry.starts_with("MIG-")
            || entry.parse().is_ok_and(|at: usize| at < installed.len())
    };
    let first = visible.and_then(|list| list.split(',').next()).map(str::trim);
    if first.is_none_or(names_a_gpu) { installed } else { &[] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidden_gpus_do_not_count() {
        for visible in [None, Some("0"), Some("1,0"), Some("0,-1"), Some("GPU-8932f937")] {
            assert_eq!(candidates(&[70, 90], visible), [70, 90], "{visible:?}");
        }
        for visible in ["", "-1", "2", "-1,0", "NoDevFiles"] {
            assert!(candidates(&[70, 90], Some(visible)).is_empty(), "{visible:?}");
        }
    }
}
