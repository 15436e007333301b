//! A device with its kernel cache, and the buffers and kernels that live on it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use frit_ir::{Bytes, Error, Result, Signature, ensure, error};
use rustc_hash::FxHashMap;

use crate::cache::{CacheOptions, CacheStatistics, KernelCache, Recipe};
use crate::driver::{ALIGNMENT, Capabilities, Command, DeviceInfo, Driver, Handle, Range};
use crate::lang::{Fault, Interface, Kernel, Parameter};
use crate::library::LibraryGemm;

/// A GPU. Clones share it.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    cache: KernelCache<Function>,
    driver: Box<dyn Driver>,
}

/// A kernel that is loaded on a device.
#[derive(Clone)]
pub struct Function {
    handle: Handle,
    interface: Arc<Interface>,
}

/// Bytes on a device. Clones share them.
#[derive(Clone)]
pub struct Buffer {
    gpu: Gpu,
    memory: Handle,
    offset: usize,
    bytes: usize,
}

impl Gpu {
    /// The device that `driver` has opened.
    pub fn new(driver: Box<dyn Driver>, cache: CacheOptions) -> Self {
        Self(Arc::new(Shared { cache: KernelCache::new(cache, driver.info().identity.clone()), driver }))
    }

    /// Its driver.
    pub fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        self.driver().info()
    }

    /// What its kernels may use.
    pub fn capabilities(&self) -> &Capabilities {
        &self.info().capabilities
    }

    /// What its kernel cache has done.
    pub fn cache_statistics(&self) -> CacheStatistics {
        self.0.cache.statistics()
    }

    /// Its kernel cache.
    pub(crate) fn cache(&self) -> &KernelCache<Function> {
        &self.0.cache
    }

    /// Changes how many kernels its cache keeps loaded.
    pub fn set_cache_capacity(&self, capacity: NonZeroUsize) {
        self.0.cache.set_capacity(capacity);
    }

    /// A new buffer of zeros.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let most = self.capabilities().allocation_bytes.min(self.info().memory_bytes.unwrap_or(usize::MAX));
        let padded = bytes.max(1).checked_next_multiple_of(16).filter(|&padded| padded <= most).ok_or_else(|| {
            let (name, bytes, most) = (&self.info().name, Bytes(bytes), Bytes(most));
            error!(Memory, "a buffer of {bytes} is needed, and {name} has none above {most}: use smaller inputs")
        })?;
        Ok(Buffer { gpu: self.clone(), memory: self.driver().allocate(padded)?, offset: 0, bytes })
    }

    /// A new buffer with these contents.
    pub fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.allocate(bytes.len())?;
        buffer.write(0, bytes).map(|()| buffer)
    }

    /// The kernel, ready to launch: from the cache, or else compiled.
    pub fn function(&self, kernel: &Kernel) -> Result<Function> {
        self.load(kernel.signature(), kernel)
    }

    /// [`Gpu::function`] for a kernel whose signature is known.
    pub(crate) fn load(&self, signature: Signature, kernel: &Kernel) -> Result<Function> {
        self.capabilities().check(kernel)?;
        self.0.cache.get_or_make(signature, &Compilation { driver: self.driver(), kernel })
    }

    /// [`Gpu::function`] for each kernel, with the distinct ones compiled on all cores.
    pub fn functions(&self, kernels: &[&Kernel]) -> Result<Vec<Function>> {
        let signatures: Vec<_> = kernels.iter().map(|kernel| kernel.signature()).collect();
        let distinct: FxHashMap<_, _> = signatures.iter().copied().zip(kernels.iter().copied()).collect();
        let (mut loaded, mut missing) = (FxHashMap::default(), Vec::new());
        for (signature, kernel) in distinct {
            match self.0.cache.get(&signature) {
                Some(function) => _ = loaded.insert(signature, function),
                None => missing.push((signature, kernel)),
            }
        }
        // The largest take longest, so they start first.
        missing.sort_by_key(|(_, kernel)| std::cmp::Reverse(kernel.locals.len()));
        let next = AtomicUsize::new(0);
        let work = || -> Result<Vec<_>> {
            let claimed = std::iter::from_fn(|| missing.get(next.fetch_add(1, Ordering::Relaxed)));
            claimed.map(|&(signature, kernel)| Ok((signature, self.load(signature, kernel)?))).collect()
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(missing.len());
        std::thread::scope(|scope| {
            // A thread that cannot be started leaves its share to the others.
            let spawn = |_| std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).ok();
            let workers: Vec<_> = (1..threads).filter_map(spawn).collect();
            let own = work();
            let joined = workers.into_iter().map(|worker| worker.join().unwrap_or_else(|_| Err(compiler_panicked())));
            joined.chain([own]).try_for_each(|functions| functions.map(|functions| loaded.extend(functions)))
        })?;
        Ok(signatures.iter().map(|signature| loaded[signature].clone()).collect())
    }

    /// A kernel from source that no printer wrote, to measure generated ones against. It is not cached.
    ///
    /// # Safety
    /// `source` must follow its [`Language`](crate::Language)'s conventions, with the interface of `outline`.
    pub unsafe fn handwritten(&self, source: &str, outline: &Kernel) -> Result<Function> {
        let compilation = Compilation { driver: self.driver(), kernel: outline };
        compilation.load(&compilation.compile(source)?)
    }

    /// A product of the vendor's library, ready to launch.
    pub(crate) fn library_gemm(&self, product: &LibraryGemm) -> Result<Function> {
        Ok(Function { handle: self.driver().library_gemm(product)?, interface: Arc::new(product.interface()) })
    }

    /// A buffer in memory that the driver has from elsewhere.
    ///
    /// # Safety
    /// Whenever the buffer is used, `memory` must hold this many bytes and start at a multiple of 16.
    pub unsafe fn adopt(&self, memory: Handle, bytes: usize) -> Buffer {
        Buffer { gpu: self.clone(), memory, offset: 0, bytes }
    }

    /// Whether both are handles to one opened device.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

