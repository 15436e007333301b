//! A driver that interprets kernels on the host, for testing those that only NVIDIA's GPUs can run.
//!
//! It is slow and strict. An access outside a buffer is an error, and so is one that races with another warp's in shared
//! memory. Undefined memory holds NaNs, and asynchronous work happens as late as the kernel allows.

mod bulk;
mod cooperative;
mod group;
mod library;
mod matrix;
mod memory;
mod strand;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use frit_ir::{Result, ensure, error};

use crate::driver::{Command, Handle, downcast};
use crate::lang::Kernel;
use crate::library::LibraryGemm;
use crate::{Capabilities, DeviceInfo, Driver, Language};

/// A simulated GPU with the capabilities of an H100.
pub struct Simulator {
    info: DeviceInfo,
    is_fast_math: bool,
    /// Whether it refuses recordings and its library's matmuls, as an old driver may.
    refuses: bool,
}

struct Allocation(Mutex<Vec<u8>>);

impl Allocation {
    fn of(handle: &Handle) -> Result<MutexGuard<'_, Vec<u8>>> {
        Ok(downcast::<Self>(handle)?.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Default for Simulator {
    fn default() -> Self {
        let (name, api) = ("simulated GPU".to_owned(), "simulator".to_owned());
        let capabilities = Capabilities { library_gemms: Some(1 << 30), ..Capabilities::typical(Language::Cuda) };
        let info = DeviceInfo { identity: Some(name.clone()), name, api, memory_bytes: None, capabilities };
        Self { info, is_fast_math: false, refuses: false }
    }
}

impl Simulator {
    /// One with the capabilities of a GPU under wgpu. A kernel fails if it computes with a float that is infinite or NaN,
    /// which a compiler with fast math may assume that none does.
    pub fn fast_math() -> Self {
        let info = DeviceInfo { capabilities: Capabilities::typical(Language::Wgsl), ..Self::default().info };
        Self { info, is_fast_math: true, refuses: false }
    }

    /// One with the capabilities of an NVIDIA GPU under wgpu.
    pub fn cooperative() -> Self {
        let capabilities = Capabilities {
            subgroup: 32,
            shared_bytes: 48 << 10,
            cooperative_matrices: true,
            ..Capabilities::typical(Language::Wgsl)
        };
        Self { info: DeviceInfo { capabilities, ..Self::default().info }, ..Self::default() }
    }

    /// One that can make no recording, and whose library fails every matmul.
    pub fn refusing() -> Self {
        Self { refuses: true, ..Self::default() }
    }
}

fn run(commands: &[Command], is_fast_math: bool) -> Result<()> {
    for command in commands {
        if let Some(product) = command.function.downcast_ref() {
            library::multiply(product, command)?;
            continue;
        }
        let kernel = downcast(&command.function)?;
        (0..command.groups).try_for_each(|group| group::run(kernel, command, group, is_fast_math))?;
    }
    Ok(())
}

fn span(bytes: &mut [u8], offset: usize, length: usize) -> Result<&mut [u8]> {
    bytes.get_mut(offset..offset + length).ok_or_else(|| error!(Device, "a copy leaves its allocation"))
}

// SAFETY: it checks every access itself, and runs each call before it returns.
unsafe impl Driver for Simulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Handle> {
        Ok(Arc::new(Allocation(vec![0; bytes].into())))
    }

    fn write(&self, memory: &Handle, offset: usize, bytes: &[u8]) -> Result<()> {
        span(&mut Allocation::of(memory)?, offset, bytes.len()).map(|span| span.copy_from_slice(bytes))
    }

    fn read(&self, memory: &Handle, offset: usize, bytes: &mut [u8]) -> Result<()> {
        span(&mut Allocation::of(memory)?, offset, bytes.len()).map(|span| bytes.copy_from_slice(span))
    }

    fn compile(&self, _: &str) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    unsafe fn load(&self, _: &[u8], kernel: &Kernel) -> Result<Handle> {
        Ok(Arc::new(kernel.clone()))
    }

    fn library_gemm(&self, product: &LibraryGemm) -> Result<Handle> {
        Ok(Arc::new(product.clone()))
    }

    unsafe fn launch(&self, commands: &[Command]) -> Result<()> {
        let uses_library = commands.iter().any(|command| command.function.is::<LibraryGemm>());
        ensure!(!self.refuses || !uses_library, Unsupported, "the library could not multiply");
        run(commands, self.is_fast_math)
    }

    fn record(&self, commands: &[Command]) -> Result<Handle> {
        ensure!(!self.refuses, Device, "the driver could not make a recording");
        Ok(Arc::new(commands.to_vec()))
    }

    unsafe fn replay(&self, recording: &Handle) -> Result<()> {
        run(downcast::<Vec<Command>>(recording)?, self.is_fast_math)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
