//! Loaded kernels, and their launches.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys;
use frit_gpu::driver::{Command, downcast};
use frit_gpu::lang::{BufferSlot, Interface, TensorMap};
use frit_gpu::print::ENTRY;
use frit_ir::Result;

use crate::blas::Gemm;
use crate::context::{Context, check};
use crate::memory::address;
use crate::overlap::{Multiprocessors, STREAMING_PERCENT};
use crate::tensor_map;

/// What a command's function is.
pub struct Function {
    pub buffers: Vec<BufferSlot>,
    pub code: Code,
}

pub enum Code {
    Kernel(Module),
    Library(Gemm),
}

pub struct Module {
    context: Arc<Context>,
    module: sys::CUmodule,
    function: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
    streams: bool,
    tensors: Vec<TensorMap>,
    /// Nothing unless it waits for earlier launches by itself, so that it may start before they end.
    overlap: Option<Multiprocessors>,
    /// What the driver was last told. It is a hint, so threads that disagree lose only time.
    gives_up_cache: AtomicBool,
}

// SAFETY: modules and functions belong to the context, not to a thread, and never change once loaded.
unsafe impl Send for Module {}
// SAFETY: a loaded module never changes.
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
    pub unsafe fn load(
        context: &Arc<Context>,
        image: &[u8],
        interface: &Interface,
        overlap: Option<Multiprocessors>,
    ) -> Result<Self> {
        let (_current, entry) = (context.enter()?, CString::new(ENTRY).unwrap_or_default());
        let (threads, shared_bytes) = (interface.threads as u32, 4 * interface.shared_words as u32);
        let (context, mut module) = (Arc::clone(context), ptr::null_mut());
        let most_shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let most = overlap.map_or(shared_bytes, |multiprocessors| multiprocessors.shared_bytes(1, shared_bytes));
        // SAFETY: the image is a whole one from NVRTC, and the function is taken from the module that it gives.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, image.as_ptr().cast()), "load a kernel")?;
            let (function, gives_up_cache) = (ptr::null_mut(), AtomicBool::new(false));
            let (streams, tensors) = (interface.streams && overlap.is_some(), interface.tensors.clone());
            let mut loaded =
                Self { context, module, function, threads, shared_bytes, streams, tensors, overlap, gives_up_cache };
            check(sys::cuModuleGetFunction(&mut loaded.function, module, entry.as_ptr()), "load a kernel")?;
            check(sys::cuFuncSetAttribute(loaded.function, most_shared, most as i32), "reserve shared memory")?;
            if streams {
                loaded.prefer_shared(STREAMING_PERCENT)?;
            }
            Ok(loaded)
        }
    }

    /// Asks for this percentage of the most shared memory, or with -1 leaves that to the driver. The context must be current.
    fn prefer_shared(&self, percent: i32) -> Result<()> {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        // SAFETY: the function lives as long as `self`.
        check(unsafe { sys::cuFuncSetAttribute(self.function, attribute, percent) }, "reserve shared memory")
    }

    /// Readies it for a launch of this many workgroups, and gives the shared memory of each. The context must be current.
    fn prepare(&self, groups: u32) -> Result<u32> {
        let Some(multiprocessors) = self.overlap.filter(|_| !self.streams) else { return Ok(self.shared_bytes) };
        let gives_up_cache = multiprocessors.gives_up_cache(groups);
        if self.gives_up_cache.swap(gives_up_cache, Ordering::Relaxed) != gives_up_cache {
            self.prefer_shared(if gives_up_cache { 100 } else { -1 })?;
        }
        Ok(multiprocessors.shared_bytes(groups, self.shared_bytes))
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
            Code::Library(product) => {
                // SAFETY: the context is current, and the kernel stays inside the ranges, which are live.
                return unsafe { product.enqueue(&self.values, &command.parameters, self.stream) };
            }
        };
        // The driver reads as many bytes as each parameter has, and those of a `u32` come first.
        self.values.extend(command.parameters.iter().map(|&word| u64::from(word)));
        self.values.extend(match &command.upcoming {
            Some(range) => [address(range)?, u64::from(u32::try_from(range.bytes).unwrap_or(0))],
            None => [0, 0],
        });
        let encode = |map: &TensorMap| tensor_map::encode(map, self.values[map.buffer], &command.parameters);
        let mut descriptors = module.tensors.iter().map(encode).collect::<Result<Vec<_>>>()?;
        self.pointers.clear();
        self.pointers.extend(self.values.iter_mut().map(|value| ptr::from_mut(value).cast()));
        self.pointers.extend(descriptors.iter_mut().map(|descriptor| ptr::from_mut(descriptor).cast()));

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
            sharedMemBytes: module.prepare(command.groups)?,
            hStream: self.stream,
            attrs: &mut overlap,
            numAttrs: module.overlap.is_some().into(),
        };
        let arguments = self.pointers.as_mut_ptr();
        // SAFETY: there is a value for each of the kernel's parameters, and the driver copies those at once.
        let status = unsafe { sys::cuLaunchKernelEx(&configuration, module.function, arguments, ptr::null_mut()) };
        check(status, "launch a kernel")
    }
}
