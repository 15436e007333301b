//! Loaded kernels, and their launches.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use frit_gpu::driver::{Command, downcast};
use frit_gpu::lang::{BufferSlot, Interface};
use frit_gpu::print::ENTRY;
use frit_ir::Result;

use crate::blas::Product;
use crate::context::{Context, check};
use crate::memory::address;

/// What a command's function is.
pub struct Function {
    pub buffers: Vec<BufferSlot>,
    pub code: Code,
}

pub enum Code {
    Kernel(Module),
    Library(Product),
}

pub struct Module {
    context: Arc<Context>,
    module: sys::CUmodule,
    function: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
    /// Whether it waits for earlier launches by itself, so that it may start before they end.
    overlaps: bool,
}

// SAFETY: modules and functions belong to the context, not to a thread, and never change once loaded.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is owned, and no queued work uses it any more.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.module) });
    }
}

impl Module {
    /// # Safety
    /// `image` must be what NVRTC made of a kernel with this interface.
    pub unsafe fn load(context: &Arc<Context>, image: &[u8], interface: &Interface, overlaps: bool) -> Result<Self> {
        let (_current, entry) = (context.enter()?, CString::new(ENTRY).unwrap_or_default());
        let (threads, shared_bytes) = (interface.threads as u32, 4 * interface.shared_words as u32);
        let (context, mut module) = (Arc::clone(context), ptr::null_mut());
        let most_shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the caller vouches that the image is whole, and the function is taken from the module that it gives.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, image.as_ptr().cast()), "load a kernel")?;
            let mut loaded = Self { context, module, function: ptr::null_mut(), threads, shared_bytes, overlaps };
            check(sys::cuModuleGetFunction(&mut loaded.function, module, entry.as_ptr()), "load a kernel")?;
            check(sys::cuFuncSetAttribute(loaded.function, most_shared, shared_bytes as i32), "reserve shared memory")?;
            Ok(loaded)
        }
    }
}

/// Queues commands on one stream.
pub struct Launcher {
    stream: sys::CUstream,
    values: Vec<u64>,
    pointers: Vec<*mut c_void>,
}

impl Launcher {
    pub fn new(stream: sys::CUstream) -> Self {
        Self { stream, values: Vec::new(), pointers: Vec::new() }
    }

    /// # Safety
    /// The stream's context must be current, and the kernel must stay inside its ranges whenever it runs.
    pub unsafe fn enqueue(&mut self, command: &Command) -> Result<()> {
        self.values.clear();
        for range in &command.buffers {
            self.values.push(address(range)?);
        }
        let module = match &downcast::<Function>(&command.function)?.code {
            Code::Kernel(module) => module,
            // SAFETY: the caller vouches for the context and the ranges.
            Code::Library(product) => {
                return unsafe { product.enqueue(&self.values, &command.parameters, self.stream) };
            }
        };
        // The driver reads as many bytes as each parameter has, and those of a `u32` come first.
        self.values.extend(command.parameters.iter().map(|&word| u64::from(word)));
        self.values.extend(match &command.upcoming {
            Some(range) => [address(range)?, u64::from(u32::try_from(range.bytes).unwrap_or(0))],
            None => [0, 0],
        });
        self.pointers.clear();
        self.pointers.extend(self.values.iter_mut().map(|value| ptr::from_mut(value).cast()));

        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let configuration = sys::CUlaunchConfig {
            gridDimX: command.groups,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: module.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: module.shared_bytes,
            hStream: self.stream,
            attrs: &mut overlap,
            numAttrs: module.overlaps.into(),
        };
        let arguments = self.pointers.as_mut_ptr();
        // SAFETY: there is a value for each of the kernel's parameters, and the driver copies those at once.
        let status = unsafe { sys::cuLaunchKernelEx(&configuration, module.function, arguments, ptr::null_mut()) };
        check(status, "launch a kernel")
    }
}