fn compiler_panicked() -> Error {
    error!(Device, "the device's compiler panicked")
}

struct Compilation<'a> {
    driver: &'a dyn Driver,
    kernel: &'a Kernel,
}

impl Recipe<Function> for Compilation<'_> {
    fn source(&self) -> String {
        self.kernel.print(self.driver.info().capabilities.language)
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.driver.compile(source)
    }

    fn load(&self, binary: &[u8]) -> Result<Function> {
        let interface = self.kernel.interface();
        // SAFETY: the cache only gives binaries that were compiled from this kernel's source, for this identity.
        let handle = unsafe { self.driver.load(binary, self.kernel) }?;
        Ok(Function { handle, interface: Arc::new(interface.clone()) })
    }
}

impl Function {
    /// What it must be launched with.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// Whether it can record a fault.
    pub fn can_fault(&self) -> bool {
        self.interface.buffers.iter().any(|slot| slot.is_faults)
    }

    /// A launch of at least one workgroup, with the caller's buffers and parameters in the order that the kernel declared
    /// them. A fault goes to `faults`, marked with `tag`.
    pub fn command(
        &self,
        groups: usize,
        buffers: &[Buffer],
        arguments: &[u32],
        (faults, tag): (&Faults, u32),
    ) -> Result<Command> {
        let Interface { buffers: slots, parameters, .. } = &*self.interface;
        let declared = (
            slots.iter().filter(|slot| !slot.is_faults).count(),
            parameters.iter().filter(|&&parameter| parameter == Parameter::Argument).count(),
        );
        let given = (buffers.len(), arguments.len());
        ensure!(declared == given, Invalid, "the kernel takes (buffers, parameters) of {declared:?}, not {given:?}");
        let Ok(groups @ 1..) = i32::try_from(groups).map(i32::unsigned_abs) else {
            return Err(error!(Unsupported, "a kernel cannot be launched with {groups} groups"));
        };

        let (mut buffers, mut arguments) = (buffers.iter(), arguments.iter().copied());
        let buffers: Vec<_> =
            slots.iter().filter_map(|slot| if slot.is_faults { Some(&faults.0) } else { buffers.next() }).collect();
        let (gpu, most) = (&faults.0.gpu, Bytes(faults.0.gpu.capabilities().range_bytes));
        for buffer in &buffers {
            ensure!(buffer.gpu.is(gpu), Invalid, "a buffer belongs to another device");
            let bytes = Bytes(buffer.bytes.next_multiple_of(16));
            ensure!(bytes.0 <= most.0, Unsupported, "a kernel is given {bytes}, and the device binds {most} at most");
        }
        let parameter = |&parameter: &Parameter| match parameter {
            Parameter::Argument => arguments.next(),
            Parameter::Length(at) => Some(u32::try_from(buffers[at].bytes / slots[at].bytes).unwrap_or(u32::MAX)),
            Parameter::Tag => Some(tag),
        };
        let parameters = parameters.iter().filter_map(parameter).collect();
        let buffers = buffers.into_iter().map(Buffer::range).collect();
        Ok(Command { function: self.handle.clone(), groups, buffers, parameters, upcoming: None })
    }
}

