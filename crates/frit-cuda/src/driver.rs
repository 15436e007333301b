//! Memory, modules, launches and CUDA graphs.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use frit_gpu::driver::{Command, Handle, downcast};
use frit_gpu::lang::Kernel;
use frit_gpu::print::ENTRY;
use frit_gpu::{DeviceInfo, Driver};
use frit_ir::{Bytes, Result, error};

use crate::Nvrtc;
use crate::context::{self, Context, check};

/// An open NVIDIA GPU.
pub struct Cuda {
    context: Arc<Context>,
    nvrtc: Nvrtc,
    info: DeviceInfo,
}

struct Memory {
    context: Arc<Context>,
    address: sys::CUdeviceptr,
}

struct Module {
    context: Arc<Context>,
    module: sys::CUmodule,
    function: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
}

struct Graph {
    context: Arc<Context>,
    /// An executable graph must not be launched from two threads at once.
    executable: std::sync::Mutex<sys::CUgraphExec>,
}

// SAFETY: modules and functions belong to the context, not to a thread, and never change once loaded.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: a graph belongs to the context, not to a thread, and the lock orders its uses.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the allocation is owned, and no queued work uses it any more.
        self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is owned, and no queued work uses it any more.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.module) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let executable = *self.executable.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        // SAFETY: the graph is owned, and no queued work uses it any more.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(executable) });
    }
}

impl Cuda {
    /// Opens the device with this number.
    pub fn open(ordinal: usize) -> Result<Self> {
        let devices = context::devices()?;
        let mut info = devices.get(ordinal).cloned().ok_or_else(|| {
            error!(Device, "there is no cuda:{ordinal}, as the driver sees {} GPUs: run `frit devices`", devices.len())
        })?;
        let nvrtc = Nvrtc::find(context::start()? / 1000)?;
        let options = nvrtc.options(info.capabilities.architecture as i32)?.join(" ");
        info.identity = Some(format!("{}, {}, NVRTC {} {options}", info.name, info.api, nvrtc.version()));
        Ok(Self { context: Arc::new(Context::new(ordinal as i32)?), nvrtc, info })
    }

    /// # Safety
    /// The context must be current, and each kernel must stay inside its ranges whenever it runs.
    unsafe fn enqueue(commands: &[Command], stream: sys::CUstream) -> Result<()> {
        let (mut values, mut pointers) = (Vec::<u64>::new(), Vec::<*mut c_void>::new());
        for command in commands {
            let &Module { function, threads, shared_bytes, .. } = downcast(&command.function)?;
            values.clear();
            for range in &command.buffers {
                values.push(downcast::<Memory>(&range.memory)?.address + range.offset as u64);
            }
            // The driver reads as many bytes as each parameter has, and those of a `u32` come first.
            values.extend(command.parameters.iter().map(|&word| u64::from(word)));
            pointers.clear();
            pointers.extend(values.iter_mut().map(|value| ptr::from_mut(value).cast()));
            let (groups, arguments) = (command.groups, pointers.as_mut_ptr());
            // SAFETY: there is one value for each of the kernel's parameters, and the driver copies them at once.
            let status = unsafe {
                sys::cuLaunchKernel(
                    function,
                    groups,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    arguments,
                    ptr::null_mut(),
                )
            };
            check(status, "launch a kernel")?;
        }
        Ok(())
    }
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Handle> {
        let (_current, mut address) = (self.context.enter()?, 0);
        // SAFETY: it writes one address.
        check(unsafe { sys::cuMemAlloc_v2(&mut address, bytes) }, &format!("allocate {}", Bytes(bytes)))?;
        let memory = Arc::new(Memory { context: Arc::clone(&self.context), address });
        // SAFETY: the allocation has this size.
        check(unsafe { sys::cuMemsetD8Async(address, 0, bytes, self.context.stream) }, "clear memory")?;
        Ok(memory)
    }

    fn write(&self, memory: &Handle, offset: usize, bytes: &[u8]) -> Result<()> {
        let (_current, to) = (self.context.enter()?, downcast::<Memory>(memory)?.address + offset as u64);
        // SAFETY: the driver checks the device's range, and the wait ends the copy while `bytes` is still borrowed.
        let status = unsafe { sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.context.stream) };
        check(status, "copy to the device").and(self.context.wait())
    }

    fn read(&self, memory: &Handle, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (_current, from) = (self.context.enter()?, downcast::<Memory>(memory)?.address + offset as u64);
        let to = bytes.as_mut_ptr().cast();
        // SAFETY: the driver checks the device's range, and the wait ends the copy while `bytes` is still borrowed.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2(to, from, bytes.len(), self.context.stream) };
        check(status, "copy from the device").and(self.context.wait())
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.nvrtc.compile(source, self.info.capabilities.architecture as i32)
    }

    unsafe fn load(&self, binary: &[u8], kernel: &Kernel) -> Result<Handle> {
        let interface = kernel.interface();
        let (_current, entry) = (self.context.enter()?, CString::new(ENTRY).unwrap_or_default());
        let (threads, shared_bytes) = (interface.threads as u32, 4 * interface.shared_words as u32);
        let (context, mut module) = (Arc::clone(&self.context), ptr::null_mut());
        let most_shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the caller vouches that the image is whole, and the function is taken from the module that it gives.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, binary.as_ptr().cast()), "load a kernel")?;
            let mut loaded = Module { context, module, function: ptr::null_mut(), threads, shared_bytes };
            check(sys::cuModuleGetFunction(&mut loaded.function, module, entry.as_ptr()), "load a kernel")?;
            check(sys::cuFuncSetAttribute(loaded.function, most_shared, shared_bytes as i32), "reserve shared memory")?;
            Ok(Arc::new(loaded))
        }
    }

    unsafe fn launch(&self, commands: &[Command]) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the context is current, and the caller vouches for the kernels.
        unsafe { Self::enqueue(commands, self.context.stream) }
    }

    fn record(&self, commands: &[Command]) -> Result<Handle> {
        // Capturing on a stream of its own leaves the device's queue to the other threads.
        let current = self.context.enter()?;
        let (stream, mut graph, mut executable) = (current.new_stream()?, ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: captured launches do not run. The stream and the graph are destroyed once, on every path.
        unsafe {
            let captured = check(sys::cuStreamBeginCapture_v2(stream, mode), "start a recording").and_then(|()| {
                let enqueued = Self::enqueue(commands, stream);
                enqueued.and(check(sys::cuStreamEndCapture(stream, &mut graph), "end a recording"))
            });
            let made = captured.and_then(|()| {
                check(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0), "prepare a recording")
            });
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            sys::cuStreamDestroy_v2(stream);
            made?;
        }
        Ok(Arc::new(Graph { context: Arc::clone(&self.context), executable: executable.into() }))
    }

    unsafe fn replay(&self, recording: &Handle) -> Result<()> {
        let _current = self.context.enter()?;
        let executable =
            downcast::<Graph>(recording)?.executable.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        // SAFETY: the caller vouches for the kernels and their memory.
        check(unsafe { sys::cuGraphLaunch(*executable, self.context.stream) }, "replay a recording")
    }

    fn synchronize(&self) -> Result<()> {
        self.context.wait()
    }
}
