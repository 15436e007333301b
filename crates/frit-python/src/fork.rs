//! What a forked child may use of its parent's.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use frit::{Device, Result};
use frit_ir::ensure;
use pyo3::prelude::*;

static FORKS: AtomicUsize = AtomicUsize::new(0);
static HAS_USED_GPU: AtomicBool = AtomicBool::new(false);
static HAS_LOST_GPU: AtomicBool = AtomicBool::new(false);

/// The package has every forked child call this first.
#[pyfunction]
pub fn note_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    HAS_LOST_GPU.store(HAS_USED_GPU.load(Ordering::Relaxed), Ordering::Relaxed);
}

/// The number of forks between the process that imported the module and this one.
pub fn count() -> usize {
    FORKS.load(Ordering::Relaxed)
}

/// Whether `device` is a GPU whose driver a parent has started. Any call to it may hang, even one that frees memory.
pub fn is_lost(device: Device) -> bool {
    is_gpu(device) && HAS_LOST_GPU.load(Ordering::Relaxed)
}

/// Comes before every use of `device`.
pub fn claim(device: Device) -> Result<()> {
    ensure!(
        !is_lost(device),
        Device,
        "device {device} can't be used in a process that was forked after a GPU was opened: start processes with \
         multiprocessing's \"spawn\" method"
    );
    if is_gpu(device) {
        HAS_USED_GPU.store(true, Ordering::Relaxed);
    }
    Ok(())
}

fn is_gpu(device: Device) -> bool {
    !matches!(device, Device::Cpu | Device::Reference)
}