impl Buffer {
    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Its device.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// A part of it, which starts at a multiple of [`ALIGNMENT`].
    pub fn slice(&self, offset: usize, bytes: usize) -> Result<Self> {
        // Kernels are given at least 16 bytes, which an empty part at the very end would not have.
        let offset = if bytes == 0 { 0 } else { offset };
        self.check(offset, bytes)?;
        ensure!(offset.is_multiple_of(ALIGNMENT), Invalid, "a part of a buffer starts at {offset}, off its alignment");
        Ok(Self { offset: self.offset + offset, bytes, ..self.clone() })
    }

    /// Whether both start at the same place in the same allocation.
    pub fn starts_with(&self, other: &Self) -> bool {
        self.shares_memory(other) && self.offset == other.offset
    }

    /// Whether both are parts of one allocation.
    pub fn shares_memory(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }

    /// What a driver knows it by.
    pub fn range(&self) -> Range {
        Range { memory: self.memory.clone(), offset: self.offset, bytes: self.bytes.max(1).next_multiple_of(16) }
    }

    fn check(&self, offset: usize, bytes: usize) -> Result<()> {
        let fits = offset.checked_add(bytes).is_some_and(|end| end <= self.bytes);
        ensure!(fits, Invalid, "{bytes} bytes from {offset} on do not fit a buffer of {}", self.bytes);
        Ok(())
    }

    /// Queues a copy of `bytes` to `offset`, which is a multiple of 4. So is their number, unless they reach the end.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check(offset, bytes.len())?;
        let (words, rest) = bytes.split_at(bytes.len() / 4 * 4);
        let is_aligned = offset.is_multiple_of(4) && (rest.is_empty() || offset + bytes.len() == self.bytes);
        ensure!(is_aligned, Invalid, "a write of {} bytes at {offset} covers part of a word", bytes.len());
        let mut last = [0; 4];
        last[..rest.len()].copy_from_slice(rest);
        let parts = [(0, words), (words.len(), if rest.is_empty() { rest } else { &last })];
        let mut parts = parts.into_iter().filter(|(_, part)| !part.is_empty());
        parts.try_for_each(|(at, part)| self.gpu.driver().write(&self.memory, self.offset + offset + at, part))
    }

    /// Queues a copy of all of `source`, which is as large and in another allocation.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        let fits = source.gpu.is(&self.gpu) && source.bytes == self.bytes;
        ensure!(fits, Invalid, "a buffer is copied to one of another size or device");
        let (from, to) = ((&source.memory, source.offset), (&self.memory, self.offset));
        if self.bytes == 0 { Ok(()) } else { self.gpu.driver().copy(from, to, self.bytes) }
    }

    /// Waits for the device, and fills `bytes` from `offset`, which is a multiple of 4.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.check(offset, bytes.len())?;
        ensure!(offset.is_multiple_of(4), Invalid, "a read at {offset} starts inside a word");
        if bytes.is_empty() { Ok(()) } else { self.gpu.driver().read(&self.memory, self.offset + offset, bytes) }
    }
}

/// Where kernels record the first [`Fault`].
#[derive(Clone)]
pub struct Faults(Buffer);

impl Faults {
    /// A clear record.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        gpu.allocate(4 * Fault::WORDS).map(Self)
    }

    /// Waits for the device. If a kernel has recorded a fault, clears it, and gives its tag and its error.
    pub fn take(&self) -> Result<Option<(u32, Error)>> {
        let mut record = [0; Fault::WORDS];
        self.0.read(0, bytemuck::cast_slice_mut(&mut record))?;
        Fault::decode(record).map(|fault| self.0.write(0, &[0; 4 * Fault::WORDS]).map(|()| fault)).transpose()
    }
}
